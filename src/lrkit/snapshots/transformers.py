"""Snapshots that are saved by a callback of the Transformers `Trainer`."""

import math
from functools import partial
from os import PathLike
from typing import Any

from transformers import TrainerCallback

from lrkit.errors import InputError
from lrkit.schedule.arguments import validate_run_length
from lrkit.snapshots.store import FixedScheduleSource
from lrkit.snapshots.trainer_preview import PreviewSnapshots
from lrkit.torch import Scheduler
from lrkit.transformers.evaluation import evaluate_without_callbacks, log_metrics
from lrkit.transformers.run_length import compute_run_length


class TransformersSnapshots(PreviewSnapshots, TrainerCallback):  # type: ignore[misc]
    """`Snapshots` as a callback, which saves at the cycle ends of a `ScheduleCallback`'s schedule.

    It also stores the weights with which training ends.

    Args:
        folder: The snapshot directory.
        every: A length at each multiple of which a snapshot is saved. With it, the trainer needs no
            `ScheduleCallback`, and the steps are then its `global_step`.
        keep: The number of latest snapshots to retain. By default, no snapshot is deleted.
        preview: Whether to evaluate the mean of the latest snapshots, and the raw weights, at each
            snapshot of a constant phase. The metrics are logged with the prefixes `preview_mean_`
            and `preview_raw_`, and the run does not change.
        preview_last: The maximum number of snapshots in the mean, by default 10.
        trainer: The `Trainer`, which `preview` requires and a callback does not otherwise receive.
    """

    def __init__(
        self,
        folder: str | PathLike[str],
        *,
        every: int | str | None = None,
        keep: int | None = None,
        preview: bool = False,
        preview_last: int | None = None,
        trainer: Any = None,
    ) -> None:
        super().__init__(folder, every=every, keep=keep, preview=preview, preview_last=preview_last)
        if preview and trainer is None:
            raise InputError(
                "`preview=True` requires `trainer`: "
                "trainer.add_callback(TransformersSnapshots(…, preview=True, trainer=trainer))."
            )
        self._trainer = trainer
        self._is_training = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._is_training = False

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # `ScheduleCallback` installs its scheduler in `on_train_begin`, which may come after ours.
        if self._is_training:
            return
        lr_scheduler = kwargs["lr_scheduler"]
        scheduler = getattr(lr_scheduler, "scheduler", lr_scheduler)  # Accelerate may wrap it
        self._scheduler = scheduler if isinstance(scheduler, Scheduler) else None
        if self._scheduler is None and self._every is None:
            raise InputError(
                "TransformersSnapshots requires `every` or an lrkit schedule. Add "
                "lrkit.transformers.ScheduleCallback(…) to the callbacks."
            )
        self._adopt_optimizers([kwargs["optimizer"]])
        self.follow(
            self._scheduler or FixedScheduleSource(None),
            kwargs["model"],
            self._count_steps(state),
            validate_run_length(**compute_run_length(args, state, kwargs["train_dataloader"])),
        )
        has_evaluation_data = getattr(self._trainer, "eval_dataset", None) is not None
        self._check_preview(kwargs["model"], has_evaluation_data=has_evaluation_data)
        self._is_training = True

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        step = self._count_steps(state)
        self.advance_to_step(kwargs["model"], step)
        if self._should_preview(step):
            evaluate_model = partial(evaluate_without_callbacks, self._trainer)
            metrics = self._evaluate_preview(kwargs["model"], step, evaluate_model)
            if metrics:
                log_metrics(self._trainer, metrics)
        if control.should_save:  # a run that resumes from the checkpoint cannot save these weights
            self.wait_for_write()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_training_stop or math.ceil(state.epoch) >= state.num_train_epochs:
            self._save_last_weights(state, kwargs["model"])
        elif control.should_save:
            self.wait_for_write()

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_training_stop:
            self._save_last_weights(state, kwargs["model"])

    on_save = on_evaluate  # it follows the `on_evaluate` of a later callback that stops early

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # With `load_best_model_at_end`, the model no longer has the weights of the last step.
        if not (args.load_best_model_at_end and state.best_model_checkpoint):
            self._save_last_weights(state, kwargs["model"])
        self._is_training = False
        self.wait_for_write()

    def _count_steps(self, state: Any) -> int:
        return (
            int(state.global_step) if self._scheduler is None else self._scheduler.completed_steps
        )

    def _save_last_weights(self, state: Any, model: Any) -> None:
        if self._is_training:
            # `global_step` includes the skipped steps.
            is_complete = state.global_step >= self._get_plan().last_step
            self.save_final(model, self._count_steps(state), is_complete=is_complete)
