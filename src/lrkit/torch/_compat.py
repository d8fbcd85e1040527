"""Everything that depends on undocumented behavior of PyTorch or Accelerate.

`test_torch_compat.py` and `test_accelerate_adapter.py` check these assumptions against the
installed versions.
"""

import gc
import inspect
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import SWALR

from lrkit.torch.wrappers import unwrap_optimizer


def supports_hooks(optimizer: Optimizer) -> bool:
    """Return whether hooks can be registered on `optimizer`.

    A wrapper such as Lookahead does not call `Optimizer.__init__`, which creates the hook tables.
    """
    return hasattr(optimizer, "_optimizer_load_state_dict_pre_hooks")


def get_overflow_flag(optimizer: Optimizer) -> Tensor | None:
    """Return a tensor that is true if the optimizer step in progress changes no weights, or None.

    On overflow, `GradScaler` does not call `step` at all, except for a fused optimizer. That one
    gets a `found_inf` tensor for the duration of the call, and skips the step itself.
    """
    return getattr(optimizer, "found_inf", None)


def has_scaled_loss(scaler: GradScaler | None) -> bool:
    """Return whether `scaler` has scaled a loss. It creates its scale on that first use."""
    return getattr(scaler, "_scale", None) is not None


def get_tensor_version(tensor: Tensor) -> int:
    """Return a number that each in-place change of `tensor` increments."""
    return tensor._version


def get_backward_id() -> int | None:
    """Return the identifier of the backward pass that is running in this thread, or None."""
    backward_id = torch._C._current_graph_task_id()
    return None if backward_id < 0 else backward_id


def is_state_initialization(optimizer: Optimizer, step_kwargs: Mapping[str, Any]) -> bool:
    """Return whether `torch.distributed.checkpoint` is stepping `optimizer` to create its state.

    It does so before it saves or loads an empty state, with `closure=None` and an `lr` of 0.
    """
    if step_kwargs != {"closure": None} or optimizer.state:
        return False
    lrs = [group.get("lr") for group in optimizer.param_groups]
    return all(getattr(lr, "is_cpu", True) and lr == 0 for lr in lrs)


def may_capture_cuda_graph(optimizer: Optimizer) -> bool:
    """Return whether a CUDA graph of the step can be scheduled, which requires a device `lr`."""
    return getattr(optimizer.param_groups[0].get("lr"), "is_cuda", False)


def is_capturing_cuda_graph(optimizer: Optimizer) -> bool:
    """Return whether the step in progress is being captured in a CUDA graph."""
    return may_capture_cuda_graph(optimizer) and torch.cuda.is_current_stream_capturing()


def has_swa_scheduler(optimizer: Optimizer) -> bool:
    """Return whether an `SWALR` has been built on `optimizer`."""
    return "swa_lr" in optimizer.param_groups[0]


def list_patched_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """Return those of a wrapper and its optimizer whose `step` a built-in scheduler has patched."""
    return [
        candidate_optimizer
        for candidate_optimizer in (optimizer, unwrap_optimizer(optimizer))
        if hasattr(getattr(candidate_optimizer, "step", None), "_wrapped_by_lr_sched")
    ]


def has_stepped_with_builtin_scheduler(optimizer: Optimizer) -> bool:
    """Return whether `optimizer.step` has been entered since a built-in scheduler patched it."""
    return hasattr(optimizer, "_opt_called") or hasattr(unwrap_optimizer(optimizer), "_opt_called")


def has_unstarted_builtin_scheduler(optimizer: Optimizer, *, has_stepped: bool) -> bool:
    """Return whether a built-in scheduler is attached to `optimizer` and has not been stepped.

    A built-in scheduler patches `optimizer.step`, but the optimizer has no reference to it. Only a
    heap search distinguishes a live scheduler from a discarded one. It runs only if the patch is
    present. `SWALR` is ignored, since it is built at the start and first stepped near the end.

    Args:
        optimizer: The optimizer, or a wrapper of it.
        has_stepped: The result of `has_stepped_with_builtin_scheduler` before any step that is in
            progress. It determines the result if `gc.freeze()` hides objects from the search.
    """
    patched_optimizers = list_patched_optimizers(optimizer)
    if not patched_optimizers:
        return False

    tracked_objects = gc.get_objects()
    schedulers = [
        tracked_object
        for tracked_object in tracked_objects
        if LRScheduler in type(tracked_object).__mro__
        and getattr(tracked_object, "optimizer", None) in patched_optimizers
        and not hasattr(tracked_object, "schedule")  # an lrkit scheduler
        and not isinstance(tracked_object, SWALR)
    ]
    if schedulers:
        return all(getattr(scheduler, "last_epoch", 0) <= 0 for scheduler in schedulers)

    # `gc.freeze()` hides objects from the search. A scheduler is created after its optimizer, so it
    # can be hidden only if the optimizer is. In that case, assume that the scheduler is alive.
    patched_optimizer = patched_optimizers[0]
    is_frozen = not any(tracked_object is patched_optimizer for tracked_object in tracked_objects)
    return is_frozen and not has_stepped and not has_swa_scheduler(optimizer)


def remove_builtin_step_patch(optimizer: Optimizer) -> None:
    """Remove the patch by which a built-in scheduler checks the order of `step` calls."""
    vars(optimizer).pop("step", None)


def is_accelerate_initialized() -> bool:
    """Return whether this process has created an `Accelerator`. It does not import Accelerate."""
    state_module = sys.modules.get("accelerate.state")
    return state_module is not None and bool(state_module.is_initialized())


def is_accelerate_wrapper(optimizer: Optimizer) -> bool:
    """Return whether `optimizer` is a result of `Accelerator.prepare`."""
    optimizer_module = sys.modules.get("accelerate.optimizer")
    if optimizer_module is None:
        return False
    return isinstance(optimizer, optimizer_module.AcceleratedOptimizer)


def is_accelerate_accumulating() -> bool:
    """Return whether the initialized Accelerate is in the middle of a gradient accumulation."""
    return not sys.modules["accelerate.state"].GradientState().sync_gradients


def is_accelerate_distributed() -> bool:
    """Return whether the initialized Accelerate runs in more than one process."""
    return bool(sys.modules["accelerate.state"].PartialState().num_processes > 1)


def has_accelerate_attempted_scaled_step(optimizer: Optimizer) -> bool:
    """Return whether Accelerate has passed `optimizer` to its `GradScaler` at least once.

    It replaces `optimizer.step` during that call, and then stores the bound method on the instance.
    """
    return inspect.ismethod(vars(unwrap_optimizer(optimizer)).get("step"))
