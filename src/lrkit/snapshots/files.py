"""Operations on single snapshot files: writing, archiving and validating."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from lrkit.atomic_io import PARTIAL_SUFFIX, SAFETENSORS_TEMPORARY_PATTERN, write_atomically
from lrkit.checkpoints import CheckpointReader
from lrkit.checkpoints.formats.snapshot import ARCHIVE_DIRECTORY_NAME, write_snapshot_file
from lrkit.checkpoints.host_tensor import HostTensor
from lrkit.errors import InputError

#: The temporary files of `write_atomically` and of safetensors.
_TEMPORARY_FILE_PATTERNS = (f".*.safetensors.*{PARTIAL_SUFFIX}", SAFETENSORS_TEMPORARY_PATTERN)


def write_snapshot(
    path: Path,
    tensors: Iterable[HostTensor],
    metadata: Mapping[str, str],
    get_checksums: Callable[[], Mapping[str, str]],
    *,
    should_archive: bool,
) -> None:
    """Write a snapshot file atomically.

    Args:
        path: The destination. Its directory is created if necessary.
        tensors: The tensors to store in the file.
        metadata: The metadata, without the format version and the checksums.
        get_checksums: As in `write_snapshot_file`. If it raises, no file changes.
        should_archive: Whether an existing file at `path` is archived instead of replaced.

    Raises:
        OSError: The file cannot be written. An existing file at `path` is then unchanged.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path, wait=False) as temporary_path:
        write_snapshot_file(temporary_path, tensors, metadata, get_checksums)
        if should_archive:
            archive_snapshot(path)


def archive_snapshot(path: Path) -> None:
    """Move the snapshot at `path`, if it exists, to an unused name in the archive directory."""
    if not path.exists():
        return
    archive_directory = path.parent / ARCHIVE_DIRECTORY_NAME
    archive_directory.mkdir(exist_ok=True)
    for version in itertools.count(1):
        destination = archive_directory / f"{path.stem}.{version}{path.suffix}"
        if not destination.exists():
            path.rename(destination)
            return


def delete_temporary_files(directory: Path) -> None:
    """Delete the incomplete files that a killed process left in `directory`."""
    for pattern in _TEMPORARY_FILE_PATTERNS:
        for path in filter(Path.is_file, directory.glob(pattern)):
            path.unlink(missing_ok=True)


def check_tensor_shapes(
    reader: CheckpointReader, expected_shapes: Mapping[str, tuple[int, ...]]
) -> None:
    """Check that a snapshot has exactly the tensors of a model.

    Args:
        reader: The open snapshot.
        expected_shapes: The shape of each of the model's tensors, by name.

    Raises:
        InputError: A tensor is missing, is unexpected or has another shape.
    """
    actual_shapes = {name: tensor_info.shape for name, tensor_info in reader.list_tensors().items()}
    mismatched_names = [
        name
        for name in {**expected_shapes, **actual_shapes}
        if expected_shapes.get(name) != actual_shapes.get(name)
    ]
    if mismatched_names:
        name = mismatched_names[0]
        raise InputError(
            f"{reader.path} is a snapshot of another architecture: {name} is "
            f"{actual_shapes.get(name, 'missing')} in the snapshot and "
            f"{expected_shapes.get(name, 'missing')} in the model "
            f"({len(mismatched_names)} tensors differ)."
        )
