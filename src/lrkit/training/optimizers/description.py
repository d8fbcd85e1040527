"""The description of an optimizer in a run's record."""

from collections import defaultdict

from torch import nn
from torch.optim import Optimizer

from lrkit.runs import OptimizerRecord
from lrkit.runs.data_summary import MAX_LISTED_NAMES
from lrkit.schedule.group_scales import compute_group_scales
from lrkit.training.optimizers.airbench import AirbenchMuon


def describe_optimizer(optimizer: Optimizer, model: nn.Module, peak: float) -> OptimizerRecord:
    """Return the class of `optimizer`, and the parameters by their factor of the schedule.

    Args:
        optimizer: An optimizer that has no scheduler yet.
        model: The model that names the parameters.
        peak: The peak of the run's schedule.

    Raises:
        ScheduleError: The groups' learning rates do not determine their factors.
    """
    groups = optimizer.param_groups
    group_scales = compute_group_scales(
        [float(group.get("initial_lr", group["lr"]) or 0) for group in groups],
        [group.get("lr_scale") for group in groups],
        peak,
    )
    parameter_names = {parameter: name for name, parameter in model.named_parameters()}
    names_by_scale = defaultdict(list)
    for group, group_scale in zip(groups, group_scales, strict=True):
        for parameter in group["params"]:
            scale = float(group_scale)
            if isinstance(optimizer, AirbenchMuon):
                scale *= optimizer.get_lr_scale(parameter)
            names_by_scale[scale].append(parameter_names.get(parameter, "(outside the model)"))
    return {
        "name": type(optimizer).__name__,
        "groups": [
            {"lr_scale": scale, "tensor_count": len(names), "names": names[:MAX_LISTED_NAMES]}
            for scale, names in names_by_scale.items()
        ],
    }
