"""The extension of a run as a transaction.

An extension trains in a run directory of its own, which starts as links to the run's files. The
run itself is unchanged until the extension has finished, so it survives divergence and crashes.
The caller holds the lock of the run.
"""

import itertools
import shutil
from pathlib import Path

from lrkit.atomic_io import PARTIAL_SUFFIX, write_atomically
from lrkit.runs.directory import RunDirectory
from lrkit.runs.locking import delete_temporary_files

_EXTENSIONS_NAME = "extensions"
_PENDING_NAME = "pending"
_ABANDONED_PREFIX = "abandoned-"


def get_pending_directory(directory: RunDirectory) -> RunDirectory:
    """Return the directory of the extension in progress. There is one if it has a record."""
    return RunDirectory(directory.path / _EXTENSIONS_NAME / _PENDING_NAME)


def stage_extension(directory: RunDirectory) -> RunDirectory:
    """Create the pending directory with the run's checkpoint and snapshots, and return it.

    An earlier pending extension is abandoned. The caller writes the log and then the record.
    """
    abandon_extension(directory)
    pending = get_pending_directory(directory)
    _link_file(directory.checkpoint_path, pending.checkpoint_path)
    for name in _list_files(directory.snapshot_directory):
        _link_file(directory.snapshot_directory / name, pending.snapshot_directory / name)
    return pending


def abandon_extension(directory: RunDirectory) -> None:
    """Move the pending extension, if there is one, to the next name "abandoned-N"."""
    pending = get_pending_directory(directory)
    if pending.record_path.exists():
        paths = (_get_abandoned_path(directory, index) for index in itertools.count(1))
        pending.path.rename(next(path for path in paths if not path.exists()))
    elif pending.path.exists():  # staging or committing was interrupted, and left only links
        shutil.rmtree(pending.path)


def finalize_extension(directory: RunDirectory) -> None:
    """Commit the pending extension if it has finished, or abandon it if it has diverged.

    This can be repeated after an interruption at any point.
    """
    pending = get_pending_directory(directory)
    if not pending.record_path.exists():
        return
    delete_temporary_files(pending.path)
    status = pending.read_record()["status"]
    if status == "finished":
        _commit_extension(pending, directory)
    elif status == "diverged":
        abandon_extension(directory)


def find_result_directory(directory: RunDirectory, schedule: str) -> RunDirectory:
    """Return the directory with the results of the bound `schedule`.

    That is `directory` itself, unless the schedule is that of an extension that diverged.
    """
    result_directory = directory
    if directory.read_record()["schedule"] != schedule:
        for path in sorted(
            (directory.path / _EXTENSIONS_NAME).glob(f"{_ABANDONED_PREFIX}*"),
            key=lambda path: (len(path.name), path.name),
        ):
            record = RunDirectory(path).read_record()
            if record["status"] == "diverged" and record["schedule"] == schedule:
                result_directory = RunDirectory(path)
    return result_directory


def _get_abandoned_path(directory: RunDirectory, index: int) -> Path:
    return directory.path / _EXTENSIONS_NAME / f"{_ABANDONED_PREFIX}{index}"


def _commit_extension(pending: RunDirectory, directory: RunDirectory) -> None:
    """Link the files of `pending` into `directory`. Replacing the record completes the commit."""
    pending_names = _list_files(pending.snapshot_directory)
    for name in pending_names:
        _link_file(pending.snapshot_directory / name, directory.snapshot_directory / name)
    _link_file(pending.log.path, directory.log.path)
    _link_file(pending.checkpoint_path, directory.checkpoint_path)
    if pending.scaling_path.exists():
        _link_file(pending.scaling_path, directory.scaling_path)
    pending.record_path.replace(directory.record_path)

    # A file that the extension set aside is now linked under both of its names.
    for name in _list_files(directory.snapshot_directory) - pending_names:
        path = directory.snapshot_directory / name
        if any(path.samefile(pending.snapshot_directory / other) for other in pending_names):
            path.unlink()
    shutil.rmtree(pending.path)
    if not any(pending.path.parent.iterdir()):
        pending.path.parent.rmdir()


def _list_files(directory: Path) -> set[Path]:
    return {
        path.relative_to(directory)
        for path in directory.rglob("*")
        if path.is_file() and path.suffix != PARTIAL_SUFFIX
    }


def _link_file(source: Path, destination: Path) -> None:
    """Replace `destination` atomically with a hard link to `source`, or else with a copy."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    if destination.exists() and destination.samefile(source):
        return
    with write_atomically(destination, wait=False) as temporary_path:
        try:
            temporary_path.hardlink_to(source.resolve())
        except OSError:  # network and FAT file systems may have no hard links
            shutil.copyfile(source, temporary_path)
