"""The statistical model: a nonlinear regression with a Gaussian process discrepancy.

An observed loss (or log loss) y of run r at effective time s is

    y = f + δ(s) + b_r + ν + ε
    f = L0 + A·P^−α + B·N

P and N are the regressors of `dynamics`. δ is the model discrepancy, a Gaussian process that all
runs share. b_r is the random effect of the run, ν is an independent nugget, and ε is the
measurement noise, whose covariance `observations` estimates. All four are Gaussian with mean 0.

The mean is fitted in the equivalent form

    f = c₀ + c₁·((P/S)^−α − 1)/α + B·N

where S is the largest observed effective time. This Box-Cox transform keeps the coefficients
c₀ and c₁ nearly uncorrelated with α.
"""

from dataclasses import dataclass

import numpy as np

from lrkit.array_types import FloatArray
from lrkit.predict.dynamics import DiscretizedSchedule, EvaluationPoints, NonlinearParameters
from lrkit.predict.priors import REFERENCE_PEAK, Priors

#: A parameter vector contains the logarithms of the `NonlinearParameters`, then c₀, c₁ and B.
NONLINEAR_PARAMETER_COUNT = len(NonlinearParameters._fields)

#: The prior medians scale with these powers of the peak, within `_PRIOR_PEAK_RANGE`. λ is twice
#: the peak times AdamW's usual weight decay of 0.1.
_PEAK_EXPONENTS = NonlinearParameters(alpha=0, p=0, tau=0, beta=0, lam=1, w0=-0.25)
_PRIOR_PEAK_RANGE = (1e-5, 1e-2)
#: The prior of c₀ is uninformative: its standard deviation is this multiple of the loss.
_INTERCEPT_PRIOR_STD = 10
#: The transient discrepancy decays with this power of the effective time.
_TRANSIENT_DECAY_EXPONENT = 1.4
#: The length scale of the discrepancy's kernel, in log effective time.
_DISCREPANCY_LENGTH_SCALE = 0.8
#: The power law is singular at 0, so P and the effective time are clipped at this fraction of S.
_MIN_RELATIVE_TIME = 1e-3
#: Runs that need this `discrepancy_inflation` do not follow the model.
_MAX_DISCREPANCY_INFLATION = 4
#: `discrepancy_inflation` also widens the priors, by at most this factor.
_MAX_PRIOR_INFLATION = 2
_FINITE_DIFFERENCE_STEP = 1e-6


@dataclass(frozen=True)
class LossModel:
    """The mean function, the priors and the error covariances for one set of runs.

    Attributes:
        priors: The priors of the training regime.
        peak: The learning rate by which all others are divided.
        loss_scale: The loss of which the priors' coefficients and errors are fractions.
        max_effective_time: S, the largest observed effective time.
        discrepancy_inflation: The factor on the priors' discrepancy and nugget.
        run_effect_inflation: The factor on the priors' run effect.
    """

    priors: Priors
    peak: float
    loss_scale: float
    max_effective_time: float
    discrepancy_inflation: float = 1
    run_effect_inflation: float = 1

    @property
    def run_effect_std(self) -> float:
        return self.loss_scale * self.run_effect_inflation * self.priors.run_effect_std

    @property
    def nugget_std(self) -> float:
        return self.loss_scale * self.discrepancy_inflation * self.priors.nugget_std

    @property
    def has_excessive_run_effect(self) -> bool:
        relative_std = self.run_effect_inflation * self.priors.run_effect_std
        return relative_std >= self.priors.max_run_effect_std

    @property
    def has_excessive_discrepancy(self) -> bool:
        return self.discrepancy_inflation >= _MAX_DISCREPANCY_INFLATION

    def compute_prior_moments(self) -> tuple[FloatArray, FloatArray]:
        """Return the means and the standard deviations of the parameter vector's normal prior."""
        priors = self.priors
        inflation = min(self.discrepancy_inflation, _MAX_PRIOR_INFLATION)
        relative_peak = np.clip(self.peak, *_PRIOR_PEAK_RANGE) / REFERENCE_PEAK
        log_means = np.log(priors.medians) + np.multiply(_PEAK_EXPONENTS, np.log(relative_peak))
        log_stds = inflation * np.array(priors.log_stds)
        coefficient_means = [1, priors.progress_coefficient.mean, priors.noise_coefficient.mean]
        coefficient_stds = [
            _INTERCEPT_PRIOR_STD,
            priors.progress_coefficient.std,
            inflation * priors.noise_coefficient.std,
        ]
        means = np.append(log_means, self.loss_scale * np.array(coefficient_means))
        stds = np.append(log_stds, self.loss_scale * np.array(coefficient_stds))
        return means, stds

    def compute_design_matrices(
        self, log_parameters: FloatArray, schedule: DiscretizedSchedule, points: EvaluationPoints
    ) -> FloatArray:
        """Compute the columns that c₀, c₁ and B multiply.

        Args:
            log_parameters: A row of log nonlinear parameters for each design matrix.
            schedule: The learning rates of the run.
            points: The steps to evaluate.

        Returns:
            An array with the axes (point, row of `log_parameters`, coefficient).
        """
        parameters = NonlinearParameters(*np.exp(log_parameters).T)
        progress, noise = schedule.compute_regressors(parameters, points)
        relative_progress = np.maximum(progress / self.max_effective_time, _MIN_RELATIVE_TIME)
        progress_term = np.expm1(-parameters.alpha * np.log(relative_progress)) / parameters.alpha
        return np.stack([np.ones_like(noise), progress_term, noise], axis=-1)

    def differentiate_design_matrix(
        self, log_parameters: FloatArray, schedule: DiscretizedSchedule, points: EvaluationPoints
    ) -> tuple[FloatArray, FloatArray]:
        """Compute the design matrix and its forward differences.

        Args:
            log_parameters: One vector of log nonlinear parameters.
            schedule: The learning rates of the run.
            points: The steps to evaluate.

        Returns:
            The design matrix with the axes (point, coefficient), and its derivatives with the axes
            (point, log nonlinear parameter, coefficient).
        """
        # The first row is 0, and each later row perturbs one parameter.
        directions = np.eye(NONLINEAR_PARAMETER_COUNT + 1, NONLINEAR_PARAMETER_COUNT, -1)
        perturbed_parameters = log_parameters + _FINITE_DIFFERENCE_STEP * directions
        matrices = self.compute_design_matrices(perturbed_parameters, schedule, points)
        derivatives = (matrices[:, 1:] - matrices[:, :1]) / _FINITE_DIFFERENCE_STEP
        return matrices[:, 0], derivatives

    def compute_discrepancy_covariance(
        self, times: FloatArray, other_times: FloatArray
    ) -> FloatArray:
        """Compute the covariance of δ: a Matérn 3/2 kernel in log effective time.

        The amplitude is large early in training, so that the first steps do not bias the fit.

        Args:
            times: Effective times.
            other_times: Effective times that broadcast with `times`.

        Returns:
            The covariance of each broadcast pair.
        """
        log_times = self._compute_log_relative_times(times)
        other_log_times = self._compute_log_relative_times(other_times)
        stds = self._compute_discrepancy_stds(log_times)
        other_stds = self._compute_discrepancy_stds(other_log_times)
        distances = np.abs(log_times - other_log_times) / _DISCREPANCY_LENGTH_SCALE
        covariance: FloatArray = stds * other_stds * (1 + distances) * np.exp(-distances)
        return covariance

    def _compute_log_relative_times(self, times: FloatArray) -> FloatArray:
        return np.log(np.maximum(times / self.max_effective_time, _MIN_RELATIVE_TIME))

    def _compute_discrepancy_stds(self, log_times: FloatArray) -> FloatArray:
        transient_decay = np.exp(-_TRANSIENT_DECAY_EXPONENT * log_times)
        transient_stds = self.priors.transient_discrepancy_std * transient_decay
        relative_stds = self.priors.persistent_discrepancy_std + transient_stds
        return self.loss_scale * self.discrepancy_inflation * relative_stds


def compute_jacobian(
    design_matrix: FloatArray, design_derivatives: FloatArray, coefficients: FloatArray
) -> FloatArray:
    """Return the Jacobian of f, from the result of `LossModel.differentiate_design_matrix`."""
    return np.hstack([design_derivatives @ coefficients, design_matrix])
