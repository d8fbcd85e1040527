import pytest
import torch
from conformance import Case, compute_expected_lrs
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    BaseFinetuning,
    BatchSizeFinder,
    GradientAccumulationScheduler,
    LambdaCallback,
    LearningRateMonitor,
    ModelCheckpoint,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from pytest import approx
from torch.utils.data import DataLoader
from torch_drivers import (
    LIGHTNING_CHECKPOINT_NAME,
    ProbeModel,
    create_dataset,
    create_lightning_module,
    create_lightning_trainer,
)

import lrkit
from lrkit import InputError, ScheduleError, ScheduleWarning
from lrkit.lightning import Plateau, configure
from lrkit.snapshots import LightningSnapshots

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")
forbid_schedule_warnings = pytest.mark.filterwarnings("error::lrkit.ScheduleWarning")

UNSIZED_CASE = Case("cosine(1.0)", has_length=False)
EPOCH_LIMIT_ONLY = {"max_steps": -1, "max_epochs": 2}


class SweepModule(LightningModule):
    """A module that takes its learning rate from `hparams`, as in a sweep."""

    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.probe = ProbeModel(Case(epochs=4))

    def training_step(self, batch, batch_index):
        return self.probe()["loss"]

    def optimizer_step(self, *args):
        super().optimizer_step(*args)
        self.probe.record_step()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=self.hparams.lr)
        return configure(self, optimizer, lrkit.wsd(warmup="5%", decay="20%"))


class ManualModule(LightningModule):
    """A module in manual optimization, whose optimizers come from `create_configs(module)`."""

    def __init__(self, case, create_configs, steps_scheduler=False):
        super().__init__()
        self.automatic_optimization = False
        self.probe = ProbeModel(case)
        self.create_configs = create_configs
        self.steps_scheduler = steps_scheduler

    def training_step(self, batch, batch_index):
        self.zero_grad()
        self.manual_backward(self.probe()["loss"])
        optimizers = self.optimizers()
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            optimizer.step()
        self.probe.record_step()
        if self.steps_scheduler:
            self.lr_schedulers().step()

    def configure_optimizers(self):
        return self.create_configs(self)


def create_module(case, **configure_options):
    return create_lightning_module(ProbeModel(case), **configure_options)


def create_loader(case):
    return DataLoader(create_dataset(case))


def fit_module(module, output_directory, callbacks=(), is_resuming=False, **trainer_options):
    """Train `module`, and return the first group's applied learning rates."""
    case = module.probe.case
    trainer = create_lightning_trainer(case, output_directory, callbacks, **trainer_options)
    checkpoint_path = output_directory / LIGHTNING_CHECKPOINT_NAME if is_resuming else None
    trainer.fit(module, create_loader(case), ckpt_path=checkpoint_path)
    return module.probe.first_group_lrs


def compute_linear_decay(total_steps):
    return [1 - step / total_steps for step in range(total_steps)]


def compute_sweep_lrs(lr):
    schedule = lrkit.wsd(lr, warmup=1, decay=4, total=20)
    return [schedule(step) for step in range(20)]


@pytest.mark.parametrize("lr", [1e-3, 0.2])
def test_peak_follows_hparams_lr(lr, tmp_path):
    assert fit_module(SweepModule(lr), tmp_path) == compute_sweep_lrs(lr)


def test_second_fit_uses_the_changed_hparams_lr(tmp_path):
    module = SweepModule(0.1)
    fit_module(module, tmp_path)
    module.hparams.lr = 0.003
    assert fit_module(module, tmp_path) == compute_sweep_lrs(0.1) + compute_sweep_lrs(0.003)


def test_changed_hparams_lr_takes_precedence_on_resume(tmp_path):
    fit_module(SweepModule(0.1), tmp_path, stop_step=17)
    with pytest.warns(ScheduleWarning, match=r"wsd\(0.1,.*wsd\(0.4,"):
        resumed_lrs = fit_module(SweepModule(0.4), tmp_path, is_resuming=True)
    assert resumed_lrs == compute_sweep_lrs(0.4)[17:]


def test_learning_rate_monitor_logs_the_applied_lrs(tmp_path):
    monitor = LearningRateMonitor("step")
    module = create_module(Case("cosine(1.0)", epochs=2))
    applied_lrs = fit_module(
        module, tmp_path, [monitor], logger=CSVLogger(tmp_path), log_every_n_steps=1
    )
    assert applied_lrs[-1] == approx(0.024, abs=5e-4)
    assert monitor.lrs["lr-SGD"] == applied_lrs


def test_decay_with_unknown_run_length_raises(tmp_path):
    with pytest.raises(ScheduleError, match="steps"):
        fit_module(create_module(UNSIZED_CASE), tmp_path, **EPOCH_LIMIT_ONLY)


def test_steps_per_epoch_sizes_an_unsized_loader(tmp_path):
    module = create_module(UNSIZED_CASE, steps_per_epoch=5)
    assert fit_module(module, tmp_path, **EPOCH_LIMIT_ONLY)[5] == approx(0.5)


def test_limit_train_batches_sizes_an_unsized_loader(tmp_path):
    module = create_module(UNSIZED_CASE)
    assert fit_module(module, tmp_path, limit_train_batches=4, **EPOCH_LIMIT_ONLY)[4] == approx(0.5)


def test_constant_schedule_needs_no_run_length(tmp_path):
    module = create_module(UNSIZED_CASE._replace(schedule_text="constant(1.0)"))
    assert fit_module(module, tmp_path, **EPOCH_LIMIT_ONLY) == [1] * 10


@pytest.mark.parametrize(
    ("callbacks", "trainer_options", "total_steps"),
    [
        ([GradientAccumulationScheduler({1: 2, 2: 4, 7: 8})], {}, 5 + 3 + 2),
        ([], {"max_steps": 7}, 7),
        ([], {"max_steps": 70}, 15),
        ([], {"max_steps": 7, "max_epochs": None}, 7),
        ([], {"limit_train_batches": 0.8}, 12),
    ],
)
def test_decay_ends_with_the_run(callbacks, trainer_options, total_steps, tmp_path):
    module = create_module(Case("linear(1.0)"))
    applied_lrs = fit_module(module, tmp_path, callbacks, **trainer_options)
    assert applied_lrs == approx(compute_linear_decay(total_steps))


def test_training_step_that_returns_none_is_not_counted(tmp_path):
    def skip_second_batch(module, batch, batch_index):
        return None if batch_index == 1 else module.probe()["loss"]

    module = create_module(Case("linear(1.5)"))
    type(module).training_step = skip_second_batch
    assert fit_module(module, tmp_path)[:4] == approx([1.5, 0, 1.4, 1.3])


@pytest.mark.parametrize("steps_scheduler", [False, True])
def test_manual_optimization_advances_once_per_step(steps_scheduler, tmp_path):
    def create_configs(module):
        return configure(module, module.probe.create_optimizer(), Case().schedule_text)

    applied_lrs = fit_module(ManualModule(Case(), create_configs, steps_scheduler), tmp_path)
    assert applied_lrs == approx(compute_expected_lrs(Case())[:, 0], rel=1e-12)


@forbid_schedule_warnings
def test_max_steps_is_divided_among_separately_configured_optimizers(tmp_path):
    def create_configs(module):
        pairs = zip(module.probe.weights, ["linear(1.0)", "linear(0.1)"], strict=True)
        return [configure(module, torch.optim.SGD([weight]), text) for weight, text in pairs]

    lr_rows = []
    for is_resuming, stop_step in [(False, 4), (True, None)]:
        module = ManualModule(Case(lr_scales=(1, 1)), create_configs)
        fit_module(module, tmp_path, is_resuming=is_resuming, stop_step=stop_step, max_steps=8)
        lr_rows += module.probe.lr_rows
    assert lr_rows == [approx([lr, lr / 10]) for lr in compute_linear_decay(4)]


@forbid_schedule_warnings
@pytest.mark.parametrize("steps_scheduler", [False, True])
def test_list_of_optimizers_shares_one_scheduler_across_a_resume(steps_scheduler, tmp_path):
    def create_configs(module):
        pairs = zip(module.probe.weights, [0.02, 3e-4], strict=True)
        optimizers = [torch.optim.SGD([weight], lr=lr) for weight, lr in pairs]
        return configure(module, optimizers, "linear()")

    lr_rows = []
    for is_resuming, stop_step in [(False, 2 * 7), (True, None)]:
        module = ManualModule(Case(lr_scales=(1, 1)), create_configs, steps_scheduler)
        fit_module(module, tmp_path, is_resuming=is_resuming, stop_step=stop_step)
        lr_rows += module.probe.lr_rows
    assert lr_rows == [approx([0.02 * value, 3e-4 * value]) for value in compute_linear_decay(15)]


def create_cooldown_callback():
    def start_cooldown(trainer, module, *args):
        if trainer.global_step == 3:
            module.lr_schedulers().cooldown("1ep")

    return LambdaCallback(on_train_batch_end=start_cooldown)


@pytest.mark.parametrize("schedule_text", ["constant(1.0)", "constant()"])
def test_resumed_cooldown_stops_training_and_saves_a_snapshot(schedule_text, tmp_path):
    case = Case(schedule_text, optimizer_lr=1.0)
    snapshots = LightningSnapshots(tmp_path / "snapshots")
    applied_lrs = fit_module(
        create_module(case), tmp_path, [create_cooldown_callback()], stop_step=4
    )
    applied_lrs += fit_module(create_module(case), tmp_path, [snapshots], is_resuming=True)
    assert applied_lrs == approx([1, 1, 1, 1, 0.8, 0.6, 0.4, 0.2])
    assert snapshots.steps == [8]


def test_cooldown_past_the_end_of_the_run_warns(tmp_path):
    module = create_module(Case("constant(1.0)"))
    with pytest.warns(ScheduleWarning, match="trainer stops at 5"):
        fit_module(module, tmp_path, [create_cooldown_callback()], max_epochs=1)


def test_plateau_drop_is_in_the_checkpoint_of_the_same_validation(tmp_path):
    def log_constant_loss(module, *args):
        module.log("val_loss", 1.0, batch_size=1)

    case = Case("constant(1.0)", epochs=6, batches_per_epoch=2)
    applied_lrs = []
    for checkpoint_path, stop_step in [(None, 6), (tmp_path / "last.ckpt", None)]:
        module = create_module(case, plateau=Plateau(factor=0.5, patience=1))
        type(module).validation_step = log_constant_loss
        callbacks = [ModelCheckpoint(tmp_path, save_last=True, save_on_train_epoch_end=False)]
        trainer = create_lightning_trainer(
            case, tmp_path, callbacks, stop_step, enable_checkpointing=True
        )
        trainer.fit(module, create_loader(case), create_loader(case), ckpt_path=checkpoint_path)
        applied_lrs += module.probe.first_group_lrs
    assert applied_lrs == [1] * 6 + [0.5] * 4 + [0.25] * 2
    assert lrkit.parse(str(module.lr_schedulers().schedule))(range(12)).tolist() == applied_lrs


def test_resume_at_a_restart_keeps_its_snapshot(tmp_path):
    snapshot_directory = tmp_path / "snapshots"
    first_callbacks = [LightningSnapshots(snapshot_directory)]
    fit_module(create_module(Case()), tmp_path, first_callbacks, stop_step=5)
    module = create_module(Case())
    module.forward = lambda inputs: inputs
    snapshots = LightningSnapshots(snapshot_directory)
    fit_module(module, tmp_path, [snapshots], is_resuming=True)
    assert snapshots.steps == [5, 15]
    assert not (snapshot_directory / "set-aside").exists()
    assert snapshots.ensemble(module, output="logits")(torch.zeros(1, 2)).exp().tolist() == [
        [0.5, 0.5]
    ]


def test_stateful_loader_is_restored_on_resume(tmp_path):
    """This covers the private attribute that `lrkit.lightning._compat` resets."""

    class StatefulLoader(DataLoader):
        restored_state = None

        def state_dict(self):
            return {"position": 7}

        def load_state_dict(self, state_dict):
            self.restored_state = state_dict

    case = Case()
    loader = StatefulLoader(create_dataset(case))
    create_lightning_trainer(case, tmp_path, stop_step=7).fit(create_module(case), loader)
    trainer = create_lightning_trainer(case, tmp_path)
    trainer.fit(create_module(case), loader, ckpt_path=tmp_path / LIGHTNING_CHECKPOINT_NAME)
    assert loader.restored_state == {"position": 7}


def test_fast_dev_run_accepts_a_warmup(tmp_path):
    module = create_module(Case("cosine(1.0, warmup=3, floor=0.5)"))
    assert fit_module(module, tmp_path, fast_dev_run=True) == [0.5]


@pytest.mark.parametrize("peak", [1.0, None])
def test_lr_find_does_not_affect_the_following_fit(peak, tmp_path):
    case = Case(str(lrkit.cosine(peak, warmup=3, floor="50%")))
    module = create_module(case)
    trainer = create_lightning_trainer(case, tmp_path)
    Tuner(trainer).lr_find(module, create_loader(case), num_training=12, update_attr=False)
    module.probe.lr_rows.clear()
    trainer.fit(module, create_loader(case))
    assert module.probe.lr_rows == approx(compute_expected_lrs(case), rel=1e-12)


@forbid_schedule_warnings
@pytest.mark.parametrize(
    ("limit_name", "first_limit", "second_limit"), [("max_epochs", 1, 3), ("max_steps", 5, 15)]
)
def test_second_fit_spans_the_remaining_steps(limit_name, first_limit, second_limit, tmp_path):
    case = Case("linear(1.0)")
    module = create_module(case)
    loader = create_loader(case)
    trainer = create_lightning_trainer(case, tmp_path, stop_step=8, **{limit_name: first_limit})
    trainer.fit(module, loader)
    trainer.fit(module, loader)  # no steps remain
    loop = trainer.fit_loop if limit_name == "max_epochs" else trainer.fit_loop.epoch_loop
    setattr(loop, limit_name, second_limit)
    trainer.fit(module, loader)
    applied_lrs = module.probe.first_group_lrs + fit_module(
        create_module(case), tmp_path, is_resuming=True, **{limit_name: second_limit}
    )
    assert applied_lrs == approx(compute_linear_decay(5) + compute_linear_decay(10))


@pytest.mark.filterwarnings("ignore::lrkit.ScheduleWarning")
def test_second_fit_shorter_than_the_warmup_uses_the_whole_run_length(tmp_path):
    case = Case("linear(1.0, warmup=8)", epochs=3, batches_per_epoch=4)
    module = create_module(case)
    trainer = create_lightning_trainer(case, tmp_path)
    trainer.fit(module, create_loader(case))
    trainer.fit_loop.max_epochs = 4
    trainer.fit(module, create_loader(case))
    assert module.probe.first_group_lrs[12:] == approx([step / 8 for step in range(4)])


@forbid_schedule_warnings
def test_batch_size_finder_determines_the_run_length(tmp_path):
    case = Case("linear(1.0)", epochs=1, batches_per_epoch=16)
    module = create_module(case)
    module.batch_size = 1
    type(module).train_dataloader = lambda self: DataLoader(create_dataset(case), self.batch_size)
    callbacks = [
        BatchSizeFinder(steps_per_trial=1, max_trials=2),
        LambdaCallback(on_train_start=lambda *args: module.probe.lr_rows.clear()),
    ]
    create_lightning_trainer(case, tmp_path, callbacks).fit(module)
    assert module.batch_size > 1
    assert module.probe.first_group_lrs == approx(compute_linear_decay(16 // module.batch_size))


class BackboneModule(LightningModule):
    """A module whose optimizer starts without the backbone. It records the backbone's steps."""

    def __init__(self, case):
        super().__init__()
        self.probe = ProbeModel(case)
        self.backbone = torch.nn.Linear(1, 1, bias=False, dtype=torch.float64)
        self.backbone.weight.data.zero_()
        self.backbone_lrs = []

    def on_train_start(self):
        if self.trainer.ckpt_path:  # Lightning restores the group, but freezes its weights again
            self.backbone.requires_grad_()

    def training_step(self, batch, batch_index):
        return self.probe()["loss"] + self.backbone.weight.sum()

    def optimizer_step(self, *args):
        super().optimizer_step(*args)
        self.backbone_lrs.append(-self.backbone.weight.item())
        self.backbone.weight.data.zero_()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.probe.parameters(), lr=1.0)
        return configure(self, optimizer, self.probe.case.schedule_text)


@pytest.mark.parametrize("schedule_text", ["linear(1.0)", "linear()"])
@pytest.mark.parametrize(
    ("finetuning_options", "epoch_scales"),
    [({}, [0, 0.1, 0.4]), ({"backbone_initial_lr": 0.013}, [0, 0.013, 0.078])],
)
def test_backbone_finetuning_lrs_become_scales(
    finetuning_options, epoch_scales, schedule_text, tmp_path
):
    """The callback starts the backbone at a tenth or at an explicit value, and then doubles it."""
    applied_lrs = []
    for is_resuming, stop_step in [(False, 6), (True, None)]:
        module = BackboneModule(Case(schedule_text, batches_per_epoch=4))
        callbacks = [BackboneFinetuning(1, **finetuning_options)]
        fit_module(module, tmp_path, callbacks, is_resuming, stop_step=stop_step)
        applied_lrs += module.backbone_lrs
    expected_lrs = [(1 - step / 12) * epoch_scales[step // 4] for step in range(12)]
    assert applied_lrs == approx(expected_lrs)


@pytest.mark.parametrize("schedule_text", ["linear(1.0)", "linear()"])
@pytest.mark.parametrize(
    ("group_options", "expected_scale"),
    [({"lr_scale": 0.3}, 0.3), ({"lr": 0.1}, 0.1), ({"lr": 0.05}, 0.1)],
)
def test_group_added_by_finetuning_keeps_its_scale_or_peak(
    group_options, expected_scale, schedule_text, tmp_path
):
    """The group is added at a learning rate of 0.5, of which 0.05 is Lightning's default tenth."""

    class GroupAddingCallback(BaseFinetuning):
        def freeze_before_training(self, module):
            pass

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                optimizer.add_param_group({"params": module.backbone.parameters(), **group_options})

    module = BackboneModule(Case(schedule_text, epochs=2, batches_per_epoch=4))
    module.on_train_epoch_start = module.zero_grad  # no optimizer has cleared the gradient so far
    fit_module(module, tmp_path, [GroupAddingCallback()])
    expected_lrs = [expected_scale * value for value in compute_linear_decay(8)[4:]]
    assert module.backbone_lrs[4:] == approx(expected_lrs)


def test_ambiguous_group_lrs_raise(tmp_path):
    with pytest.raises(ScheduleError, match="lr_scale"):
        fit_module(create_module(Case(lr_scales=(2, 3))), tmp_path)


def test_plateau_without_its_metric_raises(tmp_path):
    with pytest.raises(ScheduleError, match="'val_loss' was not logged"):
        fit_module(create_module(Case(), plateau=Plateau()), tmp_path)


def test_snapshots_without_an_lrkit_scheduler_raise(tmp_path):
    module = create_module(Case())
    module.configure_optimizers = module.probe.create_optimizer
    with pytest.raises(InputError, match="configure"):
        fit_module(module, tmp_path, [LightningSnapshots(tmp_path)])
