"""Schedules that omit their peak, so that each parameter group's initial value is its peak."""

from collections.abc import Sequence
from typing import override

from torch import Tensor
from torch.optim import Optimizer

from lrkit.errors import ScheduleError, emit_warning
from lrkit.schedule import Schedule
from lrkit.schedule.arguments import to_builtin, validate_number
from lrkit.schedule.group_scales import is_same_lr
from lrkit.schedule.peaks import get_max_absolute_lr
from lrkit.torch.groups import ParamGroupWriter, SavedGroup
from lrkit.torch.hyperparameter import Hyperparameter, ParamGroup


def reconcile_initial_values(optimizer: Optimizer, hyperparameter: Hyperparameter) -> None:
    """Check the initial values that an earlier scheduler or a loaded state left in the groups.

    Loading a state replaces the groups but not the optimizer's default. If that default has changed
    since a group took its initial value from it, the group gets the new default.

    Raises:
        ScheduleError: An earlier schedule had another peak than a group's initial value.
    """
    key = hyperparameter.key
    default = hyperparameter.get_default(optimizer)
    for group in optimizer.param_groups:
        if hyperparameter.initial_key not in group:
            continue
        initial_value = group[hyperparameter.initial_key]
        saved_default = group.get(hyperparameter.default_key)
        has_new_default = None not in (default, saved_default) and default != saved_default
        if has_new_default and initial_value in (saved_default, default):
            group[hyperparameter.initial_key] = default
            group.pop(hyperparameter.peak_key, None)
            if initial_value != default:
                _warn_of_changed_peak(key, initial_value, group[hyperparameter.initial_key])
        elif hyperparameter.peak_key in group:
            scale = (
                group[hyperparameter.scale_key] if hyperparameter.has_explicit_scale(group) else 1
            )
            earlier_peak = group[hyperparameter.peak_key]
            if not is_same_lr(earlier_peak, initial_value * scale):
                raise ScheduleError(
                    f"`schedule` has no peak, and a parameter group has two candidates: its "
                    f"{key}={initial_value:g}, and {earlier_peak:g} from an earlier schedule. Pass "
                    "a peak to the schedule."
                )


def _warn_of_changed_peak(key: str, saved_peak: float, peak: float) -> None:
    emit_warning(
        f"A parameter group was saved with the peak {key}={saved_peak:g}, but the code has "
        f"{key}={peak:g}. The code's value applies."
    )


def get_reference_peak(optimizers: Sequence[Optimizer], hyperparameter: Hyperparameter) -> float:
    """Return the first initial value above 0, which becomes the peak of `Scheduler.schedule`.

    Raises:
        ScheduleError: The value is 0 in every group.
    """
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            initial_value = group.get(hyperparameter.initial_key, hyperparameter.get_value(group))
            if initial_value:
                return float(initial_value)
    raise ScheduleError(
        f"`schedule` has no peak, and {hyperparameter.key} is 0 in every parameter group. Pass a "
        f"peak to the schedule, or set the optimizer's {hyperparameter.key}."
    )


class PeaklessGroupWriter(ParamGroupWriter):
    """Schedules each group with its initial value as the peak, times its scale.

    Args:
        optimizers: The optimizers.
        hyperparameter: The scheduled hyperparameter.
        schedule: The bound schedule, without a peak.
        peak: The peak of the schedule from which the methods' `value` arguments come.

    Raises:
        ScheduleError: A group's peak is invalid or ambiguous. The groups are then unchanged.
    """

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        hyperparameter: Hyperparameter,
        schedule: Schedule,
        peak: float,
    ) -> None:
        # With an absolute `floor` or `warmup_from`, each peak needs a separate schedule.
        self._is_proportional = get_max_absolute_lr(schedule.spec) == 0
        self._schedules_by_peak: dict[float, Schedule] = {}
        super().__init__(optimizers, hyperparameter, schedule, peak)

    @override
    def set_schedule(self, schedule: Schedule) -> None:
        super().set_schedule(schedule)
        self._schedules_by_peak.clear()

    @override
    def restore_groups(self, optimizer: Optimizer, saved_groups: Sequence[SavedGroup]) -> None:
        initial_key = self.hyperparameter.initial_key
        loaded_peaks = [group.get(initial_key) for group in optimizer.param_groups]
        super().restore_groups(optimizer, saved_groups)
        for group, loaded_peak in zip(optimizer.param_groups, loaded_peaks, strict=True):
            peak = group.get(initial_key)
            # `Scheduler.load_state_dict` reports a change of the reference peak.
            if loaded_peak not in (None, peak) and peak not in (None, self._peak):
                _warn_of_changed_peak(self.hyperparameter.key, loaded_peak, peak)

    @override
    def compute_unscaled_value(self, group: ParamGroup, value: float, step: int) -> float:
        group_peak: float = group[self.hyperparameter.initial_key]
        if group_peak == self._peak:
            return value
        if self._is_multiple_of_reference(group_peak):
            return value / self._peak * group_peak  # in this order, the peak itself is exact
        schedule = self._get_filled_schedule(group_peak)
        return schedule(min(step, schedule.timeline.stop))

    @override
    def try_write_lrs(self, value: float) -> bool:
        # This inlines `compute_unscaled_value`: a call per group would double the time of a step.
        if not self._has_fast_path:
            return False
        reference_peak = self._peak
        try:
            for group in self._group_source.param_groups:
                peak = group["initial_lr"]
                lr = value if peak == reference_peak else value / reference_peak * peak
                if "lr_scale" in group:
                    lr *= group["lr_scale"]
                if type(group["lr"]) is float:
                    group["lr"] = lr
                elif type(group["lr"]) is Tensor:
                    group["lr"].fill_(lr)
                else:
                    return False
        except KeyError:
            return False
        self.value = value
        return True

    @override
    def _get_unscaled_peak(self, group: ParamGroup) -> float:
        group_peak = group[self.hyperparameter.initial_key]
        return self._get_filled_schedule(group_peak).peak if group_peak else 0.0

    @override
    def _supports_fast_path(self) -> bool:
        initial_key = self.hyperparameter.initial_key
        return super()._supports_fast_path() and all(
            self._is_multiple_of_reference(group[initial_key]) for group in self.get_groups()
        )

    @override
    def _has_required_entries(self, group: ParamGroup) -> bool:
        hyperparameter = self.hyperparameter
        return hyperparameter.initial_key in group and not hyperparameter.has_inferred_scale(group)

    @override
    def _initialize_groups(
        self, new_groups: Sequence[ParamGroup], registered_groups: Sequence[ParamGroup]
    ) -> None:
        hyperparameter = self.hyperparameter
        scale_key = hyperparameter.scale_key
        new_entries = []
        for group in new_groups:
            if registered_groups:
                self._reject_ambiguous_zero(group)
            group_peak, scale = self._resolve_initial_value(group, registered_groups)
            if hyperparameter.has_explicit_scale(group):
                scale = validate_number(
                    scale_key, to_builtin(scale_key, group[scale_key]), allow_zero=True
                )
            entries = {hyperparameter.initial_key: self._validate_peak(group_peak)}
            if scale not in (None, 1.0):
                entries[scale_key] = scale
            new_entries.append(entries)
        self._reject_repeated_scale([*registered_groups, *new_entries])

        for group, entries in zip(new_groups, new_entries, strict=True):
            # A scale that an earlier scheduler inferred is a ratio that the peaks already have.
            if hyperparameter.has_inferred_scale(group):
                del group[scale_key]
            group.pop(hyperparameter.inferred_scale_key, None)
            group.pop(hyperparameter.peak_key, None)
            group.update(entries)

    def _is_multiple_of_reference(self, group_peak: float) -> bool:
        """Return whether a group's values are a constant multiple of `Scheduler.schedule`."""
        return self._is_proportional or group_peak in (self._peak, 0.0)

    def _get_filled_schedule(self, group_peak: float) -> Schedule:
        if group_peak not in self._schedules_by_peak:
            self._schedules_by_peak[group_peak] = self._schedule.fill_peak(group_peak)
        return self._schedules_by_peak[group_peak]

    def _validate_peak(self, group_peak: float) -> float:
        key = self.hyperparameter.key
        validate_number(key, group_peak, allow_zero=True)
        if not self._is_multiple_of_reference(group_peak):
            try:
                self._get_filled_schedule(group_peak)
            except ScheduleError as error:
                raise ScheduleError(
                    f"A parameter group has {key}={group_peak:g}, which is its peak in "
                    f"{self._schedule}. {error}"
                ) from error
        return group_peak

    def _reject_ambiguous_zero(self, added_group: ParamGroup) -> None:
        hyperparameter = self.hyperparameter
        if hyperparameter.key != "lr" or hyperparameter.initial_key in added_group:
            return
        lr = added_group["lr"]
        if not lr and not self.value and not self._is_default_value(lr):
            raise ScheduleError(
                "A parameter group was added with lr=0 while the scheduled learning rate is 0, so "
                'it may be frozen or a copy. Set its "initial_lr" to its peak, or to 0.'
            )

    def _reject_repeated_scale(self, groups: Sequence[ParamGroup]) -> None:
        """Reject a group whose initial value appears to include its scale already."""
        key = self.hyperparameter.key
        initial_key = self.hyperparameter.initial_key
        unscaled_peaks = {group[initial_key] for group in groups if self.get_scale(group) == 1}
        for group in groups:
            scale = self.get_scale(group)
            if scale == 1 or not group[initial_key]:
                continue
            for unscaled_peak in unscaled_peaks:
                if is_same_lr(group[initial_key], scale * unscaled_peak):
                    raise ScheduleError(
                        f"A parameter group has {key}={group[initial_key]:g} and {key}_scale="
                        f"{scale:g}, which is already its ratio to {key}={unscaled_peak:g}. As "
                        "`schedule` has no peak, the ratio would apply twice. Remove the group's "
                        f'"{key}_scale", or pass a peak to the schedule.'
                    )
