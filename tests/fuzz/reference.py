"""What a program should give: its lines, run on NumPy arrays. A 16-bit float is held as float32, and rounded."""

import math
from types import SimpleNamespace

import numpy as np

HALVES = ("float16", "bfloat16")


def holder(dtype):
    return np.dtype("float32" if dtype in HALVES else dtype)


def stored(array, dtype):
    """A new array with what memory of that dtype would hold."""
    array = np.asarray(array)
    if dtype == "bfloat16":
        array = array.astype(np.longdouble)
        spacing = np.ldexp(np.longdouble(1), np.maximum(np.frexp(array)[1], -125) - 8)
        array = np.rint(array / spacing) * spacing
    return np.array(array.astype(dtype) if dtype == "float16" else array, holder(dtype))


def _scatter(x, places, values, axis, write=np.ndarray.__setitem__):
    x, key = x.copy(), list(np.indices(places.shape))
    key[axis] = places
    write(x, tuple(key), values)
    return x


def _patches(x, taps, stride, padding, fill):
    x = np.pad(x, [(0, 0)] * (x.ndim - 2) + [(padding, padding)] * 2, constant_values=fill)
    return np.lib.stride_tricks.sliding_window_view(x, (taps, taps), (-2, -1))[..., ::stride, ::stride, :, :]


def _conv2d(x, weight, bias, stride, padding, dilation, groups):
    patches = _patches(x, weight.shape[-1], stride, padding, 0)
    if groups > 1:
        return np.einsum("...chwij,cij->...chw", patches, weight[:, 0])
    return np.einsum("...chwij,ocij->...ohw", patches, weight, optimize=True)


def _softmax(x, axis):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def _accurate(function):
    return lambda *arrays: function(*(np.asarray(array, np.float64) for array in arrays))


MATHS = "exp expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf rsqrt".split()  # noqa: SIM905
_FUNCTIONS = vars(np) | {
    "astype": stored,
    "bitcast": lambda x, dtype: x.view(dtype),
    "conv2d": _conv2d,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "max_pool2d": lambda *arguments: _patches(*arguments, -np.inf).max((-2, -1)),
    "relu": lambda x: np.maximum(x, 0),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "scatter": _scatter,
    "scatter_add": lambda *arguments: _scatter(*arguments, write=np.add.at),
    "softmax": _softmax,
}
NUMPY = SimpleNamespace(**_FUNCTIONS | {name: _accurate(_FUNCTIONS[name]) for name in MATHS})
"""Stands for `jg` and for `F`."""


def evaluate(expression, arrays):
    with np.errstate(all="ignore"):
        return np.asarray(eval(expression, {"jg": NUMPY, "F": NUMPY, "inf": np.inf, "nan": np.nan}, arrays))


def run(line, arrays, dtype):
    """Run one line. Results are copied, since a write to a tensor never reaches another."""
    with np.errstate(all="ignore"):
        if not line.writes:
            value = evaluate(line.expression, arrays)
            arrays[line.name] = value if line.expression in arrays else stored(value, dtype)
        else:
            exec(line.text, {"jg": NUMPY, "inf": np.inf, "nan": np.nan}, arrays)
            arrays[line.name][...] = stored(arrays[line.name], dtype)
