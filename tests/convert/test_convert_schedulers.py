"""Scheduler objects. The expected learning rates come from training with the original."""

import copy
import math
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peers import timm
from torch.optim import lr_scheduler
from torch_loop import create_sgd, measure_lrs, measure_step
from transformers import optimization

import lrkit
from lrkit import ScheduleError, ScheduleWarning
from lrkit.convert import conversion
from lrkit.torch import Scheduler


def build_warmup_cosine(optimizer, warmup=10, decay_steps=90, floor=0.01):
    schedulers = [
        lr_scheduler.LinearLR(optimizer, 0.1, total_iters=warmup),
        lr_scheduler.CosineAnnealingLR(optimizer, decay_steps, floor),
    ]
    return lr_scheduler.SequentialLR(optimizer, schedulers, [warmup])


def measure_scheduler_lrs(scheduler, step_count):
    """Train with a PyTorch or timm scheduler, and return the applied learning rates."""
    if not hasattr(scheduler, "step_update"):
        return measure_lrs(scheduler, step_count)
    set_position = scheduler.step if scheduler.t_in_epochs else scheduler.step_update
    lrs = []
    for position in range(step_count):
        set_position(position)
        lrs.append(measure_step(scheduler.optimizer)[0])
    return lrs


def compute_nanogpt_factor(step):
    if step < 10:
        return (step + 1) / 11
    return 0.1 + 0.45 * (1 + math.cos(math.pi * (step - 10) / 90))


PER_STEP = {"t_in_epochs": False}
CLOSED_FORM_FACTORIES = {
    "cosine(0.3, total=100, floor=0.01)": lambda optimizer: lr_scheduler.CosineAnnealingLR(
        optimizer, 100, 0.01
    ),
    "cosine(0.3, total=100, warmup=10, floor=0.01, warmup_from=0.03)": build_warmup_cosine,
    "linear(0.3, total=100, floor=0.03)": lambda optimizer: lr_scheduler.LinearLR(
        optimizer, 1, 0.1, 100
    ),
    "polynomial(0.3, total=100, power=2.5)": lambda optimizer: lr_scheduler.PolynomialLR(
        optimizer, 100, 2.5
    ),
    "constant(0.3, warmup=5, warmup_from=0.1)": lr_scheduler.LinearLR,
    "step_decay(0.3, factor=0.5, every=7)": lambda optimizer: lr_scheduler.StepLR(
        optimizer, 7, 0.5
    ),
    "multistep(0.3, factor=0.2, at=[10, 45])": lambda optimizer: lr_scheduler.MultiStepLR(
        optimizer, [10, 45], 0.2
    ),
    "multistep(0.3, factor=0.1, at=[30])": lambda optimizer: lr_scheduler.MultiStepLR(
        optimizer, [30]
    ),
    "exponential(0.3, factor=0.9, every=1)": lambda optimizer: lr_scheduler.ExponentialLR(
        optimizer, 0.9
    ),
    "sgdr(0.3, period=40, floor=1e-05)": lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(
        optimizer, 40, 1, 1e-5
    ),
    "sgdr(0.3, period=4, mult=3)": lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(
        optimizer, 4, 3
    ),
    "cyclic(0.3, period=25, rise=10, floor=0.1, height_decay=0.5)": lambda optimizer: (
        lr_scheduler.CyclicLR(optimizer, 0.1, 0.3, 10, 15, mode="triangular2", cycle_momentum=False)
    ),
    "chain(one_cycle(0.3, total=99, warmup=29, floor=1.2e-06, warmup_from=0.012),"
    " constant(1.2e-06, total=1))": lambda optimizer: lr_scheduler.OneCycleLR(
        optimizer, 0.3, 100, cycle_momentum=False
    ),
    "chain(constant(0.03, total=5), exponential(0.3, factor=0.99, every=1))": lambda optimizer: (
        lr_scheduler.SequentialLR(
            optimizer,
            [
                lr_scheduler.ConstantLR(optimizer, 0.1, 5),
                lr_scheduler.ExponentialLR(optimizer, 0.99),
            ],
            [5],
        )
    ),
    "constant(0.3)": optimization.get_constant_schedule,
    "linear(0.3, total=100, warmup=7)": lambda optimizer: (
        optimization.get_linear_schedule_with_warmup(optimizer, 7, 100)
    ),
    "inverse_sqrt(0.3, warmup=7)": lambda optimizer: optimization.get_inverse_sqrt_schedule(
        optimizer, 7
    ),
    "polynomial(0.3, total=100, warmup=7, power=2, floor=1e-07,"
    " warmup_from=0.0)": lambda optimizer: optimization.get_polynomial_decay_schedule_with_warmup(
        optimizer, 7, 100, power=2
    ),
    'wsd(0.3, total=100, warmup=7, decay=20, shape="sqrt")': lambda optimizer: (
        optimization.get_wsd_schedule(optimizer, 7, 20, 100, decay_type="1-sqrt")
    ),
    "cosine(0.3, total=100, warmup=10, floor=0.01, warmup_from=0.0)": lambda optimizer: (
        timm.CosineLRScheduler(optimizer, 90, 0.01, warmup_t=10, warmup_prefix=True, **PER_STEP)
    ),
    "sgdr(0.3, total=70, period=10, mult=2, peak_decay=0.5)": lambda optimizer: (
        timm.CosineLRScheduler(
            optimizer, 10, cycle_mul=2, cycle_decay=0.5, cycle_limit=3, **PER_STEP
        )
    ),
    "multistep(0.3, factor=0.1, at=[29, 59])": lambda optimizer: timm.MultiStepLRScheduler(
        optimizer, [30, 60], 0.1, **PER_STEP
    ),
}
PIECEWISE_FACTORIES = {
    "chained": lambda optimizer: lr_scheduler.ChainedScheduler(
        [lr_scheduler.LinearLR(optimizer), lr_scheduler.StepLR(optimizer, 30)]
    ),
    "nested": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer,
        [build_warmup_cosine(optimizer), lr_scheduler.ConstantLR(optimizer, 0.5, 9)],
        [100],
    ),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, compute_nanogpt_factor),
    "multiplicative": lambda optimizer: lr_scheduler.MultiplicativeLR(
        optimizer, lambda step: 1 - 1 / (step + 9)
    ),
    "past T_max": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 30),
    "truncated": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 3000),
    "exp_range": lambda optimizer: lr_scheduler.CyclicLR(
        optimizer, 0.1, 0.3, 9, mode="exp_range", gamma=0.99, cycle_momentum=False
    ),
    "hard restarts": lambda optimizer: (
        optimization.get_cosine_with_hard_restarts_schedule_with_warmup(optimizer, 9, 130, 3)
    ),
    "warmup overlaps decay": lambda optimizer: timm.CosineLRScheduler(
        optimizer, 100, warmup_t=10, **PER_STEP
    ),
    "noise": lambda optimizer: timm.PolyLRScheduler(optimizer, 100, noise_range_t=50, **PER_STEP),
    "tanh": lambda optimizer: timm.TanhLRScheduler(optimizer, 100, **PER_STEP),
}


@pytest.mark.parametrize("expected_text", CLOSED_FORM_FACTORIES)
def test_closed_form_is_identified(expected_text):
    scheduler = CLOSED_FORM_FACTORIES[expected_text](create_sgd(lr=0.3))
    with warnings.catch_warnings(action="error"):
        schedule = lrkit.convert(scheduler)
    assert schedule == lrkit.parse(expected_text)
    step_count = schedule.total or 200
    expected_lrs = measure_scheduler_lrs(scheduler, step_count)
    np.testing.assert_allclose(schedule(range(step_count)), expected_lrs, 1e-9, 1e-13)


@pytest.mark.parametrize("name", PIECEWISE_FACTORIES)
def test_piecewise_conversion_reproduces_lrs(name):
    scheduler = PIECEWISE_FACTORIES[name](create_sgd(lr=0.3))
    with warnings.catch_warnings(action="error"):
        schedule = lrkit.parse(str(lrkit.convert(scheduler, steps=130)))
    expected_lrs = measure_scheduler_lrs(scheduler, 130)
    np.testing.assert_allclose(schedule(range(130)), expected_lrs, 1e-9, 1e-12)


@pytest.mark.parametrize(
    "build_scheduler", [*list(CLOSED_FORM_FACTORIES.values())[:15], PIECEWISE_FACTORIES["chained"]]
)
def test_stepped_scheduler_converts_from_step_zero_without_mutation(build_scheduler):
    new_scheduler = build_scheduler(create_sgd(lr=torch.tensor(0.3, dtype=torch.float64)))
    stepped_scheduler = build_scheduler(create_sgd(lr=torch.tensor(0.3, dtype=torch.float64)))
    completed_lrs = measure_lrs(stepped_scheduler, 33)
    state = copy.deepcopy(stepped_scheduler.state_dict())
    assert lrkit.convert(stepped_scheduler, steps=100) == lrkit.convert(new_scheduler, steps=100)
    assert stepped_scheduler.state_dict() == state
    assert completed_lrs + measure_lrs(stepped_scheduler, 67) == measure_lrs(new_scheduler, 100)


@settings(max_examples=25)
@given(
    warmup=st.integers(1, 300),
    decay_steps=st.integers(5, 3000),
    peak=st.sampled_from([3e-4, 0.05, 1 / 3]),
    floor_tenths=st.integers(0, 9),
)
def test_random_warmup_cosine_is_identified(warmup, decay_steps, peak, floor_tenths):
    floor = peak * floor_tenths / 10
    schedule = lrkit.convert(build_warmup_cosine(create_sgd(lr=peak), warmup, decay_steps, floor))
    assert schedule.spec.name == "cosine"
    assert schedule.timeline.warmup == warmup


def test_restart_shifted_by_rounding_is_corrected_with_warning():
    scheduler = optimization.get_cosine_with_hard_restarts_schedule_with_warmup(
        create_sgd(), 0, 220, 22
    )
    with pytest.warns(ScheduleWarning) as caught_warnings:
        assert lrkit.convert(scheduler) == lrkit.sgdr(1.0, cycles=22, total=220)
    assert "step 150 has 0 in the source and 1 in the result" in str(caught_warnings[0].message)


def test_polyline_approximation_reports_max_error():
    scheduler = timm.CosineLRScheduler(create_sgd(), 20_000, warmup_t=500, **PER_STEP)
    result = conversion(scheduler)
    expected_lrs = [scheduler._get_lr(step)[0] for step in range(20_000)]
    max_error = np.abs(result.schedule(range(20_000)) - expected_lrs).max() / max(expected_lrs)
    assert max_error < 1e-6
    assert result.largest_gap == pytest.approx(max_error)
    assert "differ" in result.messages[0]


def test_long_text_includes_nearest_single_schedule():
    result = conversion(lr_scheduler.OneCycleLR(create_sgd(), 0.1, 1234))  # peaks between steps
    assert not result.differing
    assert result.nearest.schedule.startswith("one_cycle(0.1,")
    lr_differences = result.schedule(range(1234)) - lrkit.parse(result.nearest.schedule)(
        range(1234)
    )
    assert np.abs(lr_differences).max() / 0.1 == pytest.approx(result.nearest.largest_gap, rel=1e-3)


def test_epoch_interval_scales_lengths_to_steps():
    scheduler = lr_scheduler.StepLR(create_sgd(), 3)
    schedule = lrkit.convert(scheduler, interval="epoch", epochs=9, steps_per_epoch=50)
    assert schedule == lrkit.step_decay(1.0, factor=0.1, every=150, total=450)


def test_long_per_epoch_text_notes_closed_form_in_epochs():
    scheduler = lr_scheduler.CosineAnnealingWarmRestarts(create_sgd(lr=0.1), 10, 2)
    result = conversion(scheduler, interval="epoch", steps_per_epoch=9, epochs=70)
    assert "sgdr(0.1, period=10, mult=2" in " ".join(result.messages)


def test_timm_epoch_scheduler_has_constant_lr_within_epoch():
    scheduler = timm.CosineLRScheduler(create_sgd(), 10, warmup_t=2)
    schedule = lrkit.convert(scheduler, steps_per_epoch=7)
    expected_lrs = np.repeat(measure_scheduler_lrs(scheduler, 10), 7)
    np.testing.assert_allclose(schedule(range(70)), expected_lrs, 1e-9)


def test_timm_epoch_scheduler_warns_without_steps_per_epoch():
    with pytest.warns(ScheduleWarning, match="counts epochs.*`steps_per_epoch`"):
        assert lrkit.convert(timm.CosineLRScheduler(create_sgd(), 10, warmup_t=2)).total == 10


def test_cycled_momentum_emits_warning():
    with pytest.warns(ScheduleWarning, match="momentum"):
        lrkit.convert(lr_scheduler.OneCycleLR(create_sgd(), 0.3, 100))


def test_nonproportional_groups_emit_warning():
    with pytest.warns(ScheduleWarning, match="not proportional"):
        lrkit.convert(lr_scheduler.CosineAnnealingLR(create_sgd({}, {"lr": 0.2}), 10, 0.1))


def test_float32_tensor_lr_converts_to_its_literal():
    scheduler = lr_scheduler.CosineAnnealingLR(create_sgd(lr=torch.tensor(0.1)), 9)
    assert lrkit.convert(scheduler).peak == 0.1


def test_lrkit_scheduler_returns_its_schedule():
    scheduler = Scheduler(create_sgd(), "linear(1.0, total=9)")
    assert lrkit.convert(scheduler) == lrkit.linear(1.0, total=9)


def test_externally_modified_lr_is_rejected():
    scheduler = lr_scheduler.StepLR(create_sgd(), 3)
    scheduler.optimizer.param_groups[0]["lr"] = 0.5
    measure_lrs(scheduler, 2)
    with pytest.raises(ScheduleError, match="cannot be replayed"):
        lrkit.convert(scheduler)


def test_random_noise_is_rejected():
    lrs = np.random.default_rng(0).random(9000)
    with pytest.raises(ScheduleError, match="cannot approximate"):
        lrkit.convert(lrs.__getitem__, steps=9000)


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        (lr_scheduler.ReduceLROnPlateau(create_sgd()), {}, "ReduceLROnPlateau depends on a metric"),
        (timm.PlateauLRScheduler(create_sgd()), {}, "PlateauLRScheduler depends on a metric"),
        (lr_scheduler.LambdaLR(create_sgd(), compute_nanogpt_factor), {}, "`steps`"),
        (lambda step: 1 - step / 5, {"steps": 9}, "-0.2 at step 6"),
        (lambda step: 1.0, {"epochs": 3}, "`epochs` requires `steps_per_epoch`"),
        (lr_scheduler.OneCycleLR(create_sgd(), 0.3, 10), {"steps": 20}, "fails at step 11"),
        (lr_scheduler.StepLR(create_sgd(), 3), {"steps": 10**9}, "can be compared"),
        (lr_scheduler.StepLR(create_sgd(), 3), {"step": 10}, "'steps'"),
        (lr_scheduler.StepLR(create_sgd(), 3), {"interval": "batch"}, "`interval`"),
        (create_sgd(), {}, "`source` must be.*got SGD"),
    ],
)
def test_invalid_source_or_argument_raises_schedule_error(source, arguments, message):
    with pytest.raises(ScheduleError, match=message):
        lrkit.convert(source, **arguments)


def test_convert_stays_callable_after_module_import_and_loads_no_framework():
    code = (
        "import sys, lrkit; assert 'numpy' not in sys.modules; function = lrkit.convert;"
        "import lrkit.convert; assert lrkit.convert is function;"
        "print(lrkit.convert(lambda step: 1 - step / 8, steps=8));"
        "assert 'torch' not in sys.modules"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ("linear(1.0, total=8)\n", "")
