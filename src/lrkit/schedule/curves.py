"""The closed-form curves that a phase can follow.

A formula takes the `elapsed_steps` and `remaining_steps` of a phase. With the progress
p = elapsed_steps / (elapsed_steps + remaining_steps), it computes 1 − p from `remaining_steps` and
never by subtraction. That keeps full precision at both ends, even in float32: (1 + cos πp)/2 is
21% off near the end of a long decay there, while the equivalent sin²(π(1 − p)/2) is not.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from lrkit.schedule.ops import ArrayOps, Value

#: Maps `(elapsed_steps, remaining_steps)` to a learning rate.
type Formula = Callable[[Value, Value], Value]

_HALF_PI = math.pi / 2


def _build_linear_decay(xp: ArrayOps, high_lr: Value, low_lr: Value) -> Formula:
    amplitude = high_lr - low_lr
    return lambda elapsed_steps, remaining_steps: (
        low_lr + amplitude * (remaining_steps / (elapsed_steps + remaining_steps))
    )


def _build_cosine_decay(xp: ArrayOps, high_lr: Value, low_lr: Value) -> Formula:
    amplitude = high_lr - low_lr
    sin = xp.sin

    def compute_lr(elapsed_steps: Value, remaining_steps: Value) -> Value:
        sine = sin(remaining_steps / (elapsed_steps + remaining_steps) * _HALF_PI)
        return low_lr + amplitude * (sine * sine)

    return compute_lr


def _build_sqrt_decay(xp: ArrayOps, high_lr: Value, low_lr: Value) -> Formula:
    """Build 1 − √p, as (1 − p)/(1 + √p)."""
    amplitude = high_lr - low_lr

    def compute_lr(elapsed_steps: Value, remaining_steps: Value) -> Value:
        length = elapsed_steps + remaining_steps
        return low_lr + amplitude * (
            remaining_steps / length / (1 + xp.sqrt(elapsed_steps / length))
        )

    return compute_lr


def _build_square_decay(xp: ArrayOps, high_lr: Value, low_lr: Value) -> Formula:
    """Build 1 − p², as (1 − p)(1 + p)."""
    amplitude = high_lr - low_lr

    def compute_lr(elapsed_steps: Value, remaining_steps: Value) -> Value:
        length = elapsed_steps + remaining_steps
        return low_lr + amplitude * (remaining_steps / length * (1 + elapsed_steps / length))

    return compute_lr


def _build_geometric_decay(xp: ArrayOps, high_lr: Value, low_lr: Value) -> Formula:
    def compute_lr(elapsed_steps: Value, remaining_steps: Value) -> Value:
        return xp.maximum(
            low_lr,
            low_lr
            * xp.power(high_lr / low_lr, remaining_steps / (elapsed_steps + remaining_steps)),
        )

    return compute_lr


def _build_polynomial_decay(xp: ArrayOps, high_lr: Value, low_lr: Value, power: float) -> Formula:
    amplitude = high_lr - low_lr

    def compute_lr(elapsed_steps: Value, remaining_steps: Value) -> Value:
        return low_lr + amplitude * xp.power(
            remaining_steps / (elapsed_steps + remaining_steps), power
        )

    return compute_lr


#: The values of the `shape` argument. Each builds a decay formula from `high_lr` to `low_lr`.
SHAPES: dict[str, Callable[[ArrayOps, Value, Value], Formula]] = {
    "linear": _build_linear_decay,
    "cosine": _build_cosine_decay,
    "sqrt": _build_sqrt_decay,
    "square": _build_square_decay,
    "exponential": _build_geometric_decay,
}


class Curve(Protocol):
    """The shape of a phase, independent of its position and its learning rates."""

    @property
    def name(self) -> str:
        """The name that `Schedule.phases` reports."""

    def build_formula(self, xp: ArrayOps, start_lr: Value, end_lr: Value) -> Formula:
        """Return the formula of a phase that goes from `start_lr` toward `end_lr`."""


@dataclass(frozen=True)
class Constant:
    """The curve that stays at `start_lr`."""

    name = "constant"

    def build_formula(self, xp: ArrayOps, start_lr: Value, end_lr: Value) -> Formula:
        return lambda elapsed_steps, remaining_steps: start_lr


@dataclass(frozen=True)
class Slope:
    """A monotonic curve that reaches `end_lr` at the end of its phase.

    Attributes:
        name: A key of `SHAPES`, or `"polynomial"`.
        power: The exponent of a polynomial.
        is_increasing: Whether the curve is the decay reversed in time.
    """

    name: str
    power: float = 1.0
    is_increasing: bool = False

    def orient_between(self, start_lr: float, end_lr: float) -> Curve:
        """Return this shape in the direction from `start_lr` to `end_lr`."""
        if start_lr == end_lr:
            return CONSTANT
        return self if (end_lr > start_lr) == self.is_increasing else self._reversed_slope

    def build_formula(self, xp: ArrayOps, start_lr: Value, end_lr: Value) -> Formula:
        if not self.is_increasing:
            return self._build_decay(xp, start_lr, end_lr)
        decay = self._build_decay(xp, end_lr, start_lr)
        return lambda elapsed_steps, remaining_steps: decay(remaining_steps, elapsed_steps)

    @cached_property
    def _reversed_slope(self) -> "Slope":
        return Slope(self.name, self.power, not self.is_increasing)

    def _build_decay(self, xp: ArrayOps, high_lr: Value, low_lr: Value) -> Formula:
        if self.name == "polynomial":
            decay = _build_polynomial_decay(xp, high_lr, low_lr, self.power)
        else:
            decay = SHAPES[self.name](xp, high_lr, low_lr)
        are_scalars = isinstance(high_lr, float) and isinstance(low_lr, float)
        if are_scalars and self.name != "exponential" and low_lr + (high_lr - low_lr) == high_lr:
            return decay

        # Rounding can change the last digit of the first value, which must equal `high_lr` exactly.
        def compute_clamped_lr(elapsed_steps: Value, remaining_steps: Value) -> Value:
            return xp.where(
                elapsed_steps == 0,
                high_lr,
                xp.minimum(high_lr, decay(elapsed_steps, remaining_steps)),
            )

        return compute_clamped_lr


@dataclass(frozen=True)
class ExponentialDecay:
    """The curve max(end_lr, start_lr·factor^(elapsed_steps/interval))."""

    factor: float
    interval: float
    name = "exponential"

    def build_formula(self, xp: ArrayOps, start_lr: Value, end_lr: Value) -> Formula:
        def compute_lr(elapsed_steps: Value, remaining_steps: Value) -> Value:
            return xp.maximum(
                end_lr, start_lr * xp.power(self.factor, elapsed_steps / self.interval)
            )

        return compute_lr


@dataclass(frozen=True)
class InverseSqrtDecay:
    """The curve max(end_lr, start_lr·√(warmup_steps/t)), for a phase that follows the warmup."""

    warmup_steps: int
    name = "inverse sqrt"

    def build_formula(self, xp: ArrayOps, start_lr: Value, end_lr: Value) -> Formula:
        warmup_steps = float(self.warmup_steps)

        def compute_lr(elapsed_steps: Value, remaining_steps: Value) -> Value:
            return xp.maximum(
                end_lr, start_lr * xp.sqrt(warmup_steps / (warmup_steps + elapsed_steps))
            )

        return compute_lr


CONSTANT = Constant()
LINEAR = Slope("linear")
LINEAR_INCREASE = Slope("linear", is_increasing=True)
COSINE = Slope("cosine")
