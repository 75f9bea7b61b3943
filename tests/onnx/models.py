"""Small models from ONNX's text format, and their comparison with the onnx package's reference."""

import numpy as np
import onnx
import onnx.parser
from onnx.reference import ReferenceEvaluator

import jitgrad as jg
import jitgrad.onnx
from jitgrad.settings import current_options


def parsed(text, opset=18, **initializers):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "own" : 1]>\nmain {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in initializers.items())
    return model


def load(source):
    return jg.onnx.load(source, current_options().device)


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def check(proto, model, *inputs):
    expected = ReferenceEvaluator(proto).run(None, {port.name: x for port, x in zip(model.inputs, inputs, strict=True)})
    for got, wanted in zip(model(*inputs).values(), expected, strict=True):
        np.testing.assert_allclose(got.numpy(), wanted, rtol=1e-4, atol=1e-5, strict=True)
