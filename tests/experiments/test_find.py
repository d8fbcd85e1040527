"""`lrkit.find` on a user's model, optimizer and loader."""

import copy
import math
import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, TensorDataset

import lrkit
from lrkit.torch import Scheduler
from lrkit.training.finding import NoLearningError

BATCH_SIZE = 32
CLASS_COUNT = 4


def generate_examples(example_count=1024):
    inputs = torch.randn(example_count, 8, generator=torch.Generator().manual_seed(0))
    labels = (inputs[:, 0] * inputs[:, 1] > 0).long() + 2 * (inputs[:, 2] > 0)
    return inputs, labels


def split_into_batches(inputs, targets):
    return list(zip(inputs.split(BATCH_SIZE), targets.split(BATCH_SIZE), strict=True))


def generate_batches():
    return split_into_batches(*generate_examples())


def build_model(*hidden_layers):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), *hidden_layers, nn.ReLU(), nn.Linear(32, CLASS_COUNT))


def build_sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def compute_final_loss(optimizer_type, batches, schedule):
    """Train a new model with `schedule`, and return its mean loss on `batches`."""
    model = build_model()
    optimizer = optimizer_type(model.parameters())
    scheduler = Scheduler(optimizer, schedule)
    for step in range(schedule.total):
        inputs, labels = batches[step % len(batches)]
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    with torch.no_grad():
        return np.mean([F.cross_entropy(model(inputs), labels) for inputs, labels in batches])


@pytest.mark.filterwarnings("ignore:short-warmup")
@pytest.mark.parametrize("optimizer_type", [torch.optim.SGD, torch.optim.AdamW])
def test_suggestion_has_lower_loss_than_tenfold_higher_or_lower_peak(optimizer_type):
    batches = generate_batches()
    model = build_model()
    schedule = lrkit.find(model, optimizer_type(model.parameters()), batches, steps=200).schedule

    suggested_loss, *other_losses = (
        compute_final_loss(optimizer_type, batches, schedule * factor) for factor in (1, 0.1, 10)
    )
    assert suggested_loss < np.nanmin(other_losses)


def test_suggested_schedule_is_bound_and_round_trips_through_text():
    model = build_model()
    schedule = lrkit.find(model, build_sgd(model), generate_batches(), steps=90).schedule
    assert schedule.total == 90
    assert lrkit.parse(str(schedule)) == schedule


@pytest.mark.parametrize("input_scale", [1e-2, 1, 1e3, 1e5])
def test_peak_is_stable_at_any_input_scale(input_scale):
    """On a quadratic, SGD is stable below 2 / curvature."""
    inputs, _ = generate_examples()
    targets = inputs.sum(1, keepdim=True) + 0.3 * inputs[:, :1].flip(0)
    model = nn.Linear(8, 1, bias=False)
    nn.init.zeros_(model.weight)
    batches = split_into_batches(inputs * input_scale, targets)
    optimizer = torch.optim.SGD(model.parameters())
    suggestion = lrkit.find(model, optimizer, batches, F.mse_loss, steps=250)
    assert 0.02 < suggestion.peak * input_scale**2 < 0.8


@pytest.mark.parametrize(("steps", "cost"), [(80, 1), (201, 1), (333, 1), (1000, 0.2)])
def test_search_stays_within_step_budget(steps, cost):
    model = build_model()
    forward_calls = []
    model.register_forward_hook(lambda *_: forward_calls.append(None))
    suggestion = lrkit.find(model, build_sgd(model), generate_batches(), steps=steps, cost=cost)
    assert len(forward_calls) == suggestion.updates <= cost * steps
    assert len(suggestion.trials) >= 5


class StatefulLayer(nn.Module):
    """Changes an attribute and replaces a buffer in `forward`, and has a read-only buffer."""

    def __init__(self):
        super().__init__()
        self.call_count = 0
        self.history = {"sizes": []}
        self.register_buffer("last_mean", torch.zeros(()), persistent=False)
        self.register_buffer("expanded", torch.ones(1).expand(3))

    def forward(self, inputs):
        self.call_count += 1
        self.history["sizes"].append(len(inputs))
        self.last_mean = inputs.detach().mean()
        return inputs


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_find_restores_model_optimizer_and_random_state(is_interrupted):
    inputs, labels = generate_examples()
    stateful_layer = StatefulLayer()
    model = build_model(nn.BatchNorm1d(32), nn.Dropout(0.1), stateful_layer)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
    pytorch_scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    F.cross_entropy(model(inputs), labels).backward()
    optimizer.step()
    model.eval()
    generator = torch.Generator().manual_seed(5)
    sampler = RandomSampler(inputs, generator=generator)
    loader = DataLoader(TensorDataset(inputs, labels), BATCH_SIZE, sampler=sampler)

    def copy_state():
        tensors = {
            "gradients": [parameter.grad for parameter in model.parameters()],
            "buffers": list(model.buffers()),
            "model": model.state_dict(),
            "optimizer": optimizer.state_dict()["state"],
            "random": [torch.get_rng_state(), generator.get_state(), np.random.get_state()[1]],
        }
        python_values = {
            "param_groups": optimizer.state_dict()["param_groups"],
            "scheduler": pytorch_scheduler.state_dict(),
            "random": random.getstate(),
            "call_count": stateful_layer.call_count,
            "history": stateful_layer.history,
            "modes": [module.training for module in model.modules()],
        }
        return copy.deepcopy((tensors, python_values))

    def interrupt_search(completed_steps, *_):
        if is_interrupted and completed_steps > 40:
            raise KeyboardInterrupt

    expected_tensors, expected_values = copy_state()
    with pytest.raises(KeyboardInterrupt) if is_interrupted else nullcontext():
        lrkit.find(model, optimizer, loader, epochs=3, progress=interrupt_search)
    actual_tensors, actual_values = copy_state()
    torch.testing.assert_close(actual_tensors, expected_tensors, rtol=0, atol=0)
    assert actual_values == expected_values
    assert not optimizer._optimizer_step_pre_hooks


def test_find_is_deterministic_with_dropout_and_shuffling_under_no_grad():
    model = build_model(nn.Dropout(0.1))
    loader = DataLoader(TensorDataset(*generate_examples()), BATCH_SIZE, shuffle=True)
    optimizer = build_sgd(model)
    with torch.no_grad():
        first_suggestion, second_suggestion = (
            lrkit.find(model, optimizer, loader, epochs=3) for _ in range(2)
        )
    assert first_suggestion == second_suggestion


def test_find_does_not_advance_attached_scheduler():
    model = build_model()
    optimizer = build_sgd(model)
    scheduler = Scheduler(optimizer, lrkit.linear(1.0, total=10))
    lrkit.find(model, optimizer, generate_batches(), steps=80)
    optimizer.step()
    scheduler.step()
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.9)


def test_parameter_groups_keep_lr_ratio():
    model = build_model()
    groups = [{"params": model[0].parameters(), "lr": 1e-4}, {"params": model[2].parameters()}]
    suggestion = lrkit.find(model, torch.optim.Adam(groups, 1e-3), generate_batches(), steps=100)
    assert suggestion.lr_scales == pytest.approx((0.1, 1))
    assert "lr_scale of 0.1, 1" in suggestion.reason


def test_optimizer_clone_keeps_subclass_attributes():
    class SignDescent(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {"lr": 1.0})
            self.direction = -1

        def step(self):
            (group,) = self.param_groups
            for parameter in group["params"]:
                parameter.data += self.direction * group["lr"] * parameter.grad.sign()

    model = build_model()
    suggestion = lrkit.find(model, SignDescent(model.parameters()), generate_batches(), steps=100)
    assert suggestion.peak > 0.01


class ExampleStream(IterableDataset):
    def __iter__(self):
        return zip(*generate_examples(), strict=True)


def test_loader_without_length_accepts_steps():
    model = build_model()
    loader = DataLoader(ExampleStream(), BATCH_SIZE)
    assert lrkit.find(model, build_sgd(model), loader, steps=100).schedule.total == 100


def test_loader_without_length_rejects_epochs():
    model = build_model()
    with pytest.raises(lrkit.InputError, match="`steps` instead of `epochs`"):
        lrkit.find(model, build_sgd(model), DataLoader(ExampleStream(), BATCH_SIZE), epochs=3)


def test_model_that_takes_labels_supplies_loss():
    class BigramModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(4, 4)

        def forward(self, input_ids, labels=None):
            logits = self.embedding(input_ids)
            loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
            return {"loss": loss, "logits": logits}

    torch.manual_seed(0)
    tokens = torch.randint(1, 3, (20, 8, 16)).cumsum(-1) % 4  # two equally likely successors
    model = BigramModel()
    batches = [{"input_ids": sequences, "labels": sequences} for sequences in tokens]
    suggestion = lrkit.find(model, torch.optim.Adam(model.parameters()), batches, steps=150)
    assert min(trial.loss for trial in suggestion.trials) == pytest.approx(math.log(2), abs=0.05)


class DetachLayer(nn.Module):
    def forward(self, inputs):
        return inputs.detach()


@pytest.mark.parametrize(
    "fault",
    [
        "random labels",
        "imbalanced random labels",
        "zero inputs",
        "NaN input",
        "detached output",
        "zero gradient",
        "gradient ascent",
    ],
)
def test_unlearnable_task_raises_no_learning_error(fault):
    inputs, labels = generate_examples(4096)
    model = build_model()
    match fault:
        case "random labels":
            labels = labels.roll(1)
        case "imbalanced random labels":
            labels = (labels.roll(1) == 0).long()
        case "zero inputs":
            inputs = torch.zeros_like(inputs)
        case "NaN input":
            inputs[::20, 0] = math.nan
        case "detached output":
            model.append(DetachLayer())
        case "zero gradient":
            for parameter in model.parameters():
                parameter.register_hook(torch.zeros_like)
    optimizer = torch.optim.SGD(model.parameters(), maximize=fault == "gradient ascent")
    with pytest.raises(NoLearningError, match="data or the model"):
        lrkit.find(model, optimizer, split_into_batches(inputs, labels), steps=400)


def test_single_class_batches_count_as_learning():
    inputs, labels = generate_examples()
    batches = [
        (inputs[labels == label][start : start + 8], torch.full((8,), label))
        for start in range(0, 200, 8)
        for label in range(CLASS_COUNT)
    ]
    model = build_model()
    assert lrkit.find(model, build_sgd(model), batches, steps=300).peak > 0.01


def test_loss_that_ignores_targets_counts_as_learning():
    def compute_mean_square(outputs, _):
        return outputs.square().mean()

    model = build_model()
    batches = generate_batches()
    assert lrkit.find(model, build_sgd(model), batches, compute_mean_square, steps=99).peak > 0.001


@pytest.mark.parametrize(
    ("invalid_arguments", "message"),
    [
        ({"steps": None}, "`epochs` and `steps`"),
        ({"epochs": 2}, "`epochs` and `steps`"),
        ({"steps": 0}, "`steps` .* got 0"),
        ({"steps": 2.5}, "`steps` .* got 2.5"),
        ({"steps": 10**9 + 1}, "`steps` must be at most 1,000,000,000"),
        ({"cost": 0}, "`cost` .* got 0"),
        ({"cost": 101}, "`cost` .* at most 100"),
        ({"loader": []}, "empty"),
        ({"loader": iter([1])}, "iterated"),
        ({"loader": [torch.zeros(2, 8)]}, "no targets"),
        ({"optimizer": "adam"}, "optimizer .* got str"),
        ({"optimizer": build_sgd(build_model())}, "none of the model's parameters"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "`loss` must return a scalar"),
    ],
)
def test_invalid_argument_raises_input_error(invalid_arguments, message):
    model = build_model()
    valid_arguments = {"optimizer": build_sgd(model), "loader": generate_batches(), "steps": 99}
    with pytest.raises(lrkit.InputError, match=message):
        lrkit.find(model, **valid_arguments | invalid_arguments)


class FunctionalSoftmax(nn.Module):
    def forward(self, logits):
        return logits.softmax(1)


@pytest.mark.parametrize(
    ("final_layer", "convert_labels"),
    [
        (nn.Identity(), lambda labels: labels[:, None] * torch.arange(4.0)),
        (nn.Identity(), lambda labels: labels.float()),
        (nn.Identity(), lambda labels: (labels[:, None] > torch.arange(4)).float()),
        (nn.Identity(), lambda labels: (labels[:, None] > torch.arange(4)).long()),
        (nn.Identity(), lambda labels: 10 * labels),
        (nn.Identity(), lambda labels: 2 * F.one_hot(labels, 4).float() - 0.25),
        (nn.Linear(4, 1), lambda labels: torch.ones(len(labels), 1)),
        (nn.Linear(4, 1), lambda labels: labels),
        (nn.Softmax(1), lambda labels: labels),
        (FunctionalSoftmax(), lambda labels: labels),
        (nn.Sigmoid(), lambda labels: labels),
    ],
    ids=[
        "regression",
        "float vector",
        "multi-label",
        "integer multi-label",
        "integers above class count",
        "signed rows that sum to one",
        "one output",
        "integer regression",
        "softmax",
        "functional softmax",
        "sigmoid",
    ],
)
def test_find_requires_loss_unless_cross_entropy_applies(final_layer, convert_labels):
    inputs, labels = generate_examples()
    model = build_model().append(final_layer)
    batches = split_into_batches(inputs, convert_labels(labels))
    with pytest.raises(lrkit.InputError, match="Pass `loss`"):
        lrkit.find(model, build_sgd(model), batches, steps=80)


@pytest.mark.parametrize(
    ("final_layer", "convert_labels"),
    [
        (nn.LogSoftmax(1), lambda labels: labels),
        (nn.Identity(), lambda labels: F.one_hot(labels, 4).float()),
        (nn.Identity(), lambda labels: labels.int()),
    ],
    ids=["log-softmax", "class probabilities", "int32"],
)
def test_equivalent_classifiers_get_same_suggestion(final_layer, convert_labels):
    inputs, labels = generate_examples()
    model = build_model()
    expected_peak = lrkit.find(model, build_sgd(model), generate_batches(), steps=80).peak
    batches = split_into_batches(inputs, convert_labels(labels))
    assert lrkit.find(model.append(final_layer), build_sgd(model), batches, steps=80).peak == (
        expected_peak
    )


class OutputWrapper(nn.Module):
    def __init__(self, wrap_logits):
        super().__init__()
        self.model = build_model()
        self.wrap_logits = wrap_logits

    def forward(self, inputs):
        return self.wrap_logits(self.model(inputs))


class LossDictionaryModel(nn.Module):
    """Returns its losses in training, as the detection models of torchvision do."""

    def __init__(self):
        super().__init__()
        self.model = build_model()

    def forward(self, inputs, targets=None):
        loss = F.cross_entropy(self.model(inputs), targets)
        return {"classification": loss / 2, "box": loss / 2}


@pytest.mark.parametrize(
    ("model", "loss"),
    [
        (LossDictionaryModel(), lambda losses, _: sum(losses.values())),
        (OutputWrapper(lambda z: {"scores": z}), lambda z, y: F.cross_entropy(z["scores"], y)),
        (OutputWrapper(lambda z: {"logits": z}), lambda z, y: F.cross_entropy(z["logits"], y)),
        (OutputWrapper(lambda z: {"logits": z}), F.cross_entropy),
        (OutputWrapper(lambda z: (z / 2, z / 2)), lambda z, y: F.cross_entropy(z[0] + z[1], y)),
    ],
    ids=["losses", "dictionary", "dictionary with logits", "loss of logits", "tuple"],
)
def test_find_accepts_any_output_that_loss_handles(model, loss):
    plain_model = build_model()
    expected_peak = lrkit.find(
        plain_model, build_sgd(plain_model), generate_batches(), steps=80
    ).peak
    assert lrkit.find(model, build_sgd(model), generate_batches(), loss, steps=80).peak == (
        expected_peak
    )


def test_dictionary_of_losses_requires_loss():
    model = LossDictionaryModel()
    with pytest.raises(lrkit.InputError, match="pass `loss`"):
        lrkit.find(model, build_sgd(model), generate_batches(), steps=80)
