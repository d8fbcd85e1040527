"""Choose the learning rate field and the loss fields of a log."""

import re

import numpy as np

from lrkit.array_types import FloatArray
from lrkit.errors import InputError
from lrkit.logs.field_names import (
    SETTING_PENALTY,
    Classification,
    Role,
    classify_field,
    get_role,
    split_words,
    strip_group_number,
    strip_training_words,
)
from lrkit.logs.field_table import Column, Columns, FieldTable, is_within_limit

#: A field whose values are all larger is a count or a throughput, regardless of its name.
_MAX_PLAUSIBLE_LR = 1000
#: A field that is named like a setting needs this many distinct values among its first ones.
_MIN_DISTINCT_LRS = 3
_DISTINCT_SAMPLE_SIZE = 100_000
#: A candidate needs at least this many values, and this fraction of those of the longest one.
_MIN_LR_COUNT = 3
_MIN_LR_LENGTH_FRACTION = 1e-3
#: Candidates are compared in pairs, which takes quadratic time.
_MAX_LR_CANDIDATES = 64

# Two fields agree within these tolerances, because one may be printed with only two digits.
_RELATIVE_TOLERANCE = 0.05
_PEAK_FRACTION_TOLERANCE = 1e-3
_SCALED_TOLERANCE = 0.02

#: A schedule changes direction on at most this fraction of its rows. A metric is noisier.
_MAX_REVERSAL_FRACTION = 0.1
#: A loss with fewer values than this fraction of the longest one is logged only in summaries.
_MIN_LOSS_LENGTH_FRACTION = 0.25
_SHARED_ROW_SAMPLE_SIZE = 100

_MAX_LISTED_FIELDS = 40
_MAX_LISTED_NAME_LENGTH = 60


def prepare_columns(table: FieldTable) -> Columns:
    """Return the columns of `table`, with the fields that are one series under two names merged.

    Raises:
        InputError: A requested field has no values.
    """
    columns = _merge_interleaved_columns(table.pop_columns(), table.requested_fields)
    for name in table.requested_fields:
        if name not in columns:
            raise InputError(
                f"The log has no numbers in a field {name!r}. {_describe_fields(table)}"
            )
    return columns


def select_lr_field(columns: Columns, table: FieldTable, file_stem: str) -> str:
    """Return the least qualified learning rate field among those with many values.

    Args:
        columns: The result of `prepare_columns`.
        table: Receives a note if one of several parameter groups is chosen.
        file_stem: The file's name, which identifies the metric in a field called "Value".

    Raises:
        InputError: No field is a learning rate, or several are and they disagree.
    """
    lengths = {
        name: len(column.rows) for name, column in columns.items() if _is_lr_candidate(name, column)
    }
    if not lengths:
        return _select_exported_value(columns, table, file_stem)
    if len(lengths) == 1:
        return next(iter(lengths))
    max_length = max(lengths.values())
    min_length = min(max(_MIN_LR_LENGTH_FRACTION * max_length, _MIN_LR_COUNT), max_length)
    names = [name for name in lengths if lengths[name] >= min_length]

    # A varying learning rate takes precedence over a printed setting, regardless of its name.
    varying_names = [name for name in names if np.ptp(np.nan_to_num(columns[name].values)) > 0]
    if any(classify_field(name).penalty < SETTING_PENALTY for name in varying_names):
        names = [name for name in names if name in varying_names or lengths[name] >= max_length / 2]

    min_penalty = min(classify_field(name).penalty for name in names)
    best_names = [name for name in names if classify_field(name).penalty == min_penalty]
    stems = set(map(strip_group_number, best_names))
    names = [name for name in names if strip_group_number(name) in stems]
    max_length = max(lengths[name] for name in names)
    names = [name for name in names if lengths[name] > max_length / 2][:_MAX_LR_CANDIDATES]
    return names[0] if len(names) == 1 else _select_main_group(names, columns, table)


def select_loss_field(columns: Columns, role: Role, lr_field: str) -> str | None:
    """Return the least qualified loss field among those with many values.

    Args:
        columns: The result of `prepare_columns`.
        role: "loss" or "val_loss".
        lr_field: If fields are prefixed with the names of runs, its run is preferred.
    """
    names = [name for name in columns if get_role(name) == role]
    if not names:
        return None
    lr_rows = columns[lr_field].rows
    max_length = max(len(columns[name].rows) for name in names)
    min_length = _MIN_LOSS_LENGTH_FRACTION * min(max_length, len(lr_rows))

    def compute_rank(name: str) -> tuple[bool, int, float, int]:
        rows = columns[name].rows
        penalty = classify_field(name).penalty
        if columns[lr_field].contains_rows(rows[:_SHARED_ROW_SAMPLE_SIZE]).any():
            penalty -= 1
        return len(rows) < min_length, -_measure_common_prefix(name, lr_field), penalty, -len(rows)

    return min(names, key=compute_rank)


def _merge_interleaved_columns(columns: Columns, requested_fields: tuple[str, ...]) -> Columns:
    """Merge `lr` and `train_lr` if they alternate, as on progress lines and summary lines."""
    merged_columns: Columns = {}
    main_names: dict[tuple[str, ...], str] = {}
    for name in sorted(columns, key=lambda name: -len(columns[name].rows)):
        column = columns[name]
        main_name = name
        is_reserved = name in requested_fields or name.startswith("_")
        if get_role(name) in ("lr", "step") and not is_reserved:
            main_name = main_names.setdefault(strip_training_words(name), name)
        if main_name != name and _is_interleaved(merged_columns[main_name], column):
            rows = np.append(merged_columns[main_name].rows, column.rows)
            values = np.append(merged_columns[main_name].values, column.values)
            merged_columns[main_name] = Column(rows, values).sort_by_row()
        else:
            merged_columns[name] = column
    return {name: merged_columns[name] for name in columns if name in merged_columns}


def _is_interleaved(main_column: Column, other_column: Column) -> bool:
    return (
        2 * len(other_column.rows) < len(main_column.rows)
        and not main_column.contains_rows(other_column.rows).any()
    )


def _is_lr_candidate(name: str, column: Column) -> bool:
    role, penalty = classify_field(name)
    if role != "lr" or not is_within_limit(column.values, _MAX_PLAUSIBLE_LR).any():
        return False
    if penalty < SETTING_PENALTY:
        return True
    return len(np.unique(column.values[:_DISTINCT_SAMPLE_SIZE])) >= _MIN_DISTINCT_LRS


def _select_main_group(names: list[str], columns: Columns, table: FieldTable) -> str:
    """Return the field that most others agree with, or the largest of proportional fields."""
    agreement_counts = [
        sum(_has_same_values(columns[name], columns[other_name]) for other_name in names)
        for name in names
    ]
    best_name = names[int(np.argmax(agreement_counts))]
    if min(agreement_counts) == len(names):  # one learning rate under several names
        return next((name for name in names if _ends_on_step_row(name, columns)), best_name)

    listing = ", ".join(map(repr, names))
    if len(set(map(strip_group_number, names))) > 1:
        are_model_parts = len(set(map(strip_training_words, names))) == len(names)
        are_proportional = all(
            _has_same_values(columns[best_name], columns[name], up_to_scale=True) for name in names
        )
        if not (are_model_parts and are_proportional):
            raise InputError(
                f"The log has several learning rate fields that disagree: {listing}. Choose one "
                "with `rate_field`."
            )
        best_name = max(names, key=lambda name: np.nanmax(columns[name].values))
    table.notes.append(
        f"Of the parameter groups {listing}, this is {best_name!r}; select another with "
        "`rate_field`."
    )
    return best_name


def _ends_on_step_row(name: str, columns: Columns) -> bool:
    last_row = columns[name].rows[-1]
    step_fields = [other_name for other_name in columns if get_role(other_name) == "step"]
    return any(last_row in columns[step_field].rows for step_field in step_fields)


def _has_same_values(
    first_column: Column, second_column: Column, *, up_to_scale: bool = False
) -> bool:
    """Return whether each value recurs in the other field, on an adjacent row or at its index."""
    sparse_column, dense_column = sorted(
        (first_column, second_column), key=lambda column: len(column.rows)
    )
    sparse_values = np.nan_to_num(sparse_column.values)
    dense_values = np.nan_to_num(dense_column.values)
    sparse_peak = sparse_values.max()
    tolerance = _RELATIVE_TOLERANCE * sparse_values + _PEAK_FRACTION_TOLERANCE * sparse_peak
    if up_to_scale:
        dense_peak = dense_values.max()
        sparse_values *= dense_peak
        dense_values *= sparse_peak
        tolerance[:] = _SCALED_TOLERANCE * sparse_peak * dense_peak

    next_indices = np.searchsorted(dense_column.rows, sparse_column.rows).clip(
        max=len(dense_values) - 1
    )
    previous_indices = (np.searchsorted(dense_column.rows, sparse_column.rows, "right") - 1).clip(0)
    counterparts = [
        dense_values[previous_indices],
        dense_values[next_indices],
        dense_values[: len(sparse_values)],
    ]
    is_mismatch = np.abs(sparse_values - counterparts).min(axis=0) > tolerance
    # If the fields are on different rows, one value may be a printed setting.
    max_mismatches = 1 if np.any(previous_indices != next_indices) else 0
    return bool(np.count_nonzero(is_mismatch) <= max_mismatches)


def _select_exported_value(columns: Columns, table: FieldTable, file_stem: str) -> str:
    """Return the "Value" field of a TensorBoard export, if it contains a learning rate."""
    tag_words = set(split_words(file_stem.rpartition("tag")[2]))
    is_metric = bool(tag_words & {"loss", "acc", "accuracy"})
    for name, column in columns.items():
        if get_role(name) != "value":
            continue
        if "lr" in tag_words or (not is_metric and _resembles_schedule(column.values)):
            return name
    raise InputError(_describe_missing_lr(columns, table))


def _resembles_schedule(values: FloatArray) -> bool:
    directions = np.sign(np.diff(values))
    reversal_count = np.count_nonzero(np.diff(directions[directions != 0]))
    is_smooth = reversal_count <= _MAX_REVERSAL_FRACTION * len(directions)
    return bool(is_smooth and 0 <= values.min() <= values.max() <= 1)


def _measure_common_prefix(name: str, lr_field: str) -> int:
    """Return the length of the longest run prefix, such as "a/" or "a - ", that both names have."""
    prefix_lengths = (separator.end() for separator in re.finditer("/| - ", name))
    return max((end for end in prefix_lengths if lr_field.startswith(name[:end])), default=0)


def _describe_missing_lr(columns: Columns, table: FieldTable) -> str:
    if not table.field_names:
        return "The log has no learning rate, nor any other labeled number."
    for name in table.field_names:
        if name not in columns and classify_field(name) == Classification("lr"):
            return f"The log has no learning rate: its field {name!r} contains no numbers."
    return (
        f"The log has no learning rate. {_describe_fields(table)} If one of them is the learning "
        "rate, name it with `rate_field`."
    )


def _describe_fields(table: FieldTable) -> str:
    names = [repr(name[:_MAX_LISTED_NAME_LENGTH]) for name in table.field_names]
    if not names:
        return "It has no fields."
    listing = ", ".join(names[:_MAX_LISTED_FIELDS])
    if len(names) > _MAX_LISTED_FIELDS:
        listing += f" and {len(names) - _MAX_LISTED_FIELDS} more"
    return f"Its fields are {listing}."
