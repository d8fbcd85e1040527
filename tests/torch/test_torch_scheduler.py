"""`Scheduler`: agreement with PyTorch, compilation, other keys, copies and modifications."""

import copy
import json
import pickle
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from torch._dynamo.testing import CompileCounter
from torch.optim import lr_scheduler
from torch_loop import create_group, create_sgd, measure_lrs, measure_step

import lrkit
from lrkit import ScheduleError, ScheduleWarning
from lrkit.torch import Plateau, Scheduler

pytestmark = pytest.mark.filterwarnings("ignore:(long-warmup|short-warmup|ends-mid|vanishing)")

SGDR = lrkit.sgdr(0.3, period=4, mult=2, warmup=2, floor=0.01)


def create_builtin_warmup_cosine(optimizer):
    warmup = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=5)
    decay = lr_scheduler.CosineAnnealingLR(optimizer, 55, 0.01)
    return lr_scheduler.SequentialLR(optimizer, [warmup, decay], [5])


def bind_arguments(scheduler_class, *args, **kwargs):
    return lambda optimizer: scheduler_class(optimizer, *args, **kwargs)


BUILTIN_EQUIVALENTS = {
    "cosine(0.3, floor=0.01)": bind_arguments(lr_scheduler.CosineAnnealingLR, 60, 0.01),
    "cosine(0.3, warmup=5, floor=0.01, warmup_from=0.03)": create_builtin_warmup_cosine,
    "linear(0.3, floor=0.03)": bind_arguments(lr_scheduler.LinearLR, 1, 0.1, 60),
    "polynomial(0.3, power=2.5)": bind_arguments(lr_scheduler.PolynomialLR, 60, 2.5),
    "step_decay(0.3, factor=0.5, every=7)": bind_arguments(lr_scheduler.StepLR, 7, 0.5),
    "multistep(0.3, factor=0.2, at=[10, 45])": bind_arguments(
        lr_scheduler.MultiStepLR, [10, 45], 0.2
    ),
    "exponential(0.3, factor=0.9, every=1)": bind_arguments(lr_scheduler.ExponentialLR, 0.9),
    "sgdr(0.3, period=4, mult=2)": bind_arguments(lr_scheduler.CosineAnnealingWarmRestarts, 4, 2),
    "cyclic(0.3, period=20, floor=0.1, height_decay=0.5)": bind_arguments(
        lr_scheduler.CyclicLR, 0.1, 0.3, 10, mode="triangular2", cycle_momentum=False
    ),
}


@pytest.mark.parametrize("schedule_text", BUILTIN_EQUIVALENTS)
def test_lrs_match_the_builtin_scheduler(schedule_text):
    expected_lrs = measure_lrs(BUILTIN_EQUIVALENTS[schedule_text](create_sgd(lr=0.3)), 60)
    scheduler = Scheduler(create_sgd(), schedule_text, steps=60)
    assert measure_lrs(scheduler, 60) == approx(expected_lrs, rel=1e-12)


@pytest.mark.parametrize("schedule_text", BUILTIN_EQUIVALENTS)
def test_resume_from_the_builtin_scheduler(schedule_text):
    builtin_scheduler = BUILTIN_EQUIVALENTS[schedule_text](create_sgd(lr=0.3))
    measure_lrs(builtin_scheduler, 23)
    optimizer = create_sgd()
    optimizer.load_state_dict(builtin_scheduler.optimizer.state_dict())
    scheduler = Scheduler(optimizer, schedule_text, steps=60)
    scheduler.load_state_dict(builtin_scheduler.state_dict())
    assert measure_lrs(scheduler, 37) == approx(measure_lrs(builtin_scheduler, 37), rel=1e-12)


@pytest.mark.parametrize("epoch_count", [1, 3])
def test_builtin_state_may_count_epochs(epoch_count):
    builtin_scheduler = lr_scheduler.StepLR(create_sgd(), 2)
    measure_lrs(builtin_scheduler, epoch_count)
    schedule = lrkit.step_decay(1.0, factor=0.1, every="2ep")
    scheduler = Scheduler(create_sgd(), schedule, steps_per_epoch=50)
    scheduler.load_state_dict(builtin_scheduler.state_dict())
    assert scheduler.last_epoch == 50 * epoch_count


@pytest.mark.parametrize("is_scheduler_compiled", [False, True])
@pytest.mark.parametrize(
    ("optimizer_class", "options", "schedule"),
    [(torch.optim.SGD, {}, SGDR), (torch.optim.Adam, {"eps": 0.0}, SGDR.replace(peak=None))],
    ids=["SGD", "Adam-peakless"],
)
def test_compiled_step_does_not_recompile(
    optimizer_class, options, schedule, is_scheduler_compiled
):
    torch.compiler.reset()
    lr = torch.tensor(0.3, dtype=torch.float64)
    optimizer = optimizer_class([create_group()], lr=lr, **options)
    # With a scaler, the scheduler relies on the optimizer's step hook.
    scaler = torch.amp.GradScaler("cpu") if is_scheduler_compiled else None
    scheduler = Scheduler(optimizer, schedule, scaler=scaler)
    compile_counter = CompileCounter()

    @torch.compile(backend=compile_counter)
    def run_compiled_step():
        optimizer.step()
        if is_scheduler_compiled:
            scheduler.step()

    applied_lrs = []
    graph_counts = []
    with torch._dynamo.config.patch(error_on_recompile=True):
        for _ in range(30):
            applied_lrs += measure_step(optimizer, run_compiled_step)
            graph_counts.append(compile_counter.frame_count)
            if not is_scheduler_compiled:
                scheduler.step()
    assert applied_lrs == approx(SGDR(range(30)), rel=1e-4)
    assert graph_counts[0] == graph_counts[-1] > 0


def test_momentum_is_scheduled_together_with_the_lr():
    momentum_schedule = lrkit.ramp(0.95, 0.85, 10)
    optimizer = create_sgd(momentum=0.9)
    scheduler = Scheduler(optimizer, SGDR)
    momentum_scheduler = Scheduler(optimizer, momentum_schedule, key="momentum")
    velocity = 0
    for step in range(10):
        velocity = momentum_schedule(step) * velocity + 1
        assert measure_step(optimizer) == approx([SGDR(step) * velocity], rel=1e-12)
        scheduler.step()
        momentum_scheduler.step()


@pytest.mark.parametrize("schedule", [lrkit.ramp(0.04, 0.4, 10), lrkit.linear(total=10)], ids=str)
def test_weight_decay_stays_zero_in_groups_without_it(schedule):
    groups = [create_group(weight_decay=0.1), create_group(weight_decay=0.0)]
    optimizer = torch.optim.AdamW(groups, lr=1.0)
    scheduler = Scheduler(optimizer, schedule, key="weight_decay")
    weights = [group["params"][0] for group in optimizer.param_groups]
    for step in range(10):
        for weight in weights:
            weight.data.fill_(1)
            weight.grad = torch.zeros_like(weight)
        optimizer.step()
        scheduler.step()
        applied_decays = [1 - weight.item() for weight in weights]
        assert applied_decays == approx([schedule.fill_peak(0.1)(step), 0])


def test_beta1_is_written_into_betas():
    optimizer = torch.optim.Adam([create_group()])
    measure_lrs(Scheduler(optimizer, lrkit.ramp(0.95, 0.85, 10), key="beta1"), 4)
    assert optimizer.param_groups[0]["betas"] == approx((0.91, 0.999))


def test_misspelled_key_raises_with_a_suggestion():
    with pytest.raises(ScheduleError, match=r"`key=.*'weight_decay'"):
        Scheduler(create_sgd(), SGDR, key="weightdecay")


@pytest.mark.parametrize("schedule_text", ["cosine(0.1)", "cosine()"])
def test_findings_are_emitted_as_warnings(schedule_text):
    with pytest.warns(ScheduleWarning, match="short-warmup"):
        Scheduler(torch.optim.AdamW([create_group()]), schedule_text, steps=100_000)


def test_total_that_differs_from_steps_warns():
    with pytest.warns(ScheduleWarning, match="has 20 steps"):
        Scheduler(create_sgd(), "cosine(0.1, total=10, floor=0.01)", steps=20)


def test_run_that_would_train_at_zero_raises():
    with pytest.raises(ScheduleError, match="10 steps would train at a learning rate of 0"):
        Scheduler(create_sgd(), "cosine(0.1, total=10)", steps=20)


def test_complete_run_emits_no_warning():
    with warnings.catch_warnings(action="error"):
        measure_lrs(Scheduler(create_sgd(), "cosine(0.1)", steps=20), 20)


def copy_by_pickle(scheduler):
    return pickle.loads(pickle.dumps(scheduler))


@pytest.mark.parametrize("schedule", [SGDR, SGDR.replace(peak=None)], ids=["peak", "peakless"])
@pytest.mark.parametrize("copy_scheduler", [copy.deepcopy, copy_by_pickle])
def test_copy_continues_independently(copy_scheduler, schedule):
    scheduler = Scheduler(create_sgd(lr=0.3), schedule)
    measure_lrs(scheduler, 5)
    scheduler.drop(0.5)
    copied_lrs = measure_lrs(copy_scheduler(scheduler), 9)
    assert copied_lrs == measure_lrs(scheduler, 9) == approx(SGDR(range(5, 14)) / 2)


def test_function_named_in_existing_pickles_restores_a_scheduler():
    restore_scheduler = pickle.loads(b"clrkit.torch.scheduler\n_restored\n.")
    options = {"key": "lr", "scaler": None, "plateau": None}
    state = Scheduler(create_sgd(), SGDR, last_epoch=4).state_dict()
    assert measure_lrs(restore_scheduler(create_sgd(), SGDR, options, state), 1) == [SGDR(5)]


def test_cooldown_keeps_the_earlier_lrs():
    scheduler = Scheduler(create_sgd(), "constant(1.0, warmup=2)", steps_per_epoch=4)
    earlier_lrs = measure_lrs(scheduler, 6)
    modified_schedule = scheduler.cooldown("1ep")
    assert modified_schedule(range(6)).tolist() == earlier_lrs
    assert lrkit.parse(str(modified_schedule)) == modified_schedule
    assert measure_lrs(scheduler, 1) == [1]


def test_cooldown_is_restored_on_resume():
    saved_scheduler = Scheduler(create_sgd(), "constant(1.0, warmup=2)", steps_per_epoch=4)
    measure_lrs(saved_scheduler, 6)
    modified_schedule = saved_scheduler.cooldown("1ep")
    measure_lrs(saved_scheduler, 1)
    scheduler = Scheduler(create_sgd(), "constant(1.0, warmup=2)", steps_per_epoch=4)
    scheduler.load_state_dict(json.loads(json.dumps(saved_scheduler.state_dict())))
    assert scheduler.schedule == modified_schedule
    assert not scheduler.is_cooled_down
    assert measure_lrs(scheduler, 3) == [0.75, 0.5, 0.25]
    assert scheduler.is_cooled_down


@settings(max_examples=40)
@given(
    metric_values=st.lists(
        st.sampled_from([0.5, 0.99, 1.0, 2.0, 3.0, float("nan")]), min_size=5, max_size=25
    ),
    mode=st.sampled_from(["min", "max"]),
    patience=st.integers(0, 3),
    rest=st.integers(0, 2),
    schedule_text=st.sampled_from(["constant(1.0)", "constant()"]),
)
def test_plateau_matches_pytorch_across_resumes(metric_values, mode, patience, rest, schedule_text):
    options = {"mode": mode, "factor": 0.5, "patience": patience, "threshold": 0.1, "min_lr": 0.1}
    builtin_scheduler = lr_scheduler.ReduceLROnPlateau(create_sgd(), cooldown=rest, **options)
    state = {"last_epoch": 0}
    applied_lrs = []
    for metric_value in metric_values:
        scheduler = Scheduler(create_sgd(), schedule_text, plateau=Plateau(rest=rest, **options))
        scheduler.load_state_dict(state)
        applied_lrs += measure_lrs(scheduler, 1)
        assert applied_lrs[-1:] == approx(measure_step(builtin_scheduler.optimizer), rel=1e-12)
        scheduler.observe(torch.tensor(metric_value, dtype=torch.float64))
        builtin_scheduler.step(metric_value)
        state = json.loads(json.dumps(scheduler.state_dict(), allow_nan=False))
    assert lrkit.parse(state["schedule"])(range(len(metric_values))).tolist() == applied_lrs


@pytest.mark.parametrize(("name", "value"), [("factor", 1), ("patience", -1), ("mode", "low")])
def test_invalid_plateau_argument_is_named(name, value):
    with pytest.raises(ScheduleError, match=name):
        Plateau(**{name: value})


def test_plateau_of_wrong_type_is_rejected_on_construction():
    with pytest.raises(ScheduleError, match="`plateau`"):
        Scheduler(create_sgd(), "cosine(1, total=10)", plateau={"factor": 0.5})
