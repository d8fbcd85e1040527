"""Constructors of arbitrary schedules: ramps, polylines and chains.

An invalid argument raises a `ScheduleError` that names it.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise

from lrkit.errors import ScheduleError
from lrkit.schedule.arguments import parse_shape, validate_number
from lrkit.schedule.common import validate_length_order
from lrkit.schedule.constructor import register_constructor
from lrkit.schedule.cycles import Cycle, CycleSequence
from lrkit.schedule.grids import ExplicitGrid
from lrkit.schedule.parsing import parse
from lrkit.schedule.registry import CONSTRUCTORS
from lrkit.schedule.schedule import Schedule, ScheduleLike
from lrkit.schedule.segments import Phase, PolylineSegment
from lrkit.schedule.spec import CHAIN, ScheduleSpec
from lrkit.schedule.timeline import Section, Timeline, TimelineBuilder
from lrkit.schedule.units import Length, RunLength, create_too_short_error, round_half_up

MAX_CHAIN_LENGTH = 200


@register_constructor
def ramp(start: float, end: float, length: int | str, shape: str = "linear") -> TimelineBuilder:
    """Create a monotonic change between two values, such as a momentum or a weight decay.

    A decrease is end + (start − end)·shape(t/length) at step t. An increase is the decrease from
    `end` to `start`, reversed in time.

    Args:
        start: The value at step 0.
        end: The value at `length`.
        length: The total length.
        shape: The shape of the decrease, as in `wsd`.

    Returns:
        (Schedule): The schedule.

    Examples:
        >>> lrkit.ramp(0.5, 1.0, 100)([0, 50, 100]).tolist()
        [0.5, 0.75, 1.0]
    """
    start_lr = validate_number("start", start, allow_zero=True)
    end_lr = validate_number("end", end, allow_zero=True)
    total = Length.from_argument("length", length)
    slope = parse_shape(shape, start_lr, end_lr)

    def build_timeline(run_length: RunLength) -> Timeline:
        start_step = round_half_up(run_length.origin)
        exact_end = run_length.origin + run_length.convert_to_steps(total)
        end_step = round_half_up(exact_end)
        if end_step == start_step:
            raise create_too_short_error(total)
        phase = Phase.from_slope(start_step, end_step, start_lr, end_lr, slope)
        cycle = Cycle(0, start_step, end_step, max(start_lr, end_lr), min(start_lr, end_lr))
        return Timeline((Section(start_step, phase),), CycleSequence((cycle,)), exact_end)

    return build_timeline


@register_constructor
def points(points: Sequence[tuple[int | str, float]]) -> TimelineBuilder:
    """Create a piecewise linear schedule.

    lr = lrᵢ + (lrᵢ₊₁ − lrᵢ)(t − tᵢ)/(tᵢ₊₁ − tᵢ) at a step t between the positions tᵢ and tᵢ₊₁. A
    cycle ends wherever a decrease is followed by an increase.

    Args:
        points: Two or more `(position, learning rate)` pairs, in order from position 0. The last
            position is the total. A repeated position is a discontinuity.

    Returns:
        (Schedule): The schedule.

    Examples:
        >>> lrkit.points([(0, 0), (10, 1), (10, 0.5), (30, 0)])([5, 10, 20]).tolist()
        [0.5, 0.5, 0.25]
    """
    has_pairs = isinstance(points, list) and all(
        isinstance(point, tuple) and len(point) == 2 for point in points
    )
    if not has_pairs or len(points) < 2:
        raise ScheduleError(
            "points needs a list of two or more pairs, such as [(0, 0.1), (1000, 0.0)], "
            f"got {points!r:.60}."
        )
    positions = [
        Length.from_argument("points: position", position, allow_zero=True)
        for position, _ in points
    ]
    lrs = tuple(validate_number("points: learning rate", lr, allow_zero=True) for _, lr in points)
    if positions[0].amount:
        raise ScheduleError(f"{positions[0]} is invalid: the first point must be at position 0.")

    def build_timeline(run_length: RunLength) -> Timeline:
        exact_steps = [
            run_length.origin + run_length.convert_to_steps(position) for position in positions
        ]
        for index, (previous_step, next_step) in enumerate(pairwise(exact_steps), start=1):
            if next_step < previous_step:
                raise ScheduleError(f"{positions[index]} is out of order. Sort the points.")
        steps = tuple(map(round_half_up, exact_steps))
        if steps[0] == steps[-1]:
            raise create_too_short_error(positions[-1])
        section = Section(steps[0], PolylineSegment(ExplicitGrid(steps), lrs))
        return Timeline((section,), _find_polyline_cycles(steps, lrs), exact_steps[-1])

    validate_length_order(build_timeline, positions)
    return build_timeline


def chain(*schedules: ScheduleLike) -> Schedule:
    """Concatenate schedules.

    lr = sᵢ(t − startᵢ) at step t, where schedule sᵢ starts at the end of the previous one. A cycle
    ends between two schedules only if the learning rate restarts there.

    Args:
        *schedules: The schedules in order. All but the last need a total, and the last one
            defaults to the rest of the run. Those that omit their peak later get the same one.

    Returns:
        The schedule.

    Examples:
        >>> schedule = lrkit.chain(lrkit.constant(1.0, total=10), lrkit.linear(0.5))
        >>> schedule.bind(steps=30)([9, 10, 20, 30]).tolist()
        [1.0, 0.5, 0.25, 0.0]
    """
    if not 1 <= len(schedules) <= MAX_CHAIN_LENGTH:
        raise ScheduleError(
            f"chain takes from 1 to {MAX_CHAIN_LENGTH:,} schedules, got {len(schedules):,}."
        )
    children = [parse(schedule) for schedule in schedules]
    return Schedule(
        ScheduleSpec(CHAIN, children=tuple(child.spec for child in children)),
        lambda run_length: _build_chain_timeline(children, run_length),
        has_peak=all(child.has_peak for child in children),
        depth=1 + max(child.depth for child in children),
    )


CONSTRUCTORS[CHAIN] = chain


def _build_chain_timeline(children: Sequence[Schedule], run_length: RunLength) -> Timeline:
    timelines = []
    for child in children[:-1]:
        timeline = child.build_timeline(replace(run_length, is_last=False))
        if timeline.exact_end is None:
            raise ScheduleError(f"chain: {child!r:.200} is not last, so it needs a total.")
        timelines.append(timeline)
        run_length = replace(run_length, origin=timeline.exact_end)
    timelines.append(children[-1].build_timeline(run_length))
    timeline = reduce(Timeline.append_timeline, timelines)

    first_phase = timeline.resolve_phase(timeline.sections[0].start)
    if len(children) > 1 and first_phase.is_increasing:
        return replace(timeline, warmup=first_phase.stop)
    return timeline


def _find_polyline_cycles(steps: Sequence[int], lrs: Sequence[float]) -> CycleSequence:
    """Split a polyline into cycles at its local minima."""
    boundary_indices = [0]
    is_after_decrease = False
    for index, (lr, next_lr) in enumerate(pairwise(lrs)):
        is_local_minimum = is_after_decrease and next_lr > lr
        if is_local_minimum and steps[boundary_indices[-1]] < steps[index] < steps[-1]:
            boundary_indices.append(index)
        if next_lr != lr:
            is_after_decrease = next_lr < lr
    boundary_indices.append(len(lrs) - 1)

    cycles = []
    for first_index, last_index in pairwise(boundary_indices):
        cycle_lrs = lrs[first_index : last_index + 1]
        peak = max(cycle_lrs)
        floor = min(cycle_lrs[1:])
        cycles.append(Cycle(0, steps[first_index], steps[last_index], peak, floor))
    return CycleSequence(tuple(cycles))
