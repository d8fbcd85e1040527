"""The Optax adapter."""

from typing import Any

import numpy as np

from lrkit.errors import require_extra
from lrkit.schedule import Schedule, ScheduleLike, binding, compiled

with require_extra("optax"):
    import jax

__all__ = ["OptaxSchedule", "schedule"]


def schedule(
    schedule: ScheduleLike, *, peak: float | None = None, **run_length: Any
) -> "OptaxSchedule":
    """Convert a schedule to the function that Optax takes as a `learning_rate`.

    Args:
        schedule: A schedule, its text, or a configuration mapping.
        peak: The peak learning rate, which is required if and only if `schedule` omits it.
        **run_length: The arguments of `Schedule.bind`: `steps`, `epochs`, `steps_per_epoch` and
            `tokens_per_step`.

    Returns:
        A function from the step count to the learning rate. Its `schedule` is the bound schedule.

    Raises:
        ScheduleError: The peak or a length is missing, or the total does not fit in int32.
    """
    bound_schedule = binding.bind_to_run(compiled.apply_peak_argument(schedule, peak), **run_length)
    compiled.check_count_overflow(bound_schedule)
    return OptaxSchedule(bound_schedule)


class OptaxSchedule:
    """Maps a step count, traced or not, to the learning rate. Past the total it is constant.

    Attributes:
        schedule: The bound schedule.
        call_count: The number of calls, traced or not.
        trace_count: The number of calls with a traced count.
    """

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.call_count = 0
        self.trace_count = 0
        self._overrun_monitor = binding.OverrunMonitor()

    def __call__(self, count: Any) -> Any:
        self.call_count += 1
        dtype = "float64" if jax.config.jax_enable_x64 else "float32"
        if not isinstance(count, jax.core.Tracer):
            step = np.asarray(count).tolist()
            self._overrun_monitor.check_step(self.schedule, step)
            return jax.device_put(np.array(compiled.evaluate_concrete(self.schedule, step), dtype))
        self.trace_count += 1
        is_integer = np.issubdtype(count.dtype, np.integer)
        evaluator = compiled.TracedEvaluator(jax.numpy, jax.numpy.astype, dtype, is_integer)
        return evaluator.compute_lrs(self.schedule, count)

    def __repr__(self) -> str:
        return f"lrkit.optax.schedule({self.schedule})"
