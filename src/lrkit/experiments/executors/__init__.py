"""Executors, which perform many training runs: in this process, in subprocesses or on Ray.

To add one, subclass `Executor`, perform each run with a `RunWorker`, and select it in
`create_executor`.
"""

from lrkit.experiments.executors.base import Executor, RunProgress, RunSpec
from lrkit.experiments.executors.in_process import InProcessExecutor
from lrkit.experiments.executors.processes import ProcessExecutor
from lrkit.experiments.executors.ray_cluster import RayExecutor
from lrkit.training.settings import Machine

__all__ = [
    "Executor",
    "InProcessExecutor",
    "ProcessExecutor",
    "RayExecutor",
    "RunProgress",
    "RunSpec",
    "create_executor",
]


def create_executor(
    machine: Machine, max_workers: int | None = None, ray_address: str | None = None
) -> Executor:
    """Return a `RayExecutor` if `ray_address` is set, and otherwise a `ProcessExecutor`."""
    if ray_address:
        return RayExecutor(machine, ray_address)
    return ProcessExecutor(machine, max_workers)
