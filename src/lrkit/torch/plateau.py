"""Plateau detection, by the rule of `ReduceLROnPlateau`."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from lrkit.errors import ScheduleError
from lrkit.schedule.arguments import to_builtin, validate_number

#: A smaller decrease of the learning rate is ignored, as with `ReduceLROnPlateau`'s `eps`.
MIN_LR_DECREASE = 1e-8


class PlateauState(NamedTuple):
    """A summary of the metric values so far.

    Attributes:
        best_value: The best finite value, or None before the first.
        unimproved_count: The number of consecutive values that did not improve on it.
        rest_count: The number of values that are still ignored after a drop.
    """

    best_value: float | None = None
    unimproved_count: int = 0
    rest_count: int = 0


@dataclass(frozen=True, kw_only=True)
class Plateau:
    """Drops the learning rate after more than `patience` consecutive values without improvement.

    Args:
        factor: The factor that multiplies all later learning rates.
        patience: The number of values without improvement that are tolerated.
        mode: "min" if lower values of the metric are better, or "max".
        threshold: The fraction of the best value by which a new value must improve on it.
        rest: The number of values to ignore after a drop. PyTorch calls this `cooldown`.
        min_lr: The lower bound of the schedule's current learning rate after a drop.
        metric: The metric's name in Transformers ("eval_loss" by default) or Lightning
            ("val_loss" by default).

    Raises:
        ScheduleError: An argument is out of range.
    """

    factor: float = 0.1
    patience: int = 10
    mode: str = "min"
    threshold: float = 1e-4
    rest: int = 0
    min_lr: float = 0.0
    metric: str | None = None

    def __post_init__(self) -> None:
        for name in ("patience", "threshold", "rest", "min_lr"):
            validate_number(name, to_builtin(name, getattr(self, name)), allow_zero=True)
        factor = validate_number("factor", to_builtin("factor", self.factor), maximum=1)
        if factor == 1:
            raise ScheduleError("`factor=1` never lowers the learning rate. Pass a value below 1.")
        if self.mode not in ("min", "max"):
            raise ScheduleError(f'`mode` must be "min" or "max", got {self.mode!r:.60}.')

    def judge(self, record: PlateauState, value: float) -> tuple[PlateauState, bool]:
        """Evaluate a new value of the metric.

        Args:
            record: The state after the earlier values.
            value: The new value.

        Returns:
            The state after `value`, and whether to drop the learning rate now.
        """
        if self._is_improvement(value, record.best_value):
            best_value: float | None = value
            unimproved_count = 0
        else:
            best_value = record.best_value
            unimproved_count = record.unimproved_count + 1

        if record.rest_count:
            return PlateauState(best_value, rest_count=record.rest_count - 1), False
        if unimproved_count > self.patience:
            return PlateauState(best_value, rest_count=int(self.rest)), True
        return PlateauState(best_value, unimproved_count), False

    def factor_at(self, rate: float) -> float | None:
        """Return the factor of a drop from the learning rate `rate`, limited by `min_lr`.

        As in PyTorch, the result is None if the drop would be 1e-8 or less.
        """
        if not rate:
            return None
        factor = max(self.factor, self.min_lr / rate)
        return factor if rate * (1 - factor) > MIN_LR_DECREASE else None

    def _is_improvement(self, value: float, best_value: float | None) -> bool:
        if not math.isfinite(value):
            return False
        if best_value is None:
            return True
        improvement = best_value - value if self.mode == "min" else value - best_value
        return improvement > self.threshold * abs(best_value)


def validate_plateau(plateau: object) -> None:
    """Raise a `ScheduleError` unless the argument `plateau` is a `Plateau` or None."""
    if not isinstance(plateau, Plateau | None):
        raise ScheduleError(f"`plateau` must be an lrkit.torch.Plateau, got {plateau!r:.60}.")
