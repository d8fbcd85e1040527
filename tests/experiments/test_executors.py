"""Executors: progress, errors, dataset reuse, and recovery from a killed worker."""

import multiprocessing
import os
import shutil
import signal
import threading
import time
from dataclasses import replace

import psutil
import pytest

from lrkit import sgdr
from lrkit.errors import InputError, StoppedError
from lrkit.experiments.executors import InProcessExecutor, ProcessExecutor, RunSpec
from lrkit.runs import RunDirectory
from lrkit.training import Machine, Settings, compare, train

TOTAL_STEPS = 200
POLL_INTERVAL_SECONDS = 0.01


@pytest.fixture(scope="module")
def run_settings(signals_path):
    schedule = sgdr(0.1, cycles=9).bind(steps=TOTAL_STEPS, steps_per_epoch=2)
    return Settings(signals_path, schedule=schedule)


@pytest.fixture(scope="module")
def expected_files(run_settings, read_run_files, tmp_path_factory):
    """The log and the snapshots of an uninterrupted run of `run_settings`."""
    directory = tmp_path_factory.mktemp("reference")
    train(directory, run_settings)
    return read_run_files(directory)


@pytest.fixture
def ray_address():
    """The address of a local Ray cluster with one core."""
    ray = pytest.importorskip("ray")
    context = ray.init(
        "local",
        num_cpus=1,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        object_store_memory=10**8,
    )
    yield context.address_info["address"]
    ray.shutdown()


def create_specs(directory, settings, run_count):
    return [
        RunSpec(directory / f"seed-{seed}", replace(settings, seed=seed))
        for seed in range(run_count)
    ]


def kill_worker_after_first_snapshot(directory, list_workers):
    """Start a thread that kills one worker. Return a list that then receives that worker."""
    killed_workers = []

    def kill_first_worker():
        while not any(directory.rglob("snapshots/step-*")):
            time.sleep(POLL_INTERVAL_SECONDS)
        for worker in list_workers()[:1]:
            worker.kill()
            killed_workers.append(worker)

    threading.Thread(target=kill_first_worker, daemon=True).start()
    return killed_workers


def list_ray_workers():
    descendants = psutil.Process().children(recursive=True)
    return [process for process in descendants if process.name().startswith("ray::execute")]


def test_worker_loads_dataset_once_per_call(run_settings, signals_path, tmp_path):
    data_path = shutil.copyfile(signals_path, tmp_path / "signals.npz")
    settings = replace(run_settings, data=data_path, schedule="cosine(0.1, total=2)")
    first_spec, second_spec, third_spec = create_specs(tmp_path, settings, 3)
    first_spec = first_spec._replace(on_finish=lambda *_: data_path.write_bytes(b"corrupted"))
    executor = InProcessExecutor(Machine())
    assert [record["status"] for record in executor.run([first_spec, second_spec])] == [
        "finished"
    ] * 2
    with pytest.raises(InputError, match=r"signals\.npz"):
        executor.run([third_spec])


def test_process_executor_resumes_run_of_killed_worker(
    run_settings, tmp_path, read_run_files, expected_files
):
    unrelated_processes = set(multiprocessing.active_children())
    killed_workers = kill_worker_after_first_snapshot(
        tmp_path, lambda: list(set(multiprocessing.active_children()) - unrelated_processes)
    )
    specs = create_specs(tmp_path, run_settings, 2)
    progress_reports = []
    records = ProcessExecutor(Machine(), max_workers=2).run(specs, progress_reports.append)
    assert killed_workers
    assert read_run_files(specs[0].output_directory) == expected_files
    assert [record["settings"]["seed"] for record in records] == [0, 1]
    final_steps = {report.output_directory: report.completed_steps for report in progress_reports}
    assert final_steps == {spec.output_directory: TOTAL_STEPS for spec in specs}


def test_process_executor_saves_checkpoints_on_sigterm(run_settings, tmp_path):
    specs = create_specs(tmp_path, replace(run_settings, schedule="cosine(0.01, total=10000)"), 3)
    active_directories = []

    def send_sigterm(progress):
        active_directories.append(progress.output_directory)
        os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(StoppedError):
        ProcessExecutor(Machine(), max_workers=2).run(specs, send_sigterm)
    directory = RunDirectory(active_directories[0])
    assert directory.read_record()["status"] == "running"
    assert directory.checkpoint_path.exists()
    assert not specs[2].output_directory.exists()


@pytest.mark.slow
def test_ray_executor_resumes_run_of_killed_worker_and_skips_finished_runs(
    run_settings, ray_address, tmp_path, read_run_files, expected_files
):
    schedules = [run_settings.schedule]
    run_directory = RunDirectory(tmp_path / "1-sgdr/seed-0")
    killed_workers = kill_worker_after_first_snapshot(tmp_path, list_ray_workers)
    compare(tmp_path, schedules, run_settings, seeds=1, ray=ray_address)
    assert killed_workers
    assert read_run_files(run_directory.path) == expected_files

    modification_time = run_directory.record_path.stat().st_mtime_ns
    completed_steps = []
    record = compare(
        tmp_path,
        schedules,
        run_settings,
        seeds=2,
        ray=ray_address,
        progress=lambda steps, *_: completed_steps.append(steps),
    )
    assert run_directory.record_path.stat().st_mtime_ns == modification_time
    assert [run["seed"] for run in record["schedules"][0]["runs"]] == [0, 1]
    assert TOTAL_STEPS < completed_steps[0] < completed_steps[-1] == 2 * TOTAL_STEPS
