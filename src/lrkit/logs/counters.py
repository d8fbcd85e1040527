"""Choose among the fields that count steps or epochs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lrkit.array_types import FloatArray, IndexArray
from lrkit.errors import InputError
from lrkit.logs.field_names import TOTAL_SUFFIX, TRACKER_STEP_FIELD, Role, classify_field, get_role
from lrkit.logs.field_table import Column, Columns, select_values, split_chunks
from lrkit.logs.log import Axis

#: Maps ascending row indices to steps or epochs, with NaN for a row that has none.
type PositionFunction = Callable[[IndexArray], FloatArray]

_TOTAL_ROLES: dict[Axis, Role] = {"step": "total_steps", "epoch": "total_epochs"}
#: A field such as "total_steps" that increases is the count so far, and ranks below "step".
_RUNNING_TOTAL_PENALTY = 2
#: More decreases than a few resumes explain indicate a counter that restarts in each epoch.
_MAX_RESUME_COUNT = 2
#: A counter on separate rows is coarse if it increases at fewer of the learning rates than this.
_MIN_INCREASE_FRACTION = 1 / 3
#: A stated total is the most common among this many last values of its field.
_TOTAL_SAMPLE_SIZE = 9
#: A larger total stands for "no limit".
_MAX_TOTAL = 1e13


@dataclass(frozen=True)
class Counter:
    """A field that counts steps or epochs.

    Attributes:
        name: The name of the field.
        get_positions: Returns the counter's value at any rows.
        values: The counter's value at each row of the learning rate, or NaN.
        is_on_lr_rows: Whether most rows of the learning rate have the counter themselves.
        total: The 100 of "7/100".
    """

    name: str
    get_positions: PositionFunction
    values: FloatArray
    is_on_lr_rows: bool
    total: float | None = None

    @cached_property
    def finite_values(self) -> FloatArray:
        """`values` without NaN."""
        return select_values(self.values, np.isfinite(self.values))

    @cached_property
    def is_fractional(self) -> bool:
        """Whether any value is not an integer."""
        return any(np.any(chunk != np.floor(chunk)) for chunk in split_chunks(self.finite_values))

    def replace_positions(self, get_positions: PositionFunction, lr: Column) -> "Counter":
        """Return a copy of the counter whose values come from `get_positions`."""
        return replace(self, get_positions=get_positions, values=get_positions(lr.rows))


class _Rank(NamedTuple):
    """The evidence against a counter, most important first. The lowest rank is the best."""

    is_coarse: bool
    restarts_often: bool
    is_on_other_rows: bool
    name_penalty: float


def build_counter(name: str, columns: Columns, lr: Column) -> Counter:
    """Align the field `name` with the rows of the learning rate `lr`.

    A row without the counter takes the previous value, or the next one if the log prints each
    learning rate before its counter.

    Raises:
        InputError: The field has no finite value.
    """
    column = columns[name].apply_mask(np.isfinite(columns[name].values))
    rows, values = column
    if not rows.size:
        raise InputError(f"The field {name!r} contains no position: no value is finite.")
    has_counter = column.contains_rows(lr.rows)
    is_on_lr_rows = bool(np.count_nonzero(has_counter) > len(lr.rows) / 2)
    # If most learning rates have the counter, the others are settings or messages.
    excluded_rows = lr.rows[~has_counter] if is_on_lr_rows else lr.rows[:0]
    uses_next_value = not is_on_lr_rows and _is_lr_printed_first(lr.rows, rows)

    def get_positions(query_rows: IndexArray) -> FloatArray:
        if not excluded_rows.size and query_rows is rows:
            return values
        positions = _look_up_values(column, query_rows, uses_next_value)
        if not uses_next_value:
            positions[: np.searchsorted(query_rows, rows[0])] = np.nan
        if excluded_rows.size:
            positions[np.isin(query_rows, excluded_rows)] = np.nan
        return positions

    counter = Counter(name, get_positions, get_positions(lr.rows), is_on_lr_rows)
    return replace(counter, total=_read_total(columns, name + TOTAL_SUFFIX, counter))


def select_counter(columns: Columns, lr: Column, unit: Axis) -> Counter | None:
    """Return the field that most likely counts `unit` while the learning rate `lr` is logged."""
    candidates: list[tuple[_Rank, Counter]] = []
    for name, column in columns.items():
        role, penalty = classify_field(name)
        if role == _TOTAL_ROLES[unit] and not name.endswith(TOTAL_SUFFIX):
            penalty = _RUNNING_TOTAL_PENALTY
        elif role != unit:
            continue
        ends_in_first_third = column.rows[-1] < lr.rows[len(lr.rows) // 3]
        if ends_in_first_third or not np.isfinite(column.values).any():
            continue
        counter = build_counter(name, columns, lr)
        rank = _rank_counter(counter, penalty, columns)
        if rank and not (unit == "step" and counter.is_fractional):
            candidates.append((rank, counter))
    if not candidates:
        return None
    best_rank = min(rank for rank, _ in candidates)
    first_counter, *tied_counters = (counter for rank, counter in candidates if rank == best_rank)
    step_counters = (
        counter for counter in tied_counters if _is_accumulation(first_counter, counter, lr)
    )
    return next(step_counters, first_counter)


def find_total(columns: Columns, counter: Counter, unit: Axis) -> float | None:
    """Return the configured length of the run in `unit`, if the log states exactly one."""
    if counter.total:
        return counter.total
    totals = {
        _read_total(columns, name, counter)
        for name in columns
        if get_role(name) == _TOTAL_ROLES[unit]
        if name != counter.name and not name.endswith(TOTAL_SUFFIX)
    }
    totals.discard(None)
    return totals.pop() if len(totals) == 1 else None


def _look_up_values(column: Column, query_rows: IndexArray, uses_next_value: bool) -> FloatArray:
    """Return the value on each row, or else the previous or next one, clamped to the column."""
    rows, values = column
    if column.has_all_rows:
        return values.take(query_rows - int(rows[0]), mode="clip")
    # Each value applies to an interval of rows. Searching for the bounds of these intervals is
    # much faster than searching for each row if the value seldom changes, as an epoch does.
    last_indices = np.flatnonzero(values[:-1] != values[1:])
    interval_ends = rows[last_indices] + 1 if uses_next_value else rows[last_indices + 1]
    bounds = np.searchsorted(query_rows, interval_ends)
    row_counts = np.diff(bounds, prepend=0, append=len(query_rows))
    return np.repeat(np.append(values[last_indices], values[-1]), row_counts)


def _is_lr_printed_first(lr_rows: IndexArray, counter_rows: IndexArray) -> bool:
    if lr_rows[0] >= counter_rows[0] or lr_rows[-1] >= counter_rows[-1]:
        return False
    if len(lr_rows) <= 2:
        return True
    # A learning rate far above the first counter is a setting.
    gap = counter_rows[0] - lr_rows[np.searchsorted(lr_rows, counter_rows[0]) - 1]
    return bool(gap == 1 or gap <= 2 * np.median(np.diff(lr_rows)))


def _rank_counter(counter: Counter, name_penalty: float, columns: Columns) -> _Rank | None:
    """Return None if the values are mostly missing, negative, or do not increase."""
    values = counter.finite_values
    increase_count = int(np.count_nonzero(values[1:] > values[:-1]))
    decrease_count = int(np.count_nonzero(values[1:] < values[:-1]))
    is_mostly_missing = len(values) < len(counter.values) / 2
    if is_mostly_missing or increase_count < max(decrease_count, 1) or values.min() < 0:
        return None
    increases_rarely = increase_count < _MIN_INCREASE_FRACTION * (len(values) - 1)
    applies_to_all_rows = "global" in counter.name or TRACKER_STEP_FIELD in columns
    return _Rank(
        is_coarse=increases_rarely and not counter.is_on_lr_rows,
        restarts_often=decrease_count > _MAX_RESUME_COUNT,
        is_on_other_rows=not (counter.is_on_lr_rows or applies_to_all_rows),
        name_penalty=name_penalty,
    )


def _is_accumulation(batches: Counter, steps: Counter, lr: Column) -> bool:
    """Return whether there are several `batches` per step, and `lr` changes only with `steps`."""
    step_range = np.ptp(steps.finite_values)
    if not step_range:
        return False
    batches_per_step = round(np.ptp(batches.finite_values) / step_range)
    max_offset = np.nanmax(np.abs(batches.values - batches_per_step * steps.values), initial=0)
    changes_within_step = np.any((np.diff(steps.values) == 0) & (np.diff(lr.values) != 0))
    return bool(batches_per_step > 1 and max_offset <= batches_per_step and not changes_within_step)


def _read_total(columns: Columns, name: str, counter: Counter) -> float | None:
    """Return the final value of the field `name`, unless `counter` has already passed it."""
    if name not in columns:
        return None
    values, counts = np.unique(columns[name].values[-_TOTAL_SAMPLE_SIZE:], return_counts=True)
    total = float(values[counts.argmax()])
    last_position = counter.finite_values[-1] if counter.finite_values.size else 0
    return total if total > 0 and last_position - 1 <= total < _MAX_TOTAL else None
