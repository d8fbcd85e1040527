"""The manual's examples. Each page's code blocks run in order, in an empty directory.

A block with a `title` is saved as that file. A `python` block and the commands of an `sh` block
are executed. A `bash` block needs external data or hours, so only its flags and schedules are
checked. A `py` block is a fragment, and is skipped.
"""

import os
import re
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import lrkit
from lrkit.schedule.registry import CONSTRUCTORS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CODE_BLOCK_PATTERN = re.compile(
    r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.DOTALL | re.MULTILINE
)
PAGES_WITH_EXAMPLES = [page for page in PAGES if CODE_BLOCK_PATTERN.search(page.read_text())]


def parse_commands(code):
    """Yield the arguments of each `lrkit` command in a shell block."""
    for line in code.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if "lrkit" in words and words[0] != "pip":
            yield words[words.index("lrkit") + 1 :]


def check_flags_and_schedules(run_cli, command, *arguments):
    available_flags = set(re.findall(r"--[\w-]+", run_cli(command, "--help").stdout))
    assert available_flags
    for argument in arguments:
        if argument.startswith("--"):
            assert argument in available_flags
        elif re.match(r"[a-z_]+\(", argument):
            lrkit.parse(argument)


def test_gallery_shows_every_constructor():
    texts = re.findall(r"\.png\) \| `(.+?)`", (ROOT / "docs/gallery.md").read_text())
    assert all(lrkit.parse(text).bind(steps=1000).total for text in texts)
    assert {text.partition("(")[0] for text in texts} == set(CONSTRUCTORS)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=lambda page: page.name)
def test_page_examples_run(page, run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("KERAS_BACKEND", os.environ.get("KERAS_BACKEND", "jax"))
    namespace = {"__name__": "example"}
    for language, title, code in CODE_BLOCK_PATTERN.findall(page.read_text()):
        if title:
            Path(title).write_text(code)
        elif language == "python":
            if "import keras" in code and not find_spec("keras"):
                pytest.skip("Keras is not installed")
            exec(compile(code, str(page), "exec"), namespace)
        elif language == "sh":
            for arguments in parse_commands(code):
                result = run_cli(*arguments)
                assert result.exit_code == 0, result.stderr
        elif language == "bash":
            for arguments in parse_commands(code):
                check_flags_and_schedules(run_cli, *arguments)
