"""Classification of a table's columns as numeric or categorical, and their conversion to arrays."""

import statistics
import unicodedata
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute

from lrkit.data.categories import CategoricalColumn, merge_spellings
from lrkit.data.dataset import Array
from lrkit.data.rows import DistinctCells, Rows
from lrkit.errors import InputError
from lrkit.runs.data_summary import ColumnFormat
from lrkit.tabular.dates import parse_dates
from lrkit.tabular.numbers import (
    DecimalMark,
    detect_decimal_mark,
    detect_digit_grouping,
    is_number,
    parse_numbers,
)
from lrkit.tabular.quantities import split_quantities

MAX_CATEGORIES = 1000
#: A column with no more distinct values can be categorical, whatever they look like.
ALWAYS_ALLOWED_CATEGORY_COUNT = 20
#: In lowercase. Among numbers, these mark a missing value. Among text, they are categories.
MISSING_VALUE_MARKERS = (
    *("", "na", "n/a", "n.a.", "nan", "nat", "null", "<na>", "\\n", "?", ".", "-", "--", "–", "—"),
    *("#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"),
)
#: Among few distinct numbers, as in "none", 1, 2, these are levels of a scale and not missing.
_MISSING_VALUE_WORDS = ("none", "nil", "missing", "unknown")
_MAX_SCALE_LEVEL_COUNT = 10

# A column whose values are mostly distinct contains identifiers or free text.
_MAX_DISTINCT_VALUE_FRACTION = 0.5
#: In a column with a larger fraction of numbers, any other cell is a typo and not a category.
_MAX_NUMERIC_FRACTION_OF_CATEGORIES = 0.9
#: A column of many distinct numbers with a larger fraction is numeric, if its other cells repeat.
_MAX_NUMERIC_FRACTION_OF_CODES = 0.5
#: Numbers with more different suffixes are codes, such as the seats 12A to 12F.
_MAX_UNIT_COUNT = 5

_CASTABLE_TYPE_PREDICATES = (pa.types.is_integer, pa.types.is_floating, pa.types.is_null)
#: A cast converts every cell before it reports a failure, so this many rows are cast first.
_CAST_PROBE_ROWS = 100
_DECIMAL_MARK_SAMPLE_ROWS = 200


class NumericColumn(NamedTuple):
    """A column of numbers or dates.

    Attributes:
        values: The float64 value of each row, which is NaN if the cell is missing.
        format: How the cells were written, as far as new cells depend on it.
    """

    values: Array
    format: ColumnFormat


class FreeTextColumn(NamedTuple):
    """A column of text that has too many distinct values to be categorical."""

    distinct_count: int


type Column = NumericColumn | CategoricalColumn | FreeTextColumn


class ColumnParser:
    """The parser of the columns of one table. Its methods may be called from several threads."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def infer_column(self, name: str, *, is_kept: bool = False) -> Column:
        """Convert a column to numbers if its cells are numbers or dates, or else to categories.

        Args:
            name: The name of the column.
            is_kept: Whether to return categories for a column that would be refused or free text.

        Raises:
            InputError: A value is infinite or ambiguous, or a numeric column contains text.
        """
        column = self._cast_column(name, self._decimal_mark)
        if column is not None:
            return column
        distinct_cells = self._rows.list_distinct_cells(name)
        cells = _CellKinds(distinct_cells)
        if cells.are_numeric():
            return self._parse_numbers(name, cells, self._decimal_mark)
        if len(cells.present_cells) > ALWAYS_ALLOWED_CATEGORY_COUNT:
            column = self._parse_dates(name, cells)
            if column is not None:
                return column
        if is_kept:
            return merge_spellings(distinct_cells)
        if cells.are_mostly_numeric():
            raise self._create_text_error(
                name,
                cells,
                ", or name the column in `keep_columns` to "
                "read it as categories or in `drop_columns`",
            )
        distinct_count = len(distinct_cells.cells)
        max_count = min(_MAX_DISTINCT_VALUE_FRACTION * len(self._rows), MAX_CATEGORIES)
        if distinct_count > max(max_count, ALWAYS_ALLOWED_CATEGORY_COUNT):
            return FreeTextColumn(distinct_count)
        return merge_spellings(distinct_cells)

    def parse_numeric_column(
        self, name: str, known_format: ColumnFormat | None = None
    ) -> NumericColumn:
        """Convert a column that must be numeric.

        Args:
            name: The name of the column.
            known_format: The format of the column in training. It settles ambiguous cells.

        Raises:
            InputError: A cell is text, infinite or ambiguous, or has another unit.
        """
        known_format = known_format or ColumnFormat()
        decimal_mark = self._decimal_mark or known_format.get("decimal_mark")
        column = self._cast_column(name, decimal_mark)
        if column is not None:
            return column
        cells = _CellKinds(self._rows.list_distinct_cells(name))
        if "date_format" in known_format and len(cells.present_cells):
            column = self._parse_dates(name, cells, known_format["date_format"])
            if column is not None:
                return column
        if not cells.is_quantity.all():
            raise self._create_text_error(name, cells, "")
        units = [unit for unit in cells.units if unit and unit != known_format.get("unit")]
        if units:
            raise InputError(
                f"{self._rows.file_names[0]}: the column {name!r} has the unit {units[0]!r}, "
                f"expected {known_format.get('unit') or 'plain numbers'}."
            )
        return self._parse_numbers(name, cells, decimal_mark)

    @cached_property
    def _decimal_mark(self) -> DecimalMark | None:
        """The mark that the first rows show or, failing that, the first cells that have one."""
        columns = [column for column in self._rows.table.columns if _is_text(column.type)]
        return _detect_mark_in_columns(columns) or _detect_mark_in_columns(
            [column.filter(_has_mark(column)) for column in columns]
        )

    def _cast_column(self, name: str, decimal_mark: DecimalMark | None) -> NumericColumn | None:
        """Convert a column with a single cast if that reads it correctly, or else return None."""
        column = self._rows.table[name]
        is_text = _is_text(column.type)
        if not is_text and not any(test(column.type) for test in _CASTABLE_TYPE_PREDICATES):
            return None
        try:
            column[:_CAST_PROBE_ROWS].cast(pa.float64(), safe=False)
            # Unless the table has decimal points, "1.003" may be 1003.
            if is_text and decimal_mark != "." and compute.any(_has_mark(column)).as_py():
                return None
            values = np.asarray(column.cast(pa.float64(), safe=False))
        except pa.ArrowException:
            return None
        return self._create_numeric_column(name, values, ColumnFormat())

    def _parse_numbers(
        self, name: str, cells: "_CellKinds", table_mark: DecimalMark | None
    ) -> NumericColumn:
        numbers = cells.quantities.numbers
        try:
            decimal_mark = (
                detect_decimal_mark(pa.table({name: numbers}))
                or table_mark
                or detect_digit_grouping(numbers, name)
            )
            values = parse_numbers(numbers, name, decimal_mark).values
        except InputError as error:
            raise InputError(f"{self._rows.file_names[0]}: {error}") from error
        column_format = ColumnFormat()
        if decimal_mark:
            column_format["decimal_mark"] = decimal_mark
        for unit in filter(None, cells.units):
            column_format["unit"] = unit
        return self._create_numeric_column(name, cells.expand_values(values), column_format)

    def _parse_dates(
        self, name: str, cells: "_CellKinds", known_format: str | None = None
    ) -> NumericColumn | None:
        try:
            dates = parse_dates(cells.present_cells, name, known_format)
        except InputError as error:
            raise InputError(f"{self._rows.file_names[0]}: {error}") from error
        if dates is None:
            return None
        return NumericColumn(cells.expand_values(dates.seconds), {"date_format": dates.format})

    def _create_numeric_column(
        self, name: str, values: Array, column_format: ColumnFormat
    ) -> NumericColumn:
        is_infinite = np.isinf(values)
        if is_infinite.any():
            raise InputError(
                f"The column {name!r} has an infinite value in "
                f"{self._rows.describe_row(int(is_infinite.argmax()))}. Replace it with a number, "
                "or with an empty cell to have it imputed."
            )
        return NumericColumn(values, column_format)

    def _create_text_error(self, name: str, cells: "_CellKinds", alternatives: str) -> InputError:
        row_index, expected_unit = cells.find_first_invalid_row()
        cell = self._rows.table[name][row_index].as_py()
        unit_clause = f" with the unit {expected_unit!r}" if expected_unit else ""
        return InputError(
            f"The column {name!r} is numeric{unit_clause}, but has {cell!r:.40} in "
            f"{self._rows.describe_row(row_index)}. Correct that value{alternatives}."
        )


class _CellKinds:
    """The distinct cells of a column, as missing values, numbers with or without a unit, and text.

    Attributes:
        present_cells: The cells that are not missing. The other attributes describe these.
        quantities: The number and the unit of each.
        is_quantity: Whether each is a number, perhaps with a unit.
        units: The distinct units of these. An empty unit counts only if it differs from the others.
    """

    def __init__(self, distinct_cells: DistinctCells) -> None:
        cells, self._codes = distinct_cells
        has_missing_word = is_one_of(cells, _MISSING_VALUE_WORDS)
        self._is_scale = bool(has_missing_word.any()) and len(cells) <= _MAX_SCALE_LEVEL_COUNT
        self._is_present = ~(is_one_of(cells, MISSING_VALUE_MARKERS) | has_missing_word)
        self.present_cells = cells.filter(self._is_present)
        self.quantities = split_quantities(self.present_cells)
        self.is_quantity = is_number(self.quantities.numbers)
        is_zero = is_one_of(self.quantities.numbers, ("0", "0.0"))  # which needs no unit
        units = self.quantities.units.filter(self.is_quantity & ~is_zero).unique().to_pylist()
        has_currency = any(unicodedata.category(unit[-1]) == "Sc" for unit in units if unit)
        self.units: list[str] = [unit for unit in units if unit or not has_currency]

    def are_numeric(self) -> bool:
        """Return whether all cells are numbers of one unit, unless they are a few such as 4G."""
        if self._is_scale or not self.is_quantity.all() or len(self.units) > 1:
            return False
        has_letters = any(map(str.isalpha, "".join(self.units)))
        return not has_letters or len(self.present_cells) > _MAX_SCALE_LEVEL_COUNT

    def are_mostly_numeric(self) -> bool:
        """Return whether the cells that keep the column from being numeric are probably errors."""
        if self._is_scale or len(self.units) > _MAX_UNIT_COUNT:
            return False
        has_many_numbers = self.is_quantity.sum() > ALWAYS_ALLOWED_CATEGORY_COUNT
        if self.is_quantity.all():
            return bool(has_many_numbers)
        numeric_fraction = np.nanmean(self.expand_values(self.is_quantity))
        if has_many_numbers and (~self.is_quantity).sum() <= ALWAYS_ALLOWED_CATEGORY_COUNT:
            return bool(numeric_fraction > _MAX_NUMERIC_FRACTION_OF_CODES)
        return not any(self.units) and bool(numeric_fraction > _MAX_NUMERIC_FRACTION_OF_CATEGORIES)

    def find_first_invalid_row(self) -> tuple[int, str]:
        """Return the first row with text or else with a rare unit, and the most frequent unit."""
        units = np.array(self.quantities.units.to_pylist(), object)
        common_unit = statistics.mode(units[self.is_quantity].tolist() or [""])
        is_invalid = units != common_unit if self.is_quantity.all() else ~self.is_quantity
        return int(np.argmax(self.expand_values(is_invalid) == 1)), common_unit

    def expand_values(self, present_values: Array) -> Array:
        """Return the value of each row, given that of each present cell. A missing row is NaN."""
        values = np.full(len(self._is_present), np.nan)
        values[self._is_present] = present_values
        return np.asarray(values[self._codes])


def is_one_of(cells: pa.Array, lowercase_values: tuple[str, ...]) -> Array:
    """Return for each string in `cells` whether it is one of these values, in any letter case."""
    return np.asarray(compute.is_in(compute.utf8_lower(cells), pa.array(lowercase_values)))


def _is_text(column_type: pa.DataType) -> bool:
    return bool(pa.types.is_string(column_type) or pa.types.is_large_string(column_type))


def _has_mark(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return compute.or_(compute.match_substring(column, "."), compute.match_substring(column, ","))


def _detect_mark_in_columns(columns: list[pa.ChunkedArray]) -> DecimalMark | None:
    samples = [column[:_DECIMAL_MARK_SAMPLE_ROWS].cast(pa.string()) for column in columns]
    cells = pa.chunked_array([chunk for sample in samples for chunk in sample.chunks], pa.string())
    cells = cells.combine_chunks()  # Arrow compiles a pattern again for each chunk
    if not len(cells):
        return None
    numbers = split_quantities(compute.utf8_trim_whitespace(cells)).numbers
    return detect_decimal_mark(pa.table({"numbers": numbers}))
