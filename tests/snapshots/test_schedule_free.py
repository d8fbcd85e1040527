"""With a schedule-free optimizer, a snapshot holds the weights that are evaluated."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lrkit
from lrkit import InputError
from lrkit.snapshots import Snapshots
from lrkit.torch import Scheduler

schedulefree = pytest.importorskip("schedulefree")
pytestmark = pytest.mark.filterwarnings("ignore:short-warmup")

SCHEDULE = lrkit.constant(0.1, total=8)


def create_wrapper(parameters):
    return schedulefree.ScheduleFreeWrapper(torch.optim.SGD(parameters, lr=0.1))


OPTIMIZER_FACTORIES = {
    "adamw": lambda parameters: schedulefree.AdamWScheduleFree(parameters, lr=0.1),
    "sgd": lambda parameters: schedulefree.SGDScheduleFree(parameters, lr=0.1),
    "wrapper": create_wrapper,
}


def train_model(create_optimizer, step_count, create_snapshots=None, *, has_scheduler=False):
    """Return the weights in eval mode after `step_count` steps."""
    torch.manual_seed(0)
    model = nn.Linear(8, 4)
    optimizer = create_optimizer(model.parameters())
    scheduler = Scheduler(optimizer, SCHEDULE) if has_scheduler else None
    snapshots = create_snapshots and create_snapshots(optimizer)
    optimizer.train()
    for step in range(1, step_count + 1):
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
        if snapshots:
            snapshots.update(model, step)
    optimizer.eval()
    return model.state_dict()


@pytest.mark.parametrize("has_scheduler", [False, True])
@pytest.mark.parametrize("optimizer_name", OPTIMIZER_FACTORIES)
def test_snapshot_has_evaluation_weights_and_run_is_unchanged(
    tmp_path, optimizer_name, has_scheduler
):
    def create_snapshots(optimizer):
        is_discoverable = has_scheduler or optimizer_name != "wrapper"
        return Snapshots(
            tmp_path, SCHEDULE, every=4, optimizer=None if is_discoverable else optimizer
        )

    create_optimizer = OPTIMIZER_FACTORIES[optimizer_name]
    final_state = train_model(create_optimizer, 8, create_snapshots, has_scheduler=has_scheduler)
    assert_close(final_state, train_model(create_optimizer, 8), rtol=0, atol=0)
    for step in (4, 8):
        actual_state = Snapshots(tmp_path).load(nn.Linear(8, 4), step).state_dict()
        assert_close(actual_state, train_model(create_optimizer, step), rtol=0, atol=0)


def test_unknown_wrapper_is_rejected_at_first_step(tmp_path):
    with pytest.raises(InputError, match="`optimizer`"):
        train_model(create_wrapper, 1, lambda optimizer: Snapshots(tmp_path, SCHEDULE))


class SamWrapper:
    def __init__(self, optimizer):
        self.base_optimizer = optimizer
        self.param_groups = optimizer.param_groups


def test_optimizer_inside_a_sam_wrapper_is_evaluated(tmp_path):
    model = torch.nn.Linear(1, 1)
    optimizer = schedulefree.SGDScheduleFree(model.parameters())
    optimizer.train()
    wrapper = SamWrapper(optimizer)
    scheduler = Scheduler(wrapper, "constant(0.1, total=5)")
    snapshots = Snapshots(tmp_path, scheduler, every=5)
    for step in range(1, 6):
        model.weight.grad = torch.ones(1, 1)
        optimizer.step()
        scheduler.step()
        snapshots.update(model, step)
    optimizer.eval()
    assert torch.equal(snapshots.load(model, 5).weight, model.weight)
