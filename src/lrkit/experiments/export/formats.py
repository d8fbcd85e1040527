"""Writing an exported program to a file, and running that file with its own runtime."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.export import ExportedProgram

from lrkit.errors import InputError, require_extra
from lrkit.experiments.export.predictor import ExampleInputs
from lrkit.snapshots.structures import map_leaves

#: The name of the JSON metadata: an extra file of a .pt2, or a metadata property of an .onnx.
METADATA_NAME = "lrkit.json"

#: Protocol Buffers limit a file to 2 GiB, and PyTorch moves weights above 1.5 GiB to a second file.
_MAX_ONNX_BYTES = 1536 * 2**20

type FileRunner = Callable[[ExampleInputs], Tensor]


class ExportFormat(NamedTuple):
    """A file format.

    Attributes:
        write_file: A function of the path, the program, its example inputs and the metadata.
        open_file: Returns a function that runs the file.
    """

    write_file: Callable[[Path, ExportedProgram, ExampleInputs, str], None]
    open_file: Callable[[Path], FileRunner]


def select_format(out: Path) -> ExportFormat:
    """Return the format that the suffix of `out` names.

    Raises:
        InputError: The suffix is unknown.
        MissingExtraError: The format's libraries are not installed.
    """
    if out.suffix == ".pt2":
        return ExportFormat(_write_pt2, _open_pt2)
    if out.suffix == ".onnx":
        with require_extra("onnx"):
            import_module("onnxscript")
            import_module("onnxruntime")
        return ExportFormat(_write_onnx, _open_onnx)
    raise InputError(f"`out={out}` must end in .pt2 or .onnx.")


def _write_pt2(path: Path, program: ExportedProgram, _: ExampleInputs, metadata: str) -> None:
    # The file contains its example inputs, which for a task are the user's data.
    program.example_inputs = map_leaves(
        lambda _, leaf: torch.zeros_like(leaf) if isinstance(leaf, Tensor) else leaf,
        program.example_inputs,
    )
    # Serialized in memory, because PyTorch omits the cause of a failed write.
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files={METADATA_NAME: metadata})
    path.write_bytes(buffer.getbuffer())


def _open_pt2(path: Path) -> FileRunner:
    with path.open("rb") as file:
        module = torch.export.load(file).module()

    def run_file(inputs: ExampleInputs) -> Tensor:
        outputs: Tensor = module(*inputs.args, **inputs.kwargs)
        return outputs

    return run_file


def _write_onnx(path: Path, program: ExportedProgram, inputs: ExampleInputs, metadata: str) -> None:
    weight_bytes = sum(tensor.nbytes for tensor in program.state_dict.values())
    if weight_bytes > _MAX_ONNX_BYTES:
        raise InputError(
            f"The weights have {weight_bytes:,} bytes, but one .onnx file holds at most "
            f"{_MAX_ONNX_BYTES:,}. Export to .pt2, or pass `weights=final`."
        )
    tensors = inputs.list_tensors()
    with _silence_onnx_exporter():
        onnx_program = torch.onnx.export(
            program, input_names=list(tensors), output_names=["outputs"], verbose=False
        )
    assert onnx_program is not None
    for value, tensor in zip(onnx_program.model.graph.inputs, tensors.values(), strict=True):
        if value.shape is not None and inputs.has_batch_axis(tensor):
            onnx_program.rename_axes({str(value.shape[0]): "batch"})
    onnx_program.model.metadata_props[METADATA_NAME] = metadata
    path.write_bytes(onnx_program.model_proto.SerializeToString())


@contextmanager
def _silence_onnx_exporter() -> Iterator[None]:
    """Hide the exporter's notices about its own deprecated calls and an absent torchvision."""
    logger = logging.getLogger("torch.onnx")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logger.setLevel(previous_level)


def _open_onnx(path: Path) -> FileRunner:
    onnxruntime = import_module("onnxruntime")
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run_file(inputs: ExampleInputs) -> Tensor:
        arrays = {name: tensor.numpy() for name, tensor in inputs.list_tensors().items()}
        (outputs,) = session.run(None, arrays)
        return torch.from_numpy(outputs)

    return run_file
