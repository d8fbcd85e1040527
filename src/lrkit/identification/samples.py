"""Logged learning rates with the rounding tolerance of each."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lrkit.array_types import BoolArray, FloatArray, IndexArray
from lrkit.logs import Log

#: A fit is exact if no residual exceeds this many tolerances. Rounding alone causes up to 1, and
#: the margin allows for a least-squares fit, which does not minimize the largest residual.
MAX_EXACT_RESIDUAL = 1.15
#: A curve that deviates by at most this fraction of the peak has the same shape as the samples.
MAX_CLOSE_DEVIATION = 0.025
#: The relative rounding error of float32, in which many trainers compute the learning rate.
FLOAT32_EPSILON = 1e-7
#: Learning rates whose relative difference is below this are equal but for float64 rounding.
EQUALITY_TOLERANCE = 1e-9
#: A log that counts from 1 and is also one step late is this many steps off the schedule.
MAX_LOGGING_LAG = 2
#: A distance above this many steps is real: the largest lag, plus the rounding of a position.
MIN_SIGNIFICANT_LAG = MAX_LOGGING_LAG + 0.5
#: Positions are resolved to this many decimals in a log that counts fractions of epochs.
FRACTIONAL_EPOCH_DECIMALS = 3

#: The logging interval and the resolution come from this many first rows, to bound the run time.
_AXIS_SAMPLE_COUNT = 1000
#: Bounds the ratio of two weights, so that the smallest learning rates cannot dominate a fit.
_MAX_WEIGHT_RATIO = 100
#: The fraction of a subsample that is evenly spaced, and the fraction concentrated at each end.
_EVEN_FRACTION = 3 / 4
_END_FRACTION = 1 / 8


@dataclass(frozen=True, eq=False)
class Samples:
    """The rows of a log, or a subset of them. Indexing selects rows as it does in NumPy.

    Attributes:
        positions: The ascending position of each row on the log's axis.
        lrs: The logged learning rates.
        tolerances: The largest absolute rounding error of each learning rate.
    """

    positions: FloatArray
    lrs: FloatArray
    tolerances: FloatArray

    @classmethod
    def from_log(cls, log: Log) -> "Samples":
        """Return all rows of `log`."""
        # In float32, the end of a decay is only as exact as the peak that it is computed from.
        tolerances = log.precision + FLOAT32_EPSILON * log.rates.max()
        return cls(log.positions, log.rates, tolerances)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, rows: slice | IndexArray | BoolArray) -> "Samples":
        if isinstance(rows, np.ndarray) and rows.dtype == bool and rows.all():
            return self  # avoids a copy of a long log
        return Samples(self.positions[rows], self.lrs[rows], self.tolerances[rows])

    @cached_property
    def max_lr(self) -> float:
        """The highest learning rate."""
        return float(self.lrs.max())

    @cached_property
    def logging_interval(self) -> float:
        """The median distance between consecutive positions."""
        if len(self) < 2:
            return 1.0
        return float(np.median(np.diff(self.positions[:_AXIS_SAMPLE_COUNT])))

    @cached_property
    def has_integer_positions(self) -> bool:
        """Whether the log counts steps or whole epochs, and not fractions of epochs."""
        return not np.any(self.positions[:_AXIS_SAMPLE_COUNT] % 1)

    @property
    def resolution(self) -> float:
        """The smallest length that the positions can express."""
        return 1.0 if self.has_integer_positions else 10.0**-FRACTIONAL_EPOCH_DECIMALS

    @property
    def max_lag(self) -> float:
        """The largest distance between a row's position and its step that logging alone causes."""
        return MAX_LOGGING_LAG * self.resolution

    @property
    def first_position(self) -> float:
        """The position of the first row."""
        return float(self.positions[0])

    @property
    def last_position(self) -> float:
        """The position of the last row."""
        return float(self.positions[-1])

    @property
    def position_range(self) -> float:
        """The distance from the first position to the last."""
        return self.last_position - self.first_position

    @property
    def default_offset(self) -> float:
        """The position of step 0 where no warmup shows it: 1 if the log counts from 1, else 0."""
        return float(self.first_position == 1)

    @property
    def fit_weights(self) -> FloatArray:
        """The weight of each row in a least-squares fit: the inverse of its clipped tolerance."""
        min_tolerance = float(self.tolerances.max()) / _MAX_WEIGHT_RATIO
        return 1 / np.maximum(self.tolerances, min_tolerance)

    @cached_property
    def change_indices(self) -> IndexArray:
        """The indices of the rows whose learning rate differs from that of the previous row."""
        return np.flatnonzero(np.abs(np.diff(self.lrs)) > EQUALITY_TOLERANCE * self.lrs[1:]) + 1

    @property
    def is_constant(self) -> bool:
        """Whether all rows have the same learning rate."""
        return not self.change_indices.size

    @cached_property
    def peak_index(self) -> int:
        """The index of the first row with the highest learning rate."""
        return int(np.argmax(self.lrs >= self.max_lr * (1 - EQUALITY_TOLERANCE)))

    def compute_max_residual(self, fitted_lrs: FloatArray) -> float:
        """Return the largest error of `fitted_lrs`, in units of each row's tolerance."""
        return float(np.max(np.abs(fitted_lrs - self.lrs) / self.tolerances))

    def compute_deviation(self, fitted_lrs: FloatArray) -> float:
        """Return the largest error of `fitted_lrs` beyond tolerance, as a fraction of `max_lr`."""
        excess_errors = np.abs(fitted_lrs - self.lrs) - self.tolerances
        return float(max(excess_errors.max(), 0) / (self.max_lr or 1))

    def select_rows(self, row_count: int) -> "Samples":
        """Return the rows at `select_indices(row_count)`."""
        return self[self.select_indices(row_count)]

    def select_indices(self, row_count: int) -> IndexArray:
        """Return about `row_count` indices, denser at both ends to cover warmups and floors."""
        if len(self) <= row_count:
            return np.arange(len(self))
        even_indices = np.linspace(0, len(self) - 1, int(row_count * _EVEN_FRACTION))
        end_distances = np.geomspace(1, len(self), int(row_count * _END_FRACTION))
        indices = np.concatenate([even_indices, end_distances - 1, len(self) - end_distances])
        return np.unique(indices.astype(np.int64))

    def round_position(self, position: float) -> float:
        """Return `position` rounded to `resolution`."""
        return round(position, 0 if self.has_integer_positions else FRACTIONAL_EPOCH_DECIMALS)

    def reaches_position(self, position: float | None) -> bool:
        """Return whether `position` is known, and at most one logging interval past the end."""
        return position is not None and self.last_position + self.logging_interval >= position
