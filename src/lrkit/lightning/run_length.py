"""The number of steps that a Lightning trainer will run, from its settings."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

#: The run length where no warmup may fit into the real one, as in a `fast_dev_run`.
LONG_RUN_LENGTH = {"steps": 10**7, "steps_per_epoch": 10**3}
#: Lightning's value of `max_epochs` and `max_steps` for no limit.
NO_LIMIT = -1


class RunBounds(NamedTuple):
    """The `current_epoch` and `global_step` at which a schedule starts and the trainer stops."""

    start_epoch: int
    start_step: int
    end_epoch: float
    end_step: float


def get_run_bounds(trainer: Any, start_epoch: int, start_step: int) -> RunBounds:
    """Return the bounds of a schedule that starts at `start_epoch` and `start_step`."""
    end_epoch = math.inf if trainer.max_epochs in (None, NO_LIMIT) else trainer.max_epochs
    end_step = math.inf if trainer.max_steps == NO_LIMIT else trainer.max_steps
    return RunBounds(start_epoch, start_step, end_epoch, end_step)


def get_batch_count(trainer: Any) -> float:
    """Return the number of batches in the current epoch, or infinity if it is unknown."""
    if trainer.num_training_batches == math.inf and isinstance(trainer.limit_train_batches, int):
        return trainer.limit_train_batches
    return float(trainer.num_training_batches)


def compute_run_length(
    trainer: Any,
    bounds: RunBounds,
    batch_count: float,
    steps_per_epoch: float | None,
    *,
    is_manual: bool,
) -> dict[str, Any]:
    """Return the arguments of `Schedule.bind`, for one step of each optimizer per accumulation.

    Args:
        trainer: The trainer.
        bounds: The bounds of the schedule.
        batch_count: The number of batches per epoch, or infinity.
        steps_per_epoch: The user's value, which is used if `batch_count` is infinite or
            `is_manual` is true.
        is_manual: Whether the module uses manual optimization.

    Returns:
        `steps`, which is None if unknown or 0, and `steps_per_epoch` if it is known and constant.
    """
    if batch_count < math.inf and not (is_manual and steps_per_epoch):
        epoch_lengths = {
            first_epoch: math.ceil(batch_count / accumulation_steps)
            for first_epoch, accumulation_steps in _get_accumulation_schedule(trainer).items()
            if first_epoch < bounds.end_epoch
        }
        total_steps = _sum_epoch_lengths(epoch_lengths, bounds.start_epoch, bounds.end_epoch)
        distinct_lengths = set(epoch_lengths.values())
        steps_per_epoch = distinct_lengths.pop() if len(distinct_lengths) == 1 else None
    else:
        total_steps = (bounds.end_epoch - bounds.start_epoch) * (steps_per_epoch or math.inf)

    optimizer_count = len(trainer.optimizers) or 1  # `global_step` counts the steps of all
    total_steps = min(total_steps, (bounds.end_step - bounds.start_step) / optimizer_count)
    return create_run_length(total_steps, steps_per_epoch)


def create_run_length(total_steps: float, steps_per_epoch: float | None) -> dict[str, Any]:
    """Return the arguments of `Schedule.bind`. `steps` is None if it is 0 or infinite."""
    run_length: dict[str, Any] = {"steps": None}
    if 0 < total_steps < math.inf:
        run_length["steps"] = math.ceil(total_steps)
    if steps_per_epoch:
        run_length["steps_per_epoch"] = steps_per_epoch
    return run_length


def _get_accumulation_schedule(trainer: Any) -> Mapping[int, int]:
    """Return the number of batches per step, by the first epoch to which it applies."""
    for callback in trainer.callbacks:
        if hasattr(callback, "get_accumulate_grad_batches"):  # `GradientAccumulationScheduler`
            return dict(callback.scheduling)
    return {0: trainer.accumulate_grad_batches}


def _sum_epoch_lengths(
    epoch_lengths: Mapping[int, int], start_epoch: int, end_epoch: float
) -> float:
    """Sum the steps of a range of epochs. Each length applies from its key to the next key."""
    boundaries = [*sorted(epoch_lengths), end_epoch]
    total_steps = 0.0
    for index, first_epoch in enumerate(sorted(epoch_lengths)):
        epoch_count = max(boundaries[index + 1] - max(first_epoch, start_epoch), 0)
        total_steps += epoch_count * epoch_lengths[first_epoch]
    return total_steps
