"""`lrkit compare`."""

import json

import numpy as np
import pytest

from lrkit import InputError
from lrkit.training import Settings, compare, train

SGDR = "sgdr(0.1, period=4)"


@pytest.fixture
def default_command(signals_path, tmp_path):
    """The arguments of a comparison of the default schedules, with one seed."""
    options = ["--out", tmp_path, "--data", signals_path, "--epochs", 10]
    return ["compare", *options, "--seeds", 1, "--workers", 1]


def compare_in_process(directory, data_path, schedules, steps=8, seeds=1, **options):
    settings = Settings(data_path, steps=steps)
    return compare(directory, schedules, settings, seeds=seeds, workers=1, **options)


def test_default_schedules_share_length_initial_weights_and_data_order(
    run_cli, default_command, tmp_path
):
    summaries = run_cli(*default_command, "--json").json["schedules"]
    constructor_names = [summary["schedule"].partition("(")[0] for summary in summaries]
    assert constructor_names == ["constant", "step_decay", "linear", "cosine", "sgdr"]
    assert {run["steps"] for summary in summaries for run in summary["runs"]} == {20}
    logs = [
        np.loadtxt(path, delimiter=",", skiprows=1) for path in tmp_path.glob("*/seed-0/log.csv")
    ]
    assert len(logs) == 5
    for log in logs:  # the second loss depends on the first step and the second batch
        assert log[0].tolist() == logs[0][0].tolist()
        assert log[1, 2] == logs[0][1, 2]


def test_command_writes_reports_and_qualifies_single_seed_ranking(
    run_cli, default_command, tmp_path
):
    output = run_cli(
        *default_command, "--schedule", "cosine(0.1)", "--schedule", "cosine(1e-6)"
    ).stdout
    assert "one seed gives no estimate of the noise" in output
    report_directories = {path.parent for path in tmp_path.rglob("report.html")}
    assert report_directories == {tmp_path, *tmp_path.glob("?-cosine/seed-0")}
    assert len(report_directories) == 3


@pytest.mark.parametrize(
    ("changed_settings", "message"), [({"steps": 9}, "`extend=True`"), ({"seed": 4}, "`seed")]
)
def test_resume_rejects_changed_settings(signals_path, tmp_path, changed_settings, message):
    compare_in_process(tmp_path, signals_path, ["cosine(0.1)"])
    settings = Settings(signals_path, **{"steps": 8} | changed_settings)
    with pytest.raises(InputError, match=message):
        compare(tmp_path, ["cosine(0.1)"], settings, seeds=1)


def test_resume_trains_only_added_schedules_and_seeds(signals_path, tmp_path):
    compare_in_process(tmp_path, signals_path, [SGDR])
    trained_directories = []
    compare_in_process(
        tmp_path,
        signals_path,
        [SGDR, "linear(0.1)"],
        seeds=2,
        then=lambda directory, _: trained_directories.append(directory),
    )
    expected_names = ["1-sgdr/seed-1", "2-linear/seed-0", "2-linear/seed-1"]
    assert trained_directories == [tmp_path / name for name in expected_names]


def test_extended_comparison_equals_uninterrupted_one(signals_path, tmp_path):
    compare_in_process(tmp_path / "extended", signals_path, [SGDR], steps=8)
    compare_in_process(tmp_path / "extended", signals_path, [SGDR], steps=12, extend=True)
    compare_in_process(tmp_path / "direct", signals_path, [SGDR], steps=12)
    expected_log = (tmp_path / "direct/1-sgdr/seed-0/log.csv").read_text()
    assert (tmp_path / "extended/1-sgdr/seed-0/log.csv").read_text() == expected_log


def test_corrupt_record_raises_input_error(signals_path, tmp_path):
    compare_in_process(tmp_path, signals_path, [SGDR])
    record_path = tmp_path / "compare.json"
    record_path.write_text(json.dumps(json.loads(record_path.read_text()) | {"schedules": [{}]}))
    with pytest.raises(InputError, match=r"compare\.json is corrupt at 'schedules\.0\.schedule'"):
        compare_in_process(tmp_path, signals_path, [SGDR])


def test_callbacks_report_runs_and_combined_progress(signals_path, tmp_path):
    compare_in_process(tmp_path, signals_path, [SGDR])
    started_calls = []
    progress_calls = []
    compare_in_process(
        tmp_path,
        signals_path,
        [SGDR],
        seeds=2,
        started=lambda directories, steps: started_calls.append((directories, steps)),
        progress=lambda completed, total, *_: progress_calls.append((completed, total)),
    )
    assert started_calls == [([tmp_path / "1-sgdr/seed-0", tmp_path / "1-sgdr/seed-1"], 8)]
    assert progress_calls[0][0] > 8  # the first seed was already finished
    assert progress_calls[-1] == (16, 16)


def test_diverged_run_is_recorded_and_other_runs_continue(run_cli, signals_path, tmp_path):
    options = ["--out", tmp_path, "--data", signals_path, "--seeds", 2, "--workers", 1, "--json"]
    options += ["--schedule", "constant(1e9)", "--schedule", "cosine(0.1, total=8)"]
    diverged_summary, finished_summary = run_cli("compare", *options).json["schedules"]
    assert [run["test_error"] for run in diverged_summary["runs"]] == [None, None]
    errors = [run["test_error"] for run in finished_summary["runs"]]
    assert finished_summary["mean"]["test_error"] == pytest.approx(np.mean(errors))
    assert finished_summary["spread"]["test_error"] == pytest.approx(np.std(errors, ddof=1))
    assert "diverged" in (tmp_path / "report.html").read_text()


def test_schedule_without_peak_gets_same_peak_as_in_train(signals_path, tmp_path):
    schedules = ["linear(0.1)", {"name": "cosine", "warmup": "25%"}]
    record = compare_in_process(tmp_path / "comparison", signals_path, schedules)
    run_record = train(tmp_path / "run", Settings(signals_path, schedule=schedules[1], steps=8))
    summary_with_peak, summary_without_peak = record["schedules"]
    assert summary_without_peak["schedule"] == run_record["schedule"]
    assert summary_without_peak["uses_default_peak"]
    assert "uses_default_peak" not in summary_with_peak


def test_report_states_default_peak(run_cli, default_command):
    output = run_cli(*default_command, "--schedule", "cosine()").stdout
    assert "cosine(0.5) was passed without a peak. Its peak of 0.5" in output


def test_schedules_of_different_length_are_rejected(signals_path, tmp_path):
    with pytest.raises(InputError, match="same length"):
        compare(tmp_path, ["cosine(1, total=8)", "cosine(1, total=9)"], Settings(signals_path))


def test_zero_seeds_are_rejected(signals_path, tmp_path):
    with pytest.raises(InputError, match="`seeds`"):
        compare_in_process(tmp_path, signals_path, [SGDR], seeds=0)
