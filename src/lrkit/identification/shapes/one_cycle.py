"""Distinction of Smith's one-cycle policy from a decay with an ordinary warmup."""

from dataclasses import replace

import numpy as np

from lrkit.identification.fitting.curves import Curve
from lrkit.identification.fitting.least_squares import fit_curve
from lrkit.identification.fitting.lines import compute_line_deviation, fit_line, is_linear
from lrkit.identification.result import Candidate, ScheduleFit
from lrkit.identification.rounding import find_shortest_decimal
from lrkit.identification.samples import MAX_CLOSE_DEVIATION, Samples
from lrkit.identification.shapes.warmup import WARMUP_ROW_COUNT, Warmup

#: A one-cycle rise starts above this fraction of the peak, and an ordinary warmup at 0.
_MIN_START_FRACTION = 0.005
#: It also starts above this many increments, since a warmup that is logged a step early has 1.
_MIN_START_INCREMENTS = 1.5
#: A linear rise over less than this fraction of the run is an ordinary warmup.
_MIN_LINEAR_RISE_FRACTION = 0.2
#: So is a cosine rise from 0 over at most this fraction.
_MIN_COSINE_RISE_FRACTION = 0.04

#: A line passes through any fewer rows, so they cannot show curvature.
_MIN_COSINE_RISE_ROWS = 3
#: The half period of a cosine rise matches the warmup's length to within this fraction.
_HALF_PERIOD_TOLERANCE = 0.1
#: The cosine must be this many times closer than a line, which it resembles.
_MIN_COSINE_IMPROVEMENT = 3
#: The fitted first learning rate is rounded within this relative error.
_START_LR_TOLERANCE = 1e-3

#: A short rise is linear if its line meets the peak within this fraction, plus this many
#: tolerances for the rounding error of the extrapolation.
_LINEAR_PEAK_TOLERANCE = 0.04
_EXTRAPOLATION_TOLERANCES = 3
#: The defaults of PyTorch's OneCycleLR: the rise takes 30% of the run and starts at peak / 25.
_PYTORCH_RISE_TO_FALL_RATIO = 3 / 7
_PYTORCH_DIV_FACTOR = 25
#: The deviation allowed from that default rise, which has no fitted parameter.
_MAX_DEFAULT_RISE_DEVIATION = 0.015
#: A rise with a fitted start matches few rows easily, so it needs a smaller deviation, and
#: tolerances below this fraction of the peak.
_MAX_FITTED_RISE_DEVIATION = 0.002
_MAX_FITTED_RISE_TOLERANCE = 1 / 150

#: The fall of a three-phase policy is compared with the mirrored rise on at least this many rows.
_MIN_MIRRORED_ROWS = 3
#: Both sides have errors, so the limit is twice that of a close fit.
_MAX_MIRROR_DEVIATION = 2 * MAX_CLOSE_DEVIATION


def reclassify_one_cycle(
    fit: ScheduleFit, fall: Curve, warmup: Warmup, rise_samples: Samples
) -> ScheduleFit:
    """Rename a decay to "one-cycle" if its warmup is a cosine, or a long line from above 0.

    Args:
        fit: The fit of a bounded decay with a warmup.
        fall: The curve of the decay.
        warmup: The warmup.
        rise_samples: The rows of the warmup.

    Returns:
        `fit` with the shape "one-cycle", or unchanged.
    """
    total = fit.total or 0.0
    floor = fit.floor or 0.0
    one_cycle_fit = replace(fit, shape="one-cycle")
    if fit.shape == "linear" and warmup.length >= _MIN_LINEAR_RISE_FRACTION * total:
        increment = fit.peak / warmup.length
        min_start_lr = max(_MIN_START_FRACTION * fit.peak, _MIN_START_INCREMENTS * increment, floor)
        return one_cycle_fit if warmup.start_lr > min_start_lr and is_linear(rise_samples) else fit
    if fit.shape != "cosine":
        return fit
    start_lr = _fit_cosine_rise(rise_samples, warmup, fit.peak)
    is_long_rise = warmup.length > _MIN_COSINE_RISE_FRACTION * total
    if start_lr is not None and (start_lr > 0 or is_long_rise):
        arguments = {"total": total, **warmup.build_arguments(floor), "warmup_from": start_lr}
        candidate = Candidate("one_cycle", fit.peak, arguments)
        return replace(one_cycle_fit, candidates=(candidate, *fit.candidates))
    return one_cycle_fit if _is_short_cosine_rise(rise_samples, fall) else fit


def has_three_phases(samples: Samples, warmup: Warmup) -> bool:
    """Return whether the fall mirrors the rise, as it does before Smith's final annealing phase."""
    mirror_end = 2 * warmup.end - samples.first_position
    fall = samples[(samples.positions > warmup.end) & (samples.positions < mirror_end)]
    if len(fall) < _MIN_MIRRORED_ROWS:
        return False
    mirrored_lrs = np.interp(2 * warmup.end - fall.positions, samples.positions, samples.lrs)
    return fall.compute_deviation(mirrored_lrs) < _MAX_MIRROR_DEVIATION


def _fit_cosine_rise(rise_samples: Samples, warmup: Warmup, peak: float) -> float | None:
    """Return the first learning rate of `rise_samples` if they are half a cosine, else None."""
    if len(rise_samples) < _MIN_COSINE_RISE_ROWS:
        return None
    rise_samples = rise_samples.select_rows(WARMUP_ROW_COUNT)
    initial_curve = Curve("periodic-cosine", warmup.end, warmup.end + warmup.length, peak=peak)
    free_parameters = {"floor", "end"} if len(rise_samples) > _MIN_COSINE_RISE_ROWS else {"floor"}
    curve = fit_curve(rise_samples, [initial_curve], free_parameters)
    if (
        abs(curve.end - initial_curve.end)
        > _HALF_PERIOD_TOLERANCE * warmup.length + rise_samples.resolution
    ):
        return None
    max_deviation = min(
        MAX_CLOSE_DEVIATION, compute_line_deviation(rise_samples) / _MIN_COSINE_IMPROVEMENT
    )
    if not curve.compute_deviation(rise_samples) < max_deviation:
        return None
    tolerance = float(rise_samples.tolerances[0]) + _START_LR_TOLERANCE * curve.floor
    return find_shortest_decimal(max(curve.floor, 0), tolerance)


def _is_short_cosine_rise(rise_samples: Samples, fall: Curve) -> bool:
    """Return whether rows too few for `_fit_cosine_rise` lie on a plausible cosine rise.

    The plausible rises are PyTorch's default, and those that start with the run from above 0.
    """
    if len(rise_samples) < 2:
        return False
    rounding_error = _EXTRAPOLATION_TOLERANCES * rise_samples.tolerances[-1]
    peak_error = abs(fit_line(rise_samples)(fall.start) - fall.peak)
    if peak_error < _LINEAR_PEAK_TOLERANCE * fall.peak + rounding_error:
        return False
    default_end = fall.start + (fall.end - fall.start) * _PYTORCH_RISE_TO_FALL_RATIO
    default_floor = fall.peak / _PYTORCH_DIV_FACTOR
    default_curve = Curve(
        "periodic-cosine", fall.start, default_end, peak=fall.peak, floor=default_floor
    )
    if default_curve.compute_deviation(rise_samples) < _MAX_DEFAULT_RISE_DEVIATION:
        return True
    if rise_samples.tolerances[-1] >= _MAX_FITTED_RISE_TOLERANCE * fall.peak:
        return False
    for run_start in (
        rise_samples.first_position - rise_samples.logging_interval,
        rise_samples.first_position,
    ):
        curve = fit_curve(
            rise_samples, [default_curve._replace(end=2 * fall.start - run_start)], {"floor"}
        )
        starts_above_zero = curve.floor > _MIN_START_FRACTION * fall.peak
        if starts_above_zero and curve.compute_deviation(rise_samples) < _MAX_FITTED_RISE_DEVIATION:
            return True
    return False
