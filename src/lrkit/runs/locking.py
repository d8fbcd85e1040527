"""The lock that restricts an output directory to a single writer."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lrkit.atomic_io import PARTIAL_SUFFIX, SAFETENSORS_TEMPORARY_PATTERN
from lrkit.errors import InputError
from lrkit.runs.record_io import read_record

_LOCK_NAME = ".lock"
_IGNORED_NAMES = (_LOCK_NAME, ".DS_Store")
#: Longer than `is_lock_released` in another process holds the lock.
_LOCK_TIMEOUT_SECONDS = 0.1
_TEMPORARY_FILE_PATTERNS = (
    f".*{PARTIAL_SUFFIX}",
    f"snapshots/.*{PARTIAL_SUFFIX}",
    f"snapshots/{SAFETENSORS_TEMPORARY_PATTERN}",
)


@contextmanager
def lock_run_directory[Record](
    directory: Path, record_name: str, record_type: type[Record]
) -> Iterator[Record | None]:
    """Create and lock an output directory, and delete the temporary files of a killed writer.

    Args:
        directory: A directory that is new, is empty or contains the record.
        record_name: The file name of the record, such as "run.json".
        record_type: The `TypedDict` that describes the record.

    Yields:
        The existing record, or None if there is none.

    Raises:
        InputError: The directory has other contents, or another process holds the lock.
        OSError: The directory is not writable.
    """
    import filelock

    record_path = directory / record_name
    # The checks come first, so that no lock file is created in another program's directory.
    if record_path.exists():
        read_record(record_path, record_type)
    else:
        _check_directory_is_empty(directory)

    lock = filelock.FileLock(directory / _LOCK_NAME, timeout=_LOCK_TIMEOUT_SECONDS)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"{directory} is in use by another process. Wait for it, or stop it."
        ) from None
    except OSError as error:
        raise OSError(f"Cannot write to {directory}: {error.strerror}") from error
    try:
        delete_temporary_files(directory)
        yield read_record(record_path, record_type) if record_path.exists() else None
    finally:
        lock.release()


def is_lock_released(directory: Path) -> bool:
    """Return whether the lock of `directory` exists and no process holds it.

    No file is created or changed, and read permission suffices. If the lock cannot be tested, as
    in a copy without the lock file, the result is False.
    """
    # This is filelock's `flock`, but in shared mode: filelock has only exclusive locks, which
    # require write permission on NFS.
    try:
        import fcntl

        with (directory / _LOCK_NAME).open("rb") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (ImportError, OSError):
        return False
    return True


def _check_directory_is_empty(directory: Path) -> None:
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file. `out` must be a directory.")
    for path in directory.glob("*"):
        if path.name not in _IGNORED_NAMES and path.suffix != PARTIAL_SUFFIX:
            raise InputError(
                f"{directory} contains other files, such as {path.name}. Choose a new or empty "
                "directory as `out`."
            )


def delete_temporary_files(directory: Path) -> None:
    """Delete the files that a killed writer left in a locked run directory."""
    for pattern in _TEMPORARY_FILE_PATTERNS:
        for path in directory.glob(pattern):
            path.unlink()
