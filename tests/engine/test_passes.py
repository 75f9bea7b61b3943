"""A user's passes in the pipeline: their order, levels and targets, their checks, and the caches."""

import warnings
from dataclasses import dataclass, replace

import numpy as np
import pytest

import jitgrad as jg
from jitgrad import Tensor
from jitgrad.engine import compile_function, statistics
from jitgrad.errors import CompilerError
from jitgrad.extend import custom_op
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.payloads import Param
from jitgrad.ir.verify.addresses import verify_addresses
from jitgrad.rewrite import Pass, PassManager, PatternMatcher, UPat, Where, graph_rewrite
from tests.fuzz.compare import check, program_of

X = np.linspace(1, 2, 12, dtype=np.float32).reshape(3, 4)
ROOT = UPat(Ops.SQRT, src=(UPat.var("x"),))
LEVELS = pytest.mark.parametrize("level", ["graph", "schedule", "tile"])


def replacing_root(callback, level="graph", **settings):
    return Pass("no root", level, PatternMatcher([(ROOT, callback, "root")]), **settings)


def eagerly(function, **options):
    def run(x):
        with jg.options(**options):
            return function(x).realize()

    return run


def close(found, wanted):
    np.testing.assert_allclose(found.numpy(), wanted, rtol=1e-6)


@pytest.mark.parametrize("optimize", [0, 1, 2])
@pytest.mark.parametrize("seed", range(1, 16))
def test_each_optimisation_level_gives_the_right_answers(optimize, seed):
    with jg.options(optimize=optimize):
        check(program_of(seed), ("jit",))


def test_each_level_adds_passes():
    ran = []
    for optimize in range(4):
        jg.jit(jg.sqrt, passes=(manager := PassManager()), optimize=optimize)(X)
        ran.append(set(manager.statistics) - {"build tiles", "expand maths"})  # equal kernels are built once
    assert ran[0] < ran[1] < ran[2] < ran[3]


@LEVELS
@pytest.mark.parametrize("way", [eagerly, jg.jit])
def test_a_pass_acts_only_where_it_is_given(level, way):
    close(way(jg.sqrt)(X), np.sqrt(X))
    close(way(jg.sqrt, passes=replacing_root(lambda x: x * x, level))(X), X * X)
    close(way(jg.sqrt, passes=replacing_root(lambda x: x + x, level))(X), X + X)
    close(way(jg.sqrt)(X), np.sqrt(X))


@LEVELS
def test_a_pass_reaches_the_bodies_of_loops(level):
    function = lambda x: jg.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1].sqrt()), (0, x))[1]  # noqa: E731
    close(jg.jit(function, passes=replacing_root(lambda x: x + x, level))(X), 4 * X)


FACTOR = 1.0


@dataclass
class Scaler:
    factor: float = 1.0

    def scaled(self, x):
        return x * self.factor


@LEVELS
@pytest.mark.parametrize("way", [eagerly, jg.jit])
def test_mutated_passes_never_get_stale_code(level, way, monkeypatch):
    scaler, table, array, cell = Scaler(), {"factor": 1.0}, np.ones(1), 1.0
    step = replacing_root(lambda x: scaler.scaled(x) * (FACTOR * table["factor"] * float(array[0]) * cell), level)
    function = way(jg.sqrt, passes=step)
    close(function(X), X)
    scaler.factor = 2.0
    close(function(X), 2 * X)
    table["factor"] = 2.0
    close(function(X), 4 * X)
    array[0] = 2
    close(function(X), 8 * X)
    cell = 2.0
    close(function(X), 16 * X)
    monkeypatch.setitem(globals(), "FACTOR", 2.0)
    close(function(X), 32 * X)


@pytest.mark.parametrize("way", [eagerly, jg.jit])
def test_adding_and_removing_a_pass(way):
    function = way(jg.sqrt, passes=(manager := PassManager()))
    close(function(X), np.sqrt(X))
    manager.add(replacing_root((scaler := Scaler(3.0)).scaled))
    close(function(X), 3 * X)
    scaler.factor = 4.0
    close(function(X), 4 * X)
    manager.remove("no root")
    close(function(X), np.sqrt(X))


def test_state_behind_a_function_a_test_or_an_operation():
    scaler, allowed, op = Scaler(), [None], custom_op(lambda x: x)
    pattern = UPat(Ops.SQRT, src=(UPat.var("x"),), arg=Where(lambda payload: payload in allowed))
    rules = PatternMatcher([(pattern, lambda x: scaler.scaled(op(x)))])
    function = jg.jit(jg.sqrt, passes=lambda graph, job: graph_rewrite(graph, rules))
    close(function(X), X)
    scaler.factor = 2.0
    close(function(X), 2 * X)
    op.lowering("cpu", "cuda")(lambda x: -x)
    close(function(X), -2 * X)
    allowed.clear()
    close(function(X), np.sqrt(X))


def test_a_pass_that_keeps_a_log_compiles_once():
    log = []
    step = replacing_root(lambda x: log.append(x))
    functions = jg.jit(jg.sqrt, passes=step), jg.jit(jg.sqrt, passes=[step, PassManager()])
    for function in functions * 3:
        function(X)
    assert len(log) == 2


@pytest.mark.parametrize("level", ["graph", "schedule"])
def test_the_disk_cache_knows_a_pass_by_what_it_does(level, tmp_path):
    def loaded(factor):
        (file := tmp_path / "factor").write_text(factor)
        compile_function.cache_clear()
        before = statistics.functions_loaded
        step = replacing_root(lambda x: x * float(file.read_text()), level)
        close(jg.jit(jg.sqrt, passes=step)(X), X * float(factor))
        return statistics.functions_loaded - before

    assert [loaded("2"), loaded("3"), loaded("2")] == [0, 0, 1]


def test_priorities_and_statistics():
    manager, seen = PassManager(), {}
    for name, priority in (("late", 150), ("early", 0)):

        def look(graph, job, name=name):
            seen[name] = Ops.COMPOSITE in {node.op for node in graph.toposort()}
            return graph

        manager.add(look, name=name, priority=priority)
    manager.add(replacing_root(lambda x: x))
    jg.jit(lambda x: x.sqrt().gelu().sqrt(), passes=manager)(X)
    assert list(seen.items()) == [("early", True), ("late", False)]
    assert (manager.statistics["no root"].runs, manager.statistics["no root"].rules) == (1, {"root": 2})
    assert manager.statistics["build tiles"].runs == 1
    assert ["root", "2"] in [line.split() for line in manager.report().splitlines()]


def test_a_pass_may_be_limited_to_targets_and_levels():
    with jg.options(passes=replacing_root(lambda x: x, targets=("neon", "cuda"), optimize=2)):
        kept = ["sqrt" in jg.inspect_ir(jg.sqrt, X, level="graph", target=name) for name in ("avx2", "neon", "sm_80")]
        with jg.options(optimize=1):
            kept.append("sqrt" in jg.inspect_ir(jg.sqrt, X, level="graph", target="neon"))
    assert kept == [True, False, False, True]


def fails(x):
    raise KeyError("mine")


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (replacing_root(lambda x: x.cast(dtypes.int8)), CompilerError, r"after pass no root: .*gives \(int8\[3, 4\]\)"),
        (replacing_root(lambda x: x & x), CompilerError, "after pass no root: invalid graph"),
        (replacing_root(lambda x: x & x, "schedule"), CompilerError, "after pass no root: invalid kernel"),
        (replacing_root(lambda x: x & x, "tile"), CompilerError, "after pass no root: invalid tile"),
        (replacing_root(lambda x: UOp(Ops.PARAM, x.dtype, (), Param(7, x.shape))), CompilerError, "not among its"),
        (replacing_root(fails), KeyError, "in pass no root"),
        (replacing_root(fails, "llvm"), ValueError, "unknown level 'llvm'"),
        (replacing_root(fails, targets="gpu"), ValueError, "pass no root: unknown target 'gpu'"),
        (lambda graph, job: None, TypeError, "must return a UOp, not NoneType"),
        (Pass("text", "schedule", lambda plan, job: "plan"), TypeError, "pass text must return a Plan"),
        (Pass("mute", "schedule", lambda plan, job: replace(plan, outputs=())), CompilerError, "keep its inputs"),
        (3, ValueError, "option passes takes"),
    ],
)
def test_a_broken_pass_is_named_even_without_verify(step, error, message):
    with pytest.raises(error, match=message):
        jg.jit(jg.sqrt, passes=step, verify=0)(Tensor(X))


@pytest.mark.parametrize(
    ("target", "build"),
    [
        ("avx2", lambda x: x.unary(Ops.RSQRT_ESTIMATE)),
        ("avx512", lambda x: x.unary(Ops.EXP2_ESTIMATE)),
        ("neon", lambda x: UOp(Ops.SHUFFLE, x.dtype, (x, UOp.const(dtypes.int64, 0)))),
        ("avx2", lambda x: UOp(Ops.LOOKUP, x.dtype, (x.cast(dtypes.int32),), (1.0,) * 16)),
        ("sm_80", lambda x: x.unary(Ops.MANTISSA)),
    ],
)
def test_a_pass_cannot_use_an_instruction_that_its_target_lacks(target, build):
    with pytest.raises(CompilerError, match=f"after pass no root: .*{target} has no instruction"):
        jg.inspect_ir(jg.jit(jg.sqrt, passes=replacing_root(build, "tile")), X, level="target", target=target)


def shifting(op, by, level):
    """A pass that moves every LOAD or every STORE."""

    def moved(access):
        return access.replace(src=(access.src[0], access.src[1] + by, *access.src[2:]))

    rules = PatternMatcher(
        [(UPat(op, name="access"), lambda access: None if access.src[1].op is Ops.ADD else moved(access))]
    )
    return Pass("shift", level, rules, priority=150)


@pytest.mark.parametrize("level", ["schedule", "tile"])
@pytest.mark.parametrize("op", [Ops.LOAD, Ops.STORE])
@pytest.mark.parametrize("by", [1, -1, 10**10])
@pytest.mark.parametrize("shape", [(), (64,), (256, 256)])
def test_a_pass_whose_index_leaves_its_buffer_is_refused(level, op, by, shape):
    with pytest.raises(CompilerError, match=f"after pass shift: a {op.name} reaches index"):
        jg.jit(jg.sqrt, passes=shifting(op, by, level))(jg.ones(shape).realize())


def test_a_pass_that_gathers_outside_its_tensor_is_refused():
    def far(x):
        return UOp(Ops.GATHER, x.dtype, (x, UOp(Ops.IOTA, dtypes.int64, (), x.shape) + 10**10))

    with pytest.raises(CompilerError, match="after pass no root: a GATHER has indices from 10000000000"):
        jg.jit(jg.sqrt, passes=replacing_root(far))(Tensor(X[0]))


@pytest.mark.parametrize("seed", range(20, 30))
def test_the_compilers_own_addresses_are_never_refused(seed):
    def planned(plan, job):
        for kernel in plan.kernels():
            verify_addresses(kernel.body)
        return plan

    with jg.options(passes=[Pass("plan", "schedule", planned), Pass("tiles", "tile", lambda tiles, job: tiles)]):
        check(program_of(seed))


@pytest.mark.parametrize("outer", [jg.jit, jg.grad, jg.vmap])
def test_an_inlined_function_says_that_its_passes_do_not_run(outer):
    step = replacing_root(lambda x: x)
    inner = jg.jit(lambda x: x.sqrt().sum(), passes=step)
    with pytest.warns(RuntimeWarning, match="the passes of .* do not run") as caught:
        outer(lambda x: inner(x))(Tensor(X))
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        jg.jit(outer(lambda x: inner(x)), passes=step)(Tensor(X))


@pytest.mark.parametrize(
    "settings", [{"priority": "first"}, {"optimize": 4}, {"run": 3}, {"before_gradients": True, "targets": "cpu"}]
)
def test_bad_settings(settings):
    with pytest.raises((TypeError, ValueError), match="pass no root"):
        replace(replacing_root(fails), **settings)
