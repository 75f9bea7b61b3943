import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pytest

from jitgrad.errors import CompilerError
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import node_of, size
from jitgrad.ir.interpreter import evaluate
from jitgrad.ir.interpreter.elementwise import OF_NODE, OF_OPERANDS
from jitgrad.ir.opcodes import ELEMENTWISE
from jitgrad.ir.payloads import Composite, Function, Reduction, Span, WhileLoop, Window
from tests.ir.builders import assert_identical, iota, on, param, random_values, reduced, result

pytestmark = pytest.mark.filterwarnings("error")
grid = np.arange(12, dtype=np.float32).reshape(3, 4) + 1
x = param(0, 3, 4)


def run(build, dtype, *operands):
    params = [param(number, *np.shape(each), dtype=dtype) for number, each in enumerate(operands)]
    return evaluate([build(*params)], dict(zip(params, operands, strict=True)))[0]


def test_every_elementwise_operation_has_a_meaning():
    assert {*OF_NODE, *OF_OPERANDS} >= ELEMENTWISE


@pytest.mark.parametrize(
    ("build", "dtype", "operands", "expected"),
    [
        (lambda a, b: a // b, dtypes.int8, ([-7, 1, -128], [2, 0, -1]), [-4, 0, -128]),
        (lambda a, b: a % b, dtypes.int8, ([-7, 1, -128], [2, 0, -1]), [1, 0, 0]),
        (lambda a, b: a << b, dtypes.int32, ([1, 1, 1], [31, 32, -1]), [-(2**31), 0, 0]),
        (lambda a, b: a >> b, dtypes.int32, ([-8, -8, 8], [1, 32, -1]), [-4, -1, 0]),
        (lambda a, b: a**b, dtypes.int8, ([3, 2, -1, -1, 1, 0], [5, -1, -3, -2, -9, 0]), [-13, 0, -1, 1, 1, 1]),
        (lambda a: a**0.5, dtypes.float32, ([-np.inf, -0.0],), [np.inf, 0]),
        (lambda a: (a + a).cast(dtypes.int32), dtypes.uint8, (200,), 144),
        (lambda a: a.cast(dtypes.uint8), dtypes.float32, ([300.7, -1.5],), [44, 255]),
        (lambda a: a.cast(dtypes.uint64), dtypes.float64, ([2.0**63 * 1.5],), [3 << 62]),
        (lambda a: a.cast(dtypes.bool), dtypes.float32, ([np.nan, -0.0, 0.1],), [True, False, True]),
        (lambda a: a.cast(dtypes.float16), dtypes.int32, ([2049, 10**6],), [2048, np.inf]),
        (lambda a: a.cast(dtypes.bfloat16), dtypes.float64, ([1 + 2**-8 + 2**-40, 1 + 2**-8],), [1 + 2**-7, 1]),
        (lambda a: a + 1, dtypes.bfloat16, ([256.0, 2.0],), [256, 3]),
        (lambda a: a.bitcast(dtypes.uint16), dtypes.bfloat16, (1.0,), 0x3F80),
        (lambda a: a.bitcast(dtypes.bfloat16), dtypes.int16, (0x4000,), 2),
        (lambda a: a * 1, dtypes.bfloat16, (np.array([0x3F80], np.uint16),), [1]),
        (lambda a: a.maximum(1), dtypes.float32, ([np.nan, 3],), [np.nan, 3]),
        (lambda a: a.unary(Ops.LOG), dtypes.float32, ([0, -1, 1],), [-np.inf, np.nan, 0]),
        (lambda a: a.unary(Ops.ERF), dtypes.float32, (0.5,), np.float32(math.erf(0.5))),
    ],
)
def test_elementwise_corners(build, dtype, operands, expected):
    np.testing.assert_array_equal(run(build, dtype, *operands), expected)


def nearest(exact, dtype):
    """Rounds a Fraction that is not zero, with no float in between."""
    exponent = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    spacing = Fraction(2) ** (max(exponent, 1 - dtype.max_exponent) - dtype.fraction_bits)
    magnitude = round(abs(exact) / spacing) * spacing
    return (float(magnitude) if magnitude < 2 ** (dtype.max_exponent + 1) else math.inf) * (1 if exact > 0 else -1)


@pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=str)
def test_fma_rounds_once(dtype):
    rng = np.random.default_rng(0)
    a, b, c = (random_values(rng, dtype, 3000) for _ in range(3))
    c[:1000] = run(lambda a, b: -(a * b), dtype, a, b)[:1000]
    unit = 2.0**-dtype.fraction_bits  # just below a tie, by less than the next wider type can see
    a[-1], b[-1], c[-1] = 1 + unit, (1 - unit) * unit / 2, 1 + unit
    expected = []
    for p, q, r in zip(a.tolist(), b.tolist(), c.tolist(), strict=True):
        if not (math.isfinite(p) and math.isfinite(q) and p and q):
            expected.append(p * q + r)
        elif not math.isfinite(r):
            expected.append(r)
        else:
            exact = Fraction(p) * Fraction(q) + Fraction(r)
            expected.append(nearest(exact, dtype) if exact else 0.0)
    assert_identical(run(UOp.fma, dtype, a, b, c), np.array(expected, a.dtype))


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        (on(x, Ops.RESHAPE, (2, 6)), grid.reshape(2, 6)),
        (on(x, Ops.PERMUTE, (1, 0)), grid.T),
        (on(UOp.const(x.dtype, 2), Ops.EXPAND, (2, 0)), np.zeros((2, 0))),
        (on(x, Ops.SHRINK, (Span(1, 1, 2), Span(1, 2, 2))), grid[1:, 1::2]),
        (on(x, Ops.SHRINK, (Span(3, 1, 0), Span(0, 1, 4))), grid[3:]),
        (on(x, Ops.PAD, (Span(1, 2, 7), Span(0, 1, 5))), np.pad(np.insert(grid, [0, 1, 2, 3], 0, 0), ((0, 0), (0, 1)))),
        (on(x, Ops.FLIP, (1,)), grid[:, ::-1]),
        (on(x, Ops.WINDOW, Window(1, 0, 1, 1, 2)), [[1, 2], [6, 7], [11, 12]]),
        (
            on(on(iota(2, 1), Ops.EXPAND, (2, 2)) + 1, Ops.SPREAD, Window(0, 1, 2, 1, 4)),
            [[1, 0], [0, 1], [2, 0], [0, 2]],
        ),
        (reduced(x, Ops.ADD, 0), grid.sum(0, keepdims=True)),
        (reduced(x > 3, Ops.AND, 1), [[False], [True], [True]]),
        (reduced(x % 3, Ops.ARGMAX, 1), [[1], [0], [2]]),
        (reduced(on(x, Ops.SHRINK, (Span(0, 1, 0), Span(0, 1, 1))), Ops.MAX, 0), [[-np.inf]]),
        (on(x, Ops.CUMULATIVE, Reduction(Ops.MUL, (1,))), grid.cumprod(1)),
        (on(x, Ops.CONCAT, 1, -x), np.hstack([grid, -grid])),
        (on(x, Ops.GATHER, None, iota(3), node_of(2)), grid[:, 2]),
        (on(iota(3), Ops.SCATTER, None, iota(4) + 10, iota(4) // 2), [11, 13, 2]),
        (on(iota(3), Ops.SCATTER, Ops.ADD, iota(4) + 10, iota(4) // 2), [21, 26, 2]),
        (on(on(x, Ops.DETACH), Ops.LEAF, object()), grid),
    ],
    ids=lambda value: value.op.name if isinstance(value, UOp) else "",
)
def test_array_operations(node, expected):
    np.testing.assert_array_equal(evaluate([node], {x: grid})[0], np.array(expected, node.dtype.storage), strict=True)


def test_run_time_extents():
    n = size("n")
    rows = param(0, n, 4)
    flat, count = evaluate([on(rows, Ops.RESHAPE, (n * 4,)), node_of(n * 4 + 1)], {rows: grid}, {"n": 3})
    assert (flat.tolist(), count) == (grid.ravel().tolist(), 13)


def test_bad_inputs_are_named():
    with pytest.raises(ValueError, match="no array was given"):
        evaluate([-x])
    with pytest.raises(ValueError, match=r"shape \(3, 4\) was given .* \(4, 3\)"):
        evaluate([-x], {x: grid.T})
    with pytest.raises(ValueError, match="size 'n'"):
        evaluate([iota(size("n"))])


def test_a_failed_check_comes_before_the_gather_that_it_guards():
    picked = on(x, Ops.GATHER, None, iota(4), iota(4))
    with pytest.raises(IndexError, match="too far"):
        evaluate([on(picked, Ops.CHECK, "too far", reduced(iota(4) < 3, Ops.AND, 0))], {x: grid})
    with pytest.raises(CompilerError, match="GATHER"):
        evaluate([picked], {x: grid})


@dataclass(frozen=True)
class Increments(Composite):
    count: int

    def decompose(self, source):
        return on(source + 1, Ops.COMPOSITE, Increments(self.shape, self.count - 1)) if self.count else source


def test_composites_nest_deeply():
    assert_identical(evaluate([on(x, Ops.COMPOSITE, Increments(x.shape, 3000))], {x: grid})[0], grid + 3000)


def test_while_carries_state_and_reads_captured_values():
    params = count, total, step = param(0, dtype=dtypes.int64), param(1, 3, 4), param(2, 3, 4)
    body = WhileLoop(Function(params, (count < 5,)), Function(params, (count + 1, total + step)))
    loop = UOp(Ops.WHILE, dtypes.void, (node_of(2), x, -x), body)
    steps, left = evaluate([result(loop, 0), result(loop, 1)], {x: grid})
    assert (steps, left.tolist()) == (5, (-2 * grid).tolist())
