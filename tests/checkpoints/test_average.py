"""The arithmetic, the selection, the weights and the errors of averaging, in any format."""

import json
import resource
import shutil
import signal
import subprocess
import sys
import tracemalloc
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import pytest
import torch
from checkpoint_fixtures import assert_rounded_once, hash_files, save_steps
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import lrkit
from lrkit import InputError
from lrkit.checkpoints import average_checkpoints, writing
from lrkit.checkpoints.lazy_tensors import BLOCK_SIZE

FLOAT_DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


def save_members(directory, tensors, name="weight"):
    directory.mkdir(exist_ok=True)
    paths = [directory / f"step-{index}.safetensors" for index in range(len(tensors))]
    for tensor, path in zip(tensors, paths, strict=True):
        save_file({name: tensor}, path)
    return paths


def compute_average(directory, tensors, name="weight", **options):
    paths = save_members(directory, tensors, name)
    return load_file(average_checkpoints(paths, directory / "average", **options).output)[name]


def save_logged_run(directory, steps, schedule):
    save_steps(directory, steps)
    rows = "".join(f"{step},{schedule(step)!r},1\n" for step in range(steps[-1]))
    (directory / "log.csv").write_text(f"step,lr,loss\n{rows}")


def get_weights(result):
    return [member.weight for member in result.members]


@contextmanager
def limit_resource(kind, limit):
    original_limits = resource.getrlimit(kind)
    resource.setrlimit(kind, (limit, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, original_limits)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_average_is_nearest_value_to_float64_mean(tmp_path, dtype, property_scale):
    for seed in range(4 * property_scale):
        random = np.random.default_rng(seed)
        count = int(random.integers(1, 8))
        size = BLOCK_SIZE + 5 if seed == 0 else int(random.integers(3000))
        exponents = random.integers(-8, 4, size) * (1 if dtype == torch.float16 else 5)
        values = random.normal(size=(count, size)) * 10.0**exponents
        members = [torch.from_numpy(row).to(dtype) for row in values]
        weights = random.dirichlet(np.ones(count)).tolist() if seed % 2 else None
        actual = compute_average(tmp_path / str(seed), members, weights=weights or "uniform")
        assert_rounded_once(actual, members, weights)


def test_value_just_past_bfloat16_tie_is_not_rounded_twice(tmp_path):
    members = [torch.tensor([value, -value], dtype=torch.bfloat16) for value in (1, 1 + 2**-7)]
    actual = compute_average(tmp_path, members, weights=[0.5 - 2**-30, 0.5 + 2**-30])
    assert torch.equal(actual, members[1])


def test_long_bfloat16_average_keeps_no_files_open(tmp_path):
    members = [torch.tensor([1.0 + index // 150], dtype=torch.bfloat16) for index in range(300)]
    with limit_resource(resource.RLIMIT_NOFILE, 200):
        assert compute_average(tmp_path, members).item() == 1.5


@pytest.mark.parametrize("dtype", [*FLOAT_DTYPES, torch.complex64])
@pytest.mark.parametrize("weights", ["uniform", [0.1, 0.7, 0.2]])
def test_identical_members_give_same_bits(tmp_path, dtype, weights):
    limits = torch.finfo(dtype)
    extremes = [-0.0, limits.max, limits.min, limits.tiny * limits.eps]
    expected = torch.cat([torch.randn(99, dtype=dtype), torch.tensor(extremes, dtype=dtype)])
    actual = compute_average(tmp_path, [expected] * 3, weights=weights)
    assert torch.equal(actual.view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool])
def test_integer_buffer_comes_from_latest_member(tmp_path, dtype):
    members = [torch.tensor(values, dtype=dtype) for values in ([1, 0], [0, 2**62 + 1])]
    assert torch.equal(compute_average(tmp_path, members, "indices"), members[-1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_infinity_that_all_masks_share_is_kept(tmp_path, dtype):
    members = [torch.tensor([-torch.inf, value], dtype=dtype) for value in (1, 2)]
    assert compute_average(tmp_path, members, "mask").tolist() == [-torch.inf, 1.5]


def test_tensor_is_never_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_MAX_THREAD_COUNT", 2)
    paths = save_steps(tmp_path, [1, 2], 100 * BLOCK_SIZE)
    tracemalloc.start()
    average_checkpoints(paths, tmp_path / "average")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < paths[0].stat().st_size / 2


def test_command_reports_members_and_imports_no_framework(tmp_path):
    paths = save_steps(tmp_path / "run", [900, 1000, 1100])
    command = ["-X", "importtime", "-m", "lrkit", "average", tmp_path / "run", "--last", "2"]
    output = tmp_path / "new/average.safetensors"
    process = subprocess.run(
        [sys.executable, *command, "--out", output, "--json"], capture_output=True, text=True
    )
    result = json.loads(process.stdout)
    assert result["output"] == str(output)
    assert result["members"] == [
        {"path": str(paths[1]), "step": 1000, "weight": 0.5},
        {"path": str(paths[2]), "step": 1100, "weight": 0.5},
    ]
    assert " torch\n" not in process.stderr
    with safe_open(output, "pt") as file:
        assert json.loads(file.metadata()["lrkit_average"])["members"] == result["members"]
        assert file.get_tensor("weight").tolist() == [1050] * 4


def test_command_prints_schedule(tmp_path, run_cli):
    save_logged_run(tmp_path, [100, 150, 200], lrkit.constant(0.01))
    result = run_cli("average", tmp_path, "--out", tmp_path / "average", "--weights", "linear")
    assert "steps 100 to 200: constant(0.01).cooldown(" in result.stdout
    assert "0.0075" in result.stdout


def test_progress_reaches_total(tmp_path):
    reports = []
    paths = save_steps(tmp_path, [1, 2], 100)
    average_checkpoints(paths, tmp_path / "average", on_progress=lambda *pair: reports.append(pair))
    assert reports[-1] == (400, 400)


@pytest.mark.parametrize(
    "names, expected_steps",
    [
        (["gpt2-900", "gpt2-1000"], [900, 1000]),
        (["epoch=9-step=90-loss=0.51", "epoch=10-step=100-loss=0.49"], [90, 100]),
        (["iter_0000090_ema", "iter_0000100_ema"], [90, 100]),
        (["epoch_9", "epoch_10"], [None, None]),
    ],
)
def test_names_give_order_and_steps(tmp_path, names, expected_steps):
    for index, name in enumerate(names):
        save_file({"weight": torch.tensor([float(index)])}, tmp_path / f"{name}.safetensors")
    members = average_checkpoints(tmp_path, tmp_path / "average").members
    assert [member.path.stem for member in members] == names
    assert [member.step for member in members] == expected_steps


def test_checkpoints_are_found_beside_final_model_in_project_directory(tmp_path):
    paths = save_steps(tmp_path / "checkpoints", [1, 2])
    expected = [path.rename(path.with_stem(f"step-{index}")) for index, path in enumerate(paths)]
    save_file({"weight": torch.zeros(4)}, tmp_path / "checkpoints/model.safetensors")
    result = average_checkpoints(tmp_path, tmp_path / "average")
    assert [member.path for member in result.members] == expected


def test_copy_from_end_of_training_counts_once(tmp_path):
    for name, step, epoch in [("a", 4, 0), ("b", 8, 1), ("last", 8, 2)]:
        contents = {"state_dict": {"bias": torch.ones(1) * step}, "global_step": step}
        torch.save(contents | {"epoch": epoch}, tmp_path / f"{name}.ckpt")
    result = average_checkpoints(tmp_path, tmp_path / "average.ckpt")
    assert [member.path.stem for member in result.members] == ["a", "b"]


def test_damaged_checkpoint_is_not_ordered_by_name_that_is_no_step(tmp_path):
    for index in (1, 2, 3):
        torch.save({"bias": torch.ones(1), "step": 100 * index}, tmp_path / f"model-{index}.pt")
    (tmp_path / "model-3.pt").write_bytes(b"")
    with pytest.raises(InputError, match=r"model-3\.pt is truncated"):
        average_checkpoints(tmp_path, tmp_path / "average.pt", last=2)


def test_repeated_path_and_unnumbered_file_are_left_out(tmp_path):
    paths = save_steps(tmp_path, [1, 2])
    save_file({"weight": torch.zeros(4)}, tmp_path / "best.safetensors")
    result = average_checkpoints([tmp_path, paths[0]], tmp_path / "average")
    assert [member.path for member in result.members] == paths
    assert "best.safetensors is left out" in result.notes[0]


@pytest.mark.parametrize("options", [{"last": 1}, {"weights": "linear"}, {"weights": [0.2, 0.8]}])
def test_order_is_not_guessed_from_names_without_steps(tmp_path, options):
    paths = [tmp_path / f"loss-{loss}.safetensors" for loss in (0.9, 0.25)]
    for path in paths:
        save_file({"weight": torch.randn(1)}, path)
    with pytest.raises(InputError, match="order"):
        average_checkpoints(tmp_path, tmp_path / "average", **options)
    assert average_checkpoints(paths, tmp_path / "average", **options).members[-1].path == paths[1]


def test_weight_list_is_ambiguous_for_paths_out_of_order(tmp_path):
    paths = save_steps(tmp_path, [1000, 500])
    with pytest.raises(InputError, match="ambiguous"):
        average_checkpoints(paths, tmp_path / "average", weights="0.25,0.75")


def test_ema_decays_with_steps_and_not_with_positions(tmp_path):
    save_steps(tmp_path, [10, 30, 40, 50])
    result = average_checkpoints(tmp_path, tmp_path / "average", weights="ema:0.5")
    assert get_weights(result) == pytest.approx(np.array([1, 4, 8, 16]) / 29)


@pytest.mark.parametrize("shape", ["linear", "sqrt", "cosine"])
@pytest.mark.parametrize("schedule", [lrkit.constant(0.1), lrkit.inverse_sqrt(0.1, warmup=10)])
def test_decay_weights_reproduce_cooldown_under_constant_gradient(tmp_path, shape, schedule):
    steps = [100, 130, 140, 190, 200]
    save_logged_run(tmp_path, steps, schedule)
    result = average_checkpoints(tmp_path, tmp_path / "average", weights=shape)
    distances = [schedule(range(step)).sum() for step in steps]
    expected = schedule.cooldown(100, 100, shape)(range(200)).sum()
    assert np.dot(get_weights(result), distances) == pytest.approx(expected, rel=1e-12)
    assert not result.notes


def test_run_that_has_already_decayed_gets_no_negative_weight(tmp_path):
    save_logged_run(tmp_path, [50, 75, 90, 100], lrkit.cosine(0.1, total=100))
    result = average_checkpoints(tmp_path, tmp_path / "average", weights="linear")
    assert get_weights(result) == [0, 0, 0, 1]
    assert "already falls faster" in result.notes[0]


def test_decay_from_inside_warmup_is_pointed_out(tmp_path):
    save_logged_run(tmp_path, [5, 20, 40], lrkit.constant(0.1, warmup=20))
    result = average_checkpoints(tmp_path, tmp_path / "average", weights="linear")
    assert "after the warmup" in result.notes[0]


@pytest.mark.parametrize("weights", ["uniform", "ema:0.7", "sqrt", [0.5, 0, 0.25, 0.25]])
def test_printed_schedule_has_updates_of_average(tmp_path, weights):
    steps = [10, 30, 35, 60]
    save_logged_run(tmp_path, steps, lrkit.constant(0.5))
    result = average_checkpoints(tmp_path, tmp_path / "average", weights=weights)
    schedule = lrkit.parse(result.schedule)
    for index, (start, stop) in enumerate(pairwise(steps), start=1):
        expected = 0.5 * sum(get_weights(result)[index:])
        assert schedule(range(start, stop)).mean() == pytest.approx(expected)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"weights": [0.5, 0.6]}, "sum to 1, but the sum is 1.1"),
        ({"weights": [1.5, -0.5]}, "at least 0"),
        ({"weights": [float("nan"), 1]}, "finite"),
        ({"weights": [1]}, "1 numbers, but there are 2"),
        ({"weights": "ema:1"}, "below 1"),
        ({"weights": "mean"}, "uniform, ema:DECAY"),
        ({"weights": None}, "uniform, ema:DECAY"),
        ({"last": 3}, "2 checkpoints.*`last=3`"),
        ({"last": 0}, "at least 1"),
    ],
)
def test_invalid_argument_is_rejected(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        average_checkpoints(save_steps(tmp_path, [1, 2]), tmp_path / "average", **options)


@pytest.mark.parametrize(
    "tensors, message",
    [
        ({"weight": torch.zeros(5)}, r"architectures: the tensor 'weight' .*\(5,\) in .*model-1"),
        ({"weight": torch.zeros(4).half()}, r"dtypes: the tensor 'weight' is float16"),
        ({"weight": torch.zeros(4), "bias": torch.zeros(1)}, r"'bias' is in .*model-1"),
        ({}, r"'weight' is in .*model-2.*not in .*model-1"),
        ({"weight": torch.full((4,), torch.nan)}, r"'weight' of .*model-1.* contains nan"),
        ({"weight": torch.full((4,), -torch.inf)}, r"'weight' of .*model-1.* contains -inf"),
        ({"weight": torch.zeros(4, dtype=torch.int8)}, r"'weight' of .*model-1.* is quantized"),
        ({"weight": torch.zeros(4, dtype=torch.float8_e4m3fn)}, r"model-1.* is quantized"),
    ],
)
def test_invalid_member_leaves_no_output(tmp_path, run_cli, tensors, message):
    paths = save_steps(tmp_path, [1, 2])
    save_file(tensors, paths[0])
    hashes = hash_files(tmp_path)
    with pytest.raises(InputError, match=message):
        average_checkpoints(paths, tmp_path / "new/average")
    assert run_cli("average", *paths, "--out", tmp_path / "average").exit_code == 2
    assert hash_files(tmp_path) == hashes


@pytest.mark.parametrize("name", ["model-1.safetensors", "new/../model-1.safetensors", "link", "."])
def test_existing_output_is_rejected(tmp_path, name):
    paths = save_steps(tmp_path, [1, 2])
    (tmp_path / "link").symlink_to("missing")
    hashes = hash_files(tmp_path)
    with pytest.raises(InputError, match="already exists"):
        average_checkpoints(paths, tmp_path / name)
    assert hash_files(tmp_path) == hashes


def test_output_suffix_of_other_format_is_rejected(tmp_path):
    with pytest.raises(InputError, match="suffix"):
        average_checkpoints(save_steps(tmp_path, [1, 2]), tmp_path / "average.pt")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("suffix", [".safetensors", ".pt", ""])
def test_failed_write_names_output_and_leaves_nothing(tmp_path, suffix):
    from torch.distributed.checkpoint import save as save_distributed

    path = tmp_path / f"step-1{suffix}"
    tensors = {"weight": torch.ones(100_000)}
    if suffix:
        (torch.save if suffix == ".pt" else save_file)(tensors, path)
    else:
        save_distributed(tensors, checkpoint_id=path)
    hashes = hash_files(tmp_path)
    with (
        limit_resource(resource.RLIMIT_FSIZE, 200_000),
        pytest.raises(OSError, match=r"Cannot write .*average.*: .*'weight'"),
    ):
        average_checkpoints(path, tmp_path / f"average{suffix}")
    assert hash_files(tmp_path) == hashes


def test_output_larger_than_free_space_is_rejected_before_writing(tmp_path):
    size = 2 * shutil.disk_usage(tmp_path).free
    entry = {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}
    header = json.dumps({"mask": entry}).encode()
    path = tmp_path / "sparse.safetensors"
    with path.open("wb") as file:
        file.truncate(file.write(len(header).to_bytes(8, "little") + header) + size)
    with pytest.raises(OSError, match=r"average: it requires [\d,]+ bytes, but [\d,]+ are free"):
        average_checkpoints(path, tmp_path / "average")
    path.unlink()


def test_termination_removes_partial_output(tmp_path, run_cli, monkeypatch):
    paths = save_steps(tmp_path, [1, 2])
    monkeypatch.setattr(writing, "sync_file", lambda _: signal.raise_signal(signal.SIGTERM))
    assert run_cli("average", tmp_path, "--out", tmp_path / "average").exit_code == 143
    assert sorted(tmp_path.iterdir()) == paths
