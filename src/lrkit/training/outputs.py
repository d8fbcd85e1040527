"""The kind of a model's outputs, which determines how they are evaluated and ensembled."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lrkit.runs import DatasetInfo
from lrkit.runs.records import OutputKind
from lrkit.snapshots.outputs import Output
from lrkit.snapshots.stated_outputs import (
    OUTPUTS_BY_KIND,
    get_recorded_outputs,
    read_model_output,
)
from lrkit.torch.model_utils import extract_prediction

#: The label of padding, which is also the default `ignore_index` of PyTorch's cross-entropy.
IGNORE_INDEX = -100

_PROBABILITY_KINDS: dict[OutputKind, OutputKind] = {
    "classes": "probabilities",
    "binary": "binary_probabilities",
}


class Predictions(NamedTuple):
    """Flat tensors with one element per label that is not padding."""

    predicted_classes: Tensor
    true_classes: Tensor
    confidences: Tensor


class OutputSpec(NamedTuple):
    """The kind and the class axis of a model's outputs.

    Attributes:
        kind: "classes" for one logit per class, "binary" for one logit per label, "probabilities"
            and "binary_probabilities" for the same after a softmax and a sigmoid, or "values".
        axis: For "classes" and "probabilities", the axis of the classes.
    """

    kind: OutputKind = "classes"
    axis: int = -1

    @classmethod
    def from_record(cls, dataset_info: DatasetInfo, model: nn.Module) -> "OutputSpec":
        """Return the spec that a run records for `model`."""
        kind, axis = get_recorded_outputs(dataset_info)
        # Format 1 has no kinds for probabilities, and records them as logits.
        if read_model_output(model).output == "probabilities":
            kind = _PROBABILITY_KINDS.get(kind, kind)
        return cls(kind, axis)

    @property
    def output(self) -> Output:
        """The `output` of an ensemble of such models."""
        return OUTPUTS_BY_KIND[self.kind]

    @property
    def is_binary(self) -> bool:
        """Whether each output concerns a separate label with two classes."""
        return self.kind in ("binary", "binary_probabilities")

    @property
    def has_class_axis(self) -> bool:
        """Whether the outputs along `axis` are mutually exclusive classes."""
        return self.kind in ("classes", "probabilities")

    @property
    def ensemble_options(self) -> dict[str, Any]:
        """The keyword arguments with which an `Ensemble` combines a task's outputs."""
        return {"output": self.output, "dim": self.axis, "select": extract_prediction}

    def compute_probabilities(self, outputs: Tensor) -> Tensor:
        """Return the probability of each class or positive label. `kind` must not be "values"."""
        if self.kind == "classes":
            return outputs.softmax(self.axis)
        return outputs.sigmoid() if self.kind == "binary" else outputs

    def predict_classes(self, outputs: Tensor) -> Tensor:
        """Return the indices of the most probable classes. `kind` must not be "values"."""
        if self.is_binary:
            return (outputs > (0 if self.kind == "binary" else 0.5)).long()
        return outputs.argmax(self.axis)

    def decode_predictions(self, outputs: Tensor, targets: Tensor) -> Predictions:
        """Return the predicted classes of a batch. `kind` must not be "values"."""
        probabilities = self.compute_probabilities(outputs)
        if self.is_binary:
            predicted_classes = self.predict_classes(outputs)
            confidences = torch.maximum(probabilities, 1 - probabilities)
            true_classes = torch.where(targets == IGNORE_INDEX, IGNORE_INDEX, targets > 0.5)
        else:
            confidences, predicted_classes = probabilities.max(self.axis)
            has_soft_labels = targets.shape == outputs.shape
            true_classes = targets.float().argmax(self.axis) if has_soft_labels else targets
        is_labeled = true_classes.flatten() != IGNORE_INDEX
        return Predictions(
            predicted_classes.flatten()[is_labeled],
            true_classes.flatten()[is_labeled],
            confidences.flatten()[is_labeled],
        )
