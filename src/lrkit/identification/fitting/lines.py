"""Straight-line fits."""

from typing import Any, NamedTuple

import numpy as np

from lrkit.identification.samples import Samples

#: Rows within this fraction of the peak of a line are linear. It is far stricter than the limit
#: for a close fit, because the slope and the root of the line then determine the warmup.
_MAX_LINEAR_DEVIATION = 0.003


class Line(NamedTuple):
    """The function `intercept + slope * position`."""

    slope: float
    intercept: float

    def __call__(self, positions: Any) -> Any:
        return self.intercept + self.slope * positions


def fit_line(samples: Samples) -> Line:
    """Return the weighted least-squares line. For one row, it passes through the origin."""
    first_lr = float(samples.lrs[0])
    if len(samples) == 1 and samples.first_position > 0:
        return Line(first_lr / samples.first_position, 0.0)
    if not np.ptp(samples.lrs):
        return Line(0.0, first_lr)
    distances = samples.positions - samples.first_position
    slope, fitted_first_lr = np.polyfit(distances, samples.lrs, 1, w=samples.fit_weights).tolist()
    return Line(slope, fitted_first_lr - slope * samples.first_position)


def compute_line_deviation(samples: Samples) -> float:
    """Return the deviation of `samples` from their least-squares line, relative to the peak."""
    return samples.compute_deviation(fit_line(samples)(samples.positions))


def compute_line_residual(samples: Samples) -> float:
    """Return the largest residual of the least-squares line, in units of the tolerance."""
    return samples.compute_max_residual(fit_line(samples)(samples.positions))


def is_linear(samples: Samples) -> bool:
    """Return whether `samples` has at least two rows, all on one line."""
    return len(samples) > 1 and compute_line_deviation(samples) < _MAX_LINEAR_DEVIATION
