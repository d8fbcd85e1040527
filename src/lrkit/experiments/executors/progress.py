"""The combined progress of many runs."""

from collections.abc import Sequence
from pathlib import Path

from lrkit.experiments.executors.base import RunProgress
from lrkit.runs import RunDirectory
from lrkit.training.training_loop import ProgressCallback


class ProgressAggregator:
    """Reports the progress of many runs as that of one run of their combined length.

    Args:
        run_directories: The directories of all runs. Steps that they already log count as done.
        total_steps: The sum of the runs' lengths.
        callback: Receives the sum of the completed steps, `total_steps`, and the learning rate and
            the loss of the run that reported last.
    """

    def __init__(
        self, run_directories: Sequence[Path], total_steps: int, callback: ProgressCallback
    ) -> None:
        self._steps_by_directory = {path: _count_logged_steps(path) for path in run_directories}
        self._total_steps = total_steps
        self._callback = callback

    def __call__(self, progress: RunProgress) -> None:
        self._steps_by_directory[progress.output_directory] = progress.completed_steps
        completed_steps = sum(self._steps_by_directory.values())
        self._callback(completed_steps, self._total_steps, progress.lr, progress.loss)


def _count_logged_steps(run_directory: Path) -> int:
    last_row = RunDirectory(run_directory).log.read_last_row()
    return 0 if last_row is None else last_row.step + 1
