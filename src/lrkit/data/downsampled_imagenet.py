"""Downsampled ImageNet as its authors publish it: `train_data_batch_N.npz` and `val_data.npz`."""

from fnmatch import fnmatch
from math import isqrt
from pathlib import Path

import numpy as np

from lrkit.data.arrays import load_npz
from lrkit.data.context import ReadContext, join_names
from lrkit.data.dataset import Dataset, Examples, check_memory
from lrkit.data.files import RelativePath, format_path
from lrkit.data.labels import build_dataset
from lrkit.errors import InputError

_CHANNEL_COUNT = 3
_PEAK_BYTES_PER_FILE_BYTE = 2.5


def read_downsampled_imagenet(
    context: ReadContext, directory: Path, files: list[RelativePath]
) -> Dataset:
    """Read the training batches among `files`, with the validation batch as the test split.

    Raises:
        InputError: A file is missing or invalid, or the data does not fit in memory.
    """
    context.reject_options("downsampled ImageNet")
    train_files = [file for file in files if fnmatch(file[-1], "train_data_batch_*.npz")]
    validation_file = next((file for file in files if file[-1] == "val_data.npz"), None)
    if not train_files or validation_file is None:
        raise InputError(
            f"{directory} requires train_data_batch_*.npz and val_data.npz. Download the .npz "
            "version: the pickled version can execute code, and is not supported."
        )
    other_files = [file for file in files if file not in (*train_files, validation_file)]
    context.record_omission("file", "not an ImageNet batch", list(map(format_path, other_files)))
    context.train_source = join_names(list(map(format_path, train_files)))
    context.test_source = format_path(validation_file)
    train_paths = [directory.joinpath(*file) for file in train_files]
    file_bytes = sum(path.stat().st_size for path in train_paths)
    check_memory(str(directory), _PEAK_BYTES_PER_FILE_BYTE * file_bytes, "Use fewer batch files.")
    train = _read_batches(train_paths)
    test = _read_batch(directory.joinpath(*validation_file))
    return build_dataset(str(directory), "image", train, test)


def _read_batches(paths: list[Path]) -> Examples:
    inputs, labels = zip(*map(_read_batch, paths), strict=True)
    return Examples(np.concatenate(inputs), np.concatenate(labels))


def _read_batch(path: Path) -> Examples:
    """Read a file in which each row contains the red, green and blue planes of a square image."""
    arrays = load_npz(path)
    rows = arrays.get("data", np.zeros(0))
    image_size = isqrt(rows.shape[-1] // _CHANNEL_COUNT)
    if "labels" not in arrays or rows.shape[1:] != (_CHANNEL_COUNT * image_size**2,):
        raise InputError(
            f"{path} requires the arrays 'data', with one image per row, and 'labels'. Got the "
            f"arrays {list(arrays)}, and rows of shape {rows.shape[1:]}."
        )
    pixels = rows.reshape(-1, _CHANNEL_COUNT, image_size, image_size).transpose(0, 2, 3, 1)
    return Examples(np.ascontiguousarray(pixels), arrays["labels"])
