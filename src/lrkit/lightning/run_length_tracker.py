"""The run length of one scheduler: from the trainer's settings, or else from its own steps."""

import math
from typing import Any

from lightning.pytorch.callbacks import StochasticWeightAveraging

from lrkit.lightning.run_length import (
    LONG_RUN_LENGTH,
    NO_LIMIT,
    RunBounds,
    compute_run_length,
    create_run_length,
    get_batch_count,
    get_run_bounds,
)
from lrkit.lightning.step_history import BatchPosition, StepHistory

#: The number of intervals between stepping batches that confirms an optimizer's frequency.
MIN_CONFIRMING_INTERVALS = 2


class RunLengthTracker:
    """Provides the arguments of `Schedule.bind` before and during a trainer's run.

    Args:
        trainer: The trainer, after its training loader is set up.
        is_manual: Whether the module uses manual optimization.
        optimizer_count: The number of optimizers that share the scheduler.
        steps_per_epoch: The user's value.

    Attributes:
        bounds: The bounds of the schedule.
        history: The optimizer's steps, from its first one on, if `is_measuring`.
        is_measuring: Whether the trainer's settings leave the number of steps open.
        has_loaded_state: Whether a checkpoint has provided a scheduler's state.
    """

    def __init__(
        self, trainer: Any, *, is_manual: bool, optimizer_count: int, steps_per_epoch: float | None
    ) -> None:
        self._trainer = trainer
        self._is_manual = is_manual
        self._optimizer_count = optimizer_count
        self._steps_per_epoch = steps_per_epoch
        self._next_position: BatchPosition | None = None
        self._run_length: dict[str, Any] | None = None
        self._step_in_progress = 0
        self._batch_count = 0
        self._is_nominal = False
        self.history: StepHistory | None = None
        is_open = is_manual or bool(trainer.reload_dataloaders_every_n_epochs)
        self.is_measuring = is_open and not trainer.fast_dev_run
        self._is_refit_pending = False
        self.has_loaded_state = False
        # A second `fit` builds a new scheduler, but the trainer's counters continue.
        start = (0, 0) if trainer.ckpt_path else (trainer.current_epoch, trainer.global_step)
        self.bounds = get_run_bounds(trainer, *start)

    @property
    def is_confirmed(self) -> bool:
        """Whether the optimizer has stepped often enough to trust its frequency."""
        return bool(self.history and self.history.stepping_batch_count >= MIN_CONFIRMING_INTERVALS)

    @property
    def is_estimating(self) -> bool:
        """Whether the optimizer's steps differ from those that the trainer's settings imply."""
        history = self.history
        if history is None or not history.stepping_batch_count:
            return False
        if not self._is_manual:
            return history.has_resized_epoch
        # Beside another optimizer, a batch without a step may be that optimizer's turn.
        has_all_steps = len(self._trainer.strategy.optimizers) == self._optimizer_count
        has_known_share = self._optimizer_count == 1 or self.bounds.end_step == math.inf
        return not (
            has_all_steps and has_known_share and history.is_stepping_every_batch(self.bounds)
        )

    def list_run_lengths(self) -> list[dict[str, Any]]:
        """Return the run length, and then the alternatives for a schedule that does not fit it."""
        if self._trainer.fast_dev_run:
            return [LONG_RUN_LENGTH]
        run_length = self._estimate_run_length()
        # A second `fit` may have no steps left, or too few for the warmup.
        whole_bounds = self.bounds._replace(start_epoch=0, start_step=0)
        whole_length = self._compute_nominal_length(whole_bounds)
        if not run_length["steps"]:
            return [whole_length]
        run_lengths = [run_length] if self.is_estimating else [run_length, whole_length]
        if self._is_manual and not self.is_confirmed:  # it may step several times per batch
            run_lengths.append(LONG_RUN_LENGTH)
        return run_lengths

    def count_attempted_steps(self) -> int:
        """Return the number of steps so far, if none was skipped and `is_estimating` is False."""
        if self._is_manual:
            return self._batch_count
        return int(self._trainer.global_step - self.bounds.start_step)

    def update_limits(self) -> None:
        """Read the trainer's limits again, which a callback may have changed."""
        bounds = get_run_bounds(self._trainer, self.bounds.start_epoch, self.bounds.start_step)
        callbacks = self._trainer.callbacks
        if any(isinstance(callback, StochasticWeightAveraging) for callback in callbacks):
            # It adds an epoch without steps, for the BatchNorm statistics.
            bounds = bounds._replace(end_epoch=self.bounds.end_epoch)
        self.bounds = bounds

    def extend_limits(self, epoch_count: int) -> None:
        """Allow another step, and `epoch_count` epochs including the current one."""
        trainer = self._trainer
        if trainer.max_steps != NO_LIMIT:
            trainer.fit_loop.epoch_loop.max_steps = max(trainer.max_steps, trainer.global_step + 1)
        if trainer.max_epochs != NO_LIMIT:
            end_epoch = trainer.current_epoch + epoch_count
            trainer.fit_loop.max_epochs = max(trainer.max_epochs, end_epoch)

    def start_batch(self, batch_index: int) -> None:
        """Record the position of the batch that starts now."""
        trainer = self._trainer
        self._batch_count += 1
        batch_count = get_batch_count(trainer)
        self._next_position = BatchPosition(
            trainer.current_epoch,
            batch_index,
            int(batch_count) if batch_count < math.inf else 0,
            trainer.global_step,
        )

    def record_step(self, step_count: int) -> bool:
        """Record the step that follows `step_count` steps. Return whether a refit is due."""
        position = self._next_position
        self._next_position = None
        if position is not None and self.history is not None:
            self.history.record_batch(position, step_count)
        elif position is not None:
            self.history = StepHistory.start_at(position, step_count, self.bounds)
        if self.history is None:
            return False

        self._step_in_progress = step_count + 1
        was_nominal = self._is_nominal
        self._is_nominal = self.history.stepping_batch_count > 0 and not self.is_estimating
        if was_nominal and self._is_nominal and not self._is_refit_pending:
            return False
        run_length = self._estimate_run_length()
        is_refit_due = self._is_refit_pending or run_length != self._run_length
        self._run_length = run_length
        self._is_refit_pending = not self.is_confirmed and is_refit_due
        return is_refit_due

    def get_state(self) -> dict[str, Any]:
        """Return the entries of a checkpoint that `load_state` reads, as JSON values."""
        state: dict[str, Any] = {"began": [self.bounds.start_epoch, self.bounds.start_step]}
        if self.history is not None:
            state["step_history"] = self.history.get_state()
            state["batch_count"] = self._batch_count
        return state

    def load_state(self, state: dict[str, Any]) -> None:
        """Resume from the state of any scheduler."""
        start_epoch, start_step = state.get("began", (0, 0))
        self.bounds = self.bounds._replace(start_epoch=start_epoch, start_step=start_step)
        self.has_loaded_state = True
        self._batch_count = state.get("batch_count", state.get("last_epoch", 0))
        if self.is_measuring and "step_history" in state:
            self.history = StepHistory.from_state(state["step_history"])
            self._step_in_progress = state["last_epoch"]
            self._is_refit_pending = not self.is_confirmed
        self._run_length = self._estimate_run_length()

    def _compute_nominal_length(self, bounds: RunBounds) -> dict[str, Any]:
        batch_count = get_batch_count(self._trainer)
        if self.history and self._trainer.reload_dataloaders_every_n_epochs:
            batch_count = self.history.first_position.batch_count or math.inf
        return compute_run_length(
            self._trainer, bounds, batch_count, self._steps_per_epoch, is_manual=self._is_manual
        )

    def _estimate_run_length(self) -> dict[str, Any]:
        if self.history and self.is_estimating:
            run_length = self.history.estimate_run_length(self.bounds, self._steps_per_epoch)
            if run_length["steps"] and not self._steps_per_epoch:
                run_length["steps"] = max(run_length["steps"], self._step_in_progress)
            return run_length

        run_length = self._compute_nominal_length(self.bounds)
        if self.history and not self.history.stepping_batch_count and not self._steps_per_epoch:
            # Within the first stepping batch, every batch is assumed to repeat its steps so far.
            factor = max(self._step_in_progress, 1)
            steps_per_epoch = run_length.get("steps_per_epoch", 0)
            return create_run_length(factor * (run_length["steps"] or 0), factor * steps_per_epoch)
        return run_length
