"""The positions of drops or restarts, which a log determines only to within a logging interval."""

from typing import NamedTuple

import numpy as np

from lrkit.array_types import FloatArray, IndexArray
from lrkit.identification.rounding import find_roundest_position


class EventIntervals(NamedTuple):
    """For each drop or restart, the interval (low, high] that contains it, counted from step 0.

    Attributes:
        lows: The position of the last row before each event.
        highs: The position of the first row after each event.
    """

    lows: FloatArray
    highs: FloatArray

    def estimate_positions(self) -> list[float]:
        """Return the roundest position in each interval."""
        bounds = zip(self.lows.tolist(), self.highs.tolist(), strict=True)
        return [
            find_roundest_position(lower_bound, upper_bound) for lower_bound, upper_bound in bounds
        ]

    def estimate_period(self, multiples: FloatArray | IndexArray) -> float:
        """Return the roundest period for which each event is at its entry of `multiples`."""
        min_period = float(np.max(self.lows / multiples))
        max_period = max(float(np.min(self.highs / multiples)), 1)
        return find_roundest_position(min_period, max_period)
