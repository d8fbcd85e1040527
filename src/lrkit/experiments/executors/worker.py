"""The part of an executor that runs in the training process."""

import warnings
from contextlib import suppress
from functools import lru_cache

from lrkit.data import load_dataset
from lrkit.errors import DivergedError, ScheduleWarning
from lrkit.experiments.executors.base import RunProgress, RunProgressCallback, RunSpec
from lrkit.training.run import train_from_setup
from lrkit.training.settings import Machine
from lrkit.training.setup import build_training_setup


class RunWorker:
    """Performs runs one after another, and caches the last dataset for the next run.

    A worker does not detect a change to the data on disk, so it must not be reused in a later call
    of `Executor.run`.

    Args:
        machine: The device, precision and threads of the runs.
        on_progress: Receives the progress of the active run.
    """

    def __init__(self, machine: Machine, on_progress: RunProgressCallback | None) -> None:
        self._machine = machine
        self._on_progress = on_progress
        self._load_dataset = lru_cache(maxsize=1)(load_dataset)

    def execute_run(self, spec: RunSpec) -> None:
        """Perform or resume one run, and call its `on_finish`, also if the run diverged."""

        def report_progress(completed_steps: int, _total: int, lr: float, loss: float) -> None:
            if self._on_progress:
                self._on_progress(RunProgress(spec.output_directory, completed_steps, lr, loss))

        # The caller reports a schedule's findings once, and not again for every seed.
        with warnings.catch_warnings(action="ignore", category=ScheduleWarning):
            setup = build_training_setup(
                spec.settings, self._machine, load_dataset=self._load_dataset
            )
            with suppress(DivergedError):  # the record has the status "diverged"
                train_from_setup(
                    spec.output_directory,
                    setup,
                    self._machine,
                    extend=spec.extend,
                    progress=report_progress,
                )
        if spec.on_finish:
            directory = spec.find_result_directory()
            spec.on_finish(directory.path, directory.read_record())
