"""The emitter: a tile kernel as the text of one LLVM function, in SSA form that needs no optimisation passes."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

from jitgrad.errors import CompilerError
from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import index_of, lower, tested_index
from jitgrad.ir.opcodes import ELEMENTWISE
from jitgrad.ir.payloads import Variable
from jitgrad.ir.target import Target
from jitgrad.ir.tiles import Loop, TileKernel
from jitgrad.llvm import indices
from jitgrad.llvm.accesses import emit_load, emit_prefetch, emit_store
from jitgrad.llvm.arithmetic import emit_elementwise
from jitgrad.llvm.frames import cpu_frame, gpu_frame
from jitgrad.llvm.gpu_accesses import BARRIER, emit_shuffle
from jitgrad.llvm.indices import shape_of
from jitgrad.llvm.instructions import emit_instruction, operands_needed
from jitgrad.llvm.lanes import emit_cumulative, emit_permute, emit_reduce, sums_products
from jitgrad.llvm.text import constant, type_of
from jitgrad.llvm.values import Scopes, Value, lanes_of, row_count

LONG_SIDE = 60
"""A rare side of more nodes than this, such as a sine's, would be most of its kernel if each row had a copy."""


@dataclass(frozen=True)
class Emitted:
    symbol: str
    text: str
    scratch_bytes: int
    """A CPU thread's scratch, or a GPU block's shared memory."""
    threads: int = 1


def emit_kernel(kernel: TileKernel, symbol: str, target: Target) -> Emitted:
    """The kernel as one function called `symbol`, with the signature that `frames.py` gives it."""
    emitter = Emitter(target)
    if target.is_gpu:
        frame = gpu_frame(kernel, symbol, emitter.scopes)
        emitter.run(kernel.body)
    else:
        frame = cpu_frame(kernel, symbol, emitter.scopes)
        emitter.repeat(Loop((), (), (), kernel.task, kernel.task, kernel.task, kernel.body), "%first", "%end")
    text = "\n".join([*frame.head, *emitter.scopes.close(), "  ret void", "}\n"])
    return Emitted(symbol, text, frame.shared_bytes or emitter.scratch_bytes, kernel.threads)


class Emitter:
    def __init__(self, target: Target) -> None:
        self.scopes = Scopes(target)
        self.scratch_bytes = self.loops = 0

    # Statements.

    def run(self, block: UOp) -> None:
        for statement in block.src:
            if statement.op is Ops.LOOP:
                self._loop(statement)
            elif statement.op is Ops.STORE:
                self._store(statement)
            elif statement.op is Ops.BARRIER:
                self.scopes.code(self.scopes.depth).effect(BARRIER)
                self.scopes.remember(statement, Value([], (), self.scopes.depth))
            elif statement.op is Ops.INSTRUCTION:
                self.values(operands_needed(statement))
                self.scopes.remember(statement, emit_instruction(self.scopes, statement))
            elif statement.op is Ops.PREFETCH:
                self.values([statement.src[0], *indices.atoms_needed(statement.src[1])])
                emit_prefetch(self.scopes, statement)
            else:
                self.value(statement)

    def _store(self, node: UOp) -> None:
        memory, index, value, mask = node.src
        self.values([memory, *indices.atoms_needed(index), value, mask])
        shape = shape_of(UOp(Ops.WHERE, value.dtype, (mask, value, index)))
        emit_store(self.scopes, node, self.scopes.known[value], self.scopes.known[mask], shape)
        self.scopes.remember(node, Value([], (), self.scopes.depth))

    def _loop(self, node: UOp) -> None:
        scopes, loop = self.scopes, Loop.of(node)
        start, stop = (self.value(bound).rows[0] for bound in (loop.start, loop.stop))
        initial = [self.value(each).rows for each in loop.initial]
        if lower(index_of(loop.stop) - index_of(loop.start)) > 0:
            results = self.repeat(loop, start, stop)
        else:
            scopes.open(guarded=True)
            inner = self.repeat(loop, start, stop)
            lines, code = scopes.close(), scopes.code(scopes.depth)
            results = self._branch(code.value(f"icmp slt i64 {start}, {stop}"), lines, loop.initial, inner, initial)
        scopes.remember(node, Value([], (), scopes.depth))
        for number, (each, rows) in enumerate(zip(loop.initial, results, strict=True)):
            scopes.remember(UOp(Ops.RESULT, each.dtype, (node,), number), Value(rows, shape_of(each), scopes.depth))

    def repeat(self, loop: Loop, start: str, stop: str) -> list[Sequence[str]]:
        """A loop that runs at least once. Gives the rows of its last carried values."""
        scopes = self.scopes
        before, head, latch, after = map(scopes.label, ("before", "loop", "latch", "after"))
        initial = [self.value(each).rows for each in loop.initial]
        scopes.open(guarded=False)
        names = [[f"%{scopes.label('c')}" for _ in rows] for rows in [[start], *initial]]
        for variable, rows in zip((loop.counter, *loop.carried), names, strict=True):
            scopes.remember(variable, Value(rows, shape_of(variable), scopes.depth))
        loops = self.loops = self.loops + 1
        self.run(loop.body)
        following = [value.rows for value in self.values(loop.following)]
        code = scopes.code(scopes.depth)
        step = code.value(f"add nsw i64 {names[0][0]}, 1")
        again = code.value(f"icmp slt i64 {step}, {stop}")
        if not loop.carried or self.loops > loops:
            # LLVM's strength reduction is a third of its time, and repays that only in an innermost reduction.
            # This hides the counter from it.
            step = code.value(f"call i64 @llvm.expect.i64(i64 {step}, i64 0)")
        lines = [f"  br label %{before}", f"{before}:", f"  br label %{head}", f"{head}:"]
        for variable, *columns in zip(
            (loop.counter, *loop.carried), names, [[start], *initial], [[step], *following], strict=True
        ):
            kind = type_of(variable.dtype, lanes_of(shape_of(variable)))
            lines += (f"  {n} = phi {kind} [{a}, %{before}], [{b}, %{latch}]" for n, a, b in zip(*columns, strict=True))
        lines += [*scopes.close(), f"  br label %{latch}", f"{latch}:"]
        lines += f"  br i1 {again}, label %{head}, label %{after}", f"{after}:"
        scopes.code(scopes.depth).lines.append("\n".join(lines))
        return following

    def _branch(
        self,
        condition: str,
        lines: list[str],
        nodes: Sequence[UOp],
        taken: Sequence[Sequence[str]],
        skipped: Sequence[Sequence[str]],
        depth: int | None = None,
        weights: str = "",
    ) -> list[Sequence[str]]:
        """Run `lines` if the condition holds, and give the rows of `nodes` that either way leaves."""
        code = self.scopes.code(self.scopes.depth if depth is None else depth)
        test, begin, end, join = map(self.scopes.label, ("test", "then", "done", "join"))
        ahead = [f"  br label %{test}", f"{test}:", f"  br i1 {condition}, label %{begin}, label %{join}{weights}"]
        behind = [f"  br label %{end}", f"{end}:", f"  br label %{join}", f"{join}:"]
        code.lines.append("\n".join([*ahead, f"{begin}:", *lines, *behind]))
        kinds = [type_of(node.dtype, lanes_of(shape_of(node))) for node in nodes]
        return [
            [code.value(f"phi {kind} [{a}, %{end}], [{b}, %{test}]") for a, b in zip(new, old, strict=True)]
            for kind, new, old in zip(kinds, taken, skipped, strict=True)
        ]

    # Values.

    def value(self, node: UOp) -> Value:
        return self.values([node])[0]

    def values(self, roots: Iterable[UOp]) -> list[Value]:
        known, wanted = self.scopes.known, list(roots)
        pending = wanted[::-1]
        while pending:
            node = pending.pop()
            if node not in known:
                if missing := [source for source in _needs(node, known) if source not in known]:
                    pending += (node, *reversed(missing))
                else:
                    self.scopes.remember(node, self._compute(node))
        return [known[root] for root in wanted]

    def _compute(self, node: UOp) -> Value:
        scopes, op, shape = self.scopes, node.op, shape_of(node)
        if op is Ops.CONST:
            return Value([constant(node.dtype, node.arg)], ())
        if op in (Ops.AFFINE, Ops.IOTA):
            return indices.index_value(scopes, node)
        if _tests_index(node):
            return indices.nonnegative_value(scopes, node.src[1])
        if _narrows_index(node):
            narrow = node.src[0].cast(dtypes.int32)
            value = indices.index_value(scopes, node.src[0], dtypes.int32)
            return value if node is narrow else self._elementwise(narrow.cast(node.dtype), [value])
        if op is Ops.LOAD:
            return emit_load(scopes, node, scopes.known[node.src[2]], shape)
        if op is Ops.RARELY:
            return self._rarely(node)
        sources = [scopes.known[source] for source in _needs(node, scopes.known)]
        if op in ELEMENTWISE:
            return self._elementwise(node, sources)
        if op in (Ops.IDIV, Ops.IMOD):
            return indices.divided(scopes, node, *sources)
        if op is Ops.SHUFFLE:
            return emit_shuffle(scopes, node, *sources)
        if op is Ops.REDUCE:
            return emit_reduce(scopes, node, sources)
        if op in (Ops.CUMULATIVE, Ops.PERMUTE):
            return (emit_cumulative if op is Ops.CUMULATIVE else emit_permute)(scopes, node, *sources)
        if op is Ops.SHRINK:
            first = node.arg[0].start * row_count(shape)
            return Value(sources[0].rows[first : first + row_count(shape)], shape, scopes.place(*sources))
        if op is Ops.EXPAND:
            return Value(scopes.spread(sources[0], node.dtype, shape), shape, scopes.place(*sources))
        if op in (Ops.AFTER, Ops.RESHAPE):
            return Value(sources[0].rows, shape, scopes.place(*sources))
        if op is Ops.MEMORY and node.arg.space == "scratch":
            address = scopes.code(0).value(f"getelementptr i8, ptr %scratch, i64 {self.scratch_bytes}")
            self.scratch_bytes += -(-node.arg.size * node.dtype.itemsize // 64) * 64
            return Value([address], ())
        raise CompilerError(f"{op.name} is used where it has no value")

    def _elementwise(self, node: UOp, sources: Sequence[Value]) -> Value:
        scopes, shape = self.scopes, shape_of(node)
        depth, lanes = scopes.place(*sources), lanes_of(shape)
        columns = [scopes.spread(value, source.dtype, shape) for value, source in zip(sources, node.src, strict=True)]
        code, done = scopes.code(depth), {}
        for operands in zip(*columns, strict=True):
            if operands not in done:
                known = _decided(node, operands, lanes)
                if not known and node.op is Ops.AND:  # masks recur, and equal masks let loads be shared
                    known = scopes.once(f"and {type_of(node.dtype, lanes)} {', '.join(sorted(operands))}", depth)
                done[operands] = known or emit_elementwise(code, node, operands, lanes, scopes.target)
        return Value([done[operands] for operands in zip(*columns, strict=True)], shape, depth)

    def _rarely(self, node: UOp) -> Value:
        """One branch for the whole tile. Nothing of the slow side is lifted out of it."""
        scopes, shape, (condition, slow, fast) = self.scopes, shape_of(node), node.src
        depth = scopes.place(*(scopes.known[each] for each in (condition, fast, *_inputs(slow, scopes))))
        flags, usual = scopes.known[condition], scopes.spread(scopes.known[fast], node.dtype, shape)
        code, kind, needed = scopes.code(depth), type_of(dtypes.bool, flags.lanes), flags.rows[0]
        for row in flags.rows[1:]:
            needed = code.value(f"or {kind} {needed}, {row}")
        if flags.lanes > 1:
            needed = code.value(f"call i1 @llvm.vector.reduce.or.v{flags.lanes}i1({kind} {needed})")
        floor = scopes.floor
        scopes.open(guarded=True)
        scopes.floor = scopes.depth
        if row_count(shape_of(slow)) > 1 and len(slow.toposort(lambda each: each not in scopes.known)) > LONG_SIDE:
            scopes.remember(slow, self._row_by_row(slow))
        chosen = self.value(condition.where(slow, fast)).rows
        lines, scopes.floor = scopes.close(), floor
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}'
        (rows,) = self._branch(needed, lines, [node], [chosen], [usual], depth, weights)
        assert len(rows) == row_count(shape)
        return Value(rows, shape, depth)

    def _row_by_row(self, node: UOp) -> Value:
        """Elementwise work, written out for one row. A loop carries all the rows, and each turn moves them up one."""
        scopes, shape = self.scopes, shape_of(node)
        inputs = {each: each for each in _inputs(node, scopes)}
        tiles = [each for each in inputs if row_count(shape_of(each)) > 1]
        blank = Value([constant(node.dtype, 0)], ())
        initial, carried = [], []
        for each in (*tiles, node):
            value = scopes.known.get(each, blank)
            rows = scopes.spread(value, each.dtype, (*shape[:-1], lanes_of(shape_of(each))))
            initial.append([_variable(each) for _ in rows])
            carried.append([_variable(each) for _ in rows])
            for start, row in zip(initial[-1], rows, strict=True):
                scopes.remember(start, Value([row], shape_of(start), scopes.depth))
        result = node.substitute(inputs | {each: rows[0] for each, rows in zip(tiles, carried, strict=False)})
        following = [[*rows[1:], result if rows is carried[-1] else rows[0]] for rows in carried]
        counter, count = UOp(Ops.VARIABLE, dtypes.int64, (), Variable("row")), row_count(shape)
        first, held, moved = (tuple(chain.from_iterable(each)) for each in (initial, carried, following))
        loop = Loop(first, held, moved, counter, counter, counter, UOp(Ops.BLOCK, dtypes.void))
        last = self.repeat(loop, "0", str(count))
        return Value([rows[0] for rows in last[-count:]], shape, scopes.depth)


def _variable(like: UOp) -> UOp:
    """For one row of a tile."""
    return UOp(Ops.VARIABLE, like.dtype, (), Variable("row", shape_of(like)[-1:]))


def _inputs(root: UOp, scopes: Scopes) -> list[UOp]:
    return [node for node in root.toposort(lambda node: node not in scopes.known) if node in scopes.known]


def _tests_index(node: UOp) -> bool:
    return node.op is Ops.LE and node.src[1].op in (Ops.AFFINE, Ops.IOTA) and tested_index(node) is not None


def _narrows_index(node: UOp) -> bool:
    """Whether it converts a vector of indices that fit 32 bits, which are then never made in 64."""
    if node.op is not Ops.CAST or node.src[0].op not in (Ops.AFFINE, Ops.IOTA) or lanes_of(shape_of(node)) == 1:
        return False
    return node.dtype is dtypes.int32 or max(-node.src[0].vmin, node.src[0].vmax) < 2**31


def _needs(node: UOp, known: Container[Hashable]) -> Sequence[UOp]:
    """The nodes that must have values before this one is emitted."""
    op = node.op
    if op is Ops.AFFINE:
        return indices.atoms_needed(node)
    if op is Ops.LOAD:
        return [node.src[0], *indices.atoms_needed(node.src[1]), node.src[2]]
    if _tests_index(node) or _narrows_index(node):
        return indices.atoms_needed(node.src[-1])
    if op is Ops.RARELY:
        if node.src[0] not in known or node.src[2] not in known:  # these first, so that the walk below stops early
            return node.src[0], node.src[2]
        outside = node.src[1].toposort(lambda each: each.op in ELEMENTWISE and each not in known)
        return [each for each in outside if each.op not in ELEMENTWISE]
    return node.src[0].src if op is Ops.REDUCE and sums_products(node) else node.src


def _decided(node: UOp, operands: Sequence[str], lanes: int) -> str | None:
    """A row of masks or of a selection that a constant mask decides. Such rows are common in remainders."""
    true, false = (constant(dtypes.bool, flag, lanes) for flag in (True, False))
    if node.op is Ops.WHERE and operands[0] in (true, false):
        return operands[1 if operands[0] == true else 2]
    if node.op is Ops.AND and node.dtype is dtypes.bool and (true in operands or false in operands):
        return false if false in operands else operands[operands[0] == true]
    return None
