"""Takes a model's protocol buffer. Gives its graph as records, or names all that jitgrad cannot run."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from graphlib import CycleError, TopologicalSorter
from typing import Any, TypeAlias

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, defs, helper

from jitgrad.ir import UOp
from jitgrad.onnx.checks import MAX_DEPTH, require_keywords, require_schema, require_small_expansion, require_variant
from jitgrad.onnx.operators import OPERATORS
from jitgrad.onnx.records import Graph, Node, Operator, Port, Value
from jitgrad.onnx.tensors import NUMBERS, TensorReader, dtype_of
from jitgrad.onnx.translation import Step

Versions: TypeAlias = dict[str, int]
"""The operator set of each domain."""

NEWEST_OPSET = 29

_TYPE_ATTRIBUTES = {"to", "dtype", "output_dtype", "output_datatype", "output_type", "precision", "softmax_precision"}


def parse_model(model: ModelProto, reader: TensorReader) -> tuple[Graph, tuple[Port, ...], tuple[Port, ...]]:
    """The graph, the inputs that have no value in the file, and the outputs."""
    if not model.graph.output or not model.opset_import:
        raise ValueError("it has no graph with outputs, or names no operator set: it is cut short, or no ONNX model")
    require_small_expansion(model)
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    parser = _Parser(reader, functions).importing(model)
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


@dataclass(frozen=True)
class _Parser:
    reader: TensorReader
    functions: Mapping[tuple[str, str, str], FunctionProto]
    """The model's own."""
    versions: Versions = field(default_factory=dict)
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)
    """The attributes of the call, when a function's body is parsed."""
    depth: int = 0
    unsupported: set[str] = field(default_factory=set)

    def importing(self, owner: ModelProto | FunctionProto) -> _Parser:
        versions = self.versions | {_domain(each.domain): each.version for each in owner.opset_import}
        if versions.get("", 0) > (newest := min(NEWEST_OPSET, defs.onnx_opset_version())):
            raise NotImplementedError(f"jitgrad does not support opset {versions['']}; the newest is {newest}")
        return replace(self, versions=versions)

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
        constants = {}
        for dense in graph.initializer:
            with self.collecting():
                constants[dense.name] = self.reader.dense(dense)
        for sparse in graph.sparse_initializer:
            with self.collecting():
                constants[sparse.values.name] = self.reader.sparse(sparse)
        inputs = [value.name for value in graph.input if value.name not in constants]
        return self.body(inputs, [value.name for value in graph.output], graph.node, constants)

    def function(self, function: FunctionProto, arguments: Mapping[str, AttributeProto], outputs: int) -> Graph:
        """The body for one call. The onnx package's inliner would lose the attributes' defaults."""
        defaults = {each.name: each for each in function.attribute_proto}
        inner = replace(self.importing(function), arguments={**defaults, **arguments})
        return inner.body(function.input, function.output[:outputs], function.node, {})

    def body(self, inputs: Sequence[str], outputs: Sequence[str], protos: Iterable[NodeProto], constants: Any) -> Graph:
        if self.depth > MAX_DEPTH:
            raise ValueError(f"its subgraphs and functions nest over {MAX_DEPTH} deep")
        inner, nodes = replace(self, depth=self.depth + 1), []
        for proto in protos:
            with self.collecting():
                nodes.append(inner.node(proto))
        defined = {*inputs, *constants}
        for name in filter(None, (name for node in nodes for name in node.outputs)):
            if name in defined:
                raise ValueError(f"it gives {name!r} more than one value")
            defined.add(name)
        captures = frozenset(outputs).union(*(node.reads for node in nodes)) - defined
        return Graph(tuple(inputs), tuple(outputs), _in_order(nodes), constants, captures)

    def node(self, proto: NodeProto) -> Node:
        if bytes in map(type, (proto.op_type, proto.domain, *(each.name for each in proto.attribute))):
            raise ValueError("it is damaged: a name in it is not UTF-8")
        domain = _domain(proto.domain)
        name, version = f"{domain}.{proto.op_type}".lstrip("."), self.versions.get(domain, 0)
        label = f"the {name} node {proto.name or next(iter(proto.output), '')!r}"
        given = {each.name: self.arguments.get(each.ref_attr_name, each) for each in proto.attribute}
        given = {key: each for key, each in given.items() if not each.ref_attr_name and not key.startswith("_")}
        attributes: dict[str, Any] = {}
        if function := self.functions.get((proto.domain, proto.op_type, proto.overload)):
            operator: Operator = _call
            attributes["body"] = self.function(function, given, len(proto.output))
        else:
            for key, attribute in given.items():
                with self.collecting():
                    attributes[key] = self.attribute(key, attribute)
            operator = self.operator(name, label, proto, given)
            require_variant(name, version, proto.input, attributes)
        captured = (each.captures for each in attributes.values() if isinstance(each, Graph))
        reads = frozenset(filter(None, proto.input)).union(*captured)
        return Node(name, label, operator, version, tuple(proto.input), tuple(proto.output), attributes, reads)

    def operator(self, name: str, label: str, proto: NodeProto, given: Mapping[str, AttributeProto]) -> Operator:
        version = self.versions.get(domain := _domain(proto.domain), 0)
        schema = defs.get_schema(proto.op_type, version, domain) if defs.has(proto.op_type, version, domain) else None
        if schema is None or not (name in OPERATORS or is_expanded(schema)):
            raise NotImplementedError(f"{name} in opset {version}" if name in OPERATORS else name)
        require_schema(label, proto, given, schema)
        if name in OPERATORS:
            require_keywords(name, OPERATORS[name], given, schema)
            return OPERATORS[name]
        call = helper.make_node(proto.op_type, proto.input, proto.output, domain=domain)
        call.attribute.extend(given.values())
        for attribute, key in zip(call.attribute, given, strict=True):
            attribute.name = key
        return partial(_expansion, schema, call, self.versions)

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


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _extent(dimension: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dimension.HasField("dim_value"):
        return dimension.dim_value if dimension.dim_value >= 0 else None
    return None if dimension.dim_param in ("", "?", "-1", "None") else dimension.dim_param


def _call(step: Step, *inputs: Value, body: Graph) -> tuple[Value, ...]:
    return tuple(step.run(body, [*inputs, *[None] * (len(body.inputs) - len(inputs))]))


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
    parser = _Parser(TensorReader(None), {}, imports)
    graph = parser.function(function, defaults | {each.name: each for each in call.attribute}, step.outputs)
    parser.finish()
    return _call(step, *inputs, body=graph)


def _type_of(value: Value) -> onnx.TypeProto:
    if isinstance(value, UOp):
        shape = [extent if isinstance(extent, int) else None for extent in value.shape]
        return helper.make_tensor_type_proto(NUMBERS[value.dtype], shape)
    return helper.make_sequence_type_proto(_type_of(value[0])) if value else onnx.TypeProto()
