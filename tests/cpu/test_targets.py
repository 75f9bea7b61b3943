"""Target records, and the facts about the machine that go into the host's."""

import os
from dataclasses import replace

import pytest

from jitgrad.cpu import targets
from jitgrad.cpu.system import cache_bytes, usable_cores
from jitgrad.cpu.targets import host_target
from jitgrad.engine.devices import target_named
from jitgrad.llvm.loader import Processor
from tests.cpu.kernels import linux_only, on_host


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


def test_the_host_is_plausible():
    host = host_target()
    assert target_named("cpu") is target_named("host") is host
    assert 8 << 10 <= host.l1_bytes <= host.l2_bytes
    assert 1 <= host.cores <= os.cpu_count()


@pytest.mark.parametrize(("name", "width", "registers"), [("avx2", 32, 16), ("avx512", 64, 32), ("neon", 16, 32)])
def test_a_named_target_keeps_its_sizes_on_the_host(name, width, registers):
    target, host = target_named(name), host_target()
    assert (target.name, target.vector_bytes, target.vector_registers) == (name, width, registers)
    assert on_host(target) == replace(target, triple=host.triple, cpu=host.cpu, features=host.features)


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"unknown target 'avx3'.*cpu, cuda, avx2, avx512, neon"):
        target_named("avx3")


@pytest.mark.parametrize(
    ("triple", "features", "width", "registers"),
    [
        ("x86_64-unknown-linux-gnu", {"sse2"}, 16, 16),
        ("x86_64-unknown-linux-gnu", target_named("avx2").features, 32, 16),
        ("x86_64-unknown-linux-gnu", target_named("avx2").features | {"avx512f"}, 32, 16),
        ("x86_64-unknown-linux-gnu", target_named("avx512").features, 64, 32),
        ("aarch64-unknown-linux-gnu", {"neon", "sve"}, 16, 32),
        ("arm64-apple-darwin24.0.0", set(), 16, 32),
    ],
)
def test_the_hosts_vectors_follow_its_features(triple, features, width, registers, monkeypatch):
    monkeypatch.setattr(targets, "host_processor", lambda: Processor(triple, "any", frozenset(features), frozenset()))
    host = host_target.__wrapped__()
    assert (host.vector_bytes, host.vector_registers) == (width, registers)


@linux_only
def test_cache_sizes_are_those_for_data(tmp_path):
    caches = [("1", "Instruction", "32K"), ("1", "Data", "48K"), ("2", "Unified", "2M")]
    files = {
        f"sys/devices/system/cpu/cpu0/cache/index{number}/{name}": text
        for number, cache in enumerate(caches)
        for name, text in zip(("level", "type", "size"), cache, strict=True)
    }
    assert cache_bytes(1, tmp_path) is None
    lay_out(tmp_path, files)
    assert (cache_bytes(1, tmp_path), cache_bytes(2, tmp_path)) == (48 << 10, 2 << 20)


def _version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("", {}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "350000 100000"}, 3),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "200000 50000"}, 4),
        ("1:cpu:/", _version_1("cpu", "-1"), 16),
        ("2:cpuset:/other\n1:cpu,cpuacct:/a", _version_1("cpu,cpuacct/a", "500000"), 5),
        ("1:cpu,cpuacct:/docker/unseen", _version_1("cpu,cpuacct", "200000"), 2),
    ],
)
def test_cores_follow_affinity_and_quota(groups, files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(16)), raising=False)
    lay_out(tmp_path / "sys/fs/cgroup", files)
    assert usable_cores(lay_out(tmp_path, {"proc/self/cgroup": groups})) == cores
