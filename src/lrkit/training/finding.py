"""The public import path of the error that `find` raises."""

from lrkit.errors import NoLearningError

__all__ = ["NoLearningError"]
