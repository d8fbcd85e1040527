"""Selection of the labeled training and test rows of one table file or of a directory of them."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lrkit.data.columns import ColumnParser
from lrkit.data.context import ReadContext, join_names
from lrkit.data.dataset import Array
from lrkit.data.file_splits import read_file_splits
from lrkit.data.row_splits import (
    MAX_SPLIT_COUNT,
    evaluate_split_condition,
    is_split_column_name,
    list_row_parts,
    merge_rows,
    name_row_splits,
)
from lrkit.data.rows import Rows, concatenate_rows, has_text_form, normalize_column_name
from lrkit.data.splits import WHOLE_DATA_NAME, SplitPart, is_requested_name, parse_role, read_splits
from lrkit.data.table_files import check_tables_fit, read_table_file
from lrkit.data.table_labels import find_missing_labels, has_known_labels
from lrkit.errors import InputError, suggest_choice
from lrkit.runs.data_summary import MAX_LISTED_NAMES

_DEFAULT_LABEL_COLUMNS = ("label", "fine_label", "labels", "class", "target")
_MAX_SUGGESTED_COLUMNS = 50


class LabeledRows(NamedTuple):
    """The rows of both splits.

    Attributes:
        rows: The training rows followed by the test rows, of which there may be none.
        train_count: The number of training rows.
        label: The name of the label column in `rows`.
        schemas: The schema of each file that was read, with its metadata.
    """

    rows: Rows
    train_count: int
    label: str
    schemas: dict[Path, pa.Schema]


def read_labeled_rows(context: ReadContext, parts: Sequence[SplitPart[Path]]) -> LabeledRows:
    """Read table files, and divide their rows by file name, by a split column or by `split`.

    Args:
        context: Provides the options, and records what is left out.
        parts: The files. A single file that the user named has an empty split name.

    Raises:
        InputError: A file is invalid, the splits are ambiguous, or an option names no column.
    """
    schemas = {}
    descriptions = {part.content: part.description for part in parts}

    def read_files(paths: list[Path]) -> Rows:
        check_tables_fit(context.source, paths)
        file_rows = []
        for path in paths:
            table = read_table_file(context, path)
            schemas[path] = table.schema
            rows = Rows.from_table(descriptions[path], table)
            file_rows.append(rows.drop_columns(context.options.drop_columns))
        # Distributed writers leave an empty shard for an empty partition.
        rows = concatenate_rows([rows for rows in file_rows if len(rows)] or file_rows)
        if not len(rows):
            raise InputError(f"{paths[0]} has no rows.")
        return rows

    def has_labels(train: Rows, test: Rows) -> bool:
        return has_known_labels(train, test, _find_label_column(context, train))

    is_split_by_file = len({(part.subset, part.name) for part in parts}) > 1 or any(
        parse_role(part.name) or is_requested_name(context, part.name) for part in parts
    )
    test = None
    if is_split_by_file or context.options.subset:
        train, test = read_file_splits(context, parts, read_files, has_labels)
    else:
        context.train_source = join_names(list(descriptions.values()))
        train = read_files(list(descriptions))
    _record_dropped_columns(context, list(schemas.values()))
    label = _find_label_column(context, train)
    if context.options.split:
        train, test = _split_by_condition(context, train, test, label)
    else:
        train, test = _split_by_column(context, train, test, label, is_split_by_file)
    rows = train if test is None else concatenate_rows([train, test])
    return _drop_unlabeled_rows(context, LabeledRows(rows, len(train), label, schemas))


def is_kept_column(context: ReadContext, name: str) -> bool:
    """Return whether `keep_columns` has the column `name`."""
    return normalize_column_name(name) in map(normalize_column_name, context.options.keep_columns)


def _find_label_column(context: ReadContext, rows: Rows) -> str:
    """Return the column `label` or, by default, the first with a conventional name."""
    label = context.options.label
    for name in filter(None, map(rows.find_column, [label] if label else _DEFAULT_LABEL_COLUMNS)):
        return name
    names = rows.table.column_names
    if label:
        suggestion = _suggest_column(label, names)
        raise InputError(f"`label={label!r}` is not a column of {context.source}. {suggestion}")
    raise InputError(
        f"Pass the label column of {context.source} as `label`. Its columns are "
        f"{', '.join(names):.500}."
    )


def _record_dropped_columns(context: ReadContext, schemas: list[pa.Schema]) -> None:
    """Record `drop_columns`, after checking that it and `keep_columns` are valid."""
    options = context.options
    names = {normalize_column_name(name): name for schema in schemas for name in schema.names}
    for option_name in ("keep_columns", "drop_columns"):
        for name in getattr(options, option_name):
            if normalize_column_name(name) not in names:
                raise InputError(
                    f"`{option_name}` has {name!r}, which is not a column of {context.source}. "
                    f"{_suggest_column(name, list(names))}"
                )
    dropped_names = dict.fromkeys(map(normalize_column_name, options.drop_columns))
    for name in filter(None, [options.label, *options.keep_columns]):
        if normalize_column_name(name) in dropped_names:
            raise InputError(
                f"`drop_columns` has {name!r}, which is also the `label` or in `keep_columns`."
            )
    context.record_omission("column", "in `drop_columns`", [names[name] for name in dropped_names])


def _suggest_column(name: str, column_names: list[str]) -> str:
    return suggest_choice(
        name, islice(map(normalize_column_name, column_names), _MAX_SUGGESTED_COLUMNS)
    )


def _split_by_condition(
    context: ReadContext, train: Rows, test: Rows | None, label: str
) -> tuple[Rows, Rows]:
    if test is not None:
        context.record_omission("file", "replaced by `split`", test.file_names)
    names = {normalize_column_name(name): name for name in train.table.column_names}
    del names[normalize_column_name(label)]
    parser = ColumnParser(train)
    name, is_test = evaluate_split_condition(
        context, list(names), lambda name: parser.parse_numeric_column(names[name]).values
    )
    if not is_kept_column(context, name):
        context.record_omission("column", "it defines the splits", [names[name]])
        train = train.drop_columns([name])
    return train.select_rows(np.flatnonzero(~is_test)), train.select_rows(np.flatnonzero(is_test))


def _split_by_column(
    context: ReadContext, train: Rows, test: Rows | None, label: str, is_split_by_file: bool
) -> tuple[Rows, Rows | None]:
    """Divide the rows of the training files if they have a split column. Test files outrank it."""
    # The user's names apply to the files if those are splits, and otherwise to the column.
    column_context = context.copy_without_split_names() if is_split_by_file else context
    split_column = _find_split_column(column_context, train, label)
    if split_column is None:
        if not is_split_by_file and context.options.train_split != WHOLE_DATA_NAME:
            context.reject_options("one table without a split column", "train_split", "test_split")
        return train, test
    name, parts = split_column
    context.record_omission("column", "it defines the splits", [name])
    rows = train.drop_columns([name])
    file_source = context.train_source
    file_test_source = context.test_source

    def read_rows(row_groups: list[Array]) -> Rows:
        return rows.select_rows(merge_rows(row_groups))

    def has_labels(train_rows: Rows, test_rows: Rows) -> bool:
        return has_known_labels(train_rows, test_rows, label)

    train, column_test = read_splits(column_context, "row", parts, read_rows, has_labels)
    context.train_source = f"{column_context.train_source} in {file_source}"
    if test is not None:
        if column_test is not None:
            reason = f"the test split is {file_test_source}"
            context.record_omission("row", reason, [column_context.test_source], len(column_test))
        return train, test.drop_columns([name])
    if column_test is not None:
        context.test_source = f"{column_context.test_source} in {file_source}"
    return train, column_test


def _find_split_column(
    context: ReadContext, rows: Rows, label: str
) -> tuple[str, list[SplitPart[Array]]] | None:
    for name in rows.table.column_names:
        if name == label or is_kept_column(context, name) or not _may_name_splits(rows, name):
            continue
        cells, codes = rows.list_distinct_cells(name)
        if len(cells) <= MAX_SPLIT_COUNT:
            split_names = name_row_splits(context, normalize_column_name(name), cells.to_pylist())
            if split_names:
                return name, list_row_parts(name, split_names, codes)
    return None


def _may_name_splits(rows: Rows, name: str) -> bool:
    """Rule out most columns by their name and their first cell, without a pass over the rows."""
    column = rows.table[name]
    if not has_text_form(column.type):
        return False
    return is_split_column_name(normalize_column_name(name)) or bool(parse_role(str(column[0])))


def _drop_unlabeled_rows(context: ReadContext, labeled_rows: LabeledRows) -> LabeledRows:
    rows, train_count, label, _ = labeled_rows
    is_missing = find_missing_labels(rows, label)
    missing_indices = np.flatnonzero(is_missing)
    if not len(missing_indices):
        return labeled_rows
    if is_missing[:train_count].all():
        raise InputError(
            f"{context.source}: the label column {label!r} is empty in {context.train_source}. "
            "Pass another column as `label`."
        )
    descriptions = [rows.describe_row(index) for index in missing_indices[:MAX_LISTED_NAMES]]
    context.record_omission("row", "no label", descriptions, len(missing_indices))
    return labeled_rows._replace(
        rows=rows.select_rows(np.flatnonzero(~is_missing)),
        train_count=int((~is_missing[:train_count]).sum()),
    )
