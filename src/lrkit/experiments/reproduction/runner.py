"""Running one of the paper's experiments: a comparison for each row, and ensembles of its runs."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median

from lrkit.errors import InputError
from lrkit.experiments.comparison import compare
from lrkit.experiments.ensembles import pool
from lrkit.experiments.executors.base import RunFinishedCallback
from lrkit.experiments.reproduction.presets import EXPERIMENTS, EnsembleSize, ExperimentRow
from lrkit.experiments.results import (
    REPRODUCTION_RECORD_NAME,
    ComparisonRecord,
    ReproductionRecord,
    RowSummary,
    Scale,
)
from lrkit.runs import lock_run_directory, write_record
from lrkit.training.run import SetupCallback
from lrkit.training.settings import Machine
from lrkit.training.training_loop import ProgressCallback

_PAPER_EXAMPLE_COUNTS = {"cifar10": 50_000, "cifar100": 50_000, "imagenet32": 1_281_167}


def run_experiment(
    output_directory: Path,
    experiment_name: str,
    scale: Scale,
    rows: Sequence[ExperimentRow],
    machine: Machine,
    *,
    max_workers: int | None = None,
    ray_address: str | None = None,
    on_run_finish: RunFinishedCallback | None = None,
    progress: ProgressCallback | None = None,
    on_setup: SetupCallback | None = None,
) -> ReproductionRecord:
    """Run or resume the rows of an experiment.

    Args:
        output_directory: The directory for `reproduce.json` and a comparison for each row.
        experiment_name: A key of `EXPERIMENTS`.
        scale: The scale that `rows` were generated for.
        rows: The rows to run.
        machine: The device, precision and thread count.
        max_workers: The maximum number of concurrent runs on this machine.
        ray_address: The address of a Ray cluster that performs the runs.
        on_run_finish: Called with the directory and the record of each run, in its process.
        progress: Receives the progress of the current row, as in `compare`.
        on_setup: Called before each row, with the record that describes its data.

    Returns:
        The record of all rows in the directory, including those of earlier calls.

    Raises:
        InputError: The directory contains another experiment or scale.
    """
    experiment = EXPERIMENTS[experiment_name]
    record_path = output_directory / REPRODUCTION_RECORD_NAME
    with lock_run_directory(
        output_directory, record_path.name, ReproductionRecord
    ) as stored_record:
        if stored_record and (
            stored_record["experiment"] != experiment_name or stored_record["scale"] != scale
        ):
            raise InputError(
                f"{output_directory} contains {stored_record['experiment']} at "
                f"{stored_record['scale']} scale. Choose another `out`."
            )
        record: ReproductionRecord = {
            "experiment": experiment_name,
            "scale": scale,
            "claim": experiment.claim,
            "differences": experiment.small_scale_differences if scale == "small" else None,
            "rows": stored_record["rows"] if stored_record else {},
        }
        write_record(record_path, record)
        for row in rows:
            row_directory = output_directory / row.name
            comparison = compare(
                row_directory,
                [str(row.settings.schedule)],
                row.settings,
                machine,
                seeds=row.seed_count,
                workers=max_workers,
                ray=ray_address,
                then=on_run_finish,
                progress=progress,
                on_setup=on_setup,
            )
            record["rows"][row.name] = _summarize_row(row, comparison, row_directory, machine)
            write_record(record_path, record)
    return record


def _summarize_row(
    row: ExperimentRow, comparison: ComparisonRecord, row_directory: Path, machine: Machine
) -> RowSummary:
    (schedule_summary,) = comparison["schedules"]
    finished_runs = [run for run in schedule_summary["runs"] if run["diverged_at"] is None]
    errors = [run["test_error"] for run in finished_runs if run["test_error"] is not None]
    example_count = comparison["data"]["examples"]["train"]
    summary: RowSummary = {
        "schedule": schedule_summary["schedule"],
        "runs": schedule_summary["runs"],
        "mean": schedule_summary["mean"],
        "spread": schedule_summary["spread"],
        "median": median(errors) if errors else None,
        "paper": row.paper_error,
        "papers_data": example_count == _PAPER_EXAMPLE_COUNTS.get(row.dataset_name),
        "examples": example_count,
        "steps_per_epoch": comparison["data"]["steps_per_epoch"],
        "data": comparison["data"],
    }
    if row.paper_ensemble_errors and finished_runs:
        run_directories = [row_directory / run["folder"] for run in finished_runs]
        summary["grid"] = pool(run_directories, machine=machine, average=False)["grid"]
        for cell in summary["grid"]:
            cell["paper"] = row.paper_ensemble_errors.get(EnsembleSize(cell["runs"], cell["last"]))
    return summary
