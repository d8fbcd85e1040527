import csv
import io

import numpy as np
import pytest
from PIL import Image

from lrkit.data import load_dataset


@pytest.fixture(scope="session")
def image_pixels():
    """40 RGB images of 12x12 pixels: dark ones at even indices, and light ones at odd indices."""
    pixels = np.random.default_rng(0).integers(100, size=(40, 12, 12, 3), dtype=np.uint8)
    pixels[1::2] += 150
    return pixels


@pytest.fixture(scope="session")
def encode_png():
    """A function that returns the contents of a PNG file for an array of pixels."""

    def encode_pixels(pixels):
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, "png")
        return buffer.getvalue()

    return encode_pixels


@pytest.fixture(scope="session")
def list_omitted():
    """A function that returns the names of what a dataset's reader left out."""

    def list_omitted_names(dataset):
        return [name for omission in dataset.summary["omitted"] for name in omission["names"]]

    return list_omitted_names


@pytest.fixture
def load_columns(tmp_path):
    """A function that writes columns to a CSV file and loads it as a dataset."""

    def write_and_load_columns(columns, separator=",", **options):
        with (tmp_path / "table.csv").open("w", newline="", encoding="utf-8") as file:
            rows = zip(*columns.values(), strict=True)
            csv.writer(file, delimiter=separator).writerows([list(columns), *rows])
        return load_dataset(str(tmp_path / "table.csv"), **options)

    return write_and_load_columns
