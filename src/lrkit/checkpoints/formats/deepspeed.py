"""A checkpoint of a DeepSpeed engine, at any ZeRO stage. DeepSpeed itself is not required."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self, override

from lrkit.checkpoints.formats import state_tree, trainer_directory
from lrkit.checkpoints.formats.lazy_reader import LazyReader
from lrkit.checkpoints.formats.torch_archive import (
    AllowedGlobal,
    list_required_globals,
    load_archive,
    save_archive,
)
from lrkit.checkpoints.formats.zero_partitions import (
    Fragment,
    gather_parameter,
    locate_group_fragments,
    locate_parameter_fragments,
    scatter_parameters,
)
from lrkit.checkpoints.lazy_tensors import LazyTensor
from lrkit.checkpoints.reader import Framework, LearningRateHistory, TrainingProgress
from lrkit.checkpoints.weighted_sum import Term, WeightedSum
from lrkit.checkpoints.writing import OutputWriter
from lrkit.errors import InputError

_LATEST_NAME = "latest"
_STATE_FILE_GLOB = "*_states.pt"
_MODEL_FILE_NAME = "mp_rank_00_model_states.pt"
_RANK_PREFIX = "zero_pp_rank_{}_"
_OPTIMIZER_FILE_SUFFIX = "mp_rank_00_optim_states.pt"
#: The files of data parallelism. Tensor, pipeline and expert parallelism write others.
_SUPPORTED_FILE_PATTERN = re.compile(r"((bf16_)?zero_pp_rank_\d+_)?mp_rank_00_\w+_states\.pt")
_OPTIMIZER_KEY = "optimizer_state_dict"
_GROUP_PARTITIONS_KEY = "single_partition_of_fp32_groups"  # stages 1 and 2
_PARAMETER_PARTITIONS_KEY = "fp32_flat_groups"  # stage 3
#: The part of an optimizer's state that describes the float32 weights.
_PARTITION_KEYS = (
    _GROUP_PARTITIONS_KEY, _PARAMETER_PARTITIONS_KEY, "zero_stage", "partition_count",
    "group_paddings", "param_alignment_paddings", "ds_version",
)  # fmt: skip
#: The entries of a model file that are the engine's. The others are the user's `client_state`.
_ENGINE_KEYS = (
    "module", "buffer_names", "param_shapes", "frozen_param_shapes", "frozen_param_fragments",
    "shared_params", "ds_config",
)  # fmt: skip
_CLIENT_STATE_KEY = "client_state"


class _EngineObject:
    """Takes the place of DeepSpeed's classes, such as its loss scaler, whose state is unused."""

    def __init__(self, *arguments: object) -> None:
        pass


class DeepSpeedReader(LazyReader):
    """The whole parameters of a checkpoint: under ZeRO, the optimizer's float32 copies.

    The path is the directory of one tag, or a directory that contains exactly one.
    """

    format_name = "DeepSpeed checkpoint"

    def __init__(self, path: Path, framework: Framework = "numpy") -> None:
        super().__init__(path, framework)
        self._tag_directory = _find_tag_directory(path) or path
        for file_path in sorted(self._tag_directory.glob(_STATE_FILE_GLOB)):
            if not _SUPPORTED_FILE_PATTERN.fullmatch(file_path.name):
                raise InputError(
                    f"{file_path} is a shard of tensor, pipeline or expert parallelism, which is "
                    "not supported. Average the consolidated weights."
                )
        try:
            self._optimizer_files = self._load_optimizer_files()
            self._model_files = self._load_model_files()
            self._model_state = next(iter(self._model_files.values()))
            self._fragments = list(self._locate_fragments())
            self._tensors = self._gather_tensors()
        except (KeyError, IndexError, TypeError, AttributeError) as error:
            raise InputError(
                f"{self._tag_directory} does not have the layout of a DeepSpeed checkpoint "
                f"({error!r})."
            ) from error

    @classmethod
    @override
    def can_read(cls, path: Path) -> bool:
        return _find_tag_directory(path) is not None

    @staticmethod
    def is_tag_directory(path: Path) -> bool:
        """Return whether the engine's files are directly in `path`."""
        return _find_tag_directory(path) == path

    @override
    def get_progress(self) -> TrainingProgress:
        progress = trainer_directory.read_trainer_progress(self.path)
        return progress._replace(step=state_tree.find_progress(self._model_state).step)

    @override
    def read_learning_rates(self) -> LearningRateHistory:
        history = trainer_directory.read_trainer_learning_rates(self.path)
        if history != LearningRateHistory():
            return history
        contents = [self._model_state, *list(self._optimizer_files.values())[:1]]
        return state_tree.find_learning_rates(contents)

    @override
    def check_compatibility(self, other: Self) -> None:
        if bool(other._optimizer_files) != bool(self._optimizer_files):
            incomplete = other if self._optimizer_files else self
            raise InputError(
                f"The shards *{_OPTIMIZER_FILE_SUFFIX} of {incomplete._tag_directory}, with its "
                "float32 weights, are missing. Restore them."
            )

    @override
    def write_average(
        self, tensors: Mapping[str, LazyTensor], path: Path, writer: OutputWriter
    ) -> None:
        tag = self._tag_directory.absolute().name
        (path / tag).mkdir(parents=True)
        (path / _LATEST_NAME).write_text(tag, encoding="utf-8")
        trainer_directory.copy_model_files(self.path, path, {tag})
        partitions = scatter_parameters(tensors, self._fragments)
        files = {
            name: self._create_model_file(contents, tensors)
            for name, contents in self._model_files.items()
        }
        for name, contents in self._optimizer_files.items():
            state = contents[_OPTIMIZER_KEY]
            # DeepSpeed requires the last key even to load only the weights, and cannot resume.
            partition_state = {key: state[key] for key in _PARTITION_KEYS if key in state}
            files[name] = {_OPTIMIZER_KEY: partition_state | {"base_optimizer_state": {}}}

        def replace_leaf(_: state_tree.KeyPath, leaf: Any) -> Any:
            if isinstance(leaf, LazyTensor):
                return partitions.get(leaf, leaf)
            return None if isinstance(leaf, _EngineObject) else leaf

        for name, contents in files.items():
            save_archive(state_tree.map_leaves(replace_leaf, contents), path / tag / name, writer)
        writer.write_record_file(path)

    def _load_optimizer_files(self) -> dict[str, Any]:
        """Return the contents of each rank's file by name, if the engine used ZeRO."""
        first_path = min(self._tag_directory.glob(f"*{_OPTIMIZER_FILE_SUFFIX}"), default=None)
        if first_path is None:
            return {}
        state = _load_state_file(first_path)[_OPTIMIZER_KEY]
        if "zero_stage" not in state:
            return {}
        rank_counts = state["partition_count"]
        rank_count = max(rank_counts) if isinstance(rank_counts, list) else rank_counts
        prefix = first_path.name.partition("zero_")[0]
        names = [
            f"{prefix}{_RANK_PREFIX.format(rank)}{_OPTIMIZER_FILE_SUFFIX}"
            for rank in range(rank_count)
        ]
        return {name: _load_state_file(self._tag_directory / name) for name in names}

    def _load_model_files(self) -> dict[str, Any]:
        names = [_MODEL_FILE_NAME]
        if self._is_stage_3():
            ranks = range(len(self._optimizer_files))
            names = [f"{_RANK_PREFIX.format(rank)}{_MODEL_FILE_NAME}" for rank in ranks]
        elif any(self._tag_directory.glob(f"zero_*{_MODEL_FILE_NAME}")):
            raise InputError(
                f"The shards *{_OPTIMIZER_FILE_SUFFIX} of {self._tag_directory}, with its "
                "weights, are missing. Restore them."
            )
        return {name: _load_state_file(self._tag_directory / name) for name in names}

    def _list_optimizer_states(self) -> list[Any]:
        return [contents[_OPTIMIZER_KEY] for contents in self._optimizer_files.values()]

    def _is_stage_3(self) -> bool:
        return any(_PARAMETER_PARTITIONS_KEY in state for state in self._list_optimizer_states())

    def _get_partitioned_shapes(self) -> dict[str, Any]:
        groups = self._model_state["param_shapes"] if self._optimizer_files else []
        return {name: shape for group in groups for name, shape in group.items()}

    def _get_frozen_shapes(self) -> dict[str, Any]:
        """Return the shapes of the frozen parameters that are split among the model files."""
        return (self._is_stage_3() and self._model_state.get("frozen_param_shapes")) or {}

    def _locate_fragments(self) -> Iterator[Fragment]:
        states = self._list_optimizer_states()
        if self._is_stage_3():
            partitions = [state[_PARAMETER_PARTITIONS_KEY] for state in states]
            yield from locate_parameter_fragments(self._get_partitioned_shapes(), partitions)
        elif states:
            paddings = states[0].get("param_alignment_paddings")
            for index, shapes in enumerate(self._model_state["param_shapes"]):
                partitions = [state[_GROUP_PARTITIONS_KEY][index] for state in states]
                group_paddings = paddings[index] if paddings else [0] * len(shapes)
                yield from locate_group_fragments(shapes, partitions, group_paddings)
        for name, shape in self._get_frozen_shapes().items():
            files = self._model_files.values()
            partitions = [[contents["frozen_param_fragments"][name]] for contents in files]
            yield from locate_parameter_fragments({name: shape}, partitions)

    def _gather_tensors(self) -> dict[str, LazyTensor]:
        tensors = state_tree.collect_tensors(self._model_state["module"])
        fragments_by_name: dict[str, list[Fragment]] = {}
        for fragment in self._fragments:
            fragments_by_name.setdefault(fragment.name, []).append(fragment)
        for name, shape in (self._get_partitioned_shapes() | self._get_frozen_shapes()).items():
            fragments = fragments_by_name.get(name, [])
            element_count = sum(fragment.size for fragment in fragments)
            if element_count != math.prod(shape):
                raise InputError(
                    f"The shards of {self._tag_directory} contain {element_count:,} elements of "
                    f"the tensor {name!r}, expected {math.prod(shape):,}."
                )
            dtype = fragments[0].partition.dtype if fragments else "float32"
            tensors[name] = gather_parameter(tuple(shape), dtype, fragments)
        for alias, name in (self._model_state.get("shared_params") or {}).items():
            if name in tensors:
                tensors[alias] = tensors[name]
        return tensors | state_tree.collect_tensors(_get_client_state(self._model_state))

    def _create_model_file(
        self, contents: Mapping[str, Any], tensors: Mapping[str, LazyTensor]
    ) -> dict[str, Any]:
        def replace_tensor(key_path: state_tree.KeyPath, leaf: Any) -> Any:
            if not isinstance(leaf, LazyTensor) or not leaf.size:  # stage 3 stores placeholders
                return leaf
            name = state_tree.format_tensor_name(key_path)
            if tensors[name].dtype == leaf.dtype:
                return tensors[name]
            terms = (Term(tensors[name], 1.0, self.path),)  # the engine's 16-bit copy
            return WeightedSum(leaf.shape, leaf.dtype, terms, name, is_mean=False)

        engine_state = {key: contents[key] for key in _ENGINE_KEYS if key in contents}
        whole_keys = ["module"] if self._is_stage_3() else ["module", "frozen_param_fragments"]
        for key in whole_keys:
            engine_state[key] = state_tree.map_leaves(replace_tensor, contents.get(key))
        client_state = state_tree.replace_tensors(_get_client_state(contents), tensors)
        return engine_state | dict(client_state[_CLIENT_STATE_KEY])


def _get_client_state(contents: Mapping[str, Any]) -> dict[str, Any]:
    entries = {key: value for key, value in contents.items() if key not in _ENGINE_KEYS}
    return {_CLIENT_STATE_KEY: state_tree.remove_training_state(entries)}


def _load_state_file(path: Path) -> Any:
    substitutes: list[AllowedGlobal] = [
        (int if name.endswith(".ZeroStageEnum") else _EngineObject, name)
        for name in list_required_globals(path)
        if name.startswith("deepspeed.")
    ]
    return load_archive(path, substitutes)


def _find_tag_directory(path: Path) -> Path | None:
    if not path.is_dir():
        return None
    if any(path.glob(f"*mp_rank_{_STATE_FILE_GLOB}")):
        return path
    directories = {file.parent for file in path.glob(f"*/*mp_rank_{_STATE_FILE_GLOB}")}
    return directories.pop() if len(directories) == 1 else None
