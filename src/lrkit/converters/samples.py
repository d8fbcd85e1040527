"""The learning rate of every step of a source, with the precision to which it is known."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from lrkit.array_types import FloatArray, IndexArray
from lrkit.errors import ScheduleError
from lrkit.identification.rounding import find_shortest_decimal
from lrkit.schedule import Schedule

#: A negative learning rate within this fraction of the peak is a rounding error, and becomes 0.
_NEGATIVE_LR_TOLERANCE = 1e-6


class Precision(NamedTuple):
    """The rounding errors of a source.

    Attributes:
        relative_tolerance: The error of a computed learning rate, as a fraction of its value.
        peak_tolerance: The additional error, as a fraction of the peak.
        literal_tolerance: The relative error of a number that the user wrote as a literal.
        estimate_tolerances: The fractions of the peak within which an estimated learning rate is
            rounded. Each produces one candidate, in this order.
        power_digits: The significant digits of an estimated exponent.
    """

    relative_tolerance: float
    peak_tolerance: float
    literal_tolerance: float
    estimate_tolerances: tuple[float, ...]
    power_digits: int


FLOAT64_PRECISION = Precision(
    relative_tolerance=1e-9,
    peak_tolerance=1e-12,
    literal_tolerance=1e-13,
    estimate_tolerances=(1e-7, 1e-13),
    power_digits=8,
)
FLOAT32_PRECISION = Precision(
    relative_tolerance=1e-5,
    peak_tolerance=1e-6,
    literal_tolerance=2e-7,
    estimate_tolerances=(1e-6, 1e-7),
    power_digits=4,
)
#: For the search for a short schedule that only approximates the source.
APPROXIMATE_PRECISION = Precision(
    relative_tolerance=0,
    peak_tolerance=3e-2,
    literal_tolerance=2e-3,
    estimate_tolerances=(1e-3,),
    power_digits=4,
)


@dataclass(frozen=True)
class LrSamples:
    """The learning rates of consecutive steps. A slice keeps the `peak` of the whole run."""

    values: FloatArray
    peak: float
    precision: Precision

    @classmethod
    def from_values(
        cls, source_name: str, values: FloatArray, precision: Precision = FLOAT64_PRECISION
    ) -> Self:
        """Validate the learning rates of a whole run.

        Args:
            source_name: The name of the source, for error messages.
            values: The learning rate of every step.
            precision: The precision in which `values` were computed.

        Raises:
            ScheduleError: A learning rate is negative or not finite.
        """
        lrs = np.asarray(values, np.float64)
        peak = float(np.nanmax(lrs, initial=0))
        is_invalid = ~np.isfinite(lrs) | (lrs < -_NEGATIVE_LR_TOLERANCE * peak)
        if is_invalid.any():
            step = is_invalid.argmax()
            raise ScheduleError(
                f"{source_name} must return a finite, non-negative learning rate, got "
                f"{lrs[step]:g} at step {step:,}. If the run ends before that step, pass `steps`."
            )
        return cls(np.maximum(lrs, 0), peak, precision)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, steps: slice) -> Self:
        return replace(self, values=self.values[steps])

    @property
    def tolerances(self) -> FloatArray:
        """The absolute rounding error that each value may have."""
        precision = self.precision
        return precision.relative_tolerance * self.values + precision.peak_tolerance * self.peak

    def get_rounded_lr(self, step: int) -> float:
        """Return the learning rate at `step` as the literal that probably produced it."""
        return self.round_to_literal(self.values[step])

    def round_to_literal(self, value: float, tolerance: float = 0.0) -> float:
        """Return the shortest decimal within the rounding error of `value`, or `tolerance`."""
        rounding_error = abs(value) * self.precision.literal_tolerance
        return find_shortest_decimal(value, max(tolerance, rounding_error))

    def find_mismatched_steps(self, schedule: Schedule, stride: int = 1) -> IndexArray:
        """Return the multiples of `stride` at which `schedule` is outside the tolerance."""
        steps = np.arange(0, len(self), stride)
        samples = self[::stride]
        return steps[np.abs(schedule(steps) - samples.values) > samples.tolerances]

    def compute_relative_errors(self, schedule: Schedule) -> FloatArray:
        """Return the absolute error of `schedule` at every step, as a fraction of the peak."""
        return np.abs(schedule(np.arange(len(self))) - self.values) / (self.peak or 1)
