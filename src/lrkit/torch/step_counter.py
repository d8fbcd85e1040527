"""The counter that advances the schedule by the calls of `Scheduler.step()`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from lrkit.errors import ScheduleError
from lrkit.schedule import Schedule
from lrkit.torch import _compat
from lrkit.torch.optimizer_stack import OptimizerStack
from lrkit.torch.overflow import OverflowFlag

#: The `unchecked_call_count` while every call counts. CPython's arithmetic is fastest below 2**30.
MAX_UNCHECKED_CALL_COUNT = 10**9


class OptimizerStep(NamedTuple):
    """An optimizer step that is about to run.

    Attributes:
        optimizer: The hook target that steps.
        found_inf: A device tensor that is true if the step changes no weights. It is None unless a
            `GradScaler` steps a fused optimizer.
        has_gradients: Whether the step has gradients to apply, or a closure that computes them.
        is_overwritten: Whether other code has replaced a scheduled value.
    """

    optimizer: Optimizer
    found_inf: Any
    has_gradients: bool
    is_overwritten: bool


@dataclass
class PendingSteps:
    """The steps of one optimizer that the schedule has not counted yet.

    Attributes:
        count: Their number.
        overflow_flag: Whether the latest one was skipped, if it had a `found_inf`.
        backward_id: The backward pass in whose gradient hook the latest one ran, or None.
        has_gradients: Whether any of them had gradients.
    """

    count: int = 0
    overflow_flag: OverflowFlag | None = None
    backward_id: int | None = None
    has_gradients: bool = field(default=False, compare=False)


class StepCounter:
    """Counts each call of `Scheduler.step()`, unless a loss scaler or Accelerate skipped its step.

    Args:
        stacks: The scheduler's optimizers.
        scaler: The `GradScaler` that the user passed.

    Attributes:
        unchecked_call_count: The number of coming calls that count without any check.
        steady_mask: The bits of the optimizers that step once per call in a regular loop, or 0.
            Such steps take the fast path: they are not reported, and the last of them sets
            `unchecked_call_count` to 1.
        awaited_mask: The bits of `steady_mask` whose optimizers have yet to step.
        is_superseded: Whether another scheduler has replaced this one on any of the optimizers.
        is_prepared: Whether `Accelerator.prepare` is known to have wrapped an optimizer.
        requires_optimizer_step: Whether a call counts only after an optimizer step.
        has_stepped: Whether an optimizer has ever stepped.
        window_count: The number of reported optimizer steps since `restart`. Several steps for one
            call count as one.
        applied_step_count: The number of those that were counted and not skipped.
        fast_forward_count: The number of calls since `restart` that are known to be a fast-forward.
        has_applied_gradients: Whether a reported optimizer step since `restart` had gradients.
        has_dummy_step: Whether the first optimizer step since `restart` is known to be a dummy.
    """

    #: Whether the counter checks the loop.
    checks_loop = False

    def __init__(self, stacks: Sequence[OptimizerStack], scaler: GradScaler | None) -> None:
        self.unchecked_call_count = 0
        self.steady_mask = 0
        self.awaited_mask = 0
        self.is_superseded = False
        self.is_prepared = any(_compat.is_accelerate_wrapper(stack.argument) for stack in stacks)
        self.requires_optimizer_step = scaler is not None and scaler.is_enabled()
        self.has_stepped = False
        self._stacks = stacks
        self._targets = [target for stack in stacks for target in stack.hook_targets]
        self._bits = {id(target): 1 << index for index, target in enumerate(self._targets)}
        self._scaler = scaler
        self._pending_steps: dict[int, PendingSteps] = {}  # by the optimizer's `id`
        self.restart()

    @property
    def is_starting(self) -> bool:
        """Whether at most one optimizer step, which may be a dummy, has followed `restart`."""
        return self.window_count <= 1

    @property
    def has_unread_flags(self) -> bool:
        """Whether the last counted step may turn out to have been skipped on the device."""
        return bool(self._unread_flags)

    @property
    def has_pending_flags(self) -> bool:
        """Whether a step that is not counted yet may have been skipped on the device."""
        return any(steps.overflow_flag for steps in self._pending_steps.values())

    @property
    def has_missing_calls(self) -> bool:
        """Whether the latest optimizer steps lack calls, and no error has reported that yet."""
        return False

    def get_bit(self, optimizer: Optimizer) -> int:
        """Return the bit of a hook target in `steady_mask`."""
        return self._bits[id(optimizer)]

    def restart(self) -> None:
        """Forget the earlier steps, since the position has been set or loaded."""
        self.leave_fast_path()
        self.window_count = 0
        self.applied_step_count = 0
        self.fast_forward_count = 0
        self.has_applied_gradients = False
        self.has_dummy_step = False
        self._unread_flags: list[OverflowFlag] = []

    def mark_superseded(self) -> None:
        """Make every later call of `count_call` an error."""
        self.leave_fast_path()
        self.is_superseded = True

    def leave_fast_path(self) -> None:
        """Make the next optimizer step and the next call take the checked path."""
        stepped_mask = self._get_unreported_mask()
        if stepped_mask:
            self._pending_steps = {
                optimizer_id: PendingSteps(count=1, has_gradients=True)
                for optimizer_id, bit in self._bits.items()
                if bit & stepped_mask
            }
        self.steady_mask = 0
        self.awaited_mask = 0
        self.unchecked_call_count = 0

    def count_optimizer_step(self, step: OptimizerStep, schedule: Schedule, position: int) -> int:
        """Record an optimizer step before it runs, and return the change of the position.

        Args:
            step: The optimizer step.
            schedule: The bound schedule.
            position: The number of steps that the schedule has counted.
        """
        self.window_count += not self._pending_steps
        self._record_step(step)
        return 0

    def count_call(self, position: int) -> int:
        """Record a call of `Scheduler.step()` at `position`, and return the position's change.

        Raises:
            ScheduleError: Another scheduler has superseded this one.
        """
        if self.is_superseded:
            raise ScheduleError(
                "A second Scheduler controls `optimizer`. Call step() only on that one."
            )
        self.leave_fast_path()
        if not self._targets:  # the optimizers accept no hooks
            self.unchecked_call_count = MAX_UNCHECKED_CALL_COUNT
            return 1
        if not self._pending_steps:
            return self._count_surplus_call(position)
        is_regular = self._is_regular_window() and not self.is_starting
        stepped_mask = sum(self._bits[optimizer_id] for optimizer_id in self._pending_steps)
        position_change = self._count_pending_steps(position)
        if is_regular:
            self.steady_mask = stepped_mask
            self.awaited_mask = stepped_mask
        return position_change

    def count_uncounted_steps(self, *, may_wait: bool) -> int:
        """Return the number of completed steps whose call of `Scheduler.step()` is still to come.

        Args:
            may_wait: Whether to wait for the device, rather than assume that no step was skipped.
        """
        return 0

    def read_overflow_flags(self) -> int:
        """Wait for any deferred flags, and return the change of the position: 0 or -1."""
        flags = self._unread_flags
        self._unread_flags = []
        if not flags or not all(flag.read_value() for flag in flags):
            return 0
        self.applied_step_count -= 1
        return -1

    def _get_unreported_mask(self) -> int:
        """Return the bits of the optimizers that have stepped on the fast path since the call."""
        if self.unchecked_call_count:
            return self.steady_mask
        return self.steady_mask ^ self.awaited_mask

    def _record_step(self, step: OptimizerStep) -> PendingSteps:
        self.has_stepped = True
        self.has_applied_gradients |= step.has_gradients
        pending_steps = self._pending_steps.setdefault(id(step.optimizer), PendingSteps())
        pending_steps.count += 1
        pending_steps.has_gradients |= step.has_gradients
        has_flag = step.found_inf is not None and not _compat.is_capturing_cuda_graph(
            step.optimizer
        )
        pending_steps.overflow_flag = OverflowFlag(step.found_inf) if has_flag else None
        pending_steps.backward_id = _compat.get_backward_id()
        return pending_steps

    def _is_regular_window(self) -> bool:
        """Return whether the pending steps could have taken the fast path."""
        return all(steps == PendingSteps(count=1) for steps in self._pending_steps.values())

    def _get_pending_flags(self) -> list[OverflowFlag]:
        """Return flags that are all true if the pending step changed no weights, or no flags."""
        flags = [
            steps.overflow_flag for steps in self._pending_steps.values() if steps.overflow_flag
        ]
        return flags if len(flags) == len(self._pending_steps) else []

    def _count_pending_steps(self, position: int) -> int:
        self._unread_flags = self._get_pending_flags()
        self._pending_steps = {}
        self.applied_step_count += 1
        if any(flag.is_deferred for flag in self._unread_flags):
            return 1
        return 1 + self.read_overflow_flags()

    def _count_surplus_call(self, position: int) -> int:
        """Count a call that follows no optimizer step."""
        if self.requires_optimizer_step and not self.is_prepared:
            return 0
        if not _compat.is_accelerate_initialized():
            self.unchecked_call_count = MAX_UNCHECKED_CALL_COUNT
        return 0 if self._is_caused_by_accelerate() else 1

    def _is_caused_by_accelerate(self) -> bool:
        """Return whether Accelerate explains a call that follows no optimizer step.

        It calls a prepared scheduler once per process, and its documented loop calls an unprepared
        one after each micro-batch. But the `Accelerator` may also belong to another model.
        """
        if not _compat.is_accelerate_initialized():
            return False
        if _compat.is_accelerate_accumulating():
            return True
        if any(_compat.has_accelerate_attempted_scaled_step(stack.owner) for stack in self._stacks):
            return True
        if _compat.is_accelerate_distributed():
            return self.has_stepped
        return self.is_prepared and self.has_stepped and not self._has_only_dummy_step

    @property
    def _has_only_dummy_step(self) -> bool:
        return self.has_dummy_step and self.is_starting
