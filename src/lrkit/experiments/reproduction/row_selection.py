"""Selection of an experiment's rows by name, and of the data that they train on."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lrkit.data import HUB_DATASETS, load_dataset
from lrkit.errors import InputError, suggest_choice
from lrkit.experiments.reproduction.presets import EXPERIMENTS, ExperimentRow
from lrkit.experiments.results import Scale

_CLASS_COUNTS = {"cifar10": 10, "cifar100": 100}
#: In PhysioNet's motor movement recordings, the runs from this one on are the test set.
_FIRST_EEG_TEST_RUN = 11


class _DataSource(NamedTuple):
    """The `data` and `split` settings of one dataset."""

    data: str
    split: str | None = None


def select_rows(
    experiment_name: str,
    scale: Scale,
    data: str | None = None,
    name_filters: Sequence[str] = (),
    seed_count: int | None = None,
) -> list[ExperimentRow]:
    """Return the rows to run.

    Args:
        experiment_name: A key of `EXPERIMENTS`.
        scale: The scale of the experiment.
        data: The user's copy of one dataset, or a directory with a subdirectory per dataset. Rows
            of the datasets that it lacks are omitted. By default the datasets are downloaded.
        name_filters: Components that a row's name must all have, such as "cifar10/t0-50".
        seed_count: The number of runs of each row, instead of the preset's.

    Raises:
        InputError: The experiment or a name component is unknown, or the data does not match.
    """
    if experiment_name not in EXPERIMENTS:
        suggestion = suggest_choice(experiment_name, EXPERIMENTS)
        raise InputError(f"The experiment {experiment_name!r} is unknown. {suggestion}")
    rows = list(EXPERIMENTS[experiment_name].generate_rows(scale))
    for name_filter in name_filters:
        for component in name_filter.lower().split("/"):
            rows = _filter_rows(rows, component)
    dataset_names = list(dict.fromkeys(row.dataset_name for row in rows))
    sources = _locate_datasets(dataset_names, data)
    return [
        row._replace(
            settings=replace(row.settings, **sources[row.dataset_name]._asdict()),
            seed_count=seed_count or row.seed_count,
        )
        for row in rows
        if row.dataset_name in sources
    ]


def _filter_rows(rows: list[ExperimentRow], name_component: str) -> list[ExperimentRow]:
    matching_rows = [row for row in rows if name_component in row.name.split("/")]
    if not matching_rows:
        components = dict.fromkeys(component for row in rows for component in row.name.split("/"))
        raise InputError(
            f"No row at this scale matches {name_component!r}. Choose `row` from "
            f"{', '.join(components)}."
        )
    return matching_rows


def _locate_datasets(dataset_names: list[str], data: str | None) -> dict[str, _DataSource]:
    """Return the source of each dataset that `data` provides, or of all if it is None."""
    if data is None:
        for name in dataset_names:
            if name not in HUB_DATASETS:
                raise InputError(f"lrkit cannot download {name}. Pass your copy as `data`.")
        return {name: _DataSource(name) for name in dataset_names}

    path = Path(data).expanduser()
    subdirectory_sources = {
        name: _DataSource(str(path / name))
        for name in dataset_names
        if name != "eeg" and (path / name).is_dir()
    }
    if subdirectory_sources:
        return subdirectory_sources

    class_count = len(load_dataset(data).classes)
    if dataset_names == ["eeg"] and path.suffix == ".npz":
        return {"eeg": _DataSource(data, _select_eeg_split(path))}
    for name in dataset_names:
        if name not in _CLASS_COUNTS or _CLASS_COUNTS[name] == class_count:
            return {name: _DataSource(data)}
    raise InputError(
        f"`data={data}` has {class_count} classes, so it is not {' or '.join(dataset_names)}."
    )


def _select_eeg_split(path: Path) -> str | None:
    """Return a split by recording run, if the file has runs on both sides of the boundary."""
    with np.load(path) as arrays:
        if "run" not in arrays:
            return None
        is_test_trial = arrays["run"] >= _FIRST_EEG_TEST_RUN
    has_both_splits = is_test_trial.any() and not is_test_trial.all()
    return f"run>={_FIRST_EEG_TEST_RUN}" if has_both_splits else None
