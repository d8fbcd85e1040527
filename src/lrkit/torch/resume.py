"""The driver of a hand-written loop, whose start follows from the loaded states and the calls."""

from collections.abc import Mapping
from typing import Any, override

from lrkit.errors import ScheduleError
from lrkit.schedule.modifications import ends_with_cooldown
from lrkit.schedule.plan import SchedulePlan, get_source_text
from lrkit.torch import _compat
from lrkit.torch.driver import PositionSource, ScheduleDriver
from lrkit.torch.groups import ParamGroupWriter
from lrkit.torch.loop_checks import (
    create_extra_call_error,
    create_missing_calls_error,
    warn_on_discarded_overwrite,
)
from lrkit.torch.plateau import PlateauState
from lrkit.torch.saved_position import (
    OptimizerEvidence,
    SavedPosition,
    describe_scheduler_state,
    infer_evidence,
)
from lrkit.torch.step_counter import OptimizerStep, StepCounter


class ResumingDriver(ScheduleDriver):
    """Resumes from an optimizer's state too, and checks that all sources of the position agree.

    The states may be loaded in any order, so a disagreement is an error only when training starts.
    """

    def __init__(self, plan: SchedulePlan, writer: ParamGroupWriter, counter: StepCounter) -> None:
        super().__init__(plan, writer, counter)
        self._evidence: dict[int, OptimizerEvidence] = {}  # by the optimizer's index
        self._loaded_state: Mapping[str, Any] = {}

    @override
    def restart_at(self, step: int, source: PositionSource) -> None:
        if (
            self.source is PositionSource.OPTIMIZER_STATE
            and source is PositionSource.SEEK
            and step == 0
        ):
            self.plan.discard_loaded_state()
            self.plateau_state = PlateauState()
            self.adopt_plan()
        self._loaded_state = {}
        super().restart_at(step, source)

    @override
    def adopt_state(self, state: Mapping[str, Any], source: PositionSource) -> None:
        super().adopt_state(state, source)
        self._loaded_state = state

    @override
    def resume_from_optimizer(
        self, index: int, saved_position: SavedPosition, *, is_loaded: bool
    ) -> None:
        state = saved_position.scheduler_state
        if state is None:
            evidence = infer_evidence(
                saved_position, self.schedule, self.writer, index, is_loaded=is_loaded
            )
        else:
            evidence = describe_scheduler_state(state)
        self._evidence.pop(index, None)
        if evidence is None or evidence.step == 0:
            return
        self._evidence[index] = evidence
        is_explicit = self.source in (PositionSource.SCHEDULER_STATE, PositionSource.SEEK)
        if evidence.step is None or is_explicit or not self.counter.is_starting:
            return
        if state is None:
            self.restart_at(evidence.step, PositionSource.OPTIMIZER_STATE)
        elif self.plan.try_load_state(state, evidence.step):
            self.adopt_state(state, PositionSource.OPTIMIZER_STATE)

    @override
    def count_optimizer_step(self, step: OptimizerStep) -> None:
        is_resuming = self.step > 0 and self.counter.window_count == 0
        if is_resuming and step.is_overwritten and not _compat.has_swa_scheduler(step.optimizer):
            # Code that resets `lr` after a load would otherwise make one step at the peak.
            warn_on_discarded_overwrite(self.writer.hyperparameter.key)
            self.move_to(self.step)
            step = step._replace(is_overwritten=False)
        super().count_optimizer_step(step)
        has_ended = self.step >= self.schedule.timeline.stop and ends_with_cooldown(self.schedule)
        if not has_ended or self._may_be_fast_forward():
            return
        if self.writer.value == 0 and self.plan.ends_run_early():
            raise ScheduleError(
                f"The cooldown of {self.schedule} has ended, so this step would train at a "
                "learning rate of 0. Stop the loop when `scheduler.is_cooled_down` is true."
            )

    @override
    def _may_be_fast_forward(self) -> bool:
        # A fast-forward may precede each call with a dummy step, as built-in schedulers require.
        return (
            self.source is PositionSource.OPTIMIZER_STATE
            and not self.counter.has_applied_gradients
            and self.counter.applied_step_count <= self.start_step
        )

    @override
    def _count_position_change(self) -> int:
        position_change = super()._count_position_change()
        counter = self.counter
        if self._may_be_fast_forward():
            counter.leave_fast_path()  # the first step with gradients must be reported
        if not self._is_fast_forward_redundant():
            return position_change
        counter.leave_fast_path()
        call_count = counter.fast_forward_count + counter.window_count
        return max(self._count_steps_without_fast_forward(), call_count) - self.step

    @override
    def _check_start(self, step: OptimizerStep) -> None:
        counter = self.counter
        is_fast_forward_complete = (
            self._may_be_fast_forward() and counter.applied_step_count == self.start_step
        )
        if is_fast_forward_complete and step.has_gradients:
            counter.restart()
            self.move_to(self.start_step)
        if not counter.is_starting:
            self._evidence.clear()
            return
        if not (step.has_gradients or counter.window_count or counter.fast_forward_count):
            return  # a dummy step may precede the loading of the states
        if self._is_fast_forward_redundant():
            self.move_to(self._count_steps_without_fast_forward())
            counter.fast_forward_count = 0
        self._check_position()
        if counter.fast_forward_count:
            self._start_pending_cooldown(self.step)
            self.move_to(self.step)
        self.plan.reject_pending_cooldown()

    def _is_fast_forward_redundant(self) -> bool:
        """Return whether the loop fast-forwards to a step that the optimizer's state has given."""
        return self.source is PositionSource.OPTIMIZER_STATE and self.counter.fast_forward_count > 0

    def _count_steps_without_fast_forward(self) -> int:
        counter = self.counter
        return self.start_step + (0 if counter.has_dummy_step else counter.applied_step_count)

    def _check_position(self) -> None:
        """Raise if the position is unknown or ambiguous, or if two sources disagree."""
        if self._loaded_state.get("has_missing_calls"):
            raise create_missing_calls_error()
        if self.source is PositionSource.OPTIMIZER_STATE:
            if self.start_step >= self.schedule.timeline.stop:
                raise ScheduleError(
                    f"The optimizer's state is from step {self.start_step}, at which "
                    f"{self.schedule} has ended. To start the schedule anew with this state, call "
                    "scheduler.seek(0). To train on at its end value, call "
                    f"scheduler.seek({self.start_step})."
                )
        elif self.counter.fast_forward_count:
            _check_fast_forward(self.counter)
        elif self.source is PositionSource.DEFAULT and self._evidence:
            description = next(iter(self._evidence.values())).description
            raise ScheduleError(
                f"The optimizer's state is from the middle of a run ({description}), but "
                f"{self.schedule} would start at step 0. Load the scheduler's state as well, or "
                "call scheduler.seek(updates) with the number of completed steps. To start the "
                "schedule anew with this optimizer state, call scheduler.seek(0)."
            )
        if self.source in (PositionSource.OPTIMIZER_STATE, PositionSource.SCHEDULER_STATE):
            self._check_evidence(self.step if self.counter.fast_forward_count else self.start_step)

    def _check_evidence(self, step: int) -> None:
        source_text = get_source_text(self._loaded_state) if self._loaded_state else None
        for evidence in self._evidence.values():
            is_same_schedule = evidence.source_text in (None, source_text)
            if is_same_schedule and evidence.step not in (None, step):
                raise ScheduleError(
                    f"The scheduler resumes at step {step}, but an optimizer's state is from step "
                    f"{evidence.step}. Load all states from the same checkpoint, or call "
                    "scheduler.seek(updates) with the step from which to continue."
                )


def _check_fast_forward(counter: StepCounter) -> None:
    if counter.fast_forward_count == 1 and not counter.has_dummy_step:
        raise create_extra_call_error(is_before_first_step=counter.window_count == 0)
    if _compat.is_accelerate_initialized() and _compat.is_accelerate_distributed():
        raise ScheduleError(
            "scheduler.step() was called to fast-forward the schedule, but Accelerate repeats each "
            "call of a prepared scheduler once per process. Call scheduler.seek(updates) on the "
            "Scheduler instead."
        )
