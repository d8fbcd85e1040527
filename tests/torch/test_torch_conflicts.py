"""Several schedulers on one optimizer."""

import gc
import weakref

import pytest
from pytest import approx
from torch.optim.lr_scheduler import StepLR
from torch.optim.swa_utils import SWALR
from torch_loop import create_sgd, measure_lrs, measure_step

import lrkit
from lrkit import ScheduleError
from lrkit.torch import Scheduler
from lrkit.torch.registry import find_schedulers

SGDR = lrkit.sgdr(0.3, period=4, mult=2, warmup=2, floor=0.01)
SCHEDULER_FACTORIES = {
    "sgdr": lambda optimizer: Scheduler(optimizer, SGDR),
    "constant": lambda optimizer: Scheduler(optimizer, "constant(1.0)"),
    "builtin": lambda optimizer: StepLR(optimizer, 3),
}


@pytest.fixture(params=[False, True], ids=["unfrozen", "frozen"])
def heap_freezer(request):
    """A function that calls `gc.freeze()`, or does nothing."""
    yield gc.freeze if request.param else lambda: None
    gc.unfreeze()


@pytest.fixture
def disabled_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    "factory_names",
    [("sgdr", "sgdr"), ("sgdr", "constant"), ("sgdr", "builtin"), ("builtin", "sgdr")],
    ids="-".join,
)
def test_second_scheduler_raises_before_the_first_step(factory_names, heap_freezer):
    optimizer = create_sgd()
    schedulers = []
    with pytest.raises(ScheduleError, match="`optimizer` has a second scheduler"):
        for factory_name in factory_names:
            schedulers.append(SCHEDULER_FACTORIES[factory_name](optimizer))
            heap_freezer()
        measure_step(optimizer)
    assert optimizer.param_groups[0]["params"][0].item() == 0


def test_swalr_is_not_a_conflict(heap_freezer):
    optimizer = create_sgd()
    schedulers = [Scheduler(optimizer, SGDR), SWALR(optimizer, 0.05)]
    heap_freezer()
    assert measure_lrs(schedulers[0], 4) == approx(SGDR(range(4)))


def test_started_builtin_scheduler_is_not_a_conflict(heap_freezer):
    builtin_scheduler = StepLR(create_sgd(), 3)
    measure_lrs(builtin_scheduler, 2)
    heap_freezer()
    assert measure_lrs(Scheduler(builtin_scheduler.optimizer, SGDR), 4) == approx(SGDR(range(4)))


@pytest.mark.parametrize("factory_name", ["constant", "builtin"])
def test_discarded_scheduler_is_not_a_conflict(factory_name, disabled_collector):
    optimizer = create_sgd()
    SCHEDULER_FACTORIES[factory_name](optimizer)
    assert measure_lrs(Scheduler(optimizer, SGDR), 4) == approx(SGDR(range(4)))


def test_hooks_do_not_keep_the_optimizer_alive(disabled_collector):
    scheduler = Scheduler(create_sgd(), SGDR)
    get_optimizer = weakref.ref(scheduler.optimizer)
    del scheduler
    assert get_optimizer() is None


def test_superseded_scheduler_stops_writing_and_raises():
    optimizer = create_sgd()
    first_scheduler = Scheduler(optimizer, SGDR)
    measure_lrs(first_scheduler, 3)
    second_scheduler = Scheduler(optimizer, "constant(2.0)")
    optimizer.load_state_dict(optimizer.state_dict())
    assert measure_lrs(second_scheduler, 2) == [2, 2]
    with pytest.raises(ScheduleError, match="second Scheduler controls `optimizer`"):
        first_scheduler.step()


def test_lookup_finds_only_the_active_lr_scheduler(disabled_collector):
    optimizer = create_sgd(momentum=0.9)
    parameters = optimizer.param_groups[0]["params"]
    first_scheduler = Scheduler(optimizer, SGDR)
    measure_lrs(first_scheduler, 1)
    schedulers = [
        Scheduler(optimizer, SGDR),
        Scheduler(optimizer, "constant(0.9)", key="momentum"),
        Scheduler(create_sgd(), SGDR),
    ]
    assert find_schedulers(parameters) == schedulers[:1]
    schedulers.clear()
    assert find_schedulers(parameters) == []
