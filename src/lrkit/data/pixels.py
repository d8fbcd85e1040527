"""Conversion of one image, in any of Pillow's modes, to 8-bit grayscale or RGB."""

import io
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFile, ImageOps

from lrkit.data.dataset import Array
from lrkit.errors import InputError

#: The values that map to 0 and to 256.
type PixelRange = tuple[float, float]

#: The range that keeps the high byte of a 16-bit value.
FULL_16_BIT_RANGE = (0.0, 65536.0)
#: With a smaller span, the high byte of 16-bit values has too few levels.
MIN_16_BIT_SPAN = 1 << 14
#: Pillow identifies these, but cannot decode them or, for EPS, runs the file as a program.
UNSUPPORTED_FORMATS = frozenset({"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"})

LEVEL_COUNT = 256
_GRAYSCALE_MODES = ("1", "L", "LA", "La")
_DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)
#: Pillow's names for color samples of 16 bits, in big-endian, little-endian or native order.
_16_BIT_COLOR_PATTERN = re.compile(r"(RGB[AX]?;16)([BLN])")
_16_BIT_GRAY_ALPHA_RAW_MODE = "LA;16B"
_OPPOSITE_BYTE_ORDERS = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

#: The gray levels behind transparent pixels, in order of preference.
_BACKGROUND_LEVELS = (255, 0, 128)
#: Content that is closer than this to the background is hidden by it.
_MIN_CONTRAST = 48
_MAX_HIDDEN_FRACTION = 0.25


class DecodedImage(NamedTuple):
    """An upright image.

    Attributes:
        image: The image as Pillow decodes it.
        deep_values: Its values without the alpha channel, if they have more than 8 bits.
        has_more_frames: Whether it is the first of several frames or pages.
    """

    image: Image.Image
    deep_values: Array | None
    has_more_frames: bool = False


@contextmanager
def open_image(name: str, file: bytes | Path) -> Iterator[ImageFile.ImageFile]:
    """Read the header of an image file, and translate the errors of decoding it in the block.

    Args:
        name: The name of the image, for error messages.
        file: The contents or the path of the file.

    Raises:
        InputError: `file` is not a readable image.
    """
    try:
        with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file) as image:
            if image.format in UNSUPPORTED_FORMATS:
                raise ValueError(f"{image.format} is not supported.")
            yield image
    except InputError:
        raise
    except _DECODING_ERRORS as error:
        raise InputError(f"{name} is not a readable image. Repair or remove it.") from error


def is_image(file: bytes | Path) -> bool:
    """Return whether the contents or the file `file` start with the header of an image."""
    try:
        with open_image("", file):
            return True
    except InputError:
        return False


def decode_image(image: ImageFile.ImageFile, file_bytes: bytes) -> DecodedImage:
    """Decode the first frame of `image`, which `open_image` opened from `file_bytes`."""
    if image.tile and image.tile[0].args == _16_BIT_GRAY_ALPHA_RAW_MODE:
        return _decode_16_bit_gray_alpha(image)
    low_bytes = _decode_low_bytes(image, file_bytes)
    has_more_frames = getattr(image, "is_animated", False)
    ImageOps.exif_transpose(image, in_place=True)
    if low_bytes is None:
        return DecodedImage(image, get_deep_values(image), has_more_frames)
    values = np.asarray(image).astype(np.uint16) << 8 | low_bytes
    return DecodedImage(image, values[..., :3], has_more_frames)


def get_deep_values(image: Image.Image) -> Array | None:
    """Return the values of a 16-bit, 32-bit or floating-point grayscale image, or else None."""
    return np.asarray(image) if image.mode.startswith(("I", "F")) else None


def convert_to_8_bit(
    decoded_image: DecodedImage, pixel_range: PixelRange, *, apply_alpha: bool = True
) -> Image.Image:
    """Return the image in the mode "L" or "RGB".

    Args:
        decoded_image: The image.
        pixel_range: The range of values with more than 8 bits.
        apply_alpha: Whether to composite a transparent image, instead of ignoring its alpha.
    """
    image, deep_values, _ = decoded_image
    if deep_values is not None:
        opaque_image = Image.fromarray(quantize_values(deep_values, pixel_range))
    elif image.has_transparency_data:
        mode = "LA" if image.mode in _GRAYSCALE_MODES else "RGBA"
        image = image.convert(mode)
        opaque_image = image.convert(mode.removesuffix("A"))
    else:
        mode = "L" if image.mode in _GRAYSCALE_MODES else "RGB"
        return image if image.mode == mode else image.convert(mode)
    if apply_alpha and image.mode.endswith("A"):
        return _composite_on_background(opaque_image, image.getchannel("A"))
    return opaque_image


def quantize_values(values: Array, pixel_range: PixelRange) -> Array:
    """Map `pixel_range` linearly to uint8. Values outside of it are clipped, and NaN is 0."""
    low, high = pixel_range
    levels = np.subtract(values, low, dtype=np.float64)
    levels *= LEVEL_COUNT / (high - low)
    np.fmin(np.fmax(levels, 0, out=levels), LEVEL_COUNT - 1, out=levels)
    return np.asarray(levels, np.uint8)


def resize_and_crop(image: Image.Image, shape: Sequence[int]) -> Array:
    """Return an 8-bit image's pixels, resized and center-cropped to (height, width, channels)."""
    height, width, channel_count = shape
    image = image.convert("L" if channel_count == 1 else "RGB")
    return np.atleast_3d(np.asarray(ImageOps.fit(image, (width, height))))


def _decode_16_bit_gray_alpha(image: ImageFile.ImageFile) -> DecodedImage:
    """Read the four bytes of each pixel as RGBA, as Pillow would keep only the high bytes."""
    has_more_frames = getattr(image, "is_animated", False)
    image.tile = [tile._replace(args="RGBA") for tile in image.tile]
    pixel_bytes = np.asarray(ImageOps.exif_transpose(image))
    values = pixel_bytes.view(">u2")[..., 0].astype(np.uint16)
    return DecodedImage(Image.fromarray(pixel_bytes[..., ::2]), values, has_more_frames)


def _decode_low_bytes(image: ImageFile.ImageFile, file_bytes: bytes) -> Array | None:
    """Return the low bytes of a color image with 16 bits per sample, or None for another image.

    Pillow has no mode for such an image, and keeps the high bytes. In the opposite byte order, it
    keeps the low ones.
    """
    if image.format not in ("PNG", "TIFF") or not image.tile:
        return None
    if not _16_BIT_COLOR_PATTERN.search(str(image.tile[0].args)):
        return None

    def swap_byte_order(raw_mode: str) -> str:
        return _16_BIT_COLOR_PATTERN.sub(
            lambda match: match[1] + _OPPOSITE_BYTE_ORDERS[match[2]], raw_mode
        )

    with Image.open(io.BytesIO(file_bytes)) as low_image:
        for index, tile in enumerate(low_image.tile):
            raw_mode, *others = tile.args if isinstance(tile.args, tuple) else [tile.args]
            low_image.tile[index] = tile._replace(args=(swap_byte_order(str(raw_mode)), *others))
        return np.asarray(ImageOps.exif_transpose(low_image))


def _composite_on_background(image: Image.Image, alpha: Image.Image) -> Image.Image:
    """Composite on the first of white, black and gray that does not hide the visible content."""
    if alpha.getextrema() in ((0, 0), (255, 255)):  # some encoders fill an unused alpha with zeros
        return image
    pixels = np.atleast_3d(np.asarray(image))
    opacity = np.asarray(alpha)
    darkest = pixels.min(2)
    lightest = pixels.max(2)

    def measure_hidden_fraction(level: int) -> float:
        is_hidden = (darkest > level - _MIN_CONTRAST) & (lightest < level + _MIN_CONTRAST)
        return max(float(opacity[is_hidden].sum() / opacity.sum()), _MAX_HIDDEN_FRACTION)

    level = min(_BACKGROUND_LEVELS, key=measure_hidden_fraction)
    background = Image.new("L", image.size, level).convert(image.mode)
    return Image.composite(image, background, alpha)
