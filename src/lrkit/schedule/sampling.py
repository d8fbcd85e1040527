"""Selection of the steps at which a schedule is plotted."""

from itertools import islice

import numpy as np
from numpy.typing import NDArray

from lrkit.schedule.arrays import evaluate_array
from lrkit.schedule.timeline import Timeline
from lrkit.schedule.units import MAX_STEP

_UNIFORM_SAMPLE_COUNT = 1500
_MAX_BOUNDARY_COUNT = 1000
#: The plot of an unbounded schedule shows this many phases.
_UNBOUNDED_PHASE_COUNT = 5
#: If one of those is itself unbounded, the plot extends to this multiple of its start.
_UNBOUNDED_HORIZON_RATIO = 5
_MIN_UNBOUNDED_HORIZON = 1000


def get_plot_horizon(timeline: Timeline) -> int:
    """Return the last step to plot: the total or, without one, the end of the first few phases."""
    if timeline.total:
        return timeline.total
    *_, last_phase = islice(timeline.iterate_phases(), _UNBOUNDED_PHASE_COUNT)
    if last_phase.stop < MAX_STEP:
        return last_phase.stop
    return max(_UNBOUNDED_HORIZON_RATIO * last_phase.start, _MIN_UNBOUNDED_HORIZON)


def sample_schedule(
    timeline: Timeline, end: int
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Sample a timeline uniformly, and on both sides of each phase boundary.

    Args:
        timeline: The timeline to sample.
        end: The last step. The samples stop at the total if that is lower.

    Returns:
        The steps in ascending order, and their learning rates.
    """
    end = min(end, timeline.stop)
    phases = islice(timeline.iterate_phases(), _MAX_BOUNDARY_COUNT)
    boundaries = np.array([phase.stop for phase in phases if phase.stop <= end], float)
    uniform_steps = np.linspace(0, end, _UNIFORM_SAMPLE_COUNT)
    steps = np.array(sorted({*uniform_steps, *boundaries, *np.nextafter(boundaries, 0)}))
    return steps, evaluate_array(timeline, steps)
