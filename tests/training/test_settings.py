"""The validation of `Settings` and `Machine`."""

import json
import math
import pickle
import subprocess
import sys
from dataclasses import asdict, fields, replace
from pathlib import Path

import numpy as np
import pytest
import torch

import lrkit
from lrkit.errors import InputError
from lrkit.runs import SettingsRecord
from lrkit.training import Machine, Settings, train


@pytest.mark.parametrize(
    ("config_class", "name", "value"),
    [
        (Settings, "batch_size", 2.5),
        (Settings, "batch_size", 0),
        (Settings, "seed", True),
        (Settings, "seed", np.True_),
        (Settings, "seed", None),
        (Settings, "seed", 2**63),
        (Settings, "epochs", math.nan),
        (Settings, "weight_decay", math.inf),
        (Settings, "momentum", 1),
        (Settings, "limit", "all"),
        (Settings, "holdout", 0.1),
        (Settings, "data", 10),
        (Settings, "optimizer", "adam"),
        (Settings, "augment", ["crop"]),
        (Machine, "threads", -1),
        (Machine, "precision", "float16"),
        (Machine, "compile", "max-autotune"),
        (Machine, "checkpoint_every", -1),
    ],
)
def test_invalid_value_raises_input_error_that_names_parameter(config_class, name, value):
    with pytest.raises(InputError, match=f"`{name}[=`]"):
        config_class(**{name: value})


def test_replace_validates_new_value():
    with pytest.raises(InputError, match=r"`batch_size=2\.5`"):
        replace(Settings(), batch_size=2.5)


def test_numpy_scalars_and_paths_are_converted_to_json_values():
    settings = Settings(
        Path("data.npz"), seed=np.int64(3), steps=1e3, momentum=np.float32(0.5), holdout=np.True_
    )
    expected_settings = Settings("data.npz", seed=3, steps=1000, momentum=0.5, holdout=True)
    assert json.dumps(asdict(settings)) == json.dumps(asdict(expected_settings))


def test_torch_device_is_converted_to_string():
    assert Machine(torch.device("cpu")) == Machine("cpu")


@pytest.mark.parametrize("schedule", [lrkit.cosine(0.1), {"name": "cosine", "peak": "1e-1"}])
def test_schedule_is_stored_as_text(schedule):
    assert Settings(schedule=schedule).schedule == "cosine(0.1)"


def test_settings_round_trip_through_pickle():
    settings = Settings(model="mlp", epochs=2, batch_size=8)
    assert pickle.loads(pickle.dumps(settings)) == settings


def test_record_schema_has_all_settings_fields():
    assert list(SettingsRecord.__annotations__) == [field.name for field in fields(Settings)]


@pytest.mark.parametrize("config_class", [Settings, Machine])
def test_all_fields_are_documented(config_class):
    for field in fields(config_class):
        assert f" {field.name}: " in config_class.__doc__


def test_importing_train_command_does_not_import_numpy_pydantic_or_torch():
    program = "import sys, lrkit.cli.train; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"numpy", "pydantic", "torch"} & set(module_names)


def test_label_without_data_is_rejected(tmp_path):
    with pytest.raises(InputError, match="`data`"):
        train(tmp_path, Settings(label="kind"))


def test_dictionary_as_settings_is_rejected(tmp_path):
    with pytest.raises(InputError, match="`settings`"):
        train(tmp_path, {"epochs": 1})
