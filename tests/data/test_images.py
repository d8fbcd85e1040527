"""Decoding of images in every mode, in directories, in Parquet files and for prediction."""

import io
import struct
import tracemalloc
import zlib
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image
from pyarrow import parquet

from lrkit import InputError
from lrkit.data import load_dataset
from lrkit.data.image_encoding import encode_image

IMAGE_COUNT = 8
#: Strokes of ink, of which the first pixel is blank and the second is not.
MASKS = np.random.default_rng(0).random((IMAGE_COUNT, 8, 8)) < 0.3
MASKS[:, 0, :2] = [False, True]
#: Gray levels from 0 to 255, in which each image is brighter than the one before it.
LEVELS = MASKS * 31 + 32 * np.arange(IMAGE_COUNT)[:, None, None]


def save_image(image, image_format="png", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def draw_transparent_ink(mask, color):
    """Return an image whose content is only in its alpha channel."""
    channels = [np.full(mask.shape, level) for level in color]
    return save_image(Image.fromarray(np.dstack([*channels, 255 * mask]).astype(np.uint8)))


def draw_palette_ink(mask):
    image = Image.fromarray(mask.astype(np.uint8))
    image.putpalette([0] * 6)
    return save_image(image, transparency=0)


def encode_16_bit_color_png(values):
    """Write a PNG file of 16-bit RGB or gray with alpha, which Pillow cannot."""
    height, width, channel_count = values.shape
    color_type = {2: 4, 3: 2}[channel_count]
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", width, height, 16, color_type, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


@pytest.fixture(params=["directory", "parquet"])
def load_files(request, tmp_path):
    """A function that loads image files as both splits. The test split keeps their order."""

    def write_and_load_files(files, suffix=".png"):
        labels = [index * 2 // len(files) for index in range(len(files))]
        for split in ("train", "test"):
            if request.param == "parquet":
                table = pa.table({"image": [{"bytes": file} for file in files], "label": labels})
                parquet.write_table(table, tmp_path / f"{split}.parquet")
                continue
            for index, (file, label) in enumerate(zip(files, labels, strict=True)):
                (tmp_path / split / str(label)).mkdir(parents=True, exist_ok=True)
                (tmp_path / split / str(label) / f"{index:03}{suffix}").write_bytes(file)
        return load_dataset(str(tmp_path))

    return write_and_load_files


def assert_new_image_is_encoded_as_in_training(dataset, file, path):
    path.write_bytes(file)
    for source in (path, Image.open(path)):
        assert_array_equal(encode_image(source, dataset.shape, dataset.encoding), dataset.test.x[3])


@pytest.mark.parametrize(
    ("draw_ink", "ink", "background"),
    [
        (lambda mask: draw_transparent_ink(mask, (0, 0, 0)), 0, 255),
        (lambda mask: draw_transparent_ink(mask, (255, 255, 255)), 255, 0),
        (lambda mask: draw_transparent_ink(mask, (0,)), 0, 255),
        (draw_palette_ink, 0, 255),
    ],
    ids=["black", "white", "gray-alpha", "palette"],
)
def test_ink_on_transparent_background_survives(load_files, tmp_path, draw_ink, ink, background):
    files = [draw_ink(mask) for mask in MASKS]
    dataset = load_files(files)
    assert_array_equal(dataset.test.x[..., 0], np.where(MASKS, ink, background))
    assert_new_image_is_encoded_as_in_training(dataset, files[3], tmp_path / "new.png")


@pytest.mark.parametrize("alpha", [0, 255])
def test_uniform_alpha_is_ignored(load_files, alpha):
    pixels = np.stack([LEVELS, np.full_like(LEVELS, alpha)], -1).astype(np.uint8)
    dataset = load_files([save_image(Image.fromarray(image)) for image in pixels])
    assert_array_equal(dataset.test.x[..., 0], LEVELS)


@pytest.mark.parametrize(
    "encode_levels",
    [
        lambda levels: save_image(Image.fromarray(np.float32(levels / 255)), "tiff"),
        lambda levels: save_image(Image.fromarray(np.float32(levels * 1e-6 - 1e-4)), "tiff"),
        lambda levels: save_image(Image.fromarray(np.int32(levels * 70_000 - 10**6)), "tiff"),
        lambda levels: save_image(Image.fromarray(np.int32(levels)), "tiff"),
        lambda levels: save_image(Image.fromarray(np.uint16(levels * 4))),
        lambda levels: save_image(Image.fromarray(np.uint16(levels * 4 + 40_000))),
        lambda levels: save_image(Image.fromarray(np.uint16(levels * 257))),
        lambda levels: encode_16_bit_color_png(np.dstack([levels * 4] * 3)),
        lambda levels: encode_16_bit_color_png(np.dstack([levels * 4, levels * 0 + 65_535])),
    ],
    ids=[
        "float",
        "signed",
        "int32",
        "low-int32",
        "10-bit",
        "offset",
        "16-bit",
        "10-bit-color",
        "10-bit-alpha",
    ],
)
def test_deep_images_are_scaled_by_one_range(load_files, tmp_path, encode_levels):
    files = [encode_levels(levels) for levels in LEVELS]
    dataset = load_files(files)
    assert_allclose(dataset.test.x[..., 0].astype(int), LEVELS, atol=1)
    assert_new_image_is_encoded_as_in_training(dataset, files[3], tmp_path / "new.png")


@pytest.mark.parametrize("outlier", [-9999, np.nan])
def test_outlier_does_not_flatten_deep_images(load_files, outlier):
    values = np.float32(LEVELS / 255).repeat(4, 1).repeat(4, 2)
    values[0, 0, 0] = outlier
    dataset = load_files([save_image(Image.fromarray(image), "tiff") for image in values])
    assert_allclose(dataset.test.x[:, ::4, ::4, 0].astype(int), LEVELS, atol=1)


@pytest.mark.parametrize(
    ("suffix", "image_format", "mode"),
    [
        (".jfif", "jpeg", "L"),
        (".avif", "avif", "RGB"),
        (".tga", "tga", "L"),
        (".JP2", "jpeg2000", "L"),
        (".tif", "tiff", "CMYK"),
        ("", "png", "L"),
    ],
)
def test_every_format_of_pillow_is_read(load_files, suffix, image_format, mode):
    images = [Image.fromarray(np.uint8(levels)).convert(mode) for levels in LEVELS[::2]]
    dataset = load_files([save_image(image, image_format) for image in images], suffix)
    assert_allclose(dataset.test.x.mean((1, 2, 3)), LEVELS[::2].mean((1, 2)), atol=3)


def test_exif_orientation_is_applied(load_files, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    files = [
        save_image(Image.fromarray(np.uint8(np.rot90(levels))), exif=exif) for levels in LEVELS
    ]
    dataset = load_files(files)
    assert_array_equal(dataset.test.x[..., 0], LEVELS)
    assert_new_image_is_encoded_as_in_training(dataset, files[3], tmp_path / "new.png")


def test_first_of_several_frames_is_read_with_note(load_files):
    images = [Image.fromarray(np.uint8(levels)) for levels in LEVELS]
    dataset = load_files([save_image(image, "tiff", append_images=images[:2]) for image in images])
    assert_array_equal(dataset.test.x[..., 0], LEVELS)
    assert "16 files have several frames" in dataset.notes[0]


def test_constant_images_are_rejected(load_files):
    with pytest.raises(InputError, match="constant after decoding"):
        load_files([save_image(Image.new("L", (8, 8)))] * IMAGE_COUNT)


def test_memory_estimate_is_an_upper_bound(load_files, monkeypatch):
    large_files = [save_image(Image.new("RGB", (64, 64), (level, 0, 0))) for level in range(99)]
    files = [save_image(Image.new("L", (1, 1))), *large_files]
    load_files(files[:4])  # imports modules, which the measurement below must exclude
    tracemalloc.start()
    load_files(files)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=peak_bytes))
    with pytest.raises(InputError, match="of memory"):
        load_files(files)


def test_small_images_fit_where_large_ones_would_not(load_files, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=100_000))
    assert (
        load_files([save_image(Image.fromarray(np.uint8(levels))) for levels in LEVELS]).shape[0]
        == 8
    )


def test_run_without_recorded_encoding_ignores_alpha_unless_that_loses_the_content():
    pixels = np.uint8(np.dstack([LEVELS[3], 255 * MASKS[0]]))
    assert_array_equal(encode_image(Image.fromarray(pixels), (8, 8, 1), None), pixels[..., :1])
    ink = Image.open(io.BytesIO(draw_transparent_ink(MASKS[0], (0, 0, 0))))
    with pytest.raises(InputError, match="Train the run again"):
        encode_image(ink, (8, 8, 3), None)


@pytest.mark.parametrize("values", [np.float32(LEVELS[3] / 255), np.uint16(LEVELS[3] * 4)])
def test_deep_image_requires_a_recorded_range(values):
    with pytest.raises(InputError, match="records no range"):
        encode_image(Image.fromarray(values), (8, 8, 1), {})
