"""The rank of a process in a distributed run, and its shard of every batch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor


class DistributedContext(NamedTuple):
    """The index `rank` of this process among `world_size` processes."""

    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Whether this process writes the run directory."""
        return self.rank == 0

    def get_shard(self, batch_size: int) -> tuple[slice, float]:
        """Return this rank's rows of a global batch, and the weight of its loss.

        The mean of the weighted losses over all ranks is the loss of the global batch.
        """
        start = batch_size * self.rank // self.world_size
        stop = batch_size * (self.rank + 1) // self.world_size
        loss_weight = (stop - start) * self.world_size / batch_size
        # A rank without rows must still participate in the backward pass: one row, with weight 0.
        return slice(start, max(stop, start + 1)), loss_weight

    def shard_batch(self, batch: Any) -> tuple[Any, float]:
        """Return this rank's rows of every tensor in a nested batch, and the weight of its loss."""
        if self.world_size == 1:
            return batch, 1.0
        loss_weights = []

        def select_rows(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {key: select_rows(child) for key, child in value.items()}
            if isinstance(value, list):
                return [select_rows(element) for element in value]
            if not isinstance(value, Tensor):
                return value
            rows, loss_weight = self.get_shard(len(value))
            loss_weights.append(loss_weight)
            return value[rows]

        shard = select_rows(batch)
        return shard, loss_weights[0]


SINGLE_PROCESS = DistributedContext()
