"""Small models for signals and tables."""

from math import prod

from torch import Tensor, nn
from torch.nn import functional as F

from lrkit.models.preset import ModelPreset

_CNN_WIDTH = 32
_CNN_KERNEL_SIZES_AND_STRIDES = ((5, 2), (3, 2), (3, 1))
_CNN_MIN_SIGNAL_LENGTH = 8
_MLP_WIDTH = 128


class Cnn(nn.Module):
    """Three convolutions along a signal, global average pooling and a linear head.

    A table's row is treated as a signal with one channel. The convolutions are 2-D with height 1,
    because the channels-last 2-D kernels are about 1.5 times as fast as the 1-D kernels.

    Args:
        input_shape: The (channels, samples) of a signal, or the (features,) of a row.
        class_count: The number of logits.
    """

    def __init__(self, input_shape: tuple[int, ...], class_count: int) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        in_channels = input_shape[0] if len(input_shape) > 1 else 1
        for kernel_size, stride in _CNN_KERNEL_SIZES_AND_STRIDES:
            convolution = nn.Conv2d(
                in_channels,
                _CNN_WIDTH,
                kernel_size=(1, kernel_size),
                stride=(1, stride),
                padding=(0, kernel_size // 2),
                bias=False,
            )
            self.layers.extend([convolution, nn.BatchNorm2d(_CNN_WIDTH), nn.ReLU(inplace=True)])
            in_channels = _CNN_WIDTH
        self.head = nn.Linear(_CNN_WIDTH, class_count)

    def forward(self, signals: Tensor) -> Tensor:
        features = self.layers(signals.reshape(signals.shape[0], -1, 1, signals.shape[-1]))
        logits: Tensor = self.head(F.avg_pool2d(features, features.shape[2:]).flatten(1))
        return logits


def build_mlp(input_shape: tuple[int, ...], class_count: int) -> nn.Module:
    """Build a perceptron with two hidden layers, which flattens its input."""
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(prod(input_shape), _MLP_WIDTH),
        nn.ReLU(),
        nn.Linear(_MLP_WIDTH, _MLP_WIDTH),
        nn.ReLU(),
        nn.Linear(_MLP_WIDTH, class_count),
    )


def create_cnn_preset() -> ModelPreset:
    """Return the preset of `cnn`."""
    return ModelPreset(
        build=Cnn,
        data_kinds=("signal", "table"),
        schedule="sgdr(0.5, cycles=5)",
        peak=0.5,
        epochs=100,
        batch_size=100,
        min_input_size=_CNN_MIN_SIGNAL_LENGTH,
    )


def create_mlp_preset() -> ModelPreset:
    """Return the preset of `mlp`."""
    return ModelPreset(
        build=build_mlp,
        data_kinds=("table", "signal", "image"),
        schedule="sgdr(0.05, cycles=3)",
        peak=0.05,
        epochs=60,
        batch_size=32,
    )
