"""Keras selects its backend on import, so the Keras suites run in one process per backend."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

SUITE_PATHS = sorted(Path(__file__).parent.glob("keras_*suite.py"))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["jax", "torch", "tensorflow"])
def test_keras_suite_passes(backend, tmp_path):
    # `importorskip` would import Keras in this process, with the default backend.
    for package in ("keras", backend):
        if find_spec(package) is None:
            pytest.skip(f"{package} is not installed")
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "--basetemp", tmp_path / "suite"]
    process = subprocess.run(
        [sys.executable, "-m", "pytest", *SUITE_PATHS, *options],
        # The models are tiny, so optimizing them takes longer than it saves.
        env=os.environ | {"KERAS_BACKEND": backend, "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout[-8000:]
