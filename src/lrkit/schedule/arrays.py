"""Evaluation of a timeline on NumPy arrays."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lrkit.errors import ScheduleError
from lrkit.schedule.ops import MAX_INT64, ArrayOps
from lrkit.schedule.timeline import Timeline

#: A block of this many steps stays in the CPU cache, and usually lies within one phase.
_BLOCK_SIZE = 16_000

_NUMPY_OPS = ArrayOps(
    to_float=lambda values: values.astype(np.float64, copy=False),
    sin=np.sin,
    sqrt=np.sqrt,
    power=np.power,
    minimum=np.minimum,
    maximum=np.maximum,
    where=np.where,
    take=lambda table, index: np.asarray(table)[index.astype(np.intp, copy=False)],
    bisect_right=lambda table, values: np.searchsorted(table, values, side="right"),
    max_int=MAX_INT64,
    to_list=np.ndarray.tolist,
)


def evaluate_array(timeline: Timeline, steps: ArrayLike) -> NDArray[np.float64]:
    """Compute the learning rate at each of `steps`.

    Args:
        timeline: The timeline to evaluate.
        steps: Integers or floats from 0 to the total, in any order and shape.

    Returns:
        The learning rates, in the shape of `steps`.

    Raises:
        ScheduleError: A step is not a number, or is outside the timeline.
    """
    step_array = np.asarray(steps)
    if step_array.dtype.kind not in "iuf":
        raise ScheduleError(f"t={steps!r:.60} is not a step. Pass a number or an array of numbers.")
    step_dtype = np.float64 if step_array.dtype.kind == "f" else np.int64
    flat_steps = step_array.reshape(-1)
    lrs = np.empty(flat_steps.size)
    with np.errstate(all="ignore"):  # each formula is also applied to the steps of other phases
        for offset in range(0, flat_steps.size, _BLOCK_SIZE):
            block = flat_steps[offset : offset + _BLOCK_SIZE]
            min_step = block.min().item()
            max_step = block.max().item()
            timeline.validate_step(min_step)
            timeline.validate_step(max_step)
            lrs[offset : offset + _BLOCK_SIZE] = timeline.compute_lrs(
                _NUMPY_OPS, block.astype(step_dtype, copy=False), int(min_step), int(max_step)
            )
    return lrs.reshape(step_array.shape)
