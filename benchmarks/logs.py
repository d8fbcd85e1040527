"""The speed of reading logs, against tools that are told the format and only load the numbers."""

import json
import re
import tempfile
from functools import partial
from pathlib import Path

import pandas as pd
from harness import measure_best_times, measure_peak_allocation, print_row, print_section
from synthetic_logs import write_event_file, write_text_log
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lrkit.logs import read

TEXT_LINE = re.compile(r"step (\d+) \| loss (\S+) \| lr (\S+)")


def load_with_event_accumulator(path):
    return EventAccumulator(str(path), size_guidance={"scalars": 0}).Reload().Scalars("lr")


def load_json_with_pandas(path):
    return pd.DataFrame(json.loads(path.read_text())["log_history"])


def load_with_regex(path):
    return [list(map(float, groups)) for groups in TEXT_LINE.findall(path.read_text())]


#: The format, the number of steps, and the name and function of the peer.
TEXT_CASES = [
    ("CSV", 5000, "pandas", pd.read_csv),
    ("CSV", 1_000_000, "pandas", pd.read_csv),
    ("CSV with 4 digits", 1_000_000, "pandas", pd.read_csv),
    ("Lightning's CSV", 500_000, "pandas", pd.read_csv),
    ("W&B's CSV", 1_000_000, "pandas", pd.read_csv),
    ("JSON lines", 100_000, "pandas", partial(pd.read_json, lines=True)),
    ("JSON", 100_000, "pandas", load_json_with_pandas),
    ("text", 100_000, "a regex for this log", load_with_regex),
]


def compare_readers(case_name, path, step_count, peer_name, load_with_peer):
    read_log = partial(read, path)
    assert len(read_log().rates) == step_count
    times = measure_best_times(
        {"lrkit": read_log, peer_name: partial(load_with_peer, path)}, rounds=5
    )
    print_row(case_name, times, measure_peak_allocation(read_log))


def benchmark_text_formats(directory):
    for format_name, step_count, peer_name, load_with_peer in TEXT_CASES:
        path = write_text_log(directory, format_name, step_count)
        case_name = f"read {step_count:,} steps of {format_name}"
        compare_readers(case_name, path, step_count, peer_name, load_with_peer)


def benchmark_event_files(directory):
    for step_count in (500, 50_000):
        path = write_event_file(directory, step_count)
        case_name = f"read {2 * step_count:,} events"
        compare_readers(
            case_name, path, step_count, "EventAccumulator", load_with_event_accumulator
        )


if __name__ == "__main__":
    print_section("Logs")
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark_text_formats(Path(temporary_directory))
        benchmark_event_files(Path(temporary_directory))
