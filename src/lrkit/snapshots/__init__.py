"""Snapshots of a model at the end of each cycle, and their ensembles and weight averages."""

from typing import TYPE_CHECKING

from lrkit.lazy_imports import create_lazy_getattr

if TYPE_CHECKING:
    from lrkit.snapshots.batch_norm import recompute_batch_norm as recompute_batch_norm
    from lrkit.snapshots.ensemble import Ensemble as Ensemble
    from lrkit.snapshots.jax import TreeSnapshots as TreeSnapshots
    from lrkit.snapshots.keras import KerasSnapshots as KerasSnapshots
    from lrkit.snapshots.lightning import LightningSnapshots as LightningSnapshots
    from lrkit.snapshots.pytorch import Snapshots as Snapshots
    from lrkit.snapshots.transformers import TransformersSnapshots as TransformersSnapshots

# Each class imports only its own framework.
__getattr__ = create_lazy_getattr(
    __name__,
    {
        "Snapshots": (".pytorch", "torch"),
        "Ensemble": (".ensemble", "torch"),
        "recompute_batch_norm": (".batch_norm", "torch"),
        "TransformersSnapshots": (".transformers", "transformers"),
        "LightningSnapshots": (".lightning", "lightning"),
        "KerasSnapshots": (".keras", "keras"),
        "TreeSnapshots": (".jax", "optax"),
    },
)
