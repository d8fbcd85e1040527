"""A schedule for any learning rates: a chain of matched segments, with `points` between them."""

import numpy as np

from lrkit.converters.matching import match_single_schedule
from lrkit.converters.samples import LrSamples
from lrkit.identification.polyline import select_knots
from lrkit.schedule import Schedule, chain, points

MAX_POINTS = 2500
#: After this many segments, or this many failed searches, the remainder is written as `points`.
_MAX_SEGMENTS = 12
_MAX_FAILED_SEARCHES = 4
#: Some constructor matches any shorter segment, so a match would be meaningless.
_MIN_SEGMENT_STEPS = 4
#: The number of following turning points that are tried as the end of a segment.
_TURNING_POINT_LOOKAHEAD = 3
#: The fraction of a sample's tolerance that counts as a corner, and by which a knot is rounded.
_NEGLIGIBLE_TOLERANCE_FRACTION = 1e-3


def build_piecewise_schedule(samples: LrSamples, is_unbounded: bool = False) -> Schedule | None:
    """Cover `samples` greedily from the left with the longest segments that match a constructor.

    Args:
        samples: The learning rates to reproduce.
        is_unbounded: Whether the last segment must have no total.

    Returns:
        The schedule, or None if `is_unbounded` is set and no unbounded constructor matches the end.
    """
    finder = _SegmentFinder(samples, is_unbounded)
    segments: list[Schedule] = []
    search_start = 0
    covered_steps = 0
    failed_searches = 0
    while (
        search_start < len(samples)
        and len(segments) < _MAX_SEGMENTS
        and failed_searches < _MAX_FAILED_SEARCHES
    ):
        match = finder.find_longest_segment(search_start, follows_gap=covered_steps < search_start)
        if match is None:
            search_start = finder.get_next_turning_points(search_start)[0]
            failed_searches += 1
            continue
        if covered_steps < search_start:
            segments.append(_build_polyline(samples[covered_steps:search_start]))
        segment, covered_steps = match
        segments.append(segment)
        search_start = covered_steps
    if covered_steps < len(samples):
        if is_unbounded:
            return None
        segments.append(_build_polyline(samples[covered_steps:]))
    return chain(*segments) if len(segments) > 1 else segments[0]


class _SegmentFinder:
    """Matches segments that end at a turning point (a change of slope sign) or at the run's end."""

    def __init__(self, samples: LrSamples, is_unbounded: bool) -> None:
        self._samples = samples
        self._is_unbounded = is_unbounded
        self._slope_signs = np.sign(np.diff(samples.values))
        self._turning_points = np.flatnonzero(np.diff(self._slope_signs)) + 1
        self._final_ends = [len(samples)]
        if not is_unbounded:
            # A decay may reach its floor at the last step, or earlier and then stay constant.
            changing_steps = np.flatnonzero(self._slope_signs)
            constant_start = int(changing_steps[-1]) + 1 if len(changing_steps) else 0
            self._final_ends += [len(samples) - 1, constant_start]

    def get_next_turning_points(self, start: int) -> list[int]:
        """Return the first few turning points after `start`, followed by the end of the run."""
        index = np.searchsorted(self._turning_points, start, "right")
        turning_points = self._turning_points[index : index + _TURNING_POINT_LOOKAHEAD]
        return [*turning_points.tolist(), len(self._samples)]

    def find_longest_segment(self, start: int, follows_gap: bool) -> tuple[Schedule, int] | None:
        """Return the longest matching segment from `start` and its end, or None."""
        for end in self._get_candidate_ends(start, follows_gap):
            is_unbounded = self._is_unbounded and end == len(self._samples)
            segment = match_single_schedule(self._samples[start:end], is_unbounded)
            if segment is None:
                continue
            # A local maximum is better described as the peak of the following decay.
            if self._ends_with_local_maximum(end):
                shorter_segment = match_single_schedule(self._samples[start : end - 1])
                if shorter_segment is not None:
                    return shorter_segment, end - 1
            return segment, end
        return None

    def _get_candidate_ends(self, start: int, follows_gap: bool) -> list[int]:
        """Return the ends to try, in descending order."""
        total_steps = len(self._samples)
        turning_points = self.get_next_turning_points(start)
        ends = {*self._final_ends, *turning_points, *(step + 1 for step in turning_points)}
        valid_ends = [end for end in ends if start + _MIN_SEGMENT_STEPS <= end <= total_steps]
        if valid_ends:
            return sorted(valid_ends, reverse=True)
        # A short remainder joins the polyline of a preceding gap, if there is one.
        return [] if follows_gap else [total_steps]

    def _ends_with_local_maximum(self, end: int) -> bool:
        if end == len(self._samples):
            return False
        return bool(self._slope_signs[end - 2] > 0 > self._slope_signs[end - 1])


def _build_polyline(samples: LrSamples) -> Schedule:
    """Return `points` through every corner, or an approximation if there are too many corners."""
    lrs = samples.values
    tolerances = samples.tolerances
    negligible_errors = _NEGLIGIBLE_TOLERANCE_FRACTION * tolerances
    corners = np.flatnonzero(np.abs(np.diff(lrs, 2)) > negligible_errors[1:-1]) + 1
    knots = select_knots(
        np.arange(len(lrs)),
        lrs,
        tolerances / 2,
        MAX_POINTS,
        initial_knots=corners if len(corners) + 2 < MAX_POINTS else None,
    )
    vertices = [
        (int(step), samples.round_to_literal(lrs[step], negligible_errors[step])) for step in knots
    ]
    _, last_lr = vertices[-1]
    return points([*vertices, (len(lrs), last_lr)])
