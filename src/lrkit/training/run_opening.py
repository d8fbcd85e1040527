"""Preparing a run directory for a new, resumed or extended run. Only the main process does it."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from lrkit.runs import RunDirectory, RunRecord, extensions, write_record
from lrkit.runs.directory import compute_file_checksum
from lrkit.schedule import parse
from lrkit.snapshots import Snapshots
from lrkit.snapshots.store import DEFAULT_MEMBER_COUNT
from lrkit.snapshots.weights import check_weights_match, read_weights
from lrkit.training import resume
from lrkit.training.checkpoint_file import Checkpoint, read_checkpoint
from lrkit.training.optimizers import AIRBENCH_MUON
from lrkit.training.setup import TrainingSetup
from lrkit.training.stored_weights import list_cycle_steps


class OpenedRun(NamedTuple):
    """Where and from which state a run continues.

    Attributes:
        directory: The directory to write: that of the run, or that of its pending extension.
        record: The record in that directory. Unless its status is "running", nothing is to be done.
        checkpoint: The state to continue from, or None to start at step 0.
        is_extension: Whether `directory` is that of an extension.
    """

    directory: RunDirectory
    record: RunRecord
    checkpoint: Checkpoint | None
    is_extension: bool = False


def open_stored_run(
    directory: RunDirectory,
    setup: TrainingSetup,
    record: RunRecord,
    *,
    extend: bool,
    verify_task: bool,
) -> OpenedRun:
    """Check that the requested run continues the stored one, and prepare to train it.

    A run that has ended with the requested schedule is left unchanged.

    Args:
        directory: The locked directory, which has a record.
        setup: The requested run.
        record: The new record of `setup`.
        extend: Whether the schedule may differ from the stored one.
        verify_task: Whether a user's task must be the one with which the run started.

    Raises:
        InputError: The stored run is another one, or one of its files is damaged.
    """
    extensions.finalize_extension(directory)
    stored_record = directory.read_record()
    if resume.uses_airbench_muon(stored_record) and setup.settings.optimizer == "muon":
        record = record.copy()
        record["optimizer"] = replace(setup, optimizer_name=AIRBENCH_MUON).describe_optimizer()
    resume.check_same_run(directory, stored_record, record, verify_task)
    if directory.scaling_path.exists():
        directory.verify_file(directory.scaling_path, stored_record)

    stored_schedule = parse(stored_record["schedule"])
    is_extension = stored_schedule != setup.schedule
    if stored_record["status"] != "running" and not is_extension:
        directory.verify_file(directory.log.path, stored_record)
        _verify_weights(setup, _list_result_paths(directory, stored_record))
        if setup.scaling and not directory.scaling_path.exists():
            setup.scaling.write_file(directory.scaling_path)
        return OpenedRun(directory, stored_record, None)

    checkpoint = read_checkpoint(directory)
    if is_extension:
        completed_steps = checkpoint["step"] if checkpoint else None
        resume.check_extension(directory, stored_schedule, setup.schedule, completed_steps, extend)
    if checkpoint is None:
        return start_run(directory, setup, record)
    resume.check_same_architecture(directory, checkpoint, setup.task.model)
    _verify_weights(setup, _list_inherited_paths(directory, setup, checkpoint))
    if is_extension:
        return _open_extension(directory, setup, record, checkpoint)
    log_text = _read_completed_rows(directory, checkpoint)
    extensions.abandon_extension(directory)  # it no longer continues this run's checkpoint
    return _write_run_files(OpenedRun(directory, record, checkpoint), setup, log_text)


def start_run(directory: RunDirectory, setup: TrainingSetup, record: RunRecord) -> OpenedRun:
    """Write the files of a run that has no completed step into the locked `directory`."""
    write_record(directory.record_path, record)  # first, as it marks the directory as a run's
    extensions.abandon_extension(directory)
    return _write_run_files(OpenedRun(directory, record, None), setup, log_text=None)


def _open_extension(
    directory: RunDirectory, setup: TrainingSetup, record: RunRecord, checkpoint: Checkpoint
) -> OpenedRun:
    """Resume the pending extension if the schedule continues it, or else stage a new one."""
    pending = extensions.get_pending_directory(directory)
    pending_checkpoint = read_checkpoint(pending) if pending.record_path.exists() else None
    if pending_checkpoint and resume.is_continuation(
        parse(pending.read_record()["schedule"]), setup.schedule, pending_checkpoint["step"]
    ):
        checkpoint = pending_checkpoint
        log_text = _read_completed_rows(pending, checkpoint)
    else:
        log_text = _read_completed_rows(directory, checkpoint)
        extensions.stage_extension(directory)
    return _write_run_files(
        OpenedRun(pending, record, checkpoint, is_extension=True), setup, log_text
    )


def _read_completed_rows(directory: RunDirectory, checkpoint: Checkpoint) -> bytes:
    return directory.log.read_verified_rows(checkpoint["step"], checkpoint["log_checksum"])


def _write_run_files(run: OpenedRun, setup: TrainingSetup, log_text: bytes | None) -> OpenedRun:
    directory = run.directory
    record = run.record.copy()
    if setup.scaling:
        setup.scaling.write_file(directory.scaling_path)
        checksum = compute_file_checksum(directory.scaling_path)
        record["checksums"] = {directory.scaling_path.name: checksum}
    directory.snapshot_directory.mkdir(exist_ok=True)
    directory.log.replace_contents(log_text)
    write_record(directory.record_path, record)
    return run._replace(record=record)


def _list_result_paths(directory: RunDirectory, record: RunRecord) -> set[Path]:
    """Return the files of the ensemble and of the final weights of a run that has ended."""
    steps = list_cycle_steps(directory, record)[-DEFAULT_MEMBER_COUNT:]
    paths = set(map(Snapshots(directory.snapshot_directory).path, steps))
    final_path = record["results"] and record["results"].get("final_path")
    return paths | {directory.path.absolute() / final_path} if final_path else paths


def _list_inherited_paths(
    directory: RunDirectory, setup: TrainingSetup, checkpoint: Checkpoint
) -> set[Path]:
    """Return the last stored snapshots, and the earlier ones that the run's ensemble requires."""
    snapshots = Snapshots(directory.snapshot_directory)
    required_steps = [
        step
        for step in setup.cycle_ends[-DEFAULT_MEMBER_COUNT:]
        if step in checkpoint["snapshots"] and step < checkpoint["step"]
    ]
    return set(map(snapshots.path, [*required_steps, *snapshots.steps[-DEFAULT_MEMBER_COUNT:]]))


def _verify_weights(setup: TrainingSetup, paths: set[Path]) -> None:
    """Read every tensor, so that a damaged file is refused before training and not after it."""
    for path in sorted(paths):
        check_weights_match(setup.task.model, path)
        for _ in read_weights(path):
            pass
