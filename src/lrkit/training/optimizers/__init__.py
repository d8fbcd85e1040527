"""The registry of the optimizers that `Settings.optimizer` names.

To add an optimizer, write a builder `(model, momentum, weight_decay) -> Optimizer` in a module of
this package, and list it in `_BUILDERS`. Validation, `--help` and shell completion read that list.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

#: The variant that "muon" selects for a model that is tuned for it. It is not a user's choice.
AIRBENCH_MUON = "airbench-muon"

# Builders are imported on first use, so that the command line can list them without PyTorch.
_BUILDERS = {
    "sgd": "sgd:build_sgd",
    "nesterov": "sgd:build_nesterov_sgd",
    "adamw": "adamw:build_adamw",
    "velocity": "sgd:build_velocity_sgd",
    "muon": "muon:build_muon",
    AIRBENCH_MUON: "airbench:build_airbench_muon",
}
OPTIMIZER_NAMES = tuple(name for name in _BUILDERS if name != AIRBENCH_MUON)


def build_optimizer(
    name: str, model: "nn.Module", momentum: float, weight_decay: float
) -> "Optimizer":
    """Build an optimizer with a placeholder learning rate, which a `Scheduler` overwrites.

    Args:
        name: One of `OPTIMIZER_NAMES`, or `AIRBENCH_MUON`.
        model: The model whose trainable parameters are optimized.
        momentum: The momentum or, for AdamW, beta1.
        weight_decay: The weight decay of all parameters except biases.
    """
    builder = resolve_name(f"{__name__}.{_BUILDERS[name]}")
    optimizer: Optimizer = builder(model, momentum, weight_decay)
    return optimizer
