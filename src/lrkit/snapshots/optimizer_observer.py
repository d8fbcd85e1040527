"""A record of the steps that PyTorch optimizers make, for loops that do not pass theirs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakMethod

from torch.optim import Optimizer

from lrkit.torch import _compat
from lrkit.torch.global_hook import add_step_listener


@dataclass
class OptimizerRecord:
    """The observed steps of one optimizer.

    Attributes:
        step_count: The number of its steps.
        lrs: The learning rates of its parameter groups in its latest step, except tensors.
        sequence_number: The index of its latest step among the steps of all optimizers.
    """

    step_count: int = 0
    lrs: list[float] = field(default_factory=list)
    sequence_number: int = 0


class OptimizerObserver:
    """Records the steps of all optimizers in this process, and keeps none of them alive.

    Args:
        on_step: A bound method that receives an optimizer and its record after each of its steps.

    Attributes:
        records: The record of each optimizer that has stepped since construction.
        optimizer_count: The number of optimizers that have ever been recorded.
        reads_overflow_flags: Whether to omit the steps that a fused optimizer skips for a
            `GradScaler`. That synchronizes with the device, as the scaler otherwise does.
    """

    def __init__(self, on_step: Callable[[Optimizer, OptimizerRecord], None]) -> None:
        self.records: WeakKeyDictionary[Optimizer, OptimizerRecord] = WeakKeyDictionary()
        self.optimizer_count = 0
        self.reads_overflow_flags = True
        self._step_count = 0
        self._on_step = WeakMethod(on_step)
        add_step_listener(self)

    def record_step(self, optimizer: Optimizer) -> None:
        """Record a step of `optimizer`."""
        if self.reads_overflow_flags and _compat.get_overflow_flag(optimizer):
            return
        record = self.records.get(optimizer)
        if record is None:
            record = self.records[optimizer] = OptimizerRecord()
            self.optimizer_count += 1
        self._step_count += 1
        record.step_count += 1
        record.sequence_number = self._step_count
        record.lrs = [
            group["lr"] for group in optimizer.param_groups if isinstance(group.get("lr"), float)
        ]
        on_step = self._on_step()
        if on_step is not None:
            on_step(optimizer, record)
