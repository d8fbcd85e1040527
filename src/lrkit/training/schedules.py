"""Binding a schedule to the length of a run, within the limits on runs."""

from lrkit.errors import InputError, ScheduleError, emit_warning
from lrkit.schedule import Schedule, ScheduleLike, constant, parse
from lrkit.training.settings import Settings

MAX_SNAPSHOTS = 1000
MAX_TRAINING_STEPS = 10**9

_ROUNDING_TOLERANCE_STEPS = 0.5  # a fractional number of epochs is rounded to whole steps


def bind_schedule(
    schedule: ScheduleLike, settings: Settings, default_epochs: float, steps_per_epoch: int
) -> Schedule:
    """Bind a schedule to its own length, or else to that of `settings`, or else to the default.

    Args:
        schedule: The schedule, in any form that `parse` accepts.
        settings: Its `epochs` or `steps` is the requested length.
        default_epochs: The length if neither `schedule` nor `settings` has one.
        steps_per_epoch: The number of batches in an epoch.

    Raises:
        InputError: `schedule` and `settings` have different lengths, or the run exceeds a limit.
    """
    schedule = parse(schedule)
    bound_schedule = schedule.bind(steps_per_epoch=steps_per_epoch)
    has_length = bool(bound_schedule.total)
    if not has_length:
        bound_schedule = _bind_to_run_length(schedule, settings, default_epochs, steps_per_epoch)
    total_steps = bound_schedule.timeline.stop

    requested_steps = settings.steps or (settings.epochs or 0) * steps_per_epoch
    if requested_steps and abs(total_steps - requested_steps) > _ROUNDING_TOLERANCE_STEPS:
        parameter_description = (
            "`steps` is" if settings.steps else f"`epochs={settings.epochs:g}` specifies"
        )
        conflict = (
            f"{schedule} lasts {total_steps:,} steps, but {parameter_description} "
            f"{requested_steps:,.0f}."
        )
        if not schedule.spec.has_call("cooldown"):
            raise InputError(f"{conflict} Omit one of the two lengths.")
        if has_length:  # otherwise the requested length is that of the schedule before the cooldown
            emit_warning(f"{conflict} The run ends with the cooldown.")

    cycle_count = len(bound_schedule.cycles)
    if cycle_count > MAX_SNAPSHOTS or total_steps > MAX_TRAINING_STEPS:
        raise InputError(
            f"{schedule} has {cycle_count:,} cycles in {total_steps:,} steps. A run may have "
            f"{MAX_SNAPSHOTS:,} snapshots and {MAX_TRAINING_STEPS:,} steps. A length without a "
            'unit counts steps: for epochs, write "10ep".'
        )
    return bound_schedule


def get_default_step_count(settings: Settings, default_epochs: float, steps_per_epoch: int) -> int:
    """Return the number of steps of a run whose schedule has no length."""
    return _bind_to_run_length(constant(1), settings, default_epochs, steps_per_epoch).timeline.stop


def simplify_schedule(schedule: ScheduleLike, total_steps: int) -> str:
    """Simplify a default `schedule` until it can be bound to `total_steps`.

    A schedule that can be bound is unchanged. Otherwise its warmup is removed, `every` is set to 1,
    and `cycles` is decremented until binding succeeds.

    Args:
        schedule: A schedule without a length.
        total_steps: The length of the run.

    Returns:
        The text of the schedule, still unbound.

    Raises:
        ScheduleError: Even the simplest form is longer than `total_steps`.
    """
    schedule = parse(schedule)
    while True:
        try:
            schedule.bind(steps=total_steps)
        except ScheduleError:
            simpler_schedule = _reduce_minimum_length(schedule)
            if simpler_schedule == schedule:
                raise
            schedule = simpler_schedule
        else:
            return str(schedule)


def _reduce_minimum_length(schedule: Schedule) -> Schedule:
    arguments = schedule.spec.constructor.arguments
    changes: dict[str, int | None] = {}
    if "warmup" in arguments:
        changes["warmup"] = None
    if "every" in arguments:
        changes["every"] = 1
    if "cycles" in arguments:
        changes["cycles"] = max(arguments["cycles"] - 1, 1)
    return schedule.replace(**changes)


def _bind_to_run_length(
    schedule: Schedule, settings: Settings, default_epochs: float, steps_per_epoch: int
) -> Schedule:
    if settings.steps:
        return schedule.bind(steps=settings.steps, steps_per_epoch=steps_per_epoch)
    return schedule.bind(epochs=settings.epochs or default_epochs, steps_per_epoch=steps_per_epoch)
