"""Package attributes that are imported on first use, because they load a large framework."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from lrkit.errors import require_extra


def create_lazy_getattr(
    package_name: str, exports: Mapping[str, tuple[str, str]]
) -> Callable[[str], Any]:
    """Return a module-level `__getattr__` that imports each of `exports` when it is first used.

    Args:
        package_name: The `__name__` of the package.
        exports: For each attribute, the module that defines it and the extra that it requires.
    """

    def import_attribute(name: str) -> Any:
        if name not in exports:
            raise AttributeError(f"module {package_name!r} has no attribute {name!r}")
        module_name, extra = exports[name]
        with require_extra(extra):
            return getattr(import_module(module_name, package_name), name)

    return import_attribute
