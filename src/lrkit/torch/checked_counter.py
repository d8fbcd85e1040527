"""The counter that advances the schedule by the optimizer's steps, and checks the loop.

A window is the span between two advances of the schedule. A surplus call is a call of
`Scheduler.step()` that follows no optimizer step.
"""

from collections.abc import Sequence
from typing import override

from torch.amp.grad_scaler import GradScaler

from lrkit.schedule import Schedule
from lrkit.torch import _compat
from lrkit.torch.gradient_probe import GradientProbe
from lrkit.torch.loop_checks import (
    CHECKED_STEP_COUNT,
    LoopChecker,
    OtherOptimizerMonitor,
    create_surplus_call_error,
)
from lrkit.torch.optimizer_stack import OptimizerStack
from lrkit.torch.step_counter import MAX_UNCHECKED_CALL_COUNT, OptimizerStep, StepCounter

#: The windows in which gradients are watched: a possible dummy step, and the first real step.
PROBED_WINDOW_COUNT = 2
#: The number of windows with one optimizer step each that establish that ratio. One is too few,
#: since a loop with `if batch_index % 5 == 0` starts with such a window.
ESTABLISHING_WINDOW_COUNT = 2
#: The number of fast-forward calls after which further ones take the fast path.
CHECKED_FAST_FORWARD_COUNT = 100


class CheckedStepCounter(StepCounter):
    """Counts the optimizer's steps, however the loop calls `Scheduler.step()`, or raises early.

    Surplus calls count only as a fast-forward: before the second optimizer step, and without a
    backward pass between them. Any others follow a skipped step or a micro-batch, or are repeated.
    The exception is a loop in which some iterations train only another optimizer, as in a GAN whose
    generator steps in every fifth. Each call then counts, so that the schedule spans the run.

    Args:
        stacks: The scheduler's optimizers.
        scaler: The `GradScaler` that the user passed.
        key: The scheduled hyperparameter.
    """

    checks_loop = True

    def __init__(
        self, stacks: Sequence[OptimizerStack], scaler: GradScaler | None, key: str
    ) -> None:
        self._key = key
        self._is_captured = False  # the replays of a CUDA graph run no hooks
        super().__init__(stacks, scaler)

    @property
    @override
    def has_missing_calls(self) -> bool:
        step_counts = self._get_pending_counts() or self._previous_counts
        step_count = min(step_counts.values(), default=0)
        return not self._has_single_steps and self._checker.is_window_too_long(step_count)

    @override
    def restart(self) -> None:
        super().restart()
        self._pending_steps = {}
        self._checker = LoopChecker(self._targets)
        self._probe: GradientProbe | None = GradientProbe(
            [stack.owner for stack in self._stacks], self._stop_unchecked_fast_forward
        )
        self._other_optimizer_monitor: OtherOptimizerMonitor | None = OtherOptimizerMonitor(
            self._targets
        )
        self._has_idle_iterations = False
        self._start_position = 0
        self._previous_counts: dict[int, int] = {}  # each optimizer's steps in the last window
        self._single_window_count = 0
        self._surplus_call_count = 0
        self._is_overwritten = False

    @override
    def count_optimizer_step(self, step: OptimizerStep, schedule: Schedule, position: int) -> int:
        self._is_captured |= _compat.is_capturing_cuda_graph(step.optimizer)
        if self._is_captured:
            self._pending_steps = {}
            return 0

        position_change = 0
        pending_steps = self._pending_steps.get(id(step.optimizer))
        if pending_steps is not None:
            backward_id = pending_steps.backward_id
            if backward_id is not None and backward_id == _compat.get_backward_id():
                return 0  # the optimizer steps once per parameter
            if pending_steps.has_gradients and not step.has_gradients:
                return 0
            if pending_steps.overflow_flag and pending_steps.overflow_flag.read_value():
                pending_steps.count -= 1  # a loop may omit the call after a skipped step
            elif step.has_gradients and not pending_steps.has_gradients:
                pending_steps.count = 0  # those steps changed no weights
            elif self._is_call_omitted(step) and position < schedule.timeline.stop:
                position_change = self._count_pending_steps(position) + self.read_overflow_flags()
        if not self._pending_steps:
            self._open_window(schedule, position)
            self.has_dummy_step = self.is_starting

        pending_steps = self._record_step(step)
        self.has_dummy_step &= not step.has_gradients
        self._is_overwritten = step.is_overwritten or (
            self._is_overwritten and len(self._pending_steps) > 1
        )
        if not self._has_single_steps:
            self._checker.check_pending_steps(pending_steps.count, schedule)
        return position_change

    @override
    def count_call(self, position: int) -> int:
        position_change = super().count_call(position)
        if self._other_optimizer_monitor is not None:
            self._other_optimizer_monitor.reset_counts()
        return position_change

    @override
    def count_uncounted_steps(self, *, may_wait: bool) -> int:
        if self._get_unreported_mask():
            return 1
        if not self._pending_steps or self._has_only_dummy_step:
            return 0
        flags = self._get_pending_flags()
        is_readable = may_wait or not any(flag.is_deferred for flag in flags)
        is_skipped = bool(flags) and is_readable and all(flag.read_value() for flag in flags)
        return self._get_window_length() - is_skipped

    @property
    def _has_single_steps(self) -> bool:
        """Whether the loop is known to make one optimizer step per update."""
        return self._single_window_count >= ESTABLISHING_WINDOW_COUNT

    def _is_early(self, position: int) -> bool:
        return self.is_starting or position - self._start_position < CHECKED_STEP_COUNT

    def _stop_unchecked_fast_forward(self) -> None:
        if not self.steady_mask:
            self.unchecked_call_count = 0

    def _get_pending_counts(self) -> dict[int, int]:
        return {key: pending_steps.count for key, pending_steps in self._pending_steps.items()}

    def _is_call_omitted(self, step: OptimizerStep) -> bool:
        """Return whether a window is complete, and no other scheduler has taken over."""
        return (
            self._has_single_steps
            and self._get_pending_counts() == self._previous_counts
            and not step.is_overwritten
            and not _compat.has_swa_scheduler(step.optimizer)
        )

    def _open_window(self, schedule: Schedule, position: int) -> None:
        """Check the finished window, before the first optimizer step of the next."""
        if self.window_count:
            step_counts = self._previous_counts.values()
            self._checker.check_window(
                1 if self._has_single_steps else min(step_counts),
                self._surplus_call_count,
                schedule,
                is_early=self._is_early(position),
            )
            may_be_dummy = self.is_starting and self.fast_forward_count
            if max(step_counts) == 1 and not (self._checker.has_multiple_steps or may_be_dummy):
                self._single_window_count += 1
        if self.is_starting:
            self._start_position = position
        self.window_count += 1
        self._surplus_call_count = 0
        if self.window_count > PROBED_WINDOW_COUNT:
            self._probe = None
            self._other_optimizer_monitor = None

    def _get_window_length(self) -> int:
        """Return the number of steps by which the pending optimizer steps advance the schedule."""
        return min(self._get_pending_counts().values()) if self._has_single_steps else 1

    @override
    def _is_regular_window(self) -> bool:
        return (
            super()._is_regular_window()
            and self._has_single_steps
            and not self._is_overwritten
            and not self._checker.has_surplus_calls
            and not any(map(_compat.may_capture_cuda_graph, self._targets))
        )

    @override
    def _count_pending_steps(self, position: int) -> int:
        window_length = self._get_window_length()
        self._previous_counts = self._get_pending_counts()
        if self._probe is not None:
            self._probe.consume_new_gradients()
        position_change = super()._count_pending_steps(position) + window_length - 1
        self._checker.check_overwrite(
            self._key, self._is_overwritten, is_early=self._is_early(position)
        )
        self._is_overwritten = False
        return position_change

    @override
    def _count_surplus_call(self, position: int) -> int:
        if self._is_captured:
            self.unchecked_call_count = MAX_UNCHECKED_CALL_COUNT
            return 1
        may_follow_backward = self._probe is None or self._probe.consume_new_gradients()
        if self._is_caused_by_accelerate():
            return 0
        monitor = self._other_optimizer_monitor
        if not may_follow_backward and monitor and monitor.has_single_step():
            self._has_idle_iterations = True
        if self._has_idle_iterations:
            return 1
        if _compat.has_scaled_loss(self._scaler):
            return 0
        if not may_follow_backward:
            if self.fast_forward_count and (self._surplus_call_count or not self.is_starting):
                raise create_surplus_call_error()  # the earlier calls were not a fast-forward
            if self.is_starting:
                return self._count_fast_forward_call()
        self._surplus_call_count += 1
        self._checker.check_surplus_calls(
            self._surplus_call_count, is_early=self._is_early(position)
        )
        return 0

    def _count_fast_forward_call(self) -> int:
        # A single backward pass, such as a sanity check, may precede the first call.
        position_change = 2 if self._surplus_call_count == 1 else 1
        self._surplus_call_count = 0
        self.fast_forward_count += 1
        if self.fast_forward_count >= CHECKED_FAST_FORWARD_COUNT:
            self.unchecked_call_count = MAX_UNCHECKED_CALL_COUNT
        return position_change
