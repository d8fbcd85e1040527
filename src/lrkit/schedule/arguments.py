"""Validation of schedule arguments, with errors that name the argument."""

import math
from collections.abc import Iterable, Mapping, Set
from fractions import Fraction
from itertools import islice
from numbers import Integral, Real
from typing import Any

from lrkit.errors import ScheduleError, suggest_choice
from lrkit.schedule.curves import SHAPES, Slope
from lrkit.schedule.units import MAX_LENGTH, MAX_STEP, Length, RunLength, round_half_up

MAX_LIST_LENGTH = 10_000
#: The most deeply nested argument is the list of pairs that `points` takes.
_MAX_LIST_DEPTH = 2
_SHAPE_ALIASES = {"1-sqrt": "sqrt", "1-square": "square"}


def to_builtin(name: str, value: Any, depth: int = 0) -> Any:
    """Convert an argument to the built-in types that schedule text can represent.

    Args:
        name: The name of the argument, for error messages.
        value: A number, string or sequence, from Python, NumPy or a framework.
        depth: The number of sequences that enclose `value`.

    Returns:
        None, a bool, an int, a float, a string, or a list of these or of tuples of these.

    Raises:
        ScheduleError: `value` has another type, or is too large.
    """
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Integral):
        if abs(int(value)) > MAX_STEP:
            raise ScheduleError(f"{name} exceeds the limit of {MAX_LENGTH:.0e}.")
        return int(value)
    if isinstance(value, Real):
        return float(value)
    is_sequence = isinstance(value, Iterable) and not isinstance(value, Mapping | Set | bytes)
    if not is_sequence or depth >= _MAX_LIST_DEPTH:
        raise ScheduleError(
            f"{name} must be a number, a string or a list, got a {type(value).__name__}."
        )
    elements = [
        to_builtin(name, element, depth + 1) for element in islice(value, MAX_LIST_LENGTH + 1)
    ]
    if len(elements) > MAX_LIST_LENGTH:
        raise ScheduleError(f"{name} exceeds the limit of {MAX_LIST_LENGTH:,} entries.")
    return tuple(elements) if depth else elements


def validate_number(
    name: str, value: object, *, allow_zero: bool = False, maximum: float = math.inf
) -> float:
    """Validate a finite, positive number.

    Args:
        name: The name of the argument, for error messages.
        value: The argument, as a built-in type.
        allow_zero: Whether 0 is valid.
        maximum: The largest valid value.

    Returns:
        `value` as a float.

    Raises:
        ScheduleError: `value` is not a number, or is out of range.
    """
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ScheduleError(f"{name}={value!r:.60} is not a number. Pass an int or a float.")
    is_above_minimum = value >= 0 if allow_zero else value > 0
    if not (math.isfinite(value) and is_above_minimum and value <= maximum):
        valid_range = "of 0 or more" if allow_zero else "above 0"
        if maximum < math.inf:
            valid_range += f" and at most {maximum:g}"
        raise ScheduleError(f"{name}={value!r} must be a finite number {valid_range}.")
    return float(value)


def validate_count(name: str, value: object) -> int:
    """Return the argument `name` as a positive int, or raise a `ScheduleError`."""
    number = validate_number(name, value, maximum=MAX_LENGTH)
    if not number.is_integer():
        raise ScheduleError(f"{name}={value!r} must be an integer.")
    return int(number)


def validate_run_length(
    steps: object = None,
    epochs: object = None,
    steps_per_epoch: object = None,
    tokens_per_step: object = None,
) -> RunLength:
    """Validate the arguments of `Schedule.bind`, individually and against each other.

    Returns:
        The arguments as exact fractions, and any value that follows from them.

    Raises:
        ScheduleError: An argument is invalid, or contradicts the others.
    """
    run_length = RunLength(
        _parse_steps(steps),
        _parse_fraction("epochs", epochs),
        _parse_fraction("steps_per_epoch", steps_per_epoch),
        _parse_fraction("tokens_per_step", tokens_per_step),
    ).derive_missing_fields()
    if run_length.steps and run_length.epochs and run_length.steps_per_epoch:
        implied_steps = run_length.epochs * run_length.steps_per_epoch
        if abs(implied_steps - run_length.steps) >= 1:
            raise ScheduleError(
                f"`steps={steps}` contradicts `epochs={epochs}` and "
                f"`steps_per_epoch={steps_per_epoch}`, which imply "
                f"{round_half_up(implied_steps):,} steps. Pass two of the three."
            )
        if not 1 <= round_half_up(run_length.steps) <= MAX_LENGTH:
            raise ScheduleError(
                f"`epochs={epochs}` must equal from 1 to {MAX_LENGTH:.0e} steps, "
                f"got {round_half_up(run_length.steps):,}."
            )
    return run_length


def _parse_steps(steps: object) -> Fraction | None:
    steps = to_builtin("steps", steps)
    if steps is None:
        return None
    if isinstance(steps, str):
        length = Length.from_argument("steps", steps)
        if length.unit == "steps":
            return length.amount
    return Fraction(validate_count("steps", steps))


def _parse_fraction(name: str, value: object) -> Fraction | None:
    """Return the exact value of a number's decimal digits, so that 0.1 is 1/10."""
    value = to_builtin(name, value)
    if value is None:
        return None
    return Fraction(repr(validate_number(name, value, maximum=MAX_LENGTH)))


def resolve_lr(name: str, value: object, peak: float) -> float:
    """Resolve an argument such as `floor` to a learning rate from 0 to `peak`.

    Args:
        name: The name of the argument, for error messages.
        value: A learning rate, or a percentage of `peak` such as `"10%"`.
        peak: The peak learning rate.

    Raises:
        ScheduleError: `value` is neither, or is above `peak`.
    """
    if isinstance(value, str):
        if not value.strip().endswith("%"):
            raise ScheduleError(
                f'{name}={value!r:.60} must be a learning rate, or a percentage such as "10%".'
            )
        percentage = Length.from_argument(name, value, allow_zero=True).amount
        return float(Fraction(repr(peak)) * percentage / 100)
    lr = validate_number(name, value, allow_zero=True)
    if lr > peak:
        raise ScheduleError(
            f"{name}={value!r} is above the peak, {peak!r}. A number is an absolute learning rate: "
            'for a fraction of the peak, write a percentage such as "10%".'
        )
    return lr


def parse_shape(shape: object, *endpoint_lrs: float) -> Slope:
    """Return the curve that the argument `shape` names.

    Args:
        shape: The name of a shape.
        *endpoint_lrs: The learning rates that the curve must reach, if they are known.

    Raises:
        ScheduleError: The shape is unknown, or cannot reach one of `endpoint_lrs`.
    """
    name = _SHAPE_ALIASES.get(str(shape), str(shape))
    if name not in SHAPES:
        raise ScheduleError(f"shape={shape!r:.60} is unknown. {suggest_choice(name, SHAPES)}")
    if name == "exponential" and 0 in endpoint_lrs:
        raise ScheduleError('shape="exponential" never reaches 0. Pass a floor above 0.')
    return Slope(name)
