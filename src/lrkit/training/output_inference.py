"""Determining from one batch what a user's model returns, and whether cross-entropy is its loss."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lrkit.errors import InputError
from lrkit.snapshots.class_axis import find_logit_layout
from lrkit.snapshots.outputs import Output, resolve_output, select_class_axis
from lrkit.snapshots.stated_outputs import read_model_output
from lrkit.training.outputs import IGNORE_INDEX, OutputSpec
from lrkit.training.task import Task

#: What a loss takes its input for, by the name of the first of these functions that it calls.
_OUTPUTS_BY_FUNCTION: dict[str, Output] = {
    **dict.fromkeys(["cross_entropy", "nll_loss", "kl_div", "multi_margin_loss"], "logits"),
    **dict.fromkeys(["softmax", "log_softmax", "logsumexp"], "logits"),
    **dict.fromkeys(
        ["binary_cross_entropy_with_logits", "sigmoid", "log_sigmoid"], "binary_logits"
    ),
    "multilabel_soft_margin_loss": "binary_logits",
    "binary_cross_entropy": "probabilities",
    **dict.fromkeys(["mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"], "values"),
    **dict.fromkeys(["poisson_nll_loss", "gaussian_nll_loss"], "values"),
}
#: Probabilities sum to 1 within this tolerance, also after rounding to float16.
_SUM_TOLERANCE = 1e-3
#: The same for bfloat16 outputs, and for soft labels, which may have been rounded to two decimals.
_COARSE_SUM_TOLERANCE = 0.01
#: A loss that changes by less than this fraction has changed only by rounding.
_LOSS_TOLERANCE = 1e-4


def infer_output_spec(task: Task, batch: Any, outputs: Tensor, targets: Any) -> OutputSpec:
    """Determine the kind and the class axis of a task's outputs.

    The evidence is, in this order: the task's `output` and `dim`, the model's final activation or
    the normalization of its outputs, the functions that the loss calls, and the targets.

    Args:
        task: A task whose model is on the device of `batch`.
        batch: One batch, on which the model is called again if the class axis is ambiguous.
        outputs: The model's outputs for that batch.
        targets: Its targets.

    Raises:
        InputError: The task requires `loss`, `output` or `dim`.
    """
    if not isinstance(targets, Tensor):
        _check_has_loss(task, f"The targets are a {type(targets).__name__}, not a tensor")
        return OutputSpec("values")
    outputs = outputs.detach()
    class_axes = _list_class_axes(outputs, targets, task.dim)
    probability_axes = [axis for axis in class_axes if _is_distribution(outputs, axis)]
    output = _infer_output(task, outputs, targets, is_normalized=bool(probability_axes))
    if task.loss is None:
        class_axes = _list_cross_entropy_axes(task, output, outputs, targets, class_axes)
    if output == "probabilities" and probability_axes:
        return OutputSpec("probabilities", probability_axes[0])
    if output == "logits" and class_axes:
        return OutputSpec("classes", _select_axis(task, batch, outputs, targets, class_axes))
    return _infer_elementwise_spec(task, output, outputs, targets, has_classes=bool(class_axes))


def _infer_output(
    task: Task, outputs: Tensor, targets: Tensor, is_normalized: bool
) -> Output | None:
    stated = read_model_output(task.model)
    stated_output = None if stated.is_default else stated.output
    if task.output is not None:
        return resolve_output(task.output, stated_output)
    if task.loss is None:
        return "probabilities" if is_normalized else stated_output or "logits"
    with _FunctionRecorder() as recorder:
        task.loss(outputs, targets)
    loss_outputs = list(filter(None, map(_OUTPUTS_BY_FUNCTION.get, recorder.names)))
    loss_output = next(iter(loss_outputs), None)
    if targets.is_floating_point() and _has_regression_term(
        task.loss, loss_outputs, outputs, targets
    ):
        return "values"
    if is_normalized or stated_output == "probabilities":
        return "probabilities"
    return loss_output or stated.output


def _has_regression_term(
    loss: Callable[[Tensor, Tensor], Tensor],
    loss_outputs: list[Output],
    outputs: Tensor,
    targets: Tensor,
) -> bool:
    """Return whether a loss on floating-point targets takes some of its inputs for values.

    A loss may also call a softmax or a sigmoid, for another part of the outputs or as a gate.
    `loss_outputs` has the meaning of each known function that it calls, in order.
    """
    if not loss_outputs or loss_outputs[0] == "values":
        return bool(loss_outputs)
    labels = targets[(targets >= 0) | (targets != targets.round())].nan_to_num()  # without masks
    if ((labels == 0) | (labels == 1)).all():
        return False
    if loss_outputs[0] != "logits":
        return "values" in loss_outputs or bool(((labels < 0) | (labels > 1)).any())
    return not any(
        _is_soft_labels(targets, axis) or _is_shift_invariant(loss, outputs, targets, axis)
        for axis in _list_class_axes(outputs, targets, None)
    )


def _infer_elementwise_spec(
    task: Task, output: Output | None, outputs: Tensor, targets: Tensor, has_classes: bool
) -> OutputSpec:
    """Return the spec of outputs that are not known to be a distribution over classes."""
    has_one_target_per_output = outputs.numel() == targets.numel()
    is_binary_label = (targets == 0) | (targets == 1) | (targets == IGNORE_INDEX)
    has_binary_labels = has_one_target_per_output and bool(is_binary_label.all())
    has_integer_labels = not targets.is_floating_point() and (has_classes or has_binary_labels)
    if output == "values":
        return OutputSpec("values")
    if output == "probabilities" and has_classes and not has_one_target_per_output:
        return OutputSpec("probabilities", _list_class_axes(outputs, targets, task.dim)[0])
    if output == "probabilities" and has_binary_labels:
        return OutputSpec("binary_probabilities")
    if output in ("logits", "binary_logits") and has_one_target_per_output:
        return OutputSpec("binary")
    if has_integer_labels:
        raise InputError(
            f"The model and the loss do not determine whether outputs of shape "
            f"{tuple(outputs.shape)} predict the {targets.dtype} targets as classes or as numbers. "
            'Set the task\'s `output` to "logits", "binary_logits", "probabilities" or "values".'
        )
    return OutputSpec("values")  # the mean of the members, and the loss, suit any output


def _list_class_axes(outputs: Tensor, targets: Tensor, dim: int | None) -> list[int]:
    """Return the axes that the shape of class indices or of soft labels allows for the classes."""
    if outputs.ndim < 2:
        return []
    axes = [-1] if outputs.ndim == 2 else [-1, 1]
    if dim is not None:
        axes = [select_class_axis(outputs.shape, dim)]
    axes = [axis for axis in axes if outputs.shape[axis] > 1]
    if targets.shape == outputs.shape:
        soft_label_axes = [axis for axis in axes if _is_soft_labels(targets, axis)]
        return soft_label_axes or (axes if targets.is_floating_point() else [])
    exact_axes = [axis for axis in axes if outputs.select(axis, 0).shape == targets.shape]
    reshaped_axes = [axis for axis in axes if outputs.select(axis, 0).numel() == targets.numel()]
    return [] if targets.is_floating_point() else exact_axes or reshaped_axes


def _list_cross_entropy_axes(
    task: Task, output: Output | None, outputs: Tensor, targets: Tensor, class_axes: list[int]
) -> list[int]:
    """Return those of `class_axes` on which cross-entropy applies, or raise if there is none."""
    if output != "logits":
        _check_has_loss(
            task, f"The model returns {str(output).replace('_', ' ')}, not class logits"
        )
    if targets.is_floating_point():
        axes = [axis for axis in class_axes if _is_soft_labels(targets, axis)]
    else:
        labels = targets[targets.long() != IGNORE_INDEX].long()
        axes = [
            axis
            for axis in class_axes
            if outputs.select(axis, 0).shape == targets.shape
            and ((labels >= 0) & (labels < outputs.shape[axis])).all()
        ]
    if not axes:
        _check_has_loss(
            task,
            f"The {targets.dtype} targets of shape {tuple(targets.shape)} are neither class "
            f"indices nor class probabilities for outputs of shape {tuple(outputs.shape)}",
        )
    return axes


def _check_has_loss(task: Task, reason: str) -> None:
    if task.loss is None:
        raise InputError(
            f"{reason}, so the default cross-entropy does not apply. Pass `loss`, such as "
            "nn.MSELoss() for regression or nn.BCEWithLogitsLoss() for binary labels."
        )


def _select_axis(task: Task, batch: Any, outputs: Tensor, targets: Tensor, axes: list[int]) -> int:
    """Choose the class axis of logits among those that the shapes allow."""
    if len(axes) == 1:
        return axes[0]
    if task.loss is not None:
        invariant_axes = [
            axis for axis in axes if _is_shift_invariant(task.loss, outputs, targets, axis)
        ]
        if len(invariant_axes) == 1:
            return invariant_axes[0]
    dim = read_model_output(task.model).dim
    if dim is None:
        dim = find_logit_layout(task.model, lambda: task.forward(task.model, batch)[0]).dim
    return -1 if dim == outputs.ndim - 1 else select_class_axis(outputs.shape, dim)


def _is_shift_invariant(
    loss: Callable[[Tensor, Tensor], Tensor], logits: Tensor, targets: Tensor, axis: int
) -> bool:
    """Return whether `loss` ignores an offset that is constant along `axis`, as a softmax does."""
    first_logits = logits.narrow(axis, 0, 1)
    offsets = torch.arange(first_logits.numel(), device=logits.device).sin()
    shifted_logits = logits + offsets.view(first_logits.shape)
    return loss(shifted_logits, targets).allclose(loss(logits, targets), _LOSS_TOLERANCE)


def _is_distribution(outputs: Tensor, axis: int) -> bool:
    is_bfloat16 = outputs.bfloat16().to(outputs.dtype).equal(outputs)
    return _sums_to_one(outputs, axis, _COARSE_SUM_TOLERANCE if is_bfloat16 else _SUM_TOLERANCE)


def _is_soft_labels(targets: Tensor, axis: int) -> bool:
    return _sums_to_one(targets, axis, _COARSE_SUM_TOLERANCE)


def _sums_to_one(tensor: Tensor, axis: int, tolerance: float) -> bool:
    return bool((tensor >= 0).all() and ((tensor.sum(axis) - 1).abs() < tolerance).all())


class _FunctionRecorder(TorchFunctionMode):
    """Records the names of the PyTorch functions that are called inside the block."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self.names.append(getattr(func, "__name__", ""))
        return func(*args, **(kwargs or {}))
