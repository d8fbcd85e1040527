"""The error and the loss of a model on a task's test set, and when a run measures them."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lrkit.errors import InputError
from lrkit.torch.model_utils import evaluation_mode, move_to_device
from lrkit.training.loaders import seed_loader_generator
from lrkit.training.seeding import seed_global_generators
from lrkit.training.setup import TrainingSetup
from lrkit.training.task import Task, compute_cross_entropy

_METRIC_DECIMALS = 10
_MAX_FIRST_CYCLE_EVALUATIONS = 10
#: Training examples per evaluated example, which keeps evaluation a small fraction of the work.
_MIN_TRAINING_TO_EVALUATION_RATIO = 12


class Metrics(NamedTuple):
    """`error` is a percentage, or the task's metric. A value that is not finite is None."""

    error: float | None
    loss: float | None


def evaluate_model(setup: TrainingSetup, model: nn.Module) -> Metrics:
    """Return the metrics of `model` on the whole test set."""
    return compute_metrics(setup, predict_test_batches(setup, model))


def predict_test_batches(setup: TrainingSetup, model: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the outputs of `model` and the targets for every test batch.

    The random generators are seeded first, so that a shuffling loader yields the same order for
    every model.
    """
    seed_global_generators(0)
    seed_loader_generator(setup.task.test, 0)
    with evaluation_mode(model):
        for batch in setup.task.test:
            device_batch = move_to_device(batch, setup.device_config.device)
            with torch.no_grad(), setup.device_config.autocast():
                outputs, targets = setup.task.forward(model, device_batch)
            yield outputs, targets


def compute_metrics(setup: TrainingSetup, batches: Iterable[tuple[Tensor, Tensor]]) -> Metrics:
    """Average the error and the loss over all labels, or for regression over all examples.

    Args:
        setup: Its task defines the loss and the metric.
        batches: The outputs and the targets of every batch.

    Raises:
        InputError: There are no labels.
    """
    # The label smoothing of a built-in model is not part of the test loss.
    loss_function = compute_cross_entropy if setup.preset else setup.task.compute_loss
    error_sum = 0.0
    loss_sum = 0.0
    total_label_count = 0
    for outputs, targets in batches:
        loss = loss_function(outputs, targets)
        error, label_count = _compute_batch_error(setup.task, outputs, targets, loss)
        if label_count:  # the means of a batch of padding are NaN
            error_sum += float(error) * label_count
            loss_sum += float(loss) * label_count
            total_label_count += label_count
    if not total_label_count:
        raise InputError("The test loader is empty, or all of its labels are padding.")
    return Metrics(
        error=_round_metric(error_sum / total_label_count),
        loss=_round_metric(loss_sum / total_label_count),
    )


def get_metric_name(setup: TrainingSetup) -> str:
    """Return the name of the quantity in `Metrics.error`."""
    if setup.task.metric:
        name = getattr(setup.task.metric, "__name__", "<lambda>")
        return "metric" if name == "<lambda>" else str(name)
    return "loss" if setup.task.outputs.kind == "values" else "error %"


def get_evaluation_steps(setup: TrainingSetup, interval_epochs: int | None) -> list[int]:
    """Return regular step counts in the first cycle, the end of every cycle, and the run's end.

    Args:
        setup: The schedule and the data of the run.
        interval_epochs: The epochs between evaluations in the first cycle. None selects an
            interval at which evaluation is a small fraction of the run time.
    """
    first_cycle_end = min([*setup.cycle_ends, setup.steps])
    steps_per_epoch = setup.batches.steps_per_epoch
    if interval_epochs is None:
        first_cycle_epochs = first_cycle_end / steps_per_epoch
        interval_epochs = math.ceil(first_cycle_epochs / _compute_max_evaluation_count(setup))
    interval = interval_epochs * steps_per_epoch
    return sorted({*range(interval, first_cycle_end, interval), *setup.cycle_ends, setup.steps})


def _compute_max_evaluation_count(setup: TrainingSetup) -> int:
    example_counts = setup.dataset_info.get("examples")
    if example_counts is None:
        return _MAX_FIRST_CYCLE_EVALUATIONS
    trained_example_count = setup.steps * (setup.settings.batch_size or 1)
    test_set_multiple = trained_example_count / example_counts["test"]
    evaluation_count = math.ceil(test_set_multiple / _MIN_TRAINING_TO_EVALUATION_RATIO)
    return min(evaluation_count, _MAX_FIRST_CYCLE_EVALUATIONS)


def _compute_batch_error(
    task: Task, outputs: Tensor, targets: Tensor, loss: Tensor
) -> tuple[Tensor, int]:
    """Return the mean error of a batch, and the number of labels that it is the mean of."""
    if task.outputs.kind == "values":
        error = loss
        label_count = len(targets)
    else:
        predicted_classes, true_classes, _ = task.outputs.decode_predictions(outputs, targets)
        error = 100 * (predicted_classes != true_classes).cpu().double().mean()
        label_count = len(true_classes)
    if task.metric:
        error = torch.as_tensor(task.metric(outputs, targets)).cpu().double().mean()
    return error, label_count


def _round_metric(value: float) -> float | None:
    return round(value, _METRIC_DECIMALS) if math.isfinite(value) else None
