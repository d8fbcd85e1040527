"""Resuming a schedule from the kinds of checkpoint that a `Trainer` accepts."""

import math
from typing import Any

from torch.optim import Optimizer

from lrkit.errors import ScheduleError, emit_warning
from lrkit.transformers.scheduler import STATE_KEY, TrainerScheduler

#: A logged learning rate may differ by this fraction of the peak, as skipped steps shift the log.
LOG_TOLERANCE_FRACTION = 0.05


def restore_scheduler(
    scheduler: TrainerScheduler, loaded_state: dict[str, Any], trainer_state: Any
) -> None:
    """Continue `scheduler` from the checkpoint that the trainer has loaded, if any.

    Args:
        scheduler: The new scheduler.
        loaded_state: The state of the trainer's own scheduler. With `save_only_model`, or without
            `scheduler.pt` or `optimizer.pt`, the trainer has loaded nothing into it.
        trainer_state: The trainer's `TrainerState`.
    """
    if "lrkit" in loaded_state or loaded_state["last_epoch"] > 0:
        scheduler.load_state_dict(loaded_state)
    elif STATE_KEY in trainer_state.stateful_callbacks:
        scheduler.load_state_dict(trainer_state.stateful_callbacks[STATE_KEY])
    elif trainer_state.global_step:
        scheduler.seek(trainer_state.global_step)
        _check_logged_lr(scheduler, trainer_state.log_history)


def migrate_group_peaks(optimizer: Optimizer, args: Any, loaded_state: dict[str, Any]) -> None:
    """Make `args.learning_rate` the peak of the groups that a format-1 checkpoint has restored.

    Their "initial_lr" is the `learning_rate` of a run whose schedule stated another peak.
    """
    if loaded_state.get("lrkit") != 1 or optimizer.defaults.get("lr") != args.learning_rate:
        return
    saved_lr = optimizer.param_groups[0]["initial_lr"]
    for group in optimizer.param_groups:
        if group["initial_lr"] == saved_lr:
            group["initial_lr"] = args.learning_rate


def _check_logged_lr(scheduler: TrainerScheduler, log_history: list[dict[str, Any]]) -> None:
    """Check a schedule that continues a checkpoint without a scheduler's state against its log.

    Raises:
        ScheduleError: A cooldown starts from a learning rate that depends on the run length, and
            the log does not confirm it.
    """
    schedule = scheduler.schedule
    rows = [row for row in log_history if "learning_rate" in row and row["step"]]
    is_confirmed = False
    if rows:
        step = rows[-1]["step"]
        logged_lr = rows[-1]["learning_rate"]
        group_peak = scheduler.base_lrs[0]  # the trainer logs the first group
        expected_lr = schedule(min(step - 1, schedule.timeline.stop)) * group_peak / schedule.peak
        if math.isclose(logged_lr, expected_lr, abs_tol=LOG_TOLERANCE_FRACTION * group_peak):
            is_confirmed = step == scheduler.last_epoch
        else:
            emit_warning(
                f"The checkpoint has no scheduler state, and logs the learning rate "
                f"{logged_lr:.3g} at step {step}, where {schedule} has {expected_lr:.3g}. Training "
                "continues with `schedule`."
            )
    if scheduler.is_branch and not is_confirmed and scheduler.is_lr_length_dependent():
        raise ScheduleError(
            f"The checkpoint has no scheduler state, and the learning rate of {schedule} at step "
            f"{scheduler.last_epoch} depends on the length of the run that saved it. Write that "
            "length in the schedule, as `total`."
        )
