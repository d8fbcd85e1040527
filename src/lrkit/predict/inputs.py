"""Validation of the steps and the schedules that users pass to `fit` and to a `Law`."""

import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
from numpy.typing import ArrayLike

from lrkit.array_types import FloatArray, IndexArray
from lrkit.errors import InputError
from lrkit.schedule import Schedule, ScheduleLike, ScheduleSpec, parse

#: Anything that `parse` takes, or an array with the learning rate of every step.
type ScheduleOrLrs = ScheduleLike | ArrayLike

#: Bounds the memory, since the learning rate of every step is stored in an array.
MAX_STEPS = 20_000_000


def to_float_array(values: ArrayLike, description: str) -> FloatArray:
    """Convert `values` to float64, or raise an `InputError` that names them by `description`."""
    try:
        return np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError):
        raise InputError(
            f"The {description} must be an array of numbers, got {reprlib.repr(values)}."
        ) from None


def validate_steps(steps: ArrayLike) -> IndexArray:
    """Return `steps` as integers, or raise an `InputError` unless all are in [0, `MAX_STEPS`]."""
    values = to_float_array(steps, "steps")
    is_valid = (values >= 0) & (values == np.round(values))
    if not is_valid.all():
        raise InputError(f"The steps must be non-negative integers, got {values[~is_valid][0]:g}.")
    if values.max(initial=0) > MAX_STEPS:
        raise InputError(f"Step {values.max():,.0f} exceeds the limit of {MAX_STEPS:,} steps.")
    return values.astype(np.int64)


def resolve_schedule(schedule: ScheduleOrLrs) -> Schedule | FloatArray:
    """Return `schedule` as a `Schedule`, or as a validated array of learning rates.

    Raises:
        InputError: `schedule` cannot be parsed, or is not a 1-D array of learning rates.
    """
    if isinstance(schedule, Schedule | ScheduleSpec | str | Mapping):
        return parse(schedule)
    lrs = to_float_array(schedule, "learning rates")
    if lrs.ndim != 1:
        raise InputError(
            "Expected a schedule or a 1-D array with the learning rate of every step, "
            f"got an array of shape {lrs.shape}."
        )
    is_valid = np.isfinite(lrs) & (lrs >= 0)
    if not is_valid.all():
        raise InputError(
            f"The learning rates must be finite and non-negative, got {lrs[~is_valid][0]:g}."
        )
    return lrs


def evaluate_lrs(schedule: Schedule | FloatArray, step_count: int) -> FloatArray:
    """Return the learning rates of the first `step_count` steps of `schedule`.

    Raises:
        InputError: `schedule` has fewer steps.
    """
    total_steps = schedule.total if isinstance(schedule, Schedule) else len(schedule)
    if total_steps is not None and step_count > total_steps:
        raise InputError(
            f"Step {step_count:,} is past the schedule's end at {total_steps:,}. The schedule must "
            "define the learning rate of every step from 0, also for a run branched from another."
        )
    if isinstance(schedule, Schedule):
        return schedule(np.arange(step_count))
    return schedule[:step_count]


@contextmanager
def prefix_errors_with(run_name: str) -> Iterator[None]:
    """Prefix an `InputError` from the block with `run_name`, unless it already names the run."""
    try:
        yield
    except InputError as error:
        message = str(error)
        has_run_name = f" {run_name}." in message or message.startswith(f"{run_name} ")
        raise InputError(message if has_run_name else f"{run_name}: {message}") from None
