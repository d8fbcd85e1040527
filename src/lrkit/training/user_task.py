"""Importing a user's task, and checking it before anything is written."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields
from importlib import import_module
from numbers import Integral
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from lrkit.errors import InputError, suggest_choice
from lrkit.torch.model_utils import (
    accepts_labels,
    call_model_on_labeled_batch,
    evaluation_mode,
    extract_loss,
    extract_prediction,
    move_to_device,
)
from lrkit.training.loaders import get_loader_length
from lrkit.training.output_inference import infer_output_spec
from lrkit.training.task import Task, compute_cross_entropy

_REQUIRED_KEYS = ("model", "train", "test")
_RETURN_VALUE_HINT = (
    "Return lrkit.training.Task(model, train, test), or a dictionary with those keys."
)


def import_task(name: str) -> Task:
    """Import and call a user's task function.

    This runs the user's code, so `name` must come from the user and never from a stored record.

    Args:
        name: "module:function" or "file.py:function".

    Raises:
        InputError: The function cannot be imported or called, or returns an invalid task.
    """
    module_name, _, function_name = name.rpartition(":")
    if not module_name:
        raise InputError(f"`task={name}` must be module:function, such as my_task:build_task.")
    try:
        namespace = vars(_import_user_module(module_name))
    except (ImportError, SyntaxError) as error:
        raise InputError(f"`task={name}` cannot be imported: {error}") from error
    functions = {key: value for key, value in namespace.items() if callable(value)}
    if function_name not in functions:
        suggestion = suggest_choice(function_name, functions)
        raise InputError(f"{module_name} has no function {function_name!r}. {suggestion}")
    if _has_required_parameters(functions[function_name]):
        raise InputError(f"{name} is called with no arguments, so its parameters require defaults.")
    return validate_task(name, functions[function_name]())


def validate_task(name: str, candidate: object) -> Task:
    """Check the types of a task's fields, without running its model or loaders.

    Args:
        name: The origin of the task, for error messages.
        candidate: A `Task`, or a mapping of its fields.

    Raises:
        InputError: A field is missing, unknown or invalid.
    """
    task = _convert_mapping(name, candidate) if isinstance(candidate, Mapping) else candidate
    if not isinstance(task, Task):
        raise InputError(f"{name} returned a {type(task).__name__}. {_RETURN_VALUE_HINT}")
    if not _is_trainable_module(task.model):
        raise InputError(
            f"{name}: model is a {type(task.model).__name__}, not a module with trainable "
            "parameters."
        )
    _check_loader(name, "train", task.train)
    _check_loader(name, "test", task.test)
    for field_name, function in [("loss", task.loss), ("metric", task.metric)]:
        if function is not None and not callable(function):
            raise InputError(
                f"{name}: `{field_name}` must be a function of the outputs and the targets, got "
                f"{type(function).__name__}."
            )
    if not isinstance(task.steps_per_epoch, Integral | None):
        raise InputError(
            f"{name}: `steps_per_epoch` must be an integer, got {task.steps_per_epoch!r:.60}."
        )
    if not (task.steps_per_epoch or get_loader_length(task.train)):
        raise InputError(f"{name}: the train loader has no length, so set `steps_per_epoch`.")
    return task


def run_sanity_check(task: Task, device: torch.device) -> None:
    """Evaluate one batch of both loaders, and set the fields of `task` that are inferred from it.

    Args:
        task: A validated task whose model is on `device`.
        device: The device of the run.

    Raises:
        InputError: A loader is empty, or the model, the loss or the metric fails on its batch.
    """
    _evaluate_first_batch(task, "train", task.train, device)
    loss = _evaluate_first_batch(task, "test", task.test, device)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise InputError(
            f"The task's `loss` must return a one-element mean tensor, got {loss!r:.60}."
        )


def _import_user_module(module_name: str) -> ModuleType:
    """Import a module from the working directory, or from the path of a .py file."""
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    path = Path(module_name)
    if path.suffix == ".py" and path.is_file():
        sys.path.insert(0, str(path.absolute().parent))
        return import_module(path.stem)
    return import_module(module_name)


def _has_required_parameters(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    return False


def _convert_mapping(name: str, mapping: Mapping[Any, Any]) -> Task:
    """Build a `Task` from its fields. The loaders may also be "train_loader" and "test_loader"."""
    valid_keys = [field.name for field in fields(Task) if not field.kw_only]
    arguments = {str(key).removesuffix("_loader"): value for key, value in mapping.items()}
    for key in arguments:
        if key not in valid_keys:
            raise InputError(f"{name} returned the key {key!r}. {suggest_choice(key, valid_keys)}")
    for key in _REQUIRED_KEYS:
        if key not in arguments:
            raise InputError(f"{name} returned no {key!r}. {_RETURN_VALUE_HINT}")
    return Task(**arguments)


def _is_trainable_module(model: object) -> bool:
    return isinstance(model, nn.Module) and any(
        parameter.requires_grad for parameter in model.parameters()
    )


def _check_loader(name: str, split_name: str, loader: object) -> None:
    if not isinstance(loader, Iterable) or isinstance(loader, Iterator | Tensor | str):
        raise InputError(
            f"{name}: {split_name} is a {type(loader).__name__}. It must yield batches every time "
            "it is iterated, as a DataLoader does."
        )
    if get_loader_length(loader) == 0:
        raise InputError(f"{name}: the {split_name} loader is empty.")


def _evaluate_first_batch(
    task: Task, split_name: str, loader: Iterable[Any], device: torch.device
) -> Tensor:
    """Return the loss of the loader's first batch."""
    batch = move_to_device(next(iter(loader), None), device)
    if batch is None:
        raise InputError(f"The task's {split_name} loader is empty.")
    try:
        with torch.no_grad(), evaluation_mode(task.model):
            _infer_label_handling(task, batch)
            outputs, targets = task.forward(task.model, batch)
            if split_name == "train":
                task.outputs = infer_output_spec(task, batch, outputs, targets)
            loss = task.compute_loss(outputs, targets)
            if task.metric:
                torch.as_tensor(task.metric(outputs, targets))
    except InputError:
        raise
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise InputError(
            f"The task's model, loss or metric fails on its first {split_name} batch: {error}"
        ) from error
    return loss


def _infer_label_handling(task: Task, batch: Any) -> None:
    """Set `passes_labels` and `shifts_labels` for a model in the style of Transformers.

    Such a model takes the labels as an argument. A causal one compares the logits of a token with
    the next label, which is detected from the loss that it returns.
    """
    if not (accepts_labels(task.model) and isinstance(batch, Mapping) and "labels" in batch):
        return
    task.passes_labels = True
    model_output, labels = call_model_on_labeled_batch(task.model, batch, passes_labels=True)
    logits = extract_prediction(model_output)
    model_loss = extract_loss(model_output)
    has_token_labels = logits.ndim == 3 and logits.shape[:2] == labels.shape
    if task.loss is None and model_loss is not None and has_token_labels:
        unshifted_loss = compute_cross_entropy(logits, labels)
        shifted_loss = compute_cross_entropy(logits[:, :-1], labels[:, 1:])
        task.shifts_labels = bool(abs(model_loss - shifted_loss) < abs(model_loss - unshifted_loss))
