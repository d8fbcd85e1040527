"""Evaluation of the snapshots of stored runs, separately and combined."""

from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path

from torch import nn

from lrkit.experiments.ensembles.evaluator import EnsembleEvaluator, TestOutputs
from lrkit.experiments.ensembles.run_selection import build_common_setup, read_run_records
from lrkit.experiments.results import AverageMetrics, EnsembleResult, MemberMetrics
from lrkit.runs import RunDirectory, RunRecord
from lrkit.snapshots import Snapshots
from lrkit.snapshots.average import average_weights
from lrkit.snapshots.weights import check_weights_match, load_weights, read_weights
from lrkit.training.distributed import SINGLE_PROCESS
from lrkit.training.evaluation import get_metric_name
from lrkit.training.settings import Machine
from lrkit.training.setup import TrainingSetup
from lrkit.training.stored_weights import select_steps

#: The number of training batches from which a weight average gets its BatchNorm statistics.
BATCH_NORM_BATCH_COUNT = 20


def pool(
    folders: Sequence[str | Path],
    last: int | None = None,
    *,
    task: str | None = None,
    data: str | None = None,
    machine: Machine | None = None,
    average: bool = True,
) -> EnsembleResult:
    """Evaluate the last snapshots of one or more runs, and their ensemble.

    The members are always the last snapshots: none is selected by its test error.

    Args:
        folders: Run directories. A directory that contains runs expands to all of them.
        last: The number of snapshots from each run. Defaults to 3, or as many as the run has.
        task: "module:function", required for runs of a user's task.
        data: The current path of the data, if it has moved.
        machine: The device and precision to evaluate with.
        average: Whether to also evaluate the weight average of each run's members.

    Returns:
        The metrics of the `members`, of their `ensemble` and of the `averages`, and a `grid` of
        the metrics by number of runs and of snapshots.

    Raises:
        InputError: The runs differ in architecture or data, or a snapshot is missing or corrupt.
    """
    records = read_run_records(folders)
    snapshot_paths_by_run = {
        run_path: _select_snapshots(RunDirectory(run_path), record, last)
        for run_path, record in records.items()
    }
    setup = build_common_setup(records, task, data, machine or Machine())
    model = setup.task.model
    for paths_by_step in snapshot_paths_by_run.values():
        for snapshot_path in paths_by_step.values():
            check_weights_match(model, snapshot_path)

    evaluator = EnsembleEvaluator(setup)
    outputs_by_run: list[list[TestOutputs]] = []
    members: list[MemberMetrics] = []
    averages: list[AverageMetrics] = []
    with setup.device_config.activate():
        for run_path, paths_by_step in snapshot_paths_by_run.items():
            snapshot_paths = list(paths_by_step.values())
            run_outputs = [
                evaluator.compute_outputs(load_weights(model, read_weights(path)))
                for path in snapshot_paths
            ]
            outputs_by_run.append(run_outputs)
            for step, outputs in zip(paths_by_step, run_outputs, strict=True):
                metrics = evaluator.compute_metrics(outputs)
                members.append({"run": str(run_path), "step": step, **metrics})
            if average and len(snapshot_paths) > 1:
                outputs = evaluator.compute_outputs(average_run_snapshots(setup, snapshot_paths))
                averages.append({"run": str(run_path), **evaluator.compute_metrics(outputs)})

    member_outputs = list(chain.from_iterable(outputs_by_run))
    ensemble_metrics = evaluator.compute_metrics(evaluator.combine_members(member_outputs))
    return {
        "members": members,
        "ensemble_error": ensemble_metrics["test_error"],
        "ensemble": ensemble_metrics,
        "averages": averages,
        "disagreement": evaluator.compute_disagreement(member_outputs),
        "grid": evaluator.compute_grid(outputs_by_run),
        "metric": get_metric_name(setup),
        "kind": setup.dataset_info.get("kind"),
    }


def average_run_snapshots(setup: TrainingSetup, snapshot_paths: list[Path]) -> nn.Module:
    """Return a model with the mean weights and recomputed BatchNorm statistics."""
    batch_count = min(BATCH_NORM_BATCH_COUNT, setup.batches.steps_per_epoch)
    weighted_batches = islice(setup.batches.iterate_from(0, SINGLE_PROCESS), batch_count)
    batches = [batch for batch, _ in weighted_batches]
    with setup.device_config.autocast():
        return average_weights(setup.task.model, snapshot_paths, batches)


def _select_snapshots(
    directory: RunDirectory, record: RunRecord, last: int | None
) -> dict[int, Path]:
    snapshots = Snapshots(directory.snapshot_directory)
    return {
        step: snapshots.path(step) for step in select_steps(directory, record, last, "ensemble")
    }
