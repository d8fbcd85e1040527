"""Assignment of the rows of one table or array to splits, by a column."""

import operator
import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from lrkit.data.context import ReadContext, join_names
from lrkit.data.dataset import Array
from lrkit.data.splits import (
    TRAIN_ROLE,
    WHOLE_DATA_NAME,
    SplitPart,
    is_evaluation_name,
    is_requested_name,
    parse_role,
)
from lrkit.errors import InputError

#: A column with more distinct values is not examined as a split column.
MAX_SPLIT_COUNT = 100

_SPLIT_COLUMN_PATTERN = re.compile(
    r"(data[_ ]?)?(split|set|subset|partition|fold|usage|phase)([_ ]?name)?"
)
_FLAG_COLUMN_PATTERN = re.compile(r"is[_ ]?(?P<split>train|test)(ing)?([_ ]?set)?")
_FLAG_VALUES = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}

_CONDITION_PATTERN = re.compile(
    r"\s*(?P<name>[^<>=]+?)\s*(?P<operator>[<>=]=?)\s*(?P<threshold>-?\d+(?:\.\d+)?)\s*"
)
_COMPARISON_OPERATORS = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    "=": operator.eq,
    ">": operator.gt,
    "<": operator.lt,
}


def is_split_column_name(column_name: str) -> bool:
    """Return whether a lowercase name is a conventional one for a split column."""
    patterns = (_SPLIT_COLUMN_PATTERN, _FLAG_COLUMN_PATTERN)
    return any(pattern.fullmatch(column_name) for pattern in patterns)


def name_row_splits(
    context: ReadContext, column_name: str, values: Sequence[str]
) -> dict[str, str] | None:
    """Return the split that each distinct value of a column names, or None if they name no splits.

    A column with any name is a split column if its values are train and other conventional names.
    One with a name such as `split` may have further values, and `is_test` or `is_train` a flag.

    Args:
        context: Provides the names that the user requested.
        column_name: The name of the column, in lowercase.
        values: Its distinct values.
    """
    if context.options.train_split == WHOLE_DATA_NAME:
        return None
    flag_match = _FLAG_COLUMN_PATTERN.fullmatch(column_name)
    flags = {value: _FLAG_VALUES.get(value.strip().lower()) for value in values}
    if flag_match and set(flags.values()) == {True, False}:
        train_flag = flag_match["split"] == TRAIN_ROLE
        return {value: "train" if flag == train_flag else "test" for value, flag in flags.items()}
    names = {value: value.strip() for value in values}
    roles = set(map(parse_role, names.values()))
    has_both_splits = TRAIN_ROLE in roles and any(map(is_evaluation_name, names.values()))
    if _SPLIT_COLUMN_PATTERN.fullmatch(column_name):
        is_requested = any(is_requested_name(context, name) for name in names.values())
        has_test_rows = column_name == "split" and any(map(is_evaluation_name, names.values()))
        return names if has_both_splits or is_requested or has_test_rows else None
    return names if has_both_splits and None not in roles else None


def list_row_parts(
    column_name: str, split_names: Mapping[str, str], codes: Array
) -> list[SplitPart[Array]]:
    """Return one part per value of a split column, whose content is the indices of its rows.

    Args:
        column_name: The name of the column.
        split_names: The result of `name_row_splits`.
        codes: For each row, the index of its value in `split_names`.
    """
    parts = []
    for code, (value, split_name) in enumerate(split_names.items()):
        rows = np.flatnonzero(codes == code)
        description = f"the rows with {column_name}={value}"
        parts.append(SplitPart(split_name, description, rows, size=len(rows)))
    return parts


def merge_rows(row_groups: list[Array]) -> Array:
    """Return the indices of all groups in ascending order."""
    return np.sort(np.concatenate(row_groups))


def evaluate_split_condition(
    context: ReadContext, column_names: Sequence[str], read_numbers: Callable[[str], Array]
) -> tuple[str, Array]:
    """Evaluate the comparison `split`, and record it as the source of both splits.

    Args:
        context: Provides `split`.
        column_names: The lowercase names of the columns or arrays that can be compared.
        read_numbers: Returns the values of one of them.

    Returns:
        The name in the comparison, and the mask of the test rows.

    Raises:
        InputError: `split` is not a comparison of one of `column_names` with a number, or it
            selects all rows or none.
    """
    condition = context.options.split or ""
    context.reject_options("split by `split`", "test_split")
    match = _CONDITION_PATTERN.fullmatch(condition.lower())
    if match is None or match["name"] not in column_names:
        raise InputError(
            f"`split={condition!r}` must compare a column or an array of {context.source} with a "
            f"number, as in 'run>=11'. Those with one value per example are: "
            f"{join_names(column_names) or 'none'}."
        )
    compare = _COMPARISON_OPERATORS[match["operator"]]
    is_test = compare(read_numbers(match["name"]), float(match["threshold"]))
    if is_test.all() or not is_test.any():
        raise InputError(
            f"`split={condition!r}` selects {is_test.sum():,} of the {len(is_test):,} examples in "
            f"{context.source}, so one split is empty."
        )
    context.test_source = f"the examples with {condition}"
    context.train_source += f", without {context.test_source}"
    return match["name"], is_test
