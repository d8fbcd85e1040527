"""The size of a built-in model, measured on the meta device so that no memory is allocated."""

from dataclasses import dataclass
from functools import lru_cache
from math import prod

import torch
from torch import Tensor, nn

from lrkit.models.registry import get_preset

_BATCH_SIZE = 2  # BatchNorm rejects a training batch of one example
_BYTES_PER_VALUE = 4  # float32
_VALUES_PER_WEIGHT = 4  # the weight, its gradient and two optimizer moments


@dataclass
class ModelSize:
    """The size of a model, and of its forward pass on one example.

    Attributes:
        parameter_count: The number of parameters.
        activation_count: The number of values that the layers output.
        multiply_adds: The number of multiply-adds in the convolutions and linear layers.
    """

    parameter_count: int = 0
    activation_count: int = 0
    multiply_adds: int = 0

    def estimate_training_bytes(self, batch_size: int) -> int:
        """Estimate the memory that training in float32 requires at `batch_size`."""
        value_count = _VALUES_PER_WEIGHT * self.parameter_count + self.activation_count * batch_size
        return _BYTES_PER_VALUE * value_count


@lru_cache
def measure_model_size(name: str, input_shape: tuple[int, ...], class_count: int) -> ModelSize:
    """Measure a built-in model with one forward pass.

    Args:
        name: The model's name.
        input_shape: The shape of one example, as the dataset stores it.
        class_count: The number of classes.

    Returns:
        The size, which is cached and must not be modified.
    """
    model_size = ModelSize()

    def record_layer_size(layer: nn.Module, inputs: object, output: Tensor) -> None:
        output_count = output.numel() // _BATCH_SIZE
        model_size.activation_count += output_count
        if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Linear):
            model_size.multiply_adds += output_count * prod(layer.weight.shape[1:])

    with torch.device("meta"):
        model = get_preset(name).build(input_shape, class_count)
        model_size.parameter_count = sum(parameter.numel() for parameter in model.parameters())
        for layer in model.modules():
            if not list(layer.children()):
                layer.register_forward_hook(record_layer_size)
        model(_create_batch(input_shape))
    return model_size


def _create_batch(input_shape: tuple[int, ...]) -> Tensor:
    """Return a batch of zeros, with the channel axis of images moved from last to first."""
    match input_shape:
        case (height, width, channel_count):
            return torch.zeros(_BATCH_SIZE, channel_count, height, width)
    return torch.zeros(_BATCH_SIZE, *input_shape)
