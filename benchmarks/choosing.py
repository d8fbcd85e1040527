"""Benchmark the speed of `predict` and `find`, in Python and as commands."""

import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import (
    measure_best_times,
    measure_peak_allocation,
    print_row,
    print_section,
    run_python,
)
from predict import CURVES_DIRECTORY, load_family
from scipy.optimize import least_squares

import lrkit
from lrkit import predict

PEAK = 3e-4
WARMUP_STEPS = 300
POINT_COUNT = 100
BASELINE_NAME = "multi-power law"
#: Steps per run: small, typical, and ten times the typical.
RUN_LENGTHS = (3_000, 30_000, 300_000)
#: The candidates of `predict.best_decay`.
DECAY_SHAPES = ("linear", "sqrt", "cosine", "square")
DECAY_PERCENTAGES = (5, 10, 15, 20, 30, 40, 50, 60, 70, 80, 90, 100)


class LrFeatures(NamedTuple):
    """The quantities of a schedule that the multi-power law needs at a set of steps."""

    lr_sums: np.ndarray  # up to each step
    drop_sizes: np.ndarray
    lrs_after_drop: np.ndarray
    lr_sums_since_drop: np.ndarray  # a row per step, a column per drop


class MultiPowerLaw:
    """The law of Luo et al.: L = L₀ + A·S^−α − B·Σₖ Δₖ·(1 − (1 + C·ηₖ^−γ·Sₖ)^−β).

    S is the sum of the learning rates. Drop k has size Δₖ, ends at ηₖ, and is followed by the sum
    Sₖ. The parameters are the logarithms of L₀, A, α, B, C, β and γ.
    """

    INITIAL_PARAMETERS = np.log([3.0, 0.5, 0.5, 400, 2, 0.6, 0.6])  # near the optimum
    MAX_DROP_COUNT = 2000  # each loss costs a pass over the drops, so further drops are merged

    def __init__(self, log_parameters):
        self.log_parameters = log_parameters

    @classmethod
    def from_runs(cls, runs):
        """Fit the law to `(lrs, steps, losses)` tuples by robust least squares."""
        features = [cls.compute_features(lrs, steps) for lrs, steps, _ in runs]
        measured_losses = np.concatenate([losses for _, _, losses in runs])

        def compute_residuals(log_parameters):
            law = cls(log_parameters)
            return np.concatenate(list(map(law.compute_losses, features))) - measured_losses

        solution = least_squares(
            compute_residuals, cls.INITIAL_PARAMETERS, loss="huber", f_scale=0.003, ftol=1e-4
        )
        return cls(solution.x)

    def __call__(self, lrs, steps):
        return self.compute_losses(self.compute_features(lrs, steps))

    @classmethod
    def compute_features(cls, lrs, steps):
        lr_sums = np.cumsum(lrs)
        indices = np.minimum(steps, len(lrs) - 1).astype(int)
        drop_steps = np.flatnonzero(np.diff(lrs) < 0) + 1
        drop_steps = drop_steps[:: 1 + len(drop_steps) // cls.MAX_DROP_COUNT]
        return LrFeatures(
            lr_sums=lr_sums[indices],
            drop_sizes=-np.diff(lrs[drop_steps], prepend=lrs.max()),
            lrs_after_drop=lrs[drop_steps],
            lr_sums_since_drop=np.maximum(lr_sums[indices, None] - lr_sums[drop_steps - 1], 0),
        )

    def compute_losses(self, features):
        min_loss, a, alpha, b, c, beta, gamma = np.exp(self.log_parameters)
        scaled_sums = c * features.lrs_after_drop**-gamma * features.lr_sums_since_drop
        loss_reductions = (1 - (1 + scaled_sums) ** -beta) @ features.drop_sizes
        return min_loss + a * features.lr_sums**-alpha - b * loss_reductions

    def find_best_decay(self, total_steps):
        """Return the candidate decay with the lowest predicted final loss."""
        decay_lengths = [
            min(total_steps * percentage // 100, total_steps - WARMUP_STEPS)
            for percentage in DECAY_PERCENTAGES
        ]
        candidates = [
            lrkit.wsd(PEAK, total=total_steps, warmup=WARMUP_STEPS, decay=length, shape=shape)
            for shape in DECAY_SHAPES
            for length in decay_lengths
        ]

        def predict_final_loss(schedule):
            return self(schedule(np.arange(total_steps)), np.array([total_steps]))[0]

        return min(candidates, key=predict_final_loss)


def generate_synthetic_runs(total_steps, point_count=POINT_COUNT):
    """Yield `(lrs, steps, losses)` for three runs that follow the multi-power law with noise."""
    true_law = MultiPowerLaw(np.log([2.9, 0.55, 0.47, 350, 2.2, 0.55, 0.63]))
    generator = np.random.default_rng(0)
    knots = np.linspace(total_steps / 20, total_steps - 1, POINT_COUNT)
    steps = np.linspace(total_steps / 20, total_steps - 1, point_count).astype(int)
    for constructor in (lrkit.constant, lrkit.cosine, partial(lrkit.wsd, decay="20%")):
        lrs = constructor(PEAK, total=total_steps, warmup=WARMUP_STEPS)(np.arange(total_steps))
        true_losses = np.interp(steps, knots, true_law(lrs, knots))
        yield lrs, steps, true_losses + generator.normal(0, 0.002, point_count)


def time_against_baseline(case_name, lrkit_function, baseline_function, rounds):
    times = measure_best_times(
        {"lrkit": lrkit_function, BASELINE_NAME: baseline_function}, rounds=rounds
    )
    print_row(case_name, times, measure_peak_allocation(lrkit_function))


def benchmark_fit(case_name, runs):
    time_against_baseline(
        case_name, partial(predict.fit, runs), partial(MultiPowerLaw.from_runs, runs), rounds=1
    )


def benchmark_prediction(fitted_steps):
    """Time fitting runs of `fitted_steps`, and predicting a run that is twice as long."""
    runs = list(generate_synthetic_runs(fitted_steps))
    benchmark_fit(f"fit 3 runs of {fitted_steps:,} steps", runs)
    law = predict.fit(runs)
    baseline_law = MultiPowerLaw.from_runs(runs)
    total_steps = 2 * fitted_steps
    lrs = lrkit.linear(PEAK, total=total_steps, warmup=WARMUP_STEPS)(np.arange(total_steps))
    steps = np.linspace(fitted_steps / 20, total_steps, 1000).round()
    time_against_baseline(
        f"predict 1,000 losses of {total_steps:,} steps",
        partial(law, lrs, steps),
        partial(baseline_law, lrs, steps),
        rounds=3,
    )
    time_against_baseline(
        f"best decay for {total_steps:,} steps",
        partial(predict.best_decay, law, total_steps),
        partial(baseline_law.find_best_decay, total_steps),
        rounds=2,
    )


def benchmark_predict_command(fitted_steps, directory):
    """Time `lrkit predict` as a process. No other tool has such a command."""
    row_count = fitted_steps // 2
    log_paths = []
    for index, (lrs, steps, losses) in enumerate(generate_synthetic_runs(fitted_steps, row_count)):
        path = directory / f"{index}.csv"
        rows = np.column_stack([steps, lrs[steps], losses])
        np.savetxt(path, rows, fmt="%.7g", delimiter=",", header="step,lr,loss", comments="")
        log_paths.append(path)
    schedule = lrkit.linear(PEAK, total=2 * fitted_steps, warmup=WARMUP_STEPS)
    arguments = ["-m", "lrkit", "predict", *log_paths, "--schedule", schedule]
    fastest_process = min(run_python(*arguments) for _ in range(2))
    case_name = f"`lrkit predict`, 3 logs of {row_count:,} rows"
    print_row(case_name, {"lrkit": fastest_process.seconds}, fastest_process.memory)


def build_finders(total_steps):
    """Return, by name, functions that search for a run of the default model on MNIST-1D."""
    import find  # imports PyTorch, which the prediction benchmarks do not need

    from lrkit.training import Settings
    from lrkit.training.setup import build_training_setup

    initial_setup = build_training_setup(Settings(steps=total_steps), find.MACHINE)

    def find_with_lrkit(setup):
        loader = find.build_loader(setup)
        lrkit.find(setup.task.model, setup.build_optimizer(), loader, steps=total_steps)

    def run_on_model_copy(function):
        with find.suppress_output():
            function(find.copy_setup(initial_setup))

    functions = {
        "lrkit": find_with_lrkit,
        "torch-lr-finder": find.find_with_torch_lr_finder,
        "Tuner": find.find_with_lightning,
        "one run": partial(find.train_with_peak, peak=0.5),
    }
    return {name: partial(run_on_model_copy, function) for name, function in functions.items()}


def benchmark_find_command(total_steps, directory):
    """Time whole processes. The other finders have no command, so this file runs each of them."""
    options = ("--steps", total_steps, "--threads", 1, "--json")
    processes = {
        "lrkit": run_python("-m", "lrkit", "find", *options),
        "torch-lr-finder": run_python(__file__, "torch-lr-finder", total_steps),
        "Tuner": run_python(__file__, "Tuner", total_steps),
        "`lrkit train`": run_python("-m", "lrkit", "train", "--out", directory / "run", *options),
    }
    times = {name: process.seconds for name, process in processes.items()}
    print_row(f"`lrkit find`, a run of {total_steps:,} steps", times, processes["lrkit"].memory)


def run_benchmarks(directory):
    print_section("Predicting")
    if CURVES_DIRECTORY.exists():
        real_runs = list(load_family(CURVES_DIRECTORY / "mpl-100m")["fit"].values())
        benchmark_fit("fit 3 real runs, `mpl-100m`", real_runs)
    for fitted_steps in RUN_LENGTHS:
        benchmark_prediction(fitted_steps)
    for fitted_steps in RUN_LENGTHS[1:]:
        benchmark_predict_command(fitted_steps, directory)
    print_section("Finding a peak")
    for total_steps, rounds in [(100, 3), (400, 2), (4000, 1)]:
        times = measure_best_times(build_finders(total_steps), rounds=rounds)
        print_row(f"`find`, a run of {total_steps:,} steps", times)
    benchmark_find_command(400, directory)


def main():
    warnings.simplefilter("ignore")
    if len(sys.argv) > 1:  # a subprocess of `benchmark_find_command`
        finder_name, total_steps = sys.argv[1:]
        build_finders(int(total_steps))[finder_name]()
        return
    with tempfile.TemporaryDirectory() as directory:
        run_benchmarks(Path(directory))


if __name__ == "__main__":
    main()
