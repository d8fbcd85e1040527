"""How much of a real cooldown's gain an average of checkpoints recovers, on Tiny Shakespeare.

python benchmarks/averaging_quality.py [transformer] [distilgpt2] [--text FILE] [--work DIRECTORY]

One branch of a run keeps its learning rate constant over the last fifth of the steps, and saves 11
checkpoints. The other branch decays linearly to 0 on the same batches. Losses are on the last tenth
of the text. Runs in the work directory are not trained again.
"""

import argparse
import copy
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from safetensors.torch import load_model, save_model
from torch.nn import functional as F

import lrkit
from lrkit.checkpoints import average_checkpoints
from lrkit.data.text import CONTEXT_LENGTH
from lrkit.models.transformer import DEFAULT_WIDTH, CharacterTransformer
from lrkit.torch import Scheduler

DEFAULT_TEXT_PATH = Path(__file__).parents[2] / "shared" / "data" / "tinyshakespeare.txt"
PRETRAINED_NAME = "distilbert/distilgpt2"
SEEDS = (0, 1, 2)
INTERVAL_COUNT = 10
#: The arguments of `average_checkpoints` for each row.
AVERAGES = {
    "uniform (the default)": {},
    "uniform, last 3": {"last": 3},
    "linear": {"weights": "linear"},
    "sqrt": {"weights": "sqrt"},
    "cosine": {"weights": "cosine"},
    "ema:0.8": {"weights": "ema:0.8"},
}


class Workload(NamedTuple):
    tokenize: Callable
    build_model: Callable
    peak: float
    total_steps: int
    batch_size: int
    context_length: int
    test_example_count: int


def tokenize_characters(text):
    indices = {character: index for index, character in enumerate(sorted(set(text)))}
    return torch.tensor([indices[character] for character in text])


def tokenize_subwords(text):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(PRETRAINED_NAME)
    return torch.tensor(tokenizer(text, verbose=False)["input_ids"])


def build_transformer(tokens):
    return CharacterTransformer((CONTEXT_LENGTH,), int(tokens.max()) + 1, DEFAULT_WIDTH)


def load_distilgpt2(tokens):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(PRETRAINED_NAME)


WORKLOADS = {
    "transformer": Workload(
        tokenize_characters,
        build_transformer,
        peak=0.01,
        total_steps=1500,
        batch_size=32,
        context_length=CONTEXT_LENGTH,
        test_example_count=3400,
    ),
    "distilgpt2": Workload(
        tokenize_subwords,
        load_distilgpt2,
        peak=1e-4,
        total_steps=150,
        batch_size=2,
        context_length=64,
        test_example_count=48,
    ),
}


def compute_loss(model, windows):
    output = model(windows[:, :-1])
    return F.cross_entropy(getattr(output, "logits", output).flatten(0, 1), windows[:, 1:].ravel())


@torch.no_grad()
def evaluate_model(model, test_windows):
    model.eval()
    losses = [compute_loss(model, batch).item() * len(batch) for batch in test_windows.split(16)]
    return sum(losses) / len(test_windows)


def train_model(model, optimizer, scheduler, batches, stop_step):
    model.train()
    for step in range(scheduler.last_epoch, stop_step):
        torch.manual_seed(step)  # both branches have the same dropout
        optimizer.zero_grad()
        compute_loss(model, batches[step]).backward()
        optimizer.step()
        scheduler.step()


def train_branches(workload, tokens, windows, seed, run_directory):
    """Save the checkpoints of the constant branch, and the final weights of the cooldown."""
    torch.manual_seed(seed)
    model = workload.build_model(tokens)
    batches = windows[torch.randint(len(windows), (workload.total_steps, workload.batch_size))]
    window_length = workload.total_steps // 5
    branch_step = workload.total_steps - window_length
    schedule = lrkit.constant(workload.peak, warmup="10%", total=workload.total_steps)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99), fused=True)
    scheduler = Scheduler(optimizer, schedule)
    train_model(model, optimizer, scheduler, batches, branch_step)
    components = [model, optimizer, scheduler]
    branch_states = copy.deepcopy([component.state_dict() for component in components])

    (run_directory / "constant").mkdir(parents=True, exist_ok=True)
    for step in range(branch_step, workload.total_steps + 1, window_length // INTERVAL_COUNT):
        train_model(model, optimizer, scheduler, batches, step)
        save_model(model, run_directory / "constant" / f"step-{step}.safetensors")

    for component, state in zip(components, branch_states, strict=True):
        component.load_state_dict(state)
    scheduler.cooldown(window_length)
    train_model(model, optimizer, scheduler, batches, workload.total_steps)
    save_model(model, run_directory / "cooldown.safetensors")


def measure_losses(workload, text, seed, run_directory):
    """Return the test loss of the last checkpoint, of each average and of the cooldown."""
    tokens = workload.tokenize(text)
    context_length = workload.context_length
    test_start = len(tokens) * 9 // 10
    if not (run_directory / "cooldown.safetensors").exists():
        training_windows = tokens[:test_start].unfold(0, context_length + 1, 1)
        train_branches(workload, tokens, training_windows, seed, run_directory)

    test_windows = tokens[test_start:].unfold(0, context_length + 1, context_length)
    stride = len(test_windows) // workload.test_example_count
    test_windows = test_windows[::stride][: workload.test_example_count]
    model = workload.build_model(tokens)

    def evaluate_file(path):
        load_model(model, path)
        return evaluate_model(model, test_windows)

    last_path = run_directory / "constant" / f"step-{workload.total_steps}.safetensors"
    losses = {"last checkpoint": evaluate_file(last_path)}
    for name, options in AVERAGES.items():
        with tempfile.TemporaryDirectory(dir=run_directory) as temporary_directory:
            output_path = Path(temporary_directory) / "average.safetensors"
            average_checkpoints([run_directory / "constant"], output_path, **options)
            losses[name] = evaluate_file(output_path)
    return losses | {"real cooldown": evaluate_file(run_directory / "cooldown.safetensors")}


def print_table(workload_name, seed_losses):
    mean_losses = {name: fmean(losses[name] for losses in seed_losses) for name in seed_losses[0]}
    cooldown_gain = mean_losses["last checkpoint"] - mean_losses["real cooldown"]
    print(f"\n## {workload_name}\n\n| model | loss by seed | mean | gain recovered |")
    print("|---|---|--:|--:|")
    for name, mean_loss in mean_losses.items():
        loss_text = ", ".join(f"{losses[name]:.3f}" for losses in seed_losses)
        recovered_fraction = (mean_losses["last checkpoint"] - mean_loss) / cooldown_gain
        fraction_text = f"{recovered_fraction:.0%}" if cooldown_gain > 0 else "no gain to recover"
        print(f"| {name} | {loss_text} | {mean_loss:.3f} | {fraction_text} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", choices=WORKLOADS)
    parser.add_argument("--text", type=Path, default=DEFAULT_TEXT_PATH)
    parser.add_argument("--work", type=Path, default=Path("runs/averaging-quality"))
    arguments = parser.parse_args()
    text = arguments.text.read_text()
    for name in arguments.workloads or WORKLOADS:
        seed_losses = [
            measure_losses(WORKLOADS[name], text, seed, arguments.work / f"{name}-seed-{seed}")
            for seed in SEEDS
        ]
        print_table(name, seed_losses)


if __name__ == "__main__":
    main()
