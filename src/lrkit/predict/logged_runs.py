"""Conversion of training logs into the runs that `fit` takes."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from lrkit.array_types import FloatArray, IndexArray
from lrkit.errors import InputError
from lrkit.logs import Log, Series
from lrkit.predict.fitting import MIN_TOTAL_POINTS
from lrkit.predict.inputs import evaluate_lrs, prefix_errors_with, validate_steps
from lrkit.schedule import Schedule, ScheduleLike, constant, parse

#: A declared schedule may differ from the log by this fraction of its peak.
_DECLARED_LR_TOLERANCE = 0.05
#: It may exceed that tolerance at this fraction of the logged steps.
_MAX_MISMATCH_FRACTION = 0.05
#: A log that starts above this fraction of the other runs' peak is assumed to have had that peak.
_NEAR_PEAK_FRACTION = 0.8
#: A log that starts within the first fifth of its run is assumed to contain the peak.
_EARLY_START_DIVISOR = 5
#: Without other information, the warmup is assumed to last up to a tenth of the longest run. It
#: is repeated in suggested schedules, where a warmup that is too short risks divergence.
_DEFAULT_WARMUP_DIVISOR = 10
#: Logged learning rates within this fraction of the peak of a `constant` schedule are replaced
#: by that schedule.
_CONSTANT_LR_TOLERANCE = 0.02


class LoggedRun(NamedTuple):
    """A run for `fit`. `schedule` is an array of learning rates if the log identifies none."""

    schedule: Schedule | FloatArray
    steps: IndexArray
    losses: FloatArray


class LoggedRuns(NamedTuple):
    """The result of `from_logs`.

    Attributes:
        runs: The runs by name, as `fit` takes them.
        loss_field: The name of the field that the losses come from.
        notes: The assumptions that were necessary.
    """

    runs: dict[str, LoggedRun]
    loss_field: str
    notes: list[str]


class _LrCurve(NamedTuple):
    """The logged learning rates and their steps."""

    steps: IndexArray
    lrs: FloatArray

    @property
    def warmup_steps(self) -> int | None:
        """The step of the highest learning rate, or None if the log starts after the warmup."""
        peak_index = int(self.lrs.argmax())
        starts_at_first_step = self.steps[0] <= 1
        return int(self.steps[peak_index]) if peak_index or starts_at_first_step else None

    @property
    def starts_in_decay(self) -> bool:
        return bool(self.lrs[:2].min() < self.lrs[0])

    @property
    def contains_peak(self) -> bool:
        starts_early = self.steps[0] <= self.steps[-1] / _EARLY_START_DIVISOR
        return bool(starts_early) or not self.starts_in_decay


def from_logs(
    logs: Mapping[str, Log],
    *,
    schedules: Mapping[str, ScheduleLike] | None = None,
    steps_per_epoch: float | None = None,
    warmup: int | None = None,
    validation: bool = True,
) -> LoggedRuns:
    """Convert logs into runs for `fit`.

    Args:
        logs: The results of `lrkit.logs.read`, by name.
        schedules: The schedules of the runs, by the same names. A missing one is the schedule that
            the log records, or else the linear interpolation of its learning rates.
        steps_per_epoch: The length of an epoch, for logs that count epochs.
        warmup: The warmup steps to assume if no log shows a warmup.
        validation: Whether to use the validation loss if every log has enough points of it.

    Returns:
        The runs, the name of the loss field, and notes on what was assumed.

    Raises:
        InputError: A log has no loss, contradicts its schedule, or lacks information that an
            argument must supply.
    """
    losses = _select_losses(logs, validation)
    lr_curves = {}
    loss_steps = {}
    declared_schedules = {}
    for name, log in logs.items():
        with prefix_errors_with(name):
            step_scale = _get_steps_per_position(log, steps_per_epoch)
            lr_steps = validate_steps(np.round(log.positions * step_scale))
            lr_curves[name] = _LrCurve(lr_steps, log.rates)
            loss_steps[name] = validate_steps(np.round(losses[name].positions * step_scale))
            declared_schedule = (schedules or {}).get(name, log.schedule)
            if declared_schedule:
                declared_schedules[name] = parse(declared_schedule)
                _check_schedule_matches_log(declared_schedules[name], lr_curves[name])
    logged_peaks = [curve.lrs.max() for curve in lr_curves.values() if curve.contains_peak]
    peak = max(logged_peaks, default=np.inf)
    warmup = _estimate_warmup(lr_curves.values(), declared_schedules.values(), warmup)

    runs = {}
    notes = []
    for name, curve in lr_curves.items():
        schedule: Schedule | FloatArray | None = declared_schedules.get(name)
        if schedule is None:
            with prefix_errors_with(name):
                schedule = _reconstruct_schedule(curve, int(loss_steps[name][-1]), warmup, peak)
            if curve.warmup_steps is None:
                notes.append(
                    f"{name} starts at step {curve.steps[0]:,}, so a warmup of {warmup:,} steps is "
                    "assumed. Pass `schedules` to declare the run's schedule."
                )
        runs[name] = LoggedRun(schedule, loss_steps[name], losses[name].values)
    loss_fields = dict.fromkeys(series.field for series in losses.values())
    return LoggedRuns(runs, " and ".join(loss_fields), notes)


def _select_losses(logs: Mapping[str, Log], prefer_validation: bool) -> dict[str, Series]:
    """Return the validation loss of every log, or else the training loss of every log."""
    for name, log in logs.items():
        if not (log.loss or log.val_loss):
            raise InputError(
                f"{name}: The log has no loss. If one of its fields is the loss, name it with "
                "`loss_field`."
            )
    training_losses = {name: log.loss for name, log in logs.items() if log.loss}
    validation_losses = {name: log.val_loss for name, log in logs.items() if log.val_loss}
    names_without_training = logs.keys() - training_losses
    names_without_validation = logs.keys() - validation_losses
    if names_without_training and names_without_validation:
        raise InputError(
            f"{min(names_without_training)} has only a validation loss, and "
            f"{min(names_without_validation)} only a training loss. All runs need the same kind."
        )
    if names_without_training:
        return validation_losses
    has_enough_validation = not names_without_validation and all(
        len(series.values) >= MIN_TOTAL_POINTS for series in validation_losses.values()
    )
    return validation_losses if prefer_validation and has_enough_validation else training_losses


def _get_steps_per_position(log: Log, steps_per_epoch: float | None) -> float:
    if log.axis == "step":
        return 1
    epoch_length = steps_per_epoch or log.epoch_length
    if not epoch_length:
        raise InputError("The log counts epochs, but the law needs steps. Pass `steps_per_epoch`.")
    return epoch_length


def _estimate_warmup(
    curves: Collection[_LrCurve], schedules: Collection[Schedule], default_warmup: int | None
) -> int:
    """Return the warmup steps to assume for a log that starts after its warmup."""
    if schedules:
        return min(schedule.timeline.warmup for schedule in schedules)
    logged_warmups = [curve.warmup_steps for curve in curves if curve.warmup_steps is not None]
    if logged_warmups:
        return min(logged_warmups)
    if default_warmup is None:
        default_warmup = max(int(curve.steps[-1]) for curve in curves) // _DEFAULT_WARMUP_DIVISOR
    first_logged_step = min(int(curve.steps[0]) for curve in curves)
    return min(first_logged_step, default_warmup)


def _check_schedule_matches_log(schedule: Schedule, curve: _LrCurve) -> None:
    """Raise an `InputError` unless `schedule` matches `curve`, with steps counted from 0 or 1."""
    scheduled_lrs = evaluate_lrs(schedule, min(int(curve.steps[-1]) + 1, schedule.timeline.stop))
    expected_lrs = scheduled_lrs.take(curve.steps[:, None] - np.arange(2), mode="clip")
    errors = np.abs(expected_lrs - curve.lrs[:, None]).min(axis=1)
    is_mismatch = errors > _DECLARED_LR_TOLERANCE * scheduled_lrs.max()
    if is_mismatch.mean() > _MAX_MISMATCH_FRACTION:
        index = is_mismatch.argmax()
        raise InputError(
            f"The log does not match {schedule}. At step {curve.steps[index]:,}, expected learning "
            f"rate {expected_lrs[index, 1]:.3g}, got {curve.lrs[index]:.3g}."
        )


def _reconstruct_schedule(
    curve: _LrCurve, step_count: int, warmup: int, peak: float
) -> Schedule | FloatArray:
    """Interpolate the logged learning rates linearly, from 0 at step 0 if the log starts later.

    A warmup followed by a constant learning rate is returned as a `Schedule`, to which a cooldown
    can be added.
    """
    if curve.warmup_steps is None and warmup < curve.steps[0]:
        curve = _prepend_point(curve, warmup, _estimate_peak(curve, peak))
    if curve.steps[0] > 0:
        curve = _prepend_point(curve, step=0, lr=0)
    steps = np.arange(step_count)
    interpolated_lrs: FloatArray = np.interp(steps, curve.steps, curve.lrs)
    max_lr = float(curve.lrs.max())
    if max_lr:
        schedule = constant(max_lr, warmup=int(curve.steps[curve.lrs.argmax()]))
        tolerance = _CONSTANT_LR_TOLERANCE * max_lr
        if np.allclose(schedule(steps), interpolated_lrs, rtol=0, atol=tolerance):
            return schedule
    return interpolated_lrs


def _estimate_peak(curve: _LrCurve, other_runs_peak: float) -> float:
    """Return the learning rate at the end of a warmup that precedes the start of `curve`."""
    first_lr = float(curve.lrs[0])
    starts_near_peak = first_lr >= _NEAR_PEAK_FRACTION * other_runs_peak
    if not (curve.contains_peak or starts_near_peak):
        raise InputError(
            f"The log starts at step {curve.steps[0]:,}, inside a decay, so the earlier learning "
            "rates are unknown. Pass `schedules` to declare the run's schedule."
        )
    if starts_near_peak and curve.starts_in_decay:
        return max(other_runs_peak, first_lr)
    return first_lr


def _prepend_point(curve: _LrCurve, step: int, lr: float) -> _LrCurve:
    return _LrCurve(np.append(step, curve.steps), np.append(lr, curve.lrs))
