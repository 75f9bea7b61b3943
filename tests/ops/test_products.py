import math

import numpy as np
import pytest

from jitgrad import ops
from jitgrad.ir import Ops
from tests.ops.harness import assert_like_numpy, assert_same, lowered, normal, param, run


def operands(*shapes):
    return [np.asarray(normal(*shape, seed=number)) for number, shape in enumerate(shapes)]


@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 4), (4, 5)],
        [(4,), (4,)],
        [(4,), (2, 4, 5)],
        [(2, 3, 4), (4,)],
        [(2, 1, 3, 4), (5, 4, 2)],
        [(3, 1), (1, 2)],
        [(3, 0), (0, 2)],
        [(0, 3, 4), (1, 4, 2)],
    ],
)
def test_matmul(shapes):
    a, b = operands(*shapes)
    assert_like_numpy("matmul", a, b)
    assert_like_numpy("matmul", (a * 50).astype(np.int8), (b * 50).astype(np.int8))
    assert_like_numpy("matmul", a > 0, b > 0)


def test_halves_multiply_in_float32():
    assert_same(run(ops.matmul, np.float16([300, 300, 1]), np.float16([300, -300, 1])), np.float16(1))


def test_a_product_is_one_node_that_sums_a_product_of_expansions():
    a, b = param(3, 4), param(4, 5)
    assert ops.matmul(a, b).src == (a, b)
    (total,) = [node for node in lowered(ops.matmul(a, b))[0].toposort() if node.op is Ops.REDUCE]
    assert total.src[0].op is Ops.MUL
    assert [factor.op for factor in total.src[0].src] == [Ops.EXPAND, Ops.EXPAND]


def test_other_products():
    a, b = operands((2, 3, 4), (3, 4, 2))
    for axes in (0, 2, (0, -1), ([2, 0], [1, 2])):
        assert_like_numpy("tensordot", a, b, axes=axes)
    assert_like_numpy("vecdot", a, normal(1, 4))
    assert_like_numpy("vecdot", a, normal(3, 1), axis=-2)
    assert_like_numpy("outer", a, normal(3))


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,jk->ik", [(2, 3), (3, 4)]),
        ("kj, ji", [(2, 3), (3, 4)]),
        ("bA", [(2, 3)]),
        ("ii", [(3, 3)]),
        ("iji->ji", [(3, 2, 3)]),
        ("ij->", [(2, 3)]),
        (",i->i", [(), (3,)]),
        (",", [(), ()]),
        ("ij,k->k", [(2, 3), (4,)]),
        ("ij,ij->j", [(1, 3), (2, 3)]),
        ("ij,j->i", [(2, 1), (3,)]),
        ("...ij,...jk->...ik", [(2, 1, 2, 3), (4, 3, 2)]),
        ("i...,i...", [(2, 3, 1), (2, 4)]),
        ("i...i->...", [(2, 3, 2)]),
        ("bn,anm,bm->ba", [(2, 5), (3, 5, 4), (2, 4)]),
        ("ij,jk,kl,li", [(2, 3), (3, 4), (4, 5), (5, 2)]),
        ("iij,jkk,j->ki", [(2, 2, 3), (3, 4, 4), (3,)]),
    ],
)
def test_einsum(subscripts, shapes):
    assert_like_numpy("einsum", subscripts, *operands(*shapes))


def test_einsum_multiplies_by_the_vector_first():
    (result,) = lowered(ops.einsum("ij,jk,kl,l->i", *(param(50, 50, number=n) for n in range(3)), param(50)))
    assert max(math.prod(node.shape) for node in result.toposort()) == 50 * 50
