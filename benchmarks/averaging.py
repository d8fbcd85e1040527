"""`lrkit average` against mergekit, on bfloat16 Llama checkpoints of about 1 GB.

mergekit runs in a virtual environment of its own, which --mergekit-environment names. If that
does not exist, it is created with --mergekit-python. The checkpoints take up to 10 GB of disk at
a time, and 30 GB for the model of ten times the size.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from harness import print_row, print_section, run_python
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

from lrkit.checkpoints import open_checkpoint

MERGEKIT_REQUIREMENT = "mergekit==0.1.5"
CHECKPOINT_COUNT = 8
LAYER_COUNT = 16
VOCABULARY_SIZE = 32_000
SHARD_BYTES = 2 * 10**9
HEAD_SIZE = 64
WIDTH = 1344  # gives 0.97 GB
LARGE_WIDTH = 4544  # gives ten times that, with a largest tensor of 3.4 times the size
SMALL_WIDTH = 128


def save_checkpoint(directory, width, seed):
    """Write a checkpoint with random weights, one shard at a time, and return its size."""
    config = LlamaConfig(
        hidden_size=width,
        intermediate_size=width * 13 // 4,
        num_hidden_layers=LAYER_COUNT,
        num_attention_heads=width // HEAD_SIZE,
        vocab_size=VOCABULARY_SIZE,
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
    )
    config.save_pretrained(directory)
    with torch.device("meta"):
        templates = LlamaForCausalLM(config).bfloat16().state_dict()
    file_names = {}
    total_bytes = 0
    for name, template in templates.items():
        file_names[name] = f"model-{total_bytes // SHARD_BYTES}.safetensors"
        total_bytes += template.nbytes
    torch.manual_seed(seed)
    for file_name in set(file_names.values()):
        tensors = {
            name: torch.empty_like(template, device="cpu").uniform_(-0.05, 0.05)
            for name, template in templates.items()
            if file_names[name] == file_name
        }
        save_file(tensors, directory / file_name, {"format": "pt"})
    index = {"metadata": {"total_size": total_bytes}, "weight_map": file_names}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    return total_bytes


def save_checkpoints(directory, width, count):
    """Return the paths of `count` new checkpoints, and a description of them."""
    paths = [directory / f"checkpoint-{100 * (index + 1)}" for index in range(count)]
    sizes = [save_checkpoint(path, width, seed) for seed, path in enumerate(paths)]
    return paths, f"checkpoints of {sizes[0] / 1e9:.2f} GB"


def prepare_mergekit(environment, python):
    """Return the interpreter of mergekit's environment, which is created if necessary."""
    interpreter = environment / "bin/python"
    if not (environment / "bin/mergekit-yaml").exists():
        subprocess.run([python, "-m", "venv", environment], check=True)
        subprocess.run(
            [interpreter, "-m", "pip", "install", "-q", MERGEKIT_REQUIREMENT], check=True
        )
    return interpreter


def run_lrkit(paths, output, *options):
    shutil.rmtree(output, ignore_errors=True)
    return run_python("-m", "lrkit", "average", *paths, "--out", output, *options)


def run_mergekit(interpreter, paths, output):
    shutil.rmtree(output, ignore_errors=True)
    config = {
        "merge_method": "linear",
        "models": [{"model": str(path), "parameters": {"weight": 1.0}} for path in paths],
        "dtype": "float32",
        "out_dtype": "bfloat16",
    }
    config_path = output.with_suffix(".yaml")
    config_path.write_text(json.dumps(config))
    arguments = [config_path, output, "--no-copy-tokenizer", "--no-write-model-card"]
    script = interpreter.with_name("mergekit-yaml")
    return run_python(script, *arguments, interpreter=interpreter, HF_HUB_OFFLINE="1")


def check_outputs_agree(lrkit_output, mergekit_output):
    with (
        open_checkpoint(lrkit_output, "torch") as actual,
        open_checkpoint(mergekit_output, "torch") as expected,
    ):
        for name in actual.list_tensor_names():
            torch.testing.assert_close(actual.read_tensor(name), expected.read_tensor(name))


def compare_with_mergekit(directory, interpreter, width, round_count):
    paths, description = save_checkpoints(directory, width, CHECKPOINT_COUNT)
    output = directory / "lrkit"
    lrkit_results = []
    mergekit_results = []
    for _ in range(round_count):
        lrkit_results.append(run_lrkit(paths, output))
        mergekit_results.append(run_mergekit(interpreter, paths, directory / "mergekit"))
    check_outputs_agree(output, directory / "mergekit")
    mergekit_memory = max(result.memory for result in mergekit_results)
    mergekit_name = f"mergekit in float32 ({mergekit_memory / 1e9:.1f} GB)"
    mergekit_times = {mergekit_name: min(mergekit_results).seconds}
    memory = max(result.memory for result in lrkit_results)
    times = {"lrkit": min(lrkit_results).seconds} | mergekit_times
    print_row(f"mean of {len(paths)} {description}", times, memory)

    result = run_lrkit(paths, output, "--weights", "sqrt")
    print_row("the same with unequal weights", {"lrkit": result.seconds}, result.memory)
    result = run_lrkit(paths, output, "--last", 2)
    print_row(f"mean of 2 {description}", {"lrkit": result.seconds}, result.memory)


def measure_large_model(directory, width):
    paths, description = save_checkpoints(directory, width, 2)
    result = run_lrkit(paths, directory / "lrkit")
    print_row(f"mean of 2 {description}", {"lrkit": result.seconds}, result.memory)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    default_environment = Path(tempfile.gettempdir(), "mergekit-venv")
    parser.add_argument("--mergekit-environment", type=Path, default=default_environment)
    parser.add_argument("--mergekit-python", default=sys.executable)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--small", action="store_true", help="only check that everything runs")
    arguments = parser.parse_args()
    interpreter = prepare_mergekit(arguments.mergekit_environment, arguments.mergekit_python)

    print_section("Averaging checkpoints, whole process")
    with tempfile.TemporaryDirectory() as directory:
        width = SMALL_WIDTH if arguments.small else WIDTH
        compare_with_mergekit(Path(directory), interpreter, width, arguments.rounds)
    with tempfile.TemporaryDirectory() as directory:
        measure_large_model(Path(directory), 2 * SMALL_WIDTH if arguments.small else LARGE_WIDTH)


if __name__ == "__main__":
    main()
