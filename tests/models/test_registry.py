"""The built-in models, by name."""

import subprocess
import sys

import pytest
import torch

from lrkit import InputError
from lrkit.models import MODEL_NAMES
from lrkit.models.registry import check_model_supports_data, get_preset
from lrkit.models.size import measure_model_size


def get_minimum_input_shape(preset):
    size = preset.min_input_size
    shapes = {"image": (size, size, 3), "signal": (2, size), "table": (size,), "text": (size,)}
    return shapes[preset.data_kinds[0]]


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_every_model_runs_on_its_minimum_input_size(name):
    input_shape = get_minimum_input_shape(get_preset(name))
    assert measure_model_size(name, input_shape, 3).multiply_adds > 0


@pytest.mark.parametrize("name", ["quick", "eeg-deep"])
def test_input_below_minimum_size_is_rejected(name):
    preset = get_preset(name)
    input_shape = (preset.min_input_size - 1,) * 2
    with pytest.raises(InputError, match=f"`model='{name}'`.* size {preset.min_input_size}"):
        check_model_supports_data(name, preset.data_kinds[0], input_shape)


@pytest.mark.parametrize(
    "name", ["quick-3", "transformer-24", "transformer-0", "wrn-11-2", "wrn-10-0", "cnn-8", "wrn"]
)
def test_invalid_name_or_size_is_rejected(name):
    with pytest.raises(InputError, match=f"`model='{name}'`"):
        get_preset(name)


def test_he_suffix_selects_he_normal_initialization():
    torch.manual_seed(0)
    weight = get_preset("wrn-10-1-he").build((8, 8, 3), 2).blocks[-1].conv2.weight
    assert weight.std().item() == pytest.approx((2 / weight[0].numel()) ** 0.5, rel=0.02)


def test_listing_model_names_does_not_import_numpy_or_torch():
    program = "import sys, lrkit.models; print({'numpy', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
