"""The exact average of low-rank updates.

A LoRA layer adds s·B·A to a frozen weight. The mean of these products is not the product of the
mean factors, but it is the product of the concatenated factors:

    Σᵢ wᵢ sᵢ Bᵢ Aᵢ = [w₁s₁B₁ … wₖsₖBₖ] · [A₁; …; Aₖ]
"""

from collections.abc import Sequence
from typing import NamedTuple

from lrkit.checkpoints.lazy_tensors import LazyTensor, TensorSlice, concatenate_tensors
from lrkit.checkpoints.weighted_sum import Term, WeightedSum


class Factors(NamedTuple):
    """One checkpoint's update of one layer, with the coefficients of its terms set to 1.

    Attributes:
        a: The input factor, of shape (rank, inputs, *kernel).
        b: The output factor, of shape (outputs, rank, *ones).
        rank: The configured rank. The factors of stacked experts have a multiple of it.
        scale: The factor s on the product.
    """

    a: Term
    b: Term
    rank: int
    scale: float


def concatenate_factors(
    members: Sequence[Factors], weights: Sequence[float], names: tuple[str, str], alpha: float
) -> tuple[LazyTensor, LazyTensor]:
    """Return the factors A and B whose update is the weighted sum of the members' updates.

    Args:
        members: The updates of one layer. Their ranks may differ.
        weights: The weight of each member.
        names: The names of A and B, for error messages.
        alpha: The result's scale times its rank, which is the sum of the members' ranks. If the
            members have this alpha, equal ranks and equal weights, no element is rounded.
    """
    coefficients = compute_coefficients(members, weights, alpha)
    a_parts = [_scale_term(member.a, 1.0, names[0]) for member in members]
    b_parts = [
        _scale_term(member.b, coefficient, names[1])
        for member, coefficient in zip(members, coefficients, strict=True)
    ]
    a_shape = a_parts[-1].shape
    b_shape = b_parts[-1].shape
    # Each expert, and each group of a convolution, has its own block of A's rows.
    block_count = (a_shape[0] // members[-1].rank) * (a_shape[0] // b_shape[1])
    a = concatenate_tensors(a_parts, block_count)
    b = concatenate_tensors(b_parts, b_shape[0])
    a_rank = sum(part.shape[0] for part in a_parts)
    b_rank = sum(part.shape[1] for part in b_parts)
    return (
        TensorSlice((a_rank, *a_shape[1:]), a.dtype, a),
        TensorSlice((b_shape[0], b_rank, *b_shape[2:]), b.dtype, b),
    )


def compute_coefficients(
    members: Sequence[Factors], weights: Sequence[float], alpha: float
) -> list[float]:
    """Return the factor on each member's B, for the arguments of `concatenate_factors`."""
    output_scale = alpha / sum(member.rank for member in members)
    return [
        weight * member.scale / output_scale
        for member, weight in zip(members, weights, strict=True)
    ]


def _scale_term(term: Term, coefficient: float, name: str) -> LazyTensor:
    terms = (term._replace(coefficient=coefficient),)
    return WeightedSum(term.tensor.shape, term.tensor.dtype, terms, name, is_mean=False)
