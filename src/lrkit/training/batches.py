"""Batches of a built-in dataset, gathered from tensors on the device.

A training batch depends only on the seed and the step. A resumed run, and every rank of a
distributed run, can therefore compute it without iterating over the earlier batches.
"""

import itertools
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from lrkit.array_types import IndexArray
from lrkit.data.dataset import Examples
from lrkit.training.augmentation import CROP_PADDING, crop_and_flip
from lrkit.training.distributed import DistributedContext
from lrkit.training.scaling import Scaling

_EVALUATION_BATCH_SIZE = 250
#: An array that exceeds this fraction of the free GPU memory remains on the host.
_MAX_GPU_MEMORY_FRACTION = 0.25


class BatchSource(Protocol):
    """An infinite sequence of training batches that can start at any step."""

    steps_per_epoch: int

    def iterate_from(self, step: int, context: DistributedContext) -> Iterator[tuple[Any, float]]:
        """Yield this rank's shard of every batch from `step` on, with the weight of its loss."""


class SequentialBatches:
    """The scaled examples of one split, in their order and without augmentation."""

    def __init__(self, examples: Examples, scaling: Scaling, device: torch.device) -> None:
        self.raw_inputs = _move_to_gpu_if_small(torch.from_numpy(examples.x), device)
        self.labels = _move_to_gpu_if_small(torch.from_numpy(examples.y), device)
        self.scaling = scaling.to(device)
        self.device = device

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        input_batches = self.raw_inputs.split(_EVALUATION_BATCH_SIZE)
        label_batches = self.labels.split(_EVALUATION_BATCH_SIZE)
        for raw_inputs, labels in zip(input_batches, label_batches, strict=True):
            yield self.scaling(raw_inputs.to(self.device)), labels.to(self.device)

    def gather_examples(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scaled inputs and the labels of the examples at `indices`, on the device."""
        raw_inputs = self.raw_inputs.index_select(0, indices).to(self.device)
        labels = self.labels.index_select(0, indices.to(self.labels.device)).to(self.device)
        return self.scaling(raw_inputs), labels


class ShuffledBatches:
    """A `BatchSource` of full, augmented batches, in a new order every epoch."""

    def __init__(
        self, examples: SequentialBatches, batch_size: int, augmentation: str, seed: int
    ) -> None:
        self._examples = examples
        self._augmentation = augmentation
        self._seed = seed
        self._epoch_size = _get_epoch_size(len(examples.labels), augmentation)
        self.batch_size = min(batch_size, self._epoch_size)
        self.steps_per_epoch = count_steps_per_epoch(len(examples.labels), batch_size, augmentation)

    def iterate_from(
        self, step: int, context: DistributedContext
    ) -> Iterator[tuple[tuple[Tensor, Tensor], float]]:
        """Yield this rank's shard of every batch from `step` on, with the weight of its loss."""
        shard, loss_weight = context.get_shard(self.batch_size)
        first_epoch, first_batch = divmod(step, self.steps_per_epoch)
        for epoch in itertools.count(first_epoch):
            samples = torch.from_numpy(self._sample_epoch(epoch))
            batches = samples.to(self._examples.raw_inputs.device).split(self.batch_size, dim=1)
            for batch_samples in batches[first_batch : self.steps_per_epoch]:
                inputs, labels = self._examples.gather_examples(batch_samples[0, shard])
                if self._augmentation != "none":
                    is_flipped, top, left = batch_samples[1:, shard].to(inputs.device)
                    inputs = crop_and_flip(inputs, self._augmentation, is_flipped, top, left)
                yield (inputs, labels), loss_weight
            first_batch = 0

    def _sample_epoch(self, epoch: int) -> IndexArray:
        """Return one column per position in the epoch.

        The first row is the example's index. With augmentation, three more rows are the
        `is_flipped`, `top` and `left` of `crop_and_flip`.
        """
        generator = np.random.default_rng([self._seed, epoch])
        # With "paper", the indices past the last example represent the flipped copies.
        permutation = generator.permutation(self._epoch_size)
        is_flipped, example_indices = np.divmod(permutation, len(self._examples.labels))
        if self._augmentation == "none":
            return np.stack([example_indices])
        if self._augmentation == "crop-flip":
            is_flipped = generator.integers(2, size=self._epoch_size)
        elif self._augmentation == "light":  # every image is flipped in alternate epochs
            initial_flips = np.random.default_rng(self._seed).integers(2, size=self._epoch_size)
            is_flipped = (initial_flips[example_indices] + epoch) % 2
        offset_count = 2 * CROP_PADDING[self._augmentation] + 1
        top, left = generator.integers(offset_count, size=(2, self._epoch_size))
        return np.stack([example_indices, is_flipped, top, left])


def count_steps_per_epoch(example_count: int, batch_size: int, augmentation: str) -> int:
    """Return the number of full batches in an epoch, or 1 if the epoch is smaller than a batch."""
    return max(_get_epoch_size(example_count, augmentation) // batch_size, 1)


def _get_epoch_size(example_count: int, augmentation: str) -> int:
    """Count the examples of an epoch. With "paper", it has every image and its flipped copy."""
    return 2 * example_count if augmentation == "paper" else example_count


def _move_to_gpu_if_small(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type != "cuda":
        return tensor
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return tensor.to(device) if tensor.nbytes < _MAX_GPU_MEMORY_FRACTION * free_bytes else tensor
