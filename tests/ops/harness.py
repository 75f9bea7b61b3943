"""Builds an operation's graph on parameters, checks that it is well formed, and runs it."""

import numpy as np

from jitgrad import ops
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.interpreter import evaluate
from jitgrad.ir.interpreter.numbers import from_storage, to_storage
from jitgrad.ir.payloads import Function, Param
from jitgrad.ir.uop import sink, toposort
from jitgrad.ir.verify import verify_graph
from jitgrad.rewrite import PatternMatcher, UPat, graph_rewrite
from jitgrad.settings import current_options
from tests.engine.running import job_for, run_native


def param(*shape, dtype=dtypes.float32, number=0):
    return UOp(Ops.PARAM, dtype, (), Param(number, shape))


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def as_nodes(value, inputs):
    """`value` with a parameter for each array in it, which `inputs` records."""
    if isinstance(value, np.ndarray):
        node = param(*value.shape, dtype=ops.as_dtype(value.dtype), number=len(inputs))
        inputs[node] = value
        return node
    if isinstance(value, dict):
        return {name: as_nodes(each, inputs) for name, each in value.items()}
    return type(value)(as_nodes(each, inputs) for each in value) if isinstance(value, tuple | list) else value


def _decomposed(node):
    inside = node.arg.decompose(*node.src)
    assert (inside.dtype, inside.shape) == (node.dtype, node.shape), node.arg
    return inside


_DECOMPOSE = PatternMatcher([(UPat(Ops.COMPOSITE, name="node"), _decomposed)])


def lowered(*roots):
    """The roots without composites, checked against what the compiler expects of a graph."""
    roots = graph_rewrite(sink(roots), _DECOMPOSE).src
    verify_graph(roots)
    for node in toposort(roots):
        if node.op in (Ops.REDUCE, Ops.CUMULATIVE) or (node.op is Ops.SCATTER and node.arg):
            assert node.src[0].dtype not in dtypes.HALVES
    return roots


def compute(roots, inputs=None, sizes=None):
    """In the interpreter, or as machine code if pytest was given a device other than the CPU."""
    roots, inputs = lowered(*roots), inputs or {}
    if current_options().device == "cpu":
        return evaluate(roots, inputs, sizes or {})
    params = {node: node.replace(arg=Param(number, node.shape)) for number, node in enumerate(inputs)}
    function = Function(tuple(params.values()), sink(roots).substitute(params).src)
    arrays = [to_storage(np.asarray(array), node.dtype) for node, array in inputs.items()]
    results = run_native(job_for(function), arrays, sizes)
    return [from_storage(result, root.dtype) for result, root in zip(results, roots, strict=True)]


def run(function, *arguments, **keywords):
    inputs = {}
    result = function(*as_nodes(arguments, inputs), **as_nodes(keywords, inputs))
    return compute([result], inputs)[0] if isinstance(result, UOp) else compute(result, inputs)


def assert_same(actual, expected):
    """Equal in shape, dtype and value, with floats to their dtype's rounding."""
    if isinstance(expected, tuple | list):
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other)
        return
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind == "f":
        tolerance = {2: 1e-3, 4: 1e-6, 8: 1e-12}[expected.itemsize]
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
    else:
        np.testing.assert_array_equal(actual, expected)


def assert_like_numpy(name, *arguments, **keywords):
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(*arguments, **keywords)
    assert_same(run(getattr(ops, name), *arguments, **keywords), expected)
