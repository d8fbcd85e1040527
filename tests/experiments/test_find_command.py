"""`lrkit find`."""

import numpy as np

TRAIN_COUNT = 2000
TEST_COUNT = 500
TASK_WITHOUT_SCHEDULE = """
import torch

def build_task():
    batches = [(inputs, inputs.argmax(1)) for inputs in torch.randn(20, 16, 3)]
    return dict(model=torch.nn.Linear(3, 3), train=batches, test=batches, epochs=5)
"""


def write_dataset(path, test_labels=None, has_random_labels=False):
    inputs = np.random.default_rng(0).normal(size=(TRAIN_COUNT + TEST_COUNT, 6)).astype("float32")
    labels = inputs[:, :3].argmax(1)
    if has_random_labels:
        labels = np.roll(labels, 1)
    np.savez(
        path,
        x_train=inputs[:TRAIN_COUNT],
        y_train=labels[:TRAIN_COUNT],
        x_test=inputs[TRAIN_COUNT:],
        y_test=labels[TRAIN_COUNT:] if test_labels is None else test_labels,
    )
    return path


def test_train_accepts_suggested_schedule(run_cli, tmp_path):
    options = ["--data", write_dataset(tmp_path / "data.npz"), "--epochs", 2, "--json"]
    suggestion = run_cli("find", *options).json
    assert suggestion["updates"] <= suggestion["steps"] == 124
    assert suggestion["schedule"].startswith(f"linear({suggestion['peak']}, warmup=")
    options += ["--schedule", suggestion["schedule"], "--out", tmp_path / "run"]
    results = run_cli("train", *options).json
    assert results["steps"] == 124
    assert results["test_error"] < 5


def test_find_does_not_read_test_split(run_cli, tmp_path):
    paths = [
        write_dataset(tmp_path / "original.npz"),
        write_dataset(tmp_path / "relabeled.npz", test_labels=np.zeros(TEST_COUNT, int)),
    ]
    original_suggestion, relabeled_suggestion = (
        run_cli("find", "--data", path, "--epochs", 2, "--json").json for path in paths
    )
    data_description = dict.fromkeys(["data", "notes"])  # these describe both splits
    assert original_suggestion | data_description == relabeled_suggestion | data_description


def test_report_contains_plot_reason_and_schedule(run_cli, tmp_path):
    plot_path = tmp_path / "find.png"
    page_path = tmp_path / "find.html"
    options = ["--data", write_dataset(tmp_path / "data.npz"), "--epochs", 2]
    output = run_cli("find", *options, "--plot", plot_path, "--page", page_path).stdout
    assert "annealed trials of" in output
    assert output.splitlines()[-1].startswith("linear(")
    assert plot_path.read_bytes().startswith(b"\x89PNG")
    assert page_path.read_text().count("<img") == 2


def test_random_labels_exit_2_without_schedule(run_cli, tmp_path):
    path = write_dataset(tmp_path / "data.npz", has_random_labels=True)
    result = run_cli("find", "--data", path, "--epochs", 5, "--json")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "data or the model" in result.stderr


def test_invalid_cost_error_names_flag(run_cli, signals_path):
    result = run_cli("find", "--data", signals_path, "--cost", 0)
    assert result.exit_code == 2
    assert "--cost" in result.stderr


def test_find_accepts_task_without_schedule(run_cli, tmp_path):
    task_path = tmp_path / "find_task.py"
    task_path.write_text(TASK_WITHOUT_SCHEDULE)
    assert run_cli("find", "--task", f"{task_path}:build_task", "--json").json["steps"] == 100
