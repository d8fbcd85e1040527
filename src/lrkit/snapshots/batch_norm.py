"""Recomputation of BatchNorm statistics after a model's weights have changed."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.hooks import RemovableHandle

from lrkit.errors import InputError
from lrkit.torch.model_utils import call_model, evaluation_mode, unwrap_model, widen_to_float32

_MAX_PASSES = 5
#: The statistics have converged when no pass changes them by this many standard deviations.
_CONVERGENCE_TOLERANCE = 0.01


def list_unfrozen_batch_norm_layers(model: nn.Module) -> list[_BatchNorm]:
    """Return the BatchNorm layers whose running statistics training updates.

    A layer in eval mode inside a model in training mode is frozen, and is excluded.
    """
    return [
        layer
        for layer in model.modules()
        if isinstance(layer, _BatchNorm) and layer.track_running_stats
        if layer.training or not model.training
    ]


@torch.no_grad()
def recompute_batch_norm(model: nn.Module, loader: Iterable[Any]) -> None:
    """Set the running statistics of each BatchNorm layer to those of its inputs, in place.

    Dropout is disabled, and the result does not depend on the batch sizes. A layer's inputs depend
    on the statistics of the preceding layers, so up to five passes run, until convergence. A layer
    in eval mode inside a model in training mode is frozen, and keeps its statistics.

    Args:
        model: Any module, such as one with averaged weights. Its training mode is unchanged, and
            after an error so are its statistics.
        loader: Batches of training inputs. An iterator is read into memory.

    Raises:
        InputError: `loader` yields no batch that reaches a BatchNorm layer.
    """
    model = unwrap_model(model)
    layers = list_unfrozen_batch_norm_layers(model)
    if not layers:
        return
    buffers = [buffer for layer in layers for buffer in layer.buffers()]
    previous_values = [buffer.clone() for buffer in buffers]
    try:
        with evaluation_mode(model):
            _run_passes(model, layers, list(loader) if isinstance(loader, Iterator) else loader)
    except BaseException:
        for buffer, previous_value in zip(buffers, previous_values, strict=True):
            buffer.copy_(previous_value)
        raise


def _run_passes(model: nn.Module, layers: list[_BatchNorm], loader: Iterable[Any]) -> None:
    """The first pass normalizes with the statistics that it has accumulated so far."""
    for pass_index in range(min(len(layers), _MAX_PASSES)):
        is_first_pass = pass_index == 0
        accumulators = [
            _StatisticsAccumulator(layer, applies_every_batch=is_first_pass) for layer in layers
        ]
        with ExitStack() as hooks:
            for accumulator in accumulators:
                hooks.enter_context(accumulator.register_hook())
            for batch in loader:
                call_model(model, batch)
        max_change = max(accumulator.finish_pass() for accumulator in accumulators)
        if is_first_pass and not any(accumulator.value_count for accumulator in accumulators):
            raise InputError(
                "`loader` is empty or exhausted, so BatchNorm statistics cannot be computed."
            )
        if not is_first_pass and max_change < _CONVERGENCE_TOLERANCE:
            break


class _StatisticsAccumulator:
    """The per-channel mean and variance of one layer's inputs, independent of the batch sizes.

    Args:
        layer: The BatchNorm layer.
        applies_every_batch: Whether the layer's statistics are set after every batch, and not only
            at the end of the pass.
    """

    def __init__(self, layer: Any, applies_every_batch: bool) -> None:
        self.layer = layer
        self.applies_every_batch = applies_every_batch
        self.value_count = 0
        self.batch_count = 0
        self.mean = torch.zeros_like(layer.running_mean, dtype=torch.float32)
        self.squared_deviation_sum = torch.zeros_like(self.mean)

    def register_hook(self) -> RemovableHandle:
        """Add every input of the layer, until the returned handle is removed."""
        handle: RemovableHandle = self.layer.register_forward_pre_hook(
            lambda _, inputs: self.add_batch(inputs[0])
        )
        return handle

    def add_batch(self, batch: Tensor) -> None:
        """Merge the moments of `batch` into the totals, with Chan's parallel update."""
        batch = widen_to_float32(batch)
        non_channel_axes = [0, *range(2, batch.ndim)]
        batch_variance, batch_mean = torch.var_mean(batch, non_channel_axes, correction=0)
        batch_value_count = batch.numel() // batch.shape[1]
        self.value_count += batch_value_count
        self.batch_count += 1
        batch_fraction = batch_value_count / self.value_count
        mean_difference = batch_mean - self.mean
        self.mean = self.mean + mean_difference * batch_fraction
        self.squared_deviation_sum = self.squared_deviation_sum + batch_value_count * (
            batch_variance + mean_difference**2 * (1 - batch_fraction)
        )
        if self.applies_every_batch:
            self._apply_statistics()

    def finish_pass(self) -> float:
        """Set the layer's statistics, and return their largest change in standard deviations."""
        previous_mean = self.layer.running_mean.clone()
        previous_std = self._compute_layer_std()
        self._apply_statistics()
        mean_change = (self.layer.running_mean - previous_mean).abs()
        std_change = (self._compute_layer_std() - previous_std).abs()
        return float(((mean_change + std_change) / previous_std).max())

    def _compute_layer_std(self) -> Tensor:
        return torch.sqrt(self.layer.running_var + self.layer.eps)

    def _apply_statistics(self) -> None:
        if self.value_count == 0:  # a layer that no batch reached keeps its statistics
            return
        self.layer.running_mean.copy_(self.mean)
        self.layer.running_var.copy_(self.squared_deviation_sum / max(self.value_count - 1, 1))
        self.layer.num_batches_tracked.fill_(self.batch_count)
