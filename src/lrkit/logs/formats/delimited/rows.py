"""Read the rows of a delimited log block by block, and skip the lines that are not rows."""

import os
import re
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute

from lrkit.array_types import IndexArray
from lrkit.logs.field_names import METRIC_NAME_FIELDS, get_role
from lrkit.logs.field_table import FieldTable
from lrkit.logs.formats.delimited.cells import (
    PLAIN_NUMBER_PATTERN,
    WRAPPED_NUMBER_PATTERN,
    is_numeric_cell,
)
from lrkit.logs.log_file import BLOCK_SIZE, LogFile, decode_block
from lrkit.tabular.layout import Layout, split_row
from lrkit.tabular.numbers import (
    DecimalMark,
    Numbers,
    detect_decimal_mark,
    extract_numbers,
    parse_numbers,
)
from lrkit.tabular.reader import parse_plain_numbers, parse_rows

_SUMMARY_ROW = re.compile(rb"""\n["| ]*(?:total|sum|mean|average)["| ]*[,;\t|].*""", re.I)
#: The decimal mark is detected in this many rows at the start.
_DECIMAL_MARK_SAMPLE_SIZE = 200
#: One thread reads the blocks, and cannot supply more parsers than this.
_MAX_PARSER_THREADS = 8
_PENDING_BLOCKS_PER_THREAD = 2


class _FloatBlock(NamedTuple):
    row_count: int
    columns: list[Numbers]


def read_rows(log_file: LogFile, layout: Layout, table: FieldTable) -> None:
    """Add the needed columns of a delimited file to `table`.

    Args:
        log_file: A table with one column per metric, or with a column of metric names and a
            column called "value".
        layout: The layout that was found in `log_file.head`.
        table: Gets a note if rows of numbers are skipped.

    Raises:
        InputError: A needed column has an ambiguous value, such as "2,500".
    """
    reader = _RowReader(layout, table, block_count=log_file.size // BLOCK_SIZE + 2)
    if not reader.column_indices:
        return
    reader.read_blocks(_iterate_body(log_file, layout, table))
    if reader.skipped_row_count:
        table.notes.append(
            f"Skipped {reader.skipped_row_count:,} row(s) that are truncated or do not match the "
            "header."
        )


def _iterate_body(log_file: LogFile, layout: Layout, table: FieldTable) -> Iterator[bytes]:
    """Yield the blocks below the header, of which the first has "\\n" line endings."""
    blocks = log_file.iterate_raw_blocks(table)
    remaining_offset = layout.body_offset
    for text in map(decode_block, blocks):
        body = text[remaining_offset:].lstrip("\n")
        if body:
            yield body.encode()
            yield from blocks
        remaining_offset = max(remaining_offset - len(text), 0)


class _RowReader:
    """Adds consecutive blocks of rows to a `FieldTable`.

    Attributes:
        column_indices: The index of each column to parse, by its field name.
        skipped_row_count: How many rows that start with a number had the wrong number of cells.
    """

    def __init__(self, layout: Layout, table: FieldTable, block_count: int) -> None:
        self._block_count = block_count
        self._layout = layout
        self._table = table
        self._next_row = 0
        self._decimal_mark: DecimalMark | None = None
        self.skipped_row_count = 0

        all_indices = _index_unique_names(layout.header[: layout.column_count])
        self.column_indices = {
            name: index for name, index in all_indices.items() if table.register_field(name)
        }
        self._value_field = next((name for name in all_indices if get_role(name) == "value"), None)
        metric_fields = [name for name in all_indices if name.lower() in METRIC_NAME_FIELDS]
        self._metric_field = metric_fields[0] if metric_fields and self._value_field else None
        if self._metric_field:
            self.column_indices[self._metric_field] = all_indices[self._metric_field]

    def read_blocks(self, blocks: Iterator[bytes]) -> None:
        """Add the rows in `blocks`, each of which consists of whole lines."""
        # The first rows are always parsed as text, for their decimal mark and their digits.
        *first_lines, remainder = next(blocks, b"").split(b"\n", _DECIMAL_MARK_SAMPLE_SIZE)
        self._read_as_text(b"\n".join(first_lines))

        thread_count = min(os.cpu_count() or 1, _MAX_PARSER_THREADS)
        pending: deque[tuple[bytes, Future[_FloatBlock | None]]] = deque()
        with ThreadPoolExecutor(thread_count) as executor:
            for block in filter(None, chain([remainder], blocks)):
                pending.append((block, executor.submit(self._parse_as_floats, block)))
                if len(pending) > _PENDING_BLOCKS_PER_THREAD * thread_count:
                    self._add_block(*pending.popleft())
            while pending:
                self._add_block(*pending.popleft())

    def _parse_as_floats(self, block: bytes) -> _FloatBlock | None:
        """Parse a block in which each line is a row of plain numbers, or else return None."""
        if self._metric_field or self._decimal_mark == ",":
            return None
        indices = list(self.column_indices.values())
        if 0 not in indices and _SUMMARY_ROW.search(b"\n" + block):
            return None  # the label of the summary would go unnoticed
        floats = parse_plain_numbers(block, self._layout, indices)
        if floats is None:
            return None
        if b'"' in block and len(floats) != block.count(b"\n"):
            return None  # an open quote may have joined rows
        return _FloatBlock(len(floats), [extract_numbers(column) for column in floats.columns])

    def _add_block(self, block: bytes, parse_result: Future[_FloatBlock | None]) -> None:
        floats = parse_result.result()
        if floats is None or self._has_first_lr(floats):
            self._read_as_text(block)
            return
        for name, numbers in zip(self.column_indices, floats.columns, strict=True):
            self._add_numbers(name, numbers)
        self._next_row += floats.row_count

    def _has_first_lr(self, floats: _FloatBlock) -> bool:
        """Return whether a learning rate field starts here, whose printed digits are needed."""
        return any(
            numbers.values.size > 0 and name not in self._table.sample_texts
            for name, numbers in zip(self.column_indices, floats.columns, strict=True)
            if get_role(name) == "lr" or name in self._table.requested_fields
        )

    def _read_as_text(self, block: bytes) -> None:
        block = _close_quotes(_SUMMARY_ROW.sub(b"", b"\n" + decode_block(block).encode()))
        text_columns, ragged_rows = parse_rows(
            block, self._layout, list(self.column_indices.values())
        )
        for row in ragged_rows:
            cells = split_row(row, self._layout.separator)
            if cells and is_numeric_cell(cells[0]):  # not a comment or a message
                self.skipped_row_count += 1
        columns = dict(zip(self.column_indices, text_columns.columns, strict=True))
        metric_names = columns.pop(self._metric_field) if self._metric_field else None
        columns = {name: _unwrap_numbers(cells) for name, cells in columns.items()}
        if self._next_row == 0:
            self._decimal_mark = detect_decimal_mark(pa.table(columns))

        for name, cells in columns.items():
            numbers = parse_numbers(cells, name, self._decimal_mark)
            if metric_names is not None and name == self._value_field:
                self._add_metrics(metric_names, numbers, cells)
            else:
                self._add_numbers(name, numbers)
                self._record_sample_text(name, cells, numbers.indices)
        self._next_row += len(text_columns)

    def _add_metrics(
        self, metric_names: pa.ChunkedArray, numbers: Numbers, cells: pa.ChunkedArray
    ) -> None:
        """Split the "value" column into one field per metric."""
        names = compute.utf8_trim_whitespace(metric_names).combine_chunks()
        encoded_names = names.dictionary_encode(null_encoding="encode")
        codes = np.from_dlpack(encoded_names.indices)[numbers.indices]
        for code, name in enumerate(encoded_names.dictionary.to_pylist()):
            if name and self._table.register_field(name):
                is_metric = codes == code
                indices = numbers.indices[is_metric]
                self._add_numbers(name, Numbers(indices, numbers.values[is_metric]))
                self._record_sample_text(name, cells, indices)

    def _add_numbers(self, name: str, numbers: Numbers) -> None:
        indices, values = numbers
        if not indices.size:
            return
        has_gaps = indices[-1] >= len(indices)
        first_row = self._next_row
        rows = first_row + indices if has_gaps else range(first_row, first_row + len(indices))
        self._table.add_values(name, rows, values, expected_count=self._block_count * len(values))

    def _record_sample_text(self, name: str, cells: pa.ChunkedArray, indices: IndexArray) -> None:
        if indices.size:
            text = cells[int(indices[0])].as_py().strip().replace(",", ".")
            self._table.sample_texts.setdefault(name, text)


def _index_unique_names(header: list[str]) -> dict[str, int]:
    """Return the index of each named column, with the index appended to a name that repeats."""
    indices: dict[str, int] = {}
    for index, name in enumerate(header):
        if name:
            indices[f"{name} #{index}" if name in indices else name] = index
    return indices


def _close_quotes(block: bytes) -> bytes:
    """Close each open quote at the end of its line, so that it cannot corrupt later rows."""
    if b'"' not in block:
        return block
    lines = block.split(b"\n")
    return b"\n".join(line + b'"' if line.count(b'"') % 2 else line for line in lines)


def _unwrap_numbers(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    if compute.all(compute.match_substring_regex(cells, PLAIN_NUMBER_PATTERN), min_count=0).as_py():
        return cells
    return compute.replace_substring_regex(cells, WRAPPED_NUMBER_PATTERN, r"\1")
