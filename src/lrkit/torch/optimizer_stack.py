"""The objects behind one `optimizer` argument, which may be a wrapper."""

from typing import Any, NamedTuple

from torch.optim import Optimizer

from lrkit.errors import ScheduleError
from lrkit.torch import _compat
from lrkit.torch.wrappers import list_nested_optimizers


class OptimizerStack(NamedTuple):
    """An optimizer and its wrappers.

    Attributes:
        argument: The object that the user passed.
        owner: The optimizer whose parameter groups are scheduled.
        hook_targets: The optimizers that accept hooks and use those groups. A wrapper such as SAM
            may never have its own `step` called.
    """

    argument: Optimizer
    owner: Optimizer
    hook_targets: list[Optimizer]


def resolve_optimizer_stacks(optimizer: Any) -> list[OptimizerStack]:
    """Return a stack for each optimizer in the argument `optimizer` of `Scheduler`.

    Raises:
        ScheduleError: `optimizer` is not an optimizer, a wrapper of one, or a list of those.
    """
    arguments = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    if not arguments:
        raise ScheduleError("`optimizer` is an empty list. Pass at least one optimizer.")
    stacks = [_resolve_stack(argument) for argument in arguments]
    if len({id(stack.owner) for stack in stacks}) < len(stacks):
        raise ScheduleError("`optimizer` lists the same optimizer twice. List each one once.")
    return stacks


def _resolve_stack(argument: Any) -> OptimizerStack:
    nested_optimizers = list_nested_optimizers(argument)
    hookable_optimizers = list(filter(_compat.supports_hooks, nested_optimizers))
    candidate_owners = [
        optimizer
        for optimizer in [*hookable_optimizers, *nested_optimizers]
        if len(optimizer.param_groups) == len(argument.param_groups)
    ]
    if not candidate_owners:
        raise ScheduleError(
            "`optimizer`, the first argument, must be an Optimizer, a wrapper of one Optimizer, or "
            f"a list of those, got a {type(argument).__name__}."
        )
    owner = candidate_owners[0]
    group_ids = set(map(id, owner.param_groups))
    hook_targets = [
        optimizer
        for optimizer in hookable_optimizers
        if not group_ids.isdisjoint(map(id, optimizer.param_groups))
    ]
    return OptimizerStack(argument, owner, hook_targets)
