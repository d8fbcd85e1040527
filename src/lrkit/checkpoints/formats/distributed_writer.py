"""Writing a distributed checkpoint with PyTorch's writer, one bounded chunk at a time."""

import io
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch.distributed.checkpoint.default_planner import (
    DefaultSavePlanner,
    create_default_global_save_plan,
)
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from lrkit.checkpoints.formats.state_tree import KeyPath
from lrkit.checkpoints.lazy_tensors import (
    Box,
    LazyTensor,
    TensorSlice,
    split_into_boxes,
    split_range,
)
from lrkit.checkpoints.writing import OutputWriter

_CHUNK_SIZE = 2**24  # elements; the writer holds one chunk in memory


class _StreamingPlanner(DefaultSavePlanner):
    """Computes each chunk when the writer asks for it."""

    def __init__(
        self, tensors: Mapping[str, LazyTensor], values: Mapping[str, bytes], writer: OutputWriter
    ) -> None:
        super().__init__()
        self._tensors = tensors
        self._values = values
        self._writer = writer
        self.current_name = ""

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor | io.BytesIO:
        self.current_name = write_item.index.fqn
        if write_item.tensor_data is None:
            return io.BytesIO(self._values[self.current_name])
        tensor = self._tensors[self.current_name]
        chunk = write_item.tensor_data.chunk
        box = Box(tuple(chunk.offsets), tuple(chunk.sizes))
        part = TensorSlice(box.shape, tensor.dtype, tensor, box.get_flat_start(tensor.shape))
        return torch.from_numpy(self._writer.compute_array(part)).view(getattr(torch, part.dtype))


def save_distributed(
    tensors: Mapping[str, LazyTensor],
    values: Mapping[str, bytes],
    key_paths: Mapping[str, KeyPath],
    directory: Path,
    writer: OutputWriter,
) -> None:
    """Write a checkpoint in this process alone, also if it is a rank of a process group.

    Args:
        tensors: The tensors by flattened name.
        values: The serialized entries that are not tensors.
        key_paths: The nested keys of each name.
        directory: The directory to create.
        writer: Computes the tensors.
    """
    items = [WriteItem(MetadataIndex(name), WriteItemType.BYTE_IO) for name in values]
    items += [item for name in tensors for item in _create_write_items(name, tensors[name])]
    (plan,), metadata = create_default_global_save_plan([SavePlan(items)])
    metadata.planner_data = dict(key_paths)
    # PyTorch keeps the chunks of a file in memory until it is complete, so each gets its own.
    storage = FileSystemWriter(
        directory, single_file_per_rank=False, sync_files=False, per_thread_copy_ahead=0
    )
    storage.set_up_storage_writer(True)
    (plan,) = storage.prepare_global_plan([storage.prepare_local_plan(plan)])
    planner = _StreamingPlanner(tensors, values, writer)
    try:
        results = storage.write_data(plan, planner).wait()
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError
        with writer.report_write_errors(planner.current_name):
            raise OSError(str(error.__context__ or error)) from error
    storage.finish(metadata, [results])


def _create_write_items(name: str, tensor: LazyTensor) -> Iterator[WriteItem]:
    properties = TensorProperties(dtype=getattr(torch, tensor.dtype))
    for box in _split_into_chunks(tensor):
        chunk = ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.shape))
        data = TensorWriteData(chunk, properties, torch.Size(tensor.shape))
        yield WriteItem(MetadataIndex(name, box.offsets), WriteItemType.SHARD, tensor_data=data)


def _split_into_chunks(tensor: LazyTensor) -> Iterator[Box]:
    if tensor.size <= _CHUNK_SIZE:
        yield Box((0,) * len(tensor.shape), tensor.shape)
        return
    row_sizes = (math.prod(tensor.shape[axis + 1 :]) for axis in range(len(tensor.shape)))
    row_size = next(size for size in row_sizes if size <= _CHUNK_SIZE)
    for start, stop in split_range(tensor.size, _CHUNK_SIZE // row_size * row_size):
        yield from split_into_boxes(tensor.shape, start, stop)
