"""Operators that draw at random. Like all draws they follow `manual_seed`, and so leave a node's own seed aside."""

from __future__ import annotations

from collections.abc import Sequence

from jitgrad import ops
from jitgrad.ir import DType, UOp, dtypes
from jitgrad.ir.payloads import Index
from jitgrad.onnx.operators.common import scalar
from jitgrad.onnx.records import Operator
from jitgrad.onnx.translation import Step
from jitgrad.ops import nodes


def _normal(
    step: Step, shape: Sequence[Index], dtype: DType | None = None, mean: float = 0, scale: float = 1, seed: float = 0
) -> UOp:
    return ops.normal(*step.draw(), shape, dtype) * scale + mean


def _uniform(
    step: Step, shape: Sequence[Index], dtype: DType | None = None, low: float = 0, high: float = 1, seed: float = 0
) -> UOp:
    return ops.uniform(*step.draw(), shape, dtype) * (high - low) + low


def _like(operator: Operator) -> Operator:
    return lambda step, x, dtype=None, **settings: operator(step, x.shape, dtype or x.dtype, **settings)


def _bernoulli(step: Step, chances: UOp, dtype: DType | None = None, seed: float = 0) -> UOp:
    wide = nodes.widen(chances)
    return (_uniform(step, wide.shape, wide.dtype) < wide).cast(dtype or chances.dtype)


def _multinomial(step: Step, logits: UOp, dtype: DType | None = None, sample_size: int = 1, seed: float = 0) -> UOp:
    """The class whose logit is greatest once Gumbel's noise is added."""
    noise = -ops.log(-ops.log(_uniform(step, (logits.shape[0], sample_size, logits.shape[1]))))
    return ops.argmax(ops.add(nodes.insert_axis(logits, 1), noise), 2).cast(dtype or dtypes.int32)


def _dropout(
    step: Step, x: UOp, ratio: UOp | float | None = None, training_mode: UOp | None = None, seed: int = 0
) -> tuple[UOp, UOp]:
    if training_mode is None or not step.integer(training_mode):
        return x, nodes.full(x.shape, 1, dtypes.bool if step.version >= 10 else x.dtype)
    chance = scalar(ratio).cast(dtypes.float32) if isinstance(ratio, UOp) else UOp.const(dtypes.float32, 0.5)
    kept = chance <= _uniform(step, x.shape)
    return ops.multiply(x, kept.where(1 / (1 - chance), 0)).cast(x.dtype), kept


OPERATORS: dict[str, Operator] = {
    "Bernoulli": _bernoulli,
    "Dropout": _dropout,
    "Multinomial": _multinomial,
    "RandomNormal": _normal,
    "RandomNormalLike": _like(_normal),
    "RandomUniform": _uniform,
    "RandomUniformLike": _like(_uniform),
}
