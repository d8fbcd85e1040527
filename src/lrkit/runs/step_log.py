"""`log.csv`: the learning rate and the loss of every step."""

import os
import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from lrkit.atomic_io import sync_file, write_atomically
from lrkit.errors import InputError

if TYPE_CHECKING:
    from lrkit.array_types import FloatArray

LOG_NAME = "log.csv"

_TAIL_BYTES = 200  # more than two rows
_HEADER = b"step,lr,loss\n"
_ROW_PATTERN = re.compile(rb"(\d+),[-+.\w]+,[-+.\w]+\r?\n")


class LogRow(NamedTuple):
    """The learning rate and the training loss of the step with index `step`, counted from 0."""

    step: int
    lr: float
    loss: float


@dataclass(frozen=True)
class StepLog:
    """The CSV file at `path`, with a header and one `LogRow` per step."""

    path: Path

    def append_rows(self, rows: Iterable[LogRow]) -> None:
        """Append `rows`, with the digits that restore a float64 `lr` and a float32 `loss`."""
        text = "".join(f"{step},{lr!r},{loss:.9g}\n" for step, lr, loss in rows)
        try:
            with self.path.open("ab") as file:
                file.write(text.encode())
        except OSError as error:
            raise OSError(f"Cannot write {self.path}: {error.strerror}") from error

    def replace_contents(self, text: bytes | None = None) -> None:
        """Replace the log with a result of `read_verified_rows` or, by default, start a new one."""
        with write_atomically(self.path) as temporary_path:
            temporary_path.write_bytes(_HEADER if text is None else text)

    def read_verified_rows(self, row_count: int, checksum: int | None) -> bytes:
        """Return the header and the first `row_count` rows.

        Args:
            row_count: The number of steps in the run's checkpoint.
            checksum: The CRC-32 that the result must have. Without one, its syntax is checked.

        Raises:
            InputError: Those rows are missing or damaged.
        """
        fix = "Restore it, or delete the run's checkpoint to restart training."
        lines = []
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            lines = [line for line in islice(file, row_count + 1) if line.endswith(b"\n")]
        if len(lines) <= row_count:
            raise InputError(
                f"{self.path} is truncated or corrupt: expected {row_count} rows, as in the "
                f"checkpoint, got {max(len(lines) - 1, 0)}. {fix}"
            )
        text = b"".join(lines)
        if checksum is None:
            for step, line in enumerate(lines[1:]):
                match = _ROW_PATTERN.fullmatch(line)
                if match is None or int(match[1]) != step:
                    raise InputError(f"{self.path} is corrupt in the row of step {step}. {fix}")
        elif zlib.crc32(text) != checksum:
            raise InputError(
                f"{self.path} is corrupt: its checksum is not the one in the checkpoint. {fix}"
            )
        return text

    def sync_to_disk(self) -> None:
        """Flush all rows to the disk."""
        sync_file(self.path)

    def read_losses(self) -> "FloatArray":
        """Return the loss of every step.

        Raises:
            InputError: A row is malformed.
        """
        import numpy as np

        loss_column = LogRow._fields.index("loss")
        try:
            return np.loadtxt(self.path, delimiter=",", skiprows=1, usecols=loss_column, ndmin=1)
        except ValueError as error:
            raise InputError(f"{self.path} is corrupt: {error}") from error

    def read_last_row(self) -> LogRow | None:
        """Return the last complete row, or None if there is none yet. A writer may be active."""
        try:
            with self.path.open("rb") as file:
                file_size = file.seek(0, os.SEEK_END)
                file.seek(max(file_size - _TAIL_BYTES, 0))
                *_, last_line, _incomplete_line = file.read().split(b"\n")
            step, lr, loss = last_line.split(b",")
            return LogRow(int(step), float(lr), float(loss))
        except (OSError, ValueError):
            return None
