"""Correct the counters whose printed values are not the positions of their rows."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np

from lrkit.array_types import FloatArray, IndexArray
from lrkit.logs.counters import Counter, PositionFunction
from lrkit.logs.field_names import PROGRESS_BAR_FIELD, TOTAL_SUFFIX, get_role
from lrkit.logs.field_table import Column, Columns, FieldTable

# What logs round positions to, as in "epoch 0.03" and "step 12K".
_EPOCH_DECIMALS = 2
_EPOCH_RESOLUTION = 0.01
_STEP_RESOLUTION = 1000
#: In units of the resolution: half a unit, and a margin for floating-point error.
_ROUNDING_TOLERANCE = 0.5001
#: In units of the resolution: how far a fitted line may be from the rounded positions.
_LINE_FIT_TOLERANCE = 1.1
#: More repeated steps than this, each with a new learning rate, indicate rounding.
_MAX_REPEATED_STEPS = 2

#: A counter with a smaller total is interpreted as batches, not as examples.
_MIN_EXAMPLE_COUNT = 5000
#: A batch size that the log does not state is assumed to be a multiple of this.
_BATCH_SIZE_MULTIPLE = 16
#: With more runs, the decreases are more likely a counter that restarts.
_MAX_RUN_COUNT = 20
#: Over more epochs than this, one learning rate per epoch shows the schedule.
_MAX_SUBDIVIDED_EPOCHS = 8


def convert_to_steps(step: Counter, columns: Columns, lr: Column, table: FieldTable) -> Counter:
    """Correct a step counter that counts examples, or that is rounded to thousands.

    Args:
        step: The counter as printed.
        columns: All fields, which may include the batch size.
        lr: The learning rate.
        table: Receives a note if the counter is interpreted as examples.
    """
    batch_size = _infer_batch_size(step, columns)
    if batch_size:
        table.notes.append(
            f"The counter within each epoch is read as examples, in batches of {batch_size:,}; "
            "select another counter with `position_field`."
        )
        batches = step.replace_positions(
            lambda rows: np.ceil(step.get_positions(rows) / batch_size), lr
        )
        return replace(batches, total=math.ceil((step.total or 0) / batch_size))
    if _is_rounded_to_thousands(step, lr):
        steps = _undo_rounding(step.finite_values, _STEP_RESOLUTION)
        get_steps = _interpolate_positions(step, lr, steps)
        return step.replace_positions(lambda rows: np.round(get_steps(rows)), lr)
    return step


def subdivide_epochs(epoch: Counter, lr: Column) -> PositionFunction:
    """Space the rows evenly that have the same printed epoch but different learning rates."""
    epochs = epoch.finite_values
    if epoch.is_fractional:
        if np.any(np.round(epochs, _EPOCH_DECIMALS) != epochs):
            return epoch.get_positions
        return _interpolate_positions(epoch, lr, _undo_rounding(epochs, _EPOCH_RESOLUTION))

    epoch_deltas = np.diff(epochs)
    lrs = lr.values[np.isfinite(epoch.values)]
    changes_within_epoch = (epoch_deltas == 0) & (np.diff(lrs) != 0)
    is_long_run = np.ptp(epochs) > _MAX_SUBDIVIDED_EPOCHS
    if np.any(epoch_deltas < 0) or changes_within_epoch.mean() < 0.5 or is_long_run:
        return epoch.get_positions
    _, first_indices, epoch_indices, row_counts = np.unique_all(epochs)
    fractions = (np.arange(len(epochs)) - first_indices[epoch_indices] + 1) / row_counts.max()
    return _interpolate_positions(epoch, lr, epochs - min(epochs[0], 1) + fractions)


def infer_steps_from_progress_bar(epoch: Counter, columns: Columns, lr: Column) -> Counter | None:
    """Return a step counter for the console output of Transformers, which prints only epochs.

    Buffering can separate its lines from the progress bar. They still occur at a round logging
    interval, which follows from the total of the bar or from its last count.

    Args:
        epoch: The fractional epoch counter.
        columns: All fields, which may include a progress bar.
        lr: The learning rate.
    """
    total_field = PROGRESS_BAR_FIELD + TOTAL_SUFFIX
    if not (total_field in columns and epoch.is_on_lr_rows and epoch.is_fractional):
        return None
    epochs = epoch.finite_values
    row_count = len(epochs)
    includes_start = epochs[0] <= 2 * epochs[-1] / row_count + _EPOCH_RESOLUTION
    if np.any(np.diff(epochs) < 0) or not includes_start:
        return None
    total = float(columns[total_field].values.max())
    counts = columns[PROGRESS_BAR_FIELD].values
    last_count = counts[counts <= total].max(initial=0)
    interval = _find_round_interval(total, row_count) or _find_round_interval(last_count, row_count)
    if not interval:
        return None
    get_steps = _interpolate_positions(epoch, lr, interval * np.arange(1.0, row_count + 1))
    return Counter(
        name=PROGRESS_BAR_FIELD,
        get_positions=lambda rows: np.round(get_steps(rows)),
        values=get_steps(lr.rows),
        is_on_lr_rows=True,
        total=total,
    )


def _infer_batch_size(step: Counter, columns: Columns) -> int | None:
    """Return the batch size if `step` counts examples.

    Logging intervals are round numbers, so "[640/60000]" is 10 batches of 64 examples.
    """
    if step.name != "batch" or not step.total or step.total < _MIN_EXAMPLE_COUNT:
        return None
    counts = np.unique(step.finite_values[step.finite_values < step.total]).astype(np.int64)
    interval = int(np.gcd.reduce(counts))
    inferred_size = int(str(interval).rstrip("0") or 1)
    if len(counts) < 2 or inferred_size % _BATCH_SIZE_MULTIPLE:
        return None
    for name, column in columns.items():
        stated_size = column.values[0]
        if get_role(name) == "batch_size" and stated_size >= 2 and interval % stated_size == 0:
            return int(stated_size)
    return inferred_size


def _is_rounded_to_thousands(step: Counter, lr: Column) -> bool:
    repeat_indices = np.flatnonzero(step.values[1:] == step.values[:-1])
    if (
        np.count_nonzero(lr.values[repeat_indices] != lr.values[repeat_indices + 1])
        <= _MAX_REPEATED_STEPS
    ):
        return False
    return bool(np.mean(step.values % _STEP_RESOLUTION == 0) > 0.5)


def _find_round_interval(step_count: float, row_count: int) -> float | None:
    """Return the logging interval that yields `row_count` rows, if it is like 5, 100 or 250."""
    interval = step_count // row_count
    significant_digits = f"{interval:.0f}".rstrip("0")
    is_round = len(significant_digits) == 1 or significant_digits == "25"
    return interval if is_round and step_count // interval == row_count else None


def _undo_rounding(values: FloatArray, resolution: float) -> FloatArray:
    """Apply `_fit_even_spacing` to each run in `values`."""
    run_starts = np.flatnonzero(np.diff(values) < 0) + 1
    if len(run_starts) > _MAX_RUN_COUNT:
        return values
    boundaries = pairwise([0, *run_starts.tolist(), len(values)])
    runs = [_fit_even_spacing(values[start:stop], resolution) for start, stop in boundaries]
    return np.concatenate(runs)


def _fit_even_spacing(values: FloatArray, resolution: float) -> FloatArray:
    """Return evenly spaced positions that round to `values`, or else `values`."""
    if not np.ptp(values):
        return values
    row_numbers = np.arange(1.0, len(values) + 1)
    tolerance = _ROUNDING_TOLERANCE * resolution
    min_interval = np.max((values - tolerance) / row_numbers)
    max_interval = np.min((values + tolerance) / row_numbers)
    if min_interval <= max_interval:
        interval = (min_interval + max_interval) / 2
        if min_interval <= round(interval) <= max_interval:
            interval = round(interval)
        return row_numbers * float(interval)
    line = np.polyval(np.polyfit(row_numbers, values, 1), row_numbers)
    return line if np.abs(line - values).max() <= _LINE_FIT_TOLERANCE * resolution else values


def _interpolate_positions(counter: Counter, lr: Column, positions: FloatArray) -> PositionFunction:
    """Assign `positions` to the rows of `lr` that have `counter`, and interpolate other rows."""
    if np.array_equal(positions, counter.finite_values):
        return counter.get_positions
    rows = lr.rows[np.isfinite(counter.values)]

    def get_positions(query_rows: IndexArray) -> FloatArray:
        is_missing = np.isnan(counter.get_positions(query_rows))
        return np.where(is_missing, np.nan, np.interp(query_rows, rows, positions))

    return get_positions
