"""Selection of the rows that a fit or a plot uses."""

import numpy as np

from lrkit.identification.features import find_jumps
from lrkit.identification.samples import Samples

#: In fewer rows, an outlier cannot be distinguished from the schedule.
_MIN_ROWS_FOR_OUTLIERS = 8
#: A spike differs from both neighbors by this many times their own difference, unlike a drop.
_MIN_SPIKE_RATIO = 4
#: It also differs by this fraction of the peak, unlike the turning point of a smooth curve.
_MIN_SPIKE_FRACTION = 0.1
#: If this fraction of the rows are spikes, they are part of the schedule, such as short cycles.
_MAX_SPIKE_FREQUENCY = 0.03
#: A first row this many times higher than the warmup after it is the printed base learning rate.
_MIN_PRINTED_SETTING_RATIO = 1.5
#: A constant run this many times longer than the median is a hold, whose end a fit needs too.
_MIN_HOLD_LENGTH_RATIO = 2.5
#: Limits the jumps that are added to a subsample, so that a noisy log cannot inflate it.
_ROWS_PER_JUMP = 5


def remove_outliers(samples: Samples) -> Samples:
    """Return `samples` without isolated rows that lie on no curve, such as a printed setting."""
    if len(samples) < _MIN_ROWS_FOR_OUTLIERS:
        return samples
    lrs = samples.lrs
    differences = np.abs(np.diff(lrs))
    spike_heights = np.minimum(differences[:-1], differences[1:])
    neighbor_differences = np.abs(lrs[2:] - lrs[:-2])
    min_heights = _MIN_SPIKE_RATIO * neighbor_differences + _MIN_SPIKE_FRACTION * samples.max_lr
    is_spike = spike_heights > min_heights

    is_outlier = np.zeros(len(samples), bool)
    is_outlier[0] = lrs[0] > _MIN_PRINTED_SETTING_RATIO * lrs[1] and lrs[1] < lrs[2] < lrs[3]
    if is_spike.mean() < _MAX_SPIKE_FREQUENCY:
        is_outlier[1:-1] = is_spike
    return samples[~is_outlier]


def remove_repeats(samples: Samples, start_index: int = 0) -> Samples:
    """Reduce a staircase to the smooth curve that it was sampled from.

    Args:
        samples: Rows whose learning rate is piecewise constant from `start_index` on.
        start_index: The rows before this index are all kept.

    Returns:
        The first row of each constant run, and a row near the end of each unusually long one.
    """
    run_starts = np.append(0, samples[start_index:].change_indices) + start_index
    run_lengths = np.diff(run_starts, append=len(samples))
    median_length = int(np.median(run_lengths))
    is_hold = run_lengths > _MIN_HOLD_LENGTH_RATIO * median_length
    hold_ends = (run_starts + run_lengths - median_length)[is_hold]
    return samples[np.unique(np.concatenate([np.arange(start_index), run_starts, hold_ends]))]


def select_rows_and_jumps(samples: Samples, row_count: int) -> Samples:
    """Return about `row_count` rows of `samples`, and the rows adjacent to the first jumps."""
    jumps = find_jumps(samples)[: row_count // _ROWS_PER_JUMP]
    return samples[np.union1d(samples.select_indices(row_count), np.append(jumps, jumps - 1))]
