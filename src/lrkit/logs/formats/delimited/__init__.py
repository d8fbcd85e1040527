"""CSV, and tables with tabs, semicolons, vertical bars or spaces between their columns."""

import re
from functools import lru_cache

from lrkit.logs.field_names import get_role
from lrkit.logs.field_table import FieldTable
from lrkit.logs.formats.delimited.cells import is_numeric_cell
from lrkit.logs.log_file import LogFile
from lrkit.tabular.layout import SEPARATORS, SPACE, Layout, find_layouts, matches_header

NAME = "table"

#: A header further down is part of console output, unless it has a learning rate column.
_MAX_TITLE_LINES = 10
#: If more of the lines below the header are rows of numbers, the file is a table.
_MIN_TABLE_FRACTION = 0.8
#: With fewer, not even a learning rate column makes the file a table.
_MIN_EMBEDDED_TABLE_FRACTION = 1 / 3
#: Of the filled cells of a row.
_MIN_NUMERIC_CELL_FRACTION = 0.25

_LABELED_NUMBER = re.compile(
    r"[:=]\s*[\[(]?-?\.?\d|^\W*(?:epoch|step|iter\w*|lr|loss) +\[?\d", re.I
)


def can_read(log_file: LogFile) -> bool:
    """Return whether the file starts with a row of names above rows of numbers."""
    return _find_layout(log_file.head) is not None


def read_fields(log_file: LogFile, table: FieldTable) -> None:
    """Add the rows below the header, and skip the lines that do not match it."""
    from lrkit.logs.formats.delimited.rows import read_rows  # loads PyArrow

    layout = _find_layout(log_file.head)
    if layout:
        read_rows(log_file, layout, table)


@lru_cache(maxsize=1)
def _find_layout(head: str) -> Layout | None:
    return next(filter(_is_log_table, find_layouts(head, SEPARATORS + SPACE)), None)


def _is_log_table(layout: Layout) -> bool:
    """Tell a table of metrics from console output, and from its tables of settings or layers."""
    header = layout.header
    lines = layout.sample_rows
    if not lines:  # a CSV log whose run has not logged yet
        return layout.header_index == 0 and layout.separator == ","
    if _LABELED_NUMBER.search(layout.separator.join(header)) or any(map(is_numeric_cell, header)):
        return False
    if not _is_numeric_row(lines[0], header):
        return False
    rows = [row for row in lines if _is_numeric_row(row, header)]
    is_at_top = layout.header_index < _MAX_TITLE_LINES
    if layout.separator == SPACE:
        # Spaces also separate the words of names and messages, so every line must be a full row.
        are_rows_full = len(rows) == len(lines) and all(len(row) == len(header) for row in rows)
        return is_at_top and are_rows_full and _has_lr_column(header, rows)
    if layout.separator != "|" and is_at_top and len(rows) > _MIN_TABLE_FRACTION * len(lines):
        return True
    return len(rows) >= _MIN_EMBEDDED_TABLE_FRACTION * len(lines) and _has_lr_column(header, rows)


def _is_numeric_row(row: list[str], header: list[str]) -> bool:
    min_number_count = max(1, _MIN_NUMERIC_CELL_FRACTION * sum(map(bool, row)))
    return matches_header(row, header) and sum(map(is_numeric_cell, row)) >= min_number_count


def _has_lr_column(header: list[str], rows: list[list[str]]) -> bool:
    """Return whether at least two rows have a learning rate, and the rows are not all equal."""
    lr_indices = [index for index, name in enumerate(header) if get_role(name) == "lr"]
    lr_rows = [row for row in rows if any(is_numeric_cell(row[index]) for index in lr_indices)]
    return len(lr_rows) > 1 and any(row != rows[0] for row in rows)
