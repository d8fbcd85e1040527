"""The `lrkit audit` command, on real logs and on logs with known faults."""

import json

import numpy as np
import pytest

import lrkit

COSINE_TEXT = "cosine(0.001, total=1000, warmup=100)"
COSINE = lrkit.parse(COSINE_TEXT)
EPOCH_STEP_DECAY_TEXT = 'step_decay(0.1, factor=0.1, every="30ep")'


def compute_decreasing_loss(step):
    return 3 - step / 1000


@pytest.fixture
def csv_writer(tmp_path):
    """Return a function that writes a CSV log of `lr_function`, and returns its path."""

    def write_csv(
        lr_function,
        positions=range(0, 1000, 10),
        loss_function=compute_decreasing_loss,
        header="step,lr,loss",
    ):
        rows = [f"{step},{lr_function(step)},{loss_function(step)}" for step in positions]
        path = tmp_path / "log.csv"
        path.write_text("\n".join([header, *rows, ""]))
        return path

    return write_csv


def get_fault_codes(cli_result):
    """Return the fault codes of a command with --json, after checking its exit code."""
    fault_codes = [fault["code"] for fault in cli_result.json["faults"]]
    assert cli_result.exit_code == (1 if fault_codes else 0)
    return fault_codes


def test_shared_logs_match_their_labels(shared_directory, run_cli):
    for label in json.loads((shared_directory / "logs/truth.json").read_text()):
        cli_result = run_cli("audit", shared_directory / "logs" / label["file"], "--json")
        result = cli_result.json
        required_codes = set(label["faults"])
        allowed_codes = required_codes | set(label["faults_optional"])
        assert result["shape"] in [label["shape"], *label["also_accept"]], label["file"]
        assert abs(result["warmup"] - label["warmup"]) <= 1, label["file"]
        assert required_codes <= set(get_fault_codes(cli_result)) <= allowed_codes, label["file"]
        assert result["error"] <= 0.025
        assert lrkit.parse(result["schedule"]).is_bound


@pytest.mark.parametrize("log_name", ["04-mlflow", "08-results.csv"])
def test_warmup_longer_than_expected_is_wrong_rate(log_name, shared_directory, run_cli):
    expected = 'linear(0.001667, total="100ep", warmup="3ep", floor="1%")'
    cli_result = run_cli(
        "audit", shared_directory / "logs" / log_name, "--expect", expected, "--json"
    )
    assert get_fault_codes(cli_result) == ["wrong-rate"]


def test_json_describes_fault_free_log(csv_writer, run_cli):
    result = run_cli("audit", csv_writer(COSINE), "--json").json
    assert (result["axis"], result["points"], result["max_lr"]) == ("step", 100, 0.001)
    assert (result["shape"], result["warmup"], result["schedule"]) == ("cosine", 100, COSINE_TEXT)
    assert (result["faults"], result["advice"], result["error"]) == ([], None, 0)


def test_terminal_output_plots_expected_schedule(csv_writer, run_cli):
    cli_result = run_cli("audit", csv_writer(COSINE), "--expect", 'cosine(0.001, warmup="10%")')
    assert cli_result.exit_code == 0
    assert "No fault found" in cli_result.stdout
    assert "⠤⠤ expected" in cli_result.stdout


def test_note_on_omitted_peak_names_flag(csv_writer, run_cli):
    cli_result = run_cli("audit", csv_writer(COSINE), "--expect", 'cosine(warmup="10%")', "--json")
    assert get_fault_codes(cli_result) == []
    assert cli_result.json["notes"][-1].startswith("--expect has no peak")


def test_fault_message_names_flag(csv_writer, run_cli):
    [fault] = run_cli("audit", csv_writer(COSINE, range(0, 500, 10)), "--json").json["faults"]
    assert fault["message"].endswith("pass --running.")


@pytest.mark.parametrize(("warmup_from", "fault_codes"), [(None, []), (0.02, ["mismatch"])])
def test_warmup_from_zero_matches_only_default_start(warmup_from, fault_codes, csv_writer, run_cli):
    path = csv_writer(lrkit.cosine(0.1, total=1000, warmup=100, floor=0.01, warmup_from=0))
    expected = lrkit.cosine(0.1, warmup=100, floor=0.01, warmup_from=warmup_from)
    assert get_fault_codes(run_cli("audit", path, "--expect", expected, "--json")) == fault_codes


@pytest.mark.parametrize("options", [[], ["--expect", COSINE_TEXT]])
@pytest.mark.parametrize(("step_count", "code"), [(500, "cut-short"), (60, "warmup-unfinished")])
def test_running_flag_suppresses_early_end_faults(step_count, code, options, csv_writer, run_cli):
    path = csv_writer(COSINE, range(0, step_count, 10))
    assert get_fault_codes(run_cli("audit", path, "--json", *options)) == [code]
    assert get_fault_codes(run_cli("audit", path, "--json", "--running", *options)) == []


@pytest.mark.parametrize(
    ("lr_function", "status", "fault_codes"),
    [
        (COSINE, "running", []),
        (COSINE, "finished", ["cut-short"]),
        (COSINE, "diverged", ["loss-diverged"]),
        (lambda _: 0.001, "running", ["never-stepped"]),
    ],
)
def test_run_directory_is_compared_with_recorded_schedule(
    lr_function, status, fault_codes, csv_writer, run_cli, tmp_path
):
    csv_writer(lr_function, range(500))
    (tmp_path / "run.json").write_text(json.dumps({"schedule": COSINE_TEXT, "status": status}))
    assert get_fault_codes(run_cli("audit", tmp_path, "--json")) == fault_codes


@pytest.mark.parametrize(
    ("step_map", "expected_text"),
    [
        (lambda step: min(4 * step, 1000), "4 times too fast"),
        (lambda step: step // 4, "4 times too slowly: likely its length counts batches"),
        (lambda step: step // 100, "100 times too slowly: likely it is stepped once per epoch"),
    ],
)
def test_wrong_rate_message_states_factor_and_cause(step_map, expected_text, csv_writer, run_cli):
    path = csv_writer(lambda step: COSINE(step_map(step)))
    [fault] = run_cli("audit", path, "--expect", COSINE_TEXT, "--json").json["faults"]
    assert fault["code"] == "wrong-rate"
    assert expected_text in fault["message"]


def test_expected_peak_of_zero_is_mismatch(csv_writer, run_cli):
    cli_result = run_cli("audit", csv_writer(COSINE), "--expect", "constant(0)", "--json")
    assert get_fault_codes(cli_result) == ["mismatch"]


def test_unexpected_drop_is_mismatch(csv_writer, run_cli):
    path = csv_writer(lambda step: 0.1 if step < 600 else 0.01)
    [fault] = run_cli("audit", path, "--expect", "constant(0.1, total=1000)", "--json").json[
        "faults"
    ]
    assert (fault["code"], fault["at"]) == ("mismatch", 600)


@pytest.mark.parametrize(
    ("scheduler_name", "fault_codes"),
    [("cosine", ["never-stepped"]), ("constant", []), ("plateau", [])],
)
def test_constant_lr_contradicts_only_logged_decay(scheduler_name, fault_codes, tmp_path, run_cli):
    rows = "".join(f"Epoch {epoch}/20 loss {1 / epoch} lr 0.00100\n" for epoch in range(1, 21))
    path = tmp_path / "train.log"
    path.write_text(f"lr_scheduler: {scheduler_name}\n{rows}")
    assert get_fault_codes(run_cli("audit", path, "--json")) == fault_codes


def test_scheduled_restart_is_not_a_fault(csv_writer, run_cli):
    schedule = lrkit.sgdr(0.1, period=500)
    path = csv_writer(schedule)
    assert run_cli("audit", path, "--json").json["restarts"] == [500]
    assert get_fault_codes(run_cli("audit", path, "--expect", schedule, "--json")) == []


def test_unexpected_restart_is_resume_reset(csv_writer, run_cli):
    path = csv_writer(lrkit.sgdr(0.1, period=500))
    [fault] = run_cli("audit", path, "--expect", "cosine(0.1, total=500)", "--json").json["faults"]
    assert (fault["code"], fault["at"]) == ("resume-reset", 500)


def test_epoch_lengths_match_log_in_epochs(csv_writer, run_cli):
    path = csv_writer(
        lambda epoch: 0.1 * 0.1 ** ((epoch - 1) // 30), range(1, 91), header="epoch,lr,loss"
    )
    cli_result = run_cli("audit", path, "--expect", EPOCH_STEP_DECAY_TEXT, "--json")
    assert get_fault_codes(cli_result) == []
    assert cli_result.json["schedule"] == f"{EPOCH_STEP_DECAY_TEXT}.bind(steps_per_epoch=1)"


def test_epoch_lengths_require_steps_per_epoch_for_log_in_steps(csv_writer, run_cli):
    path = csv_writer(lambda step: 0.1 * 0.1 ** (step // 300))
    arguments = ["audit", path, "--expect", EPOCH_STEP_DECAY_TEXT, "--json"]
    assert get_fault_codes(run_cli(*arguments, "--steps-per-epoch", 10)) == []
    cli_result = run_cli(*arguments)
    assert cli_result.exit_code == 2
    assert "--steps-per-epoch" in cli_result.stderr


@pytest.mark.parametrize(
    ("late_loss_function", "fault_codes"),
    [
        pytest.param(lambda _: np.nan, ["loss-diverged"], id="NaN"),
        pytest.param(lambda step: 1.05**step, ["loss-diverged"], id="explosion"),
        pytest.param(lambda _: 0.0, ["loss-diverged"], id="zero"),
        pytest.param(lambda step: 50 if step < 650 else 2, [], id="spike"),
    ],
)
def test_loss_diverges_only_if_it_never_recovers(
    late_loss_function, fault_codes, csv_writer, run_cli
):
    def compute_loss(step):
        return compute_decreasing_loss(step) if step < 600 else late_loss_function(step)

    cli_result = run_cli("audit", csv_writer(COSINE, loss_function=compute_loss), "--json")
    assert get_fault_codes(cli_result) == fault_codes
    assert all(fault["at"] == 600 for fault in cli_result.json["faults"])


def test_stagnant_loss_produces_advice_on_data_and_model(csv_writer, run_cli):
    cli_result = run_cli(
        "audit", csv_writer(COSINE, loss_function=lambda step: 2.3 + np.sin(step) / 50)
    )
    output = " ".join(cli_result.stdout.split())
    assert cli_result.exit_code == 0
    assert "will not fix" in output
    assert "the data and the model" in output


def test_field_name_is_escaped_in_terminal_and_page(csv_writer, run_cli, tmp_path):
    field_name = "<b>[red]$x$\x07 lr"
    path = csv_writer(COSINE, range(0, 500, 10), header=f"step,{field_name},loss")
    cli_result = run_cli("audit", path, "--page", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "<b>[red]$x$" in cli_result.stdout
    assert "\x07" not in cli_result.stdout
    assert "<b>" not in page
    assert "&lt;b&gt;[red]" in page
    assert page.count("<img") == 2
    assert "cut-short" in page


def test_plot_is_saved_in_json_mode(csv_writer, run_cli, tmp_path):
    plot_path = tmp_path / "plot.svg"
    cli_result = run_cli("audit", csv_writer(COSINE), "--plot", plot_path, "--json")
    assert cli_result.json["shape"] == "cosine"
    assert "fitted" in plot_path.read_text()


def test_page_does_not_overwrite_log(csv_writer, run_cli):
    path = csv_writer(COSINE)
    cli_result = run_cli("audit", path, "--json", "--page", path)
    assert (cli_result.exit_code, cli_result.stdout) == (2, "")
    assert "overwrite" in cli_result.stderr
    assert path.read_text().startswith("step")


def test_misspelled_expected_schedule_exits_with_suggestion(csv_writer, run_cli):
    cli_result = run_cli("audit", csv_writer(COSINE), "--json", "--expect", "cosin(1)")
    assert (cli_result.exit_code, cli_result.stdout) == (2, "")
    assert "cosine" in cli_result.stderr
