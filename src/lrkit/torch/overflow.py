"""The flag with which a fused optimizer skips a step, read without stalling the device."""

import torch
from torch import Tensor


class OverflowFlag:
    """A `GradScaler`'s `found_inf` tensor.

    A CUDA tensor is copied to the host asynchronously. By the next optimizer step, the host has
    queued another forward and backward pass, so the device stays busy while the host reads it.

    Attributes:
        is_deferred: Whether `read_value` may have to wait for the device.
    """

    def __init__(self, found_inf: Tensor) -> None:
        self.is_deferred = found_inf.is_cuda
        self._host_tensor = found_inf.to("cpu", non_blocking=self.is_deferred)
        if self.is_deferred:
            self._copy_event = torch.cuda.current_stream(found_inf.device).record_event()

    def read_value(self) -> bool:
        """Return whether the optimizer skipped the step."""
        if self.is_deferred:
            self._copy_event.synchronize()
        return bool(self._host_tensor.tolist())
