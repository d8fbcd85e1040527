"""The executor that distributes runs over a Ray cluster."""

import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, override

from lrkit.errors import InputError, require_extra
from lrkit.experiments.executors.base import (
    MAX_ATTEMPTS,
    WAIT_TIMEOUT_SECONDS,
    Executor,
    RunProgress,
    RunProgressCallback,
    RunSpec,
)
from lrkit.experiments.executors.worker import RunWorker
from lrkit.training.allocator import enable_memory_reuse
from lrkit.training.settings import Machine

#: The queue reserves no core, and is restarted if its node fails, so that no run fails with it.
_QUEUE_ACTOR_OPTIONS = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": -1}


@dataclass(frozen=True)
class _TaskContext:
    """The state shared by the tasks of one `execute_runs` call, compared by `call_id`."""

    call_id: uuid.UUID
    machine: Machine = field(compare=False)
    working_directory: Path = field(compare=False)
    progress_queue: Any = field(compare=False)


class RayExecutor(Executor):
    """Performs each run as a Ray task, which Ray retries if its worker crashes.

    Every node needs lrkit, the data and the output directories at the same paths.

    Args:
        machine: The device and precision of the runs. A task reserves `machine.threads` cores, by
            default one, and a GPU if `machine` names one or the cluster has any.
        address: The address of the cluster. It is ignored if this process is already connected.
    """

    def __init__(self, machine: Machine, address: str) -> None:
        super().__init__(machine)
        self.address = address

    @override
    def execute_runs(
        self, specs: Sequence[RunSpec], on_progress: RunProgressCallback | None
    ) -> None:
        with require_extra("ray"):
            import ray
            from ray.util.queue import Queue

        for spec in specs:  # a task that cannot access its directory has no shared file system
            spec.output_directory.mkdir(parents=True, exist_ok=True)
        with _connect_to_cluster(self.address):
            progress_queue = Queue(actor_options=_QUEUE_ACTOR_OPTIONS) if on_progress else None
            context = _TaskContext(uuid.uuid4(), self.machine, Path.cwd(), progress_queue)
            # An autoscaling cluster has no GPU until a task requests one.
            uses_gpu = self.machine.device.startswith("cuda") or (
                self.machine.device != "cpu" and "GPU" in ray.cluster_resources()
            )
            remote_function = ray.remote(
                num_cpus=self.machine.threads or 1, num_gpus=int(uses_gpu), max_retries=MAX_ATTEMPTS
            )(execute_ray_task)
            tasks = [remote_function.remote(spec, context) for spec in specs]
            _wait_for_tasks(tasks, progress_queue, on_progress)


@contextmanager
def _connect_to_cluster(address: str) -> Iterator[None]:
    """Connect to Ray during the block, unless this process is already connected."""
    import ray

    if ray.is_initialized():
        yield
        return
    try:
        ray.init(address, log_to_driver=False, logging_level="ERROR")
    except (ValueError, ConnectionError) as error:
        raise InputError(f"Cannot connect to the cluster at `ray={address}`: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()


def _wait_for_tasks(
    tasks: list[Any], progress_queue: Any, on_progress: RunProgressCallback | None
) -> None:
    """Forward progress until all tasks are done. Raise the first error of a task."""
    import ray

    while tasks:
        done_tasks, tasks = ray.wait(tasks, timeout=WAIT_TIMEOUT_SECONDS)
        if on_progress:
            for fields in progress_queue.get_nowait_batch(progress_queue.size()):
                on_progress(RunProgress(*fields))
        try:
            errors = [error for error in ray.get(done_tasks) if error]
        except (ray.exceptions.WorkerCrashedError, ray.exceptions.NodeDiedError) as error:
            raise InputError(
                "The Ray worker of a run crashed repeatedly. The same command resumes."
            ) from error
        except ray.exceptions.OutOfMemoryError as error:
            raise InputError(
                "Ray stopped a run because its node ran out of memory. Reserve more `threads` for "
                "each run, so that fewer share a node. The same command resumes."
            ) from error
        if errors:
            raise errors[0]


def execute_ray_task(spec: RunSpec, context: _TaskContext) -> InputError | OSError | None:
    """Perform one run in a Ray worker.

    Returns:
        The user's error, if any. If it were raised, Ray would add a traceback to its message.
    """
    if not spec.output_directory.is_dir():
        return InputError(
            f"A Ray worker cannot access {spec.output_directory}. Put `out` on shared storage."
        )
    with suppress(OSError):
        os.chdir(context.working_directory)  # a user's task is imported from there
    try:
        _get_run_worker(context).execute_run(spec)
    except (InputError, OSError) as error:
        return error
    return None


@lru_cache(maxsize=1)
def _get_run_worker(context: _TaskContext) -> RunWorker:
    """Return this process's worker for `context`, so that consecutive tasks share a dataset."""

    def send_progress(progress: RunProgress) -> None:
        # Unpickling a `RunProgress` would make the queue's process import PyTorch.
        context.progress_queue.put_nowait(tuple(progress))

    enable_memory_reuse()
    return RunWorker(context.machine, None if context.progress_queue is None else send_progress)
