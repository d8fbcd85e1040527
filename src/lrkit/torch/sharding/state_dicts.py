"""Gathering a sharded model's tensors on rank 0, and distributing them from there.

Both work on one tensor, or one FSDP1 unit, at a time, so that no other rank holds the whole model.
"""

from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, distributed, nn

from lrkit.errors import InputError
from lrkit.torch.model_utils import is_deepspeed_engine, unwrap_model
from lrkit.torch.sharding import _compat
from lrkit.torch.sharding.collectives import is_distributed, is_rank_zero, run_on_rank_zero

#: A tensor and its keys in the state dict, of which a tied tensor has several.
type NamedTensor = tuple[list[str], Tensor]


def is_sharded(model: nn.Module) -> bool:
    """Return whether the weights of `model` are divided among the ranks.

    Raises:
        InputError: They are divided in a way that cannot be gathered.
    """
    parallelism = _compat.find_model_parallelism(model)
    if parallelism:
        raise InputError(
            f"`model` uses {parallelism}, whose weights lrkit cannot gather. Save them with "
            "that library's own checkpoints."
        )
    return any(map(_compat.is_fsdp2_module, model.modules())) or any(
        _compat.is_dtensor(parameter)
        or _compat.is_zero3_parameter(parameter)
        or _compat.is_fsdp1_parameter(parameter)
        for parameter in model.parameters()
    )


def requires_all_ranks(model: nn.Module, *, is_called_on_all_ranks: bool) -> bool:
    """Return whether every rank takes part in saving `model`.

    Under ZeRO-1 and ZeRO-2 the weights are whole, so a loop may save the engine's module on rank 0
    alone. Every rank takes part if `model` is the engine, or if `is_called_on_all_ranks`.

    Raises:
        InputError: The weights cannot be gathered.
    """
    is_called_on_all_ranks = is_called_on_all_ranks or is_deepspeed_engine(model)
    model = unwrap_model(model)
    _check_fsdp1_root(model)
    uses_zero = is_called_on_all_ranks and any(map(_compat.is_zero_parameter, model.parameters()))
    return (is_sharded(model) or uses_zero) and is_distributed()


@torch.no_grad()
def gather_state_dict(model: nn.Module, names: Container[str] | None = None) -> dict[str, Tensor]:
    """Copy the whole tensors of a sharded model to the CPU of rank 0. Every rank must call this.

    Args:
        model: The model. It may also be unsharded.
        names: The tensors to copy, by default all.

    Returns:
        On rank 0, the tensors under the keys of the unsharded model's state dict. Tied names share
        one tensor, and `requires_grad` is that of the parameter. On other ranks, nothing.

    Raises:
        InputError: `model` is only a part of what FSDP1 wraps.
    """
    state_dict: dict[str, Tensor] = {}

    def copy_tensor(tied_names: list[str], tensor: Tensor) -> None:
        tensor_copy = tensor.to("cpu", copy=True).requires_grad_(tensor.requires_grad)
        state_dict.update(dict.fromkeys(tied_names, tensor_copy))

    _apply_on_rank_zero(copy_tensor, _iterate_whole_tensors(model, names, is_writing=False))
    return state_dict


@torch.no_grad()
def scatter_state_dict(
    model: nn.Module, tensors: Mapping[str, Tensor], names: Container[str] | None = None
) -> None:
    """Copy whole tensors from rank 0 into a model. Every rank must call this.

    Args:
        model: The model. An optimizer's master copy of its weights does not change.
        tensors: On rank 0, the tensors as `gather_state_dict` names them.
        names: The tensors to copy, by default all.
    """

    def iterate_and_broadcast() -> Iterator[NamedTensor]:
        for tied_names, tensor in _iterate_whole_tensors(model, names, is_writing=True):
            yield tied_names, tensor
            if is_distributed():
                distributed.broadcast(tensor.data, src=0)

    _apply_on_rank_zero(
        lambda tied_names, tensor: tensor.copy_(tensors[tied_names[0]]), iterate_and_broadcast()
    )


def _apply_on_rank_zero(
    function: Callable[[list[str], Tensor], object], named_tensors: Iterator[NamedTensor]
) -> None:
    """Call `function` on each tensor. If it fails, finish the collectives, then raise on all."""

    def apply_function() -> None:
        try:
            for tied_names, tensor in named_tensors:
                function(tied_names, tensor)
        finally:
            deque(named_tensors, maxlen=0)

    if not is_rank_zero():
        deque(named_tensors, maxlen=0)
    run_on_rank_zero(apply_function)


def _iterate_whole_tensors(
    model: nn.Module, names: Container[str] | None, *, is_writing: bool
) -> Iterator[NamedTensor]:
    """Yield the names and the whole value of each distinct tensor, valid until the next one.

    If `is_writing`, changes to the value are then written to the shards.
    """
    model = unwrap_model(model)
    if any(map(_compat.is_fsdp1_parameter, model.parameters())):
        _check_fsdp1_root(model)
        named_tensors = _iterate_fsdp1_tensors(model, "", is_writing=is_writing)
    else:
        named_tensors = iter(_group_tied_names(model.state_dict(keep_vars=True)))
    for tied_names, tensor in named_tensors:
        if names is not None and tied_names[0] not in names:
            continue
        if _compat.is_dtensor(tensor):
            yield from _iterate_dtensor(tied_names, tensor, is_writing=is_writing)
        elif _compat.is_zero3_parameter(tensor):
            from deepspeed import zero

            with zero.GatheredParameters([tensor], modifier_rank=0 if is_writing else None):
                yield tied_names, tensor
        else:
            yield tied_names, tensor


def _iterate_dtensor(names: list[str], dtensor: Any, *, is_writing: bool) -> Iterator[NamedTensor]:
    from torch.distributed.tensor import distribute_tensor

    mesh = dtensor.device_mesh
    whole_tensor = dtensor.to(mesh.device_type).full_tensor()  # the shard may be offloaded
    yield names, whole_tensor.detach().requires_grad_(dtensor.requires_grad)
    if is_writing:
        dtensor.copy_(distribute_tensor(whole_tensor, mesh, dtensor.placements, src_data_rank=None))


def _iterate_fsdp1_tensors(
    unit: nn.Module, prefix: str, *, is_writing: bool
) -> Iterator[NamedTensor]:
    """Yield the tensors of an FSDP1 unit or an unwrapped root, then those of its nested units."""
    from torch.distributed.fsdp import FullyShardedDataParallel

    state: dict[str, Any] = {}
    nested_units: list[tuple[nn.Module, str]] = []

    def collect_state(module: nn.Module, module_prefix: str) -> None:
        if module is not unit and _compat.is_fsdp1_module(module):
            nested_units.append((module, module_prefix))
            return
        state.update(_compat.get_direct_state(module, module_prefix))
        for child_prefix, child in _compat.list_children(module):
            collect_state(child, module_prefix + child_prefix)

    if _compat.is_fsdp1_module(unit):
        with FullyShardedDataParallel.summon_full_params(unit, recurse=False, writeback=is_writing):
            collect_state(unit, prefix)
            yield from _group_tied_names(state)
    else:
        collect_state(unit, prefix)
        yield from _group_tied_names(state)
    for nested_unit, nested_prefix in nested_units:
        yield from _iterate_fsdp1_tensors(nested_unit, nested_prefix, is_writing=is_writing)


def _check_fsdp1_root(module: nn.Module) -> None:
    """Raise if `module` has parameters of an FSDP1 unit that is outside of it."""
    if _compat.is_fsdp1_module(module):
        return
    if any(map(_compat.is_fsdp1_parameter, module.parameters(recurse=False))):
        raise InputError(
            "`model` has only shards of its weights. Pass the FullyShardedDataParallel module that "
            "wraps it."
        )
    for child in module.children():
        _check_fsdp1_root(child)


def _group_tied_names(state: Mapping[str, Any]) -> list[NamedTensor]:
    groups: dict[int, NamedTensor] = {}
    for name, value in state.items():
        if isinstance(value, Tensor):
            names, _ = groups.setdefault(id(value), ([], value))
            names.append(_compat.remove_wrapper_names(name))
    return list(groups.values())
