"""The conformance suite in PyTorch, Accelerate, Transformers and Lightning."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from conformance import CASES, Case, assert_conformance
from torch_drivers import (
    train_with_accelerate,
    train_with_lightning,
    train_with_pytorch,
    train_with_transformers,
)

pytestmark = pytest.mark.usefixtures("frozen_heap")

DRIVERS = {
    "pytorch": train_with_pytorch,
    "accelerate-prepared": train_with_accelerate,
    "accelerate-unprepared": partial(train_with_accelerate, is_prepared=False),
    "accelerate-wrapper": partial(train_with_accelerate, optimizer_source="wrapper"),
    "accelerate-after-prepare": partial(
        train_with_accelerate, optimizer_source="after-prepare", is_prepared=False
    ),
    "accelerate-unlinked": partial(train_with_accelerate, step_scheduler_with_optimizer=False),
    "transformers": train_with_transformers,
    "lightning": train_with_lightning,
}
TORCH_CASES = CASES | {
    "peakless-groups": Case(
        'wsd(warmup="20%", decay="40%")', lr_scales=(2.0, 0.015, 0.0), stop_step=11
    ),
    "peakless-mapping": Case({"name": "sgdr", "period": "1ep", "floor": "1e-3"}, stop_step=7),
}


@pytest.mark.parametrize("case_name", TORCH_CASES)
@pytest.mark.parametrize("driver_name", DRIVERS)
def test_adapter_applies_the_expected_lrs(driver_name, case_name, tmp_path):
    assert_conformance(TORCH_CASES[case_name], DRIVERS[driver_name], tmp_path)


@pytest.mark.slow
def test_adapters_conform_on_two_processes(tmp_path):
    script_path = Path(__file__).with_name("two_processes.py")
    import_paths = [str(script_path.parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    process = subprocess.run(
        [sys.executable, script_path, tmp_path],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(import_paths)},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr[-5000:]
