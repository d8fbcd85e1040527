"""Specs that omit their peak, which an adapter or a search supplies later."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from lrkit.errors import ScheduleError
from lrkit.schedule.registry import get_parameters
from lrkit.schedule.spec import SCALE, ScheduleSpec

#: The peak with which a schedule that has none is validated and displayed.
REFERENCE_PEAK = 1.0

_LR_ARGUMENTS = ("peak", "floor", "warmup_from", "start", "end")


def is_peak_omitted(call: ScheduleSpec) -> bool:
    """Return whether `call` itself is a constructor that takes a peak and has none."""
    if call.is_operation or call.arguments.get("peak") is not None:
        return False
    return "peak" in get_parameters(call.name)


def get_placeholder_peak(arguments: Mapping[str, Any]) -> float:
    """Return `REFERENCE_PEAK`, or the highest absolute `floor` or `warmup_from` above it."""
    return max([REFERENCE_PEAK, *_iterate_absolute_lrs(arguments)])


def get_max_absolute_lr(spec: ScheduleSpec) -> float:
    """Return the highest learning rate that a valid spec states as a number, or else 0."""
    child_lrs = [get_max_absolute_lr(child) for child in spec.children]
    max_lr = max([0.0, *_iterate_absolute_lrs(spec.arguments), *child_lrs])
    return float(max_lr * spec.arguments["factor"]) if spec.name == SCALE else max_lr


def fill_omitted_peaks(spec: ScheduleSpec, peak: Any) -> ScheduleSpec:
    """Set `peak` in every constructor in `spec` that omits its peak.

    Args:
        spec: A valid spec.
        peak: The value for the `peak` argument.

    Returns:
        The spec with all peaks set.

    Raises:
        ScheduleError: A part of a chain with absolute learning rates exceeds `peak`. In
            `chain(ramp(0, 1, 100), cosine())`, the 1 was probably meant as a relative value.
    """
    if is_peak_omitted(spec):
        return replace(spec, arguments={**spec.arguments, "peak": peak})
    children = []
    for child in spec.children:
        if any(map(is_peak_omitted, child.iterate_calls())):
            children.append(fill_omitted_peaks(child, peak))
        else:
            _validate_below_peak(child, peak)
            children.append(child)
    return replace(spec, children=tuple(children))


def _validate_below_peak(spec: ScheduleSpec, peak: Any) -> None:
    max_lr = get_max_absolute_lr(spec)
    if isinstance(peak, int | float) and max_lr > peak and not math.isclose(max_lr, peak):
        raise ScheduleError(
            f"chain: {spec!s:.200} reaches the learning rate {max_lr:g}, above peak={peak!r}. Its "
            "values are absolute and do not follow the peak. Pass a peak to every part of the "
            "chain, or use warmup= for a warmup."
        )


def _iterate_absolute_lrs(arguments: Mapping[str, Any]) -> Iterator[float]:
    values = [lr for _, lr in arguments.get("points", ())]
    for name in _LR_ARGUMENTS:
        argument = arguments.get(name)
        values += argument if isinstance(argument, list | tuple) else [argument]
    return (value for value in values if isinstance(value, int | float) and math.isfinite(value))
