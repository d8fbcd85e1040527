"""Calling any model on any loader's batch, and extracting tensors from what it returns."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from lrkit.errors import InputError

#: The keys under which a dictionary batch may store its targets, in order of precedence.
_TARGET_KEYS = ("labels", "label", "targets", "target", "y")
_FLOAT32_BYTES = 4


def call_model(model: nn.Module, batch: Any) -> Any:
    """Call `model` on the parts of `batch` that its signature accepts.

    Args:
        model: A module with at least one parameter or buffer. The batch is moved to its device.
        batch: A tensor, a tuple of inputs or a dictionary of arguments, with or without targets.

    Returns:
        The model's output.

    Raises:
        InputError: The batch is a dictionary whose keys do not fit the model's parameters.
    """
    device = next(chain(model.parameters(), model.buffers())).device
    batch = move_to_device(batch, device)
    if isinstance(batch, Mapping):
        return _call_model_on_mapping(model, batch)
    if not isinstance(batch, tuple | list):
        return model(batch)
    if isinstance(batch[0], Mapping):
        return _call_model_on_mapping(model, batch[0])
    input_count = max(_count_required_arguments(model), 1)
    if input_count > 1 and isinstance(batch[0], tuple | list):
        return model(*batch[0])
    return model(*batch[:input_count])


def call_model_on_labeled_batch(
    model: Callable[..., Any], batch: Any, passes_labels: bool = False
) -> tuple[Any, Any]:
    """Separate the targets from `batch`, and call `model` on the remaining inputs.

    Unlike `call_model`, this neither inspects the model nor moves the batch, so it accepts any
    wrapper and is cheap enough for a training step.

    Args:
        model: A module, or any other callable.
        batch: `(inputs…, targets)`, or a dictionary of the model's arguments and the targets.
        passes_labels: Whether the model also receives the targets of a dictionary.

    Returns:
        The model's output and the targets.

    Raises:
        InputError: The batch has no targets.
    """
    if isinstance(batch, tuple | list) and len(batch) > 1:
        *inputs, targets = batch
        output = model(**inputs[0]) if isinstance(inputs[0], Mapping) else model(*inputs)
        return output, targets
    if isinstance(batch, Mapping):
        target_key = next((key for key in _TARGET_KEYS if key in batch), None)
        if target_key:
            arguments = {key: batch[key] for key in batch if passes_labels or key != target_key}
            return model(**arguments), batch[target_key]
    raise InputError(
        f"The loader yields a {type(batch).__name__} with no targets. Yield (inputs, targets), or "
        'a dictionary of the model\'s arguments and "labels".'
    )


def call_model_on_whole_batch(model: Callable[..., Any], batch: Any) -> tuple[Any, Any]:
    """Call `model` on all parts of `batch`, as a model that computes its losses requires.

    Returns:
        The model's output, and the targets or, if the batch has none, None.
    """
    if isinstance(batch, Mapping):
        return model(**batch), next((batch[key] for key in _TARGET_KEYS if key in batch), None)
    if isinstance(batch, tuple | list):
        return model(*batch), batch[-1] if len(batch) > 1 else None
    return model(batch), None


def accepts_labels(model: nn.Module) -> bool:
    """Return whether `model` has a parameter `labels`, as the models of Transformers do."""
    return "labels" in inspect.signature(get_base_model(model).forward).parameters


def extract_prediction(output: Any) -> Tensor:
    """Return the logits or values in a model's output.

    Args:
        output: A tensor, a tuple, or a dictionary or object that has `logits`.

    Raises:
        InputError: The output contains no such tensor.
    """
    prediction = get_output_field(output, "logits")
    if isinstance(prediction, tuple | list):  # Transformers puts the scalar loss first
        tensors = (
            element for element in prediction if isinstance(element, Tensor) and element.ndim
        )
        prediction = next(tensors, None)
    if not isinstance(prediction, Tensor):
        raise InputError(
            f"The model returned a {type(output).__name__} with no logits. Return a tensor, or "
            'an object that contains one as "logits".'
        )
    return prediction


def extract_loss(output: Any) -> Tensor | None:
    """Return the one-element tensor that is a model's output or its `loss`, or else None."""
    loss = get_output_field(output, "loss")
    return loss if isinstance(loss, Tensor) and loss.numel() == 1 else None


def get_output_field(output: Any, name: str) -> Any:
    """Return the item or attribute `name`. An object without that attribute is returned itself."""
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, output)


def widen_to_float32(tensor: Tensor) -> Tensor:
    """Return `tensor` in float32 if its dtype is narrower, and otherwise unchanged."""
    return tensor.float() if tensor.itemsize < _FLOAT32_BYTES else tensor


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode inside the block, and then restore the mode of every submodule."""
    training_modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, is_training in training_modes.items():
            module.training = is_training


def move_to_device(batch: Any, device: Any) -> Any:
    """Return a nested batch with its tensors on `device`. Tuples become lists."""
    if isinstance(batch, Mapping):
        return {key: move_to_device(value, device) for key, value in batch.items()}
    if isinstance(batch, tuple | list):
        return [move_to_device(value, device) for value in batch]
    return batch.to(device, non_blocking=True) if isinstance(batch, Tensor) else batch


def is_deepspeed_engine(model: nn.Module) -> bool:
    """Return whether `model` is the result of `deepspeed.initialize`, without importing that."""
    engine_module = sys.modules.get("deepspeed.runtime.engine")
    return engine_module is not None and isinstance(model, engine_module.DeepSpeedEngine)


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return the module inside any compiled, data-parallel or DeepSpeed wrappers.

    Raises:
        InputError: `model` is not a module.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"`model` is a {type(model).__name__}, not a torch.nn.Module.")
    if isinstance(model, DistributedDataParallel | DataParallel) or is_deepspeed_engine(model):
        return unwrap_model(model.get_submodule("module"))
    uncompiled_model = model._modules.get("_orig_mod")
    return model if uncompiled_model is None else unwrap_model(uncompiled_model)


def get_base_model(model: nn.Module) -> nn.Module:
    """Return the module whose `forward` defines the arguments and the output, also under PEFT."""
    model = unwrap_model(model)
    get_peft_base_model = getattr(type(model), "get_base_model", None)
    return get_peft_base_model(model) if get_peft_base_model else model


def _call_model_on_mapping(model: nn.Module, batch: Mapping[str, Any]) -> Any:
    parameters = inspect.signature(model.forward).parameters
    accepts_any_keyword = any(
        parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
    )
    arguments = {key: batch[key] for key in batch if accepts_any_keyword or key in parameters}
    if arguments:
        return model(**arguments)
    if len(parameters) > 1:
        raise InputError(
            f"The batch has the keys {list(batch)}, but the model takes {list(parameters)}. "
            "Yield its inputs under those names, or as a tuple."
        )
    try:  # a model with one parameter may take the whole dictionary
        return model(batch)
    except (TypeError, AttributeError) as error:
        raise InputError(
            f"The batch is a dictionary of {list(batch)}, but the model takes "
            f"{list(parameters)}. Yield its input alone, or first in a tuple."
        ) from error


def _count_required_arguments(model: nn.Module) -> int:
    """Count the positional parameters of `model.forward` that have no default."""
    return sum(
        parameter.default is parameter.empty
        and parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        for parameter in inspect.signature(model.forward).parameters.values()
    )
