"""The private behavior of PyTorch that the checkpoint formats rely on."""

from typing import Any

#: The globals in the `.metadata` pickle of `torch.distributed.checkpoint`, besides dtypes.
DISTRIBUTED_METADATA_GLOBALS = frozenset(
    {
        "torch.Size",
        "torch.serialization._get_layout",
        "torch.distributed.checkpoint.filesystem._StorageInfo",
        "torch.distributed.checkpoint.metadata.BytesStorageMetadata",
        "torch.distributed.checkpoint.metadata.ChunkStorageMetadata",
        "torch.distributed.checkpoint.metadata.Metadata",
        "torch.distributed.checkpoint.metadata.MetadataIndex",
        "torch.distributed.checkpoint.metadata.StorageMeta",
        "torch.distributed.checkpoint.metadata.TensorProperties",
        "torch.distributed.checkpoint.metadata.TensorStorageMetadata",
        "torch.distributed.checkpoint.metadata._MEM_FORMAT_ENCODING",
    }
)


def get_storage_position(tensor: Any) -> int | None:
    """Return the position in its archive of a tensor's storage, after a load to the meta device."""
    position: int | None = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
    return position


def set_state_dict_metadata(state_dict: Any, key: str, value: Any) -> None:
    """Attach a value to an `OrderedDict`, where `load_state_dict` does not take it for a tensor."""
    state_dict._metadata = {**getattr(state_dict, "_metadata", {}), key: value}


def has_state_dict_metadata(state_dict: Any, key: str) -> bool:
    """Return whether `set_state_dict_metadata` attached `key`."""
    return key in getattr(state_dict, "_metadata", {})
