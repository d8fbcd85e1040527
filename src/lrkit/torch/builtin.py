"""Resuming from the state of a built-in PyTorch scheduler."""

from collections.abc import Iterable, Mapping
from fractions import Fraction
from math import isclose
from typing import Any

from torch.optim import Optimizer

from lrkit.errors import ScheduleError
from lrkit.schedule import Schedule
from lrkit.schedule.units import round_half_up
from lrkit.torch.groups import ParamGroupWriter

#: Built-in schedulers compute a learning rate from the previous one, so errors accumulate.
RELATIVE_TOLERANCE = 1e-5
#: The absolute tolerance, as a fraction of the peak, for learning rates near 0.
ABSOLUTE_TOLERANCE_FRACTION = 1e-12

_SEEK_HINT = "If you know the number of completed steps, pass it to scheduler.seek(…) instead."


def infer_completed_steps(
    state: Mapping[str, Any], schedule: Schedule, writer: ParamGroupWriter
) -> int:
    """Return the number of steps after which a built-in scheduler saved `state`.

    Args:
        state: The scheduler's `state_dict`. Its `last_epoch` may count steps or epochs.
        schedule: The bound schedule to continue with.
        writer: The writer of the optimizer's parameter groups.

    Raises:
        ScheduleError: The saved learning rates match `schedule` in neither unit, or in both.
    """
    if state.keys() == {"last_epoch"}:
        return int(state["last_epoch"])
    if not {"last_epoch", "_last_lr"} <= state.keys():
        raise ScheduleError(
            f"`state_dict` has no last_epoch and _last_lr to resume from. {_SEEK_HINT}"
        )

    saved_count = Fraction(state["last_epoch"])
    units = {Fraction(1), schedule.run_length.steps_per_epoch or Fraction(1)}
    candidate_steps = set()
    for steps_per_count in units:
        step = round_half_up(saved_count * steps_per_count)
        has_matching_lrs = _has_matching_lrs(state, schedule, writer, step)
        if has_matching_lrs and _has_matching_first_drop(state, schedule, step, steps_per_count):
            candidate_steps.add(step)
    if len(candidate_steps) > 1:
        candidate_steps = (candidate_steps & get_step_counts(writer.optimizers)) or candidate_steps

    if not candidate_steps:
        raise _create_mismatch_error(state, schedule, writer)
    if len(candidate_steps) > 1:
        raise ScheduleError(
            f"`state_dict` is from another scheduler, whose last_epoch={float(saved_count):g} may "
            f"count steps or epochs: both agree with {schedule}. {_SEEK_HINT}"
        )
    return candidate_steps.pop()


def _has_matching_lrs(
    state: Mapping[str, Any], schedule: Schedule, writer: ParamGroupWriter, step: int
) -> bool:
    if not 0 <= step <= schedule.timeline.stop:
        return False
    saved_lrs = state["_last_lr"]
    expected_lrs = writer.compute_values(schedule(step), step)
    absolute_tolerance = ABSOLUTE_TOLERANCE_FRACTION * schedule.peak
    return len(saved_lrs) == len(expected_lrs) and all(
        isclose(
            float(saved_lr), expected_lr, rel_tol=RELATIVE_TOLERANCE, abs_tol=absolute_tolerance
        )
        for saved_lr, expected_lr in zip(saved_lrs, expected_lrs, strict=True)
    )


def _has_matching_first_drop(
    state: Mapping[str, Any], schedule: Schedule, step: int, steps_per_count: Fraction
) -> bool:
    """Compare the first drops. Before that drop, the learning rate cannot identify the unit."""
    milestones = [state["step_size"]] if "step_size" in state else list(state.get("milestones", []))
    first_phase = schedule.timeline.resolve_phase(0)
    if not milestones or first_phase.name != "constant" or step >= first_phase.stop:
        return True
    first_milestone = Fraction(min(map(float, milestones)))
    first_drop_step = round_half_up(first_milestone * steps_per_count)
    return min(first_drop_step, schedule.timeline.stop) == first_phase.stop


def get_step_counts(optimizers: Iterable[Optimizer]) -> set[int]:
    """Return the step counts that optimizers such as Adam keep for each parameter."""
    return {
        int(parameter_state["step"])
        for optimizer in optimizers
        for parameter_state in getattr(optimizer, "state", {}).values()
        if isinstance(parameter_state, Mapping) and "step" in parameter_state
    }


def _create_mismatch_error(
    state: Mapping[str, Any], schedule: Schedule, writer: ParamGroupWriter
) -> ScheduleError:
    saved_count = Fraction(state["last_epoch"])
    step = min(max(round_half_up(saved_count), 0), schedule.timeline.stop)
    expected_lrs = writer.compute_values(schedule(step), step)
    hint = _SEEK_HINT
    if not schedule.run_length.steps_per_epoch:
        hint = f"If it counted epochs, pass `steps_per_epoch`. {hint}"
    return ScheduleError(
        f"`state_dict` is from another scheduler, and does not agree with {schedule}: at "
        f"last_epoch={float(saved_count):g}, expected the learning rates "
        f"{_format_lrs(expected_lrs)}, got {_format_lrs(state['_last_lr'])}. {hint}"
    )


def _format_lrs(lrs: Iterable[Any]) -> str:
    return ", ".join(f"{float(lr):.6g}" for lr in lrs)
