"""Takes a model's protocol buffer. Gives its graph as records, or names all that jitgrad cannot run."""

from __future__ import annotations

import heapq
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, TypeAlias

import onnx
import onnx.inliner
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, defs, helper

from jitgrad.ir import UOp
from jitgrad.onnx.operators import OPERATORS
from jitgrad.onnx.records import Graph, Node, Operator, Port, Value
from jitgrad.onnx.tensors import NUMBERS, TensorReader, dtype_of
from jitgrad.onnx.translation import Step

Versions: TypeAlias = dict[str, int]
"""The operator set of each domain."""

NEWEST_OPSET = 29
MAX_DEPTH = 24
"""Of subgraphs. Protocol buffers nest 100 deep at most, and a subgraph takes three of those levels."""
MAX_NODES = 1_000_000
"""With local functions inlined. The largest language models have some tens of thousands."""

_TYPE_ATTRIBUTES = {"to", "dtype", "output_dtype", "output_datatype", "output_type", "precision", "softmax_precision"}
_specification = lru_cache(maxsize=256)(inspect.getfullargspec)


def parse_model(model: ModelProto, path: Path | None) -> tuple[Graph, tuple[Port, ...], tuple[Port, ...]]:
    """The graph, the inputs that have no value in the file, and the outputs."""
    if not model.graph.output or not model.opset_import:
        raise ValueError("it has no graph with outputs, or names no operator set: it is cut short, or no ONNX model")
    if model.functions:
        _require_small_expansion(model)
        model = onnx.inliner.inline_local_functions(model)
    parser = _Parser(_versions(model), TensorReader(path))
    graph = parser.graph(model.graph)
    inputs = parser.ports(value for value in model.graph.input if value.name not in graph.constants)
    outputs = parser.ports(model.graph.output)
    parser.finish()
    if graph.captures:
        raise ValueError(f"nothing in it gives {', '.join(map(repr, sorted(graph.captures)))}, which it reads")
    return graph, inputs, outputs


def is_expanded(schema: defs.OpSchema) -> bool:
    """Whether the onnx package defines the operator by others."""
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def all_nodes(nodes: Iterable[NodeProto]) -> list[NodeProto]:
    """The nodes, and those of their subgraphs."""
    found = list(nodes)
    for node in found:
        found += [inner for attribute in node.attribute for inner in attribute.g.node]
    return found


def _require_small_expansion(model: ModelProto) -> None:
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


def _in_order(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Each after those that it reads, and otherwise as the file has them."""
    makers = {name: number for number, node in enumerate(nodes) for name in node.outputs if name}
    sorter = TopologicalSorter({n: [makers[x] for x in node.reads if x in makers] for n, node in enumerate(nodes)})
    try:
        sorter.prepare()
    except CycleError as error:
        raise ValueError(f"{nodes[error.args[1][0]].label} depends on its own result") from None
    ready: list[int] = []
    order = []
    while sorter.is_active():
        for number in sorter.get_ready():
            heapq.heappush(ready, number)
        order.append(nodes[ready[0]])
        sorter.done(heapq.heappop(ready))
    return tuple(order)


class _Parser:
    def __init__(
        self, versions: Versions, reader: TensorReader, arguments: Mapping[str, AttributeProto] | None = None
    ) -> None:
        self.versions, self.reader = versions, reader
        self.arguments = arguments or {}
        """The attributes of the call, when a function's body is parsed."""
        self.unsupported: set[str] = set()
        self.depth = 0
        if self.versions.get("", 0) > (newest := min(NEWEST_OPSET, defs.onnx_opset_version())):
            raise NotImplementedError(f"jitgrad does not support opset {self.versions['']}; the newest is {newest}")

    @contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            yield
        except NotImplementedError as error:
            self.unsupported.add(str(error))

    def finish(self) -> None:
        if self.unsupported:
            raise NotImplementedError(f"jitgrad does not support {', '.join(sorted(self.unsupported))}")

    def ports(self, values: Iterable[onnx.ValueInfoProto]) -> tuple[Port, ...]:
        ports = []
        for value in values:
            with self.collecting():
                if (kind := value.type.WhichOneof("value")) not in ("tensor_type", None):
                    raise NotImplementedError(f"a model's inputs and outputs of {kind.replace('_', ' ')}")
                tensor = value.type.tensor_type
                if not tensor.elem_type:
                    raise ValueError(f"its input or output {value.name!r} has no element type")
                shape = tuple(map(_extent, tensor.shape.dim)) if tensor.HasField("shape") else None
                ports.append(Port(value.name, dtype_of(tensor.elem_type), shape))
        return tuple(ports)

    def graph(self, graph: GraphProto) -> Graph:
        if self.depth > MAX_DEPTH:
            raise ValueError(f"its subgraphs nest over {MAX_DEPTH} deep")
        constants = {}
        for dense in graph.initializer:
            with self.collecting():
                constants[dense.name] = self.reader.dense(dense)
        for sparse in graph.sparse_initializer:
            with self.collecting():
                constants[sparse.values.name] = self.reader.sparse(sparse)
        inputs = [value.name for value in graph.input if value.name not in constants]
        return self.body(inputs, [value.name for value in graph.output], graph.node, constants)

    def body(self, inputs: Sequence[str], outputs: Sequence[str], protos: Iterable[NodeProto], constants: Any) -> Graph:
        self.depth += 1
        nodes: list[Node] = []
        for proto in protos:
            with self.collecting():
                nodes.append(self.node(proto))
        self.depth -= 1
        defined = {*inputs, *constants}
        for name in filter(None, (name for node in nodes for name in node.outputs)):
            if name in defined:
                raise ValueError(f"it gives {name!r} more than one value")
            defined.add(name)
        captures = frozenset(outputs).union(*(node.reads for node in nodes)) - defined
        return Graph(tuple(inputs), tuple(outputs), _in_order(nodes), constants, captures)

    def node(self, proto: NodeProto) -> Node:
        domain = _domain(proto.domain)
        name, version = f"{domain}.{proto.op_type}".lstrip("."), self.versions.get(domain, 0)
        label = f"the {name} node {proto.name or next(iter(proto.output), '')!r}"
        given = {each.name: self.arguments.get(each.ref_attr_name, each) for each in proto.attribute}
        given = {key: each for key, each in given.items() if not each.ref_attr_name and not key.startswith("_")}
        attributes = {}
        for key, attribute in given.items():
            with self.collecting():
                attributes[key] = self.attribute(key, attribute)
        schema = defs.get_schema(proto.op_type, version, domain) if defs.has(proto.op_type, version, domain) else None
        if schema is None or not (name in OPERATORS or is_expanded(schema)):
            raise NotImplementedError(f"{name} in opset {version}" if name in OPERATORS else name)
        _require_schema(label, proto, given, schema)
        operator: Operator
        if name in OPERATORS:
            operator = OPERATORS[name]
            if unknown := given.keys() - (schema.attributes.keys() & _keywords(operator, schema)):
                raise NotImplementedError(f"{name} with the attribute {min(unknown)}")
        else:
            call = helper.make_node(proto.op_type, proto.input, proto.output, domain=domain)
            call.attribute.extend(given.values())
            for attribute, key in zip(call.attribute, given, strict=True):
                attribute.name = key
            operator = partial(_expansion, schema, call, self.versions)
        if (variant := _refused_variant(name, version, proto.input, attributes)) is not None:
            raise NotImplementedError(f"{name} with {variant}")
        captured = (each.captures for each in attributes.values() if isinstance(each, Graph))
        reads = frozenset(filter(None, proto.input)).union(*captured)
        return Node(name, label, operator, version, tuple(proto.input), tuple(proto.output), attributes, reads)

    def attribute(self, name: str, attribute: AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        match value:
            case GraphProto():
                return self.graph(value)
            case onnx.TensorProto():
                return self.reader.dense(value)
            case onnx.SparseTensorProto():
                return self.reader.sparse(value)
            case int() if name in _TYPE_ATTRIBUTES:
                return dtype_of(value) if value else None
            case bytes():
                return value.decode(errors="replace")
            case list():
                return tuple(each.decode(errors="replace") if isinstance(each, bytes) else each for each in value)
        return value


def _versions(owner: ModelProto | FunctionProto) -> Versions:
    return {_domain(each.domain): each.version for each in owner.opset_import}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _keywords(operator: Operator, schema: defs.OpSchema) -> set[str]:
    spec = _specification(operator)
    return set(schema.attributes) if spec.varkw else {*spec.args, *spec.kwonlyargs}


def _refused_variant(name: str, version: int, inputs: Sequence[str], attributes: Mapping[str, Any]) -> str | None:
    if name == "Scan" and version == 8 and inputs[0]:
        return "sequence_lens"
    # ONNX's reference counts the taps of a window that overhang the padding, and ONNX Runtime does not. Without
    # dilations, PyTorch's exports need the latter.
    overhangs = attributes.get("ceil_mode") and attributes.get("count_include_pad")
    if name == "AveragePool" and overhangs and max(attributes.get("dilations") or (1,)) > 1:
        return "dilations, ceil_mode and count_include_pad together"
    return None


def _extent(dimension: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dimension.HasField("dim_value"):
        return dimension.dim_value if dimension.dim_value >= 0 else None
    return None if dimension.dim_param in ("", "?", "-1", "None") else dimension.dim_param


def _require_schema(label: str, node: NodeProto, given: Mapping[str, AttributeProto], schema: defs.OpSchema) -> None:
    if not schema.min_input <= len(node.input) <= schema.max_input or len(node.output) > schema.max_output:
        raise ValueError(f"{label} cannot have {len(node.input)} inputs and {len(node.output)} outputs")
    for name, formal in zip(node.input, schema.inputs, strict=False):
        if not name and formal.option == formal.option.Single:
            raise ValueError(f"{label} lacks its input {formal.name}")
    for name, expected in schema.attributes.items():
        if given[name].type != int(expected.type) if name in given else expected.required:
            raise ValueError(f"{label} needs the attribute {name} of type {expected.type.name}")


def _expansion(
    schema: Any, call: NodeProto, imports: Versions, step: Step, /, *inputs: Value, **_: Any
) -> tuple[Value, ...]:
    """The operator of a node that the onnx package defines as a function, which may depend on the inputs' types."""
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((each for each in versions if each <= step.version), default=min(versions))
    if schema.has_context_dependent_function:
        types = [_type_of(value).SerializeToString() for value in inputs]
        body = schema.get_context_dependent_function_with_opset_version(version, call.SerializeToString(), types)
    else:
        body = schema.get_function_with_opset_version(version)
    function = FunctionProto.FromString(body)
    if not function.output:
        raise ValueError("the onnx package does not define it for these attributes and inputs")
    defaults = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}
    arguments = defaults | {each.name: each for each in call.attribute}
    parser = _Parser(imports | _versions(function), TensorReader(None), arguments)
    graph = parser.body(function.input, function.output[: step.outputs], function.node, {})
    parser.finish()
    return tuple(step.run(graph, [*inputs, *[None] * (len(graph.inputs) - len(inputs))]))


def _type_of(value: Value) -> onnx.TypeProto:
    if isinstance(value, UOp):
        shape = [extent if isinstance(extent, int) else None for extent in value.shape]
        return helper.make_tensor_type_proto(NUMBERS[value.dtype], shape)
    return helper.make_sequence_type_proto(_type_of(value[0])) if value else onnx.TypeProto()
