"""The speed of `audit`, as a function and as a command."""

import json
import tempfile
from functools import partial
from pathlib import Path

from harness import (
    measure_best_times,
    measure_peak_allocation,
    print_row,
    print_section,
    run_python,
)
from synthetic_logs import write_text_log

from lrkit.audit import audit
from lrkit.logs import read

REAL_LOG_DIRECTORY = Path(__file__).parents[2] / "shared" / "logs"
PANDAS_EXPRESSIONS = {
    "CSV": "pd.read_csv(path)",
    "JSON lines": "pd.read_json(path, lines=True)",
    "JSON": "pd.DataFrame(json.load(open(path))['log_history'])",
}
#: The format, the number of steps, and the number of repetitions.
COMMAND_CASES = [
    ("CSV", 5000, 3),
    ("CSV", 1_000_000, 1),
    ("JSON lines", 1_000_000, 1),
    ("JSON", 1_000_000, 1),
    ("text", 1_000_000, 1),
]


def benchmark_function(directory):
    for step_count in (100, 5000, 1_000_000):
        audit_log = partial(audit, read(write_text_log(directory, "CSV", step_count)))
        result = audit_log()
        assert (result.shape, result.faults) == ("cosine", ())
        times = measure_best_times({"lrkit": audit_log}, rounds=3)
        print_row(f"audit {step_count:,} steps", times, measure_peak_allocation(audit_log))


def benchmark_real_logs():
    if not REAL_LOG_DIRECTORY.exists():
        return
    labels = json.loads((REAL_LOG_DIRECTORY / "truth.json").read_text())
    paths = [REAL_LOG_DIRECTORY / label["file"] for label in labels]
    times = measure_best_times({"lrkit": lambda: [audit(path) for path in paths]}, rounds=2)
    mean_time = times["lrkit"] / len(paths)
    print_row(f"read and audit a real log (mean of {len(paths)})", {"lrkit": mean_time})


def benchmark_command(directory):
    """Time the whole command, against a script that only loads the file."""
    for format_name, step_count, repeat_count in COMMAND_CASES:
        path = write_text_log(directory, format_name, step_count)
        result = min(
            run_python("-m", "lrkit", "audit", path, "--json") for _ in range(repeat_count)
        )
        output = json.loads(result.output)
        assert (output["points"], output["shape"]) == (step_count, "cosine")
        times = {"lrkit": result.seconds}
        if format_name in PANDAS_EXPRESSIONS:
            expression = PANDAS_EXPRESSIONS[format_name]
            script = f"import json, pandas as pd; path = {str(path)!r}; {expression}"
            peer_result = min(run_python("-c", script) for _ in range(repeat_count))
            times["pandas, loading only"] = peer_result.seconds
        print_row(f"`lrkit audit`, {step_count:,} steps of {format_name}", times, result.memory)


if __name__ == "__main__":
    print_section("Audit")
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark_function(Path(temporary_directory))
        benchmark_real_logs()
        benchmark_command(Path(temporary_directory))
