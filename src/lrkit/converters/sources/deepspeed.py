"""The "scheduler" section of a DeepSpeed configuration, alone or referenced by a `Trainer`'s.

The formulas are those of DeepSpeed 0.20.4, so that DeepSpeed need not be installed.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lrkit.array_types import FloatArray
from lrkit.converters.configuration import Configuration, Settings, get_number, load_settings
from lrkit.converters.interface import ConversionOptions, SampledSchedule, get_sample_count
from lrkit.converters.samples import LrSamples
from lrkit.converters.sources.transformers import (
    find_trainer_section,
    get_warmup_steps,
    resolve_trainer_settings,
)
from lrkit.errors import ScheduleError

#: The defaults of DeepSpeed's parameters.
_DEFAULT_WARMUP_STEPS = 1000
_MIN_WARMUP_STEPS = 2
_DEFAULT_LR = 1e-3
_DEFAULT_COSINE_MIN_RATIO = 1e-4
_DEFAULT_STEP_SIZE = 2000
#: The argument of `convert` that supplies each "auto" length. All other values are learning rates.
_ARGUMENTS_BY_PARAMETER = {"total_num_steps": "steps", "warmup_num_steps": "warmup_steps"}


@dataclass(frozen=True)
class _SchedulerParams:
    """The scheduler's "params" plus the optimizer's "lr", and the sources of "auto" values."""

    values: Settings
    trainer_settings: Settings
    total_steps: int | None

    def resolve_number(self, name: str, default: float | None = None) -> float:
        """Return a numeric parameter. Replace "auto" as the Transformers `Trainer` does."""
        if self.values.get(name) != "auto":
            return get_number(self.values, name, default)
        trainer_keys = self.trainer_settings.keys()
        if name == "warmup_min_lr":
            return 0
        if name == "total_num_steps" and self.total_steps:
            return self.total_steps
        if name == "warmup_num_steps" and trainer_keys & {"warmup_steps", "warmup_ratio"}:
            return max(1, get_warmup_steps(self.trainer_settings, self.total_steps))
        if name in ("lr", "warmup_max_lr") and "learning_rate" in trainer_keys:
            return get_number(self.trainer_settings, "learning_rate")
        argument = _ARGUMENTS_BY_PARAMETER.get(name, "learning_rate")
        raise ScheduleError(
            f'DeepSpeed\'s {name} is "auto" or is left to the trainer. Pass `{argument}`.'
        )


def is_supported(source: Any) -> bool:
    if not isinstance(source, Configuration):
        return False
    settings = _load_deepspeed_settings(source)
    return isinstance(settings, Mapping) and isinstance(settings.get("scheduler"), Mapping)


def sample_schedule(configuration: Configuration, options: ConversionOptions) -> SampledSchedule:
    """Compute the learning rates of the DeepSpeed scheduler in `configuration`."""
    trainer_settings, total_steps = resolve_trainer_settings(configuration, options)
    settings = _load_deepspeed_settings(configuration)
    scheduler_type = _get_scheduler_type(settings["scheduler"])
    name = f"DeepSpeed's {scheduler_type}"
    optimizer_lr = _get_section_params(settings, "optimizer").get("lr") or "auto"
    values = {**_get_section_params(settings, "scheduler"), "lr": optimizer_lr}
    params = _SchedulerParams(values, trainer_settings, total_steps)

    setting_lengths = []
    if scheduler_type == "WarmupLR":
        setting_lengths.append(params.resolve_number("warmup_num_steps", _DEFAULT_WARMUP_STEPS))
    elif scheduler_type in ("WarmupDecayLR", "WarmupCosineLR"):
        total_steps = total_steps or int(params.resolve_number("total_num_steps"))
    steps = np.arange(get_sample_count(name, total_steps, setting_lengths), dtype=np.float64)
    with np.errstate(all="ignore"):
        samples = LrSamples.from_values(name, _FORMULAS[scheduler_type](steps, params))
    notes = []
    if scheduler_type == "OneCycle" and values.get("cycle_momentum", True):
        notes.append(f'{name} also schedules β₁. Use a Scheduler with key="beta1" for that.')
    return SampledSchedule(name, samples, is_unbounded=not total_steps, notes=notes)


def _load_deepspeed_settings(configuration: Configuration) -> Any:
    """Return the `Trainer`'s "deepspeed" setting, loaded if it is a path, or else the top level."""
    settings = find_trainer_section(configuration).get("deepspeed") or configuration.settings
    if not isinstance(settings, str):
        return settings
    path = Path(settings)
    return load_settings(path if path.exists() else configuration.directory / path)


def _get_scheduler_type(section: Settings) -> str:
    scheduler_type = section.get("type")
    if not isinstance(scheduler_type, str):
        raise ScheduleError('DeepSpeed\'s "scheduler" has no "type". Add one, such as "WarmupLR".')
    if scheduler_type not in _FORMULAS:
        raise ScheduleError(
            f"DeepSpeed's scheduler type must be one of {', '.join(map(repr, _FORMULAS))}, got "
            f"{scheduler_type!r:.60}. If it is a PyTorch scheduler, convert the scheduler object."
        )
    return scheduler_type


def _get_section_params(settings: Settings, section_name: str) -> Settings:
    section = settings.get(section_name)
    if not isinstance(section, Mapping):
        return {}
    params = section.get("params") or {}
    if not isinstance(params, Mapping):
        raise ScheduleError(
            f'The "params" of DeepSpeed\'s {section_name} must be a mapping, '
            f"got {type(params).__name__}."
        )
    return params


def _resolve_warmup_steps(params: _SchedulerParams) -> float:
    return max(_MIN_WARMUP_STEPS, params.resolve_number("warmup_num_steps", _DEFAULT_WARMUP_STEPS))


def _compute_warmup_fractions(iterations: FloatArray, params: _SchedulerParams) -> FloatArray:
    """Return the progress from 0 to 1, for DeepSpeed's `iterations`, which start at −1."""
    warmup_steps = _resolve_warmup_steps(params)
    if params.values.get("warmup_type") == "linear":
        fractions = iterations / warmup_steps
    else:
        fractions = np.log(iterations + 1) / np.log(warmup_steps)
    return np.where(iterations < warmup_steps, np.maximum(np.nan_to_num(fractions), 0), 1)


def _compute_warmup_lrs(steps: FloatArray, params: _SchedulerParams) -> FloatArray:
    min_lr = params.resolve_number("warmup_min_lr", 0)
    max_lr = params.resolve_number("warmup_max_lr", -1)
    if max_lr < 0:
        max_lr = params.resolve_number("lr")
    return min_lr + (max_lr - min_lr) * _compute_warmup_fractions(steps - 1, params)


def _compute_warmup_decay_lrs(steps: FloatArray, params: _SchedulerParams) -> FloatArray:
    iterations = steps - 1
    warmup_steps = _resolve_warmup_steps(params)
    total_steps = params.resolve_number("total_num_steps")
    min_lr = params.resolve_number("warmup_min_lr", 0)
    max_lr = params.resolve_number("warmup_max_lr", _DEFAULT_LR)
    warmup_fractions = _compute_warmup_fractions(iterations, params)
    decay_fractions = np.maximum((total_steps - iterations) / max(1, total_steps - warmup_steps), 0)
    fractions = np.where(iterations < warmup_steps, warmup_fractions, decay_fractions)
    return min_lr + (max_lr - min_lr) * fractions


def _compute_warmup_cosine_lrs(steps: FloatArray, params: _SchedulerParams) -> FloatArray:
    iterations = steps - 1
    warmup_steps = _resolve_warmup_steps(params)
    decay_steps = max(1, params.resolve_number("total_num_steps") - warmup_steps)
    start_ratio = params.resolve_number("warmup_min_ratio", 0)
    end_ratio = params.resolve_number("cos_min_ratio", _DEFAULT_COSINE_MIN_RATIO)
    warmup_ratios = start_ratio + (1 - start_ratio) * _compute_warmup_fractions(iterations, params)
    decay_progress = np.minimum((iterations - warmup_steps + 1) / decay_steps, 1)
    decay_ratios = end_ratio + (1 - end_ratio) * ((1 + np.cos(np.pi * decay_progress)) / 2)
    ratios = np.where(iterations < warmup_steps, warmup_ratios, decay_ratios)
    return params.resolve_number("lr") * np.where(iterations < 0, 0, ratios)


def _compute_one_cycle_lrs(steps: FloatArray, params: _SchedulerParams) -> FloatArray:
    min_lr = params.resolve_number("cycle_min_lr")
    max_lr = params.resolve_number("cycle_max_lr")
    first_size = params.resolve_number("cycle_first_step_size", _DEFAULT_STEP_SIZE)
    second_size = params.resolve_number("cycle_second_step_size", first_size)
    first_stair_count = params.resolve_number("cycle_first_stair_count", 0)
    second_stair_count = params.resolve_number("cycle_second_stair_count", first_stair_count)

    is_first_phase = steps <= first_size
    distances = np.where(is_first_phase, steps, first_size + second_size - steps)
    phase_sizes = np.where(is_first_phase, first_size, second_size)
    stair_counts = np.where(is_first_phase, first_stair_count, second_stair_count)
    quantized_fractions = np.floor(distances * stair_counts / phase_sizes) / stair_counts
    fractions = np.where(stair_counts > 0, quantized_fractions, distances / phase_sizes)
    cycle_lrs = min_lr + (max_lr - min_lr) * fractions

    steps_after_cycle = steps - first_size - second_size
    decay_step_size = params.resolve_number("decay_step_size", 0)
    divisors = np.ones_like(steps)
    if decay_step_size:
        divisors += params.resolve_number("decay_lr_rate", 0) * steps_after_cycle / decay_step_size
    return np.where(steps_after_cycle < 0, cycle_lrs, min_lr / divisors)


def _compute_range_test_lrs(steps: FloatArray, params: _SchedulerParams) -> FloatArray:
    intervals = steps / params.resolve_number("lr_range_test_step_size", _DEFAULT_STEP_SIZE)
    if params.values.get("lr_range_test_staircase"):
        intervals = np.floor(intervals)
    factors = 1 + params.resolve_number("lr_range_test_step_rate", 1) * intervals
    return params.resolve_number("lr_range_test_min_lr", _DEFAULT_LR) * factors


_FORMULAS: dict[str, Callable[[FloatArray, _SchedulerParams], FloatArray]] = {
    "WarmupLR": _compute_warmup_lrs,
    "WarmupDecayLR": _compute_warmup_decay_lrs,
    "WarmupCosineLR": _compute_warmup_cosine_lrs,
    "OneCycle": _compute_one_cycle_lrs,
    "LRRangeTest": _compute_range_test_lrs,
}
