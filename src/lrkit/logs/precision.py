"""Estimate the rounding error of logged learning rates from their printed digits."""

import re

import numpy as np

from lrkit.array_types import FloatArray

#: Frameworks often compute the learning rate in float32.
_MIN_RELATIVE_ERROR = 2e-7
_SAMPLE_SIZE = 500
#: Warmup and final decay are short, so this many values at both ends are always sampled.
_END_SAMPLE_SIZE = 20
#: Keeps an exact power of ten from being assigned to the decade below.
_LOG10_TOLERANCE = 1e-12
_MAX_DECIMALS = 300
#: Later digits are floating-point noise, as in 0.30000000000000004.
_MAX_DIGITS = 12
#: Most chunks of a long schedule lie within one decade, which saves a logarithm per value.
_CHUNK_LENGTH = 16_384

#: Fewer distinct values, such as 0.1 and 0.01, are exact settings and not rounded ones...
_MIN_ROUNDED_LEVEL_COUNT = 5
#: ...unless the lowest is above this fraction of the highest.
_MIN_NARROW_RANGE_RATIO = 0.85
_MIN_EXACT_DIGITS = 3

# Keras prints values from 1e-3 up with four decimals, and smaller ones with five digits.
_KERAS_FIXED_POINT_THRESHOLD = 1e-3
_KERAS_FIXED_POINT_ERROR = 5e-5
_KERAS_DECIMALS = 4
_KERAS_SIGNIFICANT_DIGITS = 5

_NUMBER_PARTS = re.compile(r"[-+]?(\d*)\.?(\d*)(?:[eE]([-+]?\d{1,3}))?")

#: The number of significant digits, and the number of decimals.
type _DigitCounts = tuple[int, int]


def estimate_precision(lrs: FloatArray, sample_text: str = "") -> FloatArray:
    """Return half a unit of the last printed digit of each learning rate.

    The log may print a fixed number of decimals or of significant digits.

    Args:
        lrs: The learning rates, none negative.
        sample_text: One of them as printed, with the trailing zeros that a float does not keep.
    """
    sample = lrs[:: len(lrs) // _SAMPLE_SIZE + 1]
    levels = np.unique(np.concatenate([sample, lrs[:_END_SAMPLE_SIZE], lrs[-_END_SAMPLE_SIZE:]]))
    significant_digits, decimals = _estimate_digit_counts(levels, sample_text)
    errors = _MIN_RELATIVE_ERROR * lrs
    decimal_error = 0.5 * 10.0 ** -min(decimals, _MAX_DECIMALS)
    np.maximum(errors, decimal_error, out=errors)
    digit_error = 0.5 * 10.0 ** (1 - significant_digits)
    if digit_error > _MIN_RELATIVE_ERROR:
        for start in range(0, len(lrs), _CHUNK_LENGTH):
            chunk = slice(start, start + _CHUNK_LENGTH)
            np.maximum(errors[chunk], digit_error * _get_decades(lrs[chunk]), out=errors[chunk])
    if significant_digits == _KERAS_SIGNIFICANT_DIGITS and _has_keras_decimals(levels):
        is_fixed_point = lrs >= _KERAS_FIXED_POINT_THRESHOLD
        errors[is_fixed_point] = np.maximum(errors[is_fixed_point], _KERAS_FIXED_POINT_ERROR)
    return errors


def _get_decades(values: FloatArray) -> FloatArray:
    """Round `values` down to powers of ten, and return only one if they all have the same."""
    extremes = _round_down_to_power_of_ten(np.array([values.min(), values.max()]))
    return extremes[:1] if extremes[0] == extremes[1] else _round_down_to_power_of_ten(values)


def _round_down_to_power_of_ten(values: FloatArray) -> FloatArray:
    with np.errstate(divide="ignore"):
        return np.asarray(10 ** np.floor(np.log10(values) + _LOG10_TOLERANCE))


def _estimate_digit_counts(levels: FloatArray, sample_text: str) -> _DigitCounts:
    """Return the largest digit counts among the sorted distinct values `levels`."""
    significant_digits, decimals = _count_value_digits(levels)
    if sample_text:
        text_significant_digits, text_decimals = _count_text_digits(sample_text)
        significant_digits = max(significant_digits, text_significant_digits)
        decimals = max(decimals, text_decimals)
    has_narrow_range = len(levels) > 2 and levels[0] > _MIN_NARROW_RANGE_RATIO * levels[-1]
    if len(levels) >= _MIN_ROUNDED_LEVEL_COUNT or has_narrow_range or sample_text.endswith("0"):
        return (significant_digits, decimals)
    implied_zeros = max(_MIN_EXACT_DIGITS - significant_digits, 0)
    return (significant_digits + implied_zeros, decimals + implied_zeros)


def _has_keras_decimals(levels: FloatArray) -> bool:
    large_levels = levels[levels >= _KERAS_FIXED_POINT_THRESHOLD]
    _, decimals = _count_value_digits(large_levels)
    return len(large_levels) > 2 and decimals == _KERAS_DECIMALS


def _count_value_digits(values: FloatArray) -> _DigitCounts:
    """Return the largest digit counts among `values`, not counting trailing zeros."""
    values = values[values > 10.0**-_MAX_DECIMALS]
    if not values.size:
        return 1, 0
    decades = _round_down_to_power_of_ten(values)
    mantissas = np.rint(values / decades * 10.0 ** (_MAX_DIGITS - 1)).astype(np.int64)
    trailing_zeros = np.sum(mantissas[:, None] % 10 ** np.arange(1, _MAX_DIGITS) == 0, axis=1)
    significant_digits = _MAX_DIGITS - trailing_zeros
    decimals = significant_digits - 1 - np.rint(np.log10(decades))
    return int(significant_digits.max()), int(decimals.max())


def _count_text_digits(text: str) -> _DigitCounts:
    match = _NUMBER_PARTS.fullmatch(text.strip())
    if not match:
        return (1, 0)
    integer, fraction, exponent = match.groups()
    return (len((integer + fraction).lstrip("0")), len(fraction) - int(exponent or 0))
