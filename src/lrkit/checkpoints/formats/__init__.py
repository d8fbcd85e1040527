"""The checkpoint formats, one module each, and their registry.

To add a format, subclass `CheckpointReader` in a new module of this package and list the class in
`READER_CLASSES`. Import the format's library when a checkpoint is opened, not at module level, so
that it is required only by the users of that format.
"""

from os import PathLike
from pathlib import Path

from lrkit.checkpoints.formats.deepspeed import DeepSpeedReader
from lrkit.checkpoints.formats.distributed import DistributedReader
from lrkit.checkpoints.formats.peft import PeftReader
from lrkit.checkpoints.formats.pretrained import PretrainedReader
from lrkit.checkpoints.formats.pytorch import PyTorchReader
from lrkit.checkpoints.formats.safetensors import SafetensorsReader
from lrkit.checkpoints.formats.snapshot_average import SnapshotMemberReader
from lrkit.checkpoints.reader import CheckpointReader, Framework
from lrkit.errors import InputError

#: The first class whose `can_read` accepts a path opens it, so a format precedes its container.
READER_CLASSES: tuple[type[CheckpointReader], ...] = (
    SnapshotMemberReader,
    SafetensorsReader,
    PyTorchReader,
    PeftReader,
    PretrainedReader,
    DistributedReader,
    DeepSpeedReader,
)


def open_checkpoint(path: str | PathLike[str], framework: Framework = "numpy") -> CheckpointReader:
    """Open a checkpoint in any supported format.

    Args:
        path: The checkpoint's file or directory.
        framework: `"numpy"` or `"torch"`, the library whose array type `read_tensor` returns.

    Returns:
        An open reader. Use it as a context manager, or call its `close`.

    Raises:
        InputError: `path` does not exist, has an unsupported format, or is corrupt.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise InputError(f"The checkpoint {path} does not exist.")
    for reader_class in READER_CLASSES:
        if reader_class.can_read(path):
            return reader_class(path, framework)
    format_names = ", ".join(reader_class.format_name for reader_class in READER_CLASSES)
    raise InputError(f"{path} is not a checkpoint in a supported format ({format_names}).")
