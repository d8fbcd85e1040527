"""The structured description of a schedule, from which its text is rendered."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any

#: The operations that schedule text writes as method calls.
METHOD_NAMES = ("bind", "cooldown", "drop")
#: The operation that schedule text writes as `schedule * factor`.
SCALE = "scale"
CHAIN = "chain"

#: The arguments that are rendered without a keyword. For all other calls, that is `peak`.
_POSITIONAL_ARGUMENTS = {
    "ramp": ("start", "end", "length"),
    "points": ("points",),
    "cooldown": ("at", "length"),
    "drop": ("at", "factor"),
}


@dataclass(frozen=True)
class ScheduleSpec:
    """One call in the expression that builds a schedule. `str(spec)` is the schedule's text.

    A spec is not validated until `lrkit.parse(spec)` builds the schedule.

    Attributes:
        name: A constructor such as `"cosine"` or `"chain"`, or an operation on one schedule:
            `"bind"`, `"cooldown"`, `"drop"`, or `"scale"` for `*`.
        arguments: The arguments by name, with lists stored as tuples. The spec of a `Schedule`
            omits those that equal their default.
        children: The schedules of a chain, or the single operand of an operation.
    """

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict, hash=False)
    children: tuple["ScheduleSpec", ...] = ()

    def __post_init__(self) -> None:
        arguments = {name: _freeze_lists(value) for name, value in self.arguments.items()}
        object.__setattr__(self, "arguments", MappingProxyType(arguments))

    def __reduce__(self) -> tuple[Any, ...]:
        return ScheduleSpec, (self.name, dict(self.arguments), self.children)

    def __str__(self) -> str:
        return self._text

    @property
    def is_operation(self) -> bool:
        """Whether this call modifies its only child, as opposed to being a constructor."""
        return self.name == SCALE or self.name in METHOD_NAMES

    @property
    def constructor(self) -> "ScheduleSpec":
        """The constructor call below any `bind`, `cooldown`, `drop` and `*`."""
        return self.children[0].constructor if self.is_operation else self

    @property
    def operations(self) -> list["ScheduleSpec"]:
        """The calls that are applied to `constructor`, in order and without their operands."""
        if not self.is_operation:
            return []
        return [*self.children[0].operations, replace(self, children=())]

    def iterate_calls(self) -> Iterator["ScheduleSpec"]:
        """Yield this call and all calls below it, parents first."""
        pending_calls = [self]
        while pending_calls:
            call = pending_calls.pop()
            yield call
            pending_calls.extend(reversed(call.children))

    def has_call(self, name: str) -> bool:
        """Return whether the constructor or operation `name` occurs anywhere in the spec."""
        return any(call.name == name for call in self.iterate_calls())

    def strip_binding(self) -> "ScheduleSpec":
        """Return the spec without its trailing `bind` calls."""
        return self.children[0].strip_binding() if self.name == "bind" else self

    @cached_property
    def _text(self) -> str:
        if self.name == CHAIN:
            return f"{CHAIN}({', '.join(map(str, self.children))})"
        if self.name == SCALE:
            return f"{self.children[0]} * {self.arguments['factor']!r}"
        call_text = f"{self.name}({self._format_arguments()})"
        if not self.is_operation:
            return call_text
        operand = self.children[0]
        return f"({operand}).{call_text}" if operand.name == SCALE else f"{operand}.{call_text}"

    def _format_arguments(self) -> str:
        positional_names = _POSITIONAL_ARGUMENTS.get(self.name, ("peak",))
        positional_texts = [
            _format_value(self.arguments[name])
            for name in positional_names
            if name in self.arguments
        ]
        keyword_texts = [
            f"{name}={_format_value(value)}"
            for name, value in self.arguments.items()
            if name not in positional_names
        ]
        return ", ".join(positional_texts + keyword_texts)


def _freeze_lists(value: object) -> object:
    return tuple(map(_freeze_lists, value)) if isinstance(value, list | tuple) else value


def _format_value(value: object, *, is_nested: bool = False) -> str:
    """Format a Python literal. A sequence is written as a list, and one inside it as a tuple."""
    if isinstance(value, tuple):
        elements_text = ", ".join(_format_value(element, is_nested=True) for element in value)
        return f"({elements_text})" if is_nested else f"[{elements_text}]"
    return json.dumps(value) if isinstance(value, str) else repr(value)
