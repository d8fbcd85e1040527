"""The number of completed steps of a JAX training loop, given its counter."""

from typing import Any

from lrkit.errors import InputError
from lrkit.optax import OptaxSchedule
from lrkit.schedule.units import UNBOUNDED_STEP
from lrkit.snapshots import optax_state


class StepResolver:
    """Converts a loop's counter to completed steps, with the optimizer's state if there is one.

    Args:
        schedule: The `schedule` argument of `TreeSnapshots`.
    """

    def __init__(self, schedule: object) -> None:
        self._lr_function = schedule if isinstance(schedule, OptaxSchedule) else None
        self._initial_trace_count = self._lr_function.trace_count if self._lr_function else 0
        self._counter = 0
        # 1 for a counter that starts at 0 after the first step. None before the first call.
        self._counter_offset: int | None = None
        # The loop's counter and the optimizer's count when the latter was last read.
        self._last_reading: tuple[int, int] | None = None

    def resolve_step(
        self, counter: int, state: Any, next_event_step: int = 0, last_step: int = UNBOUNDED_STEP
    ) -> int:
        """Return the number of completed steps, or a lower bound if it is below `next_event_step`.

        Args:
            counter: The loop's counter.
            state: The optimizer's state, or None.
            next_event_step: The first step whose exact value the caller requires.
            last_step: The step at which the run is planned to end.

        Raises:
            InputError: `counter` is ambiguous or contradicts `state`.
        """
        previous_counter = self._counter
        self._counter = counter
        # Reading the count waits for the device. It rises no faster than the counter.
        if self._last_reading is not None:
            last_counter, last_count = self._last_reading
            max_count = last_count + counter - last_counter
            if last_count < max_count < next_event_step and not self._may_end_loop(last_step):
                return last_count
        step_count = None if state is None else optax_state.read_step_count(state)
        if step_count is not None and self._last_reading is not None:
            last_counter, last_count = self._last_reading
            if counter > last_counter and step_count < last_count:
                raise _create_restart_error(counter, step_count)
        if self._counter_offset is None or counter == 0 or counter < previous_counter:
            self._counter_offset = (
                self._infer_offset_from_traces(counter)
                if step_count is None
                else _infer_offset_from_state(counter, step_count, state)
            )
        if step_count is None:
            self._last_reading = None
            return counter + self._counter_offset
        self._last_reading = (counter, step_count)
        return step_count

    def has_ended_short(self, step_count: int, last_step: int) -> bool:
        """Return whether the loop has made all of its attempts at a step, but skipped some.

        A loop that counts n micro-batches per step ends at the nth multiple of `last_step`. At an
        earlier multiple m, it has completed at most 1 / (m + 1) steps per iteration.
        """
        iteration_count = self._counter + (self._counter_offset or 0)
        multiple = iteration_count // last_step
        return (
            self._may_end_loop(last_step)
            and step_count < last_step
            and step_count * (multiple + 1) > iteration_count
        )

    def _may_end_loop(self, last_step: int) -> bool:
        # With accumulation, an offset of 1 is an upper bound, so both values count.
        offset = self._counter_offset or 0
        multiple, remainder = divmod(self._counter + offset, last_step)
        return multiple > 0 and remainder <= offset

    def _infer_offset_from_traces(self, counter: int) -> int:
        if counter != 0:
            return 0
        if self._lr_function is not None:
            if self._lr_function.call_count == 0:
                return 0
            if self._lr_function.trace_count > self._initial_trace_count:
                return 1
        raise InputError(
            "`step=0` may be before the first step, or after it in a loop that counts from 0. Pass "
            "`optimizer_state`, or count the completed steps: start at `step=1`."
        )


def _infer_offset_from_state(counter: int, step_count: int, state: Any) -> int:
    """Return the offset of a run's first counter, and reject an optimizer that was not restored."""
    attempt_count = step_count + optax_state.count_unapplied_batches(state)
    if counter > 1 and attempt_count <= 1:
        raise _create_restart_error(counter, step_count)
    if counter != 1 and optax_state.may_hide_skipped_batches(state):
        return 1
    return int(attempt_count > counter)


def _create_restart_error(counter: int, step_count: int) -> InputError:
    return InputError(
        f"The run is at `step={counter}`, but the count in `optimizer_state` is {step_count}, so "
        "the schedule has restarted. Restore the optimizer's state with the parameters. To start a "
        "new schedule, count `step` from 1."
    )
