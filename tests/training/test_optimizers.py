"""Every optimizer steps at the logged learning rate, or the run states the factor."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from lrkit.models import MODEL_NAMES, registry
from lrkit.report.data_summary import describe_inputs
from lrkit.runs import RunDirectory
from lrkit.training import Machine, Settings, train
from lrkit.training.optimizers import build_optimizer
from lrkit.training.setup import build_training_setup

LR = 0.02
INPUT_SHAPES = {"signal": (3, 300), "table": (12,), "image": (12, 12, 3), "text": (32,)}


def step_on_random_gradients(model, optimizers, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.grad = torch.randn(parameter.shape, generator=generator)
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = LR
        optimizer.step()


def test_muon_equals_pytorch_muon_beside_adamw():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 24), nn.Linear(24, 6))
    initial_model = copy.deepcopy(model)
    reference_model = copy.deepcopy(model)
    embedding, tall_layer, wide_layer = reference_model
    adamw_groups = [
        {"params": [embedding.weight], "weight_decay": 0.1},
        {"params": [tall_layer.bias, wide_layer.bias], "weight_decay": 0},
    ]
    reference_optimizers = [
        torch.optim.Muon([tall_layer.weight, wide_layer.weight], momentum=0.9, weight_decay=0.1),
        torch.optim.AdamW(adamw_groups, betas=(0.9, 0.99)),
    ]
    optimizer = build_optimizer("muon", model, momentum=0.9, weight_decay=0.1)
    for seed in range(3):
        step_on_random_gradients(model, [optimizer], seed)
        step_on_random_gradients(reference_model, reference_optimizers, seed)
    for actual, expected, initial in zip(
        model.parameters(), reference_model.parameters(), initial_model.parameters(), strict=True
    ):  # PyTorch orthogonalizes in bfloat16
        assert (actual - expected).norm() < 0.05 * (expected - initial).norm()


@pytest.mark.parametrize("name", [name for name in MODEL_NAMES if name != "quick"])
def test_muon_orthogonalizes_every_matrix_of_built_in_model(name):
    preset = registry.get_preset(name.replace("28-10", "10-1"))
    model = preset.build(INPUT_SHAPES[preset.data_kinds[0]], 5)
    initial_weights = copy.deepcopy(model.state_dict())
    step_on_random_gradients(model, [build_optimizer("muon", model, 0.9, weight_decay=0)])
    for parameter_name, parameter in model.named_parameters():
        update = (parameter.detach() - initial_weights[parameter_name]) / LR
        if update.ndim == 1 or parameter_name == "characters.weight":
            assert update.abs().median() == pytest.approx(1, abs=1e-3)
        else:
            matrix = update.flatten(1)
            shape_factor = max(1, len(matrix) / matrix.shape[1]) ** 0.5
            singular_values = torch.linalg.svdvals(matrix) / shape_factor
            assert 0.65 < singular_values.quantile(0.1) <= singular_values.max() < 1.25


def test_muon_run_of_task_steps_at_logged_rate(tmp_path):
    settings = Settings(
        task="example_tasks:build_regression_task",
        optimizer="muon",
        schedule=f"constant({LR})",
        steps=1,
    )
    initial_weight = build_training_setup(settings, Machine("cpu")).task.model.weight
    record = train(tmp_path, settings, Machine("cpu"))
    weight = torch.load(RunDirectory(tmp_path).checkpoint_path)["model"]["weight"]
    singular_values = torch.linalg.svdvals(weight - initial_weight.detach())
    assert singular_values.tolist() == pytest.approx([LR, LR], rel=0.35)
    assert [group["lr_scale"] for group in record["optimizer"]["groups"]] == [1]


def test_scale_of_each_group_is_described_and_recorded(tmp_path):
    task = "example_tasks:build_task_with_two_learning_rates"
    train(tmp_path, Settings(task=task, schedule="linear()", steps=2))
    record = RunDirectory(tmp_path).read_record()
    *_, paragraph = describe_inputs(record)
    assert paragraph.text == "SGD uses 0.06667 times the logged learning rate for 0.weight, 0.bias."
    scales = [group["lr_scale"] for group in record["optimizer"]["groups"]]
    assert scales == pytest.approx([0.02 / 0.3, 1])


def test_quick_model_states_the_scale_of_its_biases_and_head(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(20, 12, 12, 3), dtype=np.uint8)
    np.savez(tmp_path / "images.npz", x=images, y=np.arange(20) % 2)
    setup = build_training_setup(Settings(tmp_path / "images.npz", model="quick-4"), Machine("cpu"))
    optimizer = setup.describe_optimizer()
    assert optimizer["name"] == "AirbenchMuon"
    assert {group["lr_scale"]: group["tensor_count"] for group in optimizer["groups"]} == {
        1: 6,
        8: 7,
    }
