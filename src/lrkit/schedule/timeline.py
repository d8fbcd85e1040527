"""The timeline: a schedule with all of its lengths resolved to integer steps."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from lrkit.errors import ScheduleError
from lrkit.schedule.curves import Formula, Slope
from lrkit.schedule.cycles import Cycle, CycleSequence
from lrkit.schedule.ops import SCALAR_OPS, ArrayOps, Value
from lrkit.schedule.segments import Phase, Segment
from lrkit.schedule.units import MAX_STEP, UNBOUNDED_STEP, RunLength, round_half_up

#: Builds a timeline for a run, or raises `UnboundError` if the run length lacks a field.
type TimelineBuilder = Callable[[RunLength], Timeline]


class Section(NamedTuple):
    """A segment that applies from step `start` until the start of the next section."""

    start: int
    segment: Segment


class ResolvedPhase(NamedTuple):
    """A phase clipped to its section, with a scalar formula.

    Attributes:
        start: The first step to which `formula` applies.
        stop: The first later step to which it does not apply.
        origin: The start of the unclipped phase.
        end: The end of the unclipped phase.
        formula: Maps `(step - origin, end - step)` to the learning rate.
        name: The name of the curve.
    """

    start: int
    stop: int
    origin: int
    end: int
    formula: Formula
    name: str

    def compute_lr(self, step: float) -> float:
        """Return the learning rate at `step`. At `stop`, that is the limit from the left."""
        lr: float = self.formula(step - self.origin, self.end - step)
        return lr

    @property
    def is_increasing(self) -> bool:
        """Whether the learning rate is higher at `stop` than at `start`."""
        return self.compute_lr(self.stop) > self.compute_lr(self.start)


@dataclass(frozen=True)
class Timeline:
    """The sections, cycles and end of a schedule.

    Attributes:
        sections: The sections in order. Those that contain no step are removed.
        cycles: The cycles in order.
        exact_end: The end before rounding, so that rounding errors do not accumulate in a chain.
            None if the timeline is unbounded.
        warmup: The step at which the warmup ends. It is 0 for `one_cycle`, whose initial increase
            is part of the policy.
        stop: `exact_end` rounded, or `UNBOUNDED_STEP`.
    """

    sections: tuple[Section, ...]
    cycles: CycleSequence
    exact_end: Fraction | None = field(compare=False)
    warmup: int = field(default=0, compare=False)
    stop: int = field(init=False)

    def __post_init__(self) -> None:
        stop = UNBOUNDED_STEP if self.exact_end is None else round_half_up(self.exact_end)
        section_stops = [min(section.start, stop) for section in self.sections[1:]] + [stop]
        nonempty_sections = tuple(
            section
            for section, section_stop in zip(self.sections, section_stops, strict=True)
            if section.start < section_stop
        )
        object.__setattr__(self, "sections", nonempty_sections)
        object.__setattr__(self, "stop", stop)

    @property
    def total(self) -> int | None:
        """The number of steps, or None if the timeline is unbounded."""
        return None if self.exact_end is None else self.stop

    def resolve_phase(self, step: int) -> ResolvedPhase:
        """Return the phase that contains `step`, or the last phase from the end onward."""
        boundaries = self._boundaries
        step = min(step, self.stop - 1)
        index = bisect_right(boundaries, step) - 1
        origin, end, start_lr, end_lr, curve = self.sections[index].segment.get_phase(step)
        start = max(origin, boundaries[index])
        stop = min(end, boundaries[index + 1])
        formula = curve.build_formula(SCALAR_OPS, start_lr, end_lr)
        return ResolvedPhase(start, stop, origin, end, formula, curve.name)

    def iterate_phases(self) -> Iterator[ResolvedPhase]:
        """Yield the phases in order."""
        step = 0
        while step < self.stop:
            phase = self.resolve_phase(step)
            yield phase
            step = phase.stop

    def find_cycle(self, step: int) -> Cycle:
        """Return the cycle that contains `step`, or the nearest cycle outside the schedule."""
        return self.cycles.find_cycle(max(min(step, self.stop - 1), 0))

    def validate_step(self, step: float) -> None:
        """Raise a `ScheduleError` unless `step` lies from 0 to the total."""
        if not 0 <= step <= min(self.stop, MAX_STEP):
            limit = f"the total, {self.total:,}" if self.total else f"{MAX_STEP:.0e}"
            raise ScheduleError(
                f"Step {step} is outside the schedule, which runs from 0 to {limit}."
            )

    def compute_lr(self, step: float) -> float:
        """Return the learning rate at a step from 0 to the total."""
        return self.resolve_phase(int(step)).compute_lr(step)

    def compute_lrs(self, xp: ArrayOps, steps: Value, min_step: int, max_step: int) -> Value:
        """Evaluate an array of steps. Steps past the end get the end value.

        Args:
            xp: The operations of the array's library.
            steps: The array.
            min_step: A lower bound of `steps`.
            max_step: An upper bound of `steps`.

        Returns:
            An array of learning rates, or a Python float if all steps have the same one.
        """
        lrs = self.compute_lr(self.stop) if max_step >= self.stop else None
        first_index = bisect_right(self._boundaries, min_step) - 1
        stop_index = min(bisect_right(self._boundaries, max_step), len(self.sections))
        for index in reversed(range(first_index, stop_index)):
            section_lrs = self._compute_section_lrs(xp, index, steps, min_step, max_step)
            if lrs is None:
                lrs = section_lrs
            else:
                lrs = xp.where(steps < self._boundaries[index + 1], section_lrs, lrs)
        return lrs

    def scale_lrs(self, factor: float) -> "Timeline":
        """Return the timeline with all learning rates multiplied by `factor`."""
        sections = tuple(
            Section(start, segment.scale_lrs(factor)) for start, segment in self.sections
        )
        return replace(self, sections=sections, cycles=self.cycles.scale_lrs(factor))

    def apply_cooldown(self, start: int, exact_end: Fraction, slope: Slope) -> "Timeline":
        """Return the timeline up to `start`, and then a decay to the current cycle's floor."""
        cycle = self.find_cycle(start)
        start_lr = self.compute_lr(start)
        end = round_half_up(exact_end)
        decay = Phase.from_slope(start, end, start_lr, min(cycle.floor, start_lr), slope)
        if cycle.end and cycle.end <= start and start_lr <= cycle.floor:
            # A finished cycle keeps its end, and therefore its snapshot.
            last_cycles = [cycle, replace(cycle, start=cycle.end, end=end, peak=start_lr)]
        else:
            last_cycles = [replace(cycle, end=end)]
        cycles = CycleSequence((*self.cycles.slice_parts(0, cycle.index), *last_cycles))
        sections = (*self._get_sections_before(start), Section(start, decay))
        return Timeline(sections, cycles, exact_end, min(self.warmup, start))

    def apply_drop(self, step: int, factor: float) -> "Timeline":
        """Return the timeline with the learning rates from `step` on multiplied by `factor`."""
        scaled_timeline = self.scale_lrs(factor)
        later_sections = [
            Section(max(start, step), segment) for start, segment in scaled_timeline.sections
        ]
        cycle = self.find_cycle(step)
        peak = cycle.peak * factor if cycle.start == step else cycle.peak
        cycle_parts = (
            *self.cycles.slice_parts(0, cycle.index),
            replace(cycle, peak=peak, floor=cycle.floor * factor),
            *scaled_timeline.cycles.slice_parts(cycle.index + 1),
        )
        sections = (*self._get_sections_before(step), *later_sections)
        return replace(self, sections=sections, cycles=CycleSequence(cycle_parts))

    def append_timeline(self, next_timeline: "Timeline") -> "Timeline":
        """Return this timeline followed by `next_timeline`, which starts at its end.

        The two adjacent cycles are merged, unless a decay is followed by a restart there.
        """
        last_cycle = self.cycles[-1]
        next_cycle = next_timeline.cycles[0]
        is_restart = self.compute_lr(self.stop) < min(last_cycle.peak, next_cycle.peak)
        if is_restart:
            adjacent_cycles = [replace(last_cycle, end=self.stop), next_cycle]
        else:
            peak = max(last_cycle.peak, next_cycle.peak)
            adjacent_cycles = [replace(next_cycle, start=last_cycle.start, peak=peak)]
        cycle_parts = (
            *self.cycles.slice_parts(0, last_cycle.index),
            *adjacent_cycles,
            *next_timeline.cycles.slice_parts(1),
        )
        sections = self.sections + next_timeline.sections
        return Timeline(sections, CycleSequence(cycle_parts), next_timeline.exact_end, self.warmup)

    @cached_property
    def _boundaries(self) -> list[int]:
        return [section.start for section in self.sections] + [self.stop]

    def _get_sections_before(self, step: int) -> list[Section]:
        return [section for section in self.sections if section.start < step]

    def _compute_section_lrs(
        self, xp: ArrayOps, index: int, steps: Value, min_step: int, max_step: int
    ) -> Value:
        """Evaluate one section. The results for steps outside it are arbitrary."""
        start, stop = self._boundaries[index : index + 2]
        first_step = max(min_step, start)
        last_step = min(max_step, stop - 1)
        segment = self.sections[index].segment
        first_phase = segment.get_phase(first_step)
        if last_step < first_phase.end:
            return first_phase.compute_lrs(xp, steps, first_step, last_step)
        # Steps of other sections would index outside the segment's lookup tables.
        if first_step > min_step:
            steps = xp.maximum(steps, first_step)
        if last_step < max_step:
            steps = xp.where(steps < stop, steps, first_step)
        return segment.compute_lrs(xp, steps, first_step, last_step)
