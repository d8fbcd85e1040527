"""Known faults of other schedulers. Every learning rate is read from the change of a weight."""

import json

import pytest
import torch
from pytest import approx
from torch.optim import lr_scheduler
from torch_loop import (
    RESUME_ORDERS,
    copy_state,
    create_group,
    create_sgd,
    measure_group_lrs,
    measure_lrs,
    measure_step,
    resume_scheduler,
)

import lrkit
from lrkit import ScheduleError, ScheduleWarning
from lrkit.torch import Scheduler

pytestmark = pytest.mark.filterwarnings("ignore:(long-warmup|ends-mid-cycle|vanishing-)")

COSINE = lrkit.cosine(1.0, total=10)
WARMUP_COSINE = lrkit.cosine(1.0, total=10, warmup=4, floor=0.1)


def approximate_lrs(*lrs):
    """Match learning rates that are written with three decimals."""
    return approx(list(lrs), abs=6e-4)


def create_trained_scheduler(schedule, step_count, optimizer=None):
    scheduler = Scheduler(optimizer or create_sgd(), schedule)
    measure_lrs(scheduler, step_count)
    return scheduler


def measure_schedule(schedule, step_count, first_step=0):
    return measure_lrs(Scheduler(create_sgd(), schedule, last_epoch=first_step - 1), step_count)


@pytest.mark.parametrize("lr_type", [float, torch.tensor])
@pytest.mark.parametrize("order", RESUME_ORDERS, ids=",".join)
def test_resume_works_in_any_order(order, lr_type):
    def create_optimizer():
        return create_sgd({}, {"lr": lr_type(0.5)}, lr=lr_type(1.0))

    saved_scheduler = create_trained_scheduler(WARMUP_COSINE, 6, create_optimizer())
    optimizer = create_optimizer()
    scheduler = resume_scheduler(
        saved_scheduler, [optimizer], lambda: Scheduler(optimizer, WARMUP_COSINE), order
    )
    assert scheduler.get_last_lr() == approximate_lrs(0.775, 0.3875)
    assert measure_group_lrs(scheduler, 3) == [
        approximate_lrs(0.775, 0.3875),
        approximate_lrs(0.55, 0.275),
        approximate_lrs(0.325, 0.1625),
    ]


def test_scheduler_state_alone_resumes():
    for state in (copy_state(create_trained_scheduler(COSINE, 6)), {"last_epoch": 6}):
        scheduler = Scheduler(create_sgd(), COSINE)
        scheduler.load_state_dict(state)
        assert measure_lrs(scheduler, 3) == approximate_lrs(0.345, 0.206, 0.095)


def test_last_epoch_alone_resumes():
    assert measure_schedule(COSINE, 3, first_step=6) == approximate_lrs(0.345, 0.206, 0.095)
    restarts = lrkit.sgdr(1.0, period=2, mult=2)
    assert measure_schedule(restarts, 2, first_step=20) == approximate_lrs(0.691, 0.598)


def test_changed_schedule_takes_precedence_with_a_warning():
    saved_scheduler = create_trained_scheduler(COSINE, 6)
    scheduler = Scheduler(create_sgd(), lrkit.cosine(1.0, total=20))
    with pytest.warns(ScheduleWarning, match=r"total=10.*total=20"):
        scheduler.load_state_dict(copy_state(saved_scheduler))
    scheduler.optimizer.load_state_dict(copy_state(saved_scheduler.optimizer))
    assert measure_lrs(scheduler, 2) == approximate_lrs(0.794, 0.727)


def test_builtin_state_of_another_schedule_raises():
    builtin_scheduler = lr_scheduler.StepLR(create_sgd(), 2)
    measure_lrs(builtin_scheduler, 6)
    with pytest.raises(ScheduleError, match=r"state_dict.*does not agree"):
        Scheduler(create_sgd(), COSINE).load_state_dict(copy_state(builtin_scheduler))


def test_state_round_trips_through_json():
    schedule = lrkit.multistep(1.0, factor=0.1, at=[2, 4])
    state_text = json.dumps(Scheduler(create_sgd(), schedule).state_dict())
    scheduler = Scheduler(create_sgd(), schedule)
    scheduler.load_state_dict(json.loads(state_text))
    assert measure_lrs(scheduler, 5) == approximate_lrs(1, 1, 0.1, 0.1, 0.01)


@pytest.mark.parametrize(
    ("scheduler_class", "argument"), [(Scheduler, COSINE), (lr_scheduler.CosineAnnealingLR, 10)]
)
def test_scheduler_can_follow_a_finished_scheduler(scheduler_class, argument):
    finished_scheduler = scheduler_class(create_sgd(), argument)
    measure_lrs(finished_scheduler, 10)
    scheduler = Scheduler(finished_scheduler.optimizer, COSINE)
    assert measure_lrs(scheduler, 2) == approximate_lrs(1, 0.976)


def test_overwritten_lr_does_not_affect_later_steps():
    scheduler = create_trained_scheduler(COSINE, 2)
    scheduler.optimizer.param_groups[0]["lr"] = 0.5
    with pytest.warns(ScheduleWarning, match="has overwritten"):
        assert measure_lrs(scheduler, 3) == approximate_lrs(0.5, 0.794, 0.655)


def test_get_lr_returns_the_current_lr():
    scheduler = create_trained_scheduler(lrkit.step_decay(1.0, factor=0.1, every=2), 2)
    assert scheduler.get_lr() == approximate_lrs(0.1)


def test_nested_chain_does_not_shift_the_schedule():
    nested_lrs = measure_schedule(lrkit.chain(lrkit.chain(WARMUP_COSINE)), 10)
    assert nested_lrs == measure_schedule(WARMUP_COSINE, 10)
    assert nested_lrs.index(1) == 4


def test_overrun_holds_the_end_value_with_one_warning():
    with pytest.warns(ScheduleWarning, match="past the end") as records:
        assert measure_schedule(COSINE, 50)[10:] == [0] * 40
    assert len(records) == 1


@pytest.mark.parametrize(
    ("schedule_text", "restart_step"),
    [
        ("sgdr(1.0, period=1, mult=3)", 121),
        ("sgdr(1.0, period=61, mult=2)", 183),
        ("sgdr(1.0, cycles=22, total=220)", 150),
    ],
)
def test_restart_is_at_the_exact_step(schedule_text, restart_step):
    lrs = measure_schedule(schedule_text, restart_step + 1)
    assert lrs[restart_step - 1] < 0.03
    assert lrs[restart_step] == 1


@pytest.mark.parametrize(
    ("schedule_text", "step", "expected_lr"),
    [
        ("cosine(1.0, total=1000000)", 999_950, 6.17e-9),
        ("sgdr(1.0, period=1000)", 20_000_999, 2.47e-6),
        ("cosine(1.0, total=100, warmup=10, warmup_from=1e-8)", 0, 1e-8),
        ("cosine(1.0, total=3000000000)", 1_500_000_000, 0.5),
    ],
)
def test_float32_tensor_keeps_small_lrs(schedule_text, step, expected_lr):
    scheduler = Scheduler(create_sgd(lr=torch.tensor(1.0)), schedule_text, last_epoch=step - 1)
    assert measure_lrs(scheduler, 1) == approx([expected_lr], rel=2e-3, abs=0)


def test_warmup_reaches_the_peak():
    assert measure_schedule(WARMUP_COSINE, 6) == approximate_lrs(0.1, 0.325, 0.55, 0.775, 1, 0.94)


def test_drop_applies_from_its_milestone():
    lrs = measure_schedule("multistep(1.0, factor=0.1, at=[3])", 4)
    assert lrs == approximate_lrs(1, 1, 1, 0.1)


@pytest.mark.filterwarnings("ignore:The run is past")
def test_numeric_floor_is_a_learning_rate():
    assert measure_schedule(lrkit.cosine(1e-3, total=10, floor=1e-5), 1, first_step=10) == [1e-5]


def test_group_below_the_floor_does_not_increase():
    scheduler = Scheduler(create_sgd({}, {"lr": 0.01}), lrkit.cosine(1.0, total=10, floor=0.1))
    group_lrs = [row[1] for row in measure_group_lrs(scheduler, 10)]
    assert group_lrs[0] == 0.01
    assert group_lrs == sorted(group_lrs, reverse=True)


def test_sgdr_restarts_by_default():
    assert measure_schedule("sgdr(1.0, period=4)", 9)[::4] == [1, 1, 1]


def test_decaying_peaks_stay_above_the_floor():
    assert min(measure_schedule("sgdr(1.0, period=4, peak_decay=0.1, floor=0.1)", 16)) == 0.1


@pytest.mark.filterwarnings("ignore:The run is past")
def test_shrinking_cycles_end():
    assert measure_schedule("sgdr(1.0, period=10, mult=0.5)", 30)[21:] == [0] * 9


def test_one_cycle_accepts_a_warmup_of_one_step():
    assert measure_schedule('one_cycle(1.0, total=10, warmup="10%")', 2) == [0.04, 1]


@pytest.mark.parametrize(
    ("schedule_text", "argument_name"),
    [
        ("cosine(0.1, total=10, floor=1.0)", "floor"),
        ("cosine(0.1, total=10, warmup=0.1)", "warmup"),
        ("multistep(0.1, factor=0.1, at=[2.5])", "at"),
        ("multistep(0.1, factor=0.1, at=[4, 2])", "at"),
        ("step_decay(0.1, factor=-0.1, every=2)", "factor"),
    ],
)
def test_invalid_argument_is_named(schedule_text, argument_name):
    with pytest.raises(ScheduleError, match=f"{argument_name}="):
        Scheduler(create_sgd(), schedule_text)


def test_step_with_an_epoch_raises():
    with pytest.raises(ScheduleError, match="`epoch`"):
        Scheduler(create_sgd(), COSINE).step(3)


@pytest.mark.parametrize("run_length", [{}, {"steps": -1}, {"epochs": 3}])
def test_unknown_run_length_raises(run_length):
    with pytest.raises(ScheduleError, match="steps"):
        Scheduler(create_sgd(), "cosine(1.0)", **run_length)


@pytest.mark.parametrize("is_fused", [False, True])
def test_steps_skipped_by_the_scaler_are_not_counted(is_fused):
    weight = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], fused=is_fused)
    scaler = torch.amp.GradScaler("cpu")
    scheduler = Scheduler(optimizer, "step_decay(1.0, factor=0.5, every=1)", scaler=scaler)
    applied_lrs = []
    for slope in (torch.inf, torch.inf, 1, 1, torch.nan, 1):
        weight.data.zero_()
        optimizer.zero_grad()
        scaler.scale((weight * slope).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        applied_lrs.append(-weight.item())
    assert applied_lrs == [0, 0, 1, 0.5, 0, 0.25]


@pytest.mark.parametrize("is_tensor", [False, True])
@pytest.mark.parametrize(
    ("group_options", "scale"), [({}, 1), ({"lr": 0.1}, 0.1), ({"lr_scale": 3}, 3)]
)
def test_added_group_is_scheduled_from_its_first_step(is_tensor, group_options, scale):
    lr = torch.tensor(1.0, dtype=torch.float64) if is_tensor else 1.0
    scheduler = create_trained_scheduler(COSINE, 2, create_sgd(lr=lr))
    scheduler.optimizer.add_param_group(create_group(**group_options))
    for step, row in enumerate(measure_group_lrs(scheduler, 4), start=2):
        assert row == approx([COSINE(step), COSINE(step) * scale], rel=1e-12)


def test_group_added_after_a_resume_keeps_its_ratio():
    saved_scheduler = create_trained_scheduler(COSINE, 2)
    optimizer = create_sgd()
    optimizer.load_state_dict(copy_state(saved_scheduler.optimizer))
    scheduler = Scheduler(optimizer, COSINE)
    scheduler.load_state_dict(copy_state(saved_scheduler))
    optimizer.add_param_group(create_group(lr=0.1))
    assert measure_step(optimizer) == approx([COSINE(2), COSINE(2) / 10])


def test_lr_tensor_is_kept_when_the_optimizer_loads_floats():
    lr = torch.tensor(1.0)
    scheduler = create_trained_scheduler(COSINE, 2, create_sgd({}, {"lr_scale": 0.5}, lr=lr))
    saved_scheduler = create_trained_scheduler(COSINE, 2, create_sgd({}, {}))
    scheduler.optimizer.load_state_dict(copy_state(saved_scheduler.optimizer))
    assert measure_group_lrs(scheduler, 4)[-1] == approximate_lrs(0.5, 0.25)
    assert scheduler.optimizer.param_groups[0]["lr"] is lr
