"""What a PyTorch model, or the run that trained it, states about its outputs."""

import inspect
import re
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from lrkit.runs import DatasetInfo, RunDirectory
from lrkit.runs.records import OutputKind
from lrkit.snapshots.outputs import Output
from lrkit.torch.model_utils import get_base_model

#: The `output` of each kind that a run records.
OUTPUTS_BY_KIND: dict[OutputKind, Output] = {
    "classes": "logits",
    "binary": "binary_logits",
    "probabilities": "probabilities",
    "binary_probabilities": "probabilities",
    "values": "values",
}

_OUTPUTS_BY_PROBLEM_TYPE: dict[object, Output] = {
    "regression": "values",
    "single_label_classification": "logits",
    "multi_label_classification": "binary_logits",
}
# These patterns match the output types that Transformers declares for `forward`.
_CLASSES_LAST_PATTERN = re.compile(
    r"(LM|TokenClassifier|(MultipleChoice|QuestionAnswering)Model|NextSentencePredictor)Output"
)
_CLASSES_FIRST_PATTERN = re.compile(r"SemanticSegmenterOutput")
_CLASSIFIER_PATTERN = re.compile(r"(Sequence|Image)ClassifierOutput")


class StatedOutput(NamedTuple):
    """The `output` and `dim` of an ensemble, each None if it is not stated.

    Attributes:
        output: What the model returns.
        dim: The class axis.
        is_default: Whether `output` is only the library's default, which a caller may override.
    """

    output: Output | None = None
    dim: int | None = None
    is_default: bool = False


def read_model_output(model: nn.Module) -> StatedOutput:
    """Return what the final activation or the Transformers configuration of `model` states."""
    model = get_base_model(model)
    final_layer = _get_final_layer(model)
    if isinstance(final_layer, nn.Softmax | nn.Softmax2d | nn.Sigmoid):
        return StatedOutput("probabilities")
    if isinstance(final_layer, nn.LogSoftmax):  # log-probabilities are normalized logits
        return StatedOutput("logits", final_layer.dim)
    return _read_transformers_output(model)


def read_run_output(snapshot_directory: Path) -> StatedOutput:
    """Return what the run of `lrkit train` that owns `snapshot_directory` states, if any does.

    Raises:
        InputError: The run's record is corrupt.
    """
    snapshot_directory = snapshot_directory.resolve()
    run_directory = RunDirectory(snapshot_directory.parent)
    is_run_directory = run_directory.record_path.is_file() and run_directory.log.path.is_file()
    if not is_run_directory or run_directory.snapshot_directory != snapshot_directory:
        return StatedOutput()
    kind, axis = get_recorded_outputs(run_directory.read_record()["data"])
    return StatedOutput(OUTPUTS_BY_KIND[kind], axis)


def get_recorded_outputs(dataset_info: DatasetInfo) -> tuple[OutputKind, int]:
    """Return a run's kind of outputs and their class axis, which format 1 has only for tasks."""
    fields: list[Any] = dataset_info.get("outputs", ["classes", -1])
    kind, axis = fields
    return kind, axis


def _get_final_layer(model: nn.Module) -> nn.Module:
    """Return the last layer of nested `nn.Sequential`s that is not the identity in eval mode."""
    if not isinstance(model, nn.Sequential) or type(model).forward is not nn.Sequential.forward:
        return model
    layers = [layer for layer in model if not isinstance(layer, nn.Identity | nn.Dropout)]
    return _get_final_layer(layers[-1]) if layers else model


def _read_transformers_output(model: nn.Module) -> StatedOutput:
    return_type = str(inspect.signature(model.forward).return_annotation)
    if _CLASSES_LAST_PATTERN.search(return_type):
        return StatedOutput("logits", -1)
    if _CLASSES_FIRST_PATTERN.search(return_type):
        return StatedOutput("logits", 1)
    config = getattr(model, "config", None)
    label_count = getattr(config, "num_labels", None)
    problem_type = getattr(config, "problem_type", None)
    # A base model keeps the `problem_type` of its checkpoint, but returns hidden states.
    if not _CLASSIFIER_PATTERN.search(return_type):
        return StatedOutput("values" if problem_type == "regression" else None)
    if problem_type in _OUTPUTS_BY_PROBLEM_TYPE:
        return StatedOutput(_OUTPUTS_BY_PROBLEM_TYPE[problem_type], -1)
    if label_count is None:
        return StatedOutput()
    return StatedOutput("values" if label_count == 1 else "logits", -1, is_default=True)
