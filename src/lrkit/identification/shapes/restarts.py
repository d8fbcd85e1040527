"""Estimation of the arguments of a cosine schedule with warm restarts (SGDR)."""

import numpy as np

from lrkit.identification.result import Candidate, ScheduleFit
from lrkit.identification.rounding import MAX_ROUND_DIGITS, list_roundings, round_significant
from lrkit.identification.samples import Samples
from lrkit.identification.shapes.event_intervals import EventIntervals

#: A cycle's length is the difference of two logged positions, so it is uncertain by this many
#: logging intervals. A further fraction allows for a `mult` that is only estimated.
CYCLE_LENGTH_TOLERANCE_INTERVALS = 1.5
_CYCLE_LENGTH_TOLERANCE_FRACTION = 0.02
_COMMON_MULTS = (1, 2, 3)
#: The significant digits of a peak that is read from the rows, and of a fitted `peak_decay`.
_PEAK_DIGITS = 4
_PEAK_DECAY_DIGITS = 2


def has_regular_cycles(samples: Samples, start_indices: list[int]) -> bool:
    """Return whether the lengths of the cycles that end at `start_indices` grow by one factor."""
    if len(start_indices) < 2:
        return False
    lengths = np.diff(samples.positions[start_indices], prepend=min(samples.first_position, 1))
    mults: list[float] = [*_COMMON_MULTS]
    if len(lengths) > 2:
        lengths = lengths[1:]  # the first cycle may include a warmup
        mults.append((lengths[-1] / lengths[0]) ** (1 / (len(lengths) - 1)))
    tolerances = (
        CYCLE_LENGTH_TOLERANCE_INTERVALS * samples.logging_interval
        + _CYCLE_LENGTH_TOLERANCE_FRACTION * lengths[1:]
    )
    return any(
        np.all(np.abs(lengths[1:] - mult * lengths[:-1]) <= mult * tolerances) for mult in mults
    )


def fit_restarts(
    samples: Samples,
    start_indices: list[int],
    first_fit: ScheduleFit,
    second_fit: ScheduleFit,
    floor: float,
) -> ScheduleFit:
    """Estimate the arguments of `sgdr`.

    Args:
        samples: All rows.
        start_indices: The first row of each cycle after the first.
        first_fit: The fit of the first cycle.
        second_fit: The fit of the second cycle, with positions counted from its first row.
        floor: The learning rate at the end of a cycle.

    Returns:
        A fit of shape "sgdr".
    """
    offset = first_fit.offset
    uncertain_rows = 2 if second_fit.warmup else 1  # a trough may be the first row of a warmup
    previous_indices = np.maximum(np.array(start_indices) - uncertain_rows, 0)
    intervals = EventIntervals(
        lows=samples.positions[previous_indices] - offset,
        highs=samples.positions[start_indices] - offset,
    )
    peak = first_fit.peak
    if first_fit.shape != "cosine":
        peak = round_significant(samples[: start_indices[0]].max_lr, _PEAK_DIGITS)
    peak_decay = min(round_significant(second_fit.peak / peak, _PEAK_DECAY_DIGITS), 1)

    first_arguments = first_fit.candidates[0].arguments if first_fit.candidates else {}
    arguments = {
        name: value for name, value in first_arguments.items() if name.startswith("warmup")
    }
    arguments["floor"] = floor
    arguments["rewarm"] = second_fit.warmup
    if first_fit.warmup and second_fit.warmup:  # the first is measured from a known start
        arguments["rewarm"] = first_fit.warmup
    candidates = tuple(
        Candidate("sgdr", peak, {"period": period, "mult": mult, "peak_decay": decay, **arguments})
        for period, mult in _list_periods_and_mults(intervals, first_fit.total, second_fit.total)
        for decay in dict.fromkeys([1, peak_decay])
    )
    restarts = tuple(float(position + offset) for position in intervals.estimate_positions())
    return ScheduleFit(
        "sgdr", peak, offset, first_fit.warmup, floor, restarts=restarts, candidates=candidates
    )


def _list_periods_and_mults(
    intervals: EventIntervals, first_total: float | None, second_total: float | None
) -> list[tuple[float, float]]:
    """Return the plausible pairs of `period` and `mult`, the simplest first."""
    lengths = np.diff(intervals.highs, prepend=0)
    growth = lengths[-1] / lengths[-2] if len(lengths) > 1 else (second_total or 0) / lengths[0]
    pairs = []
    for mult in dict.fromkeys([1, *list_roundings(max(growth, 1), MAX_ROUND_DIGITS), 2]):
        with np.errstate(over="ignore"):
            multiples = np.cumsum(float(mult) ** np.arange(len(lengths)))
        estimate = intervals.estimate_period(multiples)
        pairs += [(period, mult) for period in dict.fromkeys([estimate, first_total or estimate])]
    return pairs
