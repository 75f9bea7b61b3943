"""If, Loop and Scan, compiled or followed step by step, and sequences."""

import numpy as np
import pytest

import jitgrad as jg
from tests.onnx.models import check, floats, load, parsed

BRANCH = """(float[n] x) => (float[m] y) <float zero = {0}> {
    total = ReduceSum<keepdims = 0>(x)
    positive = Greater(total, zero)
    outer = Exp(x)
    y = If(positive) <then_branch = t() => (float[n] r) { r = Mul(outer, x) },
                      else_branch = e() => (float[m] r) { r = %s }> }"""

DOUBLING = """(float[n] x, float limit) => (float[n] y %s) <int64 most = {50}, bool yes = {1}> {
    y %s = Loop(most, yes, x) <body = b(int64 i, bool c, float[n] old) => (bool more, float[n] new %s) {
        new = Add(old, old)
        peak = ReduceMax<keepdims = 0>(new)
        more = Less(peak, limit)
        row = Mul(peak, x) }> }"""


def test_a_branch_is_one_program(traces):
    model = load(proto := parsed(BRANCH % "Neg(outer)"))
    for x in (abs(floats(3)), -abs(floats(5))):
        check(proto, model, x)
    assert len(traces) == 1
    x = np.array([1, 2], np.float32)
    gradient = jg.grad(lambda x: model(x)["y"].sum())
    np.testing.assert_allclose(gradient(jg.Tensor(x)).numpy(), np.exp(x) * (1 + x), rtol=1e-6)
    np.testing.assert_allclose(gradient(jg.Tensor(-x)).numpy(), -np.exp(-x), rtol=1e-6)


def test_branches_of_different_shapes():
    model = load(proto := parsed(BRANCH % "Concat<axis = 0>(x, outer)"))
    for x in (abs(floats(3)), -abs(floats(5)), abs(floats(4))):
        check(proto, model, x)


def test_only_the_branch_that_is_taken_checks_its_indices():
    model = load(
        parsed("""(float[3] x, int64 i, bool c) => (float y) {
        y = If(c) <then_branch = t() => (float r) { r = Gather(x, i) },
                   else_branch = e() => (float r) { r = ReduceSum<keepdims = 0>(x) }> }""")
    )
    assert model([1, 2, 3], 9, False)["y"].item() == 6 and model([1, 2, 3], 1, True)["y"].item() == 2


def test_a_loop_that_ends_by_its_data(traces):
    model = load(parsed(DOUBLING % ("", "", "")))
    assert model([1, 3], 20)["y"].tolist() == [8, 24] and model([1], 1e30)["y"].tolist() == [2**50]
    assert len(traces) == 1
    x = jg.Tensor([1.0, 3.0], requires_grad=True)
    model(x, 20)["y"].sum().backward()
    assert x.grad.tolist() == [8, 8]


def test_a_loop_that_stacks_rows(traces):
    model = load(parsed(DOUBLING % (", float[k, n] rows", ", rows", ", float[n] row")))
    assert model([1, 3], 20)["rows"].tolist() == [[6, 18], [12, 36], [24, 72]]
    assert model([1], 100)["rows"].shape == (7, 1) and len(traces) == 2


def test_a_loop_over_a_dynamic_axis_with_a_branch_inside(traces):
    proto = parsed("""(float[n, 2] x) => (float[2] y, float[n, 2] rows) <float[2] start = {0, 0}, int64 zero = {0}> {
        shape = Shape(x)
        count = Gather(shape, zero)
        y, rows = Loop(count, , start)
        <body = b(int64 i, bool c, float[2] old) => (bool d, float[2] new, float[2] row) {
            d = Identity(c)
            row = Gather(x, i)
            first = Equal(i, zero)
            new = If(first) <then_branch = t() => (float[2] r) { r = Neg(row) },
                             else_branch = e() => (float[2] r) { r = Add(old, row) }> }> }""")
    model = load(proto)
    for x in (floats(3, 2), floats(200, 2)):
        y, rows = model(x).values()
        np.testing.assert_allclose(y.numpy(), x[1:].sum(0) - x[0], atol=1e-4)
        assert rows.tolist() == x.tolist()
    assert len(traces) == 1


GROWING = """(float[1] x, int64 count) => (float[m] y, float[k] z) {
    none = SequenceEmpty()
    y, all = Loop(count, , x, none) <body = b(int64 i, bool c, float[?] old, seq(float[?]) seen)
        => (bool d, float[?] new, seq(float[?]) more) {
        d = Identity(c)
        last = ReduceSum(old)
        new = Concat<axis = 0>(old, last)
        more = SequenceInsert(seen, old) }>
    z = ConcatFromSequence<axis = 0>(all) }"""


def test_a_loop_whose_state_grows(monkeypatch):
    model = load(parsed(GROWING))
    assert [each.tolist() for each in model([1], 3).values()] == [[1, 1, 2, 4], [1, 1, 1, 1, 1, 2]]
    monkeypatch.setattr("jitgrad.onnx.operators.control.MAX_UNROLLED", 10)
    with pytest.raises(ValueError, match="can take only 10 steps"):
        model([1], 2**40)


def test_a_scan_with_axes_and_directions():
    model = load(
        parsed("""(float[2] start, float[2, n] x, float gain) => (float[2] y, float[2, n] rows) {
        y, rows = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = b(float[2] old, float[2] row) => (float[2] new, float[2] out) {
                new = Add(old, row)
                out = Mul(new, gain) }> }""")
    )
    x = floats(2, 5)
    np.testing.assert_allclose(model([0, 0], x, 3)["rows"].numpy(), 3 * x[:, ::-1].cumsum(1)[:, ::-1], atol=1e-5)


def test_each_step_of_a_loop_draws_afresh():
    model = load(
        parsed("""() => (float[4, 3] rows) <int64 count = {4}> {
        rows = Loop(count, "") <body = b(int64 i, bool c) => (bool d, float[3] row) {
            d = Identity(c)
            row = RandomNormal<shape = [3]>() }> }""")
    )
    assert len(np.unique([model()["rows"].numpy() for _ in range(2)])) == 24


def test_a_loop_that_draws_until_it_succeeds():
    model = load(
        parsed("""() => (float[n] rows) <bool yes = {1}, float half = {0.5}> {
        rows = Loop("", yes) <body = b(int64 i, bool c) => (bool d, float row) {
            row = RandomUniformLike(half)
            d = Less(row, half) }> }""")
    )
    jg.manual_seed(0)
    for _ in range(10):
        *failures, success = model()["rows"].tolist()
        assert success >= 0.5 and all(each < 0.5 for each in failures)


def test_sequences():
    proto = parsed("""(float[n, 5] x) => (float[3, n, 2] y, int64 count) <int64 two = {2}, int64 first = {0}> {
        parts = SplitToSequence<axis = 1>(x, two)
        even = SequenceErase(parts)
        head = SequenceAt(even, first)
        more = SequenceInsert(even, head)
        mapped = SequenceMap(more) <body = b(float[n, 2] part) => (float[n, 2] r) { r = Exp(part) }>
        y = ConcatFromSequence<axis = 0, new_axis = 1>(mapped)
        count = SequenceLength(parts) }""")
    y, count = load(proto)(x := floats(4, 5)).values()
    np.testing.assert_allclose(y.numpy(), np.exp([x[:, :2], x[:, 2:4], x[:, :2]]), rtol=1e-6)
    assert count.item() == 3
