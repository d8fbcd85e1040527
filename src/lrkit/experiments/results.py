"""The results of `compare`, `pool` and `reproduce`: dictionaries that are written as JSON.

This module imports no framework, so that reports can use it. Errors are percentages, and a metric
that is not finite or not applicable is None.
"""

from typing import Literal, NotRequired, TypedDict

from lrkit.runs import DatasetInfo, RunResults, SetupRecord

COMPARISON_RECORD_NAME = "compare.json"
REPRODUCTION_RECORD_NAME = "reproduce.json"

type Scale = Literal["small", "full"]
type RunMetricKey = Literal["test_error", "test_loss", "ensemble_error", "ensemble_loss"]


class ComparedRun(RunResults):
    """The results of one run of a comparison.

    Attributes:
        seed: The run's seed.
        folder: The run's directory, relative to that of the comparison.
        before_extension: Present if an extension diverged: the results that the run keeps.
    """

    seed: int
    folder: str
    before_extension: NotRequired[RunResults]


class MetricStatistics(TypedDict):
    """One statistic of each metric, over the runs that did not diverge."""

    test_error: float | None
    test_loss: float | None
    ensemble_error: float | None
    ensemble_loss: float | None


class ScheduleEntry(TypedDict):
    """A schedule of a comparison.

    Attributes:
        schedule: The text of the bound schedule.
        uses_default_peak: Present and True if the schedule was passed without a peak.
    """

    schedule: str
    uses_default_peak: NotRequired[bool]


class ScheduleSummary(ScheduleEntry):
    """A schedule of a finished comparison.

    Attributes:
        runs: The results of each seed.
        mean: The mean of each metric.
        spread: The sample standard deviation of each metric, or None with fewer than two values.
    """

    runs: list[ComparedRun]
    mean: MetricStatistics
    spread: MetricStatistics


class ComparisonSetup(SetupRecord):
    """The settings common to all runs of a comparison, with its first schedule and first seed.

    Attributes:
        results: Always None, as the results are stored by schedule. Format 1 has this key.
        seeds: The number of runs of each schedule.
    """

    results: None
    seeds: int


class ComparisonManifest(ComparisonSetup):
    """The part of `compare.json` that is written before training, and read to resume."""

    schedules: list[ScheduleEntry]


class ComparisonRecord(ComparisonSetup):
    """The contents of `compare.json` once all runs have ended."""

    schedules: list[ScheduleSummary]


class ModelMetrics(TypedDict):
    """The test metrics of a snapshot, a weight average or an ensemble.

    Attributes:
        test_error: The error, or the task's metric.
        log_loss: The loss.
        calibration_error: The expected calibration error in percentage points.
    """

    test_error: float | None
    log_loss: float | None
    calibration_error: float | None


class AverageMetrics(ModelMetrics):
    """The metrics of the mean weights of the snapshots in the directory `run`."""

    run: str


class MemberMetrics(ModelMetrics):
    """The metrics of the snapshot at `step` in the directory `run`."""

    run: str
    step: int


class GridCell(TypedDict):
    """The mean metrics of ensembles of the `last` snapshots of each of `runs` runs.

    Attributes:
        paper: In a reproduction, the test error that the paper reports for this size.
    """

    runs: int
    last: int
    test_error: float | None
    log_loss: float | None
    paper: NotRequired[float | None]


class EnsembleResult(TypedDict):
    """The result of `pool`.

    Attributes:
        members: The metrics of each snapshot.
        ensemble_error: The `test_error` of `ensemble`.
        ensemble: The metrics of the ensemble of all members.
        averages: The metrics of the weight average of each run that has several members.
        disagreement: The percentage of examples on which two members differ, averaged over pairs.
        grid: The metrics of every smaller ensemble size.
        metric: The name of the quantity in `test_error`.
        kind: The kind of a built-in dataset, or None for a user's task.
    """

    members: list[MemberMetrics]
    ensemble_error: float | None
    ensemble: ModelMetrics
    averages: list[AverageMetrics]
    disagreement: float | None
    grid: list[GridCell]
    metric: str
    kind: str | None


class RowSummary(ScheduleSummary):
    """The results of one row of a paper's experiment.

    Attributes:
        median: The median test error of the runs that did not diverge.
        paper: The test error that the paper reports.
        papers_data: Whether the training set has the size of the paper's.
        examples: The number of training examples.
        steps_per_epoch: The number of batches in one epoch.
        grid: The metrics by ensemble size, for a row whose runs form ensembles.
        data: A description of the data. Absent from format 1.
    """

    median: float | None
    paper: float | None
    papers_data: bool
    examples: int
    steps_per_epoch: int
    grid: NotRequired[list[GridCell]]
    data: NotRequired[DatasetInfo]


class ReproductionRecord(TypedDict):
    """The contents of `reproduce.json`.

    Attributes:
        experiment: The name of the experiment.
        scale: The scale at which it ran.
        claim: The result that the paper reports.
        differences: How the small scale differs from the paper, or None at full scale.
        rows: The finished rows, by name.
    """

    experiment: str
    scale: Scale
    claim: str
    differences: str | None
    rows: dict[str, RowSummary]
