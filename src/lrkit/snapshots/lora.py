"""The exact average of LoRA adapters, whose update is the product of two factors."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lrkit.errors import InputError
from lrkit.torch.sharding import remove_wrapper_names

#: The factors of PEFT's adapters, and of loralib, torchtune and Diffusers. An update is linear in
#: each factor alone, except in those of the group `nonlinear`.
_FACTOR_PATTERN = re.compile(
    r"(?P<layer>(?:.*\.)?)"
    r"(?<![^.])(?:lora_(?:embedding_)?[abe]|lora[._](?:down|up)|(?:hada|lokr)_[wt][12]\w*"
    r"|(?P<nonlinear>lora_magnitude_vector|(?:b?oft|hra|vera|vblora|randlora|delora|gralora)_\w+))"
    r"(?P<suffix>(?:\..*)?)(?<!\.bias)",
    re.IGNORECASE,
)
#: PEFT's layers whose update is `scaling * B @ A`, also on a quantized base.
_PLAIN_LAYER_PATTERN = re.compile(
    r"peft\.tuners\.lora\.\w+\.(Linear(\dbit(Lt)?)?|Conv\dd|Embedding)"
)


class _AdapterLayer(NamedTuple):
    """The factors of one adapter in one layer."""

    module: Any
    adapter_name: str
    factor_names: list[str]


def is_adapter_factor(name: str) -> bool:
    """Return whether the tensor `name` is one of several factors of a weight update."""
    return _FACTOR_PATTERN.fullmatch(name) is not None


def has_adapters(model: nn.Module) -> bool:
    """Return whether `model` has factors of a weight update, also if FSDP1 has flattened them."""
    named_parts = chain(model.named_modules(), model.named_parameters())
    return any(is_adapter_factor(name) for name, _ in named_parts)


def check_adapters_are_plain(model: nn.Module) -> None:
    """Raise an `InputError` if `model` trains an adapter that has no exact average."""
    trained_names = [
        remove_wrapper_names(name)
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and is_adapter_factor(name)
    ]
    adapter_layers = _list_adapter_layers(model, trained_names)
    for adapter_layer in adapter_layers:
        if _is_nonlinear(adapter_layer.factor_names):
            _check_plain_layer(adapter_layer)


def concatenate_adapters(model: nn.Module, factors: Mapping[str, Sequence[Tensor]]) -> None:
    """Give `model` the adapters whose updates are the means of the members' updates.

    The mean of the products BᵢAᵢ is [B₁ … Bₘ] [A₁; …; Aₘ] / m, which has m times the rank. An
    adapter of which at most one factor varies in each layer keeps its mean weights and its rank.

    Args:
        model: A model with the members' mean weights, which is modified.
        factors: Each member's value of the tensors that satisfy `is_adapter_factor`, by name.

    Raises:
        InputError: An adapter requires a higher rank, but is not a plain LoRA adapter of PEFT.
    """
    for parameter, value in list_concatenated_factors(model, factors):
        parameter.grad = None
        parameter.data = value
    adapter_layers = _select_varying_layers(model, factors)
    member_count = len(next(iter(factors.values()), ()))
    for adapter_layer in adapter_layers:
        _multiply_layer_rank(adapter_layer, member_count)
    for adapter_name in {adapter_layer.adapter_name for adapter_layer in adapter_layers}:
        _multiply_configured_rank(model, adapter_name, member_count)


def list_concatenated_factors(
    model: nn.Module, factors: Mapping[str, Sequence[Tensor]]
) -> list[tuple[Tensor, Tensor]]:
    """Return each parameter that `concatenate_adapters` replaces, and its new value."""
    parameters = {remove_wrapper_names(name): value for name, value in model.named_parameters()}
    values = {}
    for adapter_layer in _select_varying_layers(model, factors):
        _check_plain_layer(adapter_layer)
        down_name, up_name = sorted(adapter_layer.factor_names)  # A, then B
        # Each group of a convolution has its own block of A's rows.
        rank_per_group = factors[up_name][0].shape[1]
        blocks = [factor.unflatten(0, (-1, rank_per_group)) for factor in factors[down_name]]
        values[down_name] = torch.cat(blocks, dim=1).flatten(0, 1)
        values[up_name] = torch.cat(list(factors[up_name]), dim=1).double() / len(factors[up_name])
    return [(parameters[name], value.to(parameters[name])) for name, value in values.items()]


def _list_adapter_layers(model: nn.Module, factor_names: Iterable[str]) -> list[_AdapterLayer]:
    modules = {remove_wrapper_names(name): module for name, module in model.named_modules()}
    names_by_layer: dict[tuple[str, str], list[str]] = {}
    for name in factor_names:
        match = _FACTOR_PATTERN.fullmatch(name)
        assert match is not None
        adapter_name = match["suffix"].removesuffix(".weight").removeprefix(".")
        names_by_layer.setdefault((match["layer"].removesuffix("."), adapter_name), []).append(name)
    return [
        _AdapterLayer(modules[layer_name], adapter_name, names)
        for (layer_name, adapter_name), names in names_by_layer.items()
    ]


def _select_varying_layers(
    model: nn.Module, factors: Mapping[str, Sequence[Tensor]]
) -> list[_AdapterLayer]:
    """Return all layers of the adapters whose mean update is not that of the mean factors."""
    adapter_layers = _list_adapter_layers(model, factors)
    adapter_names = {
        adapter_layer.adapter_name
        for adapter_layer in adapter_layers
        if _is_nonlinear(_select_varying(factors, adapter_layer.factor_names))
    }
    return [layer for layer in adapter_layers if layer.adapter_name in adapter_names]


def _select_varying(factors: Mapping[str, Sequence[Tensor]], names: Iterable[str]) -> list[str]:
    return [name for name in names if not all(map(factors[name][0].equal, factors[name][1:]))]


def _is_nonlinear(factor_names: Sequence[str]) -> bool:
    """Return whether a layer's update is a nonlinear function of these factors together."""
    matches = map(_FACTOR_PATTERN.fullmatch, factor_names)
    return len(factor_names) > 1 or any(match and match["nonlinear"] for match in matches)


def _check_plain_layer(adapter_layer: _AdapterLayer) -> None:
    layer, adapter_name, (tensor_name, *_) = adapter_layer
    type_name = f"{type(layer).__module__}.{type(layer).__name__}"
    if not _PLAIN_LAYER_PATTERN.fullmatch(type_name) or adapter_name in layer.lora_variant:
        raise InputError(
            f"{tensor_name} is a factor of an adapter, and the product of mean factors is not the "
            "mean update. An average is exact only for PEFT's plain LoRA. Use `ensemble`, or merge "
            "the adapter into each member and average those."
        )


def _multiply_layer_rank(adapter_layer: _AdapterLayer, member_count: int) -> None:
    """Update the sizes that a layer records for its factors. Its `scaling` is unchanged."""
    layer, adapter_name, _ = adapter_layer
    if adapter_name in layer.lora_A:
        down_layer = layer.lora_A[adapter_name]
        size_name = "features" if isinstance(down_layer, nn.Linear) else "channels"
        setattr(down_layer, f"out_{size_name}", len(down_layer.weight))
        setattr(layer.lora_B[adapter_name], f"in_{size_name}", len(down_layer.weight))
    layer.r[adapter_name] *= member_count
    layer.lora_alpha[adapter_name] *= _get_alpha_factor(
        member_count, layer.use_rslora[adapter_name]
    )


def _multiply_configured_rank(model: nn.Module, adapter_name: str, member_count: int) -> None:
    """Update the configuration that `save_pretrained` writes. Several modules may share it."""
    all_configs = (vars(module).get("peft_config", {}) for module in model.modules())
    configs = [configs[adapter_name] for configs in all_configs if adapter_name in configs]
    for config in {id(config): config for config in configs}.values():
        alpha_factor = _get_alpha_factor(member_count, config.use_rslora)
        config.r *= member_count
        config.lora_alpha *= alpha_factor
        config.rank_pattern = {
            key: rank * member_count for key, rank in config.rank_pattern.items()
        }
        config.alpha_pattern = {
            key: alpha * alpha_factor for key, alpha in config.alpha_pattern.items()
        }


def _get_alpha_factor(member_count: int, uses_rslora: bool) -> float:
    """Return the factor on `lora_alpha` that keeps `scaling`, which is α / r or α / √r."""
    return math.sqrt(member_count) if uses_rslora else member_count
