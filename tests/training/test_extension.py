"""An extension that diverges, fails or is interrupted leaves the stored run as it was."""

from pathlib import Path

import pytest

from lrkit.errors import DivergedError, InputError
from lrkit.runs import RunDirectory, extensions
from lrkit.training import Settings, compare, load, train
from lrkit.training.checkpoint_file import read_checkpoint

SHORT = "sgdr([0.1, 0.1], period=4)"
LONG = "sgdr([0.1, 0.1, 0.1, 0.05], period=4)"
DIVERGING = "sgdr([0.1, 0.1, 0.1, 1e9], period=4)"


def read_own_files(run_path):
    paths = [*run_path.glob("[!.]*"), *run_path.glob("snapshots/**/*")]
    return {path.relative_to(run_path): path.read_bytes() for path in paths if path.is_file()}


def raise_after_third_cycle(completed_steps, *_):
    if completed_steps > 12:
        raise RuntimeError("The process crashes.")


@pytest.fixture
def train_run(signals_path, tmp_path):
    def train_schedule(schedule, name="run", **options):
        settings = Settings(signals_path, model="mlp", schedule=schedule)
        return train(tmp_path / name, settings, extend=True, **options)

    return train_schedule


@pytest.fixture
def check_equals_direct_run(train_run, tmp_path):
    def check_run(schedule):
        expected_results = train_run(schedule, "direct")["results"] | {"seconds": 0}
        results = RunDirectory(tmp_path / "run").read_record()["results"]
        assert results | {"seconds": 0} == expected_results
        assert (tmp_path / "run/log.csv").read_text() == (tmp_path / "direct/log.csv").read_text()
        assert read_own_files(tmp_path / "run").keys() >= read_own_files(tmp_path / "direct").keys()
        assert not (tmp_path / "run/extensions/pending").exists()

    return check_run


def test_diverged_extension_leaves_run_which_extends_again(
    run_cli, signals_path, tmp_path, train_run, check_equals_direct_run
):
    run_path = tmp_path / "run"
    command = ["train", "--out", run_path, "--data", signals_path, "--model", "mlp", "--extend"]
    run_cli(*command, "--schedule", SHORT)
    expected_files = read_own_files(run_path)
    result = run_cli(*command, "--schedule", DIVERGING)
    assert result.exit_code == 2
    assert "The extension diverged at step 13" in result.stderr
    assert read_own_files(run_path) == expected_files
    assert "diverged" in (run_path / "extensions/abandoned-1/report.html").read_text()
    assert run_cli("audit", run_path, "--json").json["points"] == 8
    train_run(LONG)
    check_equals_direct_run(LONG)


@pytest.mark.parametrize(
    ("next_schedule", "first_reported_step"),
    [(LONG, 13), (DIVERGING.replace("1e9", "0.2"), 13), ("sgdr([0.1, 0.1, 0.3], period=4)", 9)],
)
def test_crashed_extension_leaves_run_and_resumes_if_its_steps_match(
    train_run, tmp_path, check_equals_direct_run, next_schedule, first_reported_step
):
    record = train_run(SHORT)
    expected_files = read_own_files(tmp_path / "run")
    with pytest.raises(RuntimeError, match="crashes"):
        train_run(LONG, progress=raise_after_third_cycle)
    assert read_own_files(tmp_path / "run") == expected_files
    assert train_run(SHORT)["results"] == record["results"]
    assert len(load(tmp_path / "run").ensemble.paths) == 2

    reported_steps = []
    train_run(next_schedule, progress=lambda step, *_: reported_steps.append(step))
    assert first_reported_step <= reported_steps[0] < first_reported_step + 4
    check_equals_direct_run(next_schedule)


def test_interrupted_commit_is_completed(train_run, tmp_path, check_equals_direct_run):
    train_run(SHORT)
    train_run(LONG, "finished")
    pending_path = extensions.get_pending_directory(RunDirectory(tmp_path / "run")).path
    pending_path.parent.mkdir()
    (tmp_path / "finished").rename(pending_path)
    (tmp_path / "run/log.csv").write_bytes((pending_path / "log.csv").read_bytes())
    train_run(LONG, progress=raise_after_third_cycle)
    check_equals_direct_run(LONG)


def test_extension_does_not_change_hard_linked_backup(train_run, tmp_path):
    train_run(SHORT)
    (tmp_path / "backup.csv").hardlink_to(tmp_path / "run/log.csv")
    train_run(LONG)
    assert len((tmp_path / "backup.csv").read_text().splitlines()) == 9


@pytest.mark.filterwarnings("ignore:.*vanishing-rate")
def test_diverged_extension_of_comparison_keeps_its_runs(signals_path, tmp_path):
    def compare_schedule(*schedules, **options):
        settings = Settings(signals_path, model="mlp")
        record = compare(tmp_path, schedules, settings, seeds=1, workers=1, extend=True, **options)
        return record["schedules"][0]["runs"][0]

    short_run = compare_schedule(SHORT)
    expected_record = (tmp_path / "compare.json").read_text()
    expected_files = read_own_files(tmp_path / "1-sgdr/seed-0")
    with pytest.raises(RuntimeError, match="crashes"):
        compare_schedule(LONG, progress=raise_after_third_cycle)
    with pytest.raises(InputError, match="diverged in every run"):
        compare_schedule(DIVERGING)
    assert (tmp_path / "compare.json").read_text() == expected_record
    assert compare_schedule(SHORT) == short_run
    diverged_run = compare_schedule(DIVERGING, LONG)
    assert diverged_run["before_extension"]["test_error"] == short_run["test_error"]
    assert diverged_run["test_error"] is None
    assert Path(diverged_run["folder"]).name == "abandoned-2"
    assert read_own_files(tmp_path / "1-sgdr/seed-0") == expected_files
    assert compare_schedule(LONG, LONG)["steps"] == 16


def test_checkpoint_is_not_replaced_when_only_a_buffer_overflows(tmp_path):
    settings = Settings(
        task="example_tasks:build_task_with_overflowing_buffer",
        schedule="sgdr(0.1, period=3, cycles=3)",
    )
    with pytest.raises(DivergedError, match="at step 5"):
        train(tmp_path, settings)
    assert read_checkpoint(RunDirectory(tmp_path))["step"] == 3
