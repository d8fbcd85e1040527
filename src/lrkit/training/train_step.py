"""One optimizer step on one batch, and the ways to execute it.

A step consists of tensor operations only. Loading, seeding, timing and the learning rate are the
`Trainer`'s, and the loss remains on the device, so an implementation can trace or capture it.
"""

from contextlib import nullcontext
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lrkit.training.device import DeviceConfig
from lrkit.training.task import Task


class TrainStep(Protocol):
    """A function that updates the weights from one batch."""

    def __call__(self, batch: Any, loss_weight: float = 1.0) -> Tensor:
        """Run the forward pass, the backward pass and the optimizer.

        Args:
            batch: This rank's shard of the batch, on the device.
            loss_weight: The factor of this rank's loss.

        Returns:
            The weighted loss, detached. It is not overwritten by later calls.
        """


class EagerTrainStep:
    """The definition of a step, executed operation by operation."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, task: Task, device_config: DeviceConfig
    ) -> None:
        self._model = model
        self._optimizer = optimizer
        self._task = task
        # A disabled autocast adds overhead, and would override one that the caller has entered.
        self._precision = device_config.autocast() if device_config.bfloat16 else nullcontext()

    def __call__(self, batch: Any, loss_weight: float = 1.0) -> Tensor:
        with self._precision:
            outputs, targets = self._task.forward(self._model, batch)
        loss = self._task.compute_loss(outputs, targets)
        if loss_weight != 1:
            loss = loss * loss_weight
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()


class CompiledTrainStep(EagerTrainStep):
    """The same step, with the model's forward and backward passes under `torch.compile`."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, task: Task, device_config: DeviceConfig
    ) -> None:
        compiled_model = cast(nn.Module, torch.compile(model, dynamic=False))
        super().__init__(compiled_model, optimizer, task, device_config)


def build_train_step(
    model: nn.Module, optimizer: Optimizer, task: Task, device_config: DeviceConfig
) -> TrainStep:
    """Return the implementation that `device_config` selects.

    Args:
        model: The task's model, as the `Strategy` wrapped it.
        optimizer: The optimizer of that model.
        task: The definition of the forward pass and the loss.
        device_config: The precision, and whether to compile.
    """
    step_class = CompiledTrainStep if device_config.compiled else EagerTrainStep
    return step_class(model, optimizer, task, device_config)
