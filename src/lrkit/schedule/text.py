"""Parsing of schedule text into a `ScheduleSpec`. The text is read as syntax and never executed."""

import ast
import warnings
from collections.abc import Sequence

from lrkit.errors import ScheduleError, suggest_choice
from lrkit.schedule.registry import CONSTRUCTORS, OPERATIONS, match_arguments
from lrkit.schedule.spec import CHAIN, METHOD_NAMES, SCALE, ScheduleSpec

MAX_TEXT_LENGTH = 500_000
MAX_DEPTH = 100
SYNTAX_HINT = 'Write a call such as cosine(0.1, warmup="5%").'
DEPTH_LIMIT_MESSAGE = (
    f"The schedule is nested deeper than the limit of {MAX_DEPTH}. Build it from fewer parts."
)

#: A number in a pair in a list lies this many levels below its call.
_MAX_ARGUMENT_DEPTH = 3
#: A larger expression is not quoted in an error message.
_MAX_QUOTED_NODE_COUNT = 30
#: Maps the typographic quotes and invisible characters of pasted text to ASCII.
_ASCII_TRANSLATION = str.maketrans("“”‘’\ufeff\xa0", "\"\"''  ")


def parse_text(text: str) -> ScheduleSpec:
    """Parse schedule text, without validating the values of its arguments.

    Args:
        text: A Python expression of constructors, their methods and literals.

    Returns:
        The spec of the outermost call.

    Raises:
        ScheduleError: `text` is not such an expression, or exceeds a size limit.
    """
    validate_text_length(text)
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text.translate(_ASCII_TRANSLATION).strip(), mode="eval")
    except (RecursionError, MemoryError):
        raise ScheduleError(DEPTH_LIMIT_MESSAGE) from None
    except (SyntaxError, ValueError) as error:
        reason = getattr(error, "msg", str(error))
        if "nested" in reason:
            raise ScheduleError(DEPTH_LIMIT_MESSAGE) from None
        raise ScheduleError(
            f"{text!r:.200} is not schedule text ({reason}). {SYNTAX_HINT} "
            'A length with a unit goes in quotes: "10ep".'
        ) from None
    spec = _parse_expression(tree.body, depth=0)
    if not isinstance(spec, ScheduleSpec):
        raise ScheduleError(f"{text!r:.200} is not a schedule. {SYNTAX_HINT}")
    return spec


def validate_text_length(text: str) -> None:
    """Raise a `ScheduleError` if `text` is longer than `MAX_TEXT_LENGTH`."""
    if len(text) > MAX_TEXT_LENGTH:
        raise ScheduleError(
            f"The schedule's text has {len(text):,} characters, and the limit is "
            f"{MAX_TEXT_LENGTH:,}. Build it from fewer parts."
        )


def _parse_expression(node: ast.expr, depth: int) -> object:
    """Return the literal value or the `ScheduleSpec` that `node` denotes."""
    if depth > MAX_DEPTH + _MAX_ARGUMENT_DEPTH:
        raise ScheduleError(DEPTH_LIMIT_MESSAGE)
    match node:
        case ast.Constant(int() | float() | str() | None as value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as value)):
            return -value
        case ast.Name("nan" | "inf" as name):  # the constructor rejects it and names the argument
            return float(name)
        case ast.List(element_nodes) | ast.Tuple(element_nodes):
            return [_parse_expression(element_node, depth + 1) for element_node in element_nodes]
        case ast.BinOp(left_node, ast.Mult(), right_node):
            left_operand = _parse_expression(left_node, depth + 1)
            right_operand = _parse_expression(right_node, depth + 1)
            if isinstance(left_operand, ScheduleSpec):
                return ScheduleSpec(SCALE, {"factor": right_operand}, (left_operand,))
            if isinstance(right_operand, ScheduleSpec):
                return ScheduleSpec(SCALE, {"factor": left_operand}, (right_operand,))
        case ast.Call():
            return _parse_call(node, depth)
        case ast.Name(name) if depth == 0:
            _validate_name(name, list(CONSTRUCTORS))
            raise ScheduleError(f"{name} must be called with its arguments, such as {name}(0.1).")
    node_count = sum(1 for _ in ast.walk(node))
    source = ast.unparse(node) if node_count < _MAX_QUOTED_NODE_COUNT else "an expression"
    raise ScheduleError(
        "Schedule text may contain constructors, numbers, strings and lists, "
        f"not {source:.60}. {SYNTAX_HINT}"
    )


def _parse_call(node: ast.Call, depth: int) -> ScheduleSpec:
    name, operand = _parse_callee(node.func, depth)
    args = [_parse_expression(argument, depth + 1) for argument in node.args]
    kwargs = {
        keyword.arg or "**": _parse_expression(keyword.value, depth + 1)
        for keyword in node.keywords
    }
    if len(kwargs) < len(node.keywords):
        raise ScheduleError(f"{name} has a repeated keyword argument. Pass each argument once.")
    if operand is not None:
        return ScheduleSpec(name, match_arguments(OPERATIONS[name], args, kwargs), (operand,))
    if name != CHAIN:
        return ScheduleSpec(name, match_arguments(CONSTRUCTORS[name], args, kwargs))
    if kwargs:
        raise ScheduleError(f"chain takes no keyword arguments, got {next(iter(kwargs))!r:.60}.")
    return ScheduleSpec(CHAIN, children=tuple(map(_parse_chain_argument, args)))


def _parse_callee(node: ast.expr, depth: int) -> tuple[str, ScheduleSpec | None]:
    """Return the name of the called function and, for a method, the spec of its operand."""
    match node:
        case ast.Name(name) | ast.Attribute(ast.Name("lrkit"), name):
            _validate_name(name, list(CONSTRUCTORS))
            return name, None
        case ast.Attribute(operand_node, name):
            operand = _parse_expression(operand_node, depth + 1)
            if isinstance(operand, ScheduleSpec):
                _validate_name(name, METHOD_NAMES)
                return name, operand
    raise ScheduleError(
        f"Schedule text can call only constructors and their methods. {SYNTAX_HINT}"
    )


def _parse_chain_argument(argument: object) -> ScheduleSpec:
    if isinstance(argument, ScheduleSpec):
        return argument
    if isinstance(argument, str):
        return parse_text(argument)
    raise ScheduleError(f"chain takes schedules, got {argument!r:.60}. {SYNTAX_HINT}")


def _validate_name(name: str, choices: Sequence[str]) -> None:
    if name not in choices:
        raise ScheduleError(
            f"{name!r:.60} is not part of schedule text. {suggest_choice(name, choices)}"
        )
