"""The table of a GPU's matrix instructions, as inline PTX."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from jitgrad.ir import Ops, UOp, dtypes, instructions
from jitgrad.ir.instructions import CHUNK_BYTES, DOT_DEPTH, GROUP, Described, Queue
from jitgrad.ir.payloads import TensorMap
from jitgrad.ir.tiles import WARP
from jitgrad.llvm.indices import atoms_needed, index_value, parts_of, row_addresses, shape_of
from jitgrad.llvm.text import Code, type_of
from jitgrad.llvm.values import Scopes, Shape, Value, row_count

_TYPES = {dtypes.float16: "f16", dtypes.bfloat16: "bf16"}
_CONSTRAINTS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "float": "f", "ptr": "l"}
_SPACES = {"global": 1, "shared": 3}
_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}
_RELAXED_ARRIVAL = "barrier.cluster.arrive.relaxed"
_FENCE_SCOPES = {"block": "cta", "cluster": "cluster", "device": "gpu"}
_BOTH_BLOCKS = 0b11
_WITHIN_BLOCK = 0x3FFFF
"""The bits above these, in an address of shared memory, number the blocks of a cluster."""
_COMMITS = {Queue.COPIES: "cp.async.commit_group", Queue.STORES: "cp.async.bulk.commit_group"}
_AWAITS = {
    Queue.COPIES: "cp.async.wait_group",
    Queue.DOTS: "wgmma.wait_group.sync.aligned",
    Queue.STORES: "cp.async.bulk.wait_group.read",
}


def operands_needed(node: UOp) -> list[UOp]:
    """An index is not made as a number, so that the constants of its rows can go into addresses."""
    return [each for source in node.src for each in (atoms_needed(source) if source.op is Ops.AFFINE else [source])]


def emit_instruction(scopes: Scopes, node: UOp) -> Value:
    return Value(_TABLE[type(node.arg)](_Writer(scopes), node.arg, *node.src) or [], node.arg.shape, scopes.depth)


@dataclass
class _Statement:
    """One piece of inline PTX. Its `count` results of type `kind` are the operands $0, $1 and so on."""

    code: Code
    kind: str = "i32"
    count: int = 0
    constraints: list[str] = field(default_factory=list)
    arguments: list[str] = field(default_factory=list)

    @property
    def results(self) -> str:
        return _listed([f"${number}" for number in range(self.count)])

    def take(self, kind: str, value: str) -> str:
        self.constraints.append(_CONSTRAINTS[kind.split()[0]])
        self.arguments.append(f"{kind} {value}")
        return f"${self.count + len(self.arguments) - 1}"

    def update(self, values: Sequence[str]) -> None:
        """The results start as these values."""
        self.constraints += map(str, range(len(values)))
        self.arguments += (f"{self.kind} {value}" for value in values)

    def write(self, text: str) -> list[str]:
        constraints = ",".join([*[f"={_CONSTRAINTS[self.kind]}"] * self.count, *self.constraints, "~{memory}"])
        call = f'asm sideeffect "{text}", "{constraints}"({", ".join(self.arguments)}) convergent'
        if not self.count:
            self.code.effect(f"call void {call}")
            return []
        record = _listed([self.kind] * self.count)
        whole = self.code.value(f"call {record} {call}")
        return [self.code.value(f"extractvalue {record} {whole}, {number}") for number in range(self.count)]


def _listed(items: Sequence[str]) -> str:
    return f"{{{', '.join(items)}}}"


@dataclass(frozen=True)
class _Writer:
    scopes: Scopes

    @property
    def code(self) -> Code:
        return self.scopes.code(self.scopes.depth)

    def plain(self, text: str) -> None:
        _Statement(self.code).write(f"{text};")

    def _number(self, node: UOp) -> Value:
        return index_value(self.scopes, node, dtypes.int32)

    def _places(self, memory: UOp, index: UOp, shape: Shape) -> list[tuple[str, str, int]]:
        """For each row: the type of a pointer, the pointer, and the bytes from there on."""
        scopes, parts = self.scopes, parts_of(index, shape)
        starts = row_addresses(scopes, scopes.known[memory], type_of(memory.dtype), parts)
        kind = f"ptr addrspace({_SPACES[(memory.src[0] if memory.src else memory).arg.space]})"
        places = []
        for start, offset in zip(starts.rows, parts.offsets, strict=True):
            offset *= memory.dtype.itemsize
            if abs(offset) >= 2**31:
                start, offset = scopes.once(f"getelementptr i8, ptr {start}, i64 {offset}", starts.depth), 0
            places.append((kind, scopes.once(f"addrspacecast ptr {start} to {kind}", starts.depth), offset))
        return places

    @staticmethod
    def _address(statement: _Statement, place: tuple[str, str, int]) -> str:
        return f"[{statement.take(*place[:2])}+{place[2]}]"

    def _lone_address(self, statement: _Statement, memory: UOp, index: UOp) -> str:
        return self._address(statement, self._places(memory, index, ())[0])

    def _is_below(self, threads: int) -> str:
        """Whether this thread's number is. The shuffle tells ptxas that a whole warp agrees."""
        thread = self.scopes.once("call i32 @llvm.nvvm.read.ptx.sreg.tid.x()", 0)
        first = self.scopes.once(f"call i32 @llvm.nvvm.shfl.sync.idx.i32(i32 -1, i32 {thread}, i32 0, i32 31)", 0)
        return self.scopes.once(f"icmp ult i32 {first}, {threads}", 0)

    def _write_for_one(self, statement: _Statement, text: str, mask: UOp | None = None) -> None:
        """PTX that one thread runs for the block. The election tells ptxas that it is only one."""
        flag = self._is_below(WARP)
        if mask is not None:
            flag = self.scopes.once(f"and i1 {flag}, {self.scopes.known[mask].rows[0]}", self.scopes.depth)
        election = (
            f"@!{statement.take('i1', flag)} bra.uni past${{:uid}}; elect.sync _|one, -1; @!one bra past${{:uid}}"
        )
        statement.write(f"{{ .reg .pred one; {election}; {text}; past${{:uid}}: }}")

    def _words(self, fragments: UOp) -> list[list[str]]:
        """The register of each 8 by 8 matrix of 16-bit fragments, row by row."""
        value = self.scopes.known[fragments]
        words = [self.scopes.once(f"bitcast <2 x i16> {row} to i32", value.depth) for row in value.rows]
        return [words[start : start + value.shape[1]] for start in range(0, len(words), value.shape[1])]

    def _floats(self, sums: UOp) -> list[list[str]]:
        rows = self.scopes.known[sums].rows
        return [[self.code.value(f"extractelement <2 x float> {row}, i32 {lane}") for lane in (0, 1)] for row in rows]

    def _pairs(self, floats: Sequence[str]) -> list[str]:
        firsts = (self.code.value(f"insertelement <2 x float> poison, float {each}, i32 0") for each in floats[::2])
        pairs = zip(firsts, floats[1::2], strict=True)
        return [self.code.value(f"insertelement <2 x float> {first}, float {last}, i32 1") for first, last in pairs]

    def copy(self, how: instructions.Copy, shared: UOp, place: UOp, memory: UOp, index: UOp, count: UOp) -> None:
        shape, itemsize = shape_of(UOp(Ops.WHERE, index.dtype, (count, place, index))), memory.dtype.itemsize
        is_flag, size = count.dtype is dtypes.bool, how.width * itemsize
        counts = self.scopes.known[count] if is_flag else self._number(count)
        rows = self._places(shared, place, shape), self._places(memory, index, shape)
        for to, source, each in zip(*rows, self.scopes.spread(counts, count.dtype, shape), strict=True):
            statement = _Statement(self.code)
            text = f"{self._address(statement, to)}, {self._address(statement, source)}, {size}"
            if not is_flag:
                text += f", {statement.take('i32', self.scopes.once(f'mul i32 {each}, {itemsize}', counts.depth))}"
            elif each != "1":
                text += f", {statement.take('i1', self.scopes.once(f'xor i1 {each}, 1', counts.depth))}"
            # Only whole chunks may bypass the first cache.
            statement.write(f"cp.async.{'cg' if size == CHUNK_BYTES else 'ca'}.shared.global {text};")

    def reset_signal(self, how: instructions.ResetSignal, signals: UOp, slot: UOp) -> None:
        statement = _Statement(self.code)
        signal = self._lone_address(statement, signals, slot)
        self._write_for_one(statement, f"mbarrier.init.shared::cta.b64 {signal}, 1")

    def arrive(self, how: instructions.Arrive, signals: UOp, slot: UOp, mask: UOp) -> None:
        statement = _Statement(self.code)
        signal = self._lone_address(statement, signals, slot)
        self._write_for_one(statement, f"mbarrier.arrive.shared::cta.b64 _, {signal}", mask)

    def await_signal(self, how: instructions.AwaitSignal, signals: UOp, slot: UOp, parity: UOp) -> None:
        statement = _Statement(self.code)
        operands = (
            f"{self._lone_address(statement, signals, slot)}, {statement.take('i32', self._number(parity).rows[0])}"
        )
        attempt = f"mbarrier.try_wait.parity.shared::cta.b64 done, {operands}"
        statement.write(f"{{ .reg .pred done; again${{:uid}}: {attempt}; @!done bra again${{:uid}}; }}")

    def _coordinates(self, corner: Sequence[UOp]) -> list[str]:
        return [self._number(each).rows[0] for each in corner]

    def _box(self, statement: _Statement, view: TensorMap, corner: Sequence[str]) -> str:
        address = statement.take("ptr", self.scopes.known[view].rows[0])
        return f"[{address}, {_listed([statement.take('i32', each) for each in corner])}]"

    def copy_box(self, how: instructions.CopyBox, shared: UOp, place: UOp, memory: UOp, mask: UOp, *rest: UOp) -> None:
        statement, size = _Statement(self.code), how.map.box[0] * how.map.box[1] * memory.dtype.itemsize
        signal = self._lone_address(statement, *rest[:2])
        (kind, pointer, offset), at = self._places(shared, place, ())[0], self._coordinates(rest[2:])
        name = f"cp.async.bulk.tensor.{len(how.map.box)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        if how.paired:
            code, rank = self.code, self.scopes.once("call i32 @llvm.nvvm.read.ptx.sreg.cluster.ctarank()", 0)
            pointer = code.value(f"getelementptr [{size} x i8], {kind} {pointer}, i32 {rank}")
            at[1] = code.value(f"add i32 {at[1]}, {code.value(f'mul i32 {rank}, {how.map.box[1]}')}")
        operands = f"{self._address(statement, (kind, pointer, offset))}, {self._box(statement, how.map, at)}, {signal}"
        copy = f"{name} {operands}"
        if how.paired:
            copy = f"{name}.multicast::cluster {operands}, {statement.take('i16', str(_BOTH_BLOCKS))}"
        expect = f"mbarrier.expect_tx.shared::cta.b64 {signal}, {size << how.paired}"
        self._write_for_one(statement, f"{expect}; {copy}", mask)

    def meet_pair(self, how: instructions.MeetPair) -> None:
        arrival = "fence.mbarrier_init.release.cluster; barrier.cluster.arrive" if how.ordering else _RELAXED_ARRIVAL
        self.plain(f"{arrival}.aligned; barrier.cluster.wait.aligned")

    def meet_some(self, how: instructions.MeetSome) -> None:
        before, below = (self._is_below(threads) for threads in (how.first, how.first + how.count))
        statement = _Statement(self.code)
        among = statement.take("i1", self.scopes.once(f"xor i1 {before}, {below}", 0))
        statement.write(f"@{among} barrier.sync {how.number}, {how.count};")

    def fence(self, how: instructions.Fence) -> None:
        if self.scopes.target.is_gpu:
            self.plain(f"fence.acq_rel.{_FENCE_SCOPES[how.scope]}")
        elif how.scope == "device":  # one thread runs a whole cluster
            self.code.effect("fence acq_rel")

    def stagger(self, how: instructions.Stagger) -> None:
        """The loop never repeats. Without it ptxas moves the barrier past all the work that is meant to overlap."""
        statement = _Statement(self.code)
        first, always = (statement.take("i1", self._is_below(threads)) for threads in (GROUP, 2**16))
        statement.write(f"again${{:uid}}: @{'!' * how.early}{first} barrier.sync 1; @!{always} bra.uni again${{:uid}};")

    def store_box(self, how: instructions.StoreBox, shared: UOp, place: UOp, memory: UOp, *corner: UOp) -> None:
        statement, name = _Statement(self.code), f"cp.async.bulk.tensor.{len(corner)}d.global.shared::cta.bulk_group"
        box = self._box(statement, how.map, self._coordinates(corner))
        self._write_for_one(statement, f"{name} {box}, {self._lone_address(statement, shared, place)}")

    def load_matrices(self, how: instructions.LoadMatrices, shared: UOp, index: UOp) -> list[str]:
        rows, columns, _ = how.shape
        squares = itertools.product(range(0, rows, 2), range(0, columns, 2))
        found = [""] * row_count(how.shape)
        for (row, column), place in zip(
            squares, self._places(shared, index, (rows // 2, columns // 2, 1)), strict=True
        ):
            statement, name = (
                _Statement(self.code, "i32", 4),
                f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * how.transposed}",
            )
            words = statement.write(f"{name}.shared.b16 {statement.results}, {self._address(statement, place)};")
            for word, steps in zip(words, itertools.product((0, 1), repeat=2), strict=True):
                down, across = reversed(steps) if how.below else steps
                found[(row + down) * columns + column + across] = self.code.value(f"bitcast i32 {word} to <2 x i16>")
        return found

    @staticmethod
    def _left(statement: _Statement, words: list[list[str]], row: int, column: int) -> str:
        return _listed([statement.take("i32", words[row + i][column + j]) for j in (0, 1) for i in (0, 1)])

    def warp_dot(self, how: instructions.WarpDot, sums: UOp, left: UOp, right: UOp) -> list[str]:
        (rows, columns, _), kind = how.shape, _TYPES[right.dtype]
        name = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32"
        old, new, ours, theirs = self._floats(sums), [""] * row_count(how.shape), self._words(left), self._words(right)
        for row, column in itertools.product(range(0, rows, 2), range(columns)):
            statement, top, bottom = (
                _Statement(self.code, "float", 4),
                row * columns + column,
                (row + 1) * columns + column,
            )
            statement.update(old[top] + old[bottom])
            operands = self._left(statement, ours, row, how.start // 8)
            operands += f", {_listed([statement.take('i32', word) for word in theirs[column]])}"
            floats = statement.write(f"{name} {statement.results}, {operands}, {statement.results};")
            new[top], new[bottom] = self._pairs(floats)
        return new

    def _descriptors(self, how: Described, depth: int, shared: UOp, start: UOp) -> list[str]:
        """For each instruction: its start and two strides, all in chunks, and the swizzle."""
        code, line, (kind, pointer, offset) = self.code, 2 * how.width, self._places(shared, start, ())[0]
        between_panels = 2 * how.apart // CHUNK_BYTES if how.turned else 1
        low, high = between_panels << 16, (_SWIZZLE_CODES[line] << 30 | 8 * line // CHUNK_BYTES) << 32
        address = code.value(f"add i32 {code.value(f'ptrtoint {kind} {pointer} to i32')}, {offset}")
        chunk = code.value(f"udiv i32 {code.value(f'and i32 {address}, {_WITHIN_BLOCK}')}, {CHUNK_BYTES}")
        starts = (2 * how.offset(0, step) // CHUNK_BYTES for step in range(0, depth, DOT_DEPTH))
        words = (code.value(f"zext i32 {code.value(f'add i32 {chunk}, {low + each}')} to i64") for each in starts)
        return [code.value(f"or i64 {word}, {high}") for word in words]

    def _in_register_order(self, sums: UOp) -> list[str]:
        """A warpgroup's instruction takes the two rows of each column of matrices together."""
        floats = self._floats(sums)
        half = len(floats) // 2
        return [each for top, bottom in zip(floats[:half], floats[half:], strict=True) for each in top + bottom]

    def _in_tile_order(self, floats: Sequence[str]) -> list[str]:
        pairs = self._pairs(floats)
        return pairs[::2] + pairs[1::2]

    def group_dot(self, how: instructions.GroupDot, sums: UOp, *sources: UOp) -> list[str]:
        kind, columns = _TYPES[sources[0].dtype], how.shape[1]
        name = f"wgmma.mma_async.sync.aligned.m64n{8 * columns}k16.f32.{kind}.{kind}"
        statement = _Statement(self.code, "float", 4 * columns)
        statement.update([] if how.fresh else self._in_register_order(sums))
        rights = [statement.take("i64", each) for each in self._descriptors(how.right, how.depth, *sources[-2:])]
        if how.left:
            lefts = [statement.take("i64", each) for each in self._descriptors(how.left, how.depth, *sources[:2])]
        else:
            lefts = [self._left(statement, self._words(sources[0]), 0, 2 * step) for step in range(len(rights))]
        turned = ", ".join(str(int(side.turned)) for side in (how.left, how.right) if side)
        lines = [
            f"{name} {statement.results}, {a}, {b}, {int(step > 0 or not how.fresh)}, 1, 1, {turned};"
            for step, (a, b) in enumerate(zip(lefts, rights, strict=True))
        ]
        text = " ".join(["wgmma.fence.sync.aligned;", *lines, "wgmma.commit_group.sync.aligned;"])
        return self._in_tile_order(statement.write(text))

    def landed(self, how: instructions.Landed, sums: UOp) -> list[str]:
        """No instruction: it keeps LLVM from reading the sums ahead of the wait."""
        statement = _Statement(self.code, "float", 4 * how.shape[1])
        statement.update(self._in_register_order(sums))
        return self._in_tile_order(statement.write(""))


_TABLE: dict[type[instructions.Instruction], Callable[..., list[str] | None]] = {
    instructions.Commit: lambda writer, how: writer.plain(_COMMITS[how.queue]),
    instructions.Await: lambda writer, how: writer.plain(f"{_AWAITS[how.queue]} {how.pending}"),
    instructions.Publish: lambda writer, how: writer.plain("fence.proxy.async.shared::cta"),
    instructions.Landed: _Writer.landed,
    instructions.Copy: _Writer.copy,
    instructions.ResetSignal: _Writer.reset_signal,
    instructions.CopyBox: _Writer.copy_box,
    instructions.MeetPair: _Writer.meet_pair,
    instructions.MeetWarp: lambda writer, how: writer.plain("bar.warp.sync -1"),
    instructions.MeetSome: _Writer.meet_some,
    instructions.Fence: _Writer.fence,
    instructions.Stagger: _Writer.stagger,
    instructions.Arrive: _Writer.arrive,
    instructions.AwaitSignal: _Writer.await_signal,
    instructions.StoreBox: _Writer.store_box,
    instructions.LoadMatrices: _Writer.load_matrices,
    instructions.WarpDot: _Writer.warp_dot,
    instructions.GroupDot: _Writer.group_dot,
}
