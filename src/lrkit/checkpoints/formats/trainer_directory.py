"""The files beside the weights in a directory that Transformers or Accelerate saved."""

import json
import re
import shutil
from numbers import Real
from pathlib import Path
from typing import Any

from lrkit.checkpoints.formats.state_tree import find_learning_rates
from lrkit.checkpoints.formats.torch_archive import load_plain_data
from lrkit.checkpoints.reader import LearningRateHistory, TrainingProgress
from lrkit.checkpoints.writing import RECORD_FILE_NAME
from lrkit.errors import InputError

#: The files in which trainers save what is not the model.
TRAINING_STATE_FILE_PATTERN = re.compile(
    r"(optim(izer)?|(lr_)?scheduler|rng_state|scaler|sampler|dl_state_dict|training_args)"
    r"([-_]\w+)?\.(pt|pth|bin)"
)

#: Weights in any format.
WEIGHT_FILE_PATTERN = re.compile(
    r"[^.].*\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|onnx|onnx_data|gguf|ot|tflite)"
)

_TRAINER_STATE_NAME = "trainer_state.json"
_SCHEDULER_NAMES = ("scheduler.pt", "scheduler.bin")
#: Weights, pickles, logs, and the files from which a trainer would resume.
_UNCOPIED_FILE_PATTERN = re.compile(
    rf"\..*|{WEIGHT_FILE_PATTERN.pattern}|.*\.(pkl|distcp)"
    r"|.*\.index(\.\w+)?\.json|.*tfevents.*|.*_results\.json"
    r"|trainer_state\.json|latest|zero_to_\w+\.py"
)
_UNCOPIED_DIRECTORY_PATTERN = re.compile(r"\..*|runs|logs|wandb|optimizer_\d+|.*(step|point).?\d+")


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or an empty one if there is no such file.

    Raises:
        InputError: The file is corrupt.
    """
    if not path.exists():
        return {}
    try:
        contents = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is truncated or corrupt ({error}). Restore it.") from error
    if not isinstance(contents, dict):
        raise InputError(f"{path} is corrupt: expected a JSON object. Restore it.")
    return contents


def read_trainer_progress(directory: Path) -> TrainingProgress:
    """Return the step in the trainer's state, if there is one."""
    step = read_json_object(directory / _TRAINER_STATE_NAME).get("global_step")
    is_average = (directory / RECORD_FILE_NAME).exists()
    return TrainingProgress(step if isinstance(step, int) else None, is_average=is_average)


def read_trainer_learning_rates(directory: Path) -> LearningRateHistory:
    """Return the learning rates in the trainer's log and in its scheduler's state."""
    trainer_state = read_json_object(directory / _TRAINER_STATE_NAME)
    scheduler_states = [trainer_state.get("stateful_callbacks")]  # lrkit's callback has a copy
    for path in filter(Path.is_file, (directory / name for name in _SCHEDULER_NAMES)):
        with path.open("rb") as file:
            scheduler_states.append(load_plain_data(file))
    history = find_learning_rates(scheduler_states)
    logged_rates = {
        entry["step"] - 1: entry["learning_rate"]  # the trainer counts steps from 1
        for entry in trainer_state.get("log_history", [])
        if isinstance(entry.get("learning_rate"), Real) and isinstance(entry.get("step"), int)
    }
    return history._replace(logged_rates=logged_rates)


def list_model_subdirectories(directory: Path) -> list[Path]:
    """Return the subdirectories that are part of the model, not logs or other checkpoints."""
    return [
        path
        for path in sorted(directory.iterdir())
        if path.is_dir() and not _UNCOPIED_DIRECTORY_PATTERN.fullmatch(path.name)
    ]


def copy_model_files(source: Path, destination: Path, excluded_names: set[str]) -> None:
    """Copy the configuration, the tokenizer and the code of a model, but no weights or state."""
    for path in source.iterdir():
        if path.is_file() and not _UNCOPIED_FILE_PATTERN.fullmatch(path.name):
            destination.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, destination / path.name)
    for path in list_model_subdirectories(source):
        if path.name not in excluded_names:
            copy_model_files(path, destination / path.name, set())
