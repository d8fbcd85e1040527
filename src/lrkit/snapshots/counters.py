"""The meaning of a training loop's counter, which need not be the number of completed steps."""

import math
from collections import Counter
from typing import Literal

from lrkit.errors import InputError
from lrkit.schedule import Schedule

#: The schedule's position is the counter, one more than it, or follows from the optimizer's steps.
type Convention = Literal["from_one", "from_zero", "optimizer"]

#: The most skipped steps that are looked for at once. `GradScaler` starts at a scale of 2^16.
_MAX_SKIPPED_STEPS = 16


class PositionTracker:
    """Follows an optimizer's position in a schedule that advances even if a step is skipped.

    Attributes:
        offset: The position minus the optimizer's number of steps.
    """

    def __init__(self) -> None:
        self.offset = 0
        self._previous_lrs: list[float] = []
        self._is_on_schedule = True

    def locate_step(self, optimizer_steps: int, lrs: list[float], schedule: Schedule | None) -> int:
        """Return the position after `optimizer_steps` steps, of which the last applied `lrs`."""
        min_step = optimizer_steps + self.offset
        if schedule is None or not self._is_on_schedule or lrs == self._previous_lrs:
            return min_step
        max_step = min_step + _MAX_SKIPPED_STEPS
        if not self._previous_lrs:  # a learning rate that never changes would match the restart
            max_step = min(max_step, schedule.timeline.find_cycle(min_step - 1).end or max_step)
        self._previous_lrs = lrs
        for step in range(min_step, max_step + 1):
            if _is_applied_lr(schedule, step, lrs):
                self.offset = step - optimizer_steps
                return step
        self._is_on_schedule = False
        return min_step


class CounterInterpreter:
    """Converts the counter of a loop without a `Scheduler` to the number of completed steps.

    The learning rate that the optimizer applied decides between the conventions. While it does
    not, the counter is taken literally, unless it was 0 after the first step.

    Args:
        first_counter: The counter in the first call.
        optimizer_steps: The number of optimizer steps before that call.
        has_gradients: Whether a backward pass preceded that call.

    Attributes:
        skipped_step_count: The attempts that the optimizer's position lacks, if it is in use.
    """

    def __init__(self, first_counter: int, optimizer_steps: int, *, has_gradients: bool) -> None:
        self._starts_at_zero = first_counter == 0
        self._conventions: list[Convention] = ["from_one", "from_zero"]
        has_same_count = -1 <= first_counter - optimizer_steps <= _MAX_SKIPPED_STEPS
        if first_counter <= 1 or (optimizer_steps > 1 and has_same_count):  # it is not resumed
            self._conventions.append("optimizer")
        if self._starts_at_zero and has_gradients:
            self._prefer_convention("from_zero")
        self.skipped_step_count = 0
        self._tracker = PositionTracker()
        self._estimator = SkippedStepEstimator(first_counter, 0, None)
        self._counter = first_counter
        self._optimizer_steps = 0

    @property
    def convention(self) -> Convention:
        """The most plausible convention so far."""
        return self._conventions[0]

    def count_steps(
        self, counter: int, optimizer_steps: int, lrs: list[float], schedule: Schedule | None
    ) -> int:
        """Return the number of completed steps.

        Args:
            counter: The loop's counter.
            optimizer_steps: The number of steps that the model's optimizer was seen to make.
            lrs: The learning rates of its latest step.
            schedule: The schedule from which the loop presumably took them.

        Raises:
            InputError: The loop counts epochs, and its position in the schedule is unknown.
        """
        steps: dict[Convention, int] = {"from_one": counter, "from_zero": counter + 1}
        if "optimizer" in self._conventions:
            steps["optimizer"] = self._tracker.locate_step(optimizer_steps, lrs, schedule)
        new_steps = optimizer_steps - self._optimizer_steps
        if new_steps and not self._optimizer_steps and self._starts_at_zero:
            self._prefer_convention("from_zero" if optimizer_steps > counter else "from_one")
        if new_steps and schedule is not None:
            self._match_conventions(steps, lrs, schedule)
            is_epoch = 1 < new_steps == schedule.run_length.steps_per_epoch
            if is_epoch and counter == self._counter + 1 and self.convention != "optimizer":
                raise InputError(
                    f"`step` increased by 1 while the optimizer made {new_steps} steps, which is "
                    "one epoch. Pass the number of completed optimizer steps as `step`."
                )
        self._counter = counter
        self._optimizer_steps = optimizer_steps
        step = steps[self.convention]
        self.skipped_step_count = 0
        if "optimizer" in steps:  # the estimate requires the calls before a convention is chosen
            skipped_count = self._estimator.count_skipped_steps(counter, steps["optimizer"])
            self.skipped_step_count = skipped_count if step == steps["optimizer"] else 0
        return step

    def _prefer_convention(self, convention: Convention) -> None:
        self._conventions.sort(key=lambda other: other != convention)

    def _match_conventions(
        self, steps: dict[Convention, int], lrs: list[float], schedule: Schedule
    ) -> None:
        """Keep the conventions that explain `lrs`, if they disagree and any does."""
        if len({steps[name] for name in self._conventions}) == 1:
            return
        matching_conventions = [
            name for name in self._conventions if _is_applied_lr(schedule, steps[name], lrs)
        ]
        self._conventions = matching_conventions or self._conventions


class SkippedStepEstimator:
    """Estimates how many of a loop's attempts at a step did not advance the schedule.

    A skipped step shows as more calls between two steps than is usual in this loop, as an epoch
    with too few steps between two calls, or as a counter that is ahead of the schedule.

    Args:
        first_counter: The counter in the first call.
        start_step: The step before the first call.
        schedule: The schedule, whose binding may state the length of an epoch.
    """

    def __init__(self, first_counter: int, start_step: int, schedule: Schedule | None) -> None:
        # Only a counter that starts at 1 is known not to count from 0.
        self._counter_offset = int(first_counter != 1)
        self._counter = first_counter - 1
        self._step = start_step
        self._idle_call_count = 0
        self._calls_per_step = 0  # the most frequent number of calls, or 0 before the first step
        self._call_count_frequencies: Counter[int] = Counter()
        self._skipped_count = 0
        self._steps_per_epoch = schedule and schedule.run_length.steps_per_epoch
        self._step_count_frequencies: Counter[int] = Counter()  # of the steps between two calls
        self._has_unit_increments = True

    def count_skipped_steps(self, counter: int, step: int) -> int:
        """Record a call with the loop's `counter` after `step` steps, and return the estimate."""
        new_steps = step - self._step
        self._step = step
        self._has_unit_increments &= counter == self._counter + 1
        self._counter = counter
        if new_steps == 1:
            self._record_step(self._idle_call_count + 1)
        elif new_steps and not self._idle_call_count:
            self._step_count_frequencies[new_steps] += 1
        self._idle_call_count = 0 if new_steps else self._idle_call_count + 1

        skipped_count = self._skipped_count
        if self._idle_call_count and self._calls_per_step:
            skipped_count += self._idle_call_count // self._calls_per_step
        if new_steps > 1 and self._step_count_frequencies:
            skipped_count = max(skipped_count, self._count_missing_epoch_steps())
        if step < counter < 2 * step and self._calls_per_step <= 1:
            skipped_count = max(skipped_count, counter + self._counter_offset - step)
        return skipped_count

    def _count_missing_epoch_steps(self) -> int:
        """Return the steps that the epochs lack, if the loop calls once in each."""
        frequencies = self._step_count_frequencies
        epoch_length = max(frequencies)
        if self._has_unit_increments:
            epoch_length = max(epoch_length, math.floor(self._steps_per_epoch or 0))
        elif epoch_length != self._steps_per_epoch:
            return 0
        return sum(frequency * (epoch_length - count) for count, frequency in frequencies.items())

    def _record_step(self, call_count: int) -> None:
        frequencies = self._call_count_frequencies
        frequencies[call_count] += 1
        if call_count == self._calls_per_step:
            return
        # An epoch's last step may have fewer micro-batches, so a tie goes to the larger number.
        self._calls_per_step = max(frequencies, key=lambda count: (frequencies[count], count))
        self._skipped_count = sum(
            frequency * max(count // self._calls_per_step - 1, 0)
            for count, frequency in frequencies.items()
        )


def _is_applied_lr(schedule: Schedule, step: int, lrs: list[float]) -> bool:
    """Return whether one of `lrs` is the schedule's value for the last of `step` steps."""
    if not schedule.has_peak or not 0 < step <= schedule.timeline.stop:
        return False
    expected_lr = schedule(step - 1)
    return any(math.isclose(lr, expected_lr) for lr in lrs)
