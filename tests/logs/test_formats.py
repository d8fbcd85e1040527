"""Every format yields the same run, also if the file is truncated or corrupted."""

import io
import json
import sys
from contextlib import suppress

import numpy as np
import pytest
from log_samples import (
    CONSOLE_LOG,
    LRS,
    ROWS,
    SAMPLE_LOGS,
    assert_matches_sample_run,
    format_lines,
    write_events,
)

from lrkit import InputError
from lrkit.logs import read

FUZZ_INSERTIONS = [
    b"", b"\n", b",", b'"', b"{", b"]", b"-", b"nan", b"1e999", b"\xff", b"9" * 400,
]  # fmt: skip
FUZZED_SAMPLES = [
    "csv", "text", "json lines", "trainer state", "json lists", "printed lists", "boxed table",
    "validation records",
]  # fmt: skip


@pytest.mark.parametrize("sample_name", SAMPLE_LOGS)
def test_text_format_yields_sample_run(sample_name, write_log):
    assert_matches_sample_run(read(write_log(SAMPLE_LOGS[sample_name])))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
@pytest.mark.parametrize("sample_name", ["csv", "text", "json lines", "trainer state"])
def test_encoding_does_not_change_run(sample_name, encoding, write_log):
    assert_matches_sample_run(read(write_log(SAMPLE_LOGS[sample_name].encode(encoding))))


def test_invalid_byte_does_not_change_encoding_of_utf_8_log(write_log):
    assert_matches_sample_run(read(write_log(SAMPLE_LOGS["chinese"].encode() + b"\xe5\n")))


def test_dash_reads_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CONSOLE_LOG.encode())))
    assert_matches_sample_run(read("-"))


def test_mlflow_run_and_metric_file_are_read(tmp_path):
    metric_directory = tmp_path / "mlruns/0/abc/metrics"
    metric_directory.mkdir(parents=True)
    (metric_directory / "lr").write_text(format_lines("17000000{step:05} {lr} {step}"))
    (metric_directory / "loss").write_text(format_lines("17000000{step:05} {loss} {step}"))
    assert_matches_sample_run(read(tmp_path))
    assert read(metric_directory / "lr").rates.tolist() == LRS


def test_mlflow_lines_may_end_in_space(write_log):
    text = "".join(f"170000000000{step} {0.5**step} {step} \n" for step in range(3))
    assert read(write_log(text, "lr")).rates.tolist() == [1, 0.5, 0.25]


def test_lrkit_run_includes_schedule_and_status(tmp_path, write_log):
    write_log(SAMPLE_LOGS["csv"], "log.csv")
    write_log('{"schedule": "constant(0.1)", "status": "running"}', "run.json")
    log = read(tmp_path)
    assert_matches_sample_run(log)
    assert (log.schedule, log.running) == ("constant(0.1)", True)


def test_quoted_numbers_in_nested_records_are_parsed(write_log):
    records = [{"step": step, "lr": 0.5**step, "loss": {"train": f"{step}.5"}} for step in range(9)]
    log = read(write_log(json.dumps(records)))
    assert log.loss.values.tolist() == [step + 0.5 for step in range(9)]


@pytest.mark.parametrize(
    ("sample_name", "removed_length"),
    [("csv", 12), ("text", 17), ("json lines", 9), ("trainer state", 60)],
)
def test_truncation_drops_only_last_row(sample_name, removed_length, write_log):
    log = read(write_log(SAMPLE_LOGS[sample_name][:-removed_length]))
    assert log.rates.tolist() == LRS[:-1]
    assert "truncated" in " ".join(log.notes)


def test_lr_with_truncated_exponent_is_dropped(write_log):
    log = read(write_log(format_lines("step {step} lr {lr:.4e}")[:-2]))
    assert log.rates.tolist() == LRS[:-1]


@pytest.mark.parametrize("sample_name", ["csv", "text", "json lines"])
def test_last_line_without_line_ending_is_kept(sample_name, write_log):
    assert_matches_sample_run(read(write_log(SAMPLE_LOGS[sample_name].rstrip())))


def test_unterminated_line_of_hash_signs_is_not_compared_as_number(write_log):
    assert_matches_sample_run(read(write_log(CONSOLE_LOG + "###\n###\n###")))


@pytest.mark.parametrize("sample_name", FUZZED_SAMPLES)
def test_fuzzed_text_raises_only_input_errors(sample_name, write_log):
    assert_fuzzing_raises_only_input_errors(SAMPLE_LOGS[sample_name].encode(), write_log)


def test_fuzzed_events_raise_only_input_errors(tmp_path, write_log):
    content = write_events(tmp_path / "events", ROWS).read_bytes()
    assert_fuzzing_raises_only_input_errors(content, write_log)


def test_fuzzed_mlflow_metric_raises_only_input_errors(write_log):
    content = format_lines("17000000{step:05} {lr} {step}").encode()
    assert_fuzzing_raises_only_input_errors(content, write_log)


def assert_fuzzing_raises_only_input_errors(content, write_log, trial_count=60, seed=0):
    generator = np.random.default_rng(seed)
    for _ in range(trial_count):
        mutated_content = bytearray(content)
        for start in generator.integers(len(content), size=generator.integers(1, 8)):
            length = generator.choice([0, 1, 3, 40, 2000])
            insertion = FUZZ_INSERTIONS[generator.integers(len(FUZZ_INSERTIONS))]
            mutated_content[start : start + length] = insertion
        with suppress(InputError):
            log = read(write_log(bytes(mutated_content), "lr"))
            assert np.all(np.diff(log.positions) > 0)
            assert np.all(np.isfinite(log.rates) & (log.rates >= 0) & (log.precision > 0))
