"""`lrkit train` with a built-in model: its results, its length and its errors."""

import json
import subprocess
import sys

import numpy as np
import pytest

import lrkit
from lrkit.training import Settings, load, train
from lrkit.training.optimizers import OPTIMIZER_NAMES
from lrkit.training.schedules import simplify_schedule

SGDR = 'sgdr(0.1, period="2ep", mult=2)'


def test_sgdr_learns_mnist1d_and_writes_complete_run_directory(run_cli, tmp_path):
    options = ["--schedule", "sgdr(0.5, cycles=2)", "--epochs", 10]
    results = run_cli("train", "--out", tmp_path, *options, "--json").json
    assert results["steps"] == 400
    assert [snapshot["step"] for snapshot in results["snapshots"]] == [200, 400]
    assert results["test_error"] == results["snapshots"][-1]["test_error"] < 8
    assert results["ensemble_error"] < 8
    assert results["seconds"] > 0

    log = np.genfromtxt(tmp_path / "log.csv", delimiter=",", names=True)
    assert log["step"].tolist() == list(range(400))
    assert log["lr"].tolist() == list(map(lrkit.parse(results["schedule"]), range(400)))
    assert "data:image/svg" in (tmp_path / "report.html").read_text()
    assert run_cli("audit", tmp_path).exit_code == 0


@pytest.mark.parametrize("optimizer", OPTIMIZER_NAMES)
def test_registered_optimizer_reduces_test_error(signals_path, tmp_path, optimizer):
    peak = 0.01 if optimizer == "adamw" else 0.05
    settings = Settings(signals_path, optimizer=optimizer, schedule=f"cosine({peak})", epochs=25)
    assert train(tmp_path, settings)["results"]["test_error"] < 30


def test_reported_errors_match_saved_snapshots(signals_path, tmp_path):
    with pytest.warns(lrkit.ScheduleWarning, match="ends-mid-cycle"):
        results = train(tmp_path, Settings(signals_path, schedule=SGDR, epochs=17))["results"]
    arrays = np.load(signals_path)
    for member_count, key in [(1, "test_error"), (3, "ensemble_error")]:
        predictions = np.array(load(tmp_path, member_count).predict(arrays["x_test"]), int)
        assert 100 * np.mean(predictions != arrays["y_test"]) == pytest.approx(results[key])


def test_summary_lists_snapshots_and_ensemble(run_cli, signals_path, tmp_path):
    options = ["--data", signals_path, "--schedule", SGDR, "--epochs", 6]
    summary = run_cli("train", "--out", tmp_path, *options).stdout
    assert "cnn on signals.npz (200 examples): 12 steps, 6 epochs" in summary
    assert "Test set: 60 examples" in summary
    assert "snapshot at step 4" in summary
    assert "ensemble of the last 2" in summary


def test_steps_and_epochs_specify_same_run(train_command):
    assert train_command("--steps", 12, epochs=None).json == train_command(epochs=6).json


def test_steps_that_differ_from_schedule_total_are_rejected(train_command):
    result = train_command("--steps", 12, schedule="cosine(0.1, total=9)", epochs=None)
    assert "lasts 9 steps, but --steps is 12" in result.stderr


def test_cooldown_overrides_epochs_with_warning(train_command):
    train_command()
    result = train_command("--extend", schedule=f"{SGDR}.cooldown(12, 2)")
    assert result.json["steps"] == 14
    assert "--epochs 6 specifies 12" in result.stderr


def test_last_of_two_schedules_is_used_with_warning(train_command):
    result = train_command("--schedule", "linear(0.1)")
    assert result.json["schedule"].startswith("linear")
    assert "use lrkit compare" in result.stderr


@pytest.mark.parametrize(
    ("length_options", "step_count"), [(["--steps", 7], 7), (["--limit", 50, "--epochs", 2], 2)]
)
def test_default_schedules_bind_to_short_run(
    run_cli, signals_path, tmp_path, length_options, step_count
):
    options = ["--data", signals_path, *length_options, "--seeds", 1, "--workers", 1]
    rows = run_cli("compare", "--out", tmp_path, *options, "--json").json["schedules"]
    assert [row["runs"][0]["steps"] for row in rows] == [step_count] * 5


@pytest.mark.parametrize(
    ("schedule", "total_steps", "expected_schedule"),
    [
        ("sgdr(0.5, cycles=5)", 100, "sgdr(0.5, cycles=5)"),
        ("sgdr(0.5, cycles=5)", 3, "sgdr(0.5, cycles=3)"),
        ('linear(0.1, warmup="60%")', 1, "linear(0.1)"),
        ('step_decay(0.1, factor=0.2, every="30%")', 1, "step_decay(0.1, factor=0.2, every=1)"),
    ],
)
def test_simplify_schedule_changes_only_schedule_that_cannot_be_bound(
    schedule, total_steps, expected_schedule
):
    assert simplify_schedule(schedule, total_steps) == expected_schedule


def test_divergence_names_step_and_keeps_snapshots(train_command, tmp_path):
    for _ in range(2):  # the second command reads the stored result
        result = train_command(schedule="sgdr([0.1, 1e9], period=10)", epochs=None)
        assert result.exit_code == 2
        assert "diverged at step 11" in result.stderr
    record = json.loads((tmp_path / "run/run.json").read_text())
    assert record["status"] == "diverged"
    assert record["results"]["test_error"] is None
    assert load(tmp_path / "run").ensemble.paths[0].name == "step-000000010.safetensors"
    assert "diverged" in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model", "wrn-11-2"], "wrn-10-2 or wrn-16-2"),
        (["--model", "quik"], "Did you mean 'quick'"),
        (["--model", "wrn-10-2"], "takes image data"),
        (["--model", "eeg-deep"], "281"),
        (["--optimizer", "adam"], "adamw"),
        (["--epochs", "nan"], "--epochs"),
        (["--steps", 12], "not both"),
        (["--device", "tpu"], "--device"),
        (["--augment", "crop"], "--augment crop requires image data"),
        (["--schedule", "cosine(1, total=5)"], "Omit one"),
        (["--schedule", "sgdr(1, period=1)", "--epochs", 1000], "snapshots"),
        (["--task", "a:b"], " --data"),
        (["--data", "cifar-1"], "does not exist"),
    ],
)
def test_invalid_option_exits_before_writing(train_command, tmp_path, options, message):
    result = train_command(*options)
    assert result.exit_code == 2
    assert message in result.stderr
    assert not (tmp_path / "run").exists()


def test_missing_pytorch_reports_install_command(tmp_path):
    program = "import sys; sys.modules['torch'] = None; from lrkit.cli import main; main()"
    command = [sys.executable, "-c", program, "train", "--out", tmp_path]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 2
    assert "pip install '.[train]'" in process.stderr
