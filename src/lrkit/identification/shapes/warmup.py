"""Estimation of a logged warmup: its length, its first learning rate and the position of step 0."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lrkit.identification.fitting.lines import Line, compute_line_residual, fit_line, is_linear
from lrkit.identification.rounding import find_roundest_position, find_shortest_decimal
from lrkit.identification.samples import MAX_LOGGING_LAG, Samples

#: In mixed precision, up to this many first steps overflow and do not advance the scheduler.
MAX_SKIPPED_STEPS = 25
#: A warmup is fitted to about this many rows, to bound the run time.
WARMUP_ROW_COUNT = 200

#: A nonlinear warmup is extrapolated to the decay from its last rows: one in this many.
_TAIL_DIVISOR = 10
#: The number of points at which the warmup and the decay are compared to find their intersection.
_INTERSECTION_GRID_SIZE = 50
#: A cosine is flat at its maximum, so its start may be this multiple of the first peak position.
MAX_COSINE_START_RATIO = 1.1
#: Rounding may change a warmup's length by at most this fraction, however few digits are printed.
_MAX_LENGTH_ROUNDING = 0.05

#: The offset of a log that counts from 0 and shows the learning rate one step early.
_MIN_OFFSET = -1
#: The error allowed in the root of a fitted line when it is compared with a limit of the offset.
_ROOT_MARGIN = 0.2
#: Skipped steps may delay a linear warmup by this fraction of its length.
_MAX_DELAY_FRACTION = 1 / 20
#: A warmup that ends on a multiple of this is not logged early: it starts slightly above 0.
_ROUND_LENGTH_UNIT = 10

#: The rows needed before and after the peak to recognize a warmup that multiplies a decay.
_MIN_ROWS_BEFORE_PEAK = 3
_MIN_ROWS_FROM_PEAK = 5
#: The linear decay is extrapolated from this many last rows, which must all follow the warmup.
_DECAY_ROW_COUNT = 3
#: After such a warmup, the ratio of the learning rate to that line is 1, within these limits.
_MIN_COMPLETE_MULTIPLIER = 0.999
_MAX_COMPLETE_MULTIPLIER = 1.01
#: During it, the ratio is linear within this error, which allows for the extrapolation.
_MULTIPLIER_TOLERANCE = 0.015


class Warmup(NamedTuple):
    """A warmup on the log's axis.

    Attributes:
        offset: The log position of the schedule's step 0.
        length: The length of the warmup, or 0 if there is none.
        start_lr: The learning rate at `offset`.
    """

    offset: float = 0.0
    length: float = 0.0
    start_lr: float = 0.0

    @property
    def end(self) -> float:
        """The log position at which the warmup ends."""
        return self.offset + self.length

    def build_arguments(self, floor: float = 0.0) -> dict[str, Any]:
        """Return the constructor arguments for a schedule with this warmup and `floor`."""
        arguments = {"warmup": self.length, "floor": floor}
        if self.length and self.start_lr != floor:
            arguments["warmup_from"] = self.start_lr
        return arguments


def fit_warmup(
    rise_samples: Samples,
    remaining_samples: Samples,
    decay_curve: Callable[[Any], Any],
    decay_start: float | None = None,
) -> Warmup:
    """Fit the warmup that meets the decay between two parts of a log.

    Args:
        rise_samples: The rows before the peak.
        remaining_samples: The rows from the peak on.
        decay_curve: The learning rate after the warmup, as a function of positions.
        decay_start: The position at which the decay starts, if its shape determines that.

    Returns:
        The warmup, with a length of 0 if `rise_samples` is empty.
    """
    if not len(rise_samples):
        return Warmup(remaining_samples.default_offset)
    is_increasing = not rise_samples.is_constant
    if is_increasing:  # a logging lag repeats the first learning rate
        rise_samples = rise_samples[rise_samples.change_indices[0] - 1 :]
    rise_samples = rise_samples.select_rows(WARMUP_ROW_COUNT)
    # A lag also clips the first row to 0, off the line through the others.
    line_rows = (
        rise_samples[1:] if len(rise_samples) > 2 and rise_samples.lrs[0] == 0 else rise_samples
    )
    line = fit_line(line_rows)
    is_linear_rise = is_linear(line_rows)
    tail_line = (
        line
        if is_linear_rise
        else fit_line(rise_samples[-max(len(rise_samples) // _TAIL_DIVISOR, 2) :])
    )

    peak_tolerance = float(remaining_samples.tolerances[0])
    max_end = remaining_samples.first_position
    if tail_line.slope > 0 and is_increasing:  # with few digits, the peak is printed early
        max_end += min(peak_tolerance / tail_line.slope, rise_samples.position_range)
    end = _find_intersection(rise_samples, tail_line, decay_curve, max_end)
    max_decay_start = MAX_COSINE_START_RATIO * max_end + 1
    if decay_start is not None and rise_samples.last_position <= decay_start <= max_decay_start:
        end = end if is_linear_rise else decay_start  # a line locates the end more precisely

    offset = estimate_offset(rise_samples, line, end, is_linear_rise)
    if offset and not is_linear_rise:  # a line through a nonlinear warmup misplaces its start
        offset = max(min(offset, rise_samples.default_offset), 0.0)
    length = max(rise_samples.round_position(end - offset), rise_samples.resolution)
    if is_linear_rise and line.slope > 0:
        uncertainty = min(peak_tolerance / line.slope, _MAX_LENGTH_ROUNDING * length)
        min_length = length - uncertainty - rise_samples.resolution / 2
        length = find_roundest_position(min_length, length + uncertainty)
    start_lr = line(offset) if is_linear_rise or len(rise_samples) == 1 else rise_samples.lrs[0]
    return Warmup(offset, length, round_start_lr(float(start_lr), rise_samples))


def round_start_lr(start_lr: float, rise_samples: Samples) -> float:
    """Return the shortest non-negative decimal within the first row's tolerance of `start_lr`."""
    return find_shortest_decimal(max(start_lr, 0), float(rise_samples.tolerances[0]))


def estimate_offset(rise_samples: Samples, line: Line, end: float, is_linear_rise: bool) -> float:
    """Estimate the log position of step 0 from the root of a warmup that starts at 0.

    Args:
        rise_samples: The rows of the warmup.
        line: The line through them.
        end: The position at which the warmup ends.
        is_linear_rise: Whether the rows lie on `line`, so that its root is reliable.

    Returns:
        The rounded root if it is a plausible offset, else `rise_samples.default_offset`.
    """
    if line.slope <= 0 or len(rise_samples) < 2 or not rise_samples.has_integer_positions:
        return rise_samples.default_offset
    root = -line.intercept / line.slope
    if abs(root) < float(rise_samples.tolerances[0]) / line.slope / 2:
        return 0.0
    logs_every_step = rise_samples.logging_interval == 1
    max_root = MAX_LOGGING_LAG + _ROOT_MARGIN
    if is_linear_rise:
        max_root = max(max_root, _MAX_DELAY_FRACTION * end)
    if is_linear_rise and logs_every_step:
        max_root = max(max_root, min(rise_samples.first_position + _ROOT_MARGIN, MAX_SKIPPED_STEPS))
    starts_above_zero = root < 0 and round(end, 1) % _ROUND_LENGTH_UNIT == 0
    if starts_above_zero or not _MIN_OFFSET - _ROOT_MARGIN < root < max_root:
        return rise_samples.default_offset
    if is_linear_rise and logs_every_step:  # the mean over an epoch is offset by a half
        return round(2 * root) / 2
    return float(round(root))


def find_multiplicative_warmup_end(samples: Samples) -> int | None:
    """Find the end of a warmup that multiplies a linear decay, and outlasts the product's peak.

    Args:
        samples: The rows of one cycle.

    Returns:
        The index of the first row after the warmup, or None if there is no such warmup.
    """
    peak_index = samples.peak_index
    if peak_index < _MIN_ROWS_BEFORE_PEAK or len(samples) < peak_index + _MIN_ROWS_FROM_PEAK:
        return None
    decay_lrs = fit_line(samples[-_DECAY_ROW_COUNT:])(samples.positions)
    multipliers = samples.lrs / np.maximum(decay_lrs, samples.tolerances)
    end_index = int(np.argmax(multipliers > _MIN_COMPLETE_MULTIPLIER))
    if not peak_index + 1 < end_index <= len(samples) - _DECAY_ROW_COUNT:
        return None
    if np.any(multipliers[end_index:] > _MAX_COMPLETE_MULTIPLIER):
        return None
    tolerances = np.full(len(samples), _MULTIPLIER_TOLERANCE)
    ramp = Samples(samples.positions, multipliers, tolerances)[:end_index]
    return end_index if compute_line_residual(ramp) <= 1 else None


def _find_intersection(
    rise_samples: Samples, tail_line: Line, decay_curve: Callable[[Any], Any], max_end: float
) -> float:
    """Return where `tail_line` meets the decay, between the end of `rise_samples` and `max_end`."""
    min_end = rise_samples.last_position
    grid = np.linspace(min_end, max_end, _INTERSECTION_GRID_SIZE)
    intersection = float(np.interp(0, tail_line(grid) - decay_curve(grid), grid))
    # A single row at the start of the run does not determine a slope.
    is_undetermined = len(rise_samples) == 1 and min_end <= 1 and intersection < min_end + 1
    if tail_line.slope <= 0 or is_undetermined:
        return find_roundest_position(min_end, max_end)
    return intersection
