"""Learning-rate schedules: written once, exact in every framework."""

from importlib import import_module
from typing import Any

from lrkit import schedule
from lrkit.convert import convert
from lrkit.errors import InputError, ScheduleError
from lrkit.schedule import *  # noqa: F403

__all__ = ["InputError", "ScheduleError", "convert"]
__all__ += schedule.__all__

_LAZY_SUBMODULES = {
    "audit", "checkpoints", "keras", "lightning", "logs", "optax", "predict", "snapshots", "torch",
    "training", "transformers",
}  # fmt: skip


def __getattr__(name: str) -> Any:
    """Import a submodule on first use, so that `import lrkit` loads no framework."""
    if name in _LAZY_SUBMODULES:
        return import_module(f"lrkit.{name}")
    if name == "find":
        return import_module("lrkit.training").find
    raise AttributeError(f"module 'lrkit' has no attribute {name!r}")
