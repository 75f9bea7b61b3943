"""Random index expressions, each built twice: in canonical form, and as NumPy arrays over every point."""

import itertools
import operator
import random

import numpy as np
import pytest

from jitgrad.ir import affine
from jitgrad.ir.affine import index_of, lower, node_of, size, upper
from jitgrad.ir.interpreter.elementwise import compute_elementwise
from tests.ir.builders import axis

n, m = size("n", 1, 5), size("m", 1, 3)
i, j = axis(0, 6), axis(1, 4)
k, triangle = axis(2, n), axis(3, j + 1)
LEAVES = (n, m, i, j, k, triangle)
_box = itertools.product(range(1, 6), range(1, 4), range(6), range(4), range(5), range(4))
COLUMNS = np.array([point for point in _box if point[4] < point[0] and point[5] <= point[3]]).T
ATOMS = {node_of(leaf): column for leaf, column in zip(LEAVES, COLUMNS, strict=True)}


def at_every_point(root):
    values = dict(ATOMS)
    for node in root.toposort(lambda node: node not in ATOMS):
        if node not in values:
            values[node] = compute_elementwise(node, [values[source] for source in node.src])
    return values[root]


def random_indices(seed, count):
    """Pairs of an index and its values. Later ones are made of earlier ones."""
    rng = random.Random(seed)
    pool = list(zip(LEAVES, COLUMNS, strict=True))
    ns, ms = COLUMNS[:2]
    divisors = [(d, d) for d in (1, 2, 2, 3, 4, 4, 6, 8, 12)]
    divisors += [(n, ns), (m, ms), (n * m, ns * ms), (n * 2, ns * 2), (n + 1, ns + 1), (n + m, ns + ms), (n * n, ns**2)]
    divisors += [(n * 2 - 1, ns * 2 - 1), (n * m + m, ns * ms + ms), ((n + 1) // 2, (ns + 1) // 2), (6 - n, 6 - ns)]
    for _ in range(count):
        (a, a_values), (b, b_values) = rng.choice(pool), rng.choice(rng.choice([pool, pool[:6]]))
        (d, d_values), c = rng.choice(divisors), rng.randint(-7, 7)
        build, b, b_values = rng.choice(
            [
                *((function, b, b_values) for function in (operator.add, operator.sub, "minimum", "maximum")),
                *((function, c, c) for function in (operator.add, operator.mul)),
                *((function, d, d_values) for function in (operator.floordiv, operator.mod) * 3),
                (operator.mul, d, d_values),
                (lambda a, pair: a * pair[0] + pair[1], (d, b), (d_values, b_values)),
                (lambda a, pair: a * pair[0] + pair[1] % pair[0], (d, b), (d_values, b_values)),
                (lambda a, pair: a // pair[0] * pair[0] * pair[1] + a % pair[0] * pair[1], (d, c), (d_values, c)),
            ]
        )
        symbolic, numeric = (getattr(each, build) if isinstance(build, str) else build for each in (affine, np))
        index, values = symbolic(a, b), numeric(a_values, b_values)
        yield index, values
        if not isinstance(index, int) and len(node_of(index).toposort()) < 25 and abs(values).max() < 10**5:
            pool.append((index, values))


@pytest.mark.parametrize("seed", range(12))
def test_canonical_forms_keep_their_values_and_bounds(seed):
    for index, values in random_indices(seed, 250):
        node = node_of(index)
        assert (at_every_point(node) == values).all(), index
        assert lower(index) <= values.min() <= values.max() <= upper(index), index
        assert node.vmin <= values.min() <= values.max() <= node.vmax, index
        assert (at_every_point(affine.nonnegative(index * 2 - 3)) == (values >= 2)).all(), index
        assert (at_every_point(affine.within(index, n)) == (values >= 0) & (values < COLUMNS[0])).all(), index
        assert index_of(node) == index


@pytest.mark.parametrize("seed", range(6))
def test_substitution(seed):
    rng = random.Random(seed)
    for index, values in random_indices(seed, 150):
        place = rng.randrange(len(values))
        point = {atom: int(column[place]) for atom, column in ATOMS.items()}
        assert affine.substitute(index, point) == values[place], index
        mirrored = affine.substitute(index, {node_of(i): 5 - i})
        assert affine.substitute(mirrored, point | {node_of(i): 5 - point[node_of(i)]}) == values[place], index


def test_reshapes_cancel():
    assert divmod_of(i * 4 + j, 4) == (i, j)
    assert divmod_of(i * n + k, n) == (i, k)
    assert divmod_of((j * 6 + i) * n + k, n * 6) == (j, i * n + k)
    assert i // 4 * 4 + i % 4 == i
    assert (i * 4 + j) // 2 // 3 == (i * 2 + j // 2) // 3


def divmod_of(index, divisor):
    return index // divisor, index % divisor


def test_conditions_that_bounds_decide():
    assert affine.within(k, n) is affine.TRUE
    assert affine.nonnegative(k - n) is affine.FALSE
    assert affine.minimum(k, n) == k
    assert affine.tested_index(affine.nonnegative(i * 2 - 3)) == i - 2


def test_extents_evaluate():
    assert affine.evaluate(affine.ceil_div(n * m, 4) + affine.minimum(n, 2), {"n": 5, "m": 3}) == 6


@pytest.mark.parametrize("rows", [4, n], ids=["constant", "run-time"])
def test_a_long_chain_of_transposing_reshapes_ends(rows):
    index, count = i * rows + j % rows, at_every_point(node_of(rows))
    values = at_every_point(node_of(index))
    for _ in range(400):
        index, values = index % 6 * rows + index // 6, values % 6 * count + values // 6
    assert (at_every_point(node_of(index)) == values).all()
