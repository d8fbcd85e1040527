"""The decorator that defines a schedule constructor."""

import functools
from collections.abc import Callable
from typing import Any

from lrkit.schedule.peaks import get_placeholder_peak, is_peak_omitted
from lrkit.schedule.registry import CONSTRUCTORS, normalize_arguments, remove_default_arguments
from lrkit.schedule.schedule import Schedule
from lrkit.schedule.spec import ScheduleSpec
from lrkit.schedule.timeline import TimelineBuilder


def register_constructor[**P](function: Callable[P, TimelineBuilder]) -> Callable[P, Schedule]:
    """Turn a function that returns a timeline builder into a constructor of schedules.

    The constructor becomes available to schedule text, mappings and `Schedule.replace`. If it
    has a new argument that contains a length or a learning rate, list that in `lengths.py` or in
    `peaks.py`.

    Args:
        function: Validates its arguments and returns the builder. It receives built-in types,
            with lists for sequences, and a placeholder if the caller omits `peak`.

    Returns:
        A function with the same parameters that returns a `Schedule`.
    """
    create_builder: Callable[..., TimelineBuilder] = function

    @functools.wraps(function)
    def construct_schedule(*args: Any, **kwargs: Any) -> Schedule:
        arguments = normalize_arguments(function, args, kwargs)
        spec = ScheduleSpec(function.__name__, remove_default_arguments(function, arguments))
        has_peak = not is_peak_omitted(spec)
        if not has_peak:
            arguments["peak"] = get_placeholder_peak(arguments)
        return Schedule(spec, create_builder(**arguments), has_peak=has_peak)

    CONSTRUCTORS[function.__name__] = construct_schedule
    return construct_schedule
