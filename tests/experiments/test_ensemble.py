"""`lrkit ensemble`."""

import json
import shutil

import numpy as np
import pytest
import torch

from lrkit.training import Settings, compare, load, pool, train

SNAPSHOT_NAME = "step-000000018.safetensors"
CALIBRATION_BIN_COUNT = 15


@pytest.fixture(scope="module")
def run_directories(signals_path, tmp_path_factory):
    """Three seeds of SGDR, with four snapshots each."""
    directory = tmp_path_factory.mktemp("runs") / "comparison"
    compare(directory, ["sgdr(0.1, cycles=4)"], Settings(signals_path, epochs=12), workers=1)
    return sorted(directory.glob("*/seed-*"))


@pytest.fixture(scope="module")
def ensemble_result(run_directories):
    return pool(run_directories, last=2)


def assert_rejected(result, message):
    assert result.exit_code == 2
    assert message in result.stderr


def test_ensemble_metrics_match_numpy_reference(ensemble_result, run_directories, signals_path):
    arrays = np.load(signals_path)
    labels = arrays["y_test"]
    probabilities = np.mean(
        [load(directory, 2).probabilities(arrays["x_test"]) for directory in run_directories],
        axis=0,
    )
    is_correct = probabilities.argmax(1) == labels
    confidences = probabilities.max(1)
    bin_indices = (confidences * CALIBRATION_BIN_COUNT).astype(int)
    calibration_error_sum = sum(
        abs((confidences - is_correct)[bin_indices == index].sum()) for index in set(bin_indices)
    )
    expected_loss = -np.log(probabilities[np.arange(len(labels)), labels]).mean()

    metrics = ensemble_result["ensemble"]
    assert ensemble_result["ensemble_error"] == pytest.approx(100 * (1 - is_correct.mean()))
    assert metrics["log_loss"] == pytest.approx(expected_loss, rel=1e-5)
    assert metrics["calibration_error"] == pytest.approx(
        100 * calibration_error_sum / len(labels), abs=1e-3
    )


def test_members_are_last_snapshots_of_each_run(ensemble_result):
    assert [member["step"] for member in ensemble_result["members"]] == [18, 24] * 3
    assert len(ensemble_result["averages"]) == 3
    assert 0 < ensemble_result["disagreement"] < 50


def test_largest_grid_cell_equals_full_ensemble(ensemble_result):
    metrics = {key: ensemble_result["ensemble"][key] for key in ("test_error", "log_loss")}
    assert ensemble_result["grid"][-1] == {"runs": 3, "last": 2, **metrics}


def test_comparison_directory_expands_to_its_runs(run_cli, run_directories, ensemble_result):
    comparison_directory = run_directories[0].parents[1]
    assert run_cli("ensemble", comparison_directory, "--last", 2, "--json").json == ensemble_result


def test_page_lists_weight_averages(run_cli, run_directories, tmp_path):
    run_cli("ensemble", *run_directories, "--page", tmp_path / "page.html")
    assert "weight average" in (tmp_path / "page.html").read_text()


def test_run_report_warns_when_ensemble_is_worse_than_last_snapshot(run_cli, tmp_path):
    schedule = "sgdr(0.5, cycles=3, mult=3)"
    assert (
        "is worse than"
        in run_cli("train", "--out", tmp_path, "--schedule", schedule, "--epochs", 3).stdout
    )
    assert "is worse than" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("changed_settings", "message"),
    [({"model": "mlp"}, "different architectures"), ({"limit": 100}, "different data")],
)
def test_incompatible_runs_are_rejected(
    run_cli, run_directories, signals_path, tmp_path, changed_settings, message
):
    train(tmp_path, Settings(signals_path, schedule="cosine(0.1)", epochs=1, **changed_settings))
    assert_rejected(run_cli("ensemble", run_directories[0], tmp_path), message)


def test_duplicate_run_is_rejected(run_cli, run_directories):
    assert_rejected(run_cli("ensemble", run_directories[0], run_directories[0]), "twice")


def test_last_above_snapshot_count_is_rejected(run_cli, run_directories):
    assert_rejected(run_cli("ensemble", run_directories[0], "--last", 5), "--last")


def test_directory_without_run_is_rejected(run_cli, tmp_path):
    assert_rejected(run_cli("ensemble", tmp_path / "missing"), "no run.json")


def test_truncated_snapshot_is_rejected(run_cli, run_directories, tmp_path):
    directory = shutil.copytree(run_directories[0], tmp_path / "run")
    (directory / "snapshots" / SNAPSHOT_NAME).write_bytes(bytes(5))
    assert_rejected(run_cli("ensemble", directory), f"{SNAPSHOT_NAME} is truncated")


def test_missing_snapshot_is_rejected(run_cli, run_directories, tmp_path):
    directory = shutil.copytree(run_directories[0], tmp_path / "run")
    (directory / "snapshots" / SNAPSHOT_NAME).unlink()
    assert_rejected(run_cli("ensemble", directory), f"{SNAPSHOT_NAME} is missing")


def test_reading_run_does_not_import_recorded_task(run_cli, task_file, tmp_path):
    run_directory = tmp_path / "run"
    train(run_directory, Settings(task=f"{task_file}:build_regression_task", epochs=2))
    marker_path = tmp_path / "was_imported"
    module_path = tmp_path / "untrusted.py"
    module_path.write_text(f"open({str(marker_path)!r}, 'w')")
    record_path = run_directory / "run.json"
    record = json.loads(record_path.read_text())
    record["settings"]["task"] = f"{module_path}:build_task"
    record_path.write_text(json.dumps(record))

    assert_rejected(run_cli("ensemble", run_directory), "pass it as --task")
    assert len(load(run_directory, model=torch.nn.Linear(4, 2)).ensemble.paths) == 2
    assert not marker_path.exists()
