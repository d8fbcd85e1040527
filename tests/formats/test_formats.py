"""Files stored in each released format still load completely. Samples are never regenerated."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import lrkit
from lrkit.snapshots import Snapshots
from lrkit.torch import Scheduler
from lrkit.training import load

SAMPLE_DIRECTORY = Path(__file__).parent / "1"
TABLE_PATH = SAMPLE_DIRECTORY / "table.csv"
RECORD = json.loads((SAMPLE_DIRECTORY / "run/run.json").read_text())


@pytest.fixture
def run_directory(tmp_path):
    return shutil.copytree(SAMPLE_DIRECTORY / "run", tmp_path / "run")


def test_schedule_text_parses_to_same_values():
    for text, expected in json.loads((SAMPLE_DIRECTORY / "schedules.json").read_text()).items():
        schedule = lrkit.parse(text)
        assert str(schedule) == text
        assert schedule(np.linspace(0, schedule.total, len(expected))) == pytest.approx(expected)


def test_scheduler_state_loads_and_newer_format_is_rejected():
    state = json.loads((SAMPLE_DIRECTORY / "scheduler.json").read_text())
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    scheduler = Scheduler(optimizer, lrkit.constant(1.0), steps=100)
    scheduler.load_state_dict(state)
    assert (optimizer.param_groups[0]["lr"], scheduler.schedule.total) == (0.375, 30)
    with pytest.raises(lrkit.ScheduleError, match="Upgrade lrkit"):
        scheduler.load_state_dict({**state, "lrkit": 99})


def test_snapshots_load_with_their_schedule():
    snapshots = Snapshots(SAMPLE_DIRECTORY / "snapshots")
    model = torch.nn.Sequential(*(torch.nn.Linear(1, 1, bias=False) for _ in range(2)))
    assert snapshots.schedule == lrkit.sgdr(1, period=2, cycles=2)
    for step in (2, 4):
        assert [weight.item() for weight in snapshots.load(model, step).parameters()] == [
            step,
            step,
        ]


def test_run_directory_predicts(run_directory):
    rows = {"size": [0.2, 3.2], "colour": ["red", "red"]}
    assert load(run_directory).predict(rows) == ["a", "b"]


def test_run_directory_ensembles_to_recorded_loss(run_cli, run_directory):
    ensemble = run_cli("ensemble", run_directory, "--data", TABLE_PATH, "--json").json["ensemble"]
    assert ensemble["log_loss"] == pytest.approx(RECORD["results"]["ensemble_loss"], rel=1e-4)


def test_run_directory_passes_audit(run_cli, run_directory):
    assert run_cli("audit", run_directory).exit_code == 0


def test_run_directory_reopens_and_extends(run_cli, run_directory):
    command = ["train", "--out", run_directory, "--data", TABLE_PATH, "--label", "kind", "--json"]
    assert run_cli(*command, "--schedule", "sgdr(0.1, period=10, cycles=2)").json["steps"] == 20
    extended_results = run_cli(
        *command, "--schedule", "sgdr(0.1, period=10, cycles=3)", "--extend"
    ).json
    assert extended_results["snapshots"][:2] == RECORD["results"]["snapshots"]
    assert extended_results["test_error"] == 0


def test_newer_run_directory_format_is_rejected(run_cli, run_directory):
    (run_directory / "run.json").write_text(json.dumps({**RECORD, "format": 3}))
    assert "Upgrade lrkit" in run_cli("ensemble", run_directory).stderr


@pytest.mark.filterwarnings("ignore")
def test_lightning_checkpoint_resumes_with_its_cooldown():
    import lightning

    applied_lrs = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.l = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            applied_lrs.append(self.optimizers().param_groups[0]["lr"])
            return self.l(batch).sum()

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters())
            return lrkit.lightning.configure(self, optimizer, "linear(1.6)")

    trainer = lightning.Trainer(max_epochs=4, barebones=True, accelerator="cpu")
    loader = torch.utils.data.DataLoader(torch.ones(4, 1))
    trainer.fit(Module(), loader, ckpt_path=SAMPLE_DIRECTORY / "lightning.ckpt")
    assert applied_lrs == pytest.approx([0.4, 0.35, 0.3, 0.25, 0.2, 0.15, 0.1, 0.05])


def test_keras_model_restores_schedule_and_step(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", os.environ.get("KERAS_BACKEND", "jax"))
    keras = pytest.importorskip("keras")
    import lrkit.keras  # noqa: F401  (registers LearningRate)

    model = keras.saving.load_model(SAMPLE_DIRECTORY / "model.keras")
    assert float(model.optimizer.learning_rate) == pytest.approx(0.12)
