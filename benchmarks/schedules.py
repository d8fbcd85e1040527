"""The time of `Scheduler.step()` and of array evaluation, compared with other libraries."""

import sys
import types
import warnings
from collections.abc import Callable
from importlib.util import find_spec, module_from_spec
from typing import NamedTuple

import numpy as np
import optax
import torch
import transformers
from harness import measure_best_times, measure_peak_allocation, print_row, print_section
from torch.optim import lr_scheduler

import lrkit
from lrkit.torch import Scheduler

# timm's schedulers do not need the torchvision that the `timm` package imports.
sys.modules["timm"] = module_from_spec(find_spec("timm"))
from timm.scheduler import CosineLRScheduler  # noqa: E402

PEAK = 0.1
TOTAL_STEPS = 1_000_000
WARMUP_STEPS = 1000
PERIOD_STEPS = 5000
#: timm's caller counts the steps, so timm is timed at one fixed step, which favors it.
TIMM_STEP = 54_321


class ArrayCase(NamedTuple):
    """One schedule in three implementations. Optax computes in float32."""

    schedule_text: str
    compute_with_numpy: Callable
    optax_schedule: Callable


class NullOptimizer(torch.optim.Optimizer):
    """An optimizer whose `step` only runs the hooks, so that their time is measurable."""

    def step(self, closure=None):
        pass


def create_optimizer(group_count):
    groups = [{"params": [torch.zeros(1, requires_grad=True)]} for _ in range(group_count)]
    return NullOptimizer(groups, {"lr": PEAK})


def create_lrkit_step(group_count, schedule):
    return Scheduler(create_optimizer(group_count), schedule, steps=TOTAL_STEPS).step


def create_timm_step(group_count, **arguments):
    scheduler = CosineLRScheduler(create_optimizer(group_count), t_in_epochs=False, **arguments)
    return types.MethodType(scheduler.step_update, TIMM_STEP)  # as cheap to call as a method


def create_warmup_cosine_steps(group_count):
    """Return each library's step function for a cosine decay with a warmup."""
    torch_optimizer = create_optimizer(group_count)
    torch_phases = [
        lr_scheduler.LinearLR(torch_optimizer, total_iters=WARMUP_STEPS),
        lr_scheduler.CosineAnnealingLR(torch_optimizer, TOTAL_STEPS - WARMUP_STEPS),
    ]
    transformers_scheduler = transformers.get_cosine_schedule_with_warmup(
        create_optimizer(group_count), WARMUP_STEPS, TOTAL_STEPS
    )
    return {
        "lrkit": create_lrkit_step(group_count, lrkit.cosine(PEAK, warmup=WARMUP_STEPS)),
        "PyTorch": lr_scheduler.SequentialLR(torch_optimizer, torch_phases, [WARMUP_STEPS]).step,
        "Transformers": transformers_scheduler.step,
        "timm": create_timm_step(group_count, t_initial=TOTAL_STEPS, warmup_t=WARMUP_STEPS),
    }


def create_sgdr_steps(group_count, period):
    """Return each library's step function for restarts every `period` steps."""
    torch_scheduler = lr_scheduler.CosineAnnealingWarmRestarts(
        create_optimizer(group_count), period
    )
    transformers_scheduler = transformers.get_cosine_with_hard_restarts_schedule_with_warmup(
        create_optimizer(group_count), 0, TOTAL_STEPS, TOTAL_STEPS // period
    )
    return {
        "lrkit": create_lrkit_step(group_count, lrkit.sgdr(PEAK, period=period)),
        "PyTorch": torch_scheduler.step,
        "Transformers": transformers_scheduler.step,
        "timm": create_timm_step(group_count, t_initial=period, cycle_limit=TOTAL_STEPS),
    }


def create_loop_iteration(scheduler_step):
    optimizer = scheduler_step.__self__.optimizer

    def run_iteration():
        optimizer.step()
        scheduler_step()

    return run_iteration


def benchmark_training_loop(group_count):
    """Time what each scheduler adds to a loop, including its hooks in `optimizer.step()`."""
    step_functions = create_warmup_cosine_steps(group_count)
    timm_step = step_functions.pop("timm")
    iterations = {name: create_loop_iteration(step) for name, step in step_functions.items()}
    optimizer = create_optimizer(group_count)

    def run_timm_iteration():
        optimizer.step()
        timm_step()

    def run_baseline_iteration():
        optimizer.step()

    iterations |= {"timm": run_timm_iteration, "baseline": run_baseline_iteration}
    times = measure_best_times(iterations, max(200 // group_count, 10), rounds=200)
    baseline_time = times.pop("baseline")
    added_times = {name: time - baseline_time for name, time in times.items()}
    print_row(f"`step()` and optimizer hooks, {format_group_count(group_count)}", added_times)


def format_group_count(group_count):
    return "1 group" if group_count == 1 else f"{group_count} groups"


def benchmark_scheduler_step():
    """Time `step()` alone. Its code is the same as in a loop that has passed the checks."""
    for group_count in (1, 2, 50, 500):
        group_label = format_group_count(group_count)
        for name, step_functions in [
            ("warmup-cosine", create_warmup_cosine_steps(group_count)),
            ("SGDR", create_sgdr_steps(group_count, PERIOD_STEPS)),
        ]:
            times = measure_best_times(step_functions, 10_000 // group_count, rounds=15)
            print_row(f"`step()`, {name}, {group_label}", times)
    times = measure_best_times(create_sgdr_steps(group_count=1, period=10), 10_000)
    print_row("`step()`, SGDR, cycles of 10 steps", times)


def create_array_cases(steps):
    """Return the `ArrayCase`s by name, for a run of `len(steps)` steps."""
    total = len(steps)
    warmup = total // 100
    period = total // 15  # four cycles that double in length

    def compute_warmup_cosine():
        progress = (steps - warmup) / (total - warmup)
        decay_lrs = PEAK / 2 * (1 + np.cos(np.pi * progress))
        return np.where(steps < warmup, PEAK * steps / warmup, decay_lrs)

    def compute_sgdr():
        cycle_lengths = period * 2 ** np.floor(np.log2(steps / period + 1))
        elapsed_steps = steps - (cycle_lengths - period)
        return PEAK / 2 * (1 + np.cos(np.pi * elapsed_steps / cycle_lengths))

    optax_cycles = [
        {
            "init_value": PEAK,
            "peak_value": PEAK,
            "warmup_steps": 0,
            "decay_steps": period * 2**index,
        }
        for index in range(5)
    ]
    return {
        "warmup-cosine": ArrayCase(
            f"cosine({PEAK}, warmup={warmup})",
            compute_warmup_cosine,
            optax.warmup_cosine_decay_schedule(0, PEAK, warmup, total),
        ),
        "linear": ArrayCase(
            f"linear({PEAK})",
            lambda: PEAK - steps * (PEAK / total),
            optax.linear_schedule(PEAK, 0, total),
        ),
        "step decay": ArrayCase(
            f"step_decay({PEAK}, factor=0.9, every={period})",
            lambda: PEAK * 0.9 ** (steps // period),
            optax.exponential_decay(PEAK, period, 0.9, staircase=True),
        ),
        "SGDR": ArrayCase(
            f"sgdr({PEAK}, period={period}, mult=2)",
            compute_sgdr,
            optax.sgdr_schedule(optax_cycles),
        ),
    }


def benchmark_array_evaluation(case_name, steps, label_suffix=""):
    case = create_array_cases(steps)[case_name]
    schedule = lrkit.parse(case.schedule_text).bind(steps=len(steps))
    np.testing.assert_allclose(schedule(steps), case.compute_with_numpy(), atol=1e-12)
    np.testing.assert_allclose(schedule(steps), case.optax_schedule(steps), atol=1e-6)
    functions = {
        "lrkit": lambda: schedule(steps),
        "plain NumPy": case.compute_with_numpy,
        "Optax": lambda: np.asarray(case.optax_schedule(steps)),
    }
    times = measure_best_times(functions, max(10**5 // len(steps), 1))
    label = f"`s(t)`, {case_name}, {len(steps):,} steps{label_suffix}"
    print_row(label, times, measure_peak_allocation(functions["lrkit"]))


def benchmark_resume(step):
    """Time the construction of a schedule and its evaluation at one step, as in a resume."""

    def build_and_evaluate_schedule():
        return lrkit.sgdr(PEAK, period=7, mult=2)(step)

    times = measure_best_times({"lrkit": build_and_evaluate_schedule}, 50)
    print_row(
        f"build SGDR and evaluate step {step:,}",
        times,
        measure_peak_allocation(build_and_evaluate_schedule),
    )


def run_benchmarks():
    warnings.simplefilter("ignore")
    print_section("Schedules")
    benchmark_scheduler_step()
    for group_count in (1, 50):
        benchmark_training_loop(group_count)
    steps = np.arange(TOTAL_STEPS)
    for case_name in create_array_cases(steps):
        benchmark_array_evaluation(case_name, steps)
    benchmark_array_evaluation("SGDR", np.random.default_rng(0).permutation(steps), ", shuffled")
    benchmark_array_evaluation("SGDR", np.arange(1000))
    benchmark_array_evaluation("SGDR", np.arange(10 * TOTAL_STEPS))
    benchmark_resume(10)
    benchmark_resume(10**9)


if __name__ == "__main__":
    run_benchmarks()
