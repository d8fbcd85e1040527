"""The TensorBoard events of a run."""

import subprocess
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lrkit
from lrkit.training import Machine, Settings, train


def read_scalars(run_directory, tag):
    return EventAccumulator(str(run_directory / "tensorboard")).Reload().Scalars(tag)


def test_events_contain_learning_rate_loss_and_test_error(train_command, tmp_path):
    results = train_command("--tensorboard").json
    run_directory = tmp_path / "run"
    lrs = [event.value for event in read_scalars(run_directory, "train/lr")]
    assert lrs == pytest.approx(lrkit.parse(results["schedule"])(range(12)))
    assert len(read_scalars(run_directory, "train/loss")) == 12
    last_test_error = read_scalars(run_directory, "test/error")[-1]
    assert (last_test_error.step, last_test_error.value) == pytest.approx(
        (11, results["test_error"])
    )


def test_resumed_run_supersedes_events_after_checkpoint(signals_path, tmp_path):
    def raise_error_after_second_cycle(completed_steps, *_):
        if completed_steps == 8:
            raise TimeoutError

    settings = Settings(signals_path, schedule="sgdr(0.1, cycles=3)", steps=12)
    machine = Machine(tensorboard=True)
    with pytest.raises(TimeoutError):
        train(tmp_path, settings, machine, progress=raise_error_after_second_cycle)
    train(tmp_path, settings, machine)
    assert [event.step for event in read_scalars(tmp_path, "train/loss")] == list(range(12))


def test_writing_events_does_not_import_tensorflow(signals_path, tmp_path):
    program = (
        "import sys; from lrkit.training import Machine, Settings, train; "
        "train(sys.argv[1], Settings(sys.argv[2], steps=2), Machine(tensorboard=True)); "
        "print(*sys.modules)"
    )
    command = [sys.executable, "-c", program, tmp_path, signals_path]
    module_names = subprocess.check_output(command, text=True).split()
    assert "tensorboard" in module_names
    assert "tensorflow" not in module_names


def test_events_contain_preview_beside_raw_loss(signals_path, tmp_path):
    machine = Machine(tensorboard=True, snapshot_every=2, preview=True)
    record = train(tmp_path, Settings(signals_path, schedule="constant(0.1)", steps=4), machine)
    (preview,) = record["results"]["previews"]
    for tag, key in [("preview/raw_loss", "raw_loss"), ("preview/average_loss", "test_loss")]:
        (event,) = read_scalars(tmp_path, tag)
        assert (event.step, event.value) == pytest.approx((3, preview[key]))
