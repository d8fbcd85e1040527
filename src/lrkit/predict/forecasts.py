"""Forecasts of the final loss, and searches for the decay that minimizes it."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

from lrkit.errors import InputError
from lrkit.predict.law import DEFAULT_LEVEL, Law
from lrkit.schedule import Schedule, ScheduleLike, parse, wsd

_DECAY_SHAPES = ("linear", "sqrt", "cosine", "square")
_DECAY_PERCENTAGES = (5, 10, 15, 20, 30, 40, 50, 60, 70, 80, 90, 100)
_COOLDOWN_PERCENTAGES = (2, 5, 10, 25)


class Forecast(NamedTuple):
    """The prediction for the end of a schedule.

    Attributes:
        schedule: The schedule.
        final_loss: The predicted loss after its last step.
        interval: The lower and the upper bound of the prediction interval.
    """

    schedule: Schedule
    final_loss: float
    interval: tuple[float, float]


def forecast(law: Law, schedule: ScheduleLike, level: float = DEFAULT_LEVEL) -> Forecast:
    """Predict the final loss of a schedule.

    Args:
        law: The result of `fit`.
        schedule: A schedule with a total, or its text or mapping.
        level: The nominal coverage of the interval.

    Returns:
        The final loss and its interval.

    Raises:
        UnsupportedError: The fitted runs do not cover `schedule`.
        InputError: `schedule` has no total, or `level` is not between 0 and 1.
    """
    schedule = parse(schedule)
    total_steps = schedule.timeline.total
    if total_steps is None:
        raise InputError(
            f"{schedule} has no end, and therefore no final loss. Set its total, or bind it with "
            "`steps`."
        )
    loss, interval = law.with_interval(schedule, total_steps, level)
    return Forecast(schedule, float(loss), (float(interval.low), float(interval.high)))


def rank(
    law: Law, schedules: Iterable[ScheduleLike], level: float = DEFAULT_LEVEL
) -> list[Forecast]:
    """Rank schedules by their predicted final loss.

    Args:
        law: The result of `fit`.
        schedules: Schedules with a total, or their texts or mappings.
        level: The nominal coverage of the intervals.

    Returns:
        A forecast for each schedule, in ascending order of final loss.

    Raises:
        UnsupportedError: The fitted runs do not cover one of `schedules`.
    """
    forecasts = [forecast(law, schedule, level) for schedule in schedules]
    return sorted(forecasts, key=lambda candidate: candidate.final_loss)


def best_decay(law: Law, steps: int, level: float = DEFAULT_LEVEL) -> list[Forecast]:
    """Find the best decay length of a `wsd` schedule for each decay shape.

    The peak and the warmup are those of the longest fitted run.

    Args:
        law: The result of `fit`.
        steps: The length of the run, including the warmup.
        level: The nominal coverage of the intervals.

    Returns:
        A forecast for each of the shapes linear, sqrt, cosine and square, the best first.

    Raises:
        UnsupportedError: The fitted runs do not cover a decay, or a run of this length.
        InputError: `steps` does not exceed the warmup.
    """
    longest_run = law.validity_range.longest_run
    peak = float(f"{longest_run.peak:.4g}")
    warmup = longest_run.warmup_steps
    if steps <= warmup:
        raise InputError(
            f"`steps={steps}` leaves no steps for a decay after the warmup of {warmup:,} steps."
        )
    unclipped_lengths = _convert_percentages_to_steps(_DECAY_PERCENTAGES, steps)
    lengths = sorted({min(length, steps - warmup) for length in unclipped_lengths})
    best_schedules = [
        _find_best_decay_length(law, peak, steps, warmup, shape, lengths) for shape in _DECAY_SHAPES
    ]
    return rank(law, best_schedules, level)


def cooldowns(
    law: Law,
    schedule: ScheduleLike,
    at: int,
    lengths: Iterable[int] = (),
    level: float = DEFAULT_LEVEL,
) -> list[Forecast]:
    """Predict the final loss of cooldowns that branch off a schedule.

    Args:
        law: The result of `fit`.
        schedule: The schedule of the run in progress, or its text or mapping.
        at: The number of completed steps at which the cooldowns start.
        lengths: The lengths of the cooldowns in steps. Defaults to 2, 5, 10 and 25% of `at`.
        level: The nominal coverage of the intervals.

    Returns:
        For each length, the forecast of the best decay shape.

    Raises:
        UnsupportedError: The fitted runs do not cover a decay, or `schedule`.
    """
    schedule = parse(schedule)
    forecasts = []
    for length in list(lengths) or _convert_percentages_to_steps(_COOLDOWN_PERCENTAGES, at):
        candidates = [schedule.cooldown(at, length, shape) for shape in _DECAY_SHAPES]
        forecasts.append(forecast(law, min(candidates, key=law.rough_end), level))
    return forecasts


def _find_best_decay_length(
    law: Law, peak: float, steps: int, warmup: int, shape: str, lengths: Sequence[int]
) -> Schedule:
    """Return the best `wsd` schedule. The final loss is unimodal in `lengths`, so this bisects."""

    def build_schedule(index: int) -> Schedule:
        return wsd(peak, total=steps, warmup=warmup, decay=lengths[index], shape=shape)

    @cache
    def estimate_final_loss(index: int) -> float:
        return law.rough_end(build_schedule(index))

    def is_at_or_after_minimum(index: int) -> bool:
        return estimate_final_loss(index) <= estimate_final_loss(index + 1)

    return build_schedule(bisect_left(range(len(lengths) - 1), True, key=is_at_or_after_minimum))


def _convert_percentages_to_steps(percentages: Iterable[int], total_steps: int) -> list[int]:
    """Return the distinct lengths of at least one step, in ascending order."""
    return sorted({max(total_steps * percentage // 100, 1) for percentage in percentages})
