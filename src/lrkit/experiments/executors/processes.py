"""The executor that distributes runs over the CPU cores of this machine."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from dataclasses import replace
from multiprocessing.queues import Queue
from typing import override

import torch

from lrkit.errors import InputError, StoppedError
from lrkit.experiments.executors.base import (
    MAX_ATTEMPTS,
    WAIT_TIMEOUT_SECONDS,
    Executor,
    RunProgress,
    RunProgressCallback,
    RunSpec,
)
from lrkit.experiments.executors.in_process import InProcessExecutor
from lrkit.experiments.executors.worker import RunWorker
from lrkit.training.allocator import enable_memory_reuse
from lrkit.training.device import select_device
from lrkit.training.settings import Machine
from lrkit.training.signals import capture_stop_signals

#: Set in each worker process by `initialize_worker`.
_process_worker: RunWorker


class ProcessExecutor(Executor):
    """Performs runs in a pool of processes. If one crashes, its run resumes in a new pool.

    If one worker is enough, no process is started.

    Args:
        machine: The device and precision of the runs. The workers divide its threads among them.
        max_workers: The maximum number of concurrent runs. Defaults to the number of threads on a
            CPU, and to 1 on an accelerator.
    """

    def __init__(self, machine: Machine, max_workers: int | None = None) -> None:
        super().__init__(machine)
        self.max_workers = max_workers

    @override
    def execute_runs(
        self, specs: Sequence[RunSpec], on_progress: RunProgressCallback | None
    ) -> None:
        thread_count = self.machine.threads or torch.get_num_threads()
        max_workers = self.max_workers
        if not max_workers:
            max_workers = thread_count if select_device(self.machine.device).type == "cpu" else 1
        worker_count = min(max_workers, len(specs))
        if worker_count <= 1:
            InProcessExecutor(self.machine).execute_runs(specs, on_progress)
            return

        worker_machine = replace(self.machine, threads=max(thread_count // worker_count, 1))
        for _ in range(MAX_ATTEMPTS):
            specs = _execute_in_pool(specs, worker_machine, worker_count, on_progress)
            if not specs:
                return
        raise InputError(
            f"Worker processes crashed {MAX_ATTEMPTS} times, last in "
            f"{specs[0].output_directory}. If memory ran out, try `workers=1`. A script must call "
            'compare under `if __name__ == "__main__":`.'
        )


def _execute_in_pool(
    specs: Sequence[RunSpec],
    machine: Machine,
    worker_count: int,
    on_progress: RunProgressCallback | None,
) -> list[RunSpec]:
    """Perform the runs in a new pool, and return those left unfinished by a crashed worker."""
    context = multiprocessing.get_context("spawn")
    unrelated_processes = set(multiprocessing.active_children())
    # Each pool has its own queue, because a killed worker may hold the queue's lock forever.
    with (
        closing(context.Queue()) as progress_queue,
        capture_stop_signals() as received_signals,
        ProcessPoolExecutor(
            worker_count, context, initialize_worker, (machine, progress_queue)
        ) as pool,
    ):
        spec_by_future = {pool.submit(_execute_in_worker, spec): spec for spec in specs}
        try:
            _wait_for_runs(spec_by_future, received_signals, progress_queue, on_progress)
        except BaseException:
            for process in set(multiprocessing.active_children()) - unrelated_processes:
                process.terminate()  # an active run handles SIGTERM by saving a checkpoint
            pool.shutdown(cancel_futures=True)
            raise
    return [spec for future, spec in spec_by_future.items() if future.exception()]


def _wait_for_runs(
    futures: Iterable[Future[None]],
    received_signals: list[int],
    progress_queue: "Queue[RunProgress]",
    on_progress: RunProgressCallback | None,
) -> None:
    """Forward progress until all futures are done. Raise on a signal or on a run's error."""
    pending_futures = set(futures)
    while pending_futures:
        done_futures, pending_futures = wait(pending_futures, WAIT_TIMEOUT_SECONDS)
        if received_signals:
            raise StoppedError(
                "Stopped after saving checkpoints. The same command resumes.", received_signals[0]
            )
        while not progress_queue.empty():
            progress = progress_queue.get()
            if on_progress:
                on_progress(progress)
        for future in done_futures:
            error = future.exception()
            if error and not isinstance(error, BrokenProcessPool):
                raise error


def initialize_worker(machine: Machine, progress_queue: "Queue[RunProgress]") -> None:
    """Prepare a new worker process, which stops on its parent's request or exit."""
    global _process_worker
    sys.stdout = sys.stderr  # standard output is reserved for the parent's result
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent forwards Ctrl-C as SIGTERM
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    enable_memory_reuse()
    progress_queue.cancel_join_thread()  # unsent progress must not delay the exit
    _process_worker = RunWorker(machine, progress_queue.put)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        os._exit(1)


def _execute_in_worker(spec: RunSpec) -> None:
    try:
        _process_worker.execute_run(spec)
    except StoppedError:  # the checkpoint is saved, and this worker must not start the next run
        os._exit(1)
