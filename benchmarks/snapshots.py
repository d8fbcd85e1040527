"""The time to save, ensemble and average snapshots, compared with plain PyTorch.

Every ensemble and average runs in a new process, so that its peak memory can be measured.
"""

import copy
import itertools
import shutil
import statistics
import sys
import tempfile
import threading
from functools import partial
from pathlib import Path

import torch
from harness import measure_best_times, print_row, print_section, run_python, time_call
from safetensors.torch import save_file
from torch import nn
from torch.optim import swa_utils

import lrkit
from lrkit.snapshots import Snapshots

LAYER_WIDTH = 500  # a square linear layer of this width takes 1 MB
BATCH_NORM_LAYER_COUNT = 4
BATCH_COUNT = 4
BATCH_SIZE = 64
#: The model's size in MB, and the number of snapshots.
SAVE_CASES = ((2, 30), (100, 30), (1000, 3))
CHECKSUM_MEGABYTES = 1000
CHECKSUM_ROUND_COUNT = 7
READ_CASES = ((2, 3), (100, 3), (100, 30))


class NullSnapshots:
    """The baseline for the cost of a method call."""

    def update(self, model, step):
        pass


def build_model(megabytes):
    """Build a model of linear layers, with evenly spaced BatchNorm layers between them."""
    layers = [nn.Linear(LAYER_WIDTH, LAYER_WIDTH) for _ in range(megabytes)]
    for index in range(BATCH_NORM_LAYER_COUNT):
        layers.insert(index * len(layers) // BATCH_NORM_LAYER_COUNT, nn.BatchNorm1d(LAYER_WIDTH))
    return nn.Sequential(*layers).eval()


def benchmark_update_within_cycle(directory):
    model = nn.Linear(1, 1)

    def create_update_call(snapshots):
        steps = itertools.count(1)
        return lambda: snapshots.update(model, next(steps))

    snapshots = Snapshots(directory, lrkit.sgdr(0.1, period=10**9))
    calls = {
        "lrkit": create_update_call(snapshots),
        "an empty call": create_update_call(NullSnapshots()),
    }
    print_row("`update` within a cycle", measure_best_times(calls, calls=100_000))


def benchmark_checksums(directory):
    """Compare a complete save, with its checksums and finiteness check, with a plain write."""
    model = build_model(CHECKSUM_MEGABYTES)
    snapshot_times = []
    plain_times = []
    for _ in range(CHECKSUM_ROUND_COUNT):
        snapshots = Snapshots(directory, lrkit.cosine(0.1, total=1))  # the last one is synchronous
        snapshot_times.append(time_call(partial(snapshots.update, model, 1))[0])
        wait_for_background_flush()
        plain_path = directory / "plain.safetensors"
        plain_times.append(time_call(partial(save_file, model.state_dict(), plain_path))[0])
        shutil.rmtree(directory)
    print_row(
        f"write {CHECKSUM_MEGABYTES:,} MB with checksums",
        {"lrkit": min(snapshot_times), "safetensors alone": min(plain_times)},
    )


def benchmark_saving(directory, megabytes, snapshot_count):
    """Save each step as a snapshot and as a .pt file. `benchmark_reading` reads both."""
    model = build_model(megabytes)
    snapshots = Snapshots(directory, lrkit.sgdr(0.1, period=1))
    lrkit_times = []
    torch_times = []
    for step in range(1, snapshot_count + 1):
        lrkit_seconds, _ = time_call(partial(snapshots.update, model, step))
        lrkit_times.append(lrkit_seconds)
        wait_for_background_flush()
        torch_seconds, _ = time_call(partial(save_with_torch, model, directory / f"{step}.pt"))
        torch_times.append(torch_seconds)
    median_times = {
        "lrkit": statistics.median(lrkit_times),
        "`torch.save`": statistics.median(torch_times),
    }
    print_row(f"training pauses to save {megabytes:,} MB", median_times)


def wait_for_background_flush():
    while threading.active_count() > 1:  # the thread that writes starts the one that flushes
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            thread.join()


def save_with_torch(model, path):
    torch.save(model.state_dict(), path)


def iterate_torch_members(model, directory, member_count):
    for step in range(1, member_count + 1):
        model.load_state_dict(torch.load(directory / f"{step}.pt"))
        yield model


def ensemble_with_torch(model, directory, member_count, batches):
    """Predict with one copy of the model per member, as torchensemble does."""
    members = list(map(copy.deepcopy, iterate_torch_members(model, directory, member_count)))
    return [
        torch.stack([member(batch).softmax(1) for member in members]).mean(0) for batch in batches
    ]


def average_with_torch(model, directory, member_count, batches):
    averaged_model = swa_utils.AveragedModel(model)
    for member in iterate_torch_members(model, directory, member_count):
        averaged_model.update_parameters(member)
    swa_utils.update_bn(batches, averaged_model)


def ensemble_with_lrkit(model, directory, member_count, batches):
    return Snapshots(directory).ensemble(model, member_count, output="logits").predict(batches)


def average_with_lrkit(model, directory, member_count, batches):
    return Snapshots(directory).average(model, member_count, batches)


IMPLEMENTATIONS = {
    "ensemble": {"lrkit": ensemble_with_lrkit, "`torch.load` and copies": ensemble_with_torch},
    "average": {"lrkit": average_with_lrkit, "`swa_utils`": average_with_torch},
}


def benchmark_reading(operation, directory, megabytes, member_count):
    processes = {
        name: run_python(__file__, operation, name, directory, megabytes, member_count)
        for name in IMPLEMENTATIONS[operation]
    }
    print_row(
        f"{operation} {member_count} of {megabytes} MB, on {BATCH_COUNT * BATCH_SIZE} inputs",
        {name: float(process.output) for name, process in processes.items()},
        processes["lrkit"].memory,
    )


@torch.no_grad()
def print_operation_time(operation, implementation_name, directory, megabytes, member_count):
    """Time one implementation. The arguments are strings from the command line."""
    model = build_model(int(megabytes))
    batches = torch.rand(BATCH_COUNT, BATCH_SIZE, LAYER_WIDTH).unbind()
    implementation = IMPLEMENTATIONS[operation][implementation_name]
    call = partial(implementation, model, Path(directory), int(member_count), batches)
    print(measure_best_times({implementation_name: call}, rounds=2)[implementation_name])


def run_benchmarks():
    print_section("Snapshots")
    with tempfile.TemporaryDirectory() as root_directory:
        benchmark_update_within_cycle(Path(root_directory, "empty"))
        for megabytes, snapshot_count in SAVE_CASES:
            benchmark_saving(Path(root_directory, str(megabytes)), megabytes, snapshot_count)
        benchmark_checksums(Path(root_directory, "checksums"))
        for operation in IMPLEMENTATIONS:
            for megabytes, member_count in READ_CASES:
                benchmark_reading(
                    operation, Path(root_directory, str(megabytes)), megabytes, member_count
                )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print_operation_time(*sys.argv[1:])
    else:
        run_benchmarks()
