"""A PyTorch model with the mean weights of several snapshots."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lrkit.checkpoints.formats.snapshot import SnapshotReader
from lrkit.errors import InputError
from lrkit.snapshots.batch_norm import list_unfrozen_batch_norm_layers, recompute_batch_norm
from lrkit.snapshots.lora import concatenate_adapters, is_adapter_factor
from lrkit.snapshots.weights import check_weights_match, copy_model, load_weights, read_weights


def average_weights(
    model: nn.Module, paths: Sequence[Path], loader: Iterable[Any] | None
) -> nn.Module:
    """Average snapshots in float32 or wider, and recompute the BatchNorm statistics.

    Args:
        model: A model with the architecture of the snapshots. It is not modified.
        paths: The snapshot files, oldest first. Integer tensors are taken from the last.
        loader: Batches of training inputs, required if `model` has BatchNorm layers.

    Returns:
        A copy of `model` with the mean weights. A LoRA adapter has the mean of the members'
        updates, and the sum of their ranks.

    Raises:
        InputError: A snapshot does not match `model`, an adapter has no exact average, or a
            required `loader` is missing or empty.
    """
    for path in paths:
        check_weights_match(model, path)
    averaged_model = copy_model(model)
    if list_unfrozen_batch_norm_layers(averaged_model) and loader is None:
        raise InputError(
            "The model has BatchNorm layers, whose statistics are invalid for averaged weights. "
            "Pass `loader` with training inputs to recompute them."
        )
    means, adapter_factors = compute_mean_weights(paths)
    load_weights(averaged_model, means.items())
    concatenate_adapters(averaged_model, adapter_factors)
    if loader is not None:
        recompute_batch_norm(averaged_model, loader)
    return averaged_model


def compute_mean_weights(
    paths: Sequence[Path], *, skips_frozen: bool = False
) -> tuple[dict[str, Tensor], dict[str, list[Tensor]]]:
    """Return a running mean of each tensor, and every member's value of the adapter factors.

    With `skips_frozen`, a tensor is omitted if it is frozen at the same value in all snapshots.
    """
    skipped_names = _find_common_frozen_names(paths) if skips_frozen else set()
    means: dict[str, Tensor] = {}
    adapter_factors: dict[str, list[Tensor]] = {}
    for snapshot_count, path in enumerate(paths, start=1):
        for name, tensor in read_weights(path, skipped_names):
            if is_adapter_factor(name):
                adapter_factors.setdefault(name, []).append(tensor.clone())
            if not (tensor.is_floating_point() or tensor.is_complex()):
                means[name] = tensor.clone()  # a counter or an index is not averaged
            elif snapshot_count == 1:
                means[name] = tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
            else:
                _update_running_mean(means[name], tensor.to(means[name].dtype), 1 / snapshot_count)
    return means, adapter_factors


def _find_common_frozen_names(paths: Sequence[Path]) -> set[str]:
    checksum_sets = []
    for path in paths:
        with SnapshotReader(path) as reader:
            checksums = {(name, reader.get_tensor_checksum(name)) for name in reader.frozen_names}
        checksum_sets.append(checksums)
    common_names = {name for name, _ in set.intersection(*checksum_sets)}
    return {name for name in common_names if not is_adapter_factor(name)}


def _update_running_mean(mean: Tensor, sample: Tensor, sample_weight: float) -> None:
    """Move `mean` toward `sample` in place. Equal elements, as of frozen weights, are exact."""
    if mean.sum().isfinite():
        mean.lerp_(sample, sample_weight)
    else:  # an attention mask may contain -inf, for which lerp returns NaN
        mean += torch.where(sample == mean, 0, sample - mean) * sample_weight
