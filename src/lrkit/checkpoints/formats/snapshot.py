"""An lrkit snapshot: a safetensors file with checksums, without its tied and frozen duplicates."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, override

from lrkit.checkpoints.formats.safetensors import SafetensorsReader, replace_metadata
from lrkit.checkpoints.lazy_tensors import LazyTensor
from lrkit.checkpoints.reader import Framework, TensorInfo
from lrkit.errors import InputError, emit_warning

if TYPE_CHECKING:
    from lrkit.checkpoints.host_tensor import HostTensor

FORMAT_VERSION = 2
FORMAT_VERSION_KEY = "lrkit_format"
#: The metadata entry that maps each omitted name to the name of the stored tensor, as JSON.
TIED_NAMES_KEY = "tied"
#: The metadata entry that maps the name of each frozen tensor to the ID of its file, as JSON.
FROZEN_FILES_KEY = "frozen"
#: The metadata entry with the checksum of each stored or frozen tensor by name, as JSON.
TENSOR_CHECKSUMS_KEY = "checksums"
#: The metadata entry with the checksum of the other entries and the tensors' descriptions.
HEADER_CHECKSUM_KEY = "checksum"
#: The metadata entry that maps each adapter of a PEFT model to its configuration, as JSON.
PEFT_CONFIG_KEY = "peft_config"

#: The subdirectory with the files of the frozen tensors.
FROZEN_DIRECTORY_NAME = "frozen"
#: The subdirectory that receives the snapshots which a resumed or new run supersedes.
ARCHIVE_DIRECTORY_NAME = "set-aside"
#: The subdirectory that receives the weights of a run that has diverged.
NON_FINITE_DIRECTORY_NAME = "non-finite"

_FROZEN_FILE_ID_PATTERN = re.compile(r"[0-9a-f]+")
#: Reserves the space of a 64-bit checksum in the header.
_CHECKSUM_PLACEHOLDER = "0" * 16


class SnapshotReader(SafetensorsReader):
    """A snapshot file, which lists and reads all tensors of the model, also tied and frozen ones.

    Opening it verifies the checksum of the header, and `read_tensor` that of the tensor. Format 1
    has no checksums, and may have been saved after divergence, so a NaN in it causes a warning.

    Attributes:
        tied_names: The name of the stored tensor for each other name of a tied tensor.
        frozen_names: The names of the tensors that were frozen.

    Raises:
        InputError: The file was not saved by lrkit, has a newer format version or is corrupt, or
            a file with its frozen tensors is missing.
    """

    format_name = "lrkit snapshot"

    def __init__(self, path: Path, framework: Framework = "numpy") -> None:
        super().__init__(path, framework)
        try:
            self._check_header()
            self._checksums = self._parse_mapping(TENSOR_CHECKSUMS_KEY)
            self._frozen_readers = self._open_frozen_files()
            self.tied_names = self._parse_tied_names()
        except InputError:
            self.close()
            raise
        frozen_aliases = (
            alias for alias, name in self.tied_names.items() if name in self._frozen_readers
        )
        self.frozen_names = frozenset([*self._frozen_readers, *frozen_aliases])

    @classmethod
    @override
    def can_read(cls, path: Path) -> bool:
        if not super().can_read(path):
            return False
        with SafetensorsReader(path) as reader:
            return FORMAT_VERSION_KEY in reader.get_metadata()

    @override
    def list_tensor_names(self) -> list[str]:
        return [*super().list_tensor_names(), *self._frozen_readers, *self.tied_names]

    @override
    def describe_tensor(self, name: str) -> TensorInfo:
        return SafetensorsReader.describe_tensor(*self._find_owner(name))

    @override
    def locate_tensor(self, name: str) -> LazyTensor:
        return SafetensorsReader.locate_tensor(*self._find_owner(name))

    @override
    def read_tensor(self, name: str) -> Any:
        from lrkit.checkpoints.checksum import compute_tensor_checksum
        from lrkit.checkpoints.host_tensor import has_non_finite, view_bytes

        owner, stored_name = self._find_owner(name)
        tensor = SafetensorsReader.read_tensor(owner, stored_name)
        if HEADER_CHECKSUM_KEY in self._metadata:
            if compute_tensor_checksum(tensor) != self.get_tensor_checksum(name):
                raise _create_corruption_error(
                    owner.path, f"the tensor {name!r} does not match its checksum"
                )
        elif has_non_finite(
            view_bytes(tensor), self.describe_tensor(name).dtype, allow_infinity=True
        ):
            emit_warning(
                f"{self.path} has non-finite weights (NaN): the run had diverged. Move the file "
                "out of its directory to continue without it."
            )
        return tensor

    def get_tensor_checksum(self, name: str) -> str | None:
        """Return the stored checksum of the tensor `name`, or None if the file has format 1."""
        return self._checksums.get(self.tied_names.get(name, name))

    def _find_owner(self, name: str) -> tuple[SafetensorsReader, str]:
        """Return the file that stores the tensor `name`, and its name there."""
        stored_name = self.tied_names.get(name, name)
        return self._frozen_readers.get(stored_name, self), stored_name

    def _check_header(self) -> None:
        self._metadata = self.get_metadata()
        version = self._metadata.get(FORMAT_VERSION_KEY)
        if version is None:
            raise InputError(
                f"{self.path} was not saved by lrkit: its metadata has no {FORMAT_VERSION_KEY!r}."
            )
        if version not in ("1", str(FORMAT_VERSION)):
            raise InputError(
                f"{self.path} has snapshot format {version!r:.20}, but this version of lrkit reads "
                f"formats 1 to {FORMAT_VERSION}. Upgrade lrkit."
            )
        if version == "1" and HEADER_CHECKSUM_KEY not in self._metadata:
            return
        stored_names = super().list_tensor_names()
        descriptions = {name: self._get_stored_description(name) for name in stored_names}
        expected_checksum = self._metadata.get(HEADER_CHECKSUM_KEY)
        if _compute_header_checksum(descriptions, self._metadata) != expected_checksum:
            raise _create_corruption_error(self.path, "its header does not match its checksum")

    def _get_stored_description(self, name: str) -> tuple[str, list[int]]:
        tensor_slice = self._file.get_slice(name)
        return tensor_slice.get_dtype(), tensor_slice.get_shape()

    def _parse_mapping(self, key: str) -> dict[str, str]:
        try:
            mapping: dict[str, str] = json.loads(self._metadata.get(key, "{}"))
            is_valid = all(isinstance(value, str) for value in mapping.values())
        except (ValueError, AttributeError):
            is_valid = False
        if not is_valid:
            raise _create_corruption_error(self.path, f"its {key!r} metadata must map names")
        return mapping

    def _parse_tied_names(self) -> dict[str, str]:
        tied_names = self._parse_mapping(TIED_NAMES_KEY)
        if not set(tied_names.values()) <= {*super().list_tensor_names(), *self._frozen_readers}:
            raise _create_corruption_error(
                self.path, f"its {TIED_NAMES_KEY!r} metadata must map names to stored tensors"
            )
        return tied_names

    def _open_frozen_files(self) -> dict[str, SafetensorsReader]:
        """Return the open file of each frozen tensor."""
        file_ids = self._parse_mapping(FROZEN_FILES_KEY)
        readers = {file_id: self._open_frozen_file(file_id) for file_id in set(file_ids.values())}
        stored_names = {key: set(reader.list_tensor_names()) for key, reader in readers.items()}
        for name, file_id in file_ids.items():
            if name not in stored_names[file_id]:
                raise _create_corruption_error(readers[file_id].path, f"it has no tensor {name!r}")
        return {name: readers[file_id] for name, file_id in file_ids.items()}

    def _open_frozen_file(self, file_id: str) -> SafetensorsReader:
        if not _FROZEN_FILE_ID_PATTERN.fullmatch(file_id):
            raise _create_corruption_error(self.path, f"{file_id!r:.60} is not the ID of a file")
        directory = self.path.resolve().parent
        if directory.name in (ARCHIVE_DIRECTORY_NAME, NON_FINITE_DIRECTORY_NAME):
            directory = directory.parent
        frozen_path = get_frozen_path(directory, file_id)
        if not frozen_path.exists():
            raise InputError(
                f"The frozen tensors of {self.path} are stored in {frozen_path}, which is missing. "
                f"Restore it. Copy a snapshot together with its {FROZEN_DIRECTORY_NAME}/ directory."
            )
        return self._exit_stack.enter_context(SafetensorsReader(frozen_path, self.framework))


def get_frozen_path(directory: Path, file_id: str) -> Path:
    """Return the path of a file with frozen tensors in the snapshot directory `directory`."""
    return directory / FROZEN_DIRECTORY_NAME / f"{file_id}.safetensors"


def write_snapshot_file(
    path: Path,
    tensors: Iterable["HostTensor"],
    metadata: Mapping[str, str],
    get_checksums: Callable[[], Mapping[str, str]],
) -> None:
    """Write a snapshot file. Identical arguments give identical bytes.

    Args:
        path: The destination.
        tensors: The tensors to store in the file.
        metadata: The metadata, without the format version and the checksums.
        get_checksums: Returns the checksum of each of `tensors` and of each frozen tensor, by name.
            It is called after the tensors are written, so other threads may compute them meanwhile.

    Raises:
        OSError: The file cannot be written.
    """
    from safetensors import SafetensorError, TensorSpec, serialize_file

    tensors = list(tensors)  # keeps the memory that `specs` points to alive
    specs = {
        tensor.name: TensorSpec(
            dtype=tensor.dtype,
            shape=tensor.shape,
            data_ptr=tensor.data.ctypes.data,
            data_len=tensor.data.nbytes,
        )
        for tensor in tensors
    }
    descriptions = {name: (spec.dtype, spec.shape) for name, spec in specs.items()}
    names = [*specs, *json.loads(metadata.get(FROZEN_FILES_KEY, "{}"))]
    placeholders = dict.fromkeys(names, _CHECKSUM_PLACEHOLDER)
    try:
        serialize_file(specs, path, add_checksums(metadata, descriptions, placeholders))
    except SafetensorError as error:  # safetensors reports a full disk with this type
        raise OSError(str(error)) from error
    replace_metadata(path, add_checksums(metadata, descriptions, get_checksums()))


def add_checksums(
    metadata: Mapping[str, str], descriptions: Mapping[str, Any], checksums: Mapping[str, str]
) -> dict[str, str]:
    """Return `metadata` with the format version and the checksums of the tensors and the header.

    Args:
        metadata: The other entries.
        descriptions: The safetensors dtype code and the shape of each stored tensor.
        checksums: The checksum of each stored or frozen tensor.
    """
    file_metadata = {
        **metadata,
        FORMAT_VERSION_KEY: str(FORMAT_VERSION),
        TENSOR_CHECKSUMS_KEY: json.dumps(checksums, sort_keys=True, separators=(",", ":")),
    }
    file_metadata[HEADER_CHECKSUM_KEY] = _compute_header_checksum(descriptions, file_metadata)
    return file_metadata


def _compute_header_checksum(descriptions: Mapping[str, Any], metadata: Mapping[str, str]) -> str:
    from lrkit.checkpoints.checksum import compute_json_checksum

    other_metadata = {key: value for key, value in metadata.items() if key != HEADER_CHECKSUM_KEY}
    return compute_json_checksum([descriptions, other_metadata])


def _create_corruption_error(path: Path, cause: str) -> InputError:
    return InputError(
        f"The checkpoint {path} is corrupt: {cause}. Restore it, or move it out of its directory "
        "to continue without it."
    )
