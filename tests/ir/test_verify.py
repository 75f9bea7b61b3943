import re
from dataclasses import replace

import pytest

from jitgrad.errors import CompilerError
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import index_of, node_of, size
from jitgrad.ir.payloads import Function, Reduction, Span, WhileLoop, Window
from jitgrad.ir.tiles import TileKernel
from jitgrad.ir.uop import Origin, sink
from jitgrad.ir.verify import verify_graph, verify_kernel, verify_tiles
from tests.ir import builders
from tests.ir.builders import axis, block, fold, iota, load, loop, memory, on, param, reduced, result, store, variable

x, count = param(0, 3, 4), param(0, dtype=dtypes.int64)
data, one = memory(0, 4), UOp.const(dtypes.float32, 1)
i, j = axis(0, 4), axis(1, 4)
task, step, total = variable("task"), variable("step"), variable("total", dtype=one.dtype)


def counting(condition, following):
    functions = Function((count,), (condition,)), Function((count,), (following,))
    return UOp(Ops.WHILE, dtypes.void, (node_of(0),), WhileLoop(*functions))


def test_sound_programs_pass():
    n = size("n")
    rows = on(param(1, n, 4), Ops.PAD, (Span(1, 1, n + 2), Span(0, 1, 4)))
    verify_graph([(x > 1).where(x, 0), on(rows, Ops.RESHAPE, (n * 4 + 8,)), result(counting(count < 3, count + 1))])
    verify_kernel(builders.matmul_kernel(2, n, 3)[0])
    verify_tiles(builders.matmul_tiles(2, 3, 5)[0])


@pytest.mark.parametrize(
    ("node", "problem"),
    [
        (load(data, 0), "does not belong"),
        (on(x, Ops.ADD), "takes 2 sources"),
        (on(x, Ops.NEG, 3), "payload"),
        (x + param(1, 3, 4, dtype=dtypes.float64), "mixes dtypes"),
        (x + param(1, 1, 4), "one shape"),
        ((x > 0) + (x > 1), "cannot have this dtype"),
        (count / count, "cannot have this dtype"),
        (x.where(x, x), "bool condition"),
        (x.bitcast(dtypes.int8), "size of elements"),
        (iota(2, 2), "shape (n, 1, ...)"),
        (param(0, -1), "bad extent"),
        (on(x, Ops.RESHAPE, (13,)), "changes the size"),
        (on(x, Ops.PERMUTE, (0, 0)), "each axis once"),
        (on(x, Ops.EXPAND, (3, 8)), "other than 1"),
        (on(x, Ops.EXPAND, (3, 4, 2)), "changes the rank"),
        (on(x, Ops.SHRINK, (Span(0, 1, 3), Span(0, 2, 3))), "outside the longer side"),
        (on(x, Ops.PAD, (Span(1, 1, 3), Span(0, 1, 4))), "outside the longer side"),
        (on(x, Ops.FLIP, (2,)), "bad axes"),
        (on(x, Ops.WINDOW, Window(1, 0, 1, 1, 3)), "outside the axis"),
        (reduced(x, Ops.SUB, 0), "cannot reduce with SUB"),
        (reduced(x, Ops.ADD, 1, 0), "unsorted"),
        (reduced(x, Ops.ARGMAX, 0, 1), "along one axis"),
        (on(x, Ops.CUMULATIVE, Reduction(Ops.ADD, (0, 1))), "along one axis"),
        (on(x, Ops.CONCAT, 0, param(1, 3, 5)), "unlike shapes"),
        (on(x, Ops.GATHER, None, iota(2)), "one index for each axis"),
        (on(x, Ops.SCATTER, None, one, one, one), "int64 indices"),
        (on(x, Ops.CHECK, "message", x > 0), "one element"),
        (counting(count < 3, count < 3), "its state"),
        (counting(param(7) < 3, count), "more than its parameters"),
        (counting(count < 3, count / 2), "cannot have this dtype"),
        (on(counting(count < 3, count), Ops.RESULT, 0), "cannot have this dtype"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_graphs(node, problem):
    with pytest.raises(CompilerError, match=f"invalid graph: .*{re.escape(problem)}"):
        verify_graph([node])


def test_the_error_describes_the_node_and_its_line():
    node = param(8, 2) * param(9, 3)
    node.origin = Origin("model.py", 7)
    with pytest.raises(CompilerError, match=re.escape("MUL(float32[2], float32[3]) -> float32[2] from model.py:7")):
        verify_graph([node])


@pytest.mark.parametrize(
    ("statement", "problem"),
    [
        (store(data, 0, param(0)), "does not belong"),
        (store(data, i, load(data, j), i), "binds range 1"),
        (store(data, i, one, i, i), "distinct ranges"),
        (store(data, i, one, axis(1, i), i), "after one whose extent uses it"),
        (store(data, i, one, i, ordered=2), "orders more"),
        (store(data, 0, node_of(1)), "mixes dtypes"),
        (store(data, 0, data), "as a value"),
        (store(data, 0, fold(Ops.AND, one, i)), "this dtype with AND"),
        (store(memory(0, 1, space="scratch"), 0, one), "not global"),
        (load(data, 0), "SINK of STOREs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_kernels(statement, problem):
    with pytest.raises(CompilerError, match=f"invalid kernel: .*{problem}"):
        verify_kernel(sink([statement]))


@pytest.mark.parametrize(
    ("statement", "problem"),
    [
        (store(data, 0, one.unary(Ops.EXP)), "does not belong"),
        (store(data, i, one, i), "does not belong"),
        (store(data, index_of(step), one), "binds variable step"),
        (loop(step, index_of(step)), "binds variable step"),
        (store(data, index_of(iota(4)), load(data, index_of(iota(3)))), "do not broadcast"),
        (iota(size("n")), "run-time shape"),
        (loop(step, 2, carry=[(one, total, load(data, index_of(iota(4))))]), "carried value's type"),
        (loop(total, 2), "lone int64s"),
        (load(on(data, Ops.AFTER, None, one), 0), "statements or variables"),
        (load(memory(1, 4), 0), "among the arguments"),
        (loop(step, size("n")), "among the arguments"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_tile_programs(statement, problem):
    with pytest.raises(CompilerError, match=f"invalid tile program: .*{problem}"):
        verify_tiles(TileKernel("test", (data,), task, 1, block(statement)))


def test_a_tile_body_is_a_statement():
    with pytest.raises(CompilerError, match="not a statement"):
        verify_tiles(replace(builders.matmul_tiles(2, 3, 5)[0], body=one))
