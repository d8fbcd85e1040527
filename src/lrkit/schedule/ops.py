"""The array operations that formulas use, so that one formula serves every array library."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

#: A Python number, or an array from the library that evaluates the formula.
type Value = Any

MAX_INT64 = 2**63 - 1


class ArrayOps(NamedTuple):
    """The operations of one array library, conventionally passed as `xp`.

    Steps stay integers until `to_float` converts a distance between two of them.

    Attributes:
        to_float: Converts to the floating-point type of the result.
        power: `base ** exponent`. The base may be a Python float near 1, whose digits float32
            cannot represent.
        take: `table[index]`, for a Python sequence of only ints or only floats.
        bisect_right: The number of entries of an ascending table of ints at or below each value.
        max_int: The largest step that the library's integer type can represent.
        to_list: Converts an array to Python numbers. None while a compiler traces the formula,
            because the values are then unknown.
    """

    to_float: Callable[[Value], Value]
    sin: Callable[[Value], Value]
    sqrt: Callable[[Value], Value]
    power: Callable[[Value, Value], Value]
    minimum: Callable[[Value, Value], Value]
    maximum: Callable[[Value, Value], Value]
    where: Callable[[Value, Value, Value], Value]
    take: Callable[[Sequence[float], Value], Value]
    bisect_right: Callable[[Sequence[int], Value], Value]
    max_int: int
    to_list: Callable[[Value], list[float]] | None = None


SCALAR_OPS = ArrayOps(
    to_float=float,
    sin=math.sin,
    sqrt=math.sqrt,
    power=pow,
    minimum=min,
    maximum=max,
    where=lambda condition, if_true, if_false: if_true if condition else if_false,
    take=lambda table, index: table[index],
    bisect_right=bisect_right,
    max_int=MAX_INT64,
)
