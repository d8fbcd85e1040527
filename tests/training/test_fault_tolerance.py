"""Runs that are killed, that cannot write, or that are distributed over two processes."""

import json
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import torch

from lrkit.errors import InputError
from lrkit.runs import RunDirectory
from lrkit.training import Machine, Settings, train

TIMEOUT_SECONDS = 200
POLL_INTERVAL_SECONDS = 0.002


@pytest.fixture(scope="module")
def process_context():
    """A multiprocessing context whose processes have already imported PyTorch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["lrkit.training.run", "torch._dynamo"])
    return context


def read_results_without_timing(run_path):
    return {**RunDirectory(run_path).read_record()["results"], "seconds": None}


def read_log(run_path):
    return np.genfromtxt(run_path / "log.csv", delimiter=",", names=True)


def get_file_size(path):
    return path.stat().st_size if path.exists() else 0


def wait_until(condition, is_process_alive, interval_seconds=POLL_INTERVAL_SECONDS):
    """Poll until `condition` holds or the process exits."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while is_process_alive() and not condition():
        assert time.monotonic() < deadline
        if interval_seconds:
            time.sleep(interval_seconds)


def start_and_kill_process(process, log_path, watched_directory, delay_seconds):
    """Kill a run after it has logged a step: during a write in `watched_directory`, or later."""
    initial_log_size = get_file_size(log_path)
    process.start()
    wait_until(lambda: get_file_size(log_path) > initial_log_size, process.is_alive)
    if watched_directory:
        # A write can be shorter than any polling interval.
        wait_until(
            lambda: any(watched_directory.glob(".*.partial")), process.is_alive, interval_seconds=0
        )
    else:
        time.sleep(delay_seconds)
    process.kill()
    process.join()


def test_run_killed_twenty_times_equals_uninterrupted_run(
    process_context, signals_path, tmp_path, read_run_files
):
    settings = Settings(signals_path, schedule="sgdr(0.1, cycles=25)", epochs=250)
    train(tmp_path / "reference", settings)
    run_path = tmp_path / "run"
    generator = random.Random(0)
    snapshot_write_times = {}
    interrupted_write_count = 0
    for watched_directory in [run_path, None, run_path / "snapshots", None] * 5:
        arguments = (run_path, settings, Machine(checkpoint_every=0))
        process = process_context.Process(target=train, args=arguments)
        start_and_kill_process(
            process, run_path / "log.csv", watched_directory, generator.uniform(0, 0.02)
        )
        interrupted_write_count += any(run_path.rglob(".*.partial"))
        for path in run_path.glob("snapshots/step-*"):
            write_time = path.stat().st_mtime_ns
            assert snapshot_write_times.setdefault(path, write_time) == write_time
    train(run_path, settings)
    assert interrupted_write_count > 0
    assert read_run_files(run_path) == read_run_files(tmp_path / "reference")
    expected_results = read_results_without_timing(tmp_path / "reference")
    assert read_results_without_timing(run_path) == expected_results


@pytest.mark.parametrize("max_file_size", [300, 20_000])
def test_failed_write_names_file_and_run_resumes(
    signals_path, tmp_path, read_run_files, max_file_size
):
    """A limit on the file size makes writes fail as a full disk does."""
    settings = Settings(signals_path, schedule="sgdr(0.1, cycles=6)", epochs=12)
    train(tmp_path / "reference", settings)
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit_file_size(completed_steps, *_):
        if completed_steps >= 8:
            resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, hard_limit))

    try:
        with pytest.raises(OSError, match=r"Cannot write .*run.(log\.csv|checkpoint\.pt)"):
            train(tmp_path / "run", settings, progress=limit_file_size)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    train(tmp_path / "run", settings)
    assert read_run_files(tmp_path / "run") == read_run_files(tmp_path / "reference")


def test_error_names_directory_that_cannot_be_created(run_cli, signals_path, tmp_path):
    (tmp_path / "file").touch()
    run_path = tmp_path / "file/run"
    result = run_cli("train", "--data", signals_path, "--out", run_path)
    assert result.exit_code == 2
    assert f"Cannot write to {run_path}" in result.stderr


def test_reading_checkpoint_does_not_run_code(signals_path, tmp_path):
    marker_path = tmp_path / "code-was-run"

    class CreatesDirectoryWhenUnpickled:
        def __reduce__(self):
            return os.mkdir, (str(marker_path),)

    run_path = tmp_path / "run"
    train(run_path, Settings(signals_path, schedule="constant(0.1)", epochs=1))
    torch.save({"step": CreatesDirectoryWhenUnpickled()}, run_path / "checkpoint.pt")
    with pytest.raises(InputError, match=r"checkpoint\.pt is corrupt"):
        train(run_path, Settings(signals_path, schedule="constant(0.1)", epochs=2), extend=True)
    assert not marker_path.exists()


@pytest.mark.slow
def test_two_process_run_resumes_after_kill_and_matches_single_process(signals_path, tmp_path):
    schedule = "sgdr(0.002, cycles=6)"
    settings = Settings(signals_path, model="mlp", schedule=schedule, epochs=60, batch_size=33)
    expected_results = train(tmp_path / "reference", settings)["results"]
    run_path = tmp_path / "run"
    command = [
        sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1",
        "--nproc-per-node", "2", "-m", "lrkit", "train", "--out", run_path, "--data", signals_path,
        "--model", "mlp", "--schedule", schedule, "--epochs", "60", "--batch-size", "33", "--json",
    ]  # fmt: skip
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as launcher:
        wait_until(lambda: any(run_path.glob("snapshots/step-*")), lambda: launcher.poll() is None)
        psutil.Process(launcher.pid).children()[-1].send_signal(signal.SIGKILL)
    assert RunDirectory(run_path).read_record()["status"] == "running"

    results = json.loads(subprocess.check_output(command, env=environment, timeout=TIMEOUT_SECONDS))
    expected_steps = [snapshot["step"] for snapshot in expected_results["snapshots"]]
    assert [snapshot["step"] for snapshot in results["snapshots"]] == expected_steps
    log = read_log(run_path)
    expected_log = read_log(tmp_path / "reference")
    assert log[["step", "lr"]].tolist() == expected_log[["step", "lr"]].tolist()
    np.testing.assert_allclose(log["loss"], expected_log["loss"], rtol=1e-3)
