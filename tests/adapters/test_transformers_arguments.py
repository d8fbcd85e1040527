"""A `ScheduleCallback` overrides nothing that the user has set in `TrainingArguments`."""

import copy
import dataclasses
import pickle

import pytest
import torch
from conformance import Case
from pytest import approx
from torch_drivers import (
    EXAMPLE,
    ProbeModel,
    create_training_arguments,
    create_transformers_trainer,
)
from transformers import HfArgumentParser, Trainer, TrainingArguments

import lrkit
from lrkit import ScheduleError, ScheduleWarning
from lrkit.transformers import ScheduleCallback, _compat

pytestmark = [
    pytest.mark.usefixtures("frozen_heap"),
    pytest.mark.filterwarnings("error::lrkit.ScheduleWarning"),
]

CASE = Case(epochs=1, batches_per_epoch=6)


@dataclasses.dataclass
class FinetuningArguments(TrainingArguments):
    """A subclass with other defaults, as TRL's configurations are."""

    learning_rate: float = 2e-5
    lr_scheduler_type: str = "cosine"
    warmup_steps: float = 0.5


def create_trainer(output_directory, schedule, **options):
    """Return a trainer that builds its optimizer from `learning_rate`."""
    options = {"optimizers": (None, None), "optim": "sgd"} | options
    callbacks = [ScheduleCallback(schedule)]
    return create_transformers_trainer(ProbeModel(CASE), output_directory, callbacks, **options)


def train_model(trainer):
    trainer.train()
    return trainer.model.first_group_lrs


def create_finetuning_trainer(output_directory, **options):
    arguments = FinetuningArguments(
        output_directory, max_steps=2, optim="sgd", use_cpu=True, report_to=[], **options
    )
    callbacks = [ScheduleCallback("linear(0.5)")]
    return Trainer(ProbeModel(CASE), arguments, train_dataset=[EXAMPLE], callbacks=callbacks)


def test_learning_rate_beside_another_peak_raises(tmp_path):
    trainer = create_trainer(tmp_path, "cosine(3e-3)", learning_rate=1e-5)
    with pytest.raises(ScheduleError, match=r"`learning_rate=1e-05`.* is 0.003"):
        trainer.train()
    assert not trainer.model.lr_rows

    trainer.optimizer = None
    trainer.args.learning_rate = 3e-3
    assert train_model(trainer)[0] == approx(3e-3)


def test_learning_rate_of_a_search_trial_beside_a_peak_raises(tmp_path):
    trainer = create_trainer(tmp_path, "cosine(3e-3)")
    trainer.model_init = lambda: ProbeModel(CASE)
    assert train_model(trainer)[0] == approx(3e-3)
    trainer.args.learning_rate = 1e-4
    with pytest.raises(ScheduleError, match=r"`learning_rate=0.0001`.* is 0.003"):
        trainer.train()


def test_learning_rate_that_an_existing_optimizer_ignores_raises(tmp_path):
    trainer = create_trainer(tmp_path, "cosine()", learning_rate=0.1)
    trainer.train()
    trainer.args.learning_rate = 0.02
    with pytest.raises(ScheduleError, match=r"`learning_rate=0.02`.* lr=0.1"):
        trainer.train()


@pytest.mark.parametrize("schedule_text", ["cosine()", "cosine(0.3)"])
def test_learning_rate_beside_a_passed_optimizer_raises(schedule_text, tmp_path):
    trainer = create_trainer(tmp_path, schedule_text, optimizers=None, learning_rate=1e-5)
    with pytest.raises(ScheduleError, match=r"`learning_rate=1e-05`.*0\.3"):
        trainer.train()


@pytest.mark.parametrize(("optimizer_lr", "is_logged"), [(0.2, True), (0.5, False), (1e-3, False)])
def test_replaced_lr_of_a_passed_optimizer_is_logged(optimizer_lr, is_logged, tmp_path, caplog):
    probe = ProbeModel(CASE)
    optimizers = (torch.optim.SGD(probe.parameters(), lr=optimizer_lr), None)  # the default is 1e-3
    callbacks = [ScheduleCallback("cosine(0.5)")]
    create_transformers_trainer(probe, tmp_path, callbacks, optimizers=optimizers).train()
    assert ("0.5, replaces the optimizer's lr=0.2" in caplog.text) == is_logged
    assert ("replaces" in caplog.text) == is_logged


def test_passed_learning_rate_that_equals_the_default_warns(tmp_path):
    with pytest.warns(ScheduleWarning, match=r"`learning_rate=5e-05`.* is 0.003"):
        create_trainer(tmp_path, "cosine(3e-3)", learning_rate=5e-5).train()


def test_defaults_of_a_subclass_are_no_conflict(tmp_path):
    trainer = create_finetuning_trainer(tmp_path, max_grad_norm=0, save_strategy="no")
    trainer.train()
    assert trainer.model.weights[0].item() == approx(-0.5 - 0.25)


def test_base_class_default_that_is_passed_to_a_subclass_raises(tmp_path):
    trainer = create_finetuning_trainer(tmp_path, learning_rate=5e-5)
    with pytest.raises(ScheduleError, match="FinetuningArguments has `learning_rate=5e-05`"):
        trainer.train()


def test_compat_recognizes_an_untouched_default(tmp_path):
    arguments = create_training_arguments(CASE, tmp_path)
    parser = HfArgumentParser(TrainingArguments)
    variants = [
        arguments,
        copy.deepcopy(arguments),
        pickle.loads(pickle.dumps(arguments)),
        copy.copy(arguments).set_training(batch_size=2),
        copy.copy(arguments).set_optimizer("sgd"),
        FinetuningArguments(**arguments.to_dict()),  # as TRL's trainers convert their `args`
        parser.parse_args_into_dataclasses(["--use_cpu", "--report_to", "none"])[0],
    ]
    assert all(_compat.is_default_untouched(variant, "learning_rate") for variant in variants)


@pytest.mark.parametrize(
    ("schedule_text", "options"),
    [
        ("cosine(0.5)", {"warmup_steps": 2}),
        ("cosine(warmup=1)", {"warmup_steps": 0.5}),
        ("linear(0.5)", {"lr_scheduler_type": "cosine"}),
        ("linear(0.5)", {"lr_scheduler_kwargs": {"power": 2}, "lr_scheduler_type": "polynomial"}),
        ("cosine(0.5)", {"lr_scheduler_kwargs": {"num_cycles": 2}, "lr_scheduler_type": "cosine"}),
    ],
)
def test_scheduler_argument_that_the_schedule_contradicts_raises(schedule_text, options, tmp_path):
    trainer = create_trainer(tmp_path, schedule_text, **options)
    with pytest.raises(ScheduleError, match=f"`{next(iter(options))}="):
        trainer.train()
    assert not trainer.model.lr_rows


@pytest.mark.parametrize(
    "options",
    [
        {"lr_scheduler_type": "cosine", "warmup_steps": 0.1},
        {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 0.1}},
        {"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 1},
    ],
)
def test_converted_arguments_are_no_conflict(options, tmp_path):
    options = {"learning_rate": 0.5, "max_steps": 6, **options}
    schedule = lrkit.convert(create_training_arguments(CASE, tmp_path, **options))
    applied_lrs = train_model(create_trainer(tmp_path, schedule, **options))
    assert applied_lrs == approx(schedule(range(6)).tolist())
