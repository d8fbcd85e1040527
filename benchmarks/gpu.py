"""lrkit's trainer on a CUDA device, against a hand-written loop with the data on the device.

Both train the same network on the same random images, with bfloat16 autocast, channels-last
tensors, Nesterov momentum, a cosine schedule and no augmentation or compilation. Each trains twice,
and the faster run counts, which excludes the start-up of CUDA and cuDNN's autotuning.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from harness import print_row, print_section
from torch.nn import functional as F

from lrkit.models.registry import get_preset
from lrkit.training import Machine, Settings, train

IMAGE_SHAPE = (32, 32, 3)
CLASS_COUNT = 10
BATCH_SIZE = 128
STEP_COUNT = 400
PEAK_LR = 0.01
ROUND_COUNT = 2


def time_lrkit(model_name, data_path):
    settings = Settings(
        data_path,
        model=model_name,
        schedule=f"cosine({PEAK_LR})",
        steps=STEP_COUNT,
        batch_size=BATCH_SIZE,
        optimizer="nesterov",
        augment="none",
    )
    machine = Machine("cuda", "bfloat16", compile=False)
    with tempfile.TemporaryDirectory() as output_directory:
        return train(output_directory, settings, machine)["results"]["seconds"]


def time_handwritten_loop(model_name, images, labels):
    torch.backends.cudnn.benchmark = True
    model = get_preset(model_name).build(IMAGE_SHAPE, CLASS_COUNT)
    model.to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(
        model.parameters(), PEAK_LR, momentum=0.9, nesterov=True, weight_decay=5e-4
    )
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEP_COUNT)
    inputs = torch.from_numpy(images).cuda().permute(0, 3, 1, 2) / 255
    targets = torch.from_numpy(labels).cuda()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for indices in torch.randint(len(targets), (STEP_COUNT, BATCH_SIZE), device="cuda"):
        with torch.autocast("cuda", torch.bfloat16):
            loss = F.cross_entropy(model(inputs[indices]), targets[indices])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def main(directory):
    generator = np.random.default_rng(0)
    images = generator.integers(256, size=(10_000, *IMAGE_SHAPE), dtype=np.uint8)
    labels = generator.integers(CLASS_COUNT, size=len(images))
    data_path = directory / "images.npz"
    np.savez(data_path, x=images, y=labels)

    print_section(f"Training on {torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for model_name in ("wrn-10-2", "wrn-28-10"):
        times = {"lrkit": [], "hand-written loop": []}
        for _ in range(ROUND_COUNT):
            times["lrkit"].append(time_lrkit(model_name, data_path))
            times["hand-written loop"].append(time_handwritten_loop(model_name, images, labels))
        best_times = {name: min(durations) for name, durations in times.items()}
        print_row(f"`{model_name}`, {STEP_COUNT} steps of {BATCH_SIZE} images", best_times)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This benchmark requires a CUDA device.")
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
