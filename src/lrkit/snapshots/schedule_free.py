"""The evaluation weights of a schedule-free optimizer, which differ from its training weights."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from lrkit.errors import InputError
from lrkit.torch.wrappers import list_nested_wrappers, list_parameters


def select_schedule_free(optimizers: Iterable[Any]) -> list[Any]:
    """Return the schedule-free optimizers among or inside `optimizers`.

    Raises:
        InputError: One of `optimizers` is inside a `ScheduleFreeWrapper` that is not among them.
    """
    candidates = {
        id(candidate): candidate
        for optimizer in optimizers
        for candidate in list_nested_wrappers(optimizer)
    }.values()
    selected_optimizers = [
        candidate for candidate in candidates if _get_train_mode(candidate) is not None
    ]
    known_state_ids = {id(optimizer.state) for optimizer in selected_optimizers}
    for optimizer in candidates:
        if _has_stepped_in_wrapper(optimizer) and id(optimizer.state) not in known_state_ids:
            raise InputError(
                f"The model's {type(optimizer).__name__} is inside a ScheduleFreeWrapper, and only "
                "the wrapper can compute the weights that are evaluated. Pass it to Snapshots as "
                "`optimizer`."
            )
    return selected_optimizers


def may_be_wrapped(optimizer: Optimizer) -> bool:
    """Return whether `optimizer` has the state of a `ScheduleFreeWrapper`, also during its step."""
    has_iterate = any("z" in state for state in optimizer.state.values())
    return has_iterate and "weight_sum" not in optimizer.defaults


@contextmanager
def use_evaluation_weights(optimizers: Iterable[Any]) -> Iterator[bool]:
    """Put schedule-free optimizers in eval mode inside the block, and yield whether any was not.

    `train()` does not exactly invert `eval()`, so the parameters are restored from a copy.
    """
    training_optimizers = [optimizer for optimizer in optimizers if _get_train_mode(optimizer)]
    training_weights = [
        (parameter, parameter.detach().clone())
        for optimizer in training_optimizers
        for parameter in list_parameters(optimizer)
        if parameter in optimizer.state
    ]
    try:
        for optimizer in training_optimizers:
            optimizer.eval()
        yield bool(training_optimizers)
    finally:
        for optimizer in training_optimizers:
            optimizer.train()
        with torch.no_grad():
            for parameter, training_weight in training_weights:
                parameter.copy_(training_weight)


def _has_stepped_in_wrapper(optimizer: Any) -> bool:
    return (
        isinstance(optimizer, Optimizer)
        and any("weight_sum" in group for group in optimizer.param_groups)
        and may_be_wrapped(optimizer)
    )


def _get_train_mode(optimizer: Any) -> bool | None:
    """Return whether a schedule-free optimizer is in train mode, or None for any other."""
    if hasattr(optimizer, "optimizer") or not hasattr(optimizer, "eval"):
        return None
    if hasattr(optimizer, "train_mode"):
        return bool(optimizer.train_mode)
    modes = [group["train_mode"] for group in optimizer.param_groups if "train_mode" in group]
    return any(modes) if modes else None
