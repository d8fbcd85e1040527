"""Handle positions that decrease: to the start for a new run, or to a checkpoint for a resume."""

from itertools import pairwise

import numpy as np

from lrkit.array_types import FloatArray
from lrkit.errors import InputError

#: In logging intervals. Processes that print in turn can swap adjacent rows, which is no new run.
_MIN_RESTART_DROP = 1.5
#: A shorter run is a launch that failed at once, and is not the default.
_MIN_DEFAULT_RUN_LENGTH = 3
#: Repeated positions mark resumes only if they are rare. Otherwise the counter is coarse.
_MAX_RESUME_REPEAT_FRACTION = 0.02


def split_runs(positions: FloatArray) -> list[slice]:
    """Return one slice of `positions` per run.

    A run ends where the position returns to the start of the log, or to where any run starts.
    """
    drop_indices = np.flatnonzero(positions[1:] < positions[:-1]) + 1
    if not drop_indices.size:
        return [slice(0, len(positions))]
    deltas = np.diff(positions)
    interval = np.median(deltas[deltas > 0]) if np.any(deltas > 0) else 1
    origin = max(positions.min(), min(positions[0], interval), min(1, interval))
    is_large_drop = -deltas[drop_indices - 1] > _MIN_RESTART_DROP * interval
    reaches_origin = positions[drop_indices] <= origin + interval / 2
    boundaries = [0, *drop_indices[reaches_origin & is_large_drop].tolist(), len(positions)]
    return [slice(start, stop) for start, stop in pairwise(boundaries)]


def select_run_index(runs: list[slice], run_number: int | None) -> int:
    """Return the index in `runs` of the run to read.

    Args:
        runs: The result of `split_runs`.
        run_number: Counted from 1. None selects the last run that did not fail at once.

    Raises:
        InputError: `run_number` is out of range.
    """
    if run_number is None:
        lengths = [run.stop - run.start for run in runs]
        min_length = min(_MIN_DEFAULT_RUN_LENGTH, max(lengths))
        return max(index for index, length in enumerate(lengths) if length >= min_length)
    if not 1 <= run_number <= len(runs):
        raise InputError(
            f"`run` must be from 1 to {len(runs)}, the number of runs in the log, got {run_number}."
        )
    return run_number - 1


def drop_superseded(positions: FloatArray, values: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Drop the entries that a later one repeats or rolls back. The rest ascend strictly."""
    if _is_strictly_ascending(positions):
        return positions, values
    min_later_positions = np.minimum.accumulate(positions[::-1])[::-1]
    is_final = np.append(positions[:-1] < min_later_positions[1:], True)
    return positions[is_final], values[is_final]


def find_rollbacks(positions: FloatArray) -> FloatArray:
    """Return the first position after each resume from an earlier checkpoint."""
    is_rollback = positions[1:] < positions[:-1]
    is_repeat = positions[1:] == positions[:-1]
    if np.count_nonzero(is_repeat) < _MAX_RESUME_REPEAT_FRACTION * len(is_repeat):
        is_rollback |= is_repeat
    return positions[np.flatnonzero(is_rollback) + 1]


def average_by_position(positions: FloatArray, values: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Average consecutive values at the same position, and drop superseded positions."""
    if _is_strictly_ascending(positions):
        return positions, values
    starts = np.flatnonzero(np.diff(positions, prepend=-np.inf))
    with np.errstate(all="ignore"):
        means = np.add.reduceat(values, starts) / np.diff(starts, append=len(values))
    return drop_superseded(positions[starts], means)


def _is_strictly_ascending(positions: FloatArray) -> bool:
    return bool(np.all(positions[:-1] < positions[1:]))
