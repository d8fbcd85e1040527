"""Datasets that are stored as named arrays, such as an .npz file."""

import re
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lrkit.data.array_imputation import build_imputed_dataset
from lrkit.data.context import ReadContext, join_names
from lrkit.data.dataset import FEATURE_REDUCTION_AXES, Array, Dataset, Examples, Kind, check_memory
from lrkit.data.file_splits import read_file_splits
from lrkit.data.labels import are_labels_withheld, build_dataset, select_common_class_names
from lrkit.data.precision import requires_float64
from lrkit.data.row_splits import (
    MAX_SPLIT_COUNT,
    evaluate_split_condition,
    list_row_parts,
    merge_rows,
    name_row_splits,
)
from lrkit.data.splits import TRAIN_ROLE, SplitPart, is_requested_name, parse_role, read_splits
from lrkit.errors import InputError

# An array's name is a base name, perhaps before or after that of a split. Earlier ones win.
_INPUT_BASE_NAMES = ("x", "inputs", "images", "data", "features")
_LABEL_BASE_NAMES = ("y", "labels", "targets", "label", "target")
_CLASS_NAMES_KEY = "classes"
_UNUSED_ARRAY_REASON = "neither the inputs nor the `label`"

NUMERIC_DTYPE_KINDS = "biuf"
_PEAK_COPY_COUNT = 3  # as loaded, converted and split
# The number of axes of a batch of inputs, including the example axis.
_TABLE_NDIM = 2
_GRAYSCALE_IMAGE_NDIM = 3
_IMAGE_NDIM = 4
_MAX_COLOR_CHANNELS = 4


class _SplitKeys(NamedTuple):
    """The names of the inputs and of the labels of one split. It may have no labels."""

    inputs: str
    labels: str | None


def read_npz(context: ReadContext, path: Path) -> Dataset:
    """Read an .npz file. `build_array_dataset` describes its arrays."""
    return build_array_dataset(context, load_npz(path))


def read_npz_files(context: ReadContext, parts: Sequence[SplitPart[Path]]) -> Dataset:
    """Read a directory in which each .npz file has the arrays of one split."""
    context.reject_options("a directory of .npz files", "split", "keep_columns", "drop_columns")
    class_names_by_file: dict[Path, list[str]] = {}

    def read_file(path: Path) -> Examples | None:
        arrays = load_npz(path)
        split_keys = list(_find_split_keys(context, arrays).values())
        if len(split_keys) > 1:
            raise InputError(f"{path} has the arrays of several splits. Pass that file as `data`.")
        _record_unused_arrays(context, arrays, split_keys, prefix=f"{path.name}: ")
        class_names_by_file[path] = _get_class_names(arrays)
        return _get_examples(context, arrays, split_keys[0])

    train, test = read_file_splits(
        context,
        parts,
        lambda paths: _concatenate_examples(context, [read_file(path) for path in paths]),
        _has_labels,
    )
    if train is None:
        raise InputError(f"{context.source}: {context.train_source} requires the arrays x and y.")
    class_names = select_common_class_names(context.source, class_names_by_file)
    return _convert_to_dataset(context, train, test, class_names)


def load_npz(path: Path) -> dict[str, Array]:
    """Return the arrays of an .npz file by lowercase name.

    Raises:
        InputError: The file is corrupt, contains pickled objects, has names that differ only in
            letter case, or does not fit in memory.
    """
    try:
        with zipfile.ZipFile(path) as zip_file:
            uncompressed_bytes = sum(entry.file_size for entry in zip_file.infolist())
        check_memory(str(path), _PEAK_COPY_COUNT * uncompressed_bytes)
        with np.load(path) as archive:
            arrays = {name.lower(): archive[name] for name in archive.files}
            names = archive.files
    except InputError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not an .npz file of plain arrays: {error}") from error
    if len(arrays) < len(names):
        raise InputError(
            f"{path} has array names that differ only in letter case: {join_names(names)}. Rename "
            "one."
        )
    return arrays


def build_array_dataset(context: ReadContext, arrays: dict[str, Array]) -> Dataset:
    """Build a dataset from named arrays.

    Args:
        context: Provides the options, and records the arrays that are left out.
        arrays: The inputs `x` and labels `y`, perhaps with the name of a split as in `x_test` or
            `valid_y`, and optionally the class names `classes`. Common synonyms of these names are
            accepted, as are one-hot labels and an array with the split of each example.

    Raises:
        InputError: An array is missing or invalid, or an option is invalid.
    """
    context.reject_options("a set of arrays", "keep_columns", "drop_columns")
    split_keys = _find_split_keys(context, arrays)
    parts = [
        SplitPart(name, " and ".join(filter(None, keys)), keys) for name, keys in split_keys.items()
    ]
    if "" in split_keys and not any(parse_role(name) == TRAIN_ROLE for name in split_keys):
        parts = [part._replace(name=part.name or TRAIN_ROLE) for part in parts]

    def read_split(all_keys: list[_SplitKeys]) -> Examples | None:
        splits = [_get_examples(context, arrays, keys) for keys in all_keys]
        return _concatenate_examples(context, splits)

    train = read_split([parts[0].content])
    split_array = _find_split_array(context, arrays, parts, train)
    test = None
    if split_array is None:
        train, test = read_splits(context, "array", parts, read_split, _has_labels)
    if train is None:
        raise _create_missing_array_error(context, arrays)
    used_name = None
    if split_array is not None:
        used_name, row_parts = split_array
        examples = train
        train, test = read_splits(
            context,
            "row",
            row_parts,
            lambda rows: examples.select_rows(merge_rows(rows)),
            _has_labels,
        )
    elif context.options.split:
        if test is not None:
            context.record_omission("array", "replaced by `split`", [context.test_source])
        used_name, train, test = _split_by_condition(context, arrays, train)
    other_arrays = {name: array for name, array in arrays.items() if name != used_name}
    _record_unused_arrays(context, other_arrays, list(split_keys.values()))
    return _convert_to_dataset(context, train, test, _get_class_names(arrays))


def convert_to_input_layout(source: str, inputs: Array, kind: Kind) -> Array:
    """Return a view of a batch of inputs with the axes that a `Dataset` of `kind` stores.

    Args:
        source: The name of the data, for error messages.
        inputs: The batch. Images may have their channels first or last, or no channel axis.
        kind: The kind of the inputs.

    Raises:
        InputError: `inputs` is not numeric or has too many axes.
    """
    if inputs.dtype.kind not in NUMERIC_DTYPE_KINDS or inputs.ndim > _IMAGE_NDIM:
        raise InputError(
            f"{source}: the inputs must be numeric with at most {_IMAGE_NDIM} axes, but have the "
            f"dtype {inputs.dtype} and the shape {inputs.shape}."
        )
    is_image = kind == "image"
    if is_image and _has_channels_first(inputs):
        inputs = inputs.transpose(0, 2, 3, 1)
    if inputs.ndim == 1 or (is_image and inputs.ndim == _GRAYSCALE_IMAGE_NDIM):
        inputs = inputs[..., np.newaxis]
    return inputs


def _has_channels_first(inputs: Array) -> bool:
    """The channel axis is the shorter one or, with many channels, that outside a square."""
    if inputs.ndim != _IMAGE_NDIM:
        return False
    first, middle, last = inputs.shape[1:]
    if min(first, last) > _MAX_COLOR_CHANNELS and (first == middle) != (middle == last):
        return bool(middle == last)
    return bool(first < last)


def _find_split_keys(context: ReadContext, arrays: dict[str, Array]) -> dict[str, _SplitKeys]:
    """Return the keys of each split that has inputs. The split of `x` and `y` has an empty name."""
    label = context.options.label
    input_keys = _match_keys(context, arrays, _INPUT_BASE_NAMES)
    label_keys = _match_keys(context, arrays, [label.lower()] if label else _LABEL_BASE_NAMES)
    if not input_keys or any(parse_role(name) and name not in input_keys for name in label_keys):
        raise _create_missing_array_error(context, arrays)
    return {name: _SplitKeys(key, label_keys.get(name)) for name, key in input_keys.items()}


def _match_keys(
    context: ReadContext, arrays: dict[str, Array], base_names: Sequence[str]
) -> dict[str, str]:
    """Return, by the name of the split, the key that has the first of `base_names`."""
    keys = defaultdict(list)
    for base_name in map(re.escape, base_names):
        for key in sorted(arrays):
            match = re.fullmatch(rf"{base_name}[\W_]?(.*)|(.*?)[\W_]?{base_name}", key)
            split_name = None if match is None else match[1] or match[2] or ""
            if split_name is None:
                continue
            if not split_name or parse_role(split_name) or is_requested_name(context, split_name):
                keys[split_name].append(key)
    return {split_name: split_keys[0] for split_name, split_keys in keys.items()}


def _get_examples(
    context: ReadContext, arrays: dict[str, Array], keys: _SplitKeys
) -> Examples | None:
    """Return the examples of one split, or None if it has no labels."""
    if keys.labels is None:
        return None
    inputs = arrays[keys.inputs]
    labels = arrays[keys.labels]
    if inputs.ndim == 0 or labels.ndim == 0 or len(inputs) != len(labels):
        raise InputError(
            f"{context.source}: {keys.inputs} of shape {inputs.shape} requires one label per "
            f"example, but {keys.labels} has the shape {labels.shape}."
        )
    if labels.dtype.kind == "S":
        labels = np.strings.decode(labels, errors="replace")
    if labels.shape[1:] == (1,):
        return Examples(inputs, labels[:, 0])
    return Examples(inputs, labels.argmax(1) if _is_one_hot(labels) else labels)


def _concatenate_examples(
    context: ReadContext, parts: Sequence[Examples | None]
) -> Examples | None:
    """Return the examples of all parts, or None if one has no labels."""
    labeled_parts = [part for part in parts if part is not None]
    if len(labeled_parts) < len(parts):
        return None
    if len(parts) == 1:
        return parts[0]
    shapes = {(part.x.shape[1:], part.y.shape[1:]) for part in labeled_parts}
    if len(shapes) > 1:
        raise InputError(f"{context.source}: the parts of a split have different shapes: {shapes}.")
    inputs, labels = zip(*labeled_parts, strict=True)
    return Examples(np.concatenate(inputs), np.concatenate(labels))


def _has_labels(train: Examples | None, test: Examples | None) -> bool:
    return train is not None and test is not None and not are_labels_withheld(train.y, test.y)


def _is_one_hot(labels: Array) -> bool:
    if labels.ndim != 2 or labels.size == 0:
        return False
    return bool(np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all())


def _find_split_array(
    context: ReadContext,
    arrays: dict[str, Array],
    parts: list[SplitPart[_SplitKeys]],
    examples: Examples | None,
) -> tuple[str, list[SplitPart[Array]]] | None:
    """Return the name and the parts of an array that has the split of each of the only examples."""
    if len(parts) > 1 or examples is None or context.options.split:
        return None
    for name, array in arrays.items():
        is_text_or_flag = array.dtype.kind in "biuSU"
        if name in parts[0].content or array.shape != (len(examples.y),) or not is_text_or_flag:
            continue
        values, codes = np.unique(array, return_inverse=True)
        if len(values) <= MAX_SPLIT_COUNT:
            split_names = name_row_splits(context, name, values.astype(str).tolist())
            if split_names:
                return name, list_row_parts(name, split_names, codes)
    return None


def _split_by_condition(
    context: ReadContext, arrays: dict[str, Array], examples: Examples
) -> tuple[str, Examples, Examples]:
    """Return the name of the array that `split` compares, and the training and test examples."""
    comparable_names = [
        name
        for name, array in arrays.items()
        if array.shape == (len(examples.y),) and array.dtype.kind in NUMERIC_DTYPE_KINDS
    ]
    name, is_test = evaluate_split_condition(context, comparable_names, arrays.__getitem__)
    return name, examples.select_rows(~is_test), examples.select_rows(is_test)


def _convert_to_dataset(
    context: ReadContext, train: Examples, test: Examples | None, class_names: list[str]
) -> Dataset:
    """Convert the inputs to uint8 if they are, to float64 if they require it, or to float32."""
    kind = _infer_kind(train.x)
    has_channels_first = _has_channels_first(train.x)
    train_inputs = convert_to_input_layout(context.source, train.x, kind)
    is_precise = requires_float64(train_inputs, FEATURE_REDUCTION_AXES[kind])
    float_dtype = np.float64 if is_precise else np.float32

    def convert_examples(examples: Examples) -> Examples:
        inputs = convert_to_input_layout(context.source, examples.x, kind)
        dtype = np.uint8 if inputs.dtype == np.uint8 else float_dtype
        return Examples(np.ascontiguousarray(inputs, dtype), examples.y)

    test = None if test is None else convert_examples(test)
    train = convert_examples(train)
    has_missing_cells = kind == "table" and any(
        np.isnan(examples.x).any() for examples in (train, test) if examples is not None
    )
    if has_missing_cells:
        dataset = build_imputed_dataset(context.source, train, test, class_names)
    else:
        dataset = build_dataset(context.source, kind, train, test, class_names)
    if kind == "image" and dataset.shape[-1] > _MAX_COLOR_CHANNELS:
        context.notes.append(f"Read the images as (height, width, channels) = {dataset.shape}.")
    if class_names and set(dataset.classes) - set(class_names):
        context.record_omission("array", "the labels are not indices into it", [_CLASS_NAMES_KEY])
    return replace(dataset, encoding={"channels_first": True}) if has_channels_first else dataset


def _infer_kind(inputs: Array) -> Kind:
    """Infer the kind from the axes. With three, square uint8 examples are grayscale images."""
    if inputs.ndim <= _TABLE_NDIM:
        return "table"
    if inputs.ndim >= _IMAGE_NDIM:
        return "image"
    is_square = inputs.shape[1] == inputs.shape[2]
    return "image" if is_square and inputs.dtype == np.uint8 else "signal"


def _get_class_names(arrays: dict[str, Array]) -> list[str]:
    names: list[str] = np.ravel(arrays.get(_CLASS_NAMES_KEY, [])).astype(str).tolist()
    return names


def _record_unused_arrays(
    context: ReadContext, arrays: dict[str, Array], split_keys: list[_SplitKeys], prefix: str = ""
) -> None:
    known_names = {_CLASS_NAMES_KEY, *(key for keys in split_keys for key in keys)}
    unused_names = [prefix + name for name in arrays if name not in known_names]
    context.record_omission("array", _UNUSED_ARRAY_REASON, unused_names)


def _create_missing_array_error(context: ReadContext, arrays: dict[str, Array]) -> InputError:
    return InputError(
        f"{context.source} requires the arrays x and y of each split, but has "
        f"{join_names(list(arrays)) or 'none'}. Pass the name of other labels as `label`."
    )
