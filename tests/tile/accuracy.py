"""The true values of the maths functions, inputs that cover their ranges, and errors in units of the last place."""

import math

import mpmath
import numpy as np

from jitgrad.ir import Ops, UOp, dtypes
from tests.llvm.elementwise import all_pairs, compile_loop, edge_values, parameter, random_bits


def erf(x):
    if x.dtype == np.float64:
        return np.frompyfunc(math.erf, 1, 1)(x).astype(x.dtype)
    with mpmath.workprec(80):
        exact = [mpmath.erf(float(value)) if 0 < abs(value) < 7 else math.erf(value) for value in x]
        return np.array([str(value) for value in exact], x.dtype)


UNARY = {
    **{Ops[name.upper()]: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "log2", "log10")},
    **{Ops[name.upper()]: getattr(np, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan")},
    **{Ops[name.upper()]: getattr(np, name) for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")},
    Ops.ERF: erf,
    Ops.RSQRT: lambda x: 1 / np.sqrt(x),
}
BINARY = {Ops.POW: np.power, Ops.ATAN2: np.arctan2, Ops.HYPOT: np.hypot}
REFERENCES = UNARY | BINARY


def function_node(op, dtype):
    return UOp(op, dtype, [parameter(number, dtype) for number in range(1 + (op in BINARY))])


def compile_function(op, dtype, target, lanes=16):
    run = compile_loop([function_node(op, dtype)], lanes, target)
    return lambda *arrays: run(*arrays)[0]


@np.errstate(all="ignore")
def true_values(op, *arrays):
    wider = np.float64 if arrays[0].itemsize < 8 else np.longdouble
    return REFERENCES[op](*(array.astype(wider) for array in arrays))


@np.errstate(all="ignore")
def ulps(got, true):
    """Infinity counts as the number after the largest. A misplaced NaN or a wrong sign is infinitely far off."""
    limits = np.finfo(got.dtype)
    edge = np.ldexp(true.dtype.type(1), limits.maxexp)
    exponent = np.frexp(np.clip(abs(true), limits.smallest_normal, limits.max))[1]
    error = np.ldexp(
        abs(np.clip(got.astype(true.dtype), -edge, edge) - np.clip(true, -edge, edge)), limits.nmant + 1 - exponent
    )
    exact = np.isinf(true) | (true == 0)
    error[(np.signbit(got) != np.signbit(true)) | (exact & (got != true)) | np.isnan(error)] = np.inf
    error[np.isnan(got) & np.isnan(true)] = 0
    return error


@np.errstate(all="ignore")
def spread(storage, count, seed):
    """All exponents alike, then closer looks: at moderate sizes, around 1, up to overflow, at multiples of pi/2."""
    random, limits = np.random.default_rng(seed), np.finfo(storage)
    signs = random.choice([-1, 1], count)
    parts = [
        random.uniform(-1, 1, count),
        random.uniform(-6, 6, count),
        signs * 2 ** random.uniform(-limits.nmant - 4, limits.nmant + 4, count),
        signs + random.uniform(-1, 1, count) * 2 ** random.uniform(-limits.nmant, 0, count),
        random.uniform(-1, 1, count) * (limits.maxexp + limits.nmant + 8) * math.log(2),
        np.round(2 ** random.uniform(0, limits.nmant, count)) * np.longdouble(np.pi) / 2,
    ]
    anything = random_bits(storage, count, seed)
    return np.concatenate([np.where(np.isnan(anything), 0, anything), *(part.astype(storage) for part in parts)])


@np.errstate(all="ignore")
def samples(op, storage, count, seed=0):
    """One array for each operand of `op`."""
    edges, first = edge_values(dtypes.BY_NAME[storage.name]), spread(storage, count, seed)
    if op in UNARY:
        return [np.concatenate([edges, first])]
    random, limits = np.random.default_rng(seed), np.finfo(storage)
    if op is Ops.POW:  # results from underflow to overflow, with whole exponents for negative bases
        related = random.uniform(-limits.maxexp - limits.nmant, limits.maxexp + 2, len(first)) / np.log2(abs(first))
        related = np.where(first < 0, np.round(related), related)
    else:
        related = first * random.uniform(-3, 3, len(first))
    left, right = all_pairs(edges)
    unrelated = random.permutation(spread(storage, count, seed + 1))
    return [np.concatenate([left, first, first]), np.concatenate([right, unrelated, related.astype(storage)])]
