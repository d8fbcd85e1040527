"""Find and load the one log in a directory."""

import re
from itertools import islice
from pathlib import Path

from lrkit.errors import InputError
from lrkit.logs.field_table import FieldTable
from lrkit.logs.formats import load_file, mlflow, tensorboard
from lrkit.logs.log_file import LogFile
from lrkit.runs import LOG_NAME, RunDirectory, RunState

MAX_FILE_COUNT = 100_000
_MAX_LISTED_LOGS = 10
_LOG_SUFFIXES = {".csv", ".tsv", ".json", ".jsonl", ".log", ".txt", ".out"}
_SORT_KEY_DIGITS = 20


def read_run_state(path: Path) -> RunState | None:
    """Return the state of the lrkit run whose directory or log is `path`, if there is one."""
    return RunDirectory(path.parent if path.name == LOG_NAME else path).read_state()


def load_directory(directory: Path, requested_fields: tuple[str, ...]) -> FieldTable:
    """Parse an lrkit run, TensorBoard events, an MLflow run or the only log file in `directory`.

    Args:
        directory: It is searched recursively.
        requested_fields: Fields to keep even if their names have no role.

    Raises:
        InputError: The directory contains no log, several logs or too many files.
    """
    if read_run_state(directory):
        return load_file(LogFile(directory / LOG_NAME), requested_fields)
    files = _list_files(directory)

    event_files = [file for file in files if tensorboard.FILE_NAME_MARKER in file.name]
    if event_files:
        table = FieldTable(requested_fields, tensorboard.NAME)
        tensorboard.read_event_files(_get_tag_prefixes(event_files, directory), table)
        return table

    metric_directories = _find_metric_directories(files, directory)
    if len(metric_directories) == 1:
        table = FieldTable(requested_fields, mlflow.NAME)
        mlflow.read_metric_files(_get_metric_files(files, metric_directories[0]), table)
        return table

    logs = _find_logs(files, directory, metric_directories)
    if len(logs) == 1:
        return load_file(LogFile(logs[0]), requested_fields)
    if not logs:
        raise InputError(
            f"{directory} contains no log: no TensorBoard events, MLflow metrics, CSV, JSON or "
            "text."
        )
    listing = ", ".join(str(log.relative_to(directory)) for log in logs[:_MAX_LISTED_LOGS])
    if len(logs) > _MAX_LISTED_LOGS:
        listing += " and more"
    raise InputError(f"{directory} contains several logs. Pass one of them: {listing}.")


def _list_files(directory: Path) -> list[Path]:
    """Return all files in natural order, with checkpoint-900 before checkpoint-1000."""
    paths = list(islice(directory.rglob("*"), MAX_FILE_COUNT + 1))
    if len(paths) > MAX_FILE_COUNT:
        raise InputError(
            f"{directory} contains more than {MAX_FILE_COUNT:,} files. Pass the log itself."
        )
    return sorted(filter(Path.is_file, paths), key=_pad_numbers)


def _pad_numbers(path: Path) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(_SORT_KEY_DIGITS), str(path))


def _get_tag_prefixes(event_files: list[Path], directory: Path) -> dict[LogFile, str]:
    """Prefix tags with their subdirectory if there are several, as TensorBoard names runs."""
    has_several_runs = len({file.parent for file in event_files}) > 1
    prefixes = {}
    for file in event_files:
        needs_prefix = has_several_runs and file.parent != directory
        subdirectory = file.parent.relative_to(directory).as_posix()
        prefixes[LogFile(file)] = f"{subdirectory}/" if needs_prefix else ""
    return prefixes


def _find_metric_directories(files: list[Path], directory: Path) -> list[Path]:
    """Return the "metrics" directories of MLflow runs, whose files have no suffix."""
    parents = {file.parent for file in files if not file.suffix}
    ancestors = {ancestor for parent in parents for ancestor in (parent, *parent.parents)}
    return sorted(
        path for path in ancestors if path.name == "metrics" and path.is_relative_to(directory)
    )


def _get_metric_files(files: list[Path], metric_directory: Path) -> dict[str, LogFile]:
    return {
        file.relative_to(metric_directory).as_posix(): LogFile(file)
        for file in files
        if file.is_relative_to(metric_directory)
    }


def _find_logs(files: list[Path], directory: Path, metric_directories: list[Path]) -> list[Path]:
    """Return the lrkit runs, or else the MLflow runs, or else the files with a log's suffix."""
    logs = (
        [file for file in files if file.name == LOG_NAME and read_run_state(file)]
        or [metric_directory.parent for metric_directory in metric_directories]
        or [file for file in files if file.suffix in _LOG_SUFFIXES]
    )
    # Of the checkpoints of one Transformers run, the last contains the history of all others.
    state_files = [file for file in logs if file.name == "trainer_state.json"]
    run_directories = {re.sub(r".checkpoint-\d+$", "", str(file.parent)) for file in state_files}
    if len(run_directories) == 1:
        return [file for file in state_files if file.parent == directory] or state_files[-1:]
    return logs
