"""A table with a label column as a dataset: the choice of its feature columns, and imputation."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyarrow as pa

from lrkit.data.categories import CategoricalColumn
from lrkit.data.columns import ColumnParser, FreeTextColumn, NumericColumn
from lrkit.data.context import ReadContext, join_names, truncate_names
from lrkit.data.dataset import Array, Dataset, Examples, check_memory
from lrkit.data.features import FeatureValues
from lrkit.data.labels import build_dataset, check_inputs_vary
from lrkit.data.leakage import (
    is_consecutive,
    is_identifier,
    is_label_copy,
    is_saved_index,
    is_strictly_sorted,
)
from lrkit.data.precision import requires_float64
from lrkit.data.rows import normalize_column_name
from lrkit.data.table_labels import parse_labels
from lrkit.data.table_splits import LabeledRows, is_kept_column
from lrkit.errors import InputError
from lrkit.runs.data_summary import Imputation, InputEncoding

_PEAK_COPY_COUNT = 3
_KEEP_SUGGESTION = " (`keep_columns` keeps it)"
_LABEL_WORDS = ("label", "class", "target")

type _FeatureColumns = dict[str, NumericColumn | CategoricalColumn]


def build_table_dataset(context: ReadContext, labeled_rows: LabeledRows) -> Dataset:
    """Build a dataset from the columns that describe the examples.

    Raises:
        InputError: A column is invalid, no feature remains, or memory is insufficient.
    """
    rows, train_count, label, _ = labeled_rows
    parser = ColumnParser(rows)
    labels = parse_labels(context, rows, parser, label)
    parsed_columns = _parse_columns(context, labeled_rows, parser)
    # The rows are split as indices, because only the training split may determine the features.
    train, test = Examples(np.arange(len(rows)), labels.values).split_at(train_count)
    index_dataset = build_dataset(context.source, "table", train, test, labels.class_names)
    columns = _select_informative_columns(context, parsed_columns, label, index_dataset)
    _note_conversions(context, columns)
    train_rows = index_dataset.train.x
    encoding = _fit_encoding(columns, train_rows)
    features, matrix = _encode_columns(context.source, columns, encoding, len(rows))
    dataset = replace(
        index_dataset,
        train=Examples(matrix.take(train_rows, 0), index_dataset.train.y),
        test=Examples(matrix.take(index_dataset.test.x, 0), index_dataset.test.y),
        features=features,
        encoding=encoding,
        imputed=_count_imputed_cells(columns),
    )
    check_inputs_vary(context.source, dataset)
    return dataset


def _parse_columns(
    context: ReadContext, labeled_rows: LabeledRows, parser: ColumnParser
) -> _FeatureColumns:
    """Parse the columns other than the label, and leave out those that identify rows."""
    rows, train_count, label, _ = labeled_rows
    if is_kept_column(context, label):
        raise InputError(f"`keep_columns` has {label!r}, which is the label column.")

    def examine_column(name: str) -> NumericColumn | CategoricalColumn | str:
        """Return the column, or the reason to leave it out."""
        is_kept = is_kept_column(context, name)
        if is_saved_index(name) and not is_kept:
            return "a saved row index, or a column without a name"
        column = parser.infer_column(name, is_kept=is_kept)
        if isinstance(column, FreeTextColumn):
            return "an identifier or free text, with too many distinct values"
        if not is_kept and is_identifier(name, column, train_count):
            return "a row number or an identifier"
        return column

    names = [name for name in rows.table.column_names if name != label]
    columns = {}
    with ThreadPoolExecutor(pa.cpu_count()) as executor:
        for name, result in zip(names, executor.map(examine_column, names), strict=True):
            if isinstance(result, str):
                context.record_omission("column", result + _KEEP_SUGGESTION, [name])
            else:
                columns[name] = result
    return columns


def _select_informative_columns(
    context: ReadContext, columns: _FeatureColumns, label: str, index_dataset: Dataset
) -> _FeatureColumns:
    """Leave out the columns that are empty in training, and the copies of the label."""
    empty_names = [
        name
        for name, column in columns.items()
        if isinstance(column, NumericColumn) and _is_empty(column, index_dataset.train.x)
    ]
    context.record_omission("column", "no value in the training split", empty_names)
    columns = {name: column for name, column in columns.items() if name not in empty_names}

    class_indices = np.empty(len(index_dataset.train.y) + len(index_dataset.test.y), np.intp)
    for row_indices, split_labels in (index_dataset.train, index_dataset.test):
        class_indices[row_indices] = split_labels
    copy_names = _find_label_copies(columns, label, class_indices)
    copy_names = [name for name in copy_names if not is_kept_column(context, name)]
    context.record_omission("column", "a copy of the label" + _KEEP_SUGGESTION, copy_names)
    columns = {name: column for name, column in columns.items() if name not in copy_names}
    if not columns:
        reasons = [
            f" Left out {join_names(omission['names'])}: {omission['reason']}."
            for omission in context.omissions.values()
            if omission["kind"] == "column"
        ]
        raise InputError(
            f"{context.source} has no feature column beside the label {label!r}.{''.join(reasons)}"
        )
    return columns


def _is_empty(column: NumericColumn, train_rows: Array) -> bool:
    return bool(
        np.isnan(column.values[train_rows[0]]) and np.isnan(column.values[train_rows]).all()
    )


def _find_label_copies(columns: _FeatureColumns, label: str, class_indices: Array) -> list[str]:
    """Return the columns that encode the label again.

    If no other column varies, such a column is the feature of a lookup task, unless its name is
    that of a label.
    """
    names = [name for name, column in columns.items() if is_label_copy(column, class_indices)]
    if names and not any(_is_varying(columns[name]) for name in columns.keys() - set(names)):
        label_words = (*_LABEL_WORDS, normalize_column_name(label))
        return [name for name in names if any(word in name.lower() for word in label_words)]
    return names


def _is_varying(column: NumericColumn | CategoricalColumn) -> bool:
    if isinstance(column, CategoricalColumn):
        return len(column.categories) > 1
    return bool(np.nanmin(column.values) < np.nanmax(column.values))


def _note_conversions(context: ReadContext, columns: _FeatureColumns) -> None:
    numeric_columns = {
        name: column for name, column in columns.items() if isinstance(column, NumericColumn)
    }
    text_columns = {
        name: column for name, column in columns.items() if isinstance(column, CategoricalColumn)
    }
    items_by_message = {
        "Read as numbers, without their unit": [
            f"{name} ({column.format['unit']})"
            for name, column in numeric_columns.items()
            if "unit" in column.format
        ],
        "Read as seconds since 1970": [
            name for name, column in numeric_columns.items() if "date_format" in column.format
        ],
        "Kept as features, although they resemble row numbers (`drop_columns` drops them)": [
            name
            for name, column in numeric_columns.items()
            if is_strictly_sorted(column.values) or is_consecutive(column.values)
        ],
        "An empty cell is a category of its own in": [
            name for name, column in text_columns.items() if "" in column.categories
        ],
        "Read these categories as another": [
            f"{spelling} in {name}"
            for name, column in text_columns.items()
            for spelling in column.merged_spellings
        ],
    }
    for message, items in items_by_message.items():
        if items:
            context.notes.append(f"{message}: {join_names(items)}.")


def _fit_encoding(columns: _FeatureColumns, train_rows: Array) -> InputEncoding:
    """Return the formats, and the median or the most frequent category of the training rows."""
    is_train = np.zeros(train_rows.max() + 1, bool)
    is_train[train_rows] = True

    def compute_fill_value(column: NumericColumn | CategoricalColumn) -> float | str:
        if isinstance(column, CategoricalColumn):
            counts = np.bincount(column.codes[: len(is_train)][is_train])
            return "" if "" in column.categories else column.categories[counts.argmax()]
        values = column.values[: len(is_train)][is_train]
        is_missing = np.isnan(values)
        return _compute_median(values[~is_missing] if is_missing.any() else values)

    names = list(map(normalize_column_name, columns))
    with ThreadPoolExecutor(pa.cpu_count()) as executor:
        fill_values = dict(
            zip(names, executor.map(compute_fill_value, columns.values()), strict=True)
        )
    formats = {
        name: column.format
        for name, column in zip(names, columns.values(), strict=True)
        if isinstance(column, NumericColumn) and column.format
    }
    return {"fill_values": fill_values, "formats": formats}


def _compute_median(values: Array) -> float:
    """Reorder `values` once, which takes half the time of `np.median`."""
    middle = (len(values) - 1) // 2
    values.partition(middle)
    return float(values[middle] / 2 + values[len(values) // 2 :].min() / 2)


def _encode_columns(
    source: str, columns: _FeatureColumns, encoding: InputEncoding, row_count: int
) -> tuple[list[str], Array]:
    """Return the names of the features, and their values in all rows."""
    features: list[str] = []
    feature_values = FeatureValues({}, [])
    for column_name, column in columns.items():
        name = normalize_column_name(column_name)
        if isinstance(column, CategoricalColumn):
            feature_values.one_hot.append(len(features) + column.codes)
            features += [f"{name}={category}" for category in column.categories]
            continue
        values = column.values
        is_missing = np.isnan(values)
        if is_missing.any():
            values = np.where(is_missing, encoding["fill_values"][name], values)
        feature_values.numeric[len(features)] = values
        features.append(name)
    is_precise = any(map(requires_float64, feature_values.numeric.values()))
    dtype = np.dtype(np.float64 if is_precise else np.float32)
    check_memory(source, _PEAK_COPY_COUNT * dtype.itemsize * len(features) * row_count)
    return features, feature_values.build_matrix(row_count, len(features), dtype)


def _count_imputed_cells(columns: _FeatureColumns) -> Imputation:
    counts = {
        name: int(np.count_nonzero(np.isnan(column.values)))
        for name, column in columns.items()
        if isinstance(column, NumericColumn)
    }
    names = [name for name, count in counts.items() if count]
    return {
        "cells": sum(counts.values()),
        "column_count": len(names),
        "columns": truncate_names(names),
    }
