"""Sampling of a stateful scheduler, by stepping a copy that is attached to a dummy optimizer."""

import copy
import inspect
import math
import warnings
from collections.abc import Callable, Iterator
from fractions import Fraction
from types import SimpleNamespace
from typing import Any

import numpy as np

from lrkit.array_types import FloatArray
from lrkit.converters.interface import ConversionOptions, SampledSchedule, get_sample_count
from lrkit.converters.samples import FLOAT32_PRECISION, LrSamples
from lrkit.converters.scheduler_attributes import (
    get_completed_calls,
    get_setting_lengths,
    get_total_calls,
    iterate_schedulers,
)
from lrkit.errors import ScheduleError
from lrkit.schedule.units import round_half_up

#: Takes a copy of a scheduler, and yields the groups' learning rates after 0, 1, 2, … calls.
type LrIterator = Callable[[Any], Iterator[list[float]]]

#: The attributes in which schedulers store a learning rate per group, possibly as tensors.
_LR_LIST_ATTRIBUTES = ("base_lrs", "base_values", "max_lrs")
#: The tolerances within which one group's learning rates are a multiple of another's.
_PROPORTIONAL_RELATIVE_TOLERANCE = 1e-6
_PROPORTIONAL_PEAK_TOLERANCE = 1e-9


def is_scheduler(source: Any) -> bool:
    return hasattr(source, "optimizer") and hasattr(source, "step")


def sample_scheduler(
    scheduler: Any, options: ConversionOptions, iterate_lrs: LrIterator, counts_epochs: bool
) -> SampledSchedule:
    """Sample the first parameter group with a nonzero learning rate, from the start of the run.

    Args:
        scheduler: The scheduler, which is not modified.
        options: The user's arguments.
        iterate_lrs: Steps a copy of `scheduler` in the way that its library requires.
        counts_epochs: Whether `scheduler` is stepped once per epoch.

    Returns:
        The learning rate of every step, or of every epoch if the steps per epoch are unknown.

    Raises:
        ScheduleError: The scheduler depends on a metric, fails, or has no known length.
    """
    name = type(scheduler).__name__
    _check_metric_independent(scheduler)
    run_length = options.run_length
    notes = []
    steps_per_call = Fraction(1)
    if not counts_epochs:
        options.check_length_in_steps()
    elif run_length.steps_per_epoch:
        steps_per_call = run_length.steps_per_epoch
    else:
        notes.append(f"{name} counts epochs, and so does the result. Pass `steps_per_epoch`.")

    requested_calls = run_length.steps / steps_per_call if run_length.steps else run_length.epochs
    total_calls = math.ceil(requested_calls) if requested_calls else get_total_calls(scheduler)
    call_count = get_sample_count(name, total_calls, get_setting_lengths(scheduler))
    group_lrs = _replay_scheduler(scheduler, iterate_lrs, call_count)
    lrs = next((lrs for lrs in group_lrs if lrs.any()), group_lrs[0])
    notes.extend(_describe_unconverted_behavior(scheduler, group_lrs, lrs))

    samples = LrSamples.from_values(name, lrs)
    is_unbounded = total_calls is None
    if steps_per_call == 1:
        return SampledSchedule(name, samples, is_unbounded, notes=notes)
    total_steps = round_half_up(run_length.steps or call_count * steps_per_call)
    step_lrs = _expand_epochs_to_steps(lrs, steps_per_call, get_sample_count(name, total_steps))
    step_samples = LrSamples.from_values(name, step_lrs)
    return SampledSchedule(name, step_samples, is_unbounded, notes=notes, epoch_samples=samples)


def _check_metric_independent(scheduler: Any) -> None:
    name = type(scheduler).__name__
    if "Plateau" in name or "metrics" in inspect.signature(scheduler.step).parameters:
        raise ScheduleError(
            f"{name} depends on a metric, so it has no fixed schedule to convert. Use "
            'Scheduler(optimizer, "constant(…)", plateau=lrkit.torch.Plateau(…)).'
        )


def _replay_scheduler(scheduler: Any, iterate_lrs: LrIterator, call_count: int) -> FloatArray:
    """Return the learning rates, with a row per parameter group and a column per call."""
    scheduler_copy = _copy_with_dummy_optimizer(scheduler)
    lrs = np.empty((call_count, len(scheduler.optimizer.param_groups)))
    lr_iterator = iterate_lrs(scheduler_copy)
    # PyTorch warns that the scheduler is stepped without its optimizer.
    with warnings.catch_warnings(action="ignore"):
        for call_index in range(call_count):
            try:
                lrs[call_index] = next(lr_iterator)
            except (ArithmeticError, ValueError, TypeError, LookupError) as error:
                raise ScheduleError(
                    f"{type(scheduler).__name__} fails at step {call_index:,} ({error}). If the "
                    "run ends before that step, pass `steps`."
                ) from error
    _check_replay_matches_state(scheduler, lrs)
    return lrs.T


def _check_replay_matches_state(scheduler: Any, replayed_lrs: FloatArray) -> None:
    """Raise a `ScheduleError` if the replayed and the optimizer's learning rates differ."""
    completed_calls = get_completed_calls(scheduler)
    if not 0 < completed_calls < len(replayed_lrs):
        return
    expected_lrs = replayed_lrs[completed_calls].tolist()
    actual_lrs = [_unwrap_scalar(group["lr"]) for group in scheduler.optimizer.param_groups]
    if not np.allclose(expected_lrs, actual_lrs, rtol=FLOAT32_PRECISION.relative_tolerance, atol=0):
        raise ScheduleError(
            f"{type(scheduler).__name__} cannot be replayed. After {completed_calls} steps, "
            f"expected learning rates {expected_lrs}, got {actual_lrs}. Convert a newly built one."
        )


def _copy_with_dummy_optimizer(scheduler: Any) -> Any:
    """Return a deep copy of `scheduler` that refers to no model parameter."""
    optimizer = scheduler.optimizer
    param_groups = [
        {key: _unwrap_scalar(value) for key, value in group.items() if key != "params"}
        for group in optimizer.param_groups
    ]
    dummy_optimizer = SimpleNamespace(
        param_groups=param_groups, defaults=dict(optimizer.defaults), step=None
    )
    # `deepcopy` uses the value in its memo in place of the object with that id.
    memo: dict[int, Any] = {id(optimizer): dummy_optimizer}
    for nested_scheduler in iterate_schedulers(scheduler):
        for lr_lambda in getattr(nested_scheduler, "lr_lambdas", []):
            if inspect.ismethod(lr_lambda):  # a copy would include the model that it is bound to
                memo[id(lr_lambda)] = lr_lambda
        for attribute in _LR_LIST_ATTRIBUTES:
            lrs = getattr(nested_scheduler, attribute, None)
            if lrs is not None:
                memo[id(lrs)] = [_unwrap_scalar(lr) for lr in lrs]
    return copy.deepcopy(scheduler, memo)


def _unwrap_scalar(value: Any) -> Any:
    """Convert a scalar tensor to the literal that it was created from. Keep other values."""
    if not hasattr(value, "numel") or value.numel() != 1:
        return value
    if value.itemsize >= np.dtype(np.float64).itemsize:
        return value.item()
    # float32 stores 0.1 as 0.10000000149, but prints it as 0.1.
    return float(str(np.float32(value.item())))


def _describe_unconverted_behavior(
    scheduler: Any, group_lrs: FloatArray, converted_lrs: FloatArray
) -> Iterator[str]:
    if not all(_is_proportional(lrs, converted_lrs) for lrs in group_lrs):
        yield (
            "The learning rates of the parameter groups are not proportional, as when they have "
            "the same floor. The result is the first group's. The others will follow it by their "
            "lr_scale, floor included. To resume an old checkpoint nevertheless, call "
            "scheduler.seek(step)."
        )
    if any(
        getattr(nested_scheduler, "cycle_momentum", False)
        for nested_scheduler in iterate_schedulers(scheduler)
    ):
        yield (
            f"{type(scheduler).__name__} also schedules the momentum. Use a Scheduler with "
            'key="momentum" for that.'
        )


def _is_proportional(lrs: FloatArray, reference_lrs: FloatArray) -> bool:
    ratio = lrs.max() / (reference_lrs.max() or 1)
    return np.allclose(
        lrs,
        reference_lrs * ratio,
        rtol=_PROPORTIONAL_RELATIVE_TOLERANCE,
        atol=_PROPORTIONAL_PEAK_TOLERANCE * lrs.max(),
    )


def _expand_epochs_to_steps(
    epoch_lrs: FloatArray, steps_per_epoch: Fraction, step_count: int
) -> FloatArray:
    boundaries = [round_half_up(epoch * steps_per_epoch) for epoch in range(len(epoch_lrs) + 1)]
    return np.repeat(epoch_lrs, np.diff(boundaries))[:step_count]
