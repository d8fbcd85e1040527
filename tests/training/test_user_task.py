"""Training a user's task. The task functions are in `tests/example_tasks.py`."""

import os
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch

import lrkit
from lrkit.errors import StoppedError
from lrkit.training import Machine, Settings, load, train
from lrkit.training.setup import build_training_setup


def train_and_ensemble_task(run_cli, run_directory, task):
    """Train three cycles, and return the result of `lrkit ensemble`."""
    train(run_directory, Settings(task=task, schedule="sgdr(0.5, cycles=3)", epochs=15))
    return run_cli("ensemble", run_directory, "--task", task, "--json").json


@pytest.mark.parametrize("function_name", ["build_classification_task", "build_streaming_task"])
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_run_stopped_by_signal_resumes_exactly(
    task_file, tmp_path, read_run_files, function_name, signal_number
):
    def send_signal_after_first_cycle(completed_steps, *_):
        if completed_steps == 9:
            os.kill(os.getpid(), signal_number)

    task = f"{task_file}:{function_name}"
    settings = Settings(task=task, schedule="sgdr(0.1, cycles=3)", epochs=4)
    expected_results = train(tmp_path / "reference", settings)["results"]
    with pytest.raises(StoppedError) as error_info:
        train(tmp_path / "run", settings, progress=send_signal_after_first_cycle)
    assert error_info.value.signal == signal_number
    assert 9 <= torch.load(tmp_path / "run/checkpoint.pt")["step"] < 28
    audit_result = lrkit.audit.audit(tmp_path / "run")
    assert not audit_result.log.running
    assert "of its 28 " in audit_result.notes[-1]

    results = train(tmp_path / "run", settings)["results"]
    assert read_run_files(tmp_path / "run") == read_run_files(tmp_path / "reference")
    assert results["ensemble_error"] == expected_results["ensemble_error"] < 30


def test_regression_task_reports_its_metric(run_cli, task_file, tmp_path):
    task = f"{task_file}:build_regression_task"
    results = run_cli("train", "--out", tmp_path, "--task", task, "--epochs", 20, "--json").json
    assert results["metric"] == "compute_mean_error"
    assert max(results["test_error"], results["ensemble_error"]) < 0.1
    ensemble_results = run_cli("ensemble", tmp_path, "--task", task, "--json").json
    assert ensemble_results["ensemble_error"] == pytest.approx(results["ensemble_error"])


def test_padded_sequence_task_is_evaluated_without_padding(run_cli, task_file, tmp_path):
    ensemble_results = train_and_ensemble_task(
        run_cli, tmp_path, f"{task_file}:build_padded_sequence_task"
    )
    assert ensemble_results["ensemble_error"] < 10
    assert ensemble_results["ensemble"]["calibration_error"] < 10


def test_model_in_eval_mode_is_trained_in_train_mode(task_file, tmp_path):
    task = f"{task_file}:build_padded_sequence_task"
    train(tmp_path, Settings(task=task, schedule="cosine(0.5)", steps=6))
    assert torch.load(tmp_path / "checkpoint.pt")["model"]["0.num_batches_tracked"] == 6


def test_binary_task_is_evaluated_and_predicted_by_sign(run_cli, task_file, tmp_path):
    ensemble_results = train_and_ensemble_task(run_cli, tmp_path, f"{task_file}:build_binary_task")
    assert ensemble_results["ensemble_error"] < 10
    assert ensemble_results["ensemble"]["calibration_error"] < 10
    predictor = load(tmp_path, model=torch.nn.Linear(4, 1))
    assert predictor.predict(np.array([[2.0, 0, 0, 0], [-2, 0, 0, 0]])) == [[1], [0]]


def test_causal_language_model_is_trained_on_shifted_labels(task_file, tmp_path):
    """The tokens are random, so only a model that copies its input has a low error."""
    task = f"{task_file}:build_causal_language_task"
    results = train(tmp_path, Settings(task=task, schedule="cosine(0.5)", epochs=20))["results"]
    assert results["test_error"] > 70


def test_replaced_task_still_shifts_labels(task_file):
    settings = Settings(task=f"{task_file}:build_causal_language_task")
    task = replace(build_training_setup(settings, Machine("cpu")).task, epochs=1)
    batch = task.train[0]
    _, targets = task.forward(task.model, batch)
    assert targets[:, :-1].equal(batch["labels"][:, 1:])


@pytest.mark.parametrize(
    ("function_name", "message"),
    [
        ("return_integer", "returned a int"),
        ("build_task_with_empty_loaders", "loader is empty"),
        ("build_task_without_targets", "no targets"),
        ("build_task_with_iterator", "every time it is iterated"),
        ("compute_mean_error", "called with no arguments"),
        ("build_clasification_task", "Did you mean 'build_classification_task'"),
    ],
)
def test_invalid_task_exits_before_writing(run_cli, task_file, tmp_path, function_name, message):
    task = f"{task_file}:{function_name}"
    result = run_cli("train", "--out", tmp_path, "--task", task, "--schedule", "cosine(1)")
    assert result.exit_code == 2
    assert message in result.stderr
    assert not list(tmp_path.iterdir())
