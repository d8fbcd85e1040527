"""The `lrkit show` command, and plots of schedules."""

import subprocess
import sys

import pytest

import lrkit

PNG_SIGNATURE = b"\x89PNG"


def test_json_describes_each_schedule(run_cli):
    result = run_cli(
        "show", 'sgdr(0.05, period="10ep", mult=2)', "linear(1)", "--epochs", 100,
        "--steps-per-epoch", 10, "--at", "0,100,50%,30ep", "--json",
    )  # fmt: skip
    sgdr_entry, linear_entry = result.json["schedules"]
    assert lrkit.parse(sgdr_entry["schedule"]).total == sgdr_entry["total"] == 1000
    assert sgdr_entry["values"] == pytest.approx([0.05, 0.05, 0.025, 0.05])
    assert [cycle["end"] for cycle in sgdr_entry["cycles"]] == [100, 300, 700, 1500]
    assert [finding["code"] for finding in sgdr_entry["findings"]] == ["ends-mid-cycle"]
    assert linear_entry["values"] == pytest.approx([1, 0.9, 0.5, 0.7])


def test_peakless_schedule_is_evaluated_at_peak_of_1(run_cli):
    result = run_cli(
        "show", 'linear(floor="10%")', "linear(1)", "--steps", 10, "--at", "0,10", "--json"
    )
    peakless_entry, explicit_entry = result.json["schedules"]
    assert peakless_entry["schedule"] == 'linear(floor="10%").bind(steps=10)'
    assert peakless_entry["values"] == [1, 0.1]
    assert (peakless_entry["has_peak"], explicit_entry["has_peak"]) == (False, True)


@pytest.mark.parametrize("text, has_note", [("cosine()", True), ("cosine(1)", False)])
def test_report_notes_omitted_peak(run_cli, text, has_note):
    assert ("has no peak" in run_cli("show", text, "--steps", 10).stdout) is has_note


def test_plot_legend_notes_omitted_peak():
    figure = lrkit.cosine(total=9).plot({"name": "linear", "peak": 1, "total": 9})
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert labels == ["cosine(total=9), relative to a peak of 1", "linear(1, total=9)"]


@pytest.mark.parametrize(
    "text",
    [
        "sgdr(1, period=7)",
        "constant(1)",
        "inverse_sqrt(1, warmup=9)",
        "sgdr(1, period=2, total=1e15)",
    ],
)
def test_tables_of_unbounded_and_long_schedules_are_truncated(run_cli, text):
    result = run_cli("show", text)
    assert result.exit_code == 0
    assert "start lr" in result.stdout
    assert len(result.stdout.splitlines()) < 70


@pytest.mark.parametrize("file_name, signature", [("a.png", PNG_SIGNATURE), ("a.SVG", b"<?xml")])
def test_plot_format_follows_file_suffix(run_cli, tmp_path, file_name, signature):
    plot_path = tmp_path / file_name
    assert (
        run_cli("show", "cosine(1)", "linear(1)", "--steps", 9, "--plot", plot_path).exit_code == 0
    )
    assert plot_path.read_bytes().startswith(signature)


def test_notebook_displays_bound_schedule_as_png():
    assert lrkit.cosine(1, total=9)._repr_png_().startswith(PNG_SIGNATURE)


def test_notebook_displays_unbound_schedule_as_text():
    assert lrkit.cosine(1)._repr_png_() is None


@pytest.mark.parametrize(
    "arguments, message_part",
    [
        (["cosine(1)"], "--steps"),
        (['sgdr(1, period="2ep")', "--steps", 9], "--steps-per-epoch"),
        (["cosin(1)"], "cosine"),
        (["cosine(1, total=9)", "--at", "10"], "outside"),
        (["cosine(1, total=9)", "--at", "soon"], "--at"),
        (["cosine(1, total=9)", "--plot", "a.doc"], ".png"),
        (["cosine(1, total=9)", "--plot", "/no/such/directory/a.png"], "a.png"),
    ],
)
def test_invalid_input_exits_with_code_2(run_cli, arguments, message_part):
    result = run_cli("show", *arguments, "--json")
    assert (result.exit_code, result.stdout) == (2, "")
    assert message_part in result.stderr


@pytest.mark.parametrize("arguments", [["--help"], ["show", "cosine(1, total=9)"]])
def test_help_and_show_import_no_framework(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "lrkit", *arguments]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    module_names = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in module_names
    assert module_names.isdisjoint({"torch", "matplotlib", "pyarrow", "jax"})
