"""Random training loops in PyTorch and Accelerate: the schedule's values, or an early error."""

import copy
import random
from contextlib import nullcontext
from typing import NamedTuple

import pytest
import torch
from accelerate import Accelerator
from pytest import approx

import lrkit
from lrkit import ScheduleError
from lrkit.snapshots import Snapshots
from lrkit.torch import Scheduler

pytestmark = pytest.mark.filterwarnings("error::lrkit.ScheduleWarning")

EXAMPLE_COUNT = 12
TOTAL_STEPS = 24
SCHEDULE = lrkit.sgdr(0.5, period=8, floor=0.01, warmup=2, warmup_from=0.1).bind(steps=TOTAL_STEPS)
MISPLACEMENTS = ["never", "per-epoch", "first", "early", "doubled", "micro-batch", "sporadic"]


class Loop(NamedTuple):
    """The shape of a training loop.

    Attributes:
        placement: Where the loop calls `Scheduler.step()`: "correct", or one of `MISPLACEMENTS`.
        steps_per_epoch: The number of attempted optimizer steps in an epoch.
        accumulation_steps: The number of micro-batches per optimizer step.
        overflow_rate: The probability that the loss scaler skips a step.
        is_fused: Whether the optimizer is fused.
        stop_steps: The numbers of completed steps at which the run stops and resumes.
        loaded_states: The states that a resume loads, in order.
        is_prepared: Whether the scheduler is passed to `Accelerator.prepare`.
    """

    placement: str
    steps_per_epoch: int
    accumulation_steps: int
    overflow_rate: float
    is_fused: bool
    stop_steps: list[int]
    loaded_states: list[str]
    is_prepared: bool


def draw_loop(generator):
    state_names = ["optimizer", "scheduler"]
    return Loop(
        placement=generator.choice(["correct"] * 4 + MISPLACEMENTS),
        steps_per_epoch=generator.choice([2, 3, 6, 12]),
        accumulation_steps=generator.choice([1, 1, 2, 3]),
        overflow_rate=generator.choice([0, 0, 0.1, 0.3]),
        is_fused=generator.random() < 0.5,
        stop_steps=sorted(generator.sample(range(1, TOTAL_STEPS), generator.randrange(3))),
        loaded_states=generator.sample(state_names, generator.randint(1, 2)),
        is_prepared=generator.random() < 0.5,
    )


class Process:
    """The objects of one process of a run, from its start or resume until its stop."""

    def __init__(self, loop, framework, checkpoint):
        self.loop = loop
        self.model = torch.nn.Linear(1, 1, bias=False, dtype=torch.float64)
        self.optimizer = torch.optim.SGD(self.model.parameters(), fused=loop.is_fused)
        self.scheduler = Scheduler(self.optimizer, SCHEDULE, steps_per_epoch=loop.steps_per_epoch)
        self.scaler = torch.amp.GradScaler("cpu", 2.0**30, enabled=loop.overflow_rate > 0)
        self.stepped_scheduler = self.scheduler
        self.accelerator = None
        if framework == "accelerate":
            self.accelerator = Accelerator(
                cpu=True, gradient_accumulation_steps=loop.accumulation_steps
            )
            self.accelerator.scaler = self.scaler if loop.overflow_rate else None
            self.optimizer = self.accelerator.prepare(self.optimizer)
            if loop.is_prepared:
                self.stepped_scheduler = self.accelerator.prepare(self.scheduler)
        for name in loop.loaded_states if checkpoint else []:
            getattr(self, name).load_state_dict(checkpoint[name])

    def save_checkpoint(self):
        states = {name: getattr(self, name).state_dict() for name in ("optimizer", "scheduler")}
        return copy.deepcopy(states)

    def attempt_step(self, slope, call_counts):
        """Run one accumulation window, and return the applied learning rate, or 0 if skipped."""
        self.model.weight.data.zero_()
        self.call_scheduler(call_counts.get("first", 0))
        for index in range(self.loop.accumulation_steps):
            is_last = index == self.loop.accumulation_steps - 1
            with self.accelerator.accumulate() if self.accelerator else nullcontext():
                self.run_backward(slope * self.model.weight.sum())
                self.call_scheduler(call_counts.get("early" if is_last else "micro-batch", 0))
                if is_last:
                    self.step_optimizer()
                    self.call_scheduler(call_counts.get("correct", 0))
        return -self.model.weight.item()

    def run_backward(self, loss):
        if self.accelerator:
            self.accelerator.backward(loss)
        else:
            self.scaler.scale(loss / self.loop.accumulation_steps).backward()

    def step_optimizer(self):
        if self.accelerator:
            self.optimizer.step()
        else:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        self.optimizer.zero_grad()

    def call_scheduler(self, call_count):
        for _ in range(call_count):
            self.stepped_scheduler.step()


def draw_call_counts(loop, attempt_count, generator):
    """Return the number of calls of `Scheduler.step()` at each point of one window."""
    return {
        "never": {},
        "per-epoch": {"correct": int(attempt_count % loop.steps_per_epoch == 0)},
        "doubled": {"correct": 2},
        "micro-batch": {"micro-batch": 1, "correct": 1},
        "sporadic": {"correct": generator.choice([0, 1, 1, 1, 1, 1, 1, 2])},
    }.get(loop.placement, {loop.placement: 1})


def train_loop(loop, framework, generator, snapshot_directory):
    """Train until the schedule ends, and return the learning rate of each applied step."""
    applied_lrs = []
    checkpoint = None
    attempt_count = 0
    for stop_step in [*loop.stop_steps, TOTAL_STEPS]:
        process = Process(loop, framework, checkpoint)
        snapshots = Snapshots(snapshot_directory, SCHEDULE)
        while len(applied_lrs) < stop_step:
            attempt_count += 1
            slope = torch.inf if generator.random() < loop.overflow_rate else 1.0
            lr = process.attempt_step(slope, draw_call_counts(loop, attempt_count, generator))
            if lr:
                applied_lrs.append(lr)
            process.model.weight.data.fill_(len(applied_lrs))  # identifies the snapshot
            snapshots.update(process.model, attempt_count)
        checkpoint = process.save_checkpoint()
    return applied_lrs


def read_snapshot_weights(snapshot_directory):
    snapshots = Snapshots(snapshot_directory)
    model = torch.nn.Linear(1, 1, bias=False, dtype=torch.float64)
    return {step: snapshots.load(model, step).weight.item() for step in snapshots.steps}


@pytest.mark.parametrize("framework", ["pytorch", "accelerate"])
def test_random_loop_applies_the_schedule_or_raises_early(framework, property_scale, tmp_path):
    for seed in range(EXAMPLE_COUNT * property_scale):
        generator = random.Random(seed)
        loop = draw_loop(generator)
        snapshot_directory = tmp_path / str(seed)
        try:
            applied_lrs = train_loop(loop, framework, generator, snapshot_directory)
        except ScheduleError as error:
            assert loop.placement != "correct", (seed, loop, error)
        else:
            assert applied_lrs == approx(SCHEDULE(range(TOTAL_STEPS))), (seed, loop)
            assert read_snapshot_weights(snapshot_directory) == {8: 8, 16: 16, 24: 24}, (seed, loop)
