"""Identification of a log that consists of segments: scheduled restarts, or faulty resumes."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from lrkit.identification.features import MIN_JUMP_SLOPE_RATIO, Rise
from lrkit.identification.result import Discontinuity, ScheduleFit
from lrkit.identification.samples import Samples
from lrkit.identification.shapes.restarts import (
    CYCLE_LENGTH_TOLERANCE_INTERVALS,
    fit_restarts,
    has_regular_cycles,
)
from lrkit.identification.shapes.single_cycle import fit_later_cycle, fit_single_cycle
from lrkit.logs import Log

_SMOOTH_SHAPES = (
    "linear", "cosine", "polynomial", "exponential", "inverse-sqrt", "one-cycle", "wsd",
)  # fmt: skip
#: Fewer rows than this per segment, on average, are noise and show no cycle.
_MIN_MEAN_SEGMENT_ROWS = 2
#: A segment with fewer rows than this cannot contradict a cosine.
_MIN_SHAPE_ROWS = 4
#: Before a reset, fewer rows than this show the shape less well than the rows after it.
_MIN_FIRST_SEGMENT_ROWS = 5
#: From this many rows on, a segment's last row can be omitted, and is near the segment's end.
_MIN_DENSE_SEGMENT_ROWS = 6
#: This many rows identify a shape, so a later and longer cycle is not preferred.
_SUFFICIENT_CYCLE_ROWS = 30
#: A cycle is complete if its fitted end is at most this multiple of its logged length.
_MAX_COMPLETE_CYCLE_RATIO = 1.03
#: A cycle that ends above this fraction of its height was interrupted: a restart is at the floor.
_MIN_INTERRUPTED_HEIGHT = 0.25
#: Two peaks within this fraction are equal, although the rows may miss the exact maximum.
_PEAK_TOLERANCE = 0.05
#: A segment that starts below this fraction of its peak starts with a warmup.
_MAX_WARMUP_START_FRACTION = 0.7
#: With more segments than this, jumps that the log does not mark as resumes are not faults.
_MAX_UNMARKED_SEGMENTS = 4
#: A fall is probed at these fractions of its length. The ratio of the two decreases is about 0.28
#: from a cosine's maximum and 0.5 on a line, and the limit lies between those.
_PROBE_FRACTIONS = (0.2, 0.4)
_MAX_FLAT_START_RATIO = 0.4


def find_segment_starts(samples: Samples, rises: list[Rise]) -> list[int]:
    """Return the first row of each new segment: after a trough, or at it if a jump leads there."""
    change_sizes = np.abs(np.diff(samples.lrs, prepend=samples.lrs[0]))
    start_indices = []
    for trough_index, crest_index in rises:
        smooth_change = MIN_JUMP_SLOPE_RATIO * change_sizes[trough_index - 1]
        is_jump = change_sizes[trough_index] > smooth_change + 2 * samples.tolerances[trough_index]
        starts_warmup = is_jump and crest_index > trough_index + 1
        start_indices.append(trough_index if starts_warmup else trough_index + 1)
    return start_indices


def fit_segments(samples: Samples, start_indices: list[int], log: Log) -> ScheduleFit:
    """Identify a log that is split into segments, and decide whether the splits are scheduled.

    Args:
        samples: All rows.
        start_indices: The first row of each segment after the first.
        log: The source of the logged resumes and settings.

    Returns:
        A fit of shape "sgdr" or "cyclic", or the first segment's fit with discontinuities, or a
        fit of shape "other".
    """
    segments = [samples[start:end] for start, end in pairwise([0, *start_indices, len(samples)])]
    has_empty_segment = any(len(segment) == 0 for segment in segments[:-1])
    if has_empty_segment or len(samples) < _MIN_MEAN_SEGMENT_ROWS * len(start_indices):
        return ScheduleFit("other", samples.max_lr)
    first_fit = fit_single_cycle(_trim_trough(segments[0], segments[1]), log)
    second_fit = fit_later_cycle(segments[1], log)
    cycle, cycle_fit, is_complete = _fit_reference_cycle(segments, first_fit, samples, log)

    resume_flags = [_is_logged_resume(samples, index, log) for index in start_indices]
    is_regular = has_regular_cycles(samples, start_indices) and not all(resume_flags)
    repeats_warmup = all(resume_flags) and first_fit.warmup > 0 and segments[1].peak_index > 0
    is_scheduled_restart = (
        is_complete
        and _starts_new_cycle(segments[1], second_fit)
        and not repeats_warmup
        and len(samples) > _MIN_SHAPE_ROWS * len(segments)
    )
    may_be_cosine = cycle_fit.shape in ("cosine", "one-cycle") or len(cycle) < _MIN_SHAPE_ROWS
    if (is_regular or is_scheduled_restart) and may_be_cosine:
        floor = cycle_fit.floor if cycle_fit.total and cycle_fit.floor else 0.0
        fit = fit_restarts(samples, start_indices, first_fit, second_fit, floor)
        return replace(fit, discontinuities=_find_interrupted_cycles(segments, floor))
    if is_regular:
        return ScheduleFit("cyclic", samples.max_lr, first_fit.offset, first_fit.warmup)

    discontinuities = _find_discontinuities(segments, resume_flags, first_fit, is_complete)
    is_only_last_row = len(segments) == 2 and len(segments[1]) <= 1
    if not discontinuities and not is_only_last_row:
        return ScheduleFit("other", samples.max_lr, first_fit.offset, first_fit.warmup)
    fit = replace(first_fit, discontinuities=discontinuities)
    should_use_second_segment = (
        _is_too_short_to_classify(segments[0], first_fit) and len(segments[1]) > 1
    )
    if should_use_second_segment and discontinuities[0].is_reset:
        return replace(fit, shape=second_fit.shape, warmup=second_fit.warmup or first_fit.warmup)
    return fit


def _is_too_short_to_classify(segment: Samples, fit: ScheduleFit) -> bool:
    """Return whether a first segment ends too early to show the decay."""
    return fit.ends_in_warmup or len(segment) < _MIN_FIRST_SEGMENT_ROWS or fit.shape == "constant"


def _fit_reference_cycle(
    segments: list[Samples], first_fit: ScheduleFit, samples: Samples, log: Log
) -> tuple[Samples, ScheduleFit, bool]:
    """Return the first segment with enough rows, its fit, and whether its decay is complete."""
    row_counts = [min(len(segment), _SUFFICIENT_CYCLE_ROWS) for segment in segments[:-1]]
    index = int(np.argmax(row_counts))
    segment, next_segment = segments[index : index + 2]
    fit = first_fit
    length = next_segment.first_position
    if index:
        fit = fit_later_cycle(_trim_trough(segment, next_segment), log)
        length -= segment.first_position
    length += CYCLE_LENGTH_TOLERANCE_INTERVALS * samples.logging_interval
    end = fit.end_position
    return segment, fit, end is not None and end <= _MAX_COMPLETE_CYCLE_RATIO * length


def _build_discontinuity(
    previous_segment: Samples, next_segment: Samples, is_reset: bool
) -> Discontinuity:
    return Discontinuity(
        next_segment.first_position,
        float(previous_segment.lrs[-1]),
        float(next_segment.lrs[0]),
        is_reset,
    )


def _find_interrupted_cycles(segments: list[Samples], floor: float) -> tuple[Discontinuity, ...]:
    """Return a discontinuity for each restart that occurs far above `floor`."""
    discontinuities = []
    for segment, next_segment in pairwise(segments):
        ends_above_floor = segment.lrs[-1] - floor > _MIN_INTERRUPTED_HEIGHT * (
            segment.max_lr - floor
        )
        if ends_above_floor and len(segment) >= _MIN_DENSE_SEGMENT_ROWS:
            is_reset = next_segment.max_lr > (1 - _PEAK_TOLERANCE) * segment.max_lr
            discontinuities.append(_build_discontinuity(segment, next_segment, is_reset))
    return tuple(discontinuities)


def _find_discontinuities(
    segments: list[Samples], resume_flags: list[bool], first_fit: ScheduleFit, is_complete: bool
) -> tuple[Discontinuity, ...]:
    """Return the splits that are logged resumes, or that training in stages would not have."""
    first_max_lr = segments[0].max_lr
    discontinuities = []
    for (previous_segment, segment), is_resume in zip(
        pairwise(segments), resume_flags, strict=True
    ):
        has_same_peak = any(
            abs(segment.max_lr - peak) < _PEAK_TOLERANCE * peak
            for peak in (first_fit.peak, first_max_lr)
        )
        starts_below_peak = segment.lrs[0] < _MAX_WARMUP_START_FRACTION * segment.max_lr
        has_warmup = bool(segment.peak_index > 0 and starts_below_peak)
        is_new_stage = is_complete and has_warmup
        interrupts_decay = first_fit.shape in _SMOOTH_SHAPES and not is_new_stage
        may_be_resume = has_same_peak or first_fit.ends_in_warmup or interrupts_decay
        has_evidence = len(segment) > 1 and len(segments) <= _MAX_UNMARKED_SEGMENTS
        if is_resume or (may_be_resume and has_evidence):
            restarts_at_peak = segment.max_lr >= first_max_lr or not first_fit.warmup
            is_reset = has_warmup or (has_same_peak and restarts_at_peak)
            discontinuities.append(_build_discontinuity(previous_segment, segment, is_reset))
    return tuple(discontinuities)


def _trim_trough(segment: Samples, next_segment: Samples) -> Samples:
    """Remove the last row of `segment` if it may be the first row of the next warmup."""
    if len(segment) >= _MIN_DENSE_SEGMENT_ROWS and next_segment.peak_index > 0:
        return segment[:-1]
    return segment


def _starts_new_cycle(segment: Samples, fit: ScheduleFit) -> bool:
    """Return whether `segment` starts with a warmup or a cosine's flat maximum, not mid-decay."""
    if len(segment) < _MIN_SHAPE_ROWS or fit.ends_in_warmup or segment.peak_index > 0:
        return True
    progress = (segment.positions - segment.first_position) / (segment.position_range or 1)
    early_decrease, later_decrease = segment.max_lr - np.interp(
        _PROBE_FRACTIONS, progress, segment.lrs
    )
    return bool(
        early_decrease <= _MAX_FLAT_START_RATIO * later_decrease + 2 * segment.tolerances[0]
    )


def _is_logged_resume(samples: Samples, index: int, log: Log) -> bool:
    """Return whether the log marks a resume within one row of `index`."""
    min_position = samples.positions[max(index - 2, 0)]
    max_position = samples.positions[min(index + 1, len(samples) - 1)]
    return any(min_position < position <= max_position for position in log.resumes)
