"""A fitted decay, whose parameters can be fixed to round values one at a time."""

from typing import NamedTuple

import numpy as np

from lrkit.identification.fitting.curves import Curve
from lrkit.identification.fitting.least_squares import fit_curve
from lrkit.identification.rounding import MAX_ROUND_DIGITS, list_roundings
from lrkit.identification.samples import MAX_EXACT_RESIDUAL, Samples

#: With a parameter fixed, an exact fit may have this residual in tolerances, or grow by this
#: factor. Both are strict, so that a round value which contradicts a printed digit is rejected.
_MAX_CONSTRAINED_RESIDUAL = 1.04
_MAX_EXACT_RESIDUAL_GROWTH = 1.02
#: An inexact fit determines its parameters less precisely, so its residual may grow more.
_MAX_INEXACT_RESIDUAL_GROWTH = 1.25


class DecayFit(NamedTuple):
    """A curve and the rows that it was fitted to.

    Attributes:
        curve: The fitted curve.
        samples: The fitted rows.
        free_parameters: The names of the curve's parameters that are not fixed yet.
        alternative_kinds: Other kinds of curve, equally simple, that yield the same printed values.
    """

    curve: Curve
    samples: Samples
    free_parameters: frozenset[str]
    alternative_kinds: tuple[str, ...] = ()

    @property
    def max_residual(self) -> float:
        """The largest error in units of the tolerance, or infinity if the fit has failed."""
        max_residual = self.curve.compute_max_residual(self.samples)
        return np.inf if np.isnan(max_residual) else max_residual

    @property
    def is_exact(self) -> bool:
        """Whether rounding explains all residuals."""
        return self.max_residual <= MAX_EXACT_RESIDUAL

    @property
    def deviation(self) -> float:
        """The largest error beyond the tolerance, as a fraction of the peak."""
        return self.curve.compute_deviation(self.samples)

    def fix_parameter(
        self, name: str, value: float, released_parameters: tuple[str, ...] = ()
    ) -> "DecayFit | None":
        """Fit again with one parameter fixed.

        Args:
            name: The parameter to fix.
            value: Its value.
            released_parameters: Fixed parameters that become free.

        Returns:
            The new fit, or None if it is significantly worse or has a negative floor.
        """
        free_parameters = self.free_parameters.union(released_parameters) - {name}
        initial_curve = self.curve.replace_parameters({name: value})
        curve = fit_curve(self.samples, [initial_curve], free_parameters)
        constrained_fit = self._replace(curve=curve, free_parameters=free_parameters)
        if self.is_exact:
            residual_limit = max(
                _MAX_CONSTRAINED_RESIDUAL, _MAX_EXACT_RESIDUAL_GROWTH * self.max_residual
            )
        else:
            residual_limit = _MAX_INEXACT_RESIDUAL_GROWTH * self.max_residual
        return (
            constrained_fit
            if constrained_fit.max_residual <= residual_limit and curve.floor >= 0
            else None
        )

    def fix_to_first_match(self, name: str, values: list[float]) -> "DecayFit":
        """Fix a free parameter to the first of `values` that fits, or return this fit unchanged."""
        if name not in self.free_parameters:
            return self
        for value in values:
            constrained_fit = self.fix_parameter(name, value)
            if constrained_fit is not None:
                return constrained_fit
        return self

    def round_parameters(self, *names: str) -> "DecayFit":
        """Fix each of the parameters `names`, in order, to its shortest rounding that fits."""
        decay = self
        for name in names:
            roundings = list_roundings(getattr(decay.curve, name), MAX_ROUND_DIGITS)
            decay = decay.fix_to_first_match(name, roundings)
        return decay
