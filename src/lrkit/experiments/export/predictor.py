"""The module that is exported, and example inputs to trace it and to check the file with."""

from inspect import Parameter, Signature
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim, ShapesCollection

from lrkit.data.pixels import LEVEL_COUNT
from lrkit.errors import InputError
from lrkit.snapshots.structures import collect_leaves, map_leaves
from lrkit.torch.model_utils import call_model_on_labeled_batch
from lrkit.training.scaling import Scaling
from lrkit.training.task import Task
from lrkit.training.trained import Trained

#: Tracing treats an axis of size 0 or 1 as a constant.
TRACE_BATCH_SIZE = 2
#: Other sizes than that of the trace, including the one that tracing treats specially.
CHECK_BATCH_SIZES = (1, 5)


class ExampleInputs(NamedTuple):
    """The arguments of one call of a predictor.

    Attributes:
        args: The positional arguments.
        kwargs: The keyword arguments.
        batch_size: The length of the tensors that have a batch axis.
        has_dynamic_size: Whether axes other than the batch axis may also vary.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    batch_size: int
    has_dynamic_size: bool

    def get_named_arguments(self) -> dict[str, Any]:
        """Return all arguments, the positional ones as "inputs" or as "inputs_0", "inputs_1"."""
        if len(self.args) == 1:
            return {"inputs": self.args[0], **self.kwargs}
        return {f"inputs_{index}": value for index, value in enumerate(self.args)} | self.kwargs

    def list_tensors(self) -> dict[str, Tensor]:
        """Return the tensors by name, in the order of the exported inputs."""
        leaves = collect_leaves(self.get_named_arguments())
        return {
            "_".join(map(str, path)): leaf
            for path, leaf in leaves.items()
            if isinstance(leaf, Tensor)
        }

    def has_batch_axis(self, leaf: object) -> bool:
        """Return whether `leaf` is a tensor with one row per example."""
        return isinstance(leaf, Tensor) and leaf.shape[:1] == (self.batch_size,)

    def resize_batch(self, batch_size: int) -> "ExampleInputs":
        """Return the first `batch_size` examples, which are repeated if there are too few."""
        indices = torch.arange(batch_size) % self.batch_size
        args, kwargs = map_leaves(
            lambda _, leaf: leaf[indices] if self.has_batch_axis(leaf) else leaf,
            (self.args, self.kwargs),
        )
        return ExampleInputs(args, kwargs, batch_size, self.has_dynamic_size)

    def create_dynamic_shapes(self) -> ShapesCollection:
        """Return the `dynamic_shapes` of `torch.export`, which fails if the batch is static."""
        shapes = ShapesCollection()
        for tensor in self.list_tensors().values():
            axes = [
                Dim.AUTO if self.has_dynamic_size and size >= TRACE_BATCH_SIZE else Dim.STATIC
                for size in tensor.shape
            ]
            shapes[tensor] = [Dim.DYNAMIC, *axes[1:]] if self.has_batch_axis(tensor) else axes
        return shapes


class TaskPredictor(nn.Module):
    """Maps the arguments of a run's model to probabilities or, for regression, to values."""

    def __init__(self, trained: Trained) -> None:
        super().__init__()
        self.ensemble = trained.ensemble
        self.output_spec = trained.outputs

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        outputs: Tensor = self.ensemble(*args, **kwargs)
        if self.output_spec.kind == "values":
            return outputs
        return self.output_spec.compute_probabilities(outputs)


class BuiltInPredictor(nn.Module):
    """Maps unscaled examples to class probabilities. A NaN in a table is a missing cell."""

    mean: Tensor
    std: Tensor
    fill_values: Tensor | None

    def __init__(self, trained: Trained) -> None:
        super().__init__()
        assert trained.scaling is not None
        self.predictor = TaskPredictor(trained)
        self.is_channels_first = trained.facts.get("encoding", {}).get("channels_first", False)
        self.pixel_range = trained.facts.get("encoding", {}).get("pixel_range")
        self.register_buffer("mean", trained.scaling.mean)
        self.register_buffer("std", trained.scaling.std)
        self.register_buffer("fill_values", _create_fill_values(trained, self.mean.dtype))

    def forward(self, inputs: Tensor) -> Tensor:
        if self.pixel_range:  # as `quantize_values`
            low, high = self.pixel_range
            levels = (inputs.double() - low) * (LEVEL_COUNT / (high - low))
            inputs = levels.nan_to_num().clamp(0, LEVEL_COUNT - 1).floor()
        inputs = inputs.type_as(self.mean)  # unlike `to`, this does not fix the input's dtype
        if self.is_channels_first:
            inputs = inputs.permute(0, 2, 3, 1)
        if self.fill_values is not None:
            inputs = torch.where(inputs.isnan(), self.fill_values, inputs)
        probabilities: Tensor = self.predictor(Scaling(self.mean, self.std)(inputs))
        return probabilities


def create_task_predictor(trained: Trained, inputs: ExampleInputs) -> TaskPredictor:
    """Return a predictor whose `forward` declares the parameters of `inputs`.

    `torch.export` cannot check the inputs of a loaded program that was traced through `**kwargs`.
    """

    class NamedPredictor(TaskPredictor):
        def forward(self, *args: Any, **kwargs: Any) -> Tensor:
            return super().forward(*args, **kwargs)

    names = ["self", *inputs.get_named_arguments()]
    signature = Signature([Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names])
    NamedPredictor.forward.__signature__ = signature  # type: ignore[attr-defined]
    return NamedPredictor(trained)


def generate_built_in_inputs(trained: Trained, predictor: BuiltInPredictor) -> ExampleInputs:
    """Draw inputs with the mean and the standard deviation of the training data."""
    generator = torch.Generator().manual_seed(0)
    batch_size = max(CHECK_BATCH_SIZES)
    shape = (batch_size, *trained.facts["shape"])
    if trained.facts["kind"] == "text":
        tokens = torch.randint(len(trained.classes), shape, generator=generator)
        return ExampleInputs((tokens,), {}, batch_size, has_dynamic_size=True)
    inputs = predictor.mean + predictor.std * torch.randn(shape, generator=generator)
    if predictor.pixel_range:
        low, high = predictor.pixel_range
        inputs = low + (inputs.floor() + 0.5) * ((high - low) / LEVEL_COUNT)
    if predictor.is_channels_first:
        inputs = inputs.permute(0, 3, 1, 2).contiguous()
    return ExampleInputs((inputs,), {}, batch_size, has_dynamic_size=False)


def read_task_inputs(task: Task) -> ExampleInputs:
    """Return the model's arguments in the first batch of the task's test loader.

    Raises:
        InputError: The batch has no tensor for the model.
    """
    (args, kwargs), _ = call_model_on_labeled_batch(
        lambda *args, **kwargs: (args, kwargs), next(iter(task.test))
    )
    inputs = ExampleInputs(args, kwargs, batch_size=0, has_dynamic_size=True)
    batch_sizes = [len(tensor) for tensor in inputs.list_tensors().values() if tensor.ndim]
    if not batch_sizes:
        raise InputError("The task's model takes no batch of tensors, so it cannot be exported.")
    return inputs._replace(batch_size=batch_sizes[0])


def replace_flags_with_constants(model: nn.Module) -> None:
    """Replace each scalar Boolean buffer by its value, as tracing cannot branch on a tensor."""
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.dtype == torch.bool and buffer.ndim == 0:
                delattr(module, name)
                setattr(module, name, bool(buffer))


def _create_fill_values(trained: Trained, dtype: torch.dtype) -> Tensor | None:
    """Return the value of a missing cell by feature, which is NaN if the run has none for it."""
    fill_values = trained.facts.get("encoding", {}).get("fill_values")
    if not fill_values:
        return None
    values = [fill_values.get(feature, torch.nan) for feature in trained.facts["features"]]
    return torch.tensor(values, dtype=dtype)
