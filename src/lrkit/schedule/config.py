"""Conversion of a configuration value, which is text or a mapping, into a `ScheduleSpec`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from lrkit.errors import ScheduleError
from lrkit.schedule.arguments import to_builtin
from lrkit.schedule.registry import remove_null_arguments
from lrkit.schedule.spec import CHAIN, ScheduleSpec
from lrkit.schedule.text import (
    DEPTH_LIMIT_MESSAGE,
    MAX_DEPTH,
    SYNTAX_HINT,
    parse_text,
    validate_text_length,
)

_MAPPING_EXAMPLE = '{"name": "cosine", "peak": 0.1}'


def parse_config(config: object, depth: int = 1) -> ScheduleSpec:
    """Convert any description of a schedule into its spec.

    Args:
        config: Schedule text, a mapping of `"name"` and the constructor's arguments, a spec, or
            a schedule.
        depth: The nesting level of `config`. YAML aliases can make a mapping contain itself.

    Returns:
        The spec. The values of its arguments are not validated yet.

    Raises:
        ScheduleError: `config` has another type, is malformed, or exceeds a size limit.
    """
    if depth > MAX_DEPTH:
        raise ScheduleError(DEPTH_LIMIT_MESSAGE)
    if isinstance(config, str):
        return parse_text(config)
    if isinstance(config, Mapping):
        return _parse_mapping(config, depth)
    spec = getattr(config, "spec", config)  # a Schedule, whose module imports this one
    if not isinstance(spec, ScheduleSpec):
        raise ScheduleError(
            f"{config!r:.60} is not a schedule, its text or a mapping. {SYNTAX_HINT}"
        )
    return spec


def _parse_mapping(mapping: Mapping[Any, Any], depth: int) -> ScheduleSpec:
    entries = {str(key): value for key, value in mapping.items()}
    name = entries.pop("name", None)
    if not isinstance(name, str):
        raise ScheduleError(
            f'A schedule mapping needs a constructor as its "name", got {name!r:.60}. '
            f"Write, for example, {_MAPPING_EXAMPLE}."
        )
    entries = remove_null_arguments(name, entries)
    if name == CHAIN:
        return _parse_chain_entries(entries, depth)
    arguments = {key: _parse_numbers(to_builtin(key, value)) for key, value in entries.items()}
    return ScheduleSpec(name, arguments)


def _parse_chain_entries(entries: Mapping[str, Any], depth: int) -> ScheduleSpec:
    schedules = entries.get("schedules")
    if len(entries) > 1 or isinstance(schedules, str) or not isinstance(schedules, Sequence):
        raise ScheduleError(
            'A chain mapping needs a list under "schedules" and no other argument, got '
            f'{list(entries)!r:.100}. Write {{"name": "chain", "schedules": [{_MAPPING_EXAMPLE}]}}.'
        )
    children = tuple(parse_config(child, depth + 1) for child in schedules)
    spec = ScheduleSpec(CHAIN, children=children)
    validate_text_length(str(spec))  # stops nested YAML aliases before they expand exponentially
    return spec


def _parse_numbers(value: object) -> object:
    """Convert numeric strings to numbers, in lists too. YAML 1.1 reads 3e-4 as a string."""
    if isinstance(value, list | tuple):
        return [_parse_numbers(element) for element in value]
    if isinstance(value, str):
        for number_type in (int, float):
            with suppress(ValueError):
                return number_type(value)
    return value
