"""Datasets for the built-in models, read from a name or a path. `loading` selects the reader."""

from lrkit.data.hub import HUB_DATASETS
from lrkit.data.loading import load_dataset

__all__ = ["HUB_DATASETS", "load_dataset"]
