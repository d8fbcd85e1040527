"""How a PyTorch ensemble combines each kind of output, and when it asks for `output` or `dim`."""

from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from lrkit import InputError


class Postprocessed(nn.Module):
    """A layer followed by a function, about which the model states nothing."""

    def __init__(self, layer, postprocess):
        super().__init__()
        self.layer = layer
        self.postprocess = postprocess

    def forward(self, inputs):
        return self.postprocess(self.layer(inputs))


class Heads(NamedTuple):
    classes: torch.Tensor
    boxes: torch.Tensor


def keep_parameter(parameter, step):
    """Leave the members identical."""


def stack_outputs(members, inputs):
    return torch.stack([member(inputs) for member in members])


@pytest.mark.parametrize(
    ("model", "output"),
    [
        (nn.Linear(4, 3), "values"),
        (nn.Linear(4, 3), "binary_logits"),
        (nn.Linear(4, 1), "logits"),
        (Postprocessed(nn.Linear(4, 1), torch.squeeze), "logits"),
        (Postprocessed(nn.Linear(4, 3), torch.sigmoid), "probabilities"),
        (nn.Sequential(nn.Linear(4, 3), nn.Softmax(1)), None),
        (nn.Sequential(nn.Linear(4, 3), nn.Sequential(nn.Sigmoid(), nn.Identity())), None),
        (nn.Sequential(nn.Linear(4, 6), nn.Unflatten(1, (3, 2)), nn.LogSoftmax(1)), None),
        (nn.Sequential(nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 1, 1)), "logits"),
        (Postprocessed(nn.Linear(4, 3), lambda z: (z, [z.sum(), None], {"z": z})), "values"),
        (nn.Linear(4, 3).half(), "values"),
    ],
    ids=[
        "regression",
        "multi-label",
        "binary logit",
        "squeezed binary logit",
        "functional sigmoid",
        "softmax",
        "nested sigmoid",
        "log-softmax",
        "binary segmentation",
        "nested structure",
        "float16",
    ],
)
def test_identical_members_give_output_of_model(save_members, model, output):
    snapshots, _ = save_members(model, set_parameter=keep_parameter)
    inputs = 30 * torch.randn(5, 4, dtype=next(model.parameters()).dtype)
    assert_close(snapshots.ensemble(model, output=output)(inputs), model(inputs), check_dtype=False)


@pytest.mark.parametrize(
    ("output", "activation"),
    [("values", nn.Identity()), ("probabilities", nn.Identity()), ("binary_logits", nn.Sigmoid())],
)
def test_ensemble_returns_mean_after_activation(save_members, output, activation):
    model = nn.Linear(4, 3)
    snapshots, members = save_members(model)
    inputs = torch.randn(5, 4)
    expected = activation(stack_outputs(members, inputs)).mean(0)
    assert_close(activation(snapshots.ensemble(model, output=output)(inputs)), expected)


@pytest.mark.parametrize(
    ("model", "input_shape", "class_axis"),
    [
        (nn.Linear(4, 3), (4,), -1),
        (nn.Linear(4, 3), (2, 3, 4), -1),
        (nn.Linear(4, 3), (2, 5, 6, 4), -1),
        (nn.Conv1d(4, 3, 1), (2, 4, 3), -2),
        (nn.Conv2d(4, 3, 1), (4, 5, 6), -3),
        (Postprocessed(nn.Linear(4, 3), lambda z: z.mT / 2), (2, 5, 4), -2),
        (Postprocessed(nn.Conv1d(4, 3, 1), lambda z: z.mT), (2, 4, 5), -1),
        (Postprocessed(nn.Conv2d(4, 3, 1), lambda z: F.interpolate(z, 7)), (2, 4, 5, 6), -3),
    ],
    ids=[
        "unbatched",
        "(N, L, C)",
        "(N, H, W, C)",
        "(N, C, L)",
        "unbatched image",
        "transposed linear",
        "transposed convolution",
        "upsampled segmentation",
    ],
)
def test_final_layer_determines_class_axis(save_members, model, input_shape, class_axis):
    snapshots, members = save_members(model)
    inputs = torch.rand(input_shape)
    expected = stack_outputs(members, inputs).softmax(class_axis).mean(0).log()
    assert_close(snapshots.ensemble(model, output="logits")(inputs), expected)


@pytest.mark.parametrize(
    "model",
    [
        nn.Sequential(nn.Flatten(), nn.Linear(12, 6), nn.Unflatten(1, (3, 2))),
        Postprocessed(nn.Linear(4, 3), lambda z: z.mT),
        nn.Sequential(nn.Conv1d(3, 5, 1), nn.Linear(4, 2)),
        nn.Sequential(Postprocessed(nn.Linear(4, 5), lambda z: z.mT), nn.Linear(3, 2)),
        Postprocessed(nn.Linear(4, 3), lambda z: z @ torch.ones(3, 7)),
    ],
    ids=[
        "reshaped",
        "transposed square",
        "linear layer over time",
        "token mixing",
        "functional head",
    ],
)
def test_ambiguous_class_axis_requires_dim(save_members, model):
    snapshots, members = save_members(model)
    inputs = torch.rand(2, 3, 4)
    with pytest.raises(InputError, match="`dim`"):
        snapshots.ensemble(model, output="logits")(inputs)
    expected = stack_outputs(members, inputs).softmax(2).mean(0).log()
    assert_close(snapshots.ensemble(model, output="logits", dim=1)(inputs), expected)


@pytest.mark.parametrize("resident", [True, False])
def test_each_head_has_its_own_output(save_members, resident):
    model = Postprocessed(nn.Linear(4, 5), lambda z: Heads(z[:, :3], z[:, 3:]))
    snapshots, members = save_members(model)
    inputs = torch.rand(6, 4)
    outputs = stack_outputs([member.layer for member in members], inputs)
    ensemble = snapshots.ensemble(model, output=("logits", "values"), resident=resident)
    result = ensemble.predict(inputs.split(4))
    assert_close(result.classes, outputs[..., :3].softmax(2).mean(0).log())
    assert_close(result.boxes, outputs[..., 3:].mean(0))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Linear(4, 3), {}, "requires `output`"),
        (nn.Linear(4, 1), {}, "requires `output`"),
        (nn.Linear(4, 3), {"output": "logit"}, "Did you mean 'logits'"),
        (nn.Sequential(nn.Linear(4, 3), nn.Softmax(1)), {"output": "logits"}, "contradicts"),
        (nn.Linear(4, 3), {"output": "logits", "dim": 2}, "`dim=2`"),
        (nn.Linear(4, 3), {"output": ("logits", "values")}, "no single entry"),
        (
            Postprocessed(nn.Linear(4, 3), lambda z: (z, z)),
            {"output": ["values"]},
            "no single entry",
        ),
        (Postprocessed(nn.Linear(4, 3), lambda z: (z, z > 0)), {"output": "values"}, "`select`"),
    ],
)
def test_invalid_output_is_rejected(save_members, model, options, message):
    snapshots, _ = save_members(model)
    with pytest.raises(InputError, match=message):
        snapshots.ensemble(model, **options)(torch.rand(2, 4))


def build_transformers_model(class_name, **options):
    import transformers

    sizes = {"vocab_size": 6, "dim": 4, "hidden_dim": 4, "n_layers": 1, "n_heads": 1}
    return getattr(transformers, class_name)(transformers.DistilBertConfig(**sizes, **options))


@pytest.mark.parametrize(
    ("class_name", "options", "activation"),
    [
        ("DistilBertForMaskedLM", {}, nn.Softmax(-1)),
        ("DistilBertForTokenClassification", {"num_labels": 3}, nn.Softmax(-1)),
        ("DistilBertForSequenceClassification", {"num_labels": 3}, nn.Softmax(-1)),
        ("DistilBertForSequenceClassification", {"num_labels": 1}, nn.Identity()),
        ("DistilBertForSequenceClassification", {"problem_type": "regression"}, nn.Identity()),
        (
            "DistilBertForSequenceClassification",
            {"problem_type": "multi_label_classification"},
            nn.Sigmoid(),
        ),
    ],
)
def test_transformers_model_states_its_output(save_members, class_name, options, activation):
    model = build_transformers_model(class_name, **options)
    snapshots, members = save_members(model)
    tokens = torch.randint(1, 6, (2, 3))
    expected = activation(torch.stack([member(tokens).logits for member in members])).mean(0)
    assert_close(activation(snapshots.ensemble(model)(tokens)), expected)


def test_question_answering_model_keeps_both_heads(save_members):
    model = build_transformers_model("DistilBertForQuestionAnswering")
    snapshots, members = save_members(model)
    tokens = torch.randint(1, 6, (2, 3))
    expected = torch.stack([member(tokens).end_logits for member in members]).softmax(2).mean(0)
    assert_close(snapshots.ensemble(model)(tokens).end_logits.exp(), expected)


def test_transformers_base_model_requires_output(save_members):
    model = build_transformers_model("DistilBertModel", problem_type="single_label_classification")
    snapshots, _ = save_members(model)
    with pytest.raises(InputError, match="requires `output`"):
        snapshots.ensemble(model)


@pytest.mark.parametrize("resident", [True, False])
def test_member_that_modifies_its_input_does_not_affect_the_next(save_members, resident):
    model = nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Linear(4, 3))
    snapshots, members = save_members(model)
    inputs = -torch.rand(6, 4)
    expected = torch.stack([member(inputs.clone()) for member in members]).mean(0)
    ensemble = snapshots.ensemble(model, output="values", resident=resident)
    assert_close(ensemble(inputs), expected)
    assert_close(ensemble.predict([inputs]), expected)
