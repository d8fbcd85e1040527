"""Which entry points change the allocator of the process."""

import platform
import subprocess
import sys

import pytest

# Prints the page faults of writing to a 64 MB block, after such a block was freed.
PROGRAM = """
import resource, sys
from contextlib import suppress
from lrkit.cli import main

with suppress(SystemExit):
    main(sys.argv[1:])
b"x" * 2**26
initial_faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
b"x" * 2**26
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - initial_faults)
"""


def count_page_faults(*arguments):
    output = subprocess.check_output([sys.executable, "-c", PROGRAM, *arguments], text=True)
    return int(output.splitlines()[-1])


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="requires glibc")
def test_train_command_reuses_freed_memory(signals_path, tmp_path):
    train_arguments = ["train", "--out", tmp_path, "--data", signals_path, "--steps", "1"]
    assert count_page_faults(*train_arguments) < count_page_faults("--version") / 10
