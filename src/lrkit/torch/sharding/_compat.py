"""How the engines mark what they shard. This imports none of them.

`tests/sharding` checks these assumptions against the installed versions.
"""

import sys
from typing import Any

from torch import Tensor, nn

#: The attributes under which a wrapper holds its module, and which state dicts omit.
_WRAPPED_MODULE_NAMES = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def _is_instance(value: object, module_name: str, class_name: str) -> bool:
    """Return `isinstance` for a class whose module may not have been imported."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def is_dtensor(tensor: Tensor) -> bool:
    """Return whether `tensor` is a `DTensor`, as under FSDP2 and tensor parallelism."""
    return _is_instance(tensor, "torch.distributed.tensor", "DTensor")


def is_fsdp1_module(module: nn.Module) -> bool:
    """Return whether `module` is a `FullyShardedDataParallel` wrapper."""
    return _is_instance(module, "torch.distributed.fsdp", "FullyShardedDataParallel")


def is_fsdp2_module(module: nn.Module) -> bool:
    """Return whether `fully_shard` was applied to `module`, even if it is unsharded right now."""
    return _is_instance(module, "torch.distributed.fsdp", "FSDPModule")


def is_fsdp1_parameter(parameter: Tensor) -> bool:
    """Return whether `parameter` is a flat parameter of FSDP1, or a view into one."""
    return hasattr(parameter, "_is_flat_param") or hasattr(parameter, "_fsdp_flattened")


def remove_wrapper_names(name: str) -> str:
    """Remove what compiled, checkpointed and FSDP1 submodules add to the name of a tensor."""
    for wrapper_name in ("_orig_mod", *_WRAPPED_MODULE_NAMES):
        name = name.replace(f"{wrapper_name}.", "")
    return name


def list_children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Return the children of `module` with their prefixes in a state dict, repeated ones too."""
    return [
        ("" if name in _WRAPPED_MODULE_NAMES else f"{name}.", child)
        for name, child in module._modules.items()
        if child is not None
    ]


def get_direct_state(module: nn.Module, prefix: str) -> dict[str, Any]:
    """Return the state of `module` without that of its children, and without running any hook."""
    state: dict[str, Any] = {}
    module._save_to_state_dict(state, prefix, keep_vars=True)
    return state


def is_zero3_parameter(parameter: Tensor) -> bool:
    """Return whether ZeRO-3 partitions `parameter`, which is then empty outside of a pass."""
    return hasattr(parameter, "ds_id")


def is_zero_parameter(parameter: Tensor) -> bool:
    """Return whether ZeRO-1 or ZeRO-2 updates `parameter`, which is whole on every rank."""
    return hasattr(parameter, "_hp_mapping")


def find_model_parallelism(model: nn.Module) -> str | None:
    """Name a kind of parallelism under which each rank has other tensors with no record of it."""
    for module in model.modules():
        if _is_instance(module, "deepspeed.runtime.pipe.module", "PipelineModule"):
            return "DeepSpeed's pipeline parallelism"
        distributed_config = getattr(vars(module).get("config"), "distributed_config", None)
        if (getattr(distributed_config, "pp_size", None) or 1) > 1:
            return "the pipeline parallelism of Transformers"
        if _is_instance(module, "deepspeed.module_inject.layers", "TensorParallel_Layer"):
            return "DeepSpeed's tensor parallelism"
        if type(module).__module__.startswith("deepspeed.") and getattr(module, "ep_size", 1) > 1:
            return "DeepSpeed's expert parallelism"
    return None
