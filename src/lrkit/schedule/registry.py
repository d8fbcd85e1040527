"""The functions that a `ScheduleSpec` can name, and the matching of arguments to them."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from types import NoneType
from typing import Any, Concatenate, get_args

from lrkit.errors import ScheduleError, suggest_choice
from lrkit.schedule.arguments import to_builtin

#: The functions that create a schedule, by name. Each module registers those that it defines.
CONSTRUCTORS: dict[str, Callable[..., Any]] = {}
#: The methods that derive a schedule from another one, by name.
OPERATIONS: dict[str, Callable[..., Any]] = {}


def register_operation[S, **P](
    method: Callable[Concatenate[S, P], S],
) -> Callable[Concatenate[S, P], S]:
    """Register a method of `Schedule`, and apply `normalize_arguments` to each call of it."""
    untyped_method: Callable[..., S] = method

    @functools.wraps(method)
    def call_operation(self: S, /, *args: Any, **kwargs: Any) -> S:
        return untyped_method(self, **normalize_arguments(method, args, kwargs))

    OPERATIONS[method.__name__] = call_operation
    return call_operation


@functools.cache
def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of a constructor or an operation, without `self`."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([parameter for parameter in parameters if parameter.name != "self"])


def get_constructor(name: str) -> Callable[..., Any]:
    """Return the constructor `name`, or raise a `ScheduleError` if it is unknown."""
    if name not in CONSTRUCTORS:
        suggestion = suggest_choice(name, CONSTRUCTORS)
        raise ScheduleError(f"{name!r:.60} is not a schedule constructor. {suggestion}")
    return CONSTRUCTORS[name]


def get_parameters(constructor_name: str) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of a constructor by name."""
    return get_signature(get_constructor(constructor_name)).parameters


def match_arguments(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Match the arguments of a call to the parameters of `function`.

    Args:
        function: A constructor or an operation.
        args: The positional arguments, without `self`.
        kwargs: The keyword arguments.

    Returns:
        The arguments by parameter name, in the order of the signature.

    Raises:
        ScheduleError: An argument is unknown, repeated or missing.
    """
    signature = get_signature(function)
    for keyword in kwargs:
        if keyword not in signature.parameters:
            # Other libraries append a unit, as in warmup_ratio, which is closer to warmup_from.
            name_without_unit = re.sub(r"_(steps|ratio|epochs)$", "", keyword)
            suggestion = suggest_choice(name_without_unit, signature.parameters)
            raise ScheduleError(
                f"{function.__name__} has no argument {keyword!r:.60}. {suggestion}"
            )
    try:
        return dict(signature.bind(*args, **kwargs).arguments)
    except TypeError as error:
        usage = ", ".join(
            f"{name}=…" if parameter.kind is parameter.KEYWORD_ONLY else name
            for name, parameter in signature.parameters.items()
        )
        raise ScheduleError(
            f"{function.__name__}: {error}. Call it as {function.__name__}({usage})."
        ) from None


def normalize_arguments(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Match the arguments like `match_arguments`, and convert their values to built-in types."""
    arguments = match_arguments(function, args, kwargs)
    return {name: to_builtin(name, value) for name, value in arguments.items()}


def remove_default_arguments(
    function: Callable[..., Any], arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the `arguments` that differ from their defaults in the signature of `function`."""
    parameters = get_signature(function).parameters
    return {name: value for name, value in arguments.items() if value != parameters[name].default}


def remove_null_arguments(constructor_name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Remove each None that the constructor does not accept, so that the default applies."""
    optional_names = {
        name
        for name, parameter in get_parameters(constructor_name).items()
        if NoneType in get_args(parameter.annotation)
    }
    return {
        name: value
        for name, value in arguments.items()
        if value is not None or name in optional_names
    }
