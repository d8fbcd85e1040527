"""The scheduler that the `Trainer` of Transformers steps."""

from collections.abc import Mapping
from typing import Any, override

from torch import Tensor
from torch.optim import Optimizer

from lrkit.errors import ScheduleError
from lrkit.schedule import Schedule, binding
from lrkit.schedule.group_scales import is_same_lr
from lrkit.torch.managed import ManagedScheduler
from lrkit.transformers.arguments import check_learning_rate, check_scheduler_arguments
from lrkit.transformers.run_length import compute_run_length, count_reachable_steps

#: The entry of `TrainerState.stateful_callbacks` that holds a copy of the scheduler's state.
STATE_KEY = "lrkit"


class TrainerScheduler(ManagedScheduler):
    """The `lr_scheduler` of a `Trainer` that has a `ScheduleCallback`.

    It keeps a copy of its state in the `TrainerState`, which every kind of checkpoint includes.

    Args:
        optimizer: The trainer's optimizer.
        schedule: The unbound schedule.
        args: The trainer's `TrainingArguments`.
        trainer_state: The trainer's `TrainerState`.
        control: The trainer's `TrainerControl`.
        loader: The trainer's training loader.
        **options: Further arguments of `Scheduler`.

    Raises:
        ScheduleError: The schedule would override a value that the user has set in `args`.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        schedule: Schedule,
        *,
        args: Any,
        trainer_state: Any,
        control: Any,
        loader: Any,
        **options: Any,
    ) -> None:
        self._args = args
        self._trainer_state = trainer_state
        self._control = control
        self._trainer_run_length = compute_run_length(args, trainer_state, loader)
        self._reachable_steps = count_reachable_steps(args, trainer_state, loader)
        super().__init__(optimizer, schedule, **options)

    def start_training(self) -> None:
        """Fit the run to a resumed cooldown, and check the schedule. Call it after any resume.

        Raises:
            ScheduleError: The schedule does not fit the run. See `check_schedule`.
        """
        trainer_state = self._trainer_state
        # The trainer makes a step before it reads `should_training_stop`.
        if self.is_cooled_down and trainer_state.global_step < trainer_state.max_steps:
            raise ScheduleError(
                f"The checkpoint has completed the cooldown of {self.schedule}, so no step is left "
                "to train. Set `resume_from_checkpoint` to an earlier checkpoint."
            )
        if self.is_branch:
            self._fit_run_to_cooldown()
        self.check_schedule()
        self._copy_state()

    def is_lr_length_dependent(self) -> bool:
        """Return whether a run of twice the length has another learning rate at this step."""
        longer_length = self._trainer_run_length | {"steps": 2 * self._trainer_run_length["steps"]}
        run_length = binding.merge_run_lengths(longer_length, self._run_length)
        longer_schedule = self._plan.fill_peak(self._unbound_schedule.bind(**run_length))
        lrs = [
            schedule(min(self.last_epoch, schedule.timeline.stop))
            for schedule in (self.schedule, longer_schedule)
        ]
        return not is_same_lr(*lrs)

    def record_step_count(self) -> None:
        """Update the step count in the `TrainerState`."""
        self._trainer_state.stateful_callbacks[STATE_KEY]["last_epoch"] = self.last_epoch

    @override
    def observe(self, metric: float | Tensor) -> bool:
        has_dropped = super().observe(metric)
        self._copy_state()
        return has_dropped

    @override
    def state_dict(self) -> dict[str, Any]:
        # On resume, the trainer loads this into a `LambdaLR`, which requires "lr_lambdas".
        return super().state_dict() | {"lr_lambdas": []}

    @override
    def _modify_schedule(self, method_name: str, *method_arguments: Any) -> Schedule:
        schedule = super()._modify_schedule(method_name, *method_arguments)
        self._copy_state()
        return schedule

    @override
    def _check_new_schedule(self) -> None:
        group_peaks = None
        if not self._unbound_schedule.has_peak:
            group_peaks = [group["initial_lr"] for group in self.optimizer.param_groups]
        check_learning_rate(self._args, self.schedule, group_peaks)
        check_scheduler_arguments(self._args, self.schedule, self._trainer_state.max_steps)

    @override
    def _get_framework_run_length(self) -> Mapping[str, Any]:
        return self._trainer_run_length

    @override
    def _stop_training(self) -> None:
        self._control.should_training_stop = True
        if self._args.save_strategy != "no":
            self._control.should_save = True

    def _copy_state(self) -> None:
        self._trainer_state.stateful_callbacks[STATE_KEY] = super().state_dict()

    def _fit_run_to_cooldown(self) -> None:
        """Raise the trainer's `max_steps` to the end of the cooldown."""
        trainer_state = self._trainer_state
        total_steps = self.schedule.timeline.stop
        # `global_step` also counts the steps that mixed precision has skipped.
        end_step = trainer_state.global_step + total_steps - self.last_epoch
        if end_step > max(self._reachable_steps, trainer_state.global_step):
            raise ScheduleError(
                f"The cooldown of {self.schedule} ends at step {end_step}, but the trainer's data "
                f"ends at step {self._reachable_steps}. Set `max_steps={end_step}` or more."
            )
        if end_step > trainer_state.max_steps:
            trainer_state.max_steps = end_step
            self._trainer_run_length["steps"] = total_steps
