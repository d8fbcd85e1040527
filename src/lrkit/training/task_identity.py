"""Detecting that a user's task is not the one with which a run started."""

from pathlib import Path

from lrkit.errors import InputError
from lrkit.runs.records import Fingerprint, TaskIdentity
from lrkit.training.code_fingerprint import compute_code_digests, compute_model_digest
from lrkit.training.data_fingerprint import compute_data_fingerprints, is_same_fingerprint
from lrkit.training.task import Task


def compute_task_identity(task_name: str, task: Task) -> TaskIdentity:
    """Return the fingerprints of a task that has not been trained. It reads a few batches."""
    train_fingerprints = compute_data_fingerprints(task.train)
    is_same_loader = task.test is task.train
    return {
        "train": train_fingerprints,
        "test": train_fingerprints if is_same_loader else compute_data_fingerprints(task.test),
        "model": compute_model_digest(task),
        "code": compute_code_digests(task_name, task),
    }


def check_task_unchanged(
    run_path: Path, stored: TaskIdentity | None, requested: TaskIdentity | None
) -> None:
    """Check that a task has the data, the model and the code of a stored run.

    Args:
        run_path: The run's directory, for the error message.
        stored: The identity in the run's record. A record of format 1 has none.
        requested: The identity of the task that was imported.

    Raises:
        InputError: They differ.
    """
    if stored is None or requested is None:
        return
    changes = []
    if not _is_same_data(stored["train"], requested["train"]):
        changes.append("the training data")
    if not _is_same_data(stored["test"], requested["test"]):
        changes.append("the test data")
    if stored["model"] != requested["model"]:
        changes.append("the architecture, the loss or the metric")
    for filename, digest in stored["code"].items():
        if requested["code"].get(filename, digest) != digest:
            changes.append(f"the code in {filename}")
    if changes:
        raise InputError(
            f"{run_path} was trained on a different task: {' and '.join(changes)} changed. Restore "
            "the task, or start a new run. If the change does not affect the results, pass "
            "`verify_task=False`."
        )


def _is_same_data(stored: dict[str, Fingerprint], requested: dict[str, Fingerprint]) -> bool:
    common_keys = stored.keys() & requested.keys()
    return all(is_same_fingerprint(stored[key], requested[key]) for key in common_keys)
