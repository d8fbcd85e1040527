"""The factors by which parameter groups multiply a schedule."""

from collections.abc import Sequence
from math import isclose

from lrkit.errors import ScheduleError
from lrkit.schedule.arguments import to_builtin, validate_number

#: Learning rates this close are equal. It covers the rounding of a float32 tensor.
LR_RELATIVE_TOLERANCE = 1e-6


def compute_group_scales(
    values: Sequence[float], explicit_scales: Sequence[float | None], peak: float, key: str = "lr"
) -> list[float]:
    """Return the factor by which each parameter group multiplies the schedule.

    Groups with no explicit scale get 1 if their values are all equal, and otherwise their ratio to
    the group whose value is `peak`.

    Args:
        values: Each group's initial value of `key`.
        explicit_scales: Each group's `{key}_scale`, or None where it has none.
        peak: The schedule's peak.
        key: The scheduled hyperparameter.

    Raises:
        ScheduleError: The values differ and none is `peak`, or an explicit scale is invalid.
    """
    scale_key = f"{key}_scale"
    value_scale_pairs = list(zip(values, explicit_scales, strict=True))
    unscaled_values = [value for value, scale in value_scale_pairs if scale is None]
    are_all_equal = all(is_same_lr(value, unscaled_values[0]) for value in unscaled_values)
    reference_value = next((value for value in unscaled_values if is_same_lr(value, peak)), 0.0)
    if not are_all_equal and not reference_value:
        raise ScheduleError(
            f"The parameter groups have {key}={list(values)}, and none is the schedule's peak, "
            f'{peak:g}. Set "{scale_key}" in each group: it multiplies the schedule\'s value.'
        )

    scales = []
    for value, scale in value_scale_pairs:
        if scale is not None:
            scales.append(validate_number(scale_key, to_builtin(scale_key, scale), allow_zero=True))
        elif are_all_equal:
            scales.append(1.0)
        else:
            scales.append(value / reference_value)
    return scales


def is_same_lr(first_lr: float, second_lr: float) -> bool:
    """Return whether two learning rates are equal up to float32 rounding."""
    return isclose(first_lr, second_lr, rel_tol=LR_RELATIVE_TOLERANCE)
