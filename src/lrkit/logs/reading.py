"""The entry point, which builds a `Log` from the fields of a file."""

from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

import numpy as np

from lrkit.array_types import FloatArray
from lrkit.errors import InputError
from lrkit.logs import run_splitting
from lrkit.logs.directories import read_run_state
from lrkit.logs.field_names import get_role
from lrkit.logs.field_selection import prepare_columns, select_loss_field, select_lr_field
from lrkit.logs.field_table import Column, Columns, FieldTable, is_within_limit, select_values
from lrkit.logs.loading import load_table
from lrkit.logs.log import Log, Series
from lrkit.logs.precision import estimate_precision
from lrkit.logs.step_axis import StepAxis, infer_step_axis

# A larger value comes from a corrupted line, and is dropped.
_MAX_LR = 1e12
_MAX_POSITION = 1e15


def read(
    path: str | PathLike[str],
    *,
    rate_field: str | None = None,
    position_field: str | None = None,
    loss_field: str | None = None,
    run: int | None = None,
) -> Log:
    """Read the learning rates and losses of one run from a training log.

    The format is detected from the content. Fields that are not given are chosen by their names.

    Args:
        path: A file, a directory, or "-" for standard input.
        rate_field: The field that contains the learning rate.
        position_field: The field that counts steps or epochs.
        loss_field: The field that contains the training loss.
        run: Which of several runs in one file to read, counted from 1. The default is the last.

    Returns:
        The run, with notes on what was skipped or chosen.

    Raises:
        InputError: The log is missing, binary or too large, has no learning rate or several that
            disagree, or lacks a given field or run.
    """
    path = Path(path).expanduser()
    table = load_table(path, tuple(filter(None, (rate_field, position_field, loss_field))))
    columns = prepare_columns(table)
    lr_field = rate_field or select_lr_field(columns, table, path.stem)
    lr = columns[lr_field].apply_mask(is_within_limit(columns[lr_field].values, _MAX_LR))
    if not lr.rows.size:
        raise InputError(f"The field {lr_field!r} contains no learning rate: no value is finite.")

    step_axis = infer_step_axis(columns, lr, lr_field, table, position_field)
    positions = step_axis.get_positions(lr.rows)
    has_position = is_within_limit(positions, _MAX_POSITION)
    if not has_position.any():
        raise InputError(f"No learning rate has a position in the field {step_axis.field!r}.")
    builder = _LogBuilder(
        table=table,
        columns=columns,
        step_axis=step_axis,
        lr=lr.apply_mask(has_position),
        positions=select_values(positions, has_position),
        lr_field=lr_field,
        loss_field=loss_field,
    )
    log = builder.build_selected_run(run)

    state = read_run_state(path)
    if state is None:
        return log
    return replace(
        log, schedule=state.schedule, running=state.is_running, diverged=state.has_diverged
    )


@dataclass
class _LogBuilder:
    """All runs of a file. A run is a slice of `lr` and of its `positions`."""

    table: FieldTable
    columns: Columns
    step_axis: StepAxis
    lr: Column
    positions: FloatArray
    lr_field: str
    loss_field: str | None

    def build_selected_run(self, run_number: int | None) -> Log:
        """Return run `run_number`, or the default run, linked to the run before it."""
        runs = run_splitting.split_runs(self.positions)
        index = run_splitting.select_run_index(runs, run_number)
        negative_count = np.count_nonzero(self.lr.values[runs[index]] < 0)
        if negative_count:
            self.table.notes.append(
                f"{negative_count:,} logged learning rate(s) are negative, and are read as 0."
            )
        if len(runs) > 1:
            self.table.notes.append(
                f"The log contains {len(runs)} runs. This is run {index + 1}; select another with "
                "`run`."
            )
        previous_run = self._build_run(runs[index - 1]) if index else None
        return replace(self._build_run(runs[index]), previous=previous_run)

    def _build_run(self, run: slice) -> Log:
        positions, lrs = run_splitting.drop_superseded(self.positions[run], self.lr.values[run])
        if lrs.min() < 0:
            lrs = np.maximum(lrs, 0)
        loss_field = self.loss_field or select_loss_field(self.columns, "loss", self.lr_field)
        val_loss_field = select_loss_field(self.columns, "val_loss", self.lr_field)
        warmup_fields = [name for name in self.columns if get_role(name) == "warmup"]
        return Log(
            positions=positions,
            rates=lrs,
            precision=estimate_precision(lrs, self.table.sample_texts.get(self.lr_field, "")),
            axis=self.step_axis.unit,
            loss=self._build_series(loss_field, run),
            val_loss=self._build_series(val_loss_field, run),
            format=self.table.format_name,
            rate_field=self.lr_field,
            position_field=self.step_axis.field,
            total=self.step_axis.total,
            epoch_length=self.step_axis.epoch_length,
            resumes=self._find_resumes(run),
            warmups=tuple(float(self.columns[name].values[-1]) for name in warmup_fields),
            schedulers=frozenset(self.table.schedulers),
            notes=tuple(dict.fromkeys(self.table.notes)),
        )

    def _find_resumes(self, run: slice) -> tuple[float, ...]:
        """Return the first position after each rollback and each resume message in `run`."""
        positions = self.positions[run]
        indices = np.searchsorted(self.lr.rows[run], self.table.resume_rows)
        indices = indices[(indices > 0) & (indices < len(positions))]
        rollbacks = run_splitting.find_rollbacks(positions)
        return tuple(np.union1d(rollbacks, positions[indices]).tolist())

    def _build_series(self, name: str | None, run: slice) -> Series | None:
        """Return the values of the field `name` that lie between the two neighboring runs."""
        if not name:
            return None
        lr_rows = self.lr.rows
        previous_run_end = lr_rows[run.start - 1] if run.start else -1
        next_run_start = lr_rows[run.stop] if run.stop < len(lr_rows) else None
        column = self.columns[name].slice_rows(previous_run_end + 1, next_run_start)
        positions = self.step_axis.get_positions(column.rows)
        has_position = np.isfinite(positions)
        if not has_position.any():
            return None
        positions = select_values(positions, has_position)
        values = select_values(column.values, has_position)
        return Series(name, *run_splitting.average_by_position(positions, values))
