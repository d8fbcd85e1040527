"""The contents of an optimizer: the optimizers that it wraps, and its parameters."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer


def unwrap_optimizer(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer inside a wrapper such as Accelerate's or Lightning's, or else itself."""
    inner_optimizer = getattr(optimizer, "optimizer", None)
    if isinstance(inner_optimizer, Optimizer):
        return unwrap_optimizer(inner_optimizer)
    return optimizer


def list_nested_optimizers(wrapper: Any) -> list[Optimizer]:
    """Return each `Optimizer` among `wrapper` and those inside it, the outermost first."""
    return [value for value in list_nested_wrappers(wrapper) if isinstance(value, Optimizer)]


def list_nested_wrappers(wrapper: Any) -> list[Any]:
    """Return `wrapper` and the wrappers and optimizers inside it, the outermost first.

    A wrapper is any object with `param_groups`. Libraries use different attribute names for the
    wrapped optimizer, such as `base_optimizer` in SAM and `base` in `ScheduleFreeWrapper`.
    """
    visited_objects: dict[int, Any] = {}
    candidates = [wrapper]
    while candidates:
        candidate = candidates.pop(0)
        has_groups = isinstance(candidate, Optimizer) or hasattr(type(candidate), "param_groups")
        attributes = getattr(candidate, "__dict__", {})
        if id(candidate) in visited_objects or not (has_groups or "param_groups" in attributes):
            continue
        visited_objects[id(candidate)] = candidate
        candidates.append(getattr(candidate, "optimizer", None))
        for value in attributes.values():
            candidates.extend(value if isinstance(value, list | tuple) else [value])
    return list(visited_objects.values())


def list_parameters(optimizer: Optimizer) -> list[Tensor]:
    """Return the parameters of all groups of `optimizer`."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
