"""The regret of `lrkit find`, Lightning's Tuner and torch-lr-finder against a grid of peaks.

    python benchmarks/find.py [DATA] [--cache FILE] [--only CASE]...

DATA contains cifar10/ (Parquet shards) and tinyshakespeare.txt. Each finder runs with its defaults,
and its learning rate becomes the peak of the same schedule shape. Regret is the mean test metric
over the seeds, minus that of the best peak of the grid. A run that diverges gets the metric of the
untrained model.
"""

import argparse
import copy
import io
import json
import logging
import tempfile
import warnings
from collections import defaultdict
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader

import lrkit
from lrkit.training import Machine, Settings, evaluation, find_for
from lrkit.training.distributed import SINGLE_PROCESS
from lrkit.training.setup import build_training_setup
from lrkit.training.trainer import Trainer

DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"
SEEDS = (0, 1, 2)  # the search was developed on seeds from 100 up
MACHINE = Machine(threads=1)
MAX_TEST_BATCHES = {"signal": None, "image": 20, "text": 4}  # of 250 examples
BASELINE_BATCH_COUNT = 101  # both baseline finders run at most 100 steps
DIVERGED_LOSS = 1000


class RunOutcome(NamedTuple):
    peak: float
    test_metric: float
    has_diverged: bool


class ResultCache:
    """Results by key. With a `path`, they persist, so that no run is repeated."""

    def __init__(self, path):
        self.path = path
        self.results = json.loads(path.read_text()) if path and path.exists() else {}

    def get_or_compute(self, key, function, *arguments):
        if key not in self.results:
            with suppress_output():
                self.results[key] = function(*arguments)
            if self.path:
                self.path.write_text(json.dumps(self.results, indent=0))
        return self.results[key]


@contextmanager
def suppress_output():
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        yield


def build_cases(data_directory):
    """Return, by name, the settings of each case and the base-2 exponents of its grid of peaks."""
    signal_settings = Settings(epochs=20)
    image_settings = Settings(
        data=data_directory / "cifar10", model="quick-16", limit=4000, batch_size=50, epochs=4
    )
    text_settings = Settings(
        data=data_directory / "tinyshakespeare.txt",
        model="transformer-32",
        batch_size=16,
        epochs=0.3,
    )
    return {
        "mnist1d-sgd": (signal_settings, range(-3, 3)),
        "mnist1d-adamw": (replace(signal_settings, optimizer="adamw"), range(-6, 0)),
        "cifar10-sgd": (replace(image_settings, optimizer="sgd"), range(-2, 3)),
        "cifar10-adamw": (replace(image_settings, optimizer="adamw"), range(-8, -3)),
        "text-sgd": (replace(text_settings, optimizer="sgd", weight_decay=0.0), range(-3, 2)),
        "text-adamw": (text_settings, range(-8, -3)),
    }


def copy_setup(setup):
    """Return `setup` with a copy of its model."""
    return replace(setup, task=replace(setup.task, model=copy.deepcopy(setup.task.model)))


def compute_test_metric(setup):
    """Return the test loss for text, and otherwise the test error."""
    dataset_kind = setup.dataset_info["kind"]
    batches = evaluation.predict_test_batches(setup, setup.task.model)
    metrics = evaluation.compute_metrics(setup, islice(batches, MAX_TEST_BATCHES[dataset_kind]))
    return metrics.loss if dataset_kind == "text" else metrics.error


def train_with_peak(setup, peak):
    """Train a copy of the model, and return its test metric and whether it diverged."""
    total_steps = setup.schedule.total
    schedule = lrkit.linear(peak, total=total_steps, warmup="10%")
    run_setup = replace(copy_setup(setup), settings=replace(setup.settings, schedule=schedule))
    with setup.device_config.activate():
        trainer = Trainer(run_setup)
        while trainer.step < total_steps:
            if not all(loss < DIVERGED_LOSS for loss in trainer.train_until(total_steps)):
                return compute_test_metric(setup), True
        return compute_test_metric(run_setup), False


def build_loader(setup):
    """Return a `DataLoader` of the first training batches."""
    weighted_batches = islice(setup.batches.iterate_from(0, SINGLE_PROCESS), BASELINE_BATCH_COUNT)
    return DataLoader([batch for batch, _ in weighted_batches], batch_size=None)


def find_with_lrkit(setup):
    suggestion = find_for(setup.settings, MACHINE)
    assert suggestion.updates <= setup.schedule.total
    return suggestion.peak


def find_with_lightning(setup):
    import lightning
    from lightning.pytorch.tuner import Tuner

    class TaskModule(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = setup.task.model

        def training_step(self, batch):
            inputs, targets = batch
            return setup.task.compute_loss(self.model(inputs), targets)

        def configure_optimizers(self):
            return setup.build_optimizer()

    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as directory:
        trainer = lightning.Trainer(
            default_root_dir=directory, logger=False, enable_progress_bar=False, accelerator="cpu"
        )
        result = Tuner(trainer).lr_find(TaskModule(), build_loader(setup), update_attr=False)
        return result.suggestion()


def find_with_torch_lr_finder(setup):
    from matplotlib.figure import Figure
    from torch_lr_finder import LRFinder

    finder = LRFinder(setup.task.model, setup.build_optimizer(), setup.task.compute_loss)
    finder.range_test(build_loader(setup), start_lr=1e-7)
    _, suggested_lr = finder.plot(ax=Figure().add_subplot())
    return suggested_lr


FINDERS = {
    "lrkit": find_with_lrkit,
    "Tuner": find_with_lightning,
    "torch-lr-finder": find_with_torch_lr_finder,
}


def measure_case(case_name, settings, exponents, cache):
    """Train every seed at each peak of the grid and of each finder, and print the regrets."""
    outcomes_by_label = defaultdict(list)
    for seed in SEEDS:
        setup = build_training_setup(replace(settings, seed=seed), MACHINE)
        peak_by_label = {f"{2.0**exponent:.3g}": 2.0**exponent for exponent in exponents}
        for finder_name, find_peak in FINDERS.items():
            key = f"{case_name} {seed} {finder_name}"
            peak = cache.get_or_compute(key, find_peak, copy_setup(setup))
            peak_by_label[finder_name] = float(peak)
        for label, peak in peak_by_label.items():
            key = f"{case_name} {seed} at {peak}"
            result = cache.get_or_compute(key, train_with_peak, setup, peak)
            outcomes_by_label[label].append(RunOutcome(peak, *result))
    print(f"{case_name}, {setup.schedule.total} steps.", end=" ")
    print_regrets(outcomes_by_label, is_relative=setup.dataset_info["kind"] == "text")


def print_regrets(outcomes_by_label, is_relative):
    """Print the grid's mean metrics, and each finder's regret in percent or in points."""
    mean_by_label = {
        label: fmean(outcome.test_metric for outcome in outcomes)
        for label, outcomes in outcomes_by_label.items()
    }
    grid_means = {label: mean for label, mean in mean_by_label.items() if label not in FINDERS}
    best_mean = min(grid_means.values())
    print("Grid", ", ".join(f"{label}: {mean:.3f}" for label, mean in grid_means.items()))
    for finder_name in FINDERS:
        regret = mean_by_label[finder_name] - best_mean
        regret_text = f"{regret / best_mean:+7.2%}" if is_relative else f"{regret:+6.2f} "
        peak_texts = [
            f"{outcome.peak:.2g}{' (diverged)' if outcome.has_diverged else ''}"
            for outcome in outcomes_by_label[finder_name]
        ]
        print(f"  {finder_name:16} {regret_text}  at {', '.join(peak_texts)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", default=DATA_DIRECTORY)
    parser.add_argument("--cache", type=Path)
    parser.add_argument("--only", action="append")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    cache = ResultCache(arguments.cache)
    for case_name, (settings, exponents) in build_cases(arguments.data).items():
        if not arguments.only or case_name in arguments.only:
            measure_case(case_name, settings, exponents, cache)


if __name__ == "__main__":
    main()
