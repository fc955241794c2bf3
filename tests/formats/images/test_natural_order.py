"""The shortcut for names that differ in one number gives the order of the full key."""

import numpy as np

from batchwell.formats.layout.names import in_natural_order, natural_key


def test_the_shortcut_agrees_with_the_key():
    rng = np.random.default_rng(0)
    for _ in range(3000):
        start, width = rng.choice(["", "a", "a1_", "7"]), rng.integers(4)
        ends = rng.choice(["", "a", ".png", "_2.png", "_10.png"], rng.choice([1, 1, 1, 2]))
        numbers = [
            f"{rng.integers(130):0{rng.choice([width] * 9 + [0])}}"[: rng.choice([9] * 30 + [0])] for _ in "abcd"
        ]
        names = list(dict.fromkeys(f"{start}{number}{rng.choice(ends)}" for number in numbers))
        assert in_natural_order(names) == sorted(names, key=natural_key)


def test_names_of_any_form_are_in_the_order_of_the_key():
    rng = np.random.default_rng(0)
    for _ in range(1000):
        names = ["".join(rng.choice(list("0019a/-. é"), rng.integers(7))) for _ in range(8)]
        assert in_natural_order(names) == sorted(names, key=natural_key)
