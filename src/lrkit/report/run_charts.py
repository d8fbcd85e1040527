"""The charts of learning rate, training loss and test metric, for runs and for comparisons."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from lrkit.report.blocks import Block, Chart, Heading, Paragraph, Series
from lrkit.report.schedules import build_lr_chart
from lrkit.runs import Evaluation, RunDirectory
from lrkit.schedule import parse

#: Selects one of the two test metrics.
type MetricKey = Literal["error", "loss"]

_LOSS_BIN_COUNT = 400


def build_run_charts(
    schedules: Sequence[str],
    labels: Sequence[str],
    run_paths: Sequence[Sequence[Path]],
    metric_series: Sequence[Series],
    metric_name: str,
) -> list[Block]:
    """Build the charts of one or more schedules, with their headings.

    Args:
        schedules: The text of every bound schedule.
        labels: The legend entry of every schedule.
        run_paths: For every schedule, the directories of runs of equal length to average.
        metric_series: The curves of the test metric.
        metric_name: The name of the test metric.
    """
    loss_series = [
        _build_loss_series(label, paths) for label, paths in zip(labels, run_paths, strict=True)
    ]
    return [
        Heading("Learning rate and loss"),
        build_lr_chart([parse(schedule) for schedule in schedules], labels),
        Chart("step", "training loss", loss_series, log_y=_can_use_log_axis(loss_series)),
        Heading("Incumbent, snapshots and ensemble"),
        Paragraph(
            "The incumbent is the last snapshot (a dot) or, before the first, the latest weights."
        ),
        Chart("step", f"test {metric_name}", metric_series, log_y=_can_use_log_axis(metric_series)),
    ]


def build_metric_series(
    label: str, evaluations_by_run: Sequence[Sequence[Evaluation]], key: MetricKey, style: Any
) -> Series:
    """Average a test metric over runs, at the steps at which all of them were evaluated.

    Args:
        label: The legend entry.
        evaluations_by_run: The evaluations of every run.
        key: The metric to plot.
        style: The `style` of the series.
    """
    metrics_by_run = [
        {evaluation["step"]: get_test_metric(evaluation, key) for evaluation in evaluations}
        for evaluations in evaluations_by_run
    ]
    common_steps = sorted(set(metrics_by_run[0]).intersection(*metrics_by_run[1:]))
    values = [[metrics[step] for step in common_steps] for metrics in metrics_by_run]
    return Series(label, common_steps, np.array(values, float).mean(0), style)


def get_test_metric(evaluation: Evaluation, key: MetricKey) -> float | None:
    """Return the test error or the test loss of `evaluation`."""
    return evaluation["test_loss"] if key == "loss" else evaluation["test_error"]


def _build_loss_series(label: str, run_paths: Sequence[Path]) -> Series:
    """Average the training loss over the runs, and over bins of consecutive steps."""
    losses = np.mean([RunDirectory(path).log.read_losses() for path in run_paths], axis=0)
    bin_edges = np.linspace(0, len(losses), _LOSS_BIN_COUNT, endpoint=False)
    bin_starts = np.unique(bin_edges.astype(int))
    bin_sizes = np.diff(bin_starts, append=len(losses))
    bin_means = np.add.reduceat(losses, bin_starts) / bin_sizes
    return Series(label, bin_starts, np.where(np.isfinite(bin_means), bin_means, np.nan))


def _can_use_log_axis(series: Sequence[Series]) -> bool:
    values = np.concatenate([np.asarray(curve.y, float) for curve in series])
    return bool(np.isfinite(values).any() and not (values <= 0).any())
