"""The steps at which a run saves its weights."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Self

from lrkit.checkpoints.formats.snapshot_directory import SnapshotKind
from lrkit.errors import ScheduleError
from lrkit.schedule import Schedule
from lrkit.schedule.units import (
    UNBOUNDED_STEP,
    Length,
    RunLength,
    UnboundError,
    create_too_short_error,
    round_half_up,
)


@dataclass(frozen=True)
class SnapshotPlan:
    """The cycle ends of a schedule, the multiples of an interval, and the end of the run.

    Attributes:
        schedule: The bound schedule, if there is one.
        interval: The exact number of steps between periodic snapshots, if there are any.
        last_step: The step at which the run is planned to end, or `UNBOUNDED_STEP`.
    """

    schedule: Schedule | None
    interval: Fraction | None
    last_step: int

    @classmethod
    def create(cls, schedule: Schedule | None, every: Length | None, run_length: RunLength) -> Self:
        """Convert `every` to steps, with the units of `schedule` or else of `run_length`.

        Raises:
            ScheduleError: `schedule` is unbound, or `every` cannot be converted.
        """
        last_step = round_half_up(run_length.steps) if run_length.steps else UNBOUNDED_STEP
        if schedule is not None:
            last_step = schedule.timeline.stop
            run_length = schedule.run_length.merge_outer(run_length)
            if schedule.total:
                run_length = replace(run_length, percentage_base=Fraction(schedule.total))
        return cls(schedule, every and _convert_interval(every, run_length), last_step)

    def find_cycle_end(self, step: int) -> int:
        """Return the first cycle end after `step` that the run reaches, or `UNBOUNDED_STEP`."""
        if self.schedule is None:
            return UNBOUNDED_STEP
        cycle_end = self.schedule.timeline.find_cycle(step).end or UNBOUNDED_STEP
        return cycle_end if step < cycle_end <= self.last_step else UNBOUNDED_STEP

    def find_saving_step(self, step: int) -> int:
        """Return the first step after `step` at which weights are saved, or `UNBOUNDED_STEP`."""
        last_step = self.last_step if step < self.last_step else UNBOUNDED_STEP
        return min(self.find_cycle_end(step), self._find_multiple(step), last_step)

    def get_kind(self, previous_step: int, step: int) -> SnapshotKind | None:
        """Return the kind of file that is due on advancing from `previous_step` to `step`."""
        if step <= max(previous_step, 0):
            return None
        if self.find_cycle_end(step - 1) == step:
            return "cycle"
        if self._find_multiple(previous_step) <= step:
            return "periodic"
        return "final" if previous_step < self.last_step <= step else None

    def is_in_last_cycle(self, step: int) -> bool:
        """Return whether `step` lies inside a cycle that ends at `last_step`."""
        return (
            self.find_cycle_end(step) == self.last_step < UNBOUNDED_STEP
            and step > 0
            and self.find_cycle_end(step - 1) != step
        )

    def _find_multiple(self, step: int) -> int:
        """Return the first multiple of `interval` after `step`. Each is rounded only once."""
        if self.interval is None:
            return UNBOUNDED_STEP
        index = math.ceil((max(step, 0) + Fraction(1, 2)) / self.interval)
        return round_half_up(index * self.interval)


def _convert_interval(every: Length, run_length: RunLength) -> Fraction:
    try:
        interval = run_length.convert_to_steps(every)
    except UnboundError as error:
        raise ScheduleError(
            f"{error.reason} Pass a `schedule` that is bound with `{error.parameter}`, or pass "
            "`every` as a number of steps."
        ) from None
    if interval < 1:
        raise create_too_short_error(every)
    return interval
