"""The schedulers of `torch.optim.lr_scheduler` and their subclasses."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from lrkit.converters.interface import ConversionOptions, SampledSchedule
from lrkit.converters.scheduler_attributes import get_children, get_completed_calls
from lrkit.converters.scheduler_replay import is_scheduler, sample_scheduler


def is_supported(source: Any) -> bool:
    return is_scheduler(source) and hasattr(source, "get_last_lr")


def sample_schedule(scheduler: Any, options: ConversionOptions) -> SampledSchedule:
    """Sample a PyTorch scheduler from the start of its run, even if it has already been stepped."""
    counts_epochs = options.interval == "epoch"
    return sample_scheduler(scheduler, options, _iterate_lrs, counts_epochs)


def _iterate_lrs(scheduler: Any) -> Iterator[list[float]]:
    scheduler_class = type(scheduler)
    class_path = f"{scheduler_class.__module__}.{scheduler_class.__name__}"
    if class_path == "torch.optim.lr_scheduler.LambdaLR":
        return _iterate_lambda_lrs(scheduler)
    return _iterate_stepped_lrs(scheduler)


def _iterate_lambda_lrs(scheduler: Any) -> Iterator[list[float]]:
    """Call the lambdas directly, which is several times as fast as `LambdaLR.step`."""
    groups = list(zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True))
    for step in count():
        yield [base_lr * lr_lambda(step) for base_lr, lr_lambda in groups]


def _iterate_stepped_lrs(scheduler: Any) -> Iterator[list[float]]:
    param_groups = scheduler.optimizer.param_groups
    if get_completed_calls(scheduler):
        for group in param_groups:
            group["lr"] = group["initial_lr"]
        _reset_scheduler(scheduler)
    while True:
        yield [group["lr"] for group in param_groups]
        scheduler.step()


def _reset_scheduler(scheduler: Any, is_active: bool = True) -> None:
    """Restore the state after construction. In a `SequentialLR`, only the first child is active."""
    children = get_children(scheduler)
    is_sequential = hasattr(scheduler, "_milestones")
    for index, child in enumerate(children):
        _reset_scheduler(child, is_active and (index == 0 or not is_sequential))
    scheduler.last_epoch = 0 if children else -1
    if hasattr(scheduler, "T_cur"):
        scheduler.T_cur = -1
        scheduler.T_i = scheduler.T_0
    if is_active and not children:
        scheduler._initial_step()
