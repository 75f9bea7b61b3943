"""Every arithmetic operation and cast, for every dtype, as machine code against NumPy."""

import itertools

import numpy as np
import pytest

from jitgrad.engine.devices import target_named
from jitgrad.errors import CompilerError
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.interpreter.numbers import fused_multiply_add
from jitgrad.ir.opcodes import ARITHMETIC
from jitgrad.llvm.arithmetic import emit_elementwise
from jitgrad.llvm.loader import assembly
from jitgrad.llvm.text import Code
from tests.llvm.elementwise import (
    HOST,
    TARGETS,
    all_pairs,
    assert_identical,
    compile_loop,
    edge_values,
    loop_text,
    parameter,
    random_bits,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NATIVE = [dtype for dtype in dtypes.ALL if dtype not in dtypes.HALVES]
MACHINES = {name: target for name, target in TARGETS.items() if name != "portable"}

# For each operation: the kinds of dtype that it takes, how many operands, and NumPy's answer.
OPERATIONS = {
    Ops.NEG: ("iuf", 1, np.negative),
    Ops.NOT: ("biu", 1, np.invert),
    Ops.ABS: ("biuf", 1, np.abs),
    Ops.SQRT: ("f", 1, np.sqrt),
    Ops.FLOOR: ("f", 1, np.floor),
    Ops.CEIL: ("f", 1, np.ceil),
    Ops.TRUNC: ("f", 1, np.trunc),
    Ops.ROUND: ("f", 1, np.rint),
    Ops.ADD: ("iuf", 2, np.add),
    Ops.SUB: ("iuf", 2, np.subtract),
    Ops.MUL: ("iuf", 2, np.multiply),
    Ops.DIV: ("f", 2, np.divide),
    Ops.FLOORDIV: ("iu", 2, np.floor_divide),
    Ops.MOD: ("iu", 2, np.remainder),
    Ops.MAX: ("biuf", 2, np.maximum),
    Ops.MIN: ("biuf", 2, np.minimum),
    Ops.AND: ("biu", 2, np.bitwise_and),
    Ops.OR: ("biu", 2, np.bitwise_or),
    Ops.XOR: ("biu", 2, np.bitwise_xor),
    Ops.SHL: ("iu", 2, np.left_shift),
    Ops.SHR: ("iu", 2, np.right_shift),
    Ops.COPYSIGN: ("f", 2, np.copysign),
    Ops.LT: ("biuf", 2, np.less),
    Ops.LE: ("biuf", 2, np.less_equal),
    Ops.EQ: ("biuf", 2, np.equal),
    Ops.NE: ("biuf", 2, np.not_equal),
    Ops.FMA: ("iuf", 3, lambda a, b, c: fused_multiply_add(a, b, c).astype(a.dtype)),
}


def values_of(dtype, count=30):
    if dtype is dtypes.bool:
        return edge_values(dtype)
    anything = random_bits(dtype.storage, count)
    return np.concatenate(
        [edge_values(dtype), anything, anything >> (dtype.bits // 2) if dtype.is_integer else []], dtype=dtype.storage
    )


def operations_on(dtype):
    """Each node that `dtype` allows, on parameters 0, 1 and 2, with its function of three arrays."""
    operands = [parameter(number, dtype) for number in range(3)]
    cases = {
        operands[0].apply(op, *operands[:count]): lambda *arrays, count=count, answer=answer: answer(*arrays[:count])
        for op, (kinds, count, answer) in OPERATIONS.items()
        if dtype.storage.kind in kinds
    }
    return cases | {(operands[0] < operands[1]).where(operands[2], operands[0]): lambda a, b, c: np.where(a < b, c, a)}


def check(cases, arrays, lanes, target=HOST):
    for (node, answer), got in zip(cases.items(), compile_loop(list(cases), lanes, target)(*arrays), strict=True):
        wanted = answer(*arrays)
        if node.op in (Ops.MAX, Ops.MIN) and node.dtype.is_float:  # of two zeros, either
            got, wanted = got + 0, wanted + 0
        assert_identical(got, wanted, repr(node), arrays)


def test_every_operation_is_covered():
    assert set(OPERATIONS) | {Ops.CAST, Ops.BITCAST, Ops.WHERE, Ops.PAIR_DOT} == ARITHMETIC


@pytest.mark.parametrize("target", MACHINES.values(), ids=MACHINES)
@pytest.mark.parametrize("lanes", [1, 4, 32])
@pytest.mark.parametrize("dtype", NATIVE, ids=str)
def test_operations(dtype, lanes, target):
    a, b = all_pairs(values_of(dtype))
    check(operations_on(dtype), [a, b, np.random.default_rng(0).permutation(a)], lanes, target)


@pytest.mark.parametrize("lanes", [1, 8])
@pytest.mark.parametrize("dtype", [dtype for dtype in NATIVE if dtype is not dtypes.bool], ids=str)
def test_constant_operands(dtype, lanes):
    x, cases = parameter(0, dtype), {}
    ops = (Ops.MAX, Ops.MIN) if dtype.is_float else (Ops.FLOORDIV, Ops.MOD, Ops.SHL, Ops.SHR)
    constants = (0, -2.5, np.inf, np.nan) if dtype.is_float else (0, 1, -1, 7, -7, 8, dtype.bits, dtype.lowest)
    for op, value in itertools.product(ops, map(dtype.convert, constants)):
        answer, scalar = OPERATIONS[op][2], dtype.storage.type(value)
        cases[x.apply(op, x, value)] = lambda a, answer=answer, scalar=scalar: answer(a, scalar)
        if dtype.is_float or value == 7:
            cases[x.apply(op, value, x)] = lambda a, answer=answer, scalar=scalar: answer(scalar, a)
    check(cases, [values_of(dtype, 300)], lanes)


@pytest.mark.parametrize("lanes", [1, 8])
@pytest.mark.parametrize("dtype", [dtypes.int32, dtypes.int64, dtypes.uint64], ids=str)
def test_operands_with_known_bounds(dtype, lanes):
    x, y, cases = parameter(0, dtype), parameter(1, dtype), {}
    intervals = [(0, 31), (1, 2**31 - 1), (-(2**31) + 1, 1000), (-(2**31), 0), (1, 2**40)]
    intervals = [(low, high) for low, high in intervals if dtype.lowest <= low and high <= dtype.highest]
    for left, right, op in itertools.product(intervals, intervals, (Ops.FLOORDIV, Ops.MOD, Ops.SHR)):
        node = x.apply(op, x.maximum(left[0]).minimum(left[1]), y.maximum(right[0]).minimum(right[1]))
        cases[node] = lambda a, b, op=op, left=left, right=right: OPERATIONS[op][2](a.clip(*left), b.clip(*right))
    for low, high in intervals:
        node = x.maximum(low).minimum(high).cast(dtypes.float32)
        cases[node] = lambda a, b, low=low, high=high: a.clip(low, high).astype(np.float32)
    check(cases, all_pairs(values_of(dtype)), lanes)


@pytest.mark.parametrize("target", MACHINES.values(), ids=MACHINES)
@pytest.mark.parametrize("lanes", [1, 16])
@pytest.mark.parametrize("source", NATIVE, ids=str)
def test_casts(source, lanes, target):
    x, values = parameter(0, source), values_of(source, 2000)
    casts = [UOp(Ops.CAST, dtype, (x,)) for dtype in NATIVE]
    for dtype, got in zip(NATIVE, compile_loop(casts, lanes, target)(values), strict=True):
        if source.is_float and dtype.is_integer:
            low, high = min(dtype.lowest, -(2**31)), max(dtype.highest, 2**31 - 1)
            defined = np.array([np.isfinite(value) and low <= int(value) <= high for value in values])
            wanted = np.array([dtype.convert(int(value)) for value in values[defined]], dtype.storage)
            assert_identical(got[defined], wanted, f"to {dtype}", [values[defined]])
        else:
            assert_identical(got, values.astype(dtype.storage), f"to {dtype}", [values])


@pytest.mark.parametrize("source", dtypes.ALL, ids=str)
def test_bitcasts(source):
    values = edge_values(source) if source is dtypes.bool else random_bits(source.storage, 100)
    alike = [dtype for dtype in dtypes.ALL if dtype.bits == source.bits]
    results = compile_loop([parameter(0, source).bitcast(dtype) for dtype in alike], 4)(values)
    for dtype, got in zip(alike, results, strict=True):
        assert got.tobytes() == (values != 0 if dtype is dtypes.bool else values).tobytes()


@pytest.mark.parametrize("name", ["avx2", "avx512", "neon"])
@pytest.mark.parametrize("lanes", [1, 4])
def test_no_library_calls(name, lanes):
    target = target_named(name)
    for dtype in (dtypes.uint64, dtypes.int16, dtypes.float32, dtypes.float64):
        outputs = [*operations_on(dtype), *(parameter(0, dtype).cast(other) for other in NATIVE)]
        assert not {"callq", "bl", "blr"} & set(assembly(loop_text(outputs, lanes, target)[0], target).split())


@pytest.mark.parametrize("name", ["avx2", "avx512"])
def test_maximum_against_a_constant_is_one_instruction(name):
    target = target_named(name)
    text = assembly(loop_text([parameter(0, dtypes.float32).maximum(0)], target.vector_bytes // 4, target)[0], target)
    assert text.count("vmaxps") == 1
    assert "vcmp" not in text


@pytest.mark.parametrize(
    "node",
    [
        parameter(0, dtypes.float32).unary(Ops.EXP),
        parameter(0, dtypes.float32) % 3,
        parameter(0, dtypes.float16) + 1,
        parameter(0, dtypes.float64).cast(dtypes.bfloat16),
    ],
    ids=lambda node: node.op.name,
)
def test_unexpanded_operations_are_refused(node):
    with pytest.raises(CompilerError, match="expand_maths must replace it"):
        emit_elementwise(Code(itertools.count()), node, ["%a", "%b"][: len(node.src)], 4, HOST)
