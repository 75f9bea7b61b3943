import functools
from dataclasses import dataclass

import numpy as np
import pytest

from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.interpreter import evaluate
from jitgrad.ir.interpreter.arrays import concrete
from jitgrad.ir.interpreter.numbers import from_storage
from jitgrad.ir.payloads import Composite
from jitgrad.ir.uop import sink, toposort
from jitgrad.ir.verify import verify_graph
from jitgrad.rewrite import Observer, graph_rewrite, observing
from jitgrad.rewrite.composites import lower_composites
from jitgrad.rewrite.fma import fuse_multiply_add
from jitgrad.rewrite.simplify import simplify
from tests.ir.builders import assert_identical, iota, on, param, random_values, reduced, special_values
from tests.rewrite.cases import FAMILIES, SIZES, binary_ops, constants, movements

x, y, z = (param(number, 3, 4) for number in range(3))


class Recording(Observer):
    """Keeps every step, so that each is checked alone and two faults cannot cancel."""

    def __init__(self):
        self.steps = []

    def rule_fired(self, name, before, after):
        self.steps.append((name, before, after))


def steps_for(roots):
    root = sink(roots)
    with observing(Recording()) as recording:
        graph_rewrite(root, simplify)
    return recording.steps


@functools.cache
def family_steps(family, dtype):
    return steps_for(family(dtype))


def check_steps(steps):
    rng = np.random.default_rng(0)
    names, before, after = zip(*steps, strict=True)
    verify_graph(before + after)
    params = [node for node in toposort(before) if node.op is Ops.PARAM]
    inputs = {node: random_values(rng, node.dtype, concrete(node.shape, SIZES)) for node in params}
    values = evaluate(before + after, inputs, SIZES)
    for name, old, new, expected, actual in zip(names, before, after, values, values[len(steps) :], strict=False):
        assert (new.dtype, new.shape) == (old.dtype, old.shape), name
        if actual.tobytes() != expected.tobytes():
            try:
                assert_identical(actual, expected)
            except AssertionError as error:
                raise AssertionError(f"rule {name} on {old!r}") from error


@pytest.mark.parametrize(("family", "dtype"), FAMILIES, ids=lambda value: getattr(value, "__name__", str(value)))
def test_each_step_keeps_the_value(family, dtype):
    check_steps(family_steps(family, dtype))


def test_every_rule_fires():
    fired = {name for case in FAMILIES for name, _, _ in family_steps(*case)} | {steps_for([x**2])[0][0]}
    assert sorted(fired) == sorted(rule.name for rule in simplify.rules)


@pytest.mark.parametrize("dtype", [dtypes.bool, dtypes.int8, dtypes.uint32, dtypes.bfloat16, dtypes.float32], ids=str)
def test_random_expressions(dtype):
    rng = np.random.default_rng(1)
    nodes, ops = [param(0, 4, 4, dtype=dtype), param(1, dtype=dtype), *constants(dtype)], binary_ops(dtype)
    for _ in range(600):
        a, b, c = (nodes[rng.integers(len(nodes))] for _ in range(3))
        if a.shape and rng.random() < 0.3:
            options = [moved for moved in movements(a) if moved.shape == a.shape]
            new = options[rng.integers(len(options))]
        else:
            new = a.apply(ops[rng.integers(len(ops))], a, on(b, Ops.EXPAND, (4, 4)) if rng.random() < 0.2 else b)
        nodes.append(new if new.dtype is dtype else new.where(a, c) if rng.random() < 0.5 else new.cast(dtype))
    check_steps(steps_for(nodes))


@pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=str)
@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, -1, -2, -3, 0.5, 1.5, 2.5, -0.5, -1.5])
def test_constant_powers_keep_special_values_and_four_ulp(dtype, exponent):
    bits = np.random.default_rng(0).integers(0, 256, 20_000 * dtype.itemsize, np.uint8)
    values = np.concatenate([special_values(dtype), from_storage(bits.view(dtype.storage), dtype)])
    values[np.isnan(values)] = np.nan  # C's pow makes an exception of signalling NaNs
    base = param(0, len(values), dtype=dtype)
    cheap = graph_rewrite(base**exponent, simplify)
    assert all(node.op is not Ops.POW for node in cheap.toposort())
    actual, expected = evaluate([cheap, base**exponent], {base: values})
    special = ~np.isfinite(values) | (values == 0) | ~np.isfinite(expected)
    assert_identical(actual[special], expected[special])
    actual, expected = (each[~special].astype(np.float64) for each in (actual, expected))
    binade = np.frexp(np.maximum(abs(expected), 2.0 ** (1 - dtype.max_exponent)))[1] - 1
    assert (abs(actual - expected) / np.ldexp(1.0, binade - dtype.fraction_bits)).max() <= 3


def test_forms_that_later_passes_count_on():
    two = on(on(UOp.const(x.dtype, 2), Ops.RESHAPE, (1, 1)), Ops.EXPAND, x.shape)
    row = param(0, 1, 4)
    assert graph_rewrite(x / (two + two), simplify) is x * 0.25
    assert graph_rewrite(-on(row, Ops.EXPAND, x.shape) * two, simplify) is on(-row * 2, Ops.EXPAND, x.shape)
    for kept in (x + 0, x * 0, x - x, x.eq(x), x / 3, x + 1 + 2, x.cast(dtypes.float16).cast(x.dtype), x**5):
        assert graph_rewrite(kept, simplify) is kept


def test_a_check_that_can_fail_is_never_lost():
    index = param(0, 2, dtype=dtypes.int64)
    ok = reduced(index < 1, Ops.AND, 0)
    clamped_first = on(index.maximum(0).minimum(0), Ops.CHECK, "out of range", ok)
    checked = on(index, Ops.CHECK, "out of range", ok)
    for root in (clamped_first + 1, checked.maximum(0).minimum(0), checked * 0, checked - checked, checked**0):
        with pytest.raises(IndexError, match="out of range"):
            evaluate([graph_rewrite(root, simplify)], {index: [0, 1]})
    assert graph_rewrite(on(x, Ops.CHECK, "", reduced(iota(5) < 5, Ops.AND, 0)), simplify) is x


def test_a_long_chain():
    root = expected = param(0, 4, dtype=dtypes.int32)
    for _ in range(5000):
        root, expected = ~(root * 1 + root * 0) * root, ~expected * expected
    assert graph_rewrite(root, simplify) is expected


@dataclass(frozen=True)
class Powers(Composite):
    count: int

    def decompose(self, source):
        inner = on(source, Ops.COMPOSITE, Powers(self.shape, self.count - 1))
        return inner * on(source, Ops.DETACH) if self.count > 1 else source


def test_composites_and_gradient_markers_are_lowered():
    root = on(on(x, Ops.LEAF, object()), Ops.COMPOSITE, Powers(x.shape, 3))
    assert graph_rewrite(root, lower_composites) is x * x * x


def fused(*roots):
    return fuse_multiply_add(sink(roots)).src


def test_a_product_with_one_reader_fuses():
    assert fused(x * y + z) == fused(z + x * y) == (x.fma(y, z),)
    assert fused(x * y - z, 1 - z * 2) == (x.fma(y, -z), z.fma(-2, 1))
    assert fused(z - x * y) == ((-x).fma(y, z),)
    assert fused((x * y + z) * x + y * z) == (x.fma(y, z).fma(x, y * z),)


def test_other_products_stay():
    half, whole = (param(0, 3, dtype=dtype) for dtype in (dtypes.float16, dtypes.int32))
    product, scalar = x * y, param(0)
    for roots in [(product + z, product), (product - product,), (scalar * 2 + x, half * 2 + 1, whole * 2 + 1)]:
        assert fused(*roots) == roots
