"""Selection of the shape that explains a log's learning rates."""

import numpy as np

from lrkit.identification.features import find_jumps, find_rises
from lrkit.identification.result import ScheduleFit
from lrkit.identification.samples import Samples
from lrkit.identification.shapes.cyclic import fit_oscillation
from lrkit.identification.shapes.segments import find_segment_starts, fit_segments
from lrkit.identification.shapes.single_cycle import fit_later_cycle, fit_single_cycle
from lrkit.logs import Log

#: At a logged resume, an increase by more than this factor is a jump regardless of the slopes near
#: it: a warmup that starts again from the saved learning rate is as steep after the jump as at it.
_MIN_RESUME_JUMP_RATIO = 2
#: The number of changes on each side of a jump that show whether the curve is smooth there.
_JUMP_CONTEXT_ROWS = 3
#: More jumps than this are part of the schedule, and not caused by resumes.
_MAX_RESUME_JUMPS = 3
#: Bounds the run time, because each logged resume that is tested costs three fits.
_MAX_TESTED_RESUMES = 3
#: Each side of a resume needs more rows than this for its shape to be identifiable.
_MIN_ROWS_AROUND_RESUME = 4


def identify_schedule(samples: Samples, log: Log) -> ScheduleFit:
    """Find the simplest schedule that explains the logged learning rates.

    Args:
        samples: The rows of `log`, or a subset of them.
        log: The source of the axis, the logged settings and the positions of resumes.

    Returns:
        The fit. Its shape is "other" if no known shape explains the samples.
    """
    if not samples.max_lr:
        return ScheduleFit("constant", 0.0, floor=0.0)
    rises = find_rises(samples)
    if rises:
        oscillation_fit = fit_oscillation(samples, rises, log)
        return oscillation_fit or fit_segments(samples, find_segment_starts(samples, rises), log)
    jump_indices = _find_resume_jumps(samples, log)
    if jump_indices:
        segmented_fit = fit_segments(samples, jump_indices, log)
        if segmented_fit.discontinuities:
            return segmented_fit
    fit = fit_single_cycle(samples, log)
    if fit.shape == "other" and not fit.ends_in_warmup:
        return _fit_decay_rebuilt_at_resume(samples, log) or fit
    return fit


def _fit_decay_rebuilt_at_resume(samples: Samples, log: Log) -> ScheduleFit | None:
    """Fit a decay that a resume restarts from the saved learning rate, which leaves no jump."""
    for index in np.searchsorted(samples.positions, log.resumes[:_MAX_TESTED_RESUMES]).tolist():
        if not _MIN_ROWS_AROUND_RESUME < index < len(samples) - _MIN_ROWS_AROUND_RESUME:
            continue
        fit = fit_segments(samples, [index], log)
        resumed_fit = fit_later_cycle(samples[index:], log)
        if fit.discontinuities and fit.total and fit.shape == resumed_fit.shape:
            return fit
    return None


def _find_resume_jumps(samples: Samples, log: Log) -> list[int]:
    """Return the indices of the jumps that a resume explains better than a scheduled drop."""
    resume_indices = np.flatnonzero(np.isin(samples.positions[1:], log.resumes)) + 1
    min_jump_lrs = _MIN_RESUME_JUMP_RATIO * samples.lrs[resume_indices - 1]
    upward_jumps = resume_indices[samples.lrs[resume_indices] > min_jump_lrs]
    jumps = np.union1d(find_jumps(samples), upward_jumps)
    jumps = jumps[(jumps > _JUMP_CONTEXT_ROWS) & (jumps < len(samples) - _JUMP_CONTEXT_ROWS)]
    if len(jumps) > _MAX_RESUME_JUMPS:
        return []
    return [index for index in jumps.tolist() if _is_resume_jump(samples, index, log)]


def _is_resume_jump(samples: Samples, index: int, log: Log) -> bool:
    """Return whether a jump interrupts a decay, or is at a resume and not a plain drop."""
    changes_before = np.diff(samples.lrs[index - _JUMP_CONTEXT_ROWS - 1 : index])
    changes_after = np.diff(samples.lrs[index : index + _JUMP_CONTEXT_ROWS + 1])
    if np.all(changes_before < 0) and np.all(changes_after < 0):
        return True
    is_increase = samples.lrs[index] > samples.lrs[index - 1]
    return bool(samples.positions[index] in log.resumes and (is_increase or changes_before.any()))
