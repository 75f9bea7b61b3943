"""Runs the onnx package's node cases: `python -m tests.onnx.cases [PATTERN]` prints the tally by outcome.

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
from jitgrad.onnx.parsing import all_nodes
from jitgrad.onnx.tensors import DTYPES

PLAIN_TYPES = DTYPES.keys() - {TensorProto.BFLOAT16}
RANDOM = {"Bernoulli", "Dropout", "RandomUniformLike"}
HALF_ROUNDINGS = 4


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
    """Whether they are 16-bit floats, a few units in the last place of the largest value apart."""
    if expected.dtype.name not in ("float16", "bfloat16"):
        return False
    unit = 2.0 ** (-10 if expected.dtype.name == "float16" else -7)
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    return np.allclose(got, expected, 0, HALF_ROUNDINGS * unit * np.abs(expected[np.isfinite(expected)]).max(), True)


def outcome(case, device="CPU"):
    """ "passed" by the onnx package's own comparison, "refused", "rounding", "random" or "wrong", and a reason."""
    try:
        model = backend.prepare(case.model, device)
    except NotImplementedError as error:
        return "refused", str(error).partition("support ")[2]
    found = "passed", ""
    for inputs, outputs in case.data_sets:
        for got, expected in zip(model.run(_arrays(inputs)), _arrays(outputs), strict=True):
            try:
                Runner.assert_similar_outputs([expected], [got], case.rtol, case.atol)
            except AssertionError as error:
                reason = " ".join(str(error).split())[:240]
                if (got.shape, got.dtype) != (expected.shape, expected.dtype):
                    return "wrong", reason
                if not (operators_of(case) & RANDOM or _is_rounding(got, expected)):
                    return "wrong", reason
                found = "random" if operators_of(case) & RANDOM else "rounding", reason
    return found


def main(pattern=""):
    tallies = {True: defaultdict(list), False: defaultdict(list)}
    for name, case in all_cases().items():
        if re.search(pattern, name):
            try:
                kind, reason = outcome(case)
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
