"""Candidates as machine code on scratch buffers: their data is safe, right ones pass, and wrong ones are refused."""

import random
from dataclasses import replace

import numpy as np
import pytest

from jitgrad import ops
from jitgrad.cpu.heuristics.moves import moves_from
from jitgrad.engine.pipeline import build_tiles
from jitgrad.engine.search import Runner
from jitgrad.engine.search.data import index_data, length_of, seeded, sizes_for
from jitgrad.engine.search.trials import Bench
from jitgrad.errors import CompilerError
from jitgrad.ir import Ops, dtypes
from jitgrad.ir.affine import index_of, node_of, size
from jitgrad.ir.interpreter import run_kernel
from jitgrad.ir.uop import sink
from jitgrad.schedule.analysis.axes import Axes
from jitgrad.schedule.ranges import nodes_of
from jitgrad.schedule.space import Space
from tests.engine.running import VERIFY, param
from tests.engine.search.rigs import rig_of, task_of
from tests.schedule.kernels import kernels_of

N = size("n")


def places(*shape, dtype=dtypes.int64):
    return param(1, shape, dtype)


def softmax(x):
    return ops.divide(
        y := ops.exp(ops.subtract(x, ops.max(x, axis=1, keepdims=True))), ops.sum(y, axis=1, keepdims=True)
    )


GATHERS = {
    "rows": lambda: kernels_of(lambda x, at: ops.take(x, at, axis=0), (50, 9), places(40)),
    "columns": lambda: kernels_of(lambda x, at: ops.take(x, at, axis=1), (50, 9), places(40, dtype=dtypes.uint8)),
    "shifted": lambda: kernels_of(lambda x, at: ops.take(x, ops.add(at, 45), axis=0), (50, 9), places(40)),
    "by floats": lambda: kernels_of(lambda x, at: ops.take(x, ops.astype(at, dtypes.int64), axis=0), (50, 9), (40,)),
    "scatter": lambda: kernels_of(lambda x, at, v: ops.scatter_add(x, at, v, 0), (7, 33), places(20, 33), (20, 33)),
    "sized": lambda: kernels_of(lambda x, at: ops.take(x, at, axis=0), (N, 9), places(40)),
}
OTHERS = {
    "matmul": lambda: kernels_of(ops.matmul, (45, 600), (600, 70)),
    "sized matmul": lambda: kernels_of(ops.matmul, (N, 20), (20, 33)),
    "convolution": lambda: kernels_of(lambda x, w: ops.conv2d(x, w, None, 2, 1), (2, 5, 17, 19), (24, 5, 3, 3)),
    "softmax": lambda: kernels_of(softmax, (33, 130)),
    "logarithm": lambda: kernels_of(lambda x: ops.sum(ops.log(x), axis=0), (70, 40)),
    "in place": lambda: kernels_of(
        lambda x, y: ops.add(x, ops.matrix_transpose(y)), (40, 50), (50, 40), updates=[(0, 0)]
    ),
    "halves": lambda: kernels_of(lambda x: ops.sum(ops.exp(x), axis=1), param(0, (20, 90), dtypes.bfloat16)),
    "argmax": lambda: kernels_of(lambda x: ops.argmax(x, axis=1), param(0, (20, 90), dtypes.int16)),
    "scan": lambda: kernels_of(lambda x: ops.cumulative_sum(x, axis=1), (20, 90)),
}


@pytest.mark.parametrize("name", GATHERS)
def test_indices_are_varied_and_in_range(name):
    kernel = GATHERS[name]()[-1]
    (indices,) = (data := index_data(kernel)).values()
    assert len(np.unique(indices)) > 1
    memory = {buffer: seeded(buffer, length_of(buffer)) for buffer in kernel.reads | kernel.writes} | data
    for sizes in sizes_for(kernel.body):
        run_kernel(kernel.body, memory, sizes)


def test_a_kernel_with_no_safe_data_is_left_alone():
    far = kernels_of(lambda x, at: ops.take(x, ops.add(at, 1000), axis=0), (50, 9), places(40))
    chased = kernels_of(
        lambda x, at: ops.take(x, at, axis=0), param(0, (50,), dtypes.int64), places(40), updates=[(0, 1)]
    )
    huge = kernels_of(ops.negative, (N, size("m"), size("k")))
    assert [index_data(kernels[-1]) for kernels in (far, chased, huge)] == [None] * 3


def test_sizes_stay_within_their_bounds():
    (kernel,) = kernels_of(ops.negative, (size("n", 5, 60),))
    assert [sizes["n"] for sizes in sizes_for(kernel.body)] == [60, 38, 20]


@pytest.mark.parametrize("name", [*GATHERS, *OTHERS])
def test_moves_give_the_defaults_answer(name):
    task, generator = task_of((GATHERS | OTHERS)[name]()[-1]), random.Random(name)
    space, bench, schedule = Space(task), Bench(task, index_data(task.kernel), rig_of()), task.default
    for _ in range(8):
        move, schedule = generator.choice([*moves_from(space, schedule).items()])
        assert bench.checked(schedule), move


def spoilt(kernels, change):
    """Whether the plain schedule passes, on a compiler that makes this change to its kernel's store."""
    task = task_of(kernels[-1])
    plain = Axes(task.kernel).plain()

    def build(kernel, target):
        body = sink([change(kernel.body.src[0])]) if kernel.schedule == plain else kernel.body
        return build_tiles(replace(kernel, body=body), target, VERIFY)

    return Bench(task, {}, rig_of(Runner(build))).checked(plain) is not None


def with_source(store, place, source):
    return store.replace(src=[source if number == place else each for number, each in enumerate(store.src)])


def test_wrong_answers_are_refused():
    def off(store):
        return with_source(store, 2, store.src[2] * 1.01)

    def skips_one(store):
        return with_source(store, 3, store.src[1].ne(7))

    assert spoilt(OTHERS["matmul"](), lambda store: store)
    assert not spoilt(OTHERS["matmul"](), off)
    assert not spoilt(OTHERS["softmax"](), off)
    assert not spoilt(OTHERS["logarithm"](), off)
    assert not spoilt(OTHERS["in place"](), skips_one)
    assert not spoilt(OTHERS["argmax"](), skips_one)


def test_a_store_past_the_end_is_refused():
    def strays(store):
        (axis,) = nodes_of(store, Ops.RANGE)
        return with_source(store, 1, node_of(index_of(axis) + 1))

    assert not spoilt(kernels_of(lambda x: ops.multiply(ops.greater(x, 5), 1.0), (100,)), strays)


def test_a_candidate_that_does_not_compile_is_refused_with_a_warning():
    def fails(store):
        raise CompilerError("out of order")

    with pytest.warns(RuntimeWarning, match="searches on: out of order"):
        assert not spoilt(OTHERS["softmax"](), fails)
