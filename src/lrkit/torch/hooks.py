"""The hooks that a scheduler registers on an optimizer, and the check that it is the only one."""

import weakref
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from lrkit.errors import ScheduleError
from lrkit.schedule import Schedule
from lrkit.torch import _compat
from lrkit.torch.driver import ScheduleDriver
from lrkit.torch.groups import SavedGroup
from lrkit.torch.hyperparameter import Hyperparameter
from lrkit.torch.optimizer_stack import OptimizerStack
from lrkit.torch.saved_position import SavedPosition, read_saved_position, store_scheduler_state
from lrkit.torch.step_hook import StepHook

#: The hooks that control each hyperparameter, by the innermost optimizer and the key.
_active_hooks: "weakref.WeakKeyDictionary[Optimizer, dict[str, OptimizerHooks]]" = (
    weakref.WeakKeyDictionary()
)


class OptimizerHooks:
    """Connects a scheduler to the `step`, `state_dict` and `load_state_dict` of one optimizer.

    The optimizer keeps this object alive, but not the scheduler's driver: the hooks of a discarded
    scheduler do nothing.

    Attributes:
        is_scheduler_in_use: Returns False while a trainer has substituted another scheduler.
        had_scheduler: Whether another scheduler has controlled the optimizer in this process.
        step_hooks: The step hook of each of the stack's hook targets.
    """

    def __init__(
        self, stack: OptimizerStack, index: int, hyperparameter: Hyperparameter, schedule: Schedule
    ) -> None:
        """Check that the scheduler's optimizer at `index` has no other. This changes nothing yet.

        Raises:
            ScheduleError: Another scheduler for the same key is attached and has not been stepped.
        """
        self.is_scheduler_in_use: Callable[[], bool] = lambda: True
        self.step_hooks: list[StepHook] = []
        self._get_driver: Callable[[], ScheduleDriver | None] = lambda: None
        self._get_optimizer = weakref.ref(stack.argument)
        self._index = index
        self._hyperparameter = hyperparameter
        innermost_optimizer = [stack.owner, *stack.hook_targets][-1]
        self._hooks_by_key = _active_hooks.setdefault(innermost_optimizer, {})
        self._had_stepped_with_builtin = _compat.has_stepped_with_builtin_scheduler(stack.argument)
        self._group_sharers: list[weakref.ref[Optimizer]] = []
        self._saved_groups: list[SavedGroup] = []
        self._last_saved_position: SavedPosition | None = None

        # A scheduler may follow one that has started, or rebuild one with an equal schedule.
        previous_hooks = self._hooks_by_key.get(self._hyperparameter.key)
        previous_driver = previous_hooks._get_driver() if previous_hooks else None
        self.had_scheduler = bool(previous_hooks or _compat.list_patched_optimizers(stack.argument))
        if previous_driver and previous_driver.step == 0 and previous_driver.schedule != schedule:
            raise _create_conflict_error("another lrkit Scheduler")
        self._reject_builtin_scheduler()

    @property
    def is_active(self) -> bool:
        """Whether the scheduler controls the optimizer."""
        return self._get_attached_driver() is not None and self.is_scheduler_in_use()

    def register_hooks(self, driver: ScheduleDriver, stack: OptimizerStack) -> None:
        """Supersede any previous scheduler of the optimizer, and register the hooks."""
        previous_hooks = self._hooks_by_key.get(self._hyperparameter.key)
        previous_driver = previous_hooks._get_driver() if previous_hooks else None
        if previous_driver:
            previous_driver.counter.mark_superseded()
        for step_hook in previous_hooks.step_hooks if previous_hooks else []:
            step_hook.allow_discarded_scheduler()
        self._hooks_by_key[self._hyperparameter.key] = self
        self._get_driver = weakref.ref(driver)

        for target in stack.hook_targets:
            step_hook = StepHook(driver, target, self._sync_groups)
            self.step_hooks.append(step_hook)
            driver.traced_step_flushers.append(step_hook.flush_traced_step)
            if len(target.param_groups) == len(stack.owner.param_groups):
                target.register_state_dict_post_hook(self._handle_post_save)
                target.register_load_state_dict_pre_hook(self._handle_pre_load)
                target.register_load_state_dict_post_hook(self._handle_post_load)
                self._group_sharers.append(weakref.ref(target))

    def detach_scheduler(self) -> None:
        """Make the hooks do nothing, as if the scheduler had been discarded."""
        self._get_driver = lambda: None
        for step_hook in self.step_hooks:
            step_hook.detach_scheduler()

    def _get_attached_driver(self) -> ScheduleDriver | None:
        driver = self._get_driver()
        return None if driver is None or driver.counter.is_superseded else driver

    def _sync_groups(self, driver: ScheduleDriver, is_first_step: bool) -> None:
        """Check for conflicts before the first step, and schedule a new group before its first."""
        if driver.counter.is_superseded:
            if driver.step == 0:
                raise _create_conflict_error("another lrkit Scheduler")
        elif not is_first_step or driver.writer.get_new_groups():
            driver.move_to(driver.step)
        elif self.is_scheduler_in_use():
            self._reject_builtin_scheduler()

    def _handle_post_save(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        driver = self._get_attached_driver()
        if driver is None:
            return
        scheduler_state = driver.get_state_for_optimizer()
        if scheduler_state is None:
            self._last_saved_position = read_saved_position(optimizer, self._hyperparameter)
        else:
            store_scheduler_state(state_dict, self._hyperparameter, scheduler_state)
            self._last_saved_position = SavedPosition(scheduler_state)

    def _handle_pre_load(self, optimizer: Optimizer, state_dict: object) -> None:
        driver = self._get_attached_driver()
        if driver is not None:
            self._saved_groups = driver.writer.save_groups(self._index)

    def _handle_post_load(self, optimizer: Optimizer) -> None:
        driver = self._get_attached_driver()
        if driver is None:
            return
        # Loading replaces the groups of only this optimizer, and not those of its wrappers.
        for get_sharer in self._group_sharers:
            sharer = get_sharer()
            if sharer is not None:
                sharer.param_groups = optimizer.param_groups
        saved_position = read_saved_position(optimizer, self._hyperparameter)
        driver.writer.restore_groups(optimizer, self._saved_groups)
        # `Accelerator.prepare` saves and reloads the optimizer.
        is_round_trip = saved_position == self._last_saved_position
        driver.counter.is_prepared |= _compat.is_accelerate_initialized()
        driver.handle_optimizer_load(self._index, None if is_round_trip else saved_position)

    def _reject_builtin_scheduler(self) -> None:
        optimizer = self._get_optimizer()
        if self._hyperparameter.key != "lr" or optimizer is None:
            return
        has_stepped = self._had_stepped_with_builtin
        if _compat.has_unstarted_builtin_scheduler(optimizer, has_stepped=has_stepped):
            raise _create_conflict_error("one of torch.optim.lr_scheduler")


def _create_conflict_error(description: str) -> ScheduleError:
    return ScheduleError(
        f"`optimizer` has a second scheduler, {description}, and the two would overwrite each "
        "other's learning rates. Remove one, or pass a single lrkit.chain(…) of both schedules."
    )
