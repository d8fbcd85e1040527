"""The lookup of the schedulers that train a model."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING
from weakref import WeakSet

from torch import Tensor
from torch.optim import Optimizer

from lrkit.torch.wrappers import list_nested_optimizers, list_parameters

if TYPE_CHECKING:
    from lrkit.torch.scheduler import Scheduler

_lr_schedulers: "WeakSet[Scheduler]" = WeakSet()


def register_scheduler(scheduler: "Scheduler") -> None:
    """Make a learning-rate scheduler visible to `find_schedulers`, without keeping it alive."""
    _lr_schedulers.add(scheduler)


def find_schedulers(
    parameters: Iterable[Tensor], optimizers: Iterable[Optimizer] = ()
) -> "list[Scheduler]":
    """Return the active learning-rate schedulers of any of `parameters` or `optimizers`.

    An optimizer under ZeRO holds flat partitions or no parameters, so only its identity matches.
    The order is arbitrary, and the cost is proportional to the number of parameters.
    """
    object_ids = {*map(id, parameters), *map(id, optimizers)}
    return [
        scheduler
        for scheduler in list(_lr_schedulers)
        if scheduler.is_active and not object_ids.isdisjoint(_iterate_scheduled_ids(scheduler))
    ]


def _iterate_scheduled_ids(scheduler: "Scheduler") -> Iterator[int]:
    """Yield the `id` of each optimizer and each parameter that `scheduler` controls."""
    for optimizer in scheduler.optimizers:
        yield from map(id, list_nested_optimizers(optimizer))
        yield from map(id, list_parameters(optimizer))
