"""`average_checkpoints`: the selection, the weights, the checks and the output, in that order."""

import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from lrkit.checkpoints.combining import combine_checkpoints
from lrkit.checkpoints.discovery import select_checkpoints
from lrkit.checkpoints.formats import open_checkpoint, pytorch, safetensors
from lrkit.checkpoints.formats.snapshot_adapter import extract_adapters
from lrkit.checkpoints.lazy_tensors import LazyTensor
from lrkit.checkpoints.planning import plan_average
from lrkit.checkpoints.reader import CheckpointReader
from lrkit.checkpoints.result import AverageResult
from lrkit.checkpoints.weighted_sum import WeightedSum
from lrkit.checkpoints.weighting import parse_weighting
from lrkit.checkpoints.writing import (
    OutputWriter,
    ProgressCallback,
    check_output_is_new,
    stage_output,
)
from lrkit.errors import InputError, emit_warning
from lrkit.runs import is_reserved_path

type PathArgument = str | PathLike[str]

_BATCH_NORM_NAME_PATTERN = re.compile(r"(running|moving)_var(iance)?$|batch_stats.*var")
#: The names by which the Trainer and `Snapshots` find the checkpoints of a run.
_RUN_NAME_PATTERN = re.compile(r"checkpoint-\d+|(step|final)-\d+\.safetensors")


class _Part(NamedTuple):
    """The main checkpoint or one of its components, at a path relative to the output."""

    relative_path: Path
    reader: CheckpointReader
    tensors: Mapping[str, LazyTensor]


def average_checkpoints(
    paths: PathArgument | Iterable[PathArgument],
    output_path: PathArgument,
    *,
    last: int | None = None,
    weights: str | Sequence[float] = "uniform",
    on_progress: ProgressCallback | None = None,
) -> AverageResult:
    """Average checkpoints on disk, with no model and in constant memory.

    Each element is summed in float64 and rounded once. Integer and boolean tensors come from the
    latest member. The average of LoRA adapters is the adapter whose update is the mean update.

    Args:
        paths: Checkpoints, or directories of them. They are ordered by step.
        output_path: The file or directory to create, with the format and dtypes of the inputs.
        last: The number of latest checkpoints to average. By default, all.
        weights: `"uniform"`; `"ema:DECAY"`; `"linear"`, `"sqrt"` or `"cosine"`, to stand for that
            decay of the learning rate; or one number per checkpoint, oldest first, with sum 1.
        on_progress: Called with the written bytes and the total bytes.

    Returns:
        The members with their weights, and the schedule that the average stands for.

    Raises:
        InputError: An argument or a checkpoint is invalid, or `output_path` exists.
        OSError: The output cannot be written. As after any error, no part of it remains.

    Warns:
        ScheduleWarning: The average has BatchNorm statistics, which must be recomputed.
    """
    weighting = parse_weighting(weights)
    if last is not None and (isinstance(last, bool) or not isinstance(last, Integral) or last < 1):
        raise InputError(f"`last={last!r}` must be an integer of at least 1.")
    path_arguments = [paths] if isinstance(paths, str | PathLike) else list(paths)
    if not path_arguments:
        raise InputError("`paths` is empty. Pass checkpoints, or a directory of them.")
    output_path = Path(output_path).expanduser()
    check_output_is_new(output_path)

    selection = select_checkpoints([Path(path).expanduser() for path in path_arguments], last)
    readers = [candidate.get_reader() for candidate in selection.candidates]
    _check_output_location(output_path, readers)
    result = plan_average(selection, weighting, output_path)
    adapters = [] if output_path.suffix == safetensors.SUFFIX else extract_adapters(readers)
    if adapters:
        result.notes.append(
            "The snapshots have a LoRA adapter, so the average is a PEFT adapter directory. Load "
            "it onto the base model with PeftModel.from_pretrained."
        )
    member_weights = [member.weight for member in result.members]
    parts = _combine_parts(adapters or readers, member_weights, Path())

    total_bytes = sum(tensor.byte_count for part in parts for tensor in set(part.tensors.values()))
    writer = OutputWriter(result.create_record(), total_bytes, on_progress)
    with stage_output(output_path, total_bytes) as staged_path:
        for part in parts:
            part.reader.write_average(part.tensors, staged_path / part.relative_path, writer)
    if any(_has_stale_statistics(part.tensors) for part in parts):
        emit_warning(
            f"The BatchNorm statistics of {output_path} are means too, and do not match its "
            "weights. Load it, and recompute them on training data. In PyTorch, call "
            "lrkit.snapshots.recompute_batch_norm(model, loader)."
        )
    return result


def _check_output_location(output_path: Path, readers: Sequence[CheckpointReader]) -> None:
    output = output_path.resolve()
    for reader in readers:
        input_path = reader.path.resolve()
        if output.is_relative_to(input_path):
            raise InputError(
                f"The output {output_path} is inside the checkpoint {reader.path}. Choose a path "
                "outside of it."
            )
        is_beside_input = output.parent == input_path.parent
        has_run_name = is_beside_input and _RUN_NAME_PATTERN.fullmatch(output.name)
        if has_run_name or is_reserved_path(output):
            raise InputError(
                f"The output {output_path} would be taken for a checkpoint or file of the run. "
                "Choose another name."
            )
    is_safetensors = readers[-1].path.suffix == safetensors.SUFFIX
    other_suffixes = pytorch.SUFFIXES if is_safetensors else (safetensors.SUFFIX,)
    if output.name.endswith(other_suffixes):
        raise InputError(
            f"The output has the format of the inputs ({readers[-1].format_name}), but the name "
            f"{output_path} suggests another. Remove or change its suffix."
        )


def _combine_parts(
    readers: Sequence[CheckpointReader], weights: Sequence[float], relative_path: Path
) -> list[_Part]:
    parts = [_Part(relative_path, readers[-1], combine_checkpoints(readers, weights))]
    for component in readers[-1].list_components():
        component_readers = []
        for reader in readers:
            with open_checkpoint(reader.path / component) as component_reader:
                component_readers.append(component_reader)
        parts += _combine_parts(component_readers, weights, relative_path / component)
    return parts


def _has_stale_statistics(tensors: Mapping[str, LazyTensor]) -> bool:
    """Return whether the members' BatchNorm statistics differ, as a frozen layer's do not."""
    return any(
        not term.tensor.has_same_elements(tensor.terms[0].tensor)
        for name, tensor in tensors.items()
        if _BATCH_NORM_NAME_PATTERN.search(name) and isinstance(tensor, WeightedSum)
        for term in tensor.terms
    )
