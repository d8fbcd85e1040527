"""The last M snapshots of N runs as one ensemble, as in the SGDR paper."""

from lrkit.experiments.ensembles.pooling import pool

__all__ = ["pool"]
