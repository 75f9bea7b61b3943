"""Creation, manipulation and padding."""

import numpy as np
import pytest

from jitgrad import ops
from jitgrad.ir import dtypes
from tests.ops.harness import assert_like_numpy, assert_same, normal, param, run

X, ROW, EMPTY, LONE = normal(2, 3, 4), normal(5), normal(0, 3), np.array(2.5)
F64 = {"dtype": np.float64}

CASES = [
    ("zeros", [(2, 0)], F64),
    ("ones", [3], {"dtype": np.uint8}),
    ("full", [(2, 3), 7], {}),
    ("full", [(2, 5), ROW], {}),
    ("full_like", [X, 1.5], {}),
    ("zeros_like", [X], {"dtype": np.bool_}),
    ("ones_like", [LONE], {}),
    *[("arange", limits, {}) for limits in ([5], [2, 11, 3], [5, -4, -2], [3, 1], [2**62, 2**62 + 3])],
    ("arange", [0.1, 1.0, 0.2], F64),
    *[("linspace", [-1, 2, n], {"endpoint": end, **F64}) for n in (0, 1, 7) for end in (False, True)],
    ("linspace", [-3, 3, 5], {"dtype": np.int32}),
    ("eye", [3], F64),
    ("eye", [3, 5], {"k": -1, **F64}),
    *[(name, [X], {"k": k}) for name in ("tril", "triu") for k in (-1, 0, 2)],
    *[("meshgrid", [ROW, normal(2), normal(3)], {"indexing": order}) for order in ("xy", "ij")],
    ("meshgrid", [ROW], {}),
    *[("reshape", [X, shape], {}) for shape in (-1, (4, -1), (1, 24, 1))],
    ("reshape", [EMPTY, (3, -1)], {}),
    ("reshape", [LONE, (1, 1)], {}),
    ("permute_dims", [X, (1, -1, 0)], {}),
    ("permute_dims", [X], {}),
    ("matrix_transpose", [X], {}),
    ("swapaxes", [X, 0, -1], {}),
    ("moveaxis", [X, 0, -1], {}),
    ("moveaxis", [X, (0, 2), (1, 0)], {}),
    ("broadcast_to", [normal(3, 1), (2, 3, 4)], {}),
    ("broadcast_to", [LONE, (0, 2)], {}),
    ("broadcast_arrays", [normal(3, 1), ROW, LONE], {}),
    *[("expand_dims", [X, axis], {}) for axis in (0, -1, (4, 0))],
    *[("squeeze", [normal(1, 3, 1), axis], {}) for axis in (None, -1, (0, 2))],
    *[("flip", [X, axis], {}) for axis in (None, 1, (-1, 0))],
    *[("roll", [X, *how], {}) for how in ([5], [-1, 1], [3, 1], [(1, 2), (0, 2)], [1, (1, 2)], [(1, 2), 2])],
    ("roll", [EMPTY, 2, 0], {}),
    ("concat", [[X, X[:, :1], X[:, :0]]], {"axis": -2}),
    ("concat", [(X, ROW, LONE)], {"axis": None}),
    ("concat", [[EMPTY, EMPTY]], {}),
    ("concat", [[np.int8([1]), np.uint8([200])]], {}),
    ("stack", [[X, -X]], {"axis": -1}),
    ("stack", [[LONE, LONE]], {}),
    ("unstack", [X], {"axis": 1}),
    *[("split", [X, cuts, -1], {}) for cuts in (2, [1, 3], [3, -3, 9], [])],
    *[("tile", [X, counts], {}) for counts in (2, (2, 1, 0), (2, 1, 3, 1), ())],
    *[("repeat", [X, *how], {}) for how in ([2], [3, 1], [0, 0], [[2, 0, 1], 1])],
    ("diff", [X], {"n": 2, "axis": 1}),
    ("diff", [X], {"prepend": 1.0, "append": X}),
    ("diff", [ROW > 0], {}),
    ("diff", [ROW], {"n": 7}),
    *[("pad", [X, width], {}) for width in (1, (1, 2), [(1, 2)], [(0, 1), (2, 0), (0, 0)], [(1,), (2,), (0,)])],
    *[("pad", [X, (1, 2)], {"constant_values": fill}) for fill in (3.5, (1, 2), [(1, 2), (3, 4), (5, 6)])],
    ("pad", [EMPTY, 1], {}),
    ("pad", [LONE, 1], {}),
]


@pytest.mark.parametrize(("name", "arguments", "keywords"), CASES)
def test_like_numpy(name, arguments, keywords):
    assert_like_numpy(name, *arguments, **keywords)


@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric", "wrap"])
def test_padding_of_any_width(mode):
    assert_like_numpy("pad", X, [(1, 0), (2, 1), (0, 3)], mode)
    for extent in (1, 2, 4):
        for width in [(0, 0), (0, 1), (3, 2), (4, 4), (11, 5)]:
            assert_like_numpy("pad", normal(extent), width, mode)


def test_python_floats_make_float32():
    made = [ops.zeros(1), ops.empty(1), ops.full(1, 0.5), ops.arange(0.5), ops.linspace(0, 1, 2), ops.eye(1)]
    assert {node.dtype for node in made} == {dtypes.float32}


def test_flatten():
    assert_same(run(ops.flatten, X, 1), X.reshape(2, 12))
    assert_same(run(ops.flatten, X, 0, -2), X.reshape(6, 4))
    assert_same(run(ops.flatten, LONE), LONE.reshape(1))


def test_movements_that_change_nothing_make_no_node():
    x = param(2, 3)
    unchanged = [ops.reshape(x, (2, -1)), ops.permute_dims(x, (0, 1)), ops.broadcast_to(x, (2, 3)), ops.pad(x, 0)]
    unchanged += [ops.getitem(x, (..., slice(9))), ops.concat([x]), ops.tile(x, 1), ops.roll(x, 3, 1), ops.squeeze(x)]
    assert set(unchanged) == {x}
