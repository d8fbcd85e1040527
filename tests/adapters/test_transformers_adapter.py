import copy

import pytest
import torch
from conformance import Case, compute_expected_lrs
from pytest import approx
from torch.optim.lr_scheduler import LambdaLR
from torch_drivers import ProbeModel, create_transformers_trainer
from torch_loop import create_sgd
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import lrkit
from lrkit import InputError, ScheduleError, ScheduleWarning
from lrkit.snapshots import TransformersSnapshots
from lrkit.torch import Scheduler
from lrkit.transformers import Plateau, ScheduleCallback, _compat

pytestmark = pytest.mark.usefixtures("frozen_heap")

PEAKLESS_WSD = lrkit.wsd(warmup="5%", decay="20%")
SWEEP_CASE = Case(epochs=4)
#: The trainer builds the optimizer itself, from `learning_rate`.
TRAINER_OPTIMIZER = {"optimizers": (None, None), "optim": "sgd"}


class ActionCallback(TrainerCallback):
    """Calls `action` after `step` steps."""

    def __init__(self, step, action):
        self.step = step
        self.action = action

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            self.action()


def train_probe(output_directory, callbacks, case=None, is_resuming=False, **options):
    """Train a new probe, and return the first group's applied learning rates."""
    probe = ProbeModel(case or Case())
    trainer = create_transformers_trainer(probe, output_directory, callbacks, **options)
    trainer.can_return_loss = True  # evaluations then report a loss without labels
    trainer.train(resume_from_checkpoint=is_resuming)
    return probe.first_group_lrs


def approximate_expected_lrs(case):
    return approx(compute_expected_lrs(case)[:, 0], rel=1e-12)


def compute_sweep_lrs(learning_rate):
    schedule = PEAKLESS_WSD.replace(peak=learning_rate).bind(steps=SWEEP_CASE.total_steps)
    return [schedule(step) for step in range(schedule.total)]


def test_one_callback_follows_a_learning_rate_sweep(tmp_path):
    callback = ScheduleCallback(PEAKLESS_WSD)
    for learning_rate in (1e-3, 3e-5, 0.2):
        applied_lrs = train_probe(
            tmp_path, [callback], SWEEP_CASE, learning_rate=learning_rate, **TRAINER_OPTIMIZER
        )
        assert applied_lrs == compute_sweep_lrs(learning_rate)
        assert callback.schedule.peak == learning_rate


def test_peak_follows_the_trials_of_a_hyperparameter_search(tmp_path):
    """`hyperparameter_search` sets the arguments of one trainer, which then calls `model_init`."""
    callbacks = [ScheduleCallback(PEAKLESS_WSD)]
    trainer = create_transformers_trainer(
        ProbeModel(SWEEP_CASE), tmp_path, callbacks, **TRAINER_OPTIMIZER
    )
    trainer.model_init = lambda: ProbeModel(SWEEP_CASE)
    for learning_rate in (1e-3, 3e-5):
        trainer.args.learning_rate = learning_rate
        trainer.train()
        assert trainer.model.first_group_lrs == compute_sweep_lrs(learning_rate)


def test_changed_learning_rate_takes_precedence_on_resume(tmp_path):
    callbacks = [ScheduleCallback(PEAKLESS_WSD)]
    options = {"case": SWEEP_CASE, **TRAINER_OPTIMIZER}
    train_probe(tmp_path, callbacks, stop_step=17, learning_rate=0.1, **options)
    with pytest.warns(ScheduleWarning, match=r"0\.1.*0\.4"):
        resumed_lrs = train_probe(
            tmp_path, callbacks, is_resuming=True, learning_rate=0.4, **options
        )
    assert resumed_lrs == compute_sweep_lrs(0.4)[17:]


def test_resumed_cooldown_stops_training_and_saves_a_snapshot(tmp_path):
    first_callback = ScheduleCallback("constant(1.0)")
    cooldown_callback = ActionCallback(3, lambda: first_callback.cooldown("1ep"))
    applied_lrs = train_probe(tmp_path, [first_callback, cooldown_callback], stop_step=5)
    callback = ScheduleCallback("constant(1.0)")
    snapshots = TransformersSnapshots(tmp_path / "snapshots")
    applied_lrs += train_probe(tmp_path, [snapshots, callback], is_resuming=True)
    assert applied_lrs == approx([1, 1, 1, 1, 0.8, 0.6, 0.4, 0.2])
    assert str(callback.schedule).endswith('.cooldown(3, "1ep")')
    assert snapshots.steps == [8]


def test_trainer_lr_scheduler_is_the_lrkit_scheduler(tmp_path):
    callback = ScheduleCallback("constant()")
    trainer = create_transformers_trainer(ProbeModel(Case(epochs=1)), tmp_path, [callback])
    trainer.train()
    assert trainer.lr_scheduler is callback.scheduler
    assert isinstance(trainer.lr_scheduler, Scheduler)


def test_plateau_ignores_the_repeated_evaluation_on_resume(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True}
    callback = ScheduleCallback("constant(1.0)", plateau=Plateau(factor=0.5, patience=1))
    applied_lrs = train_probe(tmp_path, [copy.copy(callback)], stop_step=4, **options)
    applied_lrs += train_probe(tmp_path, [callback], is_resuming=True, **options)
    assert applied_lrs == [1] * 6 + [0.5] * 4 + [0.25] * 4 + [0.125]
    assert lrkit.parse(str(callback.schedule))(range(15)).tolist() == applied_lrs


@pytest.mark.parametrize(
    ("eval_strategy", "message"), [("no", "eval_strategy"), ("epoch", "'accuracy'.*eval_runtime")]
)
def test_plateau_without_its_metric_raises(eval_strategy, message, tmp_path):
    callback = ScheduleCallback("constant(1.0)", plateau=Plateau(metric="accuracy"))
    with pytest.raises(ScheduleError, match=message):
        train_probe(tmp_path, [callback], eval_strategy=eval_strategy)


@pytest.mark.parametrize("schedule_text", ["cosine(0.3)", "cosine()"])
def test_builtin_checkpoint_resumes_only_with_a_matching_schedule(schedule_text, tmp_path):
    applied_lrs = train_probe(tmp_path, [], stop_step=7, lr_scheduler_type="cosine")
    with pytest.raises(ScheduleError, match="does not agree"):
        train_probe(tmp_path, [ScheduleCallback("linear(0.3)")], is_resuming=True)
    applied_lrs += train_probe(tmp_path, [ScheduleCallback(schedule_text)], is_resuming=True)
    assert applied_lrs == approximate_expected_lrs(Case("cosine(0.3)"))


def test_model_only_checkpoint_resumes_at_global_step(tmp_path):
    applied_lrs = []
    for stop_step, is_resuming in [(7, False), (None, True)]:
        callbacks = [ScheduleCallback(Case().schedule_text)]
        applied_lrs += train_probe(
            tmp_path, callbacks, is_resuming=is_resuming, stop_step=stop_step, save_only_model=True
        )
    assert applied_lrs == approximate_expected_lrs(Case())


@pytest.mark.parametrize("schedule_text", [Case().schedule_text, "cosine()"])
def test_second_train_call_restarts_the_schedule(schedule_text, tmp_path):
    probe = ProbeModel(Case(schedule_text, lr_scales=(1.0, 0.1)))
    trainer = create_transformers_trainer(probe, tmp_path, [ScheduleCallback(schedule_text)])
    trainer.train()
    trainer.train()
    assert probe.lr_rows[15:] == probe.lr_rows[:15]
    assert probe.lr_rows[0] == approx([0.3, 0.03])


def test_retry_of_auto_find_batch_size_restarts_the_schedule(tmp_path):
    pending_errors = [RuntimeError("CUDA out of memory.")]

    def raise_pending_error():
        if pending_errors:
            raise pending_errors.pop()

    case = Case("linear(1.0)", epochs=1, batches_per_epoch=6)
    callbacks = [ScheduleCallback(case.schedule_text), ActionCallback(2, raise_pending_error)]
    applied_lrs = train_probe(
        tmp_path, callbacks, case, auto_find_batch_size=True, per_device_train_batch_size=2
    )
    assert applied_lrs == approx([1, 2 / 3, *(1 - step / 6 for step in range(6))])


def test_scheduler_passed_to_the_trainer_ignores_skipped_steps(tmp_path):
    probe = ProbeModel(Case(overflow_steps=(0, 4), is_fused=True))
    scheduler = Scheduler(probe.create_optimizer(), probe.case.bound_schedule)
    optimizers = (scheduler.optimizer, scheduler)
    create_transformers_trainer(probe, tmp_path, [], optimizers=optimizers).train()
    assert probe.first_group_lrs == approximate_expected_lrs(probe.case)


@pytest.mark.parametrize("source", ["optimizers", "lr_scheduler_type", "callbacks"])
def test_second_scheduler_raises_before_the_first_step(source, tmp_path):
    probe = ProbeModel(Case())
    callbacks = [ScheduleCallback("cosine(0.3)")]
    options = {}
    if source == "optimizers":
        optimizer = probe.create_optimizer()
        options = {"optimizers": (optimizer, LambdaLR(optimizer, lambda step: 1))}
    elif source == "lr_scheduler_type":
        options = {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "epoch"}
    else:
        callbacks.append(ScheduleCallback("linear(0.3)"))
    with pytest.raises(ScheduleError, match="second scheduler"):
        create_transformers_trainer(probe, tmp_path, callbacks, **options).train()
    assert not probe.lr_rows


def test_snapshots_without_a_schedule_callback_raise_before_the_first_step(tmp_path):
    probe = ProbeModel(Case())
    with pytest.raises(InputError, match="ScheduleCallback"):
        create_transformers_trainer(probe, tmp_path, [TransformersSnapshots(tmp_path)]).train()
    assert not probe.lr_rows


@pytest.mark.parametrize(
    ("case", "parameter_name"),
    [(Case(has_length=False), "steps_per_epoch"), (Case(lr_scales=(2, 3)), "lr_scale")],
)
def test_missing_argument_is_named(case, parameter_name, tmp_path):
    with pytest.raises(ScheduleError, match=parameter_name):
        train_probe(tmp_path, [ScheduleCallback(case.schedule_text)], case)


def test_compat_reads_lrkit_state_from_a_lambda_lr():
    builtin_scheduler = LambdaLR(create_sgd(), lambda step: 1)
    state = Scheduler(create_sgd(), "constant()", last_epoch=4).state_dict() | {"lr_lambdas": []}
    builtin_scheduler.load_state_dict(state)
    loaded_state = _compat.get_loaded_state(builtin_scheduler)
    assert loaded_state["last_epoch"] == 5
    assert loaded_state["planned"] == "constant(1.0)"


def test_compat_restores_the_lambda_lr_after_an_error():
    builtin_scheduler = LambdaLR(create_sgd(), lambda step: 0.5)
    optimizer = builtin_scheduler.optimizer
    with (
        pytest.raises(ScheduleError, match="steps"),
        _compat.convert_in_place(builtin_scheduler, Scheduler) as scheduler,
    ):
        Scheduler.__init__(scheduler, optimizer, "cosine()")
    assert type(builtin_scheduler) is LambdaLR
    assert builtin_scheduler.get_last_lr() == [0.5]


def load_pretrained_distilgpt2():
    """Return the tokenizer and the model, of which only the last of six blocks is trainable."""
    model_name = "distilbert/distilgpt2"
    try:
        tokenizer = AutoTokenizer.from_pretrained(model_name)
        model = AutoModelForCausalLM.from_pretrained(model_name).eval()
    except OSError:
        pytest.skip(f"needs {model_name} from the model hub")
    model.requires_grad_(False).transformer.h[-1].requires_grad_(True)
    return tokenizer, model


def test_resumed_distilgpt2_ensemble_has_lower_loss_than_member_mean(shared_directory, tmp_path):
    tokenizer, pretrained_model = load_pretrained_distilgpt2()
    text = (shared_directory / "data/tinyshakespeare.txt").read_text()[:3000]
    sequences = torch.tensor(tokenizer(text)["input_ids"][: 16 * 32]).view(16, 32)
    train_dataset = [{"input_ids": sequence, "labels": sequence} for sequence in sequences[:12]]
    test_sequences = sequences[12:]
    arguments = TrainingArguments(
        tmp_path,
        num_train_epochs=1,
        per_device_train_batch_size=2,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
        logging_steps=1,
    )

    class StoppingCallback(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_save = control.should_training_stop = state.global_step == 4

    for is_resuming in (False, True):
        model = copy.deepcopy(pretrained_model)
        snapshots = TransformersSnapshots(tmp_path / "snapshots")
        callbacks = [ScheduleCallback("sgdr(1e-3, cycles=2)"), snapshots, StoppingCallback()]
        trainer = Trainer(model, arguments, train_dataset=train_dataset, callbacks=callbacks)
        with pytest.warns(ScheduleWarning, match="short-warmup"):
            trainer.train(resume_from_checkpoint=is_resuming)

    logged_lrs = [row["learning_rate"] for row in trainer.state.log_history if "loss" in row]
    assert logged_lrs == approx([1e-3, 7.5e-4, 2.5e-4] * 2)
    assert snapshots.steps == [3, 6]

    def compute_loss(logits):
        return torch.nn.functional.cross_entropy(logits[:, :-1].mT, test_sequences[:, 1:]).item()

    with torch.no_grad():
        ensemble = snapshots.ensemble(model, last=2)
        ensemble_loss = compute_loss(ensemble(test_sequences))
        pretrained_loss = compute_loss(pretrained_model(test_sequences).logits)
        member_losses = [
            compute_loss(member(test_sequences).logits) for member in ensemble.members()
        ]
    assert member_losses[0] != member_losses[1]
    assert ensemble_loss < sum(member_losses) / 2
    assert ensemble_loss < pretrained_loss
