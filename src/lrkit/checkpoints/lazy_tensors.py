"""Tensors whose elements are read on demand, so that no tensor has to fit in memory."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, override

import numpy as np

from lrkit.checkpoints.dtypes import Array, get_storage_dtype
from lrkit.errors import InputError

type Shape = tuple[int, ...]

#: The elements that are processed at once. Their float64 sum fits in a CPU's cache.
BLOCK_SIZE = 2**18

# A strided read is split if it spans more than this many elements per requested element...
_MAX_SPAN_RATIO = 4
_MIN_SPLIT_SPAN = 4096  # ...unless the span is so short that another system call costs more.


@dataclass(frozen=True)
class LazyTensor(ABC):
    """A tensor that holds no values and no open file. Equal objects have the same elements.

    Attributes:
        shape: The size of each axis.
        dtype: The element type under its NumPy and PyTorch name.
    """

    shape: Shape
    dtype: str

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def byte_count(self) -> int:
        """The size of the elements in bytes."""
        return self.size * get_storage_dtype(self.dtype).itemsize

    @abstractmethod
    def read_elements(self, start: int, stop: int) -> Array:
        """Return a flat array of the elements from `start` to `stop`, in row-major order.

        The array has the storage type of `dtype` (see `get_storage_dtype`).
        """

    def read_array(self) -> Array:
        """Return all elements, with the tensor's shape and the storage type of `dtype`."""
        elements = np.empty(self.size, get_storage_dtype(self.dtype))
        for start, stop in split_range(self.size, BLOCK_SIZE):
            elements[start:stop] = self.read_elements(start, stop)
        return elements.reshape(self.shape)

    def has_same_elements(self, other: "LazyTensor") -> bool:
        """Return whether `other` has the same shape, dtype and bits."""
        if (self.shape, self.dtype) != (other.shape, other.dtype):
            return False
        return self == other or all(
            self.read_elements(*block).tobytes() == other.read_elements(*block).tobytes()
            for block in split_range(self.size, BLOCK_SIZE)
        )


@dataclass(frozen=True)
class FileTensor(LazyTensor):
    """A tensor in a file. It is read, not memory-mapped, since mapped pages stay resident.

    Attributes:
        path: The file.
        offset: The position of the first element, in bytes.
        strides: The distance along each axis in elements, or None for row-major order.
    """

    path: Path
    offset: int
    strides: Shape | None = None

    @override
    def read_elements(self, start: int, stop: int) -> Array:
        if self.strides is None:
            return self._read_span(start, stop - start)
        boxes = split_into_boxes(self.shape, start, stop)
        return np.concatenate([self._read_box(box, self.strides).ravel() for box in boxes])

    def _read_box(self, box: "Box", strides: Shape) -> Array:
        extents = [(size - 1) * stride for size, stride in zip(box.shape, strides, strict=True)]
        span = sum(extents) + 1
        if span > max(_MAX_SPAN_RATIO * math.prod(box.shape), _MIN_SPLIT_SPAN):
            axis = extents.index(max(extents))
            return np.concatenate([self._read_box(half, strides) for half in box.halve(axis)], axis)
        elements = self._read_span(_compute_flat_index(box.offsets, strides), span)
        byte_strides = [stride * elements.itemsize for stride in strides]
        return np.lib.stride_tricks.as_strided(elements, box.shape, byte_strides)

    def _read_span(self, start: int, count: int) -> Array:
        elements = np.empty(count, get_storage_dtype(self.dtype))
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + start * elements.itemsize)
                byte_count = file.readinto(elements.view(np.uint8).data)
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from error
        if byte_count != elements.nbytes:
            raise InputError(f"The checkpoint {self.path} is truncated. Restore it.")
        return elements


@dataclass(frozen=True)
class TensorSlice(LazyTensor):
    """The `size` consecutive elements of `base` from the flat index `start`, in a new shape."""

    base: LazyTensor
    start: int = 0

    @override
    def read_elements(self, start: int, stop: int) -> Array:
        return self.base.read_elements(self.start + start, self.start + stop)


class Chunk(NamedTuple):
    """A rectangular part of a tensor, and the index of its first element along each axis."""

    offsets: Shape
    tensor: LazyTensor


@dataclass(frozen=True)
class ChunkedTensor(LazyTensor):
    """A tensor that consists of disjoint `chunks`. An element outside all of them is 0."""

    chunks: tuple[Chunk, ...]

    @override
    def read_elements(self, start: int, stop: int) -> Array:
        boxes = split_into_boxes(self.shape, start, stop)
        return np.concatenate([self._read_box(box).ravel() for box in boxes])

    def _read_box(self, box: "Box") -> Array:
        elements = np.zeros(box.shape, get_storage_dtype(self.dtype))
        for offsets, tensor in self.chunks:
            overlap = box.intersect(Box(offsets, tensor.shape))
            if overlap is None:
                continue
            # The box is consecutive in the whole tensor, so the overlap is so in the chunk.
            start = overlap.subtract_offsets(offsets).get_flat_start(tensor.shape)
            chunk_elements = tensor.read_elements(start, start + math.prod(overlap.shape))
            index = overlap.subtract_offsets(box.offsets).get_slices()
            elements[index] = chunk_elements.reshape(overlap.shape)
        return elements


class Box(NamedTuple):
    """A rectangular range of indices."""

    offsets: Shape
    shape: Shape

    def get_slices(self) -> tuple[slice, ...]:
        """Return the range along each axis."""
        return tuple(slice(offset, offset + size) for offset, size in zip(*self, strict=True))

    def get_flat_start(self, tensor_shape: Shape) -> int:
        """Return the row-major index of the first element in a tensor of `tensor_shape`."""
        strides = [math.prod(tensor_shape[axis + 1 :]) for axis in range(len(tensor_shape))]
        return _compute_flat_index(self.offsets, strides)

    def subtract_offsets(self, origin: Shape) -> "Box":
        """Return the same range, relative to the index `origin`."""
        offsets = tuple(offset - base for offset, base in zip(self.offsets, origin, strict=True))
        return Box(offsets, self.shape)

    def intersect(self, other: "Box") -> "Box | None":
        """Return the indices that `other` also contains, or None if there are none."""
        offsets = []
        shape = []
        for offset, size, other_offset, other_size in zip(*self, *other, strict=True):
            start = max(offset, other_offset)
            stop = min(offset + size, other_offset + other_size)
            if stop <= start:
                return None
            offsets.append(start)
            shape.append(stop - start)
        return Box(tuple(offsets), tuple(shape))

    def halve(self, axis: int) -> Iterator["Box"]:
        """Yield the two halves along `axis`."""
        middle = self.shape[axis] // 2
        for shift, size in [(0, middle), (middle, self.shape[axis] - middle)]:
            offsets = (*self.offsets[:axis], self.offsets[axis] + shift, *self.offsets[axis + 1 :])
            yield Box(offsets, (*self.shape[:axis], size, *self.shape[axis + 1 :]))


def split_range(size: int, block_size: int) -> Iterator[tuple[int, int]]:
    """Yield the start and stop of consecutive blocks that cover `size` elements."""
    for start in range(0, size, block_size):
        yield start, min(start + block_size, size)


def split_into_boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Yield the few boxes that cover a nonempty range of row-major indices, in order."""
    if not shape:
        yield Box((), ())
        return
    row_shape = shape[1:]
    row_size = math.prod(row_shape)
    while start < stop:
        row, column = divmod(start, row_size)
        row_count = (stop - start) // row_size
        if column == 0 and row_count:
            yield Box((row, *[0] * len(row_shape)), (row_count, *row_shape))
            start += row_count * row_size
            continue
        count = min(row_size - column, stop - start)
        for box in split_into_boxes(row_shape, column, column + count):
            yield Box((row, *box.offsets), (1, *box.shape))
        start += count


def concatenate_tensors(tensors: Sequence[LazyTensor], row_count: int = 1) -> LazyTensor:
    """View each of `tensors` as a matrix of `row_count` rows, and concatenate their columns."""
    chunks = []
    column_count = 0
    for tensor in tensors:
        matrix = TensorSlice((row_count, tensor.size // row_count), tensor.dtype, tensor)
        chunks.append(Chunk((0, column_count), matrix))
        column_count += matrix.shape[1]
    return ChunkedTensor((row_count, column_count), tensors[0].dtype, tuple(chunks))


def _compute_flat_index(index: Sequence[int], strides: Sequence[int]) -> int:
    return sum(position * stride for position, stride in zip(index, strides, strict=True))
