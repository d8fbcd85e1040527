"""Corrupt and non-finite tensors are detected."""

import math

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

from lrkit import InputError, ScheduleWarning
from lrkit.checkpoints import open_checkpoint
from lrkit.checkpoints.checksum import compute_tensor_checksum
from lrkit.snapshots import Snapshots

ONE_STEP_SCHEDULE = "cosine(1, total=1)"


def save_snapshot(directory, model):
    return Snapshots(directory, ONE_STEP_SCHEDULE).update(model, 1)


def test_snapshot_is_plain_safetensors_file(tmp_path):
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3)).to(
        memory_format=torch.channels_last
    )
    assert_close(
        load_file(save_snapshot(tmp_path, model)), dict(model.state_dict()), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    "read_model",
    [
        lambda snapshots, model: snapshots.load(model, 1),
        lambda snapshots, model: snapshots.incumbent(model),
        lambda snapshots, model: snapshots.average(model),
        lambda snapshots, model: snapshots.ensemble(model, output="logits"),
    ],
    ids=["load", "incumbent", "average", "ensemble"],
)
def test_zeroed_block_is_refused_by_checksum(tmp_path, read_model):
    model = nn.Linear(64, 64)
    path = save_snapshot(tmp_path, model)
    contents = path.read_bytes()
    path.write_bytes(contents[:8192] + bytes(4096) + contents[12288:])
    with pytest.raises(InputError, match=r"001\.safetensors is corrupt.*'weight'.*checksum"):
        read_model(Snapshots(tmp_path), model)


@pytest.mark.parametrize(
    ("original", "replacement"),
    [
        (b'"F32"', b'"I32"'),
        (b"[3,2]", b"[2,3]"),
        (b'"weight":{', b'"weighs":{'),
        (b'"step":"1"', b'"step":"3"'),
        (b'"lrkit_format":"2"', b'"lrkit_format":"1"'),
        (b'"checksum":', b'"checksun":'),
    ],
    ids=["dtype", "shape", "name", "metadata", "version", "checksum-key"],
)
def test_changed_header_is_refused_by_checksum(tmp_path, original, replacement):
    path = save_snapshot(tmp_path, nn.Linear(2, 3, bias=False))
    path.write_bytes(path.read_bytes().replace(original, replacement))
    with pytest.raises(InputError, match="header does not match its checksum"):
        open_checkpoint(path)


def test_checksum_ignores_framework_and_memory_format():
    matrix = torch.arange(6.0).reshape(2, 3)
    expected = compute_tensor_checksum(matrix.numpy())
    assert compute_tensor_checksum(matrix.T.contiguous().T) == expected


def test_checksum_covers_values_dtype_and_shape():
    zeros = torch.zeros(4)
    variants = [zeros, zeros + 1, zeros.int(), zeros.view(2, 2)]
    assert len(set(map(compute_tensor_checksum, variants))) == len(variants)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("value", [math.nan, -math.nan, math.inf, -math.inf])
def test_one_non_finite_element_is_detected(tmp_path, dtype, value):
    model = nn.Linear(3, 1, dtype=dtype)
    limits = torch.finfo(dtype)
    model.weight.data[0] = torch.tensor([limits.min, limits.max, -0.0], dtype=dtype)
    assert save_snapshot(tmp_path, model)
    model.weight.data[0, 2] = value
    with pytest.warns(ScheduleWarning, match="weight is non-finite"):
        assert save_snapshot(tmp_path, model) is None


def test_infinite_masks_are_saved(tmp_path):
    model = nn.Linear(1, 1)
    model.register_buffer("mask", torch.tensor([0, -math.inf, math.inf]))
    model.frozen_mask = nn.Parameter(torch.tensor([-math.inf]), requires_grad=False)
    save_snapshot(tmp_path, model)
    assert_close(Snapshots(tmp_path).average(model).state_dict(), model.state_dict())


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_non_finite_batch_norm_statistics_give_no_snapshot(tmp_path, value):
    model = nn.BatchNorm1d(2)
    model.running_var[1] = value
    with pytest.warns(ScheduleWarning, match="running_var"):
        save_snapshot(tmp_path, model)
    assert Snapshots(tmp_path).steps == []


def test_diverged_format_1_snapshot_opens_with_warning(tmp_path):
    snapshots = Snapshots(tmp_path)
    save_file({"weight": torch.tensor([[math.nan]])}, snapshots.path(1), {"lrkit_format": "1"})
    with pytest.warns(UserWarning, match=r"001\.safetensors has non-finite weights"):
        assert snapshots.incumbent(nn.Linear(1, 1, bias=False)).weight.isnan().all()
