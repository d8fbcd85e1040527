"""What an optimizer's saved state says about the position in the schedule."""

import json
from collections.abc import Mapping
from math import isclose
from typing import Any, NamedTuple

from torch.optim import Optimizer

from lrkit.schedule import Schedule
from lrkit.schedule.group_scales import is_same_lr
from lrkit.schedule.plan import get_source_text
from lrkit.torch.builtin import ABSOLUTE_TOLERANCE_FRACTION, RELATIVE_TOLERANCE, get_step_counts
from lrkit.torch.groups import ParamGroupWriter
from lrkit.torch.hyperparameter import Hyperparameter


class SavedPosition(NamedTuple):
    """The evidence in a loaded optimizer.

    Attributes:
        scheduler_state: The state of the lrkit scheduler at the time of saving, if it had one.
        lrs: Each group's saved learning rate. It is empty if `scheduler_state` is known.
        step_count: The number of steps that an optimizer such as Adam has counted, or 0.
        has_state: Whether the optimizer has any state from earlier steps.
        had_scheduler: Whether a scheduler of any kind controlled the optimizer.
        has_changed_lrs: Whether that scheduler had moved a learning rate away from its peak.
    """

    scheduler_state: dict[str, Any] | None = None
    lrs: tuple[float, ...] = ()
    step_count: int = 0
    has_state: bool = False
    had_scheduler: bool = False
    has_changed_lrs: bool = False


class OptimizerEvidence(NamedTuple):
    """A loaded optimizer state that is from the middle of a run.

    Attributes:
        description: A phrase that says why, for error messages.
        step: The position that it proves, or None.
        source_text: The schedule to which `step` refers, or None for the current one.
    """

    description: str
    step: int | None = None
    source_text: str | None = None


def store_scheduler_state(
    optimizer_state: Mapping[str, Any],
    hyperparameter: Hyperparameter,
    scheduler_state: Mapping[str, Any],
) -> None:
    """Add `scheduler_state` to the first parameter group of an optimizer's `state_dict`.

    PyTorch and the sharded checkpoint formats keep a string there, whereas they drop or reject a
    new top-level key.
    """
    group = optimizer_state["param_groups"][0]
    value = hyperparameter.get_value(group)
    entry = {**scheduler_state, "value": value if isinstance(value, float) else None}
    group[hyperparameter.scheduler_state_key] = json.dumps(entry)


def _pop_scheduler_state(
    optimizer: Optimizer, hyperparameter: Hyperparameter
) -> dict[str, Any] | None:
    """Remove and return the scheduler's state that `optimizer` has loaded, unless it is stale.

    It is stale if the optimizer has since trained under another library's scheduler.
    """
    group = optimizer.param_groups[0]
    text = group.pop(hyperparameter.scheduler_state_key, None)
    if text is None:
        return None
    scheduler_state: dict[str, Any] = json.loads(text)
    saved_value = scheduler_state.pop("value")
    is_current = saved_value is None or saved_value == hyperparameter.get_value(group)
    return scheduler_state if is_current else None


def read_saved_position(optimizer: Optimizer, hyperparameter: Hyperparameter) -> SavedPosition:
    """Return the evidence in a loaded `optimizer`, before the scheduler writes to its groups."""
    scheduler_state = _pop_scheduler_state(optimizer, hyperparameter)
    if scheduler_state is not None or hyperparameter.key != "lr":
        return SavedPosition(scheduler_state)
    step_counts = get_step_counts([optimizer])
    step_count = max(step_counts, default=0)
    had_scheduler = any("initial_lr" in group for group in optimizer.param_groups)
    if not step_count and not had_scheduler:
        return SavedPosition()
    lrs = tuple(float(group["lr"]) for group in optimizer.param_groups)
    peaks = [
        float(group.get("peak_lr", group.get("initial_lr", lr)))
        for group, lr in zip(optimizer.param_groups, lrs, strict=True)
    ]
    return SavedPosition(
        lrs=lrs,
        step_count=step_count,
        has_state=bool(step_count if step_counts else any(optimizer.state.values())),
        had_scheduler=had_scheduler,
        has_changed_lrs=not all(map(is_same_lr, lrs, peaks)),
    )


def describe_scheduler_state(scheduler_state: dict[str, Any]) -> OptimizerEvidence:
    """Return the evidence of the scheduler's state inside an optimizer's state."""
    step = scheduler_state["last_epoch"]
    description = f"step {step} of {scheduler_state['schedule']}"
    return OptimizerEvidence(description, step, get_source_text(scheduler_state))


def infer_evidence(
    saved_position: SavedPosition,
    schedule: Schedule,
    writer: ParamGroupWriter,
    optimizer_index: int,
    *,
    is_loaded: bool,
) -> OptimizerEvidence | None:
    """Return what the learning rates and the step count of an optimizer show, or None.

    Args:
        saved_position: The evidence in an optimizer without a scheduler's state.
        schedule: The bound schedule.
        writer: The scheduler's writer.
        optimizer_index: The index of the optimizer among the writer's.
        is_loaded: Whether the optimizer is known to have loaded a state. Otherwise it may have
            been trained in this process, and the schedule may be its next phase.
    """
    if not saved_position.lrs:
        return None
    groups = writer.optimizers[optimizer_index].param_groups
    tolerance = ABSOLUTE_TOLERANCE_FRACTION * schedule.peak

    def has_lrs_of_step(step: int) -> bool:
        value = schedule(step)
        lrs = [
            writer.compute_unscaled_value(group, value, step) * writer.get_scale(group)
            for group in groups
        ]
        return all(
            isclose(saved_lr, lr, rel_tol=RELATIVE_TOLERANCE, abs_tol=tolerance)
            for saved_lr, lr in zip(saved_position.lrs, lrs, strict=True)
        )

    step_count = saved_position.step_count
    description = f"lr={saved_position.lrs[0]:g}"
    if step_count:
        description += f" after {step_count} steps"
    has_start_lrs = has_lrs_of_step(0)
    # A learning rate that is equal at the two neighboring steps says nothing about the position.
    if 0 < step_count < schedule.timeline.stop and has_lrs_of_step(step_count):
        is_unique = not has_lrs_of_step(step_count - 1) and not has_lrs_of_step(step_count + 1)
        if is_unique and not has_start_lrs and (is_loaded or saved_position.had_scheduler):
            return OptimizerEvidence(description, step_count)
    has_scheduled_lrs = saved_position.has_changed_lrs and not has_start_lrs
    if is_loaded and (saved_position.has_state or has_scheduled_lrs):
        return OptimizerEvidence(description)
    return None
