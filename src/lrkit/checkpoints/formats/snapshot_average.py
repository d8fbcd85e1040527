"""lrkit's snapshots as the members and as the output of an average."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Self, override

from lrkit.checkpoints.formats import snapshot
from lrkit.checkpoints.formats.safetensors import (
    SUFFIX,
    SafetensorsReader,
    describe_header_entry,
    write_header,
    write_safetensors,
)
from lrkit.checkpoints.formats.snapshot_directory import (
    RUN_KEY,
    get_snapshot_path,
    scan_directory,
    select_run_files,
)
from lrkit.checkpoints.lazy_tensors import LazyTensor
from lrkit.checkpoints.reader import LearningRateHistory
from lrkit.checkpoints.writing import RECORD_KEY, OutputWriter
from lrkit.errors import InputError

#: The entries that describe how the member is stored, and not its model.
_STORAGE_KEYS = (snapshot.FROZEN_FILES_KEY, RUN_KEY)
_PLACEHOLDER_CHECKSUM = "0" * 16  # as long as a real one, so the header keeps its size


class SnapshotMemberReader(snapshot.SnapshotReader):
    """A snapshot that can be averaged. The average contains its frozen tensors."""

    @override
    def verify_tensor(self, name: str) -> None:
        from lrkit.checkpoints.checksum import compute_stored_checksum

        checksum = self.get_tensor_checksum(name)
        if checksum and compute_stored_checksum(self.locate_tensor(name)) != checksum:
            raise InputError(
                f"The checkpoint {self.get_source_path(name)} is corrupt: the tensor {name!r} "
                "does not match its checksum. Restore it."
            )

    @override
    def read_learning_rates(self) -> LearningRateHistory:
        return LearningRateHistory(self.get_metadata().get("schedule"))

    @override
    def check_compatibility(self, other: Self) -> None:
        has_same_run = other.get_metadata().get(RUN_KEY) == self.get_metadata().get(RUN_KEY)
        if has_same_run or other.path.parent != self.path.parent:
            return
        files = scan_directory(self.path.parent)
        stale_paths = {file.path for file in set(files).difference(select_run_files(files))}
        if (other.path in stale_paths) != (self.path in stale_paths):
            raise InputError(
                f"{other.path} and {self.path} are snapshots of different runs. Pass their "
                "directory to average those of the latest run."
            )

    @override
    def write_average(
        self, tensors: Mapping[str, LazyTensor], path: Path, writer: OutputWriter
    ) -> None:
        from lrkit.checkpoints.checksum import compute_stored_checksum

        if path.suffix != SUFFIX:  # a directory, which `Snapshots` opens
            path.mkdir()
            path = get_snapshot_path(path, self.get_progress().step or 0)
        tied_names = {
            alias: name
            for alias, name in self.tied_names.items()
            if tensors[alias] == tensors[name]
        }
        stored_tensors = {name: tensors[name] for name in tensors if name not in tied_names}
        metadata = {
            key: value for key, value in self.get_metadata().items() if key not in _STORAGE_KEYS
        }
        metadata[snapshot.TIED_NAMES_KEY] = json.dumps(tied_names)
        metadata[RECORD_KEY] = writer.record_text
        descriptions = {
            name: describe_header_entry(tensor) for name, tensor in stored_tensors.items()
        }
        checksums = dict.fromkeys(stored_tensors, _PLACEHOLDER_CHECKSUM)
        draft_metadata = snapshot.add_checksums(metadata, descriptions, checksums)
        write_safetensors(stored_tensors, path, draft_metadata, writer)
        with SafetensorsReader(path) as reader:
            checksums = {
                name: compute_stored_checksum(reader.locate_tensor(name)) for name in checksums
            }
        write_header(
            stored_tensors, path, snapshot.add_checksums(metadata, descriptions, checksums)
        )
