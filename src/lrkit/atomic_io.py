"""Atomic file writes: after a crash, a path has either the complete old or new contents."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Thread

PARTIAL_SUFFIX = ".partial"
#: The glob pattern of the temporary file through which safetensors writes.
SAFETENSORS_TEMPORARY_PATTERN = ".tmp" + "[A-Za-z0-9]" * 6


@contextmanager
def write_atomically(path: Path, *, wait: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write, and rename it to `path` if the block succeeds.

    Args:
        path: The file to create or replace.
        wait: Whether to flush the file to disk before the rename. If false, a background thread
            flushes it afterward.

    Raises:
        OSError: The write failed. The message names `path`, which is unchanged.
    """
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        yield temporary_path
        if wait:
            sync_file(temporary_path)
        temporary_path.replace(path)
        if not wait:
            Thread(target=_sync_file_if_exists, args=[path]).start()
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror or error}") from error
    finally:
        if temporary_path.exists():
            temporary_path.unlink()


def write_text_atomically(path: Path, text: str) -> None:
    """Replace the file at `path` with `text`, encoded as UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def sync_file(path: Path) -> None:
    """Block until the contents of the file at `path` are on disk."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _sync_file_if_exists(path: Path) -> None:
    with suppress(FileNotFoundError):
        sync_file(path)
