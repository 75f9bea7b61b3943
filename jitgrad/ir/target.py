"""What the compiler knows about a machine."""

from dataclasses import dataclass

_FAMILIES = {"avx512f": "avx512", "avx2": "avx2", "neon": "neon"}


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
    """On a GPU, the multiprocessors."""
    max_arguments: int = 256
    """How many buffers and sizes one kernel may take."""
    max_scratch_bytes: int = 64 << 20
    """How much scratch each thread has. On a GPU, how much shared memory each block may have."""
    hertz: float = 3e9
    memory_bandwidth: float = 40e9
    """Bytes a second, for all the cores together. These two only set the roofline that `analyze` goes by."""

    device: str = "cpu"
    """Either "cpu" or "cuda". The fields below describe a GPU."""
    capability: int = 0
    """The compute capability whose instructions may be used: 80 for 8.0. Only `cpu == "sm_90a"` has wgmma."""
    warp_size: int = 1
    max_threads: int = 1
    """In a block."""
    threads_per_core: int = 1
    registers_per_core: int = 0
    """Of 32 bits. The threads that are resident share them, and one thread has at most 255."""
    shared_bytes_per_core: int = 0
    """The resident blocks share them, and the driver takes 1 KB more for each."""

    @property
    def names(self) -> tuple[str, ...]:
        """What a pass or a lowering may call it, most specific first: its name, its instructions and its device."""
        families = [name for feature, name in _FAMILIES.items() if feature in self.features]
        own = () if self.name == self.device else (self.name,)
        return (*own, *([self.cpu] if self.is_gpu else families[:1]), self.device)

    @property
    def is_gpu(self) -> bool:
        """Whether its threads run in warps."""
        return self.warp_size > 1

    @property
    def is_ampere_or_later(self) -> bool:
        """Whether it has asynchronous copies, and bfloat16 in its conversions and on its tensor cores."""
        return self.capability >= 80

    @property
    def is_hopper_or_later(self) -> bool:
        """Whether it has clusters of blocks, and kernels that start while the one before them ends."""
        return self.capability >= 90
