"""The orthogonalization of an update, which defines Muon (Jordan et al., 2024)."""

import torch
from torch import Tensor

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NORM_EPSILON = 1e-7


def orthogonalize_matrix(matrix: Tensor, iteration_count: int) -> Tensor:
    """Map the singular values of `matrix` X toward 1, by Newton-Schulz iterations.

    One iteration is X ← (aI + bG + cG²)X with the Gram matrix G = XXᵀ. G is much smaller than a
    wide X, so the factors are accumulated on G and applied to X once.
    """
    a, b, c = _COEFFICIENTS
    matrix = matrix / (matrix.norm() + _NORM_EPSILON)
    identity = torch.eye(len(matrix), device=matrix.device)

    def compute_factor(gram_matrix: Tensor) -> Tensor:
        return torch.addmm(a * identity + b * gram_matrix, gram_matrix, gram_matrix, alpha=c)

    gram_matrix = matrix @ matrix.T
    factor = compute_factor(gram_matrix)
    factor_product = factor
    for _ in range(iteration_count - 1):
        gram_matrix = factor @ gram_matrix @ factor
        factor = compute_factor(gram_matrix)
        factor_product = factor @ factor_product
    return factor_product @ matrix
