"""Binding of the expected schedule to the run that a log records."""

from lrkit.errors import InputError
from lrkit.identification.alignment import AlignedSchedule
from lrkit.identification.result import ScheduleFit
from lrkit.identification.samples import Samples
from lrkit.logs import Log
from lrkit.schedule import Schedule

#: Replaces an unknown epoch length, so that fractions of an epoch are not rounded away.
_PLACEHOLDER_STEPS_PER_EPOCH = 1000
#: A total above this multiple of the logged epochs counts steps, and a smaller one counts epochs.
_MAX_EPOCH_TOTAL_RATIO = 10


def estimate_run_length(samples: Samples, fit: ScheduleFit, running: bool) -> float:
    """Estimate the length of a run whose log does not state it.

    Args:
        samples: All rows.
        fit: The identified schedule.
        running: Whether the run may continue after the last row.

    Returns:
        The fitted total if the run may end there, else the logged length.
    """
    last_position = samples.last_position
    if fit.total and (running or abs(fit.total - last_position) <= samples.logging_interval):
        return fit.total
    if samples.first_position == 0 and samples.logging_interval == 1:
        return last_position + samples.resolution
    return last_position or 1


def align_expected_schedule(
    schedule: Schedule,
    log: Log,
    run_length: float,
    *,
    steps: int | None,
    epochs: float | None,
    steps_per_epoch: float | None,
    tokens_per_step: float | None,
) -> AlignedSchedule:
    """Bind `schedule`, with the keyword arguments taking precedence over the log.

    Args:
        schedule: The expected schedule, which may be unbound.
        log: The source of the axis and the epoch length.
        run_length: The length of the run on the log's axis.
        steps: As in `audit`.
        epochs: As in `audit`.
        steps_per_epoch: As in `audit`.
        tokens_per_step: As in `audit`.

    Returns:
        The bound schedule on the log's axis.

    Raises:
        InputError: If a length of `schedule` cannot be converted to steps.
    """
    uses_epochs = schedule.uses_unit("ep")
    if not steps_per_epoch and steps and epochs:
        steps_per_epoch = steps / epochs
    logged_epoch_length = round(log.epoch_length or 0)
    epoch_length = float(
        schedule.run_length.steps_per_epoch or steps_per_epoch or logged_epoch_length
    )
    if log.axis == "epoch" and not epoch_length:
        epoch_length = _infer_epoch_length(schedule.total or steps or 0, run_length, uses_epochs)
    steps_per_unit = epoch_length if log.axis == "epoch" else 1
    if not (steps or epochs or schedule.is_bound):
        steps = max(round(run_length * steps_per_unit), 1)
    schedule = schedule.bind(
        steps=steps,
        epochs=None if steps else epochs,
        steps_per_epoch=epoch_length if epoch_length and (uses_epochs or epochs) else None,
        tokens_per_step=tokens_per_step,
    )
    if not schedule.is_bound:
        raise InputError(
            f"The log counts steps, and does not determine the lengths in {schedule}. "
            "Pass `steps_per_epoch` or `tokens_per_step`."
        )
    return AlignedSchedule(schedule, steps_per_unit)


def _infer_epoch_length(total: int, epoch_count: float, uses_epochs: bool) -> float:
    """Return the steps per epoch under which a schedule of `total` fits a log in epochs."""
    if total > _MAX_EPOCH_TOTAL_RATIO * epoch_count:
        return total / epoch_count
    return _PLACEHOLDER_STEPS_PER_EPOCH if uses_epochs else 1
