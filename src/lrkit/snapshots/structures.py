"""Nested outputs of a model: tuples, lists, dictionaries and dataclasses of tensors."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from types import SimpleNamespace
from typing import Any

from lrkit.errors import InputError

#: The keys and indices that lead to a leaf.
type LeafPath = tuple[Any, ...]


def map_leaves(
    function: Callable[[LeafPath, Any], Any], structure: Any, path: LeafPath = ()
) -> Any:
    """Return `structure` with `function(path, leaf)` in place of each leaf that is not None."""

    def map_child(key: Any, child: Any) -> Any:
        return map_leaves(function, child, (*path, key))

    def map_values(children: Mapping[Any, Any]) -> dict[Any, Any]:
        return {key: map_child(key, child) for key, child in children.items()}

    if structure is None:
        return None
    if is_dataclass(structure) and not isinstance(structure, type):
        names = [field.name for field in fields(structure) if field.init]
        return replace(structure, **map_values({name: getattr(structure, name) for name in names}))
    if isinstance(structure, SimpleNamespace):
        return SimpleNamespace(**map_values(vars(structure)))
    if isinstance(structure, Mapping):
        return map_values(structure)
    if isinstance(structure, tuple | list):
        children = [map_child(index, child) for index, child in enumerate(structure)]
        return getattr(structure, "_make", type(structure))(children)  # a named tuple has `_make`
    return function(path, structure)


def collect_leaves(structure: Any) -> dict[LeafPath, Any]:
    """Return the leaves of `structure` that are not None, by their paths."""
    leaves: dict[LeafPath, Any] = {}
    map_leaves(leaves.setdefault, structure)
    return leaves


def select_entry(
    parameter_name: str, argument: Any, path: LeafPath, *, is_required: bool = True
) -> Any:
    """Return the part of `argument` that applies to one of a model's outputs.

    Args:
        parameter_name: The name of `argument`, for the error message.
        argument: One value for all outputs, or mappings and sequences that are nested as they are.
        path: The keys and indices that lead to the output.
        is_required: Whether a missing entry is an error. Otherwise the result is None.

    Raises:
        InputError: `argument` has no entry for the output, or has several.
    """
    entry = argument
    remaining_keys = list(path)
    while isinstance(entry, Mapping | list | tuple):
        entries = entry if isinstance(entry, Mapping) else dict(enumerate(entry))
        if hasattr(entry, "_asdict"):  # a named tuple, whose fields a path gives by name
            entries = {**entries, **entry._asdict()}
        if remaining_keys and remaining_keys[0] in entries:
            entry = entries[remaining_keys.pop(0)]
        elif is_required:
            raise InputError(
                f"`{parameter_name}={argument!r}` has no single entry for the model's output at "
                f"{list(path)}. Pass one value for all outputs, or nest the values as the outputs."
            )
        else:
            return None
    return entry


def describe_leaf(path: LeafPath) -> str:
    """Return a phrase such as "the model's output[0]['boxes']"."""
    return "the model's output" + "".join(f"[{key!r}]" for key in path)
