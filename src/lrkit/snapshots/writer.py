"""Writing one run's weights to a snapshot directory, for every framework."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from lrkit.checkpoints.background import PendingPath, start_thread, start_write
from lrkit.checkpoints.checksum import create_tensor_hasher
from lrkit.checkpoints.formats.snapshot import (
    FROZEN_DIRECTORY_NAME,
    FROZEN_FILES_KEY,
    NON_FINITE_DIRECTORY_NAME,
)
from lrkit.checkpoints.formats.snapshot_directory import (
    KIND_KEY,
    RUN_KEY,
    SnapshotFile,
    SnapshotKind,
    get_snapshot_path,
    scan_directory,
    select_run_files,
)
from lrkit.checkpoints.host_tensor import HostTensor, has_non_finite
from lrkit.errors import emit_warning
from lrkit.snapshots.files import archive_snapshot, delete_temporary_files, write_snapshot
from lrkit.snapshots.frozen import FrozenTensorStore

#: Writing less than this takes a few hundredths of a second, so a thread would gain nothing.
MIN_BACKGROUND_BYTES = 64 * 2**20
#: More threads than this are limited by the memory's bandwidth.
_CHECKSUM_THREAD_COUNT = 4
#: Each tensor in the staging buffer starts at a cache line.
_ALIGNMENT_BYTES = 64

#: Unlike a mask or the bounds of a quantization observer, these buffers are finite by design.
_STATISTICS_NAME_PATTERN = re.compile(r"(running|moving)_(mean|var)")


@dataclass(frozen=True)
class ModelWeights:
    """The contents of a snapshot, as a framework provides them.

    Attributes:
        tensors: The tensors. They are iterated once, and only by the process that writes.
        metadata: Additional entries for the file's metadata.
    """

    tensors: Iterable[HostTensor]
    metadata: Mapping[str, str] = field(default_factory=dict)


class WriteRequest(NamedTuple):
    """A file to write.

    Attributes:
        step: The step in the file's name.
        kind: The reason for which it is saved.
        metadata: Additional entries for the file's metadata.
        ends_run: Whether the run has reached its planned end, which supersedes all stale files.
        may_defer: Whether the file may be written in the background.
    """

    step: int
    kind: SnapshotKind
    metadata: Mapping[str, str]
    ends_run: bool
    may_defer: bool


class _NonFiniteError(Exception):
    """Cancels the write of weights that turn out to be non-finite."""


@dataclass
class _StagedWeights:
    """The tensors that a write must store, and what is known about all tensors so far."""

    metadata: dict[str, str]
    tensors: list[HostTensor] = field(default_factory=list)
    new_frozen_tensors: list[HostTensor] = field(default_factory=list)
    frozen_file_ids: dict[str, str] = field(default_factory=dict)
    checksums: dict[str, str] = field(default_factory=dict)
    non_finite_names: list[str] = field(default_factory=list)

    def inspect_stored_tensors(self) -> None:
        """Inspect `tensors`. The frozen ones were inspected when they were staged."""
        for tensor in self.tensors:
            self.inspect_tensor(tensor)

    def inspect_tensor(self, tensor: HostTensor) -> None:
        """Compute the checksum and check the values, in one pass over the memory."""
        hasher = create_tensor_hasher(tensor.dtype, tensor.shape)
        allow_infinity = _allows_infinity(tensor)
        is_finite = True
        for chunk in tensor.iterate_chunks():
            hasher.update(chunk.data)
            if has_non_finite(chunk, tensor.dtype, allow_infinity=allow_infinity):
                is_finite = False
        self.checksums[tensor.name] = hasher.hexdigest()
        if not is_finite:
            self.non_finite_names.append(tensor.name)


class SnapshotWriter(Protocol):
    """The part of `RunWriter` that a snapshot store uses."""

    stale_files: list[SnapshotFile]

    def list_files(self) -> list[SnapshotFile]: ...

    def archive_stale_files(self, max_step: int | None) -> None: ...

    def write_weights(self, weights: ModelWeights, request: WriteRequest) -> Path | None: ...


class RunWriter:
    """The files of one run in a directory that may also have those of earlier runs.

    No method may be called while a background write to `directory` is running.

    Args:
        directory: The snapshot directory.
        start_step: The number of steps that the run had completed when it started or resumed.
        keep: The number of latest snapshots to retain besides the last cycle's, or None for all.

    Attributes:
        stale_files: The files that do not belong to the run, and are not archived yet.
    """

    def __init__(self, directory: Path, start_step: int, keep: int | None) -> None:
        self._directory = directory
        self._keep = keep
        self._frozen_store = FrozenTensorStore(directory)
        # It is reused, because copying to new memory takes longer than writing the file.
        self._staging_buffer = np.empty(0, np.uint8)
        files = scan_directory(directory)
        inherited_files = _select_inherited_files(files, start_step)
        self.stale_files = [file for file in files if file not in inherited_files]
        self._run = max((file.run or 0 for file in files), default=0) + bool(self.stale_files)
        delete_temporary_files(directory)
        delete_temporary_files(directory / FROZEN_DIRECTORY_NAME)

    def list_files(self) -> list[SnapshotFile]:
        """Return the files of the run, in the order of steps."""
        stale_paths = {file.path for file in self.stale_files}
        return [file for file in scan_directory(self._directory) if file.path not in stale_paths]

    def archive_stale_files(self, max_step: int | None) -> None:
        """Archive the stale files up to `max_step`, or all of them if it is None."""
        for file in list(self.stale_files):
            if max_step is None or file.step <= max_step:
                archive_snapshot(file.path)
                self.stale_files.remove(file)

    def write_weights(self, weights: ModelWeights, request: WriteRequest) -> Path | None:
        """Write a snapshot or the final weights.

        Returns:
            The path of the file, or None if the weights are known to be non-finite.
        """
        commit_weights, is_deferred = self.prepare_write(weights, request)
        if not is_deferred:
            return commit_weights()
        start_write(self._directory, commit_weights)
        return PendingPath(get_snapshot_path(self._directory, request.step, request.kind))

    def prepare_write(
        self, weights: ModelWeights, request: WriteRequest
    ) -> tuple[Callable[[], Path | None], bool]:
        """Return the function that completes a write, and whether to run it in the background."""
        staged_weights = self._stage_weights(weights, request)
        unwritten_tensors = [*staged_weights.tensors, *staged_weights.new_frozen_tensors]
        byte_count = sum(len(tensor.data) for tensor in unwritten_tensors)
        is_deferred = request.may_defer and byte_count >= MIN_BACKGROUND_BYTES
        if is_deferred:
            self._copy_shared_tensors([staged_weights.tensors, staged_weights.new_frozen_tensors])
        else:
            self._staging_buffer = np.empty(0, np.uint8)
        inspection = start_thread(staged_weights.inspect_stored_tensors)  # runs beside the write
        return partial(self._commit_weights, staged_weights, request, inspection), is_deferred

    def _copy_shared_tensors(self, tensor_lists: list[list[HostTensor]]) -> None:
        """Replace each tensor that the model may modify with a copy in the staging buffer."""
        byte_count = sum(
            _align(len(tensor.data))
            for tensors in tensor_lists
            for tensor in tensors
            if tensor.is_shared
        )
        if len(self._staging_buffer) != byte_count:
            self._staging_buffer = np.empty(byte_count, np.uint8)
        offset = 0
        for tensors in tensor_lists:
            for index, tensor in enumerate(tensors):
                if tensor.is_shared:
                    data = self._staging_buffer[offset : offset + len(tensor.data)]
                    data[:] = tensor.data
                    tensors[index] = replace(tensor, data=data, is_shared=False)
                    offset += _align(len(data))

    def _stage_weights(self, weights: ModelWeights, request: WriteRequest) -> _StagedWeights:
        """Select the tensors to write. A frozen one may have changed, so its checksum decides."""
        staged_weights = _StagedWeights(
            {
                **weights.metadata,
                **request.metadata,
                "step": str(request.step),
                RUN_KEY: str(self._run),
                KIND_KEY: request.kind,
            }
        )
        with ThreadPoolExecutor(_CHECKSUM_THREAD_COUNT) as executor:
            # Only one batch of the frozen tensors is in host memory at a time.
            for batch in batched(weights.tensors, _CHECKSUM_THREAD_COUNT):
                frozen_tensors = [tensor for tensor in batch if tensor.role == "frozen"]
                staged_weights.tensors += [tensor for tensor in batch if tensor.role != "frozen"]
                list(executor.map(staged_weights.inspect_tensor, frozen_tensors))
                for tensor in frozen_tensors:
                    checksum = staged_weights.checksums[tensor.name]
                    file_id = self._frozen_store.find_file_id(tensor.name, checksum)
                    if file_id is None:
                        staged_weights.new_frozen_tensors.append(tensor)
                    else:
                        staged_weights.frozen_file_ids[tensor.name] = file_id
        return staged_weights

    def _commit_weights(
        self, weights: _StagedWeights, request: WriteRequest, inspection: Future[None]
    ) -> Path | None:
        path = get_snapshot_path(self._directory, request.step, request.kind)
        # The run's own file at this step is an earlier estimate of its last snapshot.
        is_stale = any(file.path == path for file in self.stale_files)

        def get_finite_checksums() -> Mapping[str, str]:
            inspection.result()
            if weights.non_finite_names:
                raise _NonFiniteError
            return weights.checksums

        try:
            self._write_files(path, weights, get_finite_checksums, should_archive=is_stale)
        except _NonFiniteError:
            self._write_non_finite_weights(weights, request)
            return None
        finally:
            inspection.exception()  # it must not outlive the memory that it reads
        self.stale_files = [file for file in self.stale_files if file.path != path]
        self.archive_stale_files(None if request.ends_run else request.step)
        earlier_files = [
            file for file in self.list_files() if file.step <= request.step and file.path != path
        ]
        for file in earlier_files:
            if file.kind == "final":
                archive_snapshot(file.path)
        if self._keep is not None and request.kind != "final":
            expired_paths = _select_expired_paths(earlier_files, request.kind, self._keep)
            self._frozen_store.delete_snapshots(expired_paths, path)
        return path

    def _write_non_finite_weights(self, weights: _StagedWeights, request: WriteRequest) -> None:
        directory = self._directory / NON_FINITE_DIRECTORY_NAME
        path = get_snapshot_path(directory, request.step, request.kind)
        self._write_files(path, weights, lambda: weights.checksums, should_archive=False)
        if self._keep is not None:
            earlier_paths = [file.path for file in scan_directory(directory) if file.path != path]
            self._frozen_store.delete_snapshots(earlier_paths, path)
        emit_warning(
            f"Step {request.step} has no snapshot, because the tensor "
            f"{min(weights.non_finite_names)} is non-finite. The earlier snapshots are unchanged, "
            f"and the weights are in {path}."
        )

    def _write_files(
        self,
        path: Path,
        weights: _StagedWeights,
        get_checksums: Callable[[], Mapping[str, str]],
        *,
        should_archive: bool,
    ) -> None:
        file_ids = dict(weights.frozen_file_ids)
        if weights.new_frozen_tensors:
            names = [tensor.name for tensor in weights.new_frozen_tensors]
            checksums = {name: weights.checksums[name] for name in names}
            file_id = self._frozen_store.write_tensors(weights.new_frozen_tensors, checksums)
            file_ids.update(dict.fromkeys(names, file_id))
        metadata = {**weights.metadata, FROZEN_FILES_KEY: json.dumps(file_ids, sort_keys=True)}
        write_snapshot(
            path, weights.tensors, metadata, get_checksums, should_archive=should_archive
        )


def is_finite_tensor(tensor: HostTensor) -> bool:
    """Return whether `tensor` has no NaN, and no infinity unless it may be a mask."""
    return not has_non_finite(tensor.data, tensor.dtype, allow_infinity=_allows_infinity(tensor))


def _align(byte_count: int) -> int:
    return byte_count + -byte_count % _ALIGNMENT_BYTES


def _allows_infinity(tensor: HostTensor) -> bool:
    return tensor.role != "trainable" and not _STATISTICS_NAME_PATTERN.search(tensor.name)


def _select_expired_paths(
    earlier_files: list[SnapshotFile], new_kind: SnapshotKind, keep: int
) -> list[Path]:
    """Return the snapshots beyond `keep`, except the last completed cycle's: the incumbent."""
    snapshots = [file for file in earlier_files if file.kind != "final"]
    cycle_snapshots = [file for file in snapshots if file.kind == "cycle"]
    incumbents = [] if new_kind == "cycle" else cycle_snapshots[-1:]
    expired_count = max(len(snapshots) + 1 - keep, 0)
    return [file.path for file in snapshots[:expired_count] if file not in incumbents]


def _select_inherited_files(files: list[SnapshotFile], start_step: int) -> list[SnapshotFile]:
    """Return the files that precede a run which starts or resumes at `start_step`.

    A run archives each stale file that it passes, so the last file before `start_step` is from the
    run that is being resumed. One at `start_step` itself may not have been passed yet.
    """
    latest_run_files = select_run_files(files)
    past_files = [
        file
        for file in files
        if file.step < start_step or (file.step == start_step and file in latest_run_files)
    ]
    resumed_run = next((file.run for file in reversed(past_files) if file.run is not None), 0)
    return select_run_files(file for file in past_files if (file.run or 0) <= resumed_run)
