"""Detection of the faults that the learning rates show without an expected schedule."""

import numpy as np

from lrkit.audit import faults
from lrkit.audit.faults import Fault
from lrkit.audit.zero_lr import detect_zero_lr
from lrkit.identification.result import Discontinuity, ScheduleFit
from lrkit.identification.samples import MIN_SIGNIFICANT_LAG, Samples
from lrkit.logs import Log

#: A run that ends with at most this fraction of its decay remaining has effectively annealed.
MAX_REMAINING_DECAY = 0.12
#: The scheduler names in logged settings that imply a decay.
_DECAY_SCHEDULERS = {"cos", "linear", "poly", "exp", "onecycle", "one_cycle", "one-cycle"}

#: A last row within this many steps of the fitted end is at the end: the lag of one step, plus
#: the rounding of that end.
_END_TOLERANCE_STEPS = 1.5
#: A hold at the floor over at most this fraction of the run is a deliberate final phase.
_MAX_FLOOR_FRACTION = 0.15
#: Fewer changes than this fit a short decay, but may as well be the drops of a step decay.
_MIN_DECAY_CHANGES = 4

#: A constant learning rate contradicts a logged decay only in this many rows that cover this
#: fraction of the run, with a tolerance below this fraction of the peak. Otherwise the decay may
#: be too slow to change a printed digit.
_MIN_CONSTANT_ROWS = 5
_MIN_CONSTANT_RUN_FRACTION = 0.5
_MAX_CONSTANT_TOLERANCE = 0.02

#: A run is cut short only before this fraction of its fitted end, which is an extrapolation.
_MAX_PROGRESS_TO_FITTED_END = 0.9
#: The same for a logged total with no decay in the rows, where early stopping is common.
_MAX_PROGRESS_TO_LOGGED_TOTAL = 0.5
#: The decay of a "wsd" schedule is short, so a stop late in the run is still a fault if it is this
#: many logging intervals before the end, and above this fraction of the peak.
_MIN_MISSING_WSD_INTERVALS = 2
_MIN_UNFINISHED_WSD_FRACTION = 0.3

#: A second run in a file continues the first if the first reduced its loss below this fraction,
#: and the second starts within this fraction of that reduction from the final loss.
_MAX_TRAINED_LOSS_FRACTION = 0.7
_LOSS_CONTINUITY_TOLERANCE = 0.15
#: The final loss is the median of this many rows, to suppress noise.
_FINAL_LOSS_ROWS = 3
#: It repeats the schedule if at least this many learning rates agree within this fraction.
_MIN_REPEATED_ROWS = 5
_REPEAT_TOLERANCE = 0.01
#: A first run that ends above this fraction of its peak has no decay that a reset could undo.
_MAX_DECAYED_FRACTION = 0.98


def detect_faults(samples: Samples, fit: ScheduleFit, log: Log, running: bool) -> list[Fault]:
    """Detect faults from the logged learning rates alone.

    Args:
        samples: All rows.
        fit: The identified schedule.
        log: The source of the logged settings and of any previous run.
        running: Whether the run may continue after the last row.

    Returns:
        The faults. The end of a run that deviates from its schedule is not checked, so that one
        cause produces one fault.
    """
    discontinuities = fit.discontinuities or _find_reset_between_runs(log)
    interruption_faults = [
        faults.build_resume_fault(log, discontinuity) for discontinuity in discontinuities
    ]
    interruption_faults += detect_zero_lr(samples, fit, log)
    if interruption_faults:
        return interruption_faults
    if fit.ends_in_warmup:
        return [] if running else [faults.build_unfinished_warmup_fault(log)]
    if fit.shape == "constant" and not fit.warmup and _is_decay_expected(samples, log):
        evidence = f"the logged settings name a scheduler ({min(log.schedulers)})"
        return [faults.build_never_stepped_fault(log, evidence)]
    if fit.end_position is not None:
        overrun = samples.last_position - fit.end_position
        if fit.rebounds and overrun > _END_TOLERANCE_STEPS * samples.resolution:
            return [faults.build_rebound_fault(log, fit.end_position)]
        max_hold = _MAX_FLOOR_FRACTION * samples.last_position
        if overrun > max(max_hold, MIN_SIGNIFICANT_LAG * samples.resolution):
            has_decay = len(samples.change_indices) >= _MIN_DECAY_CHANGES
            return [faults.build_ended_early_fault(log, fit.end_position)] if has_decay else []
    return [] if running else _detect_cut_short(samples, fit, log)


def _is_decay_expected(samples: Samples, log: Log) -> bool:
    """Return whether the logged settings name only decays, and the rows would show one."""
    return bool(
        log.schedulers
        and log.schedulers <= _DECAY_SCHEDULERS
        and len(samples) >= _MIN_CONSTANT_ROWS
        and samples.last_position > _MIN_CONSTANT_RUN_FRACTION * (log.total or 0)
        and samples.tolerances[0] < _MAX_CONSTANT_TOLERANCE * samples.max_lr
    )


def _detect_cut_short(samples: Samples, fit: ScheduleFit, log: Log) -> list[Fault]:
    """Return a fault if the log ends well before the schedule does, and well above its floor."""
    implies_decay = fit.warmup or log.schedulers & _DECAY_SCHEDULERS
    if fit.end_position is not None:
        end = fit.end_position
        floor = fit.floor or 0.0
        max_progress = _MAX_PROGRESS_TO_FITTED_END
    elif log.total and implies_decay and fit.shape in ("constant", "step"):
        end = log.total
        floor = 0.0
        max_progress = _MAX_PROGRESS_TO_LOGGED_TOTAL
    else:
        return []
    is_complete = samples.reaches_position(log.total)
    # An exponential is unbounded, and is as common as a line in a schedule by epochs.
    is_unbounded_epoch_log = log.axis == "epoch" and not log.total
    if "exponential" in fit.alternative_shapes and (is_complete or is_unbounded_epoch_log):
        return []
    # A run that reached its logged total may end on a floor that the fit cannot determine.
    max_remaining_decay = 2 * MAX_REMAINING_DECAY if is_complete else MAX_REMAINING_DECAY
    if samples.lrs[-1] - floor <= max_remaining_decay * (fit.peak - floor):
        return []
    if _ends_before_position(samples, fit, end, max_progress) or _ends_in_wsd_decay(
        samples, fit, end
    ):
        return [faults.build_cut_short_fault(log, end)]
    return []


def _ends_before_position(
    samples: Samples, fit: ScheduleFit, end: float, max_progress: float
) -> bool:
    """Return whether rows are missing before `end`, and the progress is below `max_progress`."""
    next_position = samples.last_position + samples.logging_interval
    has_missing_rows = next_position + _END_TOLERANCE_STEPS * samples.resolution < end
    # The margin is a fraction of the decay, which does not include the warmup.
    max_position = max_progress * end + (1 - _MAX_PROGRESS_TO_FITTED_END) * fit.warmup
    return has_missing_rows and samples.last_position < max_position


def _ends_in_wsd_decay(samples: Samples, fit: ScheduleFit, end: float) -> bool:
    """Return whether the log ends early in the final decay of a "wsd" schedule."""
    min_missing_length = _MIN_MISSING_WSD_INTERVALS * samples.logging_interval
    return bool(
        fit.shape == "wsd"
        and samples.last_position + min_missing_length < end
        and samples.lrs[-1] > _MIN_UNFINISHED_WSD_FRACTION * fit.peak
    )


def _find_reset_between_runs(log: Log) -> list[Discontinuity]:
    """Detect a resume that restarts the positions and the schedule, while the loss continues."""
    previous_run = log.previous
    if not (previous_run and previous_run.loss and log.loss):
        return []
    initial_loss = previous_run.loss.values[0]
    final_loss = np.median(previous_run.loss.values[-_FINAL_LOSS_ROWS:])
    loss_tolerance = _LOSS_CONTINUITY_TOLERANCE * (initial_loss - final_loss)
    has_trained = final_loss < _MAX_TRAINED_LOSS_FRACTION * initial_loss
    continues_loss = has_trained and abs(log.loss.values[0] - final_loss) < loss_tolerance

    row_count = min(len(previous_run.rates), len(log.rates))
    repeats_schedule = row_count >= _MIN_REPEATED_ROWS and np.allclose(
        previous_run.rates[:row_count], log.rates[:row_count], rtol=_REPEAT_TOLERANCE, atol=0
    )
    final_lr = float(previous_run.rates[-1])
    final_fraction = final_lr / (previous_run.rates.max() or 1)
    was_interrupted = MAX_REMAINING_DECAY < final_fraction < _MAX_DECAYED_FRACTION
    if not (continues_loss and repeats_schedule and was_interrupted):
        return []
    return [Discontinuity(float(log.positions[0]), final_lr, float(log.rates[0]), is_reset=True)]
