"""Finding the runs of an ensemble, and checking that they are compatible."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lrkit.errors import InputError
from lrkit.runs import RUN_RECORD_NAME, RunDirectory, RunRecord
from lrkit.training.settings import Machine, Settings
from lrkit.training.setup import TrainingSetup, build_training_setup
from lrkit.training.task_identity import check_task_unchanged, compute_task_identity

#: Where the runs of one schedule and of a whole comparison are, relative to its directory.
_NESTED_RECORD_PATTERNS = (f"*/{RUN_RECORD_NAME}", f"*/*/{RUN_RECORD_NAME}")


def read_run_records(directories: Sequence[str | Path]) -> dict[Path, RunRecord]:
    """Return the record of each run by its directory.

    Args:
        directories: Run directories, or directories that contain runs.

    Raises:
        InputError: A directory has no run, or a run occurs twice.
    """
    if not directories:
        raise InputError("`folders` must contain at least one run directory, got 0.")
    records: dict[Path, RunRecord] = {}
    resolved_paths = set()
    for directory in directories:
        for run_path in _list_run_paths(RunDirectory(directory)):
            if run_path.resolve() in resolved_paths:
                raise InputError(f"{run_path} occurs twice in the list of run directories.")
            resolved_paths.add(run_path.resolve())
            records[run_path] = RunDirectory(run_path).read_record()
    return records


def build_common_setup(
    records: dict[Path, RunRecord], task: str | None, data: str | None, machine: Machine
) -> TrainingSetup:
    """Build the model and load the data that all runs have in common.

    Args:
        records: The record of each run by its directory.
        task: The task to import. The name in a record is never imported, as it may be untrusted.
        data: The current path of the data, instead of the recorded one.
        machine: The device and precision to evaluate with.

    Raises:
        InputError: The runs are incompatible, or `task` or `data` does not match them.
    """
    _check_runs_compatible(records)
    run_path, record = next(iter(records.items()))
    settings = Settings(**record["settings"])
    if settings.task and not task:
        raise InputError(
            f"{run_path} was trained on the task {settings.task!r:.100}. Reading a directory never "
            "imports code: if you trust that name, pass it as `task`."
        )
    if task and not settings.task:
        raise InputError(f"{run_path} was trained on {settings.data}, not on a task. Omit `task`.")
    settings = replace(settings, epochs=None, steps=None, task=task, data=data or settings.data)
    setup = build_training_setup(settings, machine)
    if setup.dataset_info.get("fingerprints") != record["data"].get("fingerprints"):
        raise InputError(
            f"{setup.settings.data} is not the data that {run_path} was trained on. Pass the "
            "original data as `data`."
        )
    if task and machine.verify_task:
        check_task_unchanged(run_path, record.get("task"), compute_task_identity(task, setup.task))
    return setup


def _list_run_paths(directory: RunDirectory) -> list[Path]:
    """Return the runs nested in `directory`, or the directory itself if it is a run or has none."""
    if directory.record_path.exists():
        return [directory.path]
    record_paths = [
        path for pattern in _NESTED_RECORD_PATTERNS for path in directory.path.glob(pattern)
    ]
    return [path.parent for path in sorted(record_paths)] or [directory.path]


def _check_runs_compatible(records: dict[Path, RunRecord]) -> None:
    (first_path, first_record), *other_runs = records.items()
    expected_properties = _get_compatibility_properties(first_record)
    for run_path, record in other_runs:
        for name, value in _get_compatibility_properties(record).items():
            if value != expected_properties[name]:
                raise InputError(
                    f"{first_path} and {run_path} have different {name}, so they cannot form an "
                    "ensemble."
                )


def _get_compatibility_properties(record: RunRecord) -> dict[str, object]:
    """Return the properties that must match in all members, by their name in error messages."""
    settings = record["settings"]
    return {
        "classes": record["data"].get("classes"),
        "data": record["data"].get("fingerprints"),
        "architectures": settings["model"] or settings["task"],
        "input scaling": settings["augment"] == "paper",
    }
