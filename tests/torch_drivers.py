"""Drivers of the conformance suite for PyTorch and the trainers that are built on it.

The frameworks are imported inside the functions, so that a test loads only the one that it uses.
"""

import torch
from pytest import approx
from torch.utils.data import DataLoader, IterableDataset

from lrkit.torch import Scheduler

EXAMPLE = {"x": 0.0}
LIGHTNING_CHECKPOINT_NAME = "saved.ckpt"


class ProbeModel(torch.nn.Module):
    """A model with one weight per parameter group, whose change is the applied learning rate.

    Attributes:
        lr_rows: The applied learning rates: one row per attempted step, one column per group.
        attempted_steps: The number of attempted steps, including those before a resume.
    """

    def __init__(self, case):
        super().__init__()
        self.case = case
        self.lr_rows = []
        self.attempted_steps = 0
        self.weights = torch.nn.ParameterList(
            torch.zeros(1, dtype=torch.float64) for _ in case.lr_scales
        )

    @property
    def first_group_lrs(self):
        return [row[0] for row in self.lr_rows]

    def forward(self, x=None):
        slope = torch.inf if self.attempted_steps in self.case.overflow_steps else 1.0
        return {"loss": slope * sum(self.weights).sum()}

    def create_optimizer(self):
        groups = [
            {"params": [weight], "lr": self.case.optimizer_lr * scale}
            for weight, scale in zip(self.weights, self.case.lr_scales, strict=True)
        ]
        return torch.optim.SGD(groups, fused=self.case.is_fused)

    def record_step(self):
        """Record an attempted step. A short accumulation window may have a gradient below 1."""
        self.lr_rows.append(
            [
                -weight.item() / weight.grad.item() if weight.item() else 0.0
                for weight in self.weights
            ]
        )
        self.attempted_steps += 1
        for weight in self.weights:
            weight.data.zero_()


class UnsizedDataset(IterableDataset):
    def __init__(self, example_count):
        self.example_count = example_count

    def __iter__(self):
        return iter([EXAMPLE] * self.example_count)


def create_dataset(case, process_count=1):
    if case.has_length:
        return [EXAMPLE] * case.batches_per_epoch * process_count
    return UnsizedDataset(case.batches_per_epoch)


def create_scaler(case):
    return torch.amp.GradScaler("cpu", init_scale=1024.0) if case.overflow_steps else None


def train_with_resume(train_segment, case):
    """Call `train_segment(probe, stop_step, is_resuming)`, and again if `case` has a stop."""
    first_probe = ProbeModel(case)
    train_segment(first_probe, case.stop_step, False)
    if not case.stop_step:
        return first_probe.lr_rows
    resumed_probe = ProbeModel(case)
    resumed_probe.attempted_steps = case.stop_step
    train_segment(resumed_probe, None, True)
    return first_probe.lr_rows + resumed_probe.lr_rows


def train_with_pytorch(case, output_directory):
    checkpoint_path = output_directory / "checkpoint.pt"

    def train_segment(probe, stop_step, is_resuming):
        optimizer = probe.create_optimizer()
        scaler = create_scaler(case)
        scheduler = Scheduler(optimizer, case.schedule_text, scaler=scaler, **case.run_length)
        scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
        components = [scheduler, optimizer, scaler]
        if is_resuming:
            for component, state in zip(components, torch.load(checkpoint_path), strict=True):
                component.load_state_dict(state)
        for _ in range(probe.attempted_steps, stop_step or case.total_steps):
            optimizer.zero_grad()
            for _ in range(case.accumulation_steps):
                scaler.scale(probe()["loss"]).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            probe.record_step()
        torch.save([component.state_dict() for component in components], checkpoint_path)

    return train_with_resume(train_segment, case)


def train_with_accelerate(
    case, output_directory, is_prepared=True, optimizer_source="before-prepare", **options
):
    """Run the loop of Accelerate's documentation, which steps the scheduler after every batch.

    `optimizer_source` selects what the scheduler is built on: the optimizer "before-prepare", the
    same object "after-prepare", or the "wrapper" that `prepare` returns.
    """
    from accelerate import Accelerator

    checkpoint_directory = output_directory / "checkpoint"

    def prepare_components(accelerator, probe):
        raw_optimizer = probe.create_optimizer()
        if optimizer_source == "before-prepare":
            scheduler = Scheduler(raw_optimizer, case.schedule_text, **case.run_length)
        loader = DataLoader(create_dataset(case, accelerator.num_processes))
        model, optimizer, loader = accelerator.prepare(probe, raw_optimizer, loader)
        if optimizer_source != "before-prepare":
            scheduled_optimizer = optimizer if optimizer_source == "wrapper" else raw_optimizer
            scheduler = Scheduler(scheduled_optimizer, case.schedule_text, **case.run_length)
        if is_prepared:
            scheduler = accelerator.prepare(scheduler)
        else:
            accelerator.register_for_checkpointing(scheduler)
        return model, optimizer, loader, scheduler

    def iterate_remaining_batches(accelerator, loader, attempted_steps):
        first_epoch, steps_in_epoch = divmod(attempted_steps, case.steps_per_epoch)
        yield from accelerator.skip_first_batches(loader, steps_in_epoch * case.accumulation_steps)
        for _ in range(first_epoch + 1, case.epochs):
            yield from loader

    def train_segment(probe, stop_step, is_resuming):
        accelerator = Accelerator(
            cpu=True, gradient_accumulation_steps=case.accumulation_steps, **options
        )
        accelerator.scaler = create_scaler(case)  # Accelerate creates none on a CPU
        model, optimizer, loader, scheduler = prepare_components(accelerator, probe)
        if is_resuming:
            accelerator.load_state(checkpoint_directory)
        for batch in iterate_remaining_batches(accelerator, loader, probe.attempted_steps):
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                scheduler.step()
                if accelerator.sync_gradients:
                    probe.record_step()
                optimizer.zero_grad()
            if probe.attempted_steps == stop_step:
                accelerator.save_state(checkpoint_directory)
                accelerator.wait_for_everyone()
                return

    return train_with_resume(train_segment, case)


def create_training_arguments(case, output_directory, **overrides):
    from transformers import TrainingArguments

    options = {
        "use_cpu": True,
        "max_grad_norm": 0,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": case.accumulation_steps,
        "disable_tqdm": True,
        "report_to": [],
        "save_strategy": "no",
        "logging_steps": 1,
    }
    if case.has_length:
        options["num_train_epochs"] = case.epochs
    else:
        options["max_steps"] = case.total_steps
    return TrainingArguments(output_directory, **options | overrides)


def create_transformers_trainer(
    probe, output_directory, callbacks, stop_step=None, optimizers=None, **argument_overrides
):
    """Return a `Trainer` for `probe`. `optimizers=(None, None)` lets it build its optimizer."""
    from transformers import Trainer, TrainerCallback

    class RecordingCallback(TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **kwargs):
            model.record_step()

        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == stop_step:
                control.should_save = True
                control.should_training_stop = True

    case = probe.case
    arguments = create_training_arguments(case, output_directory, **argument_overrides)
    trainer = Trainer(
        probe,
        arguments,
        train_dataset=create_dataset(case, arguments.world_size),
        eval_dataset=create_dataset(case),
        callbacks=[RecordingCallback(), *callbacks],
        optimizers=optimizers or (probe.create_optimizer(), None),
    )
    trainer.accelerator.scaler = create_scaler(case)  # Accelerate creates none on a CPU
    return trainer


def train_with_transformers(case, output_directory):
    """Train with a `Trainer`, and also check that it logs the applied learning rates."""
    from lrkit.transformers import ScheduleCallback

    def train_segment(probe, stop_step, is_resuming):
        callbacks = [ScheduleCallback(case.schedule_text)]
        trainer = create_transformers_trainer(probe, output_directory, callbacks, stop_step)
        trainer.train(resume_from_checkpoint=is_resuming)
        trainer.accelerator.wait_for_everyone()
        logged_lrs = [row["learning_rate"] for row in trainer.state.log_history if "loss" in row]
        applied_lrs = probe.first_group_lrs
        for logged_lr, applied_lr in zip(logged_lrs[-len(applied_lrs) :], applied_lrs, strict=True):
            is_skipped = applied_lr == 0
            assert is_skipped or logged_lr == approx(applied_lr, rel=1e-12, abs=0)

    return train_with_resume(train_segment, case)


def create_lightning_module(probe, **configure_options):
    """Return a `LightningModule` of a new class, which a test may therefore modify."""
    from lightning.pytorch import LightningModule

    from lrkit.lightning import configure

    class ProbeModule(LightningModule):
        def __init__(self):
            super().__init__()
            self.probe = probe

        def training_step(self, batch, batch_index):
            return probe()["loss"]

        def configure_optimizers(self):
            optimizer = probe.create_optimizer()
            return configure(self, optimizer, probe.case.schedule_text, **configure_options)

        def optimizer_step(self, *args):
            super().optimizer_step(*args)
            probe.record_step()

    return ProbeModule()


def create_lightning_trainer(case, output_directory, callbacks=(), stop_step=None, **overrides):
    from lightning.pytorch import Callback, Trainer
    from lightning.pytorch.plugins import MixedPrecision

    class StoppingCallback(Callback):
        def on_train_batch_end(self, trainer, *args):
            if trainer.global_step == stop_step:
                trainer.save_checkpoint(output_directory / LIGHTNING_CHECKPOINT_NAME)
                trainer.should_stop = True

    options = {
        "default_root_dir": output_directory,
        "accelerator": "cpu",
        "accumulate_grad_batches": case.accumulation_steps,
        "callbacks": [*callbacks, StoppingCallback()],
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": False,
    }
    if case.has_length:
        options["max_epochs"] = case.epochs
    else:
        options["max_steps"] = case.total_steps
    if case.overflow_steps:
        options["plugins"] = MixedPrecision("16-mixed", "cpu", create_scaler(case))
    return Trainer(**options | overrides)


def train_with_lightning(case, output_directory, **overrides):
    def train_segment(probe, stop_step, is_resuming):
        trainer = create_lightning_trainer(case, output_directory, stop_step=stop_step, **overrides)
        loader = DataLoader(create_dataset(case, trainer.world_size))
        checkpoint_path = output_directory / LIGHTNING_CHECKPOINT_NAME if is_resuming else None
        trainer.fit(create_lightning_module(probe), loader, ckpt_path=checkpoint_path)

    return train_with_resume(train_segment, case)
