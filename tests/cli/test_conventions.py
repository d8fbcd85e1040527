"""Behavior that all commands have in common."""

import os
import re
import subprocess
import sys

import pytest

from lrkit.cli import COMMANDS


def get_completions(command_line):
    environment = {
        **os.environ,
        "COMP_WORDS": command_line,
        "COMP_CWORD": str(command_line.count(" ")),
        "_LRKIT_COMPLETE": "complete_bash",
    }
    return subprocess.check_output([sys.executable, "-m", "lrkit"], env=environment).split()


@pytest.fixture
def log_path(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("step,lr\n" + "".join(f"{step},{1 - step / 50}\n" for step in range(50)))
    return path


@pytest.mark.parametrize("command", COMMANDS)
def test_related_options_appear_together(run_cli, command):
    flags = set(re.findall(r"^  (--[\w-]+)", run_cli(command, "--help").stdout, re.MULTILINE))
    assert "--json" in flags
    assert ("--plot" in flags) == ("--page" in flags)
    assert ("--steps" in flags) == ("--epochs" in flags)


@pytest.mark.parametrize(
    "command_line, expected_completions",
    [
        ("lrkit co", [b"convert", b"compare"]),
        ("lrkit train --optimizer m", [b"muon"]),
        ("lrkit find --model eeg", [b"eeg-shallow", b"eeg-deep"]),
        ("lrkit reproduce e", [b"ensembles", b"eeg"]),
    ],
)
def test_shell_completes_commands_and_choices(command_line, expected_completions):
    assert get_completions(command_line) == expected_completions


def test_tilde_expands_in_input_and_output_paths(run_cli, log_path, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert run_cli("audit", "~/log.csv", "--plot=~/plot.svg", "--page=~/page.html").exit_code == 0
    assert "<svg" in (tmp_path / "plot.svg").read_text()
    assert "linear" in (tmp_path / "page.html").read_text()


def test_page_cannot_overwrite_input_log(run_cli, log_path, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert "overwrite" in run_cli("audit", "~/log.csv", "--page", log_path).stderr


def test_missing_output_directory_is_rejected_before_training(run_cli, tmp_path):
    result = run_cli("find", "--page", tmp_path / "missing/find.html", "--json")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "does not exist" in result.stderr


def test_steps_option_accepts_size_suffix(run_cli):
    result = run_cli("show", "cosine(1)", "--steps", "1.5k", "--json")
    assert result.json["schedules"][0]["total"] == 1500


@pytest.mark.parametrize("value", ["0", "-3", "2ep", "many"])
def test_steps_option_rejects_invalid_value(run_cli, value):
    result = run_cli("show", "cosine(1)", "--steps", value)
    assert result.exit_code == 2
    assert "steps" in result.stderr


def test_exception_in_task_exits_3_with_traceback(run_cli, tmp_path):
    (tmp_path / "dividing.py").write_text("def build_task():\n    return 1 / 0\n")
    result = run_cli(
        "train", "--out", tmp_path / "run", "--task", f"{tmp_path}/dividing.py:build_task"
    )
    assert result.exit_code == 3
    assert "ZeroDivisionError" in result.stderr
