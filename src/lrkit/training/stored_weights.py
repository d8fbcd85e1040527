"""Selecting which of a run's stored weights to predict with."""

from typing import Any

from torch import nn

from lrkit.checkpoints.formats.snapshot_directory import scan_directory, select_run_files
from lrkit.errors import InputError, suggest_choice
from lrkit.runs import RunDirectory, RunRecord
from lrkit.snapshots import Ensemble, Snapshots
from lrkit.snapshots.store import DEFAULT_MEMBER_COUNT
from lrkit.snapshots.weights import copy_model
from lrkit.training.checkpoint_file import read_checkpoint
from lrkit.training.outputs import OutputSpec


def list_cycle_steps(directory: RunDirectory, record: RunRecord) -> list[int]:
    """Return the cycle ends in a run's results or, if it has not ended, in its directory."""
    if record["results"] is None:
        files = select_run_files(scan_directory(directory.snapshot_directory))
        return [file.step for file in files if file.kind == "cycle"]
    return [evaluation["step"] for evaluation in record["results"]["snapshots"]]


def select_steps(
    directory: RunDirectory, record: RunRecord, last: int | None, weights: str | None
) -> list[int]:
    """Return the steps of the stored weights to combine, in ascending order.

    Args:
        directory: The run directory.
        record: The record of the run.
        last: The number of steps. By default, up to three.
        weights: "final" for the end of the run, "ensemble" for the ends of its last cycles, or
            "average" for its last stored weights of any kind. None is "ensemble" or, for a run
            that ends inside a cycle, "final", unless `last` asks for the snapshots that it has.

    Raises:
        InputError: An argument is invalid, or the run has too few stored weights.
    """
    if last is not None and (not isinstance(last, int) or last < 1):
        raise InputError(f"`last={last!r}` must be an integer of at least 1.")
    results: Any = record["results"] or {}
    steps = list_cycle_steps(directory, record)
    final_steps = [results["steps"]] if record["status"] == "finished" else []
    if weights == "final":
        return _select_final_step(directory, record, last, final_steps)
    if weights is None and last is None and not set(final_steps) <= set(steps):
        return final_steps
    if weights is None and not steps:  # in the first cycle, the final weights are the incumbent
        steps = final_steps
    if weights == "average" and "final" in results:
        steps = sorted({*steps, *results.get("interval_snapshots", []), *final_steps})
    required_count = last or 1
    if len(steps) < required_count:
        raise InputError(
            f"{directory.path} has {len(steps)} snapshots, too few for `last={required_count}`. "
            f"{_explain_missing_snapshots(record)}"
        )
    return steps[-(last or DEFAULT_MEMBER_COUNT) :]


def validate_weights(weights: object, choices: tuple[str, ...]) -> None:
    """Raise an `InputError` unless `weights` is None or one of `choices`."""
    if weights is not None and weights not in choices:
        raise InputError(f"`weights={weights}` is unknown. {suggest_choice(str(weights), choices)}")


def build_stored_ensemble(
    model: nn.Module,
    directory: RunDirectory,
    record: RunRecord,
    steps: list[int],
    output_spec: OutputSpec,
) -> Ensemble:
    """Build the ensemble of a run's weights at `steps`, which `select_steps` has returned.

    Raises:
        InputError: A file is missing, is corrupt or does not match `model`.
    """
    snapshots = Snapshots(directory.snapshot_directory)
    paths = [snapshots.path(step) for step in steps]
    if steps[-1] in list_cycle_steps(directory, record):
        return Ensemble(model, paths, **output_spec.ensemble_options)
    (final_step,) = steps
    final_path = record["results"].get("final_path") if record["results"] else None
    if final_path:
        return Ensemble(model, [directory.path / final_path], **output_spec.ensemble_options)
    # Format 1 has the final weights of a run that ends inside a cycle only in its checkpoint.
    final_model = _copy_with_checkpoint(model, directory, final_step)
    return Ensemble.from_members([final_model], **output_spec.ensemble_options)


def _copy_with_checkpoint(model: nn.Module, directory: RunDirectory, step: int) -> nn.Module:
    checkpoint = read_checkpoint(directory)
    if checkpoint is None or checkpoint["step"] != step:
        raise InputError(
            f"{directory.checkpoint_path} does not contain the final weights of step {step}. Pass "
            "`weights=ensemble` for the run's snapshots."
        )
    model_copy = copy_model(model)
    try:
        model_copy.load_state_dict(checkpoint["model"])
    except RuntimeError as error:
        raise InputError(f"{directory.checkpoint_path} does not match `model`: {error}") from error
    return model_copy


def _select_final_step(
    directory: RunDirectory, record: RunRecord, last: int | None, final_steps: list[int]
) -> list[int]:
    if last not in (None, 1):
        raise InputError(f"`weights=final` is one model, so `last={last}` does not apply.")
    if not final_steps:
        raise InputError(
            f"{directory.path} has no final weights, as its status is {record['status']!r}. Pass "
            "`weights=ensemble` for its snapshots."
        )
    return final_steps


def _explain_missing_snapshots(record: RunRecord) -> str:
    if record["status"] == "diverged":
        return "The run diverged."
    if record["status"] == "running":
        return "The run has not finished."
    return "A snapshot is saved at each cycle end. `load` and `export` also take the final weights."
