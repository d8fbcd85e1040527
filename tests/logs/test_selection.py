"""The selection of fields, positions and runs."""

import json

import numpy as np
import pytest
from log_samples import format_csv

from lrkit import InputError
from lrkit.logs import read

UNKNOWN_LR_NAME_LOG = format_csv("step,loss,eta", [(step, 1, 0.5 / step) for step in range(1, 9)])
TWO_RUN_LOG = format_csv("epoch,lr", [(epoch, lr) for lr in (0.1, 0.2) for epoch in range(5)])
BATCH_COUNTER_LOG = "".join(
    f"Epoch [{epoch}][{batch}/100] lr: {1 / (epoch * 100 + batch):.6f}\n"
    for epoch in (1, 2, 3)
    for batch in (25, 50, 75)
)


def test_real_logs_match_their_labels(shared_directory):
    labels = json.loads((shared_directory / "logs/truth.json").read_text())
    assert len(labels) == 25
    for label in labels:
        log = read(shared_directory / "logs" / label["file"])
        assert (log.axis, len(log.rates)) == (label["axis"], label["points"]), label["file"]
        assert [log.positions[0], log.rates[0]] == label["first"]
        assert [log.positions[-1], log.rates[-1]] == label["last"]
        assert log.rates.max() == label["max_lr"]


def test_missing_lr_error_lists_fields(write_log):
    with pytest.raises(InputError, match=r"no learning rate.*'step', 'loss', 'eta'.*`rate_field`"):
        read(write_log(UNKNOWN_LR_NAME_LOG))


def test_rate_field_selects_field_with_any_name(write_log):
    assert read(write_log(UNKNOWN_LR_NAME_LOG), rate_field="eta").rates[1] == 0.25


def test_unknown_rate_field_error_lists_fields(write_log):
    with pytest.raises(InputError, match=r"no numbers in a field 'etta'.*'eta'"):
        read(write_log(UNKNOWN_LR_NAME_LOG), rate_field="etta")


def test_empty_lr_field_error_names_field(write_log):
    with pytest.raises(InputError, match="field 'lr' contains no numbers"):
        read(write_log("step,loss,lr\n1,2.5,\n2,2.4,\n"))


def test_conflicting_lr_fields_are_rejected(write_log):
    rows = [(step, 0.1 / step, 0.01 * step) for step in range(1, 9)]
    with pytest.raises(InputError, match=r"disagree: 'lr_g', 'lr_d'.*`rate_field`"):
        read(write_log(format_csv("step,lr_g,lr_d", rows)))


def test_majority_parameter_group_is_selected(write_log):
    rows = [(epoch, 0.1 / epoch, 0.001 * epoch, 0.001 * epoch) for epoch in range(1, 9)]
    log = read(write_log(format_csv("epoch,lr/pg0,lr/pg1,lr/pg2", rows)))
    assert log.rate_field == "lr/pg1"
    assert "parameter groups" in log.notes[0]


def test_per_epoch_batch_counter_becomes_global_step(write_log):
    log = read(write_log(BATCH_COUNTER_LOG))
    assert log.positions.tolist() == [25, 50, 75, 125, 150, 175, 225, 250, 275]
    assert (log.axis, log.epoch_length) == ("step", 100)


def test_position_field_is_used_as_printed(write_log):
    assert read(write_log(BATCH_COUNTER_LOG), position_field="Epoch").positions.tolist() == [
        1,
        2,
        3,
    ]


@pytest.mark.parametrize(("run", "expected_lr"), [(None, 0.2), (1, 0.1)])
def test_run_defaults_to_last(run, expected_lr, write_log):
    assert set(read(write_log(TWO_RUN_LOG), run=run).rates) == {expected_lr}


def test_run_out_of_range_is_rejected(write_log):
    with pytest.raises(InputError, match=r"`run` must be from 1 to 2.*got 3"):
        read(write_log(TWO_RUN_LOG), run=3)


def test_steps_repeated_after_resume_keep_last_lr(write_log):
    rows = [(step, 0.1) for step in range(8)] + [(step, 0.2) for step in range(5, 10)]
    log = read(write_log(format_csv("step,lr", rows)))
    assert log.rates.tolist() == [0.1] * 5 + [0.2] * 5
    assert log.resumes == (5,)


@pytest.mark.parametrize(
    ("format_spec", "max_error"), [(".4f", 5e-5), (".2e", 5e-5), (".6f", 5e-7)]
)
def test_precision_is_half_of_last_printed_digit(format_spec, max_error, write_log):
    lrs = np.linspace(0.0937, 0.00012, 41)
    rows = [(step, format(lr, format_spec)) for step, lr in enumerate(lrs)]
    log = read(write_log(format_csv("step,lr", rows)))
    assert log.precision.max() == pytest.approx(max_error)
    assert np.all(np.abs(log.rates - lrs) <= log.precision * (1 + 1e-9))
