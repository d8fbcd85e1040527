"""Streaming tensors into an output that appears either complete or not at all."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lrkit.atomic_io import PARTIAL_SUFFIX, sync_file
from lrkit.checkpoints.dtypes import Array, get_storage_dtype
from lrkit.checkpoints.lazy_tensors import LazyTensor, TensorSlice, split_range
from lrkit.errors import InputError

#: A function of the written bytes and the total bytes.
type ProgressCallback = Callable[[int, int], None]

#: The metadata entry or key, and the file in a directory, that list an average's members.
RECORD_KEY = "lrkit_average"
RECORD_FILE_NAME = f"{RECORD_KEY}.json"

_MAX_THREAD_COUNT = 8  # more threads contend for the interpreter lock
#: The bytes that a thread computes and then writes. With much less, the C allocator returns the
#: temporary arrays of each block to the system, and the page faults double the time.
_PIECE_BYTES = 2**22
_PIECES_PER_BATCH = 16  # bounds the queued work, and so the delay of an error or an interrupt


class Extent(NamedTuple):
    """A tensor, and the position of its first byte in an output file."""

    name: str
    tensor: LazyTensor
    offset: int


class OutputWriter:
    """Computes tensors block by block in several threads, and reports the progress.

    Args:
        record: The description of the average, which each format stores with the tensors.
        total_bytes: The expected size of the tensors.
        on_progress: Called in the calling thread as bytes are written.

    Attributes:
        record_text: `record` as JSON.
    """

    def __init__(
        self,
        record: Mapping[str, Any],
        total_bytes: int,
        on_progress: ProgressCallback | None,
    ) -> None:
        self.record_text = json.dumps(record, indent=2)
        self._total_bytes = total_bytes
        self._written_bytes = 0
        self._on_progress = on_progress

    def write_extents(self, path: Path, extents: Iterable[Extent]) -> None:
        """Write tensors into the existing file at `path`."""

        def write_piece(extent: Extent) -> int:
            elements = extent.tensor.read_array()
            with self.report_write_errors(extent.name), path.open("rb+") as file:
                file.seek(extent.offset)
                return file.write(elements.view(np.uint8).data)

        pieces = (
            Extent(name, piece, offset + piece.start * get_storage_dtype(piece.dtype).itemsize)
            for name, tensor, offset in extents
            for piece in _split_into_pieces(tensor)
        )
        # The disk works while the next pieces are computed, so that little is left to flush.
        with ThreadPoolExecutor(1) as flush_executor:
            flushes = [flush_executor.submit(sync_file, path)]

            def start_flush() -> None:
                if flushes[-1].done():
                    flushes.append(flush_executor.submit(sync_file, path))

            self._process_pieces(write_piece, pieces, on_batch_end=start_flush)
        for flush in flushes:
            flush.result()

    def compute_array(self, tensor: LazyTensor) -> Array:
        """Return the elements of `tensor`, for a format whose library writes them."""
        elements = np.empty(tensor.size, get_storage_dtype(tensor.dtype))

        def compute_piece(piece: TensorSlice) -> int:
            elements[piece.start : piece.start + piece.size] = piece.read_array()
            return piece.byte_count

        self._process_pieces(compute_piece, _split_into_pieces(tensor))
        return elements.reshape(tensor.shape)

    def write_record_file(self, directory: Path) -> None:
        """Write the description of the average into an output directory."""
        (directory / RECORD_FILE_NAME).write_text(f"{self.record_text}\n", encoding="utf-8")

    @contextmanager
    def report_write_errors(self, tensor_name: str) -> Iterator[None]:
        """Add the name of the tensor that is being written to an `OSError` in the block."""
        try:
            yield
        except OSError as error:
            reason = f"{error.strerror or error} (at the tensor {tensor_name!r})"
            raise OSError(error.errno, reason) from error

    def _process_pieces[Piece](
        self,
        process_piece: Callable[[Piece], int],
        pieces: Iterable[Piece],
        on_batch_end: Callable[[], None] = lambda: None,
    ) -> None:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREAD_COUNT)) as executor:
            for batch in batched(pieces, _PIECES_PER_BATCH):
                self._written_bytes += sum(executor.map(process_piece, batch))
                on_batch_end()
                if self._on_progress:
                    written_bytes = min(self._written_bytes, self._total_bytes)
                    self._on_progress(written_bytes, self._total_bytes)


def check_output_is_new(path: Path) -> None:
    """Raise `InputError` if a file, a directory or a link exists at `path`."""
    if os.path.lexists(path) or path.resolve().exists():  # as for "missing/../input"
        raise InputError(f"The output {path} already exists. Remove it, or choose another path.")


@contextmanager
def stage_output(path: Path, required_bytes: int) -> Iterator[Path]:
    """Yield a temporary path for a file or a directory, and move it to `path` on success.

    Args:
        path: The new output. Missing parent directories are created on success.
        required_bytes: The least size of the output, which is checked against the free space.

    Raises:
        OSError: The output cannot be written. The message names `path`.
    """
    resolved_path = path.resolve()
    parent = next(directory for directory in resolved_path.parents if directory.exists())
    try:
        free_bytes = shutil.disk_usage(parent).free
        if free_bytes < required_bytes:
            raise OSError(f"it requires {required_bytes:,} bytes, but {free_bytes:,} are free")
        with tempfile.TemporaryDirectory(PARTIAL_SUFFIX, ".lrkit-", parent) as directory:
            staged_path = Path(directory, path.name)
            yield staged_path
            for file_path in filter(Path.is_file, Path(directory).rglob("*")):
                sync_file(file_path)
            check_output_is_new(path)
            path.parent.mkdir(parents=True, exist_ok=True)
            staged_path.rename(resolved_path)
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror or error}.") from error


def _split_into_pieces(tensor: LazyTensor) -> Iterator[TensorSlice]:
    piece_size = _PIECE_BYTES // get_storage_dtype(tensor.dtype).itemsize
    for start, stop in split_range(tensor.size, piece_size):
        yield TensorSlice((stop - start,), tensor.dtype, tensor, start)
