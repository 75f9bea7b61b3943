"""A kernel as an operation: eagerly, under the transforms, in the compiler's tools and in the caches."""

import numpy as np
import pytest

import jitgrad as jg
from jitgrad import kernel as k
from jitgrad.engine.compiled import compile_function
from jitgrad.engine.kernels import statistics
from jitgrad.errors import ScheduleError
from jitgrad.extend import custom_op
from jitgrad.ir.interpreter import evaluate
from jitgrad.tensor.transforms.jit import trace_function
from tests.engine.running import job_for, run_interpreted
from tests.kernel.running import randn


@k.kernel
def axpy_kernel(x, y, out, factor):
    at = k.block_id() * 64
    out[at : at + 64] = factor * x[at : at + 64] + y[at : at + 64]


def axpy(x, y, factor=2):
    return axpy_kernel(x, y, k.Output(x.shape, x.dtype), factor, grid=k.ceil_div(x.shape[0], 64))


def close(tensor, wanted):
    np.testing.assert_allclose(tensor.numpy(), wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("transform", [lambda f: f, jg.jit, lambda f: jg.jit(f, dynamic_axes={"x": 0})])
def test_it_runs_among_other_operations_as_sizes_and_scalars_change(transform):
    @transform
    def function(x, factor):
        return axpy(x.sum(axis=1), jg.flip(x[:, 0], axis=0), factor) + 1

    for number, length in enumerate((70, 71, 90, 130, 33, 70, 70, 70)):
        x = randn(length, 3)
        close(function(jg.Tensor(x), number + 0.5), (number + 0.5) * x.sum(1) + x[::-1, 0] + 1)


def test_its_input_may_come_from_tensors_of_changing_sizes():
    for length in (40, 41, 42, 43, 44, 40):
        x = randn(length, 40)
        close(axpy(jg.Tensor(x).sum(axis=0), x[0]), 2 * x.sum(0) + x[0])


def test_one_tensor_may_be_both_inputs_and_be_replaced_by_the_result():
    x = jg.Tensor(start := randn(100))

    @k.kernel
    def mirrored(a, b, out):
        for at in range(100):
            out[at] = a[at] + 2 * b[99 - at]

    step = jg.jit(lambda: x.assign(mirrored(x, x, k.Output(100))))
    for _ in range(3):
        step()
        start = start + 2 * start[::-1]
    close(x, start)


def test_it_runs_in_loops_and_over_a_batch():
    x = randn(3, 70)
    close(jg.vmap(axpy, in_axes=(0, None))(jg.Tensor(x), jg.Tensor(x[0])), 2 * x + x[0])
    start = jg.asarray(0), jg.Tensor(x[0])
    close(jg.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, axpy(s[1], s[1])), start)[1], 27 * x[0])


def test_jit_sees_a_change_to_what_the_kernel_reads_from_outside():
    settings = {"factor": 1.0}

    @k.kernel
    def scaled(x, out):
        out[:] = x[:] * settings["factor"]

    function, x = jg.jit(lambda x: scaled(x, k.Output(5))), randn(5)
    for settings["factor"] in (1.0, 2.0, 3.0, 4.0):
        close(function(x), x * settings["factor"])


def test_it_has_no_gradient_but_lets_others_pass():
    x = jg.Tensor(randn(5), requires_grad=True)
    with pytest.raises(NotImplementedError, match=r"axpy_kernel has none.*custom operation"):
        axpy(x, x).sum().backward()
    (axpy(x.detach(), x.detach()) * x).sum().backward()
    close(x.grad, 3 * x.numpy())


def test_it_can_be_the_lowering_of_a_custom_operation():
    operation = custom_op(lambda x, y: 2 * x + y)
    operation.lowering("cpu", "cuda")(axpy)
    x = jg.Tensor(randn(70), requires_grad=True)
    (operation(x, x) ** 2).sum().backward()
    close(x.grad, 18 * x.numpy())
    assert all("axpy_kernel" in jg.inspect_ir(operation, x, x, target=target) for target in ("cpu", "sm_80"))


def test_it_shows_at_every_level_and_runs_in_the_interpreter():
    x = randn(70)
    assert all("axpy_kernel" in text for text in jg.inspect_ir(axpy, x, x + 1, level="all").values())
    function = trace_function(axpy, (x, x + 1), {})[0]
    (of_graph,) = evaluate(function.results, dict(zip(function.params, (x, x + 1), strict=True)))
    (of_plan,) = run_interpreted(job_for(function), [x, x + 1])
    np.testing.assert_allclose([of_graph, of_plan], [3 * x + 1] * 2, atol=1e-6)


def test_an_output_that_is_surely_filled_is_not_cleared_first():
    x = randn(70)
    assert "may not write all" not in jg.inspect_ir(axpy, x, x)
    assert "may not write all" in jg.inspect_ir(lambda x: axpy_kernel(x, x, k.Output(70), 2), x)


def test_the_disk_cache_tells_kernels_apart_by_what_they_do():
    def run(factor):
        compile_function.cache_clear()
        before = statistics.functions_loaded
        close(jg.jit(lambda x: axpy(x, x, factor))(x), (factor + 1) * x)
        return statistics.functions_loaded - before

    x = randn(77)
    assert [run(5), run(6), run(5)] == [0, 0, 1]


def test_any_name_will_do():
    def fill(out):
        out[:] = 1

    fill.__name__ = '9 größe"@'
    close(k.kernel(fill)(k.Output(3)), np.ones(3))


def test_autotune_times_each_kind_of_call_once_and_skips_what_does_not_fit():
    tried = []

    @k.autotune({"size": 2**22}, {"size": 32}, {"size": 64})
    def tripled(x, size):
        @k.kernel
        def inner(x, out):
            at = k.block_id() * size
            for _ in range(5):
                (tile := k.shared(size))[:] = x[at : at + size]
            out[at : at + size] = 3 * tile[:]

        tried.append(size)
        return inner(x, k.Output(x.shape), grid=k.ceil_div(x.shape[0], size))

    x = jg.Tensor(randn(100))
    close(jg.jit(tripled)(x), 3 * x.numpy())
    close(tripled(x), 3 * x.numpy())
    assert tried[-4:] == [32, 64, *[tripled.choose(x)["size"]] * 2] and tried[-1] < 2**22
    with pytest.raises(ScheduleError, match=r"no candidate fits(.|\n)*4194304"):
        k.autotune({"size": 2**22})(tripled.__wrapped__)(x)
