"""Every workload, by group. Each is written once, against the namespace `xp` that `frameworks/` fills in."""

from benchmarks.workloads import cuda, kernels, networks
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


def select(words: list[str]) -> list[str]:
    """The workloads that these names of workloads and groups stand for, in the table's order."""
    for word in words:
        if word not in WORKLOADS and word not in GROUPS:
            raise ValueError(f"no workload or group is called {word!r}; there are {', '.join([*GROUPS, *WORKLOADS])}")
    return [name for name, group in GROUP_OF.items() if name in words or group in words]


def rows_on(device: str) -> list[str]:
    return [name for name in WORKLOADS if draw_case(name, 0).device == device]


def draw_case(name: str, seed: int) -> Case:
    if name not in WORKLOADS:
        raise ValueError(f"no workload is called {name!r}; there are {', '.join(WORKLOADS)}")
    return WORKLOADS[name](Draw(seed, name))
