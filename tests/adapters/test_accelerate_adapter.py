"""Which calls of `Scheduler.step()` count under Accelerate."""

import gc

import pytest
import torch
from accelerate import Accelerator
from pytest import approx
from torch_loop import create_sgd, measure_step

from lrkit.torch import Scheduler, _compat

pytestmark = pytest.mark.usefixtures("frozen_heap")

LINEAR = "linear(1.0, total=10)"


@pytest.mark.parametrize("device_placement", [True, False])
@pytest.mark.parametrize("freeze_time", ["before-prepare", "after-prepare"])
def test_accumulation_is_detected_after_gc_freeze(freeze_time, device_placement):
    accelerator = Accelerator(
        cpu=True, gradient_accumulation_steps=2, device_placement=device_placement
    )
    raw_optimizer = create_sgd()
    if freeze_time == "before-prepare":
        scheduler = Scheduler(raw_optimizer, LINEAR)
        gc.freeze()
    optimizer = accelerator.prepare(raw_optimizer)
    if freeze_time == "after-prepare":
        gc.freeze()
        scheduler = Scheduler(raw_optimizer, LINEAR)
    applied_lrs = []
    for _ in range(6):
        with accelerator.accumulate():
            applied_lrs += measure_step(optimizer)
            scheduler.step()
    assert applied_lrs == approx([0, 1, 0, 0.9, 0, 0.8])


def test_calls_before_the_first_optimizer_step_are_counted():
    scheduler = Scheduler(create_sgd(), LINEAR)
    optimizer, scheduler = Accelerator(cpu=True).prepare(scheduler.optimizer, scheduler)
    for _ in range(4):
        scheduler.step()
    assert measure_step(optimizer) == approx([0.6])


def test_call_without_a_step_of_the_prepared_optimizer_is_not_counted():
    scheduler = Scheduler(create_sgd(), LINEAR)
    optimizer = Accelerator(cpu=True).prepare(scheduler.optimizer)
    measure_step(optimizer)
    for _ in range(3):
        scheduler.step()
    assert scheduler.last_epoch == 1


def test_accelerator_does_not_affect_an_unrelated_scheduler():
    Accelerator(cpu=True).prepare(create_sgd())
    scheduler = Scheduler(create_sgd(), LINEAR)
    measure_step(scheduler.optimizer)
    for _ in range(3):
        scheduler.step()
    assert scheduler.last_epoch == 3


def test_list_of_optimizers_advances_once_per_accumulation_window():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    scheduler = Scheduler([create_sgd(lr=0.02), create_sgd(lr=3e-4)], "linear(total=10)")
    *optimizers, scheduler = accelerator.prepare(*scheduler.optimizers, scheduler)
    applied_lrs = []
    for _ in range(4):
        with accelerator.accumulate():
            applied_lrs += [measure_step(optimizer)[0] for optimizer in optimizers]
            scheduler.step()
    assert applied_lrs == approx([0, 0, 0.02, 3e-4, 0, 0, 0.018, 2.7e-4])


def test_compat_reads_the_state_of_accelerate():
    assert not _compat.is_accelerate_initialized()
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    assert _compat.is_accelerate_initialized()
    assert not _compat.is_accelerate_distributed()
    for is_accumulating in (True, False):
        with accelerator.accumulate():
            assert _compat.is_accelerate_accumulating() == is_accumulating


def test_compat_detects_a_scaled_step_that_was_skipped():
    accelerator = Accelerator(cpu=True)
    accelerator.scaler = torch.amp.GradScaler("cpu")
    raw_optimizer = create_sgd()
    optimizer = accelerator.prepare(raw_optimizer)
    assert _compat.is_accelerate_wrapper(optimizer)
    assert not _compat.has_accelerate_attempted_scaled_step(raw_optimizer)
    accelerator.backward(raw_optimizer.param_groups[0]["params"][0].sum() * torch.inf)
    optimizer.step()
    assert _compat.has_accelerate_attempted_scaled_step(raw_optimizer)
