"""Copying a PyTorch model and loading its weights, under names that omit its wrappers."""

import copy
import inspect
from collections.abc import Container, Iterable, Iterator
from pathlib import Path

from torch import Tensor, nn

from lrkit.checkpoints.formats.snapshot import SnapshotReader
from lrkit.errors import InputError
from lrkit.snapshots.files import check_tensor_shapes
from lrkit.torch.model_utils import unwrap_model
from lrkit.torch.sharding import is_sharded, remove_wrapper_names


def copy_model(model: nn.Module) -> nn.Module:
    """Return a deep copy of `model` without its compiled or data-parallel wrapper."""
    model = _unwrap_whole_model(model)
    # `deepcopy` rejects non-leaf tensors, such as a cached activation or a `weight_norm` weight.
    deepcopy_memo = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in (*vars(module).values(), *module._buffers.values())
        if isinstance(value, Tensor) and not value.is_leaf
    }
    model_copy = copy.deepcopy(model, deepcopy_memo)
    for module, module_copy in zip(model.modules(), model_copy.modules(), strict=True):
        # After `m.forward = torch.compile(m.forward)`, the copy's `forward` runs the original.
        if getattr(inspect.unwrap(module_copy.forward), "__self__", None) is module:
            del module_copy.forward
    return model_copy


def copy_with_snapshot(model: nn.Module, path: Path) -> nn.Module:
    """Return a copy of `model` with the weights at `path`. Call `check_weights_match` first."""
    return load_weights(copy_model(model), read_weights(path))


def get_state_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the tensors of the state dict by canonical name. They share memory with `model`."""
    return {
        remove_wrapper_names(name): value
        for name, value in _unwrap_whole_model(model).state_dict().items()
        if isinstance(value, Tensor)
    }


def check_weights_match(model: nn.Module, path: Path) -> None:
    """Check that the snapshot at `path` can be loaded into `model`, without reading its values.

    Raises:
        InputError: The snapshot is missing, is corrupt or has another architecture.
    """
    tensors = get_state_tensors(model)
    with SnapshotReader(path) as reader:
        check_tensor_shapes(reader, {name: tuple(tensor.shape) for name, tensor in tensors.items()})


def read_weights(path: Path, skipped_names: Container[str] = ()) -> Iterator[tuple[str, Tensor]]:
    """Yield the name and value of each tensor of a snapshot, a tied one under each of its names.

    Raises:
        InputError: The snapshot is missing or corrupt.
    """
    with SnapshotReader(path, "torch") as reader:
        for name in reader.list_tensor_names():
            if name not in skipped_names:
                yield name, reader.read_tensor(name)


def load_weights(model: nn.Module, weights: Iterable[tuple[str, Tensor]]) -> nn.Module:
    """Copy weights into `model`, which keeps its devices, dtypes and memory formats.

    Args:
        model: The model to modify, which may be wrapped.
        weights: Pairs of a canonical name and a tensor, as `read_weights` yields them.

    Returns:
        `model`.
    """
    unwrapped_model = unwrap_model(model)
    state = unwrapped_model.state_dict()
    state_keys = {remove_wrapper_names(key): key for key in state}
    state.update((state_keys[name], tensor) for name, tensor in weights)
    unwrapped_model.load_state_dict(state)
    return model


def _unwrap_whole_model(model: nn.Module) -> nn.Module:
    model = unwrap_model(model)
    if is_sharded(model):
        raise InputError(
            "`model` is sharded, so it cannot be copied. Pass a new instance of its class, without "
            "FSDP or ZeRO-3, or use average_checkpoints, which needs no model."
        )
    return model
