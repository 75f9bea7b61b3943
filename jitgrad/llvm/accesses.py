"""Loads and stores of tiles: whole vectors where the lanes lie together or a few elements apart, or else gathers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from jitgrad.ir import DType, UOp, dtypes
from jitgrad.llvm.gpu_accesses import load_rows, store_rows
from jitgrad.llvm.indices import index_value, mask_constant, parts_of, row_addresses, shape_of
from jitgrad.llvm.text import Code, constant, suffix_of, type_of
from jitgrad.llvm.values import Scopes, Shape, Value, lanes_of
from jitgrad.llvm.windows import gather_by_windows, has_windows

MAX_SHUFFLED_STEP = 4
"""Up to this far apart, moving all the elements between and shuffling beats moving each lane alone."""
SPARE = "%spare"
ZEROS = "%zeros"
"""What a masked-off scalar store, and a load that is masked off whole, use in place of their addresses."""
ZEROS_BYTES = 1024
"""The widest vector that a schedule may ask for: 128 lanes of 8 bytes."""


@dataclass(frozen=True)
class _Row:
    """One row of an access. With `step` None, `address` is a vector of addresses."""

    code: Code
    dtype: DType
    lanes: int
    address: str
    step: int | None
    mask: str
    flag: str | None = None
    """The scalar that every lane of the mask is, if there is one."""

    @property
    def always(self) -> bool:
        return self.mask == constant(dtypes.bool, True, self.lanes)

    @property
    def never(self) -> bool:
        return self.mask == constant(dtypes.bool, False, self.lanes)

    @property
    def align(self) -> str:
        return f"align {self.dtype.itemsize}"

    def dense(self) -> tuple[_Row, list[int]]:
        """The access to all the elements from the lowest lane to the highest, and where each lane is among them."""
        assert self.step is not None
        step, width = abs(self.step), self.lanes * abs(self.step)
        places = [lane * step for lane in range(self.lanes)][:: 1 if self.step > 0 else -1]
        address = self.address
        if self.step < 0:
            address = self.code.value(f"getelementptr {type_of(self.dtype)}, ptr {address}, i64 {-places[0]}")
        if self.always:
            mask = mask_constant([place in places for place in range(width)])
        else:
            picks = (places.index(place) if place in places else self.lanes for place in range(width))
            mask = self.code.shuffle(dtypes.bool, self.lanes, self.mask, "zeroinitializer", picks)
        return _Row(self.code, self.dtype, width, address, 1, mask), places

    def scalar_address(self) -> str:
        return (
            self.address if self.always else self.code.value(f"select i1 {self.mask}, ptr {self.address}, ptr {SPARE}")
        )

    def load(self) -> str:
        code, kind, flags = self.code, type_of(self.dtype, self.lanes), type_of(dtypes.bool, self.lanes)
        zero, suffix = constant(self.dtype, 0, self.lanes), suffix_of(self.dtype, self.lanes)
        if self.never:
            return zero
        if self.flag and not self.always and (self.lanes == 1 or self.step == 1):
            # A masked load from a page that is not mapped takes hundreds of cycles, even with no lane on.
            address = code.value(f"select i1 {self.flag}, ptr {self.address}, ptr {ZEROS}")
            return code.value(f"load {kind}, ptr {address}, {self.align}")
        rest = f"{self.align} {self.address}, {flags} {self.mask}, {kind} {zero}"
        if self.step is None:
            return code.value(f"call {kind} @llvm.masked.gather.{suffix}.v{self.lanes}p0(<{self.lanes} x ptr> {rest})")
        if self.step != 1 and self.lanes > 1:
            whole, places = self.dense()
            return code.shuffle(self.dtype, whole.lanes, whole.load(), "poison", places)
        if self.always:
            return code.value(f"load {kind}, ptr {self.address}, {self.align}")
        return code.value(f"call {kind} @llvm.masked.load.{suffix}.p0(ptr {rest})")

    def store(self, value: str) -> None:
        code, kind, flags = self.code, type_of(self.dtype, self.lanes), type_of(dtypes.bool, self.lanes)
        suffix, rest = suffix_of(self.dtype, self.lanes), f"{self.align} {self.address}, {flags} {self.mask}"
        if self.never:
            return
        if self.lanes == 1 or (self.step == 1 and self.always):
            code.effect(f"store {kind} {value}, ptr {self.scalar_address()}, {self.align}")
        elif self.step is None:
            pointers = f"<{self.lanes} x ptr>"
            code.effect(f"call void @llvm.masked.scatter.{suffix}.v{self.lanes}p0({kind} {value}, {pointers} {rest})")
        elif self.step == 1:
            code.effect(f"call void @llvm.masked.store.{suffix}.p0({kind} {value}, ptr {rest})")
        else:
            whole, places = self.dense()
            picks = (places.index(place) if place in places else 0 for place in range(whole.lanes))
            whole.store(code.shuffle(self.dtype, self.lanes, value, "poison", picks))


def _stored_as(dtype: DType) -> DType:
    return dtypes.uint8 if dtype is dtypes.bool else dtype


def _rows(scopes: Scopes, node: UOp, mask: Value, shape: Shape, least_depth: int) -> tuple[Iterator[_Row], int]:
    """The rows of a LOAD or STORE, and the scope that they go in."""
    base, parts, lanes = scopes.known[node.src[0]], parts_of(node.src[1], shape), lanes_of(shape)
    dtype = _stored_as(node.src[0].dtype)
    element, masks = type_of(dtype), scopes.spread(mask, dtypes.bool, shape)
    if parts.is_regular and (lanes == 1 or 0 < abs(parts.lane_step) <= MAX_SHUFFLED_STEP):
        starts, step = row_addresses(scopes, base, element, parts), parts.lane_step
        offsets = [f"i64 {offset}" for offset in parts.offsets]
    else:
        index, step = index_value(scopes, node.src[1]), None
        offsets = [f"{type_of(dtypes.int64, lanes)} {row}" for row in scopes.spread(index, dtypes.int64, shape)]
        starts = Value([base.rows[0]] * len(offsets), shape, index.depth)
    depth = max(least_depth, scopes.place(base, starts, mask))
    code = scopes.code(depth)
    addresses = (
        start if offset == "i64 0" else scopes.once(f"getelementptr {element}, ptr {start}, {offset}", depth)
        for start, offset in zip(starts.rows, offsets, strict=True)
    )
    flags = scopes.spread(mask, dtypes.bool, (*shape[:-1], 1)) if mask.lanes == 1 else [None] * len(masks)
    return (_Row(code, dtype, lanes, a, step, m, f) for a, m, f in zip(addresses, masks, flags, strict=True)), depth


def _load_vectors(scopes: Scopes, node: UOp, mask: Value, shape: Shape) -> Value:
    if not parts_of(node.src[1], shape).is_regular and has_windows(scopes, node, shape):
        return gather_by_windows(scopes, node, mask, shape)
    rows, depth = _rows(scopes, node, mask, shape, scopes.guard_depth)
    values = []
    for row in rows:  # the rows of a stencil's tile share most of their loads
        if (key := (node.src[0], row.address, row.step, row.mask, row.lanes, depth)) not in scopes.known:
            scopes.remember(key, Value([row.load()], (), depth))
        values.append(scopes.known[key].rows[0])
    return Value(values, shape, depth)


def emit_load(scopes: Scopes, node: UOp, mask: Value, shape: Shape) -> Value:
    stored = _stored_as(node.dtype)
    on_gpu = scopes.target.is_gpu
    loaded = load_rows(scopes, node, stored, mask, shape) if on_gpu else _load_vectors(scopes, node, mask, shape)
    if stored is node.dtype:
        return loaded
    code, kind = scopes.code(loaded.depth), type_of(stored, lanes_of(shape))
    return loaded._replace(rows=[code.value(f"icmp ne {kind} {row}, zeroinitializer") for row in loaded.rows])


def emit_store(scopes: Scopes, node: UOp, value: Value, mask: Value, shape: Shape) -> None:
    dtype, lanes = node.src[0].dtype, lanes_of(shape)
    values = scopes.spread(value, dtype, shape)
    if dtype is dtypes.bool:
        code = scopes.code(scopes.depth)
        values = [code.value(f"zext {type_of(dtype, lanes)} {row} to {type_of(dtypes.uint8, lanes)}") for row in values]
    if scopes.target.is_gpu:
        return store_rows(scopes, node, _stored_as(dtype), values, mask, shape)
    may_truncate = dtype.itemsize < (4 if dtype.is_float else 8)  # 16-bit floats are held as integers
    for row, each in zip(_rows(scopes, node, mask, shape, scopes.depth)[0], values, strict=True):
        if may_truncate and lanes > 1 and not (row.always or row.never) and "avx512f" in scopes.target.features:
            # LLVM 22 does not truncate a store whose mask it knows to be one lane. This hides the mask.
            unknown = scopes.splat(scopes.once("icmp slt i64 %first, %end", 0), dtypes.bool, lanes, 0)
            row = replace(row, mask=row.code.value(f"and {type_of(dtypes.bool, lanes)} {row.mask}, {unknown}"))
        row.store(each)


def emit_prefetch(scopes: Scopes, node: UOp) -> None:
    """Fetch the line at the start of each row."""
    shape = shape_of(node.src[1])
    always = Value([constant(dtypes.bool, True)], ())
    for row in _rows(scopes, node, always, (*shape[:-1], 1), scopes.depth)[0]:
        if scopes.target.is_gpu:
            row.code.effect(f'call void asm sideeffect "prefetch.L2 [$0];", "l"(ptr {row.address})')
        else:
            row.code.effect(f"call void @llvm.prefetch.p0(ptr {row.address}, i32 0, i32 3, i32 1)")
