"""The two entry points of the search: for a user's objects, and for the settings of a run."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lrkit.distributed_environment import get_world_size
from lrkit.errors import InputError
from lrkit.experiments.find.optimizers import validate_optimizer
from lrkit.experiments.find.search import search_schedule
from lrkit.experiments.find.suggestion import Suggestion
from lrkit.experiments.find.user_task import FindTask
from lrkit.torch.model_utils import unwrap_model
from lrkit.torch.random_state import preserve_random_state
from lrkit.training.device import DeviceConfig
from lrkit.training.loaders import LoaderBatches
from lrkit.training.schedules import get_default_step_count
from lrkit.training.settings import Machine, Settings
from lrkit.training.setup import TrainingSetup, build_training_setup
from lrkit.training.task import Task
from lrkit.training.training_loop import ProgressCallback
from lrkit.training.user_task import validate_task


def find(
    model: nn.Module,
    optimizer: Optimizer,
    loader: Any,
    loss: Callable[[Any, Any], Tensor] | None = None,
    *,
    epochs: float | None = None,
    steps: int | None = None,
    cost: float = 1.0,
    seed: int = 0,
    progress: ProgressCallback | None = None,
) -> Suggestion:
    """Suggest a schedule for a run of `epochs` or `steps`.

    The model, the optimizer and the random state are unchanged afterward, also after an error.

    Args:
        model: The model, with the weights that the run will start from.
        optimizer: The optimizer of `model`. Its parameter groups keep their learning-rate ratios.
        loader: The training batches, as `Task` takes them. A stream with no length needs `steps`.
        loss: `loss(outputs, targets)`. It receives the model's whole output or, if it fails on
            that, the logits in it. Defaults to the loss that the model returns if its `forward`
            takes `labels`, and to cross-entropy for class logits. Otherwise it is required.
        epochs: The length of the run in epochs.
        steps: The length of the run in steps, instead of `epochs`.
        cost: The maximum number of steps of the search, as a fraction of the run's length.
        seed: Determines the batch order and the dropout masks.
        progress: Called with the completed steps, the budget, the learning rate and the loss.

    Returns:
        The schedule, with the trials that support it.

    Raises:
        NoLearningError: No learning rate reduces the loss.
        InputError: An argument is invalid, or `loss` is required.
    """
    if (epochs is None) == (steps is None):
        raise InputError(
            f"Pass exactly one of `epochs` and `steps`, got epochs={epochs!r}, steps={steps!r}."
        )
    settings = Settings(epochs=epochs, seed=seed)
    model = unwrap_model(model)
    validate_task("find", Task(model, loader, loader, loss, steps_per_epoch=1))
    validate_optimizer(optimizer, model)
    device = next(model.parameters()).device
    task = FindTask(model, loader, loader, loss, steps_per_epoch=1, user_loss=loss)
    batches = LoaderBatches(task, seed, device)
    total_steps = _resolve_total_steps(settings, steps, batches.length)
    batches.steps_per_epoch = batches.length or total_steps
    setup = TrainingSetup(settings, task, batches, DeviceConfig(device), {})
    with preserve_random_state(device), torch.enable_grad():
        return search_schedule(setup, optimizer, total_steps, cost, progress)


def find_for(
    settings: Settings | None = None,
    machine: Machine | None = None,
    *,
    cost: float = 1.0,
    progress: ProgressCallback | None = None,
) -> Suggestion:
    """Suggest a schedule for the run that `train` would perform with `settings`.

    Args:
        settings: The data, model, optimizer and length of the run.
        machine: The device, precision and thread count.
        cost: The maximum number of steps of the search, as a fraction of the run's length.
        progress: Called with the completed steps, the budget, the learning rate and the loss.

    Returns:
        The schedule, with the trials that support it.

    Raises:
        NoLearningError: No learning rate reduces the loss.
        InputError: An argument is invalid, or the process is one of several under `torchrun`.
    """
    if get_world_size() > 1:
        raise InputError(
            f"find runs in one process, got a world size of {get_world_size()}. Start it without "
            "torchrun."
        )
    setup = build_training_setup(settings or Settings(), machine or Machine())
    optimizer = setup.build_optimizer()
    validate_optimizer(optimizer, setup.task.model)
    with setup.device_config.activate():
        return search_schedule(setup, optimizer, setup.steps, cost, progress)


def _resolve_total_steps(settings: Settings, steps: int | None, loader_length: int | None) -> int:
    """Return `steps` after validation, or else the number of steps in `settings.epochs`."""
    if steps is None:
        if not loader_length:
            raise InputError("`loader` has no length, so pass `steps` instead of `epochs`.")
        return get_default_step_count(settings, 1, loader_length)
    if not (isinstance(steps, Real) and steps >= 1 and steps % 1 == 0):
        raise InputError(f"`steps` must be a positive integer, got {steps!r}.")
    return int(steps)
