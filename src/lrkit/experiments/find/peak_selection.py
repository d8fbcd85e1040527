"""Selection of the next peak to try, and of the peak to suggest, from the completed trials."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from lrkit.experiments.find.suggestion import Trial

#: The ratio between the first peaks. The losses of closer peaks differ mostly by noise.
PEAK_RATIO = 2.5
#: While every trial diverges, the peak is divided by growing powers of this, so that few trials
#: are spent on divergence.
DIVERGENCE_BACKOFF_RATIO = 10
#: A loss is close to the best if it exceeds it by at most this fraction of the best reduction.
#: Selecting from that range, not the best trial alone, limits the effect of noise.
LOSS_TOLERANCE = 0.1
#: The suggested peak is at least this factor below a peak that diverged, because a full run stays
#: near its peak for longer than a trial does.
DIVERGENCE_MARGIN = 3.0
#: The first peak is this factor below the sweep's estimate, which is high because the sweep has
#: no batch noise.
SWEEP_MARGIN = 1.5
#: If the sweep only increased the loss, the first peak is this factor below its last learning rate.
DIVERGED_SWEEP_MARGIN = 1000
#: The first peak if no learning rate of the sweep changed the loss.
FALLBACK_PEAK = 0.01
#: Where the suggested peak lies in the good range, from 0 to 1 on a logarithmic scale. Training
#: loss favors low peaks once the trials memorize the data, and a higher peak overfits less.
DEFAULT_RANGE_FRACTION = 0.5
MEMORIZED_RANGE_FRACTION = 0.75


def select_initial_peak(sweep: Sequence[Trial]) -> float:
    """Return a peak slightly below the learning rate at which `sweep` nears its minimum loss."""
    initial_loss = sweep[0].loss
    lowest_loss = min(point.loss for point in sweep)
    if lowest_loss == initial_loss:
        has_loss_increased = sweep[-1].loss > initial_loss
        return sweep[-1].peak / DIVERGED_SWEEP_MARGIN if has_loss_increased else FALLBACK_PEAK
    loss_threshold = lowest_loss + LOSS_TOLERANCE * (initial_loss - lowest_loss)
    return next(point.peak for point in sweep if point.loss <= loss_threshold) / SWEEP_MARGIN


@dataclass(frozen=True)
class TrialResults:
    """The loss of the completed trials as a function of their peak.

    Attributes:
        trials: At least one trial, in ascending order of peak.
        untrained_loss: The loss of the initial model on the same batches.
    """

    trials: Sequence[Trial]
    untrained_loss: float

    @property
    def best_trial(self) -> Trial:
        """The trial with the lowest loss."""
        return min(self.trials, key=lambda trial: trial.loss)

    @property
    def lowest_diverged_peak(self) -> float:
        """The lowest peak above the best trial's that diverged, or infinity if there is none."""
        higher_trials = [trial for trial in self.trials if trial.peak > self.best_trial.peak]
        diverged_peaks = [trial.peak for trial in higher_trials if math.isinf(trial.loss)]
        return min(diverged_peaks, default=math.inf)

    @property
    def good_peak_range(self) -> tuple[float, float]:
        """The lowest and the highest peak whose interpolated loss is close to the best."""
        best_index = self.trials.index(self.best_trial)
        lower_bound = self._find_range_bound(self.trials[best_index::-1])
        upper_bound = self._find_range_bound(self.trials[best_index:])
        return lower_bound, upper_bound

    def add_trial(self, trial: Trial) -> "TrialResults":
        """Return a copy of the results with `trial` inserted in order."""
        return TrialResults(sorted([*self.trials, trial]), self.untrained_loss)

    def select_next_peak(self) -> float:
        """Return the peak of the next trial.

        The peaks expand by growing ratios until the loss increases on both sides of the best
        trial. After that they bisect the widest interval that overlaps the good range.
        """
        lowest_peak = self.trials[0].peak
        highest_peak = self.trials[-1].peak
        best_trial = self.best_trial
        if math.isinf(best_trial.loss):
            return lowest_peak / math.pow(DIVERGENCE_BACKOFF_RATIO, len(self.trials))

        expansion_ratio = PEAK_RATIO ** max(1, len(self.trials) - 2)
        lower_bound, upper_bound = self.good_peak_range
        if best_trial.loss > self.untrained_loss or lowest_peak == best_trial.peak < highest_peak:
            return lowest_peak / expansion_ratio
        if best_trial.peak == highest_peak:
            return highest_peak * expansion_ratio
        if upper_bound == highest_peak:
            return highest_peak * PEAK_RATIO
        if lower_bound == lowest_peak:
            return lowest_peak / PEAK_RATIO

        intervals = [
            (lower_trial.peak, upper_trial.peak)
            for lower_trial, upper_trial in pairwise(self.trials)
            if lower_trial.peak <= upper_bound and lower_bound <= upper_trial.peak
        ]
        start, end = max(intervals, key=lambda interval: interval[1] / interval[0])
        return math.sqrt(start * end)

    def select_final_peak(self, has_memorized: bool) -> tuple[float, str]:
        """Return the peak to suggest, and a sentence that explains it.

        Args:
            has_memorized: Whether the trials nearly memorized the training set.
        """
        fraction = MEMORIZED_RANGE_FRACTION if has_memorized else DEFAULT_RANGE_FRACTION
        peak = _interpolate_geometrically(*self.good_peak_range, fraction)
        diverged_peak = self.lowest_diverged_peak
        max_peak = diverged_peak / DIVERGENCE_MARGIN
        if peak > max_peak:
            return max_peak, (
                f"The peak is {DIVERGENCE_MARGIN:g} times lower than {diverged_peak:.2g}, which "
                "diverged."
            )
        if has_memorized:
            return peak, (
                "The trials nearly fit the training set, so the peak is in the upper part of that "
                "range to reduce overfitting."
            )
        return peak, "The peak is the geometric mean of that range."

    def _find_range_bound(self, trials_from_best: Sequence[Trial]) -> float:
        """Return the peak where the loss exceeds the tolerance, moving away from the best trial."""
        best_loss = self.best_trial.loss
        tolerance = LOSS_TOLERANCE * max(self.untrained_loss - best_loss, 0)
        if best_loss > 0:  # when the loss falls by orders of magnitude, accept at most twice it
            tolerance = min(tolerance, best_loss)
        loss_threshold = best_loss + tolerance
        # Use the outermost close trial, so that one noisy trial does not truncate the range.
        last_index = max(
            index for index, trial in enumerate(trials_from_best) if trial.loss <= loss_threshold
        )
        inner_trial = trials_from_best[last_index]
        if last_index == len(trials_from_best) - 1:
            return inner_trial.peak
        outer_trial = trials_from_best[last_index + 1]
        fraction = (loss_threshold - inner_trial.loss) / (outer_trial.loss - inner_trial.loss)
        return _interpolate_geometrically(inner_trial.peak, outer_trial.peak, fraction)


def _interpolate_geometrically(start: float, end: float, fraction: float) -> float:
    return start * math.pow(end / start, fraction)
