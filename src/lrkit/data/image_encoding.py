"""Encoding of new images as the training images of a run were encoded."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps

from lrkit.data.dataset import Array
from lrkit.data.pixels import (
    FULL_16_BIT_RANGE,
    MIN_16_BIT_SPAN,
    DecodedImage,
    PixelRange,
    convert_to_8_bit,
    decode_image,
    get_deep_values,
    open_image,
    quantize_values,
    resize_and_crop,
)
from lrkit.errors import InputError
from lrkit.runs.data_summary import InputEncoding


def encode_image(
    source: Path | Image.Image, shape: Sequence[int], encoding: InputEncoding | None
) -> Array:
    """Return the uint8 pixels of an image.

    Args:
        source: The image, or its path. It is not modified.
        shape: The height, width and number of channels of the training images.
        encoding: The encoding in the run's record. None for a run of lrkit 0.2.0, which ignored
            alpha channels.

    Raises:
        InputError: The image is unreadable, or the run's encoding would lose its content.
    """
    if isinstance(source, ImageFile.ImageFile) and _is_unread_file(source):
        source = Path(str(source.filename))  # decoding it would discard the low bytes of colors
    if isinstance(source, Image.Image):
        image = ImageOps.exif_transpose(source)
        return _convert_image(
            "An image", DecodedImage(image, get_deep_values(image)), shape, encoding
        )
    file_bytes = source.read_bytes()
    with open_image(str(source), file_bytes) as image_file:
        return _convert_image(str(source), decode_image(image_file, file_bytes), shape, encoding)


def encode_pixel_array(values: Array, encoding: InputEncoding | None) -> Array:
    """Scale an array of pixels that is not of uint8 by the range of the training images, if any."""
    pixel_range = _get_recorded_range(encoding)
    if pixel_range is None or values.dtype == np.uint8:
        return values
    return quantize_values(values, pixel_range)


def _is_unread_file(image: ImageFile.ImageFile) -> bool:
    return bool(image.tile and image.filename and image.tell() == 0)


def _convert_image(
    name: str, decoded_image: DecodedImage, shape: Sequence[int], encoding: InputEncoding | None
) -> Array:
    pixel_range = _get_recorded_range(encoding)
    if pixel_range is None:
        _check_fits_16_bit_range(name, decoded_image.deep_values)
        pixel_range = FULL_16_BIT_RANGE
    pixels = resize_and_crop(convert_to_8_bit(decoded_image, pixel_range), shape)
    if encoding is not None or not decoded_image.image.has_transparency_data:
        return pixels
    opaque_image = convert_to_8_bit(decoded_image, pixel_range, apply_alpha=False)
    opaque_pixels = resize_and_crop(opaque_image, shape)
    if np.ptp(pixels, (0, 1)).any() and not np.ptp(opaque_pixels, (0, 1)).any():
        raise InputError(
            f"{name} has its content in the alpha channel, which lrkit 0.2.0 ignored when it "
            "trained this run. Train the run again."
        )
    return opaque_pixels


def _get_recorded_range(encoding: InputEncoding | None) -> PixelRange | None:
    if encoding is None or "pixel_range" not in encoding:
        return None
    low, high = encoding["pixel_range"]
    return low, high


def _check_fits_16_bit_range(name: str, values: Array | None) -> None:
    if values is None:
        return
    low = values.min()
    high = values.max()
    is_16_bit = values.dtype.kind in "iu" and low >= 0 and high < FULL_16_BIT_RANGE[1]
    if not is_16_bit or 0 < high < MIN_16_BIT_SPAN:
        raise InputError(
            f"{name} has {values.dtype} values from {low:g} to {high:g}, but the run records no "
            "range for images with more than 8 bits. Convert it to 8 bits, or train on such images."
        )
