"""Exporting a run: selecting its weights, tracing them, and checking the file."""

import json
import math
import os
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from lrkit.atomic_io import write_atomically
from lrkit.errors import InputError
from lrkit.experiments.ensembles.pooling import average_run_snapshots
from lrkit.experiments.ensembles.run_selection import build_common_setup
from lrkit.experiments.export.formats import ExportFormat, select_format
from lrkit.experiments.export.predictor import (
    CHECK_BATCH_SIZES,
    TRACE_BATCH_SIZE,
    BuiltInPredictor,
    ExampleInputs,
    create_task_predictor,
    generate_built_in_inputs,
    read_task_inputs,
    replace_flags_with_constants,
)
from lrkit.output_guard import check_output_path
from lrkit.runs import RunDirectory, RunRecord, list_run_inputs
from lrkit.snapshots import Ensemble, Snapshots
from lrkit.snapshots.average import average_weights
from lrkit.snapshots.batch_norm import list_unfrozen_batch_norm_layers
from lrkit.torch.random_state import preserve_random_state
from lrkit.training.settings import Machine
from lrkit.training.setup import TrainingSetup
from lrkit.training.stored_weights import select_steps, validate_weights
from lrkit.training.trained import Trained, load

METADATA_FORMAT = 1

_WEIGHTS_CHOICES = ("final", "average", "ensemble")
#: The file may differ from the model by this fraction of the largest output, because another
#: runtime orders and fuses float32 operations differently.
_RELATIVE_TOLERANCE = 1e-3
_CPU = Machine("cpu")


class ExportResult(TypedDict):
    """A description of an exported file.

    Attributes:
        path: The file.
        bytes: Its size.
        max_difference: The largest difference between an output of the file and of the model.
        metadata: The contents of the file's metadata.
    """

    path: str
    bytes: int
    max_difference: float
    metadata: dict[str, Any]


def export_run(
    run_directory: str | Path,
    out: str | Path,
    *,
    weights: str | None = None,
    last: int | None = None,
    task: str | None = None,
    data: str | None = None,
    verify_task: bool = True,
) -> ExportResult:
    """Write a file that predicts without lrkit, with a dynamic batch size.

    It takes unscaled inputs, and returns probabilities or, for regression, values. It is loaded
    and compared with the model before it gets its name.

    Args:
        run_directory: The run directory.
        out: A new .pt2 file for `torch.export.load`, or an .onnx file.
        weights: "final", "average" or "ensemble". By default, the weights that `load` selects.
        last: The number of snapshots to combine. By default, up to three.
        task: "module:function", required for a run of a user's task.
        data: The current path of the data, if it has moved. It is read only for the BatchNorm
            statistics of an average.
        verify_task: Whether to refuse a `task` whose data or code has changed since the run.

    Returns:
        The size and the metadata of the file.

    Raises:
        InputError: `out` exists, the run is invalid, or the model cannot be exported correctly.
        MissingExtraError: An .onnx file requires the extra `onnx`.
    """
    output_path = Path(out).expanduser()
    directory = RunDirectory(run_directory)
    validate_weights(weights, _WEIGHTS_CHOICES)
    _check_new_file(output_path, directory)
    export_format = select_format(output_path)
    record = directory.read_record()
    with preserve_random_state(torch.device("cpu")), torch.no_grad():
        setup = None
        if task or record["settings"]["task"]:
            machine = replace(_CPU, verify_task=verify_task)
            setup = build_common_setup({directory.path: record}, task, data, machine)
        if weights == "average":
            trained = _load_average(directory, record, last, setup, data)
        else:
            trained = load(
                directory.path, last, setup.task.model if setup else None, weights=weights
            )
        if setup:
            inputs = read_task_inputs(setup.task)
            predictor: nn.Module = create_task_predictor(trained, inputs)
        else:
            predictor = BuiltInPredictor(trained)
            inputs = generate_built_in_inputs(trained, predictor)
        return _write_checked_file(
            output_path, export_format, predictor, inputs, _describe_run(trained, record, weights)
        )


def _check_new_file(path: Path, directory: RunDirectory) -> None:
    check_output_path(path, list_run_inputs([directory.path]), parameter="out")
    if os.path.lexists(path):
        raise InputError(f"`out={path}` exists. Delete it, or choose another path.")


def _load_average(
    directory: RunDirectory,
    record: RunRecord,
    last: int | None,
    setup: TrainingSetup | None,
    data: str | None,
) -> Trained:
    """Return the mean of the last stored weights, as an ensemble of one member."""
    steps = select_steps(directory, record, last, "average")
    paths = [Snapshots(directory.snapshot_directory).saved(step) for step in steps]
    trained = load(directory.path, 1, setup.task.model if setup else None)
    if steps == trained.steps:  # one member, whose BatchNorm statistics are valid
        return trained
    model = trained.ensemble.held[0]
    if setup is None and list_unfrozen_batch_norm_layers(model):
        setup = build_common_setup({directory.path: record}, None, data, _CPU)
    average = average_run_snapshots(setup, paths) if setup else average_weights(model, paths, None)
    ensemble = Ensemble.from_members([average], **trained.outputs.ensemble_options)
    return replace(trained, ensemble=ensemble, steps=steps)


def _describe_run(trained: Trained, record: RunRecord, weights: str | None) -> dict[str, Any]:
    final_steps = [record["results"]["steps"]] if record["results"] else []
    return {
        "format": METADATA_FORMAT,
        "model": record["settings"]["model"],
        "combination": weights or ("final" if trained.steps == final_steps else "ensemble"),
        "steps": trained.steps,
        "kind": trained.facts.get("kind"),
        "classes": trained.classes,
        "features": trained.facts.get("features", []),
        "encoding": trained.facts.get("encoding", {}),
        "output": "values" if trained.outputs.kind == "values" else "probabilities",
        "class_axis": trained.outputs.axis if trained.outputs.has_class_axis else None,
    }


def _write_checked_file(
    path: Path,
    export_format: ExportFormat,
    predictor: nn.Module,
    inputs: ExampleInputs,
    metadata: dict[str, Any],
) -> ExportResult:
    trace_inputs = inputs.resize_batch(TRACE_BATCH_SIZE)
    check_inputs = [inputs.resize_batch(batch_size) for batch_size in CHECK_BATCH_SIZES]
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as temporary_path:
        try:
            expected_outputs = [predictor(*batch.args, **batch.kwargs) for batch in check_inputs]
            program = _trace_predictor(predictor, trace_inputs)
            metadata = {**metadata, "inputs": _describe_inputs(program, trace_inputs)}
            export_format.write_file(temporary_path, program, trace_inputs, json.dumps(metadata))
            actual_outputs = list(map(export_format.open_file(temporary_path), check_inputs))
        except (InputError, OSError, MemoryError):
            raise
        except Exception as error:  # the tracer and the runtimes have no common base class
            reason = str(error).strip().partition("\n\n")[0]
            raise InputError(
                f"The model cannot be exported to {path.suffix} with a dynamic batch size. "
                f"{type(error).__name__}: {reason:.1000}"
            ) from error
        max_difference = max(map(_compare_outputs, expected_outputs, actual_outputs))
        if os.path.lexists(path):
            raise InputError(f"`out={path}` was created during the export. Choose another path.")
    return {
        "path": str(path),
        "bytes": path.stat().st_size,
        "max_difference": max_difference,
        "metadata": metadata,
    }


def _trace_predictor(predictor: nn.Module, inputs: ExampleInputs) -> torch.export.ExportedProgram:
    if isinstance(predictor, BuiltInPredictor):
        replace_flags_with_constants(predictor)
    with warnings.catch_warnings():
        # PyTorch's recurrent layers cache a list of their own parameters, which is harmless.
        warnings.filterwarnings("ignore", r"The tensor attributes? \S+\._flat_weights")
        return torch.export.export(
            predictor.eval().requires_grad_(False),
            inputs.args,
            inputs.kwargs,
            dynamic_shapes=inputs.create_dynamic_shapes(),
        )


def _describe_inputs(
    program: torch.export.ExportedProgram, inputs: ExampleInputs
) -> list[dict[str, Any]]:
    """Return the name, the dtype and the shape of each input. A dynamic size is None.

    Raises:
        InputError: The trace is valid only up to some batch size.
    """
    traced_tensors = [
        node.meta["val"]
        for node in program.graph.find_nodes(op="placeholder")
        if node.name in program.graph_signature.user_inputs
        if isinstance(node.meta["val"], Tensor)
    ]
    ranges = {str(size): size_range for size, size_range in program.range_constraints.items()}
    descriptions = []
    for (name, tensor), traced in zip(inputs.list_tensors().items(), traced_tensors, strict=True):
        sizes = list(map(str, traced.shape))
        max_batch_size = ranges[sizes[0]].upper if inputs.has_batch_axis(tensor) else math.inf
        if max_batch_size < sys.maxsize:
            raise InputError(
                f"The model's code depends on the batch size, so its trace is valid for at most "
                f"{max_batch_size} examples."
            )
        descriptions.append(
            {
                "name": name,
                "dtype": str(tensor.dtype).removeprefix("torch."),
                "shape": [int(size) if size.isdecimal() else None for size in sizes],
            }
        )
    return descriptions


def _compare_outputs(expected: Tensor, actual: Tensor) -> float:
    """Return the largest difference, or raise an `InputError` if it is more than rounding."""
    if expected.shape != actual.shape:
        raise InputError(
            f"The exported file returns the shape {tuple(actual.shape)}, but the model returns "
            f"{tuple(expected.shape)}. The model's code depends on the batch size."
        )
    difference = float((expected - actual).abs().max())
    if not difference <= _RELATIVE_TOLERANCE * float(expected.abs().max()):
        raise InputError(
            f"The outputs of the exported file and of the model differ by {difference:.3g}. In "
            "eval mode, the model must be finite and deterministic, and must not keep state."
        )
    return difference
