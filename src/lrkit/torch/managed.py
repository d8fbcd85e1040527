"""The base class of the schedulers that a framework's trainer steps and saves."""

from abc import ABC, abstractmethod
from typing import Any, override

from torch import Tensor

from lrkit.errors import ScheduleError, emit_warning
from lrkit.schedule import Schedule
from lrkit.schedule.modifications import ends_with_cooldown
from lrkit.torch.driver import ScheduleDriver
from lrkit.torch.scheduler import Scheduler


class ManagedScheduler(Scheduler, ABC):
    """A `Scheduler` that gets the run length from a trainer, and stops it after a cooldown.

    The constructor checks nothing that depends on the run length. The adapter calls
    `check_schedule` when training starts, after any checkpoint has been loaded.

    Attributes:
        last_observed_step: The step count at which a metric was last observed.
    """

    last_observed_step = 0
    _driver_class = ScheduleDriver  # the trainer knows the position, and stops after a cooldown

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, count_calls=True, **kwargs)  # the trainer calls `step` correctly

    @property
    def is_cooling_down(self) -> bool:
        """Whether a cooldown has started."""
        timeline = self.schedule.timeline
        if not ends_with_cooldown(self.schedule):
            return False
        return self.last_epoch >= timeline.resolve_phase(timeline.stop - 1).start

    @property
    def has_cooldown_in_code(self) -> bool:
        """Whether `cooldown` is given, or the schedule's text has a cooldown."""
        return self._plan.cooldown is not None or ends_with_cooldown(self._unbound_schedule)

    @property
    def is_branch(self) -> bool:
        """Whether a cooldown that the code states has started."""
        return self.has_cooldown_in_code and self.last_epoch > 0 and self.is_cooling_down

    @override
    def cooldown(self, length: int | str, shape: str = "linear") -> Schedule:
        schedule = super().cooldown(length, shape)
        trainer_steps = self._get_framework_run_length().get("steps")
        if trainer_steps and schedule.timeline.stop > trainer_steps:
            emit_warning(
                f"The cooldown ends at step {schedule.total}, but the trainer stops at "
                f"{trainer_steps}. To complete it, resume with a longer run."
            )
        return schedule

    def rebind_schedule(self) -> None:
        """Bind the schedule again, to the run length that the trainer reports now.

        Raises:
            ScheduleError: The new length changes the completed steps of a resumed run.
        """
        self._plan.bind_schedule(self._get_framework_run_length())
        self._driver.adopt_plan()
        self._driver.move_to(self.last_epoch)

    def check_schedule(self) -> None:
        """Check the schedule against the trainer's run, and emit the findings as warnings.

        Raises:
            ScheduleError: Part of the run would train at a learning rate of 0, or `cooldown` has
                no checkpoint to start from or does not fit into the run.
        """
        self._plan.reject_pending_cooldown()
        trainer_steps = self._get_framework_run_length().get("steps")
        total_steps = self.schedule.timeline.stop
        if self._plan.cooldown is not None and trainer_steps and total_steps > trainer_steps:
            raise ScheduleError(
                f"`cooldown={self._plan.cooldown!r}` ends at step {total_steps}, but the trainer "
                f"stops at step {trainer_steps}. Lengthen the run to at least {total_steps} steps."
            )
        self._check_schedule()

    def observe_once(self, metric: float | Tensor) -> None:
        """Call `observe` at most once per step. A resumed trainer may repeat an evaluation."""
        if self.last_observed_step != self.last_epoch:
            self.last_observed_step = self.last_epoch
            self.observe(metric)

    def require_optimizer_step(self) -> None:
        """Ignore each call of `step` that follows no optimizer step."""
        self._driver.counter.requires_optimizer_step = True

    def release_optimizers(self) -> None:
        """Stop controlling the optimizers, so that the trainer's next run can schedule them."""
        for hooks in self._hooks:
            hooks.detach_scheduler()

    @override
    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"observed_at": self.last_observed_step}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.last_observed_step = state_dict.get("observed_at", self.last_epoch)

    @override
    def _check_new_schedule(self) -> None:
        pass

    @override
    def _enter_phase(self, step: int) -> None:
        super()._enter_phase(step)
        if self.is_cooled_down:
            self._stop_training()

    @abstractmethod
    def _stop_training(self) -> None:
        """Ask the trainer to stop after the current step."""
