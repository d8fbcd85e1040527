"""A task: a model, its batches, a loss and a metric."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from lrkit.errors import InputError
from lrkit.torch.model_utils import (
    call_model_on_labeled_batch,
    extract_prediction,
    widen_to_float32,
)
from lrkit.training.outputs import IGNORE_INDEX, OutputSpec


@dataclass
class Task:
    """The return value of the function that `Settings.task` names.

    That function is called with no arguments, after seeding.

    Attributes:
        model: A module that returns logits or values, or an object that exposes them as `logits`.
        train: A data loader, or any other iterable that can be iterated repeatedly. A batch is
            `(inputs…, targets)`, or a dictionary of the model's arguments and "labels".
        test: The same, for evaluation.
        loss: `loss(outputs, targets)`, as a mean over the batch. By default, cross-entropy.
        metric: `metric(outputs, targets)`, as a mean over the batch. It is reported as
            `test_error`. By default, the percentage of misclassified labels or, for regression,
            the loss.
        optimizer: An optimizer of the model, or a function `optimizer(model)` that builds one. It
            replaces `Settings.optimizer`.
        steps_per_epoch: Required if `train` has no length. It is then read as one stream.
        schedule: The default of `Settings.schedule`.
        epochs: The default of `Settings.epochs`.
        output: What the model returns: "logits", "binary_logits", "probabilities" or "values".
            It is required only if neither the model nor `loss` determines it.
        dim: The class axis, if neither the shapes, `loss` nor the model determine it.
    """

    model: nn.Module
    train: Any
    test: Any
    loss: Callable[[Tensor, Tensor], Tensor] | None = None
    metric: Callable[[Tensor, Tensor], Tensor | float] | None = None
    optimizer: Any = None
    steps_per_epoch: int | None = None
    schedule: Any = None
    epochs: float = 10
    output: str | None = None
    dim: int | None = None
    # `run_sanity_check` infers these from the first batch. They are arguments only so that
    # `dataclasses.replace` keeps them.
    outputs: OutputSpec = field(default=OutputSpec(), kw_only=True, repr=False)
    passes_labels: bool = field(default=False, kw_only=True, repr=False)
    shifts_labels: bool = field(default=False, kw_only=True, repr=False)

    def forward(self, model: Callable[..., Any], batch: Any) -> tuple[Tensor, Tensor]:
        """Call `model` on a batch of this task.

        Args:
            model: The task's model, a wrapper of it, or an ensemble of its snapshots.
            batch: A batch of `train` or `test`, on the model's device.

        Returns:
            The outputs, in float32 or wider, and the targets.
        """
        model_output, targets = call_model_on_labeled_batch(model, batch, self.passes_labels)
        outputs = widen_to_float32(extract_prediction(model_output))
        if self.shifts_labels:
            targets = F.pad(targets[:, 1:], (0, 1), value=IGNORE_INDEX)
        return outputs, targets

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the task's `loss`, or else the cross-entropy."""
        if self.loss is None:
            return compute_cross_entropy(outputs, targets, class_axis=self.outputs.axis)
        return self.loss(outputs, targets)

    def build_optimizer(self) -> Optimizer:
        """Return `optimizer`, or its result if it is a function.

        Raises:
            InputError: The value is not an optimizer.
        """
        optimizer = self.optimizer(self.model) if callable(self.optimizer) else self.optimizer
        if not isinstance(optimizer, Optimizer):
            raise InputError(
                f"Task.optimizer must be an Optimizer, got {type(optimizer).__name__}."
            )
        return optimizer


def compute_cross_entropy(
    logits: Tensor, targets: Tensor, label_smoothing: float = 0.0, class_axis: int = -1
) -> Tensor:
    """Return the mean cross-entropy of `logits` against class indices or soft labels."""
    has_soft_labels = targets.is_floating_point()
    if logits.ndim > 2 and class_axis != 1:
        logits = logits.movedim(class_axis, -1).flatten(0, -2)
        targets = targets.movedim(class_axis, -1) if has_soft_labels else targets
        targets = targets.flatten(0, -2 if has_soft_labels else -1)
    targets = targets if has_soft_labels else targets.long()
    return F.cross_entropy(logits, targets, label_smoothing=label_smoothing)
