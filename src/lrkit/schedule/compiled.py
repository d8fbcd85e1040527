"""Evaluation of a schedule in a framework's compiled graph, where the step is a traced int32."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lrkit.errors import ScheduleError
from lrkit.schedule.ops import ArrayOps, Value
from lrkit.schedule.parsing import parse
from lrkit.schedule.schedule import Schedule, ScheduleLike

MAX_INT32 = 2**31 - 1


def apply_peak_argument(schedule: ScheduleLike, peak: float | None) -> Schedule:
    """Parse the schedule of an adapter that has no optimizer from which to read a missing peak.

    Args:
        schedule: Anything that `parse` accepts.
        peak: The adapter's `peak` argument.

    Returns:
        A schedule with a peak.

    Raises:
        ScheduleError: Neither argument has a peak, or both have one.
    """
    schedule = parse(schedule)
    if peak is None:
        if not schedule.has_peak:
            raise ScheduleError(
                f"{schedule!s:.200} has no peak, and this adapter has no optimizer from which to "
                "read one. Pass the learning rate as `peak`."
            )
        return schedule
    if schedule.has_peak:
        raise ScheduleError(
            f"`peak={peak}` conflicts with {schedule!s:.200}, which already has a peak. Omit one "
            "of the two, or use schedule.replace(peak=…)."
        )
    return schedule.fill_peak(peak)


def check_count_overflow(schedule: Schedule, counts_per_step: int = 1) -> None:
    """Raise a `ScheduleError` if an int32 counter cannot reach the end of `schedule`.

    Args:
        schedule: A bound schedule.
        counts_per_step: The amount by which the counter increases in one step.
    """
    if (schedule.total or 0) * counts_per_step > MAX_INT32:
        raise ScheduleError(
            f"The total of {schedule!s:.200} is {schedule.total:,} steps, but the framework's "
            f"int32 counter overflows after {MAX_INT32 // counts_per_step:,}. Pass a lower total."
        )


def evaluate_concrete(schedule: Schedule, steps: Any) -> Any:
    """Evaluate a Python number or a list of them. Steps past the end get the end value."""
    stop = schedule.timeline.stop
    return schedule(np.minimum(steps, stop) if isinstance(steps, list) else min(steps, stop))


@dataclass(frozen=True)
class TracedEvaluator:
    """Evaluates the formulas of a schedule on the traced tensors of one framework.

    Attributes:
        namespace: A module with NumPy's functions: `jax.numpy` or `keras.ops`.
        cast: Converts a tensor to a dtype.
        lr_dtype: The dtype of the learning rates.
        is_integer: Whether the steps are integers, as opposed to fractional steps.
    """

    namespace: Any
    cast: Callable[[Value, str], Value]
    lr_dtype: str
    is_integer: bool

    def compute_lrs(self, schedule: Schedule, steps: Value) -> Value:
        """Return a tensor of the shape of `steps`. Steps past the end get the end value."""
        ops = ArrayOps(
            to_float=lambda values: self.cast(values, self.lr_dtype),
            sin=self.namespace.sin,
            sqrt=self.namespace.sqrt,
            power=self._compute_power,
            minimum=self._convert_operands_of(self.namespace.minimum),
            maximum=self._convert_operands_of(self.namespace.maximum),
            where=self._convert_operands_of(self.namespace.where),
            take=self._take_entries,
            bisect_right=self._search_sorted,
            max_int=MAX_INT32,
        )
        steps = self.cast(steps, self._step_dtype)
        lrs = schedule.timeline.compute_lrs(ops, steps, min_step=0, max_step=MAX_INT32)
        if isinstance(lrs, float):
            return self.namespace.full_like(steps, lrs, dtype=self.lr_dtype)
        return lrs

    @property
    def _step_dtype(self) -> str:
        return "int32" if self.is_integer else self.lr_dtype

    def _convert_number(self, value: Value) -> Value:
        """Cast a Python number to an explicit dtype. Keras would otherwise round it to float32."""
        if isinstance(value, int):
            return np.array(value, self._step_dtype)
        return np.array(value, self.lr_dtype) if isinstance(value, float) else value

    def _convert_operands_of(self, function: Callable[..., Value]) -> Callable[..., Value]:
        return lambda *operands: function(*map(self._convert_number, operands))

    def _compute_power(self, base: Value, exponent: Value) -> Value:
        if isinstance(base, float):  # float32 would round a base near 1, but not its logarithm
            return self.namespace.exp(exponent * math.log(base))
        return self.namespace.power(base, self._convert_number(exponent))

    def _take_entries(self, table: Sequence[float], index: Value) -> Value:
        dtype = self._step_dtype if isinstance(table[0], int) else self.lr_dtype
        return self.namespace.take(np.array(table, dtype), self.cast(index, "int32"))

    def _search_sorted(self, table: Sequence[int], steps: Value) -> Value:
        counts = self.namespace.searchsorted(np.array(table, self._step_dtype), steps, side="right")
        return self.cast(counts, self._step_dtype)
