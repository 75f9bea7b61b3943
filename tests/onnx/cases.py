"""Runs the onnx package's node cases: `python -m tests.onnx.cases [PATTERN [FORM]]` prints the tally by outcome.

A case is plain if all its inputs and outputs are tensors of bool, integers, or floats of 16, 32 or 64 bits.
"""

import re
import sys
import warnings
from collections import defaultdict
from functools import cache

import numpy as np
import onnx
from onnx import TensorProto
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from jitgrad.onnx import backend
from jitgrad.onnx.checks import all_nodes
from jitgrad.onnx.tensors import DTYPES

PLAIN_TYPES = DTYPES.keys() - {TensorProto.BFLOAT16}
RANDOM = {"Bernoulli", "Dropout", "RandomUniformLike"}
ROUNDINGS = 2


@cache
def all_cases():
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return {case.name: case for case in load_model_tests(kind="node")}


def is_plain(case):
    graph = case.model.graph
    return all(value.type.tensor_type.elem_type in PLAIN_TYPES for value in (*graph.input, *graph.output))


def operators_of(case):
    return {node.op_type for node in all_nodes(case.model.graph.node)}


def _arrays(values):
    return [onnx.numpy_helper.to_array(each) if isinstance(each, TensorProto) else np.asarray(each) for each in values]


def _is_rounding(got, expected):
    """Whether they are floats, and apart by no more than a few units in the last place of the largest."""
    if expected.dtype.kind != "f":
        return False
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(got, expected, 0, ROUNDINGS * float(np.finfo(expected.dtype).eps) * float(largest), True)


def _is_another_draw(case, got, expected):
    """Whether they differ only in which elements a draw has set to zero."""
    both = (got != 0) & (expected != 0)
    return bool(operators_of(case) & RANDOM) and np.allclose(got[both], expected[both], case.rtol, 0)


def as_given(model, inputs):
    return model, inputs


def with_constants(model, inputs):
    """As in a real model, only the first input is left to run time."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for value, array in zip(model.graph.input[1:], inputs[1:], strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
    return model, inputs[:1]


def with_dynamic_axes(model, inputs):
    """The inputs that are floats have no fixed extents, and the others are constants."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for value, array in zip(model.graph.input, inputs, strict=True):
        for dimension in value.type.tensor_type.shape.dim if array.dtype.kind == "f" else ():
            dimension.Clear()
        if array.dtype.kind != "f":
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
    return model, [array for array in inputs if array.dtype.kind == "f"]


FORMS = {form.__name__: form for form in (as_given, with_constants, with_dynamic_axes)}


def outcome(case, form=as_given, device="CPU"):
    """One of "passed" (by the onnx package's own comparison), "refused", "rounding", "random" and "wrong"; and why."""
    try:
        backend.prepare(case.model)
    except NotImplementedError as error:
        return "refused", str(error).partition("support ")[2]
    found = "passed", ""
    for inputs, outputs in case.data_sets:
        results = backend.run_model(*form(case.model, _arrays(inputs)), device)
        for got, expected in zip(results, _arrays(outputs), strict=True):
            try:
                Runner.assert_similar_outputs([expected], [got], case.rtol, case.atol)
            except AssertionError as error:
                if (got.shape, got.dtype) != (expected.shape, expected.dtype):
                    return "wrong", f"{got.dtype} {got.shape} for {expected.dtype} {expected.shape}"
                if _is_rounding(got, expected):
                    found = "rounding", f"{np.nanmax(np.abs(got - expected)):.1e} off in {got.dtype}"
                elif _is_another_draw(case, got, expected):
                    found = "random", "other elements are zero"
                else:
                    return "wrong", " ".join(str(error).split())
    return found


def main(pattern="", form="as_given"):
    tallies = {True: defaultdict(list), False: defaultdict(list)}
    for name, case in all_cases().items():
        if re.search(pattern, name):
            try:
                kind, reason = outcome(case, FORMS[form])
            except Exception as error:
                kind, reason = "failed", f"{type(error).__name__}: {error}"
            tallies[is_plain(case)][kind].append(name)
            if kind != "passed" and (kind != "refused" or is_plain(case)):
                print(f"{kind}: {name}: {reason}", flush=True)
    for plain, tally in tallies.items():
        counts = ", ".join(f"{len(names)} {kind}" for kind, names in sorted(tally.items(), key=lambda x: -len(x[1])))
        print(f"{sum(map(len, tally.values()))} {'plain' if plain else 'other'} cases: {counts}")
    return any("wrong" in tally or "failed" in tally for tally in tallies.values())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
