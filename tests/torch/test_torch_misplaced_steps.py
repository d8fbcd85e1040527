"""Loops that misplace `Scheduler.step()` get the schedule's values or an early error."""

import pytest
import torch
from pytest import approx
from torch.utils._python_dispatch import TorchDispatchMode
from torch_loop import consume_weight_change, create_sgd, measure_lrs, measure_step, run_backward

import lrkit
from lrkit import ScheduleError, ScheduleWarning
from lrkit.torch import Scheduler

pytestmark = pytest.mark.filterwarnings("error::lrkit.ScheduleWarning")

COSINE = lrkit.cosine(0.1, total=2000)


def run_events(scheduler, events, applied_lrs=None):
    """Run "b" (backward), "o" (optimizer step), "z" (zero_grad) and "s" (scheduler step).

    Returns:
        `applied_lrs`, extended by the learning rate of each optimizer step.
    """
    optimizer = scheduler.optimizer
    applied_lrs = [] if applied_lrs is None else applied_lrs
    for event in events.replace(" ", ""):
        if event == "b":
            run_backward(optimizer)
        elif event == "o":
            gradient = optimizer.param_groups[0]["params"][0].grad
            optimizer.step()
            if gradient is not None:
                applied_lrs.append(consume_weight_change(optimizer) / gradient.item())
        elif event == "z":
            optimizer.zero_grad()
        else:
            scheduler.step()
    return applied_lrs


@pytest.mark.parametrize("is_stepped_per_epoch", [True, False], ids=["per-epoch", "never"])
@pytest.mark.parametrize(
    "run_length",
    [
        {"epochs": 20, "steps_per_epoch": 100},
        {"epochs": 20, "steps_per_epoch": 2},
        {"epochs": 3, "steps_per_epoch": 4},
    ],
    ids=str,
)
def test_missing_calls_raise_early(run_length, is_stepped_per_epoch):
    scheduler = Scheduler(create_sgd(), "cosine(0.1)", **run_length)
    epoch_events = "boz" * run_length["steps_per_epoch"] + "s" * is_stepped_per_epoch
    applied_lrs = []
    with pytest.raises(ScheduleError, match=r"once after each optimizer\.step.*`count_calls"):
        run_events(scheduler, epoch_events * run_length["epochs"], applied_lrs)
    assert len(applied_lrs) <= min(50, scheduler.schedule.total / 2)


@pytest.mark.parametrize(
    ("events", "message"),
    [
        (("boz" * 7 + "s") * 2, "made 7 steps for one call"),
        ("bozs" + ("boz" * 7 + "s") * 2, "made 7 steps for one call"),
        ("boz" + "bozs" * 3, "made 2 steps for one call"),
        ("sboz" * 2, "before the first"),
        ("so" * 2, "before the first"),
        ("bozss" * 2, "a second time after"),
        ("bozsss" * 2, "several times per optimizer step"),
        ("bs bs bs bozs" * 13, "several times per optimizer step"),
        ("bs" * 100, "100 times without an optimizer step"),
    ],
)
def test_misplaced_calls_raise(events, message):
    with pytest.raises(ScheduleError, match=message):
        run_events(Scheduler(create_sgd(), COSINE), events)


@pytest.mark.parametrize(
    "events",
    [
        "bsoz" * 30,
        "bozs" * 10 + "boz" * 150 + "bozs" * 5,
        ("bozs" * 7 + "s") * 20,
        ("bbozs" * 3 + "boz") * 10,
        "bozs" * 110 + "bs bs bozs" * 30,
        "bzs" * 15 + "bozs" * 5 + "bzs" + "bozs" * 5,
        "bozs" * 5 + "o" + "bozs" * 5,
    ],
    ids=[
        "before-the-optimizer",
        "omitted-mid-run",
        "also-per-epoch",
        "omitted-for-the-last-window",
        "per-micro-batch-mid-run",
        "skipped-by-the-loop",
        "step-without-gradients",
    ],
)
def test_misplaced_calls_give_the_values_of_the_schedule(events):
    applied_lrs = run_events(Scheduler(create_sgd(), COSINE), events)
    assert applied_lrs == approx(COSINE(range(len(applied_lrs))), rel=1e-12)


def test_discarded_scheduler_raises_unless_the_lr_is_replaced():
    optimizer = Scheduler(create_sgd(), COSINE).optimizer
    with pytest.raises(ScheduleError, match="was discarded"):
        for _ in range(100):
            measure_step(optimizer)
    optimizer.param_groups[0]["lr"] = 0.1
    assert measure_step(optimizer) == [0.1]


def test_calls_without_optimizer_steps_warn_late_in_a_run():
    scheduler = Scheduler(create_sgd(), COSINE)
    measure_lrs(scheduler, 120)
    with pytest.warns(ScheduleWarning, match="100 times without an optimizer step"):
        run_events(scheduler, "s" * 150)
    assert scheduler.last_epoch == 120


def test_count_calls_advances_once_per_call():
    scheduler = Scheduler(create_sgd(), "linear(1.0, total=4)", count_calls=True)
    applied_lrs = run_events(scheduler, "boz" * 60 + "s bs boz s boz")
    assert applied_lrs == [1] * 60 + [0.5, 0.25]


@pytest.mark.parametrize("is_call_guarded", [False, True])
@pytest.mark.parametrize("is_fused", [False, True])
def test_skipped_steps_are_not_counted_without_the_scaler_argument(is_fused, is_call_guarded):
    optimizer = create_sgd(fused=is_fused)
    scheduler = Scheduler(optimizer, "linear(1.0, total=10)")
    scaler = torch.amp.GradScaler("cpu")
    applied_lrs = []
    for slope in [torch.inf] * 7 + [1] * 5 + [torch.nan, 1]:
        run_backward(optimizer, slope, scaler)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if slope == 1 or not is_call_guarded:
            scheduler.step()
        applied_lrs.append(consume_weight_change(optimizer))
    assert applied_lrs == approx([0] * 7 + [1, 0.9, 0.8, 0.7, 0.6, 0, 0.5])


class HostReadGuard(TorchDispatchMode):
    """Rejects the operation behind `item()`, `float()` and `bool()` of a tensor."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function is not torch.ops.aten._local_scalar_dense.default
        return function(*args, **(kwargs or {}))


def test_scheduler_reads_no_tensor():
    optimizer = create_sgd()
    with HostReadGuard():
        scheduler = Scheduler(optimizer, COSINE)
        for step in range(12):
            run_backward(optimizer)
            if step != 7:
                optimizer.step()
            scheduler.step()
        assert scheduler.state_dict()["last_epoch"] == scheduler.completed_steps == 11


def test_scheduler_works_on_tensors_without_data():
    class InPlaceSgd(torch.optim.Optimizer):
        def step(self):
            for group in self.param_groups:
                group["params"][0].data -= group["lr"] * group["params"][0].grad

    weight = torch.zeros(1, device="meta", requires_grad=True)
    optimizer = InPlaceSgd([weight], {"lr": 0.1})
    scheduler = Scheduler(optimizer, COSINE)
    optimizer.param_groups[0]["lr"] = torch.zeros((), device="meta")
    for _ in range(12):
        run_backward(optimizer)
        optimizer.step()
        scheduler.step()
    assert scheduler.get_last_lr() == [COSINE(12)]


@pytest.mark.parametrize("group_index", [0, 1])
def test_lr_that_is_overwritten_before_every_step_raises(group_index):
    scheduler = Scheduler(create_sgd({}, {}), COSINE)
    with pytest.warns(ScheduleWarning), pytest.raises(ScheduleError, match="overwrites"):
        for _ in range(3):
            scheduler.optimizer.param_groups[group_index]["lr"] = 0.01
            measure_lrs(scheduler, 1)


def test_lr_that_is_reset_after_a_resume_is_replaced():
    scheduler = Scheduler(create_sgd(), COSINE, last_epoch=1499)
    scheduler.optimizer.param_groups[0]["lr"] = COSINE.peak
    with pytest.warns(ScheduleWarning, match="schedule's value applies instead"):
        assert measure_lrs(scheduler, 2) == approx(COSINE([1500, 1501]))


def test_lr_that_is_overwritten_late_warns():
    scheduler = Scheduler(create_sgd(), COSINE)
    measure_lrs(scheduler, 200)
    scheduler.optimizer.param_groups[0]["lr"] *= 0.1
    with pytest.warns(ScheduleWarning, match=r"overwritten.*drop\(factor\)"):
        measure_lrs(scheduler, 1)


def test_modification_before_the_call_keeps_the_applied_lr():
    scheduler = Scheduler(create_sgd(), "constant(1.0)")
    measure_lrs(scheduler, 5)
    measure_step(scheduler.optimizer)
    assert (scheduler.last_epoch, scheduler.completed_steps) == (5, 6)
    assert scheduler.drop(0.5) == lrkit.constant(1.0).drop(6, 0.5)
    scheduler.step()
    assert measure_lrs(scheduler, 1) == [0.5]
