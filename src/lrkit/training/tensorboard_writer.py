"""Writing TensorBoard events without importing TensorFlow.

`SummaryWriter` opens its file through TensorFlow wherever that is installed, which takes seconds
and can fail. This module uses only TensorBoard's protocol buffers and its record format.
"""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from lrkit.runs import LogRow
from lrkit.runs.records import Preview

_FILE_VERSION = "brain.Event:2"


class TensorBoardWriter:
    """A `MetricsWriter` that creates one event file.

    Args:
        directory: The directory of the run's event files.
        first_step: The index of the next step. TensorBoard discards the events that earlier files
            have from this step on, which a resumed run repeats.
    """

    def __init__(self, directory: Path, first_step: int) -> None:
        directory.mkdir(exist_ok=True)
        # TensorBoard reads the files in the order of their names.
        path = directory / f"events.out.tfevents.{time.time():.6f}"
        self._records = RecordWriter(path.open("wb"))
        self._write_event(file_version=_FILE_VERSION)
        self._write_event(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def write_steps(self, rows: Sequence[LogRow]) -> None:
        for row in rows:
            self._write_scalar("train/lr", row.lr, row.step)
            self._write_scalar("train/loss", row.loss, row.step)
        self._records.flush()

    def write_test_error(self, step_index: int, test_error: float) -> None:
        self._write_scalar("test/error", test_error, step_index)
        self._records.flush()

    def write_preview(self, preview: Preview) -> None:
        for tag, value in [
            ("preview/raw_loss", preview["raw_loss"]),
            ("preview/average_loss", preview["test_loss"]),
            ("preview/raw_error", preview["raw_error"]),
            ("preview/average_error", preview["test_error"]),
        ]:
            if value is not None:
                self._write_scalar(tag, value, preview["step"] - 1)
        self._records.flush()

    def close(self) -> None:
        self._records.close()

    def _write_scalar(self, tag: str, value: float, step: int) -> None:
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value)])
        self._write_event(step=step, summary=summary)

    def _write_event(self, **fields: Any) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
