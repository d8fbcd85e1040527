"""The reports that the adapters of Transformers and Lightning make about a run."""

import inspect
import logging

from lrkit.errors import emit_warning
from lrkit.schedule.group_scales import is_same_lr
from lrkit.torch.scheduler import Scheduler
from lrkit.torch.wrappers import unwrap_optimizer

#: A last learning rate this close to the end value, as a fraction of the peak, counts as reached.
END_TOLERANCE_FRACTION = 0.01
#: A loss scaler skips up to this many steps at the start, while its scale falls from 2**16.
MAX_INITIAL_SKIPS = 16
#: Skipped steps beyond those are reported if they exceed this fraction of the run.
MAX_SKIPPED_FRACTION = 0.1

_logger = logging.getLogger(__name__)


def log_replaced_lr(scheduler: Scheduler, default_lr: float | None = None) -> None:
    """Log that the schedule's peak replaces a learning rate that was passed to the optimizer.

    This is no error: the groups' learning rates only give their scales, as in plain PyTorch.

    Args:
        scheduler: A scheduler whose schedule states its peak.
        default_lr: The learning rate that a trainer passes to the optimizer by default.
    """
    optimizer = unwrap_optimizer(scheduler.optimizer)
    lr_parameter = inspect.signature(type(optimizer)).parameters.get("lr")
    initial_lrs = [group["initial_lr"] for group in optimizer.param_groups]
    peak = scheduler.schedule.peak
    is_default = initial_lrs[0] in (default_lr, lr_parameter and lr_parameter.default)
    if not is_default and not any(is_same_lr(lr, peak) for lr in initial_lrs):
        _logger.warning(
            "lrkit: the peak of %s, %g, replaces the optimizer's lr=%g. To train at that value, "
            "omit the schedule's peak.",
            scheduler.schedule,
            peak,
            initial_lrs[0],
        )


def warn_on_truncation(scheduler: Scheduler, explanation: str) -> None:
    """Emit a warning if training has ended away from the schedule's end value.

    Args:
        scheduler: The scheduler, after its last step.
        explanation: The sentences that give the cause and the fix.
    """
    schedule = scheduler.schedule
    step = scheduler.last_epoch
    if schedule.total is None or step >= schedule.total:
        return
    lr = schedule(step)
    if abs(lr - schedule(schedule.total)) > END_TOLERANCE_FRACTION * schedule.peak:
        emit_warning(
            f"Training ended at step {step} of {schedule.total}, at the learning rate {lr:.3g}, "
            f"which is {lr / schedule.peak:.0%} of the peak of {schedule}. {explanation}"
        )


def warn_on_skipped_steps(scheduler: Scheduler, attempted_steps: int) -> None:
    """Emit a warning if so many steps were skipped that the schedule has not reached its end."""
    skipped_steps = attempted_steps - scheduler.last_epoch
    if skipped_steps > MAX_INITIAL_SKIPS + MAX_SKIPPED_FRACTION * attempted_steps:
        warn_on_truncation(
            scheduler,
            f"{skipped_steps} of {attempted_steps} steps changed no weights, and were not counted. "
            "If that is intended, pass the number of real steps as `steps`.",
        )
