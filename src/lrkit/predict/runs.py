"""Validation and cleaning of the loss curves that `fit` receives."""

import reprlib
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from lrkit.array_types import FloatArray, IndexArray
from lrkit.errors import InputError
from lrkit.predict.inputs import (
    ScheduleOrLrs,
    evaluate_lrs,
    resolve_schedule,
    to_float_array,
    validate_steps,
)
from lrkit.predict.noise import estimate_noise_std
from lrkit.schedule import Schedule

#: `(schedule, steps, losses)`.
type RunLike = tuple[ScheduleOrLrs, ArrayLike, ArrayLike]

#: The noise estimate needs one second difference.
_MIN_POINTS = 3
#: A larger loss is treated as an overflow.
_MAX_FINITE_LOSS = 1e30
#: A deviation of fewer standard deviations is noise, not a spike or a divergence.
_OUTLIER_Z_SCORE = 5

#: Divergence is detected in the medians of this many consecutive windows.
_DIVERGENCE_WINDOW_COUNT = 50
#: A trainer may stop at the first exploding loss, which a median masks. A last loss above this
#: multiple of its window's median replaces that median.
_EXPLOSION_RATIO = 3
#: A restart also raises the loss, but by less than these fractions of the lowest loss and of the
#: decrease up to it.
_MAX_INCREASE_FRACTION_OF_MINIMUM = 0.15
_MAX_INCREASE_FRACTION_OF_DECREASE = 0.25

_SPIKE_WINDOW_RADIUS = 3
#: In a curve with almost no noise, a spike must still exceed this fraction of the median loss.
_MIN_SPIKE_FRACTION = 0.01
_UNSTABLE_RUN_HINT = "Omit this run: the law describes only stable training."


class Run(NamedTuple):
    """A validated run.

    Attributes:
        name: The name that error messages use.
        lrs: The learning rate of every step up to the last of `steps`.
        steps: The steps with a finite loss, in ascending order.
        losses: The losses after `steps`, without spikes.
        epochs: The number of epochs, or 0 if the schedule has no `steps_per_epoch`.
    """

    name: str
    lrs: FloatArray
    steps: IndexArray
    losses: FloatArray
    epochs: float


def validate_run(name: str, run: RunLike) -> Run:
    """Sort a run by step, and remove its spikes and transient overflows.

    Args:
        name: The name of the run.
        run: `(schedule, steps, losses)`.

    Returns:
        The cleaned run.

    Raises:
        InputError: The run is malformed, has too few points, or diverged.
    """
    if not isinstance(run, tuple | list) or len(run) != 3:
        raise InputError(
            f"Each element of `runs` must be (schedule, steps, losses), got {reprlib.repr(run)}."
        )
    steps, losses = _validate_loss_curve(run[1], run[2])
    schedule = resolve_schedule(run[0])
    lrs = evaluate_lrs(schedule, int(steps[-1]))
    if not lrs.any():
        raise InputError("The learning rate is 0 at every step.")
    _check_not_diverged(steps, losses)
    epochs = 0.0
    if isinstance(schedule, Schedule) and schedule.run_length.steps_per_epoch:
        epochs = float(len(lrs) / schedule.run_length.steps_per_epoch)
    return Run(name, lrs, steps, _remove_spikes(losses), epochs)


def _validate_loss_curve(
    raw_steps: ArrayLike, raw_losses: ArrayLike
) -> tuple[IndexArray, FloatArray]:
    """Return the steps and the losses in ascending order of step, without non-finite losses."""
    steps = validate_steps(raw_steps)
    losses = to_float_array(raw_losses, "losses")
    if steps.ndim != 1 or steps.shape != losses.shape:
        raise InputError(
            f"Expected one loss per step, got {steps.size:,} steps and {losses.size:,} losses."
        )
    order = np.argsort(steps, kind="stable")
    steps = steps[order]
    losses = losses[order]
    is_finite = np.abs(losses) < _MAX_FINITE_LOSS
    if not is_finite.any():
        raise InputError(f"The run has no finite loss among its {len(losses):,} values.")
    if not is_finite[-1]:
        index = np.flatnonzero(is_finite)[-1] + 1
        raise InputError(
            f"The run diverged: the loss is {losses[index]} at step {steps[index]:,}. "
            f"{_UNSTABLE_RUN_HINT}"
        )
    steps = steps[is_finite]
    point_count = 1 + np.count_nonzero(np.diff(steps))
    if point_count < _MIN_POINTS:
        raise InputError(
            f"The run has too few points: expected at least {_MIN_POINTS}, got {point_count}."
        )
    return steps, losses[is_finite]


def _check_not_diverged(steps: IndexArray, losses: FloatArray) -> None:
    """Raise an `InputError` if the loss ends well above its minimum."""
    windows = np.array_split(np.arange(len(losses)), min(len(losses), _DIVERGENCE_WINDOW_COUNT))
    medians = np.array([np.median(losses[window]) for window in windows])
    noise_margin = _OUTLIER_Z_SCORE * estimate_noise_std(losses)
    has_exploded = losses[-1] > _EXPLOSION_RATIO * abs(medians[-1]) + noise_margin
    if has_exploded:
        medians[-1] = losses[-1]
    min_index = int(medians.argmin())
    min_loss = medians[min_index]
    max_increase = max(
        _MAX_INCREASE_FRACTION_OF_MINIMUM * abs(min_loss),
        _MAX_INCREASE_FRACTION_OF_DECREASE * (losses[0] - min_loss),
        noise_margin,
    )
    if medians[-1] - min_loss > max_increase:
        raise InputError(
            f"The run diverged or overfits: the loss increases from {min_loss:.4g} near step "
            f"{steps[windows[min_index][0]]:,} to {medians[-1]:.4g}. {_UNSTABLE_RUN_HINT}"
        )


def _remove_spikes(losses: FloatArray) -> FloatArray:
    """Replace each loss that is far above its rolling median by that median."""
    padded_losses = np.pad(losses, _SPIKE_WINDOW_RADIUS, "edge")
    windows = sliding_window_view(padded_losses, 2 * _SPIKE_WINDOW_RADIUS + 1)
    rolling_medians = np.sort(windows)[:, _SPIKE_WINDOW_RADIUS]
    threshold = max(
        _OUTLIER_Z_SCORE * estimate_noise_std(losses),
        _MIN_SPIKE_FRACTION * np.median(np.abs(losses)),
    )
    return np.where(losses - rolling_medians > threshold, rolling_medians, losses)
