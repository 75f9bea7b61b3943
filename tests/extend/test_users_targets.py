"""A user's own target: what it can be used for, and the records that are refused."""

from dataclasses import replace

import numpy as np
import pytest

import jitgrad as jg
from jitgrad.engine import devices
from jitgrad.errors import DeviceError
from jitgrad.extend import custom_op, register_target, schedule, target_named

X = np.random.default_rng(0).standard_normal((37, 45)).astype(np.float32)


@pytest.fixture(autouse=True)
def _forget():
    yield
    devices.REGISTERED.clear()


def program(x):
    return (x @ x.T).softmax(-1)


def check(name):
    np.testing.assert_allclose(jg.jit(program, target=name)(X).numpy(), program(jg.Tensor(X)).numpy(), atol=1e-5)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "changes",
    [
        {"vector_bytes": 8, "vector_registers": 8, "l1_bytes": 4096, "l2_bytes": 4096, "max_scratch_bytes": 1 << 14},
        {"vector_bytes": 128, "vector_registers": 256, "cores": 4096, "max_arguments": 8},
    ],
)
def test_the_extremes_run_here(changes):
    name = f"extreme{changes['vector_bytes']}"
    register_target(replace(target_named("cpu"), name=name, **changes))
    check(name)
    (op := custom_op(lambda x: x)).lowering(name)(lambda x: -x)
    assert [jg.jit(op, target=each)(1.0).item() for each in (name, "cpu")] == [-1, 1]


@pytest.mark.needs_card
def test_a_card_runs_a_smaller_one():
    register_target(replace(target_named("sm_75"), name="little", cores=2))
    check("little")


def test_a_card_refuses_a_larger_one(monkeypatch):
    card = replace(devices.device_named("cuda"), target=lambda: target_named("sm_80"))
    monkeypatch.setitem(devices.DEVICES, "cuda", card)
    assert devices.running_target("cuda", "sm_75") == target_named("sm_75")
    assert devices.running_target("cuda", "neon") == target_named("sm_80")
    with pytest.raises(DeviceError, match="lacks the instructions of sm_90a, its max_scratch_bytes"):
        devices.running_target("cuda", "sm_90a")


@pytest.mark.cpu_only
def test_another_processor_can_be_inspected_but_not_run():
    foreign = "avx2" if "neon" in target_named("cpu").features else "neon"
    cpu, instruction = {"avx2": ("znver3", "vfmadd"), "neon": ("neoverse-v1", "fmla")}[foreign]
    mine = register_target(replace(target_named(foreign), name="mine", cpu=cpu))
    assert register_target(mine) == target_named("mine")
    assert instruction in jg.inspect_ir(program, X, level="target", target="mine")
    with pytest.raises(DeviceError, match="'mine' cannot run on this machine, which lacks the instructions of"):
        check("mine")


@pytest.mark.parametrize(
    ("base", "changes", "message"),
    [
        ("avx2", {"cpu": "zen9"}, "'zen9' is not a recognized processor"),
        ("avx2", {"cpu": "i386"}, "cannot compile for the cpu 'i386'"),
        ("avx2", {"features": {"avx9"}}, "avx9' is not a recognized feature"),
        ("avx2", {"features": {"-sse2"}}, "'-sse2' is none"),
        ("avx2", {"features": {"soft-float"}}, "no feature of a processor"),
        ("avx2", {"hertz": float("nan")}, "hertz must be from"),
        ("avx2", {"triple": "riscv64-unknown-linux-gnu"}, "x86_64 or aarch64"),
        ("avx2", {"name": "neon"}, "is taken"),
        ("avx2", {"vector_bytes": 24}, "power of two"),
        ("avx2", {"cores": 0}, "cores must be from 1"),
        ("avx2", {"l1_bytes": "32k"}, "l1_bytes must be of type int"),
        ("avx2", {"warp_size": 32}, "warp_size must be 1 on cpu"),
        ("avx2", {"device": "tpu"}, "device must be"),
        ("sm_80", {"cpu": "sm_200"}, "must be one of sm_75"),
        ("sm_80", {"capability": 90}, "capability of sm_80 is 80"),
        ("sm_80", {"features": {"ptx60"}}, "features are"),
    ],
)
def test_bad_records(base, changes, message):
    with pytest.raises(ValueError, match=message):
        register_target(replace(target_named(base), **{"name": "mine"} | changes))
    assert not devices.REGISTERED


@pytest.mark.cpu_only
def test_the_widest_masked_row_reads_only_zeros():
    register_target(replace(target_named("cpu"), name="widest", vector_bytes=128))
    widest = schedule(lambda nest: nest.vectorize(nest.axes[-1], 128))
    padded, x = jg.jit(lambda x: jg.pad(x, ((1, 1), (0, 0))), passes=widest, target="widest"), np.ones((3, 128))
    text = jg.inspect_ir(padded, x, level="llvm")
    assert "load <128 x double>" in text and f"[{128 * 8} x i8] zeroinitializer" in text
    np.testing.assert_array_equal(padded(x).numpy(), np.pad(x, ((1, 1), (0, 0))))
