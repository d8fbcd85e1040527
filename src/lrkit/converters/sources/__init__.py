"""One module for each library or trainer whose schedules can be converted.

To add a source, write a module with the two functions of `lrkit.converters.interface.SourceModule`
and list it in `_SOURCE_MODULES`. It receives a file or a dictionary as a `Configuration`.
"""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from lrkit.converters.configuration import Configuration, load_settings
from lrkit.converters.interface import ConversionOptions, SampledSchedule, SourceModule
from lrkit.converters.scheduler_replay import is_scheduler
from lrkit.converters.sources import deepspeed, function, keras, pytorch, timm, transformers
from lrkit.errors import ScheduleError
from lrkit.schedule import Schedule

#: The first module that supports a source converts it, so specific ones precede general ones.
_SOURCE_MODULES: tuple[SourceModule, ...] = (
    timm,
    pytorch,
    keras,
    function,
    deepspeed,
    transformers,
)


def read_source(source: Any, options: ConversionOptions) -> SampledSchedule | Schedule:
    """Sample `source` with the module that supports it.

    Args:
        source: Anything that `lrkit.convert` takes.
        options: The user's arguments.

    Returns:
        The samples, or the schedule itself if `source` is an lrkit schedule or adapter.

    Raises:
        ScheduleError: No module supports `source`, or sampling it fails.
    """
    source = getattr(source, "scheduler", source)  # unwraps Accelerate's scheduler
    schedule = getattr(source, "schedule", source)
    if isinstance(schedule, Schedule):
        return schedule
    source = _wrap_configuration(source)
    for module in _SOURCE_MODULES:
        if module.is_supported(source):
            return module.sample_schedule(source, options)
    if isinstance(source, Configuration):
        raise ScheduleError(
            "The configuration has no schedule: neither the learning_rate or lr_scheduler_type of "
            'Transformers, nor the "scheduler" of DeepSpeed. For the log of a run, use lrkit audit.'
        )
    raise ScheduleError(
        "`source` must be a scheduler, a function of the step, TrainingArguments, or a "
        f"Transformers or DeepSpeed configuration, got {type(source).__name__}."
    )


def _wrap_configuration(source: Any) -> Any:
    """Convert a path, `TrainingArguments` or a mapping to a `Configuration`. Keep other sources."""
    if isinstance(source, str | PathLike):
        path = Path(source).expanduser()
        return Configuration(load_settings(path), path.parent)
    if isinstance(source, Mapping):
        return Configuration(source)
    if hasattr(source, "lr_scheduler_type") and not (is_scheduler(source) or callable(source)):
        return Configuration(vars(source))
    return source
