"""Console output with ambiguous labels or counters."""

import json
import math

import numpy as np
import pytest

from lrkit.logs import read

STEPS = list(range(20, 1201, 20))
LRS = [round(1e-3 * (1 - step / 1500), 7) for step in STEPS]

LINE_TEMPLATES = {
    "progress bar after label": "Steps: {percent}%|###2"
    + " " * 90
    + "| {step}/1200 [00:10, lr={lr}]",
    "groups between slashes": "step {step} lr={backbone_lr:.4e}/{lr:.4e}/{lr:.4e}",
    "groups by name": "step {step} lr: {{'body': {backbone_lr}, 'head': {lr}}}",
    "step inside label": "Learning rate at step {step}: {lr}",
    "groups between spaces": "step {step} lr [{backbone_lr:.4e} {lr:.4e} {lr:.4e}]",
    "scheduler inside label": "[Iter: {step}/1200]lr(CosineAnnealingDecay): {lr}",
    "accumulated batches first": "iter {batches} step {step} | lr {lr}",
    "accumulated batches last": "update {step} iter {batches} | lr {lr}",
    "second increasing counter": "step {step} iteration {stage} | lr {lr}",
    "unlabeled step": "{step} | loss 2.5 | lr {lr}",
    "no space after labels": "ep0 it{step} lr {lr}",
    "compound name": "step {step} curlr {lr}",
    "one lr under two names": "{{'learning_rate': {lr:.2e}}}\nstep={step}, lr=[{lr}]",
}


@pytest.mark.parametrize("template_name", LINE_TEMPLATES)
def test_line_template_yields_steps_and_lrs(template_name, write_log):
    lines = [
        LINE_TEMPLATES[template_name].format(
            step=step,
            lr=lr,
            backbone_lr=lr / 5,
            percent=step // 12,
            batches=4 * step,
            stage=step // 100,
        )
        for step, lr in zip(STEPS, LRS, strict=True)
    ]
    log = read(write_log("\n".join(lines) + "\n"))
    assert (log.axis, log.positions.tolist()) == ("step", STEPS)
    np.testing.assert_allclose(log.rates, LRS, rtol=1e-4)


@pytest.mark.parametrize(
    "template",
    [
        "[{epoch}, {batch:4}] lr {lr}",
        "Batch {epoch}/{batch} lr {lr}",
        "E {epoch} it {batch} lr {lr}",
    ],
)
def test_unstated_epoch_length_is_inferred_from_lr(template, write_log):
    epoch_batch_pairs = [(epoch, batch) for epoch in range(4) for batch in (100, 200, 300)]
    steps = [391 * epoch + batch for epoch, batch in epoch_batch_pairs]
    lines = [
        template.format(epoch=epoch, batch=batch, lr=1 - step / 2000) + "\n"
        for (epoch, batch), step in zip(epoch_batch_pairs, steps, strict=True)
    ]
    assert read(write_log("".join(lines))).positions.tolist() == steps


@pytest.mark.parametrize(
    ("batch_size", "interval", "settings"),
    [(128, 1, ""), (64, 100, ""), (32, 20, "batch_size: 32\n")],
)
def test_example_counter_is_converted_to_steps(batch_size, interval, settings, write_log):
    epoch_length = math.ceil(50_000 / batch_size)
    epoch_batch_pairs = [
        (epoch, batch) for epoch in range(3) for batch in range(interval, epoch_length, interval)
    ]
    steps = [epoch_length * epoch + batch for epoch, batch in epoch_batch_pairs]
    lines = [
        f"Train Epoch: {epoch} [{batch * batch_size}/50000] LR: {1 - step / 5000}\n"
        for (epoch, batch), step in zip(epoch_batch_pairs, steps, strict=True)
    ]
    log = read(write_log(settings + "".join(lines)))
    assert (log.positions.tolist(), log.epoch_length) == (steps, epoch_length)
    assert f"batches of {batch_size}" in log.notes[0]


def test_round_logging_interval_is_not_read_as_examples(write_log):
    lines = [f"Epoch: [0][{step}/50000] lr {1 / step}\n" for step in range(400, 50_000, 400)]
    assert read(write_log("batch_size: 16\n" + "".join(lines))).positions[0] == 400


def test_steps_rounded_to_thousands_are_restored(write_log):
    steps = list(range(200, 30_001, 200))
    labels = [step if step < 1000 else f"{step / 1000:.0f}K" for step in steps]
    lines = [f"step:{label} lr:{1 / step}\n" for label, step in zip(labels, steps, strict=True)]
    assert read(write_log("".join(lines))).positions.tolist() == steps


def format_transformers_lines(steps, epoch_length):
    records = [
        {"loss": 2.0, "learning_rate": 1 / step, "epoch": round(step / epoch_length, 2)}
        for step in steps
    ]
    return "".join(f"{record}\n" for record in records)


@pytest.mark.parametrize("run_count", [1, 2])
def test_rows_with_same_rounded_epoch_get_distinct_positions(run_count, write_log):
    log = read(write_log(format_transformers_lines(range(1, 1501), 750) * run_count))
    assert log.axis == "epoch"
    np.testing.assert_allclose(log.positions, np.arange(1, 1501) / 750, rtol=1e-4)


@pytest.mark.parametrize(("bar_count", "last_step"), [(16, 4092), (1207, 1207)])
def test_steps_are_inferred_from_separate_progress_bar(bar_count, last_step, write_log):
    steps = list(range(10, last_step + 1, 10))
    bar = f"  0%|▍   | {bar_count}/4092 [00:55<3:25:51,  3.03s/it]\n"
    log = read(write_log(bar + format_transformers_lines(steps, 2046)))
    assert (log.axis, log.positions.tolist(), log.total) == ("step", steps, 4092)


def test_rows_within_one_epoch_are_numbered_as_steps(write_log):
    log = read(write_log(format_transformers_lines(range(1, 61), 30_000)))
    assert (log.axis, len(log.rates)) == ("step", 60)


def test_sentence_is_not_read_as_table_header(write_log):
    text = "Using a cosine lr and a smoothed loss\n1 2 3 4 5 6 7 8\n"
    log = read(write_log(text + "lr 0.1\nlr 0.2\nlr 0.3\n"))
    assert log.rates.tolist() == [0.1, 0.2, 0.3]


@pytest.mark.parametrize("alignment", "<>")
def test_aligned_table_may_have_blank_cells(alignment, write_log):
    rows = [
        ("epoch", "val_loss", "lr"),
        *((epoch, "" if epoch % 3 else 2.5, epoch / 100) for epoch in range(1, 10)),
    ]
    text = "".join("".join(f"{cell:{alignment}12}" for cell in row) + "\n" for row in rows)
    log = read(write_log(text))
    assert log.rates.tolist() == [epoch / 100 for epoch in range(1, 10)]
    assert log.val_loss.positions.tolist() == [3, 6, 9]


def test_epoch_list_is_not_used_as_positions_of_per_step_lrs(write_log):
    history = {"epochs": [1, 2, 3], "lrs": np.linspace(0.1, 0.01, 1200).tolist()}
    log = read(write_log(json.dumps(history)))
    assert (log.axis, len(log.rates)) == ("step", 1200)


@pytest.mark.parametrize(
    ("setting", "expected_types"),
    [
        ("lr schedule: cosine", {"cos"}),
        ("schedule: linear", set()),
        ("noise scheduler: cosine", set()),
    ],
)
def test_noise_schedule_is_not_reported_as_lr_scheduler(setting, expected_types, write_log):
    assert (
        read(write_log(f"{setting}\nepoch 1 lr 0.1\nepoch 2 lr 0.1\n")).schedulers == expected_types
    )
