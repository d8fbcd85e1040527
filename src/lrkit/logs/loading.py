"""Parse a file, a directory or a pipe into a `FieldTable`."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

from lrkit.errors import InputError
from lrkit.logs.directories import load_directory
from lrkit.logs.field_table import FieldTable
from lrkit.logs.formats import detect_format, load_file
from lrkit.logs.log_file import HEAD_LENGTH, MAX_FILE_SIZE, LogFile

_PIPE_NAME = "The input"


def load_table(path: Path, requested_fields: tuple[str, ...]) -> FieldTable:
    """Parse the log at `path`.

    Args:
        path: A file, a directory, a named pipe, or "-" for standard input.
        requested_fields: Fields to keep even if their names have no role.

    Raises:
        InputError: There is no log at `path`, or it exceeds a size limit.
    """
    if str(path) == "-":
        return _load_pipe(sys.stdin.buffer, requested_fields)
    if path.is_fifo():
        with path.open("rb") as pipe:
            return _load_pipe(pipe, requested_fields)
    if path.is_dir():
        return load_directory(path, requested_fields)
    if not path.is_file():
        raise InputError(f"There is no log at {path}.")
    return load_file(LogFile(path), requested_fields)


def _load_pipe(pipe: BinaryIO, requested_fields: tuple[str, ...]) -> FieldTable:
    """Copy the pipe to a file, because format detection reads the start more than once."""
    with TemporaryDirectory() as directory:
        path = Path(directory, "input")
        path.write_bytes(pipe.read(HEAD_LENGTH))
        detect_format(LogFile(path, _PIPE_NAME))  # rejects binary input before the rest is copied
        with path.open("ab") as file:
            while file.tell() <= MAX_FILE_SIZE and (block := pipe.read(HEAD_LENGTH)):
                file.write(block)
        return load_file(LogFile(path, _PIPE_NAME), requested_fields)
