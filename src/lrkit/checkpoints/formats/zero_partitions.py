"""Where DeepSpeed's ZeRO stores each parameter in the flat partitions of its ranks.

The layout is that of `deepspeed.utils.zero_to_fp32`, which loads its files as unrestricted
pickles and holds the whole model.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from lrkit.checkpoints.lazy_tensors import Chunk, ChunkedTensor, LazyTensor, Shape, TensorSlice


class Fragment(NamedTuple):
    """The `size` elements of the parameter `name` from `start`, stored in a flat `partition`."""

    name: str
    start: int
    size: int
    partition: LazyTensor
    partition_start: int


def locate_group_fragments(
    shapes: Mapping[str, Shape], partitions: Sequence[LazyTensor], paddings: Sequence[int]
) -> Iterator[Fragment]:
    """Yield the fragments of stages 1 and 2, which split each flattened group among the ranks."""
    offset = 0
    for (name, shape), padding in zip(shapes.items(), paddings, strict=True):
        yield from _locate_range(name, 0, math.prod(shape), partitions, offset)
        offset += math.prod(shape) + padding


def locate_parameter_fragments(
    shapes: Mapping[str, Shape], partitions_by_rank: Sequence[Sequence[LazyTensor]]
) -> Iterator[Fragment]:
    """Yield the fragments of stage 3, which splits each parameter evenly among the ranks."""
    offset = 0
    for name, shape in shapes.items():
        size = math.prod(shape)
        rank_size = -(-size // len(partitions_by_rank))
        for rank, partitions in enumerate(partitions_by_rank):
            start = rank * rank_size
            yield from _locate_range(name, start, min(rank_size, size - start), partitions, offset)
        offset += rank_size


def gather_parameter(shape: Shape, dtype: str, fragments: Sequence[Fragment]) -> LazyTensor:
    """Return the parameter that consists of `fragments`."""
    chunks = tuple(
        Chunk((start,), TensorSlice((size,), dtype, partition, partition_start))
        for _, start, size, partition, partition_start in fragments
    )
    return TensorSlice(shape, dtype, ChunkedTensor((math.prod(shape),), dtype, chunks))


def scatter_parameters(
    parameters: Mapping[str, LazyTensor], fragments: Sequence[Fragment]
) -> dict[LazyTensor, LazyTensor]:
    """Return a replacement for each partition, with the values of `parameters`."""
    chunks: dict[LazyTensor, list[Chunk]] = {}
    for name, start, size, partition, partition_start in fragments:
        part = TensorSlice((size,), partition.dtype, parameters[name], start)
        chunks.setdefault(partition, []).append(Chunk((partition_start,), part))
    return {
        partition: ChunkedTensor(partition.shape, partition.dtype, tuple(partition_chunks))
        for partition, partition_chunks in chunks.items()
    }


def _locate_range(
    name: str, start: int, size: int, partitions: Sequence[LazyTensor], offset: int
) -> Iterator[Fragment]:
    """Yield the fragments of `size` elements at `offset` in the concatenated `partitions`."""
    for partition in partitions:
        first_index = max(offset, 0)
        count = min(offset + size, partition.size) - first_index
        if count > 0:
            yield Fragment(name, start + first_index - offset, count, partition, first_index)
        offset -= partition.size
