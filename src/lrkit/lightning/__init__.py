"""Schedules in Lightning."""

from collections.abc import Sequence
from typing import Any

from lrkit.errors import require_extra
from lrkit.schedule import ScheduleLike

with require_extra("lightning"):
    from torch.optim import Optimizer

    from lrkit.lightning._compat import set_up_train_loader_early
    from lrkit.lightning.callbacks import add_required_callbacks
    from lrkit.lightning.lr_finder import check_tuner_result
    from lrkit.lightning.scheduler import LightningScheduler
    from lrkit.torch import Plateau

__all__ = ["Plateau", "configure"]


def configure(
    module: Any,
    optimizer: Optimizer | Sequence[Optimizer],
    schedule: ScheduleLike,
    *,
    plateau: Plateau | None = None,
    cooldown: int | str | None = None,
    cooldown_shape: str = "linear",
    **run_length: Any,
) -> Any:
    """Build the return value of `configure_optimizers`.

    Args:
        module: The `LightningModule`. Its `lr_schedulers()` then returns the scheduler.
        optimizer: An optimizer or, in manual optimization, a list of optimizers that step together.
            Each parameter group gets the schedule's value times the group's `lr_scale`.
        schedule: A schedule, its text or a mapping. The trainer provides the total number of steps
            and the number per epoch. Without a peak, each group's learning rate is its peak.
        plateau: The rule by which a logged metric drops the learning rate.
        cooldown: The length of a cooldown that starts at the step from which the run resumes. The
            trainer stops at its end, whatever its `max_steps` and `max_epochs`.
        cooldown_shape: The shape of that cooldown, as in `Schedule.cooldown`.
        **run_length: The arguments of `Schedule.bind` that the trainer does not provide, such as
            `tokens_per_step`.

    Returns:
        A dictionary with the optimizer and the scheduler. For a list of optimizers, a list of
        dictionaries, of which the first has the scheduler.

    Raises:
        ScheduleError: The schedule cannot be bound, the groups' scales are ambiguous, or the peak
            ignores the learning rate that `Tuner.lr_find` has stored in `module`.
    """
    set_up_train_loader_early(module.trainer)
    options = {"plateau": plateau, "cooldown": cooldown, "cooldown_shape": cooldown_shape}
    scheduler = LightningScheduler(module, optimizer, schedule, **options, **run_length)
    check_tuner_result(module, scheduler)
    add_required_callbacks(module.trainer, scheduler)
    configs: list[dict[str, Any]] = [
        {"optimizer": scheduled_optimizer} for scheduled_optimizer in scheduler.optimizers
    ]
    configs[0]["lr_scheduler"] = {"scheduler": scheduler, "interval": "step"}
    return configs[0] if isinstance(optimizer, Optimizer) else configs
