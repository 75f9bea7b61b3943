"""PyTorch, eagerly and under `torch.compile`."""

from types import SimpleNamespace

import torch
import torch._dynamo  # the optimizers import it on first use, which would count as their time and memory
import torch.nn.functional as F

from benchmarks.frameworks import (
    ELEMENTWISE,
    LAYERS,
    LEARNING_RATE,
    ChoosesLayout,
    Weights,
    functions_of,
    parameters_of,
    training_step,
)
from benchmarks.workloads.case import Case

XP = SimpleNamespace(
    **functions_of(torch, ELEMENTWISE),
    **functions_of(F, LAYERS) | {"relu": torch.relu},  # F.relu is a Python wrapper of this
    permute=torch.permute,
    unstack=torch.unbind,
    nchw=lambda x: x,
)


class Model(torch.nn.Module):
    """Freezing and export treat a weight as a constant only if a module holds it."""

    def __init__(self, case: Case, weights: Weights) -> None:
        super().__init__()
        self.program = case.program
        self.layers = torch.nn.ModuleDict({name: torch.nn.ParameterList(layer) for name, layer in weights.items()})

    def forward(self, *inputs):
        return self.program(XP, {name: tuple(layer) for name, layer in self.layers.items()}, *inputs)


class PyTorch(ChoosesLayout):
    xp = XP

    def build(self, seed):
        torch.set_num_threads(self.threads)
        return super().build(seed)

    def tensor(self, array, layout):
        last = self.channels_last and layout in ("image", "filter")
        order = torch.channels_last if last else torch.contiguous_format
        dtype = torch.bfloat16 if self.case.is_narrow else None
        # The copy is aligned as PyTorch's own tensors are.
        return torch.from_numpy(array).to(self.case.device, dtype, copy=True, memory_format=order)

    def weight(self, array, layout):
        return torch.nn.Parameter(self.tensor(array, layout), requires_grad=self.case.kind == "training")

    def numpy(self, result):
        return (result.float() if self.case.is_narrow else result).numpy(force=True)

    def synchronize(self):
        if self.case.device == "cuda":
            torch.cuda.synchronize()

    def mode(self):
        return torch.inference_mode(self.case.kind != "training")

    def eager(self, weights):
        return self.bind(weights)

    def compiled(self, weights):
        return self.bind(weights)

    def training(self, weights):
        optimizer = torch.optim.Adam(parameters_of(weights), lr=LEARNING_RATE, fused=True)
        return training_step(self.compiled(weights), optimizer)


class TorchCompile(PyTorch):
    style = "default"

    def compiled(self, weights):
        torch.compiler.reset()  # after eight recompiles of one function, it would silently run eagerly
        return torch.compile(Model(self.case, weights).eval(), fullgraph=True, dynamic=False, mode=self.style)


class CudaGraphs(TorchCompile):
    style = "reduce-overhead"
