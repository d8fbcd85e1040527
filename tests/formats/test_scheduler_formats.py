"""A scheduler's state in format 2 resumes, by itself or from within an optimizer's state."""

import json
from pathlib import Path

import pytest
import torch

from lrkit.torch import Scheduler

SAMPLE_PATH = Path(__file__).parent / "2" / "scheduler.json"


def create_scheduler():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    return Scheduler(optimizer, 'wsd(1.0, warmup="10%", decay="20%")', steps=200)


@pytest.mark.filterwarnings("error::lrkit.ScheduleWarning")
@pytest.mark.parametrize("state_name", ["scheduler", "optimizer"])
def test_state_restores_the_position_the_warmup_and_the_drop(state_name):
    scheduler = create_scheduler()
    component = scheduler if state_name == "scheduler" else scheduler.optimizer
    component.load_state_dict(json.loads(SAMPLE_PATH.read_text())[state_name])
    assert scheduler.last_epoch == 40
    assert scheduler.schedule([10, 40, 180]).tolist() == [1, 0.5, 0.25]


def test_new_scheduler_has_only_the_keys_of_format_1():
    """`torch.distributed.checkpoint` cannot load a checkpoint that lacks one of the keys."""
    format_1_state = json.loads((SAMPLE_PATH.parents[1] / "1" / "scheduler.json").read_text())
    assert create_scheduler().state_dict().keys() == format_1_state.keys()
