"""Distinction of scheduled drops from drops that a plateau of the validation loss triggered."""

import numpy as np

from lrkit.array_types import FloatArray
from lrkit.identification.shapes.event_intervals import EventIntervals
from lrkit.logs import Log, Series

#: The fractions of a run at which milestones are commonly set.
_MILESTONE_FRACTIONS = np.append(
    np.arange(3, 10) / 10, [1 / 4, 1 / 3, 2 / 3, 3 / 4, 5 / 6, 11 / 12]
)
#: A schedule rarely has more milestones than this at such fractions.
_MAX_FRACTIONAL_MILESTONES = 4
#: A drop may be logged one position early or late.
_LOGGING_LAGS = (-1, 0, 1)
#: Round milestones are multiples of this many epochs, or of this many steps.
_ROUND_EPOCH_UNIT = 5.0
_ROUND_STEP_UNIT = 500.0
#: The assumed number of steps in an epoch, if the log does not show it.
_DEFAULT_EPOCH_LENGTH = 100
#: This many drops at irregular positions indicate plateaus without further evidence. A log in steps
#: needs more, because a milestone in epochs looks irregular there.
_MIN_IRREGULAR_DROPS = {"epoch": 2, "step": 3}
#: Up to this many irregular drops count as plateaus only if a logged validation loss agrees.
_MAX_DROPS_NEEDING_LOSS = 3
#: A plateau cannot be observed in fewer validation losses than this.
_MIN_LOSSES_BEFORE_DROP = 3


def are_plateau_drops(intervals: EventIntervals, offset: float, log: Log) -> bool:
    """Decide whether a reduce-on-plateau scheduler caused the drops.

    Args:
        intervals: The interval that contains each drop.
        offset: The log position from which `intervals` count.
        log: The source of the validation loss and the logged scheduler names.

    Returns:
        The result of the strongest evidence: the scheduler's name, then even or round positions,
        then a constant patience, then common fractions of the run, then the number of drops.
    """
    if log.schedulers & {"plateau", "step"}:
        return "step" not in log.schedulers
    lagged_intervals = [
        EventIntervals(intervals.lows + lag, intervals.highs + lag) for lag in _LOGGING_LAGS
    ]
    if _has_even_spacing(intervals) or any(
        _are_at_round_positions(shifted_intervals, log) for shifted_intervals in lagged_intervals
    ):
        return False
    # The learning rate may be logged before the scheduler receives that epoch's loss, or after.
    for positions in (intervals.lows, intervals.highs):
        if log.val_loss and _has_constant_patience(log.val_loss, positions + offset):
            return True
    if any(
        _are_at_common_fractions(shifted_intervals, log) for shifted_intervals in lagged_intervals
    ):
        return False
    drop_count = len(intervals.highs)
    if log.val_loss is None or drop_count > _MAX_DROPS_NEEDING_LOSS:
        return drop_count >= _MIN_IRREGULAR_DROPS[log.axis]
    return drop_count > 1 and _has_plateau_before_drops(log.val_loss, intervals.lows + offset)


def _has_even_spacing(intervals: EventIntervals) -> bool:
    """Return whether one period explains several drops, allowing for a lag of one position."""
    multiples = np.arange(1, len(intervals.highs) + 1)
    min_period = np.max((intervals.lows - 1) / multiples)
    max_period = np.min((intervals.highs + 1) / multiples)
    return bool(len(multiples) > 1 and min_period <= max_period)


def _are_at_round_positions(intervals: EventIntervals, log: Log) -> bool:
    """Return whether every interval contains a multiple of one round unit."""
    if log.axis == "epoch":
        units = [_ROUND_EPOCH_UNIT]
    else:
        units = [_ROUND_STEP_UNIT, _ROUND_EPOCH_UNIT * (log.epoch_length or _DEFAULT_EPOCH_LENGTH)]
    widths = intervals.highs - intervals.lows
    return any(np.all(intervals.highs % unit < widths) for unit in units)


def _are_at_common_fractions(intervals: EventIntervals, log: Log) -> bool:
    """Return whether there are few drops, each at a common fraction of the run."""
    if len(intervals.highs) > _MAX_FRACTIONAL_MILESTONES:
        return False
    logged_length = log.positions[-1] + 1 if log.positions[0] == 0 else log.positions[-1]
    milestones = _MILESTONE_FRACTIONS[:, None] * (log.total or logged_length)
    is_inside = (intervals.lows < np.ceil(milestones)) & (np.floor(milestones) <= intervals.highs)
    return bool(is_inside.any(axis=0).all())


def _has_constant_patience(loss: Series, drop_positions: FloatArray) -> bool:
    """Return whether every drop ends a plateau of one length, and no other plateau is as long."""
    indices = np.arange(len(loss.values))
    previous_minima = np.minimum.accumulate(np.append(np.inf, loss.values[:-1]))
    is_improvement = loss.values < previous_minima
    is_drop = np.isin(indices, np.searchsorted(loss.positions, drop_positions, "right") - 1)
    # The scheduler resets its counter at an improvement, and after a drop.
    improvement_resets = np.where(is_improvement, indices, 0)
    drop_resets = np.append(0, np.where(is_drop, indices, 0))[:-1]
    plateau_lengths = indices - np.maximum.accumulate(np.maximum(improvement_resets, drop_resets))
    lengths_at_drops = plateau_lengths[is_drop]
    if len(lengths_at_drops) < len(drop_positions) or np.ptp(lengths_at_drops):
        return False
    # Several drops may have reached the minimum learning rate, after which a plateau has no effect.
    end_index = indices[is_drop][-1] if len(drop_positions) > 1 else indices[-1]
    other_lengths = plateau_lengths[(indices < end_index) & ~is_drop]
    return bool(other_lengths.max(initial=1) < lengths_at_drops[0])


def _has_plateau_before_drops(loss: Series, drop_positions: FloatArray) -> bool:
    """Return whether the last loss before each drop is not the lowest so far."""
    loss_counts = np.searchsorted(loss.positions, drop_positions, "right")
    return all(
        loss_count >= _MIN_LOSSES_BEFORE_DROP and loss.values[:loss_count].argmin() < loss_count - 1
        for loss_count in loss_counts
    )
