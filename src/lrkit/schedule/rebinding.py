"""Binding a schedule on resume, so that a new run length does not change the completed steps."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from math import isclose

from lrkit.errors import ScheduleError
from lrkit.schedule.lengths import get_length_units
from lrkit.schedule.modifications import MODIFICATION_METHODS, ends_with_cooldown
from lrkit.schedule.schedule import Schedule, build_schedule
from lrkit.schedule.spec import ScheduleSpec

#: Two timelines may compute the same learning rate by different float64 operations.
_LR_RELATIVE_TOLERANCE = 1e-9


def iterate_bindings(
    schedule: Schedule, saved_schedule: Schedule, *, has_cooldown: bool
) -> Iterator[Schedule]:
    """Yield the bindings with which a run may resume, the preferred one first.

    Args:
        schedule: The schedule in the code, bound to the current run length.
        saved_schedule: The bound schedule in the checkpoint, of the same constructor.
        has_cooldown: Whether a cooldown that is not part of `schedule` ends the run.
    """
    operations = schedule.spec.operations
    constructor = schedule.spec.constructor
    saved_constructor = saved_schedule.spec.constructor
    if "warmup" in saved_constructor.arguments:  # an earlier resume may have replaced it
        constructor = _replace_warmup(constructor, saved_constructor.arguments["warmup"])
    saved_binds = [call for call in saved_schedule.spec.operations if call.name == "bind"]
    saved_binding = _try_build_schedule(constructor, [*saved_binds, *operations])

    # After a cooldown at a fixed step, the run's length has no meaning for the schedule.
    is_length_irrelevant = has_cooldown or (
        ends_with_cooldown(schedule) and not _has_saved_relative_cooldown(schedule, saved_schedule)
    )
    if saved_binding and is_length_irrelevant:
        yield saved_binding
    yield schedule
    if "warmup" in constructor.arguments and saved_schedule.timeline.warmup:
        fixed_constructor = _replace_warmup(constructor, saved_schedule.timeline.warmup)
        fixed_warmup_binding = _try_build_schedule(fixed_constructor, operations)
        if fixed_warmup_binding:
            yield fixed_warmup_binding
    if saved_binding and saved_binding.total == schedule.total:
        yield saved_binding


def find_changed_step(schedule: Schedule, saved_schedule: Schedule, step_count: int) -> int | None:
    """Return a step below `step_count` at which the learning rates differ, or None.

    The cost is proportional to the number of phases. A schedule holds its value past its end.
    """
    timelines = (schedule.timeline, saved_schedule.timeline)
    if timelines[0] == timelines[1]:
        return None
    start = 0
    while start < step_count:
        phase_stops = [
            timeline.resolve_phase(start).stop for timeline in timelines if start < timeline.stop
        ]
        stop = min([step_count, *phase_stops])
        for step in (start, (start + stop) // 2, stop - 1):
            lrs = [timeline.compute_lr(min(step, timeline.stop)) for timeline in timelines]
            if not isclose(*lrs, rel_tol=_LR_RELATIVE_TOLERANCE):
                return step
        start = stop
    return None


def strip_run_specifics(schedule: Schedule) -> ScheduleSpec:
    """Return the spec of `schedule` without its `bind`, `cooldown` and `drop` calls."""
    operations = [
        call
        for call in schedule.spec.operations
        if call.name not in ("bind", *MODIFICATION_METHODS)
    ]
    return _apply_operations(schedule.spec.constructor, operations)


def get_written_modifications(schedule: Schedule) -> list[ScheduleSpec]:
    """Return the `cooldown` and `drop` calls in the text of `schedule`, without their operands."""
    return [call for call in schedule.spec.operations if call.name in MODIFICATION_METHODS]


def _has_saved_relative_cooldown(schedule: Schedule, saved_schedule: Schedule) -> bool:
    """Return whether the run has always had a cooldown such as `.cooldown("80%", "20%")`."""
    saved_calls = get_written_modifications(saved_schedule)
    return any(
        call in saved_calls and "%" in get_length_units(call)
        for call in get_written_modifications(schedule)
        if call.name == "cooldown"
    )


def _replace_warmup(constructor: ScheduleSpec, warmup: int | str) -> ScheduleSpec:
    return replace(constructor, arguments={**constructor.arguments, "warmup": warmup})


def _apply_operations(spec: ScheduleSpec, operations: Sequence[ScheduleSpec]) -> ScheduleSpec:
    for operation in operations:
        spec = replace(operation, children=(spec,))
    return spec


def _try_build_schedule(
    constructor: ScheduleSpec, operations: Sequence[ScheduleSpec]
) -> Schedule | None:
    """Return the bound schedule, or None if its lengths do not fit together."""
    with suppress(ScheduleError):
        schedule = build_schedule(_apply_operations(constructor, operations))
        if schedule.is_bound:
            return schedule
    return None
