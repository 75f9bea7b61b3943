import numpy as np
import pytest

from jitgrad.ir import dtypes
from jitgrad.ir.interpreter.numbers import rounded
from tests.ir.builders import assert_identical, special_values


@pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=str)
def test_floats_round_as_numpy_does(dtype):
    rng = np.random.default_rng(0)
    reach = min(dtype.max_exponent + dtype.fraction_bits + 3, 1023)
    ties = (rng.integers(0, 4 << dtype.fraction_bits, 2000) + 0.5) / (2 << dtype.fraction_bits)
    scaled = np.ldexp(np.concatenate([rng.uniform(-1, 1, 2000), ties / 2]), rng.integers(-reach, reach, 4000))
    largest = np.finfo(np.float64).max
    values = np.concatenate([scaled, special_values(dtypes.float64), [65519.9, 65520, largest, -largest]])
    with np.errstate(all="ignore"):
        expected = rounded(values, dtype).astype(np.float64)
    assert_identical(np.array([dtype.convert(value) for value in values.tolist()]), expected)


def test_bfloat16_is_the_rounded_top_half_of_a_float32():
    bits = np.random.default_rng(0).integers(0, 0x7F800000, 3000, np.uint32)
    bits[::3] = bits[::3] & 0xFFFF0000 | 0x8000
    expected = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
    assert [dtypes.bfloat16.convert(value) for value in bits.view(np.float32).tolist()] == expected.tolist()


def test_a_large_integer_rounds_once():
    value = 2**60 + 2**36 + 1  # float64 rounds it to a tie between two float32 values
    assert dtypes.float32.convert(value) == np.array([value]).astype(np.float32)[0]
    value = -(2**60 + 2**52 + 1)
    assert dtypes.bfloat16.convert(value) == rounded(value, dtypes.bfloat16) == -(2**60 + 2**53)


@pytest.mark.parametrize("dtype", [dtypes.bool, *dtypes.INTEGERS], ids=str)
def test_integers_wrap_as_numpy_does(dtype):
    values = np.concatenate([special_values(dtypes.int64), np.random.default_rng(0).integers(-(2**63), 2**63, 200)])
    assert [dtype.convert(value) for value in values.tolist()] == values.astype(dtype.storage).tolist()


@pytest.mark.parametrize("dtype", dtypes.INTEGERS, ids=str)
def test_limits(dtype):
    assert (dtype.lowest, dtype.highest) == (np.iinfo(dtype.storage).min, np.iinfo(dtype.storage).max)
