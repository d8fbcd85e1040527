"""Features of logged learning rates that need no curve fit: jumps, rises and constant runs."""

from typing import NamedTuple

import numpy as np

from lrkit.array_types import IndexArray
from lrkit.identification.samples import Samples

#: A jump is this many times steeper than its neighbors, which a smooth curve never is.
MIN_JUMP_SLOPE_RATIO = 2.5
#: A jump also exceeds this fraction of the peak, so that small irregularities do not count.
_MIN_JUMP_FRACTION = 0.01
#: A rise or fall exceeds this fraction of the peak, so that jitter does not start a cycle.
_MIN_AMPLITUDE_FRACTION = 0.02
#: It also exceeds this many tolerances: a change of one in the last printed digit is 2.
_MIN_AMPLITUDE_TOLERANCES = 2.1
#: In a staircase, at most this fraction of the rows changes the learning rate.
_MAX_STAIRCASE_CHANGE_FRACTION = 1 / 2
#: At most this fraction of its changes are consecutive, unlike those of a decay after a hold.
_MAX_CONSECUTIVE_CHANGE_FRACTION = 1 / 3


class Rise(NamedTuple):
    """An increase of the learning rate that follows a decrease.

    Attributes:
        trough_index: The last row at the local minimum.
        crest_index: The first row at the following local maximum.
    """

    trough_index: int
    crest_index: int


def find_jumps(samples: Samples) -> IndexArray:
    """Return the index after each change that is far steeper than the changes on either side."""
    differences = np.diff(samples.lrs)
    intervals = np.diff(samples.positions)
    slopes = np.abs(np.pad(differences / intervals, 1))
    smooth_differences = np.maximum(slopes[:-2], slopes[2:]) * intervals
    rounding_errors = 2 * (samples.tolerances[1:] + samples.tolerances[:-1])
    thresholds = (
        MIN_JUMP_SLOPE_RATIO * smooth_differences
        + rounding_errors
        + _MIN_JUMP_FRACTION * samples.max_lr
    )
    return np.flatnonzero(np.abs(differences) > thresholds) + 1


def find_rises(samples: Samples) -> list[Rise]:
    """Return every significant increase that follows a significant decrease, in order."""
    lrs = samples.lrs
    min_amplitude = max(
        _MIN_AMPLITUDE_FRACTION * samples.max_lr,
        _MIN_AMPLITUDE_TOLERANCES * float(samples.tolerances.min()),
    )
    rises: list[Rise] = []
    crest_index = 0
    trough_index = None  # set while the learning rate is falling
    for index in _find_extrema(samples).tolist():
        if trough_index is None:
            if lrs[index] > lrs[crest_index]:
                crest_index = index
                if rises:
                    rises[-1] = rises[-1]._replace(crest_index=index)
            elif lrs[index] < lrs[crest_index] - min_amplitude:
                trough_index = index
        elif lrs[index] < lrs[trough_index]:
            trough_index = index
        elif lrs[index] > lrs[trough_index] + min_amplitude:
            rises.append(Rise(_find_last_equal_row(samples, trough_index), index))
            crest_index = index
            trough_index = None
    return rises


def is_staircase(samples: Samples) -> bool:
    """Return whether the learning rate is piecewise constant, with isolated changes."""
    change_count = len(samples.change_indices)
    consecutive_count = np.count_nonzero(np.diff(samples.change_indices) == 1)
    return bool(
        change_count <= _MAX_STAIRCASE_CHANGE_FRACTION * len(samples)
        and consecutive_count <= _MAX_CONSECUTIVE_CHANGE_FRACTION * change_count
    )


def _find_extrema(samples: Samples) -> IndexArray:
    """Return the first row of each local extremum, and the row of the last change."""
    change_indices = samples.change_indices
    is_increase = samples.lrs[change_indices] > samples.lrs[change_indices - 1]
    return change_indices[np.flatnonzero(np.diff(is_increase, append=~is_increase[-1:]))]


def _find_last_equal_row(samples: Samples, index: int) -> int:
    """Return the row before the first change after `index`."""
    change_indices = samples.change_indices
    return int(change_indices[np.searchsorted(change_indices, index, "right")]) - 1
