"""Identification of a schedule with one rise and one fall: a warmup and the decay after it."""

from dataclasses import replace

import numpy as np

from lrkit.identification.features import is_staircase
from lrkit.identification.filters import remove_repeats
from lrkit.identification.fitting.decay_fit import DecayFit
from lrkit.identification.fitting.decay_search import DecayBounds, find_simplest_decay
from lrkit.identification.result import ScheduleFit
from lrkit.identification.samples import MIN_SIGNIFICANT_LAG, Samples
from lrkit.identification.shapes.one_cycle import has_three_phases
from lrkit.identification.shapes.partial_warmup import (
    fit_unfinished_warmup,
    infer_unlogged_warmup,
    is_unfinished_warmup,
)
from lrkit.identification.shapes.smooth_decay import classify_decay
from lrkit.identification.shapes.step_decay import find_drop_factor, fit_step_decay
from lrkit.identification.shapes.warmup import (
    MAX_COSINE_START_RATIO,
    Warmup,
    find_multiplicative_warmup_end,
    fit_warmup,
)
from lrkit.logs import Log

#: A constant learning rate before the peak is a training stage, and not a constant warmup, if it
#: has more than this fraction of the rows and more than this many rows.
_MAX_CONSTANT_WARMUP_FRACTION = 1 / 4
_MAX_CONSTANT_WARMUP_ROWS = 3
#: Two rows show a single decrease, which fits any shape.
_MIN_DECAY_ROWS = 3
#: Without a common factor, more drops than this are an unknown curve and not a step decay. The
#: limit is lower if the rows are not a clear staircase.
_MAX_STAIRCASE_DROPS = 20
_MAX_IRREGULAR_DROPS = 7

#: The rows needed from the peak on before the fit may omit the first row of a log, the first two
#: rows of a decay, or its first three and its last. With fewer, the rest would fit any curve.
_MIN_ROWS_TO_SKIP_FIRST = 5
_MIN_ROWS_TO_SKIP_TWO = 6
_MIN_ROWS_TO_TRIM = 13
_TRIMMED_LEADING_ROWS = 3

#: A staircase may be a rounded smooth decay if it has at least this many drops, or its drops are
#: below this many tolerances (one unit of the last digit is 2), or it stays above this fraction.
_MIN_ROUNDED_DROPS = 4
_MAX_ROUNDED_DROP_TOLERANCES = 3
_MIN_SHALLOW_DECAY_FRACTION = 0.8
#: A curve through the levels of a staircase needs this many drops, as it fits a few milestones
#: by chance. Fewer suffice if they are evenly spaced, within this fraction, and the fit is exact.
_MIN_SAMPLED_DROPS = 5
_MIN_EVENLY_SAMPLED_DROPS = 3
_EVEN_SPACING_TOLERANCE = 0.05
#: The highest row is in the warmup if it lies below the decay by this many deviations of the fit.
_MIN_PEAK_DEFICIT_DEVIATIONS = 3


def fit_single_cycle(samples: Samples, log: Log) -> ScheduleFit:
    """Identify a schedule whose learning rate does not increase again after it has decreased.

    Args:
        samples: The rows of the cycle.
        log: The source of the axis and the logged settings.

    Returns:
        The fit. Its shape is "other" if no known shape explains the samples.
    """
    peak_index = find_multiplicative_warmup_end(samples) or samples.peak_index
    if is_unfinished_warmup(samples, peak_index):
        return fit_unfinished_warmup(samples, log)
    rise_samples = samples[:peak_index]
    fall_samples = samples[peak_index:]
    max_warmup_rows = max(_MAX_CONSTANT_WARMUP_FRACTION * len(samples), _MAX_CONSTANT_WARMUP_ROWS)
    if len(rise_samples) > max_warmup_rows and rise_samples.is_constant:
        return ScheduleFit("other", samples.max_lr)

    warmup_to_peak = fit_warmup(rise_samples, fall_samples, lambda _: samples.max_lr)
    if fall_samples.is_constant or ("plateau" in log.schedulers and find_drop_factor(fall_samples)):
        return fit_step_decay(fall_samples, warmup_to_peak, log)
    unknown_fit = ScheduleFit("other", samples.max_lr, warmup_to_peak.offset, warmup_to_peak.length)
    if len(fall_samples) < _MIN_DECAY_ROWS and peak_index:
        return unknown_fit

    has_staircase = is_staircase(fall_samples) and len(fall_samples) >= _MIN_DECAY_ROWS
    fit_decay = _fit_decay_to_staircase if has_staircase else _fit_smooth_decay
    decay = fit_decay(samples, peak_index, log)
    if decay:
        decay, warmup = _join_warmup_and_decay(samples, peak_index, decay, log)
        return classify_decay(decay, warmup, samples, log)
    if _is_step_decay(fall_samples, has_staircase):
        return fit_step_decay(fall_samples, warmup_to_peak, log)
    if has_three_phases(samples, warmup_to_peak):
        return replace(unknown_fit, shape="one-cycle")
    return unknown_fit


def fit_later_cycle(samples: Samples, log: Log) -> ScheduleFit:
    """Identify a cycle after a restart or a resume, as if the run began at its first row."""
    shifted_samples = replace(samples, positions=samples.positions - samples.first_position)
    return fit_single_cycle(shifted_samples, replace(log, total=None, warmups=()))


def _is_step_decay(fall_samples: Samples, has_staircase: bool) -> bool:
    """Return whether rows that fit no smooth curve have few drops, or drops by one factor."""
    drop_count = len(fall_samples.change_indices)
    repeat_count = len(fall_samples) - 1 - drop_count
    max_drops = _MAX_STAIRCASE_DROPS if has_staircase else min(repeat_count, _MAX_IRREGULAR_DROPS)
    return drop_count <= max_drops or (repeat_count > 1 and bool(find_drop_factor(fall_samples)))


def _fit_smooth_decay(samples: Samples, peak_index: int, log: Log) -> DecayFit | None:
    """Fit a decay, and omit irregular rows at its ends if that is necessary."""
    decay = _fit_decay_from_peak(samples, peak_index, log)
    if (
        peak_index
        and len(samples) - peak_index >= _MIN_ROWS_TO_SKIP_TWO
        and not _is_exact_fit(decay)
    ):
        # The decay may start one row after the warmup ends.
        delayed_decay = _fit_decay_from_peak(samples, peak_index, log, skipped_rows=2)
        if _is_exact_fit(delayed_decay):
            return delayed_decay
    return decay or _fit_trimmed_decay(samples, peak_index, log)


def _fit_decay_to_staircase(samples: Samples, peak_index: int, log: Log) -> DecayFit | None:
    """Fit a smooth decay that is printed with few digits, or is stepped once per epoch."""
    fall_samples = samples[peak_index:]
    decay = None
    if _may_be_rounded_decay(fall_samples):
        decay = _fit_decay_from_peak(samples, peak_index, log)
    if _is_exact_fit(decay):
        return decay
    drop_count = len(fall_samples.change_indices)
    drop_intervals = np.diff(fall_samples.positions[fall_samples.change_indices])
    is_evenly_spaced = np.allclose(drop_intervals, drop_intervals[:1], rtol=_EVEN_SPACING_TOLERANCE)
    min_drops = _MIN_EVENLY_SAMPLED_DROPS if is_evenly_spaced else _MIN_SAMPLED_DROPS
    if drop_count < min_drops or find_drop_factor(fall_samples):
        return None
    decay = _fit_decay_from_peak(remove_repeats(samples, peak_index), peak_index, log) or decay
    if drop_count < _MIN_SAMPLED_DROPS:
        return decay if _is_exact_fit(decay) else None
    return decay or _fit_trimmed_decay(samples, peak_index, log)


def _may_be_rounded_decay(fall_samples: Samples) -> bool:
    """Return whether a staircase has drops so many or so small that rounding may cause them."""
    drop_count = len(fall_samples.change_indices)
    is_last_digit_drop = (
        -np.diff(fall_samples.lrs) < _MAX_ROUNDED_DROP_TOLERANCES * fall_samples.tolerances[1:]
    )
    return bool(
        drop_count >= _MIN_ROUNDED_DROPS
        or (drop_count > 1 and is_last_digit_drop.all())
        or fall_samples.lrs[-1] > _MIN_SHALLOW_DECAY_FRACTION * fall_samples.max_lr
    )


def _fit_trimmed_decay(samples: Samples, peak_index: int, log: Log) -> DecayFit | None:
    """Fit a decay without the transition from the warmup and without the last row."""
    if len(samples) - peak_index < _MIN_ROWS_TO_TRIM:
        return None
    return _fit_decay_from_peak(samples[:-1], peak_index, log, _TRIMMED_LEADING_ROWS)


def _is_exact_fit(decay: DecayFit | None) -> bool:
    return decay is not None and decay.is_exact


def _fit_decay_from_peak(
    samples: Samples, peak_index: int, log: Log, skipped_rows: int = 1
) -> DecayFit | None:
    """Fit the rows from the peak on, without the first `skipped_rows` if those may be warmup."""
    fall_samples = samples[peak_index:]
    if peak_index:
        should_skip = len(fall_samples) >= _MIN_DECAY_ROWS
    else:
        may_precede_decay = samples.first_position > 1 or fall_samples.lrs[0] == fall_samples.lrs[1]
        should_skip = may_precede_decay and len(fall_samples) >= _MIN_ROWS_TO_SKIP_FIRST
    hold_end = float(
        fall_samples.positions[
            0 if fall_samples.is_constant else fall_samples.change_indices[0] - 1
        ]
    )
    min_start = min(samples.first_position, 0) - MIN_SIGNIFICANT_LAG * samples.resolution
    max_start = float(fall_samples.positions[min(1, len(fall_samples) - 1)]) + samples.resolution
    if samples.change_indices[0] < peak_index:  # a cosine rise is printed as the peak early
        max_start = max(max_start, min(hold_end, MAX_COSINE_START_RATIO * max_start))
    bounds = DecayBounds(min_start, max_start, hold_end)
    return find_simplest_decay(
        fall_samples[skipped_rows:] if should_skip else fall_samples, bounds, log.total
    )


def _join_warmup_and_decay(
    samples: Samples, peak_index: int, decay: DecayFit, log: Log
) -> tuple[DecayFit, Warmup]:
    """Fit the warmup, and make the decay start at its end unless the peak is held."""
    curve = decay.curve
    warmup_rows = peak_index
    if _is_peak_row_in_warmup(samples, peak_index, decay):
        warmup_rows += 1
    if warmup_rows == 1 and curve.has_identifiable_start:  # only the decay shows the length
        curve = decay.round_parameters("start").curve
    if warmup_rows:
        decay_start = curve.start if curve.has_identifiable_start else None
        warmup = fit_warmup(
            samples[:warmup_rows], samples[warmup_rows:], curve.__call__, decay_start
        )
    else:
        warmup = infer_unlogged_warmup(samples, decay, log)

    if curve.kind == "inverse-sqrt" and not warmup.length:  # the formula is infinite at step 0
        decay = decay._replace(curve=curve._replace(holds_peak=True))
    elif curve.has_identifiable_start:
        decay = decay.fix_to_first_match("start", [warmup.end])
    elif not curve.holds_peak:
        decay = decay._replace(curve=curve.move_start(warmup.end))
    return decay, warmup


def _is_peak_row_in_warmup(samples: Samples, peak_index: int, decay: DecayFit) -> bool:
    """Return whether the highest row lies below the decay, or before the start of a cosine."""
    position = samples.positions[peak_index]
    if not peak_index and position <= samples.max_lag:
        return False
    curve = decay.curve
    fit_error = _MIN_PEAK_DEFICIT_DEVIATIONS * decay.deviation * samples.max_lr
    if curve(position) - samples.lrs[peak_index] > 2 * samples.tolerances[peak_index] + fit_error:
        return True
    starts_later = curve.start > position + samples.resolution / 2
    return bool(curve.has_identifiable_start and starts_later and decay.is_exact)
