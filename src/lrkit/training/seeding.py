"""Seeds that are functions of the run's seed and position, so no checkpoint stores random state."""

import random

import numpy as np
import torch

_WORD_BITS = 64
_WORD_MASK = (1 << _WORD_BITS) - 1
_KEY_MODULUS = 2**61 - 1
_XXHASH_PRIME_1 = 11400714785074694791
_XXHASH_PRIME_2 = 14029467366897019727
_XXHASH_PRIME_5 = 2870177450012600261
_XXHASH_ROTATION_BITS = 31
_KEY_COUNT_SALT = _XXHASH_PRIME_5 ^ 3527539


def derive_seed(*keys: int) -> int:
    """Mix `keys` into a 64-bit seed, with one round of xxHash64 per key.

    The values are part of the stored format. They determine the initial weights, any random split
    in a user's task, the order of its loader and dropout, so a stored run resumes and is
    evaluated correctly only if they never change. They equal the tuple hashes of 64-bit CPython
    3.14, which Python does not guarantee across versions and platforms.
    """
    state = _XXHASH_PRIME_5
    for key in keys:
        lane = key % _KEY_MODULUS if key >= 0 else key
        state = (state + lane * _XXHASH_PRIME_2) & _WORD_MASK
        state = state << _XXHASH_ROTATION_BITS | state >> (_WORD_BITS - _XXHASH_ROTATION_BITS)
        state = (state * _XXHASH_PRIME_1) & _WORD_MASK
    return (state + (len(keys) ^ _KEY_COUNT_SALT)) & _WORD_MASK


def seed_global_generators(*keys: int) -> None:
    """Seed the global generators of Python, NumPy and PyTorch's CPU from `keys`."""
    seed = derive_seed(*keys) % 2**32
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def get_default_generator(device: torch.device) -> torch.Generator:
    """Return the generator from which dropout draws on `device`."""
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator
