import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings

pytest_plugins = ["training_fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests themselves run in parallel


def pytest_collection_modifyitems(items):
    """Start the files with a `slow` test first, so that no worker runs one alone at the end."""
    slow_paths = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_paths)


class CommandResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


@pytest.fixture
def run_cli(capsys):
    """A function that runs `lrkit ARGUMENTS` in this process."""
    from lrkit.cli import main

    def run_command(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return CommandResult(exit_info.value.code, *capsys.readouterr())

    return run_command


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache_directory(tmp_path_factory):
    os.environ["LRKIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared_directory():
    """The directory of real data beside the checkout."""
    directory = Path(__file__).parents[2] / "shared"
    if not directory.is_dir():
        pytest.skip("requires the real data in ../shared")
    return directory


@pytest.fixture(autouse=True)
def _reset_accelerate_state():
    """Reset Accelerate's global state, which affects how a `Scheduler` counts steps."""
    yield
    state_module = sys.modules.get("accelerate.state")
    if state_module:
        state_module.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def property_scale():
    """The factor on a property test's number of examples, from `LRKIT_PROPERTY_SCALE`."""
    return int(os.environ.get("LRKIT_PROPERTY_SCALE", "1"))
