"""Resolving `Settings`: every default is filled in here, once, and then only read."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lrkit.data.dataset import Dataset
from lrkit.errors import InputError, emit_warning
from lrkit.models import registry
from lrkit.models.preset import ModelPreset
from lrkit.schedule import Schedule, ScheduleLike, parse
from lrkit.schedule.peaks import get_max_absolute_lr
from lrkit.training.batches import count_steps_per_epoch
from lrkit.training.schedules import bind_schedule, get_default_step_count, simplify_schedule
from lrkit.training.settings import Settings
from lrkit.training.task import Task

_DEFAULT_DATASET = "mnist1d"
_TASK_OPTIMIZER_DEFAULTS = {"optimizer": "sgd", "momentum": 0.9, "weight_decay": 0.0}


def resolve_data_source(settings: Settings) -> str:
    """Return the name or the absolute path of the dataset."""
    if settings.label and not settings.data:
        raise InputError(f"`label={settings.label}` names a column of a table. Pass `data` too.")
    source = settings.data or _DEFAULT_DATASET
    path = Path(source).expanduser()
    return str(path.resolve()) if path.exists() else source


def resolve_built_in_settings(settings: Settings, dataset: Dataset) -> Settings:
    """Fill in the defaults of a built-in model, and bind the schedule.

    Args:
        settings: The user's settings, without a `task`.
        dataset: The examples that the run trains on.

    Raises:
        InputError: The model, the augmentation or the schedule is invalid for the dataset.
    """
    model_name = (settings.model or registry.DEFAULT_MODELS[dataset.kind]).lower()
    registry.check_model_supports_data(model_name, dataset.kind, dataset.shape)
    preset = registry.get_preset(model_name)
    augmentation = _resolve_augmentation(settings, preset, dataset)
    batch_size = settings.batch_size or preset.batch_size

    steps_per_epoch = count_steps_per_epoch(len(dataset.train.y), batch_size, augmentation)
    default_epochs = preset.get_default_epochs(steps_per_epoch)
    schedule = settings.schedule or simplify_schedule(
        preset.schedule, get_default_step_count(settings, default_epochs, steps_per_epoch)
    )
    schedule_with_peak = fill_preset_peak(schedule, preset, settings.optimizer)
    bound_schedule = bind_schedule(schedule_with_peak, settings, default_epochs, steps_per_epoch)
    optimizer_defaults = {
        "optimizer": preset.optimizer,
        "momentum": preset.momentum,
        "weight_decay": preset.weight_decay,
    }
    return replace(
        settings,
        data=resolve_data_source(settings),
        model=model_name,
        augment=augmentation,
        batch_size=batch_size,
        schedule=str(bound_schedule),
        **_select_unset_fields(settings, optimizer_defaults),
    )


def resolve_task_settings(settings: Settings, task: Task, steps_per_epoch: int) -> Settings:
    """Fill in the defaults of a user's task, and bind the schedule if there is one.

    Args:
        settings: The user's settings.
        task: The result of the function that `settings.task` names.
        steps_per_epoch: The number of batches in an epoch.

    Raises:
        InputError: Both the task and `settings` configure the optimizer, or the schedule is
            invalid for the run length.
    """
    changes = _select_unset_fields(settings, _TASK_OPTIMIZER_DEFAULTS)
    if task.optimizer is not None:
        for name in _TASK_OPTIMIZER_DEFAULTS:
            if name not in changes:
                raise InputError(
                    f"The task provides the optimizer, so omit `{name}={getattr(settings, name)}`."
                )
        changes = {}
    schedule = settings.schedule or task.schedule
    if schedule:
        schedule = fill_task_peak(schedule, task)
        changes["schedule"] = str(bind_schedule(schedule, settings, task.epochs, steps_per_epoch))
    return replace(settings, **changes)


def fill_preset_peak(
    schedule: ScheduleLike, preset: ModelPreset, optimizer: str | None
) -> Schedule:
    """Set a missing peak of `schedule` to the tuned peak of a built-in model.

    Args:
        schedule: The schedule. One that has a peak is returned unchanged.
        preset: The defaults of the model.
        optimizer: The name of the run's optimizer. A warning is emitted if it is not the preset's.
    """
    schedule = parse(schedule)
    if not schedule.has_peak and optimizer not in (None, preset.optimizer):
        emit_warning(
            f"{schedule} has no `peak`, so it uses {preset.peak:g}, which was tuned for "
            f"{preset.optimizer} and not for `optimizer={optimizer}`."
        )
    return schedule.fill_peak(preset.peak)


def fill_task_peak(schedule: ScheduleLike, task: Task) -> Schedule:
    """Set a missing peak of `schedule` to the highest learning rate of the task's optimizer.

    The scheduler keeps the ratios between the parameter groups, so every group peaks at its own
    learning rate.

    Args:
        schedule: The schedule. One that has a peak is returned unchanged.
        task: The user's task.

    Raises:
        InputError: The schedule has no peak, and the task has no optimizer with a learning rate.
    """
    schedule = parse(schedule)
    if schedule.has_peak:
        return schedule
    groups = [] if task.optimizer is None else task.build_optimizer().param_groups
    # A group with an `lr_scale` follows the peak instead of defining it.
    unscaled_groups = [group for group in groups if "lr_scale" not in group]
    lrs = [float(group.get("initial_lr", group["lr"]) or 0) for group in unscaled_groups or groups]
    if not any(lrs):
        raise InputError(
            f"{schedule} has no `peak`, and the task has no optimizer with a learning rate to use "
            "instead. Pass a peak, as in cosine(0.1), or set Task.optimizer."
        )
    if len(set(filter(None, lrs))) > 1 and get_max_absolute_lr(schedule.spec):
        raise InputError(
            f"{schedule} has no `peak` and an absolute learning rate, which a run cannot apply to "
            f'groups with the learning rates {lrs}. Write it as a percentage, as in floor="10%".'
        )
    return schedule.fill_peak(max(lrs))


def _resolve_augmentation(settings: Settings, preset: ModelPreset, dataset: Dataset) -> str:
    if dataset.kind != "image" and settings.augment not in (None, "none"):
        raise InputError(
            f"`augment={settings.augment}` requires image data, got {dataset.kind} data."
        )
    if settings.augment:
        return settings.augment
    # Grayscale images are mostly digits and characters, which a flip would corrupt.
    is_grayscale = dataset.shape[-1] == 1
    return "crop" if is_grayscale and preset.augment != "none" else preset.augment


def _select_unset_fields(settings: Settings, defaults: dict[str, Any]) -> dict[str, Any]:
    """Return the items of `defaults` whose field is None in `settings`."""
    return {name: value for name, value in defaults.items() if getattr(settings, name) is None}
