"""Construction of a `Schedule` from the candidates of a fit."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from lrkit.errors import ScheduleError
from lrkit.identification.alignment import AlignedSchedule
from lrkit.identification.filters import select_rows_and_jumps
from lrkit.identification.polyline import select_knots
from lrkit.identification.result import Candidate, ScheduleFit
from lrkit.identification.rounding import FLOAT32_DIGITS, round_significant
from lrkit.identification.samples import MAX_CLOSE_DEVIATION, MAX_EXACT_RESIDUAL, Samples
from lrkit.logs import Log
from lrkit.schedule import Schedule, ScheduleSpec, chain, parse

_LENGTH_ARGUMENTS = ("total", "warmup", "decay", "every", "period", "rewarm", "at")
#: Candidates are scored on about this many rows, to bound the run time.
_SCORED_ROW_COUNT = 1000
#: Keeps the text of a `points` schedule readable: the two end points and 40 between them.
_MAX_KNOTS = 42
#: A polyline gains knots until its deviation is below this fraction of the peak.
_POLYLINE_DEVIATION = 1e-3
#: The same for a warmup before a named decay, where the total only has to be close.
_WARMUP_POLYLINE_DEVIATION = MAX_CLOSE_DEVIATION / 5
#: A polyline is selected only if its error is this many times lower than a named constructor's.
_MIN_POLYLINE_IMPROVEMENT = 3


class Reconstruction(NamedTuple):
    """A schedule that reproduces logged learning rates.

    Attributes:
        aligned: The schedule on the log's axis.
        error: The largest error beyond the rounding tolerance, as a fraction of the peak.
        nearest_candidate: If the schedule is a polyline, the closest single constructor call.
    """

    aligned: AlignedSchedule
    error: float
    nearest_candidate: "Reconstruction | None" = None


def reconstruct_schedule(fit: ScheduleFit, samples: Samples, log: Log) -> Reconstruction:
    """Build the schedule that reproduces `samples` up to the first discontinuity.

    Args:
        fit: The result of `identify_schedule`.
        samples: The rows that were fitted.
        log: The source of the axis.

    Returns:
        The first exact candidate, else the closest one, or a polyline if none is close.
    """
    if fit.discontinuities:
        samples = samples[samples.positions < fit.discontinuities[0].position]
    samples = select_rows_and_jumps(samples, _SCORED_ROW_COUNT)
    best_reconstruction = _select_best_candidate(fit, samples, log)
    if best_reconstruction and best_reconstruction.error <= MAX_CLOSE_DEVIATION:
        return best_reconstruction
    polyline_candidate = _fit_polyline(samples, fit.offset, _POLYLINE_DEVIATION)
    polyline = _evaluate_chain([polyline_candidate], fit, samples, log)
    if (
        best_reconstruction
        and best_reconstruction.error <= _MIN_POLYLINE_IMPROVEMENT * polyline.error
    ):
        return best_reconstruction
    fallback_reconstruction = _reconstruct_with_polyline_warmup(fit, samples, log) or polyline
    return fallback_reconstruction._replace(nearest_candidate=best_reconstruction)


def _select_best_candidate(fit: ScheduleFit, samples: Samples, log: Log) -> Reconstruction | None:
    """Return the first candidate with the least error, ignoring those with invalid arguments."""
    reconstructions = []
    for candidate in fit.candidates:
        with suppress(ScheduleError):
            reconstruction = _evaluate_chain([candidate], fit, samples, log)
            if not reconstruction.error:
                return reconstruction
            reconstructions.append(reconstruction)
    return min(reconstructions, key=lambda reconstruction: reconstruction.error, default=None)


def _reconstruct_with_polyline_warmup(
    fit: ScheduleFit, samples: Samples, log: Log
) -> Reconstruction | None:
    """Chain a polyline to the first candidate's decay, in case only the warmup is nonlinear."""
    is_in_warmup = samples.positions - fit.offset < fit.warmup
    if not (fit.candidates and fit.total and is_in_warmup[0]):
        return None
    constructor, peak, arguments = fit.candidates[0]
    warmup = _fit_polyline(samples[is_in_warmup], fit.offset, _WARMUP_POLYLINE_DEVIATION)
    warmup.arguments["points"].append((fit.warmup, peak))
    decay_arguments = {
        name: value for name, value in arguments.items() if not name.startswith("warmup")
    }
    decay = Candidate(constructor, peak, {**decay_arguments, "total": fit.total - fit.warmup})
    try:
        reconstruction = _evaluate_chain([warmup, decay], fit, samples, log)
    except ScheduleError:
        return None
    return reconstruction if reconstruction.error <= MAX_CLOSE_DEVIATION else None


def _evaluate_chain(
    candidates: list[Candidate], fit: ScheduleFit, samples: Samples, log: Log
) -> Reconstruction:
    """Build `candidates` as consecutive phases, and measure their error on `samples`."""
    phases = [_build_schedule(candidate, samples, log) for candidate in candidates]
    schedule = chain(*phases) if len(phases) > 1 else phases[0]
    steps_per_epoch = round(1 / samples.resolution) if log.axis == "epoch" else None
    schedule = schedule.bind(steps_per_epoch=steps_per_epoch)
    aligned = AlignedSchedule(schedule, steps_per_epoch or 1, fit.rebounds)
    lrs = aligned(samples.positions - fit.offset)
    is_exact = samples.compute_max_residual(lrs) <= MAX_EXACT_RESIDUAL
    return Reconstruction(aligned, 0.0 if is_exact else samples.compute_deviation(lrs))


def _build_schedule(candidate: Candidate, samples: Samples, log: Log) -> Schedule:
    """Call the candidate's constructor, with lengths in the unit of the log's axis."""

    def format_length(length: float) -> int | str:
        if log.axis == "step" or not length:
            return round(length)
        return f"{samples.round_position(length):.12g}ep"

    def format_argument(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [format_argument(name, element) for element in value]
        if name in _LENGTH_ARGUMENTS:
            return format_length(value)
        return int(value) if isinstance(value, float) and value.is_integer() else value

    if candidate.constructor == "points":
        points = [(format_length(position), lr) for position, lr in candidate.arguments["points"]]
        return parse(ScheduleSpec("points", {"points": points}))
    arguments = {name: format_argument(name, value) for name, value in candidate.arguments.items()}
    return parse(ScheduleSpec(candidate.constructor, {"peak": candidate.peak, **arguments}))


def _fit_polyline(samples: Samples, offset: float, max_deviation: float) -> Candidate:
    """Return a `points` candidate that starts at `offset` and follows `samples`."""
    start_index = max(int(np.searchsorted(samples.positions, offset, "right")) - 1, 0)
    samples = samples[start_index:]
    positions = np.maximum(samples.positions - offset, 0)
    tolerances = samples.tolerances + max_deviation * samples.max_lr
    knots = select_knots(positions, samples.lrs, tolerances, _MAX_KNOTS, max_knots_per_round=1)
    points = [
        (float(positions[index]), round_significant(samples.lrs[index], FLOAT32_DIGITS))
        for index in knots
    ]
    # `points` requires a first position of 0 and a positive length.
    first_position, first_lr = points[0]
    last_position, last_lr = points[-1]
    if first_position:
        points.insert(0, (0.0, first_lr))
    if last_position < samples.resolution:
        points.append((1.0, last_lr))
    return Candidate("points", samples.max_lr, {"points": points})
