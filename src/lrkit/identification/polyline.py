"""Piecewise linear approximation of sampled values."""

import numpy as np

from lrkit.array_types import FloatArray, IndexArray

#: Bounds the run time, because every round interpolates all values.
_MAX_ROUNDS = 60
#: A segment is split only if its error exceeds this fraction of the largest error, so that a
#: limited number of knots goes to the segments that deviate most.
_MIN_SPLIT_FRACTION = 1 / 8


def select_knots(
    positions: FloatArray | IndexArray,
    values: FloatArray,
    tolerances: FloatArray,
    max_knots: int,
    *,
    initial_knots: IndexArray | None = None,
    max_knots_per_round: int | None = None,
) -> IndexArray:
    """Select the samples through which a polyline approximates all samples.

    Each round splits the worst segments at their farthest sample, as the Douglas-Peucker algorithm
    does, until every sample is within its tolerance or `max_knots` is reached.

    Args:
        positions: The ascending position of each sample.
        values: The value of each sample.
        tolerances: The allowed absolute error of each sample.
        max_knots: The largest number of knots, including the first and the last sample.
        initial_knots: Indices that are always knots, such as known corners.
        max_knots_per_round: The number of knots that one round may add. By default there is no
            limit, which is fastest. 1 minimizes the error of a small number of knots.

    Returns:
        The ascending indices of the knots.
    """
    knots = np.unique([0, len(values) - 1])
    if initial_knots is not None:
        knots = np.union1d(knots, initial_knots)
    for _ in range(_MAX_ROUNDS):
        remaining_count = max_knots - len(knots)
        if remaining_count <= 0:
            break
        polyline = np.interp(positions, positions[knots], values[knots])
        candidates = _find_split_indices(np.abs(polyline - values) - tolerances, knots)
        if not candidates.size:
            break
        knots = np.union1d(knots, candidates[:remaining_count][:max_knots_per_round])
    return knots


def _find_split_indices(excess_errors: FloatArray, knots: IndexArray) -> IndexArray:
    """Return the farthest samples of the segments to split, in order of decreasing error."""
    segment_errors = np.maximum.reduceat(excess_errors, knots)
    segment_lengths = np.diff(knots, append=len(excess_errors))
    is_farthest = excess_errors == np.repeat(segment_errors, segment_lengths)
    min_error = max(_MIN_SPLIT_FRACTION * segment_errors.max(), 0)
    indices = np.flatnonzero(is_farthest & (excess_errors > min_error))
    return indices[np.argsort(-excess_errors[indices], kind="stable")]
