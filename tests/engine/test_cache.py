"""Compiled functions in the disk cache and in the process's own."""

import gc
import os
import subprocess
import sys
import weakref
from dataclasses import dataclass, replace

import numpy as np
import pytest

import jitgrad as jg
import jitgrad.nn.functional as F
from jitgrad import Tensor, engine, nn, optim
from jitgrad.engine import compile_function, compiled, kernels, statistics
from jitgrad.engine.blueprint import Group
from jitgrad.ir import Ops, UOp
from jitgrad.ir.affine import size
from jitgrad.ir.payloads import Composite, Function
from jitgrad.settings import current_options
from tests.engine.running import assert_close, call, check, expected, param, randn, trace


def forget():
    """Leave only what a new process would have."""
    compile_function.cache_clear()
    gc.collect()


def forbid_passes(monkeypatch):
    forget()
    monkeypatch.setattr(compiled, "plan_function", None)


def training():
    jg.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.GELU(), nn.Linear(7, 3))
    optimizer = optim.SGD(model.parameters(), lr=0.1)

    @jg.jit
    def step(x, labels):
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(x), labels)).backward()
        optimizer.step()
        return loss

    losses = [step(randn(4, 5), np.arange(4) % 3) for _ in range(3)]
    with pytest.raises(IndexError):
        step(randn(4, 5), np.arange(4)).item()
    return losses


def packed_weights():
    weight = Tensor(randn(70, 90))
    return [jg.jit(lambda x: x @ (weight * 2).T)(randn(33, 90))]


def loop():
    double = jg.jit(lambda x: jg.while_loop(lambda x: x.sum() < 1000, lambda x: x * 2 + x.max(), x))
    return [double(np.arange(5, dtype=np.float32))]


@pytest.mark.parametrize("program", [training, packed_weights, loop])
def test_a_stored_function_runs_no_pass_and_gives_the_same_bits(program, monkeypatch):
    forget()
    first = [each.numpy() for each in program()]
    forbid_passes(monkeypatch)
    loaded = statistics.functions_loaded
    np.testing.assert_array_equal([each.numpy() for each in program()], first)
    assert statistics.functions_loaded > loaded


def test_a_stored_function_takes_any_run_time_size(monkeypatch):
    x = param(0, (size("rows"), size("columns", 1)))
    function = Function((x,), (jg.ops.softmax(x, 0) * jg.ops.sum(x),))
    count = len(compile_function(function, current_options()).kernels)
    forbid_passes(monkeypatch)
    stored = compile_function(function, current_options())
    assert len(stored.kernels) == count
    for rows, columns in ((1, 1), (33, 5), (200, 70)):
        arrays, sizes = [randn(rows, columns)], {"rows": rows, "columns": columns}
        assert_close(call(stored, arrays, sizes), expected(function, arrays, sizes))


def test_a_stored_group_runs(monkeypatch):
    arrays = [randn(8, 600, 16, seed=seed) for seed in range(3)]
    function = trace(jg.ops.scaled_dot_product_attention, *arrays)
    fresh = compile_function(function, current_options())
    assert any(isinstance(step, Group) for step in fresh.blueprint.routine.steps)
    forbid_passes(monkeypatch)
    np.testing.assert_array_equal(call(compile_function(function, current_options()), arrays), call(fresh, arrays))


def test_a_stored_function_has_the_kernels_that_it_shared_with_another(monkeypatch):
    x, y = randn(41), randn(3, 43)
    first = compile_function(trace(lambda x: x * 3, x), current_options())
    function, before = trace(lambda x, y: (x * 3, y + 5), x, y), statistics.kernels_compiled
    assert first.blueprint.libraries[0] in compile_function(function, current_options()).blueprint.libraries
    assert statistics.kernels_compiled == before + 1
    forbid_passes(monkeypatch)
    assert_close(call(compile_function(function, current_options()), [x, y]), [x * 3, y + 5])


def test_composites_of_one_name_are_never_confused():
    for factor in (2.0, 3.0):

        @dataclass(frozen=True)
        class Scale(Composite):
            def decompose(self, x, factor=factor):
                return x * factor

        function = trace(lambda x: UOp(Ops.COMPOSITE, x.dtype, (x,), Scale(x.shape)), randn(5))
        assert_close(call(compile_function(function, current_options()), [randn(5)]), [randn(5) * factor])


def test_jit_takes_the_folder_as_a_keyword(tmp_path):
    jg.jit(lambda x: x * 7, cache_dir=tmp_path)(randn(5))
    assert list(tmp_path.glob("*.entry"))


def test_debugging_shows_a_stored_function_too(capsys):
    for _ in range(2):
        forget()
        jg.jit(lambda x: x * 11, debug=2)(randn(5))
        assert "GB/s" in capsys.readouterr().err


SCRIPT = """
import sys, numpy as np, jitgrad as jg
from jitgrad.llvm import loader
if sys.argv[1] == "warm":
    loader.Compilation.__init__ = jg.engine.compiled.plan_function = None
x = np.ones((300, 300), np.float32)
assert jg.jit(lambda x: (x @ x).sum(axis=0))(x).tolist() == [90_000] * 300
"""


def test_processes_fill_it_at_once_and_later_ones_compile_nothing(tmp_path):
    def run(*modes):
        environment = os.environ | {"JITGRAD_CACHE_DIR": str(tmp_path)}
        processes = [subprocess.Popen([sys.executable, "-c", SCRIPT, mode], env=environment) for mode in modes]
        assert [process.wait(120) for process in processes] == [0] * len(modes)

    run("cold", "cold")
    run("warm")
    for entry in tmp_path.glob("*.entry"):
        entry.write_bytes(entry.read_bytes()[:-9])
    run("damaged")
    run("warm")


def test_dropped_functions_free_their_code_once_others_have_been_compiled():
    function = jg.jit(lambda x: x * 13)
    function(randn(5))
    library = weakref.ref(list(kernels._binaries.values())[-1].library)
    x = param(0, (0,))
    for count in range(compiled.CACHED_FUNCTIONS):
        compile_function(Function((x,), ()), current_options().changed(threads=count, cache_dir="off"))
    gc.collect()
    assert function(randn(5)).tolist() == (randn(5) * 13).tolist() and library()
    del function
    gc.collect()
    assert library() is None


@pytest.mark.parametrize("cores", [1, 2])
def test_a_function_may_be_cut_into_many_modules(cores, monkeypatch):
    monkeypatch.setattr(kernels, "MODULE_CHARACTERS", 1)
    target = replace(engine.compiled.CPU.target(), cores=cores)
    found = check(lambda *xs: [x * 17 for x in xs], *(randn(length) for length in range(1, 13)), target=target)
    assert len(found.blueprint.libraries) == len(found.kernels) > 1
