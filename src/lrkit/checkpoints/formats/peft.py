"""A directory with a PEFT adapter."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self, override

from lrkit.checkpoints.formats.lora_config import LoraConfig, LoraLayer, describe_layers
from lrkit.checkpoints.formats.pretrained import PretrainedReader
from lrkit.checkpoints.lazy_tensors import LazyTensor
from lrkit.checkpoints.lora import Factors, compute_coefficients, concatenate_factors
from lrkit.checkpoints.reader import Framework
from lrkit.checkpoints.weighted_sum import Term, WeightedSum
from lrkit.checkpoints.writing import OutputWriter
from lrkit.errors import InputError

#: The methods whose update is linear in their tensors, so that the element-wise mean is exact.
_LINEAR_METHODS = frozenset(
    {"IA3", "LN_TUNING", "PROMPT_TUNING", "PREFIX_TUNING", "P_TUNING", "TRAINABLE_TOKENS"}
)
#: The variants of LoRA whose update is not s·B·A.
_NONLINEAR_SETTINGS = ("use_dora", "use_bdlora", "arrow_config", "kasa_config", "monteclora_config")
#: The other initializations, such as PiSSA, change the base weights depending on the rank.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
_INCIDENTAL_SETTING_PATTERN = re.compile(
    r"r|lora_alpha|use_rslora|(rank|alpha)_pattern|lora_dropout|init_lora_weights|eva_config"
    r"|inference_mode|peft_version|auto_mapping|runtime_config"
    r"|.*_modules|modules_to_(save|tie)|target_.*"  # in random order, and the tensors show them
)


class PeftReader(PretrainedReader):
    """An adapter's tensors and its adapter_config.json."""

    format_name = "PEFT adapter"
    config_name = "adapter_config.json"
    weight_file_names = ("adapter_model.safetensors", "adapter_model.bin")

    def __init__(self, path: Path, framework: Framework = "numpy") -> None:
        super().__init__(path, framework)
        if "peft_type" not in self._config:
            raise InputError(f"{self._config_path} is missing or has no peft_type.")
        for key in ("base_model_name_or_path", "revision"):  # compared even where one lacks them
            self._config.setdefault(key, None)

    @override
    def check_compatibility(self, other: Self) -> None:
        reason = other._find_unsupported_setting()
        if reason:
            raise InputError(
                f"{other._config_path} has {reason}, so no adapter of its kind has the "
                "mean update. Save each checkpoint with merge_and_unload(), and average those."
            )
        super().check_compatibility(other)
        pattern_sources = (reader for reader in (self, other) if reader._config.get("rank_pattern"))
        has_parameter_patterns = self._config.get("target_parameters") and any(pattern_sources)
        if has_parameter_patterns and other._layers != self._layers:
            raise InputError(
                f"{other._config_path} and {self._config_path} have "
                "different rank patterns for target_parameters. Average the merged models."
            )

    @override
    def combine_factors(
        self, readers: Sequence[Self], weights: Sequence[float]
    ) -> dict[str, LazyTensor]:
        tensors: dict[str, LazyTensor] = {}
        for a_name, layer in self._layers.items():
            b_name = _get_b_name(a_name)
            members = [reader._get_factors(a_name) for reader in readers]
            for member in members:
                _check_same_layer(member, self._get_factors(a_name), a_name)
            factors = concatenate_factors(members, weights, (a_name, b_name), layer.alpha)
            tensors.update(zip((a_name, b_name), factors, strict=True))
            bias_name = f"{b_name.removesuffix('.weight')}.bias"
            if bias_name in self._tensors:  # it is scaled as B is
                coefficients = compute_coefficients(members, weights, layer.alpha)
                terms = tuple(
                    reader._create_term(bias_name, coefficient)
                    for reader, coefficient in zip(readers, coefficients, strict=True)
                )
                bias = self._tensors[bias_name]
                tensors[bias_name] = WeightedSum(
                    bias.shape, bias.dtype, terms, bias_name, is_mean=False
                )
        return tensors

    @override
    def write_average(
        self, tensors: Mapping[str, LazyTensor], path: Path, writer: OutputWriter
    ) -> None:
        super().write_average(tensors, path, writer)
        layers = [
            layer._replace(rank=layer.rank * tensors[name].size // self._tensors[name].size)
            for name, layer in self._layers.items()
        ]
        if layers:
            # An initialization may restrict the rank, and the saved factors replace it anyway.
            config = self._config | describe_layers(layers) | {"init_lora_weights": True}
            (path / self.config_name).write_text(json.dumps(config, indent=2), encoding="utf-8")

    @cached_property
    def _layers(self) -> dict[str, LoraLayer]:
        return LoraConfig(self._config_path, self._config).map_layers(self._tensors)

    @override
    def _is_incidental_setting(self, key: str) -> bool:
        return bool(_INCIDENTAL_SETTING_PATTERN.fullmatch(key))

    def _find_unsupported_setting(self) -> str | None:
        config = self._config
        if config["peft_type"] != "LORA":
            is_linear = config["peft_type"] in _LINEAR_METHODS
            return None if is_linear else f"peft_type={config['peft_type']}"
        for key in _NONLINEAR_SETTINGS:
            if config.get(key):
                return f"{key}={config[key]!r:.40}"
        if config.get("init_lora_weights", True) not in _PLAIN_INITIALIZATIONS:
            return f"init_lora_weights={config['init_lora_weights']!r}, which changes the base"
        return None

    def _create_term(self, name: str, coefficient: float = 1.0) -> Term:
        if name not in self._tensors:
            raise InputError(
                f"The adapter {self._entry_path} has no tensor {name!r}. The adapters must have "
                "the same target_modules."
            )
        return Term(self._tensors[name], coefficient, self.get_source_path(name))

    def _get_factors(self, a_name: str) -> Factors:
        a = self._create_term(a_name)
        b = self._create_term(_get_b_name(a_name))
        layer = self._layers[a_name]
        return Factors(a, b, layer.rank, layer.alpha / layer.rank)


def _get_b_name(a_name: str) -> str:
    return re.sub(r"A(\.weight)?$", r"B\1", a_name)


def _check_same_layer(actual: Factors, expected: Factors, a_name: str) -> None:
    def describe_layer(factors: Factors) -> str:
        a = factors.a.tensor
        b = factors.b.tensor
        inputs = (a.shape[0] // factors.rank, *a.shape[1:])  # with the number of experts
        return f"{a.dtype} inputs {inputs} and {b.dtype} outputs {b.shape[:1]}"

    if describe_layer(actual) != describe_layer(expected):
        raise InputError(
            f"The adapters are for different models: the layer of {a_name!r} has "
            f"{describe_layer(actual)} in {actual.a.path}, and {describe_layer(expected)} in "
            f"{expected.a.path}."
        )
