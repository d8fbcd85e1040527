"""The segments of a timeline: a single phase, or a family of phases that are computed on demand."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

from lrkit.schedule.curves import CONSTANT, LINEAR, LINEAR_INCREASE, Curve, Slope
from lrkit.schedule.grids import ExplicitGrid, Grid, PeriodicGrid, compute_remaining_steps
from lrkit.schedule.ops import SCALAR_OPS, ArrayOps, Value
from lrkit.schedule.units import UNBOUNDED_STEP

#: Integers below this are exact in float64.
_MAX_EXACT_FLOAT64_INT = 2**53
#: Computing one table entry in Python costs about as much as this many powers in NumPy.
_POWERS_PER_TABLE_ENTRY = 64
#: A table of this size is cheap to compute for any number of steps.
_SMALL_TABLE_SIZE = 64


class Segment(Protocol):
    """An immutable, hashable description of the learning rate over a range of steps."""

    def get_phase(self, step: int) -> "Phase":
        """Return the phase that contains `step`."""

    def compute_lrs(self, xp: ArrayOps, steps: Value, min_step: int, max_step: int) -> Value:
        """Return the learning rates of an array of `steps` from `min_step` to `max_step`."""

    def scale_lrs(self, factor: float) -> Self:
        """Return the segment with all learning rates multiplied by `factor`."""


class Phase(NamedTuple):
    """A segment of one curve, from `start_lr` at step `start` toward `end_lr` at step `end`."""

    start: int
    end: int
    start_lr: float
    end_lr: float
    curve: Curve

    @classmethod
    def from_slope(
        cls, start: int, end: int, start_lr: float, end_lr: float, slope: Slope = LINEAR
    ) -> Self:
        """Create a phase that increases or decreases along `slope`."""
        return cls(start, end, start_lr, end_lr, slope.orient_between(start_lr, end_lr))

    @classmethod
    def from_constant(cls, start: int, end: int, lr: float) -> Self:
        """Create a phase with a constant learning rate."""
        return cls(start, end, lr, lr, CONSTANT)

    def get_phase(self, step: int) -> "Phase":
        return self

    def compute_lrs(self, xp: ArrayOps, steps: Value, min_step: int, max_step: int) -> Value:
        if self.curve is CONSTANT:
            return self.start_lr
        elapsed_steps = xp.to_float(steps - self.start if self.start else steps)
        if self.end == UNBOUNDED_STEP:
            remaining_steps = 0.0  # unbounded curves do not use it
        elif xp.to_list and self.end < _MAX_EXACT_FLOAT64_INT:
            # This is exact, and avoids a conversion in NumPy.
            remaining_steps = (self.end - self.start) - elapsed_steps
        else:
            remaining_steps = compute_remaining_steps(xp, steps, self.end)
        formula = self.curve.build_formula(xp, self.start_lr, self.end_lr)
        return formula(elapsed_steps, remaining_steps)

    def scale_lrs(self, factor: float) -> Self:
        return self._replace(start_lr=self.start_lr * factor, end_lr=self.end_lr * factor)


@dataclass(frozen=True)
class StepDecaySegment:
    """Constant phases: max(floor, peak·factorⁱ) in interval i of `grid`."""

    grid: Grid
    peak: float
    factor: float
    floor: float

    def get_phase(self, step: int) -> Phase:
        index = self.grid.find_index(step)
        lr = self._compute_interval_lr(SCALAR_OPS, index)
        return Phase.from_constant(self.grid.get_start(index), self.grid.get_start(index + 1), lr)

    def compute_lrs(self, xp: ArrayOps, steps: Value, min_step: int, max_step: int) -> Value:
        step_indices = self.grid.locate_steps(xp, steps, min_step, max_step).interval_index
        indices = range(self.grid.find_index(min_step), self.grid.find_index(max_step) + 1)
        if xp.to_list and len(indices) <= _SMALL_TABLE_SIZE + len(steps) // _POWERS_PER_TABLE_ENTRY:
            lr_table = [self._compute_interval_lr(SCALAR_OPS, index) for index in indices]
            return xp.take(lr_table, step_indices - indices.start)
        return self._compute_interval_lr(xp, step_indices)

    def scale_lrs(self, factor: float) -> Self:
        return replace(self, peak=self.peak * factor, floor=self.floor * factor)

    def _compute_interval_lr(self, xp: ArrayOps, index: Value) -> Value:
        return xp.maximum(self.floor, self.peak * xp.power(self.factor, xp.to_float(index)))


@dataclass(frozen=True)
class PolylineSegment:
    """Linear phases between `lrs`, which has one learning rate for each boundary of `grid`."""

    grid: ExplicitGrid
    lrs: tuple[float, ...]

    def get_phase(self, step: int) -> Phase:
        index = self.grid.find_index(step)
        start = self.grid.get_start(index)
        end = self.grid.get_start(index + 1)
        return Phase.from_slope(start, end, self.lrs[index], self.lrs[index + 1])

    def compute_lrs(self, xp: ArrayOps, steps: Value, min_step: int, max_step: int) -> Value:
        index, elapsed_steps, remaining_steps = self.grid.locate_steps(
            xp, steps, min_step, max_step
        )
        start_lr = xp.take(self.lrs, index)
        end_lr = xp.take(self.lrs, index + 1)
        increasing_lrs = LINEAR_INCREASE.build_formula(xp, start_lr, end_lr)(
            elapsed_steps, remaining_steps
        )
        decreasing_lrs = LINEAR.build_formula(xp, start_lr, end_lr)(elapsed_steps, remaining_steps)
        return xp.where(end_lr > start_lr, increasing_lrs, decreasing_lrs)

    def scale_lrs(self, factor: float) -> Self:
        return replace(self, lrs=_scale_values(self.lrs, factor))


@dataclass(frozen=True)
class RestartSegment:
    """Cycles that each warm up linearly from the previous floor, and then decay.

    Attributes:
        cycle_grid: The start of each cycle.
        decay_grid: The start of each cycle's decay. It equals `cycle_grid` if there is no warmup.
        peaks: One peak for all cycles, or one for each.
        floors: One floor for all cycles, or one for each.
        slope: The shape of the decay.
        peak_decay: The factor that multiplies the peak at each restart.
        height_decay: The factor that multiplies peak − floor at each restart.
    """

    cycle_grid: PeriodicGrid
    decay_grid: PeriodicGrid
    peaks: tuple[float, ...]
    floors: tuple[float, ...]
    slope: Slope
    peak_decay: float = 1.0
    height_decay: float = 1.0

    def get_floor(self, cycle_index: Value, xp: ArrayOps = SCALAR_OPS) -> Value:
        """Return the floor of a cycle."""
        return _select_cycle_value(xp, self.floors, cycle_index)

    def get_peak(self, cycle_index: Value, xp: ArrayOps = SCALAR_OPS) -> Value:
        """Return the peak of a cycle, after `peak_decay` or `height_decay`."""
        peak = _select_cycle_value(xp, self.peaks, cycle_index)
        if self.peak_decay == self.height_decay == 1:
            return peak
        floor = self.get_floor(cycle_index, xp)
        exponent = xp.to_float(cycle_index)
        if self.height_decay != 1:
            height = (peak - floor) * xp.power(self.height_decay, exponent)
            return xp.where(exponent == 0, peak, xp.minimum(peak, floor + height))
        return xp.maximum(floor, peak * xp.power(self.peak_decay, exponent))

    def get_phase(self, step: int) -> Phase:
        index = self.cycle_grid.find_index(step)
        decay_start = self.decay_grid.get_start(index)
        peak = self.get_peak(index)
        if step < decay_start:
            cycle_start = self.cycle_grid.get_start(index)
            return Phase.from_slope(cycle_start, decay_start, self.get_floor(index - 1), peak)
        cycle_end = self.cycle_grid.get_start(index + 1)
        return Phase.from_slope(decay_start, cycle_end, peak, self.get_floor(index), self.slope)

    def compute_lrs(self, xp: ArrayOps, steps: Value, min_step: int, max_step: int) -> Value:
        cycle_position = self.cycle_grid.locate_steps(xp, steps, min_step, max_step)
        index = cycle_position.interval_index
        peak = self.get_peak(index, xp)
        decay = self.slope.build_formula(xp, peak, self.get_floor(index, xp))
        if self.decay_grid == self.cycle_grid:
            return decay(cycle_position.elapsed_steps, cycle_position.remaining_steps)
        decay_position = self.decay_grid.locate_steps(xp, steps, min_step, max_step)
        warmup = LINEAR_INCREASE.build_formula(xp, self.get_floor(index - 1, xp), peak)
        return xp.where(
            decay_position.interval_index < index,
            warmup(cycle_position.elapsed_steps, decay_position.remaining_steps),
            decay(decay_position.elapsed_steps, cycle_position.remaining_steps),
        )

    def scale_lrs(self, factor: float) -> Self:
        peaks = _scale_values(self.peaks, factor)
        return replace(self, peaks=peaks, floors=_scale_values(self.floors, factor))


def _select_cycle_value(xp: ArrayOps, values: Sequence[float], cycle_index: Value) -> Value:
    return values[0] if len(values) == 1 else xp.take(values, cycle_index)


def _scale_values(values: Sequence[float], factor: float) -> tuple[float, ...]:
    return tuple(value * factor for value in values)
