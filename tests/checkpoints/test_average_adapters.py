"""The average of adapters, whose update must be the mean of their updates."""

import copy
import json
from collections import OrderedDict

import pytest
import torch
from checkpoint_fixtures import assert_is_mean, randomize_weights
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

from lrkit import InputError
from lrkit.checkpoints import average_checkpoints
from lrkit.snapshots import Snapshots

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TARGETS = ["embedding", "linear", "conv"]


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = nn.Parameter(torch.randn(3, 6, 5))
        self.gate = nn.Parameter(torch.randn(3, 5, 4))


def create_base_model():
    torch.manual_seed(0)
    layers = OrderedDict(
        embedding=nn.Embedding(9, 6),
        linear=nn.Linear(6, 5),
        block=nn.Sequential(OrderedDict(linear=nn.Linear(5, 4))),
        conv=nn.Conv2d(4, 6, 3),
        grouped=nn.Conv1d(4, 6, 3, groups=2),
        experts=Experts(),
        head=nn.Linear(4, 2),
    )
    return nn.Sequential(layers)


def save_adapters(directory, configs):
    paths = [directory / f"checkpoint-{index + 1}" for index in range(len(configs))]
    for seed, (config, path) in enumerate(zip(configs, paths, strict=True)):
        model = peft.get_peft_model(create_base_model(), config)
        randomize_weights(model, seed)
        model.save_pretrained(path)
    return paths


def create_lora_configs(*member_settings):
    defaults = {"r": 2, "lora_alpha": 3, "target_modules": TARGETS}
    return [peft.LoraConfig(**defaults | settings) for settings in member_settings]


def load_adapter(path):
    return peft.PeftModel.from_pretrained(create_base_model(), path).eval()


@pytest.mark.parametrize("weights", [[0.3, 0.7], [1.0, 0.0]])
@pytest.mark.parametrize(
    "member_settings",
    [
        [{}, {}],
        [{"r": 1, "lora_alpha": 8}, {"r": 3}],
        [{"use_rslora": True, "r": 3}, {"use_rslora": True}],
        [{"rank_pattern": {"^linear": 4}}, {"alpha_pattern": {"block.linear": 7}}],
        [{"modules_to_save": ["head"], "bias": "all"}] * 2,
        [{"lora_bias": True, "target_modules": ["linear"], "r": rank} for rank in (2, 3)],
        [{"target_parameters": ["experts.projection"], "r": rank} for rank in (2, 3)],
        [{"target_parameters": ["projection", "gate"], "rank_pattern": {"gate": 4}}] * 2,
        [{"init_lora_weights": "orthogonal", "target_modules": ["linear"]}] * 2,
    ],
)
def test_merged_average_equals_mean_of_merged_adapters(tmp_path, member_settings, weights):
    paths = save_adapters(tmp_path, create_lora_configs(*member_settings))
    average_checkpoints(paths, tmp_path / "average", weights=weights)
    first, second, actual = [
        load_adapter(path).merge_and_unload().state_dict()
        for path in (*paths, tmp_path / "average")
    ]
    expected = {name: weights[0] * first[name] + weights[1] * second[name] for name in first}
    assert_close(dict(actual), expected, rtol=0, atol=1e-6)


def save_snapshots(directory, model, get_saved_module=lambda model: model):
    """Return the merged weights of `model` at each of three snapshots."""
    module = get_saved_module(model)
    snapshots = Snapshots(directory, every=1)
    states = []
    for step in (1, 2, 3):
        with torch.no_grad():
            for parameter in module.parameters():
                if parameter.requires_grad:
                    parameter.normal_()
        snapshots.update(module, step)
        states.append(copy.deepcopy(model).merge_and_unload().state_dict())
    return states


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "rank_pattern": {"^linear": 4}},
        {"modules_to_save": ["head"], "bias": "all"},
        {"target_parameters": ["experts.projection"]},
        {"target_modules": ["linear"], "trainable_token_indices": {"embedding": [1, 2]}},
    ],
)
@pytest.mark.parametrize("wrap_model", [lambda model: model, nn.Sequential])
def test_average_of_snapshots_is_exact_adapter(tmp_path, settings, wrap_model):
    model = peft.get_peft_model(create_base_model(), *create_lora_configs(settings), "policy")
    states = save_snapshots(tmp_path / "run", model, wrap_model)
    result = average_checkpoints(tmp_path / "run", tmp_path / "average", weights="ema:0.5")
    actual = load_adapter(tmp_path / "average").merge_and_unload().state_dict()
    expected = {
        name: (states[0][name] + 2 * states[1][name] + 4 * states[2][name]) / 7 for name in actual
    }
    assert_close(dict(actual), expected, rtol=0, atol=1e-5)
    assert "PeftModel.from_pretrained" in result.notes[-1]


def test_snapshots_with_trained_layer_outside_peft_model_are_rejected(tmp_path):
    model = peft.get_peft_model(create_base_model(), *create_lora_configs({}))
    save_snapshots(tmp_path / "run", model, lambda model: nn.Sequential(model, nn.Linear(2, 1)))
    with pytest.raises(InputError, match=r"'1\.\w+' differs .* not part of their adapter"):
        average_checkpoints(tmp_path / "run", tmp_path / "average")


def test_grouped_convolution_has_mean_output(tmp_path):
    settings = [{"target_modules": ["grouped"], "r": rank} for rank in (2, 4)]
    paths = save_adapters(tmp_path, create_lora_configs(*settings))
    average_checkpoints(paths, tmp_path / "average")
    inputs = torch.randn(2, 4, 7)
    first, second, actual = [
        load_adapter(path).grouped(inputs) for path in (*paths, tmp_path / "average")
    ]
    assert_close(actual, (first + second) / 2)


def test_uniform_average_rounds_no_factor(tmp_path):
    paths = save_adapters(tmp_path, create_lora_configs({}, {}, {}))
    average_checkpoints(paths, tmp_path / "average")
    name = "base_model.model.linear.lora_B.weight"
    *members, actual = [
        load_file(path / "adapter_model.safetensors")[name]
        for path in (*paths, tmp_path / "average")
    ]
    assert torch.equal(actual, torch.cat(members, 1))
    config = peft.PeftConfig.from_pretrained(tmp_path / "average")
    assert (config.r, config.lora_alpha, config.rank_pattern) == (6, 3, {})


def test_linear_method_has_mean_tensors(tmp_path):
    configs = [peft.IA3Config(target_modules=["linear"], feedforward_modules=[]) for _ in range(2)]
    paths = save_adapters(tmp_path, configs)
    average_checkpoints(paths, tmp_path / "average")
    *states, actual = [load_adapter(path).state_dict() for path in (*paths, tmp_path / "average")]
    assert_is_mean(actual, states)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"base_model_name_or_path": "other"}, "base_model_name_or_path is 'other'"),
        ({"use_dora": True}, "use_dora=True"),
        ({"init_lora_weights": "pissa"}, "pissa.*changes the base"),
        ({"peft_type": "LOHA"}, "peft_type=LOHA"),
        ({"r": 5}, "lora_.*gives it the rank 5"),
    ],
)
def test_adapter_without_exact_average_is_rejected(tmp_path, settings, message):
    paths = save_adapters(tmp_path, create_lora_configs({}, {}))
    config_path = paths[0] / "adapter_config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | settings))
    with pytest.raises(InputError, match=message):
        average_checkpoints(paths, tmp_path / "average")


@pytest.mark.parametrize("order", [1, -1])
def test_different_target_modules_are_rejected(tmp_path, order):
    configs = create_lora_configs({}, {"target_modules": ["linear", "embedding"]})
    with pytest.raises(InputError, match=r"conv\.lora_A"):
        average_checkpoints(save_adapters(tmp_path, configs[::order]), tmp_path / "average")


@pytest.mark.parametrize(
    "names",
    [
        ("q.lora_A.default.weight", "q.lora_B.default.weight"),
        ("q.lora_embedding_A.default", "q.lora_embedding_B.default"),
        ("unet_q.lora_down.weight", "unet_q.lora_up.weight"),
        ("q.lora.down.weight", "q.lora.up.weight"),
        ("3/lora_kernel_a", "4/lora_kernel_b"),
        ("['q']['lora_a']", "['q']['lora_b']"),
        ("q.lora_A", "q.lora_B"),
    ],
)
@pytest.mark.parametrize("save, suffix", [(save_file, ".safetensors"), (torch.save, ".pt")])
def test_factors_in_other_formats_are_averaged_only_if_one_is_frozen(tmp_path, names, save, suffix):
    paths = [tmp_path / f"{name}{suffix}" for name in "abc"]
    for path, values in zip(paths, [(1.0, 1.0), (1.0, 2.0), (2.0, 2.0)], strict=True):
        factors = [torch.full((2, 2), value) for value in values]
        save(dict(zip(names, factors, strict=True)), path)
    with pytest.raises(InputError, match="is a factor of an adapter"):
        average_checkpoints(paths, tmp_path / "average")
    assert average_checkpoints(paths[:2], tmp_path / "average").output.exists()
