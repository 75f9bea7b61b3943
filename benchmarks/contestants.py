"""Who races, and how to get a contestant's version of a workload. Only the framework asked for is imported."""

import os
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from benchmarks.frameworks import Framework, Function
from benchmarks.workloads import draw_case
from benchmarks.workloads.case import Kind

US = "jitgrad"


@dataclass(frozen=True)
class Contestant:
    module: str
    adapter: str
    packages: tuple[str, ...]
    """What must be installed. The first is the framework itself."""
    kinds: tuple[Kind, ...] = ("compiled", "eager", "training", "gradient")
    environment: dict[str, str] = field(default_factory=dict)
    devices: tuple[str, ...] = ("cpu",)

    @property
    def missing(self) -> list[str]:
        return [package for package in self.packages if find_spec(package) is None]

    def framework(self) -> type[Framework]:
        return getattr(import_module(f"benchmarks.frameworks.{self.module}"), self.adapter)


DEVICES = ("cpu", "cuda")
_FREEZING = {"TORCHINDUCTOR_FREEZING": "1"}
_COMPILED: tuple[Kind, ...] = ("compiled", "training", "gradient")
CONTESTANTS = {
    US: Contestant("jitgrad", "Jitgrad", ("jitgrad",), devices=DEVICES),
    "pytorch": Contestant("pytorch", "PyTorch", ("torch",), devices=DEVICES),
    "torch.compile": Contestant("pytorch", "TorchCompile", ("torch",), _COMPILED, _FREEZING, DEVICES),
    "cuda-graphs": Contestant("pytorch", "CudaGraphs", ("torch",), _COMPILED, _FREEZING, ("cuda",)),
    "jax": Contestant("jax", "Jax", ("jax",), environment={"JAX_PLATFORMS": "cpu"}),
    "onnxruntime": Contestant("onnxruntime", "OnnxRuntime", ("onnxruntime", "onnxscript", "torch"), ("compiled",)),
    "tinygrad": Contestant("tinygrad", "Tinygrad", ("tinygrad",), environment={"DEV": "CPU"}),
}
PEERS = [name for name in CONTESTANTS if name != US]


def load(name: str, seed: int = 0) -> tuple[Function, tuple[Any, ...]]:
    """jitgrad's function for a workload, and the arguments that the race calls it with."""
    return CONTESTANTS[US].framework()(draw_case(name, seed), os.cpu_count() or 1).build(seed)
