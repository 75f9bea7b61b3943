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


def _memory_of(access: UOp) -> UOp:
    return access.src[0].src[0] if access.src[0].op is Ops.AFTER else access.src[0]


def _rows(
    scopes: Scopes, node: UOp, dtype: DType, mask: Value, shape: Shape, least_depth: int
) -> tuple[Iterator[list[_Piece]], int]:
    """The pieces of each row of a LOAD or STORE, and the scope that they go in."""
    base, parts, lanes = scopes.known[node.src[0]], parts_of(node.src[1], shape), lanes_of(shape)
    starts = (
        row_addresses(scopes, base, type_of(dtype), parts) if parts.is_regular else index_value(scopes, node.src[1])
    )
    depth, widest = max(least_depth, scopes.place(base, starts, mask)), 1
    if parts.is_regular and parts.lane_step == 1 and mask.lanes == 1 and not (node.arg and node.arg.atomic):
        factors = (coefficient * math.prod(map(_factor_of, product)) for product, coefficient in parts.terms)
        widest = math.gcd(lanes, _WIDEST // dtype.itemsize, *factors)
    code, space = scopes.code(depth), _memory_of(node).arg.space

    def pieces(start: str, offset: int, flags: str) -> Iterator[_Piece]:
        width = math.gcd(widest, offset)
        for lane in range(0, lanes, width):
            if parts.is_regular:
                pointer, step = start, str(offset + lane * parts.lane_step)
            else:
                pointer, step = base.rows[0], _part(code, dtypes.int64, start, lanes, lane, 1)
            address = scopes.once(f"getelementptr {type_of(dtype)}, ptr {pointer}, i64 {step}", depth)
            flag = flags if mask.lanes == 1 else _part(code, dtypes.bool, flags, lanes, lane, 1)
            yield _Piece(code, dtype, width, space, address, flag)

    firsts = starts.rows if parts.is_regular else scopes.spread(starts, dtypes.int64, shape)
    masks = scopes.spread(mask, dtypes.bool, (*shape[:-1], mask.lanes))
    return (list(pieces(*row)) for row in zip(firsts, parts.offsets, masks, strict=True)), depth


def load_rows(scopes: Scopes, node: UOp, dtype: DType, mask: Value, shape: Shape) -> Value:
    """A LOAD, as elements of the dtype that memory holds."""
    rows, depth = _rows(scopes, node, dtype, mask, shape, scopes.guard_depth)
    values = []
    for row in rows:
        keys = [(node.src[0], piece.address, piece.flag, piece.lanes, depth) for piece in row]
        for key, piece in zip(keys, row, strict=True):
            if key not in scopes.known:
                scopes.remember(key, Value([piece.load()], (), depth))
        values.append(_joined(scopes.code(depth), dtype, [scopes.known[key].rows[0] for key in keys], row[0].lanes))
    return Value(values, shape, depth)


def store_rows(scopes: Scopes, node: UOp, dtype: DType, values: list[str], mask: Value, shape: Shape) -> None:
    for row, value in zip(_rows(scopes, node, dtype, mask, shape, scopes.depth)[0], values, strict=True):
        for place, piece in enumerate(row):
            part = _part(piece.code, dtype, value, lanes_of(shape), place * piece.lanes, piece.lanes)
            piece.store(part, node.arg.atomic)


def emit_shuffle(scopes: Scopes, node: UOp, value: Value, lane: Value) -> Value:
    depth, kind = scopes.place(value, lane), type_of(node.dtype, value.lanes)
    code, bits = scopes.code(depth), value.lanes * (1 if node.dtype is dtypes.bool else node.dtype.bits)
    source = scopes.once(f"trunc i64 {lane.rows[0]} to i32", scopes.place(lane))
    call = f"call i32 @llvm.nvvm.shfl.sync.idx.i32(i32 -1, i32 {{}}, i32 {source}, i32 {WARP - 1})"
    rows = ([code.value(call.format(word)) for word in _to_words(code, row, 32, kind, bits)] for row in value.rows)
    return Value([_from_words(code, words, 32, kind, bits) for words in rows], value.shape, depth)
