"""Reading and writing the file format of `torch.save`, with tensors that stay on disk."""

import argparse
import io
import pickle
import re
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PosixPath, PurePosixPath
from typing import IO, Any

from lrkit.checkpoints.formats._compat import get_storage_position
from lrkit.checkpoints.formats.pickled_numpy import NUMPY_SUBSTITUTES
from lrkit.checkpoints.formats.state_tree import (
    KeyPath,
    collect_tensors,
    format_tensor_name,
    map_leaves,
)
from lrkit.checkpoints.formats.zip_records import (
    map_record_sizes,
    read_record,
    write_missing_checksums,
)
from lrkit.checkpoints.lazy_tensors import FileTensor, LazyTensor
from lrkit.checkpoints.writing import Extent, OutputWriter
from lrkit.errors import InputError, require_extra

#: An object that `weights_only` may construct, alone or with its name in the pickle.
type AllowedGlobal = Callable[..., Any] | tuple[Callable[..., Any], str]

_ZIP_SIGNATURE = b"PK\x03\x04"
_GLOBAL_NAME_PATTERN = re.compile(r"GLOBAL ([\w.]+)")
#: The inert types that checkpoints use for hyperparameters and random states.
_DATA_GLOBALS: tuple[AllowedGlobal, ...] = (
    argparse.Namespace,
    (PosixPath, "pathlib.PosixPath"),
    (PosixPath, "pathlib._local.PosixPath"),  # its module in Python 3.13
    PurePosixPath,
    *NUMPY_SUBSTITUTES,
)


class _PlainDataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def has_zip_signature(path: Path) -> bool:
    """Return whether the file at `path` starts as the output of `torch.save` does."""
    with path.open("rb") as file:
        return file.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE


def load_plain_data(file: IO[bytes]) -> Any:
    """Return the contents of an archive of built-in types, or else None, without PyTorch."""
    try:
        return _PlainDataUnpickler(io.BytesIO(read_record(file, "data.pkl") or b"")).load()
    except (OSError, EOFError, zipfile.BadZipFile, pickle.UnpicklingError):
        return None


def list_required_globals(path: Path) -> list[str]:
    """Return the names in an archive that `weights_only` refuses, or none if it is unreadable."""
    with require_extra("torch"):
        import torch

    try:
        return torch.serialization.get_unsafe_globals_in_checkpoint(path)
    except (OSError, RuntimeError, ValueError, pickle.UnpicklingError):  # loading reports the cause
        return []


def load_archive(path: Path, allowed_globals: Iterable[AllowedGlobal] = ()) -> Any:
    """Load a file with `weights_only`, and with a `FileTensor` in place of each tensor.

    Raises:
        InputError: The file is missing, corrupt or quantized, or requires code to load.
    """
    try:
        with path.open("rb") as file:
            return load_embedded_archive(file, path, 0, allowed_globals)
    except FileNotFoundError:
        raise InputError(f"The checkpoint {path} is missing. Restore it.") from None


def load_embedded_archive(
    file: IO[bytes], path: Path, offset: int, allowed_globals: Iterable[AllowedGlobal] = ()
) -> Any:
    """Load the archive `file`, which starts at byte `offset` of `path`, as `load_archive` does."""
    with require_extra("torch"):
        import torch

    record_sizes = _read_record_sizes(file, path)

    def locate_tensor(key_path: KeyPath, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        is_dense = leaf.layout == torch.strided and type(leaf) in (torch.Tensor, torch.nn.Parameter)
        position = get_storage_position(leaf) if is_dense else None
        if position is None or record_sizes.get(position) != leaf.untyped_storage().nbytes():
            raise InputError(
                f"The tensor {format_tensor_name(key_path)!r} of {path} is not stored as dense "
                "values: it is sparse, sharded or empty, or the archive was repacked. Save the "
                "whole state dict with torch.save."
            )
        return FileTensor(
            tuple(leaf.shape),
            str(leaf.dtype).removeprefix("torch."),
            path,
            offset + position + int(leaf.storage_offset()) * leaf.element_size(),
            None if leaf.is_contiguous() else leaf.stride(),
        )

    file.seek(0)
    try:
        with _allow_globals([*_DATA_GLOBALS, *allowed_globals]):
            contents = torch.load(file, map_location="meta", weights_only=True)
    except Exception as error:  # a damaged pickle can raise an error of any type
        raise InputError(_describe_load_error(path, error)) from error
    return map_leaves(locate_tensor, contents)


def save_archive(contents: Any, path: Path, writer: OutputWriter) -> None:
    """Save `contents` with `torch.save`, and stream its `LazyTensor`s into the file.

    Equal tensors share their storage, as tied weights do.
    """
    import torch

    placeholders: dict[LazyTensor, Any] = {}

    def create_placeholder(_: KeyPath, leaf: Any) -> Any:
        if not isinstance(leaf, LazyTensor):
            return leaf
        if leaf not in placeholders:  # its pages are never touched, so they take no memory
            placeholders[leaf] = torch.empty(leaf.shape, dtype=getattr(torch, leaf.dtype))
        return placeholders[leaf]

    try:
        with torch.serialization.skip_data(), path.open("wb") as file:
            torch.save(map_leaves(create_placeholder, contents), file)
    except (OSError, RuntimeError) as error:  # PyTorch reports a full disk as a RuntimeError
        with writer.report_write_errors(next(iter(collect_tensors(contents)), "")):
            raise OSError(str(error.__context__ or error)) from error
    targets = collect_tensors(load_archive(path))
    extents = {}
    for name, tensor in collect_tensors(contents).items():
        target = targets[name]
        assert isinstance(target, FileTensor)
        extents[tensor] = Extent(name, tensor, target.offset)
    writer.write_extents(path, extents.values())
    with path.open("rb+") as archive_file:
        write_missing_checksums(archive_file)


def _read_record_sizes(file: IO[bytes], path: Path) -> dict[int, int]:
    try:
        byte_order = read_record(file, "byteorder")
        record_sizes = map_record_sizes(file)
    except zipfile.BadZipFile as error:
        raise InputError(
            f"The checkpoint {path} is truncated or corrupt, or is not the ZIP archive that "
            f"torch.save writes since PyTorch 1.6 ({error}). Restore it."
        ) from error
    if byte_order not in (None, sys.byteorder.encode()):
        raise InputError(f"The checkpoint {path} is not {sys.byteorder}-endian. Save it again.")
    return record_sizes


@contextmanager
def _allow_globals(allowed_globals: Sequence[AllowedGlobal]) -> Iterator[None]:
    """Allow globals in a block, in place of those of the same names that the caller has allowed."""
    from torch import serialization

    caller_globals = serialization.get_safe_globals()
    all_globals = [*caller_globals, *allowed_globals]
    globals_by_name = {_get_global_name(item): item for item in all_globals}
    serialization.clear_safe_globals()
    try:
        serialization.add_safe_globals(list(globals_by_name.values()))
        yield
    finally:
        serialization.clear_safe_globals()
        serialization.add_safe_globals(caller_globals)


def _get_global_name(allowed_global: AllowedGlobal) -> str:
    if isinstance(allowed_global, tuple):
        return allowed_global[1]
    return f"{allowed_global.__module__}.{allowed_global.__qualname__}"


def _describe_load_error(path: Path, error: Exception) -> str:
    match = _GLOBAL_NAME_PATTERN.search(str(error))
    if match:
        return (
            f"The checkpoint {path} requires running {match[1]} to load, and lrkit runs no code "
            "from a file. Save the weights alone or, if you trust the file, allow that name with "
            "torch.serialization.add_safe_globals before calling lrkit from Python."
        )
    if "Quantized" in str(error):
        return f"The checkpoint {path} has quantized tensors. Use the unquantized checkpoints."
    return f"The checkpoint {path} cannot be loaded with weights_only: {error!s:.300}"
