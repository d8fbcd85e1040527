"""Snapshots at an interval, and the preview of a cooldown."""

import pytest
import torch

from lrkit.runs import RunDirectory
from lrkit.snapshots import Snapshots
from lrkit.training import Machine, Settings, load, train
from lrkit.training.checkpoint_file import read_checkpoint
from lrkit.training.distributed import SINGLE_PROCESS
from lrkit.training.evaluation import evaluate_model
from lrkit.training.setup import build_training_setup

WSD = "wsd(0.1, warmup=2, decay=4, total=18)"
PREVIEW_MACHINE = Machine(snapshot_every=4, preview=True)


def raise_timeout(preview):
    if preview["step"] == 8:
        raise TimeoutError


@pytest.mark.parametrize("task", [None, "example_tasks:build_task_with_shared_generator"])
def test_preview_changes_no_bit_of_the_run_and_survives_resume(signals_path, tmp_path, task):
    settings = Settings(data=None if task else signals_path, task=task, schedule=WSD)
    plain_results = train(tmp_path / "plain", settings)["results"]
    results = train(tmp_path / "preview", settings, PREVIEW_MACHINE)["results"]
    with pytest.raises(TimeoutError):
        train(tmp_path / "resumed", settings, PREVIEW_MACHINE, on_preview=raise_timeout)
    resumed_results = train(tmp_path / "resumed", settings, PREVIEW_MACHINE)["results"]

    assert [preview["members"] for preview in results["previews"]] == [[4, 8], [4, 8, 12]]
    assert resumed_results | {"seconds": 0} == results | {"seconds": 0}
    omitted_fields = {"seconds": 0, "previews": [], "interval_snapshots": []}
    assert results | omitted_fields == plain_results | omitted_fields
    plain_directory = RunDirectory(tmp_path / "plain")
    for directory in (RunDirectory(tmp_path / "preview"), RunDirectory(tmp_path / "resumed")):
        assert directory.log.path.read_bytes() == plain_directory.log.path.read_bytes()
        weights = read_checkpoint(directory)["model"]
        expected_weights = read_checkpoint(plain_directory)["model"]
        torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)


def test_preview_is_the_loss_of_the_mean_weights_in_every_output(run_cli, signals_path, tmp_path):
    command = ["train", "--out", tmp_path, "--data", signals_path, "--schedule", WSD, "--json"]
    options = ["--snapshot-every", "2ep", "--preview", "--preview-last", 2]
    result = run_cli(*command, *options)
    assert result.json["interval_snapshots"] == [4, 8, 12, 16]
    preview = result.json["previews"][-1]

    setup = build_training_setup(Settings(signals_path, schedule=WSD), Machine())
    snapshots = Snapshots(tmp_path / "snapshots")
    first_model, model = (snapshots.load(setup.task.model, step) for step in (8, 12))
    assert preview["raw_loss"] == evaluate_model(setup, model).loss
    for parameter, first_parameter in zip(
        model.parameters(), first_model.parameters(), strict=True
    ):
        parameter.data = (parameter.data + first_parameter.data) / 2
    batches = setup.batches.iterate_from(0, SINGLE_PROCESS)
    inputs = torch.cat([next(batches)[0][0] for _ in range(12)])
    torch.optim.swa_utils.update_bn([inputs], model)
    assert preview["test_loss"] == pytest.approx(evaluate_model(setup, model).loss, rel=1e-3)

    assert f"{preview['test_loss']:.4f} for the average of the last 2 snapshots" in result.stderr
    assert "<h2>Preview of the cooldown" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--preview"], "--snapshot-every 2%"),
        (["--preview", "--snapshot-every", 2], "within a constant phase"),
        (["--snapshot-every", 0], "--snapshot-every"),
        (["--snapshot-every", "often"], "--snapshot-every"),
        (["--snapshot-every", 1, "--epochs", 1022], "more than 1,000 snapshots"),
    ],
)
def test_invalid_option_exits_before_writing(train_command, tmp_path, options, message):
    result = train_command(*options)
    assert result.exit_code == 2
    assert message in result.stderr
    assert not (tmp_path / "run").exists()


def test_interval_for_run_that_has_ended_warns(signals_path, tmp_path):
    train(tmp_path, Settings(signals_path, schedule=WSD))
    with pytest.warns(UserWarning, match="has already ended"):
        train(tmp_path, Settings(signals_path, schedule=WSD), PREVIEW_MACHINE)


def test_cooldown_of_previewed_run_keeps_its_previews(signals_path, tmp_path):
    schedule = "constant(0.1, total=8)"
    record = train(tmp_path, Settings(signals_path, schedule=schedule), PREVIEW_MACHINE)
    settings = Settings(signals_path, schedule=f"{schedule}.cooldown(8, 2)")
    previews = train(tmp_path, settings, extend=True)["results"]["previews"]
    assert [preview["step"] for preview in previews] == [8]
    assert previews == record["results"]["previews"]


def test_unfinished_run_has_no_interval_snapshot_in_its_ensemble(signals_path, tmp_path):
    def raise_after_second_cycle(completed_steps, *_):
        if completed_steps > 11:
            raise TimeoutError

    settings = Settings(signals_path, model="mlp", schedule="sgdr(0.1, period=4, cycles=5)")
    with pytest.raises(TimeoutError):
        train(tmp_path, settings, Machine(snapshot_every=3), progress=raise_after_second_cycle)
    assert load(tmp_path).steps[:2] == [4, 8]
