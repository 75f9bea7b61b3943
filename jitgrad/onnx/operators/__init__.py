"""The table of operators by name, joined from those of the topics. See `records.Operator`."""

from jitgrad.onnx.operators import (
    attention,
    control,
    elementwise,
    indexing,
    layers,
    quantized,
    random,
    recurrent,
    reductions,
    resizing,
    sampling,
    selection,
    sequences,
    shapes,
    signals,
    windows,
)
from jitgrad.onnx.records import Operator

_TOPICS = (
    attention, control, elementwise, indexing, layers, quantized, random, recurrent, reductions, resizing, sampling,
    selection, sequences, shapes, signals, windows,
)  # fmt: skip

OPERATORS: dict[str, Operator] = {name: operator for topic in _TOPICS for name, operator in topic.OPERATORS.items()}
