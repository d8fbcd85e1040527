"""A run stores its final weights, and refuses files that are damaged."""

import json
import shutil

import pytest
import torch

from lrkit.errors import InputError, ScheduleWarning
from lrkit.runs import RunDirectory
from lrkit.snapshots import Snapshots
from lrkit.training import Machine, Settings, load, train
from lrkit.training.checkpoint_file import read_checkpoint
from lrkit.training.evaluation import evaluate_model
from lrkit.training.setup import build_training_setup


def create_settings(data_path, steps):
    return Settings(data_path, model="mlp", schedule="sgdr(0.1, period=6)", steps=steps)


@pytest.fixture(scope="module")
def finished_run(signals_path, tmp_path_factory):
    run_path = tmp_path_factory.mktemp("finished")
    train(run_path, create_settings(signals_path, 12))
    return run_path


@pytest.fixture
def run_path(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.mark.parametrize(("steps", "incumbent_step"), [(4, 4), (10, 6)])
def test_run_that_ends_inside_a_cycle_keeps_its_final_weights(
    run_cli, signals_path, tmp_path, steps, incumbent_step
):
    options = ["--model", "mlp", "--schedule", "sgdr(0.1, period=6)", "--steps", steps]
    summary = run_cli("train", "--out", tmp_path, "--data", signals_path, *options).stdout
    results = RunDirectory(tmp_path).read_record()["results"]
    assert results["incumbent"][-1]["step"] == incumbent_step
    assert results["test_loss"] == results["incumbent"][-1]["test_loss"]

    setup = build_training_setup(create_settings(signals_path, steps), Machine())
    model = Snapshots(tmp_path / "snapshots").load(setup.task.model, steps)
    torch.testing.assert_close(model.state_dict(), read_checkpoint(RunDirectory(tmp_path))["model"])
    error, loss = evaluate_model(setup, model)
    assert results["final"] == {"step": steps, "test_error": error, "test_loss": loss}
    for report in (summary, (tmp_path / "report.html").read_text()):
        assert f"{loss:.4f}" in report
        assert f"final weights are in {results['final_path']}" in report


def test_extension_sets_earlier_final_weights_aside(signals_path, run_path):
    with pytest.warns(ScheduleWarning, match="ends-mid-cycle"):
        train(run_path, create_settings(signals_path, 14), extend=True)
    train(run_path, create_settings(signals_path, 18), extend=True)
    final_paths = (run_path / "snapshots").rglob("final-*")
    assert [path.parent.name for path in final_paths] == ["set-aside"]


def overwrite_with_zeros(contents):
    middle = len(contents) // 2
    contents[middle : middle + 4096] = bytes(min(4096, len(contents) - middle))


def flip_bit_of_last_value(contents):
    contents[-2] ^= 1


def flip_bit_in_middle(contents):
    contents[len(contents) // 2] ^= 1


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("checkpoint.pt", overwrite_with_zeros),
        ("checkpoint.pt", flip_bit_in_middle),
        ("log.csv", overwrite_with_zeros),
        ("log.csv", flip_bit_of_last_value),
        ("scaling.safetensors", flip_bit_of_last_value),
        ("snapshots/step-000000006.safetensors", overwrite_with_zeros),
    ],
)
def test_damaged_file_is_refused_before_training(signals_path, run_path, name, damage):
    contents = bytearray((run_path / name).read_bytes())
    damage(contents)
    (run_path / name).write_bytes(contents)
    with pytest.raises(InputError, match=f"{name}.* corrupt"):
        train(run_path, create_settings(signals_path, 18), extend=True)
    assert not (run_path / "extensions").exists()
    if name != "checkpoint.pt":  # the results do not depend on it
        with pytest.raises(InputError, match=f"{name}.* corrupt"):
            train(run_path, create_settings(signals_path, 12))


def test_damaged_scaling_is_refused_by_load_and_can_be_regenerated(signals_path, run_path):
    scaling_path = run_path / "scaling.safetensors"
    scaling_path.write_bytes(scaling_path.read_bytes()[:-4] + bytes(4))
    with pytest.raises(InputError, match="checksum"):
        load(run_path)
    scaling_path.unlink()
    train(run_path, create_settings(signals_path, 12))
    assert load(run_path).classes == ["0", "1", "2"]


def test_checkpoint_has_checksums_although_process_disables_them(signals_path, tmp_path):
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        train(tmp_path, create_settings(signals_path, 6))
    assert read_checkpoint(RunDirectory(tmp_path))["step"] == 6


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("data", "outputs", [1, 2, 3]),
        ("data", "shape", []),
        ("data", "summary", {}),
        ("settings", "unknown", 1),
        ("results", "final", {}),
        ("results", "final_path", "../run.json"),
    ],
)
def test_malformed_record_is_an_input_error(run_path, section, key, value):
    record = json.loads((run_path / "run.json").read_text())
    record[section][key] = value
    (run_path / "run.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match=rf"run\.json is corrupt.*{section}\.{key}"):
        load(run_path)
