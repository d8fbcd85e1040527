"""Detection of runs of rows in which the learning rate is 0."""

import numpy as np

from lrkit.audit import faults
from lrkit.audit.faults import Fault
from lrkit.identification.result import ScheduleFit
from lrkit.identification.samples import Samples
from lrkit.identification.shapes.warmup import MAX_SKIPPED_STEPS
from lrkit.logs import Log

#: A learning rate below this fraction of the peak no longer changes the weights, and counts as 0.
_ZERO_FRACTION = 1e-10
#: Fewer rows, or a smaller fraction of the run, are the normal zeros at the ends of a schedule.
_MIN_ZERO_ROWS = 3
_MIN_ZERO_RUN_FRACTION = 0.03
#: Final zeros are part of the decay unless the drop to 0 is this many times the previous decrease.
_MIN_ABRUPT_DROP_RATIO = 4
#: Initial zeros over more than this fraction of the log are not explained by skipped steps.
_MAX_SKIPPED_FRACTION = 1 / 4
#: Initial zeros are a rounded warmup if the next value is below this many tolerances, which is
#: one unit of the last digit.
_MAX_FIRST_NONZERO_TOLERANCES = 3
#: A fitted decay explains final zeros only if the last nonzero value is below this fraction of
#: the peak.
_MAX_LAST_NONZERO_FRACTION = 0.2
#: An exponential decay may be printed as 0 for this fraction of the log. If it is 0 for longer,
#: its factor is too small.
_MAX_EXPONENTIAL_ZERO_FRACTION = 1 / 2
#: Without a fitted decay, final zeros are due to rounding if the tolerance exceeds this fraction of
#: the peak, and the last nonzero value is below this many tolerances, so that a drop by a factor
#: of 10 is printed as 0.
_MIN_COARSE_TOLERANCE = 2e-3
_MAX_LAST_NONZERO_TOLERANCES = 12


def remove_zero_runs(samples: Samples) -> Samples:
    """Return `samples` without long runs of zeros, except a final one that a decay leads to."""
    is_kept = np.ones(len(samples), bool)
    for zero_run in _find_zero_runs(samples):
        is_final = zero_run.stop == len(samples)
        is_kept[zero_run] = is_final and not _is_abrupt_drop(samples, zero_run.start)
    return samples[is_kept]


def detect_zero_lr(samples: Samples, fit: ScheduleFit, log: Log) -> list[Fault]:
    """Return a fault for the first run of zeros that is not due to overflow or rounding."""
    max_skipped_position = min(MAX_SKIPPED_STEPS, _MAX_SKIPPED_FRACTION * samples.position_range)
    for zero_run in _find_zero_runs(samples):
        start, end = samples.positions[zero_run][[0, -1]].tolist()
        is_overflow = log.axis == "step" and zero_run.start == 0 and end < max_skipped_position
        if not is_overflow and not _is_rounded_to_zero(samples, zero_run, fit):
            return [faults.build_zero_lr_fault(log, start, end)]
    return []


def _find_zero_runs(samples: Samples) -> list[slice]:
    """Return the rows of each run of zeros that is long enough to be a fault."""
    is_zero = samples.lrs <= _ZERO_FRACTION * samples.max_lr
    boundaries = np.flatnonzero(np.diff(is_zero, prepend=False, append=False))
    starts, stops = boundaries.reshape(-1, 2).T
    lengths = samples.positions[stops - 1] - samples.positions[starts]
    min_length = _MIN_ZERO_RUN_FRACTION * samples.position_range
    is_long = (stops - starts >= _MIN_ZERO_ROWS) & (lengths >= min_length)
    return list(map(slice, starts[is_long].tolist(), stops[is_long].tolist()))


def _is_abrupt_drop(samples: Samples, zero_index: int) -> bool:
    """Return whether a decay jumps to 0 at `zero_index`, long before its slope would reach 0."""
    if zero_index < 2:
        return False
    previous_lr, last_lr = samples.lrs[zero_index - 2 : zero_index]
    return bool(last_lr > _MIN_ABRUPT_DROP_RATIO * (previous_lr - last_lr) > 0)


def _is_rounded_to_zero(samples: Samples, zero_run: slice, fit: ScheduleFit) -> bool:
    """Return whether the zeros are the start of a warmup or the end of a decay, in few digits."""
    tolerance = samples.tolerances[zero_run.start]
    if zero_run.stop < len(samples):
        next_lr = samples.lrs[zero_run.stop]
        return bool(zero_run.start == 0 and next_lr < _MAX_FIRST_NONZERO_TOLERANCES * tolerance)
    previous_lr = samples.lrs[zero_run.start - 1]
    if fit.end_position is not None and previous_lr < _MAX_LAST_NONZERO_FRACTION * samples.max_lr:
        max_overrun = max(_MIN_ZERO_RUN_FRACTION * samples.position_range, samples.max_lag)
        return samples.last_position - fit.end_position < max_overrun
    if fit.shape == "exponential":
        zero_length = samples.last_position - samples.positions[zero_run.start]
        return bool(zero_length < _MAX_EXPONENTIAL_ZERO_FRACTION * samples.position_range)
    is_coarse = tolerance > _MIN_COARSE_TOLERANCE * samples.max_lr
    is_near_zero = previous_lr < _MAX_LAST_NONZERO_TOLERANCES * tolerance
    return bool(zero_run.start and is_coarse and is_near_zero)
