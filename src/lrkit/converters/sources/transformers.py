"""The settings of the Transformers `Trainer`, as `TrainingArguments`, a dictionary or a file."""

import json
import math
import reprlib
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from lrkit.converters.configuration import (
    Configuration,
    Settings,
    convert_numeric_string,
    get_number,
)
from lrkit.converters.interface import (
    ConversionOptions,
    SampledSchedule,
    create_missing_length_error,
    get_sample_count,
)
from lrkit.converters.sources import pytorch
from lrkit.errors import ScheduleError, require_extra, suggest_choice
from lrkit.schedule.units import RunLength

#: A section with one of these keys contains the `Trainer`'s settings.
_TRAINER_KEYS = ("learning_rate", "lr_scheduler_type", "lr_scheduler")
_UNBOUNDED_SCHEDULER_TYPES = ("constant", "constant_with_warmup", "inverse_sqrt")
#: The defaults of `TrainingArguments`.
_DEFAULT_SCHEDULER_TYPE = "linear"
_DEFAULT_LEARNING_RATE = 5e-5
_DEFAULT_EPOCHS = 3


def is_supported(source: Any) -> bool:
    return isinstance(source, Configuration) and bool(find_trainer_section(source))


def sample_schedule(configuration: Configuration, options: ConversionOptions) -> SampledSchedule:
    """Sample the scheduler that the `Trainer` would build from `configuration`."""
    settings, total_steps = resolve_trainer_settings(configuration, options)
    scheduler_type = _get_scheduler_type(settings)
    peak = get_number(settings, "learning_rate", _DEFAULT_LEARNING_RATE)
    if total_steps:
        total_steps = get_sample_count("The run", total_steps)
    elif scheduler_type not in _UNBOUNDED_SCHEDULER_TYPES and "plateau" not in scheduler_type:
        raise create_missing_length_error("The configuration")
    scheduler = _build_scheduler(scheduler_type, peak, settings, total_steps)
    run_length = RunLength(Fraction(total_steps) if total_steps else None)
    sampled_schedule = pytorch.sample_schedule(scheduler, ConversionOptions(run_length))
    notes = list(sampled_schedule.notes)
    if settings.get("learning_rate") is None:
        notes.append(f"The configuration has no learning_rate, so the Trainer's {peak:g} is used.")
    return sampled_schedule._replace(name=f"Transformers' {scheduler_type}", notes=notes)


def find_trainer_section(configuration: Configuration) -> Settings:
    """Return the `Trainer`'s settings: the top level, a section in it, or an empty mapping.

    Raises:
        ScheduleError: Several sections contain such settings.
    """
    settings = configuration.settings
    if _has_trainer_key(settings):
        return settings
    sections = [
        value
        for value in settings.values()
        if isinstance(value, Mapping) and _has_trainer_key(value)
    ]
    if len(sections) > 1:
        raise ScheduleError(
            f"Expected one section with a learning_rate, got {len(sections)}. "
            "Convert one at a time."
        )
    return sections[0] if sections else {}


def resolve_trainer_settings(
    configuration: Configuration, options: ConversionOptions
) -> tuple[Settings, int | None]:
    """Combine the `Trainer`'s settings with the user's arguments, which take precedence.

    Args:
        configuration: The configuration, which need not have a section for the `Trainer`.
        options: The user's arguments.

    Returns:
        The settings, and the number of steps of the run or None if it is unknown.
    """
    section = find_trainer_section(configuration)
    settings = {**section, **options.trainer_overrides}
    total_steps = options.get_total_steps()
    if total_steps:
        return settings, total_steps
    max_steps = get_number(settings, "max_steps", -1)
    if max_steps > 0:
        return settings, int(max_steps)
    steps_per_epoch = options.run_length.steps_per_epoch
    if section and steps_per_epoch:
        default_epochs = get_number(settings, "num_epochs", _DEFAULT_EPOCHS)
        epochs = get_number(settings, "num_train_epochs", default_epochs)
        return settings, math.ceil(epochs * math.ceil(steps_per_epoch))
    return settings, None


def get_warmup_steps(settings: Settings, total_steps: int | None) -> int:
    """Return the `Trainer`'s warmup. A `warmup_steps` below 1 is a fraction, as `warmup_ratio` is.

    Raises:
        ScheduleError: The warmup is negative, or is a fraction of an unknown length.
    """
    warmup_steps = get_number(settings, "warmup_steps", 0)
    if warmup_steps >= 1:
        return int(warmup_steps)
    fraction = warmup_steps or get_number(settings, "warmup_ratio", 0)
    if fraction < 0:
        raise ScheduleError(f"The warmup must be non-negative, got {fraction:g}.")
    if fraction and not total_steps:
        raise create_missing_length_error("The configuration")
    return math.ceil((total_steps or 0) * fraction)


def _has_trainer_key(settings: Settings) -> bool:
    return any(key in settings for key in _TRAINER_KEYS)


def _get_scheduler_type(settings: Settings) -> str:
    value = settings.get("lr_scheduler_type") or settings.get("lr_scheduler")
    name = getattr(value, "value", value) or _DEFAULT_SCHEDULER_TYPE  # `value` may be an enum
    if not isinstance(name, str):
        raise ScheduleError(f"lr_scheduler_type must be a string, got {reprlib.repr(name)}.")
    return name.strip().lower()


def _build_scheduler(
    scheduler_type: str, peak: float, settings: Settings, total_steps: int | None
) -> Any:
    warmup_steps = get_warmup_steps(settings, total_steps)
    with require_extra("transformers"):
        import torch
        from transformers import SchedulerType, get_scheduler
    valid_types = [member.value for member in SchedulerType]
    if scheduler_type not in valid_types:
        hint = suggest_choice(scheduler_type, valid_types)
        raise ScheduleError(f"lr_scheduler_type={scheduler_type!r:.60} is unknown. {hint}")
    try:
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=peak)
        scheduler_kwargs = _get_scheduler_kwargs(settings)
        return get_scheduler(scheduler_type, optimizer, warmup_steps, total_steps, scheduler_kwargs)
    except (ValueError, TypeError, AttributeError, ArithmeticError) as error:
        raise ScheduleError(
            f"Transformers rejects these settings for {scheduler_type}: {error}"
        ) from None


def _get_scheduler_kwargs(settings: Settings) -> dict[str, Any]:
    kwargs = settings.get("lr_scheduler_kwargs") or {}
    if isinstance(kwargs, str):
        kwargs = json.loads(kwargs)
    return {name: convert_numeric_string(value) for name, value in kwargs.items()}
