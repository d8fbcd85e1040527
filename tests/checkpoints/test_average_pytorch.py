"""Averaging PyTorch files, Lightning checkpoints and distributed checkpoints."""

import argparse
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpoint_fixtures import assert_is_mean, create_model, hash_files, randomize_weights
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.testing import assert_close
from torch.utils.data import DataLoader

import lrkit
from lrkit import InputError
from lrkit.checkpoints import average_checkpoints, open_checkpoint
from lrkit.checkpoints.formats import distributed_writer
from lrkit.errors import ScheduleWarning

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

STEPS = (5, 10, 15)


class MarkerCreator:
    """An object that creates a file if it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def save_run(directory, save, suffix=""):
    """Save a model with its optimizer at each of `STEPS`, under names without the step."""
    directory.mkdir()
    model = create_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.25)
    model(torch.ones(6)).sum().backward()
    optimizer.step()
    states = []
    for step, name in zip(STEPS, "cba", strict=True):
        states.append(randomize_weights(model, step))
        contents = {"model": model.state_dict(), "opt": optimizer.state_dict(), "step": step}
        save(contents, directory / f"{name}{suffix}")
    return states


def save_distributed(contents, path):
    dcp.save(contents, storage_writer=dcp.FileSystemWriter(path, sync_files=False))


def test_state_dict_loads_strictly_and_keeps_tied_weights(tmp_path):
    model = create_model().bfloat16()
    states = []
    for step in STEPS:
        states.append(randomize_weights(model, step))
        torch.save(model.state_dict(), tmp_path / f"model_{step}.pth")
    output = average_checkpoints(tmp_path, tmp_path / "average.pth").output
    actual = torch.load(output, weights_only=True, mmap=True)
    assert_is_mean(actual, states)
    model.load_state_dict(actual)
    assert actual["0.weight"].data_ptr() == actual["2.weight"].data_ptr()
    assert len(json.loads(actual._metadata["lrkit_average"]["record"])["members"]) == 3
    assert zipfile.ZipFile(output).testzip() is None
    assert len(average_checkpoints(tmp_path, tmp_path / "again.pth").members) == 3


def test_nested_checkpoint_loses_its_optimizer(tmp_path):
    states = save_run(tmp_path / "run", torch.save, ".pt")
    result = average_checkpoints(tmp_path / "run", tmp_path / "average.pt", weights="linear")
    actual = torch.load(result.output, weights_only=True)
    assert set(actual) == {"model", "step", "lrkit_average"}
    assert_is_mean(actual["model"], states, [member.weight for member in result.members])
    assert lrkit.parse(result.schedule) == lrkit.constant(0.25).cooldown(5, 10)


def test_views_and_memory_formats_are_read_by_value(tmp_path):
    states = []
    for name in "ab":
        base = torch.randn(700, 300)
        image = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
        views = [base.t(), base[5:, ::3], base[0, 0], base[3].expand(4, -1), base[:0], image]
        states.append({str(index): view for index, view in enumerate(views)})
        torch.save(states[-1], tmp_path / f"{name}.pt")
    assert_is_mean(torch.load(average_checkpoints(tmp_path, tmp_path / "c.pt").output), states)


def test_inert_settings_are_kept_and_allowed_globals_are_unchanged(tmp_path):
    arguments = argparse.Namespace(data=Path("data"), mean=np.zeros(2), width=np.int64(3))
    for name in "ab":
        contents = {"net": {"bias": torch.ones(1)}, "args": arguments, "best_loss": torch.inf}
        torch.save(contents, tmp_path / f"{name}.pt")
    with torch.serialization.safe_globals([argparse.Namespace]):
        output = average_checkpoints(tmp_path, tmp_path / "average.pt").output
        assert argparse.Namespace in torch.serialization.get_safe_globals()
    actual = torch.load(output, weights_only=False)
    assert (actual["args"].data, "best_loss" in actual) == (Path("data"), False)


def test_changed_batch_norm_statistics_are_reported(tmp_path, recwarn):
    model = nn.BatchNorm1d(2)
    for name in "abc":
        torch.save(model.state_dict(), tmp_path / f"{name}.pt")
        model.running_var += name == "b"
    average_checkpoints([tmp_path / "a.pt", tmp_path / "b.pt"], tmp_path / "frozen.pt")
    assert not recwarn
    with pytest.warns(ScheduleWarning, match=r"lrkit\.snapshots\.recompute_batch_norm"):
        average_checkpoints([tmp_path / "a.pt", tmp_path / "c.pt"], tmp_path / "stale.pt")


@pytest.mark.filterwarnings("ignore")
def test_lightning_average_loads_with_hyperparameters_and_counts_last_once(tmp_path):
    lightning = pytest.importorskip("lightning")
    from lrkit.lightning import configure

    class Regressor(lightning.LightningModule):
        def __init__(self, width, optimizer="sgd", loss="square"):
            super().__init__()
            self.save_hyperparameters()
            self.layer = nn.Linear(2, width)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return configure(self, torch.optim.SGD(self.parameters()), "constant(0.1)")

    callback = lightning.pytorch.callbacks.ModelCheckpoint(
        tmp_path / "run", every_n_train_steps=4, save_top_k=-1, save_last=True
    )
    trainer = lightning.Trainer(
        max_steps=12, callbacks=[callback], logger=False, enable_progress_bar=False,
        enable_model_summary=False, accelerator="cpu",
    )  # fmt: skip
    trainer.fit(Regressor(3), DataLoader(torch.randn(12, 2)))
    result = average_checkpoints(tmp_path / "run", tmp_path / "average.ckpt")
    assert [member.step for member in result.members] == [4, 8, 12]
    assert result.schedule.startswith("constant(0.1")
    states = [torch.load(member.path)["state_dict"] for member in result.members]
    model = Regressor.load_from_checkpoint(result.output)
    assert_is_mean(model.state_dict(), states)
    assert model.hparams == {"width": 3, "optimizer": "sgd", "loss": "square"}
    with pytest.raises(KeyError, match="contains only the model"):
        trainer.fit(model, DataLoader(torch.randn(12, 2)), ckpt_path=result.output)


def test_pickle_that_requires_code_is_rejected_without_running_it(tmp_path):
    contents = {"weight": torch.ones(1), "hook": MarkerCreator(tmp_path / "marker")}
    torch.save(contents, tmp_path / "a.pt")
    with pytest.raises(InputError, match=r"a\.pt requires running .*open"):
        average_checkpoints(tmp_path / "a.pt", tmp_path / "average.pt")
    assert list(tmp_path.iterdir()) == [tmp_path / "a.pt"]


def repack_archive(path):
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in records.items():
            archive.writestr(name, data)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "damage_file, message",
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-40]), r"a\.pt is truncated"),
        (repack_archive, r"'bias' of .*a\.pt is not stored as dense"),
        (lambda path: torch.save(nn.Linear(1, 1), path), r"a\.pt requires running .*Linear"),
        (lambda path: torch.save({"step": 1}, path), r"a\.pt has no model tensors"),
        (lambda path: torch.save({"bias": torch.ones(1, device="meta")}, path), "'bias' of"),
        (
            lambda path: torch.save(
                torch.quantize_per_tensor(torch.ones(1), 1, 0, torch.qint8), path
            ),
            r"a\.pt has quantized",
        ),
    ],
)
def test_unreadable_file_is_rejected(tmp_path, damage_file, message):
    torch.save({"bias": torch.ones(100)}, tmp_path / "a.pt")
    damage_file(tmp_path / "a.pt")
    with pytest.raises(InputError, match=message):
        average_checkpoints(tmp_path / "a.pt", tmp_path / "average.pt")


@pytest.mark.parametrize("chunk_size", [4, 13, 1000])
def test_distributed_average_loads_and_can_be_read_again(tmp_path, monkeypatch, chunk_size):
    monkeypatch.setattr(distributed_writer, "_CHUNK_SIZE", chunk_size)
    states = save_run(tmp_path / "run", save_distributed)
    result = average_checkpoints(tmp_path / "run", tmp_path / "average")
    assert [member.step for member in result.members] == list(STEPS)
    assert result.intervals[0].lr == 0.25
    actual = {"model": create_model().state_dict(), "step": 0}
    dcp.load(actual, checkpoint_id=result.output)
    assert_is_mean(actual["model"], states)
    dcp_to_torch_save(result.output, tmp_path / "whole.pt")
    assert set(torch.load(tmp_path / "whole.pt")) == {"model", "step"}
    with open_checkpoint(result.output, "torch") as reader:
        assert_close(reader.read_tensor("model.0.weight"), actual["model"]["0.weight"])


@pytest.mark.parametrize(
    "name, damage_file, message",
    [
        ("__0_0.distcp", Path.unlink, r"__0_0\.distcp, which contains 'model\."),
        ("__0_0.distcp", lambda path: path.write_bytes(b""), "missing or truncated"),
        (".metadata", Path.unlink, r"b/\.metadata"),
        (".metadata", lambda path: path.write_bytes(path.read_bytes()[:-9]), r"\.metadata"),
        (
            ".metadata",
            lambda path: path.write_bytes(pickle.dumps(MarkerCreator(path.with_name("marker")))),
            r"\.metadata: it requires running .*open",
        ),
    ],
)
def test_damaged_distributed_checkpoint_is_rejected(tmp_path, name, damage_file, message):
    save_run(tmp_path / "run", save_distributed)
    damage_file(tmp_path / "run/b" / name)
    hashes = hash_files(tmp_path)
    with pytest.raises(InputError, match=message):
        average_checkpoints(tmp_path / "run", tmp_path / "average")
    assert hash_files(tmp_path) == hashes


def save_numbered_files(directory, names, create_entries=lambda index: {}):
    for index, name in enumerate(names):
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        model_state = {"weight": torch.tensor([float(index)])}
        torch.save({"model": model_state, **create_entries(index)}, path)


@pytest.mark.parametrize(
    "names",
    [
        ["step-900k.pt", "step-1M.pt", "step-1.5M.pt"],
        ["epoch1_step90.pt", "epoch2_step50.pt", "epoch3_step10.pt"],
        ["step-9/model.pt", "step-10/model.pt", "step-11/model.pt"],
    ],
)
def test_last_checkpoints_follow_the_order_of_training(tmp_path, names):
    save_numbered_files(tmp_path / "run", names)
    average_checkpoints(tmp_path / "run", tmp_path / "average.pt", last=2)
    assert torch.load(tmp_path / "average.pt")["model"]["weight"] == 1.5


def test_step_comes_from_fairseq_optimizer_history(tmp_path):
    names = ["checkpoint1.pt", "checkpoint_2_150.pt", "checkpoint2.pt"]
    save_numbered_files(
        tmp_path / "run",
        names,
        lambda index: {"optimizer_history": [{"num_updates": 100 + 50 * index}]},
    )
    result = average_checkpoints(tmp_path / "run", tmp_path / "average.pt")
    assert [member.step for member in result.members] == [100, 150, 200]


@pytest.mark.parametrize("label", ["step", "epoch"])
def test_saved_learning_rates_apply_at_positions_in_names(tmp_path, label):
    lrs = [1.0, 0.8, 0.8]
    save_numbered_files(
        tmp_path / "run",
        [f"{label}-{index}.pt" for index in range(3)],
        lambda index: {"optimizer": {"param_groups": [{"lr": lrs[index]}]}},
    )
    result = average_checkpoints(tmp_path / "run", tmp_path / "average.pt", weights="linear")
    # The decay's second rate is 0.5, and the run's is 0.8.
    assert [member.weight for member in result.members] == pytest.approx([0, 0.375, 0.625])


def test_numpy_values_are_copied_and_named(tmp_path):
    center = np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3))
    entries = {"center": center, "args": argparse.Namespace(mean=center, lr=np.float64(0.5))}
    save_numbered_files(tmp_path / "run", ["a.pt", "b.pt"], lambda index: entries)
    with torch.serialization.safe_globals([np.dtype, np.ndarray]):
        result = average_checkpoints(tmp_path / "run", tmp_path / "average.pt")
        assert np.dtype in torch.serialization.get_safe_globals()
    actual = torch.load(result.output, weights_only=False)
    assert actual["center"].tolist() == actual["args"].mean.tolist() == center.tolist()
    assert actual["args"].lr == 0.5
    assert result.notes[0].endswith("not averaged: center.")


class BufferArray:
    def __reduce__(self):
        return np.ndarray, ((1,), "O", bytes(8))


@pytest.mark.parametrize("value", [BufferArray(), np.array([None])])
def test_numpy_array_of_objects_is_rejected(tmp_path, value):
    save_numbered_files(tmp_path, ["a.pt"], lambda index: {"array": value})
    with pytest.raises(InputError, match=r"a\.pt cannot be loaded with weights_only"):
        open_checkpoint(tmp_path / "a.pt")


def test_infinite_bias_in_every_member_is_rejected(tmp_path):
    entries = {"head": {"bias": torch.tensor([torch.inf])}}
    save_numbered_files(tmp_path / "run", ["a.pt", "b.pt"], lambda index: entries)
    with pytest.raises(InputError, match=r"'head\.bias' of .* contains inf"):
        average_checkpoints(tmp_path / "run", tmp_path / "average.pt")
