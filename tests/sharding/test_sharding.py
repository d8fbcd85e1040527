"""FSDP and DeepSpeed on two CPU processes. `runner.py` runs every check in one process tree."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not find_spec("deepspeed"), reason="requires DeepSpeed")

CHECK_PREFIXES = ["fsdp1", "fsdp2", "zero1", "zero2", "zero3"]
CHECK_PREFIXES += ["accelerate", "trainer", "lightning", "average"]


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sharding")
    command = [sys.executable, Path(__file__).with_name("runner.py"), directory]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-5000:]
    return directory


@pytest.mark.slow
@pytest.mark.parametrize("prefix", CHECK_PREFIXES)
def test_checks_pass_on_every_rank(output_directory, prefix):
    outcome_paths = sorted(output_directory.glob(f"{prefix}-*.json"))
    assert outcome_paths
    error_texts = {path.stem: json.loads(path.read_text()) for path in outcome_paths}
    failures = [f"{name}: {text}" for name, text in error_texts.items() if text]
    assert not failures, "\n".join(failures)
