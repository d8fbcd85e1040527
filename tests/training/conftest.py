import pytest


@pytest.fixture
def train_command(run_cli, signals_path, tmp_path):
    """A function that runs `lrkit train --json` on the signals, into `tmp_path / "run"`."""

    def run_command(*options, schedule='sgdr(0.1, period="2ep", mult=2)', epochs=6):
        arguments = ["--out", tmp_path / "run", "--data", signals_path, "--schedule", schedule]
        if epochs:
            arguments += ["--epochs", epochs]
        return run_cli("train", *arguments, *options, "--json")

    return run_command
