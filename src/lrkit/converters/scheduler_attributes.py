"""Inference of a schedule's length from the attributes of a PyTorch or timm scheduler."""

from collections.abc import Iterator
from typing import Any

#: The attributes that store the total number of `step` calls, in order of precedence.
_TOTAL_ATTRIBUTES = ("T_max", "total_steps", "num_training_steps")
#: The attributes that store a period or a milestone. `gamma` is not a length, but shows that an
#: `ExponentialLR` has no later phase.
_LENGTH_ATTRIBUTES = (
    "step_size",
    "milestones",
    "_milestones",
    "T_0",
    "total_size",
    "decay_t",
    "warmup_t",
    "total_iters",
    "gamma",
    "num_warmup_steps",
    "timescale",
)


def get_children(scheduler: Any) -> list[Any]:
    """Return the schedulers of a `SequentialLR` or a `ChainedScheduler`, or an empty list."""
    return list(getattr(scheduler, "_schedulers", []))


def iterate_schedulers(scheduler: Any) -> Iterator[Any]:
    """Yield `scheduler` and all schedulers nested in it, parents first."""
    yield scheduler
    for child in get_children(scheduler):
        yield from iterate_schedulers(child)


def get_completed_calls(scheduler: Any) -> int:
    """Return the number of `step` calls so far, or 0 if the scheduler does not count them."""
    for nested_scheduler in iterate_schedulers(scheduler):
        if hasattr(nested_scheduler, "last_epoch"):
            return max(int(nested_scheduler.last_epoch), 0)
    return 0


def get_total_calls(scheduler: Any) -> int | None:
    """Return the number of `step` calls after which the schedule ends, or None if unbounded."""
    if hasattr(scheduler, "get_cycle_length"):
        return int(scheduler.get_cycle_length())
    if get_children(scheduler):
        return _get_composite_total_calls(scheduler)
    settings = _get_settings(scheduler)
    if "num_stable_steps" in settings:
        return sum(settings[f"num_{phase}_steps"] for phase in ("warmup", "stable", "decay"))
    for name in _TOTAL_ATTRIBUTES:
        if name in settings:
            return int(settings[name])
    # `ConstantLR` and a rising `LinearLR` are warmups, followed by an unbounded constant phase.
    is_rising = settings.get("start_factor", 1) < settings.get("end_factor", 0)
    is_warmup = "factor" in settings or is_rising
    if "total_iters" in settings and not is_warmup:
        return int(settings["total_iters"])
    return None


def get_setting_lengths(scheduler: Any) -> list[float]:
    """Return the periods and milestones that set the sample count of an unbounded schedule."""
    lengths: list[float] = []
    for nested_scheduler in iterate_schedulers(scheduler):
        lambda_module = getattr(_get_first_lambda(nested_scheduler), "__module__", None)
        if lambda_module == "transformers.optimization":  # its constant schedule has no setting
            lengths.append(1)
        settings = _get_settings(nested_scheduler)
        for name in _LENGTH_ATTRIBUTES:
            value = settings.get(name)
            if value is not None:
                lengths.extend(value if hasattr(value, "__iter__") else [value])
    return lengths


def _get_composite_total_calls(scheduler: Any) -> int | None:
    children = get_children(scheduler)
    milestones = getattr(scheduler, "_milestones", None)
    if milestones:
        last_total = get_total_calls(children[-1])
        return last_total and milestones[-1] + last_total
    totals = [get_total_calls(child) for child in children]
    return None if None in totals else max(filter(None, totals))


def _get_settings(scheduler: Any) -> dict[str, Any]:
    """Return the attributes, and the arguments that Transformers binds to its lambda."""
    return {**vars(scheduler), **getattr(_get_first_lambda(scheduler), "keywords", {})}


def _get_first_lambda(scheduler: Any) -> Any:
    return getattr(scheduler, "lr_lambdas", [None])[0]
