"""Weighted least-squares fit of a `Curve`, by variable projection.

A curve is linear in its peak and floor, so those are solved for directly. Levenberg-Marquardt
iterations optimize the start, the end and the power. They are written here because
`scipy.optimize.least_squares` doubles the time of an audit's fits, and takes longer to import than
they take to run.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lrkit.array_types import FloatArray
from lrkit.identification.fitting.curves import Curve
from lrkit.identification.samples import Samples

_NONLINEAR_PARAMETERS = ("start", "end", "power")
#: Each iteration tries all of these damping factors in one array operation, and keeps the best.
_DAMPING_FACTORS = np.array([1e-16, 1e-10, 1e-7, 1e-5, 1e-3, 0.03, 1, 30])[:, None]
_MAX_ITERATIONS = 40
#: The finite-difference step, relative to the curve's length or power.
_DIFFERENCE_STEP = 1e-6
#: Avoids a division by zero for a parameter that has no effect on the residuals.
_MIN_GRADIENT_NORM = 1e-300
#: The iterations stop when the cost stays above this fraction of its previous value.
_STALLED_COST_RATIO = 0.995
#: They also stop below this cost, in squared tolerances, where a better fit changes no digit.
_NEGLIGIBLE_COST = 1e-3
#: Reweighting is tried below this residual, in tolerances. Above it, the kind of curve is wrong.
_MAX_REWEIGHTED_RESIDUAL = 2.5
_MAX_REWEIGHTINGS = 6
_ITERATIONS_PER_REWEIGHTING = 2
#: Added to each residual in reweighting, so that a row on the curve keeps a positive weight.
_REWEIGHTING_OFFSET = 0.2


def fit_curve(samples: Samples, guesses: list[Curve], free_parameters: Collection[str]) -> Curve:
    """Fit a curve to `samples`.

    Args:
        samples: The rows to fit.
        guesses: Initial curves of one kind. The optimization starts from the best.
        free_parameters: The names of the `Curve` attributes to optimize.

    Returns:
        The fitted curve. Its parameters may be NaN if no guess has a finite cost.
    """
    weights = samples.fit_weights
    problem = _Problem(samples, weights, guesses[0], free_parameters)
    curve = _minimize_cost(problem, guesses, _MAX_ITERATIONS)
    best_curve = curve
    best_residual = curve.compute_max_residual(samples)
    # Rounding bounds the largest error, not the mean. Lawson's reweighting minimizes the largest.
    for _ in range(_MAX_REWEIGHTINGS):
        if not 1 < best_residual < _MAX_REWEIGHTED_RESIDUAL:
            break
        residuals = np.abs(curve(samples.positions) - samples.lrs) / samples.tolerances
        weights = weights * (residuals + _REWEIGHTING_OFFSET)
        problem = _Problem(samples, weights, curve, free_parameters)
        curve = _minimize_cost(problem, [curve], _ITERATIONS_PER_REWEIGHTING)
        max_residual = curve.compute_max_residual(samples)
        if max_residual < best_residual:
            best_curve = curve
            best_residual = max_residual
    return best_curve


class _Solution(NamedTuple):
    """The parameters (start, end, power) and (peak, floor), and their sum of squared residuals."""

    nonlinear: FloatArray
    linear: FloatArray
    cost: float


@dataclass(frozen=True)
class _Problem:
    """A least-squares problem. `template` sets the kind of curve and the fixed parameters.

    The methods take `trials`, an array with one row (start, end, power) for each curve to evaluate.
    """

    samples: Samples
    weights: FloatArray
    template: Curve
    free_parameters: Collection[str]

    def compute_residuals(self, trials: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return each trial's weighted residuals, and the (peak, floor) that minimizes them."""
        heights = self.template.compute_heights(self.samples.positions, *trials.T[:, :, None])
        peak_basis = heights * self.weights
        floor_basis = self.weights - peak_basis
        target = self.samples.lrs * self.weights
        peaks = np.full((len(trials), 1), self.template.peak)
        floors = np.full((len(trials), 1), self.template.floor)
        if "peak" in self.free_parameters and "floor" in self.free_parameters:
            orthogonal_basis = floor_basis - _project_rows(floor_basis, peak_basis) * peak_basis
            floors = _project_rows(target, orthogonal_basis)
        elif "floor" in self.free_parameters:
            floors = _project_rows(target - peaks * peak_basis, floor_basis)
        if "peak" in self.free_parameters:
            peaks = _project_rows(target - floors * floor_basis, peak_basis)
        return peaks * peak_basis + floors * floor_basis - target, np.hstack([peaks, floors])

    def select_best_trial(self, trials: FloatArray) -> _Solution:
        """Return the trial with the least cost. A length or power <= 0 has infinite cost."""
        residuals, linear_parameters = self.compute_residuals(trials)
        costs = np.einsum("ij,ij->i", residuals, residuals)
        starts, ends, powers = trials.T
        is_valid = np.isfinite(costs) & (ends > starts) & (powers > 0)
        costs[~is_valid] = np.inf
        index = costs.argmin()
        return _Solution(trials[index], linear_parameters[index], float(costs[index]))

    def propose_trials(self, parameters: FloatArray, free_indices: list[int]) -> FloatArray:
        """Return the Levenberg-Marquardt update of `parameters` for each damping factor."""
        start, end, power = parameters
        scales = np.array([end - start, end - start, power])
        perturbations = np.diag(_DIFFERENCE_STEP * scales)[free_indices]
        residuals, _ = self.compute_residuals(np.vstack([parameters, parameters + perturbations]))
        jacobian = np.nan_to_num(residuals[1:] - residuals[0])
        norms = np.linalg.norm(jacobian, axis=1, keepdims=True) + _MIN_GRADIENT_NORM
        left_vectors, singular_values, right_vectors = np.linalg.svd(
            jacobian / norms, full_matrices=False
        )
        damped_coefficients = (
            right_vectors @ residuals[0] * singular_values / (singular_values**2 + _DAMPING_FACTORS)
        )
        return np.asarray(
            parameters - (damped_coefficients @ left_vectors.T) @ (perturbations / norms)
        )


def _minimize_cost(problem: _Problem, guesses: list[Curve], max_iterations: int) -> Curve:
    """Run Levenberg-Marquardt iterations from the best of `guesses`."""
    free_indices = [
        index for index, name in enumerate(_NONLINEAR_PARAMETERS) if name in problem.free_parameters
    ]
    initial_trials = np.array([(guess.start, guess.end, guess.power) for guess in guesses], float)
    with np.errstate(all="ignore"):
        best_solution = problem.select_best_trial(initial_trials)
        if not free_indices or best_solution.cost == np.inf:
            max_iterations = 0
        for _ in range(max_iterations):
            trial = problem.select_best_trial(
                problem.propose_trials(best_solution.nonlinear, free_indices)
            )
            has_stalled = trial.cost >= _STALLED_COST_RATIO * best_solution.cost
            if trial.cost < best_solution.cost:
                best_solution = trial
            if has_stalled or best_solution.cost < _NEGLIGIBLE_COST:
                break
    start, end, power = best_solution.nonlinear.tolist()
    peak, floor = best_solution.linear.tolist()
    return problem.template._replace(start=start, end=end, power=power, peak=peak, floor=floor)


def _project_rows(vectors: FloatArray, basis: FloatArray) -> FloatArray:
    """Return, as a column, the coefficient of each vector along the same row of `basis`."""
    inner_products = (vectors * basis).sum(axis=1, keepdims=True)
    return np.asarray(inner_products / (basis * basis).sum(axis=1, keepdims=True))
