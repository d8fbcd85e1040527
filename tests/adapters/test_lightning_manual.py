"""Each optimizer's schedule spans a run whose number of steps the trainer does not know."""

import itertools

import pytest
import torch
from conformance import Case
from lightning.pytorch import LightningModule
from pytest import approx
from torch_drivers import EXAMPLE, LIGHTNING_CHECKPOINT_NAME, create_lightning_trainer

import lrkit
from lrkit import ScheduleError, ScheduleWarning
from lrkit.lightning import configure

pytestmark = [
    pytest.mark.usefixtures("frozen_heap"),
    pytest.mark.filterwarnings("ignore::UserWarning:lightning"),
    pytest.mark.filterwarnings("error::lrkit.ScheduleWarning"),
]

CASE = Case(epochs=4, batches_per_epoch=10)
#: The number of steps of each optimizer in a batch, and the steps after which its length is known.
PATTERNS = {
    "five-critic-steps": (lambda epoch, index: [5, 1], [5, 0]),
    "generator-in-first-of-five": (lambda epoch, index: [1, index % 5 == 0], [0, 0]),
    "generator-in-last-of-five": (lambda epoch, index: [1, index % 5 == 4], [0, 0]),
    "generator-or-critic": (lambda epoch, index: [index % 5 < 4, index % 5 == 4], [8, 0]),
    "late-discriminator": (lambda epoch, index: [1, epoch >= 2], [0, 0]),
    "alternating-epochs": (lambda epoch, index: [epoch % 2 == 0, epoch % 2 == 1], [10, 10]),
    "accumulation": (lambda epoch, index: [index % 2 == 1], [0]),
    "accumulation-with-short-window": (lambda epoch, index: [index in (2, 5, 8, 9)], [4]),
    "accumulation-with-remainder": (lambda epoch, index: [index % 3 == 2], [3]),
}


class PatternModule(LightningModule):
    """Steps each optimizer `count_steps(epoch, batch_index)` times, and records what it applies."""

    def __init__(self, count_steps, schedule_text="linear(1.0)", steps_scheduler=False, **options):
        super().__init__()
        self.automatic_optimization = False
        self.count_steps = count_steps
        self.schedule_text = schedule_text
        self.steps_scheduler = steps_scheduler
        self.options = options
        self.weights = torch.nn.ParameterList(
            torch.zeros(1, dtype=torch.float64) for _ in count_steps(0, 0)
        )
        self.applied_lrs = [[] for _ in self.weights]

    def training_step(self, batch, batch_index):
        for index, step_count in enumerate(self.count_steps(self.current_epoch, batch_index)):
            optimizers = self.optimizers()
            weight = self.weights[index]
            for _ in range(step_count):
                weight.grad = torch.ones_like(weight)
                (optimizers[index] if len(self.weights) > 1 else optimizers).step()
                self.applied_lrs[index].append(-weight.item())
                weight.data.zero_()
            if self.steps_scheduler:
                self.trainer.lr_scheduler_configs[index].scheduler.step()

    def configure_optimizers(self):
        return [
            configure(self, torch.optim.SGD([weight]), self.schedule_text, **self.options)
            for weight in self.weights
        ]


def fit_module(module, output_directory, is_resuming=False, batches=None, **trainer_options):
    """Train `module`, and return the applied learning rates of each optimizer."""
    trainer = create_lightning_trainer(CASE, output_directory, **trainer_options)
    checkpoint_path = output_directory / LIGHTNING_CHECKPOINT_NAME if is_resuming else None
    batches = batches or range(CASE.batches_per_epoch)
    trainer.fit(module, batches, ckpt_path=checkpoint_path)
    return module.applied_lrs


def compute_lrs(schedule_text, total_steps):
    schedule = lrkit.parse(schedule_text).bind(steps=total_steps, epochs=CASE.epochs)
    return schedule(range(total_steps)).tolist()


@pytest.mark.parametrize("pattern_name", PATTERNS)
def test_each_schedule_spans_the_run(pattern_name, tmp_path):
    count_steps, first_exact_steps = PATTERNS[pattern_name]
    steps_scheduler = len(pattern_name) % 2 == 0
    lr_lists = fit_module(PatternModule(count_steps, steps_scheduler=steps_scheduler), tmp_path)
    for applied_lrs, first_step in zip(lr_lists, first_exact_steps, strict=True):
        expected_lrs = compute_lrs("linear(1.0)", len(applied_lrs))
        assert applied_lrs[first_step:] == approx(expected_lrs[first_step:])
        assert applied_lrs == sorted(applied_lrs, reverse=True)


@pytest.mark.parametrize(
    "schedule_text", ["cosine(1.0, warmup=45)", "step_decay(1.0, factor=0.9, every=3, total=200)"]
)
def test_lengths_in_steps_count_optimizer_steps(schedule_text, tmp_path):
    """The warmup is longer than the number of batches."""
    module = PatternModule(lambda epoch, index: [5], schedule_text)
    assert fit_module(module, tmp_path)[0] == approx(compute_lrs(schedule_text, 200))


def test_lengths_in_epochs_follow_each_optimizer(tmp_path):
    schedule_text = 'step_decay(1.0, factor=0.5, every="1ep")'
    module = PatternModule(lambda epoch, index: [2, index % 5 == 0], schedule_text)
    expected_lists = [compute_lrs(schedule_text, 80), compute_lrs(schedule_text, 8)]
    assert fit_module(module, tmp_path) == expected_lists


@pytest.mark.parametrize("options", [{"steps": 20}, {"steps_per_epoch": 5}])
def test_stated_length_is_exact_from_the_first_step(options, tmp_path):
    module = PatternModule(PATTERNS["alternating-epochs"][0], **options)
    assert fit_module(module, tmp_path) == [approx(compute_lrs("linear(1.0)", 20))] * 2


def test_max_steps_is_divided_by_the_optimizers_frequencies(tmp_path):
    module = PatternModule(lambda epoch, index: [3, 1])
    stream = itertools.repeat(EXAMPLE)
    critic_lrs, generator_lrs = fit_module(
        module, tmp_path, batches=stream, max_steps=48, max_epochs=-1
    )
    assert critic_lrs[3:] == approx(compute_lrs("linear(1.0)", 36)[3:])
    assert generator_lrs == approx(compute_lrs("linear(1.0)", 12))


def test_irregular_steps_follow_the_progress_of_the_run(tmp_path):
    """A Wasserstein GAN trains its critic for longer in the first batches."""
    module = PatternModule(lambda epoch, index: [10 if epoch == 0 and index < 3 else 2])
    applied_lrs = fit_module(module, tmp_path)[0]
    assert applied_lrs[30::2] == approx([1 - batch / 40 for batch in range(3, 40)], abs=0.05)
    assert min(applied_lrs) > 0


def test_skipped_batches_of_a_single_optimizer_are_not_counted(tmp_path):
    module = PatternModule(lambda epoch, index: [(epoch, index) not in [(0, 1), (2, 3), (2, 4)]])
    assert fit_module(module, tmp_path)[0] == approx(compute_lrs("linear(1.0)", 40)[:37])


@pytest.mark.parametrize(
    ("pattern_name", "stop_step"),
    [("five-critic-steps", 6), ("generator-in-last-of-five", 15), ("alternating-epochs", 20)],
)
def test_resumed_run_keeps_the_measured_length(pattern_name, stop_step, tmp_path):
    count_steps = PATTERNS[pattern_name][0]
    first_lists = fit_module(PatternModule(count_steps), tmp_path, stop_step=stop_step)
    resumed_lists = fit_module(PatternModule(count_steps), tmp_path, is_resuming=True)
    lr_lists = [first + rest for first, rest in zip(first_lists, resumed_lists, strict=True)]
    assert lr_lists == fit_module(PatternModule(count_steps), tmp_path)


@pytest.mark.parametrize("period", [1, 5])
def test_warmup_beyond_the_measured_length_raises_at_the_third_step(period, tmp_path):
    module = PatternModule(lambda epoch, index: [index % period == 0], "cosine(1.0, warmup=50)")
    with pytest.raises(ScheduleError, match=f"makes {40 // period} steps.*`steps_per_epoch`"):
        fit_module(module, tmp_path)
    assert len(module.applied_lrs[0]) == 2


@pytest.mark.parametrize("step_counts", [[1], [5, 1]])
def test_total_that_leaves_steps_at_zero_raises_in_the_third_batch(step_counts, tmp_path):
    module = PatternModule(lambda epoch, index: step_counts, "cosine(1.0, total=30)")
    with pytest.raises(ScheduleError, match="would train at a learning rate of 0"):
        fit_module(module, tmp_path)
    assert len(module.applied_lrs[0]) == 2 * step_counts[0]


def test_optimizer_that_stops_stepping_warns_at_the_end(tmp_path):
    with pytest.warns(ScheduleWarning, match=r"step 20 of 40, .* 50% of the peak"):
        fit_module(PatternModule(lambda epoch, index: [1, epoch < 2]), tmp_path)


def test_branch_ends_after_the_cooldown_of_every_optimizer(tmp_path):
    count_steps = PATTERNS["five-critic-steps"][0]
    fit_module(PatternModule(count_steps, "constant(1.0)"), tmp_path, stop_step=60)
    module = PatternModule(count_steps, "constant(1.0)", cooldown="1ep")
    lr_lists = fit_module(module, tmp_path, is_resuming=True, max_epochs=1)
    assert lr_lists == [approx(compute_lrs("linear(1.0)", count)) for count in (50, 10)]
