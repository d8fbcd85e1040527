"""Branches, partial resumes and early ends of a `Trainer`'s run."""

import json
import shutil

import pytest
import torch
from conformance import Case
from pytest import approx
from torch.utils.data import IterableDataset
from torch_drivers import EXAMPLE, ProbeModel, create_transformers_trainer
from transformers import TrainerCallback

from lrkit import ScheduleError, ScheduleWarning
from lrkit.transformers import ScheduleCallback

pytestmark = [
    pytest.mark.usefixtures("frozen_heap"),
    pytest.mark.filterwarnings("error::lrkit.ScheduleWarning"),
]

WSD_TEXT = 'wsd(0.3, warmup=2, decay="20%")'
CASE = Case(epochs=2, batches_per_epoch=10)
COOLDOWN_LRS = [0.3, 0.24, 0.18, 0.12, 0.06]
BRANCH_CALLBACKS = {
    "argument": lambda: ScheduleCallback(WSD_TEXT, cooldown=5),
    "text": lambda: ScheduleCallback(f"{WSD_TEXT}.cooldown(12, 5)"),
}


class OverstatedStream(IterableDataset):
    def __len__(self):
        return 20

    def __iter__(self):
        return iter([EXAMPLE] * 5)


class SinglePassStream(IterableDataset):
    def __init__(self):
        self.examples = iter([EXAMPLE] * 5)

    def __iter__(self):
        return self.examples


def train_probe(output_directory, callbacks, checkpoint=None, dataset=None, case=CASE, **options):
    """Train a new probe, and return the first group's applied learning rates."""
    probe = ProbeModel(case)
    trainer = create_transformers_trainer(probe, output_directory, callbacks, **options)
    if dataset is not None:
        trainer.train_dataset = dataset
    trainer.train(resume_from_checkpoint=checkpoint)
    return probe.first_group_lrs


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """The checkpoint at step 12 of 20 of `WSD_TEXT`."""
    output_directory = tmp_path_factory.mktemp("trunk")
    train_probe(output_directory, [ScheduleCallback(WSD_TEXT)], stop_step=12)
    return output_directory / "checkpoint-12"


@pytest.mark.parametrize("max_steps", [13, 17, 20, 90])
@pytest.mark.parametrize("spelling", BRANCH_CALLBACKS)
def test_branch_decays_from_the_checkpoint_and_stops(spelling, max_steps, checkpoint, tmp_path):
    callbacks = [BRANCH_CALLBACKS[spelling]()]
    options = {"max_steps": max_steps, "save_strategy": "steps"}
    assert train_probe(tmp_path, callbacks, checkpoint, **options) == approx(COOLDOWN_LRS)
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-17"]


@pytest.mark.parametrize("spelling", BRANCH_CALLBACKS)
def test_interrupted_branch_resumes_until_it_is_complete(spelling, checkpoint, tmp_path):
    create_callback = BRANCH_CALLBACKS[spelling]
    applied_lrs = train_probe(tmp_path, [create_callback()], checkpoint, stop_step=14)
    applied_lrs += train_probe(tmp_path, [create_callback()], True, save_strategy="steps")
    assert applied_lrs == approx(COOLDOWN_LRS)
    with pytest.raises(ScheduleError, match="no step is left"):
        train_probe(tmp_path, [create_callback()], True)


def test_branch_past_the_last_epoch_names_max_steps(checkpoint, tmp_path):
    with pytest.raises(ScheduleError, match="`max_steps=22`"):
        train_probe(tmp_path, [ScheduleCallback(WSD_TEXT, cooldown="1ep")], checkpoint)


def test_cooldown_without_a_checkpoint_raises(tmp_path):
    with pytest.raises(ScheduleError, match="`cooldown=5`"):
        train_probe(tmp_path, [ScheduleCallback(WSD_TEXT, cooldown=5)])


@pytest.mark.parametrize("file_name", ["scheduler.pt", "optimizer.pt"])
def test_incomplete_checkpoint_keeps_its_past(file_name, checkpoint, tmp_path):
    incomplete_checkpoint = shutil.copytree(checkpoint, tmp_path / "checkpoint-12")
    (incomplete_checkpoint / file_name).unlink()
    with pytest.raises(ScheduleError, match="expected learning rate"):
        train_probe(tmp_path, [ScheduleCallback(WSD_TEXT)], incomplete_checkpoint, max_steps=13)
    callbacks = [BRANCH_CALLBACKS["text"]()]
    applied_lrs = train_probe(tmp_path, callbacks, incomplete_checkpoint, max_steps=13)
    assert applied_lrs == approx(COOLDOWN_LRS)


def test_model_only_checkpoint_keeps_drops_and_skipped_steps(tmp_path):
    class DroppingCallback(TrainerCallback):
        def on_step_end(self, args, state, control, lr_scheduler, **kwargs):
            if state.global_step == 4:
                lr_scheduler.drop(0.5)

    case = Case(epochs=1, batches_per_epoch=6, overflow_steps=(1,))
    callbacks = [ScheduleCallback("linear(0.6)"), DroppingCallback()]
    train_probe(tmp_path, callbacks, case=case, stop_step=4, save_only_model=True)
    case = case._replace(overflow_steps=())
    applied_lrs = train_probe(tmp_path, [ScheduleCallback("linear(0.6)")], True, case=case)
    assert applied_lrs == approx([0.15, 0.1])


def test_model_only_checkpoint_of_another_scheduler_is_compared_with_its_log(tmp_path):
    train_probe(tmp_path, [], stop_step=15, save_only_model=True)
    assert train_probe(tmp_path, [ScheduleCallback("linear()")], True)[0] == approx(0.075)
    with pytest.warns(ScheduleWarning, match=r"logs the learning rate 0.09 at step 15"):
        train_probe(tmp_path, [ScheduleCallback("constant()")], True)


def test_branch_from_an_unknown_past_needs_the_total(tmp_path):
    train_probe(tmp_path, [], stop_step=12, save_only_model=True, logging_steps=100)
    with pytest.raises(ScheduleError, match="`total`"):
        train_probe(tmp_path, [ScheduleCallback("linear()", cooldown=2)], True, max_steps=14)
    callbacks = [ScheduleCallback("linear(total=20)", cooldown=2)]
    assert train_probe(tmp_path, callbacks, True, max_steps=14) == approx([0.12, 0.06])


def test_format_1_checkpoint_resumes_with_learning_rate_as_the_peak(tmp_path):
    """Format 1 has no schedule without a peak, and its groups keep the default `learning_rate`."""
    options = {"optimizers": (None, None), "optim": "sgd"}
    train_probe(tmp_path, [ScheduleCallback("linear(0.2)")], stop_step=15, **options)
    directory = tmp_path / "checkpoint-15"
    optimizer_state = torch.load(directory / "optimizer.pt")
    for group in optimizer_state["param_groups"]:
        for key in ("default_lr", "peak_lr", "inferred_lr_scale", "lrkit_lr_scheduler"):
            group.pop(key, None)
    torch.save(optimizer_state, directory / "optimizer.pt")
    scheduler_state = torch.load(directory / "scheduler.pt") | {"lrkit": 1}
    torch.save(scheduler_state, directory / "scheduler.pt")
    trainer_state = json.loads((directory / "trainer_state.json").read_text())
    del trainer_state["stateful_callbacks"]["lrkit"]
    (directory / "trainer_state.json").write_text(json.dumps(trainer_state))

    callbacks = [ScheduleCallback("linear()")]
    applied_lrs = train_probe(tmp_path, callbacks, True, learning_rate=0.2, **options)
    assert applied_lrs == approx([0.05, 0.04, 0.03, 0.02, 0.01])


@pytest.mark.parametrize("dataset_class", [OverstatedStream, SinglePassStream])
def test_stream_that_ends_early_warns_at_the_end(dataset_class, tmp_path):
    options = {"max_steps": 20, "accelerator_config": {"dispatch_batches": False}}
    with pytest.warns(ScheduleWarning, match=r"step 5 of 20, .* 75% of the peak"):
        train_probe(tmp_path, [ScheduleCallback("linear()")], dataset=dataset_class(), **options)


def test_stream_that_ends_early_at_a_constant_learning_rate_does_not_warn(tmp_path):
    callbacks = [ScheduleCallback("constant()")]
    applied_lrs = train_probe(tmp_path, callbacks, dataset=OverstatedStream(), max_steps=20)
    assert applied_lrs == approx([0.3] * 5)


def test_run_that_skips_most_steps_warns_at_the_end(tmp_path):
    case = Case(epochs=1, batches_per_epoch=24, overflow_steps=range(2, 24))
    with pytest.warns(ScheduleWarning, match="22 of 24 steps"):
        train_probe(tmp_path, [ScheduleCallback("linear()")], case=case)
