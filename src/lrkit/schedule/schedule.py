"""The `Schedule` class: an immutable, pure function from the step to the learning rate."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, cast, overload

from lrkit.errors import ScheduleError
from lrkit.schedule.arguments import parse_shape, to_builtin, validate_number, validate_run_length
from lrkit.schedule.checks import Finding, check_timeline
from lrkit.schedule.config import parse_config
from lrkit.schedule.cycles import Cycle, CycleSequence
from lrkit.schedule.lengths import get_length_units
from lrkit.schedule.peaks import REFERENCE_PEAK, fill_omitted_peaks, get_max_absolute_lr
from lrkit.schedule.registry import (
    OPERATIONS,
    get_constructor,
    register_operation,
    remove_default_arguments,
)
from lrkit.schedule.replacement import replace_arguments
from lrkit.schedule.spec import SCALE, ScheduleSpec
from lrkit.schedule.text import DEPTH_LIMIT_MESSAGE, MAX_DEPTH, validate_text_length
from lrkit.schedule.timeline import ResolvedPhase, Timeline, TimelineBuilder
from lrkit.schedule.units import (
    MAX_STEP,
    Length,
    RunLength,
    UnboundError,
    create_too_short_error,
    round_half_up,
)

if TYPE_CHECKING:
    import numpy as np
    from matplotlib.figure import Figure
    from numpy.typing import ArrayLike, NDArray

#: Anything that `lrkit.parse` accepts, and so every parameter that takes a schedule.
type ScheduleLike = Schedule | ScheduleSpec | str | Mapping[str, Any]

_MAX_SCALE_FACTOR = 1e30
_UNKNOWN_RUN_LENGTH = RunLength()


class PhaseSummary(NamedTuple):
    """A range of steps over which the learning rate follows one curve.

    Attributes:
        start: The first step.
        end: The first step of the next phase, or None if the phase is unbounded.
        shape: The name of the curve.
        first: The learning rate at `start`.
        last: The learning rate that the curve reaches at `end`, or None if it is unbounded.
    """

    start: int
    end: int | None
    shape: str
    first: float
    last: float | None


class Schedule:
    """A learning-rate schedule. `s(t)` is the learning rate of the step after `t` completed steps.

    Create one with a constructor such as `lrkit.cosine`, or with `lrkit.parse`. It is immutable.
    Two schedules are equal if they have the same phases or, while unbound, the same text.

    Attributes:
        spec: The `ScheduleSpec` from which `str(s)` is rendered.
        has_peak: False if a constructor omits its peak, as in `cosine()`. Such a schedule cannot
            be evaluated, and its `cycles`, `phases` and plot are those for a peak of 1.
    """

    __array_ufunc__ = None  # makes `numpy.float64(0.1) * s` call `__rmul__`

    spec: ScheduleSpec
    has_peak: bool
    #: Resolves the schedule for a run. Operations and chains build on it.
    build_timeline: TimelineBuilder
    #: The arguments of all `bind` calls so far.
    run_length: RunLength
    #: The nesting depth of `spec`.
    depth: int
    _timeline: Timeline | None
    #: The phase of the most recent scalar call. Consecutive steps usually share it.
    _cached_phase: ResolvedPhase | None

    def __init__(
        self,
        spec: ScheduleSpec,
        build_timeline: TimelineBuilder,
        *,
        has_peak: bool,
        run_length: RunLength = _UNKNOWN_RUN_LENGTH,
        depth: int = 1,
    ) -> None:
        if depth > MAX_DEPTH:
            raise ScheduleError(DEPTH_LIMIT_MESSAGE)
        validate_text_length(str(spec))
        # Without the cache, each operation would rebuild the timelines of all earlier ones.
        build_timeline = functools.lru_cache(maxsize=1)(build_timeline)
        try:
            timeline = build_timeline(_UNKNOWN_RUN_LENGTH)
        except UnboundError:
            timeline = None
        self._set_attributes(
            spec=spec,
            has_peak=has_peak,
            build_timeline=build_timeline,
            run_length=run_length,
            depth=depth,
            _timeline=timeline,
            _cached_phase=None,
        )

    @overload
    def __call__(self, t: float) -> float: ...
    @overload
    def __call__(self, t: "ArrayLike") -> "NDArray[np.float64]": ...
    def __call__(self, t: Any) -> Any:
        """Return the learning rate after `t` completed steps.

        Args:
            t: A number from 0 to the total, or an array of them. It may be fractional.

        Returns:
            A float for a number, and a float64 array of the same shape for an array.

        Raises:
            ScheduleError: `t` is out of range, or the schedule is unbound or has no peak.
        """
        if type(t) is not int:
            if isinstance(t, bool) or not isinstance(t, Real):
                return self._evaluate_array(t)
            t = t.item() if hasattr(t, "item") else float(t)
        phase = self._cached_phase
        if phase is None or not phase.start <= t < phase.stop or t > MAX_STEP:
            self._require_peak()
            timeline = self.timeline
            timeline.validate_step(t)
            phase = timeline.resolve_phase(int(t))
            object.__setattr__(self, "_cached_phase", phase)
        return phase.formula(t - phase.origin, phase.end - t)

    @property
    def timeline(self) -> Timeline:
        """The schedule resolved to steps. Raises `UnboundError` if a length is still unknown."""
        return self._timeline or self.build_timeline(_UNKNOWN_RUN_LENGTH)

    @property
    def is_bound(self) -> bool:
        """Whether all lengths are resolved to steps."""
        return self._timeline is not None

    @property
    def total(self) -> int | None:
        """The number of steps, including the warmup. None while unbounded or unbound."""
        return self._timeline.total if self._timeline else None

    @property
    def peak(self) -> float:
        """The highest learning rate. Raises `ScheduleError` if unbound or without a peak."""
        self._require_peak()
        return self.timeline.cycles.max_peak

    @property
    def cycles(self) -> CycleSequence:
        """The `Cycle`s, as a lazy sequence. A single decay is one cycle."""
        return self.timeline.cycles

    def cycle_at(self, t: float) -> Cycle:
        """Return the cycle of the step after `t` completed steps.

        Args:
            t: A number from 0 to the total. The total itself belongs to the last cycle.

        Raises:
            ScheduleError: `t` is out of range, or the schedule is unbound.
        """
        self.timeline.validate_step(t)
        return self.timeline.find_cycle(int(t))

    def phases(self) -> Iterator[PhaseSummary]:
        """Iterate lazily over the phases.

        Yields:
            A named tuple of `start`, `end`, `shape`, and the `first` and `last` learning rate.
        """
        for phase in self.timeline.iterate_phases():
            end = phase.stop if phase.stop <= MAX_STEP else None
            end_lr = None if end is None else phase.compute_lr(end)
            yield PhaseSummary(phase.start, end, phase.name, phase.compute_lr(phase.start), end_lr)

    @register_operation
    def bind(
        self,
        *,
        steps: int | str | None = None,
        epochs: float | None = None,
        steps_per_epoch: float | None = None,
        tokens_per_step: float | None = None,
    ) -> "Schedule":
        """Resolve the schedule's lengths to steps, for a given run.

        The run's length sets a missing `total`. Lengths that are already in steps do not change.

        Args:
            steps: The length of the run in steps, such as `5000` or `"5k"`.
            epochs: The length of the run in epochs.
            steps_per_epoch: Converts lengths in epochs.
            tokens_per_step: Converts lengths in tokens.

        Returns:
            The bound schedule, or this one if the arguments add no information.

        Raises:
            ScheduleError: The arguments contradict each other, or the schedule does not fit.

        Examples:
            >>> lrkit.cosine(0.1, warmup="1ep").bind(epochs=10, steps_per_epoch=50).total
            500
        """
        new_run_length = validate_run_length(steps, epochs, steps_per_epoch, tokens_per_step)
        merged_run_length = self.run_length.merge_outer(new_run_length)
        has_same_units = (
            merged_run_length.steps_per_epoch == self.run_length.steps_per_epoch
            and merged_run_length.tokens_per_step == self.run_length.tokens_per_step
        )
        if merged_run_length == self.run_length or (self.total and has_same_units):
            return self

        def build_timeline(outer_run_length: RunLength) -> Timeline:
            # A schedule with a total is already resolved. Later operations may need the units.
            return self.build_timeline(
                outer_run_length if self.total else new_run_length.merge_outer(outer_run_length)
            )

        arguments = {
            "steps": _simplify_number(steps),
            "epochs": _simplify_number(epochs),
            "steps_per_epoch": _simplify_number(steps_per_epoch),
            "tokens_per_step": _simplify_number(tokens_per_step),
        }
        return self._derive_schedule("bind", arguments, build_timeline, merged_run_length)

    @register_operation
    def cooldown(self, at: int | str, length: int | str, shape: str = "linear") -> "Schedule":
        """End the schedule with a decay to the floor.

        Args:
            at: The position at which the decay starts. Earlier learning rates do not change.
            length: The length of the decay. The new total is `at` + `length`.
            shape: The shape of the decay, as in `lrkit.wsd`.

        Returns:
            The modified schedule.

        Raises:
            ScheduleError: An argument is invalid, or `at` is past the total.

        Examples:
            >>> lrkit.constant(1.0).cooldown(100, 20)([100, 110, 120]).tolist()
            [1.0, 0.5, 0.0]
        """
        start_length = Length.from_argument("at", at, allow_zero=True)
        decay_length = Length.from_argument("length", length)
        slope = parse_shape(shape)

        def build_timeline(outer_run_length: RunLength) -> Timeline:
            timeline, run_length, start = self._resolve_position(outer_run_length, start_length)
            exact_start = run_length.origin + run_length.convert_to_steps(start_length)
            exact_end = exact_start + run_length.convert_to_steps(decay_length)
            if round_half_up(exact_end) <= start:
                raise create_too_short_error(decay_length)
            parse_shape(shape, timeline.find_cycle(start).floor)  # the floor must be reachable
            return timeline.apply_cooldown(start, exact_end, slope)

        arguments = {"at": at, "length": length, "shape": shape}
        return self._derive_schedule("cooldown", arguments, build_timeline)

    @register_operation
    def drop(self, at: int | str, factor: float) -> "Schedule":
        """Multiply all learning rates from a position onward by a factor.

        Args:
            at: The position of the first step that changes.
            factor: A number above 0 and at most 1.

        Returns:
            The modified schedule.

        Raises:
            ScheduleError: An argument is invalid, or `at` is past the total.

        Examples:
            >>> lrkit.constant(1.0).drop(100, 0.1)([99, 100]).tolist()
            [1.0, 0.1]
        """
        position = Length.from_argument("at", at, allow_zero=True)
        drop_factor = validate_number("factor", factor, maximum=1)

        def build_timeline(outer_run_length: RunLength) -> Timeline:
            timeline, _, step = self._resolve_position(outer_run_length, position)
            return timeline.apply_drop(step, drop_factor)

        return self._derive_schedule("drop", {"at": at, "factor": factor}, build_timeline)

    def __mul__(self, factor: float) -> "Schedule":
        """Return the schedule with all learning rates, including the floor, times `factor`."""
        factor = validate_number("factor", to_builtin("factor", factor), maximum=_MAX_SCALE_FACTOR)

        def build_timeline(run_length: RunLength) -> Timeline:
            return self.build_timeline(run_length).scale_lrs(factor)

        return self._derive_schedule(SCALE, {"factor": factor}, build_timeline)

    __rmul__ = __mul__

    def replace(self, /, **arguments: Any) -> "Schedule":
        """Change arguments of the constructor, and keep any `bind`, `cooldown`, `drop` and `*`.

        In a chain, `peak` goes to the parts that omit it, or else to all parts if they share one
        peak. Any other argument goes to the only part that sets it, or else that accepts it.

        Args:
            **arguments: The new values. None restores the default.

        Returns:
            The new schedule.

        Raises:
            ScheduleError: An argument is unknown or invalid, or is ambiguous in a chain.

        Examples:
            >>> lrkit.cosine(0.1).bind(steps=100).replace(peak=0.2, warmup="5%")
            cosine(0.2, warmup="5%").bind(steps=100)
        """
        values = {name: to_builtin(name, value) for name, value in arguments.items()}
        return build_schedule(replace_arguments(self.spec, values))

    def fill_peak(self, peak: float) -> "Schedule":
        """Set the peak of each constructor that omits it.

        Args:
            peak: The peak. Percentages such as `floor="10%"` refer to it.

        Returns:
            A schedule with a peak, which is this one if it already has one.

        Raises:
            ScheduleError: `peak` is invalid, or is below an absolute `floor` or `warmup_from`.

        Examples:
            >>> lrkit.cosine().fill_peak(0.2), lrkit.cosine(0.1).fill_peak(0.2)
            (cosine(0.2), cosine(0.1))
        """
        if self.has_peak:
            return self
        peak = validate_number("peak", to_builtin("peak", peak), allow_zero=True)
        return build_schedule(fill_omitted_peaks(self.spec, peak))

    def uses_unit(self, unit: str) -> bool:
        """Return whether any length is written in `unit`, which is `"ep"`, `"tok"` or `"%"`."""
        return unit in get_length_units(self.spec)

    def check(self, *, beta2: float | None = None) -> list[Finding]:
        """Find likely mistakes in a bound schedule.

        Args:
            beta2: Adam's β₂. If it is passed, a warmup that is too short for it is reported.

        Returns:
            The findings, each with a `code` and a `message`.
        """
        return check_timeline(self.timeline, self.run_length.steps_per_epoch, beta2)

    def plot(self, *others: ScheduleLike) -> "Figure":
        """Plot a bound schedule.

        Args:
            *others: More schedules to plot on the same axes.

        Returns:
            A Matplotlib figure.
        """
        from lrkit.schedule.plot import plot_timelines

        schedules = [
            self,
            *(build_schedule(parse_config(other_schedule)) for other_schedule in others),
        ]
        return plot_timelines(
            [(format_label(schedule), schedule.timeline) for schedule in schedules]
        )

    def _repr_png_(self) -> bytes | None:
        from lrkit.schedule.plot import render_png

        return render_png(self.plot()) if self.is_bound else None

    def __repr__(self) -> str:
        return str(self.spec)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Schedule):
            return NotImplemented
        return self._get_comparison_key() == other._get_comparison_key()

    def __hash__(self) -> int:
        return hash(self._timeline or str(self))

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"Cannot set {name!r}: a schedule is immutable. Use replace(…).")

    def _set_attributes(self, **attributes: object) -> None:
        for name, value in attributes.items():
            object.__setattr__(self, name, value)

    def _get_comparison_key(self) -> object:
        if self._timeline is None:
            return str(self)
        if self.has_peak:
            return self._timeline
        # A second peak distinguishes floor=0.1 from floor="10%", which agree at a peak of 1.
        max_lr = max(REFERENCE_PEAK, *map(get_max_absolute_lr, self.spec.iterate_calls()))
        return self._timeline, self.fill_peak(2 * max_lr).timeline

    def _require_peak(self) -> None:
        if not self.has_peak:
            raise ScheduleError(
                f"{self!s:.200} has no peak, so its learning rates are undefined. Pass `peak` to "
                "its constructor. Only an adapter can take the peak from an optimizer."
            )

    def _evaluate_array(self, steps: "ArrayLike") -> "NDArray[np.float64]":
        from lrkit.schedule.arrays import evaluate_array  # `import lrkit` must not load NumPy

        self._require_peak()
        return evaluate_array(self.timeline, steps)

    def _derive_schedule(
        self,
        operation: str,
        arguments: Mapping[str, Any],
        build_timeline: TimelineBuilder,
        run_length: RunLength | None = None,
    ) -> "Schedule":
        """Create the schedule that results from applying `operation` to this one."""
        if operation in OPERATIONS:
            arguments = remove_default_arguments(OPERATIONS[operation], arguments)
        return Schedule(
            ScheduleSpec(operation, arguments, (self.spec,)),
            build_timeline,
            has_peak=self.has_peak,
            run_length=run_length or self.run_length,
            depth=self.depth + 1,
        )

    def _resolve_position(
        self, outer_run_length: RunLength, position: Length
    ) -> tuple[Timeline, RunLength, int]:
        """Return the timeline, the run length for lengths within it, and the step at `position`."""
        timeline = self.build_timeline(outer_run_length)
        length = (
            None if timeline.exact_end is None else timeline.exact_end - outer_run_length.origin
        )
        merged_run_length = self.run_length.merge_outer(outer_run_length)
        run_length = replace(
            merged_run_length, origin=outer_run_length.origin, percentage_base=length
        )
        step = run_length.get_position(position)
        if step > timeline.stop:
            raise ScheduleError(
                f"{position} is past the schedule's end, at step {timeline.stop:,}."
            )
        return timeline, run_length, step


def build_schedule(spec: ScheduleSpec) -> Schedule:
    """Build the schedule that `spec` describes, or raise a `ScheduleError` if it is invalid."""
    children = [build_schedule(child) for child in spec.children]
    if spec.name == SCALE:
        return children[0] * cast(float, spec.arguments["factor"])
    function = OPERATIONS[spec.name] if spec.is_operation else get_constructor(spec.name)
    return cast(Schedule, function(*children, **spec.arguments))


def format_label(schedule: Schedule) -> str:
    """Return the legend entry of a schedule, which marks relative learning rates."""
    if schedule.has_peak:
        return str(schedule)
    return f"{schedule}, relative to a peak of {REFERENCE_PEAK:g}"


def _simplify_number(value: object) -> object:
    """Convert an integral float to an int, so that the text has `epochs=3` for `epochs=3.0`."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
