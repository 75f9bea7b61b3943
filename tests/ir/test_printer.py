from textwrap import dedent

from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import node_of, size
from jitgrad.ir.payloads import Function, Span, WhileLoop
from jitgrad.ir.printer import format_graph, format_kernel, format_tiles
from jitgrad.ir.uop import Origin, sink
from tests.ir.builders import axis, fold, load, matmul_tiles, memory, on, param, reduced, result, store


def lines(text):
    return dedent(text).strip()


def test_graph():
    scaled = param(0, size("n"), 5) * 0.1
    scaled.origin = Origin("/somewhere/model.py", 12)
    total = reduced(on(scaled, Ops.SHRINK, (Span(0, 1, size("n")), Span(1, 2, 2))), Ops.ADD, 1)
    assert format_graph([total, scaled]) == lines(f"""
        v0: float32[n, 5] = param(0)
        {"v1: float32[n, 5] = mul(v0, 0.1)":<80}  # model.py:12
        v2: float32[n, 2] = shrink(v1, [0::1, 1::2])
        v3: float32[n, 1] = reduce(v2, add, axes=(1,))
        return v3, v1""")


def test_a_loop_shows_its_functions():
    count = param(41, dtype=dtypes.int64)
    functions = WhileLoop(Function((count,), (count < 3,)), Function((count,), (count + 1,)))
    text = format_graph([result(UOp(Ops.WHILE, dtypes.void, (node_of(0),), functions))])
    assert "    body:\n        v0: int64 = param(41)\n        v1: int64 = add(v0, 1)\n        return v1\n" in text


def test_kernel_names_shared_values_in_the_outermost_loop():
    source, target, row, column = memory(0, 12), memory(1, 12), axis(0, 3), axis(7, 4)
    top = fold(Ops.MAX, load(source, row * 4 + column), column)
    shifted = -(load(source, 11 - column) - top)
    body = store(target, column, shifted * (shifted + 1), row, column, accumulate=True, ordered=1)
    assert format_kernel(sink([body])) == lines("""
        m0: float32[12]
        m1: float32[12]
        for r0 in range(3):  # in order
            v0: float32 = fold(max):
                for r7 in range(4):
                    yield m0[r0*4 + r7]
            for r7 in range(4):
                v1: float32 = -(m0[11 - r7] - v0)
                m1[r7] += v1 * (v1 + 1.0)""")


def test_tiles():
    text = format_tiles(matmul_tiles(2, 3, 6)[0])
    assert text.startswith("kernel matmul(m0, m1, m2):\n    m0: float32[6]\n")
    assert "    for task in parallel(2):\n        for tile in range(2):\n            for copy in range(3):\n" in text
    assert "total: float32[4] = expand(0.0, (4,))\n" in text
    assert text.endswith(" if v0] = total")


def test_long_chains_print_in_short_lines():
    value = load(data := memory(0, 1), 0)
    for _ in range(5000):
        value = value + 1
    assert max(map(len, format_kernel(sink([store(data, 0, value)])).splitlines())) < 120
