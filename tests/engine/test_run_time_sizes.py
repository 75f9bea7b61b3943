"""One compiled function serves every value of a run-time extent."""

import itertools
from functools import partial

import numpy as np
import pytest

from jitgrad import ops
from jitgrad.engine import Compiled, link, statistics
from jitgrad.ir.affine import evaluate, size
from jitgrad.ir.payloads import Function
from jitgrad.schedule.plan import Group
from tests.engine.running import TARGETS, assert_close, call, expected, job_for, param, randn

N = size("n", 1)


def softmax(x):
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def compiled_once(build, shapes, target=None):
    params = tuple(param(number, shape) for number, shape in enumerate(shapes))
    return Compiled(job_for(Function(params, (build(*params),)), target))


def arrays_for(shapes, n):
    return [randn(*(n if e is N else e for e in shape), seed=seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("build", "reference", "shapes"),
    [
        (ops.softmax, softmax, [(5, N)]),
        (ops.softmax, softmax, [(N, N)]),
        (ops.matmul, np.matmul, [(N, 40), (40, 70)]),
        (ops.matmul, np.matmul, [(13, N), (N, 70)]),
        (ops.matmul, np.matmul, [(13, 40), (40, N)]),
        (ops.matmul, np.matmul, [(N, N), (N, N)]),
    ],
)
def test_every_length_from_1_to_300(build, reference, shapes, target):
    compiled = compiled_once(build, shapes, TARGETS[target])
    before = statistics.kernels_compiled
    for n in range(1, 301):
        arrays = arrays_for(shapes, n)
        wanted = reference(*(array.astype(np.float64) for array in arrays)).astype(np.float32)
        assert_close(call(compiled, arrays, {"n": n}), [wanted])
    assert statistics.kernels_compiled == before


@pytest.mark.parametrize(
    ("build", "shapes"),
    [
        (lambda x: ops.sum(x), [(N, 7)]),
        (lambda x: ops.var(x, axis=0), [(N, 50)]),
        (lambda x: ops.argmax(x, axis=1), [(3, N)]),
        (lambda x: ops.cumulative_sum(x, axis=1), [(3, N)]),
        (lambda x: ops.reshape(ops.matrix_transpose(x), (-1,)), [(N, 20)]),
        (lambda x: ops.concat([x, ops.flip(x)], axis=1), [(4, N)]),
        (lambda x, w: ops.conv1d(x, w, padding=1), [(2, 8, N), (20, 8, 3)]),
        (lambda x, w: ops.conv1d(x, w, padding=2, groups=3), [(2, 3, N), (3, 1, 5)]),
        (lambda x, w: ops.gelu(ops.linear(ops.layer_norm(x, (24,)), w)), [(2, N, 24), (50, 24)]),
        (lambda a, b: ops.matmul(ops.matrix_transpose(a), b), [(N, 30), (N, 20)]),
        (lambda q: ops.scaled_dot_product_attention(q, q, q, is_causal=True), [(2, N, 16)]),
    ],
)
def test_other_operations(build, shapes):
    compiled = compiled_once(build, shapes)
    for n in (1, 2, 15, 16, 17, 63, 65, 513, 1100):
        arrays = arrays_for(shapes, n)
        assert_close(call(compiled, arrays, {"n": n}), expected(compiled.job.function, arrays, {"n": n}))


@pytest.mark.parametrize(("build", "shapes"), [(ops.sum, [(4, "n")]), (ops.matmul, [(20, "n"), ("n", 40)])])
def test_a_sum_of_nothing_is_zero(build, shapes):
    maybe = size("n")
    compiled = compiled_once(build, [tuple(maybe if e == "n" else e for e in shape) for shape in shapes])
    arrays = [np.zeros([0 if e == "n" else e for e in shape], np.float32) for shape in shapes]
    assert not call(compiled, arrays, {"n": 0})[0].any()


@pytest.mark.cpu_only
@pytest.mark.parametrize(("heads", "is_causal"), [(4, False), (4, True), (1, False)])
def test_a_few_queries_go_one_by_one(heads, is_causal):
    keys = size("keys", 1)
    build = partial(ops.scaled_dot_product_attention, is_causal=is_causal, enable_gqa=True)
    compiled = compiled_once(build, [(4, N, 32), (heads, keys, 32), (heads, keys, 32)])
    groups = [step for step in compiled.plan.steps if isinstance(step, Group)]
    running = {n: [evaluate(each.blocks, {"n": n}) > 0 for each in groups] for n in (1, 4, 5, 70)}
    assert running[1] == running[4] == [True, False] and running[5] == running[70] == [False, True]
    for n, length in itertools.product(running, (1, 37, 300)):
        sizes = {"n": n, "keys": length}
        arrays = arrays_for([(4, n, 32), (heads, length, 32), (heads, length, 32)], n)
        assert_close(call(compiled, arrays, sizes), expected(compiled.job.function, arrays, sizes))


def test_new_sizes_share_one_layout(monkeypatch):
    compiled = compiled_once(lambda x: ops.matmul(ops.softmax(ops.matmul(x, x), axis=0), x), [(N, N)])
    compiled.bind({"n": 1})
    monkeypatch.delattr(link, "Arena")
    for n in (200, 3, 40):
        arrays = arrays_for([(N, N)], n)
        assert_close(call(compiled, arrays, {"n": n}), expected(compiled.job.function, arrays, {"n": n}))


def test_a_size_outside_its_bounds_is_refused():
    with pytest.raises(ValueError, match="size n must be from 1"):
        compiled_once(ops.softmax, [(5, N)]).bind({"n": 0})
