"""Resuming from an optimizer's state without the matching state of the scheduler."""

import pytest
import torch
import torch.distributed.checkpoint as distributed_checkpoint
from pytest import approx
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch_loop import copy_state, create_group, create_sgd, measure_lrs, measure_step, run_backward

import lrkit
from lrkit import ScheduleError
from lrkit.torch import Scheduler

pytestmark = pytest.mark.filterwarnings("error::lrkit.ScheduleWarning", "ignore:short-warmup")

COSINE = lrkit.cosine(0.1, total=100)
STATE_KEY = "lrkit_lr_scheduler"

in_either_order = pytest.mark.parametrize("is_loaded_first", [False, True], ids=["build", "load"])


def create_adam():
    """Return an Adam whose step, for a gradient of 1, is the learning rate."""
    return torch.optim.Adam([create_group()], lr=0.1, eps=0.0)


def create_momentum_sgd():
    return create_sgd(lr=0.1, momentum=1e-30)


def train_scheduler(step_count, schedule=COSINE, create_optimizer=create_sgd):
    scheduler = Scheduler(create_optimizer(), schedule)
    measure_lrs(scheduler, step_count)
    return scheduler


def save_optimizer(scheduler):
    return copy_state(scheduler.optimizer)


def load_optimizer(state, is_loaded_first, schedule=COSINE, create_optimizer=create_sgd, **options):
    optimizer = create_optimizer()
    if is_loaded_first:
        optimizer.load_state_dict(state)
    scheduler = Scheduler(optimizer, schedule, **options)
    if not is_loaded_first:
        optimizer.load_state_dict(state)
    return scheduler


def approximate_lrs(first_step, schedule=COSINE):
    return approx(schedule(range(first_step, first_step + 5)), rel=1e-6)


@in_either_order
@pytest.mark.parametrize("schedule", [COSINE, COSINE.replace(peak=None)], ids=str)
@pytest.mark.parametrize("catch_up_count", [0, 1, 9, 90, 92])
def test_optimizer_state_alone_resumes(schedule, catch_up_count, is_loaded_first):
    state = save_optimizer(train_scheduler(90, schedule, create_adam))
    scheduler = load_optimizer(state, is_loaded_first, schedule, create_adam)
    for _ in range(catch_up_count):
        scheduler.step()
    assert scheduler.last_epoch == max(90, catch_up_count)
    assert measure_lrs(scheduler, 5) == approximate_lrs(90)
    assert STATE_KEY not in scheduler.optimizer.param_groups[0]


@in_either_order
def test_optimizer_state_has_the_modifications_and_an_uncounted_step(is_loaded_first):
    saved_scheduler = train_scheduler(20)
    saved_scheduler.drop(0.5)
    measure_step(saved_scheduler.optimizer)
    scheduler = load_optimizer(save_optimizer(saved_scheduler), is_loaded_first)
    assert measure_lrs(scheduler, 5) == approximate_lrs(21, COSINE * 0.5)


@in_either_order
def test_cooldown_branches_from_an_optimizer_state_and_stops_the_loop(is_loaded_first):
    state = save_optimizer(train_scheduler(20, "constant(1.0)"))
    scheduler = load_optimizer(state, is_loaded_first, "constant(1.0)", cooldown=4)
    assert measure_lrs(scheduler, 4) == [1, 0.75, 0.5, 0.25]
    with pytest.raises(ScheduleError, match="is_cooled_down"):
        measure_step(scheduler.optimizer)


def test_repeated_call_after_a_skipped_first_step_keeps_the_saved_position():
    def create_fused_sgd():
        return create_sgd(fused=True)

    state = save_optimizer(train_scheduler(20, COSINE, create_fused_sgd))
    scheduler = load_optimizer(state, is_loaded_first=False, create_optimizer=create_fused_sgd)
    scaler = torch.amp.GradScaler("cpu")
    run_backward(scheduler.optimizer, torch.inf, scaler)
    scaler.step(scheduler.optimizer)
    for _ in range(2):
        scheduler.step()
    assert measure_lrs(scheduler, 5) == approximate_lrs(20)


def test_cooldown_without_a_checkpoint_raises_before_the_first_step():
    with pytest.raises(ScheduleError, match=r"`cooldown=4`.*starts at step 0"):
        measure_lrs(Scheduler(create_sgd(), COSINE, cooldown=4), 1)


@in_either_order
@pytest.mark.parametrize(
    ("step_count", "schedule", "message"),
    [(100, COSINE, "has ended"), (30, COSINE.replace(total=50), "step 30 of cosine")],
)
def test_new_phase_on_a_saved_optimizer_needs_seek(step_count, schedule, message, is_loaded_first):
    saved_scheduler = train_scheduler(10)
    saved_scheduler.drop(0.5)
    measure_lrs(saved_scheduler, step_count - 10)
    scheduler = load_optimizer(save_optimizer(saved_scheduler), is_loaded_first, schedule)
    with pytest.raises(ScheduleError, match=rf"{message}.*seek\(0\)"):
        measure_step(scheduler.optimizer)
    scheduler.seek(0)
    assert measure_lrs(scheduler, 5) == approximate_lrs(0, schedule)


@in_either_order
def test_states_from_different_steps_raise(is_loaded_first):
    scheduler = load_optimizer(save_optimizer(train_scheduler(30)), is_loaded_first)
    scheduler.load_state_dict(copy_state(train_scheduler(20)))
    with pytest.raises(ScheduleError, match=r"at step 20.*from step 30"):
        measure_step(scheduler.optimizer)


def test_checkpoint_of_a_loop_without_calls_raises():
    saved_scheduler = Scheduler(create_sgd(), COSINE)
    for _ in range(9):
        measure_step(saved_scheduler.optimizer)
    scheduler = load_optimizer(save_optimizer(saved_scheduler), is_loaded_first=False)
    with pytest.raises(ScheduleError, match="checkpoint is from a loop"):
        measure_step(scheduler.optimizer)


def test_optimizers_from_different_steps_raise():
    scheduler = Scheduler([create_sgd(), create_sgd()], COSINE)
    for optimizer, step_count in zip(scheduler.optimizers, (10, 20), strict=True):
        optimizer.load_state_dict(save_optimizer(train_scheduler(step_count)))
    with pytest.raises(ScheduleError, match=r"at step 20.*from step 10"):
        measure_step(scheduler.optimizer)


@pytest.mark.parametrize(("loads_scheduler", "expected_step"), [(False, 30), (True, 10)])
def test_rollback_moves_the_schedule_only_with_its_own_state(loads_scheduler, expected_step):
    scheduler = train_scheduler(10)
    states = [save_optimizer(scheduler), copy_state(scheduler)]
    measure_lrs(scheduler, 20)
    scheduler.optimizer.load_state_dict(states[0])
    if loads_scheduler:
        scheduler.load_state_dict(states[1])
    assert measure_lrs(scheduler, 5) == approximate_lrs(expected_step)


def save_without_position(create_optimizer, is_builtin, schedule=COSINE):
    """Return the state after 40 steps, as PyTorch's scheduler or lrkit's format 1 leave it."""
    if is_builtin:
        scheduler = CosineAnnealingLR(create_optimizer(), 100)
        measure_lrs(scheduler, 40)
    else:
        scheduler = train_scheduler(40, schedule, create_optimizer)
    state = save_optimizer(scheduler)
    state["param_groups"][0].pop(STATE_KEY, None)
    return state


@in_either_order
@pytest.mark.parametrize("is_builtin", [False, True])
def test_step_count_and_lr_that_agree_give_the_position(is_builtin, is_loaded_first):
    state = save_without_position(create_adam, is_builtin)
    scheduler = load_optimizer(state, is_loaded_first, create_optimizer=create_adam)
    assert measure_lrs(scheduler, 5) == approximate_lrs(40)


@in_either_order
@pytest.mark.parametrize(
    ("create_optimizer", "is_builtin", "schedule"),
    [
        (create_sgd, False, COSINE),
        (create_momentum_sgd, True, COSINE),
        (create_momentum_sgd, False, lrkit.multistep(0.1, factor=0.1, at=[42])),
        (create_adam, False, lrkit.multistep(0.1, factor=0.1, at=[42])),
    ],
)
def test_unknown_position_raises(create_optimizer, is_builtin, schedule, is_loaded_first):
    state = save_without_position(create_optimizer, is_builtin, schedule)
    scheduler = load_optimizer(state, is_loaded_first, schedule, create_optimizer)
    with pytest.raises(ScheduleError, match="from the middle of a run"):
        measure_step(scheduler.optimizer)
    for _ in range(40):
        scheduler.step()
    assert measure_lrs(scheduler, 5) == approximate_lrs(40, schedule)


def test_position_is_stale_after_training_under_another_scheduler():
    optimizer = create_sgd()
    optimizer.load_state_dict(save_optimizer(train_scheduler(10)))
    measure_lrs(CosineAnnealingLR(optimizer, 100), 20)
    scheduler = load_optimizer(copy_state(optimizer), is_loaded_first=False)
    with pytest.raises(ScheduleError, match="from the middle of a run"):
        measure_step(scheduler.optimizer)


def test_schedule_may_follow_training_in_the_same_process():
    optimizer = create_adam()
    for _ in range(7):
        measure_step(optimizer)
    scheduler = Scheduler(optimizer, COSINE)
    optimizer.load_state_dict(optimizer.state_dict())  # as in `Accelerator.prepare`
    assert measure_lrs(scheduler, 5) == approximate_lrs(0)
    assert measure_lrs(Scheduler(optimizer, COSINE), 5) == approximate_lrs(0)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("optimizer_class", [torch.optim.SGD, torch.optim.Adam])
def test_distributed_checkpoint_saves_and_resumes(optimizer_class, tmp_path):
    schedule = COSINE.replace(warmup=5)

    def create_components():
        model = torch.nn.Linear(1, 1, bias=False)
        scheduler = Scheduler(optimizer_class(model.parameters()), schedule)
        return model, scheduler

    def collect_state(model, scheduler):
        model.zero_grad()
        optimizer_state = get_optimizer_state_dict(model, scheduler.optimizer)
        return {"optimizer": optimizer_state, "scheduler": scheduler.state_dict()}

    model, scheduler = create_components()
    for _ in range(2):
        collect_state(model, scheduler)  # this steps an optimizer that has no state
        measure_lrs(scheduler, 10)
    distributed_checkpoint.save(collect_state(model, scheduler), checkpoint_id=tmp_path)

    model, scheduler = create_components()
    state = collect_state(model, scheduler)
    distributed_checkpoint.load(state, checkpoint_id=tmp_path)
    set_optimizer_state_dict(model, scheduler.optimizer, state["optimizer"])
    scheduler.load_state_dict(state["scheduler"])
    measure_lrs(scheduler, 5)
    assert scheduler.optimizer.param_groups[0]["lr"] == schedule(25)
