"""The GPU's targets, the runtime's own kernels, and where parameters lie. None of it needs a card."""

import shutil
import struct
import subprocess

import numpy as np
import pytest

import jitgrad as jg
import jitgrad.nn.functional as F
from jitgrad import nn, optim
from jitgrad.engine.devices import target_named
from jitgrad.gpu import checks, loops, timing
from jitgrad.gpu.parameters import maps_offset
from jitgrad.gpu.targets import TARGETS, Card, target_of
from jitgrad.llvm.loader import assembly

needs_ptxas = pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas")


def cubin_of(ptx, target, folder):
    (folder / "in.ptx").write_text(ptx)
    subprocess.run(["ptxas", "-arch", target.cpu, "in.ptx", "-o", "out.cubin"], check=True, cwd=folder)
    return (folder / "out.cubin").read_bytes()


@pytest.mark.parametrize(
    ("capability", "instructions"), [(75, "sm_75"), (87, "sm_86"), (89, "sm_89"), (90, "sm_90a"), (120, "sm_90")]
)
def test_any_card_has_a_target(capability, instructions):
    target = target_of(Card(capability, 48, 1536, 100 << 10, 6 << 20, 1.5e9, 500e9))
    assert str(capability) in target.name and target.is_gpu
    assert f".target {instructions}\n" in assembly(checks.kernel_text(target), target)


def test_an_unknown_target_lists_those_of_both_devices():
    with pytest.raises(ValueError, match=r"unknown target 'sm_20'.*avx2.*sm_90a"):
        target_named("sm_20")


@needs_ptxas
@pytest.mark.parametrize("name", TARGETS)
def test_the_runtimes_kernels_assemble(name, tmp_path):
    target = TARGETS[name]
    assert cubin_of(
        assembly(checks.kernel_text(target) + timing.PAUSE + timing.lap_text(target) + loops.turn_text(target), target),
        target,
        tmp_path,
    )


@pytest.mark.parametrize("name", TARGETS)
def test_a_training_step_is_one_module_of_ptx(name, tmp_path):
    model = nn.Sequential(nn.Linear(64, 96), nn.LayerNorm(96), nn.Dropout(), nn.Linear(96, 10))
    optimizer = optim.Adam(model.parameters())

    def step(x, labels):
        F.cross_entropy(model(x), labels).backward()
        optimizer.step()

    ptx = jg.inspect_ir(step, np.ones((48, 64), np.float32), np.arange(48), level="target", target=name)
    assert ptx.count(".target") == ptx.count(f".target {name}\n") == 1 and ptx.count(".entry") > 5
    assert not shutil.which("ptxas") or cubin_of(ptx, TARGETS[name], tmp_path)


@needs_ptxas
@pytest.mark.parametrize("words", [1, 6, 7])
def test_tensor_maps_lie_where_ptxas_puts_them(words, tmp_path):
    text = f"define ptx_kernel void @k({'i64, ' * words} ptr byval([128 x i8]) align 64) {{ ret void }}"
    record = b"\x04\x17\x0c\0" + struct.pack("<IHH", 0, words, maps_offset(words))  # a parameter's number and offset
    assert record in cubin_of(assembly(text, TARGETS["sm_90a"]), TARGETS["sm_90a"], tmp_path)
