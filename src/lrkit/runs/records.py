"""The schema of `run.json`. Records are plain dictionaries, which `read_record` validates."""

from typing import Literal, NotRequired, TypedDict

from lrkit.runs.data_summary import DataSummary, InputEncoding

type RunStatus = Literal["running", "finished", "diverged"]
type OutputKind = Literal["classes", "binary", "probabilities", "binary_probabilities", "values"]


class SettingsRecord(TypedDict):
    """The fields of `lrkit.training.Settings`, with the model's defaults filled in."""

    data: str | None
    label: str | None
    split: str | None
    model: str | None
    task: str | None
    schedule: str | None
    epochs: float | None
    seed: int
    limit: int | None
    holdout: bool
    batch_size: int | None
    optimizer: str | None
    momentum: float | None
    weight_decay: float | None
    augment: str | None
    steps: NotRequired[int | None]  # absent from the earliest records of format 1
    # Absent from format 1.
    train_split: NotRequired[str | None]
    test_split: NotRequired[str | None]
    subset: NotRequired[str | None]
    keep_columns: NotRequired[tuple[str, ...]]
    drop_columns: NotRequired[tuple[str, ...]]


class ExampleCounts(TypedDict):
    """The number of examples in each split."""

    train: int
    test: int


class LoaderSummary(TypedDict):
    """The size of one pass over a user's loader. A count that it does not state is None."""

    batches: int | None
    examples: int | None


class LoaderSummaries(TypedDict):
    """The loaders of a user's task."""

    train: LoaderSummary
    test: LoaderSummary


class DatasetInfo(TypedDict, total=False):
    """A description of a run's data.

    Every run has `steps_per_epoch`, `notes`, `output` and `outputs`. A run of a user's task adds
    `loaders`, and a run of a built-in model adds the other keys. Format 1 has fewer keys.

    Attributes:
        kind: The kind of the examples.
        shape: The shape of one example.
        classes: The class names, in the order of the logits.
        features: For a table, the names of the encoded columns.
        examples: The number of examples in each split.
        fingerprints: A digest of each split, by the split's name.
        loaders: For a user's task, the size of its loaders.
        steps_per_epoch: The number of batches in one epoch.
        output: What the model returns, as the `output` of an ensemble names it.
        outputs: The kind of the model's outputs, followed by their class axis.
        notes: Messages from the data reader, for the report.
        summary: What was read and what was left out. Absent from format 1.
        encoding: The values with which new inputs are encoded. Absent from format 1.
    """

    kind: Literal["image", "signal", "table", "text"]
    shape: list[int]
    classes: list[str]
    features: list[str]
    examples: ExampleCounts
    fingerprints: dict[str, str]
    loaders: LoaderSummaries
    steps_per_epoch: int
    output: str
    outputs: list[OutputKind | int]
    notes: list[str]
    summary: DataSummary
    encoding: InputEncoding


class Evaluation(TypedDict):
    """The test metrics after `step` steps. A metric that is not finite is None."""

    step: int
    test_error: float | None
    test_loss: float | None


class Preview(Evaluation):
    """The test metrics of the mean weights of recent snapshots, beside those of the last one.

    Attributes:
        members: The steps of the averaged snapshots. The last one is `step`.
        raw_error: The test error of the weights at `step`.
        raw_loss: Their test loss.
    """

    members: list[int]
    raw_error: float | None
    raw_loss: float | None


class RunResults(TypedDict):
    """The results of a run that has finished or diverged.

    Attributes:
        schedule: The text of the bound schedule.
        steps: The number of completed steps.
        test_error: The incumbent's error in percent, or the task's metric. None after divergence.
        test_loss: The incumbent's loss. None after divergence.
        snapshots: The evaluation of every snapshot.
        ensemble_error: The error of the ensemble of the last snapshots.
        ensemble_loss: The loss of that ensemble.
        seconds: The wall time of the training loop, without data loading and evaluation.
        metric: The name of the quantity in `test_error`.
        incumbent: Every evaluation of the incumbent, in step order.
        diverged_at: The index of the step that diverged, if any.
        final: The evaluation of the weights after the last step, which are the incumbent only if
            that step ends a cycle or is in the first. None after divergence.
        final_path: The file of those weights, relative to the run's directory.
        interval_snapshots: The steps of the snapshots that do not end a cycle.
        previews: The previews of a cooldown, in step order.
    """

    schedule: str
    steps: int
    test_error: float | None
    test_loss: float | None
    snapshots: list[Evaluation]
    ensemble_error: float | None
    ensemble_loss: float | None
    seconds: float
    metric: str
    incumbent: list[Evaluation]
    diverged_at: int | None
    # Absent from format 1.
    final: NotRequired[Evaluation | None]
    final_path: NotRequired[str | None]
    interval_snapshots: NotRequired[list[int]]
    previews: NotRequired[list[Preview]]


class ScaleGroup(TypedDict):
    """The `tensor_count` parameters whose learning rate is `lr_scale` times the logged one.

    `names` has the first few of them.
    """

    lr_scale: float
    tensor_count: int
    names: list[str]


class OptimizerRecord(TypedDict):
    """The name of the optimizer's class, and its parameters by their factor of the schedule."""

    name: str
    groups: list[ScaleGroup]


class Fingerprint(TypedDict):
    """A digest of a sequence of arrays and scalars.

    Attributes:
        checksum: The CRC-32 of the shapes and of all values that are not floating-point numbers.
        projection: A fixed linear combination of the floating-point values.
        norm: Their Euclidean norm, to which the tolerance of `projection` is relative.
    """

    checksum: int
    projection: float
    norm: float


class TaskIdentity(TypedDict):
    """The fingerprints by which a run detects that a user's task has changed.

    Attributes:
        train: A fingerprint of each reproducible part of the training data.
        test: The same, for the test data.
        model: A digest of the architecture, the loss and the metric.
        code: A digest of the task's code in each source file.
    """

    train: dict[str, Fingerprint]
    test: dict[str, Fingerprint]
    model: str
    code: dict[str, str]


class SetupRecord(TypedDict):
    """The part of a record that a run and a comparison have in common.

    Attributes:
        status: Whether the work has ended, and how.
        schedule: The text of the bound schedule.
        settings: The settings of the run.
        data: A description of the data.
        engine: A description of the device, the precision and compilation.
        optimizer: The optimizer that the settings resolve to. Absent from format 1.
        task: The fingerprints of a user's task. Absent from format 1.
    """

    status: RunStatus
    schedule: str
    settings: SettingsRecord
    data: DatasetInfo
    engine: str
    optimizer: NotRequired[OptimizerRecord]
    task: NotRequired[TaskIdentity]


class RunRecord(SetupRecord):
    """The contents of `run.json`.

    Attributes:
        results: None while `status` is "running".
        checksums: The CRC-32 of the scaling and, once the run has ended, of the log, by file name.
            Absent from format 1.
    """

    results: RunResults | None
    checksums: NotRequired[dict[str, int]]
