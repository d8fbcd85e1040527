"""Any function from the step to the learning rate, such as an Optax schedule."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lrkit.converters.interface import ConversionOptions, SampledSchedule, get_sample_count
from lrkit.converters.samples import FLOAT32_PRECISION, FLOAT64_PRECISION, LrSamples
from lrkit.errors import ScheduleError


def is_supported(source: Any) -> bool:
    return callable(source)


def sample_schedule(function: Any, options: ConversionOptions) -> SampledSchedule:
    """Sample `function` over the length of the run, which `options` must specify."""
    name = getattr(function, "__name__", type(function).__name__)
    step_count = get_sample_count(name, options.get_total_steps())
    samples = sample_function(
        name,
        step_count,
        evaluate_all_steps=lambda: np.asarray(function(np.arange(step_count))),
        evaluate_step=lambda step: np.asarray(function(step)),
    )
    return SampledSchedule(name, samples)


def sample_function(
    name: str,
    step_count: int,
    evaluate_all_steps: Callable[[], NDArray[Any]],
    evaluate_step: Callable[[int], NDArray[Any]],
) -> LrSamples:
    """Evaluate a function in one vectorized call if it supports that, and otherwise step by step.

    Args:
        name: The name of the function, for error messages.
        step_count: The number of steps to evaluate.
        evaluate_all_steps: Returns the learning rates of all steps, or fails in any way.
        evaluate_step: Returns the learning rate of one step.

    Returns:
        The samples, with the precision of the dtype that the function returns.

    Raises:
        ScheduleError: The function does not return a valid learning rate for some step.
    """
    lrs = None
    with suppress(Exception), np.errstate(all="ignore"):
        lrs = evaluate_all_steps()
    if lrs is None or lrs.shape != (step_count,):
        lrs = _evaluate_step_by_step(name, step_count, evaluate_step)
    is_low_precision = lrs.dtype.kind == "f" and lrs.itemsize < np.dtype(np.float64).itemsize
    precision = FLOAT32_PRECISION if is_low_precision else FLOAT64_PRECISION
    return LrSamples.from_values(name, lrs, precision)


def _evaluate_step_by_step(
    name: str, step_count: int, evaluate_step: Callable[[int], NDArray[Any]]
) -> NDArray[Any]:
    lrs = []
    for step in range(step_count):
        try:
            lrs.append(evaluate_step(step).reshape(()))
        except (ArithmeticError, ValueError, TypeError, LookupError, AssertionError) as error:
            raise ScheduleError(
                f"{name} returns no learning rate for step {step:,} ({error}). It must take only "
                "the step, and return one number."
            ) from error
    return np.array(lrs)
