"""Identification of a learning rate that rises gradually: a cosine past its end, or triangles."""

from dataclasses import replace

import numpy as np

from lrkit.identification.features import Rise, is_staircase
from lrkit.identification.filters import remove_repeats
from lrkit.identification.fitting.curves import Curve
from lrkit.identification.fitting.least_squares import fit_curve
from lrkit.identification.fitting.lines import fit_line
from lrkit.identification.result import Candidate, ScheduleFit
from lrkit.identification.rounding import find_shortest_decimal
from lrkit.identification.samples import MAX_CLOSE_DEVIATION, Samples
from lrkit.identification.shapes.single_cycle import fit_single_cycle
from lrkit.logs import Log

#: With fewer distinct learning rates, the log is too sparse to show how a cycle rises and falls.
_MIN_DISTINCT_LRS = 3
#: The number of rows in which they are counted, and the number that a cosine is fitted to. Both
#: bound the run time.
_COUNTED_ROW_COUNT = 1000
_FITTED_ROW_COUNT = 600
#: A rise shorter than this fraction of a cosine's fall, or of a triangle's period, is a restart.
_MIN_RISE_FRACTION = 0.3
#: From this many rises on, two complete troughs fix the period. The last may be partial.
_MIN_RISES_FOR_PERIOD = 3
#: Initial guesses of the half period, relative to the estimate from the troughs. They are dense,
#: because a periodic fit has many local minima.
_HALF_PERIOD_MULTIPLES = np.linspace(0.9, 1.1, 21).tolist()
#: Fewer rows than this before the first peak do not distinguish a cosine rise from a warmup.
_MIN_INITIAL_RISE_ROWS = 3
#: The distances between the troughs of triangles may differ from their mean by this fraction.
_PERIOD_TOLERANCE = 0.2
#: The apex of a triangle lies between rows, and is rounded within this fraction of the peak.
_APEX_TOLERANCE = 1 / 500
#: The values of `height_decay` in Smith's "triangular" and "triangular2" policies.
_HEIGHT_DECAYS = (1, 0.5)


def fit_oscillation(samples: Samples, rises: list[Rise], log: Log) -> ScheduleFit | None:
    """Identify a periodic cosine or a triangular schedule.

    Args:
        samples: All rows.
        rises: The result of `find_rises`, which is not empty.
        log: The source of the axis and the logged settings.

    Returns:
        The fit, or None if the learning rate jumps up or has no regular period.
    """
    if len(np.unique(samples.select_rows(_COUNTED_ROW_COUNT).lrs)) < _MIN_DISTINCT_LRS:
        return None
    peak_index = samples[: rises[0].trough_index + 1].peak_index
    cosine_fit = _fit_periodic_cosine(samples, rises, peak_index, log)
    return cosine_fit or _fit_triangles(samples, rises, peak_index)


def _fit_periodic_cosine(
    samples: Samples, rises: list[Rise], peak_index: int, log: Log
) -> ScheduleFit | None:
    """Fit one cosine to all rows from the first peak, at `peak_index`, on."""
    positions = samples.positions
    peak_position = float(positions[peak_index])
    trough_position = float(positions[rises[0].trough_index])
    half_period = trough_position - peak_position
    if len(rises) >= _MIN_RISES_FOR_PERIOD:
        period_count = len(rises) - 2
        distance = float(positions[rises[-2].trough_index]) - trough_position
        half_period = distance / (2 * period_count)
    if _is_abrupt_rise(samples, rises[0], peak_index, half_period):
        return None

    rows = samples[peak_index + 1 :] if peak_index else samples  # the peak row may be warmup
    if is_staircase(rows):
        rows = remove_repeats(rows)
    rows = rows.select_rows(_FITTED_ROW_COUNT)
    guesses = [
        Curve("periodic-cosine", start, start + half_period * multiple)
        for start in (trough_position - half_period, peak_position)
        for multiple in _HALF_PERIOD_MULTIPLES
    ]
    curve = fit_curve(rows, guesses, {"start", "end", "peak", "floor"})
    if not curve.compute_deviation(rows) < MAX_CLOSE_DEVIATION:
        return None
    has_initial_rise = peak_index >= _MIN_INITIAL_RISE_ROWS
    if has_initial_rise and curve.compute_deviation(samples[:peak_index]) < MAX_CLOSE_DEVIATION:
        return ScheduleFit("cyclic", samples.max_lr)  # it starts in a trough, so it is intended
    first_cycle = samples[positions <= max(curve.end, positions[peak_index + 1])]
    fit = fit_single_cycle(first_cycle, log)
    total = samples.round_position(curve.end - fit.offset)
    return replace(fit, shape="cosine", total=total, rebounds=True)


def _is_abrupt_rise(samples: Samples, rise: Rise, peak_index: int, half_period: float) -> bool:
    """Return whether `rise` is far shorter than the fall before it, and not truncated."""
    if rise.crest_index == len(samples) - 1:
        return False
    rise_length = samples.positions[rise.crest_index] - samples.positions[rise.trough_index]
    rise_rows = rise.crest_index - rise.trough_index
    fall_rows = rise.trough_index - peak_index
    return bool(rise_length < _MIN_RISE_FRACTION * half_period or rise_rows == 1 < fall_rows)


def _fit_triangles(samples: Samples, rises: list[Rise], peak_index: int) -> ScheduleFit | None:
    """Take the floor from the first rise, and the period from the fall to the last trough."""
    if peak_index < 2 or not _has_regular_triangles(samples, rises, peak_index):
        return None
    offset = samples.default_offset
    rise_line = fit_line(samples[:peak_index])
    floor_tolerance = float(samples.tolerances[0]) + 2 * rise_line.slope
    floor = find_shortest_decimal(max(rise_line(offset), 0), floor_tolerance)

    trough_index = rises[-1].trough_index
    crest_index = rises[-2].crest_index if len(rises) > 1 else peak_index
    # The rows at the crest and the trough may lie on the adjacent sides. A line needs two rows.
    first_index = crest_index + 1 if trough_index - crest_index > 2 else crest_index
    fall_line = fit_line(samples[first_index : max(trough_index, crest_index + 2)])
    if fall_line.slope < 0:
        last_trough = (floor - fall_line.intercept) / fall_line.slope
    else:
        last_trough = float(samples.positions[trough_index])
    period = samples.round_position((last_trough - offset) / len(rises))

    apex = floor + rise_line.slope * period / 2
    peak = max(find_shortest_decimal(apex, _APEX_TOLERANCE * samples.max_lr), samples.max_lr)
    candidates = tuple(
        Candidate("cyclic", peak, {"period": period, "floor": floor, "height_decay": height_decay})
        for height_decay in _HEIGHT_DECAYS
    )
    return ScheduleFit("cyclic", peak, offset, floor=floor, candidates=candidates)


def _has_regular_triangles(samples: Samples, rises: list[Rise], peak_index: int) -> bool:
    """Return whether the troughs are evenly spaced, and no rise or first fall is abrupt."""
    positions = samples.positions
    troughs = positions[[rise.trough_index for rise in rises]]
    side_lengths = [positions[peak_index] - positions[0], troughs[0] - positions[peak_index]]
    side_lengths += [
        positions[rise.crest_index] - positions[rise.trough_index]
        for rise in rises
        if rise.crest_index < len(samples) - 1
    ]
    mean_period = float(troughs[-1] - positions[0]) / len(rises)
    is_periodic = np.allclose(
        np.diff(troughs), mean_period, rtol=_PERIOD_TOLERANCE, atol=samples.logging_interval
    )
    return bool(is_periodic and min(side_lengths) >= _MIN_RISE_FRACTION * mean_period)
