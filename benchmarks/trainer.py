"""lrkit's trainer against a plain PyTorch loop, Lightning and torchensemble.

Every implementation runs in its own process, with the same network, batch size, optimizer, cosine
schedule and augmentation. Only the training loop is timed.
"""

import importlib
import json
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from harness import print_row, print_section, run_python, time_call
from PIL import Image
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset

from lrkit import data
from lrkit.models.small import Cnn
from lrkit.models.wrn import WideResNet
from lrkit.training import Machine, Settings, train
from lrkit.training.allocator import enable_memory_reuse

CIFAR_DIRECTORY = Path(__file__).parents[2] / "shared/data/cifar10"
CIFAR_MEAN = torch.tensor([0.4914, 0.4822, 0.4465]).view(3, 1, 1)
CIFAR_STD = torch.tensor([0.2470, 0.2435, 0.2616]).view(3, 1, 1)
IMAGE_SIZE = 32
CROP_PADDING = 4
PEAK_LR = 0.05
BATCH_SIZE = 128
EVALUATION_BATCH_SIZE = 100
SGD_OPTIONS = {"lr": PEAK_LR, "momentum": 0.9, "nesterov": True, "weight_decay": 5e-4}


class CifarDataset(Dataset):
    """The equivalent of torchvision's RandomCrop, RandomHorizontalFlip, ToTensor and Normalize."""

    def __init__(self, examples, is_augmented):
        self.examples = examples
        self.is_augmented = is_augmented

    def __len__(self):
        return len(self.examples.y)

    def __getitem__(self, index):
        image = Image.fromarray(self.examples.x[index])
        if self.is_augmented:
            image = augment_image(image)
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float().div(255)
        return (pixels - CIFAR_MEAN) / CIFAR_STD, int(self.examples.y[index])


# torchensemble takes a class that it can construct without arguments.
class Mnist1dCnn(Cnn):
    def __init__(self):
        super().__init__((1, 40), 10)


class CifarWideResNet(WideResNet):
    def __init__(self):
        super().__init__((IMAGE_SIZE, IMAGE_SIZE, 3), 10, depth=10, width=2)


def augment_image(image):
    padding = [(CROP_PADDING, CROP_PADDING), (CROP_PADDING, CROP_PADDING), (0, 0)]
    padded_image = Image.fromarray(np.pad(np.asarray(image), padding, "reflect"))
    left = random.randint(0, 2 * CROP_PADDING)
    top = random.randint(0, 2 * CROP_PADDING)
    crop = padded_image.crop((left, top, left + IMAGE_SIZE, top + IMAGE_SIZE))
    return crop.transpose(Image.FLIP_LEFT_RIGHT) if random.random() < 0.5 else crop


def create_signal_dataset(examples, is_augmented):
    return TensorDataset(*map(torch.from_numpy, examples))


def build_optimizer_and_scheduler(model, total_steps):
    optimizer = torch.optim.SGD(model.parameters(), **SGD_OPTIONS)
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total_steps)


def train_with_plain_loop(model_class, loader, epochs):
    model = model_class()
    optimizer, scheduler = build_optimizer_and_scheduler(model, epochs * len(loader))
    for _ in range(epochs):
        for inputs, labels in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            scheduler.step()
    return model


def train_with_lightning(model_class, loader, epochs):
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model_class()

        def training_step(self, batch):
            inputs, labels = batch
            return F.cross_entropy(self.model(inputs), labels)

        def configure_optimizers(self):
            optimizer, scheduler = build_optimizer_and_scheduler(self, epochs * len(loader))
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    classifier = Classifier()
    lightning.Trainer(max_epochs=epochs, barebones=True, accelerator="cpu").fit(classifier, loader)
    return classifier.model


def train_with_torchensemble(model_class, loader, epochs):
    from torchensemble import SnapshotEnsembleClassifier

    ensemble = SnapshotEnsembleClassifier(estimator=model_class, n_estimators=1, cuda=False)
    ensemble.set_optimizer("SGD", **SGD_OPTIONS)
    ensemble.fit(loader, epochs=epochs, save_model=False, log_interval=10**9)
    return ensemble


#: The module to import before timing, and the training function.
BASELINES = {
    "plain loop": ("torch", train_with_plain_loop),
    "Lightning": ("lightning", train_with_lightning),
    "torchensemble": ("torchensemble", train_with_torchensemble),
}
LRKIT_PRECISIONS = {"lrkit": "auto", "lrkit in float32": "float32"}
#: The data source, and the model class and the dataset constructor for the baselines.
WORKLOADS = {
    "cnn": ("mnist1d", Mnist1dCnn, create_signal_dataset),
    "wrn-10-2": (str(CIFAR_DIRECTORY), CifarWideResNet, CifarDataset),
}


def measure_lrkit(precision, model_name, example_count, epochs):
    """Return the seconds of the training loop and the test error."""
    source, _, _ = WORKLOADS[model_name]
    settings = Settings(
        source,
        model=model_name,
        schedule=f"cosine({PEAK_LR})",
        epochs=epochs,
        limit=example_count,
        batch_size=BATCH_SIZE,
        optimizer="nesterov",
    )
    enable_memory_reuse()  # as `lrkit train` does
    with tempfile.TemporaryDirectory() as run_directory:
        results = train(run_directory, settings, Machine("cpu", precision))["results"]
    return results["seconds"], results["test_error"]


def measure_baseline(baseline_name, model_name, example_count, epochs):
    """Return the seconds of the training loop and the test error."""
    source, model_class, create_dataset = WORKLOADS[model_name]
    module_name, train_model = BASELINES[baseline_name]
    importlib.import_module(module_name)
    torch.manual_seed(0)
    dataset = data.load_dataset(source).limit_training_examples(example_count)
    train_dataset = create_dataset(dataset.train, is_augmented=True)
    loader = DataLoader(train_dataset, BATCH_SIZE, shuffle=True, drop_last=True)
    elapsed_seconds, model = time_call(lambda: train_model(model_class, loader, epochs))
    test_dataset = create_dataset(dataset.test, is_augmented=False)
    return elapsed_seconds, compute_test_error(model, test_dataset)


@torch.no_grad()
def compute_test_error(model, test_dataset):
    model.eval()
    error_count = 0
    for inputs, labels in DataLoader(test_dataset, EVALUATION_BATCH_SIZE):
        error_count += int((model(inputs).argmax(1) != labels).sum())
    return 100 * error_count / len(test_dataset)


def print_measurement(implementation_name, model_name, example_count, epochs):
    """Measure one implementation in this process. The arguments come from the command line."""
    workload = (model_name, int(example_count), int(epochs))
    if implementation_name in BASELINES:
        measurement = measure_baseline(implementation_name, *workload)
    else:
        measurement = measure_lrkit(LRKIT_PRECISIONS[implementation_name], *workload)
    print(json.dumps(measurement))


def compare_implementations(model_name, example_count, epochs, lrkit_names, baseline_names):
    """Print one row of the table for every lrkit configuration in `lrkit_names`."""

    def measure_in_subprocess(implementation_name):
        process = run_python(__file__, implementation_name, model_name, example_count, epochs)
        elapsed_seconds, test_error = json.loads(process.output.splitlines()[-1])
        return elapsed_seconds, test_error, process.memory

    baseline_times = {}
    for name in baseline_names:
        elapsed_seconds, test_error, _ = measure_in_subprocess(name)
        baseline_times[f"{name} ({test_error:.1f}%)"] = elapsed_seconds
    for name in lrkit_names:
        elapsed_seconds, test_error, peak_memory = measure_in_subprocess(name)
        case_name = (
            f"`{model_name}`, {epochs} epochs of {example_count:,}{name.removeprefix('lrkit')}"
        )
        print_row(
            f"{case_name} ({test_error:.1f}%)",
            {"lrkit": elapsed_seconds, **baseline_times},
            peak_memory,
        )


def run_benchmarks():
    print_section("Training")
    for epochs in (10, 100):
        compare_implementations("cnn", 4000, epochs, ["lrkit"], BASELINES)
    if not CIFAR_DIRECTORY.exists():
        print(f"Skipped the Wide ResNet: it needs CIFAR-10's Parquet shards in {CIFAR_DIRECTORY}.")
        return
    compare_implementations("wrn-10-2", 5000, 4, LRKIT_PRECISIONS, BASELINES)
    compare_implementations("wrn-10-2", 50_000, 4, ["lrkit"], ["plain loop"])


if __name__ == "__main__":
    if sys.argv[1:]:
        print_measurement(*sys.argv[1:])
    else:
        run_benchmarks()
