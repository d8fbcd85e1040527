"""Model selection: the simplest curve that fits a decreasing learning rate."""

from typing import NamedTuple

import numpy as np

from lrkit.identification.fitting.curves import Curve
from lrkit.identification.fitting.decay_fit import DecayFit
from lrkit.identification.fitting.least_squares import fit_curve
from lrkit.identification.samples import MAX_CLOSE_DEVIATION, MAX_EXACT_RESIDUAL, Samples

#: Bounds the run time: this many rows are taken from all samples, and as many from the decay.
_FITTED_ROW_COUNT = 80
#: Initial guesses of a decay's length, as multiples of its logged part.
_LENGTH_GUESSES = (
    0.1, 0.3, 0.6, 0.8, 0.9, 0.97, 0.995, 1, 1.03, 1.1, 1.3, 1.7, 2.5, 4, 8, 20, 60, 300,
)  # fmt: skip
_POWER_GUESSES = (0.5, 1, 2, 4)
#: The number of initial guesses of where a hold ends, between its last row and the next.
_HOLD_END_GUESS_COUNT = 4

#: Families from this complexity on have a third parameter, and fit any few rows.
_FLEXIBLE_COMPLEXITY = 3
#: Exact fits within this complexity of the simplest are compared, and reported as alternatives.
_COMPLEXITY_MARGIN = 0.3
#: Among inexact fits, one more parameter must reduce the log of the deviation by this much.
_COMPLEXITY_PENALTY = 1.2
#: Added to a deviation before its logarithm, so that negligible deviations rank equally.
_NEGLIGIBLE_DEVIATION = 1e-4
#: A flexible curve approximates any data, so its deviation limit is divided by
#: `_DIVISOR_PER_COMPLEXITY * (complexity - _DIVISOR_COMPLEXITY_OFFSET)` where that exceeds 1.
_DIVISOR_PER_COMPLEXITY = 3
_DIVISOR_COMPLEXITY_OFFSET = 2.7
#: Residuals are systematic, not noise, if their mean size is this many times their mean change,
#: and the largest is this many tolerances.
_MIN_SYSTEMATIC_SMOOTHNESS = 3
_MIN_SYSTEMATIC_RESIDUAL = 3
#: With systematic residuals, a simple or a flexible curve may end at this multiple of the last
#: position. One that ends later only resembles the start of a different curve.
_MAX_SIMPLE_EXTRAPOLATION = 2
_MAX_FLEXIBLE_EXTRAPOLATION = 1.15

#: Among exact fits, the complexity of a line or cosine that ends at the logged total is reduced.
_LOGGED_TOTAL_BONUS = 0.6
#: So is that of a cosine through few changes in many rows, which suggest its flat start.
_FLAT_START_BONUS = 0.4
_FLAT_START_CHANGE_COUNT = 4
#: That of a line is increased if it ends beyond this multiple of a completed run.
_OVERLONG_PENALTY = 0.2
_OVERLONG_RATIO = 2


class DecayBounds(NamedTuple):
    """Constraints on the start of a decay, from the rows around the peak.

    Attributes:
        min_start: The earliest position at which a cosine may have its maximum.
        max_start: The latest such position.
        hold_end: The position of the last row that is still at the peak.
    """

    min_start: float
    max_start: float
    hold_end: float


class _Family(NamedTuple):
    """A kind of curve with a set of free parameters.

    Attributes:
        kind: As in `Curve`.
        complexity: About the number of free parameters, with a fraction added for rare schedules.
        extra_parameters: The free parameters other than the peak and the end.
        holds_peak: As in `Curve`.
    """

    kind: str
    complexity: float
    extra_parameters: tuple[str, ...] = ()
    holds_peak: bool = False


#: In order of complexity.
_FAMILIES = [
    _Family("linear", 2),
    _Family("exponential", 2),
    _Family("inverse-sqrt", 2.2),
    _Family("cosine", 2.2, ("start",)),
    _Family("cosine", 3, ("start", "floor")),
    _Family("linear", 3, ("floor",)),
    _Family("exponential", 3.1, ("floor",)),
    _Family("polynomial", 3.2, ("power",)),
    _Family("linear", 3.2, ("start",), holds_peak=True),
    _Family("geometric", 3.4, ("power",)),
    _Family("cosine", 3.4, ("start",), holds_peak=True),
    _Family("exponential", 3.4, ("start",), holds_peak=True),
    _Family("inverse-sqrt", 3.4, ("start",), holds_peak=True),
    _Family("sqrt", 3.6, ("start",), holds_peak=True),
    _Family("square", 3.6, ("start",), holds_peak=True),
    _Family("inverse-time", 3.6, ("power",)),
    _Family("polynomial", 4, ("power", "floor")),
    _Family("linear", 4, ("start", "floor"), holds_peak=True),
    _Family("cosine", 4, ("start", "floor"), holds_peak=True),
    _Family("sqrt", 4.2, ("start", "floor"), holds_peak=True),
    _Family("geometric", 4.4, ("start", "power"), holds_peak=True),
    _Family("polynomial", 4.4, ("start", "power"), holds_peak=True),
    _Family("polynomial", 5, ("start", "power", "floor"), holds_peak=True),
]


class _FamilyFit(NamedTuple):
    complexity: float
    decay: DecayFit


def find_simplest_decay(
    samples: Samples, bounds: DecayBounds, logged_total: float | None
) -> DecayFit | None:
    """Fit each family of curves, and select one.

    Args:
        samples: The rows from the peak on.
        bounds: The constraints on the start of the decay.
        logged_total: The length of the run, if the log states it.

    Returns:
        The simplest exact fit, else the best close fit, else None.
    """
    decay_end = samples.positions[np.append(0, samples.change_indices)[-1]]
    subsample = _select_fitted_rows(samples, bounds.hold_end, decay_end)
    exact_fits: list[_FamilyFit] = []
    close_fits: list[_FamilyFit] = []
    for family in _FAMILIES:
        if exact_fits and family.complexity > exact_fits[0].complexity + _COMPLEXITY_MARGIN:
            break
        is_underdetermined = family.complexity >= max(_FLEXIBLE_COMPLEXITY, len(samples))
        if is_underdetermined or (family.holds_peak and bounds.hold_end <= bounds.max_start):
            continue
        start = bounds.hold_end if family.holds_peak else samples.positions[0]
        decay = _fit_family(family, subsample, bounds, start, decay_end)
        if not (decay.curve.peak > decay.curve.floor >= 0 and decay.max_residual < np.inf):
            continue
        if decay.is_exact:
            exact_fits.append(_FamilyFit(family.complexity, decay))
        elif _is_close_fit(decay, family.complexity):
            close_fits.append(_FamilyFit(family.complexity, decay))

    if exact_fits:
        best_fit = min(exact_fits, key=lambda fit: _score_exact_fit(fit, logged_total)).decay
        alternative_kinds = {fit.decay.curve.kind for fit in exact_fits} - {best_fit.curve.kind}
        return best_fit._replace(alternative_kinds=tuple(alternative_kinds))
    return min(close_fits, key=_score_close_fit).decay if close_fits else None


def _select_fitted_rows(samples: Samples, decay_start: float, decay_end: float) -> Samples:
    """Return a subsample in which even a short decay between long holds has enough rows."""
    decay_samples = samples[(samples.positions >= decay_start) & (samples.positions <= decay_end)]
    positions = np.union1d(
        samples.select_rows(_FITTED_ROW_COUNT).positions,
        decay_samples.select_rows(_FITTED_ROW_COUNT).positions,
    )
    return samples[np.searchsorted(samples.positions, positions)]


def _is_close_fit(decay: DecayFit, complexity: float) -> bool:
    """Return whether an inexact fit is accurate enough to identify the shape."""
    is_flexible = complexity >= _FLEXIBLE_COMPLEXITY
    max_extrapolation = _MAX_FLEXIBLE_EXTRAPOLATION if is_flexible else _MAX_SIMPLE_EXTRAPOLATION
    ends_late = decay.curve.end > max_extrapolation * decay.samples.last_position
    if ends_late and not decay.curve.is_unbounded and _has_systematic_residuals(decay):
        return False
    deviation_divisor = max(1, _DIVISOR_PER_COMPLEXITY * (complexity - _DIVISOR_COMPLEXITY_OFFSET))
    return decay.deviation <= MAX_CLOSE_DEVIATION / deviation_divisor


def _has_systematic_residuals(decay: DecayFit) -> bool:
    residuals = decay.curve(decay.samples.positions) - decay.samples.lrs
    mean_change = np.abs(np.diff(residuals)).mean()
    is_smooth = mean_change < np.abs(residuals).mean() / _MIN_SYSTEMATIC_SMOOTHNESS
    return bool(is_smooth and decay.max_residual > _MIN_SYSTEMATIC_RESIDUAL)


def _score_close_fit(fit: _FamilyFit) -> float:
    """Return a score that trades deviation against complexity. Lower is better."""
    log_deviation = float(np.log(fit.decay.deviation + _NEGLIGIBLE_DEVIATION))
    return log_deviation + _COMPLEXITY_PENALTY * fit.complexity


def _score_exact_fit(fit: _FamilyFit, logged_total: float | None) -> float:
    """Return a score that ranks curves which yield the same printed values. Lower is better."""
    curve = fit.decay.curve
    samples = fit.decay.samples
    penalty = max(fit.decay.max_residual, 1)
    is_line_or_cosine = curve.kind in ("linear", "cosine")
    if logged_total and is_line_or_cosine and fit.decay.fix_parameter("end", logged_total):
        penalty -= _LOGGED_TOTAL_BONUS
    has_flat_start = len(samples.change_indices) < _FLAT_START_CHANGE_COUNT < len(samples) / 2
    if curve.kind == "cosine" and has_flat_start:
        penalty -= _FLAT_START_BONUS
    is_overlong = curve.kind == "linear" and curve.end > _OVERLONG_RATIO * samples.last_position
    if is_overlong and samples.reaches_position(logged_total):
        penalty += _OVERLONG_PENALTY
    return fit.complexity + penalty


def _fit_family(
    family: _Family, samples: Samples, bounds: DecayBounds, start: float, end: float
) -> DecayFit:
    """Fit one family to `samples`, whose learning rate decreases between `start` and `end`."""
    free_parameters = frozenset({"peak", "end", *family.extra_parameters})
    length = max(end - start, samples.logging_interval)
    end_guesses = [start + length * multiple for multiple in _LENGTH_GUESSES]
    has_bounded_start = "start" in free_parameters and not family.holds_peak
    if family.holds_peak:
        next_position = samples.positions[samples.positions > start][0]
        start_guesses = np.linspace(start, next_position, _HOLD_END_GUESS_COUNT, endpoint=False)
    elif has_bounded_start:
        start_guesses = np.array([start, max(bounds.min_start, start - length), bounds.min_start])
    else:
        start_guesses = np.array([start])
    guesses = _list_guesses(family, samples, start_guesses.tolist(), end_guesses)
    curve = fit_curve(samples, guesses, free_parameters)
    if not has_bounded_start:
        return DecayFit(curve, samples, free_parameters)

    if "floor" in free_parameters and curve.compute_max_residual(samples) > MAX_EXACT_RESIDUAL:
        # A partly logged cosine can trade its floor for its length, so the search may diverge.
        zero_floor_curve = fit_curve(samples, guesses, free_parameters - {"floor"})
        refined_curve = fit_curve(samples, [zero_floor_curve], free_parameters)
        if refined_curve.compute_max_residual(samples) < curve.compute_max_residual(samples):
            curve = refined_curve
    if not bounds.min_start <= curve.start <= bounds.max_start:
        clipped_start = float(np.clip(curve.start, bounds.min_start, bounds.max_start))
        guesses = _list_guesses(family, samples, [clipped_start], end_guesses)
        curve = fit_curve(samples, guesses, free_parameters - {"start"})
    return DecayFit(curve, samples, free_parameters)


def _list_guesses(
    family: _Family, samples: Samples, starts: list[float], ends: list[float]
) -> list[Curve]:
    """Return an initial curve for each combination of a start, an end and a plausible power."""
    powers: tuple[float, ...] = (1.0,)
    if family.kind == "polynomial":
        powers = _POWER_GUESSES
    elif family.kind == "geometric":
        powers = (np.log(samples.max_lr / max(samples.lrs[-1], samples.tolerances[-1])),)
    return [
        Curve(family.kind, start, end, power, holds_peak=family.holds_peak)
        for start in dict.fromkeys(starts)
        for end in ends
        for power in powers
    ]
