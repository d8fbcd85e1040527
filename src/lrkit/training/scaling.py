"""The normalization that converts raw examples to the inputs of a built-in model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from lrkit.atomic_io import write_atomically
from lrkit.checkpoints import open_checkpoint
from lrkit.data.dataset import FEATURE_REDUCTION_AXES, Dataset

_MAX_PIXEL_VALUE = 255.0
#: Images and signals with more values than this are subsampled to estimate their statistics.
_STATISTICS_SAMPLE_SIZE = 10_000_000


@dataclass(frozen=True)
class Scaling:
    """The function `(raw - mean) / std`. It also moves an image's channels to the first axis.

    It computes in the dtype of `mean`, and returns float32. That dtype is float64 for data whose
    variation float32 cannot resolve, such as timestamps.
    """

    mean: Tensor
    std: Tensor

    @classmethod
    def from_dataset(cls, dataset: Dataset, augmentation: str | None) -> Self:
        """Estimate the statistics from the training split.

        Text is not scaled. With the augmentation "paper", pixels are scaled to [0, 1] and the mean
        of each pixel is subtracted, as in the SGDR paper.
        """
        inputs = dataset.train.x
        if dataset.kind == "text":
            return cls(torch.tensor(0.0), torch.tensor(1.0))
        dtype = torch.float64 if inputs.dtype == np.float64 else torch.float32
        if augmentation == "paper":
            pixel_means = inputs.mean(0, dtype=np.float64)
            return cls(torch.tensor(pixel_means, dtype=dtype), torch.tensor(_MAX_PIXEL_VALUE))
        if dataset.kind != "table":
            stride = max(inputs.size // _STATISTICS_SAMPLE_SIZE, 1)
            inputs = inputs[::stride]
        axes = FEATURE_REDUCTION_AXES[dataset.kind]
        mean = inputs.mean(axes, np.float64, keepdims=True)[0]
        std = inputs.std(axes, np.float64, keepdims=True)[0]
        if dtype == torch.float64:  # the mean of a constant is rounded, so its `std` is not 0
            std *= np.ptp(inputs, axes, keepdims=True)[0] > 0
        nonzero_std = np.where(std > 0, std, 1)
        return cls(torch.tensor(mean, dtype=dtype), torch.tensor(nonzero_std, dtype=dtype))

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Read a file that `write_file` wrote, or raise an `InputError` if it is corrupt."""
        with open_checkpoint(path, "torch") as reader:
            return cls(reader.read_tensor("mean"), reader.read_tensor("spread"))

    def write_file(self, path: Path) -> None:
        """Write the statistics atomically, in the safetensors format."""
        with write_atomically(path) as temporary_path:
            tensors = {"mean": self.mean, "spread": self.std}
            temporary_path.write_bytes(safetensors.torch.save(tensors))

    def to(self, device: torch.device) -> "Scaling":
        """Return a copy whose statistics are on `device`."""
        return Scaling(self.mean.to(device), self.std.to(device))

    def __call__(self, raw_inputs: Tensor) -> Tensor:
        inputs = (raw_inputs.to(self.mean.dtype) - self.mean).div_(self.std).float()
        is_image_batch = inputs.ndim == 4
        return inputs.permute(0, 3, 1, 2) if is_image_batch else inputs
