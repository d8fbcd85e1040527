"""Supplying batches, seeds and learning rates to a `TrainStep`."""

import math
import time
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch

from lrkit.torch import Scheduler
from lrkit.training.seeding import derive_seed, get_default_generator
from lrkit.training.setup import TrainingSetup
from lrkit.training.strategy import SingleProcessStrategy, Strategy
from lrkit.training.train_step import build_train_step

# How often the losses are read from the device, which makes the host wait for it.
_SYNC_INTERVAL_SECONDS = 0.25
_DISTRIBUTED_SYNC_INTERVAL_STEPS = 10  # not a duration, because the clocks of the ranks differ


class Trainer:
    """A model, its optimizer and its position in the schedule. It writes no files.

    Args:
        setup: The task, batches, schedule and device.
        strategy: How the run is distributed. By default, it is not.
        retained_batch_count: The number of the latest batches that `get_recent_batches` returns.

    Attributes:
        model: The task's model, without the wrappers of the strategy and the compiler.
        step: The number of completed steps.
    """

    def __init__(
        self, setup: TrainingSetup, strategy: Strategy | None = None, retained_batch_count: int = 0
    ) -> None:
        self.setup = setup
        self.strategy = strategy or SingleProcessStrategy()
        self.model = setup.task.model
        # Sharding replaces the parameters, so the model is wrapped before the optimizer is built.
        wrapped_model = self.strategy.wrap_model(self.model)
        self.optimizer = setup.build_optimizer()
        self.scheduler = Scheduler(self.optimizer, setup.schedule)
        self.scheduler.seek(0)  # a task's optimizer may have state from earlier training
        self.step = 0
        self._train_step = build_train_step(
            wrapped_model, self.optimizer, setup.task, setup.device_config
        )
        self._generator = get_default_generator(setup.device_config.device)
        # A mask or an observer may be infinite by design.
        self._unchecked_names = {
            name
            for name, tensor in self._iterate_tensors()
            if not (tensor.requires_grad or tensor.isfinite().all())
        }
        self._batches: Iterator[tuple[Any, float]] | None = None
        self._recent_batches: deque[Any] = deque(maxlen=retained_batch_count)

    def train_until(self, stop_step: int) -> list[float]:
        """Train until `stop_step` steps are complete or the next synchronization is due.

        Call it repeatedly until `step` reaches `stop_step`. Each call runs at least one step.

        Args:
            stop_step: A step count greater than `step`.

        Returns:
            The loss of every step of this call, averaged over the ranks.
        """
        if self.strategy.context.world_size > 1:
            stop_step = min(stop_step, self.step + _DISTRIBUTED_SYNC_INTERVAL_STEPS)
            deadline = math.inf
        else:
            deadline = time.perf_counter() + _SYNC_INTERVAL_SECONDS
        losses = [self._train_next_batch()]
        while self.step < stop_step and time.perf_counter() <= deadline:
            losses.append(self._train_next_batch())
        return self.strategy.average_across_ranks(torch.stack(losses).flatten().float()).tolist()

    def seek(self, step: int) -> None:
        """Continue with the batch and the learning rate that follow `step` completed steps."""
        self.step = step
        self.scheduler.seek(step)
        self._batches = None

    def get_recent_batches(self) -> list[Any]:
        """Return this rank's shards of the batches of the latest steps, also after `seek`."""
        self._open_batches()
        return list(self._recent_batches)

    def has_finite_weights(self) -> bool:
        """Return whether no parameter or buffer has become non-finite. Every rank must call it."""
        is_finite = all(
            name in self._unchecked_names or tensor.isfinite().all()
            for name, tensor in self._iterate_tensors()
        )
        return not self.strategy.is_true_on_any_rank(not is_finite)

    def _iterate_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, value in self.model.state_dict(keep_vars=True).items():
            is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
            if is_dense and (value.is_floating_point() or value.is_complex()):
                yield name, value

    def _open_batches(self) -> Iterator[tuple[Any, float]]:
        """Return the batches from `step` on. After `seek`, the retained ones are read again."""
        if self._batches is None:
            replayed_count = min(self._recent_batches.maxlen or 0, self.step)
            context = self.strategy.context
            self._batches = self.setup.batches.iterate_from(self.step - replayed_count, context)
            self._recent_batches.clear()
            self._recent_batches.extend(batch for batch, _ in islice(self._batches, replayed_count))
        return self._batches

    def _train_next_batch(self) -> torch.Tensor:
        context = self.strategy.context
        batch, loss_weight = next(self._open_batches())
        self._recent_batches.append(batch)
        # Dropout then depends only on the step, and a checkpoint requires no random state.
        self._generator.manual_seed(derive_seed(self.setup.settings.seed, self.step, context.rank))
        loss = self._train_step(batch, loss_weight)
        self.scheduler.step()
        self.step += 1
        return loss
