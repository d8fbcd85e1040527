"""A shallow and a deep ConvNet for EEG trials, after Schirrmeister et al. (2017)."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lrkit.models.preset import ModelPreset

_DROPOUT_PROBABILITY = 0.5

_SHALLOW_FILTER_COUNT = 40
_SHALLOW_KERNEL_SIZE = 16
_POWER_WINDOW_SIZE = 48
_POWER_WINDOW_STRIDE = 10
_MIN_POWER = 1e-6  # keeps the logarithm finite

_DEEP_FILTER_COUNTS = (25, 50, 100, 200)
_DEEP_KERNEL_SIZE = 6
_DEEP_POOL_SIZE = 3

# The shortest trials, in samples, that leave one output of the last pooling layer.
_SHALLOW_MIN_SAMPLES = 63
_DEEP_MIN_SAMPLES = 281


class SpatiotemporalConvolution(nn.Module):
    """Filters along time, followed by filters across electrodes.

    There is no nonlinearity between the two, so their product is applied as one convolution, which
    is many times faster.
    """

    def __init__(self, electrode_count: int, filter_count: int, kernel_size: int) -> None:
        super().__init__()
        self.time = nn.Parameter(torch.randn(filter_count, kernel_size) / kernel_size**0.5)
        spatial_fan_in = filter_count * electrode_count
        self.space = nn.Parameter(
            torch.randn(filter_count, filter_count, electrode_count) / spatial_fan_in**0.5
        )

    def forward(self, trials: Tensor) -> Tensor:
        centered_trials = trials - trials.mean(
            2, keepdim=True
        )  # electrode offsets drift between trials
        return F.conv1d(centered_trials, torch.einsum("ofe,ft->oet", self.space, self.time))


class LogPower(nn.Module):
    """The logarithm of the mean square in sliding windows."""

    def forward(self, signals: Tensor) -> Tensor:
        power = F.avg_pool1d(signals * signals, _POWER_WINDOW_SIZE, _POWER_WINDOW_STRIDE)
        return power.clamp(min=_MIN_POWER).log()


def build_shallow_convnet(input_shape: tuple[int, ...], class_count: int) -> nn.Module:
    """Build a linear classifier on the band power of learned filters."""
    electrode_count, sample_count = input_shape
    layers = [
        SpatiotemporalConvolution(electrode_count, _SHALLOW_FILTER_COUNT, _SHALLOW_KERNEL_SIZE),
        nn.BatchNorm1d(_SHALLOW_FILTER_COUNT),
        LogPower(),
    ]
    filtered_length = sample_count - _SHALLOW_KERNEL_SIZE + 1
    window_count = (filtered_length - _POWER_WINDOW_SIZE) // _POWER_WINDOW_STRIDE + 1
    return _build_classifier(layers, _SHALLOW_FILTER_COUNT * window_count, class_count)


def build_deep_convnet(input_shape: tuple[int, ...], class_count: int) -> nn.Module:
    """Build four blocks of convolution and pooling, followed by a linear classifier."""
    channel_count, sample_count = input_shape
    layers: list[nn.Module] = []
    for block_index, filter_count in enumerate(_DEEP_FILTER_COUNTS):
        if block_index == 0:
            layers.append(SpatiotemporalConvolution(channel_count, filter_count, _DEEP_KERNEL_SIZE))
        else:
            layers.append(nn.Dropout(_DROPOUT_PROBABILITY))
            layers.append(nn.Conv1d(channel_count, filter_count, _DEEP_KERNEL_SIZE, bias=False))
        layers += [nn.BatchNorm1d(filter_count), nn.ELU(), nn.MaxPool1d(_DEEP_POOL_SIZE)]
        channel_count = filter_count
        sample_count = (sample_count - _DEEP_KERNEL_SIZE + 1) // _DEEP_POOL_SIZE
    return _build_classifier(layers, channel_count * sample_count, class_count)


def create_shallow_preset() -> ModelPreset:
    """Return the preset of `eeg-shallow`."""
    return ModelPreset(
        build=build_shallow_convnet,
        data_kinds=("signal",),
        schedule="sgdr(0.005, cycles=5, mult=2)",
        peak=0.005,
        epochs=31,
        batch_size=60,
        min_input_size=_SHALLOW_MIN_SAMPLES,
    )


def create_deep_preset() -> ModelPreset:
    """Return the preset of `eeg-deep`, which has the training settings of `eeg-shallow`."""
    return replace(
        create_shallow_preset(), build=build_deep_convnet, min_input_size=_DEEP_MIN_SAMPLES
    )


def _build_classifier(layers: list[nn.Module], feature_count: int, class_count: int) -> nn.Module:
    head = [nn.Flatten(), nn.Dropout(_DROPOUT_PROBABILITY), nn.Linear(feature_count, class_count)]
    return nn.Sequential(*layers, *head)
