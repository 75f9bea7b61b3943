"""Gathers whose lanes turn out to lie close together, as in resampling: two vector loads and a shuffle."""

from __future__ import annotations

from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import from_terms, index_of, node_of, terms_of, upper
from jitgrad.llvm.indices import index_value, shape_of
from jitgrad.llvm.text import Code, constant, suffix_of, type_of
from jitgrad.llvm.values import Scopes, Shape, Value, lanes_of

_FEATURES = {16: "avx512f", 8: "avx2"}
"""What it takes to shuffle so many lanes of 32 bits by a vector of places."""


def has_windows(scopes: Scopes, node: UOp, shape: Shape) -> bool:
    """Whether `gather_by_windows` can do a LOAD, and may gain: a long list of int64 places is seldom in order."""
    memory, lanes = node.src[0], lanes_of(shape)
    size = memory.arg.size if memory.op is Ops.MEMORY else None
    fits = isinstance(size, int) and 2 * lanes <= size < 2**31
    if not fits or node.dtype.itemsize != 4 or _FEATURES.get(lanes) not in scopes.target.features:
        return False
    vectors = node.src[1].toposort(lambda each: each.op is not Ops.LOAD and bool(each.shape))
    lists = (each.src[0] for each in vectors if each.op is Ops.LOAD and each.dtype is dtypes.int64)
    return all(each.op is Ops.MEMORY and 2 * upper(each.arg.size) < upper(memory.arg.size) for each in lists)


def _shuffled(code: Code, lanes: int, low: str, high: str, places: str) -> str:
    vector, whole = type_of(dtypes.float32, lanes), type_of(dtypes.int32, lanes)
    if lanes == 16:
        operands = f"{vector} {low}, {whole} {places}, {vector} {high}"
        return code.value(f"call {vector} @llvm.x86.avx512.vpermi2var.ps.512({operands})")
    low, high = (
        code.value(f"call {vector} @llvm.x86.avx2.permps({vector} {v}, {whole} {places})") for v in (low, high)
    )
    is_low = code.value(f"icmp ult {whole} {places}, {constant(dtypes.int32, lanes, lanes)}")
    return code.value(f"select {type_of(dtypes.bool, lanes)} {is_low}, {vector} {low}, {vector} {high}")


def gather_by_windows(scopes: Scopes, node: UOp, mask: Value, shape: Shape) -> Value:
    """One branch for the whole tile: whether each row lies within two vectors from its first lane.

    Indices wrap around in 32 bits, which hold every one that is not masked off.
    """
    terms, lanes, base = terms_of(index_of(node.src[1])), lanes_of(shape), scopes.known[node.src[0]]
    varying = from_terms({p: c for p, c in terms.items() if any(lanes_of(shape_of(atom)) > 1 for atom in p)})
    across, along = (index_value(scopes, node_of(p), dtypes.int32) for p in (varying, index_of(node.src[1]) - varying))
    depth = max(scopes.guard_depth, scopes.place(base, across, along, mask))
    code, near, far = scopes.code(depth), Code(scopes.numbers), Code(scopes.numbers)
    whole, flags, kind, vector = (type_of(d, lanes) for d in (dtypes.int32, dtypes.bool, node.dtype, dtypes.float32))
    zero, last = constant(node.dtype, 0, lanes), node.src[0].arg.size - 2 * lanes
    rows = scopes.spread(across, dtypes.int32, shape), scopes.spread(along, dtypes.int32, (*shape[:-1], 1))
    results, apart = [], "false"
    for offsets, shift, on in zip(*rows, scopes.spread(mask, dtypes.bool, shape), strict=True):
        first = scopes.once(f"extractelement {whole} {offsets}, i32 0", depth)
        places = scopes.once(f"sub {whole} {offsets}, {scopes.splat(first, dtypes.int32, lanes, depth)}", depth)
        beyond = scopes.once(f"icmp uge {whole} {places}, {constant(dtypes.int32, 2 * lanes, lanes)}", depth)
        beyond = scopes.once(f"and {flags} {beyond}, {on}", depth)
        start = code.value(f"add i32 {first}, {shift}")
        for fault in (f"call i1 @llvm.vector.reduce.or.v{lanes}i1({flags} {beyond})", f"icmp ugt i32 {start}, {last}"):
            apart = code.value(f"or i1 {apart}, {scopes.once(fault, depth)}")
        address = near.value(f"getelementptr i32, ptr {base.rows[0]}, i32 {start}")
        halves = address, near.value(f"getelementptr i32, ptr {address}, i32 {lanes}")
        low, high = (near.value(f"load {vector}, ptr {half}, align 4") for half in halves)
        picked = near.value(f"bitcast {vector} {_shuffled(near, lanes, low, high, places)} to {kind}")
        picked = near.value(f"select {flags} {on}, {kind} {picked}, {kind} {zero}")
        index = far.value(f"add {whole} {places}, {scopes.splat(start, dtypes.int32, lanes, depth)}")
        addresses = far.value(f"getelementptr i32, ptr {base.rows[0]}, {whole} {index}")
        operands = f"<{lanes} x ptr> align 4 {addresses}, {flags} {on}, {kind} {zero}"
        gathered = far.value(f"call {kind} @llvm.masked.gather.{suffix_of(node.dtype, lanes)}.v{lanes}p0({operands})")
        results.append((picked, gathered))
    close, distant, join = map(scopes.label, ("near", "far", "join"))
    lines = [f"  br i1 {apart}, label %{distant}, label %{close}"]
    lines += f"{close}:", *near.lines, f"  br label %{join}", f"{distant}:", *far.lines, f"  br label %{join}"
    code.lines.append("\n".join([*lines, f"{join}:"]))
    return Value([code.value(f"phi {kind} [{a}, %{close}], [{b}, %{distant}]") for a, b in results], shape, depth)
