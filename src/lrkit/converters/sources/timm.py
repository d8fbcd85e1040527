"""The schedulers of timm, which take the epoch or the step as an argument."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from lrkit.converters.interface import ConversionOptions, SampledSchedule
from lrkit.converters.scheduler_replay import is_scheduler, sample_scheduler


def is_supported(source: Any) -> bool:
    return is_scheduler(source) and hasattr(source, "step_update")


def sample_schedule(scheduler: Any, options: ConversionOptions) -> SampledSchedule:
    """Sample a timm scheduler, whose `t_in_epochs` replaces `options.interval`."""
    return sample_scheduler(scheduler, options, _iterate_lrs, counts_epochs=scheduler.t_in_epochs)


def _iterate_lrs(scheduler: Any) -> Iterator[list[float]]:
    set_position = scheduler.step if scheduler.t_in_epochs else scheduler.step_update
    for position in count():
        set_position(position)
        yield [group["lr"] for group in scheduler.optimizer.param_groups]
