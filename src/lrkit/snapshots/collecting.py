"""The tensors and metadata of a PyTorch model's snapshot."""

import json
from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor, nn

from lrkit.checkpoints.formats.snapshot import PEFT_CONFIG_KEY, TIED_NAMES_KEY
from lrkit.checkpoints.host_tensor import HostTensor, TensorRole
from lrkit.errors import InputError
from lrkit.snapshots.writer import ModelWeights
from lrkit.torch.model_utils import unwrap_model
from lrkit.torch.sharding import gather_state_dict, is_sharded, remove_wrapper_names


def collect_weights(model: nn.Module) -> ModelWeights:
    """Return the weights of `model`, which may be wrapped, for a snapshot.

    For a sharded model, every rank must call this, and only rank 0 gets the tensors.

    Raises:
        InputError: A tensor is on the meta device, or cannot be gathered.
    """
    model = unwrap_model(model)
    is_gathered = is_sharded(model)
    state_dict = gather_state_dict(model) if is_gathered else model.state_dict(keep_vars=True)
    state = {
        remove_wrapper_names(name): value
        for name, value in state_dict.items()
        if isinstance(value, Tensor)
    }
    for name, tensor in state.items():
        if tensor.is_meta:
            raise InputError(
                f"The tensor {name} is on the meta device. Pass a `model` that contains all of its "
                "weights."
            )
    weights = _convert_state(model, state)
    if not is_gathered:
        return weights
    return replace(
        weights, tensors=(replace(tensor, is_shared=False) for tensor in weights.tensors)
    )


def _convert_state(model: nn.Module, state: Mapping[str, Tensor]) -> ModelWeights:
    """Describe the tensors of a state dict for a snapshot. A tied tensor is stored once.

    Args:
        model: The unwrapped model.
        state: Its whole tensors by canonical name. Trainable ones have `requires_grad`.
    """
    stored_tensors: dict[str, Tensor] = {}
    tied_names: dict[str, str] = {}
    names_by_view: dict[tuple[object, ...], str] = {}
    for name, tensor in state.items():
        view = (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
        if tensor.numel() and view in names_by_view:
            tied_names[name] = names_by_view[view]
        else:
            names_by_view[view] = name
            stored_tensors[name] = tensor
    roles = _assign_roles(model, stored_tensors)
    return ModelWeights(
        (HostTensor.from_array(name, value, roles[name]) for name, value in stored_tensors.items()),
        {"format": "pt", TIED_NAMES_KEY: json.dumps(tied_names), **_describe_adapters(model)},
    )


def _assign_roles(model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, TensorRole]:
    buffer_names = {
        remove_wrapper_names(name) for name, _ in model.named_buffers(remove_duplicate=False)
    }
    # No parameter of a moving average requires gradients, yet all of them change at every step.
    has_frozen_part = any(tensor.requires_grad for tensor in tensors.values())

    def get_role(name: str, tensor: Tensor) -> TensorRole:
        if name in buffer_names:
            return "buffer"
        return "frozen" if has_frozen_part and not tensor.requires_grad else "trainable"

    return {name: get_role(name, tensor) for name, tensor in tensors.items()}


def _describe_adapters(model: nn.Module) -> dict[str, str]:
    """Return the metadata entry with the PEFT configurations of `model` or of a submodule."""
    for module in model.modules():
        configs = vars(module).get("peft_config")
        if configs:
            values = {name: config.to_dict() for name, config in configs.items()}
            return {PEFT_CONFIG_KEY: json.dumps(values, sort_keys=True, default=_encode_option)}
    return {}


def _encode_option(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)
