"""Integer arithmetic on `arange` becomes an index, and must still give NumPy's answers."""

import numpy as np
import pytest

import jitgrad as jg

FORMULAS = {
    "sign": lambda i: i >> 63,
    "nearly the sign": lambda i: i >> 59,
    "two shifts": lambda i: i >> 40 >> 40,
    "two divisions": lambda i: i // 2**26 // 2**46,
    "two odd divisions": lambda i: i // (2**40 + 1) // (2**40 + 3),
    "a large remainder": lambda i: i % (2**59 + 1) // 7,
    "wrapping": lambda i: i * 2**59 // 3 % 1000003,
}


@pytest.mark.parametrize("name", FORMULAS)
def test_divisors_near_the_width_of_an_index(name):
    found = jg.jit(lambda: FORMULAS[name](jg.arange(67) - 20))()
    np.testing.assert_array_equal(found.numpy(), FORMULAS[name](np.arange(67) - 20))
