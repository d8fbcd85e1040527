"""The parameters of a run (`Settings`), and its execution options (`Machine`).

Both are frozen dataclasses. An invalid value raises an `InputError` that names the parameter.
"""

import os
from dataclasses import dataclass, field
from typing import Any

from lrkit.errors import InputError
from lrkit.schedule import parse
from lrkit.snapshots.preview import DEFAULT_PREVIEW_MEMBER_COUNT
from lrkit.training.optimizers import OPTIMIZER_NAMES

PRECISIONS = ("auto", "float32", "bfloat16")
AUGMENTATIONS = ("none", "crop", "crop-flip", "light", "paper")

#: The fields that select and read a built-in model's data.
DATA_FIELDS = (
    "data",
    "label",
    "split",
    "train_split",
    "test_split",
    "subset",
    "keep_columns",
    "drop_columns",
)
#: The fields that a task's own model and loaders replace.
_BUILT_IN_ONLY_FIELDS = (*DATA_FIELDS, "model", "limit", "holdout", "batch_size", "augment")


@dataclass(frozen=True)
class Settings:
    """The parameters that determine a run's result. None selects the model's tuned default.

    Attributes:
        data: "mnist1d" (the default), "cifar10", "cifar100", or a path.
        label: The name of the label column, or of the label array of an .npz.
        split: For an .npz or a table, a condition that selects the test set, such as "run>=11".
        model: The name of a built-in model. The default depends on the kind of data.
        task: "module:function" for a custom `Task`, instead of `data` and `model`.
        schedule: A schedule, its text or a mapping. It is stored as text. Without a peak, it takes
            the learning rate of the task's optimizer, or the model's tuned peak.
        epochs: The run's length in epochs, which may be fractional.
        seed: The seed of the initial weights, the data order, augmentation and dropout.
        limit: Train on only the first `limit` examples.
        holdout: Evaluate on a fixed tenth of the training set, and do not use the test set.
        batch_size: The number of examples per step, over all processes.
        optimizer: The name of a built-in optimizer, such as "sgd", "adamw" or "muon".
        momentum: The momentum or, for AdamW, beta1.
        weight_decay: The weight decay of all parameters except biases.
        augment: For images: "none", "crop", "crop-flip", "light" or "paper".
        steps: The run's length in steps, instead of `epochs`.
        train_split: The name of the split to train on. By default, the one named train.
        test_split: The name of the split to evaluate on. By default, test or else validation.
        subset: The configuration to read from a directory that has several.
        keep_columns: Columns to use as features, although the reader would leave them out.
        drop_columns: Columns to leave out.
    """

    # `metadata` has the constraints that `lrkit.training.validation` checks.
    data: str | None = None
    label: str | None = None
    split: str | None = None
    model: str | None = None
    task: str | None = None
    schedule: str | None = None
    epochs: float | None = field(default=None, metadata={"gt": 0, "lt": 10**9})
    seed: int = field(default=0, metadata={"ge": 0, "lt": 2**63})
    limit: int | None = field(default=None, metadata={"ge": 2})
    holdout: bool = False
    batch_size: int | None = field(default=None, metadata={"ge": 1})
    optimizer: str | None = field(default=None, metadata={"choices": OPTIMIZER_NAMES})
    momentum: float | None = field(default=None, metadata={"ge": 0, "lt": 1})
    weight_decay: float | None = field(default=None, metadata={"ge": 0})
    augment: str | None = field(default=None, metadata={"choices": AUGMENTATIONS})
    steps: int | None = field(default=None, metadata={"ge": 1})
    train_split: str | None = None
    test_split: str | None = None
    subset: str | None = None
    keep_columns: tuple[str, ...] = ()
    drop_columns: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        data: Any = self.data
        if isinstance(data, os.PathLike):
            object.__setattr__(self, "data", os.fspath(data))
        if not isinstance(self.schedule, str | None):
            object.__setattr__(self, "schedule", str(parse(self.schedule)))
        _validate_fields(self)
        if self.steps and self.epochs:
            raise InputError(f"Pass `steps={self.steps}` or `epochs={self.epochs:g}`, not both.")
        for name in _BUILT_IN_ONLY_FIELDS:
            if self.task and getattr(self, name):
                raise InputError(f"`task` provides the model and the loaders, so omit `{name}`.")


@dataclass(frozen=True)
class Machine:
    """The execution options of a run. A run may resume with other values.

    Attributes:
        device: "auto" for a GPU if there is one, or a PyTorch device such as "cpu" or "cuda".
        precision: "float32", "bfloat16", or "auto" for bfloat16 where it is faster.
        compile: Whether to use `torch.compile`. By default, for runs long enough to amortize it.
        threads: The number of CPU threads. By default, all. Small built-in models use one.
        checkpoint_every: The seconds between checkpoints. The end of a cycle also saves one.
        score_every: The epochs between evaluations in the first cycle. By default, enough that
            evaluation is a small fraction of the run time.
        tensorboard: Also write the learning rate, the loss and the error as TensorBoard events.
        verify_task: Refuse to continue or evaluate a run if its task's data or code has changed.
        snapshot_every: Also save a snapshot at each multiple of this length, such as 100, "2ep" or
            "5%". These are not evaluated, and are not members of the run's ensemble.
        preview: At each such snapshot in a constant phase, evaluate the average of the last ones,
            which approximates a cooldown. The run is the same with and without it.
        preview_last: The maximum number of snapshots in that average.
    """

    device: str = "auto"
    precision: str = field(default="auto", metadata={"choices": PRECISIONS})
    compile: bool | None = None
    threads: int | None = field(default=None, metadata={"ge": 1})
    checkpoint_every: float = field(default=60.0, metadata={"ge": 0})
    score_every: int | None = field(default=None, metadata={"ge": 1})
    tensorboard: bool = False
    verify_task: bool = True
    snapshot_every: int | str | None = None
    preview: bool = False
    preview_last: int = field(default=DEFAULT_PREVIEW_MEMBER_COUNT, metadata={"ge": 2})

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", str(self.device))  # it may be a torch.device
        _validate_fields(self)
        if self.preview and self.snapshot_every is None:
            raise InputError(
                "`preview=True` averages snapshots, so it requires their interval, such as "
                "`snapshot_every=2%`."
            )


def _validate_fields(config: Settings | Machine) -> None:
    # Imported here, so that importing `lrkit.training` does not load pydantic.
    from lrkit.training.validation import validate_dataclass

    validate_dataclass(config)
