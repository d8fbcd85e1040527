"""A script that runs conformance cases on two processes, where a schedule could advance twice."""

import gc
import os
import socket
import sys
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path

import torch
from conformance import CASES, Case, assert_conformance
from torch.utils.data import DataLoader
from torch_drivers import (
    ProbeModel,
    create_dataset,
    create_lightning_module,
    create_lightning_trainer,
    train_with_accelerate,
    train_with_lightning,
    train_with_transformers,
)

from lrkit.snapshots import LightningSnapshots
from lrkit.torch import Plateau

PROCESS_COUNT = 2
DDP_OPTIONS = {"strategy": "ddp", "devices": PROCESS_COUNT}
DRIVERS = [
    train_with_accelerate,
    partial(train_with_accelerate, is_prepared=False),
    partial(train_with_accelerate, optimizer_source="after-prepare"),
    train_with_transformers,
    partial(train_with_lightning, **DDP_OPTIONS),
]
CASE_NAMES = ["short-last-window", "resume-at-restart", "overflow-and-resume", "overrun"]


def check_plateau_uses_the_mean_metric(output_directory):
    """Check a metric that improves on average but not on rank 1, and the shared snapshots."""
    case = Case()
    plateau = Plateau(patience=0, metric="error")
    module = create_lightning_module(ProbeModel(case), plateau=plateau)
    slope = [-3.0, 1.0][torch.distributed.get_rank()]
    module.on_train_epoch_start = lambda: module.log("error", 9 + slope * module.current_epoch)
    snapshots = LightningSnapshots(output_directory / "snapshots")
    trainer = create_lightning_trainer(case, output_directory, [snapshots], **DDP_OPTIONS)
    trainer.fit(module, DataLoader(create_dataset(case, PROCESS_COUNT)))
    trainer.strategy.barrier()
    assert module.lr_schedulers().schedule == case.bound_schedule
    assert snapshots.steps == [5, 15]
    assert not (output_directory / "snapshots" / "set-aside").exists()


def run_worker(rank, port, output_directory):
    os.environ.update(
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(PROCESS_COUNT),
        LOCAL_WORLD_SIZE=str(PROCESS_COUNT),
    )
    cases = [Case("cosine()", epochs=2), *(CASES[name] for name in CASE_NAMES)]
    for index, (driver, case) in enumerate(product(DRIVERS, cases)):
        assert_conformance(case, driver, output_directory / str(index))
        assert torch.distributed.get_world_size() == PROCESS_COUNT
    check_plateau_uses_the_mean_metric(output_directory)


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


if __name__ == "__main__":
    for module_name in ("transformers.trainer", "lrkit.lightning"):  # once, before the fork
        import_module(module_name)
    gc.freeze()
    worker_arguments = (find_free_port(), Path(sys.argv[1]))
    torch.multiprocessing.start_processes(
        run_worker, worker_arguments, PROCESS_COUNT, start_method="fork"
    )
