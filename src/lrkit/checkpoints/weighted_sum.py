"""The arithmetic of averaging: a sum in float64 that is rounded once."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, override

import numpy as np

from lrkit.checkpoints.dtypes import Array, decode_values, round_values
from lrkit.checkpoints.lazy_tensors import LazyTensor
from lrkit.errors import InputError

#: The name of a layer's trained tensor, as opposed to a buffer such as a mask or an index.
PARAMETER_NAME_PATTERN = re.compile(r"(^|[./])q?(weight(_packed)?|kernel)$")
#: Other trained tensors. Some share their names with attention masks, whose infinity is negative.
_BIAS_LIKE_NAME_PATTERN = re.compile(r"(^|[./])(bias$|lora_|running_)")
#: The types for which a plain sum of equal elements would not return their bits.
_DIFFERENCE_DTYPES = ("float64", "complex64", "complex128")


class Term(NamedTuple):
    """One tensor of a sum, its coefficient, and the file that an error message names."""

    tensor: LazyTensor
    coefficient: float
    path: Path


@dataclass(frozen=True)
class WeightedSum(LazyTensor):
    """The sum of `terms` of one shape.

    Reading it raises `InputError` if a term is not finite. The exception is an infinity that all
    terms of a buffer have in common, as in an attention mask.

    Attributes:
        terms: The tensors and their coefficients.
        name: The tensor's name in error messages.
        is_mean: Whether the coefficients sum to 1. Equal elements are then returned unchanged.
    """

    terms: tuple[Term, ...]
    name: str = field(compare=False)
    is_mean: bool = True

    @override
    def read_elements(self, start: int, stop: int) -> Array:
        with np.errstate(all="ignore"):
            if self.is_mean and self.dtype in _DIFFERENCE_DTYPES:
                total = self._sum_differences(start, stop)
            else:
                total = self._sum_values(start, stop)
            if not np.isfinite(total).all():
                self._check_non_finite_values(start, stop)
            return round_values(total, self.dtype)

    def _sum_values(self, start: int, stop: int) -> Array:
        # An unweighted sum is exact more often, and saves a multiplication per element.
        is_uniform = self.is_mean and len({term.coefficient for term in self.terms}) == 1
        first_term, *other_terms = self.terms
        total = _widen_values(_read_values(first_term, start, stop))
        if not is_uniform:
            total *= first_term.coefficient
        for term in other_terms:
            values = _read_values(term, start, stop)
            total += values if is_uniform else values * np.float64(term.coefficient)
        if is_uniform:
            total /= len(self.terms)
        return total

    def _sum_differences(self, start: int, stop: int) -> Array:
        """Return the last term plus the mean difference from it."""
        *other_terms, last_term = self.terms
        reference = _widen_values(_read_values(last_term, start, stop))
        difference = np.zeros_like(reference)
        for term in other_terms:
            values = _read_values(term, start, stop)
            difference += np.where(values == reference, 0, values - reference) * term.coefficient
        return np.where(difference == 0, reference, reference + difference)

    def _check_non_finite_values(self, start: int, stop: int) -> None:
        is_shared_infinity = np.full(stop - start, not PARAMETER_NAME_PATTERN.search(self.name))
        reference = _read_values(self.terms[-1], start, stop)
        if _BIAS_LIKE_NAME_PATTERN.search(self.name):
            is_shared_infinity &= reference < 0
        for term in self.terms:
            is_shared_infinity &= _read_values(term, start, stop) == reference
        for term in self.terms:
            values = _read_values(term, start, stop)
            invalid_values = values[~np.isfinite(values) & ~is_shared_infinity]
            if invalid_values.size:
                raise InputError(
                    f"The tensor {self.name!r} of {term.path} contains {invalid_values[0]}: "
                    "expected finite values. Leave this checkpoint out of the average."
                )


def _widen_values(values: Array) -> Array:
    return values.astype(np.promote_types(values.dtype, np.float64))


def _read_values(term: Term, start: int, stop: int) -> Array:
    return decode_values(term.tensor.read_elements(start, stop), term.tensor.dtype)
