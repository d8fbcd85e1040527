"""The label column of a table."""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lrkit.data.categories import fold_case, merge_spellings
from lrkit.data.columns import (
    ALWAYS_ALLOWED_CATEGORY_COUNT,
    MISSING_VALUE_MARKERS,
    ColumnParser,
    NumericColumn,
    is_one_of,
)
from lrkit.data.context import ReadContext, join_names
from lrkit.data.dataset import Array
from lrkit.data.labels import MAX_CLASSES, WITHHELD_LABEL
from lrkit.data.rows import Rows
from lrkit.errors import InputError
from lrkit.tabular.numbers import is_number

#: These are no class among any labels. The other markers, such as NA, can be one among text.
_MISSING_LABEL_MARKERS = ("", "?", "#n/a", "<na>")
_WITHHELD_LABEL_CELLS = (str(WITHHELD_LABEL), str(float(WITHHELD_LABEL)))
#: Among more numbers than this fraction of the rows, any other label is a typo and not a class.
_MAX_NUMERIC_FRACTION_OF_TEXT_LABELS = 0.99


class Labels(NamedTuple):
    """The label of each row: a number, or an index into `class_names` if there are any."""

    values: Array
    class_names: list[str]


def find_missing_labels(rows: Rows, label: str) -> Array:
    """Return the mask of the rows whose cell in the column `label` is missing."""
    cells, codes = rows.list_distinct_cells(label)
    is_marker = is_one_of(cells, MISSING_VALUE_MARKERS)
    # Beside a single number, as in "1" and "-", a marker is the other class.
    is_numeric = (~is_marker).sum() > 1 and is_number(cells.filter(~is_marker)).all()
    is_missing = is_marker if is_numeric else is_one_of(cells, _MISSING_LABEL_MARKERS)
    return np.asarray(is_missing[codes])


def has_known_labels(train: Rows, test: Rows, label: str) -> bool:
    """Return whether `test` has a label other than a placeholder that is not a training class."""
    test_label = test.find_column(label)
    if test_label is None:
        return False
    cells = test.list_distinct_cells(test_label).cells
    if not is_one_of(cells, (*MISSING_VALUE_MARKERS, *_WITHHELD_LABEL_CELLS)).all():
        return True
    train_cells, train_codes = train.list_distinct_cells(label)
    classes = train_cells.take(np.unique(train_codes[~find_missing_labels(train, label)]))
    return not set(cells.to_pylist()).isdisjoint(classes.to_pylist())


def parse_labels(context: ReadContext, rows: Rows, parser: ColumnParser, label: str) -> Labels:
    """Read the column `label`, which has no missing cell, and note any doubtful class.

    Raises:
        InputError: The labels are quantities or dates, or a number among them is mistyped.
    """
    distinct_cells = rows.list_distinct_cells(label)
    cells, codes = distinct_cells
    if len(cells) > MAX_CLASSES:
        return Labels(codes, [])  # `build_dataset` refuses these
    is_numeric = is_number(cells)
    if is_numeric[codes].mean() > _MAX_NUMERIC_FRACTION_OF_TEXT_LABELS:
        values = parser.parse_numeric_column(label).values
        if not _are_distinct_codes(cells, values):
            _note_equal_numbers(context, cells, values, codes)
            return Labels(values, [])
    elif len(cells) > ALWAYS_ALLOWED_CATEGORY_COUNT:
        column = parser.infer_column(label, is_kept=True)
        if isinstance(column, NumericColumn):
            raise InputError(
                f"{context.source}: the labels are quantities or dates, such as "
                f"{cells[0].as_py()!r}, so they are not classes. Pass another column as `label` "
                "or, for regression, use `task`."
            )
    class_names, class_indices, merged_spellings = merge_spellings(distinct_cells, is_label=True)
    _note_doubtful_classes(context, class_names, merged_spellings)
    return Labels(class_indices, class_names)


def _are_distinct_codes(cells: pa.Array, values: Array) -> bool:
    """Return whether different strings of digits, such as 01 and 001, have the same value."""
    return all(map(str.isdigit, cells.to_pylist())) and len(np.unique(values)) < len(cells)


def _note_equal_numbers(context: ReadContext, cells: pa.Array, values: Array, codes: Array) -> None:
    """Note the spellings of one number, such as 1 and 1.0, which are one class."""
    used_codes, row_indices = np.unique(codes, return_index=True)
    spellings = defaultdict(list)
    for cell, value in zip(cells.take(used_codes).to_pylist(), values[row_indices], strict=True):
        spellings[value].append(repr(cell))
    groups = [" = ".join(group) for group in spellings.values() if len(group) > 1]
    if groups:
        context.notes.append(f"Labels with the same value are one class: {join_names(groups)}.")


def _note_doubtful_classes(
    context: ReadContext, class_names: list[str], merged_spellings: list[str]
) -> None:
    if merged_spellings:
        context.notes.append(f"Read these labels as another: {join_names(merged_spellings)}.")
    case_counts = Counter(map(fold_case, class_names))
    similar_names = [repr(name) for name in class_names if case_counts[fold_case(name)] > 1]
    if similar_names:
        context.notes.append(
            f"These labels differ only in letter case, and are separate classes: "
            f"{join_names(similar_names)}."
        )
    for name in class_names:
        if name.lower() in MISSING_VALUE_MARKERS:
            context.notes.append(f"The label {name!r} is a class. An empty cell marks no label.")
