"""Reading of one delimited text file or Parquet file as an Arrow table."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from lrkit.data.context import ReadContext
from lrkit.data.dataset import check_memory
from lrkit.data.files import PARQUET_SUFFIXES
from lrkit.errors import InputError
from lrkit.tabular.reader import read_table

_PEAK_BYTES_PER_TEXT_BYTE = 8
_PEAK_PARQUET_COPY_COUNT = 4
_BYTES_PER_CELL = 8


def read_table_file(context: ReadContext, path: Path) -> pa.Table:
    """Read a Parquet file if `path` has its extension, and otherwise a delimited text file.

    Raises:
        InputError: The file is not a table.
    """
    if path.suffix.lower() not in PARQUET_SUFFIXES:
        table, title_row_count = read_table(path)
        if title_row_count:
            context.record_omission("row", "above the header", [path.name], title_row_count)
        return table
    with _open_parquet_file(path) as file:
        return file.read()


def check_tables_fit(source: str, paths: Sequence[Path]) -> None:
    """Raise an `InputError` unless the memory suffices to read all of these files."""
    check_memory(source, sum(map(_estimate_peak_bytes, paths)))


def _estimate_peak_bytes(path: Path) -> int:
    """Estimate a Parquet file from its uncompressed size or, if larger, its cell count."""
    if path.suffix.lower() not in PARQUET_SUFFIXES:
        return _PEAK_BYTES_PER_TEXT_BYTE * path.stat().st_size
    with _open_parquet_file(path) as file:
        metadata = file.metadata
    row_groups = map(metadata.row_group, range(metadata.num_row_groups))
    uncompressed_bytes: int = sum(row_group.total_byte_size for row_group in row_groups)
    cell_count: int = metadata.num_rows * metadata.num_columns
    return _PEAK_PARQUET_COPY_COUNT * max(uncompressed_bytes, _BYTES_PER_CELL * cell_count)


@contextmanager
def _open_parquet_file(path: Path) -> Iterator["pa.parquet.ParquetFile"]:
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from error
