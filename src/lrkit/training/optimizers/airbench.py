"""The variant of Muon in Keller Jordan's airbench, for which the `quick` model is tuned."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lrkit.training.optimizers.common import MomentumOptimizer, build_parameter_groups
from lrkit.training.optimizers.newton_schulz import orthogonalize_matrix

_NEWTON_SCHULZ_ITERATIONS = 3
#: The learning rate of parameters other than filters, as a multiple of that of the filters.
_NON_FILTER_LR_SCALE = 8.0


class AirbenchMuon(MomentumOptimizer):
    """Nesterov momentum that orthogonalizes the update of every convolution.

    Filters are rescaled to unit norm, so the learning rate is the relative change per step. This
    suits convolutions that are followed by a normalization layer. Other parameters take standard
    Nesterov steps, at a multiple of the learning rate.
    """

    @staticmethod
    def get_lr_scale(parameter: Tensor) -> float:
        """Return the factor of the group's learning rate for `parameter`."""
        return 1.0 if _is_filter(parameter) else _NON_FILTER_LR_SCALE

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group, parameter, gradient, velocity in self.iterate_parameters():
            velocity.mul_(group["momentum"]).add_(gradient)
            direction = gradient.add_(velocity, alpha=group["momentum"])
            if _is_filter(parameter):
                parameter.mul_(len(parameter) ** 0.5 / parameter.norm())
                matrix = orthogonalize_matrix(direction.flatten(1), _NEWTON_SCHULZ_ITERATIONS)
                direction = matrix.view(parameter.shape)
            parameter.sub_(direction, alpha=group["lr"] * self.get_lr_scale(parameter))


def build_airbench_muon(model: nn.Module, momentum: float, weight_decay: float) -> Optimizer:
    """Build an `AirbenchMuon`."""
    return AirbenchMuon(build_parameter_groups(model, weight_decay), momentum)


def _is_filter(parameter: Tensor) -> bool:
    return parameter.ndim > 2
