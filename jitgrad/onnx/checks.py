"""Takes parts of a model's protocol buffer, and raises for those that are inconsistent, too large or unsupported."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import Any

from onnx import AttributeProto, ModelProto, NodeProto, defs

from jitgrad.onnx.records import Operator

MAX_DEPTH = 24
"""Of subgraphs and functions. Protocol buffers nest 100 deep at most, and a subgraph takes three of those levels."""
MAX_NODES = 1_000_000
"""With local functions expanded. The largest language models have some tens of thousands."""

_specification = lru_cache(maxsize=256)(inspect.getfullargspec)


def all_nodes(nodes: Iterable[NodeProto]) -> list[NodeProto]:
    """The nodes, and those of their subgraphs."""
    found = list(nodes)
    for node in found:
        found += [inner for attribute in node.attribute for inner in attribute.g.node]
    return found


def require_small_expansion(model: ModelProto) -> None:
    bodies: dict[Any, Any] = {(each.domain, each.name, each.overload): each.node for each in model.functions}
    calls = {
        key: [(node.domain, node.op_type, node.overload) for node in all_nodes(nodes)]
        for key, nodes in (bodies | {None: model.graph.node}).items()
    }
    sizes: dict[Any, int] = {}
    depths: dict[Any, int] = {}
    try:
        for key in TopologicalSorter(calls).static_order():
            sizes[key] = sum(sizes[callee] for callee in calls[key]) if key in calls else 1
            depths[key] = max((depths[callee] + 1 for callee in calls.get(key, ())), default=0)
            if sizes[key] > MAX_NODES or depths[key] > MAX_DEPTH:
                raise ValueError(f"its functions nest over {MAX_DEPTH} deep, or expand to over {MAX_NODES:,} nodes")
    except CycleError as error:
        raise ValueError(f"its function {error.args[1][0][1]!r} calls itself") from None


def require_keywords(name: str, operator: Operator, given: Iterable[str], schema: defs.OpSchema) -> None:
    taken = _specification(operator)
    for key in sorted(given):
        if key not in schema.attributes or not (taken.varkw or key in taken.args + taken.kwonlyargs):
            raise NotImplementedError(f"{name} with the attribute {key}")


def require_variant(name: str, version: int, inputs: Sequence[str], attributes: Mapping[str, Any]) -> None:
    if name == "Scan" and version == 8 and inputs[0]:
        raise NotImplementedError("Scan with sequence_lens")
    # ONNX's reference counts the taps of a window that overhang the padding, and ONNX Runtime does not. Without
    # dilations, PyTorch's exports need the latter.
    overhangs = attributes.get("ceil_mode") and attributes.get("count_include_pad")
    if name == "AveragePool" and overhangs and max(attributes.get("dilations") or (1,)) > 1:
        raise NotImplementedError("AveragePool with dilations, ceil_mode and count_include_pad together")


def require_schema(label: str, node: NodeProto, given: Mapping[str, AttributeProto], schema: defs.OpSchema) -> None:
    if not schema.min_input <= len(node.input) <= schema.max_input or len(node.output) > schema.max_output:
        raise ValueError(f"{label} cannot have {len(node.input)} inputs and {len(node.output)} outputs")
    for name, formal in zip(node.input, schema.inputs, strict=False):
        if not name and formal.option == formal.option.Single:
            raise ValueError(f"{label} lacks its input {formal.name}")
    declared: Mapping[str, Any] = schema.attributes
    for name, expected in declared.items():
        if given[name].type != int(expected.type) if name in given else expected.required:
            raise ValueError(f"{label} needs the attribute {name} of type {expected.type.name}")
