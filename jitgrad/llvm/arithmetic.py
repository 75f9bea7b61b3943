"""Elementwise operations as LLVM instructions: given a node and its operands' names, the name of its result.

The answers are NumPy's. Nothing here traps or carries a fast-math flag. 16-bit floats, which `expand_maths` has
widened, are only selected, reinterpreted, or converted where the target has an instruction for it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jitgrad.errors import CompilerError
from jitgrad.ir import DType, Ops, UOp, dtypes
from jitgrad.ir.dtypes import Scalar
from jitgrad.ir.target import Target
from jitgrad.llvm.text import Code, constant, constant_vector, suffix_of, type_of


def emit_elementwise(code: Code, node: UOp, operands: Sequence[str], lanes: int, target: Target) -> str:
    """Append the instructions of `node`, whose operands are names or constants of `lanes` lanes."""
    dtype = node.src[-1].dtype if node.src else node.dtype
    if (
        node.op not in _TABLE
        or (dtype.is_float and node.op in (Ops.FLOORDIV, Ops.MOD))
        or (dtype in dtypes.HALVES and node.op not in (Ops.CAST, Ops.BITCAST, Ops.WHERE))
    ):
        raise CompilerError(f"{node.op.name} on {dtype} has no instruction: expand_maths must replace it")
    return _TABLE[node.op](_Lanes(code, dtype, lanes, target), node, *operands)


@dataclass(frozen=True)
class _Lanes:
    """Writes instructions whose operands are `count` lanes of `dtype`."""

    code: Code
    dtype: DType
    count: int
    target: Target

    @property
    def type(self) -> str:
        return type_of(self.dtype, self.count)

    def of(self, dtype: DType) -> _Lanes:
        return _Lanes(self.code, dtype, self.count, self.target)

    def constant(self, value: Scalar) -> str:
        return constant(self.dtype, value, self.count)

    def instruction(self, name: str, *operands: str) -> str:
        return self.code.value(f"{name} {self.type} {', '.join(operands)}")

    def intrinsic(self, name: str, *operands: str, flags: str = "") -> str:
        arguments = ", ".join(f"{self.type} {operand}" for operand in operands)
        return self.code.value(f"call {self.type} @llvm.{name}.{suffix_of(self.dtype, self.count)}({arguments}{flags})")

    def select(self, condition: str, if_true: str, if_false: str) -> str:
        mask = type_of(dtypes.bool, self.count)
        return self.code.value(f"select {mask} {condition}, {self.type} {if_true}, {self.type} {if_false}")

    def convert(self, name: str, value: str, dtype: DType) -> str:
        result = type_of(dtype, self.count)
        return value if result == self.type else self.code.value(f"{name} {self.type} {value} to {result}")

    def resize(self, value: str, dtype: DType) -> str:
        """An integer or bool as another integer, wrapped around."""
        extend = "sext" if self.dtype.kind == "int" else "zext"
        return self.convert("trunc" if dtype.bits < self.dtype.bits else extend, value, dtype)


_Row = Callable[..., str]


def _instruction(name: str) -> _Row:
    return lambda lanes, node, *operands: lanes.instruction(name, *operands)


def _intrinsic(name: str) -> _Row:
    return lambda lanes, node, *operands: lanes.intrinsic(name, *operands)


def _unchanged(lanes: _Lanes, node: UOp, value: str) -> str:
    return value


def _by_kind(floats: _Row, signed: _Row, unsigned: _Row | None = None) -> _Row:
    rows = {"float": floats, "int": signed, "uint": unsigned or signed, "bool": unsigned or signed}
    return lambda lanes, node, *operands: rows[lanes.dtype.kind](lanes, node, *operands)


def _instructions(*names: str) -> _Row:
    return _by_kind(*map(_instruction, names))


def _fits(node: UOp, dtype: DType) -> bool:
    return bool(dtype.lowest <= node.vmin and node.vmax <= dtype.highest)


def _is_constant(operand: str) -> bool:
    return not operand.startswith("%")


# Maximum and minimum.

_NAN_OF_ALL_ONES = {dtypes.float32: "0xFFFFFFFFE0000000", dtypes.float64: "0xFFFFFFFFFFFFFFFF"}


def _float_extreme(intrinsic: str, beats: str) -> _Row:
    def row(lanes: _Lanes, node: UOp, a: str, b: str) -> str:
        if not lanes.target.triple.startswith("x86"):
            return lanes.intrinsic(intrinsic, a, b)
        # x86 has `b beats a ? b : a` as one instruction, which loses a NaN only if it is in `b`.
        numbers = [
            operand
            for operand, source in zip((a, b), node.src, strict=False)
            if _is_constant(operand) and source.op is Ops.CONST and not math.isnan(source.arg)
        ]
        if a in numbers:
            a, b = b, a
        best = lanes.select(lanes.instruction(f"fcmp {beats}", b, a), b, a)
        if numbers:
            return best
        # Testing `b` keeps the test off the critical path of a reduction into `a`.
        lost = lanes.instruction("fcmp uno", b, b)
        if "avx512f" in lanes.target.features or lanes.count == 1:
            return lanes.select(lost, b, best)
        # Without mask registers, selecting all ones is an `or`, which is cheaper than a blend.
        return lanes.select(lost, f"splat ({type_of(lanes.dtype)} {_NAN_OF_ALL_ONES[lanes.dtype]})", best)

    return row


# Shifts.


def _count_is_inside(node: UOp) -> bool:
    return bool(node.src[1].vmin >= 0 and node.src[1].vmax < node.dtype.bits)


def _logical_shift(name: str) -> _Row:
    def row(lanes: _Lanes, node: UOp, value: str, count: str) -> str:
        shifted = lanes.instruction(name, value, count)
        if _count_is_inside(node):
            return shifted
        inside = lanes.instruction("icmp ult", count, lanes.constant(node.dtype.bits))
        return lanes.select(inside, shifted, lanes.constant(0))

    return row


def _arithmetic_shift(lanes: _Lanes, node: UOp, value: str, count: str) -> str:
    if not _count_is_inside(node):
        count = lanes.intrinsic("umin", count, lanes.constant(node.dtype.bits - 1))
    return lanes.instruction("ashr", value, count)


# Integer division.


def _divide(lanes: _Lanes, node: UOp, a: str, b: str) -> str:
    """FLOORDIV or MOD, in 32 bits if the operands fit: no vector unit multiplies or divides 64-bit integers well."""
    dividend, divisor = node.src
    narrow = lanes
    if lanes.dtype.bits == 64 and all(abs(bound) <= dtypes.int32.highest for bound in dividend.bounds + divisor.bounds):
        narrow = lanes.of(dtypes.int32)
    a = lanes.resize(a, narrow.dtype)
    b = narrow.constant(divisor.arg) if divisor.op is Ops.CONST else lanes.resize(b, narrow.dtype)
    signed, one = narrow.dtype.kind == "int", narrow.constant(1)
    trivial = None
    if divisor.vmin > 0:
        # A lane past the end of a loop may lie outside the bounds, and it must not trap either.
        safe = b if _is_constant(b) else narrow.intrinsic("smax" if signed else "umax", b, one)
    else:
        # Dividing by 0 or -1 may trap, and gives the same as multiplying does.
        lifted = narrow.instruction("add", b, one) if signed else b
        trivial = narrow.instruction("icmp ule", lifted, narrow.constant(signed))
        safe = narrow.select(trivial, one, b)
    result = _floored_quotient(narrow, a, safe, dividend.vmin < 0, divisor.vmin < 0)
    if node.op is Ops.MOD:
        result = narrow.instruction("sub", a, narrow.instruction("mul", result, safe))
    elif trivial:
        result = narrow.select(trivial, narrow.instruction("mul", a, b), result)
    return narrow.resize(result, lanes.dtype)


def _floored_quotient(lanes: _Lanes, a: str, b: str, negative_a: bool, negative_b: bool) -> str:
    """`a // b` where it cannot trap, given which of the two may be negative."""
    if lanes.count > 1 and lanes.dtype.bits <= 32 and not _is_constant(b) and not lanes.target.is_gpu:
        # Vectors divide only as floats. With bits to spare, rounding never carries a quotient up to an integer.
        real = lanes.of(dtypes.float64 if lanes.dtype.bits == 32 else dtypes.float32)
        sign = "s" if lanes.dtype.kind == "int" else "u"
        ratio = real.instruction("fdiv", *(lanes.convert(f"{sign}itofp", each, real.dtype) for each in (a, b)))
        floored = real.intrinsic("floor", ratio) if negative_a or negative_b else ratio
        return real.convert(f"fpto{sign}i", floored, lanes.dtype)
    top = lanes.constant(lanes.dtype.bits - 1)
    if negative_b:
        quotient, zero = lanes.instruction("sdiv", a, b), lanes.constant(0)
        exact = lanes.instruction("icmp eq", lanes.instruction("mul", quotient, b), a)
        signs_differ = lanes.instruction("ashr", lanes.instruction("xor", a, b), top)
        return lanes.instruction("add", quotient, lanes.select(exact, zero, signs_differ))
    if negative_a:
        sign = lanes.instruction("ashr", a, top)  # a // b is ~(~a // b)
        return lanes.instruction("xor", lanes.instruction("udiv", lanes.instruction("xor", a, sign), b), sign)
    return lanes.instruction("udiv", a, b)


# Conversions.


def _cast(lanes: _Lanes, node: UOp, value: str) -> str:
    source, result = lanes.dtype, node.dtype
    if source is result:
        return value
    if source in dtypes.HALVES or result in dtypes.HALVES:
        return _cast_half(lanes, result, value)
    if result is dtypes.bool:
        return lanes.instruction("fcmp une" if source.is_float else "icmp ne", value, lanes.constant(0))
    if source.is_float and result.is_float:
        return lanes.convert("fpext" if result.bits > source.bits else "fptrunc", value, result)
    if source.is_float:
        return _float_to_integer(lanes, result, value)
    if not result.is_float:
        return lanes.resize(value, result)
    if source.bits >= 32 and _fits(node.src[0], dtypes.int32):  # the one conversion that every vector unit has
        return lanes.of(dtypes.int32).convert("sitofp", lanes.resize(value, dtypes.int32), result)
    return lanes.convert("sitofp" if source.kind == "int" else "uitofp", value, result)


def _float_to_integer(lanes: _Lanes, result: DType, value: str) -> str:
    wide = lanes.of(result if result.bits >= 32 else dtypes.int32)
    whole = lanes.convert("fptosi", value, wide.dtype)
    if wide.dtype.kind == "uint":
        negative = lanes.instruction("fcmp olt", value, lanes.constant(0))
        whole = wide.select(negative, whole, lanes.convert("fptoui", value, wide.dtype))
    return wide.resize(wide.instruction("freeze", whole), result)


def _cast_half(lanes: _Lanes, result: DType, value: str) -> str:
    if {lanes.dtype, result} not in ({dtypes.float16, dtypes.float32}, {dtypes.bfloat16, dtypes.float32}):
        raise CompilerError(f"CAST from {lanes.dtype} to {result} has no instruction: expand_maths must replace it")
    element = "half" if dtypes.float16 in (lanes.dtype, result) else "bfloat"
    half = element if lanes.count == 1 else f"<{lanes.count} x {element}>"
    first, second = ("bitcast", "fpext") if result is dtypes.float32 else ("fptrunc", "bitcast")
    middle = lanes.code.value(f"{first} {lanes.type} {value} to {half}")
    return lanes.code.value(f"{second} {half} {middle} to {type_of(result, lanes.count)}")


def _bitcast(lanes: _Lanes, node: UOp, value: str) -> str:
    if dtypes.bool in (lanes.dtype, node.dtype):
        return _cast(lanes, node, value)
    return lanes.convert("bitcast", value, node.dtype)


# Instructions of particular targets.


def _by_register(lanes: _Lanes, width: int, result: DType, operands: Sequence[str], emit: Callable[..., str]) -> str:
    """Apply `emit(register, *operands)`, which takes exactly `width` lanes, to operands of any number of lanes."""
    code, count = lanes.code, lanes.count
    register = _Lanes(code, lanes.dtype, width, lanes.target)
    if count == width:
        return emit(register, *operands)
    if count == 1:
        vectors = [code.value(f"insertelement {register.type} poison, {lanes.type} {each}, i32 0") for each in operands]
        return code.value(f"extractelement {type_of(result, width)} {emit(register, *vectors)}, i32 0")
    parts = []
    for start in range(0, count, width):
        picks = [(start + lane) % count for lane in range(width)]
        parts.append(emit(register, *(code.shuffle(lanes.dtype, count, each, "poison", picks) for each in operands)))
    if count < width:
        return code.shuffle(result, width, parts[0], "poison", range(count))
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [code.shuffle(result, width, low, high, range(2 * width)) for low, high in pairs]
        width *= 2
    return parts[0]


def _avx512(name: str, control: str = "", rounding: str = ", i32 4") -> _Row:
    """A masked instruction with every lane on. A `rounding` of 4 is the current mode."""

    def emit(register: _Lanes, *operands: str) -> str:
        callee = f"llvm.x86.avx512.{name}.{'ps' if register.dtype is dtypes.float32 else 'pd'}.512"
        arguments = "".join(f"{register.type} {operand}, " for operand in operands)
        mask = f"{register.type} zeroinitializer, i{register.count} -1"
        return register.code.value(f"call {register.type} @{callee}({arguments}{control}{mask}{rounding})")

    return lambda lanes, node, *operands: _by_register(lanes, 512 // lanes.dtype.bits, node.dtype, operands, emit)


def _nvptx(name: str) -> _Row:
    """An instruction of NVIDIA's, lane by lane."""

    def row(lanes: _Lanes, node: UOp, value: str) -> str:
        call = f"call float @llvm.nvvm.{name}(float {{}})".format
        if lanes.count == 1:
            return lanes.code.value(call(value))
        result = "poison"
        for lane in range(lanes.count):
            each = lanes.code.value(call(lanes.code.value(f"extractelement {lanes.type} {value}, i32 {lane}")))
            result = lanes.code.value(f"insertelement {lanes.type} {result}, float {each}, i32 {lane}")
        return result

    return row


def _by_device(cpu: _Row, gpu: _Row) -> _Row:
    return lambda lanes, node, *operands: (gpu if lanes.target.is_gpu else cpu)(lanes, node, *operands)


_PERMUTES = {
    4: (8, "call <8 x float> @llvm.x86.avx.vpermilvar.ps.256(<8 x float> {table}, <8 x i32> {index})"),
    16: (16, "call <16 x float> @llvm.x86.avx512.permvar.sf.512(<16 x float> {table}, <16 x i32> {index})"),
}
"""For each size of table, the lanes of the instruction that reads it, and its call."""


def _lookup(lanes: _Lanes, node: UOp, index: str) -> str:
    width, call = _PERMUTES[len(node.arg)]
    table = constant_vector(node.dtype, node.arg * (width // len(node.arg)))

    def emit(register: _Lanes, part: str) -> str:
        return register.code.value(call.format(table=table, index=part))

    return _by_register(lanes, width, node.dtype, [index], emit)


def _pair_dot(lanes: _Lanes, node: UOp, a: str, b: str) -> str:
    """In the form that LLVM makes one instruction of."""
    halves = _Lanes(lanes.code, dtypes.int16, 2 * lanes.count, lanes.target)
    sides = (halves.resize(lanes.code.value(f"bitcast {lanes.type} {x} to {halves.type}"), node.dtype) for x in (a, b))
    products = halves.of(node.dtype).instruction("mul", *sides)
    if lanes.count == 1:
        return lanes.code.value(f"call i32 @llvm.vector.reduce.add.v2i32(<2 x i32> {products})")
    picks = (range(first, halves.count, 2) for first in (0, 1))
    return lanes.instruction(
        "add", *(lanes.code.shuffle(node.dtype, halves.count, products, "poison", p) for p in picks)
    )


_TABLE: dict[Ops, _Row] = {
    Ops.CAST: _cast,
    Ops.BITCAST: _bitcast,
    Ops.NEG: _by_kind(_instruction("fneg"), lambda lanes, node, a: lanes.instruction("sub", lanes.constant(0), a)),
    Ops.NOT: lambda lanes, node, a: lanes.instruction("xor", a, lanes.constant(-1)),
    Ops.ABS: _by_kind(
        _intrinsic("fabs"), lambda lanes, node, a: lanes.intrinsic("abs", a, flags=", i1 false"), _unchanged
    ),
    Ops.SQRT: _intrinsic("sqrt"),
    Ops.FLOOR: _by_kind(_intrinsic("floor"), _unchanged),
    Ops.CEIL: _by_kind(_intrinsic("ceil"), _unchanged),
    Ops.TRUNC: _by_kind(_intrinsic("trunc"), _unchanged),
    Ops.ROUND: _by_kind(_intrinsic("roundeven"), _unchanged),
    Ops.ADD: _instructions("fadd", "add"),
    Ops.SUB: _instructions("fsub", "sub"),
    Ops.MUL: _instructions("fmul", "mul"),
    Ops.DIV: _instruction("fdiv"),
    Ops.FLOORDIV: _divide,
    Ops.MOD: _divide,
    Ops.MAX: _by_kind(_float_extreme("maximum", "ogt"), _intrinsic("smax"), _intrinsic("umax")),
    Ops.MIN: _by_kind(_float_extreme("minimum", "olt"), _intrinsic("smin"), _intrinsic("umin")),
    Ops.AND: _instruction("and"),
    Ops.OR: _instruction("or"),
    Ops.XOR: _instruction("xor"),
    Ops.SHL: _logical_shift("shl"),
    Ops.SHR: _by_kind(_arithmetic_shift, _arithmetic_shift, _logical_shift("lshr")),
    Ops.COPYSIGN: _intrinsic("copysign"),
    Ops.LT: _instructions("fcmp olt", "icmp slt", "icmp ult"),
    Ops.LE: _instructions("fcmp ole", "icmp sle", "icmp ule"),
    Ops.EQ: _instructions("fcmp oeq", "icmp eq"),
    Ops.NE: _instructions("fcmp une", "icmp ne"),
    Ops.WHERE: lambda lanes, node, *operands: lanes.select(*operands),
    Ops.PAIR_DOT: _pair_dot,
    Ops.FMA: _by_kind(
        _intrinsic("fma"), lambda lanes, node, a, b, c: lanes.instruction("add", lanes.instruction("mul", a, b), c)
    ),
    Ops.SCALE: _avx512("mask.scalef"),
    Ops.EXPONENT: _avx512("mask.getexp"),
    Ops.MANTISSA: _avx512("mask.getmant", control="i32 15, "),  # from 3/4 to 3/2, positive, NaN for a negative
    Ops.RSQRT_ESTIMATE: _by_device(_avx512("rsqrt14", rounding=""), _nvptx("rsqrt.approx.ftz.f")),
    Ops.EXP2_ESTIMATE: _nvptx("ex2.approx.ftz.f32"),
    Ops.LOOKUP: _lookup,
}
