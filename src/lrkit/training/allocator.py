"""Tuning the C allocator of a process that exists only to train."""

import ctypes
import platform

# The parameters of mallopt(3).
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_MAX_C_INT = 2**31 - 1


def enable_memory_reuse() -> None:
    """Make glibc keep freed memory for the rest of the process. Other C libraries are unaffected.

    By default, glibc returns every large tensor to the kernel, and the next step faults its pages
    in again, which slows convolutional networks on a CPU.

    glibc cannot report or restore its settings, so library functions never call this. The command
    line and lrkit's worker processes do, and so can a training script.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, _MAX_C_INT)
