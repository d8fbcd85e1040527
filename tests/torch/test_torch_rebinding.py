"""Resuming with another run length, and branching a cooldown from a checkpoint."""

import pytest
from pytest import approx
from torch_loop import copy_state, create_sgd, measure_lrs

import lrkit
from lrkit import ScheduleError, ScheduleWarning
from lrkit.torch import Scheduler

pytestmark = pytest.mark.filterwarnings("error::lrkit.ScheduleWarning")

WSD = lrkit.wsd(3e-3, warmup=10, decay="20%")
COOLDOWN_LRS = [3e-3, 2.4e-3, 1.8e-3, 1.2e-3, 6e-4]


def train_and_save(schedule, step_count, **options):
    scheduler = Scheduler(create_sgd(lr=3e-3), schedule, **options)
    measure_lrs(scheduler, step_count)
    return copy_state(scheduler)


def resume_from_state(state, schedule, **options):
    scheduler = Scheduler(create_sgd(lr=3e-3), schedule, **options)
    scheduler.load_state_dict(state)
    return scheduler


def train_until_cooled_down(scheduler):
    applied_lrs = []
    while not scheduler.is_cooled_down:
        applied_lrs += measure_lrs(scheduler, 1)
    return applied_lrs


@pytest.mark.parametrize("steps", [55, 100, 400])
@pytest.mark.parametrize("peak", [3e-3, None])
@pytest.mark.parametrize("is_argument", [True, False], ids=["argument", "in-schedule"])
def test_branch_decays_from_the_saved_lr_and_resumes_from_itself(steps, peak, is_argument):
    schedule = WSD.replace(peak=peak)
    state = train_and_save(schedule, 50, steps=100)
    options = {"steps": steps}
    if is_argument:
        options["cooldown"] = 5
    else:
        schedule = schedule.cooldown(50, 5)
    branch = resume_from_state(state, schedule, **options)
    applied_lrs = measure_lrs(branch, 2)
    branch = resume_from_state(copy_state(branch), schedule, **options)
    assert applied_lrs + train_until_cooled_down(branch) == approx(COOLDOWN_LRS)
    assert branch.last_epoch == 55


def test_later_cooldown_keeps_the_saved_percentages():
    state = train_and_save(WSD, 40, steps=100)
    for _ in range(2):
        branch = resume_from_state(state, WSD.cooldown(50, 5), steps=55)
        measure_lrs(branch, 1)
        state = copy_state(branch)
    assert train_until_cooled_down(branch) == approx([3e-3] * 8 + COOLDOWN_LRS)


def test_cooldown_length_refers_to_the_saved_run():
    state = train_and_save("cosine(3e-3)", 50, steps=100)
    branch = resume_from_state(
        state, "cosine(3e-3)", steps=60, cooldown="10%", cooldown_shape="sqrt"
    )
    assert branch.schedule == lrkit.cosine(3e-3, total=100).cooldown(50, 10, "sqrt")


def test_other_cooldown_within_a_cooldown_raises():
    branch = resume_from_state(train_and_save(WSD, 50, steps=100), WSD, steps=100, cooldown=5)
    with pytest.raises(ScheduleError, match=r"cooldown of 5 from step 50.*`cooldown=9`"):
        resume_from_state(copy_state(branch), WSD, steps=100, cooldown=9)


@pytest.mark.parametrize("warmup", [10, "10%", "1ep"])
def test_longer_run_keeps_its_warmup_across_resumes(warmup):
    schedule = WSD.replace(warmup=warmup)
    state = train_and_save(schedule, 50, steps=100, steps_per_epoch=10)
    for steps in (200, 200, 300):
        scheduler = resume_from_state(state, schedule, steps=steps, steps_per_epoch=20)
        assert scheduler.schedule == WSD.bind(steps=steps)
        measure_lrs(scheduler, 1)
        state = copy_state(scheduler)


def test_lengths_in_epochs_are_kept_if_the_total_is_unchanged():
    schedule = lrkit.step_decay(1.0, factor=0.5, every="2ep")
    state = train_and_save(schedule, 25, steps=60, steps_per_epoch=10)
    scheduler = resume_from_state(state, schedule, steps=60, steps_per_epoch=5)
    assert scheduler.schedule == schedule.bind(steps=60, steps_per_epoch=10)


@pytest.mark.parametrize(
    ("schedule_text", "run_length"),
    [
        (str(WSD), {"steps": 55, "steps_per_epoch": 10}),
        ("cosine(3e-3)", {"steps": 200}),
        ("cosine(3e-3)", {"epochs": 20, "steps_per_epoch": 10}),
        ("cosine(3e-3)", {"epochs": 10, "steps_per_epoch": 20}),
        ('sgdr(3e-3, period="2ep")', {"epochs": 10, "steps_per_epoch": 7}),
        ('multistep(3e-3, factor=0.1, at=["30%"])', {"epochs": 20, "steps_per_epoch": 10}),
    ],
)
def test_run_length_that_changes_the_completed_steps_raises(schedule_text, run_length):
    state = train_and_save(schedule_text, 50, epochs=10, steps_per_epoch=10)
    with pytest.raises(ScheduleError, match=r"completed 50 steps.*`cooldown`.*`total`"):
        resume_from_state(state, schedule_text, **run_length)


@pytest.mark.parametrize(
    ("schedule", "steps"),
    [
        (lrkit.cosine(3e-3).bind(steps=200), 200),
        (lrkit.cosine(3e-3, total=200), 200),
        (lrkit.cosine(3e-3).drop(20, 0.5), 100),
    ],
    ids=str,
)
def test_schedule_that_the_code_changes_applies_with_a_warning(schedule, steps):
    state = train_and_save("cosine(3e-3)", 50, steps=100)
    with pytest.warns(ScheduleWarning, match="was saved with"):
        scheduler = resume_from_state(state, schedule, steps=steps)
    assert scheduler.schedule == schedule.bind(steps=steps)
