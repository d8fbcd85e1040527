"""A script that runs the `check_…` functions of this directory on two CPU processes.

Usage: runner.py OUTPUT_DIRECTORY [NAME_PREFIX]. Each rank writes the outcome of each check to JSON.
"""

import gc
import json
import os
import sys
import traceback
from datetime import timedelta
from importlib import import_module
from pathlib import Path

import pytest

#: Each module gets new processes, since Accelerate and Lightning keep global state.
CHECK_MODULES = ["native_checks", "average_checks", "transformers_checks", "lightning_checks"]
#: A rank that fails leaves the other in a collective, until this time has passed.
COLLECTIVE_TIMEOUT = timedelta(seconds=30)


def run_worker(rank, module_name, output_directory, name_prefix):
    from engines import PROCESS_COUNT
    from torch import distributed

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
    os.environ.update(WORLD_SIZE=str(PROCESS_COUNT), LOCAL_WORLD_SIZE=str(PROCESS_COUNT))
    distributed.init_process_group(
        "gloo",
        init_method=(output_directory / f"{module_name}.store").as_uri(),
        rank=rank,
        world_size=PROCESS_COUNT,
        timeout=COLLECTIVE_TIMEOUT,
    )
    for name, check in import_module(module_name).CHECKS.items():
        if not name.startswith(name_prefix):
            continue
        error_text = None
        try:
            check(output_directory / name)
        except (Exception, pytest.fail.Exception):
            error_text = traceback.format_exc()
        (output_directory / f"{name}.rank-{rank}.json").write_text(json.dumps(error_text))
        distributed.barrier()


def run_checks(output_directory, name_prefix=""):
    os.environ.update(DS_ACCELERATOR="cpu", MASTER_PORT="0", OMP_NUM_THREADS="1")
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # for ninja
    import deepspeed
    import torch
    from engines import PROCESS_COUNT

    # Without this optional extension, which takes a minute to compile, DeepSpeed uses gloo.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # DeepSpeed asks for a CPU with float16 instructions, but PyTorch needs none.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    for module_name in CHECK_MODULES:
        if any(name.startswith(name_prefix) for name in import_module(module_name).CHECKS):
            gc.freeze()
            worker_arguments = (module_name, output_directory, name_prefix)
            torch.multiprocessing.start_processes(
                run_worker, worker_arguments, PROCESS_COUNT, start_method="fork"
            )


if __name__ == "__main__":
    run_checks(Path(sys.argv[1]), *sys.argv[2:])
