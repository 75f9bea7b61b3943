"""`inspect_ir` gives text for each level and target, and changes nothing."""

import re

import numpy as np
import pytest

import jitgrad as jg
import jitgrad.nn.functional as F
from jitgrad import Tensor, nn, optim
from jitgrad.explore.lowering import Lowering


def layer(x, w):
    return (x @ w).relu().softmax()


ARGUMENTS = Tensor(np.ones((40, 50), np.float32)), Tensor(np.ones((50, 64), np.float32))


def test_all_levels():
    texts = jg.inspect_ir(layer, *ARGUMENTS, level="all")
    assert list(texts) == ["graph", "schedule", "tile", "llvm", "target"]
    assert "reduce" in texts["graph"] and "test_inspection.py:" in texts["graph"]
    assert texts["schedule"].count("kernel r_") == texts["tile"].count("kernel r_") == 2
    assert "stored because" in texts["schedule"] and "test_inspection.py:" in texts["schedule"]
    assert texts["llvm"].count("define void") == 2
    assert texts["tile"] == jg.inspect_ir(jg.jit(layer), *ARGUMENTS, level="tile")


@pytest.mark.parametrize(
    ("target", "wanted", "unwanted"), [("avx2", "%ymm", "%zmm"), ("avx512", "%zmm", "fmla"), ("neon", "fmla", "%ymm")]
)
def test_each_target_has_its_own_vectors(target, wanted, unwanted):
    assembly = jg.inspect_ir(layer, *ARGUMENTS, level="target", target=target)
    assert wanted in assembly and unwanted not in assembly


def test_a_training_step_is_shown_and_not_run():
    model = nn.Linear(50, 10)
    optimizer, before = optim.SGD(model.parameters(), lr=1.0), model.weight.numpy()

    def step(x, labels):
        F.cross_entropy(model(x), labels).backward()
        optimizer.step()

    assert "check m" in jg.inspect_ir(step, ARGUMENTS[0].numpy(), np.zeros(40, np.int64))
    np.testing.assert_array_equal(model.weight.numpy(), before)
    assert model.weight.grad is None


def test_a_loop_shows_its_body():
    text = jg.inspect_ir(lambda x: jg.while_loop(lambda v: v.sum() < 1e4, lambda v: v * 2, x), ARGUMENTS[0])
    assert text.index("while:") < text.index("do:") < text.rindex("kernel")


@pytest.mark.parametrize("keywords", [{"level": "assembly"}, {"target": "z80"}])
def test_unknown_names_are_refused(keywords):
    with pytest.raises(ValueError, match=r"unknown (level 'assembly'|target 'z80'); the"):
        jg.inspect_ir(layer, *ARGUMENTS, **keywords)


def test_debug_2_prints_each_kernel_with_its_rates(capsys):
    result = jg.jit(layer, debug=2)(*ARGUMENTS)
    np.testing.assert_allclose(result.numpy(), 1 / 64)
    lines = [line for line in capsys.readouterr().err.splitlines() if "GFLOP/s" in line and "GB/s" in line]
    assert [line[:2] for line in lines] == ["r_", "r_"]


def test_debug_2_shows_the_kernels_inside_a_loop(capsys):
    jg.jit(lambda x: jg.while_loop(lambda v: v.sum() < 16000, lambda v: v * 2, x), debug=2)(ARGUMENTS[0])
    turns = [line.split(" in ")[1] for line in capsys.readouterr().err.splitlines() if "turns" in line]
    assert set(turns) == {"4 turns", "3 turns"}


def reasons(text):
    pairs = re.findall(r"# (m[\dm, ]+?)(?: each)? stored because (.+)", text)
    return {name: reason for names, reason in pairs for name in names.split(", ")}


def test_each_result_of_a_joined_kernel_has_its_own_reason():
    def both(x, w):
        weights = x.softmax()
        return weights.sum(axis=1), weights @ w, weights.T @ x

    text = jg.inspect_ir(both, *ARGUMENTS, target="avx2")
    results = set(re.search(r"gives (.*)", text)[1].split(", "))
    assert {name for name, reason in reasons(text).items() if reason == "it is a result"} == results
    assert len(reasons(text)) > text.count("kernel ")


def training_step():
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 81, 5))
    optimizer = optim.Adam(model.parameters())

    def step(x, labels):
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(x), labels)).backward()
        optimizer.step()
        return loss

    return step, np.ones((4, 3, 9, 9), np.float32), np.zeros(4, np.int64)


def attention():
    return lambda q: F.scaled_dot_product_attention(q, q, q), np.ones((1, 4, 1024, 64), np.float16)


def long_reductions():
    return lambda x: (x.sum(), x.cumulative_sum(0), x.sort()), np.ones(300_000, np.float32)


@pytest.mark.parametrize("target", ["avx2", "sm_90a"])
@pytest.mark.parametrize("case", [training_step, attention, long_reductions])
def test_every_stored_buffer_has_a_reason(case, target):
    function, *arguments = case()
    lowering = Lowering(function, tuple(arguments), {}, target)
    plan, told = lowering.plan, reasons(lowering.schedule())
    for step in (*plan.preparation, *plan.steps):
        for memory in step.writes:
            reason = told[f"m{memory.arg.number}"]
            assert reason != "it is a result" or memory in plan.outputs
            assert memory not in plan.inputs or "new value" in reason


def test_a_group_says_why_it_is_one():
    assert "# grouped so that" in jg.inspect_ir(*attention(), target="avx2")
