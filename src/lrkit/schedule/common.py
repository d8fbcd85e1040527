"""The arguments that most constructors share, and their resolution to steps."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Self

from lrkit.errors import ScheduleError
from lrkit.schedule.arguments import resolve_lr, validate_number
from lrkit.schedule.cycles import Cycle, CycleSequence
from lrkit.schedule.segments import Phase, Segment
from lrkit.schedule.timeline import Section, Timeline, TimelineBuilder
from lrkit.schedule.units import (
    UNBOUNDED_STEP,
    Length,
    RunLength,
    UnboundError,
    create_too_short_error,
    round_half_up,
)

# `validate_length_order` uses a run so long that rounding to steps cannot cause an error.
_VALIDATION_STEPS = Fraction(10**9)
_VALIDATION_STEPS_PER_EPOCH = Fraction(10**6)


@dataclass(frozen=True)
class CommonArguments:
    """The validated arguments that `lrkit.constant` documents, with absolute learning rates."""

    peak: float
    floor: float
    warmup_from: float
    total: Length | None
    warmup: Length

    @classmethod
    def from_values(
        cls, peak: object, total: object, warmup: object, floor: object, warmup_from: object
    ) -> Self:
        """Validate the arguments, or raise a `ScheduleError` that names the invalid one."""
        peak_lr = validate_number("peak", peak)
        floor_lr = resolve_lr("floor", floor, peak_lr)
        if warmup_from is None:
            warmup_from = floor_lr
        return cls(
            peak=peak_lr,
            floor=floor_lr,
            warmup_from=resolve_lr("warmup_from", warmup_from, peak_lr),
            total=None if total is None else Length.from_argument("total", total),
            warmup=Length.from_argument("warmup", warmup, allow_zero=True),
        )

    def create_builder(
        self, build_from_span: Callable[["StepSpan"], Timeline], *other_lengths: Length | None
    ) -> TimelineBuilder:
        """Create the timeline builder of a constructor.

        Args:
            build_from_span: Builds the timeline once these arguments are resolved to steps.
            *other_lengths: The constructor's other lengths, for `validate_length_order`.

        Returns:
            The builder.
        """

        def build_timeline(run_length: RunLength) -> Timeline:
            if self.total is None:
                length = run_length.get_remaining_steps()
            else:
                length = run_length.convert_to_steps(self.total)
            if length:
                run_length = replace(run_length, percentage_base=length)
            return build_from_span(StepSpan(self, run_length, length))

        validate_length_order(build_timeline, [self.warmup, self.total, *other_lengths])
        return build_timeline


@dataclass(frozen=True)
class StepSpan:
    """The steps that a constructor's schedule occupies in a run.

    Attributes:
        arguments: The constructor's common arguments.
        run_length: Converts the constructor's lengths to steps.
        length: The exact number of steps, or None if the schedule is still unbounded.
    """

    arguments: CommonArguments
    run_length: RunLength
    length: Fraction | None

    def __post_init__(self) -> None:
        if self.stop <= self.start:
            raise create_too_short_error(self.arguments.total)

    @property
    def start(self) -> int:
        """The first step."""
        return round_half_up(self.run_length.origin)

    @property
    def warmup_end(self) -> int:
        """The step at which the warmup reaches the peak."""
        return self.run_length.get_position(self.arguments.warmup)

    @property
    def exact_end(self) -> Fraction | None:
        """The end before rounding, or None if the schedule is unbounded."""
        return None if self.length is None else self.run_length.origin + self.length

    @property
    def stop(self) -> int:
        """The rounded end, or `UNBOUNDED_STEP`."""
        exact_end = self.exact_end
        return UNBOUNDED_STEP if exact_end is None else round_half_up(exact_end)

    @property
    def total_label(self) -> str:
        """The source of the length, for error messages."""
        return str(self.arguments.total or "the total of this run")

    def require_length(self) -> Fraction:
        """Return `length`, for a curve that depends on it, or raise if it is unknown."""
        if self.length is not None:
            return self.length
        if not self.run_length.is_last:
            raise ScheduleError("chain: a decay that is not the last schedule needs a total.")
        raise UnboundError("This schedule's shape depends on its length")

    def validate_warmup_end(self, limit: int, consequence: str = "") -> None:
        """Raise a `ScheduleError` unless the warmup ends before step `limit`.

        Args:
            limit: The first step that the warmup must not reach.
            consequence: Completes "warmup=… leaves". By default, it states that no decay fits.
        """
        if self.warmup_end >= limit:
            consequence = consequence or f"no steps for the decay in {self.total_label}"
            raise ScheduleError(
                f"{self.arguments.warmup} leaves {consequence}. Shorten the warmup."
            )

    def build_single_cycle(self, segment: Segment, *later_sections: Section) -> Timeline:
        """Build a timeline of one cycle: the warmup, `segment`, and then `later_sections`."""
        arguments = self.arguments
        start = self.start
        warmup_end = self.warmup_end
        warmup = Phase.from_slope(start, warmup_end, arguments.warmup_from, arguments.peak)
        sections = (Section(start, warmup), Section(warmup_end, segment), *later_sections)
        end = None if self.length is None else self.stop
        cycle = Cycle(0, start, end, arguments.peak, arguments.floor)
        return Timeline(sections, CycleSequence((cycle,)), self.exact_end, warmup_end)


def validate_length_order(
    build_timeline: TimelineBuilder, lengths: Iterable[Length | None]
) -> None:
    """Raise at construction the errors that every `bind` would raise.

    Lengths that share a unit, such as `warmup="10ep"` and `total="5ep"`, contradict each other in
    any run. Building the timeline for an arbitrary run detects that.

    Args:
        build_timeline: The builder to validate.
        lengths: All lengths that the builder uses.
    """
    units = {length.unit for length in lengths if length is not None and length.amount}
    needs_binding = bool(units - {"steps"})
    has_single_unit = len(units - {"%"}) <= 1
    if needs_binding and has_single_unit:
        run_length = RunLength(
            steps=_VALIDATION_STEPS if units == {"%"} else None,
            steps_per_epoch=_VALIDATION_STEPS_PER_EPOCH,
            tokens_per_step=Fraction(1),
        )
        with suppress(UnboundError):
            build_timeline(run_length)
