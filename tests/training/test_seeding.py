"""The seeds on which stored runs depend."""

import pytest

from lrkit.training.seeding import derive_seed


@pytest.mark.parametrize(
    ("keys", "expected_seed"),
    [
        ((0,), 9693246245718318424),
        ((1,), 11802529618835948721),
        ((0, 0, 0), 3010437511937009226),
        ((7, 123456, 1), 6746173513788038388),
        ((3, 5, -2), 17458086149944938972),
        ((3, 5, -3), 10950445393842940547),
        ((9223372036854775807, 1000000000), 6720265875497842888),
    ],
)
def test_derive_seed_returns_values_of_format_1(keys, expected_seed):
    assert derive_seed(*keys) == expected_seed
