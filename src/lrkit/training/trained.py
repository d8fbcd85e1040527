"""Opening a finished run as a predictor."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lrkit.errors import InputError
from lrkit.models import registry
from lrkit.runs import DatasetInfo, RunDirectory
from lrkit.snapshots import Ensemble
from lrkit.training.outputs import OutputSpec
from lrkit.training.raw_inputs import convert_raw_inputs
from lrkit.training.scaling import Scaling
from lrkit.training.stored_weights import build_stored_ensemble, select_steps, validate_weights

_PREDICTION_BATCH_SIZE = 500


@dataclass(frozen=True)
class Trained:
    """A run's snapshot `ensemble`, with the scaling and the class names of its training data.

    Inputs are raw, as in the dataset's files: an array of examples, images or their paths, or for
    a table a file or a dictionary of columns. For a user's task, they are passed on unchanged.

    Attributes:
        ensemble: The snapshots as one module, which takes scaled inputs.
        facts: The description of the training data in the run's record.
        scaling: The input normalization of a built-in model.
        outputs: Whether the model returns logits, probabilities or values.
        steps: The step of each member's weights.
    """

    ensemble: Ensemble
    facts: DatasetInfo
    scaling: Scaling | None
    outputs: OutputSpec
    steps: list[int]

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the probabilities. A user's task has none."""
        return list(self.facts.get("classes", []))

    def probabilities(self, inputs: Any) -> NDArray[Any]:
        """Compute the class probabilities, as the mean over the ensemble's members.

        Args:
            inputs: A batch of raw examples.

        Returns:
            The probability of every class or, for binary logits, that of the positive class.

        Raises:
            InputError: The run predicts values, or `inputs` does not match the model.
        """
        if self.outputs.kind == "values":
            raise InputError(
                "`probabilities` requires a classifier, not a regression run. Call `predict`."
            )
        return self.outputs.compute_probabilities(self._compute_outputs(inputs)).numpy()

    def predict(self, inputs: Any) -> list[Any]:
        """Predict the most probable class, or the value, of every example.

        Args:
            inputs: A batch of raw examples.

        Returns:
            Class names for a built-in model. Class indices or values for a user's task.

        Raises:
            InputError: `inputs` does not match the model.
        """
        predictions = self._compute_outputs(inputs)
        if self.outputs.kind != "values":
            predictions = self.outputs.predict_classes(predictions)
        if self.classes:
            return list(np.array(self.classes)[predictions.numpy()].tolist())
        return predictions.tolist()

    def _compute_outputs(self, inputs: Any) -> Tensor:
        if self.scaling is not None:
            raw_batches = convert_raw_inputs(inputs, self.facts).split(_PREDICTION_BATCH_SIZE)
            batches = [self.scaling(batch) for batch in raw_batches]
        elif isinstance(inputs, np.ndarray):
            model_dtype = next(self.ensemble.parameters()).dtype
            batches = [
                torch.tensor(inputs, dtype=model_dtype if inputs.dtype.kind == "f" else None)
            ]
        else:
            batches = [inputs]
        outputs: Tensor = self.ensemble.predict(batches)
        return outputs


def load(
    folder: str | Path,
    last: int | None = None,
    model: nn.Module | None = None,
    *,
    weights: str | None = None,
) -> Trained:
    """Open a run for prediction. This requires no training data, and runs no code from the run.

    The default is the ensemble of the last snapshots. For a run that ends inside a cycle, it is the
    final weights.

    Args:
        folder: The run directory.
        last: The number of snapshots, for an ensemble of the last completed cycles.
        model: For a run of a user's task, that task's model, with any weights.
        weights: "final" for the weights after the last step, or "ensemble" for the snapshots of
            up to three completed cycles.

    Returns:
        The ensemble, with the input scaling and the class names.

    Raises:
        InputError: The run is corrupt, has too few snapshots, or requires `model`.
    """
    validate_weights(weights, ("final", "ensemble"))
    directory = RunDirectory(folder)
    record = directory.read_record()
    dataset_info = record["data"]
    steps = select_steps(directory, record, last, weights)
    model_name = record["settings"]["model"]
    directory.verify_file(directory.scaling_path, record)
    scaling = Scaling.from_file(directory.scaling_path) if model_name else None
    if model is None:
        if not model_name:
            raise InputError(f"{folder} was trained on a user's task. Pass its model as `model`.")
        model = _build_untrained_model(model_name, dataset_info)
    output_spec = OutputSpec.from_record(dataset_info, model)
    ensemble = build_stored_ensemble(model, directory, record, steps, output_spec)
    return Trained(ensemble, dataset_info, scaling, output_spec, steps)


def _build_untrained_model(model_name: str, dataset_info: DatasetInfo) -> nn.Module:
    """Build a built-in model, without advancing the caller's random generator."""
    preset = registry.get_preset(model_name)
    with torch.random.fork_rng([]):
        return preset.build(tuple(dataset_info["shape"]), len(dataset_info["classes"]))
