"""Schedules from configuration mappings."""

import tomllib

import pytest
import yaml
from omegaconf import OmegaConf

import lrkit
from lrkit import ScheduleError

CHAIN_YAML = """
name: chain
schedules:
  - {name: points, points: [[0, 0], [1e2, 3e-4]]}
  - name: multistep
    peak: 3e-4
    factor: 0.5
    at: ["10", 2ep]
    total: 1k
    warmup: null
  - cosine(1e-4, floor="10%")
"""
CHAIN_TEXT = (
    "chain(points([(0, 0), (100.0, 0.0003)]), "
    'multistep(0.0003, factor=0.5, at=[10, "2ep"], total="1k"), cosine(0.0001, floor="10%"))'
)


@pytest.mark.parametrize("load_yaml", [yaml.safe_load, OmegaConf.create])
def test_parse_reads_nested_yaml(load_yaml):
    assert str(lrkit.parse(load_yaml(CHAIN_YAML))) == CHAIN_TEXT


def test_parse_reads_toml():
    config = tomllib.loads('name = "sgdr"\npeak = [1e-3, 5e-4]\nperiod = "2ep"')
    assert lrkit.parse(config) == lrkit.sgdr([1e-3, 5e-4], period="2ep")


def test_parse_resolves_omegaconf_interpolation():
    config = OmegaConf.create({"lr": 0.2, "schedule": {"name": "cosine", "peak": "${lr}"}})
    assert lrkit.parse(config.schedule) == lrkit.cosine(0.2)


def test_null_entries_select_defaults():
    config = {"name": "cosine", "peak": None, "floor": None, "total": None, "decay": None}
    assert lrkit.parse(config) == lrkit.cosine()


def test_parse_does_not_modify_mapping():
    config = {"name": "cosine", "peak": "0.1"}
    lrkit.parse(config)
    assert config == {"name": "cosine", "peak": "0.1"}


def test_chain_accepts_mappings():
    schedule = lrkit.chain({"name": "constant", "total": 5}, {"name": "cosine"})
    assert str(schedule) == "chain(constant(total=5), cosine())"


@pytest.mark.parametrize(
    "config, message",
    [
        ({"peak": 0.1}, '"name"'),
        ({"name": "cosin"}, "Did you mean 'cosine'"),
        ({"name": "bind", "steps": 5}, "'bind' is not a schedule constructor"),
        ({"name": "cosine", "warmpu": 5}, "Did you mean 'warmup'"),
        ({"name": "cosine", "peak": "high"}, "peak='high'"),
        ({"name": "cosine", "peak": {"value": 1}}, "peak"),
        ({"name": "cosine", "warmup": "0.1"}, "warmup=0.1 is ambiguous"),
        ({"name": "wsd", "decay": None}, "decay"),
        ({"name": "chain", "schedules": "cosine(1)"}, '"schedules"'),
        ({"name": "chain", "schedules": ["cosine(1)"], "peak": 1}, "peak"),
        ({"name": "chain", "schedules": [5]}, "5 is not a schedule"),
        (yaml.safe_load("&loop {name: chain, schedules: [*loop]}"), "nested"),
    ],
)
def test_invalid_mapping_error_names_entry(config, message):
    with pytest.raises(ScheduleError, match=message):
        lrkit.parse(config)


def test_exponentially_large_mapping_is_rejected():
    config = {"name": "constant", "total": 1}
    for _ in range(50):
        config = {"name": "chain", "schedules": [config] * 10}
    with pytest.raises(ScheduleError, match="characters"):
        lrkit.parse(config)
