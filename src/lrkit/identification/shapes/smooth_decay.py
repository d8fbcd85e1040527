"""Conversion of a fitted decay curve into a named shape with round arguments."""

import math
from dataclasses import replace
from typing import cast

from lrkit.identification.fitting.curves import Curve
from lrkit.identification.fitting.decay_fit import DecayFit
from lrkit.identification.result import Candidate, ScheduleFit, Shape
from lrkit.identification.rounding import (
    FLOAT32_DIGITS,
    MAX_ROUND_DIGITS,
    find_shortest_decimal,
    is_round_number,
    list_roundings,
    round_significant,
)
from lrkit.identification.samples import FLOAT32_EPSILON, Samples
from lrkit.identification.shapes.one_cycle import reclassify_one_cycle
from lrkit.identification.shapes.warmup import Warmup
from lrkit.logs import Log

#: The shape of each kind of curve whose name is not a shape itself.
_SHAPE_BY_KIND = {
    "sqrt": "other",
    "square": "other",
    "inverse-time": "other",
    "geometric": "exponential",
}
#: Digits of the floor below this fraction of the peak are noise of the fit.
_FLOOR_TOLERANCE = 1e-8
#: The end is reported as extrapolated if more than this fraction of the run is not logged.
_MAX_UNLOGGED_FRACTION = 0.1
#: A hold over more than this fraction of the schedule after the warmup makes it "wsd".
_MIN_STABLE_FRACTION = 0.1
#: An exponential often starts after a few constant epochs, so its hold has to be longer.
_MIN_EXPONENTIAL_STABLE_FRACTION = 0.3
#: A line that reaches 0 within this fraction of the resolution of a round length has no floor.
_ROUND_TOTAL_TOLERANCE = 0.01
#: A line that stops above this fraction of the peak was interrupted, and has not reached a floor.
_MAX_FLOOR_FRACTION = 0.25
#: The common values of an exponential's `every`, and the digits of its `factor` to try in turn.
_COMMON_DECAY_INTERVALS = (10, 100, 1000, 10_000)
_FACTOR_DIGITS = (2, 4, 10)


def classify_decay(decay: DecayFit, warmup: Warmup, samples: Samples, log: Log) -> ScheduleFit:
    """Name the shape of a fitted decay, and round its parameters.

    Args:
        decay: The fit of the rows after the warmup.
        warmup: The warmup before it.
        samples: The rows of the warmup and the decay.
        log: The source of the logged total and the epoch length.

    Returns:
        The fit, with the constructor calls that may reproduce it.
    """
    curve = _round_curve(decay, warmup.offset, samples, log)
    peak = find_shortest_decimal(curve.peak, FLOAT32_EPSILON * curve.peak)
    floor = find_shortest_decimal(float(curve(curve.end)), _FLOOR_TOLERANCE * peak)
    total = None if curve.is_unbounded else samples.round_position(curve.end - warmup.offset)
    fit = ScheduleFit(_get_shape(curve.kind), peak, warmup.offset, warmup.length, floor, total)
    fit = replace(fit, candidates=tuple(_list_candidates(curve, fit, warmup, samples, log)))
    if _has_stable_phase(curve, warmup, samples):
        fit = replace(fit, shape="wsd")
    elif total and warmup.length:
        rise_samples = samples[samples.positions < max(warmup.end, curve.start)]
        fit = reclassify_one_cycle(fit, curve, warmup, rise_samples)

    caveats = []
    if total and curve.end > samples.last_position + _MAX_UNLOGGED_FRACTION * total:
        caveats.append("The log ends before the decay does, so the total is extrapolated.")
    if samples.first_position > warmup.end + samples.max_lag:
        caveats.append("The log starts after any warmup, so the warmup and peak are inferred.")
    alternatives = {_get_shape(kind) for kind in decay.alternative_kinds} - {fit.shape, "other"}
    return replace(
        fit,
        floor=None if total is None else floor,
        alternative_shapes=tuple(sorted(alternatives)),
        caveats=tuple(caveats),
    )


def _get_shape(kind: str) -> Shape:
    return cast(Shape, _SHAPE_BY_KIND.get(kind, kind))


def _has_stable_phase(curve: Curve, warmup: Warmup, samples: Samples) -> bool:
    """Return whether the peak is held long enough for a warmup-stable-decay schedule."""
    if not curve.holds_peak or curve.kind == "inverse-sqrt":
        return False
    end = samples.last_position if curve.is_unbounded else curve.end
    is_exponential = _get_shape(curve.kind) == "exponential"
    min_fraction = _MIN_EXPONENTIAL_STABLE_FRACTION if is_exponential else _MIN_STABLE_FRACTION
    return curve.start - warmup.end > min_fraction * (end - warmup.end)


def _round_curve(decay: DecayFit, offset: float, samples: Samples, log: Log) -> Curve:
    """Return the curve with the roundest parameters that fit, preferring the logged total."""
    if decay.curve.holds_peak:
        decay = _round_position_parameter(decay, "start", offset, [])
    if not decay.curve.is_unbounded:
        logged_ends = [log.total + offset, log.total] if log.total else []
        decay = _infer_linear_floor(decay, offset, samples, logged_ends)
        decay = _round_position_parameter(decay, "end", offset, logged_ends)
    curve = decay.round_parameters("power", "peak", "floor").curve
    if curve.kind == "polynomial" and curve.power == 1:
        return curve._replace(kind="linear")
    return curve


def _round_position_parameter(
    decay: DecayFit, name: str, offset: float, preferred_positions: list[float]
) -> DecayFit:
    """Fix "start" or "end" to a preferred position, or else to a round distance from `offset`."""
    length = getattr(decay.curve, name) - offset
    lengths = [*list_roundings(length, MAX_ROUND_DIGITS), length]
    positions = [
        offset + decay.samples.round_position(candidate_length) for candidate_length in lengths
    ]
    return decay.fix_to_first_match(name, list(dict.fromkeys(preferred_positions + positions)))


def _infer_linear_floor(
    decay: DecayFit, offset: float, samples: Samples, logged_ends: list[float]
) -> DecayFit:
    """Set a line's floor if the run ends at a round learning rate or fraction of the peak.

    The rows alone do not determine whether a line that ends above 0 is truncated or has a floor.
    """
    curve = decay.curve
    if curve.kind != "linear" or "floor" in decay.free_parameters:
        return decay
    total_tolerance = _ROUND_TOTAL_TOLERANCE * samples.resolution
    if not logged_ends and is_round_number(curve.end - offset, total_tolerance):
        return decay
    tolerance = 2 * float(samples.tolerances[-1])
    for end in logged_ends or [samples.last_position + samples.resolution, samples.last_position]:
        floor = float(curve(end))
        is_round_fraction = any(
            is_round_number(floor / curve(start), tolerance / curve.peak, digits=1)
            for start in (offset, samples.default_offset)
        )
        is_round = is_round_fraction or is_round_number(floor, tolerance)
        is_plausible = 2 * tolerance < floor <= _MAX_FLOOR_FRACTION * curve.peak
        if is_round and is_plausible and end < curve.end - samples.resolution:
            return decay.fix_parameter("end", end, released_parameters=("floor",)) or decay
    return decay


def _list_candidates(
    curve: Curve, fit: ScheduleFit, warmup: Warmup, samples: Samples, log: Log
) -> list[Candidate]:
    """Return the constructor calls that express `curve`, or none if lrkit has no such shape."""
    total = fit.total
    floor = fit.floor or 0.0
    decay_start = samples.round_position(curve.start - warmup.offset)
    if curve.kind == "inverse-sqrt":
        constant_warmup = {"warmup": decay_start, "warmup_from": fit.peak}
        arguments = constant_warmup if curve.holds_peak else warmup.build_arguments()
        return [Candidate("inverse_sqrt", fit.peak, arguments)]
    if curve.kind == "exponential" and curve.holds_peak:  # `wsd` needs an end: use the last row
        total = samples.round_position(samples.last_position - warmup.offset)
        floor = round_significant(curve(total + warmup.offset), FLOAT32_DIGITS)
    if curve.holds_peak and total:
        shape = "exponential" if curve.kind == "geometric" else curve.kind
        wsd_arguments = {"total": total, "decay": total - decay_start, "shape": shape}
        return [Candidate("wsd", fit.peak, wsd_arguments | warmup.build_arguments(floor))]
    if curve.kind in ("exponential", "geometric"):
        warmup_arguments = warmup.build_arguments(floor if total else curve.floor)
        decay_constant = (curve.power if total else 1) / (curve.end - curve.start)
        return [
            Candidate("exponential", fit.peak, decay_arguments | warmup_arguments)
            for decay_arguments in _list_exponential_arguments(decay_constant, samples, log)
        ]
    if curve.kind not in ("linear", "cosine", "polynomial"):
        return []
    bounded_arguments = {"total": total, **warmup.build_arguments(floor)}
    if curve.kind == "polynomial":
        bounded_arguments["power"] = round_significant(curve.power, FLOAT32_DIGITS)
    return [Candidate(curve.kind, fit.peak, bounded_arguments)]


def _list_exponential_arguments(
    decay_constant: float, samples: Samples, log: Log
) -> list[dict[str, float]]:
    """Return values of `factor` and `every` for exp(-decay_constant * t), the shortest first."""
    intervals = (1, log.epoch_length, *_COMMON_DECAY_INTERVALS, log.total, samples.position_range)
    rounded_intervals = [samples.round_position(interval) for interval in intervals if interval]
    arguments = []
    for digits in _FACTOR_DIGITS:
        for every in rounded_intervals:
            factor = round_significant(math.exp(-decay_constant * every), digits)
            if 0 < factor < 1:
                arguments.append({"factor": factor, "every": every})
    return arguments
