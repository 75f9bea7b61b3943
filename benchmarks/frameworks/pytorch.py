"""PyTorch, eagerly and under `torch.compile`."""

from functools import partial
from types import SimpleNamespace

import torch
import torch._dynamo  # the optimizers import it on first use, which would count as their time and memory
import torch.nn.functional as F

from benchmarks.frameworks import (
    ARRAYS,
    ELEMENTWISE,
    LAYERS,
    LEARNING_RATE,
    ChoosesLayout,
    Weights,
    functions_of,
    parameters_of,
    squares_of,
    training_step,
)
from benchmarks.workloads.case import Case


def _scan(step, carry, xs, length=None):
    ys = []
    for x in [None] * length if xs is None else xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, None if y is None else torch.stack(ys)


def _lstm(x, *weights):
    state = (x.new_zeros(1, x.shape[1], weights[1].shape[1]),) * 2
    return torch.lstm(x, state, weights, True, 1, 0.0, torch.is_grad_enabled(), False, False)[0]


def _segment_sum(x, rows, count):
    return x.new_zeros(count, *x.shape[1:]).index_add_(0, rows, x)


XP = SimpleNamespace(
    **functions_of(torch, ELEMENTWISE),
    **functions_of(F, LAYERS) | {"relu": torch.relu},  # F.relu is a Python wrapper of this
    permute=torch.permute,
    **functions_of(torch, (*ARRAYS, "amin", "cumsum", "eye", "logsumexp", "sigmoid", "stack", "topk", "zeros")),
    **functions_of(F, ("conv1d", "relu6")),
    **functions_of(torch.func, ("grad", "vmap")),
    add_rows=lambda w, name, rows, values: w[name][0].index_add_(0, rows, values),
    astype=lambda x, name: x.to(getattr(torch, name)),
    bincount=lambda x, bins: torch.bincount(x, minlength=bins),
    concat_channels=lambda images: torch.cat(images, 1),
    lstm=_lstm,
    normal=torch.randn,
    resize=lambda x, size: F.interpolate(x, size, mode="bilinear"),
    scan=_scan,
    segment_sum=_segment_sum,
    unstack=torch.unbind,
    upsample=lambda x: F.interpolate(x, scale_factor=2),
    nchw=lambda x: x,
)


_LEARNING = ("training", "gradient")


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
        if self.case.device == "cuda":
            for name in ("eye", "normal", "zeros"):
                setattr(XP, name, partial(getattr(XP, name), device="cuda"))
            torch.backends.cudnn.allow_tf32 = False  # float32 is float32, as it is in PyTorch's products
        return super().build(seed)

    def tensor(self, array, layout):
        last = self.channels_last and layout in ("image", "filter")
        order = torch.channels_last if last else torch.contiguous_format
        dtype = torch.bfloat16 if self.case.is_narrow else None
        # The copy is aligned as PyTorch's own tensors are.
        return torch.from_numpy(array).to(self.case.device, dtype, copy=True, memory_format=order)

    def weight(self, array, layout):
        return torch.nn.Parameter(self.tensor(array, layout), requires_grad=self.case.kind in _LEARNING)

    def numpy(self, result):
        return (result.float() if self.case.is_narrow else result).numpy(force=True)

    def synchronize(self):
        if self.case.device == "cuda":
            torch.cuda.synchronize()

    def mode(self):
        if self.case.kind in _LEARNING:
            return torch.enable_grad()
        # In PyTorch 2.11, `torch.func.grad` gives zeros in inference mode.
        return torch.no_grad() if "grad" in self.case.program.__code__.co_names else torch.inference_mode()

    def eager(self, weights):
        return self.bind(weights)

    def compiled(self, weights):
        return self.bind(weights)

    def gradient(self, weights):
        forward = self.compiled(weights)

        def gradients(*inputs):
            free = [x.requires_grad_() for x in self.free(inputs)]
            return torch.autograd.grad(squares_of(forward(*inputs)), [*parameters_of(weights), *free])

        return gradients

    def training(self, weights):
        optimizer = torch.optim.Adam(parameters_of(weights), lr=LEARNING_RATE, fused=True)
        return training_step(self.compiled(weights), optimizer)


class TorchCompile(PyTorch):
    style = "default"

    def compiled(self, weights):
        torch.compiler.reset()  # after eight recompiles of one function, it would silently run eagerly
        compiler = partial(torch.compile, dynamic=False, mode=self.style)
        if "scan" not in self.case.program.__code__.co_names:
            return compiler(Model(self.case, weights).eval())
        # Unrolled, a loop would take minutes to compile, so its step is compiled.
        self.xp = SimpleNamespace(**vars(XP) | {"scan": lambda step, *rest: _scan(compiler(step), *rest)})
        return self.bind(weights)


class CudaGraphs(TorchCompile):
    style = "reduce-overhead"
