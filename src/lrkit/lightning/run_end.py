"""The end of a trainer's run: after a cooldown, or before the end of a schedule."""

import itertools
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint, Timer

from lrkit.lightning._compat import get_last_saved_step
from lrkit.lightning.scheduler import LightningScheduler, get_schedulers
from lrkit.lightning.step_history import SKIP_ALLOWANCE
from lrkit.torch.trainer_reports import warn_on_skipped_steps, warn_on_truncation

#: A measured run may end short by this fraction and a few skipped steps, without a warning.
ESTIMATE_TOLERANCE_FRACTION = 0.1


class BranchCallback(Callback):  # type: ignore[misc]
    """Raises `max_steps` and `max_epochs` as far as a resumed cooldown needs."""

    def on_train_batch_end(self, trainer: Any, module: Any, *args: object) -> None:
        self._extend_limits(trainer, epoch_count=1)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._extend_limits(trainer, epoch_count=2)

    def _extend_limits(self, trainer: Any, epoch_count: int) -> None:
        for scheduler in get_schedulers(trainer):
            if scheduler.is_resumed_branch and not scheduler.is_cooled_down:
                scheduler.tracker.extend_limits(epoch_count)


class RunEndCallback(Callback):  # type: ignore[misc]
    """Saves a checkpoint at the end of a cooldown, and reports a schedule that has not ended."""

    def on_train_end(self, trainer: Any, module: Any) -> None:
        schedulers = get_schedulers(trainer)
        if any(scheduler.is_cooled_down for scheduler in schedulers):
            _save_final_checkpoint(trainer)
        for scheduler in schedulers:
            _report_early_end(trainer, scheduler)


def _save_final_checkpoint(trainer: Any) -> None:
    """Save beside the other checkpoints, unless they are disabled or one is of this step."""
    callbacks = [
        callback
        for callback in trainer.checkpoint_callbacks
        if isinstance(callback, ModelCheckpoint) and (callback.save_top_k or callback.save_last)
    ]
    if not callbacks or trainer.global_step in map(get_last_saved_step, callbacks):
        return
    callback = callbacks[0]
    for version in itertools.count():
        suffix = f"-v{version}" if version else ""
        file_name = f"cooldown-step={trainer.global_step}{suffix}{callback.FILE_EXTENSION}"
        path = f"{callback.dirpath}/{file_name}"  # `dirpath` may be a URL
        if not callback.file_exists(path, trainer):
            trainer.save_checkpoint(path, callback.save_weights_only)
            return


def _report_early_end(trainer: Any, scheduler: LightningScheduler) -> None:
    if trainer.should_stop:  # `EarlyStopping` or the user's code has ended the run on purpose
        if _is_out_of_time(trainer):
            warn_on_truncation(
                scheduler,
                "The trainer has reached `max_time`. Resume from a checkpoint to complete the "
                "schedule, or with `cooldown` to end it sooner.",
            )
        return

    tracker = scheduler.tracker
    total_steps = scheduler.schedule.timeline.stop
    if tracker.is_estimating:
        expected_steps = (1 - ESTIMATE_TOLERANCE_FRACTION) * total_steps - SKIP_ALLOWANCE
        attempted_steps = scheduler.last_epoch
    else:
        expected_steps = min(total_steps, tracker.list_run_lengths()[0]["steps"] or total_steps)
        attempted_steps = tracker.count_attempted_steps()
    if attempted_steps < expected_steps:
        warn_on_truncation(
            scheduler,
            "The run had fewer batches or optimizer steps than expected. Correct the dataset's "
            "length, or pass the number of steps as `steps` to configure(…).",
        )
    elif total_steps <= attempted_steps:
        warn_on_skipped_steps(scheduler, attempted_steps)


def _is_out_of_time(trainer: Any) -> bool:
    timers = [callback for callback in trainer.callbacks if isinstance(callback, Timer)]
    remaining_times = [timer.time_remaining() for timer in timers]
    return any(seconds is not None and seconds <= 0 for seconds in remaining_times)
