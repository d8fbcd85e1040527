"""The size limits of a schedule, tested at the limit and just above it."""

import subprocess
import sys

import pytest

import lrkit


def format_multistep(drop_count):
    return f"multistep(1, factor=0.999, at={list(range(1, drop_count + 1))}, total=20000)"


#: For each limit, a function that formats a schedule of a given size, and the largest valid size.
LIMITS = {
    "length": (lambda size: f"sgdr(1, period=1, mult=1.0000001, total={size})", 10**15),
    "characters": (lambda size: "cosine(1, total=9".ljust(size - 1) + ")", 500_000),
    "drops": (format_multistep, 10_000),
    "points": (lambda size: f"points({[(3 * t, 1 + t % 2) for t in range(size)]})", 10_000),
    "peaks": (lambda size: f"sgdr({[1] * size}, period=5)", 10_000),
    "chain": (lambda size: f"chain({'sgdr(1, period=3, cycles=100000), ' * size})", 200),
    "depth": (lambda size: format_multistep(10_000) + ".drop(5, 0.9)" * (size - 1), 100),
}
SHOW_WITH_RESOURCE_LIMITS = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
from lrkit.cli import main
main(["show", sys.stdin.read()])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits on memory and CPU time")
@pytest.mark.parametrize("name", LIMITS)
def test_show_handles_largest_schedule_within_resource_limits(name):
    format_schedule, max_size = LIMITS[name]
    process = subprocess.run(
        [sys.executable, "-c", SHOW_WITH_RESOURCE_LIMITS],
        input=format_schedule(max_size),
        capture_output=True,
        text=True,
    )
    assert (process.returncode, process.stderr) == (0, "")
    assert "Steps: " in process.stdout


@pytest.mark.parametrize("name", LIMITS)
def test_schedule_above_limit_is_rejected(name):
    format_schedule, max_size = LIMITS[name]
    with pytest.raises(lrkit.ScheduleError, match=f"{max_size:,}|1e\\+15"):
        lrkit.parse(format_schedule(max_size + 1))
