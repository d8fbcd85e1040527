"""Group scales for the learning rates that Lightning's finetuning callbacks write."""

import math
from collections.abc import Sequence

from lrkit.errors import ScheduleError
from lrkit.torch.groups import ParamGroupWriter

#: The default ratio of an unfrozen group's learning rate in `unfreeze_and_add_param_group`.
DEFAULT_UNFREEZE_RATIO = 0.1


def convert_written_lrs_to_scales(
    writer: ParamGroupWriter, step: int, unfreeze_ratios: Sequence[float]
) -> None:
    """Set `lr_scale` in the groups whose learning rate a finetuning callback has written.

    A new group whose learning rate is one of `unfreeze_ratios` times the first group's keeps that
    ratio. Any other new group is left to the scheduler's usual rules.

    Args:
        writer: The scheduler's writer.
        step: The number of completed steps.
        unfreeze_ratios: The ratios with which the callbacks add groups.

    Raises:
        ScheduleError: A group was added while the learning rate is 0, so its ratio is unknown.
    """
    lr = writer.value
    first_group, *later_groups = writer.get_registered_groups()
    for group in later_groups:
        unscaled_lr = writer.compute_unscaled_value(group, lr, step)
        if unscaled_lr and not math.isclose(group["lr"], unscaled_lr * writer.get_scale(group)):
            group["lr_scale"] = float(group["lr"]) / unscaled_lr

    for group in writer.get_new_groups():
        if "lr_scale" in group:
            continue
        if not group["lr"] and not lr:
            raise ScheduleError(
                "Layers were unfrozen at a fraction of the current learning rate, which is 0. "
                "Set the schedule's warmup_from or floor above 0."
            )
        if any(math.isclose(group["lr"], ratio * first_group["lr"]) for ratio in unfreeze_ratios):
            unscaled_lr = writer.compute_unscaled_value(first_group, lr, step)
            group["initial_lr"] = first_group["initial_lr"]
            group["lr_scale"] = float(group["lr"]) / unscaled_lr
