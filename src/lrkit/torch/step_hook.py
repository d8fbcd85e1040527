"""The hook through which a scheduler learns of each `optimizer.step()`."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from math import isclose
from typing import Any

from torch import Tensor
from torch.compiler import disable, is_dynamo_compiling
from torch.optim import Optimizer

from lrkit.schedule.group_scales import is_same_lr
from lrkit.torch import _compat
from lrkit.torch.driver import ScheduleDriver
from lrkit.torch.gradient_probe import find_parameter_with_gradient
from lrkit.torch.loop_checks import DiscardedSchedulerCheck
from lrkit.torch.step_counter import OptimizerStep
from lrkit.torch.zero import is_later_partition_step, reject_deepspeed_scheduler


class StepHook:
    """Reports the steps of one optimizer. It keeps neither the optimizer nor the driver alive.

    Args:
        driver: The scheduler's driver.
        optimizer: The optimizer on which the hook is registered.
        sync_groups: Called with the driver before the first step and after the number of
            parameter groups has changed. Its second argument is True for the first step.
    """

    def __init__(
        self,
        driver: ScheduleDriver,
        optimizer: Optimizer,
        sync_groups: Callable[[ScheduleDriver, bool], None],
    ) -> None:
        self._get_driver: Callable[[], ScheduleDriver | None] = weakref.ref(driver)
        self._get_optimizer = weakref.ref(optimizer)
        self._sync_groups = sync_groups
        self._is_checked = driver.counter.checks_loop
        self._bit = driver.counter.get_bit(optimizer)
        self._group_key = driver.writer.hyperparameter.group_key
        self._ratio = 1.0  # of the first group's value to the schedule's
        self._group_count = 0
        self._scales = [driver.writer.get_scale(group) for group in optimizer.param_groups]
        self._is_step_running = False
        self._has_traced_step = False
        self._traced_found_inf: Any = None
        self._parameter_with_gradient: Tensor | None = None
        self._discard_check = _create_discard_check(driver, optimizer)
        optimizer.register_step_pre_hook(self._handle_pre_step)
        optimizer.register_step_post_hook(self._handle_post_step)

    def detach_scheduler(self) -> None:
        """Make the hook do nothing."""
        self._get_driver = lambda: None
        self.allow_discarded_scheduler()

    def allow_discarded_scheduler(self) -> None:
        """Let the optimizer step on after the scheduler is discarded."""
        self._discard_check = None

    def flush_traced_step(self) -> None:
        """Report a step that ran inside a compiled graph, if there was one."""
        if not self._has_traced_step:
            return
        self._has_traced_step = False
        driver = self._get_driver()
        optimizer = self._get_optimizer()
        if driver is not None and optimizer is not None:
            self._report_step(driver, optimizer, self._traced_found_inf, has_closure=True)

    def _handle_pre_step(
        self, optimizer: Optimizer, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        driver = self._get_driver()
        if driver is None:
            if self._discard_check is not None and not is_dynamo_compiling():
                self._discard_check.check_step(optimizer)
            return
        if self._is_step_running:  # a subclass calls `super().step()`, or a failed step is retried
            return
        if is_dynamo_compiling():  # a traced count would recompile whenever it changes
            if self._has_traced_step and self._is_checked:
                self._flush_outside_graph()
            self._has_traced_step = True
            self._traced_found_inf = _compat.get_overflow_flag(optimizer)
            self._is_step_running = True
            return

        counter = driver.counter
        groups = optimizer.param_groups
        value = groups[0][self._group_key]
        parameter = self._parameter_with_gradient
        if (
            counter.awaited_mask & self._bit
            and not counter.unchecked_call_count
            and len(groups) == self._group_count
            and (type(value) is not float or isclose(value, driver.writer.value * self._ratio))
            and (parameter is None or parameter.grad is not None)
            and "found_inf" not in optimizer.__dict__
            and not (kwargs and _compat.is_state_initialization(optimizer, kwargs))
        ):
            if counter.awaited_mask == self._bit:
                counter.awaited_mask = counter.steady_mask
                counter.unchecked_call_count = 1
            else:
                counter.awaited_mask ^= self._bit
        else:
            self._handle_irregular_step(driver, optimizer, args, kwargs)
        self._is_step_running = True

    def _handle_post_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        self._is_step_running = False

    @disable(reason="several optimizer steps per scheduler.step(): pass `count_calls=True`")  # type: ignore[untyped-decorator]
    def _flush_outside_graph(self) -> None:
        self.flush_traced_step()

    @disable  # type: ignore[untyped-decorator]
    def _handle_irregular_step(
        self,
        driver: ScheduleDriver,
        optimizer: Optimizer,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        if _compat.is_state_initialization(optimizer, kwargs) or is_later_partition_step(optimizer):
            return
        self.flush_traced_step()
        has_closure = any(map(callable, [*args[1:], *kwargs.values()]))
        found_inf = _compat.get_overflow_flag(optimizer)
        self._report_step(driver, optimizer, found_inf, has_closure=has_closure)

    def _report_step(
        self, driver: ScheduleDriver, optimizer: Optimizer, found_inf: Any, *, has_closure: bool
    ) -> None:
        """Report a step to the scheduler. Every step outside the fast path passes through here."""
        if len(optimizer.param_groups) != self._group_count:
            self._sync_groups(driver, self._group_count == 0)
            self._group_count = len(optimizer.param_groups)
        if driver.counter.is_superseded:
            return
        if driver.step:
            self.allow_discarded_scheduler()
        parameter = find_parameter_with_gradient(optimizer)
        if parameter is not None:
            self._parameter_with_gradient = parameter
        step = OptimizerStep(
            optimizer,
            found_inf,
            has_gradients=has_closure or parameter is not None,
            is_overwritten=self._is_checked and self._has_overwritten_value(driver, optimizer),
        )
        if step.is_overwritten and driver.counter.is_starting:
            reject_deepspeed_scheduler(optimizer)
        value = optimizer.param_groups[0][self._group_key]
        if type(value) is float and driver.writer.value and not step.is_overwritten:
            self._ratio = value / driver.writer.value
        driver.count_optimizer_step(step)

    def _has_overwritten_value(self, driver: ScheduleDriver, optimizer: Optimizer) -> bool:
        """Return whether a group has another number than the scheduler wrote."""
        writer = driver.writer
        previous_scales = self._scales
        self._scales = [writer.get_scale(group) for group in optimizer.param_groups]
        if self._scales != previous_scales:  # a new scale applies from the next write
            return False
        for group, scale in zip(optimizer.param_groups, self._scales, strict=True):
            value = writer.hyperparameter.get_value(group)
            if isinstance(value, int | float) and writer.hyperparameter.initial_key in group:
                unscaled_value = writer.compute_unscaled_value(group, writer.value, driver.step)
                if not is_same_lr(value, unscaled_value * scale):
                    return True
        return False


def _create_discard_check(
    driver: ScheduleDriver, optimizer: Optimizer
) -> DiscardedSchedulerCheck | None:
    lr = optimizer.param_groups[0].get("lr")
    is_checked = driver.counter.checks_loop and driver.writer.hyperparameter.key == "lr"
    first_phase = next(driver.schedule.phases())
    is_constant = first_phase.shape == "constant" and first_phase.end == driver.schedule.total
    if not is_checked or is_constant or not isinstance(lr, float):
        return None
    return DiscardedSchedulerCheck(driver.schedule, lr)
