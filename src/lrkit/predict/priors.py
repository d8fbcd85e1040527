"""The priors and the error model's hyperparameters, for three training regimes.

The values were tuned on the development families that docs/predict.md lists.
"""

from typing import NamedTuple

from lrkit.predict.dynamics import NonlinearParameters

#: The peak learning rate at which `Priors.medians` are stated.
REFERENCE_PEAK = 1e-3


class NormalPrior(NamedTuple):
    mean: float
    std: float


class Priors(NamedTuple):
    """The priors of one training regime. Coefficients and errors are fractions of the loss.

    Attributes:
        medians: The medians of the log-normal priors at `REFERENCE_PEAK`.
        log_stds: The standard deviations of their logarithms.
        progress_coefficient: The prior of the loss decrease per unit of log progress.
        noise_coefficient: The prior of B.
        persistent_discrepancy_std: The constant part of the model discrepancy's amplitude.
        transient_discrepancy_std: The part of that amplitude that decays with training time.
        nugget_std: The independent model error of one observation.
        run_effect_std: The random effect of a whole run, such as that of its seed.
        max_run_effect_std: Runs that need this `run_effect_std` differ in more than schedule.
        calibration_factor: Scales the posterior standard deviation to reach nominal coverage.
        extrapolation_std: The added error per unit of log(steps / longest fitted run's steps).
        restart_std: The added error after a restart, if no fitted run has one.
        downside_extrapolation_std: As `extrapolation_std`, but added to the lower bound only,
            where `ValidityRange.may_overestimate_loss` is true.
        is_log_scale: Whether the model describes the logarithm of the loss.
    """

    medians: NonlinearParameters[float]
    log_stds: NonlinearParameters[float]
    progress_coefficient: NormalPrior
    noise_coefficient: NormalPrior
    persistent_discrepancy_std: float
    transient_discrepancy_std: float
    nugget_std: float
    run_effect_std: float
    max_run_effect_std: float
    calibration_factor: float
    extrapolation_std: float
    restart_std: float
    downside_extrapolation_std: float
    is_log_scale: bool = False


#: Language models that AdamW trains for thousands of steps or more.
PRETRAINING_PRIORS = Priors(
    medians=NonlinearParameters(alpha=0.52, p=0.81, tau=9.0, beta=0.2, lam=2e-4, w0=0.26),
    log_stds=NonlinearParameters(alpha=0.13, p=0.05, tau=1.2, beta=0.19, lam=0.25, w0=0.2),
    progress_coefficient=NormalPrior(mean=0, std=10),
    noise_coefficient=NormalPrior(mean=0.094, std=0.08),
    persistent_discrepancy_std=4e-4,
    transient_discrepancy_std=1e-4,
    nugget_std=1.5e-3,
    run_effect_std=7e-4,
    max_run_effect_std=0.04,
    calibration_factor=0.32,
    extrapolation_std=8e-4,
    restart_std=5e-3,
    downside_extrapolation_std=3e-3,
)

#: Any other loss that converges well above 0, as in short runs of small language models.
GENERAL_PRIORS = Priors(
    medians=NonlinearParameters(alpha=0.26, p=0.81, tau=20.0, beta=0.2, lam=1e-4, w0=0.5),
    log_stds=NonlinearParameters(alpha=0.3, p=0.15, tau=1.2, beta=0.5, lam=0.5, w0=0.8),
    progress_coefficient=NormalPrior(mean=0, std=10),
    noise_coefficient=NormalPrior(mean=0.094, std=0.13),
    persistent_discrepancy_std=1.6e-3,
    transient_discrepancy_std=2.5e-3,
    nugget_std=6e-3,
    run_effect_std=2.8e-3,
    max_run_effect_std=0.04,
    calibration_factor=0.65,
    extrapolation_std=1e-2,
    restart_std=5e-3,
    downside_extrapolation_std=0.04,
)

#: A loss that converges to 0, as when a model memorizes its training set.
MEMORIZATION_PRIORS = Priors(
    medians=NonlinearParameters(alpha=0.26, p=0.81, tau=20.0, beta=0.2, lam=2e-4, w0=0.26),
    log_stds=NonlinearParameters(alpha=0.5, p=0.15, tau=1.2, beta=0.5, lam=2.0, w0=0.8),
    progress_coefficient=NormalPrior(mean=1, std=0.3),
    noise_coefficient=NormalPrior(mean=1, std=2),
    persistent_discrepancy_std=0.12,
    transient_discrepancy_std=0.02,
    nugget_std=0.1,
    run_effect_std=0.05,
    max_run_effect_std=0.8,
    calibration_factor=1.0,
    extrapolation_std=0.15,
    restart_std=0.1,
    downside_extrapolation_std=1.0,
    is_log_scale=True,
)
