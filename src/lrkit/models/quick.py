"""A small image classifier that trains in a few epochs, for comparing schedules in minutes.

Its first layer is fixed, and whitens patches of the training images. The other convolutions are
initialized to the identity and trained with Muon. If training flips images, evaluation averages the
logits of an image and its horizontal flip. These techniques are from Keller Jordan's airbench.
"""

import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lrkit.errors import InputError
from lrkit.models.preset import ModelPreset

DEFAULT_WIDTH = 32
_MIN_WIDTH = 4
_MAX_WIDTH = 1024
_BLOCK_WIDTH_MULTIPLIERS = (1, 4, 4)
_MIN_IMAGE_SIZE = 9  # leaves one pixel after the whitening and three pooling layers

_PATCH_SIZE = 2
_WHITENING_EPSILON = 5e-4  # limits the gain of components with almost no variance
_BIAS_SCALE = 8  # multiplies the bias's effective learning rate by 8² = 64
_BATCH_NORM_MOMENTUM = 0.2
_LOGIT_GAIN = 2


class PatchWhitening(nn.Module):
    """A fixed projection of each patch on its principal components, with unit variance.

    Each component is output with both signs, so that the ReLU discards no information.
    """

    filters: Tensor

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.out_channels = 2 * in_channels * _PATCH_SIZE**2
        filters = torch.zeros(self.out_channels, in_channels, _PATCH_SIZE, _PATCH_SIZE)
        self.register_buffer("filters", filters)

    def fit_filters(self, images: Tensor) -> None:
        """Compute the filters from a batch of scaled training images."""
        patches = F.unfold(images, _PATCH_SIZE, stride=_PATCH_SIZE)
        patches = patches.transpose(0, 1).flatten(1).double()
        variances, directions = torch.linalg.eigh(patches @ patches.T / patches.shape[1])
        components = (directions / (variances + _WHITENING_EPSILON).sqrt()).T
        self.filters.copy_(torch.cat([components, -components]).view(self.filters.shape))

    def forward(self, images: Tensor) -> Tensor:
        return F.relu(F.conv2d(images, self.filters), inplace=True)


class ScaledBiasBatchNorm(nn.BatchNorm2d):
    """BatchNorm without a weight, whose bias is scaled up so that it trains faster."""

    def __init__(self, channel_count: int) -> None:
        super().__init__(channel_count, affine=False)
        self.bias = nn.Parameter(torch.zeros(channel_count))

    def forward(self, features: Tensor) -> Tensor:
        return F.batch_norm(
            features,
            self.running_mean,
            self.running_var,
            bias=_BIAS_SCALE * self.bias,
            training=self.training,
            momentum=_BATCH_NORM_MOMENTUM,
        )


class QuickNet(nn.Module):
    """Patch whitening, three blocks of two convolutions, global max pooling and a linear head.

    Args:
        input_shape: The (height, width, channels) of an image.
        class_count: The number of logits.
        width: The number of channels of the first block.
    """

    #: Whether evaluation averages the logits of an image and its horizontal flip.
    mirrors: Tensor

    def __init__(self, input_shape: tuple[int, ...], class_count: int, width: int) -> None:
        super().__init__()
        self.register_buffer("mirrors", torch.tensor(False))
        self.whitening = PatchWhitening(input_shape[2])
        self.layers = nn.Sequential()
        in_channels = self.whitening.out_channels
        for multiplier in _BLOCK_WIDTH_MULTIPLIERS:
            out_channels = multiplier * width
            self.layers.extend(_build_block(in_channels, out_channels))
            in_channels = out_channels
        self.head = nn.Linear(in_channels, class_count, bias=False)

    def initialize_from_data(self, images: Tensor, is_flip_augmented: bool) -> None:
        """Initialize the buffers that depend on the training data.

        Args:
            images: A sample of scaled training images, as (batch, channels, height, width).
            is_flip_augmented: Whether training flips images horizontally.
        """
        self.whitening.fit_filters(images)
        self.mirrors.fill_(is_flip_augmented)

    def forward(self, images: Tensor) -> Tensor:
        if self.training or not self.mirrors:
            return self._compute_logits(images)
        return (self._compute_logits(images) + self._compute_logits(images.flip(3))) / 2

    def _compute_logits(self, images: Tensor) -> Tensor:
        features = self.layers(self.whitening(images))
        logits: Tensor = self.head(F.max_pool2d(features, features.shape[2:]).flatten(1))
        return logits * (_LOGIT_GAIN / math.sqrt(self.head.in_features))


def create_preset(width: int = DEFAULT_WIDTH) -> ModelPreset:
    """Return the preset of `quick-WIDTH`.

    Raises:
        InputError: `width` is out of range.
    """
    if not _MIN_WIDTH <= width <= _MAX_WIDTH:
        raise InputError(
            f"The width in `model='quick-{width}'` must be from {_MIN_WIDTH} to {_MAX_WIDTH}."
        )
    return ModelPreset(
        build=partial(QuickNet, width=width),
        data_kinds=("image",),
        schedule="linear(0.1)",
        peak=0.1,
        epochs=6,
        batch_size=250,
        optimizer="muon",
        uses_airbench_muon=True,
        momentum=0.6,
        weight_decay=0.0,
        augment="light",
        label_smoothing=0.2,
        is_compute_bound=True,
        min_input_size=_MIN_IMAGE_SIZE,
    )


def _build_block(in_channels: int, out_channels: int) -> list[nn.Module]:
    return [
        _build_identity_convolution(in_channels, out_channels),
        nn.MaxPool2d(2),
        ScaledBiasBatchNorm(out_channels),
        nn.GELU(),
        _build_identity_convolution(out_channels, out_channels),
        ScaledBiasBatchNorm(out_channels),
        nn.GELU(),
    ]


def _build_identity_convolution(in_channels: int, out_channels: int) -> nn.Conv2d:
    """Build a convolution whose first `in_channels` filters are the identity."""
    convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
    nn.init.dirac_(convolution.weight.data[:in_channels])
    return convolution
