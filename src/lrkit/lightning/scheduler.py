"""The scheduler that a Lightning trainer steps."""

import warnings
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, override

from torch.compiler import disable
from torch.optim import Optimizer

from lrkit.errors import ScheduleError, ScheduleWarning
from lrkit.lightning.finetuning import convert_written_lrs_to_scales
from lrkit.lightning.run_length import LONG_RUN_LENGTH
from lrkit.lightning.run_length_tracker import RunLengthTracker
from lrkit.schedule import Schedule, ScheduleLike, binding, parse
from lrkit.schedule.modifications import ends_with_cooldown
from lrkit.torch._compat import supports_hooks
from lrkit.torch.gradient_probe import find_parameter_with_gradient
from lrkit.torch.hyperparameter import get_adam_beta2
from lrkit.torch.managed import ManagedScheduler

#: The first batches overstate the steps by this factor if two optimizers alternate by epoch.
MAX_OVERESTIMATE_FACTOR = 2


class LightningScheduler(ManagedScheduler):
    """The scheduler that `configure` builds.

    Args:
        module: The `LightningModule`, attached to its trainer.
        optimizer: An optimizer or a list of them.
        schedule: The unbound schedule.
        **options: Further arguments of `Scheduler`.

    Attributes:
        tracker: The source of the run length.
        is_resumed_branch: Whether the run has resumed within a cooldown that the code states.
    """

    def __init__(
        self,
        module: Any,
        optimizer: Optimizer | Sequence[Optimizer],
        schedule: ScheduleLike,
        **options: Any,
    ) -> None:
        trainer = module.trainer
        self._trainer: Any = weakref.proxy(trainer)
        self._is_manual = not module.automatic_optimization
        self._is_resuming = bool(trainer.ckpt_path)
        self.is_resumed_branch = False
        self._is_checked = False
        self._was_substituted = False
        self._gradientless_optimizer_ids: set[int] = set()
        self._loaded_lrs: list[float] = []
        options.setdefault("scaler", getattr(trainer.precision_plugin, "scaler", None))
        self._options = options
        self.tracker = RunLengthTracker(
            self._trainer,
            is_manual=self._is_manual,
            optimizer_count=len(optimizer) if isinstance(optimizer, Sequence) else 1,
            steps_per_epoch=options.get("steps_per_epoch"),
        )
        self._attach_schedule(optimizer, parse(schedule))
        self._register_lightning_hooks()

    @property
    def code_schedule(self) -> Schedule:
        """The unbound schedule."""
        return self._unbound_schedule

    @override
    def step(self, epoch: int | None = None) -> None:
        if len(self._gradientless_optimizer_ids) < len(self.optimizers):
            super().step(epoch)

    def start_training(self) -> None:
        """Bind the schedule to the run length that the trainer reports now, and check it.

        Raises:
            ScheduleError: The schedule does not fit the run, or a checkpoint without a scheduler.
        """
        if not self._is_resuming:
            self.tracker.history = None  # a `BatchSizeFinder` has made trial steps
        if not self.is_branch:
            self.tracker.update_limits()
            self.rebind_schedule()
        if self._is_resuming and not self.last_epoch:
            self._resume_without_state()
        if self._is_manual:
            self._plan.reject_pending_cooldown()  # the other checks need the measured length
        elif not self.is_branch:
            self.check_schedule()

    def replace_schedule(self, schedule: Schedule) -> None:
        """Continue at the same step with another unbound schedule, or with other group peaks."""
        state = super().state_dict()
        self.release_optimizers()
        with warnings.catch_warnings(action="ignore", category=ScheduleWarning):
            self._attach_schedule(self.optimizers, schedule)
            super().load_state_dict(state)

    def adopt_finetuning_lrs(self, unfreeze_ratios: Sequence[float]) -> None:
        """Keep the learning rates that a finetuning callback has written, as group scales."""
        convert_written_lrs_to_scales(self._writer, self.last_epoch, unfreeze_ratios)

    @override
    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self.tracker.get_state()

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._is_resuming:  # as opposed to `Tuner` undoing its trials
            self.tracker.load_state(state_dict)
            self.rebind_schedule()
        super().load_state_dict(state_dict)
        self.is_resumed_branch = self._is_resuming and self.is_branch
        if self.is_cooled_down:
            self._stop_training()
        elif self.is_resumed_branch:
            self.tracker.extend_limits(epoch_count=2)  # the checkpoint's epoch may be complete

    @override
    def _get_framework_run_length(self) -> Mapping[str, Any]:
        run_lengths = self.tracker.list_run_lengths()
        has_cooldown_argument = self._options.get("cooldown") is not None
        if self._is_resuming and (
            has_cooldown_argument or ends_with_cooldown(self._unbound_schedule)
        ):
            run_lengths.append(LONG_RUN_LENGTH)  # the checkpoint's binding will replace it
        for run_length in run_lengths:
            with suppress(ScheduleError):
                merged_length = binding.merge_run_lengths(run_length, self._run_length)
                if self._unbound_schedule.bind(**merged_length).is_bound or run_length["steps"]:
                    return run_length
        return run_lengths[0]

    @override
    def _stop_training(self) -> None:
        schedulers = get_schedulers(self._trainer)
        if all(other.is_cooled_down or not other.is_cooling_down for other in schedulers):
            self._trainer.should_stop = True
            self._trainer.fit_loop.min_epochs = 0
            self._trainer.fit_loop.epoch_loop.min_steps = None

    def _attach_schedule(
        self, optimizer: Optimizer | Sequence[Optimizer], schedule: Schedule
    ) -> None:
        super().__init__(optimizer, schedule, **self._options)
        if self._is_manual:
            self.require_optimizer_step()  # the module may call `step` as well
        get_scheduler = weakref.ref(self)
        trainer = self._trainer
        for hooks in self._hooks:  # `Tuner` substitutes its scheduler
            hooks.is_scheduler_in_use = lambda: _has_scheduler(trainer, get_scheduler())

    def _register_lightning_hooks(self) -> None:
        """Register hooks that do not keep the scheduler alive."""
        for optimizer in filter(supports_hooks, self.optimizers):
            optimizer.register_step_post_hook(_create_weak_hook(self._record_optimizer_step))
            load_hook = _create_weak_hook(self._prepare_optimizer_load)
            optimizer.register_load_state_dict_pre_hook(load_hook, prepend=True)
            if self.tracker.is_measuring:
                optimizer.register_step_pre_hook(_create_weak_hook(self._refit_schedule))

    def _prepare_optimizer_load(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        loaded_groups = state_dict["param_groups"]
        self._loaded_lrs = [group["lr"] for group in loaded_groups]
        if self._was_substituted:  # a finder overwrote "initial_lr", and now undoes its trials
            self._was_substituted = False
            for group, loaded_group in zip(optimizer.param_groups, loaded_groups, strict=True):
                group["initial_lr"] = loaded_group.get("initial_lr", loaded_group["lr"])

    def _resume_without_state(self) -> None:
        """Take over a run that had no scheduler, if its learning rates agree with the schedule."""
        trainer = self._trainer
        if self.tracker.has_loaded_state or not trainer.global_step:
            return
        step = trainer.global_step // len(trainer.optimizers)
        self.load_state_dict({"last_epoch": step, "_last_lr": self._loaded_lrs})

    @disable  # type: ignore[untyped-decorator]
    def _refit_schedule(self, optimizer: Optimizer, *hook_arguments: object) -> None:
        """Bind the schedule to the measured run length, before an optimizer step."""
        tracker = self.tracker
        if not self._hooks[0].is_scheduler_in_use():
            return
        if tracker.record_step(self.last_epoch) and not self.is_cooling_down:
            run_length = self._get_framework_run_length()
            try:
                self._plan.refit_schedule(run_length)
            except ScheduleError as error:
                # Later in the run, the previous binding is better than the loss of the run.
                if self._is_manual and not self._is_checked:
                    raise _create_length_mismatch_error(run_length["steps"], error) from error
            self._driver.adopt_plan()
            self.seek(self.last_epoch)
        if self._is_manual and tracker.is_confirmed and not self._is_checked:
            self._is_checked = True
            self._check_measured_length()

    def _check_measured_length(self) -> None:
        """Check the schedule against the steps that the optimizer makes in manual optimization.

        Raises:
            ScheduleError: The schedule's own total leaves much of the run at a learning rate of 0.
        """
        schedule = self.schedule
        if self.has_cooldown_in_code:
            return
        measured_steps = self.tracker.list_run_lengths()[0]["steps"] or 0
        margin = MAX_OVERESTIMATE_FACTOR if self.tracker.is_estimating else 1
        is_stated = "steps" in self._run_length or "epochs" in self._run_length
        if not is_stated and measured_steps > margin * schedule.timeline.stop:
            try:
                binding.check_run_length(schedule, {"steps": measured_steps})
            except ScheduleError as error:
                raise _create_length_mismatch_error(measured_steps, error) from error
        binding.report_findings(schedule, get_adam_beta2(self.optimizers))

    def _record_optimizer_step(self, optimizer: Optimizer, *hook_arguments: object) -> None:
        if not self._hooks[0].is_scheduler_in_use():
            self._was_substituted = True
            return
        # After a `training_step` that returned None there is none, and the step changes nothing.
        if find_parameter_with_gradient(optimizer) is not None:
            self._gradientless_optimizer_ids.discard(id(optimizer))
        else:
            self._gradientless_optimizer_ids.add(id(optimizer))
        # Lightning steps no scheduler in manual optimization. For several optimizers,
        # `BatchEndStepCallback` does so, since a loss scaler may skip any one of them.
        if self._is_manual and len(self.optimizers) == 1:
            self.step()


def get_schedulers(trainer: Any) -> list[LightningScheduler]:
    """Return the lrkit schedulers of `trainer`."""
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    return [scheduler for scheduler in schedulers if isinstance(scheduler, LightningScheduler)]


def _has_scheduler(trainer: Any, scheduler: object) -> bool:
    return scheduler in [config.scheduler for config in trainer.strategy.lr_scheduler_configs]


def _create_weak_hook(method: Any) -> Any:
    """Return a function that calls the bound `method` while its object is alive."""
    get_method = weakref.WeakMethod(method)

    def call_method(*hook_arguments: object) -> None:
        bound_method = get_method()
        if bound_method is not None:
            bound_method(*hook_arguments)

    return call_method


def _create_length_mismatch_error(measured_steps: int, error: ScheduleError) -> ScheduleError:
    return ScheduleError(
        f"At its current frequency, the optimizer makes {measured_steps} steps in the run. "
        f"{error} If that count is wrong, pass `steps` or `steps_per_epoch` to configure(…)."
    )
