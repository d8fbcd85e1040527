"""Which weights `load` selects from a run that ends inside a cycle."""

import json
import shutil

import pytest
import torch
from torch.testing import assert_close

from lrkit.errors import InputError
from lrkit.training import Settings, load, train


@pytest.fixture(params=[(3, []), (11, [4, 8])], ids=["first cycle", "third cycle"], scope="module")
def incomplete_run(request, signals_path, tmp_path_factory):
    """A run directory, its last step and the steps of its snapshots."""
    step_count, snapshot_steps = request.param
    directory = tmp_path_factory.mktemp("run")
    with pytest.warns(match="ends-mid-cycle"):
        train(directory, Settings(signals_path, schedule="sgdr(0.1, period=4)", steps=step_count))
    return directory, step_count, snapshot_steps


def assert_has_checkpoint_weights(trained, directory):
    (member,) = trained.ensemble.members()
    expected_state = torch.load(directory / "checkpoint.pt")["model"]
    assert_close(member.state_dict(), expected_state, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"weights": "final"}])
def test_load_gives_final_weights(incomplete_run, options):
    directory, _, _ = incomplete_run
    assert_has_checkpoint_weights(load(directory, **options), directory)


def test_last_snapshot_is_incumbent(incomplete_run):
    directory, step_count, snapshot_steps = incomplete_run
    assert load(directory, last=1).steps == (snapshot_steps[-1:] or [step_count])


def test_ensemble_has_only_completed_cycles(incomplete_run):
    directory, _, snapshot_steps = incomplete_run
    if snapshot_steps:
        assert load(directory, weights="ensemble").steps == snapshot_steps
    else:
        with pytest.raises(InputError, match="0 snapshots"):
            load(directory, weights="ensemble")


def test_format_1_run_has_final_weights_in_checkpoint(incomplete_run, tmp_path):
    directory = shutil.copytree(incomplete_run[0], tmp_path / "run")
    record = json.loads((directory / "run.json").read_text())
    del record["results"]["final"], record["results"]["final_path"]
    (directory / "run.json").write_text(json.dumps({**record, "format": 1}))
    for path in directory.glob("snapshots/final-*"):
        path.unlink()
    assert_has_checkpoint_weights(load(directory), directory)
