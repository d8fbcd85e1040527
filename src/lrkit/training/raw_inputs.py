"""Converting the inputs of a prediction to the layout in which a built-in model was trained."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from lrkit.data.arrays import NUMERIC_DTYPE_KINDS, convert_to_input_layout
from lrkit.data.context import ReadContext
from lrkit.data.features import encode_new_rows, fill_missing_features
from lrkit.data.image_encoding import encode_image, encode_pixel_array
from lrkit.data.labels import check_finite
from lrkit.data.table_files import read_table_file
from lrkit.errors import InputError
from lrkit.runs import DatasetInfo

_ImageSource = str | Path | Image.Image

_SOURCE_NAME = "The input"


def convert_raw_inputs(inputs: Any, dataset_info: DatasetInfo) -> Tensor:
    """Return a batch of unscaled examples, in the shape of the training examples.

    Its dtype is float32 if that holds the values exactly, and otherwise float64.

    Args:
        inputs: An array of examples. For images, also images or their paths. For a table, also a
            file, a data frame or a dictionary of columns.
        dataset_info: The description of the training data.

    Raises:
        InputError: `inputs` cannot be read, or has another shape.
    """
    array = _convert_to_array(inputs, dataset_info)
    example_shape = tuple(dataset_info["shape"])
    if array.shape[1:] != example_shape:
        array = convert_to_input_layout(_SOURCE_NAME, array, dataset_info["kind"])
    if _squeeze_shape(array.shape[1:]) != _squeeze_shape(example_shape):
        raise InputError(
            f"`inputs` must be a batch of examples of shape {example_shape}, got {array.shape}."
        )
    array = array.reshape(-1, *example_shape)
    if dataset_info["features"]:
        encoding = dataset_info.get("encoding")
        array = fill_missing_features(_SOURCE_NAME, array, dataset_info["features"], encoding)
    check_finite(_SOURCE_NAME, "example", array)
    dtype = np.float32 if np.can_cast(array.dtype, np.float32) else np.float64
    return torch.from_numpy(np.array(array, dtype, order="C"))


def _convert_to_array(inputs: Any, dataset_info: DatasetInfo) -> NDArray[Any]:
    encoding = dataset_info.get("encoding")
    if dataset_info["features"] and _has_named_columns(inputs):
        table = _convert_to_table(inputs)
        return encode_new_rows(_SOURCE_NAME, table, dataset_info["features"], encoding)
    shape = dataset_info["shape"]
    if dataset_info["kind"] == "image":
        sources = [inputs] if isinstance(inputs, _ImageSource) else inputs
        if isinstance(sources, Sequence) and sources and isinstance(sources[0], _ImageSource):
            return np.stack(
                [encode_image(_resolve_image(source), shape, encoding) for source in sources]
            )
    array = np.asarray(inputs)
    if array.dtype.kind not in NUMERIC_DTYPE_KINDS:
        raise InputError(
            f"`inputs` must be an array of examples of shape {tuple(shape)}, got {inputs!r:.60}."
        )
    return encode_pixel_array(array, encoding)


def _has_named_columns(inputs: Any) -> bool:
    if isinstance(inputs, str | Path | Mapping | pa.Table):
        return True
    return any(isinstance(name, str) for name in getattr(inputs, "columns", []))


def _convert_to_table(inputs: Any) -> pa.Table:
    if isinstance(inputs, str | Path):
        return read_table_file(ReadContext(_SOURCE_NAME), Path(inputs).expanduser())
    if isinstance(inputs, Mapping):  # of columns, or of the values of one row
        columns = {name: value if np.ndim(value) else [value] for name, value in inputs.items()}
        return pa.table(columns)
    return pa.table(inputs)


def _resolve_image(source: _ImageSource) -> Path | Image.Image:
    if isinstance(source, Image.Image):
        return source
    path = Path(source).expanduser()
    if path.is_dir():
        raise InputError(
            f"{path} is a directory. Pass a list of its images, to define their order."
        )
    return path


def _squeeze_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size > 1)
