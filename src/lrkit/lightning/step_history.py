"""The number of steps that an optimizer will make, extrapolated from those that it has made.

The trainer's settings do not give it under manual optimization, or if a reloaded loader changes its
length. The estimate is exact for an optimizer that steps equally often in each period of batches or
of epochs. For any other, the schedule's progress is that of the run.
"""

import math
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

from lrkit.lightning.run_length import RunBounds, create_run_length

#: An epoch repeats the earlier ones while it is within this many stepping batches of their pace.
PACE_TOLERANCE = 2
#: Batches without a step are skipped steps up to this number plus this fraction of the batches.
#: More of them are a lower frequency.
SKIP_ALLOWANCE = 4
MAX_SKIPPED_FRACTION = 0.2
#: It absorbs the rounding error of a quotient that is an integer.
_ROUNDING_MARGIN = 1e-6


class BatchPosition(NamedTuple):
    """The position of a batch in the run.

    Attributes:
        epoch: The trainer's `current_epoch`.
        batch_index: The index of the batch in the epoch.
        batch_count: The number of batches in the epoch, or 0 if it is unknown.
        global_step: The trainer's `global_step` before the batch.
    """

    epoch: int
    batch_index: int
    batch_count: int
    global_step: int

    @property
    def fractional_epoch(self) -> float:
        """The number of epochs before the batch."""
        return self.epoch + self.batch_index / (self.batch_count or math.inf)


@dataclass
class StepHistory:
    """A summary of an optimizer's steps. A stepping batch or epoch is one in which it stepped.

    Attributes:
        first_position: The first stepping batch.
        position: The current stepping batch.
        step_count: The number of steps before the current stepping batch.
        stepping_batch_count: The number of stepping batches before the current one.
        stepping_epoch_count: The number of stepping epochs before the current one.
        epoch_start_step: The number of steps before the current epoch.
        has_equal_epochs: Whether those epochs all had the same numbers of batches and of steps.
        has_resized_epoch: Whether an epoch has had another number of batches than the first.
        has_consecutive_steps: Whether two consecutive batches have stepped, other than at the end
            of an epoch. Gradient accumulation never does that.
    """

    first_position: BatchPosition
    position: BatchPosition
    step_count: int = 0
    stepping_batch_count: int = 0
    stepping_epoch_count: int = 0
    epoch_start_step: int = 0
    has_equal_epochs: bool = True
    has_resized_epoch: bool = False
    has_consecutive_steps: bool = False

    @classmethod
    def start_at(cls, position: BatchPosition, step_count: int, bounds: RunBounds) -> Self:
        """Return the history at the first observed step, which follows `step_count` steps.

        Those come from a checkpoint without a history, and are taken to be evenly spaced.
        """
        if not step_count:
            return cls(position, position)
        return cls(
            BatchPosition(bounds.start_epoch, 0, position.batch_count, bounds.start_step),
            position,
            step_count=step_count,
            stepping_batch_count=step_count,
            has_equal_epochs=False,
            has_consecutive_steps=True,
        )

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Return the history that `get_state` has saved."""
        history = cls(**state)
        history.first_position = BatchPosition(*state["first_position"])
        history.position = BatchPosition(*state["position"])
        return history

    def get_state(self) -> dict[str, Any]:
        """Return the attributes as JSON values."""
        positions = {"first_position": list(self.first_position), "position": list(self.position)}
        return asdict(self) | positions

    def record_batch(self, position: BatchPosition, step_count: int) -> None:
        """Record that the batch at `position` steps, after `step_count` completed steps."""
        previous_position = self.position
        if position.batch_count != self.first_position.batch_count:
            self.has_resized_epoch = True
            self.has_equal_epochs = False
        if position.epoch != previous_position.epoch:
            epoch_steps = step_count - self.epoch_start_step
            if epoch_steps * self.stepping_epoch_count != self.epoch_start_step:
                self.has_equal_epochs = False
            self.stepping_epoch_count += 1
            self.epoch_start_step = step_count
        elif previous_position.batch_index + 1 == position.batch_index != position.batch_count - 1:
            self.has_consecutive_steps = True
        if step_count > self.step_count:  # a fused optimizer may have skipped the step itself
            self.stepping_batch_count += 1
        self.step_count = step_count
        self.position = position

    def is_stepping_every_batch(self, bounds: RunBounds) -> bool:
        """Return whether the optimizer steps once per batch, apart from skipped steps."""
        if self.step_count != self.stepping_batch_count or self.has_resized_epoch:
            return False
        position = self.position
        elapsed_batches = (position.epoch - bounds.start_epoch) * position.batch_count
        elapsed_batches += position.batch_index
        if self.has_consecutive_steps:
            elapsed_batches -= self.first_position.batch_index
            max_skips = SKIP_ALLOWANCE + MAX_SKIPPED_FRACTION * elapsed_batches
            return elapsed_batches - self.step_count <= max_skips
        return self.step_count == 1 and elapsed_batches <= 2  # one gap is not yet a period

    def estimate_run_length(
        self, bounds: RunBounds, steps_per_epoch: float | None
    ) -> dict[str, Any]:
        """Return the arguments of `Schedule.bind`, after at least one stepping batch.

        Args:
            bounds: The bounds of the schedule.
            steps_per_epoch: The user's value, which takes precedence.
        """
        epoch_count = bounds.end_epoch - bounds.start_epoch
        if steps_per_epoch:
            total_steps = steps_per_epoch * epoch_count
        elif not self.position.batch_count:
            total_steps = math.inf
        else:
            total_steps, steps_per_epoch = self._extrapolate_epochs(bounds.end_epoch)
            if total_steps < math.inf:
                steps_per_epoch = total_steps / epoch_count

        elapsed_global_steps = self.position.global_step - self.first_position.global_step
        if elapsed_global_steps:
            remaining_ratio = (bounds.end_step - self.position.global_step) / elapsed_global_steps
            total_steps = min(total_steps, self._extrapolate_batches(remaining_ratio))
        return create_run_length(total_steps, steps_per_epoch)

    def _extrapolate_epochs(self, end_epoch: float) -> tuple[float, float]:
        """Return the number of steps until `end_epoch`, and the mean number per epoch."""
        position = self.position
        if self._is_repeating_epochs():
            elapsed_epochs = position.epoch - self.first_position.epoch
            total_steps = _extrapolate_steps(
                self.epoch_start_step,
                self.stepping_epoch_count,
                (end_epoch - position.epoch) / elapsed_epochs,
            )
            return total_steps, self.epoch_start_step / elapsed_epochs

        elapsed_fraction = position.fractional_epoch - self.first_position.fractional_epoch
        elapsed_fraction = max(elapsed_fraction, 1 / position.batch_count)
        remaining_ratio = (end_epoch - position.fractional_epoch) / elapsed_fraction
        steps_per_epoch = round(self.step_count / elapsed_fraction, 6)
        return self._extrapolate_batches(remaining_ratio), steps_per_epoch

    def _extrapolate_batches(self, remaining_ratio: float) -> float:
        return _extrapolate_steps(self.step_count, self.stepping_batch_count, remaining_ratio)

    def _is_repeating_epochs(self) -> bool:
        """Return whether the current epoch is on course for the steps of each earlier one."""
        if not self.has_equal_epochs or not self.epoch_start_step:
            return False
        steps_per_epoch = self.epoch_start_step / self.stepping_epoch_count
        actual_steps = self.step_count - self.epoch_start_step
        expected_steps = steps_per_epoch * self.position.batch_index / self.position.batch_count
        tolerance = PACE_TOLERANCE * self.step_count / self.stepping_batch_count
        return actual_steps < steps_per_epoch and abs(actual_steps - expected_steps) <= tolerance


def _extrapolate_steps(step_count: int, period_count: int, remaining_ratio: float) -> float:
    """Return the total number of steps, if `step_count` steps were made in `period_count` periods.

    Args:
        step_count: The number of completed steps.
        period_count: The number of completed periods. The next one starts now.
        remaining_ratio: The ratio of the remaining time to the time that those periods took.
    """
    if remaining_ratio == math.inf:
        return math.inf
    remaining_periods = max(math.ceil(period_count * remaining_ratio - _ROUNDING_MARGIN), 1)
    return step_count + round(remaining_periods * step_count / period_count)
