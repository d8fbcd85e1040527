"""When the preview of a cooldown is due, and which snapshots it averages. No framework is imported.

During a constant phase, the mean of recent weights approximates the weights after a linear decay
over the same steps (Tian et al., 2025, arXiv 2507.17634).
"""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from lrkit.schedule import Schedule
from lrkit.schedule.peaks import REFERENCE_PEAK
from lrkit.schedule.units import UNBOUNDED_STEP

if TYPE_CHECKING:  # it imports NumPy, which the command line's help does not need
    from lrkit.snapshots.plan import SnapshotPlan

#: More members add little: the length of the window matters more than their number.
DEFAULT_PREVIEW_MEMBER_COUNT = 10

MIN_MEMBER_COUNT = 2
#: The learning rate between two snapshots is compared at no more than this many steps.
_MAX_COMPARED_STEPS = 1024
#: An endless schedule that has no constant phase within this many snapshots is taken to have none.
_MAX_COMPARED_SNAPSHOTS = 10_000


def select_preview_steps(
    schedule: Schedule,
    saved_steps: Iterable[int],
    step: int,
    last: int = DEFAULT_PREVIEW_MEMBER_COUNT,
) -> list[int]:
    """Return the steps of the snapshots to average after `step` completed steps.

    A preview is due if `step` has a snapshot, and the learning rate has been constant since an
    earlier one.

    Args:
        schedule: The bound schedule of the run. It may omit the peak.
        saved_steps: The steps of the run's snapshots.
        step: The number of completed steps.
        last: The maximum number of snapshots to average.

    Returns:
        At least two ascending steps that end with `step`, or none if no preview is due.
    """
    candidate_steps = sorted(saved_step for saved_step in saved_steps if saved_step <= step)[-last:]
    if step not in candidate_steps:
        return []
    schedule = schedule.fill_peak(REFERENCE_PEAK)
    member_steps = [step]
    for earlier_step in reversed(candidate_steps[:-1]):
        if not _is_constant_since(schedule, earlier_step, member_steps[0], step):
            break
        member_steps.insert(0, earlier_step)
    return member_steps if len(member_steps) >= MIN_MEMBER_COUNT else []


def has_preview_steps(plan: "SnapshotPlan") -> bool:
    """Return whether two consecutive snapshots of `plan` lie within a constant phase."""
    step = plan.find_saving_step(0)
    for _ in range(_MAX_COMPARED_SNAPSHOTS):
        next_step = plan.find_saving_step(step)
        if plan.schedule is None or step >= plan.last_step or next_step == UNBOUNDED_STEP:
            return False
        if select_preview_steps(plan.schedule, [step, next_step], next_step):
            return True
        step = next_step
    return False


def _is_constant_since(schedule: Schedule, start: int, stop: int, step: int) -> bool:
    """Return whether the updates from `start` to `stop` used the rate of the one before `step`."""
    last_step = schedule.timeline.stop  # a run that exceeds its schedule holds the end value
    lr = schedule(min(step - 1, last_step))
    stride = math.ceil((stop - start) / _MAX_COMPARED_STEPS)
    return all(schedule(min(index, last_step)) == lr for index in range(start, stop, stride))
