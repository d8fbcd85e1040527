"""Checkpoints on disk, read and averaged without a model.

`open_checkpoint` selects the `CheckpointReader` for a path. To support another format, see
`lrkit.checkpoints.formats`. Importing this package loads no framework.
"""

from typing import TYPE_CHECKING

from lrkit.checkpoints.formats import open_checkpoint
from lrkit.checkpoints.reader import CheckpointReader, TensorInfo
from lrkit.checkpoints.result import AverageResult
from lrkit.lazy_imports import create_lazy_getattr

if TYPE_CHECKING:
    from lrkit.checkpoints.averaging import average_checkpoints

__getattr__ = create_lazy_getattr(__name__, {"average_checkpoints": (".averaging", "torch")})

__all__ = [
    "AverageResult",
    "CheckpointReader",
    "TensorInfo",
    "average_checkpoints",
    "open_checkpoint",
]
