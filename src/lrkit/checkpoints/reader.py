"""The interface that every checkpoint format implements."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

from lrkit.checkpoints.lazy_tensors import FileTensor, LazyTensor
from lrkit.checkpoints.writing import OutputWriter

type Framework = Literal["numpy", "torch"]


class TensorInfo(NamedTuple):
    """The description of a stored tensor, which is available without reading its values.

    Attributes:
        shape: The size of each axis.
        dtype: The element type under its NumPy and PyTorch name, such as `"bfloat16"`.
    """

    shape: tuple[int, ...]
    dtype: str


class TrainingProgress(NamedTuple):
    """What a checkpoint records about its position in the run.

    Attributes:
        step: The number of completed steps.
        epoch: The epoch, which orders checkpoints that have no step.
        is_average: Whether lrkit wrote the checkpoint as an average of others.
    """

    step: int | None = None
    epoch: int | None = None
    is_average: bool = False


class LearningRateHistory(NamedTuple):
    """What a checkpoint records about the learning rates of its run.

    Attributes:
        schedule: The text of the run's lrkit schedule.
        logged_rates: The learning rate at some steps, which count from 0.
        current_rate: The learning rate with which training would continue.
        scheduler_step: The count of the scheduler that saved `schedule`, if one did.
    """

    schedule: str | None = None
    logged_rates: Mapping[int, float] = {}
    current_rate: float | None = None
    scheduler_step: int | None = None


class CheckpointReader(ABC):
    """An open checkpoint whose tensors are read one at a time. Use it as a context manager.

    A reader never executes code from the checkpoint. It raises an `InputError` that names the
    path if the checkpoint is missing, truncated or corrupt. Only `read_tensor` requires it to be
    open, so any number of checkpoints can be averaged.

    Args:
        path: The checkpoint's file or directory.
        framework: The library whose array type `read_tensor` returns.
    """

    #: The name under which error messages list the format.
    format_name: ClassVar[str]

    def __init__(self, path: Path, framework: Framework = "numpy") -> None:
        self.path = path
        self.framework = framework

    @classmethod
    @abstractmethod
    def can_read(cls, path: Path) -> bool:
        """Return whether the existing file or directory at `path` has this reader's format."""

    @abstractmethod
    def get_metadata(self) -> Mapping[str, str]:
        """Return the string metadata of the checkpoint, which may be an empty mapping."""

    @abstractmethod
    def list_tensor_names(self) -> list[str]:
        """Return the names of the tensors, in storage order."""

    @abstractmethod
    def describe_tensor(self, name: str) -> TensorInfo:
        """Return the shape and dtype of `name`, one of `list_tensor_names()`."""

    def list_tensors(self) -> dict[str, TensorInfo]:
        """Return the shape and dtype of each tensor by name, without reading any values."""
        return {name: self.describe_tensor(name) for name in self.list_tensor_names()}

    @abstractmethod
    def read_tensor(self, name: str) -> Any:
        """Read one tensor into CPU memory.

        Args:
            name: One of `list_tensor_names()`.

        Returns:
            An array of the reader's `framework`, with the stored dtype. It remains valid after
            `close`. It may be memory-mapped, so copy it before modifying it.

        Raises:
            InputError: The checkpoint has no tensor `name`, or the tensor cannot be read.
        """

    @abstractmethod
    def locate_tensor(self, name: str) -> LazyTensor:
        """Return a tensor that can be read in blocks, also after `close`."""

    def get_source_path(self, name: str) -> Path:
        """Return the file that contains the tensor `name`, or else the checkpoint's directory."""
        tensor = self.locate_tensor(name)
        return tensor.path if isinstance(tensor, FileTensor) else self.path

    def verify_tensor(self, name: str) -> None:  # noqa: B027
        """Raise `InputError` if the format has a checksum of `name`, and it does not match."""

    def get_progress(self) -> TrainingProgress:
        """Return the step that the checkpoint records. Its name is not considered."""
        return TrainingProgress()

    def read_learning_rates(self) -> LearningRateHistory:
        """Return the schedule or the learning rates that the checkpoint records."""
        return LearningRateHistory()

    def list_components(self) -> list[Path]:
        """Return the relative paths of further checkpoints that are part of this one."""
        return []

    def list_notes(self) -> list[str]:
        """Return a sentence about each kind of weights that an average copies or leaves out."""
        return []

    def check_compatibility(self, other: Self) -> None:  # noqa: B027
        """Raise `InputError` if the settings of `other` rule out an average with this one."""

    def combine_factors(
        self, readers: Sequence[Self], weights: Sequence[float]
    ) -> dict[str, LazyTensor]:
        """Return the tensors of an average that are not element-wise means, such as LoRA's.

        Args:
            readers: The members that have a weight above 0.
            weights: The weight of each.
        """
        return {}

    @abstractmethod
    def write_average(
        self, tensors: Mapping[str, LazyTensor], path: Path, writer: OutputWriter
    ) -> None:
        """Write a checkpoint like this one, with other tensors and without optimizer state.

        Args:
            tensors: A replacement for each of this checkpoint's tensors.
            path: The file or directory to create.
            writer: Streams the tensors, and has the record of the members to store.
        """

    @abstractmethod
    def close(self) -> None:
        """Release the open files."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()
