"""The report of a paper's experiment, with the measured errors beside the published ones."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lrkit.experiments.reproduction.presets import ExperimentRow
from lrkit.experiments.results import GridCell, ReproductionRecord, RowSummary
from lrkit.report.blocks import Block, Chart, Heading, Paragraph, Series, Table
from lrkit.report.comparisons import has_ensemble, list_finished_runs
from lrkit.report.data_summary import describe_data
from lrkit.report.ensembles import build_grid_chart
from lrkit.report.metrics import format_metric

_PAPER_COLUMN = "paper, full scale"
#: Larger ensembles are listed only if the paper reports their error.
_MAX_LISTED_RUN_COUNT = 3
_SECONDS_PER_UNIT = {"days": 86_400, "hours": 3600, "minutes": 60}


def build_reproduction_summary(record: ReproductionRecord) -> Iterator[Block]:
    """Yield the paper's claim, and a section of results for each dataset and model."""
    yield Paragraph(record["claim"])
    if record["differences"]:
        yield Paragraph(
            f"This is the small scale, with {record['differences']}. Its errors cannot be "
            "compared with the paper's, which are shown only for their ranking.",
            "warning",
        )
    rows_by_section: dict[str, dict[str, RowSummary]] = {}
    for row_name, row in record["rows"].items():
        section_name, _, schedule_name = row_name.rpartition("/")
        rows_by_section.setdefault(section_name, {})[schedule_name] = row
    for section_name, rows in sorted(rows_by_section.items()):
        first_row = next(iter(rows.values()))
        yield Heading(f"{section_name} ({first_row['examples']:,} training examples)")
        yield from describe_data(first_row.get("data", {}))
        condition = f"{record['scale']} scale"
        if record["scale"] == "full" and not first_row["papers_data"]:
            condition = "other data"
            yield Paragraph(
                "This is not the paper's training set, so the errors cannot be compared.", "warning"
            )
        yield from _describe_section(rows, condition)


def describe_workload(rows: Sequence[ExperimentRow], estimated_seconds: float) -> str:
    """Return a phrase with the number of runs and their estimated training time."""
    run_count = sum(row.seed_count for row in rows)
    return (
        f"{run_count} runs in {len(rows)} rows, about {_format_duration(estimated_seconds)} of "
        "training on this machine, including any finished runs"
    )


def serialize_rows(rows: Sequence[ExperimentRow]) -> list[dict[str, Any]]:
    """Return the rows as a dry run lists them in JSON."""
    return [
        {
            "row": row.name,
            "schedule": row.settings.schedule,
            "epochs": row.settings.epochs,
            "seeds": row.seed_count,
        }
        for row in rows
    ]


def build_row_table(rows: Sequence[ExperimentRow]) -> Table:
    """Return the table of a dry run, for at least one row."""
    entries = serialize_rows(rows)
    return Table(list(entries[0]), [[str(value) for value in entry.values()] for entry in entries])


def _describe_section(rows: dict[str, RowSummary], condition: str) -> Iterator[Block]:
    """Describe the rows of one dataset and model. `condition` qualifies the measured errors."""
    yield Table(
        [
            "schedule",
            "runs",
            f"median error % ({condition})",
            "mean",
            "last 3 snapshots",
            _PAPER_COLUMN,
        ],
        [_format_result_row(name, row) for name, row in rows.items()],
    )
    curves = [
        _build_incumbent_series(name, row) for name, row in rows.items() if list_finished_runs(row)
    ]
    if curves:
        is_positive = all(np.asarray(curve.y).min() > 0 for curve in curves)
        yield Chart("epoch", "test error % of the incumbent", curves, log_y=is_positive)
    for row in rows.values():
        if "grid" in row:
            yield _build_grid_table(row["grid"], condition)
            yield build_grid_chart(row["grid"], "test_error", "error %")


def _format_result_row(schedule_name: str, row: RowSummary) -> list[str]:
    finished_count = len(list_finished_runs(row))
    diverged_count = len(row["runs"]) - finished_count
    run_count_cell = str(finished_count)
    if diverged_count:
        run_count_cell += f" ({diverged_count} diverged)"
    ensemble_cell = _format_error(row["mean"]["ensemble_error"], row["spread"]["ensemble_error"])
    return [
        schedule_name,
        run_count_cell,
        _format_error(row["median"]),
        _format_error(row["mean"]["test_error"], row["spread"]["test_error"]),
        ensemble_cell if has_ensemble(row) else "–",
        _format_error(row["paper"]),
    ]


def _build_grid_table(grid: Sequence[GridCell], condition: str) -> Table:
    rows = [
        [
            str(cell["runs"]),
            str(cell["last"]),
            _format_error(cell["test_error"]),
            _format_error(cell.get("paper")),
        ]
        for cell in grid
        if cell.get("paper") or cell["runs"] <= _MAX_LISTED_RUN_COUNT
    ]
    return Table(["runs", "snapshots per run", f"error % ({condition})", _PAPER_COLUMN], rows)


def _build_incumbent_series(schedule_name: str, row: RowSummary) -> Series:
    """Return the median test error by epoch, over the runs that did not diverge."""
    histories = [run["incumbent"] for run in list_finished_runs(row)]
    epochs = [evaluation["step"] / row["steps_per_epoch"] for evaluation in histories[0]]
    errors = [[evaluation["test_error"] for evaluation in history] for history in histories]
    return Series(schedule_name, epochs, np.median(np.array(errors, float), axis=0), "steps")


def _format_error(error: float | None, std: float | None = None) -> str:
    return format_metric(error, std, "%")


def _format_duration(seconds: float) -> str:
    """Format a duration in the largest unit of which it has at least two."""
    for unit, unit_seconds in _SECONDS_PER_UNIT.items():
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.0f} {unit}"
    return f"{seconds:.0f} seconds"
