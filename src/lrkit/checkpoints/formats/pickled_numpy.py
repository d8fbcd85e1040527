"""Substitutes for the NumPy globals of a pickle, which build only arrays of numbers.

NumPy's own constructors accept the object dtype, whose elements would be pointers from the file.
"""

import pickle
from collections.abc import Callable
from typing import Any, SupportsIndex, override

import numpy as np

_NUMERIC_KINDS = "biufc"


class PickledDtype:
    """A numeric dtype in a pickle. It is pickled again as the NumPy object in `value`."""

    def __init__(self, code: str, *flags: bool) -> None:
        self.value = np.dtype(str(code))
        if self.value.kind not in _NUMERIC_KINDS:
            raise pickle.UnpicklingError(f"it has NumPy data of the non-numeric type {self.value}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.value = self.value.newbyteorder(state[1])

    @override
    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.value.__reduce_ex__(protocol)


class PickledArray:
    """A numeric array in a pickle. It is pickled again as the NumPy object in `value`."""

    def __init__(self, array_class: object, shape: object, type_code: object) -> None:
        if array_class is not PickledArray:  # a direct call of `numpy.ndarray`, with a buffer
            raise pickle.UnpicklingError("it constructs a NumPy array from raw memory")
        self.value: np.ndarray[Any, Any] = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *_, shape, dtype, is_fortran, data = state
        elements = np.frombuffer(data, dtype.value)
        self.value = elements.reshape(shape, order="F" if is_fortran else "C")

    @override
    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.value.__reduce_ex__(protocol)


def _create_scalar(dtype: PickledDtype, data: bytes) -> Any:
    return np.frombuffer(data, dtype.value)[0]


#: Each substitute, and the name that it replaces. NumPy 1 has `core` in place of `_core`.
NUMPY_SUBSTITUTES: tuple[tuple[Callable[..., Any], str], ...] = (
    (PickledDtype, "numpy.dtype"),
    (PickledArray, "numpy.ndarray"),
    (PickledArray, "numpy._core.multiarray._reconstruct"),
    (PickledArray, "numpy.core.multiarray._reconstruct"),
    (_create_scalar, "numpy._core.multiarray.scalar"),
    (_create_scalar, "numpy.core.multiarray.scalar"),
)
