"""The workloads for a GPU: the CPU's programs, at sizes that fill a large card and in the types that are used there."""

from dataclasses import replace

from benchmarks.workloads import kernels, networks
from benchmarks.workloads.case import Case, Draw, Values


def _on_card(case: Case, dtype: str = "float32") -> Case:
    def typed(arrays: tuple[Values, ...]) -> tuple[Values, ...]:
        return tuple(values if values.whole else replace(values, dtype=dtype) for values in arrays)

    weights = {name: typed(layer) for name, layer in case.weights.items()}
    return replace(case, inputs=typed(case.inputs), weights=weights, device="cuda")


def cuda_black_scholes(draw: Draw) -> Case:
    return _on_card(kernels.black_scholes(draw, 50_000_000))


def cuda_softmax(draw: Draw) -> Case:
    return _on_card(kernels.softmax(draw, 25_000, 4000))


def cuda_layer_norm(draw: Draw) -> Case:
    return _on_card(kernels.add_layer_norm(draw, 2400, draw.width(4000)), "bfloat16")


def cuda_gravity(draw: Draw) -> Case:
    return _on_card(kernels.gravity(draw, 24_000))


def cuda_matmul_bf16(draw: Draw) -> Case:
    """cuBLAS is several times slower on rows that are not whole multiples of 16 bytes."""
    return _on_card(kernels.matmul(draw.odd(5000), draw.width(5000), draw.width(5000)), "bfloat16")


def cuda_matmul_f32(draw: Draw) -> Case:
    return _on_card(kernels.matmul(draw.odd(3000), draw.near(3000), draw.near(3000)))


def cuda_attention(draw: Draw) -> Case:
    return _on_card(kernels.causal_attention(draw, (4, 16), 3000, 128), "bfloat16")


def cuda_encoder(draw: Draw) -> Case:
    return _on_card(networks.encoder(draw), "bfloat16")


def cuda_mlp_step(draw: Draw) -> Case:
    return _on_card(networks.mlp_step(draw))
