"""Map the rows of a log to steps or epochs."""

from typing import NamedTuple

import numpy as np

from lrkit.array_types import BoolArray, FloatArray, IndexArray
from lrkit.logs import counter_repairs
from lrkit.logs.counters import (
    Counter,
    PositionFunction,
    build_counter,
    find_total,
    select_counter,
)
from lrkit.logs.field_names import (
    PROGRESS_BAR_FIELD,
    STEP_WORDS,
    TOTAL_SUFFIX,
    TRACKER_STEP_FIELD,
    get_role,
    split_words,
)
from lrkit.logs.field_table import Column, Columns, FieldTable, select_values
from lrkit.logs.log import Axis

#: A counter with an uninformative name is read as epochs if it increases by 1 and ends by this.
_MAX_EPOCH_COUNT = 1000
#: The number after a slash is a counter, not a total, if it increases on more rows than this.
_MAX_TOTAL_INCREASE_FRACTION = 0.1
#: A step counter on separate rows must change at least this often per epoch to be used.
_MIN_STEP_CHANGES_PER_EPOCH = 0.9
_TENSORBOARD_EXPORT_FIELDS = {"Wall time", "Value"}


class StepAxis(NamedTuple):
    """The mapping from a log's rows to positions in the run.

    Attributes:
        unit: Whether positions are steps or epochs.
        field: The name of the field or fields that the positions come from.
        get_positions: Returns the positions of any rows.
        total: The configured length of the run in `unit`, if the log states it.
        epoch_length: The number of steps per epoch, if the log counts both.
    """

    unit: Axis
    field: str
    get_positions: PositionFunction
    total: float | None = None
    epoch_length: float | None = None


def infer_step_axis(
    columns: Columns, lr: Column, lr_field: str, table: FieldTable, position_field: str | None
) -> StepAxis:
    """Return an axis in steps if the log counts them, or else in epochs, or else in rows.

    Args:
        columns: All fields.
        lr: The valid values of the learning rate.
        lr_field: The name of the learning rate field, which may indicate the unit.
        table: Receives notes on how the counters are interpreted.
        position_field: A field to use as printed, instead of the inference.
    """
    if position_field:
        is_epoch_field = get_role(position_field) in ("epoch", "total_epochs")
        counter = build_counter(position_field, columns, lr)
        return _build_axis(counter, "epoch" if is_epoch_field else "step", columns)
    step, epoch = _select_counters(columns, lr, table)
    if step and epoch:
        combined_axis = _combine_counters(step, epoch, columns, lr)
        if combined_axis:
            return combined_axis
    if epoch:
        get_epochs = counter_repairs.subdivide_epochs(epoch, lr)
        return _build_axis(epoch, "epoch", columns)._replace(get_positions=get_epochs)
    if step:
        unit: Axis = "epoch" if _is_epoch_counter(step, lr_field, table) else "step"
        return _build_axis(step, unit, columns)
    table.notes.append("The log has no step or epoch, so its learning rates are numbered from 0.")
    return _build_row_axis(columns, lr)


def _build_axis(counter: Counter, unit: Axis, columns: Columns) -> StepAxis:
    return StepAxis(unit, counter.name, counter.get_positions, find_total(columns, counter, unit))


def _build_row_axis(columns: Columns, lr: Column) -> StepAxis:
    def get_row_numbers(rows: IndexArray) -> FloatArray:
        return np.maximum(np.searchsorted(lr.rows, rows, "right") - 1, 0).astype(float)

    # An epoch field that was not selected as a counter is constant.
    is_within_one_epoch = len(lr.rows) > 1 and any(
        np.isin(lr.rows, column.rows).mean() > 0.5
        for name, column in columns.items()
        if get_role(name) == "epoch"
    )
    are_rows_steps = is_within_one_epoch or len(lr.rows) > _MAX_EPOCH_COUNT
    return StepAxis("step" if are_rows_steps else "epoch", "row", get_row_numbers)


def _select_counters(
    columns: Columns, lr: Column, table: FieldTable
) -> tuple[Counter | None, Counter | None]:
    """Return the step counter and the epoch counter."""
    step = select_counter(columns, lr, "step")
    epoch = select_counter(columns, lr, "epoch")
    if step and not epoch and _is_epoch_batch_pair(step, columns):
        epoch = step
        step = build_counter(step.name + TOTAL_SUFFIX, columns, lr)
    has_step_per_lr = step and (step.is_on_lr_rows or np.all(np.diff(step.finite_values)))
    if epoch and not has_step_per_lr:
        step = counter_repairs.infer_steps_from_progress_bar(epoch, columns, lr) or step
    if step:
        step = counter_repairs.convert_to_steps(step, columns, lr, table)
    return step, epoch


def _is_epoch_batch_pair(counter: Counter, columns: Columns) -> bool:
    """Return whether "3/200" is an epoch and a batch, which shows in a "total" that increases."""
    totals = columns.get(counter.name + TOTAL_SUFFIX)
    if totals is None:
        return False
    deltas = np.diff(totals.values)
    return bool(np.count_nonzero(deltas > 0) > _MAX_TOTAL_INCREASE_FRACTION * len(deltas) + 2)


def _is_epoch_counter(step: Counter, lr_field: str, table: FieldTable) -> bool:
    """Return whether a tracker's counter or an unlabeled one counts epochs."""
    is_tensorboard_export = table.field_names.keys() >= _TENSORBOARD_EXPORT_FIELDS
    has_unknown_unit = (
        step.name in (TRACKER_STEP_FIELD, PROGRESS_BAR_FIELD) or is_tensorboard_export
    )
    lr_words = set(split_words(lr_field))  # as in "epoch_learning_rate" and "lr/iteration"
    if not has_unknown_unit or lr_words & STEP_WORDS:
        return False
    if "epoch" in lr_words:
        return True
    values = step.finite_values
    return bool(values.max() <= _MAX_EPOCH_COUNT and np.median(np.diff(values)) == 1)


def _combine_counters(
    step: Counter, epoch: Counter, columns: Columns, lr: Column
) -> StepAxis | None:
    """Return an axis in steps, or None if the steps add nothing to the epochs."""
    has_both_counters = np.isfinite(step.values) & np.isfinite(epoch.values)
    steps = select_values(step.values, has_both_counters)
    epochs = select_values(epoch.values, has_both_counters)
    step_deltas = np.diff(steps)
    epoch_deltas = np.diff(epochs)
    is_new_epoch = epoch_deltas > 0
    if not is_new_epoch.any() or np.array_equal(step_deltas, epoch_deltas):
        return None

    restarts_each_epoch = np.mean(step_deltas[is_new_epoch] < 0) >= 0.5 and not epoch.is_fractional
    if restarts_each_epoch:
        lrs = lr.values[has_both_counters]
        is_within_epoch = (epoch_deltas == 0) & (step_deltas > 0)
        if np.count_nonzero(np.diff(lrs)[is_within_epoch]) < 2 or not step.is_on_lr_rows:
            return None
        if step.total and step.total >= steps.max() - 1:
            epoch_length = step.total
        else:
            epoch_length = _estimate_epoch_length(steps, lrs, is_within_epoch)
        return _build_cumulative_axis(step, epoch, epoch_length, columns)

    if not step.is_on_lr_rows:
        min_step_changes = _MIN_STEP_CHANGES_PER_EPOCH * np.count_nonzero(is_new_epoch)
        is_step_stale = np.count_nonzero(step_deltas) < min_step_changes
        has_lr_per_epoch = epoch.is_on_lr_rows and is_new_epoch.all() and not epoch.is_fractional
        if is_step_stale or has_lr_per_epoch:
            return None
    steps_per_epoch = _measure_steps_per_epoch(step_deltas, epoch_deltas)
    return _build_axis(step, "step", columns)._replace(epoch_length=steps_per_epoch)


def _measure_steps_per_epoch(step_deltas: FloatArray, epoch_deltas: FloatArray) -> float | None:
    boundaries = np.flatnonzero(epoch_deltas > 0)
    if len(boundaries) > 1:  # the first and the last epoch are partial
        step_deltas = step_deltas[boundaries[0] + 1 : boundaries[-1] + 1]
        epoch_deltas = epoch_deltas[boundaries[0] + 1 : boundaries[-1] + 1]
    is_forward = (step_deltas >= 0) & (epoch_deltas >= 0)
    step_count = select_values(step_deltas, is_forward).sum()
    epoch_count = select_values(epoch_deltas, is_forward).sum()
    return float(step_count / epoch_count) if 0 < epoch_count < step_count else None


def _build_cumulative_axis(
    step: Counter, epoch: Counter, epoch_length: float, columns: Columns
) -> StepAxis:
    """Return global steps for a step counter that restarts in each epoch."""
    first_epoch = min(epoch.finite_values.min(), 1)

    def get_global_steps(rows: IndexArray) -> FloatArray:
        return (epoch.get_positions(rows) - first_epoch) * epoch_length + step.get_positions(rows)

    total_epochs = find_total(columns, epoch, "epoch")
    return StepAxis(
        unit="step",
        field=f"{epoch.name} and {step.name}",
        get_positions=get_global_steps,
        total=total_epochs * epoch_length if total_epochs else None,
        epoch_length=epoch_length,
    )


def _estimate_epoch_length(steps: FloatArray, lrs: FloatArray, is_within_epoch: BoolArray) -> float:
    """Estimate the steps per epoch, including those after the last logged row of an epoch.

    Their number is the change of the learning rate across an epoch boundary, divided by its slope
    on both sides.
    """
    min_length = float(steps.max())
    if steps.min() == 0:
        min_length += 1
    step_deltas = np.diff(steps)
    lr_deltas = np.diff(lrs)
    is_boundary = is_within_epoch[:-2] & ~is_within_epoch[1:-1] & is_within_epoch[2:]
    boundaries = np.flatnonzero(is_boundary) + 1
    adjacent_lr_deltas = lr_deltas[boundaries - 1] + lr_deltas[boundaries + 1]
    slopes = adjacent_lr_deltas / (step_deltas[boundaries - 1] + step_deltas[boundaries + 1])
    boundaries = boundaries[slopes != 0]
    if not boundaries.size:
        return min_length
    lengths = lr_deltas[boundaries] / slopes[slopes != 0] - step_deltas[boundaries]
    max_length = steps.max() + np.median(step_deltas[is_within_epoch])
    return float(np.clip(round(np.median(lengths)), min_length, max_length))
