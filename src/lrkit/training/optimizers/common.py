"""Parameter groups and momentum state, which several optimizers share."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

type ParameterGroup = dict[str, Any]

#: The learning rate of a new optimizer. The scheduler overwrites it before the first step.
PLACEHOLDER_LR = 1.0


def build_parameter_groups(
    model: nn.Module, weight_decay: float, *, decays_vectors: bool = True
) -> list[ParameterGroup]:
    """Split the trainable parameters into a group with weight decay and a group without.

    Args:
        model: The model to optimize.
        weight_decay: The weight decay of the first group. Biases are never in that group.
        decays_vectors: Whether parameters with fewer than two axes, such as the gains of
            normalization layers, are in the first group.

    Returns:
        The groups that are not empty.
    """
    decayed_parameters = []
    exempt_parameters = []
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        if name.endswith("bias") or (parameter.ndim < 2 and not decays_vectors):
            exempt_parameters.append(parameter)
        else:
            decayed_parameters.append(parameter)
    groups = [
        {"params": decayed_parameters, "weight_decay": weight_decay},
        {"params": exempt_parameters, "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def supports_fused_step(model: nn.Module) -> bool:
    """Return whether PyTorch's fused optimizer kernels accept all trainable parameters."""
    return all(
        parameter.is_floating_point() and parameter.device.type in ("cpu", "cuda")
        for parameter in model.parameters()
        if parameter.requires_grad
    )


class MomentumOptimizer(Optimizer):
    """The base of optimizers whose state is one velocity tensor per parameter."""

    def __init__(self, groups: list[ParameterGroup], momentum: float) -> None:
        super().__init__(groups, {"lr": PLACEHOLDER_LR, "momentum": momentum})

    def iterate_parameters(self) -> Iterator[tuple[ParameterGroup, Tensor, Tensor, Tensor]]:
        """Yield `(group, parameter, gradient, velocity)` for every parameter with a gradient.

        The gradient is a new tensor that includes the weight decay.
        """
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]
                if not state:
                    state["velocity"] = torch.zeros_like(parameter)
                gradient = parameter.grad.add(parameter, alpha=group["weight_decay"])
                yield group, parameter, gradient, state["velocity"]
