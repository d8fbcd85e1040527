"""Weight averages of PyTorch snapshots, and their BatchNorm statistics."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from lrkit import InputError
from lrkit.snapshots import recompute_batch_norm


def test_bfloat16_weights_are_accumulated_in_float32(save_members):
    def set_weight_by_step(parameter, step):
        nn.init.constant_(parameter, 1 if step <= 150 else 2)

    model = nn.Linear(1, 1, bias=False).bfloat16()
    snapshots, _ = save_members(model, snapshot_count=300, set_parameter=set_weight_by_step)
    mean_weight = snapshots.average(model, last=300).weight
    assert mean_weight.item() == 1.5
    assert mean_weight.dtype == torch.bfloat16


def test_average_preserves_tied_weights(save_members):
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5))
    model[1].weight = model[0].weight
    snapshots, members = save_members(model)
    averaged_model = snapshots.average(model, last=3)
    assert averaged_model[1].weight is averaged_model[0].weight
    assert_close(averaged_model[1].weight, sum(member[1].weight for member in members) / 3)


def test_average_preserves_infinite_mask(save_members):
    model = nn.Linear(1, 1)
    model.register_buffer("mask", torch.tensor([0.1, -math.inf]))
    snapshots, _ = save_members(model)
    assert_close(snapshots.average(model).mask, model.mask, rtol=0, atol=0)


def test_batch_norm_statistics_are_computed_over_all_examples(save_members):
    model = nn.Sequential()
    for _ in range(3):
        model.extend([nn.BatchNorm1d(2), nn.Dropout(), nn.Linear(2, 2), nn.Tanh()])
    snapshots, _ = save_members(model)
    # Sorted batches have different statistics, and the last batch has one example.
    activations = torch.randn(41, 2).sort(0).values
    loader = DataLoader(TensorDataset(activations, activations), batch_size=8)
    for layer in snapshots.average(model, loader=loader).eval():
        if isinstance(layer, nn.BatchNorm1d):
            assert_close(layer.running_mean, activations.mean(0))
            assert_close(layer.running_var, activations.var(0))
        activations = layer(activations).detach()


@pytest.fixture
def partly_frozen_average(save_members):
    """The average of a model whose second BatchNorm layer is frozen with a running mean of 5."""
    model = nn.Sequential(nn.BatchNorm1d(1), nn.BatchNorm1d(1).eval())
    model[1].running_mean.fill_(5)
    snapshots, _ = save_members(model)
    return snapshots.average(model, loader=[torch.zeros(8, 1), torch.full((2, 1), 10.0)])


def test_frozen_batch_norm_keeps_its_statistics(partly_frozen_average):
    assert [layer.running_mean.item() for layer in partly_frozen_average] == [2, 5]


def test_average_restores_layer_configuration(partly_frozen_average):
    assert [layer.training for layer in partly_frozen_average] == [True, False]
    assert partly_frozen_average[0].momentum == 0.1
    assert not partly_frozen_average[0]._forward_pre_hooks


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (None, "Pass `loader`"),
        ([], "`loader` is empty"),
        (iter(()), "`loader` is empty or exhausted"),
        ([{"pixels": torch.ones(2, 1)}], "pixels"),
    ],
)
def test_invalid_loader_is_rejected_without_modifying_model(save_members, loader, message):
    model = nn.BatchNorm1d(1)
    model.running_mean.fill_(5)
    snapshots, _ = save_members(model)
    with pytest.raises(InputError, match=message):
        snapshots.average(model, loader=loader)
    assert model.running_mean.item() == 5
    assert model.training
    assert model.momentum == 0.1


def test_recompute_batch_norm_gives_same_statistics_for_iterator():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Tanh(), nn.BatchNorm1d(2))
    inputs = torch.randn(40, 2).sort(0).values
    recompute_batch_norm(model, iter(inputs.split(8)))
    assert_close(model[2].running_mean, model.eval()[:2](inputs).mean(0))


def test_recompute_batch_norm_restores_model_after_error():
    model = nn.Sequential(nn.BatchNorm1d(2))
    with pytest.raises(RuntimeError):
        recompute_batch_norm(model, [torch.rand(4, 2), torch.rand(4, 3)])
    assert model[0].running_mean.tolist() == [0, 0]
    assert not model[0]._forward_pre_hooks


def build_base_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(5, 4), nn.Conv1d(3, 3, 1), nn.Linear(4, 4))


def randomize_if_trainable(parameter, step):
    if parameter.requires_grad:
        nn.init.normal_(parameter)


def build_lora_model(**options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["0", "1", "2"], **options)
    return peft.get_peft_model(build_base_model(), config)


@pytest.mark.parametrize(
    "options", [{}, {"use_rslora": True, "rank_pattern": {"2": 1}, "alpha_pattern": {"1": 3}}]
)
def test_lora_average_has_mean_update(save_members, tmp_path, options):
    model = build_lora_model(**options)
    snapshots, members = save_members(model, set_parameter=randomize_if_trainable)
    averaged_model = snapshots.average(model)
    averaged_model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    reloaded_model = type(model).from_pretrained(build_base_model(), tmp_path / "adapter")

    merged_states = [member.merge_and_unload().state_dict() for member in members]
    expected = {name: sum(state[name] for state in merged_states) / 3 for name in merged_states[0]}
    assert_close(averaged_model.merge_and_unload().state_dict(), expected)
    assert_close(reloaded_model.merge_and_unload().state_dict(), expected)
    assert model.peft_config["default"].r == 2


def test_dora_average_is_refused(save_members):
    model = build_lora_model(use_dora=True)
    snapshots, _ = save_members(model, set_parameter=randomize_if_trainable)
    with pytest.raises(InputError, match="plain LoRA"):
        snapshots.average(model)


def test_custom_lora_average_is_refused_unless_one_factor_is_constant(save_members):
    model = nn.ParameterDict({"lora_a": torch.ones(1, 2), "lora_b": torch.ones(2, 1)})
    snapshots, _ = save_members(model)
    with pytest.raises(InputError, match="lora_a is a factor"):
        snapshots.average(model)
    assert snapshots.average(model, last=1)["lora_b"].equal(model["lora_b"])


@pytest.mark.parametrize(
    ("config_name", "options"), [("VeraConfig", {"r": 2}), ("OFTConfig", {"oft_block_size": 2})]
)
def test_average_of_nonlinear_adapter_is_refused(save_members, config_name, options):
    peft = pytest.importorskip("peft")
    config = getattr(peft, config_name)(target_modules=["0"], **options)
    model = peft.get_peft_model(nn.Sequential(nn.Linear(4, 4)), config)
    snapshots, _ = save_members(model, set_parameter=randomize_if_trainable)
    with pytest.raises(InputError, match="plain LoRA"):
        snapshots.average(model)


@pytest.mark.filterwarnings("ignore:LoRA adapter added to ConvNd")
def test_lora_average_of_grouped_convolution_has_mean_output(save_members):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["0"])
    model = peft.get_peft_model(nn.Sequential(nn.Conv2d(4, 4, 1, groups=2)), config)
    snapshots, members = save_members(model, set_parameter=randomize_if_trainable)
    images = torch.randn(1, 4, 2, 2)
    assert_close(snapshots.average(model)(images), sum(member(images) for member in members) / 3)
