"""The maximum a posteriori (MAP) estimate of the parameters, and its Laplace approximation.

With Σ the covariance of all error terms of `model`, r = y − f(θ) the residuals, and a normal prior
with mean μ and precision Λ, the estimate minimizes the objective

    rᵀΣ⁻¹r + (θ − μ)ᵀΛ(θ − μ)

The posterior covariance is (JᵀΣ⁻¹J + Λ)⁻¹, where J is the Jacobian of f at the estimate.

`scipy.optimize.least_squares` reaches the same accuracy, but its import takes longer than a fit.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lrkit.array_types import FloatArray
from lrkit.predict.dynamics import NonlinearParameters
from lrkit.predict.model import NONLINEAR_PARAMETER_COUNT, LossModel, compute_jacobian
from lrkit.predict.observations import Observations

#: The factors by which one round of `estimate_posterior` may inflate an error term.
_DISCREPANCY_INFLATION_FACTOR = 2
_RUN_EFFECT_INFLATION_FACTOR = 4
#: An inflation must reduce the deviance by this much, which is the AIC penalty of one parameter.
_MIN_DEVIANCE_REDUCTION = 2

_MAX_ITERATIONS = 40
_OBJECTIVE_TOLERANCE = 0.01
#: The trust region: one iteration changes no log parameter by more than this.
_MAX_LOG_STEP = 1
_BACKTRACKING_DIVISOR = 3
#: Bounds on the log nonlinear parameters, which keep the regressors finite.
_MAX_LOG_DISTANCE_BELOW_PRIOR = 5
_LOG_UPPER_BOUNDS = np.log(NonlinearParameters(alpha=3, p=3, tau=1e4, beta=3, lam=1, w0=30))


class Posterior(NamedTuple):
    """The Gaussian approximation of the posterior.

    Attributes:
        model: The model, with the inflations that were selected.
        log_parameters: The estimate of the log nonlinear parameters.
        coefficients: The estimate of c₀, c₁ and B.
        covariance: The posterior covariance of `log_parameters` and `coefficients`, in this order.
        whitening_matrix: The inverse W of the Cholesky factor of Σ, so that WᵀW = Σ⁻¹.
        whitened_jacobian: WJ.
        residuals: The observed losses minus the fitted ones.
        deviance: −2 log of the marginal likelihood of `model`, up to a constant.
    """

    model: LossModel
    log_parameters: FloatArray
    coefficients: FloatArray
    covariance: FloatArray
    whitening_matrix: FloatArray
    whitened_jacobian: FloatArray
    residuals: FloatArray
    deviance: float


def estimate_posterior(model: LossModel, observations: Observations) -> Posterior:
    """Fit `model`, and inflate its error terms while that clearly reduces the deviance.

    Args:
        model: The model without inflation.
        observations: The binned runs.

    Returns:
        The posterior of the selected model. The caller must check whether an inflation reached
        its limit.
    """
    prior_mean, _ = model.compute_prior_moments()
    posterior = _maximize_posterior(model, observations, prior_mean[:NONLINEAR_PARAMETER_COUNT])
    while not (model.has_excessive_discrepancy or model.has_excessive_run_effect):
        candidates = [
            _maximize_posterior(inflated_model, observations, posterior.log_parameters)
            for inflated_model in _inflate_error_terms(model)
        ]
        best_candidate = min(candidates, key=lambda candidate: candidate.deviance)
        if best_candidate.deviance > posterior.deviance - _MIN_DEVIANCE_REDUCTION:
            break
        posterior = best_candidate
        model = posterior.model
    return posterior


def _inflate_error_terms(model: LossModel) -> list[LossModel]:
    """Return one model with a larger discrepancy, and one with a larger run effect."""
    discrepancy_inflation = _DISCREPANCY_INFLATION_FACTOR * model.discrepancy_inflation
    run_effect_inflation = _RUN_EFFECT_INFLATION_FACTOR * model.run_effect_inflation
    return [
        replace(model, discrepancy_inflation=discrepancy_inflation),
        replace(model, run_effect_inflation=run_effect_inflation),
    ]


def _maximize_posterior(
    model: LossModel, observations: Observations, initial_log_parameters: FloatArray
) -> Posterior:
    """Minimize the objective by Gauss-Newton iterations with backtracking."""
    problem = _LeastSquaresProblem(model, observations)
    current_iterate = problem.evaluate_parameters(initial_log_parameters)
    step = current_iterate.gauss_newton_step
    for _ in range(_MAX_ITERATIONS):
        log_parameters = problem.clip_to_bounds(current_iterate.posterior.log_parameters + step)
        candidate = problem.evaluate_parameters(log_parameters)
        reduction = current_iterate.objective - candidate.objective
        if reduction > 0:
            current_iterate = candidate
            step = current_iterate.gauss_newton_step
        else:
            step = step / _BACKTRACKING_DIVISOR
        if abs(reduction) < _OBJECTIVE_TOLERANCE:
            break
    return current_iterate.posterior


class _Iterate(NamedTuple):
    posterior: Posterior
    objective: float
    gauss_newton_step: FloatArray


class _LeastSquaresProblem:
    """The objective as a function of the nonlinear parameters alone (variable projection)."""

    def __init__(self, model: LossModel, observations: Observations) -> None:
        self._model = model
        self._observations = observations
        cholesky_factor = np.linalg.cholesky(_compute_error_covariance(model, observations))
        self._whitening_matrix = np.linalg.inv(cholesky_factor).astype(np.float64)
        self._whitened_losses = self._whitening_matrix @ observations.losses
        self._prior_mean, prior_stds = model.compute_prior_moments()
        self._prior_precision = np.diag(prior_stds**-2)
        # log det Λ⁻¹ + log det Σ: the terms of the deviance that no parameter affects.
        log_whitening_determinant = np.log(np.diag(self._whitening_matrix)).sum()
        self._log_determinants = 2 * (np.log(prior_stds).sum() - log_whitening_determinant)

    def clip_to_bounds(self, log_parameters: FloatArray) -> FloatArray:
        lower_bounds = self._prior_mean[:NONLINEAR_PARAMETER_COUNT] - _MAX_LOG_DISTANCE_BELOW_PRIOR
        clipped_parameters: FloatArray = np.clip(log_parameters, lower_bounds, _LOG_UPPER_BOUNDS)
        return clipped_parameters

    def evaluate_parameters(self, log_parameters: FloatArray) -> _Iterate:
        """Solve for the coefficients at `log_parameters`, and linearize the model there."""
        design_matrix, design_derivatives = self._differentiate_design_matrix(log_parameters)
        whitened_design = self._whitening_matrix @ design_matrix
        coefficients = self._solve_coefficients(whitened_design)
        whitened_residuals = self._whitened_losses - whitened_design @ coefficients
        prior_deviation = np.append(log_parameters, coefficients) - self._prior_mean
        prior_gradient = self._prior_precision @ prior_deviation
        prior_penalty = prior_deviation @ prior_gradient
        objective = float(whitened_residuals @ whitened_residuals + prior_penalty)

        jacobian = compute_jacobian(design_matrix, design_derivatives, coefficients)
        whitened_jacobian = self._whitening_matrix @ jacobian
        precision = whitened_jacobian.T @ whitened_jacobian + self._prior_precision
        covariance = np.linalg.inv(precision).astype(np.float64)
        full_step = covariance @ (whitened_jacobian.T @ whitened_residuals - prior_gradient)
        step = full_step[:NONLINEAR_PARAMETER_COUNT]
        step = step / max(1, np.abs(step).max() / _MAX_LOG_STEP)

        posterior = Posterior(
            model=self._model,
            log_parameters=log_parameters,
            coefficients=coefficients,
            covariance=covariance,
            whitening_matrix=self._whitening_matrix,
            whitened_jacobian=whitened_jacobian,
            residuals=self._observations.losses - design_matrix @ coefficients,
            deviance=objective + self._log_determinants + np.linalg.slogdet(precision).logabsdet,
        )
        return _Iterate(posterior, objective, step)

    def _differentiate_design_matrix(
        self, log_parameters: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the design matrix and its derivatives for the observations of all runs."""
        run_results = [
            self._model.differentiate_design_matrix(log_parameters, schedule, points)
            for schedule, points in self._observations.run_inputs
        ]
        design_matrices, derivatives = zip(*run_results, strict=True)
        return np.concatenate(design_matrices), np.concatenate(derivatives)

    def _solve_coefficients(self, whitened_design: FloatArray) -> FloatArray:
        """Solve the normal equations of the Bayesian linear regression for c₀, c₁ and B."""
        linear_part = slice(NONLINEAR_PARAMETER_COUNT, None)
        prior_precision = self._prior_precision[linear_part, linear_part]
        precision = whitened_design.T @ whitened_design + prior_precision
        prior_information = prior_precision @ self._prior_mean[linear_part]
        information = whitened_design.T @ self._whitened_losses + prior_information
        return np.linalg.solve(precision, information).astype(np.float64)


def _compute_error_covariance(model: LossModel, observations: Observations) -> FloatArray:
    """Return Σ, the covariance of the noise, discrepancy, run effect and nugget together."""
    times = observations.effective_times
    is_same_run = observations.run_indices[:, None] == observations.run_indices
    covariance: FloatArray = (
        observations.noise_covariance
        + model.compute_discrepancy_covariance(times[:, None], times)
        + model.run_effect_std**2 * is_same_run
        + model.nugget_std**2 * np.eye(len(times))
    )
    return covariance
