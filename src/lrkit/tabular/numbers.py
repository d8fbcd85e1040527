"""Convert strings to floats, with a decimal point or a decimal comma and with digit grouping.

Most cells have one reading: "0,5", "1.5e3", "1,234.5", "1 234,5". The cells "2,500" and "2.500"
have two. The other cells of the column decide which applies, and otherwise the other columns
do. With no evidence, "2.500" is 2.5, as programs write it, and "2,500" is an error.
"""

from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute

from lrkit.array_types import BoolArray, FloatArray, IndexArray
from lrkit.errors import InputError

type DecimalMark = Literal[".", ","]
type Cells = pa.Array | pa.ChunkedArray

#: These group digits with either decimal mark.
_GROUP_SEPARATORS = r"'’\p{Zs}"
_UNICODE_MINUS = "−"
#: A cast converts every cell before it reports a failure, so this many are tried first.
_PROBE_LENGTH = 100
#: These occur among decimals, as a limit or as the marker of a missing value.
_SENTINELS = frozenset({"1", "-1", "-9", "99", "-99", "100", "999", "-999"})
#: The least product of the numbers of distinct cells with and without a mark.
_MIN_GROUPING_EVIDENCE = 9


class Numbers(NamedTuple):
    """The numbers in a column.

    Attributes:
        indices: The ascending indices of the cells that are numbers.
        values: The float64 value of each of these cells. The array may be read-only.
    """

    indices: IndexArray
    values: FloatArray


def parse_numbers(
    cells: Cells, column_name: str, decimal_mark: DecimalMark | None = None
) -> Numbers:
    """Convert the cells that are numbers, including "nan" and "inf", and skip all others.

    Args:
        cells: A column of strings, which may have nulls.
        column_name: The name of the column, for error messages.
        decimal_mark: The decimal mark of the rest of the table, from `detect_decimal_mark`. It
            applies only to ambiguous cells in a column that does not show its mark.

    Raises:
        InputError: A cell such as "2,500" is ambiguous.
    """
    cells = _combine_chunks(cells)
    if decimal_mark != ",":
        with suppress(pa.ArrowInvalid):
            return _cast_cells(cells)
        with suppress(pa.ArrowInvalid):
            return _cast_cells(_normalize_cells(cells))
    cells = _normalize_cells(cells)
    fits_point, fits_comma = _match_notations(cells)
    decimal_mark = _infer_decimal_mark(fits_point, fits_comma) or decimal_mark
    if decimal_mark is None:
        _check_ambiguous_cells(cells.filter(compute.and_(fits_point, fits_comma)), column_name)
    uses_comma = fits_comma if decimal_mark == "," else compute.and_not(fits_comma, fits_point)
    cells_if_point = compute.replace_substring_regex(cells, f"[,{_GROUP_SEPARATORS}]", "")
    cells_if_comma = compute.replace_substring_regex(cells, f"[.{_GROUP_SEPARATORS}]", "")
    plain_cells = compute.if_else(
        uses_comma, compute.replace_substring(cells_if_comma, ",", "."), cells_if_point
    )
    is_numeric = compute.or_(fits_point, fits_comma)
    values = plain_cells.filter(is_numeric).cast(pa.float64())
    return Numbers(_get_true_indices(is_numeric), _to_numpy(values))


def extract_numbers(column: Cells) -> Numbers:
    """Return the cells of a float64 column that are not null."""
    column = _combine_chunks(column)
    if not column.null_count:
        return Numbers(np.arange(len(column)), _to_numpy(column))
    return Numbers(_get_true_indices(column.is_valid()), _to_numpy(column.drop_null()))


def is_number(cells: Cells) -> BoolArray:
    """Return for each string in `cells` whether `parse_numbers` parses it as a number."""
    fits_point, fits_comma = _match_notations(_normalize_cells(_combine_chunks(cells)))
    mask = np.zeros(len(cells), bool)
    mask[_get_true_indices(compute.or_(fits_point, fits_comma))] = True
    return mask


def detect_decimal_mark(table: pa.Table) -> DecimalMark | None:
    """Return the decimal mark that the unambiguous numbers in the string columns of `table` use.

    Args:
        table: A table, or its first rows: every cell is examined.

    Returns:
        None if the table shows no mark, or both.
    """
    columns = [column for column in table.columns if pa.types.is_string(column.type)]
    cells = pa.chunked_array([chunk for column in columns for chunk in column.chunks], pa.string())
    return _infer_decimal_mark(*_match_notations(_normalize_cells(cells)))


def detect_digit_grouping(cells: Cells, column_name: str) -> DecimalMark | None:
    """Return the decimal mark that a column of grouped integers implies, as in "996" and "1.010".

    A program writes decimals with a fixed number of digits or with as few as possible. So if every
    mark precedes three digits, it groups them when other cells are hundreds without a mark, or when
    some cells have no mark and others keep a final zero.

    Args:
        cells: Distinct stripped strings that are all numbers.
        column_name: The name of the column, for error messages.

    Returns:
        The mark that does not occur, or None if the column is not of this kind.

    Raises:
        InputError: The column is of this kind, but has too few distinct cells to be certain.
    """

    def select_cells(pattern: str) -> Cells:
        return cells.filter(compute.match_substring_regex(cells, f"^[+-]?({pattern})$"))

    marked_cells = select_cells(".*[.,].*")
    if not len(marked_cells) or len(select_cells(r"\d{4,}")):
        return None
    separator = "." if "." in marked_cells[0].as_py() else ","
    if len(select_cells(rf"[1-9]\d{{0,2}}[{separator}]\d{{3}}")) < len(marked_cells):
        return None
    keeps_final_zero = len(select_cells(".*[.,].*0")) > 0
    unmarked_pattern = r"[1-9]\d{0,2}" if keeps_final_zero else r"[1-9]\d\d"
    unmarked_cells = set(select_cells(unmarked_pattern).to_pylist()) - _SENTINELS
    if not unmarked_cells:
        return None
    if len(unmarked_cells) * len(marked_cells) < _MIN_GROUPING_EVIDENCE:
        raise _create_ambiguity_error(marked_cells[0].as_py(), column_name)
    return "," if separator == "." else "."


def _build_number_pattern(decimal_mark: str, group_separator: str) -> str:
    fraction = rf"[{decimal_mark}]\d"
    plain_pattern = rf"(\d+({fraction}*)?|{fraction}+)(e[+-]?\d+)?"
    separator = f"[{group_separator}{_GROUP_SEPARATORS}]"
    groups_pattern = rf"({separator}\d{{3}})+"
    if group_separator == ",":  # as in the Indian 12,34,567
        groups_pattern = rf"(,\d\d)*{groups_pattern}"
    grouped_pattern = rf"[1-9]\d{{0,2}}{groups_pattern}({fraction}*)?"
    return f"(?i)^[+-]?({plain_pattern}|{grouped_pattern}|nan|inf|infinity)$"


def _match_notations(cells: Cells) -> tuple[Cells, Cells]:
    """Return which cells are numbers with a decimal point, and which with a decimal comma."""
    fits_point = compute.match_substring_regex(cells, _build_number_pattern(".", ","))
    fits_comma = compute.match_substring_regex(cells, _build_number_pattern(",", "."))
    return fits_point, fits_comma


def _infer_decimal_mark(fits_point: Cells, fits_comma: Cells) -> DecimalMark | None:
    needs_point = compute.any(compute.and_not(fits_point, fits_comma), min_count=0).as_py()
    needs_comma = compute.any(compute.and_not(fits_comma, fits_point), min_count=0).as_py()
    if needs_point == needs_comma:
        return None
    return "." if needs_point else ","


def _check_ambiguous_cells(cells_in_both_notations: pa.Array, column_name: str) -> None:
    has_comma = compute.match_substring(cells_in_both_notations, ",")
    ambiguous_cells = cells_in_both_notations.filter(has_comma)
    if len(ambiguous_cells):
        raise _create_ambiguity_error(ambiguous_cells[0].as_py(), column_name)


def _create_ambiguity_error(cell: str, column_name: str) -> InputError:
    return InputError(
        f"The value {cell!r} in the column {column_name!r} is ambiguous: its "
        f"{'comma' if ',' in cell else 'point'} may mark thousands or decimals. Write the column "
        "with a decimal point and no thousands separator."
    )


def _normalize_cells(cells: Cells) -> Cells:
    return compute.replace_substring(compute.utf8_trim_whitespace(cells), _UNICODE_MINUS, "-")


def _cast_cells(cells: pa.Array) -> Numbers:
    """Convert a column of plain numbers and nulls, or raise `pyarrow.ArrowInvalid`."""
    cells[:_PROBE_LENGTH].cast(pa.float64())
    return extract_numbers(cells.cast(pa.float64()))


def _combine_chunks(cells: Cells) -> pa.Array:
    if not isinstance(cells, pa.ChunkedArray):
        return cells
    if cells.num_chunks == 0:
        return pa.nulls(0, cells.type)
    return cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()


def _get_true_indices(mask: pa.Array) -> IndexArray:
    return np.from_dlpack(compute.indices_nonzero(mask)).astype(np.intp)


def _to_numpy(values: pa.Array) -> FloatArray:
    """Convert `values` without the slow import of pandas that `Array.to_numpy` triggers."""
    return np.asarray(np.from_dlpack(values), np.float64)
