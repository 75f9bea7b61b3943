"""Products of small integers take two terms at a time, and stay exact."""

import numpy as np
import pytest

import jitgrad as jg


def product(a, b):
    return a.astype(jg.int32) @ b.astype(jg.int32)


def drawn(shape, dtype):
    limits = np.iinfo(dtype)
    values = np.random.default_rng(len(shape)).integers(limits.min, limits.max, shape, dtype, endpoint=True)
    values[..., 0, :] = values[..., 0] = limits.min
    return values


@pytest.mark.parametrize("dtypes", [("uint8", "int8"), ("int16", "int16"), ("uint16", "int8")])
@pytest.mark.parametrize(("left", "right"), [((33, 64), (64, 50)), ((2, 9, 1031), (1031, 17)), ((3, 8, 9), (3, 9, 8))])
def test_answers_are_numpys(left, right, dtypes):
    a, b = map(drawn, (left, right), dtypes)
    found = jg.jit(product)(jg.asarray(a), jg.asarray(b))
    np.testing.assert_array_equal(found.numpy(), a.astype(np.int32) @ b.astype(np.int32))


def test_any_number_of_rows_and_terms():
    function = jg.jit(product, dynamic_axes={"a": {0: "rows", 1: "terms"}, "b": {0: "terms"}})
    for rows, terms in [(1, 1), (5, 2), (20, 37)]:
        a, b = drawn((rows, terms), "uint8"), drawn((terms, 40), "int8")
        np.testing.assert_array_equal(function(jg.asarray(a), jg.asarray(b)).numpy(), a.astype(np.int32) @ b)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("rows", "dtype", "target", "paired"),
    [
        (32, jg.int8, "avx2", True),
        (1, jg.int8, "avx2", False),
        (32, jg.uint16, "avx2", False),
        (32, jg.int8, "neon", False),
    ],
)
def test_pairs_are_taken_where_they_fit_and_pay(rows, dtype, target, paired):
    a, b = jg.ones((rows, 64), dtype=dtype), jg.ones((64, 48), dtype=dtype)
    assert ("pair_dot" in jg.inspect_ir(product, a, b, level="schedule", target=target)) == paired
    assert not paired or "vpmaddwd" in jg.inspect_ir(product, a, b, level="target", target=target)
