"""Access to one numeric hyperparameter of an optimizer's parameter groups."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lrkit.errors import ScheduleError, suggest_choice
from lrkit.torch.wrappers import unwrap_optimizer

type ParamGroup = dict[str, Any]

_BETA_INDICES = {"beta1": 0, "beta2": 1}


class Hyperparameter:
    """A number or tensor in each parameter group, and the group entries that accompany it.

    Those are stored in the group, so that they are part of the optimizer's `state_dict`.

    Attributes:
        key: Its name, such as "lr", "momentum" or "beta1".
        group_key: The entry that contains it: "betas" for a beta, and otherwise `key`.
        initial_key: The entry for its value before scheduling, as in PyTorch's schedulers.
        scale_key: The entry for the factor by which the group multiplies the schedule.
        inferred_scale_key: The entry for a copy of the scale, if lrkit inferred it.
        default_key: The entry for the optimizer's default value when the group was scheduled.
        peak_key: The entry for the group's peak under a schedule that states its peak.
        scheduler_state_key: The entry for the scheduler's state, in a saved first group.
    """

    def __init__(self, key: str) -> None:
        self.key = key
        self.group_key = "betas" if key in _BETA_INDICES else key
        self.initial_key = f"initial_{key}"
        self.scale_key = f"{key}_scale"
        self.inferred_scale_key = f"inferred_{key}_scale"
        self.default_key = f"default_{key}"
        self.peak_key = f"peak_{key}"
        self.scheduler_state_key = f"lrkit_{key}_scheduler"

    def validate_group(self, group: ParamGroup) -> None:
        """Raise a `ScheduleError` unless `group` contains a number or a floating-point tensor."""
        value = self.get_value(group)
        if not isinstance(value, int | float | Tensor):
            choices = [*group, *_BETA_INDICES] if "betas" in group else list(group)
            raise ScheduleError(
                f"`key={self.key!r}` is not a number in the optimizer's parameter groups. "
                f"{suggest_choice(self.key, choices)}"
            )
        if isinstance(value, Tensor) and not value.is_floating_point():
            raise ScheduleError(
                f"The optimizer's {self.key} is a tensor of {value.dtype}. Use a floating-point "
                "dtype."
            )

    def get_value(self, group: ParamGroup) -> Any:
        """Return the number or tensor in `group`, or None if it has none."""
        value = group.get(self.group_key)
        if value is not None and self.key in _BETA_INDICES:
            return value[_BETA_INDICES[self.key]]
        return value

    def get_default(self, optimizer: Optimizer) -> float | None:
        """Return the optimizer's default, or None if it is a tensor, which schedulers overwrite."""
        default = self.get_value(optimizer.defaults)
        return float(default) if isinstance(default, int | float) else None

    def replace_value(self, group: ParamGroup, value: float | Tensor) -> None:
        """Store the object `value` in `group`."""
        if self.key in _BETA_INDICES:
            betas = list(group["betas"])
            betas[_BETA_INDICES[self.key]] = value
            group["betas"] = tuple(betas)
        else:
            group[self.key] = value

    def write_value(self, group: ParamGroup, value: float) -> None:
        """Set the value in `group`. A tensor is filled in place, since a compiled step reads it."""
        current_value = self.get_value(group)
        if isinstance(current_value, Tensor):
            current_value.fill_(value)
        else:
            self.replace_value(group, float(value))

    def has_inferred_scale(self, group: ParamGroup) -> bool:
        """Return whether `group` has a scale that lrkit inferred and that is unchanged."""
        scale = group.get(self.scale_key)
        return scale is not None and scale == group.get(self.inferred_scale_key)

    def has_explicit_scale(self, group: ParamGroup) -> bool:
        """Return whether `group` has a scale that lrkit did not infer."""
        return self.scale_key in group and not self.has_inferred_scale(group)


def get_adam_beta2(optimizers: Sequence[Optimizer]) -> float | None:
    """Return β₂ of the first Adam variant that needs a warmup. RAdam has one built in."""
    for optimizer in optimizers:
        class_name = type(unwrap_optimizer(optimizer)).__name__.lower()
        betas = optimizer.param_groups[0].get("betas")
        if betas and "adam" in class_name and "radam" not in class_name:
            return float(betas[1])
    return None
