"""Every workload, by group. Each is written once, against the namespace `xp` that `frameworks/` fills in.

A row is a workload's name. That of a program may go on with the words of its form, as in `lstm:large:gradient`.
"""

from dataclasses import replace
from itertools import product

from benchmarks.workloads import cuda, kernels, networks, programs
from benchmarks.workloads.case import Case, Draw

GROUPS = {
    "overhead": (kernels.three_operations, networks.small_mlp),
    "eager": (kernels.eager_operations,),
    "fused": (
        kernels.bias_gelu,
        kernels.black_scholes,
        kernels.softmax,
        kernels.add_layer_norm,
        kernels.standardise,
        kernels.gravity,
        kernels.nearest_centre,
        kernels.heat_stencil,
        kernels.transpose_add,
    ),
    "matmul": (
        kernels.large_matmul,
        kernels.small_matmul,
        kernels.batched_matmul,
        kernels.linear_gelu,
        kernels.matrix_vector,
    ),
    "conv": (kernels.conv_3x3, kernels.depthwise_3x3, kernels.blur_5x5, kernels.causal_attention),
    "models": (networks.resnet18, networks.encoder),
    "training": (networks.mlp_step, networks.cnn_step, networks.transformer_step),
    "programs": programs.PROGRAMS,
    "cuda": (
        cuda.cuda_black_scholes,
        cuda.cuda_softmax,
        cuda.cuda_layer_norm,
        cuda.cuda_gravity,
        cuda.cuda_matmul_bf16,
        cuda.cuda_matmul_f32,
        cuda.cuda_attention,
        cuda.cuda_encoder,
        cuda.cuda_mlp_step,
    ),
}
WORKLOADS = {workload.__name__: workload for group in GROUPS.values() for workload in group}
GROUP_OF = {workload.__name__: name for name, group in GROUPS.items() for workload in group}
SIZES = {"tiny": 0.01, "usual": 1, "large": 10}
MODES = {"jit": "compiled", "eager": "eager", "gradient": "gradient"}


def select(words: list[str]) -> list[str]:
    """The workloads that these names of workloads and groups stand for, in the table's order."""
    for word in words:
        if word not in WORKLOADS and word not in GROUPS:
            raise ValueError(f"no workload or group is called {word!r}; there are {', '.join([*GROUPS, *WORKLOADS])}")
    return [name for name, group in GROUP_OF.items() if name in words or group in words]


def rows_on(device: str) -> list[str]:
    """The rows of the race, which the programs are apart from."""
    return [name for name, group in GROUP_OF.items() if group != "programs" and draw_case(name, 0).device == device]


def in_forms(names: list[str], sizes: list[str], modes: list[str], device: str) -> list[str]:
    """The rows of programs in each of these sizes and modes that they have."""
    rows = [
        ":".join(word for word in (name, size, mode, device) if word not in ("usual", "jit", "cpu"))
        for mode, size, name in product(modes, sizes, names)
    ]
    return [row for row in rows if (case := draw_case(row, 0)).has_gradient or case.kind != "gradient"]


def group_of(row: str) -> str:
    name, *form = row.split(":")
    return ":".join([GROUP_OF[name], *form])


def draw_case(row: str, seed: int) -> Case:
    name, *form = row.split(":")
    if name not in WORKLOADS:
        raise ValueError(f"no workload is called {name!r}; there are {', '.join(WORKLOADS)}")
    case = WORKLOADS[name](Draw(seed, name, next((SIZES[word] for word in form if word in SIZES), 1)))
    if GROUP_OF[name] != "programs":
        return case
    kind = next((MODES[word] for word in form if word in MODES), "compiled")
    return replace(case, kind=kind, device="cuda" if "cuda" in form else "cpu", without=(*case.without, "tinygrad"))
