"""Whole weights of a model that FSDP1, FSDP2 or DeepSpeed's ZeRO-3 shards across processes."""

from lrkit.torch.sharding._compat import is_fsdp1_module, remove_wrapper_names
from lrkit.torch.sharding.collectives import is_rank_zero, run_on_rank_zero
from lrkit.torch.sharding.state_dicts import (
    gather_state_dict,
    is_sharded,
    requires_all_ranks,
    scatter_state_dict,
)

__all__ = [
    "gather_state_dict",
    "is_fsdp1_module",
    "is_rank_zero",
    "is_sharded",
    "remove_wrapper_names",
    "requires_all_ranks",
    "run_on_rank_zero",
    "scatter_state_dict",
]
