"""Construction of the timeline of `sgdr` and `cyclic`."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

from lrkit.errors import ScheduleError
from lrkit.schedule.common import StepSpan
from lrkit.schedule.curves import Slope
from lrkit.schedule.cycles import CycleRange, CycleSequence
from lrkit.schedule.grids import PeriodicGrid, compute_geometric_sum
from lrkit.schedule.segments import Phase, RestartSegment
from lrkit.schedule.timeline import Section, Timeline
from lrkit.schedule.units import MAX_LENGTH, UNBOUNDED_STEP, Length

#: Keeps a cycle of exactly one step from being lost to the rounding error of a logarithm.
_LOGARITHM_TOLERANCE = 1e-9


@dataclass(frozen=True, kw_only=True)
class RestartLayout:
    """The validated arguments of a schedule with repeating cycles.

    Attributes:
        period: The length of the first cycle, or None to derive it from `cycle_count`.
        cycle_count: The number of cycles, or None to derive it from `period`.
        mult: The ratio between the lengths of consecutive cycles.
        rewarm: The length of the increase in each later cycle, or None for half a period.
        peaks: One peak for all cycles, or one for each.
        floors: One floor for all cycles, or one for each.
        slope: The shape of each decay.
        peak_decay: The factor that multiplies the peak at each restart.
        height_decay: The factor that multiplies peak − floor at each restart.
        starts_with_rewarm: Whether `rewarm` also applies to the first cycle, instead of the warmup.
    """

    period: Length | None
    cycle_count: int | None
    mult: float
    rewarm: Length | None
    peaks: tuple[float, ...]
    floors: tuple[float, ...]
    slope: Slope
    peak_decay: float = 1.0
    height_decay: float = 1.0
    starts_with_rewarm: bool = False

    def build_timeline(self, span: StepSpan) -> Timeline:
        """Build the timeline for `span`, or raise a `ScheduleError` if the cycles do not fit."""
        cycle_grid = self._build_cycle_grid(span)
        span = self._fit_span_to_cycles(span, cycle_grid)
        if self.rewarm is None:
            rewarm_steps = cycle_grid.period / 2
        else:
            rewarm_steps = span.run_length.convert_to_steps(self.rewarm)
        cycle_count = self._count_cycles(span, cycle_grid)
        self._validate_rewarm(cycle_grid, rewarm_steps, cycle_count)
        first_cycle_label = self.period or f"the first of cycles={self.cycle_count}"
        span.validate_warmup_end(
            cycle_grid.get_start(1), f"no steps for the decay in {first_cycle_label}"
        )
        span.validate_warmup_end(span.stop)

        segment = RestartSegment(
            cycle_grid=cycle_grid,
            decay_grid=replace(cycle_grid, origin=cycle_grid.origin + rewarm_steps),
            peaks=self.peaks,
            floors=self.floors,
            slope=self.slope,
            peak_decay=self.peak_decay,
            height_decay=self.height_decay,
        )
        sections = self._build_sections(span, segment, rewarm_steps, cycle_count)
        cycles = CycleSequence((CycleRange(segment, range(cycle_count)),))
        return Timeline(tuple(sections), cycles, span.exact_end, span.warmup_end)

    def _build_cycle_grid(self, span: StepSpan) -> PeriodicGrid:
        if self.period is None:
            period = span.require_length() / compute_geometric_sum(self.cycle_count or 1, self.mult)
        else:
            period = span.run_length.convert_to_steps(self.period)
        if period < 1:
            cause = self.period or f"cycles={self.cycle_count} with mult={self.mult:g}"
            raise ScheduleError(f"{cause} makes the first cycle shorter than one step.")
        return PeriodicGrid(span.run_length.origin, period, self.mult)

    def _fit_span_to_cycles(self, span: StepSpan, cycle_grid: PeriodicGrid) -> StepSpan:
        """Derive the total if both the period and the number of cycles are known."""
        total = span.arguments.total
        cycle_count = self.cycle_count
        if cycle_count is None and total is None and len(self.peaks) > 1:
            cycle_count = len(self.peaks)
        if self.period is None or cycle_count is None:
            return span
        length = cycle_grid.period * compute_geometric_sum(cycle_count, self.mult)
        if length > MAX_LENGTH:
            raise ScheduleError(
                f"cycles={cycle_count} exceeds the limit of {MAX_LENGTH:.0e} steps."
            )
        if total is not None and cycle_grid.get_start(cycle_count) != span.stop:
            raise ScheduleError(
                f"{total} contradicts cycles={cycle_count} and {self.period}. "
                "Pass two of the three."
            )
        run_length = span.run_length
        if self.period.unit != "%":
            run_length = replace(run_length, percentage_base=length)
        return replace(span, run_length=run_length, length=length)

    def _count_cycles(self, span: StepSpan, cycle_grid: PeriodicGrid) -> int:
        """Return the number of cycles that the run enters, or `UNBOUNDED_STEP` without a total."""
        max_count = self._get_max_cycle_count(cycle_grid)
        do_cycles_end_early = self.mult < 1 and cycle_grid.get_start(max_count) <= span.stop
        if span.length is None or do_cycles_end_early:
            cycle_count = max_count
        else:
            cycle_count = cycle_grid.find_index(span.stop - 1) + 1
        if 1 < len(self.peaks) < cycle_count:
            raise ScheduleError(
                f"The run has {cycle_count:,} cycles, but peak or floor lists {len(self.peaks)} "
                "values. Pass one for each cycle."
            )
        return cycle_count

    def _get_max_cycle_count(self, cycle_grid: PeriodicGrid) -> int:
        """Return the number of cycles that last at least one step."""
        if self.mult >= 1:
            return UNBOUNDED_STEP
        last_index = math.log(cycle_grid.period) / -math.log(self.mult)
        max_count = int(last_index + _LOGARITHM_TOLERANCE) + 1
        if self.cycle_count is not None and self.cycle_count > max_count:
            raise ScheduleError(
                f"cycles={self.cycle_count} with mult={self.mult:g} makes a cycle shorter than "
                f"one step. At most {max_count} cycles fit."
            )
        return max_count

    def _validate_rewarm(
        self, cycle_grid: PeriodicGrid, rewarm_steps: Fraction, cycle_count: int
    ) -> None:
        """Require at least one step of decay in the shortest cycle that has a rewarm."""
        if cycle_count == 1 and not self.starts_with_rewarm:
            return
        index = cycle_count - 1 if self.mult < 1 else 1
        cycle_length = cycle_grid.get_exact_start(index + 1) - cycle_grid.get_exact_start(index)
        if cycle_length - rewarm_steps < 1:
            period_label = self.period or f"cycles={self.cycle_count}"
            cause = self.rewarm or f"{period_label}, with the default rise,"
            raise ScheduleError(
                f"{cause} leaves no steps for a cycle's decay. Shorten the increase, or lengthen "
                "the cycles."
            )

    def _build_sections(
        self, span: StepSpan, segment: RestartSegment, rewarm_steps: Fraction, cycle_count: int
    ) -> list[Section]:
        """List the cycles that `segment` cannot represent explicitly, and use it for the others."""
        cycle_grid = segment.cycle_grid
        common_args = span.arguments
        sections = []
        segment_start = span.start

        warmup_end = segment.decay_grid.get_start(0) if self.starts_with_rewarm else span.warmup_end
        if rewarm_steps or warmup_end > span.start:  # the first cycle has a separate warmup
            segment_start = cycle_grid.get_start(1)
            warmup = Phase.from_slope(
                span.start, warmup_end, common_args.warmup_from, common_args.peak
            )
            decay = Phase.from_slope(
                warmup_end, segment_start, common_args.peak, common_args.floor, self.slope
            )
            sections += [Section(span.start, warmup), Section(warmup_end, decay)]
        if rewarm_steps > cycle_grid.period and cycle_count > 1:
            # `decay_grid` starts inside the second cycle, so it cannot locate all of its steps.
            phase_starts = (cycle_grid.get_start(1), segment.decay_grid.get_start(1))
            sections += [Section(start, segment.get_phase(start)) for start in phase_starts]
            segment_start = cycle_grid.get_start(2)
        sections.append(Section(segment_start, segment))

        if cycle_count < UNBOUNDED_STEP:  # shrinking cycles can end before the run does
            end = cycle_grid.get_start(cycle_count)
            final_floor = segment.get_floor(cycle_count - 1)
            sections.append(Section(end, Phase.from_constant(end, UNBOUNDED_STEP, final_floor)))
        return sections
