"""The known causes of a difference between a log and its expected schedule.

Most causes are a mapping from the log's positions to the scheduler's, such as a constant speed or
a shift. A detector reports its cause if the expected schedule matches the log under that mapping.
To add a cause, write a detector and list it in `CAUSE_DETECTORS`.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from lrkit.array_types import FloatArray
from lrkit.audit import faults
from lrkit.audit.faults import Fault
from lrkit.identification.alignment import AlignedSchedule, PositionMap
from lrkit.identification.result import Discontinuity, ScheduleFit
from lrkit.identification.samples import EQUALITY_TOLERANCE, Samples
from lrkit.logs import Log

#: The search for the first drop refines a grid of this size this many times, which locates it to
#: about 1e-12 of the schedule's length.
_DROP_GRID_SIZE = 100
_DROP_SEARCH_ROUNDS = 6
#: A first decrease that stays above this fraction of the peak is a smooth decay, and not a drop.
_MAX_DROP_FACTOR = 0.999
#: A schedule without a total is searched up to this multiple of the logged positions.
_UNBOUNDED_SEARCH_RATIO = 2

#: A decay offset does not change the warmup, so the fitted one is within this fraction of it.
_DECAY_OFFSET_WARMUP_TOLERANCE = 0.3
#: A warmup whose length differs by at most this fraction is within the error of the fit.
_WARMUP_TOLERANCE = 0.1

#: The speeds to search: from one scheduler step per very long epoch to an epoch per step.
_SPEED_GRID = np.geomspace(1e-6, 1e3, 600)
#: Common numbers of processes or accumulated batches, in case the search misses them.
_COMMON_SPEEDS = (2, 3, 4, 8)
#: A speed within this fraction of 1 is due to rounding or skipped steps.
_SPEED_TOLERANCE = 0.02
#: A speed is tested only on the rows inside the schedule if there are at least this many.
_MIN_ROWS_IN_SCHEDULE = 5
#: The rows next to each change are ignored if there are at least this many changes, and this many
#: rows per change, so that enough rows remain.
_MIN_STAIRCASE_CHANGES = 3
_MIN_ROWS_PER_CHANGE = 4

#: The size of the initial grid in the search for the step at which a resume continues.
_SHIFT_GRID_SIZE = 300
#: Some shift matches any fewer rows than this.
_MIN_ROWS_AFTER_RESUME = 3


class Evidence(NamedTuple):
    """The input of a detector.

    Attributes:
        samples: The rows to compare.
        fit: The schedule that was identified without `expected`.
        log: The audited log.
        expected: The expected schedule on the log's axis.
    """

    samples: Samples
    fit: ScheduleFit
    log: Log
    expected: AlignedSchedule

    def find_first_outlier(self) -> int:
        """Return the index of the first row that differs from `expected`, or 0 if none does."""
        return int(self.expected.find_outliers(self.samples).argmax())

    def find_first_outlier_position(self) -> float:
        """Return the position of the row at `find_first_outlier`."""
        return float(self.samples.positions[self.find_first_outlier()])

    def select_decay_rows(self) -> Samples:
        """Return the rows after both the expected and the fitted warmup."""
        warmup_end = max(self.expected.warmup, self.fit.warmup) + self.samples.max_lag
        return self.samples[self.samples.positions > warmup_end]


def detect_never_stepped(evidence: Evidence) -> Fault | None:
    """Detect a constant learning rate where the expected one changes by a printed digit."""
    samples, _, log, expected = evidence
    if samples.is_constant and np.ptp(expected(samples.positions)) > 2 * samples.tolerances.max():
        return faults.build_never_stepped_fault(log, "the expected schedule changes it")
    return None


def detect_rebound(evidence: Evidence) -> Fault | None:
    """Detect a decay that continues past its end as its mirror image."""
    samples, _, log, expected = evidence
    if expected.total and replace(expected, rebounds=True).matches_samples(samples):
        return faults.build_rebound_fault(log, expected.total)
    return None


def detect_early_drop(evidence: Evidence) -> Fault | None:
    """Detect a step decay that uses ceil(t / every), which is floor((t + every - 1) / every)."""
    samples, _, log, expected = evidence
    search_end = expected.total or _UNBOUNDED_SEARCH_RATIO * samples.last_position
    first_decrease = _find_first_decrease(expected, search_end)
    every = samples.round_position(first_decrease)
    if expected(first_decrease) > _MAX_DROP_FACTOR * expected.schedule.peak or every < 2:
        return None
    rows = samples[samples.positions > expected.warmup + samples.max_lag]
    if expected.total:  # the schedule does not define a drop past its end
        rows = rows[rows.positions + every < expected.total - samples.max_lag]
    shift = partial(np.add, every - samples.resolution)
    if expected.matches_samples(rows, shift) and not expected.matches_samples(rows):
        return faults.build_early_drop_fault(log, evidence.find_first_outlier_position(), every)
    return None


def detect_decay_offset(evidence: Evidence) -> Fault | None:
    """Detect a decay whose progress omits the warmup from its numerator, denominator or both."""
    samples, fit, log, expected = evidence
    warmup = expected.warmup
    warmup_tolerance = _DECAY_OFFSET_WARMUP_TOLERANCE * warmup + samples.logging_interval
    if not warmup or abs(fit.warmup - warmup) > warmup_tolerance:
        return None
    rows = evidence.select_decay_rows()
    if expected.matches_samples(rows):
        return None
    position_maps: dict[str, PositionMap] = {"t / (total - warmup)": lambda t: t + warmup}
    if expected.total:
        decay_fraction = (expected.total - warmup) / expected.total
        position_maps["t / total"] = lambda t: warmup + t * decay_fraction
        position_maps["(t - warmup) / total"] = lambda t: warmup + (t - warmup) * decay_fraction
    variants = (expected, replace(expected, rebounds=True))
    for formula, position_map in position_maps.items():
        if any(variant.matches_samples(rows, position_map) for variant in variants):
            return faults.build_decay_offset_fault(log, warmup, formula)
    return None


def detect_wrong_speed(evidence: Evidence) -> Fault | None:
    """Detect a scheduler that advances by a constant multiple of the expected steps."""
    samples, fit, log, expected = evidence
    rebounding_schedule = replace(expected, rebounds=fit.rebounds)
    estimated_speed = rebounding_schedule.estimate_operand(samples, np.multiply, _SPEED_GRID)
    for speed in _list_speeds(evidence, estimated_speed):
        # Past its end, a schedule holds, rebounds or keeps dropping, depending on the library.
        rows = samples[samples.positions * speed <= (expected.total or np.inf)]
        if len(rows) < _MIN_ROWS_IN_SCHEDULE or expected.matches_samples(rows):
            rows = samples
        rows = _remove_rows_at_changes(rows, speed)
        position_maps = _list_speed_maps(speed)
        if any(
            rebounding_schedule.matches_samples(rows, position_map)
            for position_map in position_maps
        ):
            position = evidence.find_first_outlier_position()
            return faults.build_wrong_speed_fault(log, position, speed)
    return None


def detect_faulty_resume(evidence: Evidence) -> Fault | None:
    """Detect a log that follows the schedule at first, and then continues from another step."""
    samples, fit, log, expected = evidence
    index = evidence.find_first_outlier()
    if not index:
        return None
    rows = samples[index:]
    position = rows.first_position
    previous_position = float(samples.positions[index - 1])
    lr_before, lr_after = samples.lrs[index - 1 : index + 1].tolist()

    def build_fault(fault_position: float, is_reset: bool) -> Fault:
        discontinuity = Discontinuity(fault_position, lr_before, lr_after, is_reset)
        return faults.build_resume_fault(log, discontinuity)

    for resume_position in log.resumes:
        if resume_position <= position and expected.matches_samples(
            rows, partial(np.add, -resume_position)
        ):
            return build_fault(resume_position, is_reset=True)
    is_logged_resume = any(
        previous_position < resume_position <= position for resume_position in log.resumes
    )
    may_be_drop = lr_after <= lr_before and fit.shape in ("step", "plateau", "constant", "wsd")
    if may_be_drop and not is_logged_resume:
        return None  # a drop at another position does not imply a resume
    max_reset_step = position - previous_position + samples.max_lag
    if _matches_after_shift(expected, rows, max_reset_step):
        return build_fault(position, is_reset=True)
    max_step = expected.total or _UNBOUNDED_SEARCH_RATIO * position
    if is_logged_resume or (fit.discontinuities and _matches_after_shift(expected, rows, max_step)):
        return build_fault(position, is_reset=False)
    return None


def detect_wrong_warmup(evidence: Evidence) -> Fault | None:
    """Detect a warmup of another length, followed by the expected decay.

    The decay may count from step 0, or from the end of the actual or the expected warmup.
    """
    samples, fit, log, expected = evidence
    tolerance = _WARMUP_TOLERANCE * expected.warmup + samples.max_lag
    if not fit.warmup or not expected.warmup or abs(fit.warmup - expected.warmup) <= tolerance:
        return None
    rows = evidence.select_decay_rows()
    matches_decay = fit.ends_in_warmup or any(
        expected.matches_samples(rows, partial(_map_to_expected_decay, expected, decay_start))
        for decay_start in (0, fit.warmup, expected.warmup)
        if decay_start != expected.total
    )
    if not matches_decay:
        return None
    position = evidence.find_first_outlier_position()
    return faults.build_wrong_warmup_fault(log, position, fit.warmup, expected.warmup)


#: In the order in which they are tried. `detect_wrong_warmup` is less specific, and runs only
#: after all of these have failed at every tolerance.
CAUSE_DETECTORS: tuple[Callable[[Evidence], Fault | None], ...] = (
    detect_never_stepped,
    detect_rebound,
    detect_early_drop,
    detect_decay_offset,
    detect_wrong_speed,
    detect_faulty_resume,
)


def _find_first_decrease(expected: AlignedSchedule, search_end: float) -> float:
    """Return the first position after the warmup at which `expected` is below its peak."""
    threshold = expected.schedule.peak * (1 - EQUALITY_TOLERANCE)
    lower_bound = expected.warmup
    upper_bound = search_end
    for _ in range(_DROP_SEARCH_ROUNDS):
        grid = np.linspace(lower_bound, upper_bound, _DROP_GRID_SIZE)
        index = max(int(np.argmax(expected(grid) < threshold)), 1)
        lower_bound, upper_bound = grid[index - 1 : index + 1]
    return float(upper_bound)


def _list_speeds(evidence: Evidence, estimated_speed: float) -> list[float]:
    """Return the speeds to test, those with a simple explanation first."""
    samples, fit, log, expected = evidence
    first_hold_length = np.diff(samples.positions[samples.change_indices])[:1]
    epoch_lengths = [length for length in (log.epoch_length, *first_hold_length) if length]
    rounded_speed = (
        round(estimated_speed) if estimated_speed > 1 else 1 / round(1 / estimated_speed)
    )
    speeds = [1 / length for length in epoch_lengths]
    speeds += [rounded_speed, estimated_speed, *epoch_lengths, *_COMMON_SPEEDS]
    if expected.total and fit.total:
        speeds.append(expected.total / fit.total)
    return [speed for speed in speeds if abs(speed - 1) > _SPEED_TOLERANCE]


def _list_speed_maps(speed: float) -> list[PositionMap]:
    """Return the mappings for `speed`, with the scheduler's step exact, rounded down and up."""
    return [
        lambda positions: positions * speed,
        lambda positions: np.floor(positions * speed),
        lambda positions: np.ceil(positions * speed),
    ]


def _remove_rows_at_changes(samples: Samples, speed: float) -> Samples:
    """Remove the rows next to each change of a slow schedule, whose epoch length is estimated."""
    change_indices = samples.change_indices
    is_slow = speed * samples.logging_interval <= 1 / _MIN_ROWS_PER_CHANGE
    if (
        is_slow
        and _MIN_STAIRCASE_CHANGES <= len(change_indices) < len(samples) / _MIN_ROWS_PER_CHANGE
    ):
        return samples[
            np.setdiff1d(np.arange(len(samples)), np.append(change_indices, change_indices - 1))
        ]
    return samples


def _matches_after_shift(expected: AlignedSchedule, rows: Samples, max_step: float) -> bool:
    """Return whether `rows` follow `expected` from some position between 0 and `max_step`."""
    if len(rows) < _MIN_ROWS_AFTER_RESUME:
        return False
    grid = np.linspace(-rows.first_position, max_step - rows.first_position, _SHIFT_GRID_SIZE)
    shift = expected.estimate_operand(rows, np.add, grid)
    return expected.matches_samples(rows, partial(np.add, shift))


def _map_to_expected_decay(
    expected: AlignedSchedule, decay_start: float, positions: FloatArray
) -> FloatArray:
    """Map a decay from `decay_start` to the total onto the decay of `expected`."""
    total = expected.total
    scale = (total - expected.warmup) / (total - decay_start) if total else 1
    return expected.warmup + (positions - decay_start) * scale
