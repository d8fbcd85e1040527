"""A run directory of format 2 still opens, passes its checksums and extends."""

import shutil
from pathlib import Path

import pytest

from lrkit.runs import RunDirectory
from lrkit.training import Settings, train

SAMPLE_DIRECTORY = Path(__file__).parent / "2"


@pytest.mark.filterwarnings("ignore:ends-mid-cycle")
def test_task_run_reopens_and_extends(tmp_path, monkeypatch):
    def train_task(run_path, steps):
        settings = Settings(
            task="sample_task:build_task", schedule="sgdr(0.5, period=4)", steps=steps
        )
        return train(run_path, settings, extend=True)["results"]

    monkeypatch.syspath_prepend(SAMPLE_DIRECTORY)
    run_path = shutil.copytree(SAMPLE_DIRECTORY / "task-run", tmp_path / "run")
    stored_results = RunDirectory(run_path).read_record()["results"]
    assert stored_results["final_path"] == "snapshots/final-000000006.safetensors"
    assert train_task(run_path, 6) == stored_results
    expected_loss = train_task(tmp_path / "reference", 8)["test_loss"]
    assert train_task(run_path, 8)["test_loss"] == pytest.approx(expected_loss, rel=1e-4)
