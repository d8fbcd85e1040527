"""The steps that DeepSpeed's ZeRO makes on the optimizer that it wraps.

For one update, it calls `step` once per partition of the parameters, and hides the others.
`tests/sharding` checks that against the installed version.
"""

import sys
from weakref import WeakKeyDictionary, ref

from torch import Tensor, nn
from torch.optim import Optimizer

from lrkit.errors import ScheduleError

_first_partitions: WeakKeyDictionary[Optimizer, ref[Tensor]] = WeakKeyDictionary()


def is_later_partition_step(optimizer: Optimizer) -> bool:
    """Return whether the step in progress continues an update that an earlier step began."""
    partition = _find_partition(optimizer)
    if partition is None:
        return False
    first_partition = _first_partitions.get(optimizer, lambda: None)()
    if first_partition is None:
        _first_partitions[optimizer] = ref(partition)
        return False
    return partition is not first_partition


def reject_deepspeed_scheduler(optimizer: Optimizer) -> None:
    """Raise if ZeRO steps `optimizer`, whose first learning rate other code has overwritten."""
    if _find_partition(optimizer) is not None:
        raise ScheduleError(
            "Other code has overwritten the learning rate that Scheduler set. Remove the "
            '"scheduler" section of the DeepSpeed configuration, and any other scheduler.'
        )


def _find_partition(optimizer: Optimizer) -> Tensor | None:
    """Return the flat tensor that ZeRO has put in place of the parameters, if it has."""
    # Accelerate imports DeepSpeed wherever it is installed, so the import alone is no evidence.
    communication = sys.modules.get("deepspeed.comm")
    if communication is None or not communication.is_initialized():
        return None
    tensors = (tensor for group in optimizer.param_groups for tensor in group["params"])
    first_tensor = next(tensors, None)
    return None if isinstance(first_tensor, nn.Parameter) else first_tensor
