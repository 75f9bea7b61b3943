import numpy as np
import pytest

from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.interpreter import evaluate
from jitgrad.ir.payloads import Span
from tests.ir.builders import iota, on, param, random_values, reduced, special_values

EXACT = (dtypes.bool, *dtypes.INTEGERS)
ANY = [Ops[name] for name in ("MAX", "MIN", "AND", "OR", "XOR", "LT", "LE", "EQ", "NE")]
ARITHMETIC = [Ops[name] for name in ("ADD", "SUB", "MUL", "FLOORDIV", "MOD", "SHL", "SHR")]
LENGTH = 200


def random_node(rng, nodes):
    def pick(choices):
        return choices[rng.integers(len(choices))]

    a = pick(nodes)
    constant = UOp.const(a.dtype, pick([*special_values(a.dtype).tolist(), *range(-3, 70)]))
    b = pick([constant, pick(nodes).cast(a.dtype)])
    op = pick(ANY if a.dtype is dtypes.bool else ANY + ARITHMETIC * 2)
    whole = on(reduced(a, pick([Ops.MAX, Ops.MIN, Ops.ARGMAX, Ops.OR]), 0), Ops.EXPAND, a.shape)
    half = on(a, Ops.SHRINK, (Span(0, 1, LENGTH // 2),))
    others = [a.cast(pick(EXACT)), ~a, pick(nodes).cast(dtypes.bool).where(a, b), whole]
    others += [on(half, Ops.PAD, (Span(0, 2, LENGTH),)), on(half, Ops.CONCAT, 0, ~half)]
    others += [] if a.dtype is dtypes.bool else [-a, abs(a)]
    return pick([a.apply(op, a, b), a.apply(op, b, a), pick(others)])


@pytest.mark.parametrize("seed", range(8))
def test_bounds_hold_every_value(seed):
    rng = np.random.default_rng(seed)
    inputs = {param(0, LENGTH, dtype=dtype): random_values(rng, dtype, LENGTH) for dtype in EXACT}
    nodes = [*inputs, *((iota(LENGTH) - offset).cast(dtype) for dtype in EXACT for offset in (0, 100))]
    for _ in range(1200):
        nodes.append(random_node(rng, nodes))
    for node, values in zip(nodes, evaluate(nodes, inputs), strict=True):
        assert node.vmin <= values.min().item() <= values.max().item() <= node.vmax, node


def test_bounds_are_tight_where_nothing_wraps():
    position = iota(10)
    assert (position * 3 - 5).bounds == (-5, 22)
    assert (position // 4).bounds == (0, 2)
    assert (position < 10).bounds == (True, True)
    assert (position * 30).cast(dtypes.uint8).bounds == (0, 255)
    assert (param(0, dtype=dtypes.int32) % 7).bounds == (0, 6)


def test_floats_are_unbounded():
    assert (param(0) * 0).bounds == UOp.const(dtypes.float32, np.nan).bounds == (-np.inf, np.inf)
