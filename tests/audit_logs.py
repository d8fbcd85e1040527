"""Generators of logs for the audit's tests and its accuracy benchmark."""

import math
from typing import NamedTuple

import numpy as np

import lrkit
from lrkit.audit import audit
from lrkit.logs import Log
from lrkit.logs.precision import estimate_precision

SHAPES = (
    "constant", "linear", "cosine", "polynomial", "step", "exponential", "inverse-sqrt", "wsd",
    "one-cycle", "sgdr", "cyclic",
)  # fmt: skip
DECAY_SHAPES = ("linear", "cosine", "polynomial")
#: The faults that the learning rates show without an expected schedule.
FAULTS_DETECTED_WITHOUT_EXPECT = (
    "rebound", "ended-early", "zero-lr", "cut-short", "warmup-unfinished", "resume-reset",
    "resume-jump",
)  # fmt: skip
ALL_FAULTS = (
    *FAULTS_DETECTED_WITHOUT_EXPECT,
    "never-stepped", "wrong-rate", "early-drop", "decay-offset", "mismatch",
)  # fmt: skip

#: The fraction of the run and the `warmup_from` of the shapes whose warmup is not random.
_FIXED_WARMUPS = {"inverse-sqrt": (0.05, 0), "one-cycle": (0.3, "4%"), "cyclic": (0, None)}
#: The arguments of `generate_run` under which each fault is observable.
_RUN_OPTIONS_BY_FAULT = {
    "rebound": {"shapes": ["cosine"]},
    "ended-early": {"floor_fractions": [0.01, 0.1]},
    "zero-lr": {"floor_fractions": [0]},
    "cut-short": {"shapes": ["linear", "cosine", "one-cycle"]},
    "warmup-unfinished": {"warmup_fractions": [0.3]},
    "early-drop": {"shapes": ["step"], "warmup_fractions": [0]},
    "decay-offset": {"warmup_fractions": [0.05, 0.1]},
    "wrong-rate": {
        "shapes": [*DECAY_SHAPES, "wsd", "sgdr", "one-cycle"],
        "warmup_fractions": [0.05],
    },
}


def build_log(lrs, positions=None, axis="epoch", **log_fields):
    """Return a `Log` of `lrs`, by default at the epochs 0, 1, 2, ..."""
    lrs = np.array(lrs, float)
    positions = np.arange(len(lrs)) if positions is None else positions
    return Log(np.array(positions, float), lrs, estimate_precision(lrs), axis, **log_fields)


def compute_cosine_lr(step, total, peak=0.1):
    """Return the value of a cosine that continues past `total`, as PyTorch's does."""
    return peak * (1 + math.cos(math.pi * step / total)) / 2


def compute_multistep_lr(step, *milestones):
    """Return 0.1, halved at each of `milestones`."""
    return 0.1 * 0.5 ** sum(step >= milestone for milestone in milestones)


def get_fault_codes(result):
    return [fault.code for fault in result.faults]


class SyntheticRun(NamedTuple):
    """A schedule, and the steps, number format and lag with which it is logged."""

    shape: str
    schedule: lrkit.Schedule
    warmup: int
    steps: np.ndarray
    number_format: str
    lag: int

    @property
    def logging_interval(self):
        return self.steps[1] - self.steps[0]

    def compute_lrs(self, steps):
        return self.schedule(np.clip(steps, 0, self.schedule.total))

    def build_log(self, lr_function=None, last_step=None):
        """Return the log of `lr_function`, by default the schedule, up to `last_step`."""
        steps = self.steps[self.steps <= (last_step or self.steps[-1])]
        exact_lrs = (lr_function or self.compute_lrs)(steps - self.lag)
        printed_lrs = [format(lr, self.number_format) for lr in exact_lrs]
        lrs = np.array(printed_lrs, float)
        return Log(steps.astype(float), lrs, estimate_precision(lrs, printed_lrs[0]))


def generate_run(
    rng, shapes=SHAPES, warmup_fractions=(0, 0.02, 0.05, 0.1), floor_fractions=(0, 0.01, 0.1)
):
    """Return a `SyntheticRun` with a random schedule, logging interval, precision and lag."""

    def choose_option(*options):
        return options[rng.integers(len(options))]

    shape = choose_option(*shapes)
    total = choose_option(1000, 6000, 50_000, int(rng.integers(600, 200_000)))
    peak = float(f"{choose_option(1, 2, 2.5, 3, 6)}e-{rng.integers(1, 6)}")
    default_warmup = (choose_option(*warmup_fractions), 0)
    warmup_fraction, warmup_from = _FIXED_WARMUPS.get(shape, default_warmup)
    warmup = round(warmup_fraction * total)
    floor = choose_option(*floor_fractions) * peak
    arguments_by_shape = {
        "polynomial": {"power": choose_option(0.5, 2, 3)},
        "step": {
            "factor": choose_option(0.1, 0.2, 0.5),
            "every": total // choose_option(3, 4) + 1,
            "floor": 0,
        },
        "exponential": {
            "factor": choose_option(0.1, 0.3),
            "every": total // choose_option(1, 2),
            "floor": 0,
        },
        "inverse-sqrt": {"floor": 0},
        "wsd": {
            "decay": choose_option("20%", "40%"),
            "shape": choose_option("linear", "cosine", "sqrt"),
        },
        "sgdr": {"cycles": choose_option(2, 3), "mult": choose_option(1, 2), "warmup": warmup // 2},
        "cyclic": {"cycles": choose_option(2, 4)},
    }
    arguments = {"total": total, "warmup": warmup, "floor": floor, "warmup_from": warmup_from}
    arguments |= arguments_by_shape.get(shape, {})
    constructor = getattr(lrkit, "step_decay" if shape == "step" else shape.replace("-", "_"))
    schedule = constructor(peak, **arguments)

    interval = max(total // choose_option(60, 100, 250, 1000), 1)
    first_step = choose_option(0, interval)
    steps = np.arange(first_step, total + 1 if first_step else total, interval)
    fixed_point_format = f".{choose_option(3, 4) - math.floor(math.log10(peak))}f"
    number_format = choose_option(".17g", ".17g", ".6g", ".3e", ".2e", fixed_point_format)
    lag = choose_option(0, 0, 1, -1)
    return SyntheticRun(shape, schedule, arguments["warmup"], steps, number_format, lag)


def list_audit_errors(run):
    """Return the names of the results that are incorrect in the audit of a fault-free `run`."""
    log = run.build_log()
    result = audit(log)
    fitted_schedule = lrkit.parse(str(result.schedule))
    fitted_lrs = fitted_schedule(
        np.clip(log.positions - result.fit.offset, 0, fitted_schedule.total)
    )
    max_lr_error = np.max(np.abs(fitted_lrs - log.rates) - log.precision)
    is_wrong = {
        "shape": result.shape != run.shape,
        "warmup": abs(result.warmup - run.warmup) > run.logging_interval + 1,
        "learning rates": max_lr_error > 0.005 * log.rates.max(),
        "false positive": bool(result.faults or audit(log, run.schedule).faults),
    }
    return [name for name in is_wrong if is_wrong[name]]


def generate_faulty_log(code, rng):
    """Return a random log with the fault `code`, and the `SyntheticRun` that it should follow."""
    fault_fraction = rng.uniform(0.45, 0.65)
    run = generate_run(rng, **{"shapes": DECAY_SHAPES, **_RUN_OPTIONS_BY_FAULT.get(code, {})})
    speed = rng.choice([2, 4, 1 / 2, 1 / 8])
    total = run.schedule.total
    warmup = run.warmup
    fault_step = int(fault_fraction * total)
    drop_interval = next(run.schedule.phases()).end
    # For each fault, the scheduler's step as a function of the run's step.
    step_maps = {
        "rebound": lambda step: total - abs(step - total),
        "resume-reset": lambda step: np.where(step < fault_step, step, step - fault_step),
        "resume-jump": lambda step: np.where(step < fault_step, step, step - total // 5),
        "wrong-rate": lambda step: step * speed,
        "early-drop": lambda step: np.ceil(step / drop_interval) * drop_interval,
        "decay-offset": lambda step: np.where(
            step < warmup, step, warmup + step * (1 - warmup / total)
        ),
    }
    last_steps = {
        "cut-short": fault_step,
        "warmup-unfinished": fault_fraction * warmup,
        "early-drop": 2 * drop_interval,
    }

    def compute_faulty_lrs(steps):
        if code == "never-stepped":
            return np.full(len(steps), run.schedule.peak)
        if code == "mismatch":
            return 3 * run.compute_lrs(steps)
        return run.compute_lrs(step_maps[code](steps) if code in step_maps else steps)

    if code in ("rebound", "ended-early", "zero-lr"):  # the run is longer than its schedule
        run = run._replace(steps=np.arange(run.steps[0], 1.8 * total, run.logging_interval))
    return run.build_log(compute_faulty_lrs, last_steps.get(code)), run


def generate_irregular_log(rng):
    """Return a log with few or uneven rows, and learning rates that follow no schedule."""
    row_count = rng.choice([1, 2, 3, 4, 6, 10, 30, 120])
    positions = np.cumsum(rng.choice([1, 1, 1, 7], row_count)) * rng.choice([1, 1, 100, 0.01])
    knots = np.sort(rng.uniform(0, positions[-1], rng.integers(1, 7)))
    levels = rng.choice([0, 1e-9, 0.1, 0.1, 0.05, rng.random()], len(knots))
    lr_variants = [
        np.interp(positions, knots, levels),
        levels[np.searchsorted(knots, positions) - 1],
        rng.choice(levels, row_count),
    ]
    lrs = lr_variants[rng.integers(3)].round(rng.choice([2, 12]))
    positions = positions - rng.choice([0, positions[0]])
    axis = "epoch" if np.any(positions % 1) else rng.choice(["step", "epoch"])
    return build_log(lrs, positions, axis, resumes=tuple(rng.choice(positions, rng.integers(2))))
