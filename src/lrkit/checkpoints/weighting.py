"""The weights of an average, and the schedule that they stand for.

An average of checkpoints 0..k with the weights cⱼ equals checkpoint 0 plus the updates between
checkpoints i − 1 and i, scaled by wᵢ = cᵢ + … + cₖ. So it stands for a run whose learning rate is
multiplied by wᵢ in that interval (Tian et al., "WSM", arXiv 2507.17634).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from lrkit.array_types import FloatArray
from lrkit.checkpoints.learning_rates import RunRates
from lrkit.errors import InputError, ScheduleError
from lrkit.schedule import constant

DECAY_SHAPES = ("linear", "sqrt", "cosine")

_SUM_TOLERANCE = 1e-6  # accepts weights that were computed in float32
_RATE_TOLERANCE = 1e-9  # the relative rounding error of a mean learning rate is far smaller
_MAX_DROP_COUNT = 32  # a longer chain of drops is not readable
_DROP_FACTOR_DIGITS = 12


@dataclass(frozen=True)
class Weighting:
    """A validated `weights` argument.

    Attributes:
        kind: "uniform", "ema", one of `DECAY_SHAPES`, or "list".
        values: The decay of an EMA, or the list.
    """

    kind: str
    values: tuple[float, ...] = ()


def parse_weighting(weights: str | Sequence[float]) -> Weighting:
    """Validate the `weights` argument, in which a list may also be text with commas.

    Raises:
        InputError: `weights` is not a known name, a decay between 0 and 1, or a list with sum 1.
    """
    if isinstance(weights, str) and weights in ("uniform", *DECAY_SHAPES):
        return Weighting(weights)
    try:
        if isinstance(weights, str) and weights.startswith("ema:"):
            return _create_ema_weighting(float(weights.removeprefix("ema:")))
        items = weights.strip("[]").split(",") if isinstance(weights, str) else weights
        return _create_list_weighting(tuple(float(item) for item in items))
    except InputError:
        raise
    except (TypeError, ValueError):
        raise InputError(
            f"`weights` must be uniform, ema:DECAY, {', '.join(DECAY_SHAPES)} or a list of "
            f"numbers, got {weights!r:.60}."
        ) from None


def compute_weights(weighting: Weighting, steps: Sequence[int], rates: RunRates) -> list[float]:
    """Return the weight of the checkpoint at each of `steps`.

    Raises:
        InputError: A list of weights has another length than `steps`.
    """
    if weighting.kind == "list":
        if len(weighting.values) != len(steps):
            raise InputError(
                f"`weights` has {len(weighting.values)} numbers, but there are {len(steps)} "
                "checkpoints. Pass one for each, oldest first."
            )
        weights = np.array(weighting.values)
    elif weighting.kind == "uniform" or len(steps) == 1:
        weights = np.ones(len(steps))
    elif weighting.kind == "ema":
        ages = (steps[-1] - np.array(steps)) / np.median(np.diff(steps))
        weights = weighting.values[0] ** ages
    else:
        # A scale above 1, or above an earlier one, would require a negative weight.
        scales = _compute_decay_scales(weighting.kind, steps, rates)
        weights = np.abs(np.diff(np.minimum.accumulate([1.0, *scales, 0.0])))
    normalized_weights: list[float] = (weights / math.fsum(weights)).tolist()
    return normalized_weights


def compute_update_scales(weights: Sequence[float]) -> list[float]:
    """Return the factor on the updates between each checkpoint and the next."""
    return [min(math.fsum(weights[index:]), 1.0) for index in range(1, len(weights))]


def matches_decay(
    shape: str, steps: Sequence[int], weights: Sequence[float], rates: RunRates
) -> bool:
    """Return whether the average has the mean learning rate of the decay in every interval."""
    expected_scales = _compute_decay_scales(shape, steps, rates)
    return np.allclose(compute_update_scales(weights), expected_scales, _RATE_TOLERANCE, 0)


def describe_schedule(
    weighting: Weighting, steps: Sequence[int], weights: Sequence[float], rates: RunRates
) -> str | None:
    """Return a schedule with the average's mean learning rate between any two members.

    Returns:
        The schedule's text, or None if the run's learning rates are known only from a log.
    """
    schedule = rates.schedule
    if schedule is None:
        return None
    scales = compute_update_scales(weights)
    try:
        if weighting.kind in DECAY_SHAPES:
            cooldown = schedule.cooldown(steps[0], steps[-1] - steps[0], weighting.kind)
            expected_means = rates.compute_interval_means(steps) * scales
            actual_means = RunRates(cooldown).compute_interval_means(steps)
            if np.allclose(actual_means, expected_means, _RATE_TOLERANCE, 0):
                return str(cooldown)
        if len(scales) > _MAX_DROP_COUNT or not all(scales):
            return None
        for step, (previous_scale, scale) in zip(steps, pairwise([1.0, *scales]), strict=False):
            if scale < previous_scale:
                factor = float(f"{scale / previous_scale:.{_DROP_FACTOR_DIGITS}g}")
                schedule = schedule.drop(step, factor)
    except ScheduleError:  # the run went past the end of its schedule
        return None
    return str(schedule)


def _compute_decay_scales(shape: str, steps: Sequence[int], rates: RunRates) -> FloatArray:
    """Return the scales that turn the run into a decay from its first rate to 0."""
    start_lr = rates.evaluate_rate(steps[0])
    decay = RunRates(constant(1.0).cooldown(steps[0], steps[-1] - steps[0], shape))
    target_means = start_lr * decay.compute_interval_means(steps)
    actual_means = rates.compute_interval_means(steps)
    scales: FloatArray = np.ones_like(target_means)
    np.divide(target_means, actual_means, out=scales, where=actual_means > 0)
    return scales


def _create_ema_weighting(decay: float) -> Weighting:
    if not 0 < decay < 1:
        raise InputError(f"`weights=ema:{decay}` requires a decay above 0 and below 1.")
    return Weighting("ema", (decay,))


def _create_list_weighting(values: tuple[float, ...]) -> Weighting:
    if not all(0 <= value < math.inf for value in values):
        raise InputError(f"`weights` must be finite and at least 0, got {list(values)!r:.200}.")
    if abs(math.fsum(values) - 1) > _SUM_TOLERANCE:
        raise InputError(f"`weights` must sum to 1, but the sum is {math.fsum(values):.8g}.")
    return Weighting("list", values)
