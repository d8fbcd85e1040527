"""The report of a snapshot ensemble."""

from collections.abc import Iterator, Sequence
from typing import Literal

from lrkit.experiments.results import EnsembleResult, GridCell, ModelMetrics
from lrkit.report.blocks import Block, Chart, Paragraph, Series, Table
from lrkit.report.metrics import format_metric
from lrkit.report.runs import (
    build_metrics_table,
    describe_ensemble_gain,
    get_primary_metric,
)

#: Above this number of runs, the chart has a line only for powers of two and for all runs.
_MAX_CONSECUTIVE_RUN_COUNT = 4

type _MetricKey = Literal["test_error", "log_loss"]


def build_ensemble_summary(result: EnsembleResult) -> Iterator[Block]:
    """Yield the table of metrics, the ensemble's gain, and the chart by ensemble size."""
    yield _build_model_table(result)
    if result["disagreement"] is not None:
        yield Paragraph(
            f"Two members disagree on {result['disagreement']:.1f}% of the test set, on average."
        )
    metric_key, metric_name = _get_ensemble_metric(result)
    cells = [cell for cell in result["grid"] if cell[metric_key] is not None]
    if len(cells) > 1:
        smallest_cell = cells[0]
        largest_cell = cells[-1]
        yield from describe_ensemble_gain(
            "The ensemble",
            smallest_cell[metric_key],
            result["ensemble"][metric_key],
            metric_name,
            largest_cell["runs"],
        )
        if largest_cell["last"] > 1:
            yield build_ensemble_chart(result)


def build_ensemble_chart(result: EnsembleResult) -> Chart:
    """Return the chart of the primary metric by ensemble size."""
    return build_grid_chart(result["grid"], *_get_ensemble_metric(result))


def build_grid_chart(grid: Sequence[GridCell], metric_key: _MetricKey, metric_name: str) -> Chart:
    """Return a chart of a metric against the snapshots per run, with a line per number of runs."""
    values_by_run_count: dict[int, dict[int, float]] = {}
    for cell in grid:
        value = cell[metric_key]
        if value is not None:
            values_by_run_count.setdefault(cell["runs"], {})[cell["last"]] = value
    series = []
    for run_count, values in values_by_run_count.items():
        is_power_of_two = run_count.bit_count() == 1
        is_largest = run_count == max(values_by_run_count)
        if run_count <= _MAX_CONSECUTIVE_RUN_COUNT or is_power_of_two or is_largest:
            label = "N = 1 run" if run_count == 1 else f"N = {run_count} runs"
            series.append(Series(label, list(values), list(values.values()), "line+dots"))
    return Chart("M, the number of last snapshots per run", f"test {metric_name}", series)


def _get_ensemble_metric(result: EnsembleResult) -> tuple[_MetricKey, str]:
    """Return the key of the primary metric in `result`, and the metric's name."""
    metric_kind, metric_name = get_primary_metric(result["kind"], result["metric"])
    return ("log_loss" if metric_kind == "loss" else "test_error"), metric_name


def _build_model_table(result: EnsembleResult) -> Table:
    """Return a row for each member, for each weight average and for the ensemble."""
    models: list[tuple[str, ModelMetrics]] = [
        *((f"{member['run']} at step {member['step']:,}", member) for member in result["members"]),
        *((f"weight average of {average['run']}", average) for average in result["averages"]),
        (f"ensemble of {len(result['members'])}", result["ensemble"]),
    ]
    table = build_metrics_table(
        [(label, metrics["test_error"], metrics["log_loss"]) for label, metrics in models],
        result["metric"],
    )
    if result["ensemble"]["calibration_error"] is None:
        return table
    rows = [
        [*row, format_metric(metrics["calibration_error"], metric="%")]
        for row, (_, metrics) in zip(table.rows, models, strict=True)
    ]
    return Table([*table.header, "calibration error %"], rows)
