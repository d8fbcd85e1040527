"""Writing the metrics of a run while it trains. A new destination is a new `MetricsWriter`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Protocol

from lrkit.runs import LogRow, StepLog
from lrkit.runs.records import Preview
from lrkit.schedule import Schedule
from lrkit.training.previews import PreviewCallback
from lrkit.training.trainer import Trainer


class MetricsWriter(Protocol):
    """A destination of metrics."""

    def write_steps(self, rows: Sequence[LogRow]) -> None:
        """Write the learning rates and the losses of consecutive steps."""

    def write_test_error(self, step_index: int, test_error: float) -> None:
        """Write the test error that was measured after the step with index `step_index`."""

    def write_preview(self, preview: Preview) -> None:
        """Write the preview of a cooldown."""


class CsvWriter:
    """Writes `log.csv`. Test errors and previews are in the run's record instead."""

    def __init__(self, log: StepLog) -> None:
        self._log = log

    def write_steps(self, rows: Sequence[LogRow]) -> None:
        self._log.append_rows(rows)

    def write_test_error(self, step_index: int, test_error: float) -> None:
        pass

    def write_preview(self, preview: Preview) -> None:
        pass


class MetricsLogger:
    """Passes a run's metrics to its `writers`. Only the main process has writers."""

    def __init__(
        self,
        schedule: Schedule,
        writers: Sequence[MetricsWriter],
        on_preview: PreviewCallback | None,
    ) -> None:
        self._on_preview = on_preview
        self._schedule = schedule
        self._writers = writers

    def log_losses(self, first_step: int, losses: Sequence[float]) -> None:
        """Log the consecutive steps from the index `first_step` on, with their learning rates."""
        rows = [
            LogRow(step, self._schedule(step), loss)
            for step, loss in enumerate(losses, start=first_step)
        ]
        for writer in self._writers:
            writer.write_steps(rows)

    def log_test_error(self, step_count: int, test_error: float) -> None:
        """Log the test error after `step_count` completed steps."""
        for writer in self._writers:
            writer.write_test_error(step_count - 1, test_error)

    def log_preview(self, preview: Preview) -> None:
        """Log the preview of a cooldown, and pass it to `on_preview`."""
        for writer in self._writers:
            writer.write_preview(preview)
        if self._on_preview and self._writers:
            self._on_preview(preview)


@contextmanager
def open_metrics_logger(
    trainer: Trainer, log: StepLog, event_directory: Path | None, on_preview: PreviewCallback | None
) -> Iterator[MetricsLogger]:
    """Yield a logger from `trainer.step` on, to `log` and to TensorBoard's `event_directory`."""
    writers: list[MetricsWriter] = []
    with ExitStack() as stack:
        if trainer.strategy.context.is_main_process:
            writers.append(CsvWriter(log))
            if event_directory:
                from lrkit.training.tensorboard_writer import TensorBoardWriter

                event_writer = TensorBoardWriter(event_directory, trainer.step)
                writers.append(stack.enter_context(closing(event_writer)))
        yield MetricsLogger(trainer.setup.schedule, writers, on_preview)
