"""The `lrkit predict` command."""

import json

import numpy as np
import pytest

import lrkit

LINEAR_TEXT = "linear(1e-3, warmup=100)"
SCHEDULE_OPTIONS = ("--schedule", LINEAR_TEXT, "--steps", 6000)
BEST_OPTIONS = ("--best", "--steps", 6000)


def write_log(path, run, header="step,lr,loss", first_step=0, steps_per_position=1):
    schedule, steps, losses = run
    rows = np.column_stack([steps / steps_per_position, schedule(steps), losses])
    np.savetxt(path, rows[steps >= first_step], "%.6g", ",", header=header, comments="")
    return path


def get_final_loss(result):
    assert result.exit_code == 0, result.stderr
    return result.json["schedules"][0]["final_loss"]


def assert_input_error(result, message):
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.fixture
def log_paths(tmp_path, monkeypatch, wsd_run, cosine_run, constant_run):
    """Three logs in the working directory. The last has a constant learning rate."""
    monkeypatch.chdir(tmp_path)
    return [
        write_log("wsd.csv", wsd_run),
        write_log("cosine.csv", cosine_run),
        write_log("constant.csv", constant_run),
    ]


@pytest.fixture
def late_log_paths(tmp_path, constant_run, cosine_run, wsd_run):
    """Three logs that start after their warmup."""
    return [
        write_log(tmp_path / "constant.csv", constant_run, first_step=500),
        write_log(tmp_path / "cosine.csv", cosine_run, first_step=500),
        write_log(tmp_path / "wsd.csv", wsd_run, first_step=3200),
    ]


@pytest.fixture
def epoch_log_paths(tmp_path, fitted_runs):
    return [
        write_log(tmp_path / f"{index}.csv", run, "epoch,lr,loss", steps_per_position=50)
        for index, run in enumerate(fitted_runs)
    ]


@pytest.fixture
def ran_options(wsd_run, cosine_run, constant_run):
    """The options that declare the schedules of `log_paths`."""
    return ["--ran", wsd_run[0], "--ran", cosine_run[0], "--ran", constant_run[0]]


@pytest.fixture
def expected_loss(fitted_law):
    """The library's prediction for `SCHEDULE_OPTIONS`."""
    return pytest.approx(fitted_law(lrkit.parse(LINEAR_TEXT).bind(steps=6000), 6000), abs=0.001)


def test_json_lists_schedules_in_argument_order(run_cli, log_paths, expected_loss):
    short_options = ("--schedule", "linear(1e-3, warmup=100, total=3000)")
    result = run_cli("predict", *log_paths, *short_options, *SCHEDULE_OPTIONS, "--json")
    short_forecast, long_forecast = result.json["schedules"]
    assert lrkit.parse(long_forecast["schedule"]) == lrkit.parse(LINEAR_TEXT).bind(steps=6000)
    assert long_forecast["final_loss"] == expected_loss
    low, high = long_forecast["interval"]
    assert low < long_forecast["final_loss"] < high
    assert (short_forecast["rank"], long_forecast["rank"]) == (2, 1)


def test_best_decay_text_round_trips_through_schedule_option(run_cli, log_paths):
    best_forecast = run_cli("predict", *log_paths, *BEST_OPTIONS, "--json").json["best_decay"][0]
    result = run_cli("predict", *log_paths, "--schedule", best_forecast["schedule"], "--json")
    assert get_final_loss(result) == best_forecast["final_loss"]


def test_cooldown_branches_off_last_log(run_cli, log_paths):
    forecasts = run_cli("predict", *log_paths, "--cooldown", "--json").json["cooldowns"]
    assert forecasts[0]["schedule"].startswith("constant(0.001, warmup=100).cooldown(4000, 80")


def test_terminal_report_shows_errors_and_best_schedule(run_cli, log_paths):
    best_forecast = run_cli("predict", *log_paths, *BEST_OPTIONS, "--json").json["best_decay"][0]
    output = run_cli("predict", *log_paths, *BEST_OPTIONS).stdout
    assert f"Lowest: {best_forecast['schedule']}" in output
    assert "MAE" in output
    assert "Δ loss" in output


def test_plot_and_page_options_write_charts(run_cli, log_paths, tmp_path):
    file_options = ("--page", "page.html", "--plot", "plot.png")
    run_cli("predict", *log_paths, *BEST_OPTIONS, "--cooldown", *file_options)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "page.html").read_text().count("<img") == 3


def test_late_logs_assume_warmup_of_candidate(run_cli, late_log_paths, expected_loss):
    result = run_cli("predict", *late_log_paths, *SCHEDULE_OPTIONS, "--json")
    assert get_final_loss(result) == expected_loss
    assert "a warmup of 100 steps is assumed. Pass --ran" in result.json["notes"][2]


def test_best_decay_from_late_logs_does_not_shorten_warmup(run_cli, late_log_paths):
    forecasts = run_cli("predict", *late_log_paths, *BEST_OPTIONS, "--json").json["best_decay"]
    assert lrkit.parse(forecasts[0]["schedule"]).timeline.warmup >= 100


def test_log_starting_inside_decay_requires_ran(
    run_cli, log_paths, cosine_run, ran_options, expected_loss
):
    write_log("cosine.csv", cosine_run, first_step=2500)
    arguments = ("predict", *log_paths, *SCHEDULE_OPTIONS, "--json")
    result = run_cli(*arguments)
    assert_input_error(result, "cosine.csv: The log starts at step 2,500")
    assert "Pass --ran" in result.stderr
    assert get_final_loss(run_cli(*arguments, *ran_options)) == expected_loss


def test_ran_schedule_must_match_log(run_cli, log_paths, ran_options):
    result = run_cli("predict", *reversed(log_paths), *SCHEDULE_OPTIONS, *ran_options)
    assert_input_error(result, "constant.csv: The log does not match wsd(")


def test_epoch_logs_require_steps_per_epoch(run_cli, epoch_log_paths):
    assert_input_error(run_cli("predict", *epoch_log_paths, *SCHEDULE_OPTIONS), "--steps-per-epoch")


def test_epoch_logs_are_converted_to_steps(run_cli, epoch_log_paths, expected_loss):
    options = ("--schedule", 'linear(1e-3, warmup="2ep")', "--epochs", 120, "--steps-per-epoch", 50)
    assert get_final_loss(run_cli("predict", *epoch_log_paths, *options, "--json")) == expected_loss


def test_run_directory_supplies_recorded_schedule(run_cli, tmp_path, cosine_run):
    schedule, _, _ = cosine_run
    write_log(tmp_path / "log.csv", cosine_run)
    (tmp_path / "run.json").write_text(json.dumps({"schedule": str(schedule)}))
    forecasts = run_cli("predict", tmp_path, "--cooldown", "--json").json["cooldowns"]
    assert forecasts[0]["schedule"].startswith(f"{schedule}.cooldown(4000")


def test_validation_loss_is_fitted_unless_loss_field_is_set(run_cli, tmp_path, cosine_run):
    schedule, steps, losses = cosine_run
    run = (schedule, steps, np.column_stack([losses, losses + 0.5]))
    path = write_log(tmp_path / "log.csv", run, "step,lr,loss,val_loss")
    arguments = ("predict", path, *SCHEDULE_OPTIONS, "--json")
    validation_loss = get_final_loss(run_cli(*arguments))
    training_loss = get_final_loss(run_cli(*arguments, "--loss-field", "loss"))
    assert validation_loss - training_loss == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    ("header", "losses", "message"),
    [
        ("step,lr,speed", [4, 3, 2], "invalid.csv: The log has no loss"),
        ("step,lr,val_loss", [4, 3, 2], "invalid.csv has only a validation loss"),
        ("step,lr,loss", [4, 3], "invalid.csv: The run has too few points"),
        ("step,lr,loss", [4, 3, 2, np.nan, np.nan], "invalid.csv: The run diverged"),
    ],
)
def test_invalid_log_exits_2_and_is_named(run_cli, log_paths, cosine_run, header, losses, message):
    schedule, steps, _ = cosine_run
    path = write_log("invalid.csv", (schedule, steps[: len(losses)], losses), header)
    assert_input_error(run_cli("predict", *log_paths, path, *SCHEDULE_OPTIONS, "--json"), message)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("missing.csv", *SCHEDULE_OPTIONS), "missing.csv"),
        (("constant.csv", *SCHEDULE_OPTIONS), "Add a run that decays"),
        (("wsd.csv",), "at least one of --schedule"),
        (("wsd.csv", "--best"), "--best needs"),
        (("wsd.csv", "--schedule", LINEAR_TEXT), "total"),
        (("wsd.csv", "--schedule", "linear(warmup=100)", "--steps", 6000), "has no peak"),
        (("wsd.csv", *SCHEDULE_OPTIONS, "--ran", "constant(warmup=100)"), "has no peak"),
        (("wsd.csv", *SCHEDULE_OPTIONS, "--level", 90), "--level must be between 0 and 1"),
        (("wsd.csv", "cosine.csv", "--cooldown", "--ran", LINEAR_TEXT), "each of the 2 logs"),
        (("wsd.csv", "cosine.csv", "--cooldown"), "--ran"),
        (("wsd.csv", *SCHEDULE_OPTIONS, "--page", "wsd.csv"), "overwrite"),
    ],
)
@pytest.mark.usefixtures("log_paths")
def test_invalid_arguments_exit_2(run_cli, arguments, message):
    assert_input_error(run_cli("predict", *arguments, "--json"), message)


def test_real_logs_starting_at_branch_point_predict_measured_loss(run_cli, shared_directory):
    directory = shared_directory / "curves" / "schaipp-60m-lr0.001"
    paths = (directory / "constant_17500.csv", directory / "wsd_linear20_7500.csv")
    options = ("--schedule", 'wsd(1e-3, total=12500, warmup=300, decay="20%")', "--json")
    assert get_final_loss(run_cli("predict", *paths, *options)) == pytest.approx(3.2293, abs=0.006)


def test_interval_from_run_directory_covers_longer_training_run(run_cli, tmp_path):
    pytest.importorskip("torch.optim")
    options = ("--schedule", "linear(0.5)")
    run_cli("train", "--out", tmp_path / "short", "--epochs", 4, *options)
    run_cli("train", "--out", tmp_path / "long", "--epochs", 12, *options)
    prediction = run_cli("predict", tmp_path / "short", *options, "--epochs", 12, "--json").json
    low, high = prediction["schedules"][0]["interval"]
    losses = np.loadtxt(tmp_path / "long" / "log.csv", delimiter=",", skiprows=1, usecols=2)
    assert prediction["logarithmic"]
    assert 0 < low < losses[-20:].mean() < high < 0.25
