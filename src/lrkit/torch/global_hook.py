"""The single hook that reports the steps of every optimizer in this process."""

from functools import cache
from typing import Protocol
from weakref import WeakSet

from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from lrkit.torch.zero import is_later_partition_step


class StepListener(Protocol):
    """An object that records optimizer steps."""

    def record_step(self, optimizer: Optimizer) -> None:
        """Record a completed step of `optimizer`."""


_listeners: WeakSet[StepListener] = WeakSet()


def add_step_listener(listener: StepListener) -> None:
    """Report the step of every optimizer to `listener`, without keeping it alive."""
    _register_hook()
    _listeners.add(listener)


@cache
def _register_hook() -> None:
    # It is never removed: the garbage collector could do so while PyTorch iterates over its hooks.
    # It is a post-hook, since the first call may come while PyTorch iterates over the pre-hooks.
    register_optimizer_step_post_hook(_notify_listeners)


def _notify_listeners(optimizer: Optimizer, args: object, kwargs: object) -> None:
    if is_dynamo_compiling():  # a traced count would recompile whenever it changes
        return
    if not is_later_partition_step(optimizer):
        for listener in list(_listeners):
            listener.record_step(optimizer)
