"""The executor that needs no other process."""

from collections.abc import Sequence
from typing import override

from lrkit.experiments.executors.base import Executor, RunProgressCallback, RunSpec
from lrkit.experiments.executors.worker import RunWorker


class InProcessExecutor(Executor):
    """Performs the runs one after another in the calling process."""

    @override
    def execute_runs(
        self, specs: Sequence[RunSpec], on_progress: RunProgressCallback | None
    ) -> None:
        worker = RunWorker(self.machine, on_progress)
        for spec in specs:
            worker.execute_run(spec)
