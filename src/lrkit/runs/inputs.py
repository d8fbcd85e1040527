"""The files that a run depends on, which no output may overwrite."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from lrkit.errors import InputError
from lrkit.runs.directory import RUN_RECORD_NAME
from lrkit.runs.record_io import read_record
from lrkit.runs.records import RunRecord

#: The record of a run, and those of the runs of one schedule and of a whole comparison.
_RECORD_PATTERNS = (RUN_RECORD_NAME, f"*/{RUN_RECORD_NAME}", f"*/*/{RUN_RECORD_NAME}")


def list_source_paths(data: str | None, task: str | None) -> list[Path]:
    """Return the paths that the settings `data` and `task` may name. No code is imported."""
    paths = [Path(data)] if data else []
    module_name = (task or "").rpartition(":")[0]
    if module_name.endswith(".py"):
        paths.append(Path(module_name))
    elif module_name:
        paths.append(Path(module_name.replace(".", "/") + ".py"))
    return paths


def list_run_inputs(paths: Iterable[str | Path]) -> list[Path]:
    """Return `paths`, and the data and the task file of every run in them.

    Args:
        paths: Any files or directories. Those that contain no valid run add nothing.
    """
    input_paths = [Path(path).expanduser() for path in paths]
    record_paths = [
        record_path
        for path in input_paths
        for pattern in _RECORD_PATTERNS
        for record_path in path.glob(pattern)
    ]
    for record_path in record_paths:
        with suppress(InputError, OSError):  # the command that reads the run reports these
            settings = read_record(record_path, RunRecord)["settings"]
            input_paths += list_source_paths(settings["data"], settings["task"])
    return list(dict.fromkeys(input_paths))
