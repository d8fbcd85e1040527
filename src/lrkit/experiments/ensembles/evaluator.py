"""Test metrics of models and ensembles, from outputs that are computed once per model."""

from collections.abc import Sequence
from itertools import combinations
from statistics import fmean

import torch
from torch import Tensor, nn

from lrkit.errors import InputError
from lrkit.experiments.results import GridCell, ModelMetrics
from lrkit.snapshots.ensemble import combine_outputs
from lrkit.training import evaluation
from lrkit.training.outputs import Predictions
from lrkit.training.setup import TrainingSetup

CALIBRATION_BIN_COUNT = 15

#: A model's output for each test batch, on the CPU.
type TestOutputs = list[Tensor]


class EnsembleEvaluator:
    """Evaluates outputs against the test targets, which the first `compute_outputs` call records.

    Args:
        setup: The task, whose test loader must have a fixed order.
    """

    def __init__(self, setup: TrainingSetup) -> None:
        self._setup = setup
        self._output_format = setup.task.outputs
        self._is_classifier = self._output_format.kind != "values"
        self._targets: list[Tensor] = []

    def compute_outputs(self, model: nn.Module) -> TestOutputs:
        """Run `model` on the test set.

        Raises:
            InputError: The test loader yields other targets than it did for an earlier model.
        """
        outputs = []
        targets = []
        for batch_outputs, batch_targets in evaluation.predict_test_batches(self._setup, model):
            outputs.append(batch_outputs.cpu())
            targets.append(batch_targets.cpu())
        if self._targets and not _are_batches_equal(self._targets, targets):
            raise InputError(
                "The test loader yields different targets in each pass. Use a fixed order."
            )
        self._targets = targets
        return outputs

    def combine_members(self, member_outputs: Sequence[TestOutputs]) -> TestOutputs:
        """Return the outputs of the ensemble of `member_outputs`."""
        return [
            combine_outputs(batch_outputs, self._output_format.output, self._output_format.axis)
            for batch_outputs in zip(*member_outputs, strict=True)
        ]

    def compute_metrics(self, outputs: TestOutputs) -> ModelMetrics:
        """Return the error, the loss and, for a classifier, the calibration error."""
        error, loss = self._compute_error_and_loss(outputs)
        calibration_error = None
        if self._is_classifier and loss is not None:
            calibration_error = self._compute_calibration_error(outputs)
        return {"test_error": error, "log_loss": loss, "calibration_error": calibration_error}

    def compute_grid(self, outputs_by_run: Sequence[Sequence[TestOutputs]]) -> list[GridCell]:
        """Return the metrics for every number of runs and of last snapshots per run."""
        max_snapshot_count = min(len(run_outputs) for run_outputs in outputs_by_run)
        return [
            self._compute_grid_cell(outputs_by_run, run_count, snapshot_count)
            for run_count in range(1, len(outputs_by_run) + 1)
            for snapshot_count in range(1, max_snapshot_count + 1)
        ]

    def compute_disagreement(self, member_outputs: Sequence[TestOutputs]) -> float | None:
        """Return the percentage of examples on which two members differ, averaged over pairs."""
        if not self._is_classifier or len(member_outputs) < 2:
            return None
        predicted_classes = [
            self._decode_predictions(outputs).predicted_classes for outputs in member_outputs
        ]
        pairs = combinations(predicted_classes, 2)
        return 100 * fmean(
            float((first_classes != second_classes).double().mean())
            for first_classes, second_classes in pairs
        )

    def _compute_grid_cell(
        self, outputs_by_run: Sequence[Sequence[TestOutputs]], run_count: int, snapshot_count: int
    ) -> GridCell:
        """Average the metrics over as many disjoint groups of `run_count` runs as there are."""
        group_metrics = []
        for start in range(0, len(outputs_by_run) - run_count + 1, run_count):
            member_outputs = [
                outputs
                for run_outputs in outputs_by_run[start : start + run_count]
                for outputs in run_outputs[-snapshot_count:]
            ]
            group_metrics.append(self._compute_error_and_loss(self.combine_members(member_outputs)))
        return {
            "runs": run_count,
            "last": snapshot_count,
            "test_error": _compute_optional_mean([metrics.error for metrics in group_metrics]),
            "log_loss": _compute_optional_mean([metrics.loss for metrics in group_metrics]),
        }

    def _compute_error_and_loss(self, outputs: TestOutputs) -> evaluation.Metrics:
        return evaluation.compute_metrics(self._setup, zip(outputs, self._targets, strict=True))

    def _decode_predictions(self, outputs: TestOutputs) -> Predictions:
        """Return the predictions of all test batches, concatenated."""
        batch_predictions = map(self._output_format.decode_predictions, outputs, self._targets)
        return Predictions(*(torch.cat(field) for field in zip(*batch_predictions, strict=True)))

    def _compute_calibration_error(self, outputs: TestOutputs) -> float:
        """Return the mean of |confidence − accuracy| over confidence bins, in percentage points."""
        predictions = self._decode_predictions(outputs)
        is_correct = predictions.predicted_classes == predictions.true_classes
        confidences = predictions.confidences.double()
        bin_indices = (confidences * CALIBRATION_BIN_COUNT).long()
        bin_indices = bin_indices.clamp(max=CALIBRATION_BIN_COUNT - 1)
        overconfidence_by_bin = bin_indices.bincount(confidences - is_correct.double())
        return 100 * float(overconfidence_by_bin.abs().sum()) / len(is_correct)


def _are_batches_equal(expected_batches: list[Tensor], actual_batches: list[Tensor]) -> bool:
    return len(expected_batches) == len(actual_batches) and all(
        map(torch.equal, expected_batches, actual_batches)
    )


def _compute_optional_mean(values: list[float | None]) -> float | None:
    """Return the mean, or None if any value is None."""
    finite_values = [value for value in values if value is not None]
    return fmean(finite_values) if len(finite_values) == len(values) else None
