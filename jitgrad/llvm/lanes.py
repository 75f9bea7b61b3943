"""Operations across the rows and lanes of a tile: reductions, running sums and transposes."""

from __future__ import annotations

from collections.abc import Sequence

from jitgrad.ir import DType, Ops, UOp, dtypes
from jitgrad.ir.payloads import Variable
from jitgrad.llvm.arithmetic import emit_elementwise
from jitgrad.llvm.indices import shape_of
from jitgrad.llvm.text import Code, suffix_of, type_of
from jitgrad.llvm.values import Scopes, Value, broadcast_rows, lanes_of, row_count, row_indices

_UNKNOWN = Variable("any")


def _combine(scopes: Scopes, code: Code, op: Ops, dtype: DType, operands: Sequence[str], lanes: int) -> str:
    stand_in = UOp(op, dtype, [UOp(Ops.VARIABLE, dtype, (), _UNKNOWN)] * len(operands))
    return emit_elementwise(code, stand_in, operands, lanes, scopes.target)


def sums_products(node: UOp) -> bool:
    """Whether a REDUCE is best done as multiply-adds, from the factors of its source."""
    return node.arg.op is Ops.ADD and node.src[0].op is Ops.MUL and node.dtype.is_float


def emit_reduce(scopes: Scopes, node: UOp, factors: Sequence[Value]) -> Value:
    """`factors` is the source alone, or the two sides of the product that it is."""
    op, dtype, source, shape = node.arg.op, node.dtype, shape_of(node.src[0]), shape_of(node)
    depth, lanes = scopes.place(*factors), lanes_of(source)
    if running := scopes.known.get(UOp(Ops.CUMULATIVE, dtype, node.src, node.arg)):  # its last lane is the total
        last = (f"extractelement {type_of(dtype, lanes)} {row}, i32 {lanes - 1}" for row in running.rows)
        return Value([scopes.once(each, running.depth) for each in last], shape, running.depth)
    terms = list(zip(*(scopes.spread(factor, dtype, source) for factor in factors), strict=True))
    code = scopes.code(depth)
    groups: list[list[tuple[str, ...]]] = [[] for _ in range(row_count(shape))]
    for term, row in zip(terms, broadcast_rows(shape, source), strict=True):
        groups[row].append(term)
    totals = [_combine(scopes, code, Ops.MUL, dtype, g[0], lanes) if len(factors) == 2 else g[0][0] for g in groups]
    for turn in range(1, len(groups[0])):
        step = Ops.FMA if len(factors) == 2 else op
        totals = [
            _combine(scopes, code, step, dtype, (*g[turn], t), lanes) for g, t in zip(groups, totals, strict=True)
        ]
    if lanes_of(shape) != lanes:
        totals = [_across_lanes(scopes, code, op, dtype, total, lanes) for total in totals]
    return Value(totals, shape, depth)


def _across_lanes(scopes: Scopes, code: Code, op: Ops, dtype: DType, vector: str, lanes: int) -> str:
    while lanes > 2:
        halves = [code.shuffle(dtype, lanes, vector, "poison", range(at, at + lanes // 2)) for at in (0, lanes // 2)]
        lanes //= 2
        vector = _combine(scopes, code, op, dtype, halves, lanes)
    pair = [code.value(f"extractelement {type_of(dtype, 2)} {vector}, i32 {lane}") for lane in (0, 1)]
    return _combine(scopes, code, op, dtype, pair, 1)


def emit_cumulative(scopes: Scopes, node: UOp, source: Value) -> Value:
    """Along the lanes, by doubling the distance at each step."""
    op, dtype, lanes, depth = node.arg.op, node.dtype, source.lanes, scopes.place(source)
    code, rows = scopes.code(depth), list(source.rows)
    for shift in (1 << power for power in range(lanes.bit_length() - 1)):
        # Turned, since LLVM shifts zeros in with an expand, which on AMD waits for what its register last held.
        turned = [
            code.shuffle(dtype, lanes, row, "poison", ((lane - shift) % lanes for lane in range(lanes))) for row in rows
        ]
        joined = [_combine(scopes, code, op, dtype, pair, lanes) for pair in zip(turned, rows, strict=True)]
        picks = [lane + lanes * (lane >= shift) for lane in range(lanes)]
        rows = [code.shuffle(dtype, lanes, *pair, picks) for pair in zip(rows, joined, strict=True)]
    return Value(rows, source.shape, depth)


def emit_permute(scopes: Scopes, node: UOp, source: Value) -> Value:
    """Swap the lanes with one other axis."""
    shape, depth, axis = shape_of(node), scopes.place(source), node.arg[-1]
    old = dict(zip(row_indices(source.shape), source.rows, strict=True))
    new: dict[tuple[int, ...], str] = {}
    for at in old:
        if at[axis] == 0:
            vectors = [old[(*at[:axis], row, *at[axis + 1 :])] for row in range(source.shape[axis])]
            for row, vector in enumerate(_transpose_any(scopes.code(depth), node.dtype, vectors, source.lanes)):
                new[(*at[:axis], row, *at[axis + 1 :])] = vector
    return Value([new[at] for at in row_indices(shape)], shape, depth)


def _transpose_any(code: Code, dtype: DType, vectors: list[str], lanes: int) -> list[str]:
    """The rows and the lanes are first made up to powers of two."""

    def resized(vectors: list[str], old: int, new: int) -> list[str]:
        picks = [min(lane, old) for lane in range(new)]
        return vectors if old == new else [code.shuffle(dtype, old, vector, "poison", picks) for vector in vectors]

    count = len(vectors)
    height, width = (1 << (extent - 1).bit_length() for extent in (count, lanes))
    turned = _transpose(code, dtype, resized(vectors, lanes, width) + ["poison"] * (height - count), width)
    return resized(turned[:lanes], height, count)


def _transpose(code: Code, dtype: DType, vectors: list[str], lanes: int) -> list[str]:
    """Square blocks are transposed one bit of the index at a time, with the shuffles that vector units have."""
    count = len(vectors)
    if count == 1:
        return [code.value(f"extractelement {type_of(dtype, lanes)} {vectors[0]}, i32 {lane}") for lane in range(lanes)]
    if count > lanes:
        top, bottom = (_transpose(code, dtype, half, lanes) for half in (vectors[: count // 2], vectors[count // 2 :]))
        return [code.shuffle(dtype, count // 2, a, b, range(count)) for a, b in zip(top, bottom, strict=True)]
    if count < lanes:
        sides = (range(at, at + lanes // 2) for at in (0, lanes // 2))
        halves = [[code.shuffle(dtype, lanes, vector, "poison", side) for vector in vectors] for side in sides]
        return [vector for half in halves for vector in _transpose(code, dtype, half, lanes // 2)]
    vectors = list(vectors)
    for bit in (1 << power for power in range(lanes.bit_length() - 1)):
        low = [lanes + lane - bit if lane & bit else lane for lane in range(lanes)]
        high = [lanes + lane if lane & bit else lane + bit for lane in range(lanes)]
        for row in (row for row in range(count) if not row & bit):
            pair = vectors[row], vectors[row + bit]
            vectors[row], vectors[row + bit] = (code.shuffle(dtype, lanes, *pair, picks) for picks in (low, high))
        if dtype in (dtypes.float32, dtypes.float64):  # LLVM would spend 15 ms looking for better chains of shuffles
            kind = type_of(dtype, lanes)
            fence = f"call {kind} @llvm.arithmetic.fence.{suffix_of(dtype, lanes)}"
            vectors = [code.value(f"{fence}({kind} {vector})") for vector in vectors]
    return vectors
