"""Rounding of fitted values to few digits.

Hyperparameters are usually round numbers, so among the values that fit the data, the one with the
fewest digits is the most likely.
"""

import math

#: Significant digits that represent any float64 exactly.
FLOAT64_DIGITS = 17
#: Significant digits that float32 preserves. Further digits of a fitted value are noise.
FLOAT32_DIGITS = 7
#: A value with more significant digits than this is not a round hyperparameter.
MAX_ROUND_DIGITS = 3
#: The finest unit of a position is 10 to this power: a thousandth of an epoch.
_MIN_UNIT_EXPONENT = -3
#: Keeps floor division from rounding an exact multiple of a unit such as 0.1 down to the next one.
_DIVISION_EPSILON = 1e-9


def round_significant(value: float, digits: int) -> float:
    """Return `value` rounded to `digits` significant digits."""
    return float(f"{value:.{digits}g}")


def list_roundings(value: float, max_digits: int) -> list[float]:
    """Return the distinct roundings of `value` to 1, 2, ..., `max_digits` significant digits."""
    roundings = (round_significant(value, digits) for digits in range(1, max_digits + 1))
    return list(dict.fromkeys(roundings))


def find_shortest_decimal(value: float, tolerance: float) -> float:
    """Return the number with the fewest significant digits within `tolerance` of `value`.

    Args:
        value: The number to round.
        tolerance: The largest allowed absolute change.

    Returns:
        0 if it is within `tolerance`, else the shortest rounding of `value` that is. A `value`
        that is not finite is returned unchanged.
    """
    if abs(value) <= tolerance:
        return 0.0
    for digits in range(1, FLOAT64_DIGITS + 1):
        rounded_value = round_significant(value, digits)
        if abs(rounded_value - value) <= tolerance:
            return rounded_value
    return value


def is_round_number(value: float, tolerance: float, digits: int = 2) -> bool:
    """Return whether `value` is within `tolerance` of a number with `digits` significant digits."""
    return abs(round_significant(value, digits) - value) <= tolerance


def find_roundest_position(lower_bound: float, upper_bound: float) -> float:
    """Return the roundest position in the interval (`lower_bound`, `upper_bound`].

    Args:
        lower_bound: The exclusive lower bound.
        upper_bound: The inclusive upper bound.

    Returns:
        The last multiple in the interval of the largest unit that has one, out of ..., 100, 50,
        10, 5, 1, 0.1, 0.05, .... If no unit has one, `upper_bound`.
    """
    max_exponent = math.ceil(math.log10(max(upper_bound, 1)))
    for exponent in range(max_exponent, _MIN_UNIT_EXPONENT - 1, -1):
        power_of_ten = 10.0**exponent
        units = [power_of_ten] if exponent == 0 else [power_of_ten, power_of_ten / 2]
        for unit in units:
            multiple = (upper_bound + _DIVISION_EPSILON) // unit * unit
            if multiple > lower_bound:
                return round(float(multiple), 1 - _MIN_UNIT_EXPONENT)
    return upper_bound
