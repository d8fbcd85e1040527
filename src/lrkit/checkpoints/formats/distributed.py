"""A directory of `torch.distributed.checkpoint`, as FSDP's trainers write it."""

import io
import os
import pickle
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple, override

from lrkit.checkpoints.formats import state_tree, trainer_directory
from lrkit.checkpoints.formats._compat import DISTRIBUTED_METADATA_GLOBALS
from lrkit.checkpoints.formats.lazy_reader import LazyReader
from lrkit.checkpoints.formats.pytorch import PyTorchReader
from lrkit.checkpoints.formats.torch_archive import load_embedded_archive, load_plain_data
from lrkit.checkpoints.lazy_tensors import Chunk, ChunkedTensor, LazyTensor
from lrkit.checkpoints.reader import Framework, LearningRateHistory, TrainingProgress
from lrkit.checkpoints.writing import OutputWriter
from lrkit.errors import InputError, require_extra

_METADATA_NAME = ".metadata"
_SHARD_GLOB = "*.distcp"
_LIGHTNING_STATE_NAME = "meta.pt"
#: Where the data is in a checkpoint: at its top, or where Accelerate and the Trainer put it.
_DATA_DIRECTORY_NAMES = (".", "pytorch_model_fsdp_0")
_PATH_GLOBALS = frozenset({"pathlib.PosixPath", "pathlib._local.PosixPath"})


class _Item(NamedTuple):
    """The position of one `torch.save` archive: a chunk of a tensor, or any other value."""

    path: Path
    offset: int
    length: int


class DistributedReader(LazyReader):
    """The model's tensors in a distributed checkpoint, whatever its sharding."""

    format_name = "torch.distributed.checkpoint directory"

    def __init__(self, path: Path, framework: Framework = "numpy") -> None:
        super().__init__(path, framework)
        self._data_directory = _find_data_directory(path) or path
        self._metadata = _load_metadata(self._data_directory / _METADATA_NAME)
        self._items = {
            (index.fqn, tuple(index.offset or ())): self._create_item(storage)
            for index, storage in self._metadata.storage_data.items()
        }
        entries = self._metadata.state_dict_metadata
        key_paths = self._metadata.planner_data or {}
        self._key_paths = {name: tuple(key_paths.get(name, (name,))) for name in entries}
        for name, offsets in sorted(self._items, key=lambda key: not self._is_tensor(key[0])):
            self._get_item(name, offsets)  # every shard is complete
        self._tree = state_tree.build_tree(
            (keys, self._read_leaf(name)) for name, keys in self._key_paths.items()
        )
        model_state = state_tree.remove_training_state(self._tree)
        self._model_names = [
            name for name, keys in self._key_paths.items() if state_tree.has_leaf(model_state, keys)
        ]
        lightning_path = path / _LIGHTNING_STATE_NAME
        self._lightning_state = PyTorchReader(lightning_path) if lightning_path.exists() else None

    @classmethod
    @override
    def can_read(cls, path: Path) -> bool:
        return _find_data_directory(path) is not None

    @override
    def get_progress(self) -> TrainingProgress:
        progress = trainer_directory.read_trainer_progress(self.path)
        if progress.is_average or progress.step is not None:
            return progress
        if self._lightning_state:
            return self._lightning_state.get_progress()
        return state_tree.find_progress(self._tree)

    @override
    def read_learning_rates(self) -> LearningRateHistory:
        if self._lightning_state:
            return self._lightning_state.read_learning_rates()
        if self._data_directory != self.path:
            return trainer_directory.read_trainer_learning_rates(self.path)
        return state_tree.find_learning_rates(self._tree)

    @override
    def write_average(
        self, tensors: Mapping[str, LazyTensor], path: Path, writer: OutputWriter
    ) -> None:
        from lrkit.checkpoints.formats.distributed_writer import save_distributed

        values = {name: self._read_value(name) for name in self._model_names if name not in tensors}
        key_paths = {name: self._key_paths[name] for name in self._model_names}
        data_directory = path / self._data_directory.relative_to(self.path)
        save_distributed(tensors, values, key_paths, data_directory, writer)
        trainer_directory.copy_model_files(self.path, path, set())
        if self._lightning_state:
            state = self._lightning_state
            state_tensors = {name: state.locate_tensor(name) for name in state.list_tensor_names()}
            state.write_average(state_tensors, path / _LIGHTNING_STATE_NAME, writer)
        writer.write_record_file(path)

    @cached_property
    def _tensors(self) -> dict[str, LazyTensor]:  # type: ignore[override]
        """The tensors. Locating them reads the header of every chunk, so it waits until needed."""
        return {
            name: self._locate_chunks(name) for name in self._model_names if self._is_tensor(name)
        }

    def _is_tensor(self, name: str) -> bool:
        return hasattr(self._metadata.state_dict_metadata[name], "chunks")

    def _create_item(self, storage: Any) -> _Item:
        if Path(storage.relative_path).name != storage.relative_path:
            raise InputError(f"{self.path} is corrupt: {storage.relative_path} is outside of it.")
        return _Item(self._data_directory / storage.relative_path, storage.offset, storage.length)

    def _read_leaf(self, name: str) -> Any:
        """Return a tensor without its chunks, a value of built-in types, or else None."""
        if self._is_tensor(name):
            return ChunkedTensor((), "", ())
        item = self._get_item(name, ())
        with item.path.open("rb") as file:
            return load_plain_data(_FileWindow(file, item))

    def _get_item(self, name: str, offsets: tuple[int, ...]) -> _Item:
        item = self._items.get((name, offsets))
        if item is None:
            raise InputError(f"The metadata of {self.path} is corrupt: {name!r} has no storage.")
        if not item.path.exists() or item.path.stat().st_size < item.offset + item.length:
            raise InputError(
                f"The shard {item.path}, which contains {name!r}, is missing or truncated. "
                "Restore it."
            )
        return item

    def _load_item(self, name: str, offsets: tuple[int, ...]) -> Any:
        item = self._get_item(name, offsets)
        with item.path.open("rb") as file:
            return load_embedded_archive(_FileWindow(file, item), item.path, item.offset)

    def _read_value(self, name: str) -> bytes:
        """Return the archive of a value that is not a tensor, after checking that it is inert."""
        if state_tree.collect_tensors(self._load_item(name, ())):
            raise InputError(
                f"The entry {name!r} of {self.path} is a pickle that contains tensors, which "
                "cannot be averaged. Save with flatten_state_dict=True."
            )
        item = self._get_item(name, ())
        with item.path.open("rb") as file:
            return _FileWindow(file, item).read()

    def _locate_chunks(self, name: str) -> LazyTensor:
        entry = self._metadata.state_dict_metadata[name]
        dtype = str(entry.properties.dtype).removeprefix("torch.")
        chunks = []
        for chunk in entry.chunks:
            if 0 in chunk.sizes:
                continue
            tensor = self._load_item(name, tuple(chunk.offsets))
            is_tensor = isinstance(tensor, LazyTensor)
            if is_tensor and (tensor.shape, tensor.dtype) == (tuple(chunk.sizes), dtype):
                chunks.append(Chunk(tuple(chunk.offsets), tensor))
        whole_tensor = ChunkedTensor(tuple(entry.size), dtype, tuple(chunks))
        element_count = sum(chunk.tensor.size for chunk in chunks)
        if element_count != whole_tensor.size:
            raise InputError(
                f"The shards of {self.path} contain {element_count:,} elements of the tensor "
                f"{name!r}, expected {whole_tensor.size:,}. Restore the checkpoint."
            )
        return whole_tensor


class _FileWindow(io.RawIOBase, IO[bytes]):
    """The bytes of one item, as a file of their own."""

    def __init__(self, file: io.BufferedReader, item: _Item) -> None:
        self._file = file
        self._item = item
        file.seek(item.offset)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        start = self._item.offset
        origins = {os.SEEK_SET: start, os.SEEK_CUR: self._file.tell()}
        return self._file.seek(origins.get(whence, start + self._item.length) + offset) - start

    def readinto(self, buffer: Any) -> int:
        remaining_bytes = max(self._item.length - self.tell(), 0)
        return self._file.readinto(memoryview(buffer)[:remaining_bytes])


class _MetadataUnpickler(pickle.Unpickler):
    """Constructs only the data classes of the metadata, where PyTorch's reader runs any code."""

    def find_class(self, module: str, name: str) -> Any:
        import torch

        if f"{module}.{name}" in _PATH_GLOBALS:
            return Path
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and f"{module}.{name}" not in DISTRIBUTED_METADATA_GLOBALS:
            raise pickle.UnpicklingError(
                f"it requires running {module}.{name}, and lrkit runs no code from a file"
            )
        return super().find_class(module, name)


def _find_data_directory(path: Path) -> Path | None:
    for directory in (path / name for name in _DATA_DIRECTORY_NAMES):
        if (directory / _METADATA_NAME).is_file() or any(directory.glob(_SHARD_GLOB)):
            return directory
    return None


def _load_metadata(path: Path) -> Any:
    with require_extra("torch"):
        from torch.distributed.checkpoint.metadata import Metadata

    try:
        with path.open("rb") as file:
            metadata = _MetadataUnpickler(file).load()
    except Exception as error:  # a damaged pickle can raise an error of any type
        raise InputError(f"Cannot load {path}: {error}.") from error
    if not isinstance(metadata, Metadata) or not isinstance(metadata.storage_data, dict):
        raise InputError(f"{path} is not the metadata of a distributed checkpoint.")
    return metadata
