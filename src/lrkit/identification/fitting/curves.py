"""Smooth decay curves with real-valued start and end positions.

The formulas of `lrkit.schedule` cannot be used here: a fit moves the start and the end by fractions
of a step, and evaluates a curve beyond them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lrkit.identification.samples import Samples

#: Keeps the base of a negative power positive when a trial curve is evaluated before its start.
_MIN_BASE = 1e-9
#: For each kind, the height between the floor (0) and the peak (1) at progress `p`.
_HEIGHT_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "linear": lambda p, _: np.maximum(1 - p, 0),
    "cosine": lambda p, _: (1 + np.cos(np.pi * np.minimum(p, 1))) / 2,
    "periodic-cosine": lambda p, _: (1 + np.cos(np.pi * p)) / 2,
    "polynomial": lambda p, power: np.maximum(1 - p, 0) ** power,
    "sqrt": lambda p, _: 1 - np.sqrt(np.clip(p, 0, 1)),
    "square": lambda p, _: 1 - np.clip(p, 0, 1) ** 2,
    "exponential": lambda p, _: np.exp(-p),
    "geometric": lambda p, power: np.exp(-power * np.minimum(p, 1)),
    "inverse-sqrt": lambda p, _: np.maximum(1 + p, _MIN_BASE) ** -0.5,
    "inverse-time": lambda p, power: np.maximum(1 + p, _MIN_BASE) ** -power,
}
_UNBOUNDED_KINDS = ("exponential", "inverse-sqrt", "inverse-time")


class Curve(NamedTuple):
    """A decay from `peak` to `floor`, as a function of log positions.

    Attributes:
        kind: The name of the formula. "geometric" is an exponential that stops at `end`.
        start: The position at which the curve equals `peak`.
        end: The position at which it ends. For an unbounded kind, `end - start` is the time scale.
        power: The exponent, for the kinds that have one.
        peak: The learning rate at `start`.
        floor: The learning rate that the curve approaches.
        holds_peak: Whether the curve equals `peak` before `start`, and is not extrapolated there.
    """

    kind: str
    start: float
    end: float
    power: float = 1.0
    peak: float = 1.0
    floor: float = 0.0
    holds_peak: bool = False

    @property
    def is_unbounded(self) -> bool:
        """Whether the curve keeps decreasing after `end`."""
        return self.kind in _UNBOUNDED_KINDS

    @property
    def has_identifiable_start(self) -> bool:
        """Whether the decay alone shows where the warmup ends, as a cosine's maximum does."""
        return self.kind == "cosine" and not self.holds_peak

    def __call__(self, positions: Any) -> Any:
        heights = self.compute_heights(positions, self.start, self.end, self.power)
        return self.floor + (self.peak - self.floor) * heights

    def compute_heights(self, positions: Any, start: Any, end: Any, power: Any) -> Any:
        """Evaluate this kind of curve with peak 1 and floor 0. All arguments broadcast."""
        with np.errstate(all="ignore"):
            progress = (positions - start) / np.asarray(end - start)
            if self.holds_peak:
                progress = np.maximum(progress, 0)
            return _HEIGHT_FUNCTIONS[self.kind](progress, power)

    def compute_max_residual(self, samples: Samples) -> float:
        """Return the largest error on `samples`, in units of each row's tolerance."""
        return samples.compute_max_residual(self(samples.positions))

    def compute_deviation(self, samples: Samples) -> float:
        """Return the largest error on `samples` beyond tolerance, as a fraction of their peak."""
        return samples.compute_deviation(self(samples.positions))

    def move_start(self, start: float) -> "Curve":
        """Return the same function, parameterized from `start`. This is not valid for a cosine."""
        shift = start - self.start
        end = self.end
        power = self.power
        if self.kind == "exponential":
            end += shift
        elif self.kind in ("inverse-sqrt", "inverse-time"):
            end += 2 * shift  # the time scale grows by `shift` as well
        elif self.kind == "geometric":
            power *= 1 - shift / (self.end - self.start)
        return Curve(self.kind, start, end, power, float(self(start)), self.floor)

    def replace_parameters(self, values: dict[str, Any]) -> "Curve":
        """Return a copy with the attributes in `values` replaced."""
        return self._replace(**values)
