"""One training run, written in many log formats."""

import json
import pprint

import numpy as np
import pytest

STEPS = list(range(50, 2001, 50))
LRS = [round(1e-3 * (1 - step / 2500), 8) for step in STEPS]
LOSSES = [round(3 - step / 1000, 2) for step in STEPS]
ROWS = list(zip(STEPS, LRS, LOSSES, strict=True))


def format_lines(template, header=""):
    """Return the sample run as text, with one `template` per step."""
    lines = [
        template.format(step=step, lr=lr, loss=loss, epoch=step // 500) for step, lr, loss in ROWS
    ]
    return "\n".join([header, *lines]).lstrip("\n") + "\n"


def format_csv(header, rows):
    return "\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n"


def assert_matches_sample_run(log):
    assert log.axis == "step"
    assert log.positions.tolist() == STEPS
    np.testing.assert_allclose(log.rates, LRS, rtol=1e-6)
    np.testing.assert_allclose(log.loss.values, LOSSES, rtol=1e-6)


def write_events(directory, rows, use_tensors=False):
    """Write an event file with TensorBoard's classes, against which lrkit's schema is checked."""
    pytest.importorskip("tensorboard")
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    directory.mkdir(exist_ok=True)
    path = directory / f"events.out.tfevents.{len(list(directory.iterdir()))}.host"
    with path.open("wb") as file:
        writer = RecordWriter(file)
        writer.write(Event(file_version="brain.Event:2").SerializeToString())
        for step, lr, loss in rows:
            for tag, value in {"train/lr": lr, "train/loss": loss, "accuracy": 0.5}.items():
                tensor = {"dtype": "DT_FLOAT", "tensor_content": np.float32(value).tobytes()}
                payload = {"tensor": tensor} if use_tensors else {"simple_value": value}
                event = Event(step=step, summary={"value": [{"tag": tag, **payload}]})
                writer.write(event.SerializeToString())
    return path


RECORDS = [{"step": step, "learning_rate": lr, "loss": loss} for step, lr, loss in ROWS]
CSV_LOG = format_lines("{step},{loss},{lr}", "step,loss,lr")
CONSOLE_LOG = format_lines("step {step}/2000 | loss {loss} | lr {lr:.4e} | 31.5 ms")
JSON_LINES_LOG = "".join(json.dumps(record) + "\n" for record in RECORDS)
TRAINER_STATE = json.dumps(
    {"global_step": 2000, "log_history": RECORDS, "max_steps": 2000}, indent=2
)
HISTORY = {"step": STEPS, "loss": LOSSES, "lr": LRS}

SAMPLE_LOGS = {
    "csv": CSV_LOG,
    "tsv": CSV_LOG.replace(",", "\t"),
    "semicolons and decimal commas": CSV_LOG.replace(",", ";").replace(".", ","),
    "title and blank rows": "Run 7, second try\n\n" + CSV_LOG.replace("\n", "\n\n"),
    "BOM and CRLF": "\ufeff" + CSV_LOG.replace("\n", "\r\n"),
    "summary row": CSV_LOG + "Total,79.0,0.0236\n",
    "full-width digits and no-break spaces": CONSOLE_LOG.replace(" ", "\xa0").replace("1", "１"),
    "upper case": CSV_LOG.upper(),
    "padded": format_lines(
        "{step:>12},{loss:>12},{lr:>12}", "        step,  train/loss,      lr/pg0"
    ),
    "sparse": format_lines(
        "{lr},{step},,\n,{step},{loss},{epoch}", "lr-SGD,step,train_loss_step,epoch"
    ),
    "wandb": format_lines(
        '"{step}","{lr}","{loss}"', '"Step","my-run - learning_rate","my-run - loss"'
    ),
    "markdown": format_lines(
        "| {step} | {loss} | {lr} |", "| Step | Loss | Learning rate |\n|---|---|---|"
    ),
    "one row per metric": format_lines("lr,{lr},{step}\nloss,{loss},{step}", "key,value,step"),
    "padded metric name": format_lines(
        "lr,{lr},{step}\nloss,{loss},{step}", "key,value,step"
    ).replace("lr", "lr ", 1),
    "one record per metric": format_lines(
        '{{"name": "lr", "value": {lr}, "step": {step}}}\n'
        '{{"name": "loss", "value": {loss}, "step": {step}}}'
    ),
    "count of total": format_lines(
        '{{"loss": {loss}, "lr": {lr}, "global_step/max_steps": "{step}/2000"}}'
    ),
    "unlabeled step": format_lines(
        "I0101 10:00:00.0 12 writer.py:48] [{step}] learning_rate={lr}, loss={loss}"
    ),
    "json lines": JSON_LINES_LOG,
    "trainer state": TRAINER_STATE,
    "json lists": json.dumps({"step": STEPS, "lr": LRS, "loss": LOSSES}),
    "json split": json.dumps({"columns": ["step", "lr", "loss"], "data": ROWS}),
    "nested records": format_lines(
        '{{"step": {step}, "time": "noon", "train": {{"loss": {loss}, "lr": {lr}}}}}'
    ),
    "validation records": format_lines(
        '{{"mode": "train", "iter": {step}, "loss": {loss}, "lr": {lr}}}\n'
        '{{"mode": "val", "iter": 7, "loss": 9.0, "lr": 1.0}}'
    ),
    "notebook": json.dumps(
        {"cells": [{"outputs": [{"text": CONSOLE_LOG.splitlines()}]}]}, indent=1
    ),
    "printed lists": f"Done.\n{HISTORY}",
    "wrapped lists": pprint.pformat({**HISTORY, "lr": list(np.array(LRS))}),
    "assigned lists": "".join(f"{name} = {values}\n" for name, values in HISTORY.items()),
    "one row per field": "".join(
        f"{name},{str(values)[1:-1]}\n" for name, values in HISTORY.items()
    ),
    "one cell per field": "step,loss,lr\n" + ",".join(f'"{values}"' for values in HISTORY.values()),
    "printed records": str(RECORDS),
    "boxed table": format_lines("│ {step} │ {loss} │ {lr} │", "┃ Step ┃ Loss ┃ Learning rate ┃"),
    "table with logger prefix": format_lines(
        "10:00:01 a.py:19 INFO {step} | {loss} | {lr}", "10:00:00 a.py:12 INFO Step | Loss | LR"
    ),
    "table with annotations": format_lines(
        "{step:4}/2000 {loss:10} {lr:12}  <- best", "Starting\n" * 400 + "Step Train Loss   LR"
    ),
    "text": CONSOLE_LOG,
    "colors": format_lines("\x1b[31mstep: {step}  \x1b[32mloss: {loss}  \x1b[0mlr: {lr}"),
    "progress bar redraws": format_lines(
        "\r 5%|█  | {step}/2000 [00:01<00:02, 9.1it/s]\rstep {step} loss={loss} lr={lr}"
    ),
    "settings first": "lr: 0.5\nmin_lr: 0.1\nwarmup_steps: 10\n" + CONSOLE_LOG,
    "two lines": format_lines("Iteration {step}, loss = {loss}\nIteration {step}, lr = {lr}"),
    "parameter groups": format_lines(
        "INFO: [iter: {step:,}, lr:({lr:.4e},{lr:.4e})] total_loss: {loss}"
    ),
    "abbreviated labels": format_lines(
        "[2020-01-02 13:33:57] Ep. {epoch} : Up. {step} : Cost {loss} : L.r. {lr}"
    ),
    "label last": format_lines(" {step}: {loss} loss, {lr:f} rate, 3.1 seconds"),
    "python dict": format_lines("{{'loss': {loss}, 'learning_rate': {lr}, 'step': {step}}}"),
    "chinese": format_lines("step {step} 训练损失：{loss} 学习率：{lr}"),
}
