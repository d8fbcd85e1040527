"""Binding a schedule to a run, and the checks of the two against each other."""

from collections.abc import Mapping
from typing import Any

from lrkit.errors import ScheduleError, emit_warning
from lrkit.schedule.arguments import validate_run_length
from lrkit.schedule.parsing import parse
from lrkit.schedule.schedule import Schedule, ScheduleLike
from lrkit.schedule.units import round_half_up


def bind_to_run(
    schedule: ScheduleLike,
    *,
    beta2: float | None = None,
    is_lr: bool = True,
    default_peak: float | None = None,
    framework_run_length: Mapping[str, Any] | None = None,
    **run_length: Any,
) -> Schedule:
    """Bind a schedule to a run, and emit a warning for each likely mistake.

    Args:
        schedule: A schedule, or anything that `parse` accepts.
        beta2: Adam's β₂, against which the warmup is checked.
        is_lr: Whether the values are learning rates. `Schedule.check` applies only to those.
        default_peak: The peak with which a schedule that omits its peak is checked. The result
            still omits it.
        framework_run_length: The arguments of `Schedule.bind` that the framework reports.
        **run_length: The arguments of `Schedule.bind` from the user, which take precedence.

    Returns:
        The bound schedule.

    Raises:
        ScheduleError: The schedule needs a length that neither source provides, or part of the
            run would train at a learning rate of 0.
    """
    framework_run_length = framework_run_length or {}
    bound_schedule = parse(schedule).bind(**merge_run_lengths(framework_run_length, run_length))
    checked_schedule = bound_schedule.fill_peak(default_peak) if default_peak else bound_schedule
    actual_run_length = get_actual_run_length(framework_run_length, run_length)
    check_run_length(checked_schedule, actual_run_length, is_lr=is_lr)
    if is_lr:
        report_findings(checked_schedule, beta2)
    return bound_schedule


def merge_run_lengths(
    framework_run_length: Mapping[str, Any], run_length: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the arguments of `Schedule.bind`. The user's `run_length` takes precedence."""
    merged_run_length = {**framework_run_length, **run_length}
    if "epochs" in run_length:
        merged_run_length["steps"] = run_length.get("steps")
    return merged_run_length


def get_actual_run_length(
    framework_run_length: Mapping[str, Any], run_length: Mapping[str, Any]
) -> Mapping[str, Any]:
    """Return the length for which training runs. The framework's takes precedence."""
    if framework_run_length.get("steps"):
        return framework_run_length
    return merge_run_lengths(framework_run_length, run_length)


def count_run_steps(schedule: Schedule, run_length: Mapping[str, Any]) -> int | None:
    """Return the number of steps in `run_length`, or None if it is unknown.

    Args:
        schedule: A bound schedule, which may provide `steps_per_epoch`.
        run_length: Arguments of `Schedule.bind` that describe the run.
    """
    validated_length = validate_run_length(**run_length)
    steps_per_epoch = schedule.run_length.steps_per_epoch
    if validated_length.steps:
        return round_half_up(validated_length.steps)
    if validated_length.epochs and steps_per_epoch:
        return round_half_up(validated_length.epochs * steps_per_epoch)
    return None


def report_findings(schedule: Schedule, beta2: float | None) -> None:
    """Emit a warning for each finding of `Schedule.check`."""
    for finding in schedule.check(beta2=beta2):
        emit_warning(f"{finding.code}: {finding.message}")


def check_run_length(
    schedule: Schedule, run_length: Mapping[str, Any], *, is_lr: bool = True
) -> None:
    """Check a schedule's total against the run, before the first step.

    Args:
        schedule: A bound schedule.
        run_length: Arguments of `Schedule.bind` that describe the run.
        is_lr: Whether the values are learning rates.

    Raises:
        ScheduleError: The run is longer than a schedule that ends at a learning rate of 0.
    """
    timeline = schedule.timeline
    run_steps = count_run_steps(schedule, run_length) or 0
    if is_lr and run_steps > timeline.stop and timeline.compute_lr(timeline.stop) == 0:
        raise ScheduleError(
            f"The run has {run_steps} steps, but {schedule} ends at step {timeline.stop}, so "
            f"{run_steps - timeline.stop} steps would train at a learning rate of 0. Omit the "
            "schedule's total to fit it to the run, shorten the run, or set a `floor` above 0."
        )
    warn_on_length_mismatch(schedule, run_length)


def warn_on_length_mismatch(schedule: Schedule, run_length: Mapping[str, Any]) -> None:
    """Emit a warning if the schedule's total differs from the number of steps in the run.

    Args:
        schedule: A bound schedule.
        run_length: Arguments of `Schedule.bind` that describe the run.
    """
    total_steps = schedule.timeline.stop
    run_steps = count_run_steps(schedule, run_length)
    if run_steps is not None and run_steps != total_steps:
        outcome = "hold its end value" if run_steps > total_steps else "be truncated"
        emit_warning(
            f"The run has {run_steps} steps, but the total of {schedule} is {total_steps}, so the "
            f"schedule will {outcome}. Omit the total to fit the schedule to the run."
        )


class OverrunMonitor:
    """Emits one warning when the step count exceeds a schedule's total."""

    def __init__(self) -> None:
        self._has_warned = False

    def check_step(self, schedule: Schedule, step: object) -> None:
        """Emit the warning if `step` is an int past the total. A traced `step` is ignored."""
        total_steps = schedule.timeline.stop
        if not self._has_warned and isinstance(step, int) and step > total_steps:
            self._has_warned = True
            emit_warning(
                f"The run is past the end of {schedule}, at step {total_steps}. The learning rate "
                f"stays at {schedule(total_steps):g}. If that is early, advance the schedule "
                "exactly once per optimizer step."
            )
