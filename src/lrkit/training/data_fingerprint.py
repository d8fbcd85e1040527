"""Fingerprints of the data behind a user's loader, at a bounded cost.

There are two sources. The arrays and lists that the dataset holds are read directly, so shuffling
and augmentation do not affect them. The first batches cover data that is read from files or
generated; a part of them that differs between two seeded passes is random, and is left out.
"""

import json
import math
import os
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from numbers import Number
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler, TensorDataset

from lrkit.runs.records import Fingerprint
from lrkit.training.loaders import seed_loader

#: Larger arrays and longer lists are sampled at a regular stride. CIFAR-10 is read whole.
_MAX_ARRAY_ELEMENTS = 2**28
_MAX_LIST_ITEMS = 2**20
#: A larger column of an Arrow table has images or long texts, and is not converted.
_MAX_COLUMN_BYTES = 2**26
#: This bounds the copy that a conversion makes.
_CHUNK_ELEMENTS = 2**22
#: A list of items of different types or shapes is read item by item, which is slower.
_MAX_IRREGULAR_ITEMS = 2**17
#: The examples of a list have at most this many fields. Longer items are sequences.
_MAX_FIELD_COUNT = 16
#: Of the files that a dataset lists, this many have their size compared, and the first also
#: their contents, up to this many bytes.
_MAX_FILE_COUNT = 2**16
_MAX_FILE_BYTES = 2**28
_MAX_BATCH_COUNT = 32
_LARGE_BATCH_COUNT = 4
_LARGE_BATCH_ELEMENTS = 2**18
#: Floating-point data is projected on fixed weights and not hashed, because its preprocessing
#: rounds differently on another processor or thread count. The length is prime, so that it is no
#: multiple of a row's.
_PROJECTION_LENGTH = 65_521
#: About 20 times the change in the projection that float32 rounding causes, relative to the norm.
_PROJECTION_TOLERANCE = 2e-6

type _Leaf = tuple[str, Any]


def compute_data_fingerprints(loader: Any) -> dict[str, Fingerprint]:
    """Return a fingerprint of every part of the loader's data that is not random.

    A key also names the conditions under which its value is reproducible, so two results are
    compared at the keys that they have in common.
    """
    held_fingerprints = _compute_fingerprints(_iterate_held_data(loader))
    if isinstance(loader, list | tuple) or type(getattr(loader, "dataset", None)) is TensorDataset:
        return held_fingerprints
    batch_fingerprints = _fingerprint_first_batches(loader)
    # An attribute that iteration changes is a cache, or is shuffled in place.
    return _select_reproduced(held_fingerprints, _iterate_held_data(loader)) | batch_fingerprints


def is_same_fingerprint(first: Fingerprint, second: Fingerprint) -> bool:
    """Return whether two fingerprints are equal up to floating-point rounding."""
    tolerance = _PROJECTION_TOLERANCE * first["norm"]
    is_close = abs(first["projection"] - second["projection"]) <= tolerance
    return is_close and first["checksum"] == second["checksum"]


class _Accumulator:
    """Builds the fingerprint of a sequence of arrays and scalars."""

    # The legacy generator's stream is the same in every version of NumPy.
    _weights = np.random.RandomState(0).uniform(0.5, 1.5, _PROJECTION_LENGTH)
    _weights *= np.random.RandomState(1).choice([-1, 1], _PROJECTION_LENGTH)

    def __init__(self) -> None:
        self._checksum = 0
        self._projection = 0.0
        self._square_sum = 0.0
        self._element_count = 0

    def add_value(self, value: Any) -> None:
        if not isinstance(value, Tensor | np.ndarray | np.generic | float):
            self._checksum = zlib.crc32(json.dumps(value, default=str).encode(), self._checksum)
            return
        self._checksum = zlib.crc32(str(list(np.shape(value))).encode(), self._checksum)
        for elements in _iterate_chunks(value):
            if elements.dtype.kind == "f":
                self._project_elements(elements)
            else:
                self._checksum = zlib.crc32(elements.view(np.uint8).data, self._checksum)

    def get_fingerprint(self) -> Fingerprint:
        norm = math.sqrt(self._square_sum)
        return {"checksum": self._checksum, "projection": self._projection, "norm": norm}

    def _project_elements(self, elements: np.ndarray[Any, Any]) -> None:
        start = 0
        while start < len(elements):
            block_index, offset = divmod(self._element_count, _PROJECTION_LENGTH)
            block = elements[start : start + _PROJECTION_LENGTH - offset].astype(np.float64)
            is_regular = np.abs(block) < np.finfo(np.float32).max  # excludes NaN and mask values
            if not is_regular.all():
                self._checksum = zlib.crc32(is_regular.data, self._checksum)
                block[~is_regular] = 0
            block_weight = self._weights[block_index % _PROJECTION_LENGTH]
            self._projection += float(block @ self._weights[offset:][: len(block)] * block_weight)
            self._square_sum += float(block @ block)
            self._element_count += len(block)
            start += len(block)


def _iterate_chunks(value: Any) -> Iterator[np.ndarray[Any, Any]]:
    """Yield the elements of evenly spaced rows of an array or tensor, a few rows at a time."""
    element_count = _count_elements(value)
    if element_count <= _CHUNK_ELEMENTS:
        yield _flatten_array(value)
        return
    rows = value[:: math.ceil(element_count / _MAX_ARRAY_ELEMENTS)]
    chunk_row_count = math.ceil(_CHUNK_ELEMENTS * len(value) / element_count)
    for start in range(0, len(rows), chunk_row_count):
        yield _flatten_array(rows[start : start + chunk_row_count])


def _flatten_array(value: Any) -> np.ndarray[Any, Any]:
    if isinstance(value, Tensor):
        is_narrow_float = value.is_floating_point() and value.itemsize < 4
        value = (value.float() if is_narrow_float else value).numpy(force=True)
    return np.ascontiguousarray(value).reshape(-1)


def _compute_fingerprints(leaves: Iterable[_Leaf]) -> dict[str, Fingerprint]:
    accumulators: dict[str, _Accumulator] = defaultdict(_Accumulator)
    for key, value in leaves:
        accumulators[key].add_value(value)
    return {key: accumulator.get_fingerprint() for key, accumulator in accumulators.items()}


def _iterate_leaves(key: str, value: Any) -> Iterator[_Leaf]:
    """Yield the arrays and scalars in nested containers. Other objects are skipped."""
    if isinstance(value, Tensor):
        if _is_dense(value):
            yield key, value
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield key, value
    elif isinstance(value, str | PurePath):
        yield key, _normalize_text(value)
    elif isinstance(value, Number):
        yield key, value
    elif isinstance(value, Mapping):
        yield from _iterate_items(key, list(value.values()))
    elif isinstance(value, list | tuple):
        yield from _iterate_items(key, value)
    elif isinstance(value, np.ndarray):
        yield from _iterate_items(key, _sample_items(value.ravel(), _MAX_LIST_ITEMS).tolist())
    elif hasattr(value, "itercolumns"):  # a table of Arrow or of Hugging Face Datasets
        for column in value.itercolumns():
            if column.nbytes <= _MAX_COLUMN_BYTES:
                yield from _iterate_leaves(key, column)
    elif hasattr(value, "to_numpy"):  # a data frame, or a column of pandas, Polars or Arrow
        yield from _iterate_leaves(key, np.asarray(value))


def _iterate_items(key: str, items: Sequence[Any]) -> Iterator[_Leaf]:
    """Yield the leaves of a sequence. A column of numbers or of texts is one leaf, for speed."""
    items = _sample_items(items, _MAX_LIST_ITEMS)
    item_types = set(map(type, items))
    is_numeric = all(issubclass(item_type, Number | np.bool_) for item_type in item_types)
    numbers = np.array(items) if is_numeric else None
    if numbers is not None and not numbers.dtype.hasobject:
        yield key, numbers
    elif all(issubclass(item_type, str | PurePath) for item_type in item_types):
        yield key, "\n".join(map(_normalize_text, items))
        if all(map(os.path.isfile, (items[0], items[-1]))):
            yield f"{key}.files", _compute_file_checksum(_sample_items(items, _MAX_FILE_COUNT))
    elif _are_small_arrays(items, item_types):
        yield key, torch.stack(list(items)) if item_types == {Tensor} else np.stack(items)
    elif _are_records(items, item_types):
        records = [item.values() for item in items] if item_types == {dict} else items
        for column in zip(*records, strict=True):
            yield from _iterate_items(key, column)
    else:
        element_count = 0
        for item in _sample_items(items, _MAX_IRREGULAR_ITEMS):
            for leaf in _iterate_leaves(key, item):
                yield leaf
                element_count += _count_elements(leaf[1])
            if element_count > _MAX_ARRAY_ELEMENTS:
                return


def _are_small_arrays(items: Sequence[Any], item_types: set[type]) -> bool:
    """Return whether `items` are dense arrays or tensors of one shape, and cheap to stack."""
    if item_types == {Tensor}:
        is_dense = all(map(_is_dense, items))
    else:
        is_dense = item_types == {np.ndarray} and not items[0].dtype.hasobject
    return (
        is_dense
        and len(items) * _count_elements(items[0]) <= _CHUNK_ELEMENTS
        and len({(item.shape, item.dtype, item.device) for item in items}) == 1
    )


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _are_records(items: Sequence[Any], item_types: set[type]) -> bool:
    """Return whether all `items` are tuples, lists or dictionaries with the same few fields."""
    if item_types not in ({tuple}, {list}, {dict}):
        return False
    return len(set(map(len, items))) == 1 and len(items[0]) <= _MAX_FIELD_COUNT


def _compute_file_checksum(paths: Sequence[str | PurePath]) -> int:
    checksum = 0
    total_bytes = 0
    for path in map(Path, paths):
        with suppress(OSError, ValueError):  # a dataset may skip the files that it cannot read
            size = path.stat().st_size
            total_bytes += size
            contents = path.read_bytes() if total_bytes <= _MAX_FILE_BYTES else str(size).encode()
            checksum = zlib.crc32(contents, checksum)
    return checksum


def _sample_items(items: Any, max_count: int) -> Any:
    return items[:: max(math.ceil(len(items) / max_count), 1)]


def _count_elements(value: Any) -> int:
    return math.prod(getattr(value, "shape", ()))


def _normalize_text(text: str | PurePath) -> str:
    """Return `text` or, for an absolute path, the file's name, because the data may have moved."""
    text = str(text)
    return text.rpartition("/")[2] if text.startswith("/") else text


def _iterate_held_data(loader: Any) -> Iterator[_Leaf]:
    """Yield the data that a loader or its dataset holds in memory."""
    if isinstance(loader, list | tuple):
        yield from _iterate_leaves("batches", loader)
    elif isinstance(loader, DataLoader):
        yield "batch_size", loader.batch_size
        if isinstance(loader.sampler, SubsetRandomSampler):
            yield "sampler", np.asarray(loader.sampler.indices)
        yield from _iterate_dataset("dataset", loader.dataset, {id(loader.dataset)})
    else:
        yield from _iterate_dataset("loader", loader, {id(loader)})


def _iterate_dataset(key: str, dataset: Any, visited_ids: set[int]) -> Iterator[_Leaf]:
    """Yield the attributes of `dataset`, and of those that it wraps, that hold its examples."""
    if isinstance(dataset, list | tuple | Tensor | np.ndarray):
        yield from _iterate_leaves(key, dataset)
        return
    example_count = 1
    with suppress(TypeError, NotImplementedError):  # a stream has no length
        example_count = len(dataset)
    yield f"{key}.length", example_count
    for name, attribute in getattr(dataset, "__dict__", {}).items():
        for part in _split_attribute(attribute, example_count):
            if isinstance(part, Dataset) and id(part) not in visited_ids:
                visited_ids.add(id(part))
                yield from _iterate_dataset(f"{key}.{name}", part, visited_ids)
            elif _has_item_per_example(part, example_count):
                yield from _iterate_leaves(f"{key}.{name}", part)


def _split_attribute(attribute: Any, example_count: int) -> list[Any]:
    """Return the items of a container of columns or of datasets, or else the attribute itself."""
    if isinstance(attribute, Mapping):
        return list(attribute.values())
    if not (isinstance(attribute, list | tuple) and attribute):
        return [attribute]
    is_container = len(attribute) < example_count or isinstance(attribute[0], Dataset)
    return list(attribute) if is_container else [attribute]


def _has_item_per_example(value: Any, example_count: int) -> bool:
    shape = (len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", None)
    return isinstance(shape, tuple) and len(shape) > 0 and shape[0] >= example_count


def _fingerprint_first_batches(loader: Any) -> dict[str, Fingerprint]:
    """Return the fingerprints of the fields of the first batches that two passes reproduce."""
    # A loader that continues one stream would lose the batches that are read, so it is tested
    # with a single batch first. Workers read their own copies, and are slow to start.
    batch_counts = (
        [_MAX_BATCH_COUNT] if getattr(loader, "num_workers", 0) else [1, _MAX_BATCH_COUNT]
    )
    for batch_count in batch_counts:
        fingerprints = _compute_fingerprints(_iterate_batch_leaves(loader, batch_count))
        fingerprints = _select_reproduced(fingerprints, _iterate_batch_leaves(loader, batch_count))
        if not fingerprints:
            break
    return fingerprints


def _select_reproduced(
    fingerprints: dict[str, Fingerprint], repeated_leaves: Iterable[_Leaf]
) -> dict[str, Fingerprint]:
    repetitions = _compute_fingerprints(repeated_leaves)
    return {key: value for key, value in fingerprints.items() if repetitions.get(key) == value}


def _iterate_batch_leaves(loader: Any, max_batch_count: int) -> Iterator[_Leaf]:
    seed_loader(loader, seed=0, pass_index=0)
    batches = map(_list_batch_leaves, loader)
    first_leaves = next(batches, [])
    is_large = sum(_count_elements(value) for _, value in first_leaves) > _LARGE_BATCH_ELEMENTS
    batch_count = min(max_batch_count, _LARGE_BATCH_COUNT) if is_large else max_batch_count
    # Each worker has its own seed, so augmentation depends on their number.
    prefix = f"{batch_count} batches, {getattr(loader, 'num_workers', 0)} workers"
    for key, value in chain(first_leaves, chain.from_iterable(islice(batches, batch_count - 1))):
        yield f"{prefix}, field {key}", value


def _list_batch_leaves(batch: Any) -> list[_Leaf]:
    if not isinstance(batch, Mapping):
        batch = dict(enumerate(batch)) if isinstance(batch, list | tuple) else {0: batch}
    return [leaf for name, value in batch.items() for leaf in _iterate_leaves(str(name), value)]
