"""The steps that one call of `fit` makes, and whether a schedule agrees with them."""

from dataclasses import dataclass
from typing import Any, Self

import keras

from lrkit.errors import ScheduleError
from lrkit.keras._compat import get_batch_count
from lrkit.keras.optimizers import get_accumulation_steps
from lrkit.schedule import Schedule

#: Dynamic loss scaling skips up to a few dozen batches while it halves its initial scale, and then
#: about one per `dynamic_growth_steps`. A larger deficit has another cause.
_MAX_INITIAL_SKIPPED_BATCHES = 64
_MAX_SKIPPED_FRACTION = 0.05


@dataclass(frozen=True)
class FitPlan:
    """One optimizer's part in a call of `fit`, as it is known before the first step.

    Attributes:
        initial_epoch: The index of the first epoch.
        epochs: The `epochs` of `fit`, which includes those before `initial_epoch`.
        batches_per_epoch: The length of an epoch, or None if it is unknown.
        accumulation_steps: The number of batches in a step.
        completed_batches: The number of batches that the optimizer has applied or accumulated.
        can_skip_batches: Whether loss scaling skips the batches whose gradients overflow.
        has_default_train_step: Whether the optimizer is certain to receive each batch once.
        is_restored: Whether a callback, such as `BackupAndRestore`, restored the optimizer.
    """

    initial_epoch: int
    epochs: int
    batches_per_epoch: int | None
    accumulation_steps: int
    completed_batches: int
    can_skip_batches: bool
    has_default_train_step: bool
    is_restored: bool = False

    @classmethod
    def from_callback(cls, callback: Any, optimizer: Any, initial_epoch: int) -> Self:
        """Return the plan of `optimizer`, which is not a wrapper, in the `fit` of `callback`."""
        model = callback.model
        return cls(
            initial_epoch=initial_epoch,
            epochs=callback.params["epochs"],
            batches_per_epoch=callback.params["steps"] or None,
            accumulation_steps=get_accumulation_steps(optimizer),
            completed_batches=get_batch_count(optimizer),
            can_skip_batches=isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer),
            has_default_train_step=type(model).train_step is keras.Model.train_step,
        )

    @property
    def completed_steps(self) -> int:
        """The optimizer's step count at the start."""
        return self.completed_batches // self.accumulation_steps

    @property
    def nominal_steps(self) -> int | None:
        """The number of steps in `epochs` epochs. Accumulation continues across epochs."""
        if self.batches_per_epoch is None:
            return None
        return self.epochs * self.batches_per_epoch // self.accumulation_steps

    @property
    def final_step(self) -> int | None:
        """The optimizer's step count at the end, if no batch is skipped."""
        if self.batches_per_epoch is None:
            return None
        remaining_batches = (self.epochs - self.initial_epoch) * self.batches_per_epoch
        return (self.completed_batches + remaining_batches) // self.accumulation_steps

    @property
    def is_repeating_batches(self) -> bool:
        """Whether a checkpoint from within an epoch is resumed. Keras repeats that whole epoch."""
        if self.batches_per_epoch is None:
            return False
        repeated_batches = self.completed_batches - self.initial_epoch * self.batches_per_epoch
        is_within_epoch = repeated_batches < self.batches_per_epoch
        return repeated_batches > 0 and (is_within_epoch or self.is_restored)

    def get_run_length(self, steps: int | None) -> dict[str, Any]:
        """Return the arguments of `Schedule.bind` for `steps`, or none without a length."""
        if self.batches_per_epoch is None:
            return {}
        return {"steps": steps, "steps_per_epoch": self.batches_per_epoch / self.accumulation_steps}

    def can_reach_step(self, step: int) -> bool:
        """Return whether the planned batches suffice for `step`, with those skipped earlier."""
        if self.final_step is None or self.nominal_steps is None:
            return False
        return step <= max(self.final_step, self.nominal_steps)

    def is_execution_end(self, step: int, batches_per_execution: int) -> bool:
        """Return whether an execution is certain to end while the step count is `step`."""
        if self.batches_per_epoch is None or self.can_skip_batches:
            return False
        first_batch = step * self.accumulation_steps - self.completed_batches
        return any(
            batch % self.batches_per_epoch % batches_per_execution == 0
            for batch in range(first_batch, first_batch + self.accumulation_steps)
        )

    def has_ended_early(self, step: int) -> bool:
        """Return whether `step` is further before `final_step` than skipped batches explain."""
        if self.final_step is None:
            return False
        planned_batches = (self.final_step - self.completed_steps) * self.accumulation_steps
        missing_batches = (self.final_step - step - 1) * self.accumulation_steps + 1  # at least
        return missing_batches > self._get_max_skipped_batches(planned_batches)

    def check_schedule(self, schedule: Schedule) -> None:
        """Check that this `fit` continues the bound `schedule`.

        Raises:
            ScheduleError: The schedule counts batches, the optimizer's step count is behind
                `initial_epoch`, or steps past the schedule's end would have a learning rate of 0.
        """
        if not _is_constant(schedule):
            self._check_epoch_length(schedule)
            self._check_initial_epoch(schedule)
        self._check_overrun(schedule)

    def _get_max_skipped_batches(self, batch_count: int) -> int:
        if not self.can_skip_batches:
            return 0
        return _MAX_INITIAL_SKIPPED_BATCHES + int(_MAX_SKIPPED_FRACTION * batch_count)

    def _check_epoch_length(self, schedule: Schedule) -> None:
        batch_count = self.batches_per_epoch
        if batch_count is None or self.accumulation_steps == 1:
            return
        has_batch_epochs = schedule.run_length.steps_per_epoch == batch_count
        if has_batch_epochs and schedule.total == self.epochs * batch_count:
            raise ScheduleError(
                f"{schedule} counts the {batch_count} batches of an epoch, but with "
                f"`gradient_accumulation_steps={self.accumulation_steps}` the optimizer makes "
                f"fewer steps. Pass `steps_per_epoch={batch_count / self.accumulation_steps:g}`."
            )

    def _check_initial_epoch(self, schedule: Schedule) -> None:
        if self.initial_epoch == 0 or (schedule.total and schedule.total == self.final_step):
            return
        if self.completed_batches == 0:
            raise ScheduleError(
                f"Training starts at `initial_epoch={self.initial_epoch}`, but the optimizer's "
                "step count is 0, so the schedule would restart. Resume with "
                "keras.saving.load_model, or with BackupAndRestore after ScheduleCallback. Before "
                "load_weights, compile with a LearningRate and call "
                "model.optimizer.build(model.trainable_variables). To start a new schedule "
                "instead, omit `initial_epoch`, or pass the remaining length as `steps`."
            )
        if self.batches_per_epoch is None or schedule.total != self.nominal_steps:
            return
        expected_batches = self.initial_epoch * self.batches_per_epoch
        # A checkpoint from within an epoch may also be resumed at the next epoch.
        tolerance = self.batches_per_epoch + self._get_max_skipped_batches(expected_batches)
        if expected_batches - self.completed_batches >= tolerance:
            raise ScheduleError(
                f"`initial_epoch={self.initial_epoch}` starts at step "
                f"{expected_batches // self.accumulation_steps}, but the optimizer's step count is "
                f"{self.completed_steps}, so the run would end at step {self.final_step} of "
                f"{schedule}. Pass the checkpoint's epoch as `initial_epoch`, or bind the schedule "
                f"to `steps={self.final_step}`."
            )

    def _check_overrun(self, schedule: Schedule) -> None:
        total_steps = schedule.total
        final_step = self.completed_steps + 1 if self.final_step is None else self.final_step
        if total_steps is None or final_step <= total_steps or schedule(total_steps) > 0:
            return
        if self.is_repeating_batches and total_steps == self.nominal_steps:
            return
        extent = "" if self.final_step is None else f" to step {final_step}"
        raise ScheduleError(
            f"This `fit` trains from step {self.completed_steps}{extent}, but {schedule} ends at "
            f"step {total_steps}, so the later steps would have a learning rate of 0. Lower "
            "`epochs`, give the schedule a longer total (`steps`) or a `floor`, or let "
            "lrkit.keras.ScheduleCallback bind it. To start again, compile with a new optimizer."
        )


def _is_constant(schedule: Schedule) -> bool:
    first_phase = next(schedule.phases())
    return first_phase.shape == "constant" and first_phase.end == schedule.total
