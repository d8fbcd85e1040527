"""The directory of one training run."""

import re
import zlib
from pathlib import Path
from typing import NamedTuple

from lrkit.errors import InputError
from lrkit.runs.locking import is_lock_released
from lrkit.runs.record_io import PROGRAM_NAME, read_json, read_record
from lrkit.runs.records import DatasetInfo, RunRecord, SettingsRecord
from lrkit.runs.step_log import LOG_NAME, StepLog

RUN_RECORD_NAME = "run.json"
REPORT_FILENAME = "report.html"

_WEIGHTS_PATH_PATTERN = re.compile(r"snapshots/[\w-]+\.safetensors")
_COMMON_DATA_KEYS = ("steps_per_epoch", "notes")
_BUILT_IN_DATA_KEYS = ("kind", "shape", "classes", "features", "examples", "fingerprints")


class RunState(NamedTuple):
    """The fields of `run.json` that a reader of `log.csv` requires.

    Attributes:
        schedule: The text of the run's schedule.
        is_running: Whether the run is unfinished and its process may still be alive.
        has_diverged: Whether the run ended by divergence.
    """

    schedule: str
    is_running: bool
    has_diverged: bool


class RunDirectory:
    """The files of one run. Constructing it does not access the disk.

    Attributes:
        path: The directory, with `~` expanded.
        record_path: The settings and results, as a `RunRecord`.
        log: The learning rate and the loss of every step.
        checkpoint_path: The model and optimizer state from which the run resumes.
        snapshot_directory: The weights at the end of every cycle.
        scaling_path: The input normalization of a built-in model.
        tensorboard_directory: The TensorBoard events, if the run writes them.
        report_path: The run's HTML report.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.record_path = self.path / RUN_RECORD_NAME
        self.log = StepLog(self.path / LOG_NAME)
        self.checkpoint_path = self.path / "checkpoint.pt"
        self.snapshot_directory = self.path / "snapshots"
        self.scaling_path = self.path / "scaling.safetensors"
        self.tensorboard_directory = self.path / "tensorboard"
        self.report_path = self.path / REPORT_FILENAME

    def read_record(self) -> RunRecord:
        """Return the validated contents of `run.json`.

        Raises:
            InputError: The record is missing, corrupt, of another program or of a newer format.
        """
        record = read_record(self.record_path, RunRecord)
        inconsistency = _find_inconsistency(record)
        if inconsistency:
            raise InputError(f"{self.record_path} is corrupt: {inconsistency}.")
        return record

    def verify_file(self, path: Path, record: RunRecord) -> None:
        """Check one of the run's files against its checksum, if `record` has one.

        Raises:
            InputError: The file is missing or has changed.
        """
        expected_checksum = record.get("checksums", {}).get(path.name)
        if expected_checksum is None:
            return
        fix = "Restore it from a backup."
        if path == self.scaling_path:
            fix = "Restore it, or delete it and repeat the run's command, which writes it again."
        if not path.exists():
            raise InputError(f"{path} is missing. {fix}")
        if compute_file_checksum(path) != expected_checksum:
            raise InputError(f"{path} is corrupt: its checksum is not the one in run.json. {fix}")

    def read_state(self) -> RunState | None:
        """Return the run's state, or None if there is no log with a record of its schedule.

        No file is created or changed, so the directory may be read-only.

        Raises:
            InputError: The record is corrupt or of a newer format.
        """
        if not (self.record_path.is_file() and self.log.path.is_file()):
            return None
        document = read_json(self.record_path)
        if not isinstance(document, dict):
            return None
        if document.get("program") == PROGRAM_NAME:
            self.read_record()
        if not isinstance(document.get("schedule"), str):
            return None
        status = document.get("status")
        return RunState(
            schedule=document["schedule"],
            is_running=status == "running" and not is_lock_released(self.path),
            has_diverged=status == "diverged",
        )


def compute_file_checksum(path: Path) -> int:
    """Return the CRC-32 of a file that fits in memory."""
    return zlib.crc32(path.read_bytes())


def is_reserved_path(path: Path) -> bool:
    """Return whether `path` names one of the files of a run, even if it is not written yet."""
    resolved_path = path.expanduser().resolve()
    directory = RunDirectory(resolved_path.parent)
    is_run = directory.record_path.is_file() and directory.log.path.is_file()
    return is_run and resolved_path in (
        directory.record_path,
        directory.log.path,
        directory.checkpoint_path,
        directory.snapshot_directory,
        directory.scaling_path,
        directory.tensorboard_directory,
        directory.report_path,
    )


def _find_inconsistency(record: RunRecord) -> str | None:
    """Describe the first violated constraint between fields, which the schema cannot express."""
    if record["status"] != "running" and record["results"] is None:
        return f"its status is {record['status']!r}, but it has no results"
    settings = record["settings"]
    if not settings["task"] and not (settings["model"] and settings["data"]):
        return "'settings' has neither 'task' nor both 'model' and 'data'"
    required_keys = _COMMON_DATA_KEYS + (() if settings["task"] else _BUILT_IN_DATA_KEYS)
    for key in required_keys:
        if key not in record["data"]:
            return f"'data.{key}' is missing"
    for key in settings:
        if key not in SettingsRecord.__annotations__:
            return f"'settings.{key:.60}' is not a setting"
    results = record["results"]
    final_path = results.get("final_path") if results else None
    if final_path and not _WEIGHTS_PATH_PATTERN.fullmatch(final_path):
        return f"'results.final_path' must name a file of its snapshots, got {final_path!r:.60}"
    return _find_data_inconsistency(record["data"])


def _find_data_inconsistency(dataset_info: DatasetInfo) -> str | None:
    if dataset_info["steps_per_epoch"] < 1:
        return f"'data.steps_per_epoch' must be positive, got {dataset_info['steps_per_epoch']}"
    if min(dataset_info.get("shape", [1]), default=0) < 1:
        return f"'data.shape' must have positive sizes, got {dataset_info['shape']!r:.60}"
    if "outputs" in dataset_info and list(map(type, dataset_info["outputs"])) != [str, int]:
        return f"'data.outputs' must be a kind and an axis, got {dataset_info['outputs']!r:.60}"
    return None
