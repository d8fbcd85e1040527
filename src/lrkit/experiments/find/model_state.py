"""Saving and restoring the state that a trial changes.

Trials train the caller's model in place. A copy would double the device memory, and a loss or a
hook that refers to the original model would not use the copy.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lrkit.errors import InputError
from lrkit.experiments.find.optimizers import list_parameters
from lrkit.training.task import Task

_CONTAINER_TYPES = (dict, OrderedDict, defaultdict, list, set, deque)


@contextmanager
def preserve_model_state(task: Task, optimizer: Optimizer) -> Iterator[Callable[[], None]]:
    """Restore the model, the loss module and the training loader of `task` after the block.

    Args:
        task: The task whose weights, buffers, gradients, attributes and samplers are saved.
        optimizer: Its parameters are saved too, including those outside the model.

    Yields:
        A function that restores the saved state and clears the gradients, to call before a trial.

    Raises:
        InputError: The model has uninitialized lazy parameters.
    """
    modules = nn.ModuleList(part for part in (task.model, task.loss) if isinstance(part, nn.Module))
    containers = _list_containers(modules, task.train)
    tensors = list({*modules.parameters(), *modules.buffers(), *list_parameters(optimizer)})
    if any(nn.parameter.is_lazy(tensor) for tensor in tensors):
        raise InputError("The model has uninitialized lazy parameters. Call it on one batch first.")
    saved_values = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
    saved_gradients = [tensor.grad if tensor.is_leaf else None for tensor in tensors]
    saved_contents = [container.copy() for container in containers]
    saved_generator_states = {
        generator: generator.get_state() for generator in _list_generators(task.train)
    }

    def restore_state() -> None:
        for container, contents in zip(containers, saved_contents, strict=True):
            container.clear()
            if isinstance(container, list | deque):
                container.extend(contents)
            else:
                container.update(contents)
        for tensor, saved_value in zip(tensors, saved_values, strict=True):
            if _is_writable(tensor):
                tensor.detach().copy_(saved_value)
            tensor.grad = None
        for generator, saved_state in saved_generator_states.items():
            generator.set_state(saved_state)

    try:
        yield restore_state
    finally:
        restore_state()
        for tensor, saved_gradient in zip(tensors, saved_gradients, strict=True):
            tensor.grad = saved_gradient


def _list_containers(modules: nn.Module, loader: Any) -> list[Any]:
    """Return the built-in containers whose entries a forward pass or an epoch may change.

    A layer may assign a new buffer, increment a counter or append to a queue, and a sampler stores
    its epoch.
    """
    samplers = [sampler for sampler in _list_samplers(loader) if hasattr(sampler, "set_epoch")]
    containers = {id(vars(sampler)): vars(sampler) for sampler in samplers}
    pending: list[Any] = [vars(module) for module in modules.modules()]
    while pending:
        value = pending.pop()
        if type(value) in _CONTAINER_TYPES and id(value) not in containers:
            containers[id(value)] = value
            pending.extend(value.values() if isinstance(value, dict) else value)
    return list(containers.values())


def _list_samplers(loader: Any) -> list[Any]:
    """Return the samplers that determine the order of `loader`, with None for an absent one."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    return [
        getattr(loader, "sampler", None),
        batch_sampler,
        getattr(batch_sampler, "sampler", None),
    ]


def _list_generators(loader: Any) -> list[torch.Generator]:
    """Return the random generators of `loader` and of its samplers."""
    generators = [getattr(owner, "generator", None) for owner in (loader, *_list_samplers(loader))]
    return [generator for generator in generators if isinstance(generator, torch.Generator)]


def _is_writable(tensor: Tensor) -> bool:
    """Return False for an expanded tensor, whose elements share memory."""
    return tensor.layout != torch.strided or 0 not in tensor.stride()
