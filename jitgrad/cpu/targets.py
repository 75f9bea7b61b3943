"""The target records of CPUs: this machine's, and a typical one for each family of vector instructions."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from jitgrad.cpu.system import cache_bytes, usable_cores
from jitgrad.ir.target import Target
from jitgrad.llvm.loader import host_processor

_X86 = "x86_64-unknown-linux-gnu"
_SSE_FEATURES = frozenset({"sse", "sse2", "sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"})
_AVX2_FEATURES = _SSE_FEATURES | {"avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt"}
_AVX512_FEATURES = _AVX2_FEATURES | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

# The caches are those of Zen 3, Skylake-SP and Neoverse N1. The cores are fixed so that a named target gives the
# same schedules on every host.
_AVX2 = Target(
    name="avx2",
    triple=_X86,
    cpu="x86-64-v3",
    features=_AVX2_FEATURES,
    vector_bytes=32,
    vector_registers=16,
    l1_bytes=32 << 10,
    l2_bytes=512 << 10,
    cores=4,
)
_AVX512 = Target(
    name="avx512",
    triple=_X86,
    cpu="x86-64-v4",
    features=_AVX512_FEATURES,
    vector_bytes=64,
    vector_registers=32,
    l1_bytes=32 << 10,
    l2_bytes=1 << 20,
    cores=4,
)
_NEON = Target(
    name="neon",
    triple="aarch64-unknown-linux-gnu",
    cpu="generic",
    features=frozenset({"neon", "fp-armv8"}),
    vector_bytes=16,
    vector_registers=32,
    l1_bytes=64 << 10,
    l2_bytes=1 << 20,
    cores=4,
)
TARGETS = {target.name: target for target in (_AVX2, _AVX512, _NEON)}


@cache
def host_target() -> Target:
    """This machine, as it was when first asked."""
    processor = host_processor()
    features = processor.features
    if processor.triple.startswith(("aarch64", "arm64")):
        family = _NEON
        features |= _NEON.features  # They are part of the architecture, and not every system lists them.
    elif features >= _AVX512_FEATURES:
        family = _AVX512
    else:
        family = _AVX2 if "avx" in features else replace(_AVX2, vector_bytes=16)
    return replace(
        family,
        name="cpu",
        triple=processor.triple,
        cpu=processor.cpu,
        features=features,
        l1_bytes=cache_bytes(1) or family.l1_bytes,
        l2_bytes=cache_bytes(2) or family.l2_bytes,
        cores=usable_cores(),
    )
