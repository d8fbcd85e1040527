"""Snapshots that are saved by a callback of Lightning's `Trainer`."""

from functools import partial
from os import PathLike
from typing import Any, override

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import WeightAveraging
from torch.utils.hooks import RemovableHandle

from lrkit.errors import InputError
from lrkit.lightning._compat import get_averaged_module, get_logged_step, validate_without_callbacks
from lrkit.lightning.run_length import compute_run_length, get_batch_count, get_run_bounds
from lrkit.schedule.arguments import validate_run_length
from lrkit.schedule.units import RunLength
from lrkit.snapshots.store import FixedScheduleSource
from lrkit.snapshots.trainer_preview import PreviewSnapshots
from lrkit.snapshots.writer import ModelWeights
from lrkit.torch import Scheduler
from lrkit.torch.sharding import is_fsdp1_module
from lrkit.torch.wrappers import unwrap_optimizer


class LightningSnapshots(PreviewSnapshots, Callback):  # type: ignore[misc]
    """`Snapshots` as a callback, which saves at the cycle ends of the first lrkit `Scheduler`.

    It also stores the weights with which training ends. Beside a `WeightAveraging` callback, it
    stores the averaged weights, which are those that validation uses.

    Args:
        folder: The snapshot directory.
        every: A length at each multiple of which a snapshot is saved. With it, the module needs no
            lrkit schedule, and the steps are then the trainer's `global_step`.
        keep: The number of latest snapshots to retain. By default, no snapshot is deleted.
        preview: Whether to evaluate the mean of the latest snapshots, and the raw weights, at each
            snapshot of a constant phase. The metrics are logged with the prefixes `preview_mean_`
            and `preview_raw_`, and the run does not change.
        preview_last: The maximum number of snapshots in the mean, by default 10.
    """

    def __init__(
        self,
        folder: str | PathLike[str],
        *,
        every: int | str | None = None,
        keep: int | None = None,
        preview: bool = False,
        preview_last: int | None = None,
    ) -> None:
        super().__init__(folder, every=every, keep=keep, preview=preview, preview_last=preview_last)
        self._averaging_callback: Any = None
        self._hook_handle: RemovableHandle | None = None
        # The run's step minus `global_step`, which counts on while there is no scheduler.
        self._step_offset = 0

    def on_train_start(self, trainer: Any, module: Any) -> None:
        scheduler = self._scheduler = _find_scheduler(trainer)
        if scheduler is None and self._every is None:
            raise InputError(
                "LightningSnapshots requires `every` or an lrkit schedule. Return "
                "lrkit.lightning.configure(…) from configure_optimizers."
            )
        self._step_offset = 0
        self._adopt_optimizers(trainer.optimizers)
        self._follow_weight_averaging(trainer)
        source = scheduler or FixedScheduleSource(None)
        model = _get_saved_model(trainer)
        has_units = self._every is not None and self._every.unit != "steps"
        run_length = _measure_run(trainer, module) if has_units else None
        self.follow(source, model, self._count_steps(trainer), run_length)
        self._check_preview(model, has_evaluation_data=trainer.enable_validation)
        if scheduler and not module.automatic_optimization and not self._schedule_free_optimizers:
            # A batch may make several steps, and so pass the end of a cycle.
            self._hook_handle = unwrap_optimizer(scheduler.optimizers[-1]).register_step_post_hook(
                lambda *_: self._save_before_update(model, scheduler.completed_steps)
            )

    def on_train_batch_end(self, trainer: Any, module: Any, *_: object) -> None:
        model = _get_saved_model(trainer)
        step = self._count_steps(trainer)
        self._complete_step(model, step)
        if self._should_preview(step):
            evaluate_model = partial(validate_without_callbacks, trainer)
            metrics = self._evaluate_preview(model, step, evaluate_model)
            for logger in trainer.loggers if metrics else []:
                logger.log_metrics(metrics, step=get_logged_step(trainer))

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: Any) -> None:
        self.wait_for_write()  # a run that resumes from the checkpoint cannot save earlier weights

    def on_train_end(self, trainer: Any, module: Any) -> None:
        # `global_step` includes the skipped steps, and the steps of all optimizers.
        is_complete = (
            self._scheduler is not None
            and trainer.global_step >= self._get_plan().last_step
            and (module.automatic_optimization or not trainer.should_stop)
        )
        self.save_final(
            _get_saved_model(trainer), self._count_steps(trainer), is_complete=is_complete
        )
        self._remove_hook()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._remove_hook()

    def _follow_weight_averaging(self, trainer: Any) -> None:
        """Find a `WeightAveraging` callback, and run after it has updated its average."""
        callbacks = list(trainer.callbacks)
        self._averaging_callback = next(
            (callback for callback in callbacks if isinstance(callback, WeightAveraging)), None
        )
        if self._averaging_callback is not None:
            callbacks.remove(self)
            callbacks.insert(callbacks.index(self._averaging_callback) + 1, self)
            trainer.callbacks = callbacks

    @override
    def _collect_weights(self, model: Any) -> ModelWeights:
        averaged_module = self._averaging_callback and get_averaged_module(self._averaging_callback)
        return super()._collect_weights(model if averaged_module is None else averaged_module)

    def _remove_hook(self) -> None:
        if self._hook_handle is not None:
            self._hook_handle.remove()
            self._hook_handle = None

    def _count_steps(self, trainer: Any) -> int:
        if self._scheduler is not None and not self._scheduler.is_active:
            self._scheduler = None  # stochastic weight averaging has replaced it
            self._schedule_source = FixedScheduleSource(None)
        if self._scheduler is not None:
            self._step_offset = self._scheduler.completed_steps - trainer.global_step
        return int(trainer.global_step + self._step_offset)


def _measure_run(trainer: Any, module: Any) -> RunLength:
    run_length = compute_run_length(
        trainer,
        get_run_bounds(trainer, start_epoch=0, start_step=0),
        get_batch_count(trainer),
        steps_per_epoch=None,
        is_manual=not module.automatic_optimization,
    )
    return validate_run_length(**run_length)


def _get_saved_model(trainer: Any) -> Any:
    """Return the `LightningModule`, or the FSDP1 wrapper that holds a part of its weights."""
    wrapper = trainer.strategy.model
    return wrapper if is_fsdp1_module(wrapper) else trainer.lightning_module


def _find_scheduler(trainer: Any) -> Scheduler | None:
    schedulers = (config.scheduler for config in trainer.lr_scheduler_configs)
    return next((scheduler for scheduler in schedulers if isinstance(scheduler, Scheduler)), None)
