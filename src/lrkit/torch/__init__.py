"""Schedules in PyTorch."""

from typing import TYPE_CHECKING

from lrkit.errors import require_extra
from lrkit.lazy_imports import create_lazy_getattr

with require_extra("torch"):
    import torch  # noqa: F401  (reports a missing extra on `import lrkit.torch`)

if TYPE_CHECKING:
    from lrkit.torch.plateau import Plateau
    from lrkit.torch.scheduler import Scheduler

__all__ = ["Plateau", "Scheduler"]

# `Scheduler` imports PyTorch's compiler, which inference with `model_utils` does not need.
__getattr__ = create_lazy_getattr(
    __name__, {"Plateau": (".plateau", "torch"), "Scheduler": (".scheduler", "torch")}
)
