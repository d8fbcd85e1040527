import pytest

from lrkit.cli.flags import replace_parameters_with_flags, use_flags_of
from lrkit.cli.train import train


@pytest.mark.parametrize(
    "message, expected_message",
    [
        ("Reduce `batch_size`.", "Reduce --batch-size."),
        ("`epochs=2.5` is too short.", "--epochs 2.5 is too short."),
        ("Pass `extend=True`.", "Pass --extend."),
        ("Pass `compile=False`.", "Pass --no-compile."),
        ("Set `lr_scale` in each group.", "Set `lr_scale` in each group."),
    ],
)
def test_only_options_of_the_command_become_flags(message, expected_message):
    with use_flags_of(train):
        assert replace_parameters_with_flags(message) == expected_message


def test_parameters_are_unchanged_outside_a_command():
    assert replace_parameters_with_flags("`batch_size`") == "`batch_size`"


@pytest.mark.parametrize(
    "arguments, expected",
    [
        (["show", "cosine()", "--steps", 100, "--at", "2ep"], "Pass --steps-per-epoch."),
        (["show", 'constant(1, warmup="2k tok")'], "Pass --tokens-per-step."),
        (
            ["show", "cosine()", "--steps", 100, "--epochs", 2, "--steps-per-epoch", 10],
            "--steps 100 contradicts --epochs 2",
        ),
    ],
)
def test_run_length_error_names_flag(run_cli, arguments, expected):
    result = run_cli(*arguments)
    assert result.exit_code == 2
    assert expected in result.stderr


def test_ran_option_without_total_asks_for_total(run_cli, tmp_path):
    log_path = tmp_path / "log.csv"
    log_path.write_text("step,lr,loss\n" + "".join(f"{step},0.1,1\n" for step in range(50)))
    result = run_cli("predict", log_path, "--best", "--steps", 500, "--ran", "cosine(0.1)")
    assert "--ran cosine(0.1) needs the length of the logged run" in result.stderr
