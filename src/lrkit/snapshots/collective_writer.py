"""A `RunWriter` that every rank calls, so that all get the same result or the same error."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from lrkit.checkpoints.background import PendingPath, start_write
from lrkit.checkpoints.formats.snapshot_directory import SnapshotFile, get_snapshot_path
from lrkit.snapshots.writer import ModelWeights, RunWriter, WriteRequest
from lrkit.torch.sharding.collectives import get_background_group, run_on_rank_zero


class CollectiveRunWriter:
    """Rank 0 writes the files, and broadcasts each outcome. The arguments are `RunWriter`'s.

    During a background write, every rank has a thread that waits for the outcome.

    Attributes:
        stale_files: Those of rank 0's writer.
    """

    _writer: RunWriter  # only on rank 0

    def __init__(self, directory: Path, start_step: int, keep: int | None) -> None:
        self._directory = directory
        self.stale_files: list[SnapshotFile] = []

        def create_writer() -> None:
            self._writer = RunWriter(directory, start_step, keep)

        self._run_on_writer(create_writer)

    def list_files(self) -> list[SnapshotFile]:
        """Return the files of the run, in the order of steps."""
        return self._run_on_writer(lambda: self._writer.list_files())

    def archive_stale_files(self, max_step: int | None) -> None:
        """Archive the stale files up to `max_step`, or all of them if it is None."""
        self._run_on_writer(lambda: self._writer.archive_stale_files(max_step))

    def write_weights(self, weights: ModelWeights, request: WriteRequest) -> Path | None:
        """Write the weights that rank 0 passes. See `RunWriter.write_weights`."""
        commit_functions: list[Callable[[], Path | None]] = []

        def prepare_write() -> bool:
            commit_weights, is_deferred = self._writer.prepare_write(weights, request)
            commit_functions.append(commit_weights)
            return is_deferred

        def commit_on_writer(group: Any = None) -> Path | None:
            return self._run_on_writer(lambda: commit_functions.pop()(), group)

        if not self._run_on_writer(prepare_write):
            return commit_on_writer()
        background_group = get_background_group()
        start_write(self._directory, lambda: commit_on_writer(background_group))
        return PendingPath(get_snapshot_path(self._directory, request.step, request.kind))

    def _run_on_writer[ResultT](
        self, function: Callable[[], ResultT], group: Any = None
    ) -> ResultT:
        result, self.stale_files = run_on_rank_zero(
            lambda: (function(), list(self._writer.stale_files)), group
        )
        return result
