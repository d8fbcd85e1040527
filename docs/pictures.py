"""Draws the manual's pictures, and trains the runs that they show: python docs/pictures.py"""

import re
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import lrkit
from lrkit.data import load_dataset
from lrkit.schedule.plot import PALETTE
from lrkit.schedule.sampling import sample_schedule
from lrkit.training import Settings, train

DOCS_DIRECTORY = Path(__file__).parent
PICTURE_DIRECTORY = DOCS_DIRECTORY / "pictures"
CORPUS_PATH = Path(__file__).parents[2] / "shared/data/tinyshakespeare.txt"
GALLERY_ROW_PATTERN = re.compile(r"\(pictures/(.+?)\) \| `(.+?)`")
GALLERY_STEPS = 1000
TRAINING_STEPS = 800
#: Each plotted loss is the mean over this many steps.
LOSS_WINDOW = 10
DPI = 100


def create_figure(panel_count, size_inches):
    figure = Figure(figsize=size_inches, layout="constrained")
    for axes in figure.subplots(1, panel_count, squeeze=False).flat:
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_prop_cycle(color=PALETTE)
    return figure


def plot_schedule(axes, text, steps, **line_style):
    timeline = lrkit.parse(text).bind(steps=steps).timeline
    axes.plot(*sample_schedule(timeline, steps), **line_style)


def draw_gallery():
    """Draw the picture of each row in gallery.md from the schedule text in that row."""
    page = (DOCS_DIRECTORY / "gallery.md").read_text()
    for relative_path, text in GALLERY_ROW_PATTERN.findall(page):
        figure = create_figure(1, (2.2, 0.9))
        (axes,) = figure.axes
        plot_schedule(axes, text, GALLERY_STEPS)
        axes.set(xlim=(0, GALLERY_STEPS), ylim=(0, 1.05), xticks=[], yticks=[])
        figure.savefig(PICTURE_DIRECTORY / relative_path, dpi=DPI)


def draw_formula_errors():
    """Draw two schedules, each with a common incorrect implementation."""
    figure = create_figure(2, (9, 2.8))
    step_decay_axes, cosine_axes = figure.axes
    steps = np.arange(2000)

    text = "step_decay(1, factor=0.5, every=500)"
    plot_schedule(step_decay_axes, text, len(steps), label="floor(t / every)")
    step_decay_axes.plot(steps, 0.5 ** np.ceil(steps / 500), "--", label="ceil(t / every)")
    step_decay_axes.set_title("step decay")

    cosine_axes.plot(steps, lrkit.cosine(1, total=1000)(np.minimum(steps, 1000)), label="clamped")
    cosine_axes.plot(steps, (1 + np.cos(np.pi * steps / 1000)) / 2, "--", label="not clamped")
    cosine_axes.set_title("cosine decay of 1,000 steps, past its end")

    for axes in figure.axes:
        axes.set_xlabel("step")
        axes.legend(frameon=False, fontsize=9, loc="upper center")
    figure.savefig(PICTURE_DIRECTORY / "schedule_errors.png", dpi=DPI)


def plot_training_loss(axes, text, settings):
    """Train one run, and plot its loss with its test metric as the label."""
    with tempfile.TemporaryDirectory() as run_directory:
        record = train(run_directory, replace(settings, schedule=text, steps=TRAINING_STEPS))
        losses = np.genfromtxt(Path(run_directory, "log.csv"), delimiter=",", names=True)["loss"]
    if record["data"]["kind"] == "text":
        metric = f"test loss {record['results']['test_loss']:.2f}"
    else:
        metric = f"{record['results']['test_error']:.1f}% error"
    window_centers = range(LOSS_WINDOW // 2, TRAINING_STEPS, LOSS_WINDOW)
    mean_losses = losses.reshape(-1, LOSS_WINDOW).mean(axis=1)
    axes.plot(window_centers, mean_losses, label=f"{text}: {metric}")


def draw_comparison(file_name, settings_by_title, schedule_texts, **loss_axis_options):
    """Draw the schedules, and then a panel of their training losses for each of the settings."""
    figure = create_figure(1 + len(settings_by_title), (11, 3.2))
    lr_axes, *loss_axes = figure.axes
    for text in schedule_texts:
        plot_schedule(lr_axes, text, TRAINING_STEPS)
    lr_axes.set(title="learning rate", xlabel="step")
    for axes, (title, settings) in zip(loss_axes, settings_by_title.items(), strict=True):
        for text in schedule_texts:
            plot_training_loss(axes, text, settings)
        axes.set(title=title, xlabel="step", **loss_axis_options)
        axes.legend(frameon=False, fontsize=9, loc="upper right")
    figure.savefig(PICTURE_DIRECTORY / file_name, dpi=DPI)


def save_shuffled_dataset(path):
    """Save MNIST-1D with its training labels shuffled."""
    dataset = load_dataset("mnist1d")
    labels = np.random.default_rng(0).permutation(dataset.train.y)
    np.savez(path, x=dataset.train.x, y=labels, x_test=dataset.test.x, y_test=dataset.test.y)


def draw_training_comparisons():
    default_panel = {"training loss": Settings()}
    log_axis = {"yscale": "log", "ylim": (0.01, 30)}
    with tempfile.TemporaryDirectory() as directory:
        shuffled_path = Path(directory, "shuffled.npz")
        save_shuffled_dataset(shuffled_path)
        panels = {**default_panel, "training loss, labels shuffled": Settings(shuffled_path)}
        schedule_texts = ["constant(0.01)", "constant(0.5)", "cosine(0.5)"]
        draw_comparison("decay.png", panels, schedule_texts, **log_axis)

    schedule_texts = ["cosine(0.5)", "sgdr(0.5, cycles=3, mult=2)"]
    draw_comparison("restarts.png", default_panel, schedule_texts, **log_axis)

    language_panel = {"training loss": Settings(CORPUS_PATH, model="transformer-32")}
    draw_comparison("warmup.png", language_panel, ["linear(0.04)", 'linear(0.04, warmup="20%")'])


if __name__ == "__main__":
    draw_gallery()
    draw_formula_errors()
    draw_training_comparisons()
