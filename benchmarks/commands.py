"""The wall time of whole commands, including start-up. No other tool has these commands."""

import tempfile
from pathlib import Path

from harness import print_row, print_section, run_python

SCHEDULE = "sgdr(0.1, period=100, mult=2)"


def run_lrkit(*arguments, **environment):
    return run_python("-m", "lrkit", *arguments, **environment)


def benchmark_command(case, *arguments, round_count=5):
    best_result = min(run_lrkit(*arguments) for _ in range(round_count))
    print_row(case, {"lrkit": best_result.seconds}, best_result.memory)


def benchmark_compare(directory):
    two_cores = run_lrkit("compare", "--out", directory / "two-cores", OMP_NUM_THREADS="2")
    one_core = run_lrkit("compare", "--out", directory / "one-core", OMP_NUM_THREADS="1")
    times = {"lrkit": two_cores.seconds, "the same on one core": one_core.seconds}
    print_row("`compare`, 15 runs of 4,000 steps", times, two_cores.memory)


def main(directory):
    print_section("Commands")
    benchmark_command("`--help`", "--help")
    benchmark_command("`show`, 1,000,000,000 steps", "show", SCHEDULE, "--steps", 10**9)
    benchmark_command("`show --plot`", "show", SCHEDULE, "--plot", directory / "plot.png")
    benchmark_command("`train`, 4,000 steps", "train", "--out", directory / "run", round_count=1)
    benchmark_compare(directory)
    benchmark_command("`ensemble`, 15 runs", "ensemble", directory / "two-cores", round_count=2)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
