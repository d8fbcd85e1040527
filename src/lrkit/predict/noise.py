"""Robust estimates of the measurement noise in a loss curve."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lrkit.array_types import FloatArray, IndexArray

#: Longer curves are subsampled to about this many points, which is enough for these estimates.
_MAX_SAMPLE_SIZE = 10_000
#: The median absolute second difference of standard normal noise.
_MEDIAN_NORMAL_SECOND_DIFFERENCE = 0.6745 * 6**0.5
#: The number of common steps that an estimate of the correlation needs.
_MIN_COMMON_STEPS = 30


def estimate_noise_std(losses: FloatArray) -> float:
    """Estimate the standard deviation of `losses` about their smooth trend, ignoring spikes."""
    stride = 1 + len(losses) // _MAX_SAMPLE_SIZE
    second_differences = np.diff(sliding_window_view(losses, 3)[::stride], 2)
    return float(np.median(np.abs(second_differences)) / _MEDIAN_NORMAL_SECOND_DIFFERENCE)


def estimate_noise_correlation(
    steps: IndexArray, losses: FloatArray, other_steps: IndexArray, other_losses: FloatArray
) -> float | None:
    """Estimate the correlation of two curves' noise, by Gnanadesikan and Kettenring's identity.

    Args:
        steps: The ascending steps of the first curve.
        losses: The losses at `steps`.
        other_steps: The ascending steps of the second curve.
        other_losses: The losses at `other_steps`.

    Returns:
        The correlation at equal steps, or None if the curves have too few steps in common.
    """
    stride = 1 + len(steps) // _MAX_SAMPLE_SIZE
    other_indices = np.searchsorted(other_steps[:-1], steps[::stride])
    is_common = other_steps[other_indices] == steps[::stride]
    if is_common.sum() < _MIN_COMMON_STEPS:
        return None
    common_losses = losses[::stride][is_common]
    other_common_losses = other_losses[other_indices[is_common]]
    sum_variance = estimate_noise_std(common_losses + other_common_losses) ** 2
    difference_variance = estimate_noise_std(common_losses - other_common_losses) ** 2
    return (sum_variance - difference_variance) / (sum_variance + difference_variance or 1)
