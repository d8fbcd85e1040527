"""The members of an average with their weights, and what the user must know about them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from lrkit.checkpoints.discovery import Selection
from lrkit.checkpoints.learning_rates import RunRates, assume_constant_rates, read_run_rates
from lrkit.checkpoints.result import AverageResult, Interval, Member
from lrkit.checkpoints.weighting import (
    DECAY_SHAPES,
    Weighting,
    compute_update_scales,
    compute_weights,
    describe_schedule,
    matches_decay,
)
from lrkit.errors import InputError

_MIN_RISE_FACTOR = 1.01  # above the rounding of a logged learning rate


def plan_average(selection: Selection, weighting: Weighting, output_path: Path) -> AverageResult:
    """Return the description of an average, before it is written.

    Raises:
        InputError: `weighting` does not fit the members, or requires an order that is unknown.
    """
    candidates = selection.candidates
    positions = selection.positions
    notes = list(selection.notes)
    is_one_run = positions is not None and len(set(positions)) == len(positions)
    _check_order_is_known(selection, weighting, is_one_run)
    if weighting.kind in ("ema", *DECAY_SHAPES) and positions is None:
        notes.append("The checkpoints have no steps, so they are taken as evenly spaced.")
    steps = positions or list(range(len(candidates)))
    has_steps = is_one_run and all(item.progress.step is not None for item in candidates)
    readers = [candidate.get_reader() for candidate in candidates]
    notes += readers[-1].list_notes()
    rates = assume_constant_rates()
    if is_one_run:
        rates = read_run_rates(readers, steps, is_in_epochs=not has_steps)
    weights = compute_weights(weighting, steps, rates)
    members = [
        Member(candidate.path, candidate.progress.step, weight)
        for candidate, weight in zip(candidates, weights, strict=True)
    ]
    if len(members) == 1:
        notes.append("There is one checkpoint, so the average has its weights.")
        return AverageResult(members, output_path, None, [], notes)
    if has_steps or weighting.kind in DECAY_SHAPES:
        notes += _list_assumptions(selection, steps, rates)
    if weighting.kind in DECAY_SHAPES:
        notes += _list_decay_deviations(weighting.kind, steps, weights, rates)
    if not has_steps:
        return AverageResult(members, output_path, None, [], notes)
    schedule = describe_schedule(weighting, steps, weights, rates)
    intervals = _list_intervals(steps, weights, rates)
    return AverageResult(members, output_path, schedule, intervals, notes)


def _check_order_is_known(selection: Selection, weighting: Weighting, is_one_run: bool) -> None:
    if weighting.kind == "list":
        if len(set(weighting.values)) > 1 and not selection.has_unambiguous_order:
            raise InputError(
                "It is ambiguous which of `weights` belongs to which checkpoint. Pass the "
                "checkpoints one by one, in the order of their steps."
            )
        return
    is_listed_in_order = selection.positions is None and selection.is_ordered
    if weighting.kind != "uniform" and not is_one_run and not is_listed_in_order:
        raise InputError(
            f"`weights={weighting.kind}` requires the checkpoints of one run in order, but "
            "their steps are missing or repeated. Pass a list of numbers, or name each "
            "checkpoint by its step, as in step-1000."
        )


def _list_assumptions(selection: Selection, steps: Sequence[int], rates: RunRates) -> Iterator[str]:
    if len({candidate.path.absolute().parent for candidate in selection.candidates}) > 1:
        yield "The checkpoints are in several directories. The schedule assumes one run."
    if rates.is_assumed:
        yield "The checkpoints record no learning rates, so the rate is taken as constant."
    elif rates.schedule is None:
        logged_count = sum(steps[0] <= step < steps[-1] for step in rates.logged_rates[0])
        if logged_count < steps[-1] - steps[0]:
            yield f"The learning rates are interpolated from {logged_count:,} logged values."


def _list_decay_deviations(
    shape: str, steps: Sequence[int], weights: Sequence[float], rates: RunRates
) -> Iterator[str]:
    start_lr = rates.evaluate_rate(steps[0])
    if rates.compute_interval_means(steps).max() > _MIN_RISE_FACTOR * start_lr:
        yield (
            "The decay starts at the first checkpoint, before the learning rate reaches its peak. "
            "Average only the checkpoints after the warmup."
        )
    if not matches_decay(shape, steps, weights, rates):
        yield (
            f"The run's learning rate already falls faster than a {shape} decay in part of the "
            "window. An average can only lower it, so it stands for a lower schedule."
        )


def _list_intervals(
    steps: Sequence[int], weights: Sequence[float], rates: RunRates
) -> list[Interval]:
    has_peak = rates.schedule is None or rates.schedule.has_peak
    mean_rates = rates.compute_interval_means(steps).tolist()
    return [
        Interval(steps[index], steps[index + 1], scale, mean_rates[index] if has_peak else None)
        for index, scale in enumerate(compute_update_scales(weights))
    ]
