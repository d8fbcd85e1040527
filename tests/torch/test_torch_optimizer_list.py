"""One `Scheduler` for a list of optimizers."""

import pickle

import pytest
import torch
from pytest import approx
from torch.optim.lr_scheduler import StepLR
from torch_loop import (
    RESUME_ORDERS,
    create_group,
    create_sgd,
    measure_group_lrs,
    measure_step,
    resume_scheduler,
)

from lrkit import ScheduleError, ScheduleWarning
from lrkit.torch import Scheduler

SCHEDULE_TEXTS = ["linear(0.02, total=10)", "linear(total=10)"]


def create_optimizers():
    return [create_sgd(lr=0.02), create_sgd({}, {"lr": 1e-4}, lr=3e-4)]


def approximate_row(step):
    return approx([peak * (1 - step / 10) for peak in (0.02, 3e-4, 1e-4)], rel=1e-12)


@pytest.mark.parametrize("schedule_text", SCHEDULE_TEXTS)
def test_one_step_advances_all_optimizers(schedule_text):
    scheduler = Scheduler(create_optimizers(), schedule_text)
    assert measure_group_lrs(scheduler, 4) == [approximate_row(step) for step in range(4)]
    assert scheduler.get_last_lr() == approximate_row(4)
    assert scheduler.base_lrs == approximate_row(0)


def test_scale_rule_spans_the_groups_of_all_optimizers():
    with pytest.raises(ScheduleError, match="lr_scale"):
        Scheduler([create_sgd(lr=0.02), create_sgd(lr=3e-4)], "linear(0.1, total=10)")


@pytest.mark.parametrize("order", RESUME_ORDERS, ids=",".join)
@pytest.mark.parametrize("schedule_text", SCHEDULE_TEXTS)
def test_resume_works_in_any_order(schedule_text, order):
    saved_scheduler = Scheduler(create_optimizers(), schedule_text)
    measure_group_lrs(saved_scheduler, 6)
    optimizers = create_optimizers()
    scheduler = resume_scheduler(
        saved_scheduler, optimizers, lambda: Scheduler(optimizers, schedule_text), order
    )
    assert measure_group_lrs(scheduler, 2) == [approximate_row(6), approximate_row(7)]


def test_pickle_keeps_all_optimizers():
    scheduler = Scheduler(create_optimizers(), "linear(total=10)", last_epoch=2)
    assert measure_group_lrs(pickle.loads(pickle.dumps(scheduler)), 1) == [approximate_row(3)]


@pytest.mark.parametrize("schedule_text", SCHEDULE_TEXTS)
def test_group_added_to_one_optimizer_gets_its_default_lr(schedule_text):
    scheduler = Scheduler(create_optimizers(), schedule_text, last_epoch=4)
    scheduler.optimizers[1].add_param_group(create_group())
    assert measure_step(scheduler.optimizers[1]) == approx([1.5e-4, 5e-5, 1.5e-4])


@pytest.mark.parametrize("is_fused", [False, True])
def test_step_counts_unless_the_scaler_skips_every_optimizer(is_fused):
    weights = [torch.zeros(1, requires_grad=True) for _ in range(2)]
    optimizers = [torch.optim.SGD([weight], lr=1.0, fused=is_fused) for weight in weights]
    scaler = torch.amp.GradScaler("cpu")
    scheduler = Scheduler(optimizers, "linear(total=4)", scaler=scaler)
    applied_rows = []
    for slopes in [(torch.inf, torch.inf), (1, 1), (torch.inf, 1), (torch.nan, torch.inf), (1, 1)]:
        for weight, slope in zip(weights, slopes, strict=True):
            weight.data.zero_()
            weight.grad = None
            scaler.scale(weight.sum() * slope).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        applied_rows.append([-weight.item() for weight in weights])
    assert applied_rows == [[0, 0], [1, 1], [0, 0.75], [0, 0], [0.5, 0.5]]


def test_warmup_is_checked_for_an_adam_after_the_first_optimizer():
    optimizers = [create_sgd(), torch.optim.AdamW([create_group()])]
    with pytest.warns(ScheduleWarning, match="short-warmup"):
        Scheduler(optimizers, "cosine()", steps=100_000)


def test_builtin_scheduler_on_any_optimizer_raises():
    optimizers = create_optimizers()
    builtin_scheduler = StepLR(optimizers[1], 3)
    with pytest.raises(ScheduleError, match="second scheduler"):
        Scheduler([optimizers[0], builtin_scheduler.optimizer], "linear(total=10)")


@pytest.mark.parametrize(
    "optimizers",
    [[], [create_sgd()] * 2, [create_sgd(), None], "cosine()"],
    ids=["empty", "repeated", "none", "text"],
)
def test_invalid_optimizer_argument_raises(optimizers):
    with pytest.raises(ScheduleError, match="`optimizer`"):
        Scheduler(optimizers, "constant()")
