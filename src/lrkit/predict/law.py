"""A fitted law: the posterior predictive mean of the loss, and its prediction intervals."""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lrkit.array_types import FloatArray, IndexArray
from lrkit.errors import InputError
from lrkit.predict.dynamics import DiscretizedSchedule, EvaluationPoints, NonlinearParameters
from lrkit.predict.inputs import ScheduleOrLrs, evaluate_lrs, resolve_schedule, validate_steps
from lrkit.predict.model import compute_jacobian
from lrkit.predict.observations import Observations
from lrkit.predict.posterior import Posterior
from lrkit.predict.validity import ScheduleSummary, ValidityRange
from lrkit.schedule import Schedule

DEFAULT_LEVEL = 0.9

#: The number of steps that are evaluated at once, which bounds the memory.
_MIN_BATCH_SIZE = 2048
#: The number of learning rates that `Law.rough_end` samples.
_APPROXIMATION_SAMPLE_COUNT = 4000
#: The grid on which the discrepancy is tabulated, in multiples of the largest observed time.
_RELATIVE_TIME_GRID = np.exp(np.linspace(-7, 5, 400))
#: The calibrated fraction of the run effect that appears in the error of a prediction.
_RUN_EFFECT_CALIBRATION = 0.58


class Interval(NamedTuple):
    """The bounds of a prediction interval, each with the shape of the steps."""

    low: FloatArray
    high: FloatArray


class _Query(NamedTuple):
    """A schedule and steps that are inside the validity range."""

    schedule: DiscretizedSchedule
    summary: ScheduleSummary
    steps: IndexArray


class Law:
    """The loss as a function of the schedule, for one model, dataset and peak. `fit` creates it.

    Attributes:
        logarithmic: Whether the formula models the logarithm of the loss, as it does for a loss
            that converges to 0.
    """

    def __init__(
        self, posterior: Posterior, observations: Observations, validity_range: ValidityRange
    ) -> None:
        self.validity_range = validity_range
        self.logarithmic = posterior.model.priors.is_log_scale
        self._posterior = posterior
        self._model = posterior.model
        self._observed_times = observations.effective_times
        self._noise_covariance = observations.noise_covariance
        # All runs share the discrepancy, so its posterior mean corrects every prediction.
        self._time_grid = self._model.max_effective_time * _RELATIVE_TIME_GRID
        whitening_matrix = posterior.whitening_matrix
        kernel_weights = whitening_matrix.T @ (whitening_matrix @ posterior.residuals)
        self._discrepancy_means = self._compute_cross_covariance(self._time_grid) @ kernel_weights

    @property
    def parameters(self) -> dict[str, float]:
        """The fitted L0, A, B, alpha, p, tau, beta, lam and w0."""
        nonlinear_parameters = NonlinearParameters(*np.exp(self._posterior.log_parameters).tolist())
        intercept, progress_coefficient, noise_coefficient = self._posterior.coefficients.tolist()
        amplitude = progress_coefficient / nonlinear_parameters.alpha
        return {
            "L0": intercept - amplitude,
            "A": amplitude * self._model.max_effective_time**nonlinear_parameters.alpha,
            "B": noise_coefficient,
            **nonlinear_parameters._asdict(),
        }

    def __call__(self, schedule: ScheduleOrLrs, steps: ArrayLike) -> FloatArray:
        """Predict the loss.

        Args:
            schedule: A schedule, its text or mapping, or the learning rate of every step.
            steps: The numbers of completed steps at which to predict.

        Returns:
            The losses, with the shape of `steps`.

        Raises:
            UnsupportedError: The fitted runs do not cover `schedule`.
            InputError: `schedule` or `steps` is invalid.
        """
        return self._to_loss_scale(self._predict_means(self._build_query(schedule, steps)))

    def interval(
        self, schedule: ScheduleOrLrs, steps: ArrayLike, level: float = DEFAULT_LEVEL
    ) -> Interval:
        """Compute a prediction interval for the trend of the loss, without single-batch noise.

        Args:
            schedule: A schedule, its text or mapping, or the learning rate of every step.
            steps: The numbers of completed steps at which to predict.
            level: The nominal coverage, between 0 and 1.

        Returns:
            The bounds `low` and `high`, each with the shape of `steps`.

        Raises:
            UnsupportedError: The fitted runs do not cover `schedule`.
            InputError: An argument is invalid.
        """
        _, interval = self.with_interval(schedule, steps, level)
        return interval

    def with_interval(
        self, schedule: ScheduleOrLrs, steps: ArrayLike, level: float = DEFAULT_LEVEL
    ) -> tuple[FloatArray, Interval]:
        """Predict the loss and its interval from one evaluation of the schedule.

        Args:
            schedule: A schedule, its text or mapping, or the learning rate of every step.
            steps: The numbers of completed steps at which to predict.
            level: The nominal coverage, between 0 and 1.

        Returns:
            The losses and the result of `interval`.

        Raises:
            UnsupportedError: The fitted runs do not cover `schedule`.
            InputError: An argument is invalid.
        """
        if not 0 < level < 1:
            raise InputError(f"`level` must be between 0 and 1, such as 0.9, got {level}.")
        query = self._build_query(schedule, steps)
        means = self._predict_means(query)
        lower_margins, upper_margins = self._compute_margins(query, level)
        interval = Interval(
            low=self._to_loss_scale(means - lower_margins),
            high=self._to_loss_scale(means + upper_margins),
        )
        return self._to_loss_scale(means), interval

    def rough_end(self, schedule: Schedule) -> float:
        """Approximate the final loss from a sample of the learning rates, for fast ranking.

        Args:
            schedule: A schedule with a total. It is not checked against the validity range.

        Returns:
            The final loss, or its logarithm if `logarithmic` is true.
        """
        total_steps = schedule.timeline.stop
        sample_count = min(total_steps, _APPROXIMATION_SAMPLE_COUNT)
        stride = total_steps / sample_count
        midpoints = (np.arange(sample_count) + 0.5) * stride - 0.5
        discretized_schedule = DiscretizedSchedule(schedule(midpoints) / self._model.peak, stride)
        end_point = discretized_schedule.locate_steps(np.array([sample_count]))
        return self._compute_means(discretized_schedule, end_point).item()

    def _build_query(self, schedule: ScheduleOrLrs, steps: ArrayLike) -> _Query:
        valid_steps = validate_steps(steps)
        step_count = int(valid_steps.max(initial=1))
        self.validity_range.check_length(step_count)
        lrs = evaluate_lrs(resolve_schedule(schedule), step_count)
        summary = ScheduleSummary.from_lrs(lrs)
        self.validity_range.check_schedule(summary)
        return _Query(DiscretizedSchedule(lrs / self._model.peak), summary, valid_steps)

    def _to_loss_scale(self, values: FloatArray) -> FloatArray:
        return np.exp(values) if self.logarithmic else values

    def _predict_means(self, query: _Query) -> FloatArray:
        means = _evaluate_in_batches(self._compute_means, query)
        if not self.logarithmic:
            self.validity_range.check_predicted_losses(query.summary, means)
        return means

    def _compute_margins(self, query: _Query, level: float) -> tuple[FloatArray, FloatArray]:
        """Return the distances from the mean to the lower and to the upper bound.

        The error from measurement noise is normal. All other errors are heavy-tailed, and use
        Student's t. The two margins are added in quadrature.
        """
        model = self._model
        priors = model.priors
        noise_variances, model_variances = _evaluate_in_batches(self._compute_variances, query)
        log_extrapolation = self.validity_range.compute_log_extrapolation(query.steps)
        is_restarted = self.validity_range.is_after_unobserved_restart(query.summary, query.steps)
        extrapolation_stds = model.loss_scale * np.hypot(
            priors.extrapolation_std * log_extrapolation, priors.restart_std * is_restarted
        )
        heavy_tailed_variances = (
            priors.calibration_factor**2 * model_variances
            + (_RUN_EFFECT_CALIBRATION * model.run_effect_std) ** 2
            + extrapolation_stds**2
        )
        z_value = NormalDist().inv_cdf((1 + level) / 2)
        t_value = _compute_t_critical_value(level)
        upper_margins = np.sqrt(z_value**2 * noise_variances + t_value**2 * heavy_tailed_variances)
        if not self.validity_range.may_overestimate_loss:
            return upper_margins, upper_margins
        downside_stds = model.loss_scale * priors.downside_extrapolation_std * log_extrapolation
        return np.hypot(upper_margins, t_value * downside_stds), upper_margins

    def _compute_means(self, schedule: DiscretizedSchedule, points: EvaluationPoints) -> FloatArray:
        """Return the fitted mean function plus the posterior mean of the discrepancy."""
        parameter_batch = self._posterior.log_parameters[None]
        design_matrix = self._model.compute_design_matrices(parameter_batch, schedule, points)[:, 0]
        fitted_values: FloatArray = design_matrix @ self._posterior.coefficients
        discrepancies = np.interp(points.effective_times, self._time_grid, self._discrepancy_means)
        return fitted_values + discrepancies

    def _compute_variances(
        self, schedule: DiscretizedSchedule, points: EvaluationPoints
    ) -> FloatArray:
        """Return the predictive variance in two rows: from measurement noise, and the remainder.

        This is the universal kriging variance of the model linearized at the estimate. With C the
        posterior covariance, j the gradient of the mean, and k the discrepancy's covariance with
        the observations, it is gᵀCg + Var(δ) − kᵀΣ⁻¹k, where g = j − JᵀΣ⁻¹k. The prediction is
        linear in the observations, and its weights propagate their noise.
        """
        posterior = self._posterior
        times = points.effective_times
        design_matrix, derivatives = self._model.differentiate_design_matrix(
            posterior.log_parameters, schedule, points
        )
        jacobian = compute_jacobian(design_matrix, derivatives, posterior.coefficients)
        whitened_kernel = self._compute_cross_covariance(times) @ posterior.whitening_matrix.T
        adjusted_jacobian = jacobian - whitened_kernel @ posterior.whitened_jacobian
        scaled_jacobian = adjusted_jacobian @ posterior.covariance
        parameter_variances = np.sum(scaled_jacobian * adjusted_jacobian, axis=1)
        prior_variances = self._model.compute_discrepancy_covariance(times, times)
        discrepancy_variances = prior_variances - np.sum(whitened_kernel**2, axis=1)

        whitened_weights = whitened_kernel + scaled_jacobian @ posterior.whitened_jacobian.T
        weights = whitened_weights @ posterior.whitening_matrix
        noise_variances = np.sum(weights @ self._noise_covariance * weights, axis=1)
        model_variances = parameter_variances + discrepancy_variances - noise_variances
        return np.stack([noise_variances, np.maximum(model_variances, 0)])

    def _compute_cross_covariance(self, times: FloatArray) -> FloatArray:
        """Return the discrepancy's covariance, with a row per time and a column per observation."""
        return self._model.compute_discrepancy_covariance(times[:, None], self._observed_times)


def _evaluate_in_batches(
    function: Callable[[DiscretizedSchedule, EvaluationPoints], FloatArray], query: _Query
) -> FloatArray:
    """Apply `function` to the query's steps, and reshape the last axis to match them."""
    schedule = query.schedule
    # Every batch iterates over all cells, so batches that are much smaller would repeat that work.
    batch_size = max(_MIN_BATCH_SIZE, schedule.cell_count)
    batches = np.array_split(query.steps.ravel(), 1 + query.steps.size // batch_size)
    values = np.hstack([function(schedule, schedule.locate_steps(batch)) for batch in batches])
    # Indexing with () converts a 0-dimensional array to a scalar.
    return values.reshape(values.shape[:-1] + query.steps.shape)[()]


def _compute_t_critical_value(level: float) -> float:
    """Return the two-sided critical value of Student's t with 4 degrees of freedom.

    The quantile has a closed form for 4 degrees of freedom, which avoids the import of SciPy.
    """
    root = math.sqrt(1 - level**2)
    return 2 * math.sqrt(max(math.cos(math.acos(root) / 3) / root - 1, 0))
