"""The subclasses of `keras.optimizers.schedules.LearningRateSchedule`."""

import sys
from contextlib import suppress
from typing import Any

from lrkit.converters.configuration import Settings
from lrkit.converters.interface import ConversionOptions, SampledSchedule, get_sample_count
from lrkit.converters.sources.function import sample_function
from lrkit.errors import ScheduleError
from lrkit.identification.rounding import round_significant
from lrkit.schedule import (
    Schedule,
    chain,
    constant,
    cosine,
    exponential,
    linear,
    polynomial,
    sgdr,
    step_decay,
)

#: Removes the rounding error from the product of two literals.
_FLOOR_DIGITS = 12


def is_supported(source: Any) -> bool:
    keras = sys.modules.get("keras")
    return keras is not None and isinstance(source, keras.optimizers.schedules.LearningRateSchedule)


def sample_schedule(schedule: Any, options: ConversionOptions) -> SampledSchedule:
    """Sample a Keras schedule, and translate the settings of a built-in one into a candidate."""
    from keras import ops

    name = type(schedule).__name__
    is_builtin = type(schedule).__module__.startswith("keras.")
    config = schedule.get_config() if is_builtin else {}
    total_steps = options.get_total_steps()
    has_end = is_builtin and name in ("CosineDecay", "PolynomialDecay") and not config.get("cycle")
    if has_end and not total_steps:
        total_steps = config["decay_steps"] + _get_warmup_steps(config)
    periods = [config[key] for key in ("decay_steps", "first_decay_steps") if key in config]
    step_count = get_sample_count(name, total_steps, [*periods, *config.get("boundaries", [])])

    def evaluate_all_steps() -> Any:
        return ops.convert_to_numpy(ops.vectorized_map(schedule, ops.arange(step_count)))

    def evaluate_step(step: int) -> Any:  # takes about a millisecond
        return ops.convert_to_numpy(schedule(step))

    samples = sample_function(name, step_count, evaluate_all_steps, evaluate_step)
    candidate = None
    if is_builtin and name in _TRANSLATORS:
        with suppress(ScheduleError):  # Keras accepts settings that lrkit's constructors reject
            candidate = _TRANSLATORS[name](config, total_steps)
    return SampledSchedule(name, samples, is_unbounded=not total_steps, candidate=candidate)


def _translate_exponential_decay(config: Settings, total_steps: int | None) -> Schedule:
    constructor = step_decay if config["staircase"] else exponential
    return constructor(
        config["initial_learning_rate"],
        factor=config["decay_rate"],
        every=config["decay_steps"],
        total=total_steps,
    )


def _translate_cosine_restarts(config: Settings, total_steps: int | None) -> Schedule:
    peak = config["initial_learning_rate"]
    return sgdr(
        peak,
        period=config["first_decay_steps"],
        mult=config["t_mul"],
        peak_decay=config["m_mul"],
        floor=_compute_floor(peak, config),
        total=total_steps,
    )


def _translate_cosine_decay(config: Settings, total_steps: int | None) -> Schedule:
    initial_lr = config["initial_learning_rate"]
    peak = config["warmup_target"] or initial_lr
    floor = _compute_floor(peak, config)
    warmup = _get_warmup_steps(config)
    warmup_from = initial_lr if warmup and initial_lr != floor else None
    decay_end = warmup + config["decay_steps"]
    decay = cosine(peak, total=decay_end, floor=floor, warmup=warmup, warmup_from=warmup_from)
    return _extend_with_floor(decay, floor, total_steps)


def _translate_polynomial_decay(config: Settings, total_steps: int | None) -> Schedule:
    peak = config["initial_learning_rate"]
    floor = config["end_learning_rate"]
    if config["power"] == 1:
        decay = linear(peak, total=config["decay_steps"], floor=floor)
    else:
        decay = polynomial(peak, power=config["power"], total=config["decay_steps"], floor=floor)
    return _extend_with_floor(decay, floor, total_steps)


_TRANSLATORS = {
    "ExponentialDecay": _translate_exponential_decay,
    "CosineDecayRestarts": _translate_cosine_restarts,
    "CosineDecay": _translate_cosine_decay,
    "PolynomialDecay": _translate_polynomial_decay,
}


def _get_warmup_steps(config: Settings) -> Any:
    return 0 if config.get("warmup_target") is None else config["warmup_steps"]


def _compute_floor(peak: float, config: Settings) -> float:
    return round_significant(peak * config["alpha"], _FLOOR_DIGITS)


def _extend_with_floor(decay: Schedule, floor: float, total_steps: int | None) -> Schedule:
    """Append a constant `floor` to `decay` if the run is longer."""
    remaining_steps = (total_steps or 0) - decay.timeline.stop
    return chain(decay, constant(floor, total=remaining_steps)) if remaining_steps > 0 else decay
