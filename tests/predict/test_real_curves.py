"""Accuracy on the curves of Luo et al. and Schaipp et al.

The predicted families, except mpl-25m and mpl-400m, were held out when the priors were tuned.
"""

import json
import math
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pytest

from lrkit import InputError
from lrkit.predict import fit

SWEEP_FAMILY = "schaipp-124m-lr0.0005"


class FinalLoss(NamedTuple):
    total_steps: int
    low: float
    high: float
    measured: float

    @property
    def midpoint(self):
        return (self.low + self.high) / 2


def load_runs(shared_directory, family, role):
    """Return the runs of `family` with the given `role`, as (lrs, steps, losses)."""
    directory = shared_directory / "curves" / family
    runs = []
    for name, metadata in json.loads((directory / "runs.json").read_text()).items():
        if metadata["role"] == role:
            compute_lr = eval(f"lambda t: {metadata['lr']}", dict(vars(math)))
            lrs = np.array([compute_lr(step) for step in range(metadata["schedule"]["steps"])])
            steps, _, losses = np.loadtxt(directory / f"{name}.csv", delimiter=",", skiprows=1).T
            runs.append((lrs, steps, losses))
    return runs


@pytest.fixture(scope="module")
def sweep_final_losses(shared_directory):
    law = fit(load_runs(shared_directory, SWEEP_FAMILY, "fit"))
    return [
        FinalLoss(len(lrs), *law.interval(lrs, steps[-1], 0.8), measured=losses[-1])
        for lrs, steps, losses in load_runs(shared_directory, SWEEP_FAMILY, "predict")
    ]


@pytest.mark.parametrize(
    "family",
    [
        "mpl-25m",
        "mpl-100m",
        "mpl-400m",
        "schaipp-60m-lr0.001",
        "schaipp-60m-lr0.002",
        "schaipp-60m-owt-lr0.001",
        "schaipp-60m-owt-lr0.002",
    ],
)
def test_mae_is_below_published_results(shared_directory, family):
    law = fit(load_runs(shared_directory, family, "fit"))
    maes = [
        np.abs(law(lrs, steps) - losses).mean()
        for lrs, steps, losses in load_runs(shared_directory, family, "predict")
    ]
    assert np.mean(maes) < 0.003


def test_sweep_runs_of_equal_length_are_ranked_correctly(sweep_final_losses):
    is_concordant = [
        (first_loss.midpoint < second_loss.midpoint) == (first_loss.measured < second_loss.measured)
        for first_loss, second_loss in combinations(sweep_final_losses, 2)
        if first_loss.total_steps == second_loss.total_steps
    ]
    assert np.mean(is_concordant) > 0.94


def test_sweep_intervals_are_narrow_and_reach_nominal_coverage(sweep_final_losses):
    assert np.mean([loss.low < loss.measured < loss.high for loss in sweep_final_losses]) > 0.8
    assert np.mean([loss.high - loss.low for loss in sweep_final_losses]) < 0.01


def test_fit_rejects_diverged_run(shared_directory):
    with pytest.raises(InputError, match="Run 1: The run diverged"):
        fit(load_runs(shared_directory, "schaipp-124m-lr0.005", "other"))


def test_fit_rejects_runs_of_different_models(shared_directory):
    large_model_run = load_runs(shared_directory, "schaipp-60m-lr0.001", "fit")[0]
    small_model_run = load_runs(shared_directory, "schaipp-33m-lr0.001", "fit")[0]
    with pytest.raises(InputError, match="same model"):
        fit([large_model_run, small_model_run])
