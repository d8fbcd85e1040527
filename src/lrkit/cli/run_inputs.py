"""Showing what a run read, with flags in place of the parameters that the reader names."""

import os
import sys
from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import Any

from lrkit.cli.flags import replace_parameters_with_flags
from lrkit.report.blocks import Block, Paragraph
from lrkit.report.data_summary import describe_inputs
from lrkit.report.terminal import print_note
from lrkit.runs import DatasetInfo, SetupRecord


def use_flags_in_data(dataset_info: DatasetInfo) -> DatasetInfo:
    """Return a copy of `dataset_info` whose notes and reasons name the command's flags."""
    result = deepcopy(dataset_info)
    result["notes"] = list(map(replace_parameters_with_flags, result.get("notes", [])))
    for omission in result["summary"]["omitted"] if "summary" in result else []:
        omission["reason"] = replace_parameters_with_flags(omission["reason"])
    return result


def use_flags_in_record[Record: SetupRecord](record: Record) -> Record:
    """Return a copy of `record` whose description of the data names the command's flags."""
    result = deepcopy(record)
    result["data"] = use_flags_in_data(record["data"])
    return result


def print_inputs(record: SetupRecord) -> None:
    """Describe the data and the optimizer on standard error, before training starts."""
    print_paragraphs(describe_inputs(use_flags_in_record(record)))


def print_paragraphs(paragraphs: Iterable[Paragraph]) -> None:
    """Print `paragraphs` on standard error."""
    for paragraph in paragraphs:
        print_note(paragraph.text)


def omit_printed_inputs(blocks: Iterable[Block], record: SetupRecord) -> Iterator[Block]:
    """Yield the blocks of a final report, except those that are already in the same output."""
    printed_blocks = list(describe_inputs(record)) if _is_stdout_same_as_stderr() else []
    return (block for block in blocks if block not in printed_blocks)


def serialize_inputs(record: SetupRecord) -> dict[str, Any]:
    """Return the fields of a command's JSON output that describe the data and the optimizer."""
    return {
        "data": record["data"],
        "optimizer": record.get("optimizer"),
        "notes": record["data"]["notes"],
    }


def _is_stdout_same_as_stderr() -> bool:
    try:
        return os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
    except OSError:  # a stream in memory has no file descriptor
        return False
