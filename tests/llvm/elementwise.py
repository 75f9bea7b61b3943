"""Elementwise expressions as machine code: one plain loop over arrays, with no scheduler or tiles in the way."""

import ctypes
import itertools
from dataclasses import replace

import numpy as np

from jitgrad.cpu.targets import host_target
from jitgrad.engine.devices import target_named
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.payloads import Param
from jitgrad.ir.uop import sink
from jitgrad.llvm.arithmetic import emit_elementwise
from jitgrad.llvm.loader import Library, compile_object
from jitgrad.llvm.text import Code, constant, type_of
from jitgrad.tile.maths import expand_maths

HOST = host_target()
PORTABLE = replace(HOST, features=frozenset())
"""Expansions for this target use no special instruction. They are still compiled for the host."""
TARGETS = {"portable": PORTABLE, "host": HOST}
if "avx512f" in HOST.features:
    TARGETS["avx2"] = target_named("avx2")


def parameter(number, dtype):
    return UOp(Ops.PARAM, dtype, (), Param(number, ()))


def loop_text(outputs, lanes, target):
    """`run(count, *inputs, *outputs)`, and its input nodes. RARELY computes both of its sides."""
    root = expand_maths(sink(outputs), target)
    inputs = sorted(
        (node for node in sink(outputs).toposort() if node.op is Ops.PARAM), key=lambda node: node.arg.number
    )
    code, names = Code(itertools.count()), {}

    def place(number, dtype):
        stored = dtypes.uint8 if dtype is dtypes.bool else dtype
        return type_of(stored, lanes), code.value(f"getelementptr {type_of(stored)}, ptr %p{number}, i64 %i")

    for number, node in enumerate(inputs):
        stored, address = place(number, node.dtype)
        names[node] = code.value(f"load {stored}, ptr {address}, align 1")
        if node.dtype is dtypes.bool:
            names[node] = code.value(f"trunc {stored} {names[node]} to {type_of(node.dtype, lanes)}")
    for node in root.toposort()[:-1]:
        if node.op is Ops.CONST:
            names[node] = constant(node.dtype, node.arg, lanes)
        elif node not in names:
            spelled = node.replace(op=Ops.WHERE) if node.op is Ops.RARELY else node
            names[node] = emit_elementwise(code, spelled, [names[source] for source in node.src], lanes, target)
    for number, node in enumerate(root.src, len(inputs)):
        (stored, address), value = place(number, node.dtype), names[node]
        if node.dtype is dtypes.bool:
            value = code.value(f"zext {type_of(node.dtype, lanes)} {value} to {stored}")
        code.effect(f"store {stored} {value}, ptr {address}, align 1")
    pointers = "".join(f", ptr noalias %p{number}" for number in range(len(inputs) + len(outputs)))
    lines = [
        f"define void @run(i64 %count{pointers}) {{",
        "entry:\n  br label %loop",
        "loop:\n  %i = phi i64 [0, %entry], [%next, %loop]",
        *code.lines,
        f"  %next = add i64 %i, {lanes}",
        "  %more = icmp ult i64 %next, %count",
        "  br i1 %more, label %loop, label %done",
        "done:\n  ret void\n}",
    ]
    return "\n".join(lines), inputs


def compile_loop(outputs, lanes=16, target=HOST):
    """A function from one array for each parameter number to one array for each output."""
    text, inputs = loop_text(outputs, lanes, target)
    library = Library(compile_object(text, HOST if target is PORTABLE else target))
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * (len(inputs) + len(outputs)))

    def run(*arrays):
        count = len(arrays[0])
        padded = [np.pad(arrays[node.arg.number], (0, -count % lanes)) for node in inputs]
        results = [np.empty(count + -count % lanes, node.dtype.storage) for node in outputs]
        signature(library.address("run"))(count, *(array.ctypes.data for array in padded + results))
        return [result[:count] for result in results]

    return run


@np.errstate(all="ignore")
def edge_values(dtype):
    """The values at which operations change their behaviour, with their neighbours and of both signs."""
    storage = dtype.storage
    if not dtype.is_float:
        edges = (0, 2, 7, dtype.bits, 2**31, dtype.highest)
        near = {dtype.convert(sign * edge + step) for edge in edges for sign in (1, -1) for step in (-1, 0, 1)}
        return np.array(sorted(near), storage)
    limits = np.finfo(storage)
    wholes = [1, 2.0**limits.nmant, 2.0 ** (limits.nmant + 1), 2.0**31, 2.0**62]
    edges = np.array([limits.smallest_subnormal, limits.smallest_normal, limits.max, *wholes], storage)
    plain = np.array([0, 0.5, 1.5, 2, 2.5, 3, 1e-8, 300.7, 1e4, 1e8, np.inf, np.nan], storage)
    values = np.concatenate([plain, edges, *(np.nextafter(edges, storage.type(to)) for to in (0, np.inf))])
    return np.concatenate([values, -values])


def all_pairs(values):
    return [grid.ravel() for grid in np.meshgrid(values, values)]


def random_bits(storage, count, seed=0):
    """Every bit pattern is as likely as any other, so floats spread evenly over their exponents."""
    return np.frombuffer(np.random.default_rng(seed).bytes(count * storage.itemsize), storage).copy()


def assert_identical(got, wanted, label, inputs=()):
    """Equal down to the signs of zeros. All NaNs are alike."""
    assert got.dtype == wanted.dtype, label
    same = got == wanted
    if got.dtype.kind == "f":
        same = (same & (np.signbit(got) == np.signbit(wanted))) | (np.isnan(got) & np.isnan(wanted))
    first = np.argmin(same)
    assert same.all(), f"{label} of {[array[first] for array in inputs]} is {got[first]!r}, not {wanted[first]!r}"
