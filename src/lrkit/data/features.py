"""Encoding of a table's columns as a matrix of features, in training and for new rows.

A numeric column is one feature, which has the column's name. A categorical column is one-hot
encoded, with one feature `column=category` per category.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from lrkit.data.categories import fold_case, normalize_spelling
from lrkit.data.columns import MISSING_VALUE_MARKERS, ColumnParser
from lrkit.data.dataset import Array
from lrkit.data.rows import Rows, normalize_column_name
from lrkit.errors import InputError, emit_warning
from lrkit.runs.data_summary import InputEncoding

# Transposing in blocks that fit in the CPU cache is several times faster than all at once.
_TRANSPOSE_BLOCK_BYTES = 1_000_000
_MIN_TRANSPOSE_BLOCK_ROWS = 1000
_NO_FEATURE = -1


class FeatureValues(NamedTuple):
    """The values of all features in each row.

    Attributes:
        numeric: The values of each numeric feature, by the feature's index.
        one_hot: For each categorical column, the index of the feature that is 1, or -1 for none.
    """

    numeric: dict[int, Array]
    one_hot: list[Array]

    def build_matrix(self, row_count: int, feature_count: int, dtype: DTypeLike) -> Array:
        """Return the array of shape (rows, features)."""
        matrix = np.zeros((row_count, feature_count), dtype)
        row_bytes = matrix.itemsize * feature_count
        block_size = max(_TRANSPOSE_BLOCK_BYTES // row_bytes, _MIN_TRANSPOSE_BLOCK_ROWS)
        # Adjacent features are assigned as a slice, which is faster than an index array.
        indices = np.array(sorted(self.numeric), np.intp)
        runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1) if self.numeric else []
        for start in range(0, row_count, block_size):
            rows = slice(start, start + block_size)
            block = matrix[rows]
            for run in runs:
                columns = np.array([self.numeric[index][rows] for index in run.tolist()], dtype)
                block[:, run[0] : run[-1] + 1] = columns.T
            for feature_indices in self.one_hot:
                block_indices = feature_indices[rows]
                set_rows = np.flatnonzero(block_indices != _NO_FEATURE)
                block.put(set_rows * feature_count + block_indices[set_rows], 1)
        return matrix


def encode_new_rows(
    source: str, table: pa.Table, features: Sequence[str], encoding: InputEncoding | None
) -> Array:
    """Encode new rows as the training rows were encoded.

    A column that was categorical in training remains categorical, even if its new cells are all
    numbers. An unknown category emits a warning, and sets none of its column's features.

    Args:
        source: The name of the data, for error messages.
        table: The new rows. Columns that no feature uses are ignored.
        features: The `features` of the training dataset.
        encoding: Its `encoding`, or None for a run of lrkit 0.2.0, which recorded none.

    Returns:
        A float64 array of shape (rows, features). `fill_missing_features` replaces its NaNs.

    Raises:
        InputError: A required column is missing or invalid.
    """
    fill_values = (encoding or {}).get("fill_values", {})
    formats = (encoding or {}).get("formats", {})
    column_features = _group_features(source, features, table.column_names, fill_values)
    used_indices = [
        index
        for index, name in enumerate(table.column_names)
        if normalize_column_name(name) in column_features
    ]
    rows = Rows.from_table(source, table.select(used_indices))
    parser = ColumnParser(rows)
    feature_values = FeatureValues({}, [])
    for column_name in rows.table.column_names:
        name = normalize_column_name(column_name)
        indices = column_features[name]
        if None in indices:
            values = parser.parse_numeric_column(column_name, formats.get(name)).values
            feature_values.numeric[indices[None]] = values
        else:
            categories = {category or "": index for category, index in indices.items()}
            feature_values.one_hot.append(
                _match_categories(rows, column_name, categories, fill_values.get(name))
            )
    return feature_values.build_matrix(len(rows), len(features), np.float64)


def fill_missing_features(
    source: str, matrix: Array, features: Sequence[str], encoding: InputEncoding | None
) -> Array:
    """Return `matrix` with the training value in place of each NaN.

    `encode_new_rows` describes the arguments.

    Raises:
        InputError: The run records no such value.
    """
    is_missing = np.isnan(matrix)
    if not is_missing.any():
        return matrix
    fill_values = (encoding or {}).get("fill_values", {})
    fill_row = np.zeros(len(features))
    for index in np.flatnonzero(is_missing.any(0)).tolist():
        if features[index] not in fill_values:
            raise InputError(
                f"{source}: {features[index]!r} is missing in data row "
                f"{is_missing[:, index].argmax() + 1}, and the run records no value to impute. "
                "Fill it in."
            )
        fill_row[index] = fill_values[features[index]]
    return np.where(is_missing, fill_row, matrix)


def _group_features(
    source: str,
    features: Sequence[str],
    column_names: Sequence[str],
    fill_values: Mapping[str, float | str],
) -> dict[str, dict[str | None, int]]:
    """Return the index of each feature by its column and its category, which is None if numeric."""
    names = set(map(normalize_column_name, column_names))
    if fill_values:
        names &= fill_values.keys()
    column_features: dict[str, dict[str | None, int]] = defaultdict(dict)
    for index, feature in enumerate(features):
        if feature in names:
            column_features[feature][None] = index
            continue
        prefixes = (feature[:end] for end, character in enumerate(feature) if character == "=")
        name = next((prefix for prefix in prefixes if prefix in names), None)
        if name is None:
            raise InputError(f"{source}: the column for the feature {feature!r} is missing.")
        column_features[name][feature.removeprefix(f"{name}=")] = index
    return column_features


def _match_categories(
    rows: Rows, column_name: str, categories: dict[str, int], fill_value: float | str | None
) -> Array:
    """Return each row's feature index. Letter case is ignored only where that is unambiguous."""
    exact_indices = {normalize_spelling(category): index for category, index in categories.items()}
    folded_indices: dict[str, int] = {}
    for spelling, index in exact_indices.items():
        key = fold_case(spelling)
        folded_indices[key] = _NO_FEATURE if key in folded_indices else index
    missing_index = (
        categories.get(fill_value, _NO_FEATURE) if isinstance(fill_value, str) else _NO_FEATURE
    )

    def find_feature(cell: str) -> int:
        spelling = normalize_spelling(cell)
        default_index = missing_index if cell.lower() in MISSING_VALUE_MARKERS else _NO_FEATURE
        return exact_indices.get(spelling, folded_indices.get(fold_case(spelling), default_index))

    cells, codes = rows.list_distinct_cells(column_name)
    feature_indices = np.array([find_feature(cell) for cell in cells.to_pylist()], np.intp)
    for index in np.flatnonzero(feature_indices == _NO_FEATURE)[:1]:
        emit_warning(
            f"The category {cells[index].as_py()!r:.40} in the column "
            f"{normalize_column_name(column_name)!r} did not occur in training, so it is encoded "
            "as all zeros."
        )
    return np.asarray(feature_indices[codes])
