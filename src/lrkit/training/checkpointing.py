"""Saving and restoring a run's checkpoint, and saving its snapshots."""

import time
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from lrkit.runs import Evaluation, RunDirectory
from lrkit.runs.directory import compute_file_checksum
from lrkit.runs.records import Preview
from lrkit.snapshots import Snapshots
from lrkit.snapshots.store import FixedScheduleSource
from lrkit.training.checkpoint_file import Checkpoint, write_checkpoint
from lrkit.training.settings import Machine
from lrkit.training.strategy import TrainingState
from lrkit.training.trainer import Trainer


@dataclass
class RunHistory:
    """The measurements from which a run's results are computed.

    Attributes:
        seconds: The wall time spent in training steps.
        evaluations: The incumbent's metrics: the latest weights in the first cycle, then snapshots.
        snapshot_steps: The ends of the completed cycles.
        previews: The previews of a cooldown.
    """

    seconds: float = 0.0
    evaluations: list[Evaluation] = field(default_factory=list)
    snapshot_steps: list[int] = field(default_factory=list)
    previews: list[Preview] = field(default_factory=list)


class CheckpointManager:
    """Stores the state of a `Trainer` in a run directory. Every rank must call every method.

    Args:
        trainer: The trainer to save and restore.
        directory: The locked directory of the run.
        machine: Its `checkpoint_every` and `snapshot_every` are the intervals.

    Attributes:
        history: The measurements so far, which are saved and restored with the trainer.
    """

    def __init__(self, trainer: Trainer, directory: RunDirectory, machine: Machine) -> None:
        self._trainer = trainer
        self._strategy = trainer.strategy
        self._directory = directory
        self._interval_seconds = machine.checkpoint_every
        self._snapshot_interval = machine.snapshot_every
        self._last_save_time = time.monotonic()
        self.history = RunHistory()

    def start_run(self, checkpoint: Checkpoint | None) -> None:
        """Continue from `checkpoint`, if any, and save its snapshot if that is missing."""
        trainer = self._trainer
        if checkpoint:
            self._restore_checkpoint(checkpoint)
        source = FixedScheduleSource(trainer.setup.schedule)
        self._strategy.run_with_full_model(
            lambda: self.snapshots.follow(source, trainer.model, trainer.step)
        )

    def is_checkpoint_due(self) -> bool:
        """Return whether `checkpoint_every` seconds have passed since the last checkpoint."""
        elapsed_seconds = time.monotonic() - self._last_save_time
        return self._strategy.is_true_on_any_rank(elapsed_seconds >= self._interval_seconds)

    def save_checkpoint(self) -> None:
        """Replace the checkpoint with the current state."""
        state = self._strategy.gather_state(self._trainer.model, self._trainer.optimizer)
        self._strategy.run_on_main_process(lambda: self._write_checkpoint(state))
        self._last_save_time = time.monotonic()

    def save_weights(self) -> None:
        """Save a checkpoint, and then the snapshot or the final weights that are due.

        In this order, a run that is killed in between never writes a snapshot twice.
        """
        if self._trainer.step in self._trainer.setup.cycle_ends:
            self.history.snapshot_steps.append(self._trainer.step)
        self.save_checkpoint()
        self._strategy.run_with_full_model(self._write_snapshot)

    def get_snapshot_paths(self) -> list[Path]:
        """Return the file of every completed cycle."""
        snapshots = Snapshots(self._directory.snapshot_directory)
        return [snapshots.path(step) for step in self.history.snapshot_steps]

    def list_interval_steps(self) -> list[int]:
        """Return the steps of the snapshots that do not end a cycle."""
        saved_steps = self._strategy.run_on_main_process(lambda: self.snapshots.steps)
        return [step for step in saved_steps if step not in self.history.snapshot_steps]

    def get_final_path(self) -> Path:
        """Return the file of the weights after the last step, relative to the run's directory."""
        path = self._strategy.run_on_main_process(lambda: self.snapshots.saved(self._trainer.step))
        return path.relative_to(self._directory.path.absolute())

    @cached_property
    def snapshots(self) -> Snapshots:
        """The run's store. It creates the directory, so only the ranks that write may use it."""
        schedule = self._trainer.setup.schedule
        return Snapshots(
            self._directory.snapshot_directory, schedule, every=self._snapshot_interval
        )

    def _restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        trainer = self._trainer
        self._strategy.load_state(trainer.model, trainer.optimizer, checkpoint)
        trainer.seek(checkpoint["step"])
        # In an extended run, the former end of the run may no longer end a cycle.
        cycle_ends = trainer.setup.cycle_ends
        snapshot_steps = [step for step in checkpoint["snapshots"] if step in cycle_ends]
        self.history = RunHistory(
            checkpoint["seconds"], checkpoint["scores"], snapshot_steps, checkpoint["previews"]
        )

    def _write_checkpoint(self, state: TrainingState) -> None:
        self.snapshots.wait_for_write()  # a run cannot save an earlier snapshot after resuming
        log = self._directory.log
        log.sync_to_disk()  # resuming requires a row for every step before the checkpoint
        checkpoint = Checkpoint(
            step=self._trainer.step,
            model=state["model"],
            optimizer=state["optimizer"],
            seconds=self.history.seconds,
            scores=self.history.evaluations,
            snapshots=self.history.snapshot_steps,
            previews=self.history.previews,
            log_checksum=compute_file_checksum(log.path),
        )
        write_checkpoint(self._directory, checkpoint)

    def _write_snapshot(self) -> None:
        self.snapshots.advance_to_step(self._trainer.model, self._trainer.step)
