"""Decoding of image files into one array of a common shape."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from lrkit.data.cache import load_or_compute_arrays
from lrkit.data.context import ReadContext
from lrkit.data.dataset import Array, Dataset, check_memory, fits_in_memory
from lrkit.data.pixels import (
    FULL_16_BIT_RANGE,
    MIN_16_BIT_SPAN,
    PixelRange,
    convert_to_8_bit,
    decode_image,
    open_image,
    resize_and_crop,
)

#: An image with a longer side is resized and cropped to a square of this size.
MAX_IMAGE_SIZE = 64

_THREAD_COUNT = min(os.cpu_count() or 1, 16)
# Pillow releases the GIL while it decodes, but threads are faster only for large files.
_MIN_THREADED_FILE_BYTES = 10_000
_FILES_PER_BATCH = 64  # limits the encoded data in memory

_PEAK_COPY_COUNT = 3  # the images are decoded, resized and stacked; or stacked, shuffled and split
_OVERHEAD_BYTES_PER_IMAGE = 1500  # its path, its Python objects and its sample of values
_MAX_CHANNEL_COUNT = 3
#: While an image is decoded at full size: the most for 16-bit color, which passes through float64.
_DECODING_BYTES_PER_PIXEL = 48
_MAX_UNCHECKED_PIXEL_COUNT = 1 << 20  # smaller images take less to decode than the check does

_SAMPLED_VALUES_PER_IMAGE = 128
#: If the values between these percentiles have fewer levels than this, the others are outliers,
#: such as hot pixels or a marker for missing data, and are clipped.
_BULK_PERCENTILES = (0.5, 99.5)
_MIN_BULK_FRACTION = 1 / 32


class EncodedImage(NamedTuple):
    """The contents of an image file, and its name for error messages."""

    name: str
    file_bytes: bytes


class ImageBatch(NamedTuple):
    """Decoded images, and what was done to them.

    Attributes:
        pixels: The uint8 values, of shape (images, height, width, channels).
        is_resized: Whether any image was resized.
        transparent_count: The number of images with transparency.
        multi_frame_count: The number of files with several frames.
        pixel_range: The range of the values with more than 8 bits, if there are any.
    """

    pixels: Array
    is_resized: bool
    transparent_count: int
    multi_frame_count: int
    pixel_range: list[float]


class _DownscaledImage(NamedTuple):
    """One image. `value_sample` has its least and greatest deep value, followed by a sample."""

    pixels: Array
    is_resized: bool
    is_transparent: bool
    has_more_frames: bool
    value_sample: Array | None


def load_images(
    source: str,
    iterate_images: Callable[[], Iterable[EncodedImage]],
    image_count: int,
    *,
    cache_name: str,
    source_paths: Sequence[str | Path],
) -> ImageBatch:
    """Decode images into one array, or load that array from the cache.

    Images of different sizes are resized and cropped to a square of their median size. Values with
    more than 8 bits are scaled by one range for all images.

    Args:
        source: The name of the data, for error messages.
        iterate_images: Yields at least one image, and the same ones on every call.
        image_count: The number of images.
        cache_name: Identifies the reader, and its selection of images, in the cache key.
        source_paths: The files that contain the images, whose contents are part of the cache key.

    Raises:
        InputError: An image is unreadable, or the images do not fit in memory.
    """
    if not fits_in_memory(_estimate_peak_bytes(image_count, MAX_IMAGE_SIZE, _MAX_CHANNEL_COUNT)):
        check_memory(source, _estimate_peak_bytes(image_count, *_measure_headers(iterate_images())))

    def compute_arrays() -> dict[str, Array]:
        images = _decode_images(iterate_images(), FULL_16_BIT_RANGE)
        pixel_range = _select_pixel_range(images)
        if pixel_range not in (None, FULL_16_BIT_RANGE):
            images.clear()
            images = _decode_images(iterate_images(), pixel_range)
        batch = _stack_images(images, pixel_range)
        return {name: np.asarray(value) for name, value in batch._asdict().items()}

    arrays = load_or_compute_arrays(cache_name, source_paths, compute_arrays)
    pixels = arrays.pop("pixels")
    return ImageBatch(pixels, **{name: array.tolist() for name, array in arrays.items()})


def record_image_conversions(context: ReadContext, dataset: Dataset, batch: ImageBatch) -> Dataset:
    """Note what was done to `batch`, and return `dataset` with the range that prediction needs."""
    if batch.transparent_count:
        context.notes.append(
            f"{batch.transparent_count:,} images with transparency are composited on white or, if "
            "that would hide their content, on black or gray."
        )
    if batch.multi_frame_count:
        context.notes.append(
            f"{batch.multi_frame_count:,} files have several frames, of which the first is used."
        )
    if batch.pixel_range:
        low, high = batch.pixel_range
        context.notes.append(
            f"Pixel values with more than 8 bits are scaled from [{low:g}, {high:g}] to [0, 255]."
        )
        dataset = replace(dataset, encoding={"pixel_range": batch.pixel_range})
    if batch.is_resized:
        height, width, _ = dataset.shape
        context.notes.append(f"Images are resized and cropped to {width}x{height} pixels.")
    return dataset


def _estimate_peak_bytes(image_count: int, max_size: int, channel_count: int) -> int:
    """Return an upper bound for images with no side above `max_size`."""
    image_bytes = min(max_size, MAX_IMAGE_SIZE) ** 2 * channel_count
    return image_count * (_PEAK_COPY_COUNT * image_bytes + _OVERHEAD_BYTES_PER_IMAGE)


def _measure_headers(images: Iterable[EncodedImage]) -> tuple[int, int]:
    """Return the longest side and the greatest number of channels, without decoding."""
    max_size = 0
    channel_count = 1
    for name, file_bytes in images:
        with open_image(name, file_bytes) as image:
            max_size = max(max_size, *image.size)
            if Image.getmodebase(image.mode) != "L":
                channel_count = _MAX_CHANNEL_COUNT
        if max_size >= MAX_IMAGE_SIZE and channel_count == _MAX_CHANNEL_COUNT:
            break
    return max_size, channel_count


def _decode_images(
    images: Iterable[EncodedImage], pixel_range: PixelRange
) -> list[_DownscaledImage]:
    decode_and_downscale = partial(_decode_and_downscale, pixel_range=pixel_range)
    downscaled_images: list[_DownscaledImage] = []
    with ThreadPoolExecutor(_THREAD_COUNT) as executor:
        for batch in batched(images, _FILES_PER_BATCH):
            mean_bytes = sum(len(image.file_bytes) for image in batch) / len(batch)
            map_images = executor.map if mean_bytes > _MIN_THREADED_FILE_BYTES else map
            downscaled_images += map_images(decode_and_downscale, batch)
    return downscaled_images


def _decode_and_downscale(encoded_image: EncodedImage, pixel_range: PixelRange) -> _DownscaledImage:
    name, file_bytes = encoded_image
    with open_image(name, file_bytes) as image_file:
        pixel_count = image_file.width * image_file.height
        if pixel_count > _MAX_UNCHECKED_PIXEL_COUNT:
            check_memory(name, _DECODING_BYTES_PER_PIXEL * pixel_count, "Downscale the image.")
        decoded_image = decode_image(image_file, file_bytes)
        image = convert_to_8_bit(decoded_image, pixel_range)
        is_too_large = max(image.size) > MAX_IMAGE_SIZE
        if is_too_large:
            image = ImageOps.fit(image, (MAX_IMAGE_SIZE, MAX_IMAGE_SIZE))
        pixels = np.atleast_3d(np.asarray(image))
    return _DownscaledImage(
        pixels,
        is_too_large,
        image_file.has_transparency_data,
        decoded_image.has_more_frames,
        _sample_values(decoded_image.deep_values),
    )


def _sample_values(values: Array | None) -> Array | None:
    if values is None:
        return None
    values = values[np.isfinite(values)]
    if values.size == 0:
        return None
    indices = np.random.default_rng(0).integers(values.size, size=_SAMPLED_VALUES_PER_IMAGE)
    return np.concatenate([[values.min(), values.max()], values[indices]])


def _select_pixel_range(images: list[_DownscaledImage]) -> PixelRange | None:
    """Return the range of all values with more than 8 bits, or None if there are none."""
    samples = [image.value_sample for image in images if image.value_sample is not None]
    if not samples:
        return None
    values = np.stack(samples)
    low = float(values.min())
    high = float(values.max())
    bulk_low, bulk_high = np.percentile(values[:, 2:], _BULK_PERCENTILES).tolist()
    if 0 < bulk_high - bulk_low < _MIN_BULK_FRACTION * (high - low):
        return bulk_low, bulk_high
    is_16_bit = values.dtype.kind in "iu" and low >= 0 and high < FULL_16_BIT_RANGE[1]
    if is_16_bit and high - low > MIN_16_BIT_SPAN:
        return FULL_16_BIT_RANGE
    return (low, high) if high > low else FULL_16_BIT_RANGE


def _stack_images(images: list[_DownscaledImage], pixel_range: PixelRange | None) -> ImageBatch:
    """Stack images, after converting them to a common size and number of channels."""
    arrays = [image.pixels for image in images]
    is_resized = any(image.is_resized for image in images)
    shapes = {array.shape for array in arrays}
    if len(shapes) > 1:
        common_size = arrays[0].shape[:2]
        if any(shape[:2] != common_size for shape in shapes):
            median_size = int(np.median([min(array.shape[:2]) for array in arrays]))
            common_size = (median_size, median_size)
            is_resized = True
        common_shape = (*common_size, max(shape[2] for shape in shapes))
        arrays = [resize_and_crop(_convert_to_image(array), common_shape) for array in arrays]
    return ImageBatch(
        pixels=np.stack(arrays),
        is_resized=is_resized,
        transparent_count=sum(image.is_transparent for image in images),
        multi_frame_count=sum(image.has_more_frames for image in images),
        pixel_range=list(pixel_range or ()),
    )


def _convert_to_image(pixels: Array) -> Image.Image:
    return Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels)
