"""Run directories: their paths, typed records, step log and lock. No framework is imported."""

from lrkit.runs.directory import RUN_RECORD_NAME, RunDirectory, RunState, is_reserved_path
from lrkit.runs.inputs import list_run_inputs, list_source_paths
from lrkit.runs.locking import lock_run_directory
from lrkit.runs.record_io import read_record, write_record
from lrkit.runs.records import (
    DatasetInfo,
    Evaluation,
    OptimizerRecord,
    RunRecord,
    RunResults,
    RunStatus,
    SettingsRecord,
    SetupRecord,
)
from lrkit.runs.step_log import LOG_NAME, LogRow, StepLog

__all__ = [
    "LOG_NAME",
    "RUN_RECORD_NAME",
    "DatasetInfo",
    "Evaluation",
    "LogRow",
    "OptimizerRecord",
    "RunDirectory",
    "RunRecord",
    "RunResults",
    "RunState",
    "RunStatus",
    "SettingsRecord",
    "SetupRecord",
    "StepLog",
    "is_reserved_path",
    "list_run_inputs",
    "list_source_paths",
    "lock_run_directory",
    "read_record",
    "write_record",
]
