"""The report of a comparison of schedules."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Literal, NamedTuple

from lrkit.experiments.results import ComparedRun, ComparisonRecord, ScheduleSummary
from lrkit.report.blocks import Block, Heading, Paragraph, Series, Table
from lrkit.report.metrics import format_metric
from lrkit.report.run_charts import build_metric_series, build_run_charts
from lrkit.report.runs import (
    LOWER_IS_BETTER_METRICS,
    describe_ensemble_gain,
    describe_setup,
    format_schedule,
    get_final_unless_incumbent,
    get_primary_metric,
)
from lrkit.runs.directory import REPORT_FILENAME
from lrkit.schedule import parse
from lrkit.snapshots.store import DEFAULT_MEMBER_COUNT

#: A difference between two means is significant if it exceeds this many standard errors.
_SIGNIFICANT_STANDARD_ERRORS = 2
_MAX_LISTED_SNAPSHOTS = 5


class _PrimaryMetric(NamedTuple):
    """The metric that ranks the schedules, and its keys in a run's results."""

    kind: Literal["error", "loss"]
    name: str

    @property
    def test_key(self) -> Literal["test_error", "test_loss"]:
        return "test_error" if self.kind == "error" else "test_loss"

    @property
    def ensemble_key(self) -> Literal["ensemble_error", "ensemble_loss"]:
        return "ensemble_error" if self.kind == "error" else "ensemble_loss"

    def format_value(self, value: float | None, std: float | None = None) -> str:
        return format_metric(value, std, self.name)


def build_comparison_summary(record: ComparisonRecord) -> Iterator[Block]:
    """Yield the setup, the table of results, the ranking, and notes on single schedules."""
    summaries = record["schedules"]
    metric = _get_comparison_metric(record)
    yield from describe_setup(record, parse(summaries[0]["schedule"]).timeline.stop)
    seed_description = "One seed"
    if record["seeds"] > 1:
        seed_description = f"The mean ± standard deviation of {record['seeds']} seeds"
    yield Paragraph(
        f"{seed_description}. Every schedule had the same initial weights, data order and number "
        "of steps."
    )
    yield Table(
        ["schedule", f"test {metric.name}", "ensemble", "time per run"],
        [_format_schedule_row(summary, metric) for summary in summaries],
    )
    yield from _describe_ranking(summaries, metric)
    for summary in summaries:
        if summary.get("uses_default_peak"):
            yield Paragraph(
                f"{format_schedule(summary['schedule'])} was passed without a peak. Its peak of "
                f"{parse(summary['schedule']).peak:g} is a default, not tuned for it."
            )
        yield from _describe_divergence(summary)
        yield from _describe_final_weights(summary, metric)
        if has_ensemble(summary):
            yield from describe_ensemble_gain(
                f"The ensemble of {format_schedule(summary['schedule'])}",
                summary["mean"][metric.test_key],
                summary["mean"][metric.ensemble_key],
                metric.name,
            )


def write_comparison_page(directory: Path, record: ComparisonRecord) -> None:
    """Write the summary, the charts and a table of all runs to the comparison's `directory`."""
    from lrkit.report.page import write_page

    metric = _get_comparison_metric(record)
    runs = [run for summary in record["schedules"] for run in summary["runs"]]
    blocks: list[Block] = [
        *build_comparison_summary(record),
        *_build_charts(directory, record["schedules"], metric),
        Heading("All runs"),
        Table(
            [
                "directory",
                f"test {metric.name} of the last snapshots",
                f"test {metric.name}",
                "ensemble",
            ],
            [_format_run_row(run, metric) for run in runs],
        ),
    ]
    write_page(directory / REPORT_FILENAME, "Comparison of schedules", blocks)


def has_ensemble(summary: ScheduleSummary) -> bool:
    """Return whether a run of the schedule has more than one snapshot."""
    return any(len(run["snapshots"]) > 1 for run in summary["runs"])


def list_finished_runs(summary: ScheduleSummary) -> list[ComparedRun]:
    """Return the runs of the schedule that did not diverge."""
    return [run for run in summary["runs"] if run["diverged_at"] is None]


def _get_comparison_metric(record: ComparisonRecord) -> _PrimaryMetric:
    first_run = record["schedules"][0]["runs"][0]
    return _PrimaryMetric(*get_primary_metric(record["data"].get("kind"), first_run["metric"]))


def _format_schedule_row(summary: ScheduleSummary, metric: _PrimaryMetric) -> list[str]:
    means = summary["mean"]
    stds = summary["spread"]
    ensemble_cell = metric.format_value(means[metric.ensemble_key], stds[metric.ensemble_key])
    mean_seconds = fmean(run["seconds"] for run in summary["runs"])
    return [
        format_schedule(summary["schedule"]),
        metric.format_value(means[metric.test_key], stds[metric.test_key]),
        ensemble_cell if has_ensemble(summary) else "–",
        f"{mean_seconds:.1f} s",
    ]


def _format_run_row(run: ComparedRun, metric: _PrimaryMetric) -> list[str]:
    snapshots = run["snapshots"][-_MAX_LISTED_SNAPSHOTS:]
    snapshot_values = [metric.format_value(snapshot[metric.test_key]) for snapshot in snapshots]
    return [
        run["folder"],
        ", ".join(snapshot_values) or "–",
        metric.format_value(run[metric.test_key]),
        metric.format_value(run[metric.ensemble_key]),
    ]


class _RankedSchedule(NamedTuple):
    label: str
    mean: float
    std: float | None


def _describe_ranking(
    summaries: Sequence[ScheduleSummary], metric: _PrimaryMetric
) -> Iterator[Block]:
    """Compare the best two of the schedules that have a result for every seed."""
    key = metric.test_key
    candidates = []
    for summary in summaries:
        mean = summary["mean"][key]
        if mean is not None and all(run[key] is not None for run in summary["runs"]):
            label = format_schedule(summary["schedule"])
            candidates.append(_RankedSchedule(label, mean, summary["spread"][key]))
    if len(candidates) < 2 or metric.name not in LOWER_IS_BETTER_METRICS:
        return
    best_schedule, second_schedule, *_ = sorted(candidates, key=lambda candidate: candidate.mean)
    if best_schedule.mean == second_schedule.mean:
        yield Paragraph(f"{best_schedule.label} and {second_schedule.label} are tied.")
    elif best_schedule.std is None or second_schedule.std is None:
        yield Paragraph(
            f"{best_schedule.label} has the lowest final {metric.kind}, but one seed gives no "
            "estimate of the noise."
        )
    else:
        seed_count = len(summaries[0]["runs"])
        standard_error = math.hypot(best_schedule.std, second_schedule.std) / math.sqrt(seed_count)
        is_significant = (
            second_schedule.mean - best_schedule.mean
            > _SIGNIFICANT_STANDARD_ERRORS * standard_error
        )
        yield Paragraph(
            f"{best_schedule.label} has the lowest final {metric.kind}, "
            f"{'more' if is_significant else 'less'} than "
            f"{_SIGNIFICANT_STANDARD_ERRORS} standard errors below {second_schedule.label}."
        )


def _describe_final_weights(summary: ScheduleSummary, metric: _PrimaryMetric) -> Iterator[Block]:
    """Yield the mean metric of the final weights, if they are not the incumbent."""
    finals = [get_final_unless_incumbent(run) for run in summary["runs"]]
    values = [final[metric.test_key] for final in finals if final]
    finite_values = [value for value in values if value is not None]
    if finite_values:
        yield Paragraph(
            f"{format_schedule(summary['schedule'])} ends inside a cycle. The table has its last "
            f"snapshot; its final weights have a test {metric.name} of "
            f"{metric.format_value(fmean(finite_values))}."
        )


def _describe_divergence(summary: ScheduleSummary) -> Iterator[Block]:
    divergences = [
        f"seed {run['seed']} at step {run['diverged_at']}"
        for run in summary["runs"]
        if run["diverged_at"] is not None
    ]
    if divergences:
        yield Paragraph(
            f"{format_schedule(summary['schedule'])} diverged ({', '.join(divergences)}). Its mean "
            "excludes those runs.",
            "warning",
        )
    for run in summary["runs"]:
        if "before_extension" in run:
            yield Paragraph(
                f"Seed {run['seed']} keeps its results of {run['before_extension']['steps']:,} "
                "steps, and can be extended again."
            )


def _build_charts(
    directory: Path, summaries: Sequence[ScheduleSummary], metric: _PrimaryMetric
) -> list[Block]:
    labels = []
    run_directories = []
    metric_series = []
    for color, summary in enumerate(summaries):
        # If every run diverged, plot the first.
        runs = list_finished_runs(summary) or summary["runs"][:1]
        labels.append(format_schedule(summary["schedule"]))
        run_directories.append([directory / run["folder"] for run in runs])
        for series in _build_schedule_series(summary, runs, metric):
            metric_series.append(series._replace(color=color))
    schedules = [summary["schedule"] for summary in summaries]
    return build_run_charts(schedules, labels, run_directories, metric_series, metric.name)


def _build_schedule_series(
    summary: ScheduleSummary, runs: Sequence[ComparedRun], metric: _PrimaryMetric
) -> Iterator[Series]:
    """Yield the mean metric of the incumbent, the snapshots and the ensemble of `runs`."""
    label = format_schedule(summary["schedule"])
    yield build_metric_series(label, [run["incumbent"] for run in runs], metric.kind, "steps")
    yield build_metric_series("", [run["snapshots"] for run in runs], metric.kind, "dots")
    member_steps = [snapshot["step"] for snapshot in runs[0]["snapshots"][-DEFAULT_MEMBER_COUNT:]]
    ensemble_mean = summary["mean"][metric.ensemble_key]
    if len(member_steps) > 1 and ensemble_mean:
        values = [ensemble_mean] * len(member_steps)
        yield Series(f"ensemble of {label}", member_steps, values, "dashed")
