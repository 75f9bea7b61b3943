"""The rules of docs/numbers.md through the public API: eagerly, jitted, and with the operands as constants."""

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import jitgrad as jg
import jitgrad.nn.functional as F
from jitgrad import Tensor
from tests.tensor.helpers import values

f32, i32, u8, INT_MIN = np.float32, np.int32, np.uint8, -(2**31)
eager_and_jit = pytest.mark.parametrize("transform", [lambda function: function, jg.jit], ids=["eager", "jit"])

# The function, its operand and the exact result.
EXAMPLES = {
    "nan * 0": (lambda x: x * 0, f32(nan), f32(nan)),
    "inf - inf": (lambda x: x - x, f32(inf), f32(nan)),
    "0.0 / 0.0": (lambda x: x / x, f32(0), f32(nan)),
    "-0.0 + 0.0": (lambda x: x + 0.0, f32(-0.0), f32(0)),
    "-1 * 0.0": (lambda x: x * 0.0, f32(-1), f32(-0.0)),
    "41.0 / 41": (lambda x: x / 41, f32(41), f32(1)),
    "(1 + 1e8) - 1e8": (lambda x: (x + 1e8) - 1e8, f32(1), f32(0)),
    "denormals": (lambda x: x * 0.5, f32(2**-140), f32(2**-141)),
    "integers wrap": (lambda x: x + 1 > x, i32(2**31 - 1), np.False_),
    "nan >= 1": (lambda x: (x >= 1) | (x < 1), f32(nan), np.False_),
    "relu": (jg.relu, f32(nan), f32(nan)),
    "clip": (lambda x: x.clip(0, 1), f32(nan), f32(nan)),
    "maximum": (lambda x: jg.maximum(1, x).minimum(2), f32(nan), f32(nan)),
    "logsumexp": (lambda x: jg.stack([x, x]).logsumexp(0), f32(-inf), f32(-inf)),
    "uint8 200 + 200": (lambda x: (x + x).astype(jg.int32), u8(200), i32(144)),
    "through float16": (lambda x: x.astype(jg.float16).astype(jg.float32), f32(2049), f32(2048)),
    "within bfloat16": (lambda x: (x.astype(jg.bfloat16) + 1 + 1).astype(jg.float32), f32(256), f32(256)),
    "-7 // 2": (lambda x: x // 2, i32(-7), i32(-4)),
    "-7 % 2": (lambda x: x % 2, i32(-7), i32(1)),
    "1 // 0": (lambda x: 1 // x, i32(0), i32(0)),
    "1 % 0": (lambda x: x % 0, i32(1), i32(0)),
    "INT_MIN // -1": (lambda x: INT_MIN // x, i32(-1), i32(INT_MIN)),
    "INT_MIN % -1": (lambda x: x % -1, i32(INT_MIN), i32(0)),
    "1e10 % 7": (lambda x: x % 7, f32(1e10), f32(4)),
    "1 << 32": (lambda x: 1 << x, i32(32), i32(0)),
    "-8 >> 40": (lambda x: x >> 40, i32(-8), i32(-1)),
    "300.7 to uint8": (lambda x: x.astype(jg.uint8), f32(300.7), u8(44)),
    "scalars do not widen": (lambda x: x * 0.5, np.float16(3), np.float16(1.5)),
    "an integer and a float": (lambda x: x * 0.5, np.int64(3), f32(1.5)),
    "uint8 and int8": (lambda x: x + x.astype(jg.int8), u8(200), np.int16(144)),
}


@eager_and_jit
@pytest.mark.parametrize("name", EXAMPLES)
def test_examples(name, transform):
    function, operand, wanted = EXAMPLES[name]
    both = transform(lambda x: (function(x), function(jg.full(19, operand.item(), dtype=operand.dtype))))
    for found in map(Tensor.numpy, both(Tensor(np.full(19, operand)))):
        assert_array_equal(found, np.full(19, wanted), strict=True)
        assert np.isnan(wanted) or (np.signbit(found) == np.signbit(wanted)).all()


@eager_and_jit
@pytest.mark.parametrize("length", [3, 70_001])
def test_nan_passes_through_reductions(length, transform):
    @transform
    def extremes(x):
        pooled = [pool(x[None], length)[0, 0] for pool in (F.max_pool1d, F.avg_pool1d)]
        return jg.stack([x.max(), x.min(), *pooled]), jg.stack([x.argmax(), x.argmin()])

    x = values(length)
    x[[length // 2, -1]] = nan
    found, places = extremes(Tensor(x))
    assert np.isnan(found.numpy()).all() and places.tolist() == [length // 2] * 2


@eager_and_jit
def test_sort_puts_nan_last(transform):
    assert_array_equal(transform(jg.sort)(Tensor([nan, inf, -nan, 1.0])).numpy(), [1, inf, nan, nan])


@eager_and_jit
@pytest.mark.parametrize(("shape", "axis"), [((1_000_003,), 0), ((1_000_003, 3), 0), ((2, 200_003, 17), 1)])
def test_the_error_of_a_sum_does_not_grow(shape, axis, transform):
    total = transform(lambda x: x.sum(axis))(Tensor(np.full(shape, 0.1, f32)))
    assert_allclose(total.numpy(), 0.1 * shape[axis], rtol=1e-6)


@eager_and_jit
@pytest.mark.parametrize("dtype", [jg.float16, jg.bfloat16])
def test_16_bit_floats_accumulate_in_float32(dtype, transform):
    sums = transform(lambda x: jg.stack([x.sum(), x @ x, x.cumulative_sum()[-1], (x * 64).mean() * 64]))
    assert sums(Tensor(np.ones(4096), dtype)).tolist() == [4096] * 4


@eager_and_jit
def test_variance_far_from_zero(transform):
    x = values(10_000) + f32(1e4)
    assert_allclose(transform(jg.var)(Tensor(x)).item(), x.astype(float).var(), rtol=1e-5)


@eager_and_jit
@pytest.mark.parametrize(("name", "x"), [("cos", 1e8), ("tanh", 1e-8), ("asinh", -1e4), ("log", 1e-40), ("exp", -100)])
def test_maths_functions_far_from_one(name, x, transform):
    found = transform(getattr(jg, name))(Tensor(f32(x))).numpy()
    np.testing.assert_array_max_ulp(found, f32(getattr(np, name)(float(f32(x)))), 4)


@eager_and_jit
def test_the_dtypes_of_data(transform):
    made = transform(lambda array: (Tensor([1.5]), Tensor([2**40]), Tensor([True]), array + 1))(np.zeros(1))
    assert [each.dtype for each in made] == [jg.float32, jg.int64, jg.bool, jg.float64]
    assert made[1].item() == 2**40


@eager_and_jit
def test_products_keep_every_bit_of_float32(transform):
    x = values(64, 64)
    assert_array_equal(transform(jg.matmul)(Tensor(x), Tensor(np.eye(64, dtype=f32))).numpy(), x)


@eager_and_jit
def test_the_same_bits_each_time(transform):
    x, places = Tensor(values(300_000)), Tensor(np.random.default_rng(0).integers(0, 5, 300_000))
    run = transform(lambda x: jg.concat([jg.zeros(5).scatter_add(places, x, 0), x.sum()[None], (x @ x)[None]]))
    assert len({run(x).numpy().tobytes() for _ in range(10)}) == 1
