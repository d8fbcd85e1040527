"""The callbacks that `configure` adds to a trainer."""

from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    LearningRateFinder,
    StochasticWeightAveraging,
)

from lrkit.errors import ScheduleError
from lrkit.lightning.finetuning import DEFAULT_UNFREEZE_RATIO
from lrkit.lightning.lr_finder import FoundPeakCallback
from lrkit.lightning.run_end import BranchCallback, RunEndCallback
from lrkit.lightning.scheduler import LightningScheduler, get_schedulers
from lrkit.torch.trainer_reports import log_replaced_lr

DEFAULT_METRIC_NAME = "val_loss"


class RebindCallback(Callback):  # type: ignore[misc]
    """Binds the schedules again when training starts, and removes itself.

    Only then are all optimizers known, and the batch size that a `BatchSizeFinder` has chosen.
    """

    def __init__(self) -> None:
        self._schedulers: list[LightningScheduler] = []

    def add_scheduler(self, scheduler: LightningScheduler) -> None:
        """Check that the trainer has `scheduler` when training starts."""
        self._schedulers.append(scheduler)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self]
        if not _has_callback(trainer, StochasticWeightAveraging):  # it removes the scheduler
            self._check_schedulers_are_returned(trainer)
        for config in trainer.lr_scheduler_configs:
            # Lightning steps a scheduler that is returned without its dictionary once per epoch.
            if isinstance(config.scheduler, LightningScheduler):
                config.interval = "step"
                config.frequency = 1
        for scheduler in get_schedulers(trainer):
            scheduler.start_training()
            if scheduler.code_schedule.has_peak and trainer.is_global_zero:
                log_replaced_lr(scheduler)

    def _check_schedulers_are_returned(self, trainer: Any) -> None:
        scheduled_optimizers = [scheduler.optimizer for scheduler in get_schedulers(trainer)]
        for scheduler in self._schedulers:
            optimizer = scheduler.optimizer
            if optimizer in trainer.optimizers and optimizer not in scheduled_optimizers:
                raise ScheduleError(
                    f"configure_optimizers did not return the scheduler of {scheduler.schedule}, "
                    "so the trainer cannot step it. Return the whole result of configure(…)."
                )


class BatchStartCallback(Callback):  # type: ignore[misc]
    """Reports each batch to the schedulers that measure their run length."""

    def on_train_batch_start(self, trainer: Any, module: Any, batch: object, index: int) -> None:
        for scheduler in get_schedulers(trainer):
            scheduler.tracker.start_batch(index)


class SwaReleaseCallback(Callback):  # type: ignore[misc]
    """Runs after `StochasticWeightAveraging`, and releases the scheduler that it has replaced."""

    def __init__(self) -> None:
        self._schedulers: list[LightningScheduler] = []

    def add_scheduler(self, scheduler: LightningScheduler) -> None:
        """Release `scheduler` once the trainer no longer has it."""
        self._schedulers.append(scheduler)

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        self._release_schedulers(trainer)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._release_schedulers(trainer)

    def _release_schedulers(self, trainer: Any) -> None:
        active_schedulers = get_schedulers(trainer)
        for scheduler in self._schedulers:
            if scheduler not in active_schedulers:
                scheduler.release_optimizers()
        self._schedulers = active_schedulers


class BatchEndStepCallback(Callback):  # type: ignore[misc]
    """Steps each scheduler of several optimizers, after a batch in which any of them stepped."""

    def on_train_batch_end(self, trainer: Any, module: Any, *args: object) -> None:
        for scheduler in get_schedulers(trainer):
            if len(scheduler.optimizers) > 1:
                scheduler.step()


class FinetuningScaleCallback(Callback):  # type: ignore[misc]
    """Runs after a finetuning callback, which cannot set a group's `lr_scale`."""

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        unfreeze_ratios = [DEFAULT_UNFREEZE_RATIO]
        for callback in trainer.callbacks:
            if getattr(callback, "backbone_initial_ratio_lr", None):
                unfreeze_ratios.append(callback.backbone_initial_ratio_lr)
        for scheduler in get_schedulers(trainer):
            scheduler.adopt_finetuning_lrs(unfreeze_ratios)


class PlateauCallback(Callback):  # type: ignore[misc]
    """Reports the metric to each scheduler after validation or, without any, after each epoch."""

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._report_metrics(trainer)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        if not trainer.enable_validation:
            self._report_metrics(trainer)

    def _report_metrics(self, trainer: Any) -> None:
        metrics = trainer.callback_metrics
        for scheduler in get_schedulers(trainer):
            if scheduler.plateau is None:
                continue
            metric_name = scheduler.plateau.metric or DEFAULT_METRIC_NAME
            if metric_name not in metrics:
                raise ScheduleError(
                    f"The metric {metric_name!r} was not logged. Set the `metric` of Plateau to "
                    f"one of {list(metrics)}."
                )
            # With their local values, the processes would drop at different steps.
            device = trainer.strategy.root_device
            local_value = metrics[metric_name].to(device, torch.float32, copy=True)
            scheduler.observe_once(trainer.strategy.reduce(local_value))


def add_required_callbacks(trainer: Any, scheduler: LightningScheduler) -> None:
    """Add the callbacks that `scheduler` needs, and no others: each one slows down every step."""
    # These are inserted before the callbacks that save checkpoints.
    leading_classes = {
        PlateauCallback: scheduler.plateau is not None,
        BatchEndStepCallback: len(scheduler.optimizers) > 1,
        BatchStartCallback: scheduler.tracker.is_measuring,
        RebindCallback: not trainer.fast_dev_run,
    }
    for callback_class, is_required in leading_classes.items():
        if is_required and not _has_callback(trainer, callback_class):
            trainer.callbacks.insert(0, callback_class())

    trailing_classes = {
        FinetuningScaleCallback: _has_callback(trainer, BaseFinetuning),
        FoundPeakCallback: _has_callback(trainer, LearningRateFinder),
        SwaReleaseCallback: _has_callback(trainer, StochasticWeightAveraging),
        BranchCallback: bool(trainer.ckpt_path) and scheduler.has_cooldown_in_code,
        RunEndCallback: not trainer.fast_dev_run,
    }
    for callback_class, is_required in trailing_classes.items():
        if is_required and not _has_callback(trainer, callback_class):
            trainer.callbacks.append(callback_class())
    for callback in trainer.callbacks:
        if isinstance(callback, RebindCallback | SwaReleaseCallback):
            callback.add_scheduler(scheduler)


def _has_callback(trainer: Any, callback_class: type) -> bool:
    return any(isinstance(callback, callback_class) for callback in trainer.callbacks)
