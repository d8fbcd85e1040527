"""Identification of a piecewise constant learning rate."""

import numpy as np

from lrkit.identification.result import Candidate, ScheduleFit, Shape
from lrkit.identification.rounding import find_shortest_decimal
from lrkit.identification.samples import FLOAT32_EPSILON, Samples
from lrkit.identification.shapes.event_intervals import EventIntervals
from lrkit.identification.shapes.plateaus import are_plateau_drops
from lrkit.identification.shapes.warmup import Warmup
from lrkit.logs import Log

#: A level below this many tolerances has too few digits to estimate the factor from.
_MIN_PRECISE_LEVEL_TOLERANCES = 20
#: The last level is ignored only if this many remain, since any two levels have a common factor.
_MIN_LEVELS_FOR_FACTOR = 3
#: Rounding may change the estimated factor by at most this fraction, however few digits there are.
_MAX_FACTOR_ROUNDING = 0.1
#: A level may differ by this fraction from the power of the rounded factor.
_LEVEL_TOLERANCE = 0.01
#: The peak is printed directly, so it is rounded within only this fraction of its tolerance.
_PEAK_ROUNDING_FRACTION = 0.01
#: At least this many drops by at least this factor, spaced by one epoch to within this fraction,
#: are an exponential decay that is stepped once per epoch.
_MIN_EXPONENTIAL_DROPS = 8
_MIN_EXPONENTIAL_FACTOR = 0.8
_EPOCH_LENGTH_TOLERANCE = 0.1
#: With at most this many drops, their positions are weak evidence for "step" or "plateau".
_MAX_AMBIGUOUS_DROPS = 3

_AMBIGUOUS_DROPS_CAVEAT = (
    "The learning rates alone do not distinguish scheduled drops from drops on a plateau."
)


def find_drop_factor(samples: Samples) -> float | None:
    """Return the factor common to all drops, or None. The last drop may be clipped by a floor."""
    levels = samples[np.append(0, samples.change_indices)]
    unclipped_levels = levels[: max(len(levels) - 1, _MIN_LEVELS_FOR_FACTOR)]
    for compared_levels in (levels, unclipped_levels):
        factor = _estimate_factor(compared_levels)
        expected_lrs = compared_levels.lrs[0] * factor ** np.arange(len(compared_levels))
        tolerances = 2 * compared_levels.tolerances + _LEVEL_TOLERANCE * expected_lrs
        if factor < 1 and np.all(np.abs(expected_lrs - compared_levels.lrs) <= tolerances):
            return factor
    return None


def fit_step_decay(samples: Samples, warmup: Warmup, log: Log) -> ScheduleFit:
    """Identify a learning rate that is constant between drops.

    Args:
        samples: The rows from the peak on.
        warmup: The warmup before them.
        log: The source of the validation loss and the logged settings.

    Returns:
        A fit of shape "constant", "step", "plateau" or "exponential".
    """
    printing_error = _PEAK_ROUNDING_FRACTION * float(samples.tolerances[0])
    peak = find_shortest_decimal(samples.max_lr, printing_error + FLOAT32_EPSILON * samples.max_lr)
    if samples.is_constant:
        constant_candidate = Candidate("constant", peak, warmup.build_arguments())
        return ScheduleFit(
            "constant",
            peak,
            warmup.offset,
            warmup.length,
            floor=peak,
            candidates=(constant_candidate,),
        )

    intervals = EventIntervals(
        lows=samples.positions[samples.change_indices - 1] - warmup.offset,
        highs=samples.positions[samples.change_indices] - warmup.offset,
    )
    drops = intervals.estimate_positions()
    every = intervals.estimate_period(np.arange(1, len(drops) + 1))
    factor = find_drop_factor(samples)
    floor = find_shortest_decimal(samples.lrs[-1], FLOAT32_EPSILON * samples.lrs[-1])
    candidates: tuple[Candidate, ...] = ()
    if factor:
        unclipped_floor = peak * factor ** len(drops)
        is_clipped = floor > unclipped_floor * (1 + _LEVEL_TOLERANCE) + samples.tolerances[-1]
        arguments = {"factor": factor, **warmup.build_arguments(floor if is_clipped else 0.0)}
        candidates = (
            Candidate("step_decay", peak, {"every": every, **arguments}),
            Candidate("multistep", peak, {"at": drops, **arguments}),
        )

    shape: Shape = "step"
    if are_plateau_drops(intervals, warmup.offset, log):
        shape = "plateau"
    elif factor and _is_exponential_per_epoch(factor, len(drops), every, log):
        shape = "exponential"
    is_ambiguous = not log.schedulers and len(drops) <= _MAX_AMBIGUOUS_DROPS
    return ScheduleFit(
        shape,
        peak,
        warmup.offset,
        warmup.length,
        floor,
        drops=tuple(drop + warmup.offset for drop in drops),
        candidates=candidates,
        caveats=(_AMBIGUOUS_DROPS_CAVEAT,) if is_ambiguous else (),
    )


def _estimate_factor(levels: Samples) -> float:
    """Return the rounded geometric mean of the ratios between levels that have enough digits."""
    precise_count = int(np.sum(levels.lrs > _MIN_PRECISE_LEVEL_TOLERANCES * levels.tolerances))
    drop_count = max(precise_count - 1, 1)
    last_lr = float(levels.lrs[drop_count])
    mean_factor = (last_lr / float(levels.lrs[0])) ** (1 / drop_count)
    relative_error = 2 * float(levels.tolerances[drop_count]) / (last_lr or 1) / drop_count
    tolerance = mean_factor * min(relative_error, _MAX_FACTOR_ROUNDING)
    return find_shortest_decimal(mean_factor, tolerance)


def _is_exponential_per_epoch(factor: float, drop_count: int, every: float, log: Log) -> bool:
    """Return whether a log in steps has many small drops, one per epoch if that length is known."""
    is_gradual = factor >= _MIN_EXPONENTIAL_FACTOR and drop_count >= _MIN_EXPONENTIAL_DROPS
    epoch_length = log.epoch_length or every
    is_per_epoch = abs(every / epoch_length - 1) < _EPOCH_LENGTH_TOLERANCE
    return log.axis == "step" and is_gradual and is_per_epoch
