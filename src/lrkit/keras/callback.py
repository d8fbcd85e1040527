"""The Keras callback that binds a schedule to a call of `fit`."""

from contextlib import suppress
from typing import Any, override

from lrkit.errors import ScheduleError, emit_warning
from lrkit.keras.fit import FitPlan
from lrkit.keras.optimizers import get_step_count, unwrap_optimizer
from lrkit.keras.rate import LearningRate, get_base_lr, get_learning_rate, get_schedule
from lrkit.keras.validator import FitValidator
from lrkit.schedule import Schedule, ScheduleLike, binding, compiled, parse, rebinding


class ScheduleCallback(FitValidator):
    """Binds a schedule to the epochs of `fit`, and logs the learning rate.

    Args:
        schedule: A schedule, its text, or a configuration mapping. If it omits its peak, the
            peak is the learning rate with which the optimizer was created. If it is None, the
            callback logs and validates the optimizer's `LearningRate`.
        **run_length: Arguments of `Schedule.bind`, which take precedence over those from `fit`.

    Attributes:
        schedule: The schedule, which is bound once training has begun.
    """

    def __init__(self, schedule: ScheduleLike | None = None, **run_length: Any) -> None:
        super().__init__()
        self._unbound_schedule = None if schedule is None else parse(schedule)
        self.schedule = self._unbound_schedule
        self._run_length = run_length

    def on_train_begin(self, logs: object = None) -> None:
        super().on_train_begin(logs)
        if self._unbound_schedule is None:
            return
        optimizer = unwrap_optimizer(self.model.optimizer)
        if hasattr(optimizer, "optimizers"):
            raise ScheduleError(
                "The optimizer is a MultiOptimizer. Pass a separate LearningRate as the "
                "`learning_rate` of each inner optimizer."
            )
        # A new optimizer gets its schedule now, so that `BackupAndRestore` finds the variables
        # that it saved. Otherwise the run's length depends on `initial_epoch`, which is not known.
        plan = self._create_plan(optimizer, initial_epoch=0)
        if plan.completed_batches == 0:
            self._set_schedule(optimizer, self._bind_schedule(optimizer, plan, plan.nominal_steps))

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        super().on_epoch_end(epoch, logs)
        if logs is not None:
            optimizer, learning_rate, _ = self._plans[0]
            last_step = max(get_step_count(optimizer) - 1, 0)
            logs["learning_rate"] = compiled.evaluate_concrete(learning_rate.schedule, last_step)

    @override
    def _prepare_optimizer(self, initial_epoch: int) -> None:
        optimizer = unwrap_optimizer(self.model.optimizer)
        if self._unbound_schedule is None:
            self.schedule = get_schedule(optimizer)
            return
        plan = self._create_plan(optimizer, initial_epoch)
        schedule = self._bind_schedule(optimizer, plan, _count_total_steps(optimizer, plan))
        schedule = self._select_resume_binding(optimizer, plan, schedule)
        plan.check_schedule(schedule)  # a rejected schedule must not replace the optimizer's
        self._set_schedule(optimizer, schedule)
        is_adam = "adam" in type(optimizer).__name__.lower()
        binding.report_findings(schedule, optimizer.beta_2 if is_adam else None)
        if schedule.total not in (plan.nominal_steps, plan.final_step):
            binding.warn_on_length_mismatch(schedule, plan.get_run_length(plan.final_step))

    def _bind_schedule(self, optimizer: Any, plan: FitPlan, steps: int | None) -> Schedule:
        assert self._unbound_schedule is not None
        run_length = binding.merge_run_lengths(plan.get_run_length(steps), self._run_length)
        return self._unbound_schedule.fill_peak(get_base_lr(optimizer)).bind(**run_length)

    def _select_resume_binding(self, optimizer: Any, plan: FitPlan, schedule: Schedule) -> Schedule:
        """Return the binding of `schedule` that keeps the learning rates of the completed steps.

        A finished schedule has none, and is replaced with the longer `schedule`.
        """
        learning_rate = get_learning_rate(optimizer)
        if learning_rate is None or not _has_same_source(schedule, learning_rate.schedule):
            return schedule
        previous_schedule = learning_rate.schedule
        step = plan.completed_steps
        for candidate in rebinding.iterate_bindings(
            schedule, previous_schedule, has_cooldown=False
        ):
            if _has_same_past(candidate, previous_schedule, step):
                return candidate
        # Skipped batches leave a few steps of a finished run's schedule unused.
        remaining_batches = (previous_schedule.timeline.stop - step) * plan.accumulation_steps
        is_finished = remaining_batches < (plan.batches_per_epoch or 1)
        if is_finished or "steps" in self._run_length or "epochs" in self._run_length:
            return schedule
        raise ScheduleError(
            f"The optimizer is at step {step} of {previous_schedule}, but `epochs={plan.epochs}` "
            f"and `initial_epoch={plan.initial_epoch}` give {schedule}, which has other learning "
            "rates before that step. To resume, pass the original `epochs` and the checkpoint's "
            f"`initial_epoch`. To change the length, pass `steps={schedule.total}` to "
            "ScheduleCallback."
        )

    def _set_schedule(self, optimizer: Any, schedule: Schedule) -> None:
        learning_rate = get_learning_rate(optimizer)
        self.schedule = schedule
        if learning_rate is not None:
            if learning_rate.schedule == schedule:
                return
            step = get_step_count(optimizer)
            if step == 0 or not _has_same_past(schedule, learning_rate.schedule, step):
                emit_warning(
                    f"The optimizer had the schedule {learning_rate.schedule}. From step {step} it "
                    f"follows {schedule}. To start a schedule at step 0, compile with a new "
                    "optimizer."
                )
        config = {"schedule": str(schedule), "base_lr": get_base_lr(optimizer)}
        optimizer.learning_rate = LearningRate.from_config(config)
        self.model.make_train_function(force=True)  # an earlier trace contains the old schedule


def _count_total_steps(optimizer: Any, plan: FitPlan) -> int | None:
    """Return the steps of `epochs`, plus the completed steps that `initial_epoch` omits."""
    if plan.nominal_steps is None or plan.final_step is None:
        return None
    learning_rate = get_learning_rate(optimizer)
    previous_total = None if learning_rate is None else learning_rate.schedule.total
    if plan.is_repeating_batches and previous_total == plan.nominal_steps:
        return plan.nominal_steps
    return max(plan.nominal_steps, plan.final_step)


def _has_same_past(schedule: Schedule, previous_schedule: Schedule, step: int) -> bool:
    return rebinding.find_changed_step(schedule, previous_schedule, step) is None


def _has_same_source(schedule: Schedule, previous_schedule: Schedule) -> bool:
    """Return whether two schedules differ only in what depends on the length of the run."""
    spec = rebinding.strip_run_specifics(schedule)
    warmup = schedule.spec.constructor.arguments.get("warmup")
    previous_warmup = previous_schedule.spec.constructor.arguments.get("warmup")
    if isinstance(warmup, str) and isinstance(previous_warmup, int):  # fixed by an earlier resume
        with suppress(ScheduleError):
            spec = rebinding.strip_run_specifics(schedule.replace(warmup=previous_warmup))
    return spec == rebinding.strip_run_specifics(previous_schedule)
