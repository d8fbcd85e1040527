"""Queries of a Keras optimizer, which may wrap others."""

from typing import Any

import keras


def unwrap_optimizer(optimizer: Any) -> Any:
    """Return the inner optimizer of a `LossScaleOptimizer`, and any other optimizer unchanged."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def list_inner_optimizers(optimizer: Any) -> list[Any]:
    """Return the optimizers that update the weights: several only for a `MultiOptimizer`."""
    optimizer = unwrap_optimizer(optimizer)
    inner_optimizers = getattr(optimizer, "optimizers", None) or [optimizer]
    # A `MultiOptimizer` does not build an inner optimizer to which it assigns no weight.
    return [inner for inner in inner_optimizers if inner.built] or list(inner_optimizers)


def get_step_count(optimizer: Any) -> int:
    """Return the number of steps that an optimizer has completed."""
    return int(keras.ops.convert_to_numpy(optimizer.iterations))


def get_accumulation_steps(optimizer: Any) -> int:
    """Return the number of batches in one step of `optimizer`."""
    return int(optimizer.gradient_accumulation_steps or 1)
