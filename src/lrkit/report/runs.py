"""The summary and the HTML page of one run, and the formatting that other reports reuse."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from lrkit.errors import InputError
from lrkit.report.blocks import Block, Heading, Paragraph, Series, Table
from lrkit.report.data_summary import describe_inputs
from lrkit.report.metrics import format_metric
from lrkit.report.previews import build_preview_chart, describe_previews
from lrkit.report.run_charts import MetricKey, build_metric_series, build_run_charts
from lrkit.runs import Evaluation, RunRecord, RunResults, SetupRecord
from lrkit.runs.directory import REPORT_FILENAME
from lrkit.schedule import parse
from lrkit.snapshots.store import DEFAULT_MEMBER_COUNT

_MAX_LISTED_SNAPSHOTS = 12
#: For a user's metric it is unknown whether lower is better.
LOWER_IS_BETTER_METRICS = ("error %", "loss")


def format_schedule(schedule: str) -> str:
    """Return the text of a schedule without its final `.bind(…)` calls."""
    return str(parse(schedule).spec.strip_binding())


def get_primary_metric(dataset_kind: str | None, metric_name: str) -> tuple[MetricKey, str]:
    """Return the key and the name of the metric that ranks runs: for text, the loss.

    Args:
        dataset_kind: The kind of the data, or None for a user's task.
        metric_name: The name of the quantity in `test_error`.
    """
    return ("loss", "loss") if dataset_kind == "text" else ("error", metric_name)


def build_metrics_table(
    rows: Sequence[tuple[str, float | None, float | None]], metric_name: str
) -> Table:
    """Build a table from the name, the error and the loss of every model.

    If `metric_name` is "loss", the error is the loss and its column is omitted.
    """
    if metric_name == "loss":
        loss_cells = [[name, format_metric(loss)] for name, _, loss in rows]
        return Table(["model", "test loss"], loss_cells)
    cells = [
        [name, format_metric(error, metric=metric_name), format_metric(loss)]
        for name, error, loss in rows
    ]
    return Table(["model", f"test {metric_name}", "test loss"], cells)


def build_run_summary(record: RunRecord) -> Iterator[Block]:
    """Yield the setup, the metrics and the duration of a run that has ended."""
    results = get_results(record)
    yield from describe_setup(record, results["steps"])
    yield Paragraph(f"Schedule: {record['schedule']}")

    rows = [
        (f"snapshot at step {snapshot['step']:,}", snapshot["test_error"], snapshot["test_loss"])
        for snapshot in results["snapshots"][-_MAX_LISTED_SNAPSHOTS:]
    ]
    rows.append(("incumbent", results["test_error"], results["test_loss"]))
    final = get_final_unless_incumbent(results)
    if final:
        rows.append(
            (f"final weights at step {final['step']:,}", final["test_error"], final["test_loss"])
        )
    member_count = min(len(results["snapshots"]), DEFAULT_MEMBER_COUNT)
    if member_count > 1:
        ensemble_name = f"ensemble of the last {member_count}"
        rows.append((ensemble_name, results["ensemble_error"], results["ensemble_loss"]))
    yield build_metrics_table(rows, results["metric"])

    if results["diverged_at"] is not None:
        yield Paragraph(f"The run diverged at step {results['diverged_at']:,}.", "warning")
    elif member_count > 1:
        key, metric_name = get_primary_metric(record["data"].get("kind"), results["metric"])
        incumbent_value, ensemble_value = _get_final_metrics(results, key)
        yield from describe_ensemble_gain(
            "The ensemble", incumbent_value, ensemble_value, metric_name
        )
    final_path = results.get("final_path")
    if final_path and (final or not results["snapshots"]):
        yield Paragraph(f"The run ended inside a cycle. Its final weights are in {final_path}.")
    if results.get("interval_snapshots"):
        snapshot_count = len(results["interval_snapshots"]) + len(results["snapshots"])
        yield Paragraph(f"The run has {snapshot_count:,} snapshots, for lrkit average.")
    yield from describe_previews(results)
    yield Paragraph(f"The training loop took {results['seconds']:.1f} s.")


def write_run_page(run_path: Path, record: RunRecord) -> None:
    """Write `report.html` into the directory `run_path` of a run that has ended."""
    from lrkit.report.page import write_page

    results = get_results(record)
    schedule = record["schedule"]
    key, metric_name = get_primary_metric(record["data"].get("kind"), results["metric"])
    metric_series = _build_run_metric_series(results, key)
    blocks = [
        *build_run_summary(record),
        *(Paragraph(finding.message, "warning") for finding in parse(schedule).check()),
        *build_run_charts([schedule], [""], [[run_path]], metric_series, metric_name),
    ]
    if results.get("previews"):
        blocks += [Heading("Preview of the cooldown"), build_preview_chart(results)]
    write_page(run_path / REPORT_FILENAME, format_schedule(schedule), blocks)


def get_results(record: RunRecord) -> RunResults:
    """Return the results of a run, or raise an `InputError` if it has not ended."""
    if record["results"] is None:
        raise InputError("The run has not ended, so it has no results to report.")
    return record["results"]


def describe_setup(record: SetupRecord, step_count: int) -> Iterator[Block]:
    """Yield the model, the data, the length and the device of a run, and what it read."""
    settings = record["settings"]
    dataset_info = record["data"]
    subject = settings["task"]
    if not subject:
        dataset_name = Path(settings["data"] or "").name
        example_count = dataset_info["examples"]["train"]
        subject = f"{settings['model']} on {dataset_name} ({example_count:,} examples)"
    epochs = step_count / dataset_info["steps_per_epoch"]
    epoch_unit = "epoch" if epochs == 1 else "epochs"
    yield Paragraph(
        f"{subject}: {step_count:,} steps, {epochs:.4g} {epoch_unit}; {record['engine']}."
    )
    yield from describe_inputs(record)


def describe_ensemble_gain(
    subject: str,
    last_snapshot_value: float | None,
    ensemble_value: float | None,
    metric_name: str,
    run_count: int = 1,
) -> Iterator[Block]:
    """Yield whether an ensemble is better or worse than its last snapshot, if that is known.

    Args:
        subject: The name of the ensemble, at the start of a sentence.
        last_snapshot_value: The metric of the last snapshot.
        ensemble_value: The metric of the ensemble.
        metric_name: The name of the metric.
        run_count: The number of runs whose mean `last_snapshot_value` is.
    """
    if last_snapshot_value is None or ensemble_value is None:
        return
    if metric_name not in LOWER_IS_BETTER_METRICS:
        return
    baseline = "the last snapshot alone"
    if run_count > 1:
        baseline += " (averaged over the runs)"
    comparison = (
        f"{format_metric(ensemble_value, metric=metric_name)} against "
        f"{format_metric(last_snapshot_value, metric=metric_name)}"
    )
    if ensemble_value > last_snapshot_value:
        yield Paragraph(
            f"{subject} is worse than {baseline}: {comparison}. Early snapshots with a much higher "
            "error degrade an ensemble; longer cycles yield better members.",
            "warning",
        )
    elif ensemble_value < last_snapshot_value:
        yield Paragraph(f"{subject} is better than {baseline}: {comparison}.", "good")


def get_final_unless_incumbent(results: RunResults) -> Evaluation | None:
    """Return the evaluation of the final weights, if a run ended inside a later cycle."""
    final = results.get("final")
    return None if final in results["incumbent"] else final


def _get_final_metrics(results: RunResults, key: MetricKey) -> tuple[float | None, float | None]:
    """Return the metric of the incumbent and that of the ensemble."""
    if key == "loss":
        return results["test_loss"], results["ensemble_loss"]
    return results["test_error"], results["ensemble_error"]


def _build_run_metric_series(results: RunResults, key: MetricKey) -> list[Series]:
    """Build the curves of the incumbent, the snapshots and the ensemble, where they exist."""
    snapshots = results["snapshots"]
    series = [build_metric_series("incumbent", [results["incumbent"]], key, "steps")]
    if snapshots:
        series.append(build_metric_series("snapshots", [snapshots], key, "dots"))
    _, ensemble_value = _get_final_metrics(results, key)
    if len(snapshots) > 1 and ensemble_value is not None:
        steps = [snapshot["step"] for snapshot in snapshots[-DEFAULT_MEMBER_COUNT:]]
        series.append(Series("ensemble", steps, [ensemble_value] * len(steps), "dashed"))
    final = get_final_unless_incumbent(results)
    if final:
        series.append(build_metric_series("final weights", [[final]], key, "dots"))
    return series
