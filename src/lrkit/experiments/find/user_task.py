"""The task of `find`, which adapts to how the caller's model and loss are called."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple, override

import torch
from torch import Tensor

from lrkit.errors import InputError
from lrkit.torch.model_utils import (
    accepts_labels,
    call_model_on_labeled_batch,
    call_model_on_whole_batch,
    extract_loss,
    extract_prediction,
    widen_to_float32,
)
from lrkit.training.output_inference import infer_output_spec
from lrkit.training.task import Task, compute_cross_entropy

#: What a model or a loss raises when it is called with arguments that it does not expect.
_CALL_ERRORS = (TypeError, AttributeError, LookupError, ValueError, RuntimeError, AssertionError)
_LOSS_REQUIRED_MESSAGE = "The default cross-entropy does not apply, so pass `loss`."


class _Convention(NamedTuple):
    """How the model is called on a batch, and which part of its output the loss receives."""

    call_model: Callable[[Any, Any], tuple[Any, Any]]
    select_outputs: Callable[[Any], Any]
    compute_loss: Callable[[Any, Any], Any]


@dataclass
class _ConventionCache:
    """Shared by the copies of a task, so that only the first step of a search infers it."""

    convention: _Convention | None = None


@dataclass
class FindTask(Task):
    """A `Task` whose first `forward` determines how to call the model and the loss.

    Attributes:
        user_loss: The caller's `loss`. The field `loss` is replaced by each trial.
    """

    user_loss: Callable[[Any, Any], Any] | None = field(default=None, kw_only=True)
    cache: _ConventionCache = field(default_factory=_ConventionCache, kw_only=True, repr=False)

    @override
    def forward(self, model: Callable[..., Any], batch: Any) -> tuple[Any, Any]:
        convention = self.cache.convention
        if convention is None:
            self.cache.convention, outputs, targets = self._infer_convention(model, batch)
            return outputs, targets
        model_output, targets = convention.call_model(model, batch)
        return _widen_tensor(convention.select_outputs(model_output)), targets

    @override
    def compute_loss(self, outputs: Any, targets: Any) -> Any:
        assert self.cache.convention is not None
        return (self.loss or self.cache.convention.compute_loss)(outputs, targets)

    def _infer_convention(self, model: Any, batch: Any) -> tuple[_Convention, Any, Any]:
        """Return the convention, and the outputs and the targets of `batch` under it."""
        if self.user_loss is not None:
            return _find_working_convention(model, batch, self.user_loss)
        if accepts_labels(self.model):
            convention = _Convention(_call_model_with_labels, _select_loss, _return_outputs)
            model_output, targets = convention.call_model(model, batch)
            return convention, _select_loss(model_output), targets
        return _infer_cross_entropy_convention(Task(self.model, self.train, self.test), batch)


def _find_working_convention(
    model: Any, batch: Any, loss: Callable[[Any, Any], Any]
) -> tuple[_Convention, Any, Any]:
    """Return the first convention under which `loss` returns a tensor.

    The whole output comes before its logits, because a loss for tuples also runs on a tensor,
    where `outputs[0]` is the first example, whereas a loss for tensors fails on a tuple.
    """
    errors: list[Exception] = []
    for call_model, select_outputs in product(
        (call_model_on_labeled_batch, call_model_on_whole_batch), (_keep_output, extract_prediction)
    ):
        try:
            model_output, targets = call_model(model, batch)
            outputs = _widen_tensor(select_outputs(model_output))
            loss_value = loss(outputs, targets)
        except torch.OutOfMemoryError:
            raise
        except _CALL_ERRORS as error:
            errors.append(error)
            continue
        if isinstance(loss_value, Tensor):
            return _Convention(call_model, select_outputs, loss), outputs, targets
        errors.append(TypeError(f"`loss` must return a scalar tensor, got {loss_value!r:.60}."))
    messages = dict.fromkeys(f"\n- {type(error).__name__}: {error}" for error in errors)
    raise InputError(
        "The model or `loss` fails on the first batch, with and without the targets as an "
        f"argument of the model:{''.join(messages)}"
    ) from errors[0]


def _infer_cross_entropy_convention(task: Task, batch: Any) -> tuple[_Convention, Tensor, Tensor]:
    """Check that the model is a classifier, and return the convention of its cross-entropy."""
    try:
        outputs, targets = task.forward(task.model, batch)
    except (InputError, TypeError) as error:
        raise InputError(f"{_LOSS_REQUIRED_MESSAGE} {error}") from error
    spec = infer_output_spec(task, batch, outputs, targets)

    def compute_loss(logits: Tensor, labels: Tensor) -> Tensor:
        try:
            return compute_cross_entropy(logits, labels, class_axis=spec.axis)
        except IndexError as error:  # the first batch had no such target
            raise InputError(f"{_LOSS_REQUIRED_MESSAGE} {error}") from error

    convention = _Convention(call_model_on_labeled_batch, extract_prediction, compute_loss)
    return convention, outputs, targets


def _call_model_with_labels(model: Any, batch: Any) -> tuple[Any, None]:
    """Let the model compute its loss, as the label shift is internal to it."""
    if not isinstance(batch, Mapping):
        raise InputError(
            "The model takes labels, so `loader` must yield dictionaries, got "
            f"{type(batch).__name__}. Otherwise pass `loss`."
        )
    return model(**batch), None


def _select_loss(model_output: Any) -> Tensor:
    loss = extract_loss(model_output)
    if loss is None:
        raise InputError("The model takes labels but returns no scalar loss. Pass `loss`.")
    return loss


def _keep_output(model_output: Any) -> Any:
    return model_output


def _return_outputs(outputs: Any, targets: Any) -> Any:
    return outputs


def _widen_tensor(outputs: Any) -> Any:
    return widen_to_float32(outputs) if isinstance(outputs, Tensor) else outputs
