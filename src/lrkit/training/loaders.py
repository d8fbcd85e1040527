"""A user's data loader as a `BatchSource`."""

import itertools
from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from lrkit.errors import InputError
from lrkit.runs.records import LoaderSummary
from lrkit.torch.model_utils import move_to_device
from lrkit.training.distributed import DistributedContext
from lrkit.training.seeding import derive_seed, seed_global_generators
from lrkit.training.task import Task

# These replace the rank in the keys of a step's seed, so all seeds are distinct.
_PASS_SEED_KEY = -2
_BATCH_SEED_KEY = -3


class LoaderBatches:
    """The batches of a task's train loader, each seeded so that a resumed run can replay them.

    Attributes:
        length: The number of batches in one pass over the loader, or None if it is unknown.
        steps_per_epoch: The task's `steps_per_epoch`, or else `length`.
    """

    def __init__(self, task: Task, seed: int, device: torch.device) -> None:
        self._loader = task.train
        self._seed = seed
        self._device = device
        self.length = get_loader_length(task.train)
        self.steps_per_epoch = task.steps_per_epoch or self.length or 0

    def iterate_from(self, step: int, context: DistributedContext) -> Iterator[tuple[Any, float]]:
        """Yield this rank's shard of every batch from `step` on, with the weight of its loss.

        The pass that contains `step` is replayed from its start. A loader of unknown length is
        replayed from the start of the run.

        Raises:
            InputError: A pass is empty, or differs in length from the loader's `len`.
        """
        first_pass_index = step // self.length if self.length else 0
        batch_index = first_pass_index * (self.length or 0)
        for pass_index in itertools.count(first_pass_index):
            seed_loader(self._loader, self._seed, pass_index)
            pass_start = batch_index
            for batch in self._loader:
                if batch_index >= step:
                    yield context.shard_batch(move_to_device(batch, self._device))
                batch_index += 1
                seed_global_generators(self._seed, batch_index, _BATCH_SEED_KEY)
            self._check_pass_length(pass_index, batch_index - pass_start)

    def _check_pass_length(self, pass_index: int, batch_count: int) -> None:
        description = f"The train loader yielded {batch_count} batches in pass {pass_index + 1}"
        if self.length and batch_count != self.length:
            raise InputError(f"{description}, but its length is {self.length}.")
        if batch_count == 0:
            raise InputError(f"{description}: it is empty.")


def get_loader_length(loader: Any) -> int | None:
    """Return the number of batches in one pass, or None if `loader` has no length."""
    is_stream = isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset)
    if is_stream and not isinstance(loader.dataset, Sized):
        return None
    return len(loader) if isinstance(loader, Sized) else None


def summarize_loader(loader: Any) -> LoaderSummary:
    """Return the size of one pass over `loader`, as far as it is known without iterating."""
    batch_count = get_loader_length(loader)
    example_count = None
    if isinstance(loader, DataLoader) and batch_count is not None:
        is_stream = isinstance(loader.dataset, IterableDataset)
        examples = loader.dataset if is_stream else loader.sampler
        if loader.batch_size is not None and isinstance(examples, Sized):
            example_count = len(examples)
    return {"batches": batch_count, "examples": example_count}


def seed_loader(loader: Any, seed: int, pass_index: int) -> None:
    """Seed the global generators, and those of `loader`, for one pass over it."""
    seed_global_generators(seed, pass_index, _PASS_SEED_KEY)
    seed_loader_generator(loader, derive_seed(seed, pass_index))
    sampler: Any = getattr(loader, "sampler", None)
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(pass_index)


def seed_loader_generator(loader: Any, seed: int) -> None:
    """Seed the `generator` of `loader`, if it has one."""
    generator = getattr(loader, "generator", None)
    if generator:
        generator.manual_seed(seed)
