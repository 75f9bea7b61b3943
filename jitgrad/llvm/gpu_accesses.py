"""What one thread of a GPU does with a tile's rows: accesses as wide as their alignment allows, and shuffles."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from jitgrad.ir import DType, Ops, UOp, dtypes
from jitgrad.ir.affine import index_of, terms_of
from jitgrad.ir.tiles import WARP
from jitgrad.llvm.indices import index_value, parts_of, row_addresses
from jitgrad.llvm.text import Code, constant, type_of
from jitgrad.llvm.values import Scopes, Shape, Value, lanes_of

BARRIER = "call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)"
_SPACES = {"global": "ptr addrspace(1)", "shared": "ptr addrspace(3)"}
_REGISTERS = {16: "h", 32: "r", 64: "l"}
"""The constraint that names a register of each size in inline PTX."""
_WIDEST = 16

_FACTORS: dict[Ops, Callable[..., int]] = {
    **dict.fromkeys((Ops.XOR, Ops.OR, Ops.ADD, Ops.SUB, Ops.MIN, Ops.MAX, Ops.IMOD), min),
    Ops.AND: max,
    Ops.MUL: int.__mul__,
    Ops.WHERE: lambda condition, if_true, if_false: min(if_true, if_false),
}
"""A power of two that divides an operation's result, given one that divides each source."""


def _factor_of(atom: UOp) -> int:
    """The greatest power of two, up to the widest access, that is sure to divide an int64 node."""
    factors: dict[UOp, int] = {}
    for node in atom.toposort(lambda node: node.op in _FACTORS or node.op in (Ops.AFFINE, Ops.SHL)):
        if node.dtype is not dtypes.int64:
            factor = 1
        elif node.op in (Ops.CONST, Ops.AFFINE):
            factor = math.gcd(
                *(c * math.prod(map(factors.__getitem__, p)) for p, c in terms_of(index_of(node)).items())
            )
        elif node.op is Ops.SHL:
            factor = factors[node.src[0]] << min(max(node.src[1].vmin, 0), _WIDEST)
        else:
            factor = _FACTORS[node.op](*(factors[source] for source in node.src)) if node.op in _FACTORS else 1
        factors[node] = math.gcd(factor, _WIDEST)
    return factors[atom]


@dataclass(frozen=True)
class _Piece:
    """One instruction's part of a row: `lanes` elements that lie together, aligned to their size, under one flag."""

    code: Code
    dtype: DType
    lanes: int
    space: str
    address: str
    flag: str

    @property
    def type(self) -> str:
        return type_of(self.dtype, self.lanes)

    @property
    def bits(self) -> int:
        return self.lanes * self.dtype.bits

    @property
    def word(self) -> int:
        """The bits of each register that holds it."""
        return 32 if self.bits >= 32 else 16

    def _form(self, first: int) -> tuple[str, str]:
        """The type that ends its instruction, and its registers as inline operands numbered from `first`."""
        count, names = self.bits // 32, ", ".join(f"${first + word}" for word in range(self.bits // 32))
        return (f"v{count}.b32", f"{{{names}}}") if count > 1 else (f"b{self.bits}", f"${first}")

    def _predicated(self, result: str, text: str, constraints: list[str], operands: list[str]) -> str:
        """LLVM would branch around a masked access, and a branch makes each load wait for the one before."""
        pointer = self.code.value(f"addrspacecast ptr {self.address} to {_SPACES[self.space]}")
        arguments = ", ".join([f"i1 {self.flag}", f"{_SPACES[self.space]} {pointer}", *operands])
        return f'call {result} asm sideeffect "{text};", "{",".join(constraints)},~{{memory}}"({arguments})'

    def load(self) -> str:
        code, count, word = self.code, max(self.bits // 32, 1), f"i{self.word}"
        if self.flag == "1":
            return code.value(f"load {self.type}, ptr {self.address}, align {self.bits // 8}")
        if self.flag == "0":
            return constant(self.dtype, 0, self.lanes)
        (suffix, registers), result = self._form(0), word if count == 1 else f"{{{', '.join([word] * count)}}}"
        text = f"@${count} ld.{self.space}.{suffix} {registers}, [${count + 1}]"
        constraints = [f"={_REGISTERS[self.word]}"] * count + ["b", "l", *map(str, range(count))]
        loaded = code.value(self._predicated(result, text, constraints, [f"{word} 0"] * count))
        words = [code.value(f"extractvalue {result} {loaded}, {n}") for n in range(count)] if count > 1 else [loaded]
        return _from_words(code, words, self.word, self.type, self.bits)

    def store(self, value: str, atomic: Ops | None) -> None:
        if self.flag == "0":
            return
        if atomic:
            bits, kind = self.bits, "f" if self.dtype.is_float else "su"[atomic is Ops.ADD or self.dtype.kind == "uint"]
            text = f"@$0 red.{self.space}.{atomic.name.lower()}.{kind}{bits} [$1], $2"
            operand = f"i{bits} {self.code.value(f'bitcast {self.type} {value} to i{bits}')}"
            self.code.effect(self._predicated("void", text, ["b", "l", _REGISTERS[bits]], [operand]))
        elif self.flag == "1":
            self.code.effect(f"store {self.type} {value}, ptr {self.address}, align {self.bits // 8}")
        else:
            words = [f"i{self.word} {each}" for each in _to_words(self.code, value, self.word, self.type, self.bits)]
            text = "@$0 st.{}.{} [$1], {}".format(self.space, *self._form(2))
            self.code.effect(self._predicated("void", text, ["b", "l"] + [_REGISTERS[self.word]] * len(words), words))


def _to_words(code: Code, value: str, word: int, kind: str, bits: int) -> list[str]:
    """A value of `bits` bits and the type `kind`, as integers of `word` bits."""
    if bits > word:
        vector = f"<{bits // word} x i{word}>"
        value = code.value(f"bitcast {kind} {value} to {vector}")
        return [code.value(f"extractelement {vector} {value}, i32 {place}") for place in range(bits // word)]
    value = code.value(f"bitcast {kind} {value} to i{bits}")
    return [value if bits == word else code.value(f"zext i{bits} {value} to i{word}")]


def _from_words(code: Code, words: list[str], word: int, kind: str, bits: int) -> str:
    if bits > word:
        vector = _joined(code, dtypes.BY_NAME[f"int{word}"], words, 1)
        return code.value(f"bitcast <{len(words)} x i{word}> {vector} to {kind}")
    value = words[0] if bits == word else code.value(f"trunc i{word} {words[0]} to i{bits}")
    return code.value(f"bitcast i{bits} {value} to {kind}")


def _joined(code: Code, dtype: DType, parts: list[str], lanes: int) -> str:
    """Parts of `lanes` lanes each, end to end."""
    if lanes == 1 and len(parts) > 1:
        whole = "poison"
        for place, part in enumerate(parts):
            whole = code.value(
                f"insertelement {type_of(dtype, len(parts))} {whole}, {type_of(dtype)} {part}, i32 {place}"
            )
        return whole
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts, lanes = [code.shuffle(dtype, lanes, *pair, range(2 * lanes)) for pair in pairs], 2 * lanes
    return parts[0]


def _part(code: Code, dtype: DType, row: str, lanes: int, first: int, count: int) -> str:
    if count == lanes:
        return row
    if count == 1:
        return code.value(f"extractelement {type_of(dtype, lanes)} {row}, i32 {first}")
    return code.shuffle(dtype, lanes, row, "poison", range(first, first + count))


class _Access:
    """A LOAD or STORE of `dtype`, as a first address or a vector of indices, an offset and a mask for each row."""

    def __init__(self, scopes: Scopes, node: UOp, dtype: DType, mask: Value, shape: Shape, least_depth: int) -> None:
        self.scopes, self.node, self.dtype, self.lanes = scopes, node, dtype, lanes_of(shape)
        self.base, self.parts = scopes.known[node.src[0]], parts_of(node.src[1], shape)
        self.one_flag = mask.lanes == 1
        self.alignment = 1
        """The elements that the first addresses are sure to be a multiple of, up to the widest access."""
        if self.parts.is_regular:
            starts = row_addresses(scopes, self.base, type_of(dtype), self.parts)
            factors = (coefficient * math.prod(map(_factor_of, product)) for product, coefficient in self.parts.terms)
            self.alignment = 1 if node.arg and node.arg.atomic else math.gcd(_WIDEST // dtype.itemsize, *factors)
        else:
            starts = index_value(scopes, node.src[1])
        self.depth = max(least_depth, scopes.place(self.base, starts, mask))
        self.code = scopes.code(self.depth)
        firsts = starts.rows if self.parts.is_regular else scopes.spread(starts, dtypes.int64, shape)
        masks = scopes.spread(mask, dtypes.bool, (*shape[:-1], mask.lanes))
        self.rows = list(zip(firsts, self.parts.offsets, masks, strict=True))

    def _piece(self, pointer: str, step: int | str, width: int, flag: str) -> _Piece:
        address = self.scopes.once(f"getelementptr {type_of(self.dtype)}, ptr {pointer}, i64 {step}", self.depth)
        return _Piece(self.code, self.dtype, width, self.node.memory.arg.space, address, flag)

    def pieces(self, start: str, offset: int, flags: str) -> Iterator[_Piece]:
        """The instructions' parts of one row."""
        step = self.parts.lane_step
        width = math.gcd(self.alignment, self.lanes, offset) if step == 1 and self.one_flag else 1
        for lane in range(0, self.lanes, width):
            flag = flags if self.one_flag else _part(self.code, dtypes.bool, flags, self.lanes, lane, 1)
            if self.parts.is_regular:
                yield self._piece(start, offset + lane * step, width, flag)
            else:
                yield self._piece(
                    self.base.rows[0], _part(self.code, dtypes.int64, start, self.lanes, lane, 1), 1, flag
                )

    def _loaded(self, piece: _Piece) -> str:
        """The rows of a stencil's tile share most of their loads."""
        if (key := (self.node.src[0], piece.address, piece.flag, piece.lanes, self.depth)) not in self.scopes.known:
            self.scopes.remember(key, Value([piece.load()], (), self.depth))
        return self.scopes.known[key].rows[0]

    def load(self) -> Iterator[str]:
        rows = set(self.rows)
        for start, offset, flag in self.rows:
            if self.lanes > 1:
                pieces = list(self.pieces(start, offset, flag))
                yield _joined(self.code, self.dtype, [*map(self._loaded, pieces)], pieces[0].lanes)
                continue
            width = self.alignment  # rows of one element that lie together, such as a point's coordinates, load as one
            while not rows.issuperset((start, offset // width * width + lane, flag) for lane in range(width)):
                width //= 2
            whole = self._loaded(self._piece(start, offset // width * width, width, flag))
            yield _part(self.code, self.dtype, whole, width, offset % width, 1)


def load_rows(scopes: Scopes, node: UOp, dtype: DType, mask: Value, shape: Shape) -> Value:
    """A LOAD, as elements of the dtype that memory holds."""
    access = _Access(scopes, node, dtype, mask, shape, scopes.guard_depth)
    return Value(list(access.load()), shape, access.depth)


def store_rows(scopes: Scopes, node: UOp, dtype: DType, values: list[str], mask: Value, shape: Shape) -> None:
    access = _Access(scopes, node, dtype, mask, shape, scopes.depth)
    for row, value in zip(access.rows, values, strict=True):
        for place, piece in enumerate(access.pieces(*row)):
            piece.store(
                _part(access.code, dtype, value, access.lanes, place * piece.lanes, piece.lanes), node.arg.atomic
            )


def emit_shuffle(scopes: Scopes, node: UOp, value: Value, lane: Value) -> Value:
    depth, kind = scopes.place(value, lane), type_of(node.dtype, value.lanes)
    code, bits = scopes.code(depth), value.lanes * (1 if node.dtype is dtypes.bool else node.dtype.bits)
    source = scopes.once(f"trunc i64 {lane.rows[0]} to i32", scopes.place(lane))
    call = f"call i32 @llvm.nvvm.shfl.sync.idx.i32(i32 -1, i32 {{}}, i32 {source}, i32 {WARP - 1})"
    rows = ([code.value(call.format(word)) for word in _to_words(code, row, 32, kind, bits)] for row in value.rows)
    return Value([_from_words(code, words, 32, kind, bits) for words in rows], value.shape, depth)
