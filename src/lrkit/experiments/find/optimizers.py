"""Validation and cloning of the optimizer that is passed to `find`."""

import copy
from typing import Any

from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from lrkit.errors import InputError
from lrkit.schedule.group_scales import compute_group_scales
from lrkit.torch.wrappers import unwrap_optimizer


def list_parameters(optimizer: Optimizer) -> list[Tensor]:
    """Return the parameters of all parameter groups of `optimizer`."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def validate_optimizer(optimizer: Optimizer, model: nn.Module) -> None:
    """Raise `InputError` unless `optimizer` trains `model` and can follow a schedule."""
    if not isinstance(optimizer, Optimizer):
        raise InputError(
            f"optimizer must be a torch.optim.Optimizer, got {type(optimizer).__name__}. Pass the "
            "model, its optimizer and the loader, in that order."
        )
    if isinstance(optimizer, LBFGS):
        raise InputError("LBFGS selects its step size by line search and needs no schedule.")
    if set(list_parameters(optimizer)).isdisjoint(model.parameters()):
        raise InputError(
            "`optimizer` contains none of the model's parameters. Build it from `model`."
        )


def compute_lr_scales(optimizer: Optimizer) -> list[float]:
    """Return the factor that multiplies the schedule in each parameter group.

    The factor is the group's `lr_scale`, or else its learning rate divided by the highest learning
    rate among the groups that have no `lr_scale`.

    Raises:
        InputError: A parameter group has no learning rate.
    """
    groups = optimizer.param_groups
    if any(group.get("lr") is None for group in groups):
        raise InputError(
            f"{type(optimizer).__name__} has a parameter group with no lr, so there is no learning "
            "rate to find."
        )
    lrs = [float(group.get("initial_lr", group["lr"])) for group in groups]
    explicit_scales = [group.get("lr_scale") for group in groups]
    unscaled_lrs = [lr for lr, scale in zip(lrs, explicit_scales, strict=True) if scale is None]
    return compute_group_scales(lrs, explicit_scales, max(unscaled_lrs, default=1.0))


def clone_optimizer(optimizer: Optimizer) -> Optimizer:
    """Return an optimizer of the same parameters, with a copy of the state and no hooks.

    No scheduler is attached to the clone, and each of its parameter groups has an `lr_scale`.
    """
    base_optimizer = unwrap_optimizer(optimizer)
    # `copy.deepcopy(base_optimizer)` would drop the attributes that a subclass has added.
    optimizer_clone = object.__new__(type(base_optimizer))
    attributes = {
        name: type(value)() if name.endswith("_hooks") else value
        for name, value in vars(base_optimizer).items()
        if name != "step"  # a PyTorch scheduler's wrapper, which steps the original
    }
    # `deepcopy` substitutes the objects in its memo, so the parameters are shared and not copied.
    memo: dict[int, Any] = {
        id(parameter): parameter for parameter in list_parameters(base_optimizer)
    }
    memo[id(base_optimizer)] = optimizer_clone
    vars(optimizer_clone).update(copy.deepcopy(attributes, memo))
    lr_scales = compute_lr_scales(base_optimizer)
    for group, scale in zip(optimizer_clone.param_groups, lr_scales, strict=True):
        group["lr_scale"] = scale
    return optimizer_clone
