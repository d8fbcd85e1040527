"""The files that store frozen tensors once for all snapshots of a directory."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from lrkit.atomic_io import sync_file
from lrkit.checkpoints.checksum import compute_json_checksum
from lrkit.checkpoints.formats.safetensors import SafetensorsReader
from lrkit.checkpoints.formats.snapshot import (
    ARCHIVE_DIRECTORY_NAME,
    FROZEN_FILES_KEY,
    NON_FINITE_DIRECTORY_NAME,
    get_frozen_path,
)
from lrkit.checkpoints.formats.snapshot_directory import scan_directory
from lrkit.checkpoints.host_tensor import HostTensor
from lrkit.snapshots.files import write_snapshot


class FrozenTensorStore:
    """The frozen tensors that one process has written to a snapshot directory.

    A file is named for its contents. A resumed run writes it again under the same name, so that
    new snapshots never depend on a file that may have been corrupted in the meantime.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._file_ids: dict[tuple[str, str], str] = {}

    def find_file_id(self, name: str, checksum: str) -> str | None:
        """Return the ID of the existing file that has the tensor `name` with `checksum`."""
        file_id = self._file_ids.get((name, checksum))
        return file_id if file_id and get_frozen_path(self._directory, file_id).exists() else None

    def write_tensors(self, tensors: Iterable[HostTensor], checksums: Mapping[str, str]) -> str:
        """Write `tensors`, which have `checksums`, to one file, and return its ID."""
        file_id = compute_json_checksum(checksums)
        path = get_frozen_path(self._directory, file_id)
        write_snapshot(path, tensors, {}, lambda: checksums, should_archive=False)
        self._file_ids.update(dict.fromkeys(checksums.items(), file_id))
        return file_id

    def delete_snapshots(self, paths: list[Path], replacement_path: Path) -> None:
        """Delete snapshots, and the files of frozen tensors to which only they refer.

        Args:
            paths: The snapshots to delete.
            replacement_path: The newer snapshot, which is flushed to disk first.
        """
        if not paths:
            return
        sync_file(replacement_path)
        file_ids = _read_file_ids(paths) or set()
        for path in paths:
            path.unlink()
        if not file_ids:
            return
        remaining_paths = [file.path for file in scan_directory(self._directory)]
        for directory_name in (ARCHIVE_DIRECTORY_NAME, NON_FINITE_DIRECTORY_NAME):
            remaining_paths += (self._directory / directory_name).glob("*.safetensors")
        required_file_ids = _read_file_ids(remaining_paths)
        if required_file_ids is not None:
            for file_id in file_ids - required_file_ids:
                get_frozen_path(self._directory, file_id).unlink(missing_ok=True)


def _read_file_ids(paths: Iterable[Path]) -> set[str] | None:
    """Return the IDs of the files that snapshots refer to, or None if a snapshot is unreadable."""
    file_ids: set[str] = set()
    for path in paths:
        try:
            with SafetensorsReader(path) as reader:
                metadata = reader.get_metadata()
            file_ids.update(json.loads(metadata.get(FROZEN_FILES_KEY, "{}")).values())
        except (ValueError, AttributeError):
            return None
    return file_ids if all(str(file_id).isalnum() for file_id in file_ids) else None
