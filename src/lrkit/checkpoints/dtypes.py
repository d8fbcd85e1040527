"""Element types by name, with the conversions that NumPy lacks for bfloat16."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]

#: The types that are averaged. Floats of 8 bits or fewer are quantized values, with scales.
FLOAT_DTYPES = frozenset({"bfloat16", "float16", "float32", "float64", "complex64", "complex128"})
INTEGER_DTYPES = frozenset(
    {"bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"}
)

_BFLOAT16_SHIFT = 16  # a bfloat16 is the high half of a float32
_LOW_HALF_MASK = 0xFFFF
_MIDPOINT_BITS = 0x8000  # the low half of a float32 midway between two bfloat16 values


def get_storage_dtype(dtype: str) -> np.dtype[Any]:
    """Return the NumPy type that holds `dtype`: itself, or an unsigned integer of its size."""
    if dtype == "bfloat16":
        return np.dtype(np.uint16)
    return np.dtype(dtype if dtype in FLOAT_DTYPES | INTEGER_DTYPES else np.uint8)


def decode_values(elements: Array, dtype: str) -> Array:
    """Return the exact numeric values of `elements`, which have the storage type of `dtype`."""
    if dtype == "bfloat16":
        bits = elements.astype(np.uint32)
        bits <<= _BFLOAT16_SHIFT
        return bits.view(np.float32)
    return elements


def round_values(values: Array, dtype: str) -> Array:
    """Round float64 `values` once, to nearest with ties to even, to the storage type of `dtype`."""
    if dtype != "bfloat16":
        return values.astype(dtype, copy=False)
    float32_values = values.astype(np.float32)
    bits = float32_values.view(np.uint32)
    # A value that became a tie only by its rounding to float32 is moved back off the midpoint.
    is_false_tie = ((bits & _LOW_HALF_MASK) == _MIDPOINT_BITS) & (float32_values != values)
    if is_false_tie.any():
        ties = float32_values[is_false_tie]
        directions = np.copysign(np.inf, values[is_false_tie] - ties).astype(np.float32)
        float32_values[is_false_tie] = np.nextafter(ties, directions)
    increments = (bits >> _BFLOAT16_SHIFT) & 1
    increments += _MIDPOINT_BITS - 1
    bits += increments
    bits >>= _BFLOAT16_SHIFT
    return bits.astype(np.uint16)
