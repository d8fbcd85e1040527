"""Schedules without a peak, which take each parameter group's learning rate as its peak."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from pytest import approx
from torch.optim.lr_scheduler import CosineAnnealingLR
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
from lrkit.snapshots import Snapshots
from lrkit.torch import Plateau, Scheduler

pytestmark = pytest.mark.filterwarnings("ignore:(long-warmup|ends-mid-cycle|vanishing-)")

PEAKS = (0.02, 3e-4)
LINEAR = lrkit.linear(total=10)
SCHEDULES = [
    lrkit.wsd(warmup="10%", decay="40%", total=20),
    lrkit.cosine(total=20, warmup=3, floor="10%"),
    lrkit.cosine(total=20, warmup=3, floor=1e-5, warmup_from=2e-5),
    lrkit.step_decay(factor=0.1, every=4, floor=1e-5, total=20),
    lrkit.sgdr(cycles=2, total=20) * 0.5,
    lrkit.one_cycle(total=20),
    lrkit.chain(lrkit.constant(total=10), lrkit.ramp(1e-4, 0, 10)),
]


def create_optimizer(peaks=PEAKS):
    return create_sgd(*({"lr": peak} for peak in peaks))


def approximate_rows(schedule, steps, peaks=PEAKS):
    """Return the rows in which each group follows `schedule` with its entry of `peaks`."""
    group_schedules = [schedule.fill_peak(peak) for peak in peaks]
    return [
        approx([group_schedule(step) for group_schedule in group_schedules], rel=1e-12, abs=0)
        for step in steps
    ]


@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
def test_each_group_follows_the_schedule_with_its_initial_lr_as_peak(schedule):
    scheduler = Scheduler(create_optimizer(), schedule)
    assert measure_group_lrs(scheduler, 20) == approximate_rows(schedule, range(20))


@given(st.lists(st.floats(1e-8, 10), min_size=1, max_size=4))
@settings(max_examples=25)
def test_each_group_reaches_exactly_its_initial_lr(peaks):
    scheduler = Scheduler(create_optimizer(peaks), "cosine(warmup=2, total=20)")
    assert measure_group_lrs(scheduler, 3)[2] == peaks
    assert scheduler.base_lrs == peaks


def test_absolute_floor_is_shared_as_in_pytorch():
    expected_rows = measure_group_lrs(CosineAnnealingLR(create_optimizer(), 10, 1e-5), 10)
    scheduler = Scheduler(create_optimizer(), "cosine(floor=1e-5)", steps=10)
    assert measure_group_lrs(scheduler, 10) == [approx(row, rel=1e-12) for row in expected_rows]


def test_group_below_an_absolute_floor_raises_and_leaves_the_optimizer_unchanged():
    optimizer = create_optimizer()
    original_state = optimizer.state_dict()
    with pytest.raises(ScheduleError, match=r"lr=0\.0003.*floor"):
        Scheduler(optimizer, "cosine(floor=1e-3)", steps=10)
    assert optimizer.state_dict() == original_state


def test_group_at_zero_stays_at_zero():
    scheduler = Scheduler(create_optimizer([0.0, 0.5]), "linear(floor=0.1, total=4)")
    assert measure_group_lrs(scheduler, 4) == [approx([0, lr]) for lr in (0.5, 0.4, 0.3, 0.2)]
    assert scheduler.base_lrs == [0, 0.5]


def test_all_groups_at_zero_raise():
    with pytest.raises(ScheduleError, match=r"no peak.*lr is 0"):
        Scheduler(create_sgd(lr=0.0), LINEAR)


def test_lr_scale_multiplies_the_per_group_schedule():
    optimizer = create_sgd({}, {"lr_scale": 0.1}, {"lr": 0.2, "lr_scale": 3}, lr=0.5)
    scheduler = Scheduler(optimizer, "linear(floor=0.1, total=2)")
    assert measure_group_lrs(scheduler, 2) == [approx([0.5, 0.05, 0.6]), approx([0.3, 0.03, 0.45])]


def test_lr_that_already_includes_lr_scale_raises():
    with pytest.raises(ScheduleError, match=r"lr_scale=0\.1.*twice"):
        Scheduler(create_sgd({"lr": 0.5}, {"lr": 0.05, "lr_scale": 0.1}), LINEAR)


def test_negative_lr_scale_raises():
    with pytest.raises(ScheduleError, match="lr_scale"):
        Scheduler(create_sgd({"lr_scale": -1}), LINEAR)


@pytest.mark.parametrize("is_tensor", [False, True])
@pytest.mark.parametrize(
    ("group_options", "expected_peak"), [({}, 0.5), ({"lr": 0.7}, 0.7), ({"lr_scale": 3}, 1.5)]
)
@pytest.mark.parametrize("is_added_before_scheduler_step", [False, True])
def test_added_group_has_a_separate_peak(
    group_options, expected_peak, is_tensor, is_added_before_scheduler_step
):
    optimizer = create_sgd(lr=torch.tensor(0.5, dtype=torch.float64) if is_tensor else 0.5)
    scheduler = Scheduler(optimizer, LINEAR)
    measure_lrs(scheduler, 3)
    measure_step(optimizer)
    if not is_added_before_scheduler_step:
        scheduler.step()
    optimizer.add_param_group(create_group(**group_options))
    if is_added_before_scheduler_step:
        scheduler.step()
    expected_rows = approximate_rows(LINEAR, [4, 5], [0.5, expected_peak])
    assert measure_group_lrs(scheduler, 2) == expected_rows


def test_added_group_that_copies_an_lr_of_zero_raises():
    optimizer = create_sgd()
    scheduler = Scheduler(optimizer, "constant(warmup=4)")
    optimizer.add_param_group(create_group(lr=optimizer.param_groups[0]["lr"]))
    with pytest.raises(ScheduleError, match="initial_lr"):
        measure_lrs(scheduler, 1)


@pytest.mark.filterwarnings("error::lrkit.ScheduleWarning")
@pytest.mark.parametrize("is_tensor", [False, True])
@pytest.mark.parametrize("order", RESUME_ORDERS, ids=",".join)
@pytest.mark.parametrize("schedule", SCHEDULES[1:3], ids=["relative-floor", "absolute-floor"])
def test_resume_with_modifications_works_in_any_order(schedule, order, is_tensor):
    def create_peaks():
        return [torch.tensor(peak, dtype=torch.float64) if is_tensor else peak for peak in PEAKS]

    saved_scheduler = Scheduler(create_optimizer(create_peaks()), schedule)
    measure_lrs(saved_scheduler, 6)
    saved_scheduler.drop(0.5)
    measure_lrs(saved_scheduler, 2)
    saved_scheduler.cooldown(6)
    measure_lrs(saved_scheduler, 1)
    optimizer = create_optimizer(create_peaks())
    scheduler = resume_scheduler(
        saved_scheduler, [optimizer], lambda: Scheduler(optimizer, schedule), order
    )
    expected_rows = approximate_rows(schedule.drop(6, 0.5).cooldown(8, 6), range(9, 14))
    assert measure_group_lrs(scheduler, 5) == expected_rows
    assert scheduler.is_cooled_down


def test_added_group_resumes_with_its_saved_peak():
    def add_group_with_scaled_lr(optimizer):
        optimizer.add_param_group(create_group(lr=optimizer.param_groups[0]["lr"] / 10))

    saved_scheduler = Scheduler(create_sgd(), LINEAR, last_epoch=4)
    add_group_with_scaled_lr(saved_scheduler.optimizer)
    measure_lrs(saved_scheduler, 1)
    scheduler = Scheduler(create_sgd(), LINEAR)
    add_group_with_scaled_lr(scheduler.optimizer)
    scheduler.optimizer.load_state_dict(copy_state(saved_scheduler.optimizer))
    scheduler.load_state_dict(copy_state(saved_scheduler))
    assert measure_step(scheduler.optimizer) == approx([0.4, 0.02])


def test_changed_lr_takes_precedence_if_the_scheduler_is_built_first():
    saved_scheduler = Scheduler(create_sgd(lr=0.1), LINEAR, last_epoch=4)
    scheduler = Scheduler(create_sgd(lr=0.4), LINEAR)
    scheduler.optimizer.load_state_dict(copy_state(saved_scheduler.optimizer))
    with pytest.warns(ScheduleWarning, match=r"linear\(0.1,.*linear\(0.4,"):
        scheduler.load_state_dict(copy_state(saved_scheduler))
    assert measure_lrs(scheduler, 1) == approx([0.2])


@pytest.mark.filterwarnings("error::lrkit.ScheduleWarning")
@pytest.mark.parametrize("order", RESUME_ORDERS, ids=",".join)
def test_checkpoint_of_the_same_schedule_with_a_peak_resumes(order):
    saved_scheduler = Scheduler(create_optimizer(), LINEAR.fill_peak(PEAKS[0]), last_epoch=5)
    optimizer = create_optimizer()
    scheduler = resume_scheduler(
        saved_scheduler, [optimizer], lambda: Scheduler(optimizer, LINEAR), order
    )
    assert measure_group_lrs(scheduler, 2) == approximate_rows(LINEAR, [6, 7])


@pytest.mark.parametrize("first_peak", [None, PEAKS[0]])
@pytest.mark.parametrize("second_peak", [None, PEAKS[0]])
def test_second_scheduler_starts_from_the_original_lrs(first_peak, second_peak):
    first_scheduler = Scheduler(create_optimizer(), LINEAR.replace(peak=first_peak))
    measure_lrs(first_scheduler, 10)
    scheduler = Scheduler(first_scheduler.optimizer, LINEAR.replace(peak=second_peak))
    assert measure_group_lrs(scheduler, 2) == approximate_rows(LINEAR, [0, 1])


def test_second_scheduler_reads_the_original_value_of_a_shared_tensor():
    lr = torch.tensor(0.5)
    first_scheduler = Scheduler(create_sgd({}, {}, lr=lr), LINEAR)
    measure_lrs(first_scheduler, 10)
    scheduler = Scheduler(first_scheduler.optimizer, LINEAR)
    scheduler.optimizer.add_param_group(create_group())
    assert measure_step(scheduler.optimizer) == [0.5, 0.5, 0.5]
    assert scheduler.optimizer.param_groups[0]["lr"] is lr


def test_plateau_drops_every_group():
    plateau = Plateau(factor=0.5, patience=0)
    scheduler = Scheduler(create_optimizer(), "constant()", plateau=plateau)
    assert [scheduler.observe(1.0), scheduler.observe(1.0)] == [False, True]
    assert measure_step(scheduler.optimizer) == approx([0.01, 1.5e-4])


def test_schedule_attribute_has_the_first_groups_peak():
    scheduler = Scheduler(create_optimizer(), "sgdr(period=4)", steps=8)
    assert scheduler.schedule == lrkit.sgdr(PEAKS[0], period=4, total=8)
    assert measure_lrs(scheduler, 8) == [scheduler.schedule(step) for step in range(8)]


def test_snapshots_accept_the_scheduler(tmp_path):
    model = torch.nn.Linear(1, 1)
    scheduler = Scheduler(torch.optim.SGD(model.parameters()), "sgdr(period=4)", steps=8)
    snapshots = Snapshots(tmp_path, scheduler)
    for step in range(1, 9):
        snapshots.update(model, step)
    assert snapshots.steps == [4, 8]


def test_schedule_may_be_an_omegaconf_mapping():
    config = OmegaConf.create("{name: wsd, warmup: 10%, decay: 40%}")
    scheduler = Scheduler(create_optimizer(), config, steps=20)
    assert measure_group_lrs(scheduler, 20) == approximate_rows(SCHEDULES[0], range(20))


def test_peak_of_earlier_schedule_that_differs_from_lr_is_ambiguous():
    optimizer = create_sgd(lr=1.0)
    measure_lrs(Scheduler(optimizer, lrkit.constant(0.01, total=10)), 10)
    with pytest.raises(ScheduleError, match=r"lr=1, and 0\.01"):
        Scheduler(optimizer, LINEAR)


@pytest.mark.parametrize("order", RESUME_ORDERS, ids=",".join)
def test_changed_default_lr_takes_precedence_in_every_resume_order(order):
    saved_scheduler = Scheduler(create_sgd(lr=0.1), LINEAR, last_epoch=4)
    optimizer = create_sgd(lr=0.4)
    with pytest.warns(ScheduleWarning, match=r"0\.1.*0\.4"):
        scheduler = resume_scheduler(
            saved_scheduler, [optimizer], lambda: Scheduler(optimizer, LINEAR), order
        )
    assert measure_lrs(scheduler, 1) == approx([0.2])


def test_changed_lr_of_second_group_warns_on_load():
    saved_scheduler = Scheduler(create_optimizer([0.02, 0.001]), LINEAR)
    scheduler = Scheduler(create_optimizer([0.02, 0.002]), LINEAR)
    with pytest.warns(ScheduleWarning, match=r"lr=0\.001.*lr=0\.002"):
        scheduler.optimizer.load_state_dict(copy_state(saved_scheduler.optimizer))
    assert measure_step(scheduler.optimizer) == approx([0.02, 0.002])
