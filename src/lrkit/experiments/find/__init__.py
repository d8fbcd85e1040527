"""The learning-rate search: a sweep to estimate the scale, then short annealed trials."""

from lrkit.experiments.find.entry_points import find, find_for
from lrkit.experiments.find.suggestion import Suggestion, Trial

__all__ = ["Suggestion", "Trial", "find", "find_for"]
