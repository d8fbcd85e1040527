"""The `fit` function: input limits, the choice of priors, and goodness-of-fit checks."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from threadpoolctl import ThreadpoolController

from lrkit.errors import InputError
from lrkit.predict.inputs import MAX_STEPS, prefix_errors_with
from lrkit.predict.law import Law
from lrkit.predict.model import LossModel
from lrkit.predict.noise import estimate_noise_std
from lrkit.predict.observations import Observations, build_observations
from lrkit.predict.posterior import Posterior, estimate_posterior
from lrkit.predict.priors import GENERAL_PRIORS, MEMORIZATION_PRIORS, PRETRAINING_PRIORS, Priors
from lrkit.predict.runs import Run, RunLike, validate_run
from lrkit.predict.validity import MIN_PRETRAINING_STEPS, ValidityRange

MIN_TOTAL_POINTS = 10
_MAX_RUNS = 64
_MAX_TOTAL_STEPS = 3 * MAX_STEPS
#: A range around the peaks of the runs on which `PRETRAINING_PRIORS` was tuned.
_MIN_PRETRAINING_PEAK = 5e-5
_MAX_PRETRAINING_PEAK = 5e-3
#: A loss that has decreased by this ratio has reached 0, and has no trend left to extrapolate.
_MAX_LOSS_RATIO = 1e5
#: The number of standard errors by which the loss must decrease between the halves of a run.
_MIN_DECREASE_Z_SCORE = 3

_THREADPOOL_CONTROLLER = ThreadpoolController()


def fit(runs: Iterable[RunLike] | Mapping[str, RunLike]) -> Law:
    """Fit a law to runs of one model, dataset and peak learning rate.

    Args:
        runs: Each run is `(schedule, steps, losses)`, where `losses[i]` is the loss after
            `steps[i]` steps. A schedule may also be its text or mapping, or the learning rate of
            every step. If `runs` is a mapping, errors name the runs by its keys.

    Returns:
        The fitted law.

    Raises:
        InputError: A run is invalid or diverged, the runs differ in more than their schedules, or
            the law does not describe their losses.
    """
    if not isinstance(runs, Mapping):
        runs = {f"Run {number}": run for number, run in enumerate(runs, start=1)}
    valid_runs = _validate_runs(runs)
    validity_range = ValidityRange.from_runs(valid_runs)
    priors = _select_priors(validity_range)
    peak = max(run.peak for run in validity_range.runs)
    # While a training run occupies all cores, multithreaded BLAS is 15 times slower.
    with _THREADPOOL_CONTROLLER.limit(limits=1, user_api="blas"):
        posterior, observations = _fit_with_priors(valid_runs, peak, priors)
        if priors is PRETRAINING_PRIORS and posterior.model.discrepancy_inflation > 1:
            posterior, observations = _fit_with_priors(valid_runs, peak, GENERAL_PRIORS)
        _check_goodness_of_fit(posterior, observations, valid_runs)
        return Law(posterior, observations, validity_range)


def _validate_runs(runs: Mapping[str, RunLike]) -> list[Run]:
    if not 1 <= len(runs) <= _MAX_RUNS:
        raise InputError(f"`runs` must contain between 1 and {_MAX_RUNS} runs, got {len(runs)}.")
    valid_runs = []
    for name, run in runs.items():
        with prefix_errors_with(name):
            valid_runs.append(validate_run(name, run))
        total_steps = sum(len(valid_run.lrs) for valid_run in valid_runs)
        if total_steps > _MAX_TOTAL_STEPS:
            raise InputError(
                f"`runs` must have at most {_MAX_TOTAL_STEPS:,} steps in total, got "
                f"{total_steps:,}. Fit fewer runs."
            )
    point_count = sum(len(run.steps) for run in valid_runs)
    if point_count < MIN_TOTAL_POINTS:
        raise InputError(
            f"{_format_run_names(valid_runs)}: Too few points: expected at least "
            f"{MIN_TOTAL_POINTS} in total, got {point_count}. Log more often, or add a run."
        )
    return valid_runs


def _select_priors(validity_range: ValidityRange) -> Priors:
    if validity_range.is_memorizing:
        return MEMORIZATION_PRIORS
    longest_run = validity_range.longest_run
    has_pretraining_peak = _MIN_PRETRAINING_PEAK <= longest_run.peak <= _MAX_PRETRAINING_PEAK
    if has_pretraining_peak and longest_run.total_steps >= MIN_PRETRAINING_STEPS:
        return PRETRAINING_PRIORS
    return GENERAL_PRIORS


def _fit_with_priors(
    runs: Sequence[Run], peak: float, priors: Priors
) -> tuple[Posterior, Observations]:
    observations = build_observations(runs, peak, priors.is_log_scale)
    if priors.is_log_scale:
        loss_scale = 1.0  # a difference of logarithms is already relative to the loss
    else:
        loss_scale = float(np.median(np.abs(observations.losses))) or 1.0
    model = LossModel(priors, peak, loss_scale, float(observations.effective_times.max()))
    return estimate_posterior(model, observations), observations


def _check_goodness_of_fit(
    posterior: Posterior, observations: Observations, runs: Sequence[Run]
) -> None:
    """Raise an `InputError` if the fitted model does not describe `runs`."""
    model = posterior.model
    if model.has_excessive_run_effect:
        raise InputError(
            f"{_format_run_names(runs)}: The losses differ by more than the schedules explain. The "
            "runs must use the same model, dataset, batch size and loss function."
        )
    log_loss_range = np.ptp(observations.losses) if model.priors.is_log_scale else 0
    if model.has_excessive_discrepancy or log_loss_range > np.log(_MAX_LOSS_RATIO):
        residual_sums = np.bincount(observations.run_indices, np.abs(posterior.residuals))
        run_maes = residual_sums / np.bincount(observations.run_indices)
        worst_run = runs[int(run_maes.argmax())]
        raise InputError(
            f"{worst_run.name}: The residuals are too large for a prediction. The "
            "law describes a loss that decreases ever more slowly, not one that overfits, stalls "
            "or has reached 0."
        )
    _, progress_coefficient, _ = posterior.coefficients
    if progress_coefficient <= 0 or not any(_has_significant_decrease(run) for run in runs):
        raise InputError(
            f"{_format_run_names(runs)}: The loss does not decrease significantly, so there is no "
            "trend to extrapolate. Add a longer run that is logged from its start."
        )


def _has_significant_decrease(run: Run) -> bool:
    """Return whether the second half of `run` has a significantly lower loss than the first."""
    first_half, second_half = np.array_split(run.losses, 2)
    standard_error = estimate_noise_std(run.losses) * np.sqrt(2 / len(second_half))
    return bool(first_half.mean() - second_half.mean() > _MIN_DECREASE_Z_SCORE * standard_error)


def _format_run_names(runs: Sequence[Run]) -> str:
    return ", ".join(str(run.name) for run in runs)
