"""Ensembles of PyTorch snapshots."""

import copy
import io
import shutil
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, SubsetRandomSampler

from lrkit import InputError


class TiedModel(nn.Module):
    """A model with two inputs, a tied weight, overlapping buffers and an output with `logits`."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 4)
        self.head = nn.Linear(4, 5)
        self.head.weight = self.embedding.weight
        self.register_buffer("table", torch.arange(8.0))
        self.register_buffer("shift", self.table[:4])

    def forward(self, tokens, mask):
        return SimpleNamespace(logits=self.head(self.embedding(tokens) * mask + self.shift))


def build_convolutional_model():
    layers = [nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(4, 3)]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


@pytest.mark.parametrize("resident", [True, False])
@pytest.mark.parametrize(
    ("build_model", "inputs"),
    [
        (build_convolutional_model, [torch.rand(6, 3, 2, 2)]),
        (lambda: build_convolutional_model().bfloat16(), [torch.rand(6, 3, 2, 2).bfloat16()]),
        (TiedModel, [torch.arange(5).view(1, 5), torch.ones(1, 5, 1)]),
    ],
    ids=["channels-last", "bfloat16", "tied"],
)
def test_ensemble_returns_log_of_mean_softmax(save_members, build_model, inputs, resident):
    model = build_model()
    snapshots, members = save_members(model, snapshot_count=4)
    ensemble = snapshots.ensemble(model, last=3, output="logits", resident=resident).train()
    outputs = [member(*inputs) for member in members[1:]]
    logits = [getattr(output, "logits", output) for output in outputs]
    expected = torch.stack(logits).float().softmax(-1).mean(0).log()
    assert_close(ensemble(*inputs), expected)
    assert_close(ensemble.predict([(*inputs, "labels")]), expected)


@pytest.mark.parametrize("resident", [True, False])
def test_ensemble_does_not_modify_model(save_members, resident):
    model = build_convolutional_model()
    snapshots, _ = save_members(model)
    nn.init.zeros_(model[0].weight)
    expected_state = copy.deepcopy(model.state_dict())
    snapshots.ensemble(model, output="logits", resident=resident)(torch.rand(6, 3, 2, 2))
    assert_close(model.state_dict(), expected_state, rtol=0, atol=0)
    assert model.training


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        ([], "`loader` is empty"),
        (DataLoader(torch.ones(4, 2), shuffle=True), "`loader` shuffles"),
        (DataLoader(torch.rand(9, 2), 9, sampler=SubsetRandomSampler(range(9))), "each pass"),
    ],
)
def test_predict_rejects_invalid_loader(save_members, loader, message):
    model = nn.Linear(2, 3)
    snapshots, _ = save_members(model)
    with pytest.raises(InputError, match=message):
        snapshots.ensemble(model, output="logits", resident=False).predict(loader)


def test_large_ensemble_holds_all_members(save_members):
    model = nn.Linear(2, 3)
    model.register_buffer("table", torch.zeros(6_000_000))  # 72 MB in three members
    snapshots, members = save_members(model)
    state = snapshots.ensemble(model, output="logits").state_dict()
    for index, member in enumerate(members):
        assert state[f"held.{index}.weight"].equal(member.weight)


def restore_from_state_dict(ensemble):
    restored_ensemble = copy.deepcopy(ensemble)
    for parameter in restored_ensemble.parameters():
        nn.init.zeros_(parameter)
    restored_ensemble.load_state_dict(ensemble.state_dict())
    return restored_ensemble


def restore_from_pickle(ensemble):
    buffer = io.BytesIO()
    torch.save(ensemble, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=False)


def export_with_dynamic_batch(ensemble):
    dynamic_shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(ensemble, (torch.rand(2, 2, 4),), dynamic_shapes=dynamic_shapes)
    return program.module()


SERIALIZERS = [restore_from_state_dict, restore_from_pickle, export_with_dynamic_batch]


@pytest.mark.parametrize("restore_ensemble", [*SERIALIZERS, copy.deepcopy])
def test_ensemble_is_restored_without_snapshot_directory(save_members, tmp_path, restore_ensemble):
    model = nn.Conv1d(2, 3, 1)
    snapshots, members = save_members(model)
    ensemble = snapshots.ensemble(model, output="logits")
    shutil.rmtree(tmp_path)
    inputs = torch.rand(5, 2, 4)
    expected = torch.stack([member(inputs) for member in members]).softmax(2).mean(0).log()
    assert_close(restore_ensemble(ensemble)(inputs), expected)


@pytest.mark.parametrize("restore_ensemble", SERIALIZERS)
def test_non_resident_ensemble_refuses_serialization(save_members, restore_ensemble):
    model = nn.Conv1d(2, 3, 1)
    snapshots, _ = save_members(model)
    ensemble = snapshots.ensemble(model, output="logits", resident=False)
    with pytest.raises(InputError, match="`resident=True`"):
        restore_ensemble(nn.Sequential(ensemble))


@pytest.mark.parametrize("resident", [True, False])
def test_copy_of_ensemble_converts_to_another_dtype(save_members, resident):
    model = nn.Linear(2, 3)
    snapshots, members = save_members(model)
    ensemble = copy.deepcopy(snapshots.ensemble(model, output="values", resident=resident))
    inputs = torch.rand(4, 2).double()
    expected = sum(member.double()(inputs) for member in members) / 3
    assert_close(ensemble.to(torch.float64)(inputs), expected)
    assert len(list(ensemble.parameters())) == (6 if resident else 2)
