"""Stochastic gradient descent with three forms of momentum."""

from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Optimizer

from lrkit.training.optimizers.common import (
    PLACEHOLDER_LR,
    MomentumOptimizer,
    build_parameter_groups,
    supports_fused_step,
)


class VelocitySGD(MomentumOptimizer):
    """Momentum as in the SGDR paper, with the learning rate inside the velocity.

    With momentum μ, learning rate η and gradient g: v ← μv − ηg, x ← x + v.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group, parameter, gradient, velocity in self.iterate_parameters():
            velocity.mul_(group["momentum"]).sub_(gradient, alpha=group["lr"])
            parameter.add_(velocity)


def build_sgd(
    model: nn.Module, momentum: float, weight_decay: float, *, nesterov: bool = False
) -> Optimizer:
    """Build PyTorch's SGD."""
    return SGD(
        build_parameter_groups(model, weight_decay),
        lr=PLACEHOLDER_LR,
        momentum=momentum,
        nesterov=nesterov,
        fused=supports_fused_step(model),
    )


def build_nesterov_sgd(model: nn.Module, momentum: float, weight_decay: float) -> Optimizer:
    """Build SGD with Nesterov momentum, or plain SGD if `momentum` is 0."""
    return build_sgd(model, momentum, weight_decay, nesterov=momentum > 0)


def build_velocity_sgd(model: nn.Module, momentum: float, weight_decay: float) -> Optimizer:
    """Build a `VelocitySGD`."""
    return VelocitySGD(build_parameter_groups(model, weight_decay), momentum)
