"""Nested checkpoint contents: their leaves, and which of them are training state."""

import copy
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Real
from typing import Any

from lrkit.checkpoints.lazy_tensors import FileTensor, LazyTensor
from lrkit.checkpoints.reader import LearningRateHistory, TrainingProgress
from lrkit.checkpoints.writing import RECORD_KEY

type KeyPath = tuple[Any, ...]

_STEP_KEYS = (
    "global_step", "global_steps", "step", "steps", "iteration", "iter_num", "iter", "num_updates",
)  # fmt: skip
#: The entries in which MMEngine, torchtitan and fairseq (in a list) keep their counters.
_COUNTER_ENTRY_KEYS = ("meta", "train_state", "optimizer_history")
#: A key that only the state of an optimizer, a scheduler or a gradient scaler contains.
_TRAINING_STATE_FIELDS = frozenset({"param_groups", "last_epoch", "_growth_tracker"})
_TRAINING_STATE_NAME_PATTERN = re.compile(
    r"(.*_)?(optim|optimizers?|(lr_?)?schedulers?|rng|random_states?|data_?loader)(_.*)?|callbacks"
)
_METRIC_NAME_PATTERN = re.compile(r"(.*_)?(loss|losses|acc\d*|accuracy|metrics?|score)")
#: The entries that are kept whole: a model's arguments, and the counters that Lightning requires.
_SETTINGS_NAME_PATTERN = re.compile(r"(.*_)?(hyper_parameters|hparams|args|config|cfg)|loops")


def iterate_leaves(tree: Any, key_path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the keys and the value of everything in nested dictionaries, lists and tuples."""
    if isinstance(tree, dict) or type(tree) in (list, tuple):
        for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from iterate_leaves(child, (*key_path, key))
    else:
        yield key_path, tree


def map_leaves(function: Callable[[KeyPath, Any], Any], tree: Any, key_path: KeyPath = ()) -> Any:
    """Return a copy of `tree` in which each leaf is replaced with `function(keys, leaf)`."""
    if isinstance(tree, dict):
        tree_copy = copy.copy(tree)  # keeps the type, and a state dict's module versions
        for key, child in tree.items():
            tree_copy[key] = map_leaves(function, child, (*key_path, key))
        return tree_copy
    if type(tree) in (list, tuple):
        return type(tree)(
            map_leaves(function, child, (*key_path, index)) for index, child in enumerate(tree)
        )
    return function(key_path, tree)


def build_tree(leaves: Iterable[tuple[KeyPath, Any]]) -> dict[Any, Any]:
    """Return nested dictionaries with each leaf under its keys."""
    tree: dict[Any, Any] = {}
    for key_path, leaf in leaves:
        subtree = tree
        for key in key_path[:-1]:
            subtree = subtree.setdefault(key, {})
        subtree[key_path[-1]] = leaf
    return tree


def has_leaf(tree: Any, key_path: KeyPath) -> bool:
    """Return whether nested dictionaries have a value under `key_path`."""
    return not key_path or (key_path[0] in tree and has_leaf(tree[key_path[0]], key_path[1:]))


def format_tensor_name(key_path: KeyPath) -> str:
    """Return the name of the tensor at `key_path`."""
    return ".".join(map(str, key_path))


def collect_tensors(tree: Any) -> dict[str, LazyTensor]:
    """Return the tensors in `tree` by name."""
    return {
        format_tensor_name(key_path): leaf
        for key_path, leaf in iterate_leaves(tree)
        if isinstance(leaf, LazyTensor)
    }


def replace_tensors(tree: Any, tensors: Mapping[str, LazyTensor]) -> Any:
    """Return a copy of `tree` with the `tensors` of the names that `collect_tensors` gives."""
    return map_leaves(lambda keys, leaf: tensors.get(format_tensor_name(keys), leaf), tree)


def is_flat_state_dict(tree: Any) -> bool:
    """Return whether `tree` is the result of a module's `state_dict()`."""
    return isinstance(tree, dict) and all(
        isinstance(value, LazyTensor) or str(key).endswith("_extra_state")
        for key, value in tree.items()
    )


def remove_training_state(tree: Any) -> Any:
    """Return `tree` without optimizers, schedulers, random states and metrics.

    None of them is valid for averaged weights.
    """
    if not isinstance(tree, dict) or is_flat_state_dict(tree):
        return tree
    model_state = copy.copy(tree)
    for key, value in tree.items():
        if _SETTINGS_NAME_PATTERN.fullmatch(str(key)):
            continue
        if _is_training_state(str(key).lower(), value):
            del model_state[key]
        else:
            model_state[key] = remove_training_state(value)
    return model_state


def find_progress(tree: Any) -> TrainingProgress:
    """Return the step and the epoch at the top level of `tree`, or in its trainer's counters."""
    if not isinstance(tree, dict):
        return TrainingProgress()
    entries = [tree.get(key) for key in _COUNTER_ENTRY_KEYS]
    entries = [entry[-1] if isinstance(entry, list) and entry else entry for entry in entries]
    records = [record for record in (tree, *entries) if isinstance(record, dict)]

    def find_count(keys: Iterable[str]) -> int | None:
        counts = (_read_scalar(record.get(key)) for record in records for key in keys)
        return next(filter(_is_count, counts), None)

    return TrainingProgress(find_count(_STEP_KEYS), find_count(["epoch"]), RECORD_KEY in tree)


def find_learning_rates(tree: Any) -> LearningRateHistory:
    """Return the first lrkit schedule in `tree`, and the first group's current learning rate."""
    history = LearningRateHistory()
    for key_path, leaf in iterate_leaves(tree):
        if key_path[-1:] == ("schedule",) and isinstance(leaf, str):
            scheduler_state = _get_subtree(tree, key_path[:-1])
            if "lrkit" in scheduler_state and history.schedule is None:
                step = scheduler_state.get("last_epoch")
                history = history._replace(schedule=leaf, scheduler_step=step)
        is_rate = key_path[-3:] == ("param_groups", 0, "lr") or key_path[-2:] == ("_last_lr", 0)
        if is_rate and history.current_rate is None and isinstance(leaf, Real):
            history = history._replace(current_rate=float(leaf))
    return history


def _get_subtree(tree: Any, key_path: KeyPath) -> Any:
    for key in key_path:
        tree = tree[key]
    return tree


def _is_training_state(name: str, value: Any) -> bool:
    if "." in name and isinstance(value, LazyTensor):  # the name of a module's tensor
        return False
    if _TRAINING_STATE_NAME_PATTERN.fullmatch(name):
        return True
    if isinstance(value, dict):
        return not _TRAINING_STATE_FIELDS.isdisjoint(value)
    if isinstance(value, list) and any(_is_training_state("", item) for item in value):
        return True
    return bool(_METRIC_NAME_PATTERN.fullmatch(name))


def _read_scalar(value: Any) -> Any:
    is_scalar_tensor = isinstance(value, FileTensor) and not value.shape
    return value.read_array().item() if is_scalar_tensor and value.dtype == "int64" else value


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0
