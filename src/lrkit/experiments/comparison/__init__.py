"""The comparison of schedules over several seeds."""

from lrkit.experiments.comparison.runner import compare

__all__ = ["compare"]
