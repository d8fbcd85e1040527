"""Transformers and DeepSpeed configurations, and the `lrkit convert` command."""

import json

import numpy as np
import pytest
from torch_loop import create_sgd, measure_lrs
from transformers import SchedulerType, TrainingArguments, get_scheduler

import lrkit

TRAINER_SETTINGS = {
    "learning_rate": 3e-4,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 10,
    "max_steps": 200,
}
EXPECTED_TEXT = "cosine(0.0003, total=200, warmup=10)"
AUTO_SCHEDULER = {
    "type": "WarmupDecayLR",
    "params": dict.fromkeys(
        ["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"
    )
    | {"warmup_type": "linear"},
}
SCHEDULER_KWARGS = {
    "cosine_with_min_lr": {"min_lr": 1e-5},
    "cosine_warmup_with_min_lr": {"min_lr_rate": 0.1},
    "warmup_stable_decay": {"num_decay_steps": 30, "warmup_type": "cosine"},
    "cosine_with_restarts": {"num_cycles": 5},
}


@pytest.fixture
def run_convert(run_cli, tmp_path):
    """A function that writes a configuration file and runs `lrkit convert` on it."""

    def run_command(content, *options, file_name="config.json", encoding="utf-8"):
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / file_name).write_text(text, encoding=encoding)
        return run_cli("convert", tmp_path / file_name, *options)

    return run_command


@pytest.mark.filterwarnings("error::lrkit.ScheduleWarning")
@pytest.mark.parametrize(
    "scheduler_type",
    [member.value for member in SchedulerType if member not in ("greedy", "reduce_lr_on_plateau")],
)
def test_training_arguments_match_transformers_scheduler(scheduler_type, run_convert, tmp_path):
    settings = TRAINER_SETTINGS | {"lr_scheduler_type": scheduler_type, "warmup_steps": 0.07}
    kwargs = SCHEDULER_KWARGS.get(scheduler_type)
    arguments = TrainingArguments(tmp_path, lr_scheduler_kwargs=kwargs, **settings)
    original_arguments = arguments.to_dict()
    schedule = lrkit.convert(arguments)
    assert arguments.to_dict() == original_arguments
    assert not schedule.spec.has_call("points")
    warmup = arguments.get_warmup_steps(200)
    scheduler = get_scheduler(scheduler_type, create_sgd(lr=3e-4), warmup, 200, kwargs)
    np.testing.assert_allclose(schedule(range(200)), measure_lrs(scheduler, 200), 1e-9, 1e-16)
    assert run_convert(arguments.to_json_string()).stdout == f"{schedule}\n"


@pytest.mark.parametrize(
    ("content", "file_name", "options"),
    [
        ("\ufeff" + json.dumps(TRAINER_SETTINGS), "A.JSON", []),
        (
            "// a trial\n" + json.dumps(TRAINER_SETTINGS, indent=1)[:-2] + ",  # short\n}",
            "a.json",
            [],
        ),
        (json.dumps(TRAINER_SETTINGS)[:-1] + ", /* none */ }", "a.jsonc", []),
        ({"model": {"name": "x"}, "training": TRAINER_SETTINGS}, "a.json", []),
        (
            "learning_rate: 3e-4\nlr_scheduler_type: Cosine\nwarmup_ratio: 0.05\n",
            "a.yaml",
            ["--steps", 200],
        ),
        (
            TRAINER_SETTINGS | {"max_steps": -1, "num_train_epochs": 4},
            "a.json",
            ["--steps-per-epoch", 50],
        ),
    ],
)
def test_file_variants_yield_same_schedule(content, file_name, options, run_convert):
    result = run_convert(content, "--json", *options, file_name=file_name).json
    assert result["schedule"] == EXPECTED_TEXT
    assert (result["compared"], result["differences"]) == (200, [])


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_windows_encodings_are_decoded(encoding, run_convert):
    result = run_convert("// café\n" + json.dumps(TRAINER_SETTINGS), encoding=encoding)
    assert result.stdout == f"{EXPECTED_TEXT}\n"


def test_missing_learning_rate_uses_default_with_note(run_convert):
    result = run_convert({"lr": 0.1, "lr_scheduler": "cosine", "max_steps": 10})
    assert result.stdout == "cosine(5e-05, total=10)\n"
    assert "no learning_rate" in result.stderr


def test_command_reports_differing_steps(run_convert):
    settings = {
        "lr_scheduler_type": "cosine_with_restarts",
        "lr_scheduler_kwargs": '{"num_cycles": 22}',
        "learning_rate": 1,
        "max_steps": 220,
    }
    assert "step 150 has 0 in the source and 1 in the result" in run_convert(settings).stderr
    assert run_convert(settings, "--json").json["differences"][0]["at"] == 150


def test_deepspeed_auto_values_come_from_options_or_trainer(run_convert):
    options = ["--learning-rate", 3e-4, "--warmup-steps", 10, "--steps", 200]
    text = run_convert({"scheduler": AUTO_SCHEDULER}, *options, file_name="ds.json").stdout
    assert run_convert(TRAINER_SETTINGS | {"deepspeed": "ds.json"}).stdout == text
    assert lrkit.parse(text)([0, 1, 6, 11, 106]) == pytest.approx([0, 0, 1.5e-4, 3e-4, 1.5e-4])


@pytest.mark.parametrize(
    ("scheduler_type", "params", "expected_lrs"),
    [
        ("WarmupLR", {"warmup_max_lr": 1, "warmup_num_steps": 4}, [0, 0, 0.5, 0.79248125, 1, 1]),
        (
            "OneCycle",
            {
                "cycle_min_lr": 1,
                "cycle_max_lr": 3,
                "cycle_first_step_size": 2,
                "decay_step_size": 1,
                "decay_lr_rate": 1,
            },
            [1, 2, 3, 2, 1, 0.5],
        ),
        (
            "LRRangeTest",
            {"lr_range_test_min_lr": 1, "lr_range_test_step_size": 2},
            [1, 1.5, 2, 2.5, 3, 3.5],
        ),
    ],
)
def test_deepspeed_formulas_match_known_lrs(scheduler_type, params, expected_lrs, run_convert):
    text = run_convert(
        {"scheduler": {"type": scheduler_type, "params": params}}, "--steps", 6
    ).stdout
    assert lrkit.parse(text)(range(6)) == pytest.approx(expected_lrs)


@pytest.mark.parametrize(
    ("content", "file_name", "message"),
    [
        ("", "a.json", "cannot be parsed"),
        ('{"learning_rate": 1 /* cut', "a.json", "inside a comment"),
        ('{"learning_rate": 1,\n"max_steps": 1', "a.json", "line 2"),
        ("", "a.yaml", "must contain a mapping"),
        ("[" * 100_000, "a.json", "cannot be parsed"),
        (" " * 3_000_000, "a.json", "exceeds the limit"),
        ("a: !!python/object/apply:print [1]", "a.yaml", "cannot be parsed"),
        ("", "training_args.bin", "to_json_string"),
        ({"hidden_size": 768}, "a.json", "has no schedule"),
        (TRAINER_SETTINGS | {"max_steps": -1}, "a.json", "--steps"),
        (TRAINER_SETTINGS | {"max_steps": 10**12}, "a.json", "can be compared"),
        (TRAINER_SETTINGS | {"learning_rate": "fast"}, "a.json", "learning_rate must be a number"),
        (TRAINER_SETTINGS | {"learning_rate": -1}, "a.json", "-1"),
        (TRAINER_SETTINGS | {"lr_scheduler_type": "cosin"}, "a.json", "'cosine'"),
        (
            TRAINER_SETTINGS | {"lr_scheduler_type": "reduce_lr_on_plateau"},
            "a.json",
            "depends on a metric",
        ),
        (TRAINER_SETTINGS | {"lr_scheduler_type": "greedy"}, "a.json", "depends on a metric"),
        (TRAINER_SETTINGS | {"lr_scheduler_type": "cosine_with_min_lr"}, "a.json", "min_lr"),
        ({"scheduler": AUTO_SCHEDULER}, "a.json", "--steps"),
        ({"scheduler": {"type": "warmuplr"}}, "a.json", "'WarmupLR'"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_invalid_file_exits_2_and_names_cause(content, file_name, message, run_convert):
    result = run_convert(content, file_name=file_name)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
