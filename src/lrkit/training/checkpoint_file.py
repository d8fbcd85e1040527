"""`checkpoint.pt`: the state from which a run resumes."""

import io
import zipfile
from typing import NotRequired, TypedDict

import torch
from pydantic import TypeAdapter

from lrkit.atomic_io import write_atomically
from lrkit.errors import InputError
from lrkit.runs import Evaluation, RunDirectory
from lrkit.runs.records import Preview
from lrkit.training.strategy import TrainingState


class _StoredHistory(TypedDict):
    """The entries besides the training state. Those that are not required are new in format 2."""

    step: int
    seconds: float
    scores: list[Evaluation]
    snapshots: list[int]
    previews: NotRequired[list[Preview]]
    log_checksum: NotRequired[int | None]


class Checkpoint(TrainingState):
    """The training state, the step count, the `RunHistory` and the CRC-32 of the log so far."""

    step: int
    seconds: float
    scores: list[Evaluation]
    snapshots: list[int]
    previews: list[Preview]
    log_checksum: int | None


def read_checkpoint(directory: RunDirectory) -> Checkpoint | None:
    """Read a run's checkpoint without running code from it, or return None if there is none.

    Raises:
        InputError: The file is corrupt, or contains objects other than tensors and numbers.
    """
    path = directory.checkpoint_path
    if not path.exists():
        return None
    fix = "Restore it, or delete it to restart training."
    with path.open("rb") as file:
        try:
            # The archive has a CRC-32 of every tensor, which torch.load does not verify.
            with zipfile.ZipFile(file) as archive:
                damaged_name = archive.testzip()
            if damaged_name is None:
                file.seek(0)
                contents = torch.load(file, "cpu", weights_only=True)
                history = TypeAdapter(_StoredHistory).validate_python(contents)
                return Checkpoint(
                    model=contents["model"],
                    optimizer=contents["optimizer"],
                    step=history["step"],
                    seconds=history["seconds"],
                    scores=history["scores"],
                    snapshots=history["snapshots"],
                    previews=history.get("previews", []),
                    log_checksum=history.get("log_checksum"),
                )
        except Exception as error:  # a corrupt archive or pickle can raise any exception
            raise InputError(
                f"{path} is corrupt, or contains objects other than tensors and numbers. {fix}"
            ) from error
    raise InputError(f"{path} is corrupt: the checksum of {damaged_name} does not match. {fix}")


def write_checkpoint(directory: RunDirectory, checkpoint: Checkpoint) -> None:
    """Replace the checkpoint of a run atomically."""
    # Serialized in memory, because torch.save omits the cause of a failed write.
    buffer = io.BytesIO()
    previous_option = torch.serialization.get_crc32_options()  # a task may have disabled checksums
    torch.serialization.set_crc32_options(True)
    try:
        torch.save(checkpoint, buffer)
    finally:
        torch.serialization.set_crc32_options(previous_option)
    with write_atomically(directory.checkpoint_path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())
