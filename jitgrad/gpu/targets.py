"""The target records of NVIDIA's GPUs: one for any card's facts, and a typical card for each set of instructions."""

from __future__ import annotations

from dataclasses import dataclass

from jitgrad.ir.target import Target

OLDEST_CAPABILITY = 75
# Any later card runs the PTX of an earlier capability. The exception is sm_90a, which is for Hopper alone.
INSTRUCTION_SETS = (75, 80, 86, 89, 90)
_PTX_VERSION = "ptx80"  # the first with sm_90a; it needs a driver for CUDA 12.0
_RESERVED_SHARED_BYTES = 1024  # for each block, from sm_80
_RESIDENT_BLOCKS = {75: 16, 80: 32, 86: 16, 89: 24, 90: 32}
_SCHEDULERS, _REGISTER_UNIT, _SHARED_UNIT = 4, 256, 128
"""Each of a multiprocessor's schedulers has a quarter of the registers. Warps and blocks are given whole units."""


@dataclass(frozen=True)
class Card:
    """What the driver reports of a card."""

    capability: int
    multiprocessors: int
    threads_per_multiprocessor: int
    shared_bytes_per_multiprocessor: int
    l2_bytes: int
    hertz: float
    memory_bandwidth: float


def target_of(card: Card) -> Target:
    capability = max(each for each in INSTRUCTION_SETS if each <= card.capability)
    name, cpu = (f"sm_{each}" + "a" * (card.capability == 90) for each in (card.capability, capability))
    shared_bytes = card.shared_bytes_per_multiprocessor
    return Target(
        name=name,
        triple="nvptx64-nvidia-cuda",
        cpu=cpu,
        features=frozenset({_PTX_VERSION}),
        vector_bytes=16,
        vector_registers=63,  # a thread's 255 registers, four to a vector
        l1_bytes=shared_bytes,  # the two are one memory, divided as a kernel asks
        l2_bytes=card.l2_bytes // card.multiprocessors,
        cores=card.multiprocessors,
        max_scratch_bytes=shared_bytes - _RESERVED_SHARED_BYTES * (capability >= 80),
        hertz=card.hertz,
        memory_bandwidth=card.memory_bandwidth,
        device="cuda",
        capability=capability,
        warp_size=32,
        max_threads=1024,
        threads_per_core=card.threads_per_multiprocessor,
        registers_per_core=64 << 10,
        shared_bytes_per_core=shared_bytes,
    )


def occupancy(target: Target, threads: int, registers: int, shared_bytes: int) -> float:
    """The share of a multiprocessor's warps that can be resident, in blocks of so many threads."""
    warps, most_warps = -(-threads // target.warp_size), target.threads_per_core // target.warp_size
    warp_units = max(-(-registers * target.warp_size // _REGISTER_UNIT), 1)
    register_warps = target.registers_per_core // _SCHEDULERS // _REGISTER_UNIT // warp_units * _SCHEDULERS
    block_units = max(-(-(shared_bytes + target.shared_bytes_per_core - target.max_scratch_bytes) // _SHARED_UNIT), 1)
    shared_blocks = target.shared_bytes_per_core // _SHARED_UNIT // block_units
    blocks = min(most_warps // warps, register_warps // warps, shared_blocks, _RESIDENT_BLOCKS[target.capability])
    return blocks * warps / most_warps


_T4 = Card(75, 40, 1024, 64 << 10, 4 << 20, 1.59e9, 320e9)
_A100 = Card(80, 108, 2048, 164 << 10, 40 << 20, 1.41e9, 1555e9)
_H100 = Card(90, 132, 2048, 228 << 10, 50 << 20, 1.98e9, 3352e9)
TARGETS = {target.name: target for target in map(target_of, (_T4, _A100, _H100))}
