"""The files of a snapshot directory, and which of them belong to one run.

A run that starts before the last stored step, as a rerun or a branch does, takes a higher run
number than all files. From its first file on, the files with lower numbers are therefore stale.
"""

import functools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from lrkit.checkpoints.background import wait_for_write
from lrkit.checkpoints.formats.safetensors import SafetensorsReader
from lrkit.errors import InputError

#: The end of a cycle, a multiple of `every`, or the end of a run at any other step.
type SnapshotKind = Literal["cycle", "periodic", "final"]

RUN_KEY = "run"
KIND_KEY = "kind"

_FILE_NAME_PATTERN = re.compile(r"(?P<prefix>step|final)-(?P<step>\d+)\.safetensors")
_HEADER_CACHE_SIZE = 4096  # exceeds the supported number of snapshots in a run


class SnapshotFile(NamedTuple):
    """A file in a snapshot directory.

    Attributes:
        step: The step in its name.
        path: Its path.
        kind: The reason for which it was saved.
        run: Its run number, which is 0 in format 1, or None if the header is unreadable.
    """

    step: int
    path: Path
    kind: SnapshotKind
    run: int | None


def get_snapshot_path(directory: Path, step: int, kind: SnapshotKind = "cycle") -> Path:
    """Return the path of the file for `step`, whether or not it exists."""
    prefix = "final" if kind == "final" else "step"
    return directory / f"{prefix}-{step:09d}.safetensors"


def list_run_snapshots(directory: Path) -> dict[int, Path]:
    """Return the snapshots of the latest run in `directory` by step, without its final weights."""
    wait_for_write(directory)
    run_files = select_run_files(scan_directory(directory))
    return {file.step: file.path for file in run_files if file.kind != "final"}


def scan_directory(directory: Path) -> list[SnapshotFile]:
    """Return the snapshots and final weights of all runs in `directory`, in the order of steps."""
    files = []
    for path in directory.glob("*.safetensors"):
        match = _FILE_NAME_PATTERN.fullmatch(path.name)
        if match:
            run, kind = _read_run_and_kind(path)
            kind = "final" if match["prefix"] == "final" else kind
            files.append(SnapshotFile(int(match["step"]), path, kind, run))
    return sorted(files, key=lambda file: (file.step, file.path))


def select_run_files(files: Iterable[SnapshotFile]) -> list[SnapshotFile]:
    """Return the files that no later run has superseded, given all in the order of steps.

    An unreadable file is included, so that loading it reports the corruption.
    """
    run_files = []
    latest_run = 0
    for file in files:
        if file.run is None or file.run >= latest_run:
            run_files.append(file)
            latest_run = file.run or latest_run
    return run_files


def _read_run_and_kind(path: Path) -> tuple[int | None, SnapshotKind]:
    try:
        status = path.stat()
        return _read_header(path, (status.st_ino, status.st_ctime_ns, status.st_size))
    except (InputError, OSError):
        return None, "cycle"


@functools.lru_cache(_HEADER_CACHE_SIZE)
def _read_header(path: Path, file_version: object) -> tuple[int | None, SnapshotKind]:
    """Return the run number and the kind. `file_version` is only a part of the cache key."""
    with SafetensorsReader(path) as reader:
        metadata = reader.get_metadata()
    run = metadata.get(RUN_KEY, "0")
    kind: SnapshotKind = "periodic" if metadata.get(KIND_KEY) == "periodic" else "cycle"
    return (int(run) if run.isdecimal() else None), kind
