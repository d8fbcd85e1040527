"""The mean of several snapshots inside the live model, which may be sharded, for one evaluation."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from lrkit.errors import InputError
from lrkit.snapshots.average import compute_mean_weights
from lrkit.snapshots.lora import check_adapters_are_plain, has_adapters, list_concatenated_factors
from lrkit.torch.model_utils import unwrap_model
from lrkit.torch.sharding import gather_state_dict, is_sharded, run_on_rank_zero, scatter_state_dict


def check_weights_can_be_swapped(model: nn.Module) -> None:
    """Raise an `InputError` if `use_mean_weights` cannot give `model` the exact mean."""
    model = unwrap_model(model)
    if has_adapters(model) and is_sharded(model):
        raise InputError(
            "The mean of LoRA adapters has a higher rank, which a sharded model cannot take. Omit "
            "`preview`, and evaluate the output of average_checkpoints."
        )
    check_adapters_are_plain(model)


@contextmanager
def use_mean_weights(model: nn.Module, paths: Sequence[Path]) -> Iterator[None]:
    """Give `model` the mean of snapshots inside the block, and then restore it bit for bit.

    Every rank must call this. Rank 0 reads the files, and keeps the original weights on its CPU.
    """
    model = unwrap_model(model)
    means: dict[str, Tensor] = {}

    def read_snapshots() -> tuple[set[str], dict[str, list[Tensor]]]:
        mean_weights, adapter_factors = compute_mean_weights(paths, skips_frozen=True)
        means.update(mean_weights)
        return set(means), adapter_factors

    names, adapter_factors = run_on_rank_zero(read_snapshots)
    original_weights = gather_state_dict(model, names)
    # Each rank has its own BatchNorm statistics.
    original_buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        scatter_state_dict(model, means, names)
        means.clear()
        with _use_concatenated_adapters(model, adapter_factors):
            yield
    finally:
        scatter_state_dict(model, original_weights, names)
        with torch.no_grad():
            for buffer, value in original_buffers:
                buffer.copy_(value)


@contextmanager
def _use_concatenated_adapters(
    model: nn.Module, factors: Mapping[str, Sequence[Tensor]]
) -> Iterator[None]:
    """Replace only the parameters' values, since the optimizer holds the parameters themselves."""
    replacements = list_concatenated_factors(model, factors)
    original_values = [parameter.data for parameter, _ in replacements]
    try:
        for parameter, value in replacements:
            parameter.data = value
        yield
    finally:
        for (parameter, _), value in zip(replacements, original_values, strict=True):
            parameter.data = value
