"""Writes in a background thread, at most one per directory, for which readers can wait."""

import atexit
import os
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from threading import Thread

_pending_writes: dict[Path, Future[None]] = {}


class PendingPath(Path):
    """The path of a file that is being written. Any use of it waits for the write."""

    def __str__(self) -> str:
        text = super().__str__()
        wait_for_write(Path(text).parent)
        return text

    def with_segments(self, *segments: str | os.PathLike[str]) -> Path:  # type: ignore[override]
        """Return derived paths, such as `parent`, as ordinary paths."""
        return Path(*(os.fspath(segment) for segment in segments))


def start_write(directory: Path, write_files: Callable[[], object]) -> None:
    """Wait for the previous write to `directory`, and then run `write_files` in a new thread.

    The interpreter joins the thread before it exits.
    """
    wait_for_write(directory)
    _pending_writes[directory.resolve()] = start_thread(write_files)


def start_thread(function: Callable[[], object]) -> Future[None]:
    """Run `function` in a new thread, which the interpreter joins before it exits."""
    future: Future[None] = Future()

    def run_function() -> None:
        try:
            function()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    Thread(target=run_function, name="lrkit-write").start()
    return future


def is_write_running(directory: Path) -> bool:
    """Return whether a thread is still writing to `directory`, which must be a resolved path."""
    future = _pending_writes.get(directory)
    return future is not None and not future.done()


def wait_for_write(directory: Path) -> None:
    """Block until this process is not writing to `directory`. A failed write raises here, once."""
    if not _pending_writes:
        return
    directory = directory.resolve()
    future = _pending_writes.get(directory)
    if future is not None:
        future.exception()  # an interrupt during this wait leaves the write registered
        _pending_writes.pop(directory, None)
        future.result()


@atexit.register
def _report_failed_writes() -> None:
    for directory in list(_pending_writes):
        wait_for_write(directory)


if hasattr(os, "register_at_fork"):  # a forked process has none of its parent's threads
    os.register_at_fork(after_in_child=_pending_writes.clear)
