"""On small models: the effect of warmup on Adam, and the accuracy of `lrkit predict`.

python benchmarks/find_language.py [warmup] [loop] [short] [--text FILE] [--cache FILE]
"""

import argparse
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
from find import DATA_DIRECTORY, MACHINE, ResultCache, compute_test_metric

import lrkit
from lrkit import predict
from lrkit.training import Settings
from lrkit.training.setup import build_training_setup
from lrkit.training.trainer import Trainer

PEAK = 0.016
WARMUP_STEPS = 100
LONG_RUN_STEPS = 4000
INTERVAL_LEVELS = (0.5, 0.8, 0.9)
#: The final loss of a run is its mean training loss over the last 1/30 of its steps.
FINAL_LOSS_DIVISOR = 30
SCHEDULE_BUILDERS = {
    "linear": partial(lrkit.linear, warmup="10%"),
    "cosine": partial(lrkit.cosine, warmup=30),
    "wsd": partial(lrkit.wsd, warmup=30, decay="20%"),
    "sgdr": partial(lrkit.sgdr, cycles=5),
}


class RunFamily(NamedTuple):
    """Runs of each schedule shape, at `LENGTH_MULTIPLES` of `base_steps`."""

    setting_overrides: dict
    peak: float
    shape_names: list[str]
    base_steps: int


MNIST1D = {"data": None, "model": None, "batch_size": None}
#: Of these, only "MNIST-1D, AdamW" was used in choosing the priors.
RUN_FAMILIES = {
    "transformer-48, AdamW": RunFamily({"model": "transformer-48"}, 0.005, ["linear", "wsd"], 400),
    "transformer-32, SGD": RunFamily(
        {"optimizer": "sgd", "weight_decay": 0.0}, 0.25, ["cosine"], 400
    ),
    "MNIST-1D, SGD": RunFamily(MNIST1D, 0.5, ["sgdr", "cosine"], 300),
    "MNIST-1D, AdamW": RunFamily(MNIST1D | {"optimizer": "adamw"}, 0.05, ["linear", "wsd"], 300),
    "MNIST-1D, mlp, AdamW": RunFamily(
        MNIST1D | {"model": "mlp", "optimizer": "adamw"}, 0.003, ["linear", "wsd"], 500
    ),
}
LENGTH_MULTIPLES = (1, 2, 4, 8)
#: The runs to fit, as slices of `LENGTH_MULTIPLES`. The next two runs are predicted.
FITTED_SLICES = (slice(0, 1), slice(1, 2), slice(0, 2), slice(1, 3))
RUN_FAMILY_SEED = 2


class PredictionOutcome(NamedTuple):
    """The error and the 90% bounds are relative. `is_covered` has a value per interval level."""

    error: float
    lower_bound: float
    upper_bound: float
    is_covered: list[bool]


def record_loss_curves(settings, evaluation_count):
    """Train, and return the loss of every step and the held-out loss at evenly spaced steps."""
    setup = build_training_setup(settings, MACHINE)
    total_steps = setup.schedule.total
    evaluation_steps = [
        total_steps * index // evaluation_count for index in range(1, evaluation_count + 1)
    ]
    training_losses = []
    held_out_losses = []
    with setup.device_config.activate():
        trainer = Trainer(setup)
        for evaluation_step in evaluation_steps:
            while trainer.step < evaluation_step:
                training_losses += [round(loss, 4) for loss in trainer.train_until(evaluation_step)]
            held_out_losses.append(compute_test_metric(setup))
    return {
        "schedule": str(setup.schedule),
        "training_losses": training_losses,
        "evaluation_steps": evaluation_steps,
        "held_out_losses": held_out_losses,
    }


def measure_warmup_effect(get_curves, seeds=(0, 1)):
    """Print the final held-out loss for each peak and warmup."""
    warmups = ("0%", "2%", "10%", "25%")
    print("peak", *warmups, sep="\t")
    for peak in (0.008, 0.016, 0.032, 0.064):
        cells = []
        for warmup in warmups:
            schedule = lrkit.linear(peak, total=500, warmup=warmup)
            mean_loss = fmean(get_curves(schedule, seed)["held_out_losses"][-1] for seed in seeds)
            cells.append(f"{mean_loss:.3f}")
        print(peak, *cells, sep="\t", flush=True)


def measure_long_run_prediction(get_curves, seed=1):
    """Fit two short runs, then train the long runs that the law predicts.

    The default seed is 1, because seed 0 was used in choosing the priors.
    """
    runs = []
    for schedule in (
        lrkit.cosine(PEAK, total=600, warmup=WARMUP_STEPS),
        lrkit.wsd(PEAK, total=1200, warmup=WARMUP_STEPS, decay="20%"),
    ):
        curves = get_curves(schedule, seed, evaluation_count=20)
        runs.append((schedule, curves["evaluation_steps"], curves["held_out_losses"]))
    law = predict.fit(runs)
    print(f"Seed {seed}")
    for schedule in (
        predict.best_decay(law, LONG_RUN_STEPS)[0].schedule,
        lrkit.cosine(PEAK, total=LONG_RUN_STEPS, warmup=WARMUP_STEPS),
        lrkit.wsd(PEAK, total=LONG_RUN_STEPS, warmup=WARMUP_STEPS, decay="20%"),
        lrkit.sgdr(PEAK, total=LONG_RUN_STEPS, warmup=WARMUP_STEPS, cycles=3),
    ):
        _, predicted_loss, (lower_bound, upper_bound) = predict.forecast(law, schedule)
        curves = get_curves(schedule, seed, evaluation_count=8)
        residuals = law(schedule, curves["evaluation_steps"]) - curves["held_out_losses"]
        print(
            f"  {schedule}: predicted {predicted_loss:.3f} ({lower_bound:.3f} to "
            f"{upper_bound:.3f}), measured {curves['held_out_losses'][-1]:.3f}, MAE along the run "
            f"{np.abs(residuals).mean():.3f}",
            flush=True,
        )


def measure_short_run_prediction(get_curves):
    """Fit one or two short runs, and predict the runs that are 2 and 4 times as long."""
    print("Coverage is for the interval levels", *(f"{level:.0%}" for level in INTERVAL_LEVELS))
    for family_name, family in RUN_FAMILIES.items():
        outcomes = []
        for shape_name in family.shape_names:
            runs = list(generate_family_runs(get_curves, family, shape_name))
            for fitted_slice in FITTED_SLICES:
                longer_runs = runs[fitted_slice.stop :][:2]
                try:
                    law = predict.fit(runs[fitted_slice])
                    outcomes += [evaluate_prediction(law, *run) for run in longer_runs]
                except lrkit.InputError as error:
                    print(f"  rejected: {error}")
        print_outcomes(family_name, outcomes)


def generate_family_runs(get_curves, family, shape_name):
    """Yield `(schedule, steps, training losses)` for each length."""
    for multiple in LENGTH_MULTIPLES:
        schedule = SCHEDULE_BUILDERS[shape_name](family.peak, total=family.base_steps * multiple)
        curves = get_curves(schedule, RUN_FAMILY_SEED, **family.setting_overrides)
        losses = curves["training_losses"]
        yield curves["schedule"], np.arange(len(losses)), losses


def evaluate_prediction(law, schedule, steps, losses):
    """Compare the predicted final loss and its intervals with the measured final loss."""
    final_steps = steps[-len(steps) // FINAL_LOSS_DIVISOR :]
    measured_loss = fmean(losses[-len(final_steps) :])
    predicted_loss = law(schedule, final_steps).mean()
    intervals = [
        np.mean(law.interval(schedule, final_steps, level), axis=1) for level in INTERVAL_LEVELS
    ]
    lower_bound, upper_bound = intervals[-1] / predicted_loss - 1
    is_covered = [low <= measured_loss <= high for low, high in intervals]
    error = predicted_loss / measured_loss - 1
    return PredictionOutcome(error, lower_bound, upper_bound, is_covered)


def print_outcomes(family_name, outcomes):
    errors, lower_bounds, upper_bounds, is_covered = map(np.array, zip(*outcomes, strict=True))
    print(
        f"{family_name:22} {len(errors):2} predictions  median error {np.median(abs(errors)):.1%}  "
        f"bias {errors.mean():+.1%}  "
        f"90% interval {np.median(lower_bounds):+.1%} to {np.median(upper_bounds):+.1%}  coverage",
        *(f"{coverage:.0%}" for coverage in is_covered.mean(axis=0)),
        flush=True,
    )


EXPERIMENTS = {
    "warmup": measure_warmup_effect,
    "loop": measure_long_run_prediction,
    "short": measure_short_run_prediction,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiments", nargs="*", default=list(EXPERIMENTS))
    parser.add_argument("--text", type=Path, default=DATA_DIRECTORY / "tinyshakespeare.txt")
    parser.add_argument("--cache", type=Path)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    cache = ResultCache(arguments.cache)
    base_settings = Settings(data=arguments.text, model="transformer-32", batch_size=16)

    def get_curves(schedule, seed, evaluation_count=1, **setting_overrides):
        settings = replace(base_settings, schedule=schedule, seed=seed, **setting_overrides)
        key = f"{settings} {evaluation_count}"
        return cache.get_or_compute(key, record_loss_curves, settings, evaluation_count)

    for name in arguments.experiments:
        EXPERIMENTS[name](get_curves)


if __name__ == "__main__":
    main()
