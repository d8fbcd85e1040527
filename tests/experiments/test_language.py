"""The character-level language model: its network, and the commands on text."""

import math
import random

import pytest
import torch

from lrkit.models import registry
from lrkit.training import Machine, Settings
from lrkit.training.setup import build_training_setup

WORDS = ["warm ", "up ", "then ", "decay ", "élan\n"]
WORD_COUNT = 2000
CORPUS = "".join(random.Random(0).choices(WORDS, k=WORD_COUNT))
SMALL_MODEL_OPTIONS = ["--model", "transformer-16", "--batch-size", 8, "--json"]


@pytest.fixture
def corpus_path(tmp_path):
    path = tmp_path / "words.txt"
    path.write_text(CORPUS, encoding="utf-8")
    return path


def test_transformer_is_causal():
    model = registry.get_preset("transformer-32").build((32,), 9)
    tokens = torch.randint(8, (2, 32))
    modified_tokens = tokens.clone()
    modified_tokens[:, 20] += 1
    is_position_changed = (model(tokens) != model(modified_tokens)).any(2).all(0)
    assert is_position_changed.tolist() == [False] * 20 + [True] * 12


def test_default_run_length_is_capped_on_long_corpus(corpus_path):
    corpus_path.write_text(CORPUS * 100, encoding="utf-8")
    assert 1900 < build_training_setup(Settings(data=corpus_path), Machine()).schedule.total < 2100


def test_find_train_and_ensemble_commands_run_on_text(run_cli, corpus_path, tmp_path):
    options = ["--data", corpus_path, "--epochs", 4, *SMALL_MODEL_OPTIONS]
    peak = run_cli("find", *options).json["peak"]
    schedule = f'sgdr({peak}, cycles=2, warmup="10%")'
    results = run_cli("train", *options, "--schedule", schedule, "--out", tmp_path / "run").json
    entropy_per_character = WORD_COUNT * math.log(len(WORDS)) / len(CORPUS)
    assert 0.9 * entropy_per_character < results["test_loss"] < 2 * entropy_per_character
    ensemble_metrics = run_cli("ensemble", tmp_path / "run", "--json").json["ensemble"]
    assert ensemble_metrics["log_loss"] == pytest.approx(results["ensemble_loss"], abs=1e-5)


def test_compare_command_runs_on_text(run_cli, corpus_path, tmp_path):
    options = ["--data", corpus_path, "--epochs", 1, "--seeds", 1, "--workers", 1]
    options += ["--schedule", "linear(0.02)", "--schedule", "linear(1e-5)"]
    result = run_cli("compare", "--out", tmp_path / "comparison", *options, *SMALL_MODEL_OPTIONS)
    high_lr_run, low_lr_run = (summary["runs"][0] for summary in result.json["schedules"])
    assert high_lr_run["test_loss"] < low_lr_run["test_loss"] - 0.5
