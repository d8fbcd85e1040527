"""One run, from its start or its checkpoint to its results."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from lrkit.errors import DivergedError, emit_warning
from lrkit.runs import (
    RUN_RECORD_NAME,
    RunDirectory,
    RunRecord,
    RunResults,
    SetupRecord,
    extensions,
    lock_run_directory,
    write_record,
)
from lrkit.runs.directory import compute_file_checksum
from lrkit.training import resume
from lrkit.training.checkpointing import CheckpointManager
from lrkit.training.evaluation import get_evaluation_steps
from lrkit.training.metrics_logging import open_metrics_logger
from lrkit.training.optimizers import AIRBENCH_MUON
from lrkit.training.previews import PreviewCallback, count_preview_batches, list_saving_steps
from lrkit.training.results import compute_results
from lrkit.training.run_opening import OpenedRun, open_stored_run, start_run
from lrkit.training.settings import Machine, Settings
from lrkit.training.setup import TrainingSetup, build_training_setup
from lrkit.training.strategy import activate_strategy
from lrkit.training.trainer import Trainer
from lrkit.training.training_loop import ProgressCallback, TrainingLoop

#: A function of the record of a run or a comparison that is about to train.
type SetupCallback = Callable[[SetupRecord], None]


def train(
    out: str | Path,
    settings: Settings | None = None,
    machine: Machine | None = None,
    *,
    extend: bool = False,
    progress: ProgressCallback | None = None,
    on_setup: SetupCallback | None = None,
    on_preview: PreviewCallback | None = None,
) -> RunRecord:
    """Train a model into the directory `out`, or resume the run that it contains.

    Under `torchrun`, every rank calls it and only rank 0 writes.

    Args:
        out: A directory that is new, is empty or contains a run with the same settings.
        settings: The data, the model and the schedule. By default, SGDR on MNIST-1D.
        machine: The device and other options that do not define the run.
        extend: Continue the stored run with a longer schedule that matches its completed steps.
            The stored run is unchanged until the extension has finished.
        progress: Called a few times per second with the completed steps, the total steps, the
            learning rate and the loss.
        on_setup: Called once before training, with the record that describes the data.
        on_preview: Called with each preview of a cooldown, if `machine` requests them.

    Returns:
        The contents of `run.json`, as a dictionary. Its `results` has the test errors.

    Raises:
        InputError: An argument is invalid, or `out` contains other files or a different run.
        DivergedError: The loss diverged. The directory keeps the log and the earlier snapshots.
        StoppedError: The run saved a checkpoint and stopped, after SIGINT or SIGTERM.
    """
    machine = machine or Machine()
    setup = build_training_setup(settings or Settings(), machine)
    return train_from_setup(
        out,
        setup,
        machine,
        extend=extend,
        progress=progress,
        on_setup=on_setup,
        on_preview=on_preview,
    )


def train_from_setup(
    out: str | Path,
    setup: TrainingSetup,
    machine: Machine,
    *,
    extend: bool = False,
    progress: ProgressCallback | None = None,
    on_setup: SetupCallback | None = None,
    on_preview: PreviewCallback | None = None,
) -> RunRecord:
    """Run `train` with a new `setup` that was built for `machine`."""
    directory = RunDirectory(out)
    saving_steps = list_saving_steps(setup, machine)
    requested_record = resume.create_run_record(setup)

    def open_run() -> OpenedRun:
        lock = lock_run_directory(directory.path, RUN_RECORD_NAME, RunRecord)
        if lock_stack.enter_context(lock) is None:
            return start_run(directory, setup, requested_record)
        return open_stored_run(
            directory, setup, requested_record, extend=extend, verify_task=machine.verify_task
        )

    with activate_strategy(setup.device_config.device) as strategy, ExitStack() as lock_stack:
        run = strategy.run_on_main_process(open_run)
        record = run.record
        if on_setup and strategy.context.is_main_process:
            on_setup(record)
        if resume.uses_airbench_muon(record):
            setup = replace(setup, optimizer_name=AIRBENCH_MUON)
        if record["status"] == "running":
            # No local may refer to the trainer, which must be freed before the process group.
            # Otherwise DDP's destructor waits for gloo's threads while they wait for the GIL.
            with setup.device_config.activate():
                results = _train_to_end(
                    Trainer(setup, strategy, count_preview_batches(setup, machine)),
                    run,
                    machine,
                    saving_steps,
                    event_directory=directory.tensorboard_directory
                    if machine.tensorboard
                    else None,
                    progress=progress,
                    on_preview=on_preview,
                )
            # Every rank returns the timing of rank 0.
            record = strategy.run_on_main_process(lambda: _end_run(directory, run, results))
        elif record["results"]:
            _warn_on_ignored_options(record["results"], setup, machine, saving_steps)
    if record["status"] == "diverged":
        raise _create_diverged_error(directory, record)
    return record


def _train_to_end(
    trainer: Trainer,
    run: OpenedRun,
    machine: Machine,
    saving_steps: list[int],
    *,
    event_directory: Path | None,
    progress: ProgressCallback | None,
    on_preview: PreviewCallback | None,
) -> RunResults:
    """Train from the checkpoint of `run` until the schedule ends or the run diverges."""
    checkpoint_manager = CheckpointManager(trainer, run.directory, machine)
    checkpoint_manager.start_run(run.checkpoint)
    evaluation_steps = get_evaluation_steps(trainer.setup, machine.score_every)
    preview_last = machine.preview_last if machine.preview else None
    with open_metrics_logger(trainer, run.directory.log, event_directory, on_preview) as logger:
        training_loop = TrainingLoop(trainer, checkpoint_manager, logger, progress, preview_last)
        diverged_step = training_loop.train_to_end(set(evaluation_steps), set(saving_steps))
    results = compute_results(trainer, checkpoint_manager, diverged_step)
    if run.is_extension and _has_non_finite_final_loss(results):
        return compute_results(trainer, checkpoint_manager, diverged_step=trainer.step - 1)
    return results


def _has_non_finite_final_loss(results: RunResults) -> bool:
    """Return whether the final weights have a non-finite test loss, unlike earlier ones."""
    final = results.get("final")
    had_finite_loss = any(
        evaluation["test_loss"] is not None for evaluation in results["incumbent"]
    )
    return final is not None and final["test_loss"] is None and had_finite_loss


def _end_run(directory: RunDirectory, run: OpenedRun, results: RunResults) -> RunRecord:
    """Write and return the final record, and commit or abandon an extension of `directory`."""
    log = run.directory.log
    log.sync_to_disk()
    record = run.record.copy()
    record["status"] = "finished" if results["diverged_at"] is None else "diverged"
    record["results"] = results
    log_checksum = {log.path.name: compute_file_checksum(log.path)}
    record["checksums"] = record.get("checksums", {}) | log_checksum
    write_record(run.directory.record_path, record)
    extensions.finalize_extension(directory)
    return record


def _warn_on_ignored_options(
    results: RunResults, setup: TrainingSetup, machine: Machine, saving_steps: list[int]
) -> None:
    """Warn if a run that has ended has none of the snapshots or previews that are requested."""
    requests_snapshots = bool(set(saving_steps) - {*setup.cycle_ends, setup.steps})
    lacks_snapshots = requests_snapshots and not results.get("interval_snapshots")
    if lacks_snapshots or (machine.preview and not results.get("previews")):
        emit_warning(
            "The run has already ended, so `snapshot_every` and `preview` have no effect. Choose "
            "another `out`, or extend the run."
        )


def _create_diverged_error(directory: RunDirectory, record: RunRecord) -> DivergedError:
    assert record["results"] is not None
    step = record["results"]["diverged_at"]
    result_path = extensions.find_result_directory(directory, record["schedule"]).path
    if result_path == directory.path:
        message = (
            f"The run diverged at step {step}. Its log and earlier snapshots are kept in "
            f"{result_path}. With a new `out`, lower the peak or add a warmup."
        )
    else:
        message = (
            f"The extension diverged at step {step}, and its log is in {result_path}. The run in "
            f"{directory.path} is unchanged, and can be extended with lower learning rates."
        )
    return DivergedError(message, record)
