"""The scales of parameter groups, for a schedule that has a peak."""

import pytest
import torch
from pytest import approx
from torch_loop import create_group, create_sgd, measure_group_lrs, measure_lrs, measure_step

import lrkit
from lrkit import ScheduleError
from lrkit.torch import Scheduler

SGDR = lrkit.sgdr(0.3, period=4, mult=2, warmup=2, floor=0.01)
LINEAR = lrkit.linear(1.0, total=10)


@pytest.mark.parametrize(
    ("group_options", "expected_scales"),
    [
        ([{"lr": 7.0}, {"lr": 7.0}], [1, 1]),
        ([{"lr": 0.03}, {"lr": 0.3}, {"lr": 0.0}], [0.1, 1, 0]),
        ([{"lr": 0.02, "lr_scale": 50}, {"lr": 3e-4}], [50, 1]),
    ],
)
def test_group_gets_the_schedule_times_its_scale(group_options, expected_scales):
    scheduler = Scheduler(create_sgd(*group_options), SGDR)
    for step, row in enumerate(measure_group_lrs(scheduler, 15)):
        assert row == approx([SGDR(step) * scale for scale in expected_scales], rel=1e-12)


def test_ambiguous_lrs_raise_and_leave_the_optimizer_unchanged():
    optimizer = create_sgd({"lr": 0.02}, {"lr": 3e-4})
    original_state = optimizer.state_dict()
    with pytest.raises(ScheduleError, match="lr_scale"):
        Scheduler(optimizer, SGDR)
    assert optimizer.state_dict() == original_state


@pytest.mark.parametrize("lr_type", [float, torch.tensor])
def test_get_last_lr_returns_floats_and_includes_an_added_group(lr_type):
    scheduler = Scheduler(create_sgd(lr=lr_type(1.0)), LINEAR, last_epoch=4)
    scheduler.optimizer.add_param_group(create_group(lr=0.25))
    assert scheduler.get_last_lr() == [0.5, 0.125]
    assert measure_step(scheduler.optimizer) == [0.5, 0.125]
    assert {type(lr) for lr in scheduler.get_last_lr()} == {float}


def test_integer_lr_tensor_raises():
    with pytest.raises(ScheduleError, match=r"lr is a tensor of torch\.int64"):
        Scheduler(create_sgd(lr=torch.tensor(1)), SGDR)


def test_ambiguous_added_group_raises_before_its_first_step():
    scheduler = Scheduler(create_sgd(lr=5.0), SGDR)
    measure_lrs(scheduler, 3)
    scheduler.optimizer.add_param_group(create_group(lr=0.7))
    with pytest.raises(ScheduleError, match="lr_scale"):
        measure_step(scheduler.optimizer)


def test_added_group_does_not_inherit_an_explicit_scale():
    scheduler = Scheduler(create_sgd({}, {"lr_scale": 0.1}), LINEAR)
    measure_lrs(scheduler, 5)
    scheduler.optimizer.add_param_group(create_group())
    assert measure_step(scheduler.optimizer) == approx([0.5, 0.05, 0.5])


@pytest.mark.parametrize("schedule", [LINEAR, LINEAR.replace(peak=None)], ids=str)
def test_group_added_before_scheduler_step_follows_the_lr_that_it_copies(schedule):
    optimizer = create_sgd({}, {"lr": 0.3})
    scheduler = Scheduler(optimizer, schedule)
    measure_lrs(scheduler, 3)
    measure_step(optimizer)
    optimizer.add_param_group(create_group(lr=optimizer.param_groups[1]["lr"]))
    scheduler.step()
    assert measure_step(optimizer) == approx([0.6, 0.18, 0.18])


@pytest.mark.parametrize("schedule", [LINEAR, LINEAR.replace(peak=None)], ids=str)
def test_edited_lr_scale_applies_from_the_next_step(schedule):
    scheduler = Scheduler(create_sgd({}, {"lr_scale": 0}), schedule)
    measure_lrs(scheduler, 4)
    scheduler.optimizer.param_groups[1]["lr_scale"] = 0.5
    assert measure_group_lrs(scheduler, 2) == [approx([0.6, 0]), approx([0.5, 0.25])]


@pytest.mark.parametrize("is_optimizer_loaded_first", [False, True])
@pytest.mark.parametrize(("group_options", "expected_scale"), [({}, 0.05), ({"lr_scale": 2}, 2)])
def test_added_group_resumes_with_its_saved_scale_unless_explicit(
    group_options, expected_scale, is_optimizer_loaded_first
):
    def add_group_with_scaled_lr(optimizer, **options):
        optimizer.add_param_group(create_group(lr=optimizer.param_groups[0]["lr"] / 10, **options))

    saved_scheduler = Scheduler(create_sgd(), LINEAR)
    measure_lrs(saved_scheduler, 5)
    add_group_with_scaled_lr(saved_scheduler.optimizer)
    measure_lrs(saved_scheduler, 1)

    scheduler = Scheduler(create_sgd(), LINEAR)
    add_group_with_scaled_lr(scheduler.optimizer, **group_options)
    pairs = [(scheduler, saved_scheduler), (scheduler.optimizer, saved_scheduler.optimizer)]
    for component, saved_component in reversed(pairs) if is_optimizer_loaded_first else pairs:
        component.load_state_dict(saved_component.state_dict())
    assert measure_step(scheduler.optimizer) == approx([0.4, 0.4 * expected_scale])
