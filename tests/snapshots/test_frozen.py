"""Frozen tensors are stored once, and every snapshot still holds the whole model."""

import copy
import json
import shutil

import pytest
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from lrkit import InputError
from lrkit.checkpoints import open_checkpoint
from lrkit.snapshots import Snapshots


@pytest.fixture
def model():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 1))
    model[0].requires_grad_(False)
    return model


def train_step(snapshots, model, step):
    """Change the trainable weights, call `update`, and return a copy of the state."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter)
    snapshots.update(model, step)
    return copy.deepcopy(model.state_dict())


def read_state(path):
    with open_checkpoint(path, "torch") as reader:
        return {name: reader.read_tensor(name) for name in reader.list_tensor_names()}


def check_state(path, expected_state):
    assert_close(read_state(path), dict(expected_state), rtol=0, atol=0)


def test_lora_snapshot_has_size_of_its_adapter(tmp_path):
    peft = pytest.importorskip("peft")
    base_model = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512))
    model = peft.get_peft_model(base_model, peft.LoraConfig(r=8, target_modules=["0", "1"]))
    snapshots = Snapshots(tmp_path, every=1)
    states = [train_step(snapshots, model, step) for step in (1, 2, 3)]
    adapter_bytes = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    assert snapshots.path(2).stat().st_size < 1.1 * adapter_bytes
    assert len(list(tmp_path.glob("frozen/*"))) == 1
    assert_close(Snapshots(tmp_path).load(model, 2).state_dict(), states[1], rtol=0, atol=0)
    with open_checkpoint(snapshots.path(2)) as reader:
        assert reader.frozen_names == {name for name in states[1] if "lora_" not in name}
        config = json.loads(reader.get_metadata()["peft_config"])["default"]
    assert (config["peft_type"], config["r"], config["target_modules"]) == ("LORA", 8, ["0", "1"])


def test_frozen_tensor_that_changes_or_is_unfrozen_is_stored_again(tmp_path, model):
    snapshots = Snapshots(tmp_path, every=1)
    states = [train_step(snapshots, model, 1)]
    model[0].bias.data[0] += 1  # `data` bypasses the tensor's version counter
    states.append(train_step(snapshots, model, 2))
    model[0].weight.requires_grad_()
    states.append(train_step(snapshots, model, 3))
    model[0].weight.requires_grad_(False)
    states.append(train_step(snapshots, model, 4))
    for step, state in enumerate(states, start=1):
        check_state(snapshots.path(step), state)


def test_tied_frozen_tensor_is_read_under_every_name(tmp_path, model):
    model.append(model[0])
    state = train_step(Snapshots(tmp_path, every=1), model, 1)
    check_state(Snapshots(tmp_path).path(1), state)


def test_model_without_trainable_parameters_is_stored_whole(tmp_path, model):
    path = Snapshots(tmp_path, every=1).update(model.requires_grad_(False), 1)
    assert load_file(path).keys() == model.state_dict().keys()


def test_resumed_run_shares_frozen_file(tmp_path, model):
    for step in (1, 2):
        train_step(Snapshots(tmp_path, every=1), model, step)
    assert len(list(tmp_path.glob("frozen/*"))) == 1


def test_keep_deletes_only_frozen_files_that_no_snapshot_requires(tmp_path, model):
    archived_state = train_step(Snapshots(tmp_path, every=1), model, 1)
    snapshots = Snapshots(tmp_path, every=1, keep=1)
    for step in range(1, 5):
        model[0].bias.data += 1
        state = train_step(snapshots, model, step)
    assert len(list(tmp_path.glob("frozen/*"))) == 3  # the archived run's, the weight's, the bias's
    check_state(snapshots.path(4), state)
    check_state(tmp_path / "set-aside/step-000000001.1.safetensors", archived_state)


def test_missing_frozen_file_is_named_and_written_again(tmp_path, model):
    snapshots = Snapshots(tmp_path, every=1)
    first_state = train_step(snapshots, model, 1)
    shutil.rmtree(tmp_path / "frozen")
    with pytest.raises(InputError, match=r"frozen.\w+\.safetensors, which is missing"):
        snapshots.load(model, 1)
    train_step(snapshots, model, 2)
    check_state(snapshots.path(1), first_state)


def test_corrupt_frozen_file_is_refused_by_checksum(tmp_path, model):
    train_step(Snapshots(tmp_path, every=1), model, 1)
    (frozen_path,) = tmp_path.glob("frozen/*")
    frozen_path.write_bytes(frozen_path.read_bytes()[:-100] + bytes(100))
    with pytest.raises(InputError, match=rf"{frozen_path.name} is corrupt"):
        Snapshots(tmp_path).load(model, 1)
