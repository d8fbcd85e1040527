"""Constructors of schedules with one cycle.

Each formula defines the learning rate after the warmup, at step t and with the progress
p = (t − warmup)/(total − warmup). A length is an integer number of steps, or a string such as
`"10ep"`, `"2B tok"` or `"5%"`. An invalid argument raises a `ScheduleError` that names it.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from lrkit.errors import ScheduleError
from lrkit.schedule.arguments import parse_shape, validate_number
from lrkit.schedule.common import CommonArguments, StepSpan
from lrkit.schedule.constructor import register_constructor
from lrkit.schedule.curves import COSINE, LINEAR, ExponentialDecay, InverseSqrtDecay, Slope
from lrkit.schedule.grids import ExplicitGrid, PeriodicGrid
from lrkit.schedule.segments import Phase, StepDecaySegment
from lrkit.schedule.timeline import Section, Timeline, TimelineBuilder
from lrkit.schedule.units import (
    UNBOUNDED_STEP,
    Length,
    RunLength,
    create_too_short_error,
    round_half_up,
)


@register_constructor
def constant(
    peak: float | None = None,
    *,
    total: int | str | None = None,
    warmup: int | str = 0,
    floor: float | str = 0.0,
    warmup_from: float | str | None = None,
) -> TimelineBuilder:
    """Create a constant schedule.

    lr = peak

    Args:
        peak: The learning rate, which may be 0. If omitted, an adapter uses the optimizer's.
        total: The length, including the warmup. If omitted, `bind` sets it.
        warmup: The length of a linear increase from `warmup_from` to `peak`.
        floor: The lowest learning rate, or a percentage of `peak` such as `"10%"`.
        warmup_from: The first learning rate of the warmup, or a percentage. Defaults to `floor`.

    Returns:
        (Schedule): The schedule.

    Examples:
        >>> lrkit.constant(0.1, warmup=100)([0, 50, 100, 10**9]).tolist()
        [0.0, 0.05, 0.1, 0.1]
    """
    # Only this constructor allows a peak of 0, which pauses training within a chain.
    lr = validate_number("peak", peak, allow_zero=True)
    common_args = CommonArguments.from_values(lr or 1, total, warmup, floor, warmup_from)
    if lr == 0:
        common_args = replace(common_args, peak=0.0, floor=0.0, warmup_from=0.0)

    def build_timeline(span: StepSpan) -> Timeline:
        span.validate_warmup_end(span.stop + 1, f"the peak outside {span.total_label}")
        return span.build_single_cycle(
            Phase.from_constant(span.warmup_end, span.stop, common_args.peak)
        )

    return common_args.create_builder(build_timeline)


@register_constructor
def linear(
    peak: float | None = None,
    *,
    total: int | str | None = None,
    warmup: int | str = 0,
    floor: float | str = 0.0,
    warmup_from: float | str | None = None,
) -> TimelineBuilder:
    """Create a linear decay.

    lr = peak − p·(peak − floor), where p goes from 0 at the end of the warmup to 1 at `total`.

    Args:
        peak: The highest learning rate. If omitted, an adapter uses the optimizer's.
        total: The length, including the warmup. If omitted, `bind` sets it.
        warmup: The length of a linear increase from `warmup_from` to `peak`.
        floor: The lowest learning rate, or a percentage of `peak` such as `"10%"`.
        warmup_from: The first learning rate of the warmup, or a percentage. Defaults to `floor`.

    Returns:
        (Schedule): The schedule.

    Examples:
        >>> lrkit.linear(1.0, total=110, warmup=10)([0, 10, 60, 110]).tolist()
        [0.0, 1.0, 0.5, 0.0]
    """
    common_args = CommonArguments.from_values(peak, total, warmup, floor, warmup_from)
    return _create_decay_builder(common_args, LINEAR)


@register_constructor
def cosine(
    peak: float | None = None,
    *,
    total: int | str | None = None,
    warmup: int | str = 0,
    floor: float | str = 0.0,
    warmup_from: float | str | None = None,
) -> TimelineBuilder:
    """Create a cosine decay, which starts at exactly `peak` and ends at exactly `floor`.

    lr = floor + ½(peak − floor)(1 + cos πp), where p goes from 0 at the end of the warmup to 1 at
    `total`.

    Args:
        peak: The highest learning rate. If omitted, an adapter uses the optimizer's.
        total: The length, including the warmup. If omitted, `bind` sets it.
        warmup: The length of a linear increase from `warmup_from` to `peak`.
        floor: The lowest learning rate, or a percentage of `peak` such as `"10%"`.
        warmup_from: The first learning rate of the warmup, or a percentage. Defaults to `floor`.

    Returns:
        (Schedule): The schedule.

    Examples:
        >>> lrkit.cosine(1.0, total=100, floor="10%")([0, 50, 100]).round(6).tolist()
        [1.0, 0.55, 0.1]
    """
    common_args = CommonArguments.from_values(peak, total, warmup, floor, warmup_from)
    return _create_decay_builder(common_args, COSINE)


@register_constructor
def polynomial(
    peak: float | None = None,
    *,
    power: float,
    total: int | str | None = None,
    warmup: int | str = 0,
    floor: float | str = 0.0,
    warmup_from: float | str | None = None,
) -> TimelineBuilder:
    """Create a polynomial decay.

    lr = floor + (peak − floor)(1 − p)^power, where p goes from 0 at the end of the warmup to 1 at
    `total`.

    Args:
        peak: The highest learning rate. If omitted, an adapter uses the optimizer's.
        power: The exponent, above 0.
        total: The length, including the warmup. If omitted, `bind` sets it.
        warmup: The length of a linear increase from `warmup_from` to `peak`.
        floor: The lowest learning rate, or a percentage of `peak` such as `"10%"`.
        warmup_from: The first learning rate of the warmup, or a percentage. Defaults to `floor`.

    Returns:
        (Schedule): The schedule.

    Examples:
        >>> lrkit.polynomial(1.0, power=2, total=100)([0, 50, 100]).tolist()
        [1.0, 0.25, 0.0]
    """
    common_args = CommonArguments.from_values(peak, total, warmup, floor, warmup_from)
    return _create_decay_builder(common_args, Slope("polynomial", validate_number("power", power)))


@register_constructor
def step_decay(
    peak: float | None = None,
    *,
    factor: float,
    every: int | str,
    total: int | str | None = None,
    warmup: int | str = 0,
    floor: float | str = 0.0,
    warmup_from: float | str | None = None,
) -> TimelineBuilder:
    """Create a schedule that drops by a constant factor at regular intervals.

    lr = max(floor, peak·factor^⌊t/every⌋) at step t. A warmup does not shift the drops.

    Args:
        peak: The highest learning rate. If omitted, an adapter uses the optimizer's.
        factor: The multiplier at each drop, above 0 and at most 1.
        every: The length of the interval between drops.
        total: The length, including the warmup. If omitted, `bind` sets it.
        warmup: The length of a linear increase from `warmup_from` to `peak`.
        floor: The lowest learning rate, or a percentage of `peak` such as `"10%"`.
        warmup_from: The first learning rate of the warmup, or a percentage. Defaults to `floor`.

    Returns:
        (Schedule): The schedule.

    Examples:
        >>> lrkit.step_decay(1.0, factor=0.5, every=30)([0, 29, 30, 60]).tolist()
        [1.0, 1.0, 0.5, 0.25]
    """
    common_args = CommonArguments.from_values(peak, total, warmup, floor, warmup_from)
    factor = validate_number("factor", factor, maximum=1)
    interval = Length.from_argument("every", every)

    def build_timeline(span: StepSpan) -> Timeline:
        grid = PeriodicGrid(span.run_length.origin, span.run_length.convert_to_steps(interval))
        if grid.period < 1:
            raise ScheduleError(f"{interval} is shorter than one step. Use exponential(…).")
        span.validate_warmup_end(
            grid.get_start(1), f"no step at the peak before the drop at {interval}"
        )
        span.validate_warmup_end(span.stop)
        return span.build_single_cycle(
            StepDecaySegment(grid, common_args.peak, factor, common_args.floor)
        )

    return common_args.create_builder(build_timeline, interval)


@register_constructor
def multistep(
    peak: float | None = None,
    *,
    factor: float,
    at: Sequence[int | str],
    total: int | str | None = None,
    warmup: int | str = 0,
    floor: float | str = 0.0,
    warmup_from: float | str | None = None,
) -> TimelineBuilder:
    """Create a schedule that drops by a constant factor at the positions in `at`.

    lr = max(floor, peak·factorⁿ), where n is the number of positions in `at` that are reached.

    Args:
        peak: The highest learning rate. If omitted, an adapter uses the optimizer's.
        factor: The multiplier at each drop, above 0 and at most 1.
        at: The positions of the drops, in ascending order.
        total: The length, including the warmup. If omitted, `bind` sets it.
        warmup: The length of a linear increase from `warmup_from` to `peak`.
        floor: The lowest learning rate, or a percentage of `peak` such as `"10%"`.
        warmup_from: The first learning rate of the warmup, or a percentage. Defaults to `floor`.

    Returns:
        (Schedule): The schedule.

    Examples:
        >>> lrkit.multistep(1.0, factor=0.5, at=["50%", "75%"], total=100)([49, 50, 75]).tolist()
        [1.0, 0.5, 0.25]
    """
    common_args = CommonArguments.from_values(peak, total, warmup, floor, warmup_from)
    factor = validate_number("factor", factor, maximum=1)
    positions = at if isinstance(at, list) else [at]
    drops = [Length.from_argument("at", position) for position in positions]
    if not drops:
        raise ScheduleError("at=[] has no drop. List the positions, or use constant(…).")

    def build_timeline(span: StepSpan) -> Timeline:
        run_length = span.run_length
        for previous_drop, next_drop in pairwise(drops):
            if run_length.convert_to_steps(previous_drop) >= run_length.convert_to_steps(next_drop):
                raise ScheduleError(
                    f"{next_drop} follows {previous_drop}. List them in ascending order."
                )
        drop_steps = [run_length.get_position(drop) for drop in drops]
        if common_args.total and drop_steps[-1] > span.stop:
            raise ScheduleError(f"{drops[-1]} is past {common_args.total}. Remove that drop.")
        span.validate_warmup_end(drop_steps[0], f"no step at the peak before the drop {drops[0]}")
        span.validate_warmup_end(span.stop)
        grid = ExplicitGrid((span.start, *drop_steps, UNBOUNDED_STEP))
        return span.build_single_cycle(
            StepDecaySegment(grid, common_args.peak, factor, common_args.floor)
        )

    return common_args.create_builder(build_timeline, *drops)


@register_constructor
def exponential(
    peak: float | None = None,
    *,
    factor: float,
    every: int | str,
    total: int | str | None = None,
    warmup: int | str = 0,
    floor: float | str = 0.0,
    warmup_from: float | str | None = None,
) -> TimelineBuilder:
    """Create a continuous exponential decay.

    lr = max(floor, peak·factor^((t − warmup)/every)) at step t.

    Args:
        peak: The highest learning rate. If omitted, an adapter uses the optimizer's.
        factor: The multiplier over one interval, above 0 and at most 1.
        every: The length of the interval.
        total: The length, including the warmup. If omitted, `bind` sets it.
        warmup: The length of a linear increase from `warmup_from` to `peak`.
        floor: The lowest learning rate, or a percentage of `peak` such as `"10%"`.
        warmup_from: The first learning rate of the warmup, or a percentage. Defaults to `floor`.

    Returns:
        (Schedule): The schedule.

    Examples:
        >>> lrkit.exponential(1.0, factor=0.25, every=100)([0, 50, 100]).tolist()
        [1.0, 0.5, 0.25]
    """
    common_args = CommonArguments.from_values(peak, total, warmup, floor, warmup_from)
    factor = validate_number("factor", factor, maximum=1)
    interval = Length.from_argument("every", every)

    def build_timeline(span: StepSpan) -> Timeline:
        span.validate_warmup_end(span.stop)
        curve = ExponentialDecay(factor, float(span.run_length.convert_to_steps(interval)))
        decay = Phase(span.warmup_end, UNBOUNDED_STEP, common_args.peak, common_args.floor, curve)
        return span.build_single_cycle(decay)

    return common_args.create_builder(build_timeline, interval)


@register_constructor
def inverse_sqrt(
    peak: float | None = None,
    *,
    total: int | str | None = None,
    warmup: int | str = 0,
    floor: float | str = 0.0,
    warmup_from: float | str | None = None,
) -> TimelineBuilder:
    """Create the schedule of the original Transformer, which requires a warmup.

    lr = max(floor, peak·√(warmup/t)) at step t.

    Args:
        peak: The highest learning rate. If omitted, an adapter uses the optimizer's.
        total: The length, including the warmup. If omitted, `bind` sets it.
        warmup: The length of a linear increase from `warmup_from` to `peak`.
        floor: The lowest learning rate, or a percentage of `peak` such as `"10%"`.
        warmup_from: The first learning rate of the warmup, or a percentage. Defaults to `floor`.

    Returns:
        (Schedule): The schedule.

    Examples:
        >>> lrkit.inverse_sqrt(1.0, warmup=100)([100, 400, 1600]).tolist()
        [1.0, 0.5, 0.25]
    """
    common_args = CommonArguments.from_values(peak, total, warmup, floor, warmup_from)
    warmup_error = (
        f"{common_args.warmup} is too short: inverse_sqrt needs a warmup of one step or more."
    )
    if not common_args.warmup.amount:
        raise ScheduleError(warmup_error)

    def build_timeline(span: StepSpan) -> Timeline:
        if span.warmup_end == span.start:
            raise ScheduleError(warmup_error)
        span.validate_warmup_end(span.stop)
        curve = InverseSqrtDecay(span.warmup_end - span.start)
        decay = Phase(span.warmup_end, UNBOUNDED_STEP, common_args.peak, common_args.floor, curve)
        return span.build_single_cycle(decay)

    return common_args.create_builder(build_timeline)


@register_constructor
def wsd(
    peak: float | None = None,
    *,
    decay: int | str,
    shape: str = "linear",
    total: int | str | None = None,
    warmup: int | str = 0,
    floor: float | str = 0.0,
    warmup_from: float | str | None = None,
) -> TimelineBuilder:
    """Create a warmup-stable-decay schedule.

    lr = peak until the last `decay` steps, and then floor + (peak − floor)·shape(p), where p goes
    from 0 to 1 over those steps.

    Args:
        peak: The highest learning rate. If omitted, an adapter uses the optimizer's.
        decay: The length of the final decay.
        shape: `"linear"` for 1 − p, `"cosine"` for ½(1 + cos πp), `"sqrt"` for 1 − √p,
            `"square"` for 1 − p², or `"exponential"` for a constant ratio between steps.
        total: The length, including the warmup. If omitted, `bind` sets it.
        warmup: The length of a linear increase from `warmup_from` to `peak`.
        floor: The lowest learning rate, or a percentage of `peak` such as `"10%"`.
        warmup_from: The first learning rate of the warmup, or a percentage. Defaults to `floor`.

    Returns:
        (Schedule): The schedule.

    Examples:
        >>> lrkit.wsd(1.0, warmup="5%", decay="20%", total=100)([5, 80, 90, 100]).tolist()
        [1.0, 1.0, 0.5, 0.0]
    """
    common_args = CommonArguments.from_values(peak, total, warmup, floor, warmup_from)
    decay_length = Length.from_argument("decay", decay)
    slope = parse_shape(shape, common_args.floor)

    def build_timeline(span: StepSpan) -> Timeline:
        exact_end = span.run_length.origin + span.require_length()
        decay_start = round_half_up(exact_end - span.run_length.convert_to_steps(decay_length))
        if decay_start == span.stop:
            raise create_too_short_error(decay_length)
        if decay_start < span.warmup_end:
            raise ScheduleError(
                f"{decay_length} and {common_args.warmup} do not fit in {span.total_label}. "
                "Shorten one of them."
            )
        stable_phase = Phase.from_constant(span.warmup_end, decay_start, common_args.peak)
        decay_phase = Phase.from_slope(
            decay_start, span.stop, common_args.peak, common_args.floor, slope
        )
        return span.build_single_cycle(stable_phase, Section(decay_start, decay_phase))

    return common_args.create_builder(build_timeline, decay_length)


@register_constructor
def one_cycle(
    peak: float | None = None,
    *,
    shape: str = "cosine",
    total: int | str | None = None,
    warmup: int | str = "30%",
    floor: float | str = 0.0,
    warmup_from: float | str | None = "4%",
) -> TimelineBuilder:
    """Create Smith's one-cycle policy: a long increase and a decay, both along `shape`.

    lr = warmup_from + (peak − warmup_from)·shape(1 − t/warmup) at step t of the warmup. Then
    lr = floor + (peak − floor)·shape(p), where p goes from 0 to 1 over the remaining steps.

    Args:
        peak: The highest learning rate. If omitted, an adapter uses the optimizer's.
        shape: The shape of both phases, as in `wsd`.
        total: The length, including the warmup. If omitted, `bind` sets it.
        warmup: The length of the increase.
        floor: The final learning rate, or a percentage of `peak` such as `"10%"`.
        warmup_from: The first learning rate, or a percentage. None selects `floor`.

    Returns:
        (Schedule): The schedule.

    Examples:
        >>> lrkit.one_cycle(1.0, total=100)([0, 30, 65, 100]).round(6).tolist()
        [0.04, 1.0, 0.5, 0.0]
    """
    common_args = CommonArguments.from_values(peak, total, warmup, floor, warmup_from)
    slope = parse_shape(shape, common_args.floor, common_args.warmup_from)
    build_decay_timeline = _create_decay_builder(common_args, slope)

    def build_timeline(run_length: RunLength) -> Timeline:
        timeline = build_decay_timeline(run_length)
        start = timeline.sections[0].start
        increase = Phase.from_slope(
            start, timeline.warmup, common_args.warmup_from, common_args.peak, slope
        )
        sections = (Section(start, increase), timeline.sections[-1])
        return replace(timeline, sections=sections, warmup=0)

    return build_timeline


def _create_decay_builder(common_args: CommonArguments, slope: Slope) -> TimelineBuilder:
    """Create the builder of a warmup followed by one decay along `slope`."""

    def build_timeline(span: StepSpan) -> Timeline:
        span.require_length()
        span.validate_warmup_end(span.stop)
        decay = Phase.from_slope(
            span.warmup_end, span.stop, common_args.peak, common_args.floor, slope
        )
        return span.build_single_cycle(decay)

    return common_args.create_builder(build_timeline)
