"""A single safetensors file, written by any program."""

import json
import re
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, override

from lrkit.checkpoints.dtypes import get_storage_dtype
from lrkit.checkpoints.formats.lazy_reader import LazyReader
from lrkit.checkpoints.lazy_tensors import FileTensor, LazyTensor, Shape
from lrkit.checkpoints.reader import Framework, TrainingProgress
from lrkit.checkpoints.writing import RECORD_KEY, Extent, OutputWriter
from lrkit.errors import InputError, require_extra

SUFFIX = ".safetensors"

_HEADER_SIZE_BYTES = 8  # a file starts with the size of its JSON header
_ALIGNMENT_BYTES = 8
_METADATA_KEY = "__metadata__"
_STEP_KEYS = ("step", "global_step")
_FRAMEWORK_CODES = {"numpy": "numpy", "torch": "pt"}
_DTYPE_NAMES = {
    "BOOL": "bool",
    "U8": "uint8",
    "U16": "uint16",
    "U32": "uint32",
    "U64": "uint64",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}
_DTYPE_CODES = {name: code for code, name in _DTYPE_NAMES.items()}


class SafetensorsReader(LazyReader):
    """A memory-mapped safetensors file. Opening it validates the header and the file size."""

    format_name = "safetensors"

    def __init__(self, path: Path, framework: Framework = "numpy") -> None:
        with require_extra("torch"):
            from safetensors import SafetensorError, safe_open

        super().__init__(path, framework)
        self._exit_stack = ExitStack()
        try:
            self._file = self._exit_stack.enter_context(
                safe_open(path, _FRAMEWORK_CODES[framework])
            )
        except FileNotFoundError:
            raise InputError(f"The checkpoint {path} is missing. Restore it.") from None
        except SafetensorError as error:
            raise InputError(
                f"The checkpoint {path} is truncated or corrupt ({error}). Restore it, or move it "
                "out of its directory to continue without it."
            ) from error
        self._metadata: dict[str, str] = self._file.metadata() or {}
        self._tensors = _locate_tensors(path)

    @classmethod
    @override
    def can_read(cls, path: Path) -> bool:
        if not path.is_file():
            return False
        if path.suffix:
            return path.suffix.lower() == SUFFIX
        with path.open("rb") as file:
            return file.read(_HEADER_SIZE_BYTES + 2)[_HEADER_SIZE_BYTES:] == b'{"'

    @override
    def get_metadata(self) -> dict[str, str]:
        return self._metadata

    @override
    def read_tensor(self, name: str) -> Any:
        from safetensors import SafetensorError

        try:
            return self._file.get_tensor(name)
        except (SafetensorError, TypeError) as error:  # TypeError: the framework lacks the dtype
            raise InputError(
                f"Cannot read the tensor {name!r} of {self.path} with "
                f"`framework={self.framework!r}`: {error}"
            ) from error

    @override
    def get_progress(self) -> TrainingProgress:
        texts = (self._metadata.get(key, "") for key in _STEP_KEYS)
        step = next((int(text) for text in texts if re.fullmatch(r"[0-9]{1,18}", text)), None)
        return TrainingProgress(step, is_average=RECORD_KEY in self._metadata)

    @override
    def write_average(
        self, tensors: Mapping[str, LazyTensor], path: Path, writer: OutputWriter
    ) -> None:
        write_safetensors(tensors, path, self._metadata | {RECORD_KEY: writer.record_text}, writer)

    @override
    def close(self) -> None:
        self._exit_stack.close()


def write_safetensors(
    tensors: Mapping[str, LazyTensor], path: Path, metadata: Mapping[str, str], writer: OutputWriter
) -> None:
    """Stream `tensors` into a new file. The library's writer requires them all in memory."""
    path.touch()
    writer.write_extents(path, write_header(tensors, path, metadata))


def describe_header_entry(tensor: LazyTensor) -> tuple[str, Shape]:
    """Return the dtype code and the shape under which a header lists `tensor`."""
    return _DTYPE_CODES[tensor.dtype], tensor.shape


def write_header(
    tensors: Mapping[str, LazyTensor], path: Path, metadata: Mapping[str, str]
) -> list[Extent]:
    """Write the header at the start of an existing file, and return where the tensors belong."""
    header: dict[str, Any] = {_METADATA_KEY: dict(metadata)}
    offsets = {}
    end_offset = 0
    # Wider types come first, so that every tensor is aligned.
    for name in sorted(tensors, key=lambda name: -get_storage_dtype(tensors[name].dtype).itemsize):
        tensor = tensors[name]
        offsets[name] = end_offset
        end_offset += tensor.byte_count
        header[name] = {
            "dtype": _DTYPE_CODES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [offsets[name], end_offset],
        }
    header_bytes = json.dumps(header, separators=(",", ":")).encode()
    header_bytes += b" " * (-len(header_bytes) % _ALIGNMENT_BYTES)
    with path.open("rb+") as file:
        file.write(len(header_bytes).to_bytes(_HEADER_SIZE_BYTES, "little") + header_bytes)
        return [Extent(name, tensors[name], file.tell() + offsets[name]) for name in offsets]


def replace_metadata(path: Path, metadata: Mapping[str, str]) -> None:
    """Overwrite a file's metadata with sorted entries of the same keys and the same sizes."""
    header, _ = _read_header(path)
    header[_METADATA_KEY] = dict(sorted(metadata.items()))
    with path.open("rb+") as file:
        file.seek(_HEADER_SIZE_BYTES)
        file.write(json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode())


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    """Return the header of a validated file, and its size in bytes."""
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(_HEADER_SIZE_BYTES), "little")
        return json.loads(file.read(header_size)), header_size


def _locate_tensors(path: Path) -> dict[str, FileTensor]:
    """Return the tensors of a validated file in storage order. The library hides their offsets."""
    header, header_size = _read_header(path)
    header.pop(_METADATA_KEY, None)
    return {
        name: FileTensor(
            tuple(entry["shape"]),
            # Packed types of less than a byte have no common name and keep their code.
            _DTYPE_NAMES.get(entry["dtype"], entry["dtype"]),
            path,
            _HEADER_SIZE_BYTES + header_size + entry["data_offsets"][0],
        )
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"])
    }
