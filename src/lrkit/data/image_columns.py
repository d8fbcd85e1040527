"""A Parquet table with a column of image files, as in the Hugging Face layout."""

import json
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from pyarrow import compute

from lrkit.data.context import ReadContext
from lrkit.data.dataset import Dataset, Examples
from lrkit.data.images import EncodedImage, load_images, record_image_conversions
from lrkit.data.labels import build_dataset, select_common_class_names
from lrkit.data.pixels import is_image
from lrkit.data.rows import Rows, is_binary_type
from lrkit.data.table_splits import LabeledRows

_ROWS_PER_BATCH = 256  # limits the copy of the encoded images


def find_image_column(rows: Rows) -> str | None:
    """Return the first column of image files: bytes, or a struct with a `bytes` field."""
    for field in rows.table.schema:
        if pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0:
            return str(field.name)
        if is_binary_type(field.type) and is_image(rows.table[field.name][0].as_py() or b""):
            return str(field.name)
    return None


def build_image_dataset(
    context: ReadContext, labeled_rows: LabeledRows, image_column: str
) -> Dataset:
    """Build a dataset from `image_column` and the label column, and leave out the other columns.

    Raises:
        InputError: An image is unreadable, the files name their classes differently, or the images
            do not fit in memory.
    """
    context.reject_options("a table of images", "keep_columns")
    rows, train_count, label, schemas = labeled_rows
    other_names = [name for name in rows.table.column_names if name not in (image_column, label)]
    context.record_omission("column", "neither the image nor the `label`", other_names)
    class_names = select_common_class_names(
        context.source,
        {
            path: _get_class_names(schema, labeled_rows.label)
            for path, schema in labeled_rows.schemas.items()
        },
    )
    batch = load_images(
        context.source,
        lambda: _iterate_images(rows, image_column),
        len(rows),
        cache_name=f"{context.options} {rows.file_names}",
        source_paths=list(schemas),
    )
    labels = np.array(rows.table[label].to_pylist())
    train, test = Examples(batch.pixels, labels).split_at(train_count)
    dataset = build_dataset(context.source, "image", train, test, class_names)
    return record_image_conversions(context, dataset, batch)


def _iterate_images(rows: Rows, image_column: str) -> Iterator[EncodedImage]:
    """Yield the image of each row. A null image is empty, and so fails to decode."""
    column = rows.table[image_column]
    if pa.types.is_struct(column.type):
        column = compute.struct_field(column, "bytes")
    for start in range(0, len(rows), _ROWS_PER_BATCH):
        files = column[start : start + _ROWS_PER_BATCH].to_pylist()
        for index, file_bytes in enumerate(files, start):
            yield EncodedImage(f"The image in {rows.describe_row(index)}", file_bytes or b"")


def _get_class_names(schema: pa.Schema, label: str) -> list[str]:
    """Return the class names in Hugging Face's schema metadata, or an empty list."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return [str(name) for name in features[label]["names"]]
    except (TypeError, KeyError, ValueError):
        return []
