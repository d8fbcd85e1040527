"""Validating the fields of a configuration dataclass with pydantic."""

from dataclasses import Field, fields
from functools import cache
from typing import Annotated, Any

import pydantic

from lrkit.errors import InputError, suggest_choice

_NUMERIC_TYPES = (int, float, int | None, float | None, int | str | None)


def validate_dataclass(config: Any) -> None:
    """Convert every field of a frozen dataclass to its declared type, in place.

    A conversion must be lossless: an int field accepts `np.int64(2)` and `2.0`, but not `2.5`.
    A field's `metadata` may have `choices`, and the constraints of `pydantic.Field`, such as `ge`.

    Args:
        config: An instance of the dataclass.

    Raises:
        InputError: A value is invalid. The message names the field.
    """
    for field in fields(config):
        object.__setattr__(config, field.name, _validate_value(field, getattr(config, field.name)))


def _validate_value(field: Field[Any], value: Any) -> object:
    if getattr(value, "ndim", None) == 0:  # a NumPy scalar, recognized without importing NumPy
        value = value.item()
    if isinstance(value, bool) and field.type in _NUMERIC_TYPES:  # pydantic would convert it to int
        raise InputError(f"`{field.name}` must be a number, got {value}.")
    try:
        validated_value = _create_adapter(field).validate_python(value)
    except pydantic.ValidationError as error:
        reason = error.errors()[0]["msg"]
        raise InputError(f"`{field.name}={value!r:.60}` is invalid. {reason}.") from None
    choices = field.metadata.get("choices")
    if choices and validated_value is not None and validated_value not in choices:
        suggestion = suggest_choice(validated_value, choices)
        raise InputError(f"`{field.name}={value!r:.60}` is unknown. {suggestion}")
    return validated_value


@cache
def _create_adapter(field: Field[Any]) -> pydantic.TypeAdapter[Any]:
    constraints = {key: value for key, value in field.metadata.items() if key != "choices"}
    constrained_type: Any = Annotated[field.type, pydantic.Field(**constraints)]
    return pydantic.TypeAdapter(constrained_type, config=pydantic.ConfigDict(allow_inf_nan=False))
