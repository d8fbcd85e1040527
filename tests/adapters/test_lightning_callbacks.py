"""Lightning's callbacks that set a learning rate, or that change the length of a run."""

import pytest
import torch
from conformance import Case
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import (
    EarlyStopping,
    LearningRateFinder,
    ModelCheckpoint,
    StochasticWeightAveraging,
    Timer,
)
from lightning.pytorch.tuner import Tuner
from pytest import approx
from torch.utils.data import DataLoader, IterableDataset
from torch_drivers import EXAMPLE, LIGHTNING_CHECKPOINT_NAME, create_lightning_trainer

from lrkit import ScheduleError, ScheduleWarning
from lrkit.lightning import configure

pytestmark = [
    pytest.mark.usefixtures("frozen_heap"),
    pytest.mark.filterwarnings("ignore::UserWarning:lightning"),
    pytest.mark.filterwarnings("error::lrkit.ScheduleWarning"),
]

CASE = Case(epochs=2, batches_per_epoch=10)
SEARCH_STEPS = 14  # a suggestion ignores the first ten
WSD_TEXT = 'wsd(0.3, warmup=2, decay="20%")'
COOLDOWN_LRS = [0.3, 0.24, 0.18, 0.12, 0.06]
BRANCH_OPTIONS = {
    "argument": {"schedule_text": WSD_TEXT, "cooldown": 5},
    "text": {"schedule_text": f"{WSD_TEXT}.cooldown(12, 5)"},
}


class RecordingModule(LightningModule):
    """Records the applied learning rates. `{lr}` in `schedule_text` is the module's attribute."""

    def __init__(self, schedule_text, batch_counts=(10,), **options):
        super().__init__()
        self.lr = 0.1
        self.schedule_text = schedule_text
        self.batch_counts = batch_counts
        self.options = options
        self.weight = torch.nn.Parameter(torch.ones(1, dtype=torch.float64))
        self.applied_lrs = []

    def train_dataloader(self):
        return range(self.batch_counts[self.current_epoch % len(self.batch_counts)])

    def training_step(self, batch, batch_index):
        self.log("constant_loss", 1.0, batch_size=1)
        return self.weight.sum()

    def optimizer_step(self, *args):
        previous_weight = self.weight.item()
        super().optimizer_step(*args)
        if len(self.trainer.callbacks) > 1:  # a finder replaces them with one during its trials
            self.applied_lrs.append(previous_weight - self.weight.item())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([self.weight], lr=self.lr)
        if self.schedule_text is None:
            return optimizer
        return configure(self, optimizer, self.schedule_text.format(lr=self.lr), **self.options)


def fit_module(module, output_directory, callbacks=(), checkpoint=None, loader=None, **options):
    trainer = create_lightning_trainer(CASE, output_directory, callbacks, **options)
    trainer.fit(module, loader, ckpt_path=checkpoint)
    return module.applied_lrs


def compute_linear_decay(peak, total_steps):
    return [peak * (1 - step / total_steps) for step in range(total_steps)]


def test_scheduler_outside_its_dictionary_advances_at_each_step(tmp_path):
    class ListModule(RecordingModule):
        def configure_optimizers(self):
            config = super().configure_optimizers()
            return [config["optimizer"]], [config["lr_scheduler"]["scheduler"]]

    assert fit_module(ListModule("linear()"), tmp_path) == approx(compute_linear_decay(0.1, 20))


def test_scheduler_that_is_not_returned_is_rejected(tmp_path):
    class OptimizerOnlyModule(RecordingModule):
        def configure_optimizers(self):
            return super().configure_optimizers()["optimizer"]

    with pytest.raises(ScheduleError, match="did not return the scheduler"):
        fit_module(OptimizerOnlyModule("linear()"), tmp_path)


def create_finder(finder_class=LearningRateFinder, **options):
    return finder_class(1e-4, 1e-2, SEARCH_STEPS, early_stop_threshold=None, **options)


@pytest.mark.parametrize("schedule_text", ["linear()", "linear({lr})", "linear(0.5)"])
@pytest.mark.parametrize("update_attr", [True, False])
def test_finder_callback_sets_the_peak_if_it_updates_the_module(
    update_attr, schedule_text, tmp_path
):
    module = RecordingModule(schedule_text)
    finder = create_finder(update_attr=update_attr)
    applied_lrs = fit_module(module, tmp_path, [finder])
    code_peak = 0.5 if "0.5" in schedule_text else 0.1
    peak = finder.optimal_lr.suggestion() if update_attr else code_peak
    assert applied_lrs == approx(compute_linear_decay(peak, 20))
    assert module.lr_schedulers().schedule.peak == peak


def test_finder_in_a_later_epoch_sets_the_peak_from_there(tmp_path):
    class SecondEpochFinder(LearningRateFinder):
        def on_fit_start(self, trainer, module):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                self.lr_find(trainer, module)

    module = RecordingModule("linear()")
    applied_lrs = fit_module(module, tmp_path, [create_finder(SecondEpochFinder)], max_epochs=4)
    assert module.lr != 0.1
    expected_lrs = compute_linear_decay(0.1, 40)[:10] + compute_linear_decay(module.lr, 40)[10:]
    assert applied_lrs == approx(expected_lrs)


@pytest.mark.parametrize("schedule_text", ["linear(0.1, floor=0.05)", "linear(0.2) * 0.5"])
def test_found_lr_that_cannot_be_the_peak_raises(schedule_text, tmp_path):
    module = RecordingModule(schedule_text)
    with pytest.raises(ScheduleError, match=r"has found 0\.00.* the peak 0\.1 "):
        fit_module(module, tmp_path, [create_finder()])
    assert not module.applied_lrs


def run_tuner(module, output_directory):
    tuner = Tuner(create_lightning_trainer(CASE, output_directory))
    tuner.lr_find(module, max_lr=1e-2, num_training=SEARCH_STEPS, early_stop_threshold=None)
    assert module.lr != 0.1


@pytest.mark.parametrize("schedule_text", ["linear()", "linear({lr})"])
def test_tuner_sets_a_peak_that_follows_the_module(schedule_text, tmp_path):
    module = RecordingModule(schedule_text)
    run_tuner(module, tmp_path)
    assert fit_module(module, tmp_path) == approx(compute_linear_decay(module.lr, 20))


def test_tuner_beside_a_fixed_peak_raises(tmp_path):
    module = RecordingModule("linear(0.1)")
    run_tuner(module, tmp_path)
    with pytest.raises(ScheduleError, match=rf"`lr={module.lr:g}`.* still 0\.1"):
        fit_module(module, tmp_path)


@pytest.mark.parametrize("stop_step", [None, 30])
def test_stochastic_weight_averaging_takes_over_from_the_schedule(stop_step, tmp_path):
    """With BatchNorm, the callback adds an epoch without steps."""
    applied_lrs = []
    checkpoints = [None, tmp_path / LIGHTNING_CHECKPOINT_NAME] if stop_step else [None]
    for checkpoint in checkpoints:
        module = RecordingModule("linear(0.4)")
        module.norm = torch.nn.BatchNorm1d(1)
        callback = StochasticWeightAveraging(0.05, 3, 1, annealing_strategy="linear")
        options = {"max_epochs": 4, "stop_step": None if checkpoint else stop_step}
        applied_lrs += fit_module(module, tmp_path, [callback], checkpoint, **options)
    assert applied_lrs[:40] == approx(compute_linear_decay(0.4, 40)[:20] + [0.2] * 10 + [0.05] * 10)


@pytest.mark.parametrize("batch_counts", [(10, 20), (10, 5), (10, 10)])
def test_schedule_spans_reloaded_loaders_across_a_resume(batch_counts, tmp_path):
    applied_lrs = []
    for checkpoint, stop_step in [(None, 12), (tmp_path / LIGHTNING_CHECKPOINT_NAME, None)]:
        module = RecordingModule("linear(1.0)", batch_counts)
        options = {"stop_step": stop_step, "reload_dataloaders_every_n_epochs": 1}
        applied_lrs += fit_module(module, tmp_path, checkpoint=checkpoint, **options)
    expected_lrs = [
        1 - (epoch + index / batch_count) / 2
        for epoch, batch_count in enumerate(batch_counts)
        for index in range(batch_count)
    ]
    assert applied_lrs == approx(expected_lrs, abs=0.05)
    assert min(applied_lrs) > 0


def test_stream_that_overstates_its_length_warns_at_the_end(tmp_path):
    class OverstatedStream(IterableDataset):
        def __len__(self):
            return 20

        def __iter__(self):
            return iter([EXAMPLE] * 5)

    with pytest.warns(ScheduleWarning, match=r"step 10 of 40, .* 75% of the peak"):
        module = RecordingModule("linear()")
        module.train_dataloader = lambda: DataLoader(OverstatedStream())
        fit_module(module, tmp_path)


def test_time_limit_warns_at_the_end(tmp_path):
    class StepTimer(Timer):
        def time_elapsed(self, stage="train"):
            return len(module.applied_lrs)

    module = RecordingModule("linear()")
    with pytest.warns(ScheduleWarning, match=r"step 5 of 20, .*`max_time`"):
        fit_module(module, tmp_path, [StepTimer({"seconds": 5})])


def test_early_stopping_does_not_warn(tmp_path):
    callbacks = [EarlyStopping("constant_loss", patience=1)]
    assert len(fit_module(RecordingModule("linear()"), tmp_path, callbacks, max_epochs=9)) == 20


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """The checkpoint at step 12 of 20 of `WSD_TEXT`."""
    output_directory = tmp_path_factory.mktemp("trunk")
    fit_module(RecordingModule(WSD_TEXT), output_directory, stop_step=12)
    return output_directory / LIGHTNING_CHECKPOINT_NAME


@pytest.mark.parametrize(
    "limits",
    [
        {"max_steps": 3},
        {"max_steps": 17},
        {"max_epochs": 1},
        {"max_epochs": -1},
        {"min_epochs": 5, "max_epochs": 9},
    ],
)
@pytest.mark.parametrize("spelling", BRANCH_OPTIONS)
def test_branch_decays_from_the_checkpoint_and_stops(spelling, limits, checkpoint, tmp_path):
    module = RecordingModule(**BRANCH_OPTIONS[spelling])
    callbacks = [ModelCheckpoint(tmp_path, every_n_train_steps=100)]
    options = {"enable_checkpointing": True, **limits}
    assert fit_module(module, tmp_path, callbacks, checkpoint, **options) == approx(COOLDOWN_LRS)
    assert [path.name for path in tmp_path.iterdir()] == ["cooldown-step=17.ckpt"]


def test_branch_from_the_last_checkpoint_extends_the_run(tmp_path):
    def fit_segment(checkpoint, **options):
        module = RecordingModule("constant(0.3)", **options)
        callbacks = [ModelCheckpoint(tmp_path)]
        return fit_module(module, tmp_path, callbacks, checkpoint, enable_checkpointing=True)

    fit_segment(None)
    applied_lrs = fit_segment(tmp_path / "epoch=1-step=20.ckpt", cooldown=25)
    assert applied_lrs == approx(compute_linear_decay(0.3, 25))
    assert sorted(path.stem for path in tmp_path.iterdir()) == [
        "epoch=1-step=20",
        "epoch=4-step=45",
    ]


def test_completed_branch_trains_no_further(checkpoint, tmp_path):
    options = BRANCH_OPTIONS["argument"]
    fit_module(RecordingModule(**options), tmp_path, checkpoint=checkpoint, stop_step=17)
    final_checkpoint = tmp_path / LIGHTNING_CHECKPOINT_NAME
    assert not fit_module(RecordingModule(**options), tmp_path, checkpoint=final_checkpoint)


def test_cooldown_without_a_checkpoint_raises(tmp_path):
    with pytest.raises(ScheduleError, match="`cooldown=5`"):
        fit_module(RecordingModule(WSD_TEXT, cooldown=5), tmp_path)


def test_run_length_that_changes_the_past_raises(checkpoint, tmp_path):
    with pytest.raises(ScheduleError, match="expected learning rate"):
        fit_module(RecordingModule(WSD_TEXT), tmp_path, checkpoint=checkpoint, max_steps=13)


def test_checkpoint_without_a_scheduler_resumes_only_with_a_matching_schedule(tmp_path):
    fit_module(RecordingModule(None), tmp_path, stop_step=12)
    checkpoint = tmp_path / LIGHTNING_CHECKPOINT_NAME
    with pytest.raises(ScheduleError, match="does not agree"):
        fit_module(RecordingModule("cosine()"), tmp_path, checkpoint=checkpoint)
    module = RecordingModule("constant()", cooldown=10)
    applied_lrs = fit_module(module, tmp_path, checkpoint=checkpoint)
    assert applied_lrs == approx(compute_linear_decay(0.1, 10))
