"""The sparse table that every format fills: each field's values, with their row indices."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lrkit.array_types import BoolArray, FloatArray, IndexArray
from lrkit.errors import InputError
from lrkit.logs.field_names import get_role

#: Ten million rows of six fields, and a margin.
MAX_VALUE_COUNT = 64_000_000
_MAX_FIELD_NAMES = 1000
#: A setting is printed once or twice. A field with this many values is a series.
_MIN_SERIES_LENGTH = 3
#: The temporary arrays of a chunk of this many values stay in the CPU cache.
_CHUNK_LENGTH = 16_384


class Column(NamedTuple):
    """The values of one field.

    Attributes:
        rows: The row index of each value, ascending.
        values: The logged values.
    """

    rows: IndexArray
    values: FloatArray

    @property
    def has_all_rows(self) -> bool:
        """Whether there is one value on every row from the first to the last."""
        return len(self.rows) > 0 and self.rows[-1] - self.rows[0] + 1 == len(self.rows)

    def apply_mask(self, mask: BoolArray) -> "Column":
        """Return the entries at which `mask` is true."""
        return self if mask.all() else Column(self.rows[mask], self.values[mask])

    def slice_rows(self, start: int, stop: int | None) -> "Column":
        """Return the entries from the row `start` up to the row `stop`, or to the end."""
        start_index = np.searchsorted(self.rows, start)
        stop_index = len(self.rows) if stop is None else np.searchsorted(self.rows, stop)
        if stop_index - start_index == len(self.rows):
            return self
        return Column(self.rows[start_index:stop_index], self.values[start_index:stop_index])

    def contains_rows(self, rows: IndexArray) -> BoolArray:
        """Return for each of `rows` whether the column has a value there."""
        if rows is self.rows:
            return np.ones(len(rows), bool)
        if self.has_all_rows:
            return (rows >= int(self.rows[0])) & (rows <= int(self.rows[-1]))
        # The last entry stands for all later rows.
        has_value = np.zeros(self.rows[-1] + 2, bool)
        has_value[self.rows] = True
        return has_value.take(rows, mode="clip")

    def sort_by_row(self) -> "Column":
        """Return the entries in the order of their rows."""
        if np.all(self.rows[:-1] <= self.rows[1:]):
            return self
        order = np.argsort(self.rows, kind="stable")
        return Column(self.rows[order], self.values[order])


type Columns = dict[str, Column]


class _GrowableArray[Scalar: np.generic]:
    """A NumPy array to append to. Its unused capacity takes no physical memory."""

    def __init__(self, dtype: type[Scalar]) -> None:
        self._storage = np.empty(0, dtype)
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def append_values(self, values: NDArray[Scalar], expected_length: int = 0) -> None:
        new_length = self._length + len(values)
        if new_length > len(self._storage):
            capacity = max(new_length, 2 * len(self._storage), expected_length)
            storage = np.empty(capacity, self._storage.dtype)
            storage[: self._length] = self.get_view()
            self._storage = storage
        self._storage[self._length : new_length] = values
        self._length = new_length

    def get_view(self) -> NDArray[Scalar]:
        return self._storage[: self._length]


class ColumnBuffer:
    """Collects the values of one field, in chunks or one at a time.

    Attributes:
        rows: Append the row index of a single value here.
        values: Append a single value here.
    """

    def __init__(self) -> None:
        self.rows = array("q")
        self.values = array("d")
        self._chunk_values = _GrowableArray(np.float64)
        # It stays empty for as long as the values are on rows 0, 1, 2 and so on.
        self._chunk_rows = _GrowableArray(np.int64)

    @property
    def value_count(self) -> int:
        """The number of values so far."""
        return len(self.values) + len(self._chunk_values)

    def add_chunk(self, rows: ArrayLike, values: ArrayLike, expected_count: int = 0) -> None:
        """Append `values` at the row indices `rows`, which may be a `range`."""
        start = len(self._chunk_values)
        self._chunk_values.append_values(np.asarray(values, np.float64), expected_count)
        if not self._chunk_rows:
            if isinstance(rows, range) and rows.start == start:
                return
            self._chunk_rows.append_values(np.arange(start))
        if isinstance(rows, range):
            rows = np.arange(rows.start, rows.stop)
        self._chunk_rows.append_values(np.asarray(rows, np.int64), expected_count)

    def build_column(self, get_first_rows: Callable[[int], IndexArray]) -> Column:
        """Return all values. `get_first_rows` is `numpy.arange`, or a cached version of it."""
        if self.values:
            self.add_chunk(self.rows, self.values)
        values = self._chunk_values.get_view()
        if not self._chunk_rows:
            return Column(get_first_rows(len(values)), values)
        return Column(self._chunk_rows.get_view(), values).sort_by_row()


@dataclass
class FieldTable:
    """The contents of a log. Only fields that have a role or are requested keep their values.

    Attributes:
        requested_fields: The fields that the caller of `read` named.
        format_name: The name of the format that fills the table.
        field_names: An ordered set of the log's fields, whether or not their values are kept.
        sample_texts: One value of each field as printed, with the trailing zeros that a float
            does not preserve.
        resume_rows: The rows at which the log shows that the program was restarted.
        schedulers: The scheduler types among the settings that the log prints.
        notes: What the reader skipped or chose.
    """

    requested_fields: tuple[str, ...] = ()
    format_name: str = ""
    field_names: dict[str, None] = field(default_factory=dict)
    sample_texts: dict[str, str] = field(default_factory=dict)
    resume_rows: list[int] = field(default_factory=list)
    schedulers: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    _buffers: dict[str, ColumnBuffer] = field(default_factory=dict)

    def register_field(self, name: str) -> bool:
        """Record that the field `name` exists, and return whether its values are needed."""
        if len(self.field_names) < _MAX_FIELD_NAMES:
            self.field_names[name] = None
        return name in self.requested_fields or get_role(name) != "other"

    def get_buffer(self, name: str) -> ColumnBuffer:
        """Return the buffer of the field `name`, for appending one value at a time."""
        if name not in self._buffers:
            self._buffers[name] = ColumnBuffer()
        return self._buffers[name]

    def add_values(
        self, name: str, rows: ArrayLike, values: ArrayLike, expected_count: int = 0
    ) -> None:
        """Append values to a field.

        Args:
            name: The name of the field.
            rows: The row index of each value.
            values: The logged values.
            expected_count: An estimate of the field's final length, which saves reallocations.
        """
        self.get_buffer(name).add_chunk(rows, values, min(expected_count, MAX_VALUE_COUNT))

    def check_size(self) -> None:
        """Raise an `InputError` if the table has more than `MAX_VALUE_COUNT` values."""
        if sum(buffer.value_count for buffer in self._buffers.values()) > MAX_VALUE_COUNT:
            raise InputError(
                f"The log has over {MAX_VALUE_COUNT:,} positions, learning rates and losses. "
                "Keep only every tenth row, or one run."
            )

    def has_lr_series(self) -> bool:
        """Return whether a field has more learning rates than the run's settings would give."""
        return any(
            buffer.value_count >= _MIN_SERIES_LENGTH
            for name, buffer in self._buffers.items()
            if name in self.requested_fields or get_role(name) == "lr"
        )

    def pop_columns(self) -> Columns:
        """Remove and return the fields that have values."""
        get_first_rows = cache(np.arange)  # the columns of a dense table share one array of rows
        columns = {
            name: buffer.build_column(get_first_rows)
            for name, buffer in self._buffers.items()
            if buffer.value_count
        }
        self._buffers.clear()
        return columns


def is_within_limit(values: FloatArray, limit: float) -> BoolArray:
    """Return `abs(values) < limit`, without allocating an array of floats."""
    return (values < limit) & (values > -limit)


def split_chunks(values: FloatArray) -> list[FloatArray]:
    """Return consecutive views of `values`, which are faster to compute on than a long array."""
    return [values[start : start + _CHUNK_LENGTH] for start in range(0, len(values), _CHUNK_LENGTH)]


def select_values(values: FloatArray, mask: BoolArray) -> FloatArray:
    """Return `values[mask]`, without a copy if `mask` is all true."""
    return values if mask.all() else values[mask]
