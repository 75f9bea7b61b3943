"""The table of operators by name, joined from those of the topics. See `records.Operator`."""

from jitgrad.onnx.operators import elementwise, indexing, layers, reductions, shapes, windows
from jitgrad.onnx.records import Operator

_TOPICS = (elementwise, indexing, layers, reductions, shapes, windows)

OPERATORS: dict[str, Operator] = {name: operator for topic in _TOPICS for name, operator in topic.OPERATORS.items()}
