"""MLflow's file store: one file per metric, with lines of timestamp, value and step."""

import re
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from lrkit.array_types import FloatArray
from lrkit.logs.field_names import TRACKER_STEP_FIELD, get_role
from lrkit.logs.field_table import FieldTable
from lrkit.logs.log_file import LogFile
from lrkit.tabular.layout import SPACE, Layout

NAME = "MLflow"

_METRIC_LINE = re.compile(r"\d{13} \S+ \d+(?: .*)?\n")


class _Metric(NamedTuple):
    timestamps: FloatArray
    values: FloatArray
    steps: FloatArray


def can_read(log_file: LogFile) -> bool:
    """Return whether the first line is a timestamp in milliseconds, a value and a step."""
    return bool(_METRIC_LINE.match(log_file.head))


def read_fields(log_file: LogFile, table: FieldTable) -> None:
    """Add the file as one field, named after the file and, as in "lr/pg0", its directory."""
    name = log_file.path.name
    if get_role(name) != "lr":
        name = f"{log_file.path.parent.name}/{name}"
    read_metric_files({name: log_file}, table)


def read_metric_files(metric_files: dict[str, LogFile], table: FieldTable) -> None:
    """Add one row per value, ordered by time so that the metrics of one step are adjacent.

    Args:
        metric_files: The file of each metric, by the metric's name. Corrupted files are skipped.
        table: The table to fill.
    """
    metrics = {}
    for name, log_file in metric_files.items():
        metric = _read_metric(log_file, table.notes) if table.register_field(name) else None
        if metric:
            metrics[name] = metric
    if not metrics:
        return
    timestamps, values, steps = map(np.concatenate, zip(*metrics.values(), strict=True))
    order = np.argsort(timestamps, kind="stable")
    lengths = [len(metric.values) for metric in metrics.values()]
    metric_indices = np.repeat(np.arange(len(metrics)), lengths)[order]
    table.add_values(TRACKER_STEP_FIELD, np.arange(len(order)), steps[order])
    for index, name in enumerate(metrics):
        rows = np.flatnonzero(metric_indices == index)
        table.add_values(name, rows, values[order[rows]])


def _read_metric(log_file: LogFile, notes: list[str]) -> _Metric | None:
    """Return the columns of a metric file, or None if it is corrupted."""
    from lrkit.logs.formats.delimited.rows import read_rows  # loads PyArrow

    if not can_read(log_file):
        return None
    column_count = len(log_file.head.partition("\n")[0].split())
    metric_table = FieldTable(requested_fields=_Metric._fields, notes=notes)
    read_rows(log_file, Layout(SPACE, list(_Metric._fields), column_count), metric_table)
    columns = metric_table.pop_columns().values()
    if len(columns) < len(_Metric._fields):
        return None
    intersect_rows = partial(np.intersect1d, assume_unique=True)
    complete_rows = reduce(intersect_rows, (column.rows for column in columns))
    return _Metric(*(column.values[np.isin(column.rows, complete_rows)] for column in columns))
