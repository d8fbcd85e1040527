"""A run refuses a task whose data, model or code has changed, and no other."""

import sys
from importlib import invalidate_caches
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from lrkit.errors import InputError
from lrkit.training import Machine, Settings, pool, train
from lrkit.training.data_fingerprint import compute_data_fingerprints, is_same_fingerprint

TASK_SOURCE = """
import os

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lrkit.training import Task

NOISE = 0.1

def compute_loss(outputs, targets):
    return nn.functional.mse_loss(outputs, targets + NOISE * torch.randn(()))

def build_task():
    rows = torch.from_numpy(np.load("rows.npy"))
    train, test = (TensorDataset(part[:, :2], part[:, 2:]) for part in rows.split(20))
    model = nn.Sequential(nn.Dropout(float(os.environ.get("DROPOUT", 0))), nn.Linear(2, 1))
    return Task(model, DataLoader(train, 10, True), DataLoader(test, 10), compute_loss, epochs=3)
"""


@pytest.fixture
def trained_task(tmp_path, monkeypatch):
    """A finished run of a task file, and a function that runs it again as a new process would."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    rows = np.random.default_rng(0).normal(size=(30, 3)).astype(np.float32)

    def train_task(source=TASK_SOURCE, cycles=1, **machine_options):
        np.save("rows.npy", rows)
        (tmp_path / "changing_task.py").write_text(source)
        sys.modules.pop("changing_task", None)
        invalidate_caches()
        schedule = f"sgdr(0.1, period=2, cycles={cycles})"
        settings = Settings(task="changing_task:build_task", schedule=schedule)
        return train("run", settings, Machine(**machine_options), extend=True)

    train_task()
    return SimpleNamespace(rows=rows, train=train_task)


@pytest.mark.parametrize("cycles", [1, 2])
@pytest.mark.parametrize(("row_index", "split"), [(7, "training"), (25, "test")])
def test_changed_value_is_refused(trained_task, cycles, row_index, split):
    trained_task.rows[row_index, 0] += 0.001
    with pytest.raises(InputError, match=f"the {split} data changed"):
        trained_task.train(cycles=cycles)


def test_ensemble_refuses_changed_data_unless_verification_is_disabled(trained_task):
    trained_task.rows[25] = 0
    assert trained_task.train(verify_task=False)["status"] == "finished"
    with pytest.raises(InputError, match="the test data changed"):
        pool(["run"], task="changing_task:build_task")


@pytest.mark.parametrize(("old", "new"), [("= 0.1", "= 0.2"), ("mse_loss", "l1_loss")])
def test_changed_code_is_refused(trained_task, old, new):
    with pytest.raises(InputError, match=r"the code in changing_task\.py changed"):
        trained_task.train(TASK_SOURCE.replace(old, new), cycles=2)


def test_changed_layer_option_is_refused(trained_task, monkeypatch):
    monkeypatch.setenv("DROPOUT", "0.5")
    with pytest.raises(InputError, match="the architecture"):
        trained_task.train()


def test_edits_without_effect_are_accepted(trained_task):
    source = TASK_SOURCE.replace("epochs=3", "epochs=9").replace("10),", "10, num_workers=0),")
    source = source.replace("build_task():", 'build_task():  # a comment\n    """A docstring."""')
    source += "def build_other_task(): pass\nif __name__ == '__main__':\n    NOISE = 3\n"
    assert trained_task.train(source, cycles=2)["results"]["steps"] == 4


class AugmentedDataset(Dataset):
    """Its augmentation is not seeded by the run, and applies to few examples."""

    def __init__(self, rows):
        self.rows = rows
        self.generator = np.random.default_rng()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + (self.generator.random() < 0.05), index % 2


class LazyDataset(Dataset):
    """It holds no data, as one that reads files, and augments with the global generator."""

    def __init__(self, rows):
        self.read_row = rows.__getitem__

    def __len__(self):
        return 200

    def __getitem__(self, index):
        return {"input": self.read_row(index) + np.random.normal(), "name": f"row {index}"}


class ShuffledStream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows
        self.order = np.random.default_rng().permutation(len(rows))

    def __iter__(self):
        np.random.default_rng().shuffle(self.order)
        return iter(self.rows[self.order])


LOADER_BUILDERS = {
    "shuffled": lambda rows: DataLoader(TensorDataset(torch.tensor(rows)), 2, shuffle=True),
    "subset": lambda rows: DataLoader(Subset(AugmentedDataset(rows), range(150)), 2),
    "augmented": lambda rows: DataLoader(AugmentedDataset(rows), 10, shuffle=True),
    "lazy": lambda rows: DataLoader(LazyDataset(rows), 10, shuffle=True),
    "stream": lambda rows: DataLoader(ShuffledStream(rows), 10),
    "pairs": lambda rows: DataLoader([(row, "label") for row in rows], 2),
    "batches": lambda rows: list(torch.tensor(rows).split(10)),
}


def has_fingerprints(loader, expected):
    actual = compute_data_fingerprints(loader)
    common_keys = expected.keys() & actual.keys()
    return all(is_same_fingerprint(expected[key], actual[key]) for key in common_keys)


@pytest.mark.parametrize("create_example", [lambda x, y: (x, y), lambda x, y: {"x": x, "y": y}])
def test_fingerprint_detects_one_label_in_long_list(create_example):
    examples = [create_example(index / 7, index % 3) for index in range(50_000)]
    expected = compute_data_fingerprints(DataLoader(examples))
    examples[31_234] = create_example(31_234 / 7, 0)
    assert not has_fingerprints(DataLoader(examples), expected)


def test_fingerprint_detects_changed_contents_of_listed_file(tmp_path):
    paths = [tmp_path / f"{index}.txt" for index in range(50)]
    for path in paths:
        path.write_text("old")
    loader = DataLoader([(str(path), 0) for path in paths])
    expected = compute_data_fingerprints(loader)
    assert has_fingerprints(loader, expected)
    paths[40].write_text("new")
    assert not has_fingerprints(loader, expected)


@pytest.mark.parametrize("loader_name", LOADER_BUILDERS)
def test_fingerprint_detects_one_value_but_not_randomness_or_rounding(loader_name):
    rows = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)
    expected = compute_data_fingerprints(LOADER_BUILDERS[loader_name](rows))

    def is_accepted(other_rows):
        return has_fingerprints(LOADER_BUILDERS[loader_name](other_rows), expected)

    assert is_accepted(rows.copy())
    assert is_accepted(np.nextafter(rows, np.float32(9)))
    rows[123, 2] += 0.01
    assert not is_accepted(rows)


def test_fingerprint_reads_bounded_number_of_examples():
    class LargeDataset(Dataset):
        read_count = 0

        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            LargeDataset.read_count += 1
            return index

    compute_data_fingerprints(DataLoader(LargeDataset(), batch_size=2))
    assert LargeDataset.read_count <= 2 * 66
