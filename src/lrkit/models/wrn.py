"""Wide residual networks (Zagoruyko and Komodakis, 2016), as the SGDR paper uses them."""

from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F

from lrkit.errors import InputError
from lrkit.models.preset import ModelPreset

_STAGE_COUNT = 3
_STEM_CHANNELS = 16
# The depth is 6n + 4 for n blocks per stage.
_DEPTH_INCREMENT = 6
_DEPTH_OFFSET = 4
_MIN_DEPTH = _DEPTH_INCREMENT + _DEPTH_OFFSET
_MAX_DEPTH = 1000
_MAX_WIDTH = 100
_MIN_IMAGE_SIZE = 5


class ResidualBlock(nn.Module):
    """A pre-activation block of two 3x3 convolutions."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.norm1 = nn.BatchNorm2d(in_channels)
        self.conv1 = _build_convolution(in_channels, out_channels, kernel_size=3, stride=stride)
        self.norm2 = nn.BatchNorm2d(out_channels)
        self.conv2 = _build_convolution(out_channels, out_channels, kernel_size=3)
        self.shortcut = (
            None
            if in_channels == out_channels
            else _build_convolution(in_channels, out_channels, kernel_size=1, stride=stride)
        )

    def forward(self, features: Tensor) -> Tensor:
        activations = F.relu(self.norm1(features), inplace=True)
        residual: Tensor = self.conv2(F.relu(self.norm2(self.conv1(activations)), inplace=True))
        return residual.add_(features if self.shortcut is None else self.shortcut(activations))


class WideResNet(nn.Module):
    """A stem convolution, three stages of residual blocks, average pooling and a linear head.

    Args:
        input_shape: The (height, width, channels) of an image.
        class_count: The number of logits.
        depth: 6n + 4 for n blocks per stage.
        width: The multiplier of the number of channels.
        use_he_initialization: Whether to initialize convolutions He-normal, as the paper does.
            PyTorch's default produces smaller weights, which before BatchNorm raises the effective
            learning rate and suits a short run.
    """

    def __init__(
        self,
        input_shape: tuple[int, ...],
        class_count: int,
        depth: int,
        width: int,
        use_he_initialization: bool = False,
    ) -> None:
        super().__init__()
        self.stem = _build_convolution(input_shape[2], _STEM_CHANNELS, kernel_size=3)
        self.blocks = nn.Sequential()
        in_channels = _STEM_CHANNELS
        for stage_index in range(_STAGE_COUNT):
            out_channels = _STEM_CHANNELS * width * 2**stage_index
            for block_index in range((depth - _DEPTH_OFFSET) // _DEPTH_INCREMENT):
                stride = 2 if stage_index > 0 and block_index == 0 else 1
                self.blocks.append(ResidualBlock(in_channels, out_channels, stride))
                in_channels = out_channels
        self.norm = nn.BatchNorm2d(in_channels)
        self.head = nn.Linear(in_channels, class_count)
        if use_he_initialization:
            for layer in self.modules():
                if isinstance(layer, nn.Conv2d):
                    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")

    def forward(self, images: Tensor) -> Tensor:
        features = F.relu(self.norm(self.blocks(self.stem(images))), inplace=True)
        logits: Tensor = self.head(F.avg_pool2d(features, features.shape[2:]).flatten(1))
        return logits


def create_preset(
    depth: int = 28, width: int = 10, use_he_initialization: bool = False
) -> ModelPreset:
    """Return the preset of `wrn-DEPTH-WIDTH`. The arguments are those of `WideResNet`.

    Raises:
        InputError: `depth` or `width` is invalid.
    """
    _check_depth_and_width(depth, width)
    return ModelPreset(
        build=partial(
            WideResNet, depth=depth, width=width, use_he_initialization=use_he_initialization
        ),
        data_kinds=("image",),
        schedule="sgdr(0.05, cycles=4, mult=2)",
        peak=0.05,
        epochs=150,
        optimizer="nesterov",
        augment="crop-flip",
        is_compute_bound=True,
        min_input_size=_MIN_IMAGE_SIZE,
    )


def _check_depth_and_width(depth: int, width: int) -> None:
    depth_remainder = (depth - _DEPTH_OFFSET) % _DEPTH_INCREMENT
    if depth_remainder != 0 or not _MIN_DEPTH <= depth <= _MAX_DEPTH:
        lower_depth = min(max(depth - depth_remainder, _MIN_DEPTH), _MAX_DEPTH - _DEPTH_INCREMENT)
        raise InputError(
            f"The depth in `model='wrn-{depth}-{width}'` must be 6n + 4 for n blocks per stage, "
            f"from {_MIN_DEPTH} to {_MAX_DEPTH}. Use wrn-{lower_depth}-{width} or "
            f"wrn-{lower_depth + _DEPTH_INCREMENT}-{width}."
        )
    if not 1 <= width <= _MAX_WIDTH:
        raise InputError(
            f"The width in `model='wrn-{depth}-{width}'` must be from 1 to {_MAX_WIDTH}."
        )


def _build_convolution(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1
) -> nn.Conv2d:
    padding = kernel_size // 2
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
