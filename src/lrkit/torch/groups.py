"""The scales of an optimizer's parameter groups, and writing a schedule's value into them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import disable
from torch.optim import Optimizer

from lrkit.schedule import Schedule
from lrkit.schedule.group_scales import compute_group_scales
from lrkit.torch.hyperparameter import Hyperparameter, ParamGroup


class SavedGroup(NamedTuple):
    """The entries of a parameter group that `Optimizer.load_state_dict` is about to replace.

    Attributes:
        value: The hyperparameter's number or tensor.
        entries: The initial value and the scales, where the group has them.
        is_original: Whether the group existed when the scheduler was built.
    """

    value: Any
    entries: dict[str, float]
    is_original: bool


class _OptimizerList:
    """Presents the parameter groups of several optimizers as those of one."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers

    @property
    def param_groups(self) -> list[ParamGroup]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]


class ParamGroupWriter:
    """Writes the schedule's value times its scale into each parameter group of `optimizers`.

    Groups are never cached, because `Optimizer.load_state_dict` replaces them.

    Args:
        optimizers: The optimizers.
        hyperparameter: The scheduled hyperparameter.
        schedule: The bound schedule.
        peak: The peak of the schedule from which the methods' `value` arguments come.

    Attributes:
        value: The schedule's value that was last written.

    Raises:
        ScheduleError: The scales are ambiguous. The groups are then unchanged.
    """

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        hyperparameter: Hyperparameter,
        schedule: Schedule,
        peak: float,
    ) -> None:
        self.optimizers = optimizers
        self._group_source = optimizers[0] if len(optimizers) == 1 else _OptimizerList(optimizers)
        self.hyperparameter = hyperparameter
        self.value = 0.0
        self._schedule = schedule
        self._peak = peak
        self._has_fast_path = False
        self._registered_counts = [0] * len(optimizers)
        self._register_new_groups()
        self._original_counts = self._registered_counts

    def set_schedule(self, schedule: Schedule) -> None:
        """Replace the schedule after it was modified or bound again."""
        self._schedule = schedule

    def get_groups(self) -> list[ParamGroup]:
        """Return the groups of all optimizers, in order."""
        return list(self._group_source.param_groups)

    def get_new_groups(self) -> list[ParamGroup]:
        """Return the groups that were added or replaced, and are not registered yet."""
        return [
            group
            for optimizer, group_count in zip(self.optimizers, self._registered_counts, strict=True)
            for index, group in enumerate(optimizer.param_groups)
            if index >= group_count or not self._has_required_entries(group)
        ]

    def get_registered_groups(self) -> list[ParamGroup]:
        """Return the groups that have an initial value and a scale."""
        new_group_ids = set(map(id, self.get_new_groups()))
        return [group for group in self.get_groups() if id(group) not in new_group_ids]

    def get_current_values(self, step: int) -> list[float]:
        """Return the value that each group's next step uses, without reading a device tensor."""
        groups = self._schedule_added_groups(step)
        values = [group[self.hyperparameter.group_key] for group in groups]
        if set(map(type, values)) == {float}:
            return values
        return self.compute_values(self.value, step)

    def compute_values(self, value: float, step: int) -> list[float]:
        """Return each group's value at `step`, where the schedule's value is `value`."""
        self._register_new_groups()
        return [
            self.compute_unscaled_value(group, value, step) * self.get_scale(group)
            for group in self.get_groups()
        ]

    def compute_unscaled_value(self, group: ParamGroup, value: float, step: int) -> float:
        """Return the value that a registered `group` would have at `step` with a scale of 1."""
        return value

    def get_scale(self, group: ParamGroup) -> float:
        """Return the scale of a registered `group`."""
        return float(group.get(self.hyperparameter.scale_key, 1.0))

    def compute_peaks(self, step: int) -> list[float]:
        """Return each group's highest value. `step` is the number of completed steps."""
        groups = self._schedule_added_groups(step)
        return [self._get_unscaled_peak(group) * self.get_scale(group) for group in groups]

    @disable  # type: ignore[untyped-decorator]
    def write_values(self, value: float, step: int) -> None:
        """Register any new groups, and write the result of `compute_values` into all groups."""
        group_values = self.compute_values(value, step)
        for group, group_value in zip(self.get_groups(), group_values, strict=True):
            self.hyperparameter.write_value(group, group_value)
        self.value = value
        self._has_fast_path = self._supports_fast_path()

    def try_write_lrs(self, value: float) -> bool:
        """Write the learning rates by the fast path that `Scheduler.step` takes.

        Returns:
            False if `write_values` must be called instead, as for a new group.
        """
        if not self._has_fast_path:
            return False
        try:
            for group in self._group_source.param_groups:
                if type(group["lr"]) is float:
                    group["lr"] = value * group["lr_scale"]
                elif type(group["lr"]) is Tensor:
                    group["lr"].fill_(value * group["lr_scale"])
                else:
                    return False
        except KeyError:
            return False
        self.value = value
        return True

    def save_groups(self, optimizer_index: int) -> list[SavedGroup]:
        """Return what `restore_groups` needs after an optimizer has loaded a state."""
        optimizer = self.optimizers[optimizer_index]
        original_count = self._original_counts[optimizer_index]
        return [
            SavedGroup(
                value=self.hyperparameter.get_value(group),
                entries={key: group[key] for key in self._entry_keys if key in group},
                is_original=index < original_count,
            )
            for index, group in enumerate(optimizer.param_groups)
        ]

    def restore_groups(self, optimizer: Optimizer, saved_groups: Sequence[SavedGroup]) -> None:
        """Replace the loaded initial values, scales and tensors with those in `saved_groups`.

        A group that was added later keeps the loaded entries, apart from an explicit scale: the
        code may have derived its value from the learning rate at the time.
        """
        hyperparameter = self.hyperparameter
        for group, saved_group in zip(optimizer.param_groups, saved_groups, strict=True):
            hyperparameter.replace_value(group, saved_group.value)
            if saved_group.is_original or not self._has_required_entries(group):
                for key in self._entry_keys:
                    group.pop(key, None)
                group.update(saved_group.entries)
            elif hyperparameter.has_explicit_scale(saved_group.entries):
                group[hyperparameter.scale_key] = saved_group.entries[hyperparameter.scale_key]

    @property
    def _entry_keys(self) -> tuple[str, ...]:
        hyperparameter = self.hyperparameter
        return (
            hyperparameter.initial_key,
            hyperparameter.scale_key,
            hyperparameter.inferred_scale_key,
            hyperparameter.default_key,
            hyperparameter.peak_key,
        )

    def _get_unscaled_peak(self, group: ParamGroup) -> float:
        return self._schedule.peak

    def _supports_fast_path(self) -> bool:
        return self.hyperparameter.key == "lr"

    def _has_required_entries(self, group: ParamGroup) -> bool:
        return self.hyperparameter.scale_key in group and self.hyperparameter.initial_key in group

    def _schedule_added_groups(self, step: int) -> list[ParamGroup]:
        """Write the current values if a group was added, and return all groups."""
        groups = self.get_groups()
        if len(groups) != sum(self._registered_counts):
            self.write_values(self.value, step)
        return groups

    def _register_new_groups(self) -> None:
        new_groups = self.get_new_groups()
        if not new_groups:
            return
        self._initialize_groups(new_groups, self.get_registered_groups())
        for optimizer in self.optimizers:
            default = self.hyperparameter.get_default(optimizer)
            for group in optimizer.param_groups:
                group[self.hyperparameter.default_key] = default
        self._registered_counts = [len(optimizer.param_groups) for optimizer in self.optimizers]
        self._has_fast_path = False  # until `write_values` has checked the new groups
        self._split_shared_tensors()

    def _initialize_groups(
        self, new_groups: Sequence[ParamGroup], registered_groups: Sequence[ParamGroup]
    ) -> None:
        """Store the initial value and the scale in each of `new_groups`."""
        hyperparameter = self.hyperparameter
        initial_values = []
        known_scales = []
        for group in new_groups:
            initial_value, copied_scale = self._resolve_initial_value(group, registered_groups)
            initial_values.append(initial_value)
            known_scales.append(group.get(hyperparameter.scale_key, copied_scale))
        scales = self._infer_scales(initial_values, known_scales, registered_groups)

        for group, initial_value, scale in zip(new_groups, initial_values, scales, strict=True):
            if hyperparameter.scale_key not in group:
                group[hyperparameter.inferred_scale_key] = scale
            group[hyperparameter.scale_key] = scale
            group[hyperparameter.initial_key] = initial_value
            group[hyperparameter.peak_key] = self._peak * scale

    def _infer_scales(
        self,
        initial_values: Sequence[float],
        known_scales: Sequence[float | None],
        registered_groups: Sequence[ParamGroup],
    ) -> list[float]:
        """Complete `known_scales`, consistently with the scales of `registered_groups`."""
        hyperparameter = self.hyperparameter
        scales_by_initial_value = {
            group[hyperparameter.initial_key]: self.get_scale(group)
            for group in registered_groups
            if hyperparameter.has_inferred_scale(group)
        }
        all_initial_values = [group[hyperparameter.initial_key] for group in registered_groups]
        if hyperparameter.key != "lr" and any([*all_initial_values, *initial_values]):
            scales_by_initial_value[0.0] = 0.0  # a group without weight decay keeps a value of 0
        scales = [
            scales_by_initial_value.get(initial_value) if scale is None else scale
            for initial_value, scale in zip(initial_values, known_scales, strict=True)
        ]

        # One registered group with a scale of 1 is the reference for the remaining ratios.
        reference_values = [
            group[hyperparameter.initial_key]
            for group in registered_groups
            if self.get_scale(group) == 1
        ][:1]
        reference_count = len(reference_values)
        return compute_group_scales(
            [*reference_values, *initial_values],
            [None] * reference_count + scales,
            self._peak,
            hyperparameter.key,
        )[reference_count:]

    def _resolve_initial_value(
        self, group: ParamGroup, registered_groups: Sequence[ParamGroup]
    ) -> tuple[float, float | None]:
        """Return a new group's value before scheduling, and the scale of the group that it copies.

        A group that is added with the current value of a registered group follows that group. For
        any other group, the scale is None.
        """
        hyperparameter = self.hyperparameter
        initial_key = hyperparameter.initial_key
        if initial_key in group:
            return float(group[initial_key]), None

        value = hyperparameter.get_value(group)
        if self._is_default_value(value):
            for other_group in registered_groups:
                if isinstance(value, Tensor) and hyperparameter.get_value(other_group) is value:
                    return other_group[initial_key], None  # the default tensor has been overwritten
        elif value and all(value != other_group[initial_key] for other_group in registered_groups):
            for other_group in registered_groups:
                if float(value) in self._get_recent_values(other_group):
                    return other_group[initial_key], self.get_scale(other_group)
        return float(value), None

    def _get_recent_values(self, group: ParamGroup) -> tuple[float, float]:
        """Return a group's value, and its value before an unfinished `try_write_lrs`."""
        current_value = float(self.hyperparameter.get_value(group))
        if not self._has_fast_path:
            return current_value, current_value
        # On the fast path, a group's value depends on the step only through `self.value`.
        unscaled_value = self.compute_unscaled_value(group, self.value, step=0)
        return current_value, unscaled_value * self.get_scale(group)

    def _is_default_value(self, value: float | Tensor) -> bool:
        """Return whether `value` is the object that an optimizer assigns to groups by default."""
        return any(
            value is self.hyperparameter.get_value(optimizer.defaults)
            for optimizer in self.optimizers
        )

    def _split_shared_tensors(self) -> None:
        """Clone the tensor that `SGD(groups, lr=tensor)` shares among groups of unequal scales."""
        scales_by_tensor_id: dict[int, float] = {}
        for group in self.get_groups():
            value = self.hyperparameter.get_value(group)
            if isinstance(value, Tensor):
                first_scale = scales_by_tensor_id.setdefault(id(value), self.get_scale(group))
                if first_scale != self.get_scale(group):
                    self.hyperparameter.replace_value(group, value.clone())
