"""The choice between float32 and float64 for inputs that are not yet scaled."""

import numpy as np

from lrkit.data.dataset import Array

#: The largest rounding error that float32 may cause, as a fraction of a feature's range.
_MAX_RELATIVE_ERROR = 1e-3
#: Beyond these, the differences or the standard deviation overflow or underflow in float32.
_MAX_MAGNITUDE = 1e37
_MIN_RANGE = 1e-35


def requires_float64(values: Array, reduced_axes: tuple[int, ...] = (0,)) -> bool:
    """Return whether a cast to float32 would lose the variation of a feature, as with timestamps.

    Args:
        values: Numbers of any dtype.
        reduced_axes: The axes along which the values belong to the same feature or channel.
    """
    if np.can_cast(values.dtype, np.float32) or values.size == 0:
        return False
    minimum = values.min(reduced_axes).astype(np.float64)
    maximum = values.max(reduced_axes).astype(np.float64)
    magnitude = np.maximum(np.abs(minimum), np.abs(maximum))
    if (magnitude > _MAX_MAGNITUDE).any():
        return True
    value_range = maximum - minimum
    if ((value_range > 0) & (value_range < _MIN_RANGE)).any():
        return True
    tolerance = np.where(value_range > 0, _MAX_RELATIVE_ERROR * value_range, np.inf)
    if not (magnitude * np.finfo(np.float32).eps > tolerance).any():
        return False
    errors = np.abs(np.subtract(values, values.astype(np.float32), dtype=np.float64))
    return bool((errors.max(reduced_axes) > tolerance).any())
