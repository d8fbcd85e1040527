"""No output overwrites an input, a file of a run or an unrelated file."""

import json
import os
import shutil
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from lrkit.cli.output import check_report_paths, save_page, save_plot
from lrkit.errors import InputError
from lrkit.output_guard import check_output_path

_SAMPLES = Path(__file__).parents[1] / "formats" / "1"


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """The working directory, with a run, its data, a task file and a directory of images."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(_SAMPLES / "run", "run")
    shutil.copy(_SAMPLES / "table.csv", "table.csv")
    Path("task.py").write_text("raise RuntimeError('The guard must run first.')\n")
    Path("images/cat").mkdir(parents=True)
    for path in ("images/cat/a.png", "original.png"):
        Path(path).write_bytes(b"\x89PNG drawn with Matplotlib")
    Path("images/cat/b.png").symlink_to(tmp_path / "original.png")
    Path("images/cat/loop").symlink_to(tmp_path / "images")
    Path("symbolic.html").symlink_to("run/log.csv")
    Path("hard.svg").hardlink_to("run/log.csv")
    Path("notes.html").write_text("<html>My notes</html>")
    os.mkfifo("pipe.html")
    return tmp_path


@pytest.mark.parametrize(
    "command_line",
    [
        "audit run --page run/log.csv",
        "audit run --page images/../run/checkpoint.pt",
        "audit run --page run/report.html",
        "audit run --page symbolic.html",
        "audit run --plot hard.svg",
        "audit run/log.csv --page run/run.json",
        "predict run --best --steps 9 --page run/log.csv",
        "ensemble run --page table.csv",
        "ensemble run --task task.py:build --page task.py",
        "ensemble run --data images --plot images/cat/a.png",
        "find --data table.csv --page table.csv",
        "find --data images --plot images/cat/a.png",
        "find --data images --plot original.png",
        "find --task task:build --page task.py",
        "show constant(1) --page notes.html",
        "show constant(1) --page pipe.html",
        "show constant(1) --page images",
        "show constant(1) --plot hard.svg",
    ],
)
def test_command_refuses_to_overwrite(run_cli, workspace, command_line):
    expected_files = read_tree(workspace)
    result = run_cli(*command_line.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert "would overwrite" in result.stderr
    assert read_tree(workspace) == expected_files


def test_recorded_data_of_a_run_is_protected(run_cli, workspace):
    record = json.loads(Path("run/run.json").read_text())
    record["settings"]["data"] = str(workspace / "images")
    Path("run/run.json").write_text(json.dumps(record))
    assert "input directory" in run_cli("ensemble", ".", "--plot", "original.png").stderr


def test_plot_and_page_must_differ(run_cli, workspace):
    result = run_cli("show", "constant(1)", "--plot", "a.svg", "--page", "./a.svg")
    assert "--plot and --page must be different files" in result.stderr


def test_page_inside_input_directory_can_be_regenerated(run_cli, workspace):
    save_page(Path("run/audit.html"), "An earlier audit", [])
    assert run_cli("audit", "run", "--page", "run/audit.html").exit_code == 0
    assert "Audit of run" in Path("run/audit.html").read_text()


@pytest.mark.parametrize("name", ["plot.png", "plot.svg", "plot.pdf"])
def test_own_plot_inside_input_directory_can_be_replaced(workspace, name):
    path = Path("images", name)
    Figure((1, 1)).savefig(path)
    check_report_paths([], path, None)
    with pytest.raises(InputError, match="part of the input directory"):
        check_report_paths(["images"], path, None)
    save_plot(path, Figure((1, 1)))
    check_report_paths(["images"], path, None)


def test_report_of_a_comparison_is_protected(workspace):
    Path("compare.json").touch()
    save_page(Path("report.html"), "Comparison", [])
    with pytest.raises(InputError, match="would overwrite"):
        check_report_paths(["."], None, Path("report.html"))


def test_empty_file_can_be_replaced(run_cli, workspace):
    Path("temporary").touch()
    assert run_cli("show", "constant(1)", "--steps", 5, "--page", "temporary").exit_code == 0


@pytest.mark.parametrize("output_path", [".", "run", "missing/../run/log.csv", "hard.svg"])
def test_library_check_names_parameter(workspace, output_path):
    with pytest.raises(InputError, match=r"`output_path=.*` would overwrite"):
        check_output_path(output_path, [None, "mnist1d", "run/log.csv"], parameter="output_path")
