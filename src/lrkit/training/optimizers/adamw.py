"""Adam with decoupled weight decay."""

from torch import nn
from torch.optim import AdamW, Optimizer

from lrkit.training.optimizers.common import (
    PLACEHOLDER_LR,
    build_parameter_groups,
    supports_fused_step,
)

BETA2 = 0.99


def build_adamw(model: nn.Module, momentum: float, weight_decay: float) -> Optimizer:
    """Build PyTorch's AdamW with `momentum` as beta1, and no weight decay on vectors."""
    return AdamW(
        build_parameter_groups(model, weight_decay, decays_vectors=False),
        lr=PLACEHOLDER_LR,
        betas=(momentum, BETA2),
        fused=supports_fused_step(model),
    )
