"""The range of schedules to which a law may be extrapolated from its fitted runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from lrkit.array_types import BoolArray, FloatArray, IndexArray
from lrkit.errors import InputError
from lrkit.predict.runs import Run
from lrkit.schedule import Schedule, wsd

#: The pretraining priors were tuned on runs of at least this many steps.
MIN_PRETRAINING_STEPS = 2500

#: The largest ratio of a predicted run's length to the longest fitted run's. The restricted limit
#: applies where the fitted runs do not show how the loss converges.
_MAX_LENGTH_RATIO = 20
_RESTRICTED_MAX_LENGTH_RATIO = 4
#: Widens that limit, because a log may stop shortly before the end of its run.
_LENGTH_RATIO_MARGIN = 1.05
#: Runs identify the effect of length if their lengths differ by this ratio.
_MIN_DISTINCT_LENGTH_RATIO = 1.5
#: Learning rates within this fraction of the peak count as equal.
_LR_TOLERANCE = 0.05
#: The warmup ends at the first step that is within this relative rounding error of the peak.
_PEAK_ROUNDING_TOLERANCE = 1e-6
#: A warmup below this fraction of the shortest fitted one risks divergence.
_MIN_WARMUP_RATIO = 0.25
#: A run identifies the effect of a decay if its learning rate falls to this fraction of the peak.
_INFORMATIVE_DECAY_FRACTION = 0.6
#: A learning rate that increases again by this fraction of the peak has restarted.
_MIN_RESTART_FRACTION = 0.2
#: A run has a plateau if this fraction of its steps after the warmup exceeds this fraction of the
#: peak.
_MIN_PLATEAU_STEP_FRACTION = 0.4
_PLATEAU_LR_FRACTION = 0.9
#: The factor by which a memorizing run's loss decreases from its second fifth to its last.
_MEMORIZATION_LOSS_RATIO = 2
#: A smaller factor is enough if the run repeats its data for more than this many epochs.
_REPEATED_DATA_EPOCHS = 3
_REPEATED_DATA_MEMORIZATION_LOSS_RATIO = 1.25
#: A shorter suggested run would leave too few steps for its decay.
_MIN_SUGGESTED_STEPS = 10


class UnsupportedError(InputError):
    """A schedule is outside the validity range of the fitted runs. The message suggests a run."""


class ScheduleSummary(NamedTuple):
    """The properties of a learning rate sequence that determine whether a law is valid for it.

    Attributes:
        peak: The highest learning rate.
        warmup_steps: The first step at the peak.
        total_steps: The number of steps.
        min_lr_fraction: The lowest ratio of a learning rate to the highest one before it.
        first_restart_step: The first step of the first restart, or `total_steps` if there is none.
        has_plateau: Whether the learning rate stays near the peak for much of the run.
    """

    peak: float
    warmup_steps: int
    total_steps: int
    min_lr_fraction: float
    first_restart_step: int
    has_plateau: bool

    @classmethod
    def from_lrs(cls, lrs: FloatArray) -> Self:
        """Summarize the learning rates of every step of a run."""
        running_max = np.maximum.accumulate(lrs)
        peak = float(running_max[-1])
        lr_fractions = np.divide(lrs, running_max, out=np.ones_like(lrs), where=running_max > 0)
        running_min = np.minimum.accumulate(lr_fractions)
        is_restarted = lr_fractions - running_min > _MIN_RESTART_FRACTION
        warmup_steps = int(np.argmax(lrs >= peak * (1 - _PEAK_ROUNDING_TOLERANCE)))
        plateau_step_fraction = np.mean(lr_fractions[warmup_steps:] > _PLATEAU_LR_FRACTION)
        return cls(
            peak=peak,
            warmup_steps=warmup_steps,
            total_steps=len(lrs),
            min_lr_fraction=float(running_min[-1]),
            first_restart_step=int(np.append(is_restarted, True).argmax()),
            has_plateau=bool(plateau_step_fraction >= _MIN_PLATEAU_STEP_FRACTION),
        )


@dataclass(frozen=True)
class ValidityRange:
    """The conditions that the fitted runs cover. Each `check_` method raises `UnsupportedError`.

    Attributes:
        runs: The schedule of each fitted run.
        min_loss: The lowest logged loss. If it is positive, the loss is assumed to be bounded by 0.
        is_memorizing: Whether the loss converges to 0, as when a model memorizes its training set.
    """

    runs: tuple[ScheduleSummary, ...]
    min_loss: float
    is_memorizing: bool

    @classmethod
    def from_runs(cls, runs: Sequence[Run]) -> Self:
        """Summarize `runs`, or raise an `InputError` if their peaks differ."""
        summaries = {run.name: ScheduleSummary.from_lrs(run.lrs) for run in runs}
        _check_peaks_match({name: summary.peak for name, summary in summaries.items()})
        min_loss = min(float(run.losses.min()) for run in runs)
        is_memorizing = min_loss >= 0 and any(_is_memorizing(run) for run in runs)
        return cls(tuple(summaries.values()), min_loss, is_memorizing)

    @property
    def longest_run(self) -> ScheduleSummary:
        return max(self.runs, key=lambda run: run.total_steps)

    @property
    def is_length_confounded(self) -> bool:
        """Whether the effects of length and of decay cannot be separated.

        This is the case if all runs have about the same length and none has a plateau.
        """
        min_steps = min(run.total_steps for run in self.runs)
        has_one_length = _MIN_DISTINCT_LENGTH_RATIO * min_steps > self.longest_run.total_steps
        return has_one_length and not any(run.has_plateau for run in self.runs)

    @property
    def may_overestimate_loss(self) -> bool:
        """Whether a longer run tends to end below the prediction."""
        return self.is_memorizing or self.is_length_confounded

    def check_schedule(self, schedule: ScheduleSummary) -> None:
        """Reject a peak, a warmup or a decay that the fitted runs do not cover."""
        # A sequence that ends inside its warmup shows neither the peak nor the warmup's length.
        has_finished_warmup = schedule.warmup_steps < schedule.total_steps - 1
        if has_finished_warmup or schedule.peak >= self.longest_run.peak:
            self._check_peak(schedule.peak)
            self._check_warmup(schedule.warmup_steps)
        self._check_decay(schedule.min_lr_fraction)

    def check_length(self, total_steps: int) -> None:
        """Reject a run that exceeds the maximum length ratio to the longest fitted run."""
        fitted_steps = self.longest_run.total_steps
        max_ratio = _MAX_LENGTH_RATIO
        reason = ""
        suggested_steps = max(fitted_steps, 2 * total_steps // _MAX_LENGTH_RATIO)
        if self.is_memorizing:
            max_ratio = _RESTRICTED_MAX_LENGTH_RATIO
            reason = "Their loss may converge to 0, where extrapolation is unreliable. "
            suggested_steps = math.ceil(total_steps / max_ratio)
        elif self.is_length_confounded and fitted_steps < MIN_PRETRAINING_STEPS:
            max_ratio = _RESTRICTED_MAX_LENGTH_RATIO
            reason = "They are short, have the same length, and decay throughout. "
        if total_steps > _LENGTH_RATIO_MARGIN * max_ratio * fitted_steps:
            raise UnsupportedError(
                f"The schedule has {total_steps:,} steps, over {max_ratio} times the "
                f"{fitted_steps:,} of the longest fitted run. {reason}Add a run with a constant "
                f"phase, such as {self._suggest_run(total_steps=suggested_steps)}"
            )

    def check_predicted_losses(self, schedule: ScheduleSummary, losses: FloatArray) -> None:
        """Reject predictions that approach 0, since the model has no lower bound."""
        if self.min_loss > 0 and np.any(losses < self.min_loss / 2):
            raise UnsupportedError(
                f"The predicted loss is under half of the lowest logged loss, {self.min_loss:.3g}. "
                "The law is valid only for a loss that converges above 0, as a language model's "
                "does. Predict a shorter run, or add a run of this length, such as "
                f"{self._suggest_run(total_steps=schedule.total_steps)}"
            )

    def compute_log_extrapolation(self, steps: IndexArray) -> FloatArray:
        """Return log(step / longest fitted run's steps) for each of `steps`, clipped at 0."""
        return np.log(np.maximum(steps / self.longest_run.total_steps, 1))

    def is_after_unobserved_restart(
        self, schedule: ScheduleSummary, steps: IndexArray
    ) -> BoolArray:
        """Return which of `steps` follow a restart of `schedule` while no fitted run has one."""
        no_run_restarts = all(run.first_restart_step == run.total_steps for run in self.runs)
        return np.logical_and(steps > schedule.first_restart_step, no_run_restarts)

    def _check_peak(self, peak: float) -> None:
        if all(abs(peak / run.peak - 1) > _LR_TOLERANCE for run in self.runs):
            fitted_peak = self.longest_run.peak
            raise UnsupportedError(
                f"The schedule has peak={peak:.3g}, and the fitted runs have {fitted_peak:.3g}. "
                "The law cannot choose a peak or predict divergence. Keep the fitted peak, or fit "
                f"a run at the new one, such as {self._suggest_run(peak=peak or fitted_peak)}"
            )

    def _check_warmup(self, warmup_steps: int) -> None:
        fitted_warmup = min(run.warmup_steps for run in self.runs)
        if warmup_steps + 1 < _MIN_WARMUP_RATIO * fitted_warmup:
            raise UnsupportedError(
                f"The schedule has {warmup_steps:,} warmup steps, and every fitted run has at "
                f"least {fitted_warmup:,}. The law cannot predict divergence. Set "
                f"warmup={fitted_warmup}, or add a run with the shorter warmup, such as "
                f"{self._suggest_run(warmup_steps=warmup_steps)}"
            )

    def _check_decay(self, min_lr_fraction: float) -> None:
        fitted_fraction = min(run.min_lr_fraction for run in self.runs)
        is_decay_identified = fitted_fraction <= _INFORMATIVE_DECAY_FRACTION
        if is_decay_identified or min_lr_fraction >= fitted_fraction - _LR_TOLERANCE:
            return
        is_constant = fitted_fraction > 1 - _LR_TOLERANCE
        extent = "its learning rate" if is_constant else f"below {fitted_fraction:.0%} of its peak"
        suggestion = self._suggest_run(total_steps=self.longest_run.total_steps // 2)
        raise UnsupportedError(
            f"No fitted run decays {extent}, so the law cannot estimate the effect of a decay. "
            f"Add a run that decays, such as {suggestion}"
        )

    def _suggest_run(self, **overrides: Any) -> Schedule:
        """Return a `wsd` schedule like the longest run, with `overrides` of its summary."""
        run = self.longest_run._replace(**overrides)
        total_steps = max(run.total_steps, 2 * run.warmup_steps, _MIN_SUGGESTED_STEPS)
        rounded_peak = float(f"{run.peak:.3g}")
        return wsd(rounded_peak, total=total_steps, warmup=run.warmup_steps, decay="20%")


def _check_peaks_match(peaks: dict[str, float]) -> None:
    lowest_name = min(peaks, key=lambda name: peaks[name])
    highest_name = max(peaks, key=lambda name: peaks[name])
    if peaks[lowest_name] < (1 - 2 * _LR_TOLERANCE) * peaks[highest_name]:
        raise InputError(
            f"{lowest_name} has peak={peaks[lowest_name]:.3g} and {highest_name} has "
            f"peak={peaks[highest_name]:.3g}. A law is valid for a single peak: fit the runs of "
            "each peak separately."
        )


def _is_memorizing(run: Run) -> bool:
    """Return whether the loss decreases steeply from the second fifth of `run` to the last."""
    quintiles = run.steps * 5 // (run.steps[-1] + 1)
    early_losses = run.losses[quintiles == 1]
    late_losses = run.losses[quintiles == 4]
    repeats_data = run.epochs > _REPEATED_DATA_EPOCHS
    min_ratio = _REPEATED_DATA_MEMORIZATION_LOSS_RATIO if repeats_data else _MEMORIZATION_LOSS_RATIO
    return early_losses.size > 0 and bool(early_losses.mean() > min_ratio * late_losses.mean())
