"""Side-by-side timing. Implementations alternate, so that a transient slowdown affects them all.

Results are printed as the rows of a Markdown table, in the format of docs/benchmarks.md.
"""

import gc
import os
import subprocess
import sys
import time
import timeit
import tracemalloc
from typing import NamedTuple

# A child's peak memory starts at its parent's, so this small process launches and measures it.
LAUNCHER_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
exit_code = subprocess.call(sys.argv[1:])
kilobytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(f"\\n{exit_code} {time.perf_counter() - start} {kilobytes * 1024}")
"""
TIME_UNITS = {"s": 1, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9}
SIZE_UNITS = {"GB": 1e9, "MB": 1e6, "kB": 1e3}


class ProcessResult(NamedTuple):
    seconds: float
    memory: int  # the peak of the largest process, in bytes
    output: str


def measure_best_times(functions, calls=1, rounds=7):
    """Return the seconds per call of each `{name: function}`, in the best of `rounds` rounds."""
    best_times = dict.fromkeys(functions, float("inf"))
    for _ in range(rounds):
        for name, function in functions.items():
            best_times[name] = min(best_times[name], timeit.timeit(function, number=calls) / calls)
    return best_times


def time_call(function):
    """Return the wall time of one call, and its result."""
    gc.collect()
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def measure_peak_allocation(function):
    """Return the peak number of bytes that Python and NumPy allocate during one call."""
    tracemalloc.start()
    function()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak_bytes


def run_python(*arguments, expected_exit_codes=(0,), interpreter=sys.executable, **environment):
    """Measure a new interpreter, including its start-up."""
    command = [sys.executable, "-c", LAUNCHER_SCRIPT, interpreter, *map(str, arguments)]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    output, _, measurements = process.stdout.rstrip().rpartition("\n")
    exit_code, seconds, memory = measurements.split()
    if int(exit_code) not in expected_exit_codes:
        raise RuntimeError(f"{arguments} exited with {exit_code}:\n{process.stderr}")
    return ProcessResult(float(seconds), int(memory), output)


def format_quantity(value, units):
    """Format `value` with three significant digits, in the largest of `units` that it reaches."""
    rounded_value = float(f"{value:.3g}")
    reached_units = [name for name, unit in units.items() if rounded_value >= unit]
    name = reached_units[0] if reached_units else min(units, key=units.get)
    return f"{rounded_value / units[name]:g} {name}"


def format_duration(seconds):
    return format_quantity(seconds, TIME_UNITS)


def format_size(byte_count):
    return format_quantity(byte_count, SIZE_UNITS)


def print_section(title):
    print(f"\n## {title}\n\n| case | lrkit | peak memory | others, fastest first | ratio |")
    print("|---|--:|--:|---|--:|", flush=True)


def print_row(case, times, memory=None):
    """Print lrkit's time and memory, the peers' times, and the fastest peer's time over lrkit's."""
    peers = sorted((seconds, name) for name, seconds in times.items() if name != "lrkit")
    cells = [
        case,
        format_duration(times["lrkit"]),
        format_size(memory) if memory else "",
        ", ".join(f"{name} {format_duration(seconds)}" for seconds, name in peers),
        f"{peers[0][0] / times['lrkit']:.2f}x" if peers else "",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
