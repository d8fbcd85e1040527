"""Binning of loss curves of any length into a few hundred observations."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from lrkit.array_types import FloatArray, IndexArray
from lrkit.predict.dynamics import DiscretizedSchedule, EvaluationPoints
from lrkit.predict.noise import estimate_noise_correlation, estimate_noise_std
from lrkit.predict.runs import Run

#: The number of bins of all runs together. The fit's time grows with its cube.
_TARGET_BIN_COUNT = 384
_MIN_BINS_IN_LONGEST_RUN = 12
#: Caps the estimated correlation, so that the noise covariance stays well conditioned.
_MAX_NOISE_CORRELATION = 0.9
#: The initial fraction of each run that is dropped, because no power law applies there.
_BURN_IN_FRACTION = 0.005
#: A log may round a loss to 0, which has no logarithm.
_MIN_LOSS = 1e-8


class Observations(NamedTuple):
    """The binned runs. An observation is the mean loss of one run in one range of steps.

    Attributes:
        run_inputs: For each run, its schedule and the mean steps of its bins.
        run_indices: The run of each observation.
        losses: The mean losses, or their logarithms.
        effective_times: The effective time of each observation.
        noise_covariance: The covariance matrix of the measurement noise in `losses`.
    """

    run_inputs: Sequence[tuple[DiscretizedSchedule, EvaluationPoints]]
    run_indices: IndexArray
    losses: FloatArray
    effective_times: FloatArray
    noise_covariance: FloatArray


class _BinnedRun(NamedTuple):
    """One element per nonempty bin. `noise_std` is that of a single logged loss."""

    bin_indices: IndexArray
    point_counts: IndexArray
    steps: IndexArray
    losses: FloatArray
    noise_std: float


def build_observations(runs: Sequence[Run], peak: float, is_log_scale: bool) -> Observations:
    """Average the runs in bins on a common grid of steps.

    Args:
        runs: The validated runs.
        peak: The learning rate by which all others are divided.
        is_log_scale: Whether to take the logarithm of each bin's mean loss.

    Returns:
        The observations, ordered by run and then by step.
    """
    max_steps = max(len(run.lrs) for run in runs)
    bin_count = max(_TARGET_BIN_COUNT // len(runs), _MIN_BINS_IN_LONGEST_RUN)
    binned_runs = [_bin_run(run, bin_count, max_steps, is_log_scale) for run in runs]
    run_inputs = []
    for run, binned_run in zip(runs, binned_runs, strict=True):
        schedule = DiscretizedSchedule(run.lrs / peak)
        run_inputs.append((schedule, schedule.locate_steps(binned_run.steps)))
    run_indices = np.repeat(np.arange(len(runs)), [len(run.steps) for run in binned_runs])
    correlation = _estimate_correlation_between_runs(runs)
    return Observations(
        run_inputs=run_inputs,
        run_indices=run_indices,
        losses=np.concatenate([run.losses for run in binned_runs]),
        effective_times=np.concatenate([points.effective_times for _, points in run_inputs]),
        noise_covariance=_compute_noise_covariance(binned_runs, run_indices, correlation),
    )


def _bin_run(run: Run, bin_count: int, max_steps: int, is_log_scale: bool) -> _BinnedRun:
    """Average `run` in bins of equal width in √step, since the curvature is largest early."""
    is_after_burn_in = run.steps >= _BURN_IN_FRACTION * len(run.lrs)
    steps = run.steps[is_after_burn_in]
    point_bins = np.ceil(bin_count * np.sqrt(steps / max_steps)).astype(np.int64)
    bin_indices, groups, counts = np.unique(point_bins, return_inverse=True, return_counts=True)
    mean_steps = np.round(np.bincount(groups, steps) / counts).astype(np.int64)
    mean_losses = np.bincount(groups, run.losses[is_after_burn_in]) / counts
    point_losses = run.losses
    if is_log_scale:
        mean_losses = np.log(np.maximum(mean_losses, _MIN_LOSS))
        point_losses = np.log(np.maximum(point_losses, _MIN_LOSS))
    noise_std = estimate_noise_std(point_losses)
    return _BinnedRun(bin_indices, counts, mean_steps, mean_losses, noise_std)


def _estimate_correlation_between_runs(runs: Sequence[Run]) -> float:
    """Return the lowest pairwise noise correlation. Runs with one seed share their batch noise."""
    estimates = (
        estimate_noise_correlation(
            first_run.steps, first_run.losses, second_run.steps, second_run.losses
        )
        for first_run, second_run in combinations(runs, 2)
    )
    lowest_estimate = min((estimate for estimate in estimates if estimate is not None), default=0)
    return float(np.clip(lowest_estimate, 0, _MAX_NOISE_CORRELATION))


def _compute_noise_covariance(
    binned_runs: Sequence[_BinnedRun], run_indices: IndexArray, correlation: float
) -> FloatArray:
    """Return the covariance of the bin means, given the noise `correlation` between runs.

    Means of n and m points in the same bin are assumed to have min(n, m) steps in common.
    """
    bin_indices = np.concatenate([run.bin_indices for run in binned_runs])
    point_counts = np.concatenate([run.point_counts for run in binned_runs])
    weighted_stds = np.concatenate([run.noise_std / run.point_counts for run in binned_runs])
    is_same_run = run_indices[:, None] == run_indices
    is_same_bin = bin_indices[:, None] == bin_indices
    correlations = np.where(is_same_run, 1, correlation) * is_same_bin
    common_counts = np.minimum.outer(point_counts, point_counts)
    covariance: FloatArray = correlations * np.outer(weighted_stds, weighted_stds) * common_counts
    return covariance
