import numpy as np
import pytest

import lrkit
from lrkit.predict import fit


def compute_reference_losses(lrs, steps):
    """Evaluate the law step by step with its exact power-law kernel, at known parameters."""
    relative_lrs = lrs / lrs.max()
    squared_norms = np.empty(len(lrs))
    squared_norm = 0.3
    for step, lr in enumerate(relative_lrs):
        squared_norm += 3e-4 * lr * (lr - squared_norm)
        squared_norms[step] = squared_norm
    effective_lrs = relative_lrs / np.sqrt(squared_norms)
    progress = np.cumsum(effective_lrs)
    target_increments = np.diff(effective_lrs**0.8, prepend=0)
    losses = []
    for step in steps:
        elapsed_progress = progress[step - 1] - progress[:step] + effective_lrs[:step] / 2
        noise = target_increments[:step] @ (1 - (1 + elapsed_progress / 12) ** -0.2)
        losses.append(2.5 + 30 * progress[step - 1] ** -0.48 + 0.3 * noise)
    return np.array(losses)


@pytest.fixture(scope="session")
def simulate_run():
    """A function that returns a run which follows the law exactly, plus Gaussian noise."""

    def build_run(schedule, log_interval=50, noise_std=0.0, seed=0):
        steps = np.arange(log_interval, schedule.total + 1, log_interval)
        losses = compute_reference_losses(schedule(np.arange(schedule.total)), steps)
        noise = np.random.default_rng(seed).normal(0, noise_std, len(steps))
        return schedule, steps, losses + noise

    return build_run


@pytest.fixture(scope="session")
def simulate_final_loss():
    """A function that returns the exact loss at the end of a schedule."""

    def compute_final_loss(schedule):
        lrs = schedule(np.arange(schedule.total))
        return compute_reference_losses(lrs, [schedule.total]).item()

    return compute_final_loss


@pytest.fixture(scope="session")
def constant_run(simulate_run):
    return simulate_run(lrkit.constant(1e-3, total=4000, warmup=100))


@pytest.fixture(scope="session")
def cosine_run(simulate_run):
    return simulate_run(lrkit.cosine(1e-3, total=4000, warmup=100))


@pytest.fixture(scope="session")
def wsd_run(simulate_run):
    return simulate_run(lrkit.wsd(1e-3, total=4000, warmup=100, decay="20%"))


@pytest.fixture(scope="session")
def fitted_runs(constant_run, cosine_run, wsd_run):
    return [constant_run, cosine_run, wsd_run]


@pytest.fixture(scope="session")
def fitted_law(fitted_runs):
    return fit(fitted_runs)
