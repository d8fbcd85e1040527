"""The interface of an executor."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from lrkit.runs import RunDirectory, RunRecord
from lrkit.runs.extensions import find_result_directory
from lrkit.schedule import parse
from lrkit.training.settings import Machine, Settings

#: A run whose worker crashes this many times fails, so that a repeatable crash does not loop.
MAX_ATTEMPTS = 4
#: How long an executor waits for a run to end before it handles progress messages and signals.
WAIT_TIMEOUT_SECONDS = 0.2

type RunFinishedCallback = Callable[[Path, RunRecord], None]


class RunSpec(NamedTuple):
    """One run to perform. It is pickled to reach a worker process.

    Attributes:
        output_directory: The run's directory, as an absolute path.
        settings: The run's settings, with a bound schedule.
        extend: Whether the schedule may extend that of a run already in the directory.
        on_finish: Called with the directory and the record, in the process that trained the run.
    """

    output_directory: Path
    settings: Settings
    extend: bool = False
    on_finish: RunFinishedCallback | None = None

    def find_result_directory(self) -> RunDirectory:
        """Return the directory of the ended run, or that of its extension if that diverged."""
        return find_result_directory(
            RunDirectory(self.output_directory), str(self.settings.schedule)
        )


class RunProgress(NamedTuple):
    """The state of the run in `output_directory`, after `completed_steps` steps."""

    output_directory: Path
    completed_steps: int
    lr: float
    loss: float


type RunProgressCallback = Callable[[RunProgress], None]


class Executor(ABC):
    """Performs training runs. A subclass determines their location and concurrency.

    Args:
        machine: The device, precision and threads of the runs.
    """

    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    def run(
        self, specs: Sequence[RunSpec], on_progress: RunProgressCallback | None = None
    ) -> list[RunRecord]:
        """Perform or resume each run. One that has already ended is not repeated.

        A run that diverges is recorded as such, and the others continue.

        Args:
            specs: The runs, each with its own directory. The caller must have checked that a run
                already in a directory has the same settings and data.
            on_progress: Called in the calling thread, a few times per second for each active run.

        Returns:
            The record of each run, in the order of `specs`.

        Raises:
            StoppedError: A signal stopped the runs, which saved their checkpoints.
            InputError: A run's settings were rejected, or its worker crashed repeatedly.
        """
        pending_specs = [spec for spec in specs if not _has_run_ended(spec)]
        if pending_specs:
            self.execute_runs(pending_specs, on_progress)
        return [spec.find_result_directory().read_record() for spec in specs]

    @abstractmethod
    def execute_runs(
        self, specs: Sequence[RunSpec], on_progress: RunProgressCallback | None
    ) -> None:
        """Pass each of at least one spec to `RunWorker.execute_run`, and wait for all to end."""


def _has_run_ended(spec: RunSpec) -> bool:
    """Return whether the directory contains a finished or diverged run of the spec's schedule."""
    directory = RunDirectory(spec.output_directory)
    if spec.settings.schedule is None or not directory.record_path.exists():
        return False
    record = directory.read_record()
    is_same_schedule = parse(record["schedule"]) == parse(spec.settings.schedule)
    return is_same_schedule and record["status"] != "running"
