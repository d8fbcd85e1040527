"""The rows of one or more table files, which remember where they came from."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from pyarrow import compute

from lrkit.data.context import join_names
from lrkit.data.dataset import Array
from lrkit.errors import InputError


class DistinctCells(NamedTuple):
    """A column as text.

    Attributes:
        cells: The distinct stripped cells, in order of appearance. A null is an empty string.
        codes: The index into `cells` of each row.
    """

    cells: pa.Array
    codes: Array


@dataclass(frozen=True)
class Rows:
    """A table whose column names are distinct after `normalize_column_name`.

    Attributes:
        table: The cells, under the column names of the first file.
        file_names: The names of the files.
        file_indices: For each row, the index of its file in `file_names`.
        row_indices: For each row, its index in that file.
    """

    table: pa.Table
    file_names: list[str]
    file_indices: Array
    row_indices: Array

    @classmethod
    def from_table(cls, file_name: str, table: pa.Table) -> Self:
        """Wrap the table of one file, or raise an `InputError` if a column name repeats."""
        for name, count in Counter(map(normalize_column_name, table.column_names)).items():
            if count > 1:
                raise InputError(f"{file_name} has {count} columns named {name!r}. Rename one.")
        row_count = len(table)
        return cls(table, [file_name], np.zeros(row_count, np.int32), np.arange(row_count))

    def __len__(self) -> int:
        return len(self.row_indices)

    def find_column(self, name: str) -> str | None:
        """Return the column's name in `table` that equals `name` after normalization, or None."""
        normalized_name = normalize_column_name(name)
        names = self.table.column_names
        return next(
            (
                column_name
                for column_name in names
                if normalize_column_name(column_name) == normalized_name
            ),
            None,
        )

    def select_rows(self, indices: Array) -> Self:
        """Return the rows at `indices`."""
        return replace(
            self,
            table=self.table.take(indices),
            file_indices=self.file_indices[indices],
            row_indices=self.row_indices[indices],
        )

    def drop_columns(self, names: Sequence[str]) -> Self:
        """Return a copy without those of the columns `names` that it has."""
        present_names = set(filter(None, map(self.find_column, names)))
        return replace(self, table=self.table.drop_columns(list(present_names)))

    def describe_row(self, index: int) -> str:
        """Return the file and the one-based number of the row at `index`, for a message."""
        file_name = self.file_names[self.file_indices[index]]
        return f"data row {self.row_indices[index] + 1} of {file_name}"

    def list_distinct_cells(self, name: str) -> DistinctCells:
        """Return the column `name` as text.

        Raises:
            InputError: The column has no text form.
        """
        column = self.table[name]
        if not has_text_form(column.type):
            raise InputError(
                f"{self.file_names[0]}: the column {name!r} has the type {column.type}, expected "
                "numbers or text. Name it in `drop_columns`."
            )
        encoded = column.cast(pa.string()).fill_null("").dictionary_encode().combine_chunks()
        cells = compute.utf8_trim_whitespace(encoded.dictionary).dictionary_encode()
        codes = np.asarray(cells.indices).take(np.asarray(encoded.indices))
        return DistinctCells(cells.dictionary, codes)


def concatenate_rows(parts: Sequence[Rows]) -> Rows:
    """Concatenate tables that have the same columns, in any order and letter case.

    Raises:
        InputError: The names or the types of the columns differ.
    """
    first_part = parts[0]
    if len(parts) == 1:
        return first_part
    names = first_part.table.column_names
    tables = []
    for part in parts:
        own_names = {normalize_column_name(name): name for name in part.table.column_names}
        different_names = own_names.keys() ^ set(map(normalize_column_name, names))
        if different_names:
            raise InputError(
                f"Only one of {first_part.file_names[0]} and {part.file_names[0]} has the columns "
                f"{join_names(sorted(different_names))}. Name them in `drop_columns`."
            )
        ordered_names = [own_names[normalize_column_name(name)] for name in names]
        tables.append(part.table.select(ordered_names).rename_columns(names))
    file_names = [name for part in parts for name in part.file_names]
    try:
        table = pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(
            f"{join_names(file_names)} have different column types: {error}"
        ) from error
    offsets = np.cumsum([0, *(len(part.file_names) for part in parts[:-1])], dtype=np.int32)
    file_indices = [part.file_indices + offset for part, offset in zip(parts, offsets, strict=True)]
    row_indices = [part.row_indices for part in parts]
    return Rows(table, file_names, np.concatenate(file_indices), np.concatenate(row_indices))


def normalize_column_name(name: str) -> str:
    """Return the form in which column names are compared and feature names are stored."""
    return name.strip().lower()


def has_text_form(column_type: pa.DataType) -> bool:
    """Return whether a column of this type can be cast to text."""
    return not (pa.types.is_nested(column_type) or is_binary_type(column_type))


def is_binary_type(column_type: pa.DataType) -> bool:
    """Return whether the cells of this type are strings of bytes."""
    return bool(pa.types.is_binary(column_type) or pa.types.is_large_binary(column_type))
