"""The LoRA adapter in a snapshot of a PEFT model, under the names of `save_pretrained`."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self, override

from lrkit.checkpoints.formats.lazy_reader import LazyReader
from lrkit.checkpoints.formats.peft import PeftReader
from lrkit.checkpoints.formats.safetensors import write_safetensors
from lrkit.checkpoints.formats.snapshot import PEFT_CONFIG_KEY, SnapshotReader
from lrkit.checkpoints.lazy_tensors import LazyTensor
from lrkit.checkpoints.reader import CheckpointReader
from lrkit.checkpoints.writing import OutputWriter
from lrkit.errors import InputError

#: The path from a `PeftModel` to the model that it wraps.
_MODEL_PREFIX = "base_model.model."
#: The part of a tensor's name that PEFT keys by the adapter's name.
_ADAPTER_KEY_PATTERN = re.compile(
    r"\.(?P<container>lora_\w+|modules_to_save|trainable_tokens_delta)\.(?P<adapter>[^.]+)"
)


class SnapshotAdapterReader(PeftReader):
    """A view of one adapter in a snapshot, with the other trainable tensors of its model.

    The exact average has a higher rank than the snapshots' model, so it is an adapter directory.

    Args:
        snapshot: A snapshot of a `PeftModel`, or of a module that contains one.
        adapter_name: The name of the adapter.
    """

    format_name = "lrkit snapshot of a PEFT adapter"

    def __init__(self, snapshot: SnapshotReader, adapter_name: str) -> None:
        LazyReader.__init__(self, snapshot.path)
        self._snapshot = snapshot
        self._entry_path = self._config_path = snapshot.path
        self._config = _read_configs(snapshot)[adapter_name] | {"inference_mode": True}
        self._snapshot_names = _map_saved_names(snapshot, adapter_name)
        self._tensors = {
            name: snapshot.locate_tensor(snapshot_name)
            for name, snapshot_name in self._snapshot_names.items()
        }

    @override
    def list_components(self) -> list[Path]:
        return []

    @override
    def verify_tensor(self, name: str) -> None:
        self._snapshot.verify_tensor(self._snapshot_names[name])

    @override
    def check_compatibility(self, other: Self) -> None:
        self._snapshot.check_compatibility(other._snapshot)
        super().check_compatibility(other)
        snapshot = self._snapshot
        stored_names = set(snapshot.list_tensor_names()).difference(snapshot.tied_names)
        for name in sorted(stored_names.difference(self._snapshot_names.values())):
            if snapshot.get_tensor_checksum(name) != other._snapshot.get_tensor_checksum(name):
                raise InputError(
                    f"The tensor {name!r} differs between {other.path} and {self.path}, but is "
                    "not part of their adapter. Call Snapshots.average with the model."
                )

    @override
    def _write_weights(
        self, tensors: Mapping[str, LazyTensor], path: Path, writer: OutputWriter
    ) -> None:
        path.mkdir()
        write_safetensors(tensors, path / self.weight_file_names[0], {"format": "pt"}, writer)


def extract_adapters(readers: Sequence[CheckpointReader]) -> list[CheckpointReader]:
    """Return the adapter of each reader if all are snapshots with one trained LoRA, else none."""
    adapters: list[CheckpointReader] = []
    for reader in readers:
        if not isinstance(reader, SnapshotReader):
            return []
        configs = _read_configs(reader)
        trainable_names = set(reader.list_tensor_names()) - reader.frozen_names
        matches = filter(None, map(_ADAPTER_KEY_PATTERN.search, trainable_names))
        names = list({match["adapter"] for match in matches}.intersection(configs))
        if len(names) != 1 or configs[names[0]]["peft_type"] != "LORA":
            return []
        adapters.append(SnapshotAdapterReader(reader, names[0]))
    return adapters


def _read_configs(snapshot: SnapshotReader) -> dict[str, Any]:
    return dict(json.loads(snapshot.get_metadata().get(PEFT_CONFIG_KEY, "{}")))


def _map_saved_names(snapshot: SnapshotReader, adapter_name: str) -> dict[str, str]:
    """Return the name in `snapshot` of each tensor of the adapter's file."""
    names = snapshot.list_tensor_names()
    factor_name = next(filter(_ADAPTER_KEY_PATTERN.search, names))
    outer_prefix, model_prefix, _ = factor_name.partition(_MODEL_PREFIX)
    # `add_adapter` of Transformers adapts a model in place, without a `PeftModel`.
    prefix = f"{outer_prefix}{model_prefix}" if model_prefix else ""
    snapshot_names = {}
    for name in names:
        match = _ADAPTER_KEY_PATTERN.search(name)
        is_saved = match["adapter"] == adapter_name if match else name not in snapshot.frozen_names
        is_tied_token_delta = "trainable_tokens" in name and name in snapshot.tied_names
        if is_saved and name.startswith(prefix) and not is_tied_token_delta:  # PEFT ties it again
            saved_name = _ADAPTER_KEY_PATTERN.sub(_remove_adapter_key, name.removeprefix(prefix))
            snapshot_names[f"{_MODEL_PREFIX}{saved_name}"] = name
    return snapshot_names


def _remove_adapter_key(match: re.Match[str]) -> str:
    return "" if match["container"] == "modules_to_save" else f".{match['container']}"
