"""Checkpoints for the tests of averaging, and the reference that their averages must equal."""

import hashlib

import torch
from safetensors.torch import save_file
from torch import nn


def create_model():
    model = nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.Linear(6, 6), nn.Linear(6, 3))
    model[2].weight = model[0].weight
    model.register_buffer("counter", torch.tensor(0))
    return model


def randomize_weights(model, seed):
    """Fill the trainable parameters with new values, and return a copy of the state dict."""
    torch.manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter, std=0.2)
    if hasattr(model, "counter"):
        model.counter.fill_(seed)
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def save_steps(directory, steps, size=4):
    """Write a safetensors file for each step, whose weights all equal the step."""
    directory.mkdir(exist_ok=True)
    paths = [directory / f"model-{step}.safetensors" for step in steps]
    for step, path in zip(steps, paths, strict=True):
        save_file({"weight": torch.full((size,), float(step))}, path)
    return paths


def assert_rounded_once(actual, members, weights=None):
    """Assert that no value of the dtype is closer to the float64 mean than `actual` is."""
    assert actual.dtype == members[-1].dtype
    if not actual.is_floating_point():
        assert torch.equal(actual, members[-1])
        return
    weights = weights or [1 / len(members)] * len(members)
    terms = [member.double() * weight for member, weight in zip(members, weights, strict=True)]
    expected = sum(terms)
    float64_error = sum(term.abs() for term in terms) * 2**-48
    assert actual.shape == expected.shape
    error = (actual.double() - expected).abs()
    for limit in (-torch.inf, torch.inf):
        neighbor = torch.nextafter(actual, torch.full_like(actual, limit))
        assert (error <= (neighbor.double() - expected).abs() + float64_error).all()


def assert_is_mean(actual_state, states, weights=None):
    assert set(actual_state) == set(states[-1])
    for name, actual in actual_state.items():
        assert_rounded_once(actual, [state[name] for state in states], weights)


def hash_files(directory):
    """Return the hash of each file below `directory`, and None for each subdirectory."""
    return {
        path: hashlib.sha256(path.read_bytes()).digest() if path.is_file() else None
        for path in directory.rglob("*")
    }
