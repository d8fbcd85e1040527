"""What a custom task's model returns, as training, ensembles and `load` interpret it."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from lrkit.errors import InputError
from lrkit.snapshots import Snapshots
from lrkit.training import Settings, Task, load, pool, train
from lrkit.training.user_task import run_sanity_check

INPUTS = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))
CLASS_LABELS = torch.arange(12) % 3
BINARY_LABELS = (INPUTS[:, :3] > 0).float()
SEQUENCE_LABELS = torch.arange(24).view(12, 2) % 2


def append_layers(*layers):
    return nn.Sequential(nn.Linear(4, 3), *layers)


def build_square_model():
    """Build a model whose (12, 2, 2) logits do not reveal their class axis."""
    return nn.Sequential(nn.Linear(4, 4), nn.Unflatten(1, (2, 2)))


def compute_hinge_loss(outputs, targets):
    return (1 - outputs.gather(1, targets[:, None])).relu().mean()


def compute_multi_task_loss(outputs, targets):
    class_loss = F.cross_entropy(outputs[:, :2], (targets[:, 0] > 0).long())
    return class_loss + F.mse_loss(outputs[:, 2], targets[:, 2])


def compute_detection_loss(outputs, targets):
    presence_loss = F.binary_cross_entropy_with_logits(outputs[:, 0], targets[:, 0].round())
    return presence_loss + F.l1_loss(outputs[:, 1:], targets[:, 1:])


def compute_distillation_loss(outputs, teacher_logits):
    return F.cross_entropy(outputs, teacher_logits.softmax(1))


def infer_spec(model, targets, loss=None, **fields):
    task = Task(model, [(INPUTS, targets)], [(INPUTS, targets)], loss, **fields)
    run_sanity_check(task, torch.device("cpu"))
    return task.outputs


@pytest.mark.parametrize(
    ("model", "targets", "loss", "expected_kind"),
    [
        (append_layers(), CLASS_LABELS, lambda z, y: 2 * F.cross_entropy(z, y), "classes"),
        (append_layers(), F.one_hot(CLASS_LABELS).float(), None, "classes"),
        (append_layers(nn.LogSoftmax(1)), CLASS_LABELS, nn.NLLLoss(), "classes"),
        (append_layers(nn.Softmax(1)), CLASS_LABELS, compute_hinge_loss, "probabilities"),
        (append_layers(nn.Sigmoid()), BINARY_LABELS, nn.BCELoss(), "binary_probabilities"),
        (append_layers(nn.Sigmoid()), INPUTS[:, :3].sigmoid(), nn.BCELoss(), "values"),
        (
            append_layers(),
            BINARY_LABELS,
            lambda z, y: F.binary_cross_entropy(z.sigmoid(), y),
            "binary",
        ),
        (append_layers(), BINARY_LABELS.long(), lambda z, y: F.mse_loss(z, y.float()), "values"),
        (append_layers(), INPUTS[:, :3], lambda z, y: (z - y).square().mean(), "values"),
        (append_layers(), INPUTS[:, :3], compute_multi_task_loss, "values"),
        (append_layers(), INPUTS[:, :3].sigmoid(), compute_detection_loss, "values"),
        (append_layers(), INPUTS[:, :3], lambda z, y: (z * z.sigmoid() - y).abs().mean(), "values"),
        (append_layers(), INPUTS[:, :3], compute_distillation_loss, "classes"),
        (append_layers(), INPUTS[:, :3].sigmoid(), nn.BCEWithLogitsLoss(), "binary"),
        (append_layers(), CLASS_LABELS, lambda z, y: F.l1_loss(z.sum(1), y.float()), "values"),
    ],
)
def test_model_and_loss_determine_output_kind(model, targets, loss, expected_kind):
    assert infer_spec(model, targets, loss).kind == expected_kind


def test_unknown_loss_on_integer_targets_requires_output():
    with pytest.raises(InputError, match="`output`"):
        infer_spec(append_layers(), CLASS_LABELS, compute_hinge_loss)
    spec = infer_spec(append_layers(), CLASS_LABELS, compute_hinge_loss, output="logits")
    assert spec.kind == "classes"


def test_softmax_model_requires_loss():
    with pytest.raises(InputError, match="`loss`"):
        infer_spec(append_layers(nn.Softmax(1)), CLASS_LABELS)


@pytest.mark.parametrize(
    ("model", "fields", "expected_axis"),
    [
        (nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Conv1d(2, 2, 1)), {}, 1),
        (nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Linear(2, 2)), {}, -1),
        (build_square_model(), {"loss": F.cross_entropy}, 1),
        (build_square_model(), {"loss": lambda z, y: F.cross_entropy(z.mT, y)}, -1),
        (build_square_model(), {"dim": 1}, 1),
    ],
)
def test_class_axis_of_square_logits_is_determined(model, fields, expected_axis):
    assert infer_spec(model, SEQUENCE_LABELS, **fields).axis == expected_axis


def test_undetermined_class_axis_requires_dim():
    with pytest.raises(InputError, match="`dim`"):
        infer_spec(build_square_model(), SEQUENCE_LABELS)


def build_softmax_task():
    batches = [(INPUTS, CLASS_LABELS)]
    model = append_layers(nn.Softmax(1))
    return Task(model, batches, batches, lambda outputs, labels: F.nll_loss(outputs.log(), labels))


def build_sigmoid_task():
    batches = [(INPUTS, BINARY_LABELS)]
    return Task(append_layers(nn.Sigmoid()), batches, batches, nn.BCELoss())


def build_multi_label_task():
    batches = [(INPUTS, BINARY_LABELS)]
    return Task(append_layers(), batches, batches, nn.BCEWithLogitsLoss())


@pytest.mark.parametrize(
    ("build_task", "activation"),
    [
        (build_softmax_task, nn.Identity()),
        (build_sigmoid_task, nn.Identity()),
        (build_multi_label_task, nn.Sigmoid()),
    ],
)
def test_run_is_ensembled_by_mean_probability(tmp_path, build_task, activation):
    task_name = f"{__file__}:{build_task.__name__}"
    settings = Settings(task=task_name, schedule="sgdr(0.5, cycles=2)", epochs=6)
    results = train(tmp_path, settings)["results"]
    task = build_task()
    snapshots = Snapshots(tmp_path / "snapshots")
    outputs = torch.stack([snapshots.load(task.model, step)(INPUTS) for step in snapshots.steps])
    expected = activation(outputs).mean(0).detach()
    ensemble_outputs = snapshots.ensemble(task.model)(INPUTS)  # the run states `output`

    assert_close(activation(ensemble_outputs), expected)
    assert_close(load(tmp_path, model=task.model).probabilities(INPUTS), expected.numpy())
    expected_loss = pytest.approx(task.loss(ensemble_outputs, task.test[0][1]).item())
    assert results["metric"] == "error %"
    assert results["ensemble_loss"] == expected_loss
    assert pool([tmp_path], task=task_name)["ensemble"]["log_loss"] == expected_loss
