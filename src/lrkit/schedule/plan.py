"""The schedule of one run: its binding, its mid-run modifications and its checkpoint."""

from collections.abc import Mapping
from copy import copy
from typing import Any, NamedTuple

from lrkit.errors import ScheduleError
from lrkit.schedule import binding, rebinding
from lrkit.schedule.arguments import parse_shape, to_builtin
from lrkit.schedule.modifications import Modification, apply_modifications, ends_with_cooldown
from lrkit.schedule.parsing import parse
from lrkit.schedule.schedule import Schedule
from lrkit.schedule.units import Length


class SavedPlan(NamedTuple):
    """The part of a checkpoint that describes the schedule.

    Attributes:
        source_text: The schedule as the code stated it, without `bind`, `cooldown` and `drop`.
        base_schedule: The bound schedule, before its modifications.
        step: The number of completed steps.
    """

    source_text: str
    base_schedule: Schedule
    step: int


def get_source_text(state: Mapping[str, Any]) -> str:
    """Return the `source_text` of a `SavedPlan`, from the result of `SchedulePlan.get_state`."""
    return str(state.get("source") or rebinding.strip_run_specifics(parse(state["planned"])))


class SchedulePlan:
    """Derives the schedule that a run applies from the code, the run length and a checkpoint.

    Args:
        schedule: The schedule in the code.
        run_length: The arguments of `Schedule.bind` from the user.
        framework_run_length: The arguments of `Schedule.bind` that the framework reports.
        default_peak: The peak for a `schedule` that omits it.
        cooldown: The length of a cooldown that starts at the step from which the run resumes.
        cooldown_shape: The shape of that cooldown.

    Attributes:
        base_schedule: The bound schedule. It omits the peak if `schedule` does.
        modified_schedule: `base_schedule` with `modifications`.
        schedule: `modified_schedule` with `default_peak` as its peak, if it omits it.
        modifications: The mid-run modifications, in order.

    Raises:
        ScheduleError: The schedule cannot be bound, or the cooldown is invalid.
    """

    base_schedule: Schedule
    modified_schedule: Schedule
    schedule: Schedule

    def __init__(
        self,
        schedule: Schedule,
        run_length: Mapping[str, Any],
        framework_run_length: Mapping[str, Any],
        *,
        default_peak: float | None = None,
        cooldown: int | str | None = None,
        cooldown_shape: str = "linear",
    ) -> None:
        self.cooldown = to_builtin("cooldown", cooldown)
        self.cooldown_shape = cooldown_shape
        if self.cooldown is not None:
            Length.from_argument("cooldown", self.cooldown)
        parse_shape(cooldown_shape)
        self.default_peak = default_peak
        self.run_length = run_length
        self.modifications: list[Modification] = []
        self._code_schedule = schedule
        self._source_text = str(rebinding.strip_run_specifics(self.fill_peak(schedule)))
        self._saved_plan: SavedPlan | None = None
        self.bind_schedule(framework_run_length)

    @property
    def is_cooldown_pending(self) -> bool:
        """Whether `cooldown` is given and has not started, since nothing has been resumed."""
        return self.cooldown is not None and not self._get_cooldowns()

    def fill_peak(self, schedule: Schedule) -> Schedule:
        """Return `schedule` with `default_peak` as its peak, if it omits it."""
        return schedule if self.default_peak is None else schedule.fill_peak(self.default_peak)

    def bind_schedule(self, framework_run_length: Mapping[str, Any]) -> None:
        """Bind the schedule to the run length that the framework reports now.

        Raises:
            ScheduleError: The schedule does not fit, or the completed steps would change.
        """
        self._framework_run_length = framework_run_length
        self._set_schedules(self._resolve_binding(), self.modifications)

    def refit_schedule(self, framework_run_length: Mapping[str, Any]) -> None:
        """Bind the schedule to a run length that was measured during the run, whatever its past.

        Raises:
            ScheduleError: The schedule does not fit. The plan is then unchanged.
        """
        run_length = binding.merge_run_lengths(framework_run_length, self.run_length)
        self._set_schedules(self._code_schedule.bind(**run_length), self.modifications)
        self._framework_run_length = framework_run_length
        self._saved_plan = None

    def check_schedule(self, *, beta2: float | None, is_lr: bool) -> None:
        """Check the schedule against the run, as `binding.bind_to_run` does."""
        schedule = self.fill_peak(self.base_schedule)
        run_length = binding.get_actual_run_length(self._framework_run_length, self.run_length)
        if not self._get_cooldowns() and not self.ends_run_early():
            binding.check_run_length(schedule, run_length, is_lr=is_lr)
        if is_lr and self.cooldown is None:
            binding.report_findings(schedule, beta2)

    def ends_run_early(self) -> bool:
        """Return whether the code has `cooldown`, or one that ends before the stated length."""
        if self.cooldown is not None:
            return True
        run_length = binding.get_actual_run_length(self._framework_run_length, self.run_length)
        run_steps = binding.count_run_steps(self.base_schedule, run_length) or 0
        return (
            ends_with_cooldown(self.base_schedule) and self.base_schedule.timeline.stop < run_steps
        )

    def add_modification(self, method_name: str, step: int, *method_arguments: Any) -> None:
        """Apply a method of `Schedule` at `step`, and record it for the checkpoint."""
        modification = [method_name, step]
        modification += [to_builtin(method_name, argument) for argument in method_arguments]
        self.modified_schedule = apply_modifications(self.modified_schedule, [modification])
        self.schedule = self.fill_peak(self.modified_schedule)
        self.modifications = [*self.modifications, modification]

    def start_pending_cooldown(self, step: int) -> None:
        """Start `cooldown` at `step`, unless it has started or `step` is 0."""
        if self.is_cooldown_pending and step:
            self.add_modification("cooldown", step, self.cooldown, self.cooldown_shape)

    def reject_pending_cooldown(self) -> None:
        """Raise a `ScheduleError` if `cooldown` is given and the run has not resumed."""
        if self.is_cooldown_pending:
            raise ScheduleError(
                f"`cooldown={self.cooldown!r}` starts at the step from which the run resumes, but "
                "this run starts at step 0. Resume from a checkpoint, or omit `cooldown`."
            )

    def get_state(self) -> dict[str, Any]:
        """Return the entries of a checkpoint that `load_state` reads, as JSON values."""
        base_schedule = self.fill_peak(self.base_schedule)
        state: dict[str, Any] = {
            "planned": str(base_schedule),
            "changes": [list(modification) for modification in self.modifications],
        }
        if self._source_text != str(rebinding.strip_run_specifics(base_schedule)):
            state["source"] = self._source_text
        return state

    def load_state(self, state: Mapping[str, Any], step: int) -> str | None:
        """Resume after `step` steps, from the result of `get_state`.

        Returns:
            A warning if the code has changed the saved schedule, and otherwise None.

        Raises:
            ScheduleError: The run length changes the completed steps, or the checkpoint has a
                cooldown other than `cooldown`.
        """
        saved_schedule = parse(state["planned"])
        modifications = [list(modification) for modification in state["changes"]]
        modified_schedule = apply_modifications(saved_schedule, modifications)
        if modifications and self._includes_modifications(modified_schedule):
            saved_schedule = modified_schedule
            modifications = []
        self._saved_plan = SavedPlan(get_source_text(state), saved_schedule, step)
        self.modifications = modifications
        self._reject_other_cooldown()

        base_schedule = self._resolve_binding()
        self._set_schedules(base_schedule, modifications)
        self.start_pending_cooldown(step)
        if not self._is_changed_by_code(base_schedule, self._saved_plan):
            return None
        return (
            f"The checkpoint was saved with {saved_schedule}, but `schedule` is "
            f"{self.fill_peak(base_schedule)}. Training continues with `schedule`."
        )

    def try_load_state(self, state: Mapping[str, Any], step: int) -> bool:
        """Return whether the code continues the saved schedule, and if so call `load_state`."""
        try:
            is_continued = copy(self).load_state(state, step) is None
        except ScheduleError:
            return False
        if is_continued:
            self.load_state(state, step)
        return is_continued

    def discard_loaded_state(self) -> None:
        """Return to the schedule in the code, as if `load_state` had not been called."""
        self._saved_plan = None
        self.modifications = []
        self.bind_schedule(self._framework_run_length)

    def _set_schedules(self, base_schedule: Schedule, modifications: list[Modification]) -> None:
        self.modified_schedule = apply_modifications(base_schedule, modifications)
        self.schedule = self.fill_peak(self.modified_schedule)
        self.base_schedule = base_schedule

    def _get_cooldowns(self) -> list[Modification]:
        return [
            modification for modification in self.modifications if modification[0] == "cooldown"
        ]

    def _bind_code_schedule(self) -> Schedule:
        run_length = binding.merge_run_lengths(self._framework_run_length, self.run_length)
        return self._code_schedule.bind(**run_length)

    def _includes_modifications(self, saved_schedule: Schedule) -> bool:
        """Return whether the code states the modifications that `saved_schedule` has."""
        return self.fill_peak(self._bind_code_schedule()) == saved_schedule or (
            rebinding.get_written_modifications(self._code_schedule)
            == rebinding.get_written_modifications(saved_schedule)
        )

    def _reject_other_cooldown(self) -> None:
        cooldowns = self._get_cooldowns()
        if self.cooldown is None or not cooldowns:
            return
        _, start, length, shape = cooldowns[-1]
        saved_length = Length.from_argument("length", length)
        requested_length = Length.from_argument("cooldown", self.cooldown)
        is_same_length = saved_length[:2] == requested_length[:2]  # the amount and the unit
        if not is_same_length or parse_shape(shape) != parse_shape(self.cooldown_shape):
            raise ScheduleError(
                f"The checkpoint is within a {shape} cooldown of {length!r} from step {start}, but "
                f"the code has `cooldown={self.cooldown!r}` and `cooldown_shape="
                f"{self.cooldown_shape!r}`. Pass the saved values, or resume from a checkpoint "
                "before that cooldown."
            )

    def _resolve_binding(self) -> Schedule:
        """Return the code's schedule, bound so that a resumed run keeps its completed steps."""
        schedule = self._bind_code_schedule()
        saved_plan = self._saved_plan
        if saved_plan is None or saved_plan.source_text != self._source_text:
            return schedule
        has_cooldown = self.cooldown is not None or bool(self._get_cooldowns())
        bindings = list(
            rebinding.iterate_bindings(
                schedule, saved_plan.base_schedule, has_cooldown=has_cooldown
            )
        )
        for bound_schedule in bindings:
            if self._find_changed_step(bound_schedule, saved_plan) is None:
                return bound_schedule
        if self._has_edited_arguments(schedule, saved_plan.base_schedule):
            return bindings[0]
        raise self._create_changed_past_error(schedule, saved_plan)

    def _find_changed_step(self, schedule: Schedule, saved_plan: SavedPlan) -> int | None:
        # The base schedule does not apply after the start of a cooldown.
        step_count = min([saved_plan.step, *(start for _, start, *_ in self._get_cooldowns())])
        return rebinding.find_changed_step(
            self.fill_peak(schedule), saved_plan.base_schedule, step_count
        )

    def _has_edited_arguments(self, schedule: Schedule, saved_schedule: Schedule) -> bool:
        """Return whether the schedule's text states another modification or another total."""
        written_modifications = rebinding.get_written_modifications(schedule)
        if written_modifications != rebinding.get_written_modifications(saved_schedule):
            return True
        stated_length = self._code_schedule.run_length
        has_same_units = all(
            getattr(schedule.run_length, name) == getattr(saved_schedule.run_length, name)
            for name in ("steps_per_epoch", "tokens_per_step")
        )
        is_total_stated = bool(stated_length.steps or stated_length.epochs)
        return is_total_stated and has_same_units and not schedule.uses_unit("%")

    def _is_changed_by_code(self, schedule: Schedule, saved_plan: SavedPlan) -> bool:
        """Return whether `schedule` does more than continue or extend the saved schedule."""
        if self.fill_peak(schedule) == saved_plan.base_schedule:
            return False
        saved_calls = rebinding.get_written_modifications(saved_plan.base_schedule)
        return (
            saved_plan.source_text != self._source_text
            or rebinding.get_written_modifications(schedule)[: len(saved_calls)] != saved_calls
            or self._find_changed_step(schedule, saved_plan) is not None
        )

    def _create_changed_past_error(
        self, schedule: Schedule, saved_plan: SavedPlan
    ) -> ScheduleError:
        step = self._find_changed_step(schedule, saved_plan) or 0
        saved_lr, lr = (
            bound_schedule(min(step, bound_schedule.timeline.stop))
            for bound_schedule in (saved_plan.base_schedule, self.fill_peak(schedule))
        )
        return ScheduleError(
            f"The checkpoint has completed {saved_plan.step} steps of {saved_plan.base_schedule}, "
            f"but the run's length now gives {schedule}, which changes them: at step {step}, "
            f"expected learning rate {saved_lr:.6g}, got {lr:.6g}. Restore the run's length. To "
            "end earlier, pass `cooldown`. To continue on the new curve, write its `total` in the "
            "schedule."
        )
