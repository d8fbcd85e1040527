"""The callback that installs a schedule in a `Trainer`."""

from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback

from lrkit.errors import ScheduleError
from lrkit.schedule import Schedule, ScheduleLike, parse
from lrkit.torch import Plateau
from lrkit.torch.trainer_reports import log_replaced_lr, warn_on_skipped_steps, warn_on_truncation
from lrkit.transformers import _compat
from lrkit.transformers.checkpoints import migrate_group_peaks, restore_scheduler
from lrkit.transformers.scheduler import TrainerScheduler

DEFAULT_METRIC_NAME = "loss"


class ScheduleCallback(TrainerCallback):  # type: ignore[misc]
    """Replaces the scheduler of a `Trainer` with a schedule.

    Args:
        schedule: A schedule, its text or a mapping. The trainer provides the total number of steps
            and the number per epoch. Without a peak, each group's learning rate is its peak: by
            default, the `learning_rate` of `TrainingArguments`.
        plateau: The rule by which an evaluation drops the learning rate.
        cooldown: The length of a cooldown that starts at the step from which the run resumes. The
            trainer stops at its end, and saves a checkpoint.
        cooldown_shape: The shape of that cooldown, as in `Schedule.cooldown`.
        **run_length: The arguments of `Schedule.bind` that the trainer does not provide, such as
            `tokens_per_step`.

    Attributes:
        scheduler: The trainer's `lr_scheduler`, once training has begun.

    Raises:
        ScheduleError: An argument is invalid. When training begins: the schedule would override a
            learning rate, a warmup or a scheduler type that is set in `TrainingArguments`.
    """

    def __init__(
        self,
        schedule: ScheduleLike,
        *,
        plateau: Plateau | None = None,
        cooldown: int | str | None = None,
        cooldown_shape: str = "linear",
        **run_length: Any,
    ) -> None:
        self.scheduler: TrainerScheduler | None = None
        self._unbound_schedule = parse(schedule)
        self._unbound_schedule.bind(**run_length)  # reports a misspelled argument early
        self._plateau = plateau
        self._options = {"cooldown": cooldown, "cooldown_shape": cooldown_shape, **run_length}
        self._step_without_metric: int | None = None
        self._has_epoch_steps = False

    @property
    def schedule(self) -> Schedule:
        """The schedule. Once training has begun, it is bound and includes any modifications."""
        return self.scheduler.schedule if self.scheduler else self._unbound_schedule

    def cooldown(self, length: int | str, shape: str = "linear") -> Schedule:
        """Decay to the floor over `length`, and then stop training. See `Scheduler.cooldown`."""
        return self._require_scheduler().cooldown(length, shape)

    def drop(self, factor: float) -> Schedule:
        """Multiply the current and all later learning rates by `factor`. See `Scheduler.drop`."""
        return self._require_scheduler().drop(factor)

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if kwargs["lr_scheduler"] is not None:
            raise _create_conflict_error(kwargs["lr_scheduler"])

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Accelerate may have wrapped the scheduler.
        builtin_scheduler = getattr(kwargs["lr_scheduler"], "scheduler", kwargs["lr_scheduler"])
        if type(builtin_scheduler) is not LambdaLR:
            raise _create_conflict_error(builtin_scheduler)
        if self._plateau and args.eval_strategy == "no":
            raise ScheduleError(
                "`plateau` needs evaluations. Set `eval_strategy` in TrainingArguments."
            )
        if self.scheduler:
            self.scheduler.release_optimizers()
        self._step_without_metric = None

        optimizer = builtin_scheduler.optimizer
        loaded_state = _compat.get_loaded_state(builtin_scheduler)
        if not self._unbound_schedule.has_peak:
            migrate_group_peaks(optimizer, args, loaded_state)
        with _compat.convert_in_place(builtin_scheduler, TrainerScheduler) as scheduler:
            TrainerScheduler.__init__(
                scheduler,
                optimizer,
                self._unbound_schedule,
                args=args,
                trainer_state=state,
                control=control,
                loader=kwargs["train_dataloader"],
                plateau=self._plateau,
                **self._options,
            )
        try:
            restore_scheduler(scheduler, loaded_state, state)
            scheduler.start_training()
        except ScheduleError:
            scheduler.release_optimizers()
            raise
        self.scheduler = scheduler
        if self._unbound_schedule.has_peak and state.is_world_process_zero:
            log_replaced_lr(scheduler, default_lr=args.learning_rate)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._has_epoch_steps = False

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._has_epoch_steps = True
        self._require_scheduler().record_step_count()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        scheduler = self._require_scheduler()
        # After an epoch without data, it is the trainer that sets `should_training_stop`.
        is_stopped_on_request = control.should_training_stop and self._has_epoch_steps
        if state.global_step < state.max_steps and not is_stopped_on_request:
            warn_on_truncation(
                scheduler,
                f"The data ended after {state.global_step} of the trainer's {state.max_steps} "
                "steps. Correct the dataset's length, or set `max_steps` to what it provides.",
            )
        else:
            warn_on_skipped_steps(scheduler, state.global_step)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._plateau is None or self.scheduler is None:
            return
        metrics = kwargs["metrics"]
        metric_name = self._plateau.metric or DEFAULT_METRIC_NAME
        metric_value = metrics.get(metric_name, metrics.get(f"eval_{metric_name}"))
        if metric_value is not None:
            self.scheduler.observe_once(metric_value)
            return

        # Each evaluation dataset is reported separately, so the metric is known to be missing only
        # when the evaluations of a later step begin.
        step = self.scheduler.last_epoch
        is_later_step = self._step_without_metric not in (None, step)
        if is_later_step and not self.scheduler.last_observed_step:
            raise ScheduleError(
                f"No evaluation has the metric {metric_name!r}. Set the `metric` of Plateau to one "
                f"of {', '.join(metrics)}."
            )
        self._step_without_metric = step or None

    def _require_scheduler(self) -> TrainerScheduler:
        if self.scheduler is None:
            raise ScheduleError(
                "`cooldown` and `drop` can be called only after training has begun."
            )
        return self.scheduler


def _create_conflict_error(scheduler: object) -> ScheduleError:
    return ScheduleError(
        f"The Trainer has a second scheduler, a {type(scheduler).__name__}. Pass "
        "`optimizers=(optimizer, None)` and one ScheduleCallback, and omit `lr_scheduler_type` "
        "and any scheduler in a DeepSpeed configuration."
    )
