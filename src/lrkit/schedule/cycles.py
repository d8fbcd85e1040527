"""The cycles of a schedule, which are computed on demand."""

import operator
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple, overload

from lrkit.errors import ScheduleError
from lrkit.schedule.segments import RestartSegment
from lrkit.schedule.units import UNBOUNDED_STEP

_MAX_REPR_CYCLES = 20


@dataclass(frozen=True)
class Cycle:
    """A range of steps over which the learning rate decays from a peak to a floor.

    Attributes:
        index: The number of earlier cycles.
        start: The first step.
        end: The step at which the cycle reaches its floor. It exceeds the schedule's total if the
            run ends mid-cycle, and is None for an unbounded decay.
        peak: The highest learning rate.
        floor: The learning rate at `end`.
    """

    index: int
    start: int
    end: int | None
    peak: float
    floor: float


class CycleRange(NamedTuple):
    """The cycles of `segment` that have the given `indices` within it."""

    segment: RestartSegment
    indices: range


type CyclePart = Cycle | CycleRange


@dataclass(frozen=True)
class CycleSequence(Sequence[Cycle]):
    """A lazy sequence of cycles. An unbounded one can be indexed and iterated, but has no length.

    Attributes:
        parts: Single cycles and ranges of cycles, in order. Their stored `index` is ignored.
    """

    parts: tuple[CyclePart, ...]

    @property
    def is_unbounded(self) -> bool:
        """Whether the cycles repeat without end."""
        return self._cycle_count > UNBOUNDED_STEP // 2

    @property
    def max_peak(self) -> float:
        """The highest peak of all cycles."""
        peaks = []
        for part in self.parts:
            if isinstance(part, Cycle):
                peaks.append(part.peak)
            else:  # a peak can only decrease after the listed ones
                peaks += map(part.segment.get_peak, part.indices[: len(part.segment.peaks)])
        return max(peaks)

    def __bool__(self) -> bool:
        return bool(self.parts)

    def __len__(self) -> int:
        self._require_finite_length()
        return self._cycle_count

    def __iter__(self) -> Iterator[Cycle]:
        return map(self._build_cycle, range(self._cycle_count))

    @overload
    def __getitem__(self, index: int) -> Cycle: ...
    @overload
    def __getitem__(self, index: slice) -> list[Cycle]: ...
    def __getitem__(self, index: int | slice) -> Cycle | list[Cycle]:
        all_indices = range(self._cycle_count)
        if isinstance(index, slice):
            if index.stop is None or index.stop < 0:
                self._require_finite_length()
            return list(map(self._build_cycle, all_indices[index]))
        if operator.index(index) < 0:
            self._require_finite_length()
        return self._build_cycle(all_indices[index])

    def __repr__(self) -> str:
        cycle_texts = [repr(cycle) for cycle in self[:_MAX_REPR_CYCLES]]
        if self._cycle_count > _MAX_REPR_CYCLES:
            cycle_texts.append("...")
        return f"[{', '.join(cycle_texts)}]"

    def find_cycle(self, step: int) -> Cycle:
        """Return the cycle that contains `step`."""
        part_index = bisect_right(self._part_start_steps, step) - 1
        part = self.parts[part_index]
        cycle_index = self._part_offsets[part_index]
        if isinstance(part, CycleRange):
            grid = part.segment.cycle_grid
            if grid.mult < 1:  # shrinking cycles can end before the run does
                step = min(step, grid.get_start(part.indices[-1]))
            cycle_index += grid.find_index(step) - part.indices.start
        return self._build_cycle(cycle_index)

    def slice_parts(self, start: int, stop: int = UNBOUNDED_STEP) -> list[CyclePart]:
        """Return the parts that contain the cycles with indices from `start` up to `stop`."""
        parts: list[CyclePart] = []
        for offset, part in zip(self._part_offsets, self.parts, strict=False):
            if isinstance(part, CycleRange):
                indices = part.indices[max(start - offset, 0) : max(stop - offset, 0)]
                if indices:
                    parts.append(CycleRange(part.segment, indices))
            elif start <= offset < stop:
                parts.append(part)
        return parts

    def scale_lrs(self, factor: float) -> "CycleSequence":
        """Return the cycles with all peaks and floors multiplied by `factor`."""
        return CycleSequence(tuple(_scale_part(part, factor) for part in self.parts))

    @cached_property
    def _part_offsets(self) -> list[int]:
        """The index of the first cycle of each part, followed by the number of cycles."""
        sizes = (1 if isinstance(part, Cycle) else len(part.indices) for part in self.parts)
        return list(accumulate(sizes, initial=0))

    @cached_property
    def _part_start_steps(self) -> list[int]:
        return [self._build_cycle(offset).start for offset in self._part_offsets[:-1]]

    @property
    def _cycle_count(self) -> int:
        return self._part_offsets[-1]

    def _require_finite_length(self) -> None:
        if self.is_unbounded:
            raise ScheduleError(
                "The cycles are unbounded. Set the schedule's total, or take a slice with a stop."
            )

    def _build_cycle(self, index: int) -> Cycle:
        part_index = bisect_right(self._part_offsets, index) - 1
        part = self.parts[part_index]
        if isinstance(part, Cycle):
            return Cycle(index, part.start, part.end, part.peak, part.floor)
        segment = part.segment
        local_index = part.indices[index - self._part_offsets[part_index]]
        return Cycle(
            index,
            start=segment.cycle_grid.get_start(local_index),
            end=segment.cycle_grid.get_start(local_index + 1),
            peak=segment.get_peak(local_index),
            floor=segment.get_floor(local_index),
        )


def _scale_part(part: CyclePart, factor: float) -> CyclePart:
    if isinstance(part, Cycle):
        return replace(part, peak=part.peak * factor, floor=part.floor * factor)
    return CycleRange(part.segment.scale_lrs(factor), part.indices)
