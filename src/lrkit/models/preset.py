"""A built-in model, with the training settings that it was tuned with."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from lrkit.data.dataset import Kind


@dataclass(frozen=True, kw_only=True)
class ModelPreset:
    """The constructor of a built-in model, and its default training settings.

    Attributes:
        build: Builds the model from the shape of one example and the number of classes.
        data_kinds: The kinds of dataset that the model accepts, the main one first.
        schedule: The text of the default schedule.
        peak: The tuned peak learning rate, also for the schedules that `compare` runs by default.
        warmup: The warmup length of the schedules that `compare` runs by default.
        epochs: The default run length.
        max_default_steps: The approximate limit on the default run length, for large datasets.
        batch_size: The default batch size.
        optimizer: The name of the default optimizer.
        uses_airbench_muon: Whether "muon" selects airbench's variant, which requires a
            normalization layer after every convolution.
        momentum: The default momentum.
        weight_decay: The default weight decay.
        augment: The name of the default augmentation.
        label_smoothing: The label smoothing of the training loss.
        is_compute_bound: Whether the model benefits from bfloat16, threads and compilation.
        min_input_size: The minimum height and width of an image, or length of a signal.
    """

    build: Callable[[tuple[int, ...], int], nn.Module]
    data_kinds: tuple[Kind, ...]
    schedule: str
    peak: float
    warmup: str | None = None
    epochs: int
    max_default_steps: int | None = None
    batch_size: int = 128
    optimizer: str = "sgd"
    uses_airbench_muon: bool = False
    momentum: float = 0.9
    weight_decay: float = 5e-4
    augment: str = "none"
    label_smoothing: float = 0.0
    is_compute_bound: bool = False
    min_input_size: int = 1

    def get_default_epochs(self, steps_per_epoch: int) -> float:
        """Return `epochs` or, if fewer, `max_default_steps` in epochs to two significant digits."""
        step_count = self.epochs * steps_per_epoch
        if self.max_default_steps is None or step_count <= self.max_default_steps:
            return self.epochs
        return float(f"{self.max_default_steps / steps_per_epoch:.2g}")
