"""`profile` sees every kernel of any code, changes no result, and leaves nothing switched on."""

import gc
import json
import sys
import threading
from dataclasses import replace
from types import FunctionType
from xml.etree import ElementTree

import numpy as np
import pytest

import jitgrad as jg
import jitgrad.nn.functional as F
from jitgrad import Tensor, engine, nn, optim
from jitgrad import kernel as k
from jitgrad.engine.search import driver
from jitgrad.engine.stopwatch import Stopwatch
from jitgrad.explore.lowering import Lowering
from jitgrad.explore.viewer import rehearse
from jitgrad.schedule.loops import Kind

SVG = "{http://www.w3.org/2000/svg}"


def randn(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def layer(x, w):
    hidden = (x @ w).relu()
    return hidden.softmax()


LINES = [layer.__code__.co_firstlineno + 1, layer.__code__.co_firstlineno + 2]


def lines_of(profile):
    assert {origin.file for kernel in profile.kernels for origin in kernel.lines} == {__file__}
    return sorted({origin.line for kernel in profile.kernels for origin in kernel.lines})


def test_a_first_call_has_every_phase():
    with jg.profile() as profile:
        jg.jit(layer)(randn(21, 35), randn(35, 43))
    assert list(profile.phases) == ["tracing", "rewriting", "LLVM", "loading", "running", "other"]
    assert min(profile.phases.values()) > 0 and sum(profile.phases.values()) == pytest.approx(profile.seconds)
    assert 0 < sum(kernel.seconds for kernel in profile.kernels) <= profile.phases["running"]


def test_a_function_compiled_before_is_not_traced_or_compiled_again():
    traces, arguments = [], (randn(22, 35), randn(35, 43))
    function = jg.jit(lambda x, w: traces.append(None) or layer(x, w))
    plain, before = function(*arguments).numpy(), replace(engine.statistics)
    with jg.profile() as profile:
        results = [function(*arguments).numpy() for _ in range(3)]
    assert all(result.tobytes() == plain.tobytes() for result in results)
    assert len(traces) == 1 and engine.statistics == before
    assert [profile.phases[name] for name in ("tracing", "rewriting", "LLVM")] == [0, 0, 0]
    assert lines_of(profile) == LINES and {kernel.calls for kernel in profile.kernels} == {3}
    analysis = jg.analyze(function, *arguments, target=profile.kernels[0].device)
    assert [(k.name, k.flops, k.bytes) for k in profile.kernels] == [
        (k.name, k.flops, k.bytes) for k in analysis.kernels
    ]


def test_a_function_from_the_disk_cache():
    arguments = randn(23, 35), randn(35, 43)
    jg.jit(layer)(*arguments)
    engine.compile_function.cache_clear()
    gc.collect()
    loaded = engine.statistics.functions_loaded
    with jg.profile() as profile:
        jg.jit(layer)(*arguments)
    assert engine.statistics.functions_loaded == loaded + 1 and profile.phases["LLVM"] == 0
    assert lines_of(profile) == LINES and max(kernel.flops for kernel in profile.kernels) == 23 * 43 * (2 * 35 + 1)


@pytest.mark.cpu_only
def test_a_searched_function_from_the_disk_cache_keeps_its_schedules(monkeypatch):
    def unrolled_seven_times(search):
        (task,) = search.indices
        loops = (replace(loop, count=7) if loop.kind is Kind.UPCAST else loop for loop in task.default.loops)
        return {task: replace(task.default, loops=tuple(loops))}

    def names():
        with jg.profile() as profile:
            jg.jit(lambda x: x * x + 3, beam=1)(randn(4001))
        return [kernel.name for kernel in profile.kernels]

    monkeypatch.setattr(driver._Search, "run", unrolled_seven_times)
    first, loaded = names(), engine.statistics.functions_loaded
    engine.compile_function.cache_clear()
    gc.collect()
    monkeypatch.setattr(driver, "recall", lambda tasks, options: None)
    monkeypatch.delattr(driver, "_Search")
    assert names() == first and "_7_" in first[0] and engine.statistics.functions_loaded == loaded + 1


def test_eager_code_that_ran_before_gets_its_lines():
    with jg.options(verify=0):
        x, w = Tensor(randn(25, 35)), Tensor(randn(35, 43))
        plain = [layer(x, w).numpy() for _ in range(2)]
        with jg.profile() as profile:
            result = layer(x, w).numpy()
    assert lines_of(profile) == LINES and result.tobytes() == plain[0].tobytes()


def test_equal_eager_code_in_two_places_shows_the_one_that_ran():
    x = Tensor(randn(3, 23))
    (x.exp() + 1).numpy()
    with jg.profile() as profile:
        _, line = (x.exp() + 1).numpy(), sys._getframe().f_lineno
    assert lines_of(profile) == [line]


def test_a_kernel_without_lines_shows_where_it_was_called():
    with jg.options(verify=0):
        pending = Tensor(randn(3, 19)).cos()
        with jg.profile() as profile:
            _, line = pending.numpy(), sys._getframe().f_lineno
    assert lines_of(profile) == [line]


def test_loops_count_their_turns():
    def nested(x):
        def inner(v):
            return jg.while_loop(lambda s: s[0] < 4, lambda s: (s[0] + 1, s[1].sin()), (0, v))[1]

        return jg.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, inner(s[1])), (0, x))[1]

    function, x = jg.jit(nested), randn(77)
    with jg.profile() as profile:
        result = function(x)
    assert result.numpy().tobytes() == function(x).numpy().tobytes()
    assert sum(kernel.calls * kernel.flops for kernel in profile.kernels) == 3 * 4 * 77
    assert {1, 3, 4, 12, 15} == {kernel.calls for kernel in profile.kernels}


@pytest.mark.cpu_only
def test_a_group_is_one_row():
    function, q = jg.jit(lambda q: F.scaled_dot_product_attention(q, q, q)), randn(1, 4, 1024, 32)
    with jg.profile() as profile:
        result = function(q)
    assert result.numpy().tobytes() == function(q).numpy().tobytes()
    (group,) = [kernel for kernel in profile.kernels if " + " in kernel.name]
    assert group.calls == 1 and group.flops > 4 * 4 * 1024 * 1024 * 32


def test_run_time_sizes_share_a_row():
    function = jg.jit(lambda x: x * 5, dynamic_axes={"x": {0: "rows"}})
    with jg.profile() as profile:
        for rows in (10, 10, 40):
            function(randn(rows, 3))
    assert [(kernel.calls, kernel.flops, kernel.bytes) for kernel in profile.kernels] == [(3, 60, 480)]


def test_the_laying_out_of_weights_is_marked():
    weight = Tensor(randn(70, 200))
    function = jg.jit(lambda x: x @ weight.exp().T)
    with jg.profile() as profile:
        function(randn(50, 200)), function(randn(50, 200))
    assert {(kernel.prepares, kernel.calls) for kernel in profile.kernels} == {(True, 1), (False, 2)}
    assert "(weights) e_" in str(profile)


def test_training_keeps_its_bits():
    def train():
        jg.manual_seed(0)
        model = nn.Sequential(nn.Linear(9, 7), nn.Dropout(), nn.Linear(7, 3))
        optimizer = optim.Adam(model.parameters())

        @jg.jit
        def step(x):
            optimizer.zero_grad()
            F.cross_entropy(model(x), Tensor([0, 1, 2, 1])).backward()
            optimizer.step()

        for _ in range(3):
            step(randn(4, 9))
        return [each.numpy().tobytes() for each in model.parameters()]

    with jg.profile():
        profiled = train()
    assert profiled == train()


def test_an_error_passes_through_and_ends_the_recording(monkeypatch):
    function, x = jg.jit(lambda x, places: x[places]), randn(5)
    with pytest.raises(IndexError), jg.profile() as profile:
        function(x, np.array([1])).numpy()
        function(x, np.array([9])).numpy()
    assert {kernel.calls for kernel in profile.kernels} == {1}
    monkeypatch.setattr(Stopwatch, "run", None)
    assert function(x, np.array([2])).item() == x[2]


@pytest.mark.cpu_only
def test_blocks_nest_and_see_other_threads():
    function, x = jg.jit(lambda x: x * 9), randn(6)
    with jg.profile() as outer:
        function(x)
        with jg.profile() as inner:
            (thread := threading.Thread(target=function, args=(x,))).start()
            thread.join()
        function(x)
        with pytest.raises(RuntimeError, match="after the `with` block"):
            str(outer)
    assert [each.kernels[0].calls for each in (outer, inner)] == [3, 1]


def test_a_gpu_kernel_has_registers_shared_memory_and_occupancy(card):
    x = Tensor(randn(64, 65), device="cuda")
    with jg.profile() as profile:
        (x @ x.T).numpy(), (Tensor(randn(9), device="cpu") * 2).numpy()
    for kernel in profile.kernels:
        assert ((used := kernel.residency) is None) == (kernel.device == "cpu")
        assert used is None or (0 < used.registers <= 255 and used.shared_bytes >= 0 and 0 < used.occupancy <= 1)
    assert {kernel.device for kernel in profile.kernels} == {"cpu", "cuda"} and "occupancy" in str(profile)


def test_the_table_the_picture_and_the_trace(tmp_path):
    renamed = FunctionType(layer.__code__.replace(co_filename="<b>&\x1b.py", co_firstlineno=6), {})
    with jg.profile() as profile:
        jg.jit(renamed)(randn(27, 35), randn(35, 43))
    kernels = profile.kernels
    assert all(kernel.name in str(profile) for kernel in kernels) and "<b>&\\x1b.py:7" in str(profile)
    assert f"{len(kernels) - 1} more" in profile.table(limit=1)

    profile.save_roofline(tmp_path / "roofline.svg")
    picture = ElementTree.parse(tmp_path / "roofline.svg")
    titles = [title.text for title in picture.iter(f"{SVG}title")]
    assert len(titles) == sum(kernel.flops > 0 for kernel in kernels)
    assert any("<b>&\\x1b.py:7" in title for title in titles)
    assert all(
        0 < float(each.get("cx")) < 900 and 0 < float(each.get("cy")) < 520 for each in picture.iter(f"{SVG}circle")
    )

    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"layer", "rangeify", "LLVM"} <= {event["name"] for event in events}
    (call,), inside = ([event for event in events if event["cat"] == kind] for kind in ("running", "kernel"))
    assert [event["name"] for event in inside] == [kernel.name for kernel in kernels]
    assert call["ts"] <= inside[0]["ts"] and inside[-1]["ts"] + inside[-1]["dur"] <= call["ts"] + call["dur"]


def test_an_empty_block():
    with jg.profile() as profile:
        pass
    assert (
        profile.kernels == ()
        and "no kernel was timed" in str(profile)
        and profile.chrome_trace() == {"traceEvents": []}
    )
    assert ElementTree.fromstring(profile.roofline_svg()).tag == f"{SVG}svg"


@pytest.mark.cpu_only
def test_a_rehearsal_changes_nothing():
    weight, state = Tensor(randn(70, 200)), Tensor(randn(50, 70))

    def step(x):
        state.assign(state + x @ weight.T)

    lowering = Lowering(step, (randn(50, 200),), {})
    assert len(rehearse(lowering)) == len(list(lowering.plan.kernels()))
    np.testing.assert_array_equal(state.numpy(), randn(50, 70))
    assert rehearse(Lowering(step, (randn(50, 200),), {}, "sm_80")) is None


def test_a_users_tile_kernel_has_its_name_and_its_work():
    @k.kernel
    def doubled(x, out):
        at = k.block_id() * 64
        out[at : at + 64] = x[at : at + 64] * 2

    with jg.profile() as profile:
        doubled(Tensor(randn(640)), k.Output((640,), jg.float32), grid=10).numpy()
    assert ("doubled", 640, 2 * 4 * 640) in [(each.name, each.flops, each.bytes) for each in profile.kernels]
