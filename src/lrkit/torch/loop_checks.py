"""The checks that a training loop calls `Scheduler.step()` once per optimizer step.

A window is the span between two calls that advance the schedule.
"""

from collections import Counter
from collections.abc import Sequence

from torch.optim import Optimizer

from lrkit.errors import ScheduleError, emit_warning
from lrkit.schedule import Schedule
from lrkit.torch import _compat
from lrkit.torch.global_hook import add_step_listener

#: A fault raises only this soon after the start or a resume. Later, an error would lose work.
CHECKED_STEP_COUNT = 100
#: SAM steps the optimizer twice per update.
SAM_STEP_COUNT = 2
#: The range of the limit on optimizer steps per window. A WGAN's critic has five. Within this
#: range the limit is half of the total, so that a short run fails before it ends.
MIN_PENDING_STEP_LIMIT = 5
MAX_PENDING_STEP_LIMIT = 50
#: A loss scaler does not skip a step in this many consecutive windows.
MAX_SURPLUS_WINDOW_COUNT = 12
#: A loss scaler reaches a scale of 0 in fewer consecutive skipped steps than this.
MAX_SURPLUS_CALL_COUNT = 100
#: A learning rate that is overwritten in this many consecutive windows has another controller.
MAX_OVERWRITTEN_WINDOW_COUNT = 3

_FIX = "Call scheduler.step() once after each optimizer.step()."
_OVERRIDE_HINT = "If each call should advance the schedule regardless, pass `count_calls=True`."


class OtherOptimizerMonitor:
    """Counts the steps of all optimizers other than `optimizers`, while it is alive."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._own_ids = set(map(id, optimizers))
        self._step_counts: Counter[int] = Counter()
        add_step_listener(self)

    def record_step(self, optimizer: Optimizer) -> None:
        """Record a step of any optimizer."""
        if id(optimizer) not in self._own_ids:
            self._step_counts[id(optimizer)] += 1

    def reset_counts(self) -> None:
        """Forget the recorded steps."""
        self._step_counts.clear()

    def has_single_step(self) -> bool:
        """Return whether another optimizer has stepped exactly once, as a GAN's generator does."""
        return 1 in self._step_counts.values()


class LoopChecker:
    """Raises if the first steps of a loop show that it misplaces `Scheduler.step()`.

    Args:
        optimizers: The optimizers whose steps are recorded.

    Attributes:
        has_multiple_steps: Whether several optimizer steps per window have been accepted.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.has_multiple_steps = False
        self._optimizers = optimizers
        self._other_optimizer_monitor: OtherOptimizerMonitor | None = None
        self._has_outer_loop = False
        self._sam_window_balance = 0  # the windows with two steps, less those with one
        self._surplus_window_count = 0
        self._overwritten_window_count = 0
        self._has_warned_of_overwrite = False

    @property
    def has_surplus_calls(self) -> bool:
        """Whether a call without an optimizer step followed the last checked window."""
        return self._surplus_window_count > 0

    def is_window_too_long(self, step_count: int) -> bool:
        """Return whether neither SAM nor an outer loop explains `step_count` steps per window."""
        monitor = self._other_optimizer_monitor
        has_outer_loop = self._has_outer_loop or (monitor and monitor.has_single_step())
        return step_count > SAM_STEP_COUNT and not has_outer_loop

    def check_pending_steps(self, pending_count: int, schedule: Schedule) -> None:
        """Check the optimizer steps of a window that is still open, including the current one.

        Raises:
            ScheduleError: There are too many.
        """
        if self._has_outer_loop or pending_count == 1:
            return
        if self._other_optimizer_monitor is None:
            self._other_optimizer_monitor = OtherOptimizerMonitor(self._optimizers)
        if pending_count > _compute_pending_step_limit(schedule):
            raise ScheduleError(
                f"The optimizer has made {pending_count - 1} steps without a call of "
                f"scheduler.step(), so the learning rate does not follow {schedule}. {_FIX} "
                f"{_OVERRIDE_HINT}"
            )

    def check_window(
        self, step_count: int, surplus_call_count: int, schedule: Schedule, *, is_early: bool
    ) -> None:
        """Check a finished window, just before the first optimizer step of the next.

        Args:
            step_count: The number of its optimizer steps.
            surplus_call_count: The number of calls that followed it without an optimizer step.
            schedule: The bound schedule.
            is_early: Whether it is among the first `CHECKED_STEP_COUNT` windows.

        Raises:
            ScheduleError: The loop calls `Scheduler.step()` too rarely or too often.
        """
        if step_count > SAM_STEP_COUNT and not self.is_window_too_long(step_count):
            self._has_outer_loop = True
        self._other_optimizer_monitor = None
        self._surplus_window_count = self._surplus_window_count + 1 if surplus_call_count else 0
        if is_early and not self._has_outer_loop:
            self._check_step_count(step_count, schedule)
        self.has_multiple_steps |= step_count > 1
        if is_early and self._surplus_window_count >= MAX_SURPLUS_WINDOW_COUNT:
            raise create_surplus_call_error()

    def check_surplus_calls(self, call_count: int, *, is_early: bool) -> None:
        """Check the number of consecutive calls that followed no optimizer step.

        Raises:
            ScheduleError: There are too many, early in the run. Later, this is a warning.
        """
        if call_count != MAX_SURPLUS_CALL_COUNT:
            return
        message = (
            f"scheduler.step() was called {call_count} times without an optimizer step, and the "
            f"schedule counts only optimizer steps. {_FIX} {_OVERRIDE_HINT}"
        )
        if is_early:
            raise ScheduleError(message)
        emit_warning(message)

    def check_overwrite(self, key: str, is_overwritten: bool, *, is_early: bool) -> None:
        """Check whether other code replaced the scheduled value for a window's last step.

        Raises:
            ScheduleError: It does so in every window, early in the run.
        """
        self._overwritten_window_count = self._overwritten_window_count + 1 if is_overwritten else 0
        fix = _describe_overwrite_fix(key)
        if is_early and self._overwritten_window_count >= MAX_OVERWRITTEN_WINDOW_COUNT:
            raise ScheduleError(
                f'Other code overwrites a parameter group\'s "{key}" before every optimizer step, '
                f"so the schedule has no effect on it. {fix}"
            )
        if is_overwritten and not self._has_warned_of_overwrite:
            self._has_warned_of_overwrite = True
            emit_warning(
                f'Other code has overwritten a parameter group\'s "{key}". That value applied to '
                f"one step, and the schedule applies again from the next. {fix}"
            )

    def _check_step_count(self, step_count: int, schedule: Schedule) -> None:
        steps_per_epoch = schedule.run_length.steps_per_epoch
        if step_count > 1 and steps_per_epoch and abs(step_count - steps_per_epoch) < 1:
            raise ScheduleError(
                f"scheduler.step() is called once per epoch of {step_count} optimizer steps, but "
                f"the schedule counts optimizer steps. {_FIX} {_OVERRIDE_HINT}"
            )
        if step_count == SAM_STEP_COUNT:
            self._sam_window_balance += 1
        elif self.has_multiple_steps:
            self._sam_window_balance -= 1
        is_irregular = self.has_multiple_steps and not self._sam_window_balance
        if step_count > SAM_STEP_COUNT or is_irregular:
            raise ScheduleError(
                f"The optimizer made {max(step_count, SAM_STEP_COUNT)} steps for one call of "
                f"scheduler.step(), but the schedule counts optimizer steps. {_FIX} "
                f"{_OVERRIDE_HINT}"
            )


class DiscardedSchedulerCheck:
    """Raises if an optimizer trains on at the first learning rate of a discarded scheduler.

    Args:
        schedule: The scheduler's bound schedule.
        lr: The learning rate that it wrote into the optimizer's first group.
    """

    def __init__(self, schedule: Schedule, lr: float) -> None:
        self._schedule = schedule
        self._lr = lr
        self._step_count = 0

    def check_step(self, optimizer: Optimizer) -> None:
        """Record a step of `optimizer`.

        Raises:
            ScheduleError: Too many steps have used the learning rate, with no other scheduler.
        """
        # Any later write replaces the object, even with an equal value.
        if optimizer.param_groups[0]["lr"] is not self._lr:
            return
        self._step_count += 1
        is_over_limit = self._step_count > _compute_pending_step_limit(self._schedule)
        if is_over_limit and not _compat.list_patched_optimizers(optimizer):
            raise ScheduleError(
                f"The optimizer's Scheduler was discarded without a call of scheduler.step(), so "
                f"the learning rate does not follow {self._schedule}. Keep a reference to it. "
                f"{_FIX}"
            )


def warn_on_discarded_overwrite(key: str) -> None:
    """Report that the schedule's value replaces one that other code set after a resume."""
    emit_warning(
        f'Other code has overwritten a parameter group\'s "{key}" after the run resumed. The '
        f"schedule's value applies instead. {_describe_overwrite_fix(key)}"
    )


def _describe_overwrite_fix(key: str) -> str:
    return (
        f'Remove the code or the other scheduler that sets it. To scale a group, set its "{key}'
        '_scale". To lower all later values, call scheduler.drop(factor).'
    )


def _compute_pending_step_limit(schedule: Schedule) -> int:
    return min(max(schedule.timeline.stop // 2, MIN_PENDING_STEP_LIMIT), MAX_PENDING_STEP_LIMIT)


def create_missing_calls_error() -> ScheduleError:
    """Return the error for a checkpoint that was saved before its loop's fault could be raised."""
    return ScheduleError(
        "The checkpoint is from a loop that made several optimizer steps without a call of "
        f"scheduler.step(), so its learning rates did not follow the schedule. {_FIX} To resume "
        "anyway, call scheduler.seek(updates) with the number of completed steps."
    )


def create_surplus_call_error() -> ScheduleError:
    """Return the error for a loop that makes further calls for each optimizer step."""
    return ScheduleError(
        "scheduler.step() is called several times per optimizer step, but the schedule and its "
        f"lengths count optimizer steps, not batches. {_FIX} {_OVERRIDE_HINT}"
    )


def create_extra_call_error(*, is_before_first_step: bool) -> ScheduleError:
    """Return the error for a single call that may be misplaced, or a fast-forward by one step."""
    position = "before" if is_before_first_step else "a second time after"
    return ScheduleError(
        f"scheduler.step() was called {position} the first optimizer.step(), which skips a value "
        f"of the schedule. {_FIX} To resume from a checkpoint, call scheduler.seek(updates)."
    )
