"""Building the objects of a run from its settings: the task, its batches and the device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import nn
from torch.optim import Optimizer

from lrkit import data
from lrkit.data.dataset import Dataset, check_memory
from lrkit.errors import InputError
from lrkit.models import registry
from lrkit.models.preset import ModelPreset
from lrkit.models.size import ModelSize, measure_model_size
from lrkit.runs import DatasetInfo, OptimizerRecord
from lrkit.schedule import Schedule, ScheduleLike, parse
from lrkit.training import config, optimizers
from lrkit.training.augmentation import includes_flips
from lrkit.training.batches import BatchSource, SequentialBatches, ShuffledBatches
from lrkit.training.device import DeviceConfig, select_device
from lrkit.training.loaders import LoaderBatches, summarize_loader
from lrkit.training.optimizers.description import describe_optimizer
from lrkit.training.outputs import OutputSpec
from lrkit.training.scaling import Scaling
from lrkit.training.schedules import get_default_step_count
from lrkit.training.seeding import seed_global_generators
from lrkit.training.settings import Machine, Settings
from lrkit.training.task import Task, compute_cross_entropy
from lrkit.training.user_task import import_task, run_sanity_check

#: A function with the parameters of `lrkit.data.load_dataset`.
type DatasetLoader = Callable[..., Dataset]

#: The number of training examples from which a model may initialize its weights.
_INITIALIZATION_EXAMPLE_COUNT = 2000
_SAME_LOADER_NOTE = "The test loader is the training loader, so the test metrics may be too good."


@dataclass(frozen=True)
class TrainingSetup:
    """The inputs of a `Trainer`.

    Attributes:
        settings: The resolved settings.
        task: The model on its device, the test batches, the loss and the metric.
        batches: The training batches.
        device_config: The device, the precision, compilation and the thread count.
        dataset_info: The description of the data for the run's record.
        preset: The defaults of a built-in model, or None for a user's task.
        scaling: The input normalization of a built-in model.
        multiply_adds: The cost of a compute-bound model's forward pass on one example, or 0.
        optimizer_name: A variant to build instead of `settings.optimizer`.
    """

    settings: Settings
    task: Task
    batches: BatchSource
    device_config: DeviceConfig
    dataset_info: DatasetInfo
    preset: ModelPreset | None = None
    scaling: Scaling | None = None
    multiply_adds: int = 0
    optimizer_name: str | None = None

    @cached_property
    def schedule(self) -> Schedule:
        """The bound schedule. A task's setup may lack one, because `find` requires none."""
        if self.settings.schedule is None:
            raise InputError("Pass `schedule`, or set a default one as Task.schedule.")
        return parse(self.settings.schedule)

    @property
    def steps(self) -> int:
        """The number of steps of the run, which is also defined without a schedule."""
        if self.settings.schedule:
            return self.schedule.timeline.stop
        return get_default_step_count(self.settings, self.task.epochs, self.batches.steps_per_epoch)

    @cached_property
    def cycle_ends(self) -> list[int]:
        """The step counts at which a cycle of the schedule ends, and a snapshot is saved."""
        total_steps = self.steps
        cycles = self.schedule.cycles
        return [cycle.end for cycle in cycles if cycle.end and cycle.end <= total_steps]

    def resolve_peak(self, schedule: ScheduleLike) -> Schedule:
        """Set a missing peak of `schedule` to the one that a run of this setup would use."""
        if self.preset:
            return config.fill_preset_peak(schedule, self.preset, self.settings.optimizer)
        return config.fill_task_peak(schedule, self.task)

    def build_optimizer(self) -> Optimizer:
        """Return the task's optimizer, or else build the one that the settings name."""
        if self.task.optimizer is not None:
            return self.task.build_optimizer()
        return optimizers.build_optimizer(
            self.optimizer_name or self.settings.optimizer or "sgd",
            self.task.model,
            self.settings.momentum or 0,
            self.settings.weight_decay or 0,
        )

    def describe_optimizer(self) -> OptimizerRecord:
        """Return the description of the optimizer for the run's record."""
        return describe_optimizer(self.build_optimizer(), self.task.model, self.schedule.peak)


def build_training_setup(
    settings: Settings, machine: Machine, *, load_dataset: DatasetLoader = data.load_dataset
) -> TrainingSetup:
    """Load the data and build the model, with the initial weights of `settings.seed`.

    Args:
        settings: The user's settings.
        machine: The device and the related options.
        load_dataset: Reads the data of a built-in model. The result is not modified, so it may
            come from a cache.

    Raises:
        InputError: The data, the model, the task or the schedule is invalid.
    """
    for name, value, expected_type in (
        ("settings", settings, Settings),
        ("machine", machine, Machine),
    ):
        if not isinstance(value, expected_type):
            raise InputError(f"`{name}` must be a {expected_type.__name__}, got {value!r:.60}.")
    if settings.task:
        return _build_task_setup(settings.task, settings, machine)
    if settings.model:
        registry.get_preset(settings.model.lower())  # reject a misspelled name before loading data
    dataset = load_dataset(
        config.resolve_data_source(settings),
        settings.label,
        settings.split,
        train_split=settings.train_split,
        test_split=settings.test_split,
        subset=settings.subset,
        keep_columns=settings.keep_columns,
        drop_columns=settings.drop_columns,
    )
    if settings.holdout:
        dataset = dataset.split_validation()
    dataset = dataset.limit_training_examples(settings.limit)
    resolved_settings = config.resolve_built_in_settings(settings, dataset)
    return _build_built_in_setup(resolved_settings, machine, dataset)


def _build_task_setup(task_name: str, settings: Settings, machine: Machine) -> TrainingSetup:
    seed_global_generators(settings.seed)
    torch.cuda.manual_seed_all(settings.seed)  # the function may create its model on a GPU
    task = import_task(task_name)
    device_config = DeviceConfig.from_machine(machine, multiply_adds=None)
    task.model = device_config.move_model(task.model, channels_last=False)
    # Pretrained models are loaded in eval mode. In a training model, eval-mode layers are frozen.
    if not task.model.training:
        task.model.train()
    batches = LoaderBatches(task, settings.seed, device_config.device)
    resolved_settings = config.resolve_task_settings(settings, task, batches.steps_per_epoch)
    run_sanity_check(task, device_config.device)
    dataset_info = DatasetInfo(
        steps_per_epoch=batches.steps_per_epoch,
        output=task.outputs.output,
        outputs=[task.outputs.kind, task.outputs.axis],
        loaders={"train": summarize_loader(task.train), "test": summarize_loader(task.test)},
        notes=[_SAME_LOADER_NOTE] if task.test is task.train else [],
    )
    return TrainingSetup(resolved_settings, task, batches, device_config, dataset_info)


def _build_built_in_setup(settings: Settings, machine: Machine, dataset: Dataset) -> TrainingSetup:
    """Build the setup from resolved settings."""
    assert settings.model and settings.schedule and settings.batch_size and settings.augment
    preset = registry.get_preset(settings.model)
    device = select_device(machine.device)
    scaling = Scaling.from_dataset(dataset, settings.augment)
    train_examples = SequentialBatches(dataset.train, scaling, device)
    test_examples = SequentialBatches(dataset.test, scaling, device)
    batches = ShuffledBatches(train_examples, settings.batch_size, settings.augment, settings.seed)

    model_size = ModelSize()
    if preset.is_compute_bound:
        model_size = measure_model_size(settings.model, dataset.shape, len(dataset.classes))
    if device.type == "cpu":
        check_memory(
            f"`model={settings.model}`",
            model_size.estimate_training_bytes(batches.batch_size),
            "Use a smaller `batch_size` or model.",
        )
    trained_example_count = batches.batch_size * parse(settings.schedule).timeline.stop
    device_config = DeviceConfig.from_machine(
        machine, model_size.multiply_adds * trained_example_count
    )

    seed_global_generators(settings.seed)
    model = _build_model(preset, dataset, scaling, settings.augment)
    task = Task(
        model=device_config.move_model(model, channels_last=True),
        train=train_examples,
        test=test_examples,
        loss=partial(compute_cross_entropy, label_smoothing=preset.label_smoothing),
    )
    uses_airbench_muon = preset.uses_airbench_muon and settings.optimizer == "muon"
    return TrainingSetup(
        settings=settings,
        task=task,
        batches=batches,
        device_config=device_config,
        dataset_info=_describe_dataset(dataset, batches.steps_per_epoch, task.outputs),
        preset=preset,
        scaling=scaling,
        multiply_adds=model_size.multiply_adds,
        optimizer_name=optimizers.AIRBENCH_MUON if uses_airbench_muon else None,
    )


def _build_model(
    preset: ModelPreset, dataset: Dataset, scaling: Scaling, augmentation: str
) -> nn.Module:
    """Build the model, and run its data-dependent initialization if it has one."""
    model = preset.build(dataset.shape, len(dataset.classes))
    initialize_from_data = getattr(model, "initialize_from_data", None)
    if callable(initialize_from_data):
        raw_inputs = torch.from_numpy(dataset.train.x[:_INITIALIZATION_EXAMPLE_COUNT])
        initialize_from_data(scaling(raw_inputs), includes_flips(augmentation))
    return model


def _describe_dataset(dataset: Dataset, steps_per_epoch: int, outputs: OutputSpec) -> DatasetInfo:
    return {
        "kind": dataset.kind,
        "shape": list(dataset.shape),
        "classes": list(dataset.classes),
        "features": list(dataset.features),
        "examples": {"train": len(dataset.train.y), "test": len(dataset.test.y)},
        "fingerprints": dataset.fingerprints,
        "steps_per_epoch": steps_per_epoch,
        "output": outputs.output,
        "outputs": [outputs.kind, outputs.axis],
        "notes": list(dataset.notes),
        "summary": dataset.summary,
        "encoding": dataset.encoding,
    }
