"""A paired comparison: all schedules get the same seeds, initial weights, data order and length."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path
from statistics import fmean, stdev

from lrkit.distributed_environment import get_world_size
from lrkit.errors import InputError
from lrkit.experiments.comparison.schedules import bind_to_common_length, build_default_schedules
from lrkit.experiments.executors import RunSpec, create_executor
from lrkit.experiments.executors.progress import ProgressAggregator
from lrkit.experiments.results import (
    COMPARISON_RECORD_NAME,
    ComparedRun,
    ComparisonManifest,
    ComparisonRecord,
    MetricStatistics,
    RunMetricKey,
    ScheduleEntry,
    ScheduleSummary,
)
from lrkit.runs import RunDirectory, RunRecord, SetupRecord, lock_run_directory, write_record
from lrkit.schedule import Schedule, ScheduleLike, parse
from lrkit.training.resume import check_completed_steps_match, check_same_run, create_run_record
from lrkit.training.run import SetupCallback
from lrkit.training.settings import Machine, Settings
from lrkit.training.setup import build_training_setup
from lrkit.training.training_loop import ProgressCallback

MAX_RUNS = 10_000


def compare(
    out: str | Path,
    schedules: Sequence[ScheduleLike] = (),
    settings: Settings | None = None,
    machine: Machine | None = None,
    *,
    seeds: int = 3,
    workers: int | None = None,
    ray: str | None = None,
    extend: bool = False,
    then: Callable[[Path, RunRecord], None] | None = None,
    started: Callable[[list[Path], int], None] | None = None,
    progress: ProgressCallback | None = None,
    on_setup: SetupCallback | None = None,
) -> ComparisonRecord:
    """Train each schedule with each seed, and summarize the results.

    The same call resumes the comparison, and may append schedules or add seeds. A script must call
    it under `if __name__ == "__main__":`, because it starts worker processes.

    Args:
        out: The output directory, which gets a subdirectory for each run.
        schedules: Schedules, their text or mappings. One without a peak gets the default peak, as
            in `train`. Defaults to constant, step, linear, cosine and SGDR.
        settings: The settings that all runs share. Seeds count up from `settings.seed`.
        machine: The device, precision and thread count.
        seeds: The number of runs of each schedule.
        workers: The maximum number of concurrent runs on this machine. Defaults to one per CPU
            core, or to 1 on an accelerator.
        ray: The address of a Ray cluster that performs the runs.
        extend: Whether a schedule may be a longer version of the one already trained in `out`.
        then: Called with the directory and the record of each run, in the process that trained it.
        started: Called once before training, with the runs' directories and the steps in a run.
        progress: Called with the completed and the total steps of all runs, and the latest
            learning rate and loss.
        on_setup: Called once before training, with the record that describes the data.

    Returns:
        The contents of `compare.json`. Its `schedules` has the runs and the statistics of each
        schedule. The `test_error` of a run that diverged is None.

    Raises:
        InputError: An argument is invalid, `out` contains a different comparison, or an
            extension diverged in every run.
        StoppedError: A signal stopped the runs, which saved their checkpoints.
    """
    if get_world_size() > 1:
        raise InputError(
            f"compare starts its own workers and requires a world size of 1, got "
            f"{get_world_size()}. Run it without torchrun, or with `ray`."
        )
    machine = machine or Machine()
    output_directory = Path(out).expanduser().absolute()
    manifest, run_settings = _prepare_comparison(schedules, settings or Settings(), machine, seeds)
    bound_schedules = _parse_schedules(manifest)
    steps_per_run = bound_schedules[0].timeline.stop
    specs = [
        RunSpec(
            output_directory / _format_run_directory_name(index, schedule, seed),
            replace(run_settings, schedule=str(schedule), seed=seed),
            extend,
            then,
        )
        for index, schedule in enumerate(bound_schedules)
        for seed in range(run_settings.seed, run_settings.seed + seeds)
    ]
    run_directories = [spec.output_directory for spec in specs]
    record_path = output_directory / COMPARISON_RECORD_NAME

    with lock_run_directory(
        output_directory, record_path.name, ComparisonManifest
    ) as stored_manifest:
        if stored_manifest is not None:
            check_same_run(
                RunDirectory(output_directory), stored_manifest, manifest, machine.verify_task
            )
            _check_schedules_continue(output_directory, stored_manifest, manifest, specs)
        # The results of a finished comparison remain until the new ones replace them.
        if stored_manifest is None or stored_manifest["status"] == "running":
            write_record(record_path, manifest)
        if on_setup:
            on_setup(manifest)
        if started:
            started(run_directories, steps_per_run)
        on_progress = None
        if progress:
            on_progress = ProgressAggregator(run_directories, steps_per_run * len(specs), progress)
        run_records = create_executor(machine, workers, ray).run(specs, on_progress)
        record = _summarize_comparison(manifest, specs, run_records, output_directory)
        _check_any_run_extended(record, output_directory)
        write_record(record_path, record)
    return record


def _prepare_comparison(
    schedules: Sequence[ScheduleLike], settings: Settings, machine: Machine, seed_count: int
) -> tuple[ComparisonManifest, Settings]:
    """Validate the arguments. Return the manifest, and `settings` with all defaults filled in."""
    parsed_schedules = [parse(schedule) for schedule in schedules]
    if parsed_schedules:
        settings = replace(settings, schedule=str(parsed_schedules[0]))
    setup = build_training_setup(settings, machine)
    parsed_schedules = parsed_schedules or build_default_schedules(setup)
    if not 1 <= seed_count * len(parsed_schedules) <= MAX_RUNS:
        raise InputError(
            f"`seeds` must be at least 1 and yield at most {MAX_RUNS:,} runs, got {seed_count} for "
            f"{len(parsed_schedules)} schedules."
        )
    bound_schedules = bind_to_common_length(list(map(setup.resolve_peak, parsed_schedules)), setup)
    entries: list[ScheduleEntry] = [{"schedule": str(schedule)} for schedule in bound_schedules]
    for entry, schedule in zip(entries, parsed_schedules, strict=True):
        if not schedule.has_peak:
            entry["uses_default_peak"] = True
    run_settings = setup.settings
    if run_settings.schedule is None:  # a task without a default schedule
        setup = replace(setup, settings=replace(run_settings, schedule=entries[0]["schedule"]))
    setup_record: SetupRecord = create_run_record(setup)
    manifest: ComparisonManifest = {
        **setup_record,
        "results": None,
        "seeds": seed_count,
        "schedules": entries,
    }
    return manifest, run_settings


def _parse_schedules(manifest: ComparisonManifest) -> list[Schedule]:
    return [parse(entry["schedule"]) for entry in manifest["schedules"]]


def _format_run_directory_name(schedule_index: int, schedule: Schedule, seed: int) -> str:
    """Return a relative path such as "1-cosine/seed-0"."""
    return f"{schedule_index + 1}-{schedule.spec.constructor.name}/seed-{seed}"


def _check_schedules_continue(
    directory: Path,
    stored_manifest: ComparisonManifest,
    requested_manifest: ComparisonManifest,
    specs: Sequence[RunSpec],
) -> None:
    """Raise `InputError` unless `specs` only append schedules or seeds, or extend stored runs."""
    stored_schedules = _parse_schedules(stored_manifest)
    requested_schedules = _parse_schedules(requested_manifest)[: len(stored_schedules)]
    is_extension = specs[0].extend and _list_names(requested_schedules) == _list_names(
        stored_schedules
    )
    if requested_schedules != stored_schedules and not is_extension:
        raise InputError(
            f"{directory} compares other schedules: {', '.join(map(str, stored_schedules))}. "
            "Choose another `out`, or pass `extend=True` for longer schedules that match the "
            "completed steps."
        )
    # After an extension that diverged, a run still has its earlier schedule.
    for spec in specs:
        run_directory = RunDirectory(spec.output_directory)
        if spec.extend and run_directory.record_path.exists():
            stored_schedule = parse(run_directory.read_record()["schedule"])
            schedule = parse(str(spec.settings.schedule))
            if schedule != stored_schedule:
                check_completed_steps_match(
                    stored_schedule, schedule, stored_schedule.timeline.stop
                )


def _check_any_run_extended(record: ComparisonRecord, directory: Path) -> None:
    """Raise `InputError` if every extension diverged, so that the stored results still hold."""
    runs = [run for summary in record["schedules"] for run in summary["runs"]]
    if all("before_extension" in run for run in runs):
        raise InputError(
            f"The extension diverged in every run, in {runs[0]['folder']} at step "
            f"{runs[0]['diverged_at']}. {directory} keeps its results. Extend it with a lower peak."
        )


def _list_names(schedules: Sequence[Schedule]) -> list[str]:
    return [schedule.spec.constructor.name for schedule in schedules]


def _summarize_comparison(
    manifest: ComparisonManifest,
    specs: Sequence[RunSpec],
    run_records: Sequence[RunRecord],
    output_directory: Path,
) -> ComparisonRecord:
    """Return the final record. `specs` and `run_records` are ordered by schedule, then by seed."""
    runs: list[ComparedRun] = []
    for spec, run_record in zip(specs, run_records, strict=True):
        results = run_record["results"]
        assert results is not None  # the run has ended
        if run_record["data"].get("fingerprints") != manifest["data"].get("fingerprints"):
            raise InputError(
                f"{spec.output_directory} was trained on other data than the comparison's: "
                f"{spec.settings.data} has changed. Restore it, and delete that run."
            )
        relative_path = spec.find_result_directory().path.relative_to(output_directory).as_posix()
        run: ComparedRun = {**results, "seed": spec.settings.seed, "folder": relative_path}  # type: ignore[typeddict-item]
        stored_record = RunDirectory(spec.output_directory).read_record()
        if stored_record["schedule"] != run_record["schedule"] and stored_record["results"]:
            run["before_extension"] = stored_record["results"]
        runs.append(run)
    runs_by_schedule = batched(runs, manifest["seeds"])
    summaries: list[ScheduleSummary] = [
        {
            **entry,
            "runs": list(schedule_runs),
            "mean": _compute_statistics(schedule_runs, fmean, min_value_count=1),
            "spread": _compute_statistics(schedule_runs, stdev, min_value_count=2),
        }
        for entry, schedule_runs in zip(manifest["schedules"], runs_by_schedule, strict=True)
    ]
    return {
        **manifest,
        "status": "finished",
        "engine": run_records[0]["engine"],  # a worker has fewer threads than this process
        "schedules": summaries,
    }


def _compute_statistics(
    runs: Sequence[ComparedRun], statistic: Callable[[list[float]], float], min_value_count: int
) -> MetricStatistics:
    """Apply `statistic` to each metric that at least `min_value_count` runs have."""

    def compute_for_metric(key: RunMetricKey) -> float | None:
        values = [run[key] for run in runs]
        finite_values = [value for value in values if value is not None]
        return statistic(finite_values) if len(finite_values) >= min_value_count else None

    return {
        "test_error": compute_for_metric("test_error"),
        "test_loss": compute_for_metric("test_loss"),
        "ensemble_error": compute_for_metric("ensemble_error"),
        "ensemble_loss": compute_for_metric("ensemble_loss"),
    }
