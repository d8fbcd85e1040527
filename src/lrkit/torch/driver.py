"""The position of a run in its schedule, which `Scheduler` and the optimizer hooks both advance."""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any

from lrkit.schedule import binding
from lrkit.schedule.plan import SchedulePlan
from lrkit.schedule.units import UNBOUNDED_STEP
from lrkit.torch.groups import ParamGroupWriter
from lrkit.torch.plateau import PlateauState
from lrkit.torch.saved_position import SavedPosition
from lrkit.torch.step_counter import OptimizerStep, StepCounter

STATE_FORMAT = 2


class PositionSource(Enum):
    """The source of the start position."""

    DEFAULT = auto()
    OPTIMIZER_STATE = auto()
    SCHEDULER_STATE = auto()
    SEEK = auto()


class ScheduleDriver:
    """Keeps the parameter groups at the schedule's value for the number of completed steps.

    It trusts the position at which a run starts, as a trainer knows it. `ResumingDriver` checks it.

    Args:
        plan: The plan that provides the schedule.
        writer: The writer of the parameter groups.
        counter: The counter of optimizer steps and calls.

    Attributes:
        schedule: The plan's schedule, with its modifications and its peak.
        step: The number of steps that have been counted.
        source: The source of `start_step`.
        start_step: The position that was last set or loaded.
        plateau_state: The metrics that `Scheduler.observe` has recorded.
        traced_step_flushers: Functions that each report a step that ran inside a compiled graph.
        phase_stop: The step from which `formula` is no longer valid.
        formula: Maps the steps since `formula_origin` and until `formula_end` to the value.
    """

    def __init__(self, plan: SchedulePlan, writer: ParamGroupWriter, counter: StepCounter) -> None:
        self.plan = plan
        self.writer = writer
        self.counter = counter
        self.schedule = plan.schedule
        self.source = PositionSource.DEFAULT
        self.start_step = 0
        self.plateau_state = PlateauState()
        self.traced_step_flushers: list[Callable[[], None]] = []
        self._overrun_monitor = binding.OverrunMonitor()
        self.move_to(0)

    def move_to(self, step: int) -> None:
        """Set the position, and write the schedule's values for it."""
        self.step = step
        self.phase_stop = 0  # the next step looks up its phase
        self.counter.leave_fast_path()
        self.writer.write_values(self.schedule(min(step, self.schedule.timeline.stop)), step)

    def enter_phase(self, step: int) -> None:
        """Cache the formula that applies at `step`, and the step at which it stops applying."""
        timeline = self.schedule.timeline
        phase = timeline.resolve_phase(step)
        self.phase_stop = phase.stop
        self.formula = phase.formula
        self.formula_origin = phase.origin
        self.formula_end = phase.end
        if step >= timeline.stop:
            self.counter.leave_fast_path()  # the next optimizer step may be an error
            end_value = self.schedule(timeline.stop)
            self.formula = lambda elapsed_steps, remaining_steps: end_value
        if step > timeline.stop and not self._may_be_fast_forward():
            self.phase_stop = UNBOUNDED_STEP
            self._overrun_monitor.check_step(self.schedule, step)

    def adopt_plan(self) -> None:
        """Replace the schedule with the plan's. The caller must then call `move_to`."""
        self.schedule = self.plan.schedule
        self.writer.set_schedule(self.plan.modified_schedule)

    def modify_schedule(self, method_name: str, *method_arguments: Any) -> None:
        """Apply a method of `Schedule` at the current step, and record it for the checkpoint."""
        self.plan.add_modification(method_name, self._count_steps_exactly(), *method_arguments)
        self.adopt_plan()
        self.move_to(self.step)

    def count_call(self) -> bool:
        """Count a call of `Scheduler.step()`, and return whether the caller must advance by one."""
        self._flush_traced_steps()
        position_change = self._count_position_change()
        if position_change != 1:
            self._move_by(position_change)
        return position_change == 1

    def count_optimizer_step(self, step: OptimizerStep) -> None:
        """Bring the position up to date before an optimizer step that is not on the fast path."""
        counter = self.counter
        counter.leave_fast_path()
        self._move_by(counter.read_overflow_flags())
        self._check_start(step)
        self._move_by(counter.count_optimizer_step(step, self.schedule, self.step))

    def count_completed_steps(self) -> int:
        """Return `step`, plus an optimizer step whose call is still to come."""
        self._flush_traced_steps()
        may_wait = self.counter.has_pending_flags and self._is_cycle_end(self.step + 1)
        return self.step + self.counter.count_uncounted_steps(may_wait=may_wait)

    def restart_at(self, step: int, source: PositionSource) -> None:
        """Continue as if `step` steps had been completed."""
        self.source = source
        self.start_step = step
        self.counter.restart()
        self._start_pending_cooldown(step)
        self.move_to(step)

    def adopt_state(self, state: Mapping[str, Any], source: PositionSource) -> None:
        """Continue from a result of `get_state`, which the plan has loaded."""
        self.adopt_plan()
        self.plateau_state = PlateauState(*state["metric_record"])
        self.restart_at(state["last_epoch"], source)

    def get_state(self) -> dict[str, Any]:
        """Return the step count, the schedule's text and its modifications, as JSON values."""
        state = {
            "lrkit": STATE_FORMAT,
            "last_epoch": self._count_steps_exactly(),
            "schedule": str(self.schedule),
            **self.plan.get_state(),
            "metric_record": list(self.plateau_state),
        }
        # A new scheduler has only the keys of format 1. See `get_state_for_optimizer`.
        if self.counter.has_missing_calls:
            state["has_missing_calls"] = True
        return state

    def get_state_for_optimizer(self) -> dict[str, Any] | None:
        """Return the state to store inside an optimizer's, or None before training has started.

        `torch.distributed.checkpoint` requires a checkpoint to have each entry that a new optimizer
        saves, and older checkpoints do not have this one.
        """
        state = self.get_state()
        is_unchanged = state["last_epoch"] == self.start_step and not self.counter.has_stepped
        return None if is_unchanged and self.source is not PositionSource.OPTIMIZER_STATE else state

    def handle_optimizer_load(self, index: int, saved_position: SavedPosition | None) -> None:
        """Continue after the optimizer at `index` has loaded a state, which is its own if None."""
        counter = self.counter
        counter.leave_fast_path()
        if counter.window_count == 1 and not counter.fast_forward_count:
            counter.restart()  # the load has undone warmup steps
        self.move_to(self.step)
        if saved_position is not None:
            self.resume_from_optimizer(index, saved_position, is_loaded=True)

    def resume_from_optimizer(
        self, index: int, saved_position: SavedPosition, *, is_loaded: bool
    ) -> None:
        """Take the position from the state of the optimizer at `index`, if that is required."""

    def _check_start(self, step: OptimizerStep) -> None:
        """Check or correct the position before an optimizer step."""

    def _may_be_fast_forward(self) -> bool:
        """Return whether the steps since `start_step` may yet turn out to be a fast-forward."""
        return False

    def _count_position_change(self) -> int:
        counter = self.counter
        position_change = counter.count_call(self.step)
        # A snapshot or the end of the loop depends on the exact position at the end of a cycle.
        if counter.has_unread_flags and self._is_cycle_end(self.step + position_change):
            position_change += counter.read_overflow_flags()
        return position_change

    def _count_steps_exactly(self) -> int:
        """Return the completed steps, after waiting for any overflow flag on the device."""
        self._flush_traced_steps()
        self._move_by(self.counter.read_overflow_flags())
        return self.step + self.counter.count_uncounted_steps(may_wait=True)

    def _start_pending_cooldown(self, step: int) -> None:
        if self.plan.is_cooldown_pending:
            self.plan.start_pending_cooldown(step)
            self.adopt_plan()

    def _flush_traced_steps(self) -> None:
        for flush_traced_step in self.traced_step_flushers:
            flush_traced_step()

    def _is_cycle_end(self, step: int) -> bool:
        return self.schedule.timeline.find_cycle(step - 1).end == step

    def _move_by(self, step_count: int) -> None:
        if step_count:
            self.move_to(self.step + step_count)
