"""Write one synthetic training run in each log format, for the benchmarks of logs and audit."""

import math
from typing import NamedTuple


class TextFormat(NamedTuple):
    row_template: str
    header: str = ""
    footer: str = ""


WANDB_NAMES = [
    f"run - {metric}{suffix}"
    for metric in ("lr", "loss", "accuracy", "grad_norm")
    for suffix in ("", "__MIN", "__MAX")
]
TEXT_FORMATS = {
    "CSV": TextFormat("{step},{lr},{loss:.9g}\n", "step,lr,loss\n"),
    "CSV with 4 digits": TextFormat("{step},{lr:.3e},{loss:.3e}\n", "step,lr,loss\n"),
    "Lightning's CSV": TextFormat(
        ",{lr},{step},,\n{epoch},,{step},{loss},\n", "epoch,lr-AdamW,step,train_loss,val_loss\n"
    ),
    "W&B's CSV": TextFormat(
        ",".join(['"{step}"', *['"{lr}"'] * 3, *['"{loss}"'] * 9]) + "\n",
        ",".join(f'"{name}"' for name in ["Step", *WANDB_NAMES]) + "\n",
    ),
    "JSON lines": TextFormat('{{"step": {step}, "lr": {lr}, "loss": {loss:.4f}}}\n'),
    "JSON": TextFormat(
        '    {{\n      "grad_norm": {loss:.4f},\n      "learning_rate": {lr},\n'
        '      "loss": {loss:.4f},\n      "step": {step}\n    }},\n',
        '{"log_history": [\n',
        "{}]}\n",
    ),
    "text": TextFormat(
        "2025-01-01 10:00:00 step {step} | loss {loss:.4f} | lr {lr:.4e} | 31.5 ms\n"
    ),
}
EPOCH_LENGTH = 1000


def generate_run(step_count):
    """Yield the step, learning rate and noisy loss of a cosine schedule with a 5% warmup."""
    warmup_steps = step_count // 20
    for step in range(step_count):
        if step < warmup_steps:
            factor = step / warmup_steps
        else:
            progress = (step - warmup_steps) / (step_count - warmup_steps)
            factor = (1 + math.cos(math.pi * progress)) / 2
        yield step, 3e-4 * factor, 3 - 2 * step / step_count + math.sin(step) / 10


def write_text_log(directory, format_name, step_count):
    """Write the run in one of `TEXT_FORMATS`, and return the path."""
    row_template, header, footer = TEXT_FORMATS[format_name]
    path = directory / "log"
    with path.open("w") as file:
        file.write(header)
        for step, lr, loss in generate_run(step_count):
            file.write(row_template.format(step=step, epoch=step // EPOCH_LENGTH, lr=lr, loss=loss))
        file.write(footer)
    return path


def write_event_file(directory, step_count):
    """Write the run as two TensorBoard events per step, and return the path."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    path = directory / "events.out.tfevents.0.host"
    with path.open("wb") as file:
        writer = RecordWriter(file)
        writer.write(Event(file_version="brain.Event:2").SerializeToString())
        for step, lr, loss in generate_run(step_count):
            for tag, value in {"lr": lr, "loss": loss}.items():
                summary = {"value": [{"tag": tag, "simple_value": value}]}
                writer.write(Event(wall_time=1, step=step, summary=summary).SerializeToString())
    return path
