"""Checking that a requested run is the stored one, or a valid extension of it."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, cast

import numpy as np
from torch import nn

from lrkit.errors import InputError
from lrkit.runs import OptimizerRecord, RunDirectory, RunRecord, SettingsRecord, SetupRecord
from lrkit.schedule import Schedule
from lrkit.training.checkpoint_file import Checkpoint
from lrkit.training.optimizers.airbench import AirbenchMuon
from lrkit.training.settings import DATA_FIELDS
from lrkit.training.setup import TrainingSetup
from lrkit.training.task_identity import check_task_unchanged, compute_task_identity

#: These settings are compared through the bound schedule and the fingerprints of the data.
_INDIRECT_SETTINGS = ("schedule", "epochs", "steps", *DATA_FIELDS)
_LR_RELATIVE_TOLERANCE = 1e-9


def create_run_record(setup: TrainingSetup) -> RunRecord:
    """Return the record of a run that has not ended. It reads a few batches of a user's task."""
    record: RunRecord = {
        "status": "running",
        "schedule": str(setup.schedule),
        "settings": cast(SettingsRecord, asdict(setup.settings)),
        "data": setup.dataset_info,
        "engine": setup.device_config.description,
        "optimizer": setup.describe_optimizer(),
        "results": None,
    }
    if setup.settings.task:
        record["task"] = compute_task_identity(setup.settings.task, setup.task)
    return record


def uses_airbench_muon(record: SetupRecord) -> bool:
    """Return whether a run trains with `AirbenchMuon`. In format 1, "muon" always selected it."""
    if "optimizer" in record:
        return record["optimizer"]["name"] == AirbenchMuon.__name__
    return record["settings"]["optimizer"] == "muon"


def check_same_run(
    directory: RunDirectory,
    stored_record: SetupRecord,
    requested_record: SetupRecord,
    verify_task: bool,
) -> None:
    """Check that two records have the same settings and data. Schedules are not compared.

    Args:
        directory: The output directory, for error messages.
        stored_record: The record in that directory.
        requested_record: The record of the run to start.
        verify_task: Whether to compare the fingerprints of a user's task.

    Raises:
        InputError: The data, a setting or the task differs.
    """
    # Different data implies different defaults, so it is reported before them.
    has_same_holdout = (
        stored_record["settings"]["holdout"] == requested_record["settings"]["holdout"]
    )
    stored_fingerprint = _get_test_fingerprint(stored_record)
    if has_same_holdout and stored_fingerprint != _get_test_fingerprint(requested_record):
        raise _create_data_mismatch_error(directory, stored_record)
    for name, requested_value in requested_record["settings"].items():
        stored_value = stored_record["settings"].get(name)
        if name not in _INDIRECT_SETTINGS and stored_value != requested_value:
            raise InputError(
                f"{directory.path} contains a run with a different `{name}`: expected "
                f"{stored_value}, got {requested_value}. Choose another `out`."
            )
    data_keys = ["fingerprints", "steps_per_epoch"]
    if "summary" in stored_record["data"]:  # the readers of format 1 spelled some names differently
        data_keys += ["classes", "features"]
    for key in data_keys:
        if stored_record["data"].get(key) != requested_record["data"].get(key):
            raise _create_data_mismatch_error(directory, stored_record)
    if verify_task:
        check_task_unchanged(
            directory.path, stored_record.get("task"), requested_record.get("task")
        )
    _check_same_optimizer(directory, stored_record, requested_record)


def check_extension(
    directory: RunDirectory,
    stored_schedule: Schedule,
    requested_schedule: Schedule,
    completed_steps: int | None,
    extend: bool,
) -> None:
    """Check that a run may continue with a schedule that differs from the stored one.

    Args:
        directory: The directory of the run.
        stored_schedule: The schedule in the run's record.
        requested_schedule: The schedule to continue with.
        completed_steps: The step of the run's checkpoint, if it has one.
        extend: Whether the user requested an extension.

    Raises:
        InputError: `extend` is False, there is no checkpoint, or the completed steps differ.
    """
    if not extend:
        is_extensible = completed_steps and not _find_extension_conflict(
            stored_schedule, requested_schedule, completed_steps
        )
        suggestion = "Choose another `out`."
        if is_extensible:
            suggestion = (
                "The completed steps match, so `extend=True` continues with the new schedule."
            )
        raise InputError(
            f"{directory.path} contains a run of {stored_schedule}, not {requested_schedule}. "
            f"{suggestion}"
        )
    if completed_steps is None:
        raise InputError(
            f"`extend=True` requires {directory.checkpoint_path}, which is missing. Choose another "
            "`out`."
        )
    check_completed_steps_match(stored_schedule, requested_schedule, completed_steps)


def is_continuation(
    stored_schedule: Schedule, requested_schedule: Schedule, step_count: int
) -> bool:
    """Return whether the requested schedule can continue after `step_count` stored steps."""
    return stored_schedule == requested_schedule or not _find_extension_conflict(
        stored_schedule, requested_schedule, step_count
    )


def check_completed_steps_match(
    stored_schedule: Schedule, requested_schedule: Schedule, step_count: int
) -> None:
    """Check that the requested schedule continues the first `step_count` steps of the stored one.

    Raises:
        InputError: It is not longer than `step_count`, or a learning rate before that differs.
    """
    conflict = _find_extension_conflict(stored_schedule, requested_schedule, step_count)
    if conflict:
        raise InputError(conflict)


def check_same_architecture(
    directory: RunDirectory, checkpoint: Checkpoint, model: nn.Module
) -> None:
    """Raise an `InputError` unless the tensors of `checkpoint` have the shapes of `model`'s."""
    if _get_shapes(checkpoint["model"]) != _get_shapes(model.state_dict()):
        raise InputError(
            f"{directory.checkpoint_path} has a different architecture: its tensor names or "
            "shapes do not match the model. Choose another `out`."
        )


def _check_same_optimizer(
    directory: RunDirectory, stored_record: SetupRecord, requested_record: SetupRecord
) -> None:
    if uses_airbench_muon(stored_record) and not uses_airbench_muon(requested_record):
        raise InputError(
            f"{directory.path} was trained with the `optimizer=muon` of lrkit 0.2.0, which "
            "orthogonalized only convolutions, so new runs are not comparable. Choose another "
            "`out`."
        )
    if "optimizer" not in stored_record:
        return
    expected = _format_optimizer(stored_record["optimizer"])
    actual = _format_optimizer(requested_record["optimizer"])
    if expected != actual:
        raise InputError(
            f"{directory.path} contains a run with a different optimizer: expected {expected}, got "
            f"{actual}. Choose another `out`."
        )


def _format_optimizer(optimizer: OptimizerRecord) -> str:
    scales = ", ".join(f"{group['lr_scale']:.6g}" for group in optimizer["groups"])
    return f"{optimizer['name']} with the learning-rate scales [{scales}]"


def _find_extension_conflict(
    stored_schedule: Schedule, requested_schedule: Schedule, step_count: int
) -> str | None:
    """Return the reason why the requested schedule is not an extension, or None if it is one."""
    if requested_schedule.timeline.stop <= step_count:
        return (
            f"`extend=True` requires a schedule longer than the {step_count:,} completed steps, "
            f"got {requested_schedule}."
        )
    steps = np.arange(step_count)
    is_equal = np.isclose(
        requested_schedule(steps), stored_schedule(steps), rtol=_LR_RELATIVE_TOLERANCE, atol=0
    )
    if is_equal.all():
        return None
    step = int(is_equal.argmin())
    return (
        f"`extend=True` requires {requested_schedule} to match the {step_count:,} completed steps. "
        f"At step {step}, expected learning rate {stored_schedule(step):.9g}, got "
        f"{requested_schedule(step):.9g}. Add cycles of the same period, or a "
        ".cooldown(at, length)."
    )


def _get_test_fingerprint(record: SetupRecord) -> str | None:
    return record["data"].get("fingerprints", {}).get("test")


def _get_shapes(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    return {name: getattr(value, "shape", None) for name, value in state_dict.items()}


def _create_data_mismatch_error(directory: RunDirectory, stored_record: SetupRecord) -> InputError:
    source = stored_record["settings"]["data"] or stored_record["settings"]["task"]
    message = (
        f"{directory.path} contains a run on different data: the record of {source} does not "
        "match the requested data. To resume, pass the same data; otherwise choose another `out`."
    )
    if "fingerprints" in stored_record["data"] and "summary" not in stored_record["data"]:
        message += (
            " If the files are unchanged, lrkit 0.2.0 read them differently (see the changelog), "
            "so start a new run."
        )
    return InputError(message)
