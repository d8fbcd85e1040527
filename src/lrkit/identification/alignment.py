"""Evaluation of a schedule on a log's axis, and its comparison with the logged learning rates."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lrkit.array_types import BoolArray, FloatArray
from lrkit.identification.samples import EQUALITY_TOLERANCE, Samples
from lrkit.schedule import Schedule

#: Maps log positions to the positions that the scheduler had reached.
type PositionMap = Callable[[FloatArray], FloatArray]

#: A log counts from 0 or 1, and may show the learning rate one step early or late, or the mean of
#: an epoch. In units of the resolution, the most common first.
_LOGGING_LAGS = (0, -1, 1, -2, 0.5, -0.5)
#: Libraries differ by one step in where a phase ends. In a short run, such as one in epochs, that
#: would mask real faults, so the allowance is at most this fraction of the run.
_MAX_BOUNDARY_ERROR_FRACTION = 0.01
#: The same allowance in a log of fractional epochs, where the length of a step is unknown.
_FRACTIONAL_EPOCH_BOUNDARY_ERROR = 0.01
#: Steps that are skipped on overflow delay a schedule. The allowed delay, as a fraction of the run,
#: is this times the relative tolerance.
_DRIFT_PER_TOLERANCE = 1 / 5
#: The relative tolerance also applies to this fraction of the peak, so it does not vanish near 0.
_ABSOLUTE_TOLERANCE_FRACTION = 1 / 30
#: The grid search scores this many rows, and refines its grid this many times to this many points.
_SEARCH_ROW_COUNT = 48
_SEARCH_ROUNDS = 5
_REFINED_GRID_SIZE = 21


@dataclass(frozen=True)
class AlignedSchedule:
    """A bound schedule as a function of log positions.

    Attributes:
        schedule: The schedule.
        steps_per_unit: The number of the schedule's steps in one unit of the log's axis.
        rebounds: Whether the decay is mirrored past its end, as the cosine schedulers of PyTorch
            and Transformers do.
        relative_tolerance: The fraction by which a logged learning rate may differ, in addition
            to its rounding error.
    """

    schedule: Schedule
    steps_per_unit: float = 1.0
    rebounds: bool = False
    relative_tolerance: float = 1e-4

    @property
    def warmup(self) -> float:
        """The length of the warmup on the log's axis."""
        return self.schedule.timeline.warmup / self.steps_per_unit

    @property
    def total(self) -> float | None:
        """The length of the schedule on the log's axis, or None if it is unbounded."""
        return None if self.schedule.total is None else self.schedule.total / self.steps_per_unit

    def __call__(self, positions: FloatArray | float) -> FloatArray:
        """Return the learning rates at `positions`, which are clipped to the schedule's range."""
        if self.rebounds and self.total:
            decay_length = self.total - self.warmup
            phases = (positions - self.warmup) % (2 * decay_length)
            mirrored_positions = self.total - np.abs(phases - decay_length)
            positions = np.where(positions > self.total, mirrored_positions, positions)
        steps = np.clip(np.asarray(positions, float) * self.steps_per_unit, 0, self.schedule.total)
        return np.reshape(self.schedule(steps.ravel()), steps.shape)

    def find_outliers(self, samples: Samples, position_map: PositionMap = np.asarray) -> BoolArray:
        """Find the rows whose learning rate differs from the schedule.

        Args:
            samples: The rows to compare.
            position_map: A transformation of the positions. By default, the identity.

        Returns:
            A mask of the rows that differ, under the logging lag that matches the longest prefix.
        """
        lower_bounds, upper_bounds = self._compute_bounds(samples, position_map)
        magnitudes = samples.lrs + _ABSOLUTE_TOLERANCE_FRACTION * samples.max_lr
        tolerances = samples.tolerances + self.relative_tolerance * magnitudes
        is_too_low = samples.lrs < lower_bounds - tolerances
        is_too_high = samples.lrs > upper_bounds + tolerances
        is_outlier = is_too_low | is_too_high
        prefix_lengths = np.where(is_outlier.any(axis=1), is_outlier.argmax(axis=1), len(samples))
        return np.asarray(is_outlier[prefix_lengths.argmax()])

    def matches_samples(self, samples: Samples, position_map: PositionMap = np.asarray) -> bool:
        """Return whether `samples` has rows, and `find_outliers` marks none of them."""
        return len(samples) > 0 and not self.find_outliers(samples, position_map).any()

    def estimate_operand(self, samples: Samples, operation: np.ufunc, grid: FloatArray) -> float:
        """Estimate by grid search how the scheduler's positions relate to the log's.

        Args:
            samples: The rows to match.
            operation: `np.add` to estimate a shift, or `np.multiply` to estimate a speed.
            grid: The ascending values to try first.

        Returns:
            The x for which the schedule at `operation(positions, x)` has the least absolute error.
        """
        subsample = samples.select_rows(_SEARCH_ROW_COUNT)
        for _ in range(_SEARCH_ROUNDS):
            lrs = self(operation(subsample.positions, grid[:, None]))
            errors = np.abs(lrs - subsample.lrs).sum(axis=1)
            tied_indices = np.flatnonzero(errors <= errors.min() * (1 + EQUALITY_TOLERANCE))
            best_index = int(tied_indices[len(tied_indices) // 2])
            best_operand = float(grid[best_index])
            lower_bound = grid[max(best_index - 1, 0)]
            upper_bound = grid[min(best_index + 1, len(grid) - 1)]
            grid = np.linspace(lower_bound, upper_bound, _REFINED_GRID_SIZE)
        return best_operand

    def _compute_bounds(
        self, samples: Samples, position_map: PositionMap
    ) -> tuple[FloatArray, FloatArray]:
        """Return the lowest and the highest allowed learning rate, each of shape (lags, rows)."""
        margins = self._compute_position_margins(samples, position_map)
        lagged_positions = samples.positions + samples.resolution * np.array(_LOGGING_LAGS)[:, None]
        positions = position_map(
            np.stack([lagged_positions - margins, lagged_positions, lagged_positions + margins])
        )
        lrs = self(positions)
        lower_bounds = lrs.min(axis=0)
        calls = self.schedule.spec.iterate_calls()
        if self.warmup and not any("warmup_from" in call.arguments for call in calls):
            # The default warmup starts at the floor in lrkit, and at 0 in other libraries.
            warmup_from_zero = self.schedule.peak * positions.min(axis=0) / self.warmup
            lower_bounds = np.minimum(lower_bounds, warmup_from_zero)
        return lower_bounds, lrs.max(axis=0)

    def _compute_position_margins(self, samples: Samples, position_map: PositionMap) -> FloatArray:
        """Return the distance by which the scheduler may be ahead of or behind each row."""
        boundary_error = min(1.0, _MAX_BOUNDARY_ERROR_FRACTION * samples.last_position)
        if not samples.has_integer_positions:
            boundary_error *= _FRACTIONAL_EPOCH_BOUNDARY_ERROR
        drift = _DRIFT_PER_TOLERANCE * self.relative_tolerance * samples.last_position
        margin = boundary_error + drift
        is_in_warmup = position_map(samples.positions) <= self.warmup + samples.resolution
        return np.where(is_in_warmup, max(margin, samples.resolution), margin)
