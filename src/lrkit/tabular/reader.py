"""Parse delimited text into columns of strings, with PyArrow."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import compute
from pyarrow import csv as arrow_csv

from lrkit.errors import InputError
from lrkit.tabular.encoding import convert_to_utf_8
from lrkit.tabular.layout import SPACE, Layout, find_layouts, split_row

#: The layout is detected in this many bytes at the start of a file.
_HEAD_SIZE = 2_000_000
#: Arrow parses in blocks of this many bytes, which is also the longest row that it can parse.
_BLOCK_SIZE = 64 << 20


class ParsedRows(NamedTuple):
    """The result of `parse_rows`.

    Attributes:
        table: The requested columns as strings, in which an empty cell is null.
        ragged_rows: The text of each row that was skipped for its number of cells.
    """

    table: pa.Table
    ragged_rows: list[str]


class DelimitedTable(NamedTuple):
    """The result of `read_table`.

    Attributes:
        table: Strings with no nulls. Column names are stripped and may repeat.
        title_row_count: The number of non-blank rows above the header.
    """

    table: pa.Table
    title_row_count: int


def read_table(path: Path) -> DelimitedTable:
    """Read a delimited text file in which every row must match the header.

    Blank rows are dropped, as are blank columns without a name. Another column without a name is
    called "Unnamed: N" after its index, as in pandas.

    Args:
        path: A file with tabs, semicolons, commas or vertical bars between its cells.

    Raises:
        InputError: The file is binary, has no header or no rows, or has a ragged row.
    """
    data = convert_to_utf_8(path.read_bytes(), str(path))
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    head = data[:_HEAD_SIZE].decode(errors="ignore")  # it may end inside a character
    layout = next(filter(_names_all_columns, find_layouts(head)), None)
    if layout is None:
        raise InputError(f"{path} needs a header row with at least two names, and rows below it.")
    body_start = len(head[: layout.body_offset].encode())
    try:
        table, ragged_rows = parse_rows(data[body_start:], layout, range(layout.column_count))
    except pa.ArrowInvalid as error:
        raise InputError(f"{path} is not a readable table: {error!s:.200}") from error
    if any(any(split_row(row, layout.separator)) for row in ragged_rows):
        raise InputError(f"{path}: {_describe_ragged_row(data.decode(), layout)}.")
    columns = [column.fill_null("") if column.null_count else column for column in table.columns]
    table = _drop_blank_rows(pa.Table.from_arrays(columns, table.column_names))
    names = [*layout.header, *[""] * layout.column_count][: layout.column_count]
    indices = [
        index
        for index, name in enumerate(names)
        if name or not compute.all(_is_blank(table[index]), min_count=0).as_py()
    ]
    table = table.select(indices).rename_columns(
        [names[index] or f"Unnamed: {index}" for index in indices]
    )
    return DelimitedTable(table, layout.header_index)


def parse_rows(data: bytes, layout: Layout, column_indices: Sequence[int]) -> ParsedRows:
    """Parse rows into columns of strings, and skip the rows with another number of cells.

    Args:
        data: Whole rows from below the header, in UTF-8. It must not be empty.
        layout: The layout of the table.
        column_indices: The columns to return, at least one. Each is named by its index.
    """
    ragged_rows = []

    def skip_ragged_row(row: Any) -> str:
        ragged_rows.append(row.text)
        return "skip"

    table = _parse_csv(data, layout, column_indices, pa.string(), skip_ragged_row)
    return ParsedRows(table, ragged_rows)


def parse_plain_numbers(
    data: bytes, layout: Layout, column_indices: Sequence[int]
) -> pa.Table | None:
    """Parse rows directly into float64 columns, in about half the time that strings take.

    Args:
        data: Whole rows from below the header, in UTF-8. It must not be empty.
        layout: The layout of the table.
        column_indices: The columns to return, at least one. Each is named by its index.

    Returns:
        The columns, in which an empty cell is null. None if a row is ragged, or a requested cell
        is anything but a number with a decimal point and no digit grouping.
    """
    try:
        return _parse_csv(data, layout, column_indices, pa.float64())
    except pa.ArrowInvalid:
        return None


def _parse_csv(
    data: bytes,
    layout: Layout,
    column_indices: Sequence[int],
    column_type: pa.DataType,
    handle_ragged_row: Callable[[Any], str] | None = None,
) -> pa.Table:
    names = [str(index) for index in column_indices]
    has_quotes = b'"' in data  # Arrow's parser is faster if it need not look for them
    return arrow_csv.read_csv(
        pa.BufferReader(_remove_padding(data, layout.separator)),
        arrow_csv.ReadOptions(
            column_names=[str(index) for index in range(layout.column_count)],
            block_size=_BLOCK_SIZE,
            use_threads=False,
        ),
        arrow_csv.ParseOptions(
            delimiter=layout.separator,
            quote_char='"' if has_quotes else False,
            newlines_in_values=has_quotes,
            invalid_row_handler=handle_ragged_row,
        ),
        arrow_csv.ConvertOptions(
            include_columns=names,
            column_types=dict.fromkeys(names, column_type),
            null_values=[""],
            strings_can_be_null=True,
            check_utf8=False,
        ),
    )


def _remove_padding(data: bytes, separator: str) -> bytes:
    """Remove the spaces that would change how Arrow splits a row."""
    if separator == SPACE:
        return b"\n".join(b" ".join(line.split()) for line in data.splitlines()) + b"\n"
    if b'"' in data and b" " in data:  # Arrow takes a quote after a space as part of the cell
        quoted_cell = f'(?m)(^|[{separator}]) *("[^"]*+(?:""[^"]*+)*+")'.encode()
        return re.sub(quoted_cell, rb"\1\2", data) if b' "' in data else data
    return data


def _names_all_columns(layout: Layout) -> bool:
    """Return whether the header names every value in the first row, except a row index."""
    if not layout.sample_rows:
        return False
    pairs = zip(layout.header[1:], layout.sample_rows[0][1:], strict=False)
    return all(name or not cell for name, cell in pairs)


def _describe_ragged_row(text: str, layout: Layout) -> str:
    """Locate the first ragged row, because Arrow does not count lines."""
    header_line_number = text.count("\n", 0, layout.body_offset)
    body = io.StringIO(text[layout.body_offset :])
    reader = csv.reader(body, delimiter=layout.separator, skipinitialspace=True)
    expected = f"expected {layout.column_count} as in the header"
    try:
        for cells in reader:
            if len(cells) != layout.column_count and any(map(str.strip, cells)):
                line_number = header_line_number + reader.line_num
                line = layout.separator.join(cells)
                return f"line {line_number} has {len(cells)} cells, {expected}: {line!r:.60}"
    except csv.Error:
        return f"line {header_line_number + reader.line_num} is in a quote that is not closed"
    return f"a row has the wrong number of cells, {expected}"


def _is_blank(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return compute.match_substring_regex(column, r"^[\s\p{Zs}]*$")


def _drop_blank_rows(table: pa.Table) -> pa.Table:
    is_blank = None
    for column in table.columns:
        is_blank_cell = _is_blank(column)
        is_blank = is_blank_cell if is_blank is None else compute.and_(is_blank, is_blank_cell)
        if not compute.any(is_blank).as_py():
            return table
    return table.filter(compute.invert(is_blank))
