"""Measure the accuracy of `lrkit.predict` on the loss curves of Luo et al. and Schaipp et al.

    python benchmarks/predict.py [CURVES]

CURVES has a directory for each family, with a runs.json and a CSV file for each run.
"""

import json
import math
import sys
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lrkit.predict import fit

CURVES_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "curves"
#: These families were not used to choose the law's form, its priors or its calibration.
HELD_OUT_PREFIXES = ("mpl-100m", "schaipp-60m-", "schaipp-124m-lr0.0005")
LEVELS = (0.5, 0.8, 0.9, 0.95)
EXTRAPOLATION_FAMILY = "schaipp-124m-lr0.0005"
EXTRAPOLATION_FITTED_STEPS = 15_000
EXTRAPOLATION_PREDICTED_STEPS = (25_000, 35_000, 50_000)


class RunMetrics(NamedTuple):
    """The accuracy on one predicted run. `is_covered` has an element for each of `LEVELS`."""

    total_steps: int
    mae: float
    predicted_final_loss: float
    measured_final_loss: float
    is_covered: list[bool]
    interval_half_width: float

    @property
    def final_loss_error(self):
        return abs(self.predicted_final_loss - self.measured_final_loss)


def load_family(directory):
    """Return the runs of the family in `directory`, as {role: {name: (lrs, steps, losses)}}."""
    runs = {"fit": {}, "predict": {}, "other": {}}
    for name, metadata in json.loads((directory / "runs.json").read_text()).items():
        compute_lr = eval(f"lambda t: {metadata['lr']}", dict(vars(math)))
        lrs = np.array([compute_lr(step) for step in range(metadata["schedule"]["steps"])])
        steps, _, losses = np.loadtxt(directory / f"{name}.csv", delimiter=",", skiprows=1).T
        runs[metadata["role"]][name] = (lrs, steps, losses)
    return runs


def evaluate_run(law, lrs, steps, losses):
    predicted_losses = law(lrs, steps)
    intervals = [law.interval(lrs, steps[-1], level) for level in LEVELS]
    return RunMetrics(
        total_steps=len(lrs),
        mae=np.abs(predicted_losses - losses).mean(),
        predicted_final_loss=predicted_losses[-1],
        measured_final_loss=losses[-1],
        is_covered=[low <= losses[-1] <= high for low, high in intervals],
        interval_half_width=np.ptp(law.interval(lrs, steps[-1], 0.9)) / 2,
    )


def evaluate_family(fitted_runs, predicted_runs):
    law = fit(fitted_runs)
    return [evaluate_run(law, *run) for run in predicted_runs]


def compute_macro_average(families, metric_name):
    """Average a metric over the runs of each family, then over the families."""
    return np.mean([np.mean([getattr(run, metric_name) for run in runs]) for runs in families])


def group_runs_by_length(families):
    return [
        [run for run in runs if run.total_steps == total_steps]
        for runs in families
        for total_steps in {run.total_steps for run in runs}
    ]


def is_concordant_pair(first_run, second_run):
    is_predicted_lower = first_run.predicted_final_loss < second_run.predicted_final_loss
    return is_predicted_lower == (first_run.measured_final_loss < second_run.measured_final_loss)


def compute_regret(runs):
    """Return the measured final loss of the run predicted best, minus the lowest measured one."""
    selected_run = min(runs, key=lambda run: run.predicted_final_loss)
    return selected_run.measured_final_loss - min(run.measured_final_loss for run in runs)


def print_metrics(label, families):
    """Print one row for `families`, each of which is a list of `RunMetrics`."""
    groups = group_runs_by_length(families)
    concordances = [
        is_concordant_pair(*pair) for group in groups for pair in combinations(group, 2)
    ]
    regrets = [compute_regret(group) for group in groups if len(group) > 1]
    coverages = np.mean([run.is_covered for runs in families for run in runs], axis=0)
    print(
        f"{label:34} {sum(map(len, families)):3} runs",
        f"MAE {compute_macro_average(families, 'mae'):.5f}",
        f"final error {compute_macro_average(families, 'final_loss_error'):.4f}",
        f"concordant {sum(concordances):3}/{len(concordances):<3}",
        f"regret {np.mean(regrets or [0]):.4f}",
        f"90% interval ±{compute_macro_average(families, 'interval_half_width'):.4f}",
        f"coverage {' '.join(f'{coverage:.0%}' for coverage in coverages)}",
        sep="  ",
    )


def print_aggregate_metrics(metrics_by_family):
    """Print each source's rows for all its families, the development ones and the held-out ones."""
    for source_prefix in ("mpl", "schaipp", ""):
        names = [name for name in metrics_by_family if name.startswith(source_prefix)]
        splits = {
            "all": names,
            "development": [name for name in names if not name.startswith(HELD_OUT_PREFIXES)],
            "held out": [name for name in names if name.startswith(HELD_OUT_PREFIXES)],
        }
        for split, split_names in splits.items():
            families = [metrics_by_family[name] for name in split_names]
            print_metrics(f"{source_prefix or 'both'}, {split}", families)


def print_extrapolation_metrics(family):
    """Fit `family` up to `EXTRAPOLATION_FITTED_STEPS`, and predict longer runs."""
    all_runs = family["fit"] | family["predict"]
    fitted_runs = [
        run for run in family["fit"].values() if len(run[0]) == EXTRAPOLATION_FITTED_STEPS
    ]
    lrs, steps, losses = all_runs["constant_50000"]
    is_fitted = steps < EXTRAPOLATION_FITTED_STEPS
    fitted_runs.append((lrs, steps[is_fitted], losses[is_fitted]))
    for total_steps in EXTRAPOLATION_PREDICTED_STEPS:
        predicted_runs = [run for run in all_runs.values() if len(run[0]) == total_steps]
        label = f"  from {EXTRAPOLATION_FITTED_STEPS:,} to {total_steps:,}"
        print_metrics(label, [evaluate_family(fitted_runs, predicted_runs)])


def run_benchmark(curves_directory):
    families = {
        path.parent.name: load_family(path.parent)
        for path in sorted(curves_directory.glob("*/runs.json"))
    }
    metrics_by_family = {
        name: evaluate_family(runs["fit"], runs["predict"].values())
        for name, runs in families.items()
        if runs["predict"]
    }
    print("Nominal coverage:", *(f"{level:.0%}" for level in LEVELS))
    for name, metrics in metrics_by_family.items():
        label = f"{name} (held out)" if name.startswith(HELD_OUT_PREFIXES) else name
        print_metrics(label, [metrics])
    print_aggregate_metrics(metrics_by_family)
    print(f"{EXTRAPOLATION_FAMILY} (held out)")
    print_extrapolation_metrics(families[EXTRAPOLATION_FAMILY])


if __name__ == "__main__":
    run_benchmark(Path(sys.argv[1]) if len(sys.argv) > 1 else CURVES_DIRECTORY)
