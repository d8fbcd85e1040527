"""The rank and the scale of each layer, as PEFT derives them from adapter_config.json."""

import math
import re
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lrkit.checkpoints.lazy_tensors import LazyTensor
from lrkit.errors import InputError

_A_NAME_PATTERN = re.compile(
    r"(base_model\.model\.)?(?P<module>.*?)(\.base_layer)*\.(lora_A\.weight|lora_embedding_A)"
)


class LoraLayer(NamedTuple):
    """The settings of one adapted layer.

    Attributes:
        key: The name of its module or parameter, which PEFT matches against the patterns.
        rank: Its rank. The factors of stacked experts have a multiple of it.
        alpha: Its scale times its rank, which under rsLoRA is not `lora_alpha`.
    """

    key: str
    rank: int
    alpha: float


@dataclass(frozen=True)
class LoraConfig:
    """The contents of the adapter_config.json at `path`."""

    path: Path
    settings: Mapping[str, Any]

    def map_layers(self, tensors: Mapping[str, LazyTensor]) -> dict[str, LoraLayer]:
        """Return the layer of each factor A in `tensors`, by the factor's name.

        Raises:
            InputError: The configuration does not describe the tensors.
        """
        row_counts_by_module: dict[str, dict[str, int]] = {}
        for match in filter(None, map(_A_NAME_PATTERN.fullmatch, tensors)):
            row_count = next(iter(tensors[match[0]].shape), 0)
            row_counts_by_module.setdefault(match["module"], {})[match[0]] = row_count
        layers: dict[str, LoraLayer] = {}
        for module, row_counts in row_counts_by_module.items():
            layers |= self._match_layers(module, row_counts)
        return layers

    def _match_layers(self, module: str, row_counts: Mapping[str, int]) -> dict[str, LoraLayer]:
        """Pair the factors of a module with its layers by size, as their names omit parameters."""
        parameter_keys = self._list_parameter_keys(module)
        layers = sorted(map(self._create_layer, parameter_keys or [module]), key=_get_rank)
        names = sorted(row_counts, key=row_counts.__getitem__)
        expert_count = row_counts[names[0]] // layers[0].rank if parameter_keys else 1
        ranks = [layer.rank for layer in layers]
        if [row_counts[name] for name in names] != [expert_count * rank for rank in ranks]:
            raise InputError(
                f"The tensor {names[0]!r} has {row_counts[names[0]]} rows, but {self.path} gives "
                f"it the rank {ranks[0]}."
            )
        if len({(layer.rank, layer.alpha) for layer in layers}) > len(set(ranks)):
            raise InputError(
                f"{self.path} gives the target_parameters of {module} one rank and different "
                f"alphas, so the alpha of {names[0]!r} is unknown. Average the merged models."
            )
        return dict(zip(names, layers, strict=True))

    def _list_parameter_keys(self, module: str) -> list[str]:
        """Return the full names of the `target_parameters` in `module`."""
        target_modules = self.settings.get("target_modules") or []
        if isinstance(target_modules, str):
            is_target_module = re.fullmatch(target_modules, module) is not None
        else:
            is_target_module = any(_has_suffix(module, target) for target in target_modules)
        targets = [] if is_target_module else self.settings.get("target_parameters") or []
        keys = {target: f"{module}.{target.rpartition('.')[2]}" for target in targets}
        return sorted({key for target, key in keys.items() if _has_suffix(key, target)})

    def _create_layer(self, key: str) -> LoraLayer:
        rank = self._get_layer_setting(key, "rank_pattern", "r")
        alpha = self._get_layer_setting(key, "alpha_pattern", "lora_alpha")
        is_rank_stabilized = self.settings.get("use_rslora")
        return LoraLayer(key, int(rank), alpha * math.sqrt(rank) if is_rank_stabilized else alpha)

    def _get_layer_setting(self, key: str, pattern_name: str, default_name: str) -> float:
        patterns = self.settings.get(pattern_name) or {}
        values = (patterns[item] for item in patterns if re.match(rf"(.*\.)?({item})$", key))
        value = next(values, self.settings.get(default_name))
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise InputError(f"{self.path} must have a {default_name} above 0, got {value!r:.40}.")
        return value


def describe_layers(layers: list[LoraLayer]) -> dict[str, Any]:
    """Return the entries of a configuration that gives each of `layers` its rank and scale."""
    rank, rank_pattern = _split_default_value({layer.key: layer.rank for layer in layers})
    alpha, alpha_pattern = _split_default_value({layer.key: layer.alpha for layer in layers})
    return {
        "r": rank,
        "rank_pattern": rank_pattern,
        "lora_alpha": alpha,
        "alpha_pattern": alpha_pattern,
        "use_rslora": False,
    }


def _get_rank(layer: LoraLayer) -> int:
    return layer.rank


def _has_suffix(name: str, suffix: str) -> bool:
    return f".{name}".endswith(f".{suffix}")


def _split_default_value(values: Mapping[str, float]) -> tuple[float, dict[str, float]]:
    """Return the most common value, and a PEFT pattern for each layer that has another."""
    default = statistics.mode(values.values())
    patterns = {f"^{re.escape(name)}": value for name, value in values.items() if value != default}
    return default, patterns
