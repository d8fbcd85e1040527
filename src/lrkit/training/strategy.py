"""How the processes of one run partition the model and communicate.

Every rank executes the same training loop and calls every method of its `Strategy` in the same
order. Only the strategy determines which ranks run a call, so a new form of parallelism is a new
subclass here, and a case in `activate_strategy`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypedDict, override

import torch
from torch import Tensor, distributed, nn
from torch.optim import Optimizer

from lrkit.distributed_environment import get_world_size
from lrkit.torch.sharding import run_on_rank_zero
from lrkit.training.distributed import SINGLE_PROCESS, DistributedContext

#: The other ranks wait while rank 0 evaluates, which can exceed NCCL's default of ten minutes.
_COLLECTIVE_TIMEOUT = timedelta(hours=6)


class TrainingState(TypedDict):
    """The unsharded state dictionaries of a model and its optimizer."""

    model: dict[str, Any]
    optimizer: dict[str, Any]


class Strategy(ABC):
    """The operations that depend on how a run is distributed. All of them are collective.

    Attributes:
        context: The rank of this process and the number of processes.
    """

    context: DistributedContext

    @abstractmethod
    def wrap_model(self, model: nn.Module) -> nn.Module:
        """Return the module to call in a training step.

        This precedes building the optimizer, so it may replace the parameters of `model`.
        """

    @abstractmethod
    def average_across_ranks(self, values: Tensor) -> Tensor:
        """Return the elementwise mean of `values` over all ranks. `values` may be overwritten."""

    @abstractmethod
    def is_true_on_any_rank(self, condition: bool) -> bool:
        """Return whether any rank passed True."""

    @abstractmethod
    def run_on_main_process[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` on rank 0. Broadcast its result, or its `InputError` or `OSError`."""

    def run_with_full_model[Result](self, function: Callable[[], Result]) -> Result:
        """Call a `function` that requires all weights, such as an evaluation or saving a snapshot.

        Rank 0 suffices for a replicated model. A sharded model requires the call on every rank.
        """
        return self.run_on_main_process(function)

    def gather_state(self, model: nn.Module, optimizer: Optimizer) -> TrainingState:
        """Return the state to store in a checkpoint. Only that of rank 0 must be complete."""
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    def load_state(self, model: nn.Module, optimizer: Optimizer, state: TrainingState) -> None:
        """Load the result of `gather_state`, from a run with any number of processes."""
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])


class SingleProcessStrategy(Strategy):
    """One process, with no communication."""

    context = SINGLE_PROCESS

    @override
    def wrap_model(self, model: nn.Module) -> nn.Module:
        return model

    @override
    def average_across_ranks(self, values: Tensor) -> Tensor:
        return values

    @override
    def is_true_on_any_rank(self, condition: bool) -> bool:
        return condition

    @override
    def run_on_main_process[Result](self, function: Callable[[], Result]) -> Result:
        return function()


class DDPStrategy(Strategy):
    """A replica of the model on every rank of the initialized process group."""

    def __init__(self, device: torch.device) -> None:
        self.context = DistributedContext(distributed.get_rank(), distributed.get_world_size())
        self._device = device

    @override
    def wrap_model(self, model: nn.Module) -> nn.Module:
        return nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)

    @override
    def average_across_ranks(self, values: Tensor) -> Tensor:
        distributed.all_reduce(values)
        return values / self.context.world_size

    @override
    def is_true_on_any_rank(self, condition: bool) -> bool:
        true_count = torch.tensor(int(condition), device=self._device)
        distributed.all_reduce(true_count)
        return bool(true_count)

    @override
    def run_on_main_process[Result](self, function: Callable[[], Result]) -> Result:
        return run_on_rank_zero(function)


@contextmanager
def activate_strategy(device: torch.device) -> Iterator[Strategy]:
    """Yield the strategy for this launch. Under `torchrun`, the block is in its process group."""
    if get_world_size() == 1:
        yield SingleProcessStrategy()
        return
    distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", timeout=_COLLECTIVE_TIMEOUT
    )
    try:
        yield DDPStrategy(device)
    finally:
        distributed.destroy_process_group()
