"""What "warmup 4, cosine to 10, peak 1, floor 0.1" means in each library, as lrkit text."""

import re

import numpy as np
import optax
import pytest
from peers import timm
from torch.optim import lr_scheduler
from torch_loop import create_sgd
from transformers import optimization

import lrkit

WARMUP_INCLUDED = "cosine(1.0, total=10, warmup=4, floor=0.1, warmup_from=0)"
WARMUP_EXCLUDED = "cosine(1.0, total=14, warmup=4, floor=0.1, warmup_from=0)"
SHIFTED_BY_ONE = "cosine(1.0, total=9, warmup=3, floor=0.1, warmup_from=0.25)"
FLOOR_STEP = "constant(0.1, total=1)"
EXPECTED_TEXTS = {
    "torch sequence": "cosine(1.0, total=10, warmup=4, floor=0.1, warmup_from=0.333333333333)",
    "torch one-cycle": f"chain(one_cycle(1.0, total=9, warmup=3, floor=0.1), {FLOOR_STEP})",
    "transformers": WARMUP_INCLUDED,
    "transformers variant": f"chain({SHIFTED_BY_ONE}, {FLOOR_STEP})",
    "timm": "points([(0, 0), (3, 0.75), (4, 0.689057647469), (5, 0.55), (6, 0.410942352531),"
    " (7, 0.285496636468), (8, 0.185942352531), (9, 0.122024567667), (10, 0.1)])",
    "timm prefix": WARMUP_EXCLUDED,
    "optax": WARMUP_INCLUDED,
    "Keras": WARMUP_EXCLUDED,
    "nanoGPT": "cosine(1.0, total=10, warmup=4, floor=0.1, warmup_from=0.2)",
    "Megatron": WARMUP_INCLUDED,
    "DeepSpeed": "chain(points([(0, 0), (1, 0), (2, 0.5), (3, 0.792481250361), (4, 1)]),"
    " cosine(1.0, total=6, floor=0.1))",
    "DeepSpeed, linear": "points([(0, 0), (1, 0), (4, 0.75), (5, 0.939711431703), (6, 0.775),"
    " (7, 0.55), (8, 0.325), (9, 0.160288568297), (10, 0.1)])",
}


def build_deepspeed_config(**extra_params):
    params = {"total_num_steps": 10, "warmup_num_steps": 4, "cos_min_ratio": 0.1, **extra_params}
    scheduler = {"type": "WarmupCosineLR", "params": params}
    return {"optimizer": {"params": {"lr": 1.0}}, "scheduler": scheduler}


TIMM_ARGUMENTS = {"t_initial": 10, "warmup_t": 4, "lr_min": 0.1, "t_in_epochs": False}
SOURCE_FACTORIES = {
    "torch sequence": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer,
        [
            lr_scheduler.LinearLR(optimizer, total_iters=4),
            lr_scheduler.CosineAnnealingLR(optimizer, 6, 0.1),
        ],
        [4],
    ),
    "torch one-cycle": lambda optimizer: lr_scheduler.OneCycleLR(
        optimizer, 1, 10, pct_start=0.4, final_div_factor=0.4, cycle_momentum=False
    ),
    "transformers": lambda optimizer: optimization.get_cosine_with_min_lr_schedule_with_warmup(
        optimizer, 4, 10, min_lr=0.1
    ),
    "transformers variant": lambda optimizer: (
        optimization.get_cosine_with_min_lr_schedule_with_warmup_lr_rate(
            optimizer, 4, 10, min_lr=0.1
        )
    ),
    "timm": lambda optimizer: timm.CosineLRScheduler(optimizer, **TIMM_ARGUMENTS),
    "timm prefix": lambda optimizer: timm.CosineLRScheduler(
        optimizer, warmup_prefix=True, **TIMM_ARGUMENTS
    ),
    "optax": lambda _: optax.warmup_cosine_decay_schedule(0, 1, 4, 10, 0.1),
    "DeepSpeed": lambda _: build_deepspeed_config(),
    "DeepSpeed, linear": lambda _: build_deepspeed_config(warmup_type="linear"),
}


def test_expected_texts_match_measured_lrs(shared_directory):
    table = (shared_directory / "conventions.md").read_text().split("## First 12 values")[1]
    rows = re.findall(r"^\| ([a-zA-Z][^|†]*?) ?†? \| ([\d.].*) \|$", table, re.M)[1:]
    assert [library for library, _ in rows] == list(EXPECTED_TEXTS)
    for library, cells in rows:
        step_count = 11 if library == "nanoGPT" else 10
        measured_lrs = [float(cell) for cell in cells.split("|")[:step_count]]
        schedule = lrkit.parse(EXPECTED_TEXTS[library])
        np.testing.assert_allclose(schedule(range(step_count)), measured_lrs, atol=5e-4)


@pytest.mark.filterwarnings("error::lrkit.ScheduleWarning")
@pytest.mark.parametrize("library", SOURCE_FACTORIES)
def test_converted_lrs_match_expected_text(library):
    schedule = lrkit.convert(SOURCE_FACTORIES[library](create_sgd()), steps=10)
    expected_schedule = lrkit.parse(EXPECTED_TEXTS[library])
    np.testing.assert_allclose(schedule(range(10)), expected_schedule(range(10)), 1e-9)
