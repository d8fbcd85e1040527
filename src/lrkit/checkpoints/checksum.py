"""Checksums that detect the corruption of stored tensors. They are not cryptographic."""

import json
from typing import Any

from xxhash import xxh3_64, xxh3_64_hexdigest

from lrkit.checkpoints.host_tensor import HostTensor
from lrkit.checkpoints.lazy_tensors import BLOCK_SIZE, LazyTensor, split_range


def compute_tensor_checksum(tensor: Any) -> str:
    """Return the checksum of the dtype, shape and values of a NumPy array or PyTorch tensor."""
    host_tensor = HostTensor.from_array("", tensor)
    hasher = create_tensor_hasher(host_tensor.dtype, host_tensor.shape)
    hasher.update(host_tensor.data.data)
    return hasher.hexdigest()


def compute_stored_checksum(tensor: LazyTensor) -> str:
    """Return what `compute_tensor_checksum` gives for `tensor`, which is read block by block."""
    hasher = create_tensor_hasher(tensor.dtype, tensor.shape)
    for start, stop in split_range(tensor.size, BLOCK_SIZE):
        hasher.update(tensor.read_elements(start, stop).tobytes())
    return hasher.hexdigest()


def create_tensor_hasher(dtype: str, shape: tuple[int, ...]) -> xxh3_64:
    """Return a hasher whose digest is a tensor's checksum once it has received all of its bytes."""
    return xxh3_64(json.dumps([dtype, shape]).encode())


def compute_json_checksum(value: Any) -> str:
    """Return the checksum of a JSON value. The order of its keys has no effect."""
    return xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())
