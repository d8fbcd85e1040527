"""Inference of a warmup that ends after the last row of a log, or before the first.

The rows do not determine such a warmup, so the estimate is the length that yields a round peak.
"""

import numpy as np

from lrkit.identification.fitting.decay_fit import DecayFit
from lrkit.identification.fitting.lines import Line, compute_line_residual, fit_line
from lrkit.identification.result import Candidate, ScheduleFit
from lrkit.identification.rounding import (
    MAX_ROUND_DIGITS,
    is_round_number,
    list_roundings,
    round_significant,
)
from lrkit.identification.samples import MAX_LOGGING_LAG, MIN_SIGNIFICANT_LAG, Samples
from lrkit.identification.shapes.warmup import (
    WARMUP_ROW_COUNT,
    Warmup,
    estimate_offset,
    round_start_lr,
)
from lrkit.logs import Log

#: Common lengths of a warmup as fractions of the run, the most likely first, and in steps.
_COMMON_WARMUP_FRACTIONS = (0.1, 0.05, 0.03, 0.2, 0.01, 0.02, 0.06)
_COMMON_WARMUP_LENGTHS = [digit * 10.0**power for power in range(7) for digit in (1, 2, 3, 4, 5)]
#: From this many rows on, a constant learning rate with a higher last row is not a warmup.
_MIN_CONSTANT_LOG_ROWS = 4
#: With fewer increases than this, a constant tail is a hold at the peak and not one more increment.
_MIN_INCREMENT_COUNT = 3
#: A line within this many tolerances, one unit of the last digit, is still rising under rounding.
_MAX_ROUNDED_LINE_RESIDUAL = 2
#: A decay that starts within this distance of the position before the first row starts there.
_START_POSITION_TOLERANCE = 0.3
#: The end of a warmup is inferred from a linear decay only if it is known to this fraction of a
#: step. With a larger error, any round peak would imply a nearly whole number of steps.
_MAX_END_UNCERTAINTY = 0.1

_UNFINISHED_WARMUP_CAVEAT = (
    "The log ends in the warmup, so its length and peak are estimates and the decay is unknown."
)


def is_unfinished_warmup(samples: Samples, peak_index: int) -> bool:
    """Return whether the learning rate is still increasing at the end of `samples`.

    The last rows may be equal if the warmup is a staircase, or is printed with few digits.
    """
    peak_rows = samples[peak_index:]
    if not peak_index or not peak_rows.is_constant:
        return False
    if len(peak_rows) == 1:
        return len(samples) < _MIN_CONSTANT_LOG_ROWS or not samples[:peak_index].is_constant
    change_positions = samples.positions[samples.change_indices]
    if len(change_positions) < _MIN_INCREMENT_COUNT:
        return False
    has_repeated_rows = len(samples) > 2 * len(change_positions)
    if has_repeated_rows and peak_rows.position_range <= np.diff(change_positions).min():
        return True  # a staircase whose last level is no longer than the others
    line_residual = compute_line_residual(samples.select_rows(WARMUP_ROW_COUNT))
    return line_residual <= _MAX_ROUNDED_LINE_RESIDUAL


def fit_unfinished_warmup(rise_samples: Samples, log: Log) -> ScheduleFit:
    """Fit a log that ends in its warmup, which determines only the ratio of peak to length.

    Args:
        rise_samples: All rows.
        log: The source of the logged total and warmup settings.

    Returns:
        A fit with the most likely pair of length and peak.
    """
    line = fit_line(rise_samples.select_rows(WARMUP_ROW_COUNT))
    offset = estimate_offset(
        rise_samples, line, rise_samples.last_position + 1, is_linear_rise=False
    )
    length = _estimate_unfinished_length(rise_samples, line, offset, log)
    peak = max(round_significant(line(length + offset), MAX_ROUND_DIGITS), rise_samples.max_lr)
    warmup = Warmup(offset, length, round_start_lr(line(offset), rise_samples))
    return ScheduleFit(
        "other",
        peak,
        offset,
        length,
        ends_in_warmup=True,
        candidates=(Candidate("constant", peak, warmup.build_arguments()),),
        caveats=(_UNFINISHED_WARMUP_CAVEAT,),
    )


def infer_unlogged_warmup(samples: Samples, decay: DecayFit, log: Log) -> Warmup:
    """Infer the warmup and the offset of a log whose first row is already in the decay.

    Args:
        samples: All rows.
        decay: The fit of the rows.
        log: The source of the logged warmup settings.

    Returns:
        The most likely warmup, which usually has a length of 0.
    """
    curve = decay.curve
    if curve.holds_peak:
        return Warmup(samples.default_offset)
    tolerance = 2 * float(samples.tolerances[0])
    if samples.first_position <= 1 and samples.has_integer_positions:
        return Warmup(_infer_decay_offset(samples, decay, tolerance))
    logged_lengths = [length for length in log.warmups if 1 < length <= samples.first_position]
    if curve.kind == "inverse-sqrt":
        return Warmup(0.0, max(logged_lengths, default=0.0))

    offsets = (0.0, 1.0) if samples.has_integer_positions else (0.0,)
    guesses = [Warmup(offset, length) for length in (0.0, *logged_lengths) for offset in offsets]
    if curve.kind == "cosine":
        return _select_cosine_warmup(guesses, samples, decay)
    if curve.kind == "linear" and decay.is_exact:
        guesses += _list_warmups_with_round_peak(samples, decay, tolerance)
    round_guesses = (guess for guess in guesses if is_round_number(curve(guess.end), tolerance))
    return next(round_guesses, Warmup())


def _estimate_unfinished_length(
    rise_samples: Samples, line: Line, offset: float, log: Log
) -> float:
    """Return the most likely length at which `line` has a round value, else the logged length."""
    logged_length = rise_samples.round_position(rise_samples.last_position - offset)
    likely_lengths = [*log.warmups, logged_length, logged_length + 1]
    common_lengths = [np.ceil(fraction * (log.total or 0)) for fraction in _COMMON_WARMUP_FRACTIONS]
    common_lengths += _COMMON_WARMUP_LENGTHS
    for lengths, digits in ((likely_lengths, 2), (common_lengths, 1), (common_lengths, 2)):
        for length in lengths:
            tolerance = 2 * float(rise_samples.tolerances[-1]) * length / (logged_length or 1)
            peak = line(length + offset)
            if length >= logged_length and is_round_number(peak, tolerance, digits):
                return float(length)
    return logged_length


def _infer_decay_offset(samples: Samples, decay: DecayFit, tolerance: float) -> float:
    """Return the position of step 0 in a log that starts with the run and has no warmup."""
    curve = decay.curve
    first_position = samples.first_position
    repeats_first_lr = samples.lrs[0] == samples.lrs[1]
    if repeats_first_lr and abs(curve(first_position) - samples.max_lr) > tolerance:
        return first_position + 1  # the learning rate is logged one step late
    previous_position = first_position - 1
    is_first_lr_round = is_round_number(samples.max_lr, tolerance / 2)
    if is_round_number(curve(previous_position), tolerance) and not is_first_lr_round:
        return previous_position
    if abs(curve.start - previous_position) < _START_POSITION_TOLERANCE and not repeats_first_lr:
        return previous_position
    return first_position


def _select_cosine_warmup(guesses: list[Warmup], samples: Samples, decay: DecayFit) -> Warmup:
    """Return the first guess at whose end the cosine can start, else use the fitted start."""
    for guess in guesses:
        if decay.fix_parameter("start", guess.end):
            return guess
    if decay.is_exact and decay.curve.start > MIN_SIGNIFICANT_LAG:
        return Warmup(0.0, samples.round_position(decay.curve.start))
    return Warmup()


def _list_warmups_with_round_peak(
    samples: Samples, decay: DecayFit, tolerance: float
) -> list[Warmup]:
    """Extrapolate a linear decay backward to the whole steps at which it has a round value."""
    curve = decay.curve
    slope = (curve.peak - curve.floor) / (curve.end - curve.start)
    uncertainty = tolerance / slope
    warmups = []
    for peak in list_roundings(curve(samples.first_position / 2), max_digits=2):
        end = samples.first_position - (peak - samples.max_lr) / slope
        is_whole_step = abs(end - round(end)) <= uncertainty < _MAX_END_UNCERTAINTY
        if is_whole_step and MAX_LOGGING_LAG < end <= samples.first_position:
            warmups.append(Warmup(0.0, round(end)))
    return warmups
