"""What the compiler knows about a machine."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """Schedules read the sizes; only the emitter and the maths functions read what names the instruction set."""

    name: str
    triple: str
    cpu: str
    features: frozenset[str]
    """LLVM's names of the features that are on, such as "avx512f"."""
    vector_bytes: int
    vector_registers: int
    l1_bytes: int
    l2_bytes: int
    """Both caches are one core's, for data."""
    cores: int
    max_arguments: int = 256
    """How many buffers and sizes one kernel may take."""
    max_scratch_bytes: int = 64 << 20
    """How much scratch each thread has."""
