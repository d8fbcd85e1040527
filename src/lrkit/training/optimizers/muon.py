"""Muon (Jordan et al., 2024) for any model."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from lrkit.training.optimizers.adamw import BETA2
from lrkit.training.optimizers.common import PLACEHOLDER_LR, ParameterGroup, build_parameter_groups
from lrkit.training.optimizers.newton_schulz import orthogonalize_matrix

_NEWTON_SCHULZ_ITERATIONS = 5
_ADAM_EPSILON = 1e-8


class Muon(Optimizer):
    """Muon for the groups with `is_orthogonalized`, and AdamW for the others.

    The update of a matrix is that of `torch.optim.Muon` with its defaults, computed in float32.
    That class accepts neither vectors nor convolutions, which are flattened here to one row per
    filter. Weight decay is decoupled, and `momentum` is also AdamW's beta1.
    """

    def __init__(self, groups: list[ParameterGroup], momentum: float) -> None:
        super().__init__(groups, {"lr": PLACEHOLDER_LR, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            update = self._apply_muon if group["is_orthogonalized"] else self._apply_adamw
            for parameter in group["params"]:
                if parameter.grad is not None:
                    update(group, parameter, parameter.grad.to_dense())

    def _apply_muon(self, group: ParameterGroup, parameter: Tensor, gradient: Tensor) -> None:
        state = self.state[parameter]
        if not state:
            state["velocity"] = torch.zeros_like(parameter)
        velocity = state["velocity"].lerp_(gradient, 1 - group["momentum"])
        direction = gradient.lerp(velocity, group["momentum"]).flatten(1).float()
        row_count, column_count = direction.shape
        if row_count > column_count:
            direction = orthogonalize_matrix(direction.T, _NEWTON_SCHULZ_ITERATIONS).T
            direction *= math.sqrt(row_count / column_count)
        else:
            direction = orthogonalize_matrix(direction, _NEWTON_SCHULZ_ITERATIONS)
        parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.sub_(direction.reshape(parameter.shape), alpha=group["lr"])

    def _apply_adamw(self, group: ParameterGroup, parameter: Tensor, gradient: Tensor) -> None:
        state = self.state[parameter]
        if not state:
            state["step"] = torch.tensor(0.0)
            state["exp_avg"] = torch.zeros_like(parameter)
            state["exp_avg_sq"] = torch.zeros_like(parameter)
        adamw(
            [parameter],
            [gradient],
            [state["exp_avg"]],
            [state["exp_avg_sq"]],
            [],
            [state["step"]],
            foreach=False,
            amsgrad=False,
            beta1=group["momentum"],
            beta2=BETA2,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=_ADAM_EPSILON,
            maximize=False,
        )


def build_muon(model: nn.Module, momentum: float, weight_decay: float) -> Optimizer:
    """Build a `Muon` that orthogonalizes every real matrix and filter, except embedding tables."""
    embedding_tables = {
        module.weight
        for module in model.modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag)
    }

    def is_matrix(parameter: Tensor) -> bool:
        is_real_matrix = parameter.ndim >= 2 and parameter.is_floating_point()
        return is_real_matrix and parameter not in embedding_tables

    groups = []
    for group in build_parameter_groups(model, weight_decay, decays_vectors=False):
        for is_orthogonalized in (True, False):
            parameters = [
                parameter
                for parameter in group["params"]
                if is_matrix(parameter) == is_orthogonalized
            ]
            if parameters:
                groups.append(
                    group | {"params": parameters, "is_orthogonalized": is_orthogonalized}
                )
    return Muon(groups, momentum)
