"""The base class of the formats that are opened by locating their tensors."""

from collections.abc import Mapping
from typing import Any, override

import numpy as np

from lrkit.checkpoints.lazy_tensors import LazyTensor
from lrkit.checkpoints.reader import CheckpointReader, TensorInfo
from lrkit.errors import InputError, require_extra


class LazyReader(CheckpointReader):
    """A reader of `LazyTensor`s. A subclass sets `_tensors` in its constructor."""

    _tensors: Mapping[str, LazyTensor]

    @override
    def get_metadata(self) -> Mapping[str, str]:
        return {}

    @override
    def list_tensor_names(self) -> list[str]:
        return list(self._tensors)

    @override
    def describe_tensor(self, name: str) -> TensorInfo:
        return TensorInfo(self._tensors[name].shape, self._tensors[name].dtype)

    @override
    def locate_tensor(self, name: str) -> LazyTensor:
        return self._tensors[name]

    @override
    def read_tensor(self, name: str) -> Any:
        if name not in self._tensors:
            raise InputError(f"Cannot read the tensor {name!r} of {self.path}: there is none.")
        tensor = self._tensors[name]
        if self.framework == "torch":
            with require_extra("torch"):
                import torch
            return torch.from_numpy(tensor.read_array()).view(getattr(torch, tensor.dtype))
        if tensor.dtype not in np.sctypeDict:
            raise InputError(
                f"Cannot read the tensor {name!r} of {self.path}: NumPy has no {tensor.dtype}. "
                "Pass `framework='torch'`."
            )
        return tensor.read_array().view(tensor.dtype)

    @override
    def close(self) -> None:
        pass
