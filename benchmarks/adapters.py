"""The overhead of each adapter relative to the framework's built-in schedules, and of `convert`.

Usage: python benchmarks/adapters.py [pytorch | optax | keras | conversions]
With no argument, each framework runs in a separate process, and Keras once per backend.
"""

import json
import logging
import sys
import tempfile
import warnings
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
from harness import (
    format_duration,
    measure_best_times,
    measure_peak_allocation,
    print_row,
    print_section,
    run_python,
)

import lrkit

TOTAL_STEPS = 1_000_000
WARMUP_STEPS = 1000
PEAK_LR = 0.1
FIRST_CYCLE_STEPS = 1000
CYCLE_GROWTH = 1.002
CYCLE_COUNTS = (1, 100, 1000)
COSINE_TEXT = f"cosine({PEAK_LR}, warmup={WARMUP_STEPS}, total={TOTAL_STEPS})"
KERAS_BACKEND_NAMES = {"jax": "JAX", "tensorflow": "TensorFlow", "torch": "PyTorch"}


def create_noop_optimizer(group_count):
    """Return an optimizer whose step does nothing, so that its noise does not hide the overhead."""
    import torch

    class NoopOptimizer(torch.optim.Optimizer):
        def step(self, closure=None):
            pass

    weights = [torch.zeros(1, requires_grad=True) for _ in range(group_count)]
    for weight in weights:
        weight.grad = torch.zeros(1)
    return NoopOptimizer([{"params": [weight]} for weight in weights], {"lr": PEAK_LR})


def create_step_function(optimizer, scheduler):
    def run_step():
        optimizer.step()
        if scheduler is not None:
            scheduler.step()

    return run_step


def create_accelerate_step(optimizer, builtin_scheduler=None, schedule=None):
    from accelerate import Accelerator

    scheduler = lrkit.torch.Scheduler(optimizer, schedule) if schedule else builtin_scheduler
    _, prepared_scheduler = Accelerator(cpu=True).prepare(optimizer, scheduler)
    return create_step_function(optimizer, prepared_scheduler)


def start_transformers_trainer(optimizer, builtin_scheduler, schedule):
    """Return a `Trainer` that has run one step, so that its scheduler is installed."""
    import torch
    from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

    class WeightSumModel(torch.nn.Linear):
        def forward(self, x):
            return {"loss": self.weight.sum()}

    class StoppingCallback(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop = True

    callbacks = [StoppingCallback]
    if schedule:
        callbacks.append(lrkit.transformers.ScheduleCallback(schedule))
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = TrainingArguments(
            output_directory,
            max_steps=TOTAL_STEPS,
            use_cpu=True,
            disable_tqdm=True,
            report_to=[],
            save_strategy="no",
        )
        trainer = Trainer(
            WeightSumModel(1, 1),
            arguments,
            train_dataset=[{"x": 0.0}] * 8,
            optimizers=(optimizer, builtin_scheduler),
            callbacks=callbacks,
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    trainer.remove_callback(StoppingCallback)
    return trainer


def create_transformers_step(optimizer, builtin_scheduler=None, schedule=None):
    """Return a function with the calls that the `Trainer` makes around each optimizer step."""
    trainer = start_transformers_trainer(optimizer, builtin_scheduler, schedule)
    handler = trainer.callback_handler
    event_arguments = (trainer.args, trainer.state, trainer.control)

    def run_step():
        handler.on_step_begin(*event_arguments)
        handler.on_pre_optimizer_step(*event_arguments)
        optimizer.step()
        handler.on_optimizer_step(*event_arguments)
        if builtin_scheduler or schedule:
            trainer.lr_scheduler.get_last_lr()
            trainer.lr_scheduler.step()
        handler.on_step_end(*event_arguments)

    return run_step


def create_lightning_step(optimizer, builtin_scheduler=None, schedule=None):
    """Return a function that steps the optimizer and the scheduler, as Lightning does for any."""
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.utilities.types import LRSchedulerConfig

    module = LightningModule()
    trainer = Trainer(max_steps=TOTAL_STEPS, logger=False, accelerator="cpu")
    module.trainer = trainer
    trainer.strategy.connect(module)
    scheduler = builtin_scheduler
    if schedule:
        config = lrkit.lightning.configure(module, optimizer, schedule)
        scheduler = config["lr_scheduler"]["scheduler"]
        trainer.strategy.lr_scheduler_configs = [LRSchedulerConfig(scheduler, interval="step")]
    run_step = create_step_function(optimizer, scheduler)
    run_step.trainer = trainer  # the scheduler has only a weak reference to it
    return run_step


def create_builtin_factories(cycle_count):
    """Return functions that build the same schedule in PyTorch and in Transformers."""
    import transformers
    from torch.optim import lr_scheduler

    def create_warmup_cosine(optimizer):
        warmup = lr_scheduler.LinearLR(optimizer, total_iters=WARMUP_STEPS)
        decay = lr_scheduler.CosineAnnealingLR(optimizer, TOTAL_STEPS - WARMUP_STEPS)
        return lr_scheduler.SequentialLR(optimizer, [warmup, decay], [WARMUP_STEPS])

    if cycle_count == 1:
        return {
            "PyTorch": create_warmup_cosine,
            "Transformers": partial(
                transformers.get_cosine_schedule_with_warmup,
                num_warmup_steps=WARMUP_STEPS,
                num_training_steps=TOTAL_STEPS,
            ),
        }
    return {
        "PyTorch": partial(
            lr_scheduler.CosineAnnealingWarmRestarts, T_0=TOTAL_STEPS // cycle_count
        ),
        "Transformers": partial(
            transformers.get_cosine_with_hard_restarts_schedule_with_warmup,
            num_warmup_steps=0,
            num_training_steps=TOTAL_STEPS,
            num_cycles=cycle_count,
        ),
    }


def describe_cycles(cycle_count):
    return "cosine" if cycle_count == 1 else f"{cycle_count:,} cycles"


def report_step_overhead(framework_name, create_step, group_count, cycle_count):
    """Report the time of a step with each scheduler, minus the time of a step without one."""
    if cycle_count == 1:
        schedule_text = COSINE_TEXT
    else:
        schedule_text = f"sgdr({PEAK_LR}, cycles={cycle_count}, total={TOTAL_STEPS})"
    step_functions = {
        "baseline": create_step(create_noop_optimizer(group_count)),
        "lrkit": create_step(create_noop_optimizer(group_count), schedule=schedule_text),
    }
    for name, create_scheduler in create_builtin_factories(cycle_count).items():
        optimizer = create_noop_optimizer(group_count)
        step_functions[name] = create_step(optimizer, create_scheduler(optimizer))
    times = measure_best_times(step_functions, 100, 100)
    baseline_time = times.pop("baseline")
    overheads = {name: time - baseline_time for name, time in times.items()}
    memory = measure_peak_allocation(
        partial(create_step, create_noop_optimizer(group_count), schedule=schedule_text)
    )
    description = f"{group_count} groups, {describe_cycles(cycle_count)}"
    print_row(f"{framework_name}, overhead per step: {description}", overheads, memory)


def benchmark_pytorch_trainers():
    step_factories = {
        "Accelerate": create_accelerate_step,
        "Transformers": create_transformers_step,
        "Lightning": create_lightning_step,
    }
    for framework_name, create_step in step_factories.items():
        for group_count, cycle_count in zip((2, 20, 200), CYCLE_COUNTS, strict=True):
            report_step_overhead(framework_name, create_step, group_count, cycle_count)


def format_growing_schedule(cycle_count):
    if cycle_count == 1:
        return COSINE_TEXT
    return f"sgdr({PEAK_LR}, period={FIRST_CYCLE_STEPS}, mult={CYCLE_GROWTH}, cycles={cycle_count})"


def report_first_step(description, run_first_step, schedule_factories, rounds):
    """Report the time to build a schedule, trace, compile and step, and that of a constant."""
    schedule_factories = schedule_factories | {"constant": lambda: PEAK_LR}
    implementations = {
        name: partial(run_first_step, create_schedule)
        for name, create_schedule in schedule_factories.items()
    }
    times = measure_best_times(implementations, 1, rounds)
    constant_time = format_duration(times.pop("constant"))
    memory = measure_peak_allocation(implementations["lrkit"])
    print_row(f"{description} ({constant_time} with a constant learning rate)", times, memory)


def report_evaluation_time(description, loops, evaluation_count):
    times = measure_best_times(loops, 3, 15)
    print_row(description, {name: time / evaluation_count for name, time in times.items()})


def benchmark_optax():
    import jax
    import optax

    def create_builtin_schedule(cycle_lengths):
        if len(cycle_lengths) == 1:
            return optax.warmup_cosine_decay_schedule(0, PEAK_LR, WARMUP_STEPS, TOTAL_STEPS)
        options = {"init_value": PEAK_LR, "peak_value": PEAK_LR, "warmup_steps": 0}
        return optax.sgdr_schedule([{**options, "decay_steps": length} for length in cycle_lengths])

    def run_first_step(create_schedule):
        optimizer = optax.sgd(create_schedule())
        gradient = np.ones(4, "float32")
        jax.block_until_ready(jax.jit(optimizer.update)(gradient, optimizer.init(gradient)))

    def create_evaluation_loop(schedule, steps):
        """Evaluate many steps in one call, as the cost of a call would hide an evaluation's."""
        evaluate_steps = jax.jit(lambda steps: jax.lax.map(schedule, steps))
        return lambda: jax.block_until_ready(evaluate_steps(steps))

    for cycle_count, rounds in zip(CYCLE_COUNTS, (15, 3, 1), strict=True):
        schedule_text = format_growing_schedule(cycle_count)
        schedule = lrkit.parse(schedule_text)
        cycle_lengths = [cycle.end - cycle.start for cycle in schedule.cycles]
        factories = {
            "lrkit": partial(lrkit.optax.schedule, schedule_text),
            "Optax": partial(create_builtin_schedule, cycle_lengths),
        }
        description = describe_cycles(cycle_count)
        report_first_step(f"Optax, first step: {description}", run_first_step, factories, rounds)
        steps = jax.numpy.arange(0, schedule.total, schedule.total // 5000)
        loops = {
            name: create_evaluation_loop(create_schedule(), steps)
            for name, create_schedule in factories.items()
        }
        report_evaluation_time(f"Optax, one evaluation: {description}", loops, len(steps))


def benchmark_keras():
    import keras

    backend = keras.config.backend()
    is_compiled = backend != "torch"
    evaluation_count = 5000 if is_compiled else 20

    def create_builtin_schedule(cycle_count):
        schedules = keras.optimizers.schedules
        if cycle_count == 1:
            return schedules.CosineDecay(
                0.0, TOTAL_STEPS - WARMUP_STEPS, warmup_target=PEAK_LR, warmup_steps=WARMUP_STEPS
            )
        return schedules.CosineDecayRestarts(PEAK_LR, FIRST_CYCLE_STEPS, CYCLE_GROWTH)

    def run_first_step(create_schedule):
        layer = keras.layers.Dense(1, kernel_initializer="ones")
        model = keras.Sequential([keras.Input((1,)), layer])
        model.compile(keras.optimizers.SGD(create_schedule()), "mse")
        batch = np.ones((1, 1), "float32")
        model.train_on_batch(batch, batch)

    def create_evaluation_loop(schedule, stride):
        """Evaluate only the schedule, as a whole step varies by more than an evaluation costs."""
        if not is_compiled:
            optimizer = keras.optimizers.SGD(schedule)
            optimizer.iterations.assign(stride)
            return lambda: [optimizer.learning_rate for _ in range(evaluation_count)]

        def sum_lrs(stride):
            return keras.ops.fori_loop(
                0, evaluation_count, lambda index, lr_sum: lr_sum + schedule(index * stride), 0.0
            )

        backend_module = import_module(backend)
        if backend == "jax":
            compiled_sum = backend_module.jit(sum_lrs)
        else:
            compiled_sum = backend_module.function(sum_lrs, jit_compile=True)
        stride_tensor = keras.ops.array(stride)
        return lambda: float(compiled_sum(stride_tensor))

    for cycle_count in CYCLE_COUNTS:
        schedule_text = format_growing_schedule(cycle_count)
        factories = {
            "lrkit": partial(lrkit.keras.LearningRate, schedule_text),
            "Keras": partial(create_builtin_schedule, cycle_count),
        }
        title = f"Keras on {KERAS_BACKEND_NAMES[backend]}"
        description = describe_cycles(cycle_count)
        if is_compiled:
            report_first_step(f"{title}, first step: {description}", run_first_step, factories, 9)
        if not is_compiled or cycle_count == max(CYCLE_COUNTS):
            stride = lrkit.parse(schedule_text).total // evaluation_count
            loops = {
                name: create_evaluation_loop(create_schedule(), stride)
                for name, create_schedule in factories.items()
            }
            report_evaluation_time(
                f"{title}, one evaluation: {description}", loops, evaluation_count
            )


def benchmark_scheduler_conversion():
    """Compare with stepping the scheduler to list its values, as no other tool converts one."""
    import transformers

    def create_scheduler(total_steps):
        return transformers.get_cosine_schedule_with_warmup(
            create_noop_optimizer(1), total_steps // 20, total_steps
        )

    def list_lrs(total_steps):
        scheduler = create_scheduler(total_steps)
        lrs = []
        for _ in range(total_steps):
            lrs.append(scheduler.get_last_lr())
            scheduler.step()
        return lrs

    def convert_scheduler(total_steps):
        return lrkit.convert(create_scheduler(total_steps))

    convert_scheduler(100)  # loads the lazily imported modules
    for total_steps in (1000, 100_000, 1_000_000):
        implementations = {
            "lrkit": partial(convert_scheduler, total_steps),
            "stepping it": partial(list_lrs, total_steps),
        }
        memory = measure_peak_allocation(implementations["lrkit"])
        times = measure_best_times(implementations, rounds=2)
        print_row(f"convert(scheduler), {total_steps:,} steps", times, memory)


def benchmark_config_conversion():
    deepspeed_parameters = {
        "warmup_num_steps": WARMUP_STEPS,
        "warmup_type": "linear",
        "total_num_steps": "auto",
    }
    configs = {
        "DeepSpeed": {"scheduler": {"type": "WarmupDecayLR", "params": deepspeed_parameters}},
        "Transformers": {
            "learning_rate": PEAK_LR,
            "lr_scheduler_type": "cosine",
            "warmup_steps": WARMUP_STEPS,
        },
    }
    for name, config in configs.items():
        with tempfile.TemporaryDirectory() as config_directory:
            config_path = Path(config_directory) / "config.json"
            config_path.write_text(json.dumps(config))
            for total_steps in (100_000, 1_000_000):
                result = run_python("-m", "lrkit", "convert", config_path, "--steps", total_steps)
                description = f"`lrkit convert`, {name}, {total_steps:,} steps"
                print_row(description, {"lrkit": result.seconds}, result.memory)


def benchmark_conversions():
    benchmark_scheduler_conversion()
    benchmark_config_conversion()


def run_all_benchmarks():
    print_section("Adapters")
    print(run_python(__file__, "pytorch").output, end="", flush=True)
    print(run_python(__file__, "optax").output, end="", flush=True)
    for backend in KERAS_BACKEND_NAMES:
        print(run_python(__file__, "keras", KERAS_BACKEND=backend).output, end="", flush=True)
    print_section("Converting")
    benchmark_conversions()


BENCHMARKS = {
    "pytorch": benchmark_pytorch_trainers,
    "optax": benchmark_optax,
    "keras": benchmark_keras,
    "conversions": benchmark_conversions,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if len(sys.argv) > 1:
        BENCHMARKS[sys.argv[1]]()
    else:
        run_all_benchmarks()
