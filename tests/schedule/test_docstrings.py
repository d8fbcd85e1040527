"""The examples in the docstrings of the public schedule API."""

import doctest

import pytest

import lrkit
from lrkit.schedule.registry import CONSTRUCTORS, get_parameters

DOCUMENTED_OBJECTS = {**CONSTRUCTORS, "parse": lrkit.parse, "Schedule": lrkit.Schedule}


@pytest.mark.parametrize("name", DOCUMENTED_OBJECTS)
def test_docstring_examples_pass(name):
    runner = doctest.DocTestRunner()
    for docstring in doctest.DocTestFinder().find(DOCUMENTED_OBJECTS[name], globs={"lrkit": lrkit}):
        runner.run(docstring)
    assert runner.tries > 0
    assert runner.failures == 0


@pytest.mark.parametrize("name", CONSTRUCTORS)
def test_constructor_docstring_describes_every_argument(name):
    docstring = CONSTRUCTORS[name].__doc__
    assert [argument for argument in get_parameters(name) if f"{argument}: " not in docstring] == []
