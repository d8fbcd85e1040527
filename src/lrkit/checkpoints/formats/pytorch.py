"""A file of `torch.save`: a state dict, a dictionary that contains some, or Lightning's .ckpt."""

from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import override

from lrkit.checkpoints.formats import state_tree
from lrkit.checkpoints.formats._compat import has_state_dict_metadata, set_state_dict_metadata
from lrkit.checkpoints.formats.lazy_reader import LazyReader
from lrkit.checkpoints.formats.pickled_numpy import PickledArray
from lrkit.checkpoints.formats.torch_archive import has_zip_signature, load_archive, save_archive
from lrkit.checkpoints.lazy_tensors import LazyTensor
from lrkit.checkpoints.reader import Framework, LearningRateHistory, TrainingProgress
from lrkit.checkpoints.writing import RECORD_KEY, OutputWriter

SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pth.tar")


class PyTorchReader(LazyReader):
    """The model's tensors in a PyTorch file. A nested tensor's name is its keys, joined by dots."""

    format_name = "PyTorch or Lightning file"

    def __init__(self, path: Path, framework: Framework = "numpy") -> None:
        super().__init__(path, framework)
        contents = load_archive(path)
        self._progress = state_tree.find_progress(contents)
        if has_state_dict_metadata(contents, RECORD_KEY):
            self._progress = TrainingProgress(is_average=True)
        self._learning_rates = state_tree.find_learning_rates(contents)
        self._model_state = state_tree.remove_training_state(contents)
        self._tensors = state_tree.collect_tensors(self._model_state)

    @classmethod
    @override
    def can_read(cls, path: Path) -> bool:
        if not path.is_file():
            return False
        return path.name.lower().endswith(SUFFIXES) or (not path.suffix and has_zip_signature(path))

    @override
    def get_progress(self) -> TrainingProgress:
        return self._progress

    @override
    def read_learning_rates(self) -> LearningRateHistory:
        return self._learning_rates

    @override
    def list_notes(self) -> list[str]:
        names = [
            state_tree.format_tensor_name(key_path)
            for key_path, leaf in state_tree.iterate_leaves(self._model_state)
            if isinstance(leaf, PickledArray) and leaf.value.dtype.kind == "f"
        ]
        if not names:
            return []
        return [f"NumPy arrays are copied from {self.path}, not averaged: {', '.join(names):.200}."]

    @override
    def write_average(
        self, tensors: Mapping[str, LazyTensor], path: Path, writer: OutputWriter
    ) -> None:
        contents = state_tree.replace_tensors(self._model_state, tensors)
        if state_tree.is_flat_state_dict(contents):  # a further key would fail a strict load
            if not isinstance(contents, OrderedDict):
                contents = OrderedDict(contents)
            set_state_dict_metadata(contents, RECORD_KEY, {"record": writer.record_text})
        elif isinstance(contents, dict):
            contents[RECORD_KEY] = writer.record_text
        save_archive(contents, path, writer)
