"""Fixtures for tests that train a model. `tests/conftest.py` registers this plugin.

The module imports no framework, so that the core tests run without PyTorch.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture(scope="session")
def task_file(tmp_path_factory):
    """A copy of `example_tasks.py` in a directory that is not on `sys.path`."""
    source = Path(__file__).with_name("example_tasks.py")
    return Path(shutil.copy(source, tmp_path_factory.mktemp("tasks") / "user_tasks.py"))


@pytest.fixture(scope="session")
def signals_path(tmp_path_factory):
    """An .npz of 200 training and 60 test signals in three classes: two batches per epoch."""
    generator = np.random.default_rng(0)
    labels = generator.integers(3, size=260)
    frequencies = (1 + labels[:, None, None]) / 2
    inputs = np.sin(np.arange(16) * frequencies) + generator.normal(size=(260, 1, 16))
    path = tmp_path_factory.mktemp("data") / "signals.npz"
    np.savez(path, x=inputs[:200], y=labels[:200], x_test=inputs[200:], y_test=labels[200:])
    return path


@pytest.fixture(scope="session")
def read_run_files():
    """A function that returns the bytes of a run's log and snapshots, by file name."""

    def read_files(run_directory):
        paths = [run_directory / "log.csv", *run_directory.glob("snapshots/*")]
        return {path.name: path.read_bytes() for path in paths}

    return read_files
