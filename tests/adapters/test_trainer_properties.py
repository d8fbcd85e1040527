"""Random runs in both trainers apply the schedule's values and keep every snapshot."""

import random
from typing import NamedTuple

import pytest
import torch
from conformance import Case, compute_expected_lrs
from lightning.pytorch import LightningModule
from pytest import approx
from safetensors.torch import load_file
from torch_drivers import (
    LIGHTNING_CHECKPOINT_NAME,
    ProbeModel,
    create_lightning_trainer,
    create_transformers_trainer,
)

from lrkit.lightning import configure
from lrkit.snapshots import LightningSnapshots, Snapshots, TransformersSnapshots
from lrkit.transformers import ScheduleCallback

pytestmark = [
    pytest.mark.usefixtures("frozen_heap"),
    pytest.mark.filterwarnings("ignore::UserWarning:lightning"),
    pytest.mark.filterwarnings("error::lrkit.ScheduleWarning"),
    pytest.mark.filterwarnings("ignore:long-warmup"),
]

EXAMPLE_COUNT = 4
SCHEDULE_TEXTS = [
    'sgdr(0.3, period="1ep", floor=0.003)',
    "sgdr(cycles=2)",
    "cosine(0.3, warmup=1, warmup_from=0.01)",
    'wsd(decay="50%")',
]


class RandomRun(NamedTuple):
    """A run that stops, and resumes in new objects, after each of `stop_steps` attempted steps."""

    case: Case
    stop_steps: list[int]
    seed: int


class CountingProbe(ProbeModel):
    """A probe whose snapshots state how many steps had changed the weights."""

    def __init__(self, case, attempted_steps=0):
        super().__init__(case)
        self.attempted_steps = attempted_steps
        self.register_buffer("applied_steps", torch.zeros(1))

    def record_step(self):
        self.applied_steps += bool(self.weights[0].item())
        super().record_step()


class RandomModule(LightningModule):
    """Skips a step by overflow or by returning None, and calls `scheduler.step()` at random."""

    def __init__(self, probe, seed, is_manual):
        super().__init__()
        self.probe = probe
        self.generator = random.Random(seed)
        self.automatic_optimization = not is_manual
        self.returns_none = seed % 2 == 0

    def training_step(self, batch, batch_index):
        case = self.probe.case
        is_skipped = self.returns_none and self.probe.attempted_steps in case.overflow_steps
        if self.automatic_optimization:
            return None if is_skipped else self.probe()["loss"]

        self.call_scheduler_at_random()
        if not is_skipped:
            self.manual_backward(self.probe()["loss"])
        batch_count = batch_index + 1
        if batch_count % case.accumulation_steps == 0 or batch_count == case.batches_per_epoch:
            self.optimizers().step()
            self.probe.record_step()
            self.zero_grad()
        self.call_scheduler_at_random()
        return None

    def optimizer_step(self, *args):
        super().optimizer_step(*args)
        self.probe.record_step()

    def call_scheduler_at_random(self):
        for _ in range(self.generator.choice([0, 0, 1, 3])):
            self.lr_schedulers().step()

    def configure_optimizers(self):
        case = self.probe.case
        options = {}
        # An estimate from the first batches is not exact for every accumulation and skipped step.
        is_irregular = case.accumulation_steps > 1 or case.overflow_steps
        if not self.automatic_optimization and is_irregular:
            options = {"steps_per_epoch": case.steps_per_epoch}
        return configure(self, self.probe.create_optimizer(), case.schedule_text, **options)


def generate_run(seed):
    generator = random.Random(seed)
    case = Case(
        generator.choice(SCHEDULE_TEXTS),
        epochs=generator.randint(2, 3),
        batches_per_epoch=generator.randint(4, 7),
        accumulation_steps=generator.choice([1, 1, 2, 3]),
        is_fused=generator.random() < 0.5,
        lr_scales=generator.choice([(1.0,), (1.0, 0.1)]),
    )
    steps = range(case.total_steps)
    overflow_steps = generator.sample(steps, generator.randint(0, case.total_steps // 4))
    stop_steps = sorted(generator.sample(steps[1:], generator.randint(0, 2)))
    # Lightning makes extra steps if it resumes from an epoch's last batch, and then again.
    if stop_steps and stop_steps[0] % case.steps_per_epoch == 0:
        del stop_steps[1:]
    return RandomRun(case._replace(overflow_steps=tuple(overflow_steps)), stop_steps, seed)


def train_transformers_segment(run, probe, directory, stop_step):
    callbacks = [ScheduleCallback(run.case.schedule_text), TransformersSnapshots(directory / "s")]
    random.Random(run.seed).shuffle(callbacks)
    trainer = create_transformers_trainer(
        probe, directory, callbacks, stop_step, save_only_model=run.seed % 3 == 0
    )
    trainer.train(resume_from_checkpoint=probe.attempted_steps > 0)


def train_lightning_segment(run, probe, directory, stop_step, is_manual=False):
    module = RandomModule(probe, run.seed, is_manual)
    scaled_case = run.case._replace(overflow_steps=()) if module.returns_none else run.case
    options = {"accumulate_grad_batches": 1} if is_manual else {}
    callbacks = [LightningSnapshots(directory / "s")]
    trainer = create_lightning_trainer(scaled_case, directory, callbacks, stop_step, **options)
    checkpoint_path = directory / LIGHTNING_CHECKPOINT_NAME if probe.attempted_steps else None
    trainer.fit(module, range(run.case.batches_per_epoch), ckpt_path=checkpoint_path)


def train_manual_segment(run, probe, directory, stop_step):
    train_lightning_segment(run, probe, directory, stop_step, is_manual=True)


def check_run(run, train_segment, directory):
    case = run.case
    lr_rows = []
    for stop_step in [*run.stop_steps, None]:
        probe = CountingProbe(case, attempted_steps=len(lr_rows))
        train_segment(run, probe, directory, stop_step)
        lr_rows += probe.lr_rows
    assert lr_rows == approx(compute_expected_lrs(case), rel=1e-9), run

    applied_steps = case.total_steps - len(case.overflow_steps)
    snapshots = Snapshots(directory / "s")
    cycle_ends = [cycle.end for cycle in case.bound_schedule.cycles]
    reached_ends = {end for end in cycle_ends if end <= applied_steps}
    assert reached_ends <= set(snapshots.steps) <= set(cycle_ends), run
    assert snapshots.final_step >= applied_steps, run
    # A cycle that is short only by skipped steps has the final weights as its snapshot.
    for step in {*snapshots.steps, snapshots.final_step}:
        tensors = load_file(snapshots.saved(step))
        name = next(name for name in tensors if name.endswith("applied_steps"))
        assert tensors[name].item() == min(step, applied_steps), run


@pytest.mark.parametrize(
    "train_segment", [train_transformers_segment, train_lightning_segment, train_manual_segment]
)
def test_random_run_is_exact(train_segment, property_scale, tmp_path):
    for seed in range(EXAMPLE_COUNT * property_scale):
        check_run(generate_run(seed), train_segment, tmp_path / str(seed))
