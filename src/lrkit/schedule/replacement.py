"""Replacement of constructor arguments in a spec, for `Schedule.replace`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lrkit.errors import ScheduleError, suggest_choice
from lrkit.schedule.peaks import fill_omitted_peaks, is_peak_omitted
from lrkit.schedule.registry import get_parameters, remove_null_arguments
from lrkit.schedule.spec import CHAIN, ScheduleSpec

_CHAIN_HINT = "Call replace on the parts, and chain the results."


def replace_arguments(spec: ScheduleSpec, arguments: Mapping[str, Any]) -> ScheduleSpec:
    """Replace constructor arguments, and keep the operations that are applied on top.

    Args:
        spec: A valid spec.
        arguments: The new values by name. None restores an argument's default.

    Returns:
        The new spec, whose values are not validated yet.

    Raises:
        ScheduleError: No constructor takes an argument, or its target in a chain is ambiguous.
    """
    constructors = [call for call in spec.iterate_calls() if not call.children]
    for name, value in arguments.items():
        _validate_argument_name(spec, constructors, name)
        spec = _replace_argument(spec, name, value)
    return spec


def _validate_argument_name(
    spec: ScheduleSpec, constructors: Sequence[ScheduleSpec], name: str
) -> None:
    valid_names = dict.fromkeys(
        parameter for call in constructors for parameter in get_parameters(call.name)
    )
    if name in valid_names:
        return
    if name == "peak":
        hint = "Its learning rates are absolute: scale them with schedule * factor."
    else:
        hint = suggest_choice(name, valid_names)
    raise ScheduleError(f"{spec.constructor.name} has no argument {name!r:.60} to replace. {hint}")


def _replace_argument(spec: ScheduleSpec, name: str, value: Any) -> ScheduleSpec:
    if not spec.children:
        arguments = remove_null_arguments(spec.name, {**spec.arguments, name: value})
        return replace(spec, arguments=arguments)
    if spec.name != CHAIN:
        target_indices = [0]
    elif name != "peak":
        target_indices = [_find_target_index(spec, name)]
    elif any(map(is_peak_omitted, spec.iterate_calls())):
        return fill_omitted_peaks(spec, value)
    else:
        _validate_common_peak(spec)
        target_indices = list(range(len(spec.children)))
    children = list(spec.children)
    for index in target_indices:
        children[index] = _replace_argument(children[index], name, value)
    return replace(spec, children=tuple(children))


def _validate_common_peak(chain: ScheduleSpec) -> None:
    peaks = {call.arguments.get("peak") for call in chain.iterate_calls() if not call.children}
    if len(peaks) > 1:
        raise ScheduleError(
            f"peak is ambiguous in {chain!s:.200}, whose parts do not share one peak argument. "
            f"{_CHAIN_HINT} To scale all learning rates, use schedule * factor."
        )


def _find_target_index(chain: ScheduleSpec, name: str) -> int:
    """Return the index of the only child that sets `name`, or else that accepts it."""
    if name == "total" and len(chain.children) > 1:
        raise ScheduleError(
            f"total is ambiguous in {chain!s:.200}, whose parts have separate totals. {_CHAIN_HINT}"
        )
    setting_indices = []
    accepting_indices = []
    for index, child in enumerate(chain.children):
        constructors = [call for call in child.iterate_calls() if not call.children]
        if any(name in call.arguments for call in constructors):
            setting_indices.append(index)
        if any(name in get_parameters(call.name) for call in constructors):
            accepting_indices.append(index)
    indices = setting_indices or accepting_indices
    if len(indices) > 1:
        raise ScheduleError(
            f"{name} is ambiguous in {chain!s:.200}: it applies to {len(indices)} parts. "
            f"{_CHAIN_HINT}"
        )
    return indices[0]
