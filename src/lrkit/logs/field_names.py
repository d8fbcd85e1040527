"""Classify a log's fields by their names. These rules apply to every format."""

import re
from functools import lru_cache
from typing import Literal, NamedTuple

type Role = Literal[
    "lr", "step", "epoch", "loss", "val_loss", "value", "other",
    "total_steps", "total_epochs", "warmup", "batch_size",
]  # fmt: skip
#: The roles of the run's settings that a reader keeps.
SETTING_ROLES = ("total_steps", "total_epochs", "warmup", "batch_size")
#: The learning rates of further parameter groups on a row are dropped.
MAX_PARAM_GROUPS = 8

#: The 100 of "step 7/100" is stored in the field "step" + TOTAL_SUFFIX.
TOTAL_SUFFIX = " out of"
#: An experiment tracker's counter, which counts whatever the caller passed: steps or epochs.
TRACKER_STEP_FIELD = "_step"
#: A counter with no label, as on a progress bar.
PROGRESS_BAR_FIELD = "counter"
#: In a log with one row per metric, these fields name the metric that "value" belongs to.
METRIC_NAME_FIELDS = {"name", "key", "tag", "metric"}

#: From this penalty on, a name is more likely a setting (`min_lr`) than a measurement.
SETTING_PENALTY = 10
_VALIDATION_LR_PENALTY = 2
_TRACKER_STEP_PENALTY = 3
_PROGRESS_BAR_PENALTY = 4
#: Breaks ties: "total_loss" ranks above "loss", and "val_loss" above "test_loss".
_TIE_BREAK_PENALTY = 0.5
_MAX_NAME_LENGTH = 200

LR_WORDS = {"lr", "lrs", "lrate", "learningrate"}
STEP_WORDS = {
    "step", "iter", "iteration", "itr", "it", "update", "up", "batch", "minibatch",
    "paso", "passo", "schritt", PROGRESS_BAR_FIELD,
}  # fmt: skip
VALIDATION_WORDS = {"val", "valid", "validation", "validate", "eval", "evaluation", "test", "dev"}
TRAINING_WORDS = {"train", "training", "trainer", "tr", "trn"}

_EPOCH_WORDS = {"epoch", "e", "ep", "epo", "epoc", "epoca", "epoche", "round"}
_LOSS_WORDS = {"loss", "losses", "cost", "xent", "nll", "ce", "bce", "mse", "objective"}
_ANY_STEP_WORDS = STEP_WORDS | {"steps", "iters", "iterations", "updates", "batches"}
_NEUTRAL_WORDS = TRAINING_WORDS | {
    "current", "cur", "curr", "now", "last", "idx", "index", "id", "no", "value",
}  # fmt: skip
_COUNTER_QUALIFIERS = {"global", "num", "n", "total", "optimizer", "opt", "completed", "count"}
_TOTAL_QUALIFIERS = {"total", "max", "num", "n", "optimization", "of", "number"}
_WARMUP_WORDS = _ANY_STEP_WORDS | {"warmup", "epochs", "epoch", "num", "lr"}
_SETTING_WORDS = {
    "min", "max", "base", "init", "initial", "start", "end", "final", "peak", "best",
    "decay", "factor", "gamma", "mult", "multi", "multiplier", "scale", "scaler", "ratio", "warmup",
    "patience", "drop", "size", "weight", "coef", "power", "threshold", "period", "epochs", "steps",
}  # fmt: skip
_TOTAL_ROLES: dict[Role, Role] = {
    "step": "total_steps",
    "epoch": "total_epochs",
    "total_epochs": "total_epochs",
}
#: As in "curlr" and "lrm".
_LR_COMPOUND = re.compile(r"[a-z]{1,7}lr|lr[a-z]")


class Classification(NamedTuple):
    """The role and the rank that a field's name implies.

    Attributes:
        role: The kind of value.
        penalty: Ranks the fields of one role, lowest first. It is 0 for an unqualified name such
            as "lr", and grows with each qualifying word.
    """

    role: Role
    penalty: float = 0


@lru_cache(maxsize=65_536)
def classify_field(name: str) -> Classification:
    """Return the role and the penalty of the field `name`."""
    if name.endswith(TOTAL_SUFFIX):
        counter_role = get_role(name.removesuffix(TOTAL_SUFFIX))
        return Classification(_TOTAL_ROLES.get(counter_role, "other"))
    if name == TRACKER_STEP_FIELD:
        return Classification("step", _TRACKER_STEP_PENALTY)
    if name.lower() == "value":
        return Classification("value")
    name = name[:_MAX_NAME_LENGTH]
    numerator, _, denominator = name.partition("/")
    if "max" in denominator and get_role(numerator) == "step":  # "global_step/max_steps"
        return classify_field(numerator)
    return _classify_words({word for word in split_words(name) if not word.isdigit()})


def get_role(name: str) -> Role:
    """Return the role of the field `name`."""
    return classify_field(name).role


def split_words(name: str) -> list[str]:
    """Return the normalized words of `name`: "train/LearningRate_0" yields train, lr and 0."""
    name = name.rpartition(" - ")[2]  # W&B exports start each name with the run's name
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    text = re.sub(r"learn(?:ing)?[\W_]*rates?|\bl[._]r(?:ate)?\b", " lr ", text)
    text = re.sub(r"warm[\W_]*up", "warmup", text)
    return re.findall(r"[a-z]+|\d+", text)


def strip_training_words(name: str) -> tuple[str, ...]:
    """Return the words of `name` that `train_lr` and `lr` have in common."""
    return tuple(word for word in split_words(name) if word not in TRAINING_WORDS)


def strip_group_number(name: str) -> str:
    """Return `name` without the number of its parameter group: "lr/pg0" yields "lr"."""
    return re.sub(r"[\W_]*(?:pg|group|param_group)?[\W_]*\d+\W*$", "", name)


def number_repeated_name(name: str, occurrence: int) -> str:
    """Return a unique name for a field that occurs several times on a row, counted from 1."""
    return name if occurrence == 1 else f"{name} #{occurrence}"


def _classify_words(all_words: set[str]) -> Classification:
    words = all_words - _NEUTRAL_WORDS
    if words in ({"batch", "size"}, {"batchsize"}):
        return Classification("batch_size")
    if "warmup" in words and words <= _WARMUP_WORDS:
        return Classification("other" if words == {"warmup", "lr"} else "warmup")
    if words & LR_WORDS or words == {"rate"}:
        return Classification("lr", _compute_lr_penalty(words))
    if words & _LOSS_WORDS and not words & _SETTING_WORDS:
        role: Role = "val_loss" if words & VALIDATION_WORDS else "loss"
        return Classification(role, _compute_loss_penalty(words))
    unit_words = words - _TOTAL_QUALIFIERS
    if words & {"total", "max"} and unit_words and unit_words <= _ANY_STEP_WORDS:
        return Classification("total_steps")
    if unit_words == {"epochs"} or words in ({"max", "epoch"}, {"total", "epoch"}):
        return Classification("total_epochs")
    if words & _EPOCH_WORDS and words <= _EPOCH_WORDS | _COUNTER_QUALIFIERS:
        return Classification("epoch", len(words - {"epoch"}))
    if words & _ANY_STEP_WORDS and words <= _ANY_STEP_WORDS | _COUNTER_QUALIFIERS:
        return Classification("step", _compute_step_penalty(words))
    if any(map(_LR_COMPOUND.fullmatch, words)):
        return Classification("lr", SETTING_PENALTY)
    return Classification("other")


def _compute_lr_penalty(words: set[str]) -> float:
    penalty = len(words - LR_WORDS - {"rate"} - STEP_WORDS - _EPOCH_WORDS)
    if words == {"rate"}:
        penalty += 1
    if words & VALIDATION_WORDS:
        penalty += _VALIDATION_LR_PENALTY
    if words & _SETTING_WORDS:
        penalty += SETTING_PENALTY
    return penalty


def _compute_loss_penalty(words: set[str]) -> float:
    penalty: float = len(words - VALIDATION_WORDS - {"loss", "total", "step", "batch"})
    if "loss" not in words:
        penalty += 1
    if "test" in words:
        penalty += _TIE_BREAK_PENALTY
    if "total" in words:
        penalty -= _TIE_BREAK_PENALTY
    return penalty


def _compute_step_penalty(words: set[str]) -> float:
    penalty = _PROGRESS_BAR_PENALTY if PROGRESS_BAR_FIELD in words else 0
    if words & {"batch", "batches", "total"}:
        penalty += 1
    if words & {"global", "optimizer", "opt"}:
        penalty -= 1
    return penalty
