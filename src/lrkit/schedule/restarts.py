"""Constructors of schedules with many cycles.

An invalid argument raises a `ScheduleError` that names it.
"""

from collections.abc import Sequence

from lrkit.errors import ScheduleError
from lrkit.schedule.arguments import parse_shape, resolve_lr, validate_count, validate_number
from lrkit.schedule.common import CommonArguments
from lrkit.schedule.constructor import register_constructor
from lrkit.schedule.curves import COSINE
from lrkit.schedule.restart_layout import RestartLayout
from lrkit.schedule.timeline import TimelineBuilder
from lrkit.schedule.units import Length

_MAX_MULT = 1e6


@register_constructor
def sgdr(
    peak: float | Sequence[float] | None = None,
    *,
    period: int | str | None = None,
    mult: float = 1,
    cycles: int | None = None,
    peak_decay: float = 1,
    rewarm: int | str = 0,
    total: int | str | None = None,
    warmup: int | str = 0,
    floor: float | str | Sequence[float | str] = 0.0,
    warmup_from: float | str | None = None,
) -> TimelineBuilder:
    """Create a cosine decay with warm restarts (Loshchilov and Hutter, 2017).

    lr = floorᵢ + ½(peakᵢ − floorᵢ)(1 + cos(π·T_cur/Tᵢ)), after T_cur steps of cycle i, which lasts
    Tᵢ = period·multⁱ. Any two of `period`, `cycles` and `total` determine the third.

    Args:
        peak: The highest learning rate, or a list with one for each cycle. If omitted, an adapter
            uses the optimizer's.
        period: The length of the first cycle.
        mult: The ratio between the lengths of consecutive cycles. Below 1, the learning rate stays
            at the floor once a cycle would be shorter than one step.
        cycles: The number of cycles.
        peak_decay: Cycle i starts at peak·peak_decayⁱ, and never below its floor.
        rewarm: The length of a linear increase from the previous floor, in each later cycle.
        total: The length of all cycles. It may truncate the last one.
        warmup: The length of a linear increase from `warmup_from`, in the first cycle.
        floor: The lowest learning rate, a percentage of `peak` such as `"10%"`, or a list of these.
        warmup_from: The first learning rate of the warmup, or a percentage. Defaults to `floor`.

    Returns:
        (Schedule): The schedule.

    Examples:
        >>> schedule = lrkit.sgdr(1.0, period=10, mult=2, cycles=3)
        >>> [cycle.end for cycle in schedule.cycles]
        [10, 30, 70]
        >>> schedule([0, 5, 10, 20, 70]).round(6).tolist()
        [1.0, 0.5, 1.0, 0.5, 0.0]
    """
    peaks, floors = _resolve_peaks_and_floors(peak, floor)
    common_args = CommonArguments.from_values(peaks[0], total, warmup, floors[0], warmup_from)
    layout = RestartLayout(
        period=_parse_period(period),
        cycle_count=_resolve_cycle_count(cycles, period, len(peaks)),
        mult=validate_number("mult", mult, maximum=_MAX_MULT),
        rewarm=Length.from_argument("rewarm", rewarm, allow_zero=True),
        peaks=peaks,
        floors=floors,
        slope=COSINE,
        peak_decay=validate_number("peak_decay", peak_decay, maximum=1),
    )
    return common_args.create_builder(layout.build_timeline, layout.period, layout.rewarm)


@register_constructor
def cyclic(
    peak: float | None = None,
    *,
    period: int | str | None = None,
    cycles: int | None = None,
    rise: int | str | None = None,
    height_decay: float = 1,
    shape: str = "linear",
    total: int | str | None = None,
    warmup: int | str = 0,
    floor: float | str = 0.0,
    warmup_from: float | str | None = None,
) -> TimelineBuilder:
    """Create Smith's cyclical policy, in which each cycle increases linearly and then decays.

    lr = floor + (peak − floor)·height_decayⁱ·h in cycle i, where h goes linearly from 0 to 1 over
    `rise`, and back to 0 along `shape`. Any two of `period`, `cycles` and `total` determine the
    third.

    Args:
        peak: The highest learning rate. If omitted, an adapter uses the optimizer's.
        period: The length of a cycle.
        cycles: The number of cycles.
        rise: The length of the increase in each cycle. Defaults to half of `period`.
        height_decay: The multiplier of peak − floor in each later cycle. 0.5 is "triangular2".
        shape: The shape of the decay, as in `wsd`.
        total: The length of all cycles. It may truncate the last one.
        warmup: If it is above 0, the length of the first cycle's increase, instead of `rise`.
        floor: The lowest learning rate, or a percentage of `peak` such as `"10%"`.
        warmup_from: The first learning rate, or a percentage. Defaults to `floor`.

    Returns:
        (Schedule): The schedule.

    Examples:
        >>> lrkit.cyclic(1.0, period=20, height_decay=0.5)([0, 10, 20, 30]).tolist()
        [0.0, 1.0, 0.0, 0.5]
    """
    common_args = CommonArguments.from_values(peak, total, warmup, floor, warmup_from)
    layout = RestartLayout(
        period=_parse_period(period),
        cycle_count=_resolve_cycle_count(cycles, period, peak_count=1),
        mult=1.0,
        rewarm=None if rise is None else Length.from_argument("rise", rise, allow_zero=True),
        peaks=(common_args.peak,),
        floors=(common_args.floor,),
        slope=parse_shape(shape, common_args.floor),
        height_decay=validate_number("height_decay", height_decay, maximum=1),
        starts_with_rewarm=not common_args.warmup.amount,
    )
    return common_args.create_builder(layout.build_timeline, layout.period, layout.rewarm)


def _resolve_peaks_and_floors(
    peak: object, floor: object
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return equally many peaks and floors: one for all cycles, or one for each cycle."""
    list_lengths = {len(value) for value in (peak, floor) if isinstance(value, list)} or {1}
    if len(list_lengths) > 1 or list_lengths == {0}:
        raise ScheduleError(
            "peak and floor must be non-empty lists of equal length, got lengths "
            f"{sorted(list_lengths)}."
        )
    value_count = list_lengths.pop()
    peak_values = peak if isinstance(peak, list) else [peak] * value_count
    floor_values = floor if isinstance(floor, list) else [floor] * value_count
    peaks = tuple(validate_number("peak", value) for value in peak_values)
    floors = tuple(
        resolve_lr("floor", value, cycle_peak)
        for value, cycle_peak in zip(floor_values, peaks, strict=True)
    )
    return peaks, floors


def _parse_period(period: object) -> Length | None:
    return None if period is None else Length.from_argument("period", period)


def _resolve_cycle_count(cycles: object, period: object, peak_count: int) -> int | None:
    """Return `cycles`, or the number of listed peaks if there is no `period` either."""
    if cycles is not None:
        cycle_count = validate_count("cycles", cycles)
        if peak_count not in (1, cycle_count):
            raise ScheduleError(
                f"cycles={cycles} needs {cycle_count} values in peak or floor, got {peak_count}."
            )
        return cycle_count
    if period is not None:
        return None
    if peak_count == 1:
        raise ScheduleError('Pass a period or a number of cycles: period="10ep", or cycles=4.')
    return peak_count
