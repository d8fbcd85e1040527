"""Finding the checkpoints under the given paths, and putting them in the order of their steps."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import pairwise
from pathlib import Path

from lrkit.checkpoints.formats import READER_CLASSES, open_checkpoint
from lrkit.checkpoints.formats.deepspeed import DeepSpeedReader
from lrkit.checkpoints.formats.peft import PeftReader
from lrkit.checkpoints.formats.pretrained import INDEX_SUFFIX, SHARD_NAME_PATTERN, PretrainedReader
from lrkit.checkpoints.formats.snapshot import SnapshotReader
from lrkit.checkpoints.formats.snapshot_directory import list_run_snapshots
from lrkit.checkpoints.formats.trainer_directory import TRAINING_STATE_FILE_PATTERN
from lrkit.checkpoints.reader import CheckpointReader, TrainingProgress
from lrkit.errors import InputError
from lrkit.runs import RunDirectory

_LABELED_STEP_PATTERN = re.compile(
    r"(?:steps?|iter(?:ation)?|checkpoint|ckpt|update)[-_=]?"
    r"(\d+(?:\.\d+)?[km](?![a-z])|\d+(?!\d|\.\d))",
    re.IGNORECASE,
)
_STEP_EXPONENTS = str.maketrans({"k": "e3", "m": "e6"})
_LABELED_EPOCH_PATTERN = re.compile(r"(?<![a-z])ep(?:och)?[-_=]?(\d+)", re.IGNORECASE)
#: A final number that is not part of a word, a decimal fraction or a version such as "last-v1".
_FINAL_NUMBER_PATTERN = re.compile(r"(?:^|[-_]|model)(\d+)(?:\.[a-z]+)*$")
_COPY_NAME_PATTERN = re.compile(r"last|latest|best|final", re.IGNORECASE)
_SUBDIRECTORY_NAME = "checkpoints"  # where Lightning and Accelerate save in a project
_CONFIG_NAMES = (PretrainedReader.config_name, PeftReader.config_name)


@dataclass(frozen=True, eq=False)
class Candidate:
    """A checkpoint that may become a member.

    Attributes:
        path: Its file or directory.
        progress: Its step and epoch, from its contents or else from its name.
        contents: Its closed reader, or the error that prevented opening it. A damaged
            checkpoint is an error only if it is selected.
    """

    path: Path
    progress: TrainingProgress
    contents: CheckpointReader | InputError

    def get_reader(self) -> CheckpointReader:
        """Return the reader, or raise the error that prevented opening the checkpoint."""
        if isinstance(self.contents, InputError):
            raise self.contents
        return self.contents


@dataclass(frozen=True)
class Selection:
    """The members of an average.

    Attributes:
        candidates: The members, oldest first.
        positions: The step of each, or else its epoch, or None if one has neither.
        is_ordered: Whether the order is known, from the positions or from the caller.
        has_unambiguous_order: Whether there is an order, and the caller's is no other.
        notes: What was left out, and why.
    """

    candidates: list[Candidate]
    positions: list[int] | None
    is_ordered: bool
    has_unambiguous_order: bool
    notes: list[str]


def select_checkpoints(paths: Sequence[Path], last: int | None) -> Selection:
    """Return the `last` checkpoints by step among `paths` and the directories in `paths`.

    Checkpoints without steps keep the order of `paths`.

    Raises:
        InputError: There are too few checkpoints, or their order is required and unknown.
    """
    notes: list[str] = []
    groups = [_expand_path(path, len(paths) == 1, notes) for path in paths]
    found_candidates = _remove_copies([item for group in groups for item in group], notes)
    found_candidates = _discard_steps_within_epochs(found_candidates)
    candidates = _sort_by_position(found_candidates)
    if last is not None and last > len(candidates):
        raise InputError(
            f"Found {len(candidates)} checkpoints in {', '.join(map(str, paths)):.300}, too few "
            f"for `last={last}`."
        )
    selected = candidates[-last:] if last else candidates
    is_listed = all(len(group) == 1 for group in groups)
    if not is_listed:
        _check_distinct_positions(candidates)
    has_no_steps = all(candidate.progress.step is None for candidate in candidates)
    is_ordered = _get_positions(candidates) is not None or (is_listed and has_no_steps)
    if len(selected) < len(candidates) and not is_ordered:
        path = next(item.path for item in candidates if item.progress.step is None)
        raise InputError(
            f"`last` requires the order of the checkpoints, but {path} has no step in its contents "
            "or its name. Pass only the checkpoints to average."
        )
    is_unambiguous = (is_ordered or is_listed) and candidates == found_candidates
    return Selection(selected, _get_positions(selected), is_ordered, is_unambiguous, notes)


def _expand_path(path: Path, is_only_path: bool, notes: list[str]) -> list[Candidate]:
    if path.is_file() and (path.name in _CONFIG_NAMES or path.name.endswith(INDEX_SUFFIX)):
        return [_open_candidate(path.parent)]
    if not path.is_dir():
        candidate = _open_candidate(path)
        candidate.get_reader()
        if SHARD_NAME_PATTERN.fullmatch(path.name):
            raise InputError(f"{path} is one shard of a checkpoint. Pass its directory.")
        return [candidate]
    snapshot_paths = _list_snapshots(path)
    if snapshot_paths:
        return [_open_candidate(snapshot_path) for snapshot_path in snapshot_paths]
    if not _is_checkpoint(path):
        return _list_directory(path, notes)
    # The Trainer saves the final model into the directory that contains its checkpoints.
    if not any(
        _is_checkpoint(child) and not DeepSpeedReader.is_tag_directory(child)  # a tag is a part
        for child in filter(_has_step_name, path.iterdir())
    ):
        return [_open_candidate(path)]
    if not is_only_path:
        raise InputError(
            f"{path} is a model, and also contains checkpoints. Pass {path / 'checkpoint-*'} for "
            f"the checkpoints, or its configuration file, such as {path / 'config.json'}, for the "
            "model."
        )
    return _list_directory(path, notes)


def _list_snapshots(directory: Path) -> list[Path]:
    """Return one run's snapshots if `directory` is a run directory or a snapshot directory."""
    run_directory = RunDirectory(directory)
    is_run = run_directory.record_path.exists() and run_directory.checkpoint_path.exists()
    if run_directory.snapshot_directory.is_dir() and not any(directory.glob("checkpoint-*")):
        directory = run_directory.snapshot_directory
    paths = list(list_run_snapshots(directory).values())
    if is_run and not paths:
        raise InputError(f"The run {run_directory.path} has no snapshots to average.")
    # Other programs use the same file names.
    readers = (_open_candidate(path).contents for path in reversed(paths))
    return paths if any(isinstance(reader, SnapshotReader) for reader in readers) else []


def _list_checkpoint_paths(directory: Path) -> list[Path]:
    return [
        path
        for path in sorted(directory.iterdir())
        if not path.name.startswith((".", "tmp-checkpoint"))
        and not TRAINING_STATE_FILE_PATTERN.fullmatch(path.name)
        and (_is_checkpoint(path) or (path.is_dir() and _has_step_name(path)))
    ]


def _find_nested_checkpoint(path: Path) -> Path:
    """Return the only checkpoint in a step's directory, such as step-100/model.pt, or `path`."""
    nested_paths = [] if _is_checkpoint(path) else _list_checkpoint_paths(path)
    if len(nested_paths) != 1 or SHARD_NAME_PATTERN.fullmatch(nested_paths[0].name):
        return path
    return nested_paths[0]


def _list_directory(directory: Path, notes: list[str]) -> list[Candidate]:
    paths = _list_checkpoint_paths(directory)
    is_model = _is_checkpoint(directory)
    shard_paths = [path for path in paths if SHARD_NAME_PATTERN.fullmatch(path.name)]
    if shard_paths and not is_model:
        raise InputError(f"The index of the shard {shard_paths[0]} is missing. Restore it.")
    found_candidates = [
        _open_candidate(_find_nested_checkpoint(path))
        for path in paths
        if _has_step_name(path) or not is_model
    ]
    candidates = [item for item in found_candidates if not item.progress.is_average]
    subdirectory = directory / _SUBDIRECTORY_NAME
    if subdirectory.is_dir() and all(item.path == subdirectory for item in candidates):
        return _expand_path(subdirectory, is_only_path=True, notes=notes)
    if not candidates:
        raise InputError(f"{directory} is not a checkpoint, and contains none.")
    if any(_parse_name(item.path).step not in (None, item.progress.step) for item in candidates):
        for candidate in candidates:  # the names are not steps, so a damaged one has no position
            candidate.get_reader()
    numbered_candidates = [item for item in candidates if item.progress.step is not None] or [
        item for item in candidates if item.progress.epoch is not None
    ]
    if len(numbered_candidates) < 2:
        return candidates
    for candidate in candidates:
        if candidate not in numbered_candidates:
            candidate.get_reader()  # a damaged checkpoint may have lost its step
            notes.append(f"{candidate.path} is left out: it has no step.")
    return _sort_by_position(numbered_candidates)


def _discard_steps_within_epochs(candidates: list[Candidate]) -> list[Candidate]:
    """Return `candidates` without their steps if those restart, as a batch index does."""
    positions = [
        (epoch, step)
        for step, epoch, _ in (candidate.progress for candidate in candidates)
        if step is not None and epoch is not None
    ]
    if all(earlier[1] <= later[1] for earlier, later in pairwise(sorted(positions))):
        return candidates
    return [replace(item, progress=item.progress._replace(step=None)) for item in candidates]


def _check_distinct_positions(candidates: Sequence[Candidate]) -> None:
    paths_by_position: dict[int, Path] = {}
    for candidate, position in zip(candidates, _get_positions(candidates) or [], strict=False):
        other_path = paths_by_position.setdefault(position, candidate.path)
        if other_path != candidate.path:
            candidate.get_reader()
            raise InputError(
                f"{other_path} and {candidate.path} have the same step or epoch, {position}, and "
                "different weights, as in different runs. Pass the checkpoints one by one."
            )


def _remove_copies(candidates: Sequence[Candidate], notes: list[str]) -> list[Candidate]:
    """Remove repeated paths, and copies such as last.ckpt, which would count a step twice."""
    originals: dict[Path, Candidate] = {}
    for candidate in sorted(candidates, key=_has_copy_name):
        resolved_path = candidate.path.resolve()
        sources = (item for item in originals.values() if _is_copy(candidate, item))
        original = originals.get(resolved_path) or next(sources, None)
        if original:
            notes.append(f"{candidate.path} is left out: it repeats {original.path}.")
        else:
            originals[resolved_path] = candidate
    kept_candidates = set(originals.values())
    return [candidate for candidate in candidates if candidate in kept_candidates]


def _is_copy(candidate: Candidate, original: Candidate) -> bool:
    positions = _get_positions([candidate, original])
    has_same_position = positions is not None and positions[0] == positions[1]
    lacks_step = candidate.progress == TrainingProgress() != original.progress
    if not has_same_position and not (lacks_step and _has_copy_name(candidate)):
        return False
    if candidate.path.parent != original.path.parent:
        return False
    if isinstance(candidate.contents, InputError) or isinstance(original.contents, InputError):
        return False
    names = candidate.contents.list_tensor_names()
    return set(names) == set(original.contents.list_tensor_names()) and all(
        candidate.contents.locate_tensor(name).has_same_elements(
            original.contents.locate_tensor(name)
        )
        for name in names
    )


def _has_copy_name(candidate: Candidate) -> bool:
    return bool(_COPY_NAME_PATTERN.search(candidate.path.name))


def _sort_by_position(candidates: list[Candidate]) -> list[Candidate]:
    positions = _get_positions(candidates)
    if positions is None:
        return candidates
    return [candidates[index] for index in sorted(range(len(positions)), key=positions.__getitem__)]


def _get_positions(candidates: Sequence[Candidate]) -> list[int] | None:
    steps = [candidate.progress.step for candidate in candidates]
    epochs = [candidate.progress.epoch for candidate in candidates]
    for values in (steps, epochs):
        positions = [value for value in values if value is not None]
        if len(positions) == len(candidates):
            return positions
    return None


def _is_checkpoint(path: Path) -> bool:
    try:
        return any(reader_class.can_read(path) for reader_class in READER_CLASSES)
    except InputError:  # a damaged checkpoint
        return True


def _has_step_name(path: Path) -> bool:
    return bool(_LABELED_STEP_PATTERN.search(path.name))


def _open_candidate(path: Path) -> Candidate:
    named_progress = _parse_name(path)
    try:
        with open_checkpoint(path) as reader:
            progress = reader.get_progress()
    except InputError as error:
        if named_progress == TrainingProgress():  # it may be the latest
            raise
        return Candidate(path, named_progress, error)
    step = named_progress.step if progress.step is None else progress.step
    epoch = named_progress.epoch if progress.epoch is None else progress.epoch
    return Candidate(path, progress._replace(step=step, epoch=epoch), reader)


def _parse_name(path: Path) -> TrainingProgress:
    """Return the step and the epoch in the name of `path`, or of its checkpoint-N directory."""
    absolute_path = path.absolute()
    name = absolute_path.name
    epoch_match = _LABELED_EPOCH_PATTERN.search(name)
    step_match = _LABELED_STEP_PATTERN.search(name)
    if not step_match and not epoch_match:
        step_match = _LABELED_STEP_PATTERN.fullmatch(absolute_path.parent.name)
        step_match = step_match or _FINAL_NUMBER_PATTERN.search(name)
    step = int(Decimal(step_match[1].lower().translate(_STEP_EXPONENTS))) if step_match else None
    return TrainingProgress(step, int(epoch_match[1]) if epoch_match else None)
