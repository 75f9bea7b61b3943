"""The expansions of maths functions, float remainders, integer powers and 16-bit floats, run as machine code."""

import math

import numpy as np
import pytest

from jitgrad.engine.devices import target_named
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.interpreter import evaluate
from jitgrad.ir.interpreter.numbers import from_storage
from jitgrad.ir.opcodes import MATHS
from jitgrad.ir.payloads import Param
from jitgrad.llvm.loader import assembly
from jitgrad.tile.maths import expand_maths
from tests.llvm.elementwise import (
    HOST,
    PORTABLE,
    TARGETS,
    all_pairs,
    assert_identical,
    compile_loop,
    edge_values,
    loop_text,
    parameter,
    random_bits,
)
from tests.tile.accuracy import REFERENCES, UNARY, compile_function, function_node, samples, spread, true_values, ulps

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NARROW_LONG_DOUBLE = pytest.mark.skipif(np.finfo(np.longdouble).nmant <= 52, reason="no wider type to compare with")
each_float = pytest.mark.parametrize(
    "dtype", [dtypes.float32, pytest.param(dtypes.float64, marks=NARROW_LONG_DOUBLE)], ids=str
)
each_half = pytest.mark.parametrize("half", dtypes.HALVES, ids=str)
each_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)


def assert_within_4_ulp(got, true, inputs):
    errors = ulps(got, true)
    worst = errors.argmax()
    assert errors[worst] <= 4, f"{[array[worst] for array in inputs]} gives {got[worst]!r}, not {true[worst]!r}"


def test_every_maths_operation_has_a_reference():
    assert set(REFERENCES) == MATHS


@each_float
@pytest.mark.parametrize("op", REFERENCES, ids=lambda op: op.name)
def test_within_4_ulp_everywhere(op, dtype):
    inputs = samples(op, dtype.storage, 500 if (op, dtype) == (Ops.ERF, dtypes.float64) else 5000)
    true = true_values(op, *inputs)
    for target in {expand_maths(function_node(op, dtype), each): each for each in TARGETS.values()}.values():
        assert_within_4_ulp(compile_function(op, dtype, target, lanes=4)(*inputs), true, inputs)


@each_float
@pytest.mark.parametrize("op", [Ops.SIN, Ops.COS, Ops.TAN], ids=lambda op: op.name)
def test_arguments_closest_to_multiples_of_half_pi(op, dtype):
    hardest = {
        dtypes.float32: [math.ldexp(16367173, 72), 252.898208618164, 1e8],
        dtypes.float64: [math.ldexp(6381956970095103, 797), 45.553093477052, 1e300],
    }
    x = np.array(hardest[dtype], dtype.storage)
    assert_within_4_ulp(compile_function(op, dtype, HOST, lanes=1)(x), true_values(op, x), [x])


@each_target
@each_float
def test_saturating_functions_reach_one_and_never_pass_it(dtype, target):
    x = np.linspace(3, 25, 200_000, dtype=dtype.storage)
    for op, start in (
        (Ops.ERF, 4 if dtype is dtypes.float32 else 6),
        (Ops.TANH, 10 if dtype is dtypes.float32 else 20),
    ):
        got = compile_function(op, dtype, target)(x)
        assert got.max() == 1
        assert (got[x >= start] == 1).all()


@each_target
@each_float
def test_answers_that_people_expect_to_be_exact(dtype, target):
    def apply(op, *values):
        return compile_function(op, dtype, target, lanes=1)(
            *(np.array(each, dtype.storage) for each in values)
        ).tolist()

    assert apply(Ops.EXP, [0, -np.inf, -1e9]) == [1, 0, 0]
    assert apply(Ops.COS, [0]) == apply(Ops.COSH, [0]) == [1]
    assert apply(Ops.LOG2, 2.0 ** np.arange(-149, 128)) == list(range(-149, 128))
    assert apply(Ops.LOG10, 10.0 ** np.arange(11)) == list(range(11))
    assert apply(Ops.RSQRT, [0.25, 1, 4, 64]) == [2, 1, 0.5, 0.125]
    assert apply(Ops.HYPOT, [3, 5], [4, 12]) == [5, 13]
    assert apply(Ops.POW, [2] * 60, range(-30, 30)) == [2.0**power for power in range(-30, 30)]
    assert apply(Ops.POW, [10, 10, -3, 9], [2, 3, 3, 0.5]) == [100, 1000, -27, 3]


@each_target
@each_float
def test_constant_exponents(dtype, target):
    exponents = [0, 1, 2, 3, 4, 5, -1, -2, 0.5, 1.5, -0.5, -1.5, 0.25]
    (x,) = samples(Ops.EXP, dtype.storage, 3000)
    results = compile_loop([parameter(0, dtype) ** exponent for exponent in exponents], 4, target)(x)
    for exponent, got in zip(exponents, results, strict=True):
        y = np.full_like(x, exponent)
        assert_within_4_ulp(got, true_values(Ops.POW, x, y), [x, y])


@each_target
def test_results_do_not_depend_on_the_lane_count(target):
    outputs = [function_node(op, dtypes.float32) for op in (Ops.EXP, Ops.LOG, Ops.ERF, Ops.RSQRT)]
    (x,) = samples(Ops.EXP, np.dtype("float32"), 200)
    wanted = compile_loop(outputs, 16, target)(x)
    for lanes in (1, 2, 8, 64):
        for node, got, same in zip(outputs, compile_loop(outputs, lanes, target)(x), wanted, strict=True):
            assert_identical(got, same, f"{node.op.name} in {lanes} lanes", [x])


@pytest.mark.parametrize("name", ["avx2", "avx512"])
@pytest.mark.parametrize("op", UNARY, ids=lambda op: op.name)
def test_the_interpreter_runs_the_expansions_of_any_target(op, name):
    (x,) = samples(op, np.dtype("float32"), 100)
    argument = UOp(Ops.PARAM, dtypes.float32, (), Param(0, x.shape))
    (got,) = evaluate([expand_maths(argument.unary(op), target_named(name))], {argument: x})
    assert_within_4_ulp(got, true_values(op, x), [x])


@pytest.mark.parametrize("name", ["avx2", "avx512", "neon"])
def test_no_library_calls(name):
    target, outputs = target_named(name), []
    for number, dtype in enumerate(dtypes.FLOATS):
        x = parameter(number, dtype)
        outputs += [x.cast(other) for other in dtypes.FLOATS if other is not dtype] + [x.maximum(-x), x // (x + 1)]
        outputs += [x.apply(op, *[x] * (1 + (op not in UNARY))) for op in REFERENCES if dtype not in dtypes.HALVES]
    words = assembly(loop_text(outputs, 2, target)[0], target).split()
    assert not {"callq", "bl", "blr"} & set(words)


@pytest.mark.parametrize("dtype", [dtypes.float16, dtypes.float32, dtypes.float64], ids=str)
def test_float_remainders_are_numpys(dtype):
    x, y = parameter(0, dtype), parameter(1, dtype)
    left, right = all_pairs(np.append(edge_values(dtype), np.array([7, 0.1, 1e10], dtype.storage)))
    a = np.concatenate([left, spread(dtype.storage, 10_000, 1), spread(dtype.storage, 10_000, 2)])
    b = np.concatenate([right, spread(dtype.storage, 10_000, 3), spread(dtype.storage, 10_000, 4)[::-1]])
    quotient, rest = compile_loop([x // y, x % y], 4)(a, b)
    assert_identical(rest, a % b, "%", [a, b])
    assert_identical(quotient, a // b, "//", [a, b])


@pytest.mark.parametrize("dtype", dtypes.INTEGERS, ids=str)
def test_integer_powers_wrap_around(dtype):
    values = np.concatenate(
        [edge_values(dtype), random_bits(dtype.storage, 30), np.arange(60, 68, dtype=dtype.storage)]
    )
    base, exponent = all_pairs(values)
    x, constants = parameter(0, dtype), [0, 1, 2, 5, 100]
    got, *fixed = compile_loop([x ** parameter(1, dtype), *(x**each for each in constants)], 1)(base, exponent)
    reciprocal = np.where((base == 1) | (base == -1), base ** (exponent & 1), 0)
    assert_identical(got, np.where(exponent < 0, reciprocal, base ** np.maximum(exponent, 0)), "**", [base, exponent])
    for each, result in zip(constants, fixed, strict=True):
        assert_identical(result, base**each, f"** {each}", [base])


def every_value(half):
    return np.arange(1 << 16, dtype=np.uint16).view(half.storage)


def nearest_half(values, half):
    """Rounded once, by searching all the values of `half` with Python's exact comparisons."""
    ladder = from_storage(every_value(half)[: 1 << 15], half).astype(np.float64)
    ladder = np.append(ladder[np.isfinite(ladder)], 2.0 ** (half.max_exponent + 1))
    ties = ((ladder[1:] + ladder[:-1]) / 2).astype(object)
    sizes = np.array(
        [abs(value) for value in np.where(np.isnan(values), values.dtype.type(0), values).tolist()], object
    )
    below, above = np.searchsorted(ties, sizes, "left"), np.searchsorted(ties, sizes, "right")
    nearest = np.append(ladder[:-1], np.inf)[np.where(below % 2 == 0, below, above)]
    return np.where(np.isnan(values), np.nan, np.copysign(nearest, values.astype(np.float64)))


@each_target
@each_half
def test_halves_widen_exactly(half, target):
    stored = every_value(half)
    values = from_storage(stored, half).astype(np.float32)
    wider = [dtypes.float32, dtypes.float64, dtypes.bool, dtypes.int32]
    for dtype, got in zip(
        wider, compile_loop([parameter(0, half).cast(each) for each in wider], 8, target)(stored), strict=True
    ):
        defined = abs(values) < 2**31 if dtype.is_integer else slice(None)
        assert_identical(got[defined], values[defined].astype(dtype.storage), f"to {dtype}")


@each_half
@pytest.mark.parametrize("source", dtypes.ALL, ids=str)
def test_narrowing_to_halves_rounds_once(source, half):
    if source is half:
        return
    if source in dtypes.HALVES or source is dtypes.bool:
        stored = edge_values(source) if source is dtypes.bool else every_value(source)[::7]
    else:
        ladder = from_storage(every_value(half), half).astype(np.float64)
        ties = ((ladder[1:] + ladder[:-1]) / 2)[::13].astype(source.storage)
        beside = [np.nextafter(ties, ties * to) for to in (0, 2)] if source.is_float else [ties - 1, ties + 1]
        stored = np.concatenate([edge_values(source), random_bits(source.storage, 1000), ties, *beside])
    wanted = nearest_half(from_storage(stored, source), half)
    for target in (HOST, PORTABLE):
        (got,) = compile_loop([parameter(0, source).cast(half)], 8, target)(stored)
        assert_identical(from_storage(got, half).astype(np.float64), wanted, f"{source} to {half}", [stored])


@each_target
@each_half
def test_halves_round_after_every_operation(half, target):
    x, y = parameter(0, half), parameter(1, half)
    stored = [random_bits(half.storage, 3000, seed) for seed in (0, 1)]
    a, b = (from_storage(each, half).astype(np.float64) for each in stored)
    cases = {
        (x + y) - y: nearest_half(nearest_half(a + b, half) - b, half),
        x * y / 3: nearest_half(nearest_half(a * b, half) / 3, half),
        abs(x).unary(Ops.SQRT): nearest_half(np.sqrt(abs(a)), half),
        (x < y).where(-x, y): np.where(a < b, -a, b),
        x**2: nearest_half(a * a, half),
    }
    *results, tanh = compile_loop([*cases, x.unary(Ops.TANH)], 8, target)(*stored)
    for (node, wanted), got in zip(cases.items(), results, strict=True):
        assert_identical(from_storage(got, half).astype(np.float64), wanted, node.op.name, [a, b])
    np.testing.assert_allclose(from_storage(tanh, half), np.tanh(a), rtol=2.0**-half.fraction_bits)


def test_other_nodes_pass_through():
    step = UOp(Ops.RANGE, dtypes.int64, (UOp.const(dtypes.int64, 8),), 0)
    value = (step // 2).cast(dtypes.float32)
    plain, folded = (UOp(Ops.FOLD, dtypes.float32, (each, step), Ops.ADD) for each in (value, value.unary(Ops.EXP)))
    assert expand_maths(plain, HOST) is plain
    assert expand_maths(folded, HOST) is folded.replace(src=(expand_maths(folded.src[0], HOST), step))
    assert not any(node.op in MATHS for node in expand_maths(folded, HOST).toposort())
