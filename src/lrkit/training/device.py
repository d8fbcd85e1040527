"""Selection of the device, the precision, the thread count and compilation for a run."""

import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import torch
from torch import nn

from lrkit.distributed_environment import get_local_rank
from lrkit.errors import InputError
from lrkit.training.settings import Machine

#: The multiply-adds of all forward passes above which `torch.compile` reduces the total time.
_MIN_COMPILED_MULTIPLY_ADDS = {"cpu": 1e14, "cuda": 3e15}
#: PyTorch's CPU allocator and oneDNN report an allocation failure as a plain `RuntimeError`.
_OUT_OF_MEMORY_MESSAGES = ("allocate", "could not create a primitive")


@dataclass(frozen=True)
class DeviceConfig:
    """A `Machine` with its "auto" values resolved.

    Attributes:
        device: The device of this process.
        bfloat16: Whether forward passes run under bfloat16 autocast.
        compiled: Whether the training step uses `torch.compile`.
        threads: The number of CPU threads.
    """

    device: torch.device
    bfloat16: bool = False
    compiled: bool = False
    threads: int = 1

    @classmethod
    def from_machine(cls, machine: Machine, multiply_adds: float | None) -> Self:
        """Select the fastest configuration. Nothing is timed, so the result is deterministic.

        Args:
            machine: The user's options, which take precedence.
            multiply_adds: The cost of all forward passes of a compute-bound model. It is 0 for a
                small built-in model, and None for a user's model.

        Raises:
            InputError: The requested device or a C++ compiler is not available.
        """
        device = select_device(machine.device)
        if machine.precision == "auto":
            uses_bfloat16 = bool(multiply_adds) and _has_native_bfloat16(device)
        else:
            uses_bfloat16 = machine.precision == "bfloat16"
        # A small model is fastest on one thread, where `train` and `compare` have equal results.
        thread_count = 1 if multiply_adds == 0 else machine.threads or torch.get_num_threads()
        is_compiled = _should_compile(machine, device, multiply_adds or 0)
        return cls(device, uses_bfloat16, is_compiled, thread_count)

    def move_model(self, model: nn.Module, channels_last: bool) -> nn.Module:
        """Move `model` to the device, and optionally to the channels-last memory format."""
        model = model.to(self.device)
        return model.to(memory_format=torch.channels_last) if channels_last else model

    def autocast(self) -> torch.autocast:
        """Return the context manager for a forward pass."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16)

    @property
    def description(self) -> str:
        """A summary for the run's record, such as "2 CPU threads, bfloat16, compiled"."""
        if self.device.type == "cpu":
            hardware = "1 CPU thread" if self.threads == 1 else f"{self.threads} CPU threads"
        elif self.device.type == "cuda":
            hardware = torch.cuda.get_device_name(self.device)
        else:
            hardware = str(self.device)
        parts = [hardware, "bfloat16" if self.bfloat16 else "float32"]
        if self.compiled:
            parts.append("compiled")
        return ", ".join(parts)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Set PyTorch's thread count and cuDNN's autotuning inside the block.

        Raises:
            InputError: The block ran out of memory.
        """
        previous_thread_count = torch.get_num_threads()
        previous_benchmark_mode = torch.backends.cudnn.benchmark
        torch.set_num_threads(self.threads)
        torch.backends.cudnn.benchmark = True
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not _is_out_of_memory(error):
                raise
            raise InputError(
                f"{self.device} ran out of memory. Use a smaller `batch_size` or model, or split "
                "the batches over several devices with torchrun."
            ) from error
        finally:
            torch.set_num_threads(previous_thread_count)
            torch.backends.cudnn.benchmark = previous_benchmark_mode


def select_device(name: str) -> torch.device:
    """Return the device that `name` specifies, and make it the current device if it is a GPU.

    Args:
        name: "auto" or the name of a PyTorch device. "cuda" is the GPU of the local rank.

    Raises:
        InputError: The device is not available.
    """
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(f"cuda:{get_local_rank()}" if name == "cuda" else name)
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"`device={name}` is not available on this machine: {error!s:.200}"
        ) from error
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def _should_compile(machine: Machine, device: torch.device, multiply_adds: float) -> bool:
    has_compiler = shutil.which(os.environ.get("CXX", "g++")) is not None
    if machine.compile is None:
        min_multiply_adds = _MIN_COMPILED_MULTIPLY_ADDS.get(device.type, math.inf)
        return has_compiler and multiply_adds > min_multiply_adds
    if machine.compile and not has_compiler:
        raise InputError("`compile=True` requires a C++ compiler. Install g++, or set CXX.")
    return machine.compile


def _has_native_bfloat16(device: torch.device) -> bool:
    """Return whether the hardware computes in bfloat16. Emulation is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if device.type != "cpu":
        return False
    return bool(
        torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES)
