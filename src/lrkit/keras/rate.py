"""A schedule as the learning rate of a Keras optimizer.

Saved Keras models refer to `LearningRate` by the path of this module.
"""

from typing import Any, Self

import keras
import numpy as np

from lrkit.errors import ScheduleError
from lrkit.keras._compat import CounterOwnerFinder, get_lr_object
from lrkit.keras.backend import disable_source_conversion, is_traced
from lrkit.keras.optimizers import get_accumulation_steps, list_inner_optimizers
from lrkit.schedule import Schedule, ScheduleLike, binding, compiled, parse


@keras.saving.register_keras_serializable(package="lrkit")
class LearningRate(keras.optimizers.schedules.LearningRateSchedule):  # type: ignore[misc]
    """A schedule to pass as an optimizer's `learning_rate`. It counts steps, not batches.

    Args:
        schedule: A schedule, its text, or a configuration mapping.
        peak: The peak learning rate, which is required if and only if `schedule` omits it.
        **run_length: The arguments of `Schedule.bind`: `steps`, `epochs`, `steps_per_epoch` and
            `tokens_per_step`.

    Attributes:
        schedule: The bound schedule.

    Raises:
        ScheduleError: The peak or a length is missing, or the total does not fit in int32.
    """

    def __init__(
        self, schedule: ScheduleLike, *, peak: float | None = None, **run_length: Any
    ) -> None:
        schedule = binding.bind_to_run(compiled.apply_peak_argument(schedule, peak), **run_length)
        self._initialize_state(schedule, base_lr=None if peak is None else float(peak))

    @disable_source_conversion
    def __call__(self, step: Any) -> Any:
        accumulation_steps = self._get_batches_per_step(step)
        step_count = step.value if isinstance(step, keras.Variable) else step
        dtype = _get_lr_dtype()
        if not is_traced(step_count):
            step_count = (
                step_count.tolist()
                if hasattr(step_count, "tolist")
                else np.asarray(step_count).tolist()
            )
        if accumulation_steps > 1:
            step_count = step_count // accumulation_steps
        if is_traced(step_count):
            is_integer = keras.backend.is_int_dtype(step_count.dtype)
            evaluator = compiled.TracedEvaluator(keras.ops, keras.ops.cast, dtype, is_integer)
            return evaluator.compute_lrs(self.schedule, step_count)
        self.check_overrun(step_count)
        return keras.ops.convert_to_tensor(
            compiled.evaluate_concrete(self.schedule, step_count), dtype
        )

    def check_overrun(self, step: object) -> None:
        """Emit a warning the first time that `step` is past the schedule's total."""
        self._overrun_monitor.check_step(self.schedule, step)

    def get_config(self) -> dict[str, Any]:
        """Return the configuration that Keras saves with the optimizer.

        `base_lr` is the `peak` argument, or the learning rate that `ScheduleCallback` replaced. It
        is the peak of a later schedule that omits one, and is absent if it is unknown.
        """
        config: dict[str, Any] = {"schedule": str(self.schedule)}
        if self._base_lr is not None:
            config["base_lr"] = self._base_lr
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Restore a saved schedule, without repeating the warnings from its construction."""
        learning_rate = cls.__new__(cls)
        learning_rate._initialize_state(parse(config["schedule"]), config.get("base_lr"))
        return learning_rate

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_config, (self.get_config(),)

    def _initialize_state(self, schedule: Schedule, base_lr: float | None) -> None:
        compiled.check_count_overflow(schedule)
        self.schedule = schedule
        self._base_lr = base_lr
        self._overrun_monitor = binding.OverrunMonitor()
        self._owner_finder = CounterOwnerFinder()

    def _get_batches_per_step(self, counter: Any) -> int:
        """Return the calling optimizer's accumulation steps, or 1 for a direct call."""
        optimizer = self._owner_finder.find_optimizer(counter)
        if optimizer is None:
            return 1
        accumulation_steps = get_accumulation_steps(optimizer)
        compiled.check_count_overflow(self.schedule, accumulation_steps)
        return accumulation_steps


def find_learning_rates(optimizer: Any) -> list[tuple[Any, LearningRate]]:
    """Return each optimizer within `optimizer` that has a `LearningRate`, and that object."""
    return [
        (inner_optimizer, get_lr_object(inner_optimizer))
        for inner_optimizer in list_inner_optimizers(optimizer)
        if isinstance(get_lr_object(inner_optimizer), LearningRate)
    ]


def get_learning_rate(optimizer: Any) -> LearningRate | None:
    """Return the `LearningRate` of an optimizer that wraps no other, or None if it has a number.

    Raises:
        ScheduleError: The optimizer has another kind of schedule.
    """
    lr_object = get_lr_object(optimizer)
    if isinstance(lr_object, LearningRate):
        return lr_object
    if callable(lr_object):
        raise ScheduleError(
            f"The optimizer has a second scheduler, a {type(lr_object).__name__}. Pass a float "
            "or an lrkit.keras.LearningRate as its `learning_rate`."
        )
    return None


def get_schedule(optimizer: Any) -> Schedule:
    """Return the schedule of the first `LearningRate` in `optimizer`, or raise a ScheduleError."""
    learning_rates = find_learning_rates(optimizer)
    if not learning_rates:
        raise ScheduleError(
            "The optimizer has no schedule. Pass lrkit.keras.LearningRate(schedule, …) as its "
            "`learning_rate`, or put lrkit.keras.ScheduleCallback(schedule) first in `callbacks`."
        )
    _, learning_rate = learning_rates[0]
    return learning_rate.schedule


def get_base_lr(optimizer: Any) -> float:
    """Return the learning rate with which an optimizer was created, even if it now has a schedule.

    For an optimizer that was created with a `LearningRate`, that is the peak.
    """
    learning_rate = get_learning_rate(optimizer)
    if learning_rate is None:
        # The shortest decimal digits turn the float32 0.10000000149 back into 0.1.
        return float(str(keras.ops.convert_to_numpy(optimizer.learning_rate)))
    return float(learning_rate.get_config().get("base_lr") or learning_rate.schedule.peak)


def _get_lr_dtype() -> str:
    model_dtypes = (keras.config.floatx(), keras.config.dtype_policy().variable_dtype)
    return "float64" if "float64" in model_dtypes else "float32"
