"""Calling a model on a labeled batch, and reading a loss from its output."""

from types import SimpleNamespace

import pytest
import torch

from lrkit.errors import InputError
from lrkit.torch.model_utils import call_model_on_labeled_batch, extract_loss

LOSS = torch.tensor(0.5)
LOGITS = torch.zeros(2, 3)


def return_arguments(*args, **kwargs):
    return args, kwargs


@pytest.mark.parametrize(
    ("batch", "passes_labels", "expected_arguments"),
    [
        (("a", "b", "targets"), False, (("a", "b"), {})),
        ([{"x": "a"}, "targets"], False, ((), {"x": "a"})),
        ({"x": "a", "y": "targets"}, False, ((), {"x": "a"})),
        ({"y": "a", "labels": "targets"}, False, ((), {"y": "a"})),
        ({"x": "a", "labels": "targets"}, True, ((), {"x": "a", "labels": "targets"})),
    ],
)
def test_targets_are_separated_from_model_arguments(batch, passes_labels, expected_arguments):
    result = call_model_on_labeled_batch(return_arguments, batch, passes_labels)
    assert result == (expected_arguments, "targets")


@pytest.mark.parametrize("batch", [LOGITS, [LOGITS], {"x": LOGITS}])
def test_batch_without_targets_is_rejected(batch):
    with pytest.raises(InputError, match="no targets"):
        call_model_on_labeled_batch(return_arguments, batch)


@pytest.mark.parametrize(
    ("output", "expected_loss"),
    [
        (LOSS, LOSS),
        ({"loss": LOSS, "logits": LOGITS}, LOSS),
        (SimpleNamespace(loss=LOSS), LOSS),
        ({"logits": LOGITS}, None),
        (LOGITS, None),
    ],
)
def test_extract_loss_returns_only_one_element_tensor(output, expected_loss):
    assert extract_loss(output) is expected_loss
