"""Grids, which divide the steps into consecutive intervals with integer boundaries."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Context, Decimal
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from lrkit.errors import ScheduleError
from lrkit.schedule.ops import ArrayOps, Value
from lrkit.schedule.units import UNBOUNDED_STEP, round_half_up

#: The largest number of intervals that a lookup table may contain.
MAX_TABLE_SIZE = 1_000_000
_MAX_CACHED_STARTS = 4096
#: Sixty digits keep a geometric sum exact wherever its rounding could be a tie.
_DECIMAL_CONTEXT = Context(prec=60, Emin=-100)
#: A geometric sum saturates at this value, which is far past any valid step.
_MAX_GEOMETRIC_SUM = UNBOUNDED_STEP**4


class GridPosition(NamedTuple):
    """The location of steps in a grid.

    Attributes:
        interval_index: The index of the interval that contains each step.
        elapsed_steps: The number of steps since the start of the interval, as a float.
        remaining_steps: The number of steps until the end of the interval, as a float.
    """

    interval_index: Value
    elapsed_steps: Value
    remaining_steps: Value


@dataclass(frozen=True)
class ExplicitGrid:
    """A grid in which interval i runs from `boundaries[i]` to `boundaries[i + 1]`."""

    boundaries: tuple[int, ...]

    def get_start(self, index: int) -> int:
        """Return the first step of an interval."""
        return self.boundaries[index]

    def find_index(self, step: int) -> int:
        """Return the index of the interval that contains `step`."""
        return bisect_right(self.boundaries, step) - 1

    def locate_steps(
        self, xp: ArrayOps, steps: Value, min_step: int, max_step: int
    ) -> GridPosition:
        """Locate an array of `steps`, which all lie from `min_step` to `max_step`."""
        first_index = self.find_index(min_step)
        boundaries = self.boundaries[first_index : self.find_index(max_step) + 2]
        row, elapsed_steps, remaining_steps = _search_table(
            xp, steps, boundaries[:-1], boundaries[1:]
        )
        return GridPosition(row + first_index, elapsed_steps, remaining_steps)


@dataclass(frozen=True)
class PeriodicGrid:
    """An unbounded grid that starts at `origin`, and in which interval i lasts period·multⁱ.

    Each boundary is its exact position rounded once, so rounding errors do not accumulate.
    """

    origin: Fraction
    period: Fraction
    mult: float = 1.0
    _start_cache: dict[int, int] = field(
        default_factory=dict, init=False, compare=False, repr=False
    )

    def get_exact_start(self, index: int) -> Fraction:
        """Return the start of an interval before rounding."""
        return self.origin + self.period * compute_geometric_sum(index, self.mult)

    def get_start(self, index: int) -> int:
        """Return the first step of an interval."""
        if self.mult == 1:
            offset, slope, divisor = self._linear_coefficients
            return (offset + index * slope) // divisor
        start = self._start_cache.get(index)
        if start is None:
            if len(self._start_cache) > _MAX_CACHED_STARTS:
                self._start_cache.clear()
            start = round_half_up(self.get_exact_start(index))
            self._start_cache[index] = start
        return start

    def find_index(self, step: int) -> int:
        """Return the index of the interval that contains `step`."""
        if self.mult == 1:
            offset, slope, divisor = self._linear_coefficients
            return ((step + 1) * divisor - 1 - offset) // slope
        # The logarithm can be off by one at a boundary, so integer comparisons correct it.
        growth = (step - float(self.origin)) / float(self.period) * (self.mult - 1)
        index = max(int(math.log1p(growth) / math.log(self.mult)), 0)
        while self.get_start(index) > step:
            index -= 1
        while self.get_start(index + 1) <= step:
            index += 1
        return index

    def locate_steps(
        self, xp: ArrayOps, steps: Value, min_step: int, max_step: int
    ) -> GridPosition:
        """Locate an array of `steps`, which all lie from `min_step` to `max_step`."""
        # With a period of n/d steps, the rounded boundaries repeat every n steps and d intervals.
        pattern_steps, pattern_intervals = self.period.as_integer_ratio()
        if self.mult != 1 or pattern_steps > max_step - min_step:
            return self._locate_in_table(xp, steps, min_step, max_step)
        start = self.get_start(0)
        relative_steps = steps - start if start else steps
        pattern_index = relative_steps // pattern_steps
        offset = relative_steps - pattern_index * pattern_steps  # faster than % in NumPy
        if pattern_intervals == 1:
            remaining_steps = xp.to_float(pattern_steps - offset)
            return GridPosition(pattern_index, xp.to_float(offset), remaining_steps)
        index, elapsed_steps, remaining_steps = self._locate_in_table(
            xp, offset + start, start, start + pattern_steps - 1
        )
        return GridPosition(
            pattern_index * pattern_intervals + index, elapsed_steps, remaining_steps
        )

    @cached_property
    def _linear_coefficients(self) -> tuple[int, int, int]:
        """For `mult=1`, the integers for which start i is `(offset + i * slope) // divisor`."""
        offset = (2 * self.origin.numerator + self.origin.denominator) * self.period.denominator
        slope = 2 * self.period.numerator * self.origin.denominator
        divisor = 2 * self.origin.denominator * self.period.denominator
        return offset, slope, divisor

    def _locate_in_table(
        self, xp: ArrayOps, steps: Value, min_step: int, max_step: int
    ) -> GridPosition:
        indices: Sequence[int] = range(self.find_index(min_step), self.find_index(max_step) + 1)
        if xp.to_list and len(indices) > len(steps):  # list only the intervals that have a step
            indices = sorted({self.find_index(int(step)) for step in xp.to_list(steps)})
        if len(indices) > MAX_TABLE_SIZE:
            raise ScheduleError(
                f"A compiled schedule supports {MAX_TABLE_SIZE:,} cycles of unequal length, and "
                f"this one has {len(indices):,}. Pass a total, or an integer number of steps as "
                "the period."
            )
        starts = [self.get_start(index) for index in indices]
        ends = [self.get_start(index + 1) for index in indices]
        row, elapsed_steps, remaining_steps = _search_table(xp, steps, starts, ends)
        index = row + indices[0] if isinstance(indices, range) else xp.take(indices, row)
        return GridPosition(index, elapsed_steps, remaining_steps)


type Grid = ExplicitGrid | PeriodicGrid


def compute_geometric_sum(term_count: int, ratio: float) -> Fraction:
    """Return 1 + ratio + ratio² + … over `term_count` terms, from the decimal digits of `ratio`."""
    if ratio == 1:
        return Fraction(term_count)
    if term_count * math.log(ratio) > math.log(_MAX_GEOMETRIC_SUM):
        return Fraction(_MAX_GEOMETRIC_SUM)
    exact_ratio = Decimal(repr(ratio))
    last_power = Fraction(_DECIMAL_CONTEXT.power(exact_ratio, term_count))
    return (last_power - 1) / (Fraction(exact_ratio) - 1)


def compute_remaining_steps(xp: ArrayOps, steps: Value, end: int) -> Value:
    """Return `end - steps` as floats, for an `end` that may exceed `xp.max_int`."""
    if end <= xp.max_int:
        return xp.to_float(end - steps)
    return xp.to_float(xp.max_int - steps) + float(end - xp.max_int)


def _search_table(
    xp: ArrayOps, steps: Value, starts: Sequence[int], ends: Sequence[int]
) -> GridPosition:
    """Locate `steps` among the intervals of a table, whose `ends` may exceed `xp.max_int`."""
    row = xp.bisect_right(starts, steps) - 1
    elapsed_steps = xp.to_float(steps - xp.take(starts, row))
    clamped_ends = [min(end, xp.max_int) for end in ends]
    remaining_steps = xp.to_float(xp.take(clamped_ends, row) - steps)
    if ends[-1] > xp.max_int:
        excess_steps = [float(max(end - xp.max_int, 0)) for end in ends]
        remaining_steps = remaining_steps + xp.take(excess_steps, row)
    return GridPosition(row, elapsed_steps, remaining_steps)
