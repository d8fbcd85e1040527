"""The search for a single constructor call that reproduces a sequence of learning rates."""

from contextlib import suppress

import numpy as np

from lrkit.array_types import FloatArray
from lrkit.converters.candidates import CandidateGenerator
from lrkit.converters.samples import LrSamples
from lrkit.errors import ScheduleError
from lrkit.schedule import Schedule

#: Most candidates are wrong, so each is first tested on this many evenly spaced steps.
_PRESCREEN_STEP_COUNT = 32
_MAX_PRESCREEN_MISMATCHES = 8
#: At a late restart, the source is within this fraction of the peak from the cycle's floor.
_LATE_RESTART_TOLERANCE = 1e-4


def match_single_schedule(samples: LrSamples, is_unbounded: bool = False) -> Schedule | None:
    """Find the simplest constructor call with the learning rates of `samples`.

    Args:
        samples: The learning rates to reproduce.
        is_unbounded: Whether the result must have no total.

    Returns:
        The schedule, or None if no constructor matches. It may differ from `samples` at restarts
        that the source's floating-point arithmetic shifts by one step.
    """
    with np.errstate(all="ignore"):
        for build_candidate in CandidateGenerator(samples, is_unbounded).generate_candidates():
            with suppress(ScheduleError):
                schedule = build_candidate()
                if (schedule.total is None) == is_unbounded and _is_match(schedule, samples):
                    return schedule
    return None


def _is_match(schedule: Schedule, samples: LrSamples) -> bool:
    stride = max(len(samples) // _PRESCREEN_STEP_COUNT, 1)
    if len(samples.find_mismatched_steps(schedule, stride)) > _MAX_PRESCREEN_MISMATCHES:
        return False
    tolerances = samples.tolerances
    return all(
        _is_shifted_restart(schedule, samples, tolerances, int(step))
        for step in samples.find_mismatched_steps(schedule)
    )


def _is_shifted_restart(
    schedule: Schedule, samples: LrSamples, tolerances: FloatArray, step: int
) -> bool:
    """Return whether the mismatch at `step` is a restart that is one step late or early."""
    cycle = schedule.cycle_at(step)
    is_interior_step = 0 < step < len(samples) - 2
    if not is_interior_step or cycle.end is None or cycle.end - cycle.start < 2:
        return False
    lr = samples.values[step]
    if step == cycle.start:
        tolerance = tolerances[step] + _LATE_RESTART_TOLERANCE * samples.peak
        return bool(abs(lr - cycle.floor) <= tolerance)
    return step + 1 == cycle.end and bool(abs(lr - schedule(step + 1)) <= tolerances[step])
