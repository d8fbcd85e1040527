"""A tensor of any framework as bytes in host memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

type TensorRole = Literal["trainable", "frozen", "buffer"]

#: Small enough to stay in the CPU cache between the passes over it.
_CHUNK_BYTES = 2**20
#: For each floating-point dtype, the bytes per real number and the bit pattern of +inf. A larger
#: magnitude is NaN. Comparing bits requires no library that implements the dtype.
_INFINITY_BITS = {
    "float8_e5m2": (1, 0x7C),
    "bfloat16": (2, 0x7F80),
    "float16": (2, 0x7C00),
    "float32": (4, 0x7F80_0000),
    "complex64": (4, 0x7F80_0000),
    "float64": (8, 0x7FF0_0000_0000_0000),
}


@dataclass(frozen=True)
class HostTensor:
    """A named tensor in host memory.

    Attributes:
        name: The name under which the tensor is stored.
        dtype: The element type under its NumPy and PyTorch name, such as `"bfloat16"`.
        shape: The size of each axis.
        data: The bytes of the elements, in row-major order.
        role: Whether the tensor is a trainable parameter, a frozen parameter or other state.
        is_shared: Whether `data` may be memory that a model goes on to modify.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    data: NDArray[np.uint8]
    role: TensorRole = "trainable"
    is_shared: bool = True

    @classmethod
    def from_array(cls, name: str, array: Any, role: TensorRole = "trainable") -> Self:
        """Wrap a NumPy array or a PyTorch tensor. Contiguous host memory is not copied."""
        dtype = str(array.dtype).removeprefix("torch.")
        is_shared = isinstance(array, np.ndarray) or array.is_cpu
        return cls(name, dtype, tuple(array.shape), view_bytes(array), role, is_shared)

    def copy_if_shared(self) -> Self:
        """Return a tensor whose `data` no model modifies."""
        return replace(self, data=self.data.copy(), is_shared=False) if self.is_shared else self

    def iterate_chunks(self) -> Iterator[NDArray[np.uint8]]:
        """Yield `data` in parts that fit in the CPU cache."""
        for start in range(0, len(self.data), _CHUNK_BYTES):
            yield self.data[start : start + _CHUNK_BYTES]


def view_bytes(array: Any) -> NDArray[np.uint8]:
    """Return the bytes of a NumPy array or a PyTorch tensor, in row-major order in host memory."""
    if isinstance(array, np.ndarray | np.generic):
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    import torch

    tensor = array.detach().resolve_conj().resolve_neg().contiguous().cpu()
    # A contiguous tensor of at most one element may have any stride, which `view` rejects.
    data: NDArray[np.uint8] = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()
    return data


def has_non_finite(data: NDArray[np.uint8], dtype: str, *, allow_infinity: bool) -> bool:
    """Return whether the `dtype` elements in `data` include NaN or a disallowed infinity."""
    if dtype not in _INFINITY_BITS or not len(data):
        return False
    byte_count, infinity_bits = _INFINITY_BITS[dtype]
    sign_bit = 1 << (8 * byte_count - 1)
    max_positive_bits = int(data.view(f"i{byte_count}").max())
    max_negative_bits = int(data.view(f"u{byte_count}").max()) - sign_bit
    max_bits = max(max_positive_bits, max_negative_bits)
    return max_bits > infinity_bits if allow_infinity else max_bits >= infinity_bits
