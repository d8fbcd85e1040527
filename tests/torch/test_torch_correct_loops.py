"""Correct loops of unusual shape raise nothing, warn nothing and get the schedule's values."""

import pytest
import torch
from pytest import approx
from torch.optim.swa_utils import SWALR
from torch_loop import (
    consume_weight_change,
    copy_state,
    create_group,
    create_sgd,
    measure_lrs,
    measure_step,
    run_backward,
)

import lrkit
from lrkit import ScheduleError
from lrkit.torch import Scheduler

pytestmark = pytest.mark.filterwarnings("error::lrkit.ScheduleWarning")

STEP_COUNT = 30
SCHEDULE = lrkit.linear(0.5, total=200)
EXPECTED_LRS = approx(SCHEDULE(range(STEP_COUNT)), rel=1e-12)


class Sam(torch.optim.Optimizer):
    """The structure of the common SAM implementation, whose own `step` is never called."""

    def __init__(self):
        super().__init__([create_group()], {"lr": 1.0})
        self.base_optimizer = torch.optim.SGD(self.param_groups)
        self.param_groups = self.base_optimizer.param_groups

    def second_step(self):
        self.base_optimizer.step()


class PlainWrapper:
    """A wrapper like Lookahead that is not an `Optimizer`."""

    def __init__(self):
        self.inner = create_sgd()
        self.param_groups = self.inner.param_groups
        self.state_dict = self.inner.state_dict
        self.load_state_dict = self.inner.load_state_dict

    def step(self):
        self.inner.step()


class ExtendedSgd(torch.optim.SGD):
    def __init__(self):
        create_sgd()  # makes `SGD.step` run the hooks as well
        super().__init__([create_group()])

    def step(self):
        super().step()


WRAPPERS = {
    "sam": (Sam, "second_step"),
    "plain": (PlainWrapper, "step"),
    "subclass": (ExtendedSgd, "step"),
}


@pytest.mark.parametrize("wrapper_name", WRAPPERS)
def test_wrapper_is_scheduled_checked_and_resumed(wrapper_name):
    wrapper_class, method_name = WRAPPERS[wrapper_name]
    applied_lrs = []
    state = None
    for _ in range(2):
        optimizer = wrapper_class()
        scheduler = Scheduler(optimizer, SCHEDULE, steps_per_epoch=2)
        if state:
            optimizer.load_state_dict(state)
        for _ in range(STEP_COUNT // 2):
            applied_lrs += measure_step(optimizer, getattr(optimizer, method_name))
            scheduler.step()
        state = copy_state(optimizer)
    assert applied_lrs == EXPECTED_LRS

    scheduler.seek(0)
    with pytest.raises(ScheduleError, match=r"without a call of scheduler\.step"):
        for _ in range(100):
            measure_step(optimizer, getattr(optimizer, method_name))


def test_schedule_free_wrapper_is_scheduled():
    schedulefree = pytest.importorskip("schedulefree")
    optimizer = schedulefree.ScheduleFreeWrapper(create_sgd())
    scheduler = Scheduler(optimizer, SCHEDULE.replace(peak=None) * 0.5)
    optimizer.train()
    for _ in range(STEP_COUNT):
        optimizer.zero_grad()
        run_backward(optimizer)
        optimizer.step()
        scheduler.step()
    (state,) = optimizer.state.values()
    assert -state["z"].item() == approx(SCHEDULE(range(STEP_COUNT)).sum())


def test_two_optimizer_steps_per_update_share_a_value():
    scheduler = Scheduler(create_sgd(), SCHEDULE, steps_per_epoch=10)
    applied_lrs = []
    for _ in range(STEP_COUNT):
        first_lrs = measure_step(scheduler.optimizer)
        assert measure_lrs(scheduler, 1) == first_lrs
        applied_lrs += first_lrs
    assert applied_lrs == EXPECTED_LRS


def test_lbfgs_closure_is_one_step():
    weight = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight], max_iter=4)
    scheduler = Scheduler(optimizer, SCHEDULE)

    def compute_loss():
        optimizer.zero_grad()
        loss = weight.pow(4).sum()
        loss.backward()
        return loss

    for _ in range(6):
        optimizer.step(compute_loss)
        scheduler.step()
    assert optimizer.param_groups[0]["lr"] == SCHEDULE(6)


@pytest.mark.parametrize("is_generator_first", [False, True])
@pytest.mark.parametrize("first_critic_count", [1, 5])
@pytest.mark.parametrize("arrangement", ["per-critic-step", "per-iteration", "list"])
def test_gan_with_five_critic_steps(arrangement, first_critic_count, is_generator_first):
    critic = create_sgd()
    generator = create_sgd()
    if arrangement == "list":
        schedulers = [Scheduler([critic, generator], SCHEDULE)]
    else:
        schedulers = [
            Scheduler(optimizer, SCHEDULE, steps_per_epoch=5) for optimizer in (critic, generator)
        ]
    critic_lrs = []
    critic_steps = []
    generator_lrs = []
    for iteration in range(STEP_COUNT):
        if is_generator_first:
            generator_lrs += measure_step(generator)
        for _ in range(5 if iteration else first_critic_count):
            critic_steps.append(len(critic_lrs) if arrangement == "per-critic-step" else iteration)
            critic_lrs += measure_step(critic)
            if arrangement == "per-critic-step":
                schedulers[0].step()
        if not is_generator_first:
            generator_lrs += measure_step(generator)
        for scheduler in schedulers[arrangement == "per-critic-step" :]:
            scheduler.step()
    assert generator_lrs == EXPECTED_LRS
    assert critic_lrs == approx(SCHEDULE(critic_steps), rel=1e-12)


@pytest.mark.parametrize("interval", [2, 5])
@pytest.mark.parametrize("first_iteration", [0, 1])
def test_schedule_of_a_rarely_stepped_generator_counts_iterations(interval, first_iteration):
    critic_scheduler = Scheduler(create_sgd(), SCHEDULE)
    generator_scheduler = Scheduler(create_sgd(), SCHEDULE)
    generator_iterations = range(first_iteration, STEP_COUNT * interval, interval)
    generator_lrs = []
    for iteration in range(STEP_COUNT * interval):
        measure_step(critic_scheduler.optimizer)
        if iteration in generator_iterations:
            generator_lrs += measure_step(generator_scheduler.optimizer)
        critic_scheduler.step()
        generator_scheduler.step()
    assert generator_lrs == approx(SCHEDULE(generator_iterations), rel=1e-12)


def test_gan_that_steps_its_schedulers_per_epoch_raises():
    schedulers = [Scheduler(create_sgd(), SCHEDULE) for _ in range(2)]
    with pytest.raises(ScheduleError, match="made 6 steps for one call"):
        for _ in range(2):
            for scheduler in schedulers * 6:
                measure_step(scheduler.optimizer)
            for scheduler in schedulers:
                scheduler.step()


@pytest.mark.parametrize("is_optimizer_shared", [False, True])
def test_optimizer_steps_during_the_backward_pass(is_optimizer_shared):
    weights = [create_group()["params"][0] for _ in range(7)]
    groups = [weights] if is_optimizer_shared else [[weight] for weight in weights]
    optimizers = [torch.optim.SGD(group) for group in groups]
    for optimizer, group in zip(optimizers, groups, strict=True):
        for weight in group:
            weight.register_post_accumulate_grad_hook(
                lambda _, optimizer=optimizer: optimizer.step() or optimizer.zero_grad()
            )
    scheduler = Scheduler(optimizers, SCHEDULE)
    applied_lrs = []
    for _ in range(STEP_COUNT):
        sum(weights).backward()
        scheduler.step()
        applied_lrs.append(consume_weight_change(optimizers[0]))
    assert applied_lrs == EXPECTED_LRS


def test_calls_alone_list_the_values():
    scheduler = Scheduler(create_sgd(), SCHEDULE, scaler=torch.amp.GradScaler("cpu"))
    lrs = []
    for _ in range(200):
        lrs += scheduler.get_last_lr()
        scheduler.step()
    assert lrs == approx(SCHEDULE(range(200)), rel=1e-12)


@pytest.mark.parametrize("step_count", [3, 150])
@pytest.mark.parametrize("preamble", ["none", "backward", "dummy-step", "real-step"])
def test_calls_catch_up_with_a_checkpoint(preamble, step_count):
    optimizer = create_sgd()
    scheduler = Scheduler(optimizer, SCHEDULE)
    if preamble in ("backward", "real-step"):
        run_backward(optimizer)
    if preamble.endswith("step"):
        optimizer.step()
    for _ in range(step_count):
        scheduler.step()
    run_backward(optimizer)
    scheduler.step()  # the loop skips its first step
    assert measure_lrs(scheduler, 9) == approx(SCHEDULE(range(step_count, step_count + 9)))


@pytest.mark.parametrize("step_count", [1, 2, 150])
@pytest.mark.parametrize("has_dummy_steps", [False, True])
def test_catch_up_does_not_add_to_the_position_of_a_loaded_optimizer(has_dummy_steps, step_count):
    saved_scheduler = Scheduler(create_sgd(), SCHEDULE)
    measure_lrs(saved_scheduler, step_count)
    scheduler = Scheduler(create_sgd(), SCHEDULE)
    scheduler.optimizer.load_state_dict(copy_state(saved_scheduler.optimizer))
    for _ in range(step_count):
        if has_dummy_steps:
            scheduler.optimizer.step()
        scheduler.step()
    assert measure_lrs(scheduler, 9) == approx(SCHEDULE(range(step_count, step_count + 9)))


def test_step_that_is_retried_after_an_error_counts_once():
    def run_out_of_memory():
        raise torch.OutOfMemoryError

    scheduler = Scheduler(create_sgd(), SCHEDULE)
    applied_lrs = []
    for step in range(STEP_COUNT):
        if step in (1, 9):
            with pytest.raises(torch.OutOfMemoryError):
                scheduler.optimizer.step(run_out_of_memory)
        applied_lrs += measure_lrs(scheduler, 1)
    assert applied_lrs == EXPECTED_LRS


def test_assigned_last_epoch_applies_to_the_next_step():
    scheduler = Scheduler(create_sgd(), SCHEDULE)
    scheduler.last_epoch = 70
    assert measure_lrs(scheduler, 3) == approx(SCHEDULE([70, 71, 72]))


def test_dummy_step_without_gradients_is_not_counted():
    scheduler = Scheduler(create_sgd(), SCHEDULE)
    scheduler.optimizer.step()
    assert measure_lrs(scheduler, STEP_COUNT) == EXPECTED_LRS


def test_warmup_steps_are_undone_by_loading_the_initial_state():
    scheduler = Scheduler(create_sgd(momentum=1e-30), SCHEDULE)
    initial_state = copy_state(scheduler.optimizer)
    for _ in range(10):
        measure_step(scheduler.optimizer)
    scheduler.optimizer.load_state_dict(initial_state)
    assert measure_lrs(scheduler, STEP_COUNT) == EXPECTED_LRS


def test_seek_may_replace_step():
    scheduler = Scheduler(create_sgd(), SCHEDULE)
    applied_lrs = []
    for step in range(STEP_COUNT):
        scheduler.seek(step)
        applied_lrs += measure_step(scheduler.optimizer)
    assert applied_lrs == EXPECTED_LRS


def test_swalr_takes_over_when_the_calls_stop():
    scheduler = Scheduler(create_sgd(), SCHEDULE)
    swa_scheduler = SWALR(scheduler.optimizer, 0.05, anneal_epochs=1)
    measure_lrs(scheduler, 10)
    applied_lrs = []
    for _ in range(2):
        applied_lrs += [measure_step(scheduler.optimizer)[0] for _ in range(60)]
        swa_scheduler.step()
    assert applied_lrs == approx([SCHEDULE(10)] * 60 + [0.05] * 60)


def test_changed_lr_scale_applies_from_the_next_call():
    scheduler = Scheduler(create_sgd(), "constant(1.0)")
    applied_lrs = []
    for scale in (0.9, 0.8, 0.7, 0.6, 0.5):
        scheduler.optimizer.param_groups[0]["lr_scale"] = scale
        applied_lrs += measure_lrs(scheduler, 1)
    assert applied_lrs == [1, 0.9, 0.8, 0.7, 0.6]


class TraceableSgd(torch.optim.Optimizer):
    """An optimizer whose `step`, unlike those of PyTorch, has no graph break."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["params"][0].sub_(group["params"][0].grad * group["lr"])


@pytest.mark.parametrize("has_calls", [True, False])
def test_steps_inside_a_graph_are_counted(has_calls):
    torch.compiler.reset()
    optimizer = TraceableSgd([create_group()], {"lr": torch.tensor(1.0, dtype=torch.float64)})
    scheduler = Scheduler(optimizer, SCHEDULE)
    run_step = torch.compile(lambda: optimizer.step(), backend="eager", fullgraph=has_calls)
    if not has_calls:
        with pytest.raises(ScheduleError, match=r"without a call of scheduler\.step"):
            for _ in range(100):
                measure_step(optimizer, run_step)
        return
    applied_lrs = []
    with torch._dynamo.config.patch(error_on_recompile=True):
        for _ in range(STEP_COUNT):
            applied_lrs += measure_step(optimizer, run_step)
            scheduler.step()
    assert applied_lrs == EXPECTED_LRS
