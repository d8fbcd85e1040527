"""The built-in models. `registry` lists them, and imports PyTorch only when one is requested."""

from lrkit.models.registry import MODEL_NAMES

__all__ = ["MODEL_NAMES"]
