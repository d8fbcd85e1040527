"""Digests of the code and of the model of a user's task."""

import ast
import hashlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import nn

from lrkit.training.task import Task

_DIGEST_LENGTH = 16
#: The arguments that may change within a run: the schedule is compared by its learning rates, and
#: the others only affect how fast batches are loaded.
_IGNORED_ARGUMENTS = {
    "Task": ("schedule", "epochs"),
    "DataLoader": ("num_workers", "pin_memory", "prefetch_factor"),
}
_DEFINITION_TYPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def compute_model_digest(task: Task) -> str:
    """Return a digest of the layers, their options and shapes, and the loss and the metric."""
    components = [*task.model.modules(), task.loss, task.metric]
    descriptions: list[object] = [_describe_component(component) for component in components]
    for name, parameter in task.model.named_parameters():
        descriptions.append((name, tuple(parameter.shape), parameter.requires_grad))
    return _compute_digest(map(repr, descriptions))


def compute_code_digests(task_name: str, task: Task) -> dict[str, str]:
    """Return a digest of the code that defines a task, by the name of each source file.

    It covers the task's function, and the classes and functions in `task` that are defined in the
    same directory tree, with the top-level names that they use. Comments, docstrings and
    formatting are ignored. A task without a source file has no digests.

    Args:
        task_name: The "module:function" or "file.py:function" that has been imported.
        task: The function's result.
    """
    module_name, _, function_name = task_name.rpartition(":")
    if module_name.endswith(".py"):
        module_name = Path(module_name).stem
    task_path = _get_source_path(module_name)
    if task_path is None:
        return {}
    datasets = [getattr(loader, "dataset", loader) for loader in (task.train, task.test)]
    function = getattr(sys.modules[module_name], function_name)
    names_by_path = {task_path: {function_name}}
    for component in [function, *task.model.modules(), task.loss, task.metric, *datasets]:
        definition = component if inspect.isfunction(component) else type(component)
        path = _get_source_path(definition.__module__)
        if path and path.is_relative_to(task_path.parent) and "site-packages" not in path.parts:
            names_by_path.setdefault(path, set()).add(definition.__qualname__.partition(".")[0])
    return {
        path.relative_to(task_path.parent).as_posix(): _compute_source_digest(path, names)
        for path, names in names_by_path.items()
    }


def _describe_component(component: Any) -> tuple[str, dict[str, Any]]:
    """Return the name of a module or function, and the scalar options that PyTorch declares."""
    option_names = (
        getattr(component, "__constants__", ()) if isinstance(component, nn.Module) else ()
    )
    options = {name: getattr(component, name, None) for name in sorted(option_names)}
    scalar_options = {
        name: value
        for name, value in options.items()
        if isinstance(value, int | float | str | tuple)
    }
    return str(getattr(component, "__name__", type(component).__name__)), scalar_options


def _get_source_path(module_name: str) -> Path | None:
    filename = getattr(sys.modules.get(module_name), "__file__", None)
    path = Path(filename).resolve() if isinstance(filename, str) else None
    return path if path and path.suffix == ".py" and path.is_file() else None


def _compute_source_digest(path: Path, root_names: set[str]) -> str:
    """Return a digest of the top-level statements that define `root_names`, transitively."""
    module = ast.parse(path.read_bytes())
    for node in ast.walk(module):
        _remove_ignored_syntax(node)
    statements = [statement for statement in module.body if not _is_main_block(statement)]
    used_names = set(root_names)
    selected_statements: list[ast.stmt] = []
    while True:
        matches = [
            statement
            for statement in statements
            if not used_names.isdisjoint(_iterate_assigned_names(statement))
        ]
        if len(matches) == len(selected_statements):
            return _compute_digest(map(ast.unparse, matches))
        selected_statements = matches
        for statement in matches:
            used_names.update(node.id for node in ast.walk(statement) if isinstance(node, ast.Name))


def _remove_ignored_syntax(node: ast.AST) -> None:
    if isinstance(node, _DEFINITION_TYPES) and ast.get_docstring(node) is not None:
        node.body = node.body[1:] or [ast.Pass()]
    elif isinstance(node, ast.Call):
        ignored_names = _IGNORED_ARGUMENTS.get(ast.unparse(node.func).rpartition(".")[2], ())
        node.keywords = [keyword for keyword in node.keywords if keyword.arg not in ignored_names]


def _is_main_block(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)


def _iterate_assigned_names(statement: ast.stmt) -> Iterator[str]:
    """Yield the names that a statement defines, or whose items or attributes it assigns."""
    if isinstance(statement, _DEFINITION_TYPES):
        yield statement.name
        return
    for node in ast.walk(statement):
        if isinstance(node, _DEFINITION_TYPES):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            while isinstance(node, ast.Attribute | ast.Subscript):
                node = node.value
            if isinstance(node, ast.Name):
                yield node.id


def _compute_digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:_DIGEST_LENGTH]
