"""CSV and other delimited logs."""

import subprocess
import sys

import numpy as np
import pytest
from log_samples import format_csv

from lrkit import InputError
from lrkit.logs import read


@pytest.mark.parametrize("decimal_mark", ".,")
@pytest.mark.parametrize(
    ("header", "template"),
    [
        ("step lr loss", "{} {} {}"),
        ("# step lr loss", "{} {} {}"),
        ("date   step  lr  loss", "2024-01-01  {}   {}  {}"),
        ("step lr loss acc f1 time mem", "{} {} {} 1 2 3 4"),
    ],
)
def test_space_separated_table_is_read(header, template, decimal_mark, write_log):
    rows = [
        (10 * index, round(0.1 - index / 500, 5), round(3 - index / 40, 3))
        for index in range(1, 41)
    ]
    lines = [template.format(*row).replace(".", decimal_mark) for row in rows]
    log = read(write_log("\n".join([header, *lines, ""])))
    assert list(zip(log.positions, log.rates, log.loss.values, strict=True)) == rows


def test_header_with_thousands_of_names_is_read(write_log):
    names = [f"layer_{index}/gradient/norm" for index in range(9000)]
    rows = [(step, *[1] * len(names), 0.1 / step) for step in (1, 2, 4)]
    assert read(write_log(format_csv(",".join(["step", *names, "lr"]), rows))).rates[-1] == 0.025


def test_short_wide_table_is_not_read_as_printed_lists(write_log):
    rows = [(epoch, 0.1, 1, 2, 3, 4) for epoch in (1, 2)]
    assert read(write_log(format_csv("epoch,lr,a,b,c,d", rows))).rates.tolist() == [0.1, 0.1]


@pytest.fixture
def short_blocks(monkeypatch):
    """Make a log of a few thousand rows span many blocks."""
    monkeypatch.setattr("lrkit.logs.log_file.BLOCK_SIZE", 10_000)
    monkeypatch.setattr("lrkit.logs.log_file.HEAD_LENGTH", 10_000)


def generate_rows(row_count=3000):
    generator = np.random.default_rng(0)
    lrs = 10 ** generator.uniform(-9, 0, row_count)
    losses = generator.uniform(0, 9, row_count)
    return list(zip(range(row_count), lrs.tolist(), losses.tolist(), strict=True))


def get_rows(log):
    return list(zip(log.positions, log.rates, log.loss.values, strict=True))


@pytest.mark.parametrize(
    "template",
    ["{},{},{}", '"{}","{}","{}"', " {}, {}, {}", '{},"[{}, 0.5]",tensor({})', "{}/3000,{},{}"],
)
def test_values_are_parsed_exactly_across_blocks(template, write_log, short_blocks):
    rows = generate_rows()
    text = "step,lr,loss\n" + "".join(template.format(*row) + "\n" for row in rows)
    assert get_rows(read(write_log(text))) == rows


@pytest.mark.parametrize(
    "line",
    [
        "host,step,lr,loss,note",
        "# a comment",
        "",
        "Total,9000,1.5,2.5,",
        'an "open quote',
        "a,1500",
    ],
)
def test_line_that_is_not_row_is_skipped(line, write_log, short_blocks):
    rows = generate_rows()
    lines = ["a,{},{},{},b".format(*row) for row in rows]
    lines.insert(1500, line)
    log = read(write_log("\n".join(["host,step,lr,loss,note", *lines, ""])))
    assert get_rows(log) == rows


def test_open_quote_in_unused_column_does_not_drop_later_rows(write_log, short_blocks):
    rows = generate_rows()
    lines = ["{},{},{},".format(*row) for row in rows]
    lines[1500] += '"open'
    assert get_rows(read(write_log("\n".join(["step,lr,loss,note", *lines, ""])))) == rows


def test_ragged_rows_are_counted_in_note(write_log, short_blocks):
    rows = generate_rows()
    rows[1000] = rows[1000][:2]
    rows[2000] = (*rows[2000], 0)
    log = read(write_log(format_csv("step,lr,loss", rows)))
    assert len(log.rates) == 2998
    assert "Skipped 2 row(s)" in log.notes[0]


def test_sparse_cells_keep_their_steps_across_blocks(write_log, short_blocks):
    rows = generate_rows()
    text = "lr,step,loss\n" + "".join(f"{lr},{step},\n,{step},{loss}\n" for step, lr, loss in rows)
    assert get_rows(read(write_log(text))) == rows


def test_one_row_per_metric_is_read_across_blocks(write_log, short_blocks):
    rows = generate_rows()
    lines = [f"lr,{lr},{step}\nloss,{loss},{step}\n" for step, lr, loss in rows]
    assert get_rows(read(write_log("key,value,step\n" + "".join(lines)))) == rows


@pytest.mark.parametrize(("decimal_mark", "group_separator"), [".,", ",.", ", "])
def test_other_columns_resolve_thousands(decimal_mark, group_separator, write_log, short_blocks):
    lines = [f"{step:_};0{decimal_mark}25\n".replace("_", group_separator) for step in range(3000)]
    log = read(write_log("step;lr\n" + "".join(lines)))
    assert log.positions.tolist() == list(range(3000))
    assert set(log.rates) == {0.25}


def test_trailing_zeros_of_late_first_lr_determine_precision(write_log):
    rows = [(step, "0.100000" if step >= 500 else "", 2) for step in range(600)]
    assert read(write_log(format_csv("step,lr,loss", rows))).precision.max() == pytest.approx(5e-7)


def test_ambiguous_value_error_names_column_and_value(write_log):
    with pytest.raises(InputError, match=r"'2,500' in the column 'loss' is ambiguous"):
        read(write_log("step;lr;loss\n1;1e-3;2,500\n2;2e-3;2,400\n3;3e-3;2,300\n"))


def test_non_ascii_column_name_in_windows_1252_is_decoded(write_log):
    text = format_csv("step,größe", [(step, 0.1) for step in range(5)])
    assert len(read(write_log(text.encode("cp1252")), rate_field="größe").rates) == 5


def test_reading_does_not_import_pandas(write_log):
    text = "lr,step,loss\n" + "".join(f"[0.1],{step},\n,{step},2\n" for step in range(500))
    script = "import sys, lrkit.logs; lrkit.logs.read(sys.argv[1]); print('pandas' in sys.modules)"
    command = [sys.executable, "-c", script, write_log(text)]
    assert subprocess.check_output(command, text=True).strip() == "False"
