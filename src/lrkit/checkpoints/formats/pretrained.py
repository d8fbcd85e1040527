"""A directory of `save_pretrained` or `save_state`, such as the Trainer's checkpoint-N."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self, override

from lrkit.checkpoints.formats import trainer_directory
from lrkit.checkpoints.formats.lazy_reader import LazyReader
from lrkit.checkpoints.formats.pytorch import PyTorchReader
from lrkit.checkpoints.formats.safetensors import SUFFIX, SafetensorsReader
from lrkit.checkpoints.formats.torch_archive import has_zip_signature, list_required_globals
from lrkit.checkpoints.lazy_tensors import LazyTensor
from lrkit.checkpoints.reader import (
    CheckpointReader,
    Framework,
    LearningRateHistory,
    TrainingProgress,
)
from lrkit.checkpoints.writing import OutputWriter
from lrkit.errors import InputError

INDEX_SUFFIX = ".index.json"
SHARD_NAME_PATTERN = re.compile(r".*-\d+-of-\d+\.(safetensors|bin)")

#: The entries of config.json that may differ between models that compute the same function.
_INCIDENTAL_SETTING_PATTERN = re.compile(
    r"_.*|.*_version|(torch_)?dtype|use_cache|gradient_checkpointing|.*(drop|token_id).*"
    r"|max_position_embeddings|initializer_range|problem_type|architectures"
)


class PretrainedReader(LazyReader):
    """A model in one file or in shards, with its configuration and tokenizer."""

    format_name = "Transformers directory"
    config_name: ClassVar[str] = "config.json"
    #: In the order in which their libraries look for them.
    weight_file_names: ClassVar[tuple[str, ...]] = (
        "model.safetensors",
        "pytorch_model.bin",
        "diffusion_pytorch_model.safetensors",
        "diffusion_pytorch_model.bin",
        "pytorch_model_fsdp.bin",
    )

    def __init__(self, path: Path, framework: Framework = "numpy") -> None:
        super().__init__(path, framework)
        self._config_path = path / self.config_name
        self._config = trainer_directory.read_json_object(self._config_path)
        self._progress = trainer_directory.read_trainer_progress(path)
        entry_path = self._find_entry_path(path)
        if entry_path is None:
            raise InputError(f"The checkpoint {path} has no {self.weight_file_names[0]}.")
        self._entry_path = entry_path
        if entry_path.name.endswith(INDEX_SUFFIX):
            self._shards = _open_shards(entry_path)
        else:
            self._shards = [_open_weight_file(entry_path)]
        self._tensors = {
            name: shard.locate_tensor(name)
            for shard in self._shards
            for name in shard.list_tensor_names()
        }

    @classmethod
    @override
    def can_read(cls, path: Path) -> bool:
        return path.is_dir() and cls._find_entry_path(path) is not None

    @override
    def get_progress(self) -> TrainingProgress:
        return self._progress

    @override
    def read_learning_rates(self) -> LearningRateHistory:
        return trainer_directory.read_trainer_learning_rates(self.path)

    @override
    def list_components(self) -> list[Path]:
        files = filter(_has_readable_weights, self._list_extra_weight_files())
        subdirectories = trainer_directory.list_model_subdirectories(self.path)
        return [Path(path.name) for path in [*files, *filter(self.can_read, subdirectories)]]

    @override
    def list_notes(self) -> list[str]:
        return [
            f"{path} is left out: it has no tensors in a supported format, or requires code."
            for path in self._list_extra_weight_files()
            if not _has_readable_weights(path)
        ]

    @override
    def check_compatibility(self, other: Self) -> None:
        if other._config.get("quantization_config"):
            raise InputError(
                f"{other._config_path} has a quantization_config, and quantized weights "
                "cannot be averaged. Average the unquantized checkpoints, then quantize the result."
            )
        difference = next(self._iterate_differences(other._config, self._config), None)
        if difference:
            key, actual, expected = difference
            raise InputError(
                f"The checkpoints are of different models: {key} is {actual!r:.200} in "
                f"{other._config_path} and {expected!r:.200} in "
                f"{self._config_path}."
            )

    @override
    def write_average(
        self, tensors: Mapping[str, LazyTensor], path: Path, writer: OutputWriter
    ) -> None:
        self._write_weights(tensors, path, writer)
        writer.write_record_file(path)

    def _write_weights(
        self, tensors: Mapping[str, LazyTensor], path: Path, writer: OutputWriter
    ) -> None:
        """Create the directory `path`, with the weights and copies of the model's other files."""
        path.mkdir()
        component_names = {component.name for component in self.list_components()}
        trainer_directory.copy_model_files(self.path, path, component_names)
        if self._entry_path.name.endswith(INDEX_SUFFIX):
            (path / self._entry_path.name).write_bytes(self._entry_path.read_bytes())
        for shard in self._shards:
            shard_tensors = {name: tensors[name] for name in shard.list_tensor_names()}
            shard.write_average(shard_tensors, path / shard.path.name, writer)

    @classmethod
    def _find_entry_path(cls, directory: Path) -> Path | None:
        """Return the file with the weights, or else the index of their shards."""
        paths = (
            directory / f"{name}{suffix}"
            for name in cls.weight_file_names
            for suffix in ("", INDEX_SUFFIX)
        )
        return next(filter(Path.is_file, paths), None)

    def _list_extra_weight_files(self) -> list[Path]:
        """Return the files that may have a further part of the model, such as a head."""
        own_names = {*self.weight_file_names, *(shard.path.name for shard in self._shards)}
        return [
            path
            for path in sorted(filter(Path.is_file, self.path.iterdir()))
            if path.name not in own_names
            and trainer_directory.WEIGHT_FILE_PATTERN.fullmatch(path.name)
            and not trainer_directory.TRAINING_STATE_FILE_PATTERN.fullmatch(path.name)
            and not SHARD_NAME_PATTERN.fullmatch(path.name)
        ]

    def _is_incidental_setting(self, key: str) -> bool:
        return bool(_INCIDENTAL_SETTING_PATTERN.fullmatch(key))

    def _iterate_differences(
        self, config: Mapping[str, Any], other_config: Mapping[str, Any]
    ) -> Iterator[tuple[str, Any, Any]]:
        """Yield the settings that differ. Versions of a library differ in the ones they omit."""
        for key, value in config.items():
            other_value = other_config.get(key, value)
            if self._is_incidental_setting(key) or value == other_value:
                continue
            if isinstance(value, dict) and isinstance(other_value, dict):
                yield from self._iterate_differences(value, other_value)
            else:
                yield key, value, other_value


def _has_readable_weights(path: Path) -> bool:
    """Return whether the file `path` has tensors that lrkit reads.

    Raises:
        InputError: It is a damaged PyTorch file.
    """
    if not PyTorchReader.can_read(path):
        return path.suffix == SUFFIX
    if path.stat().st_size and not has_zip_signature(path):  # another format with that suffix
        return False
    try:
        return bool(PyTorchReader(path).list_tensor_names())
    except InputError:
        if list_required_globals(path):
            return False
        raise


def _open_weight_file(path: Path) -> CheckpointReader:
    with SafetensorsReader(path) if path.suffix == SUFFIX else PyTorchReader(path) as reader:
        return reader


def _open_shards(index_path: Path) -> list[CheckpointReader]:
    file_names = trainer_directory.read_json_object(index_path).get("weight_map")
    if not isinstance(file_names, dict):
        raise InputError(f"{index_path} is corrupt: it has no weight_map. Restore it.")
    names_by_file: dict[str, set[str]] = {}
    for name, file_name in file_names.items():
        if not isinstance(file_name, str) or Path(file_name).name != file_name:
            raise InputError(f"{index_path} is corrupt: {name!r} is not in a file beside it.")
        names_by_file.setdefault(file_name, set()).add(name)
    shards = []
    for file_name, names in sorted(names_by_file.items()):
        try:
            shard = _open_weight_file(index_path.parent / file_name)
        except InputError as error:
            raise InputError(f"Cannot read the tensor {min(names)!r}. {error}") from error
        missing_names = names.difference(shard.list_tensor_names())
        if missing_names:
            raise InputError(
                f"The shard {shard.path} lacks the tensor {min(missing_names)!r}, which "
                f"{index_path.name} lists. Restore it."
            )
        shards.append(shard)
    return shards
