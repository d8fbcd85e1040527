"""Closed-form estimates of a curve's parameters from a few of its samples.

Each function assumes one curve type and returns candidates, which `matching` then verifies.
"""

import math

import numpy as np

from lrkit.array_types import BoolArray
from lrkit.converters.samples import LrSamples
from lrkit.identification.rounding import round_significant
from lrkit.schedule import ramp

_MIN_POLYNOMIAL_SAMPLES = 5
_MIN_POWER = 0.01
_MAX_POWER = 100.0
#: Enough to determine the power to the last digit of a float64.
_BISECTION_ITERATIONS = 60


def find_first_true(mask: BoolArray) -> int:
    """Return the index of the first true element, or `len(mask)` if there is none."""
    return int(np.argmax(mask)) if mask.any() else len(mask)


def estimate_ramp_ends(samples: LrSamples, shape: str) -> list[float]:
    """Return the end value of a ramp through the first and the last sample.

    Args:
        samples: The learning rates. The ramp ends one step after the last of them.
        shape: The shape of the ramp.

    Returns:
        The roundings of the estimate, or no value if the two samples are equal.
    """
    length = len(samples)
    first_lr = samples.values[0]
    last_lr = samples.values[-1]
    if first_lr == last_lr:
        return []
    if shape == "exponential":
        return _round_estimate(samples, first_lr * (last_lr / first_lr) ** (length / (length - 1)))
    unit_start = 0.0 if last_lr > first_lr else 1.0
    unit_ramp = ramp(unit_start, 1 - unit_start, length, shape)
    completed_fraction = abs(unit_ramp(length - 1) - unit_start)
    return _round_estimate(samples, first_lr + (last_lr - first_lr) / completed_fraction)


def estimate_polynomials(samples: LrSamples) -> list[tuple[float, float]]:
    """Return `(floor, power)` of a polynomial decay through the first, middle and last sample."""
    length = len(samples)
    if length < _MIN_POLYNOMIAL_SAMPLES:
        return []
    first_lr = samples.values[0]
    steps = np.array([length // 2, length - 1])
    middle_decrease, last_decrease = first_lr - samples.values[steps]
    middle_fraction, last_fraction = 1 - steps / length
    power = _solve_power(middle_fraction, last_fraction, middle_decrease / last_decrease)
    power = round_significant(power, samples.precision.power_digits)
    floor = first_lr - last_decrease / (1 - last_fraction**power)
    return [(rounded_floor, power) for rounded_floor in _round_estimate(samples, floor)]


def estimate_cosines(samples: LrSamples) -> list[tuple[int, float]]:
    """Return `(length, floor)` of the cosine decay that `samples` start with, even if truncated."""
    differences = np.diff(samples.values)
    decreasing_steps = np.flatnonzero(differences[: find_first_true(differences > 0)] < 0)
    if len(decreasing_steps) == 0:
        return []
    if len(decreasing_steps) == 1:
        return [(2, floor) for floor in estimate_ramp_ends(samples[:2], "cosine")]
    # The decrease at step t is amplitude·sin²(x) with x = πt / (2·length), and the ratio of the
    # decreases at 2t and at t is sin²(2x) / sin²(x) = 4·cos²(x).
    step = (int(decreasing_steps[-1]) + 1) // 2
    first_lr = samples.values[0]
    decrease, double_step_decrease = first_lr - samples.values[[step, 2 * step]]
    angle = np.arccos(np.sqrt(double_step_decrease / decrease) / 2)
    if not angle > 0:  # also if it is NaN
        return []
    length = round(math.pi / 2 * step / angle)
    amplitude = double_step_decrease / math.sin(math.pi * step / length) ** 2
    return [(length, floor) for floor in _round_estimate(samples, first_lr - amplitude)]


def _solve_power(middle_fraction: float, last_fraction: float, decrease_ratio: float) -> float:
    """Solve (1 − middle_fraction^p) / (1 − last_fraction^p) = `decrease_ratio` for p.

    This bisects log p. `scipy.optimize` would take longer to import than a conversion takes.
    """
    min_power = _MIN_POWER
    max_power = _MAX_POWER
    for _ in range(_BISECTION_ITERATIONS):
        power = math.sqrt(min_power * max_power)
        if (1 - middle_fraction**power) / (1 - last_fraction**power) < decrease_ratio:
            min_power = power
        else:
            max_power = power
    return power


def _round_estimate(samples: LrSamples, lr: float) -> list[float]:
    """Return the valid literals that `lr` may be an estimate of, the shortest first."""
    roundings = dict.fromkeys(
        samples.round_to_literal(lr, tolerance * samples.peak)
        for tolerance in samples.precision.estimate_tolerances
    )
    return [rounded_lr for rounded_lr in roundings if 0 <= rounded_lr < math.inf]
