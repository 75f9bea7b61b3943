"""Every operation, with its sources and payload, and the closed set that each level allows.

The payload records are in `payloads.py`.
"""

from enum import Enum, auto


class Ops(Enum):
    """What a node does. `ir/opcodes.py` gives the sources and the payload of each operation."""

    __hash__ = object.__hash__  # Enum's own hashes the name in Python, and operations key every table.

    def __repr__(self) -> str:
        return f"Ops.{self.name}"

    # Leaves.
    CONST = auto()  # arg: the Python value
    BUFFER = auto()  # arg: an object with identity and a `.shape`: a tensor's memory, or a stand-in while tracing
    PARAM = auto()  # arg: Param; an input of a Function
    SIZE = auto()  # arg: Size; an int64 extent known only at run time
    IOTA = auto()  # arg: a shape (n, 1, ...); the int64 values 0 to n - 1

    # Elementwise, with NumPy's answers. Sources share a dtype, except WHERE's condition. In a graph they share a
    # shape or have none; tiles broadcast.
    CAST = auto()  # a float is truncated; one that fits no integer of 32 bits or of the result's gives any value
    BITCAST = auto()  # between dtypes of one size
    NEG = auto()
    NOT = auto()
    ABS = auto()
    SQRT = auto()
    FLOOR = auto()
    CEIL = auto()
    TRUNC = auto()
    ROUND = auto()  # ties to even
    ADD = auto()  # not on bool, like the rest of arithmetic
    SUB = auto()
    MUL = auto()
    DIV = auto()  # floats only
    FLOORDIV = auto()
    MOD = auto()
    MAX = auto()  # NaN wins; of two zeros, either
    MIN = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    SHL = auto()  # a count outside 0 to bits - 1 shifts everything out
    SHR = auto()  # arithmetic where signed
    COPYSIGN = auto()
    LT = auto()
    LE = auto()
    EQ = auto()
    NE = auto()
    WHERE = auto()  # (condition, if true, if false)
    PAIR_DOT = auto()  # of int32s that are each two int16s: the product of the low halves plus that of the high
    FMA = auto()  # a * b + c, rounded once

    # Maths functions, on floats (POW also on integers). They are expanded before the tile level.
    EXP = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG1P = auto()
    LOG2 = auto()
    LOG10 = auto()
    SIN = auto()
    COS = auto()
    TAN = auto()
    ASIN = auto()
    ACOS = auto()
    ATAN = auto()
    SINH = auto()
    COSH = auto()
    TANH = auto()
    ASINH = auto()
    ACOSH = auto()
    ATANH = auto()
    ERF = auto()
    RSQRT = auto()
    POW = auto()
    ATAN2 = auto()
    HYPOT = auto()

    # Movement: each is one index map.
    RESHAPE = auto()  # arg: the shape
    PERMUTE = auto()  # arg: the source's axis for each axis of the result
    EXPAND = auto()  # arg: the shape, of the source's rank (or any, for a source without axes); axes of 1 repeat
    SHRINK = auto()  # arg: a Span an axis; result[i] = source[start + step * i] for i below `extent`
    PAD = auto()  # arg: a Span an axis; result[start + step * i] = source[i], zero elsewhere up to `extent`
    FLIP = auto()  # arg: the axes
    WINDOW = auto()  # arg: Window; result[i, tap] = source[stride * i + dilation * tap, tap]
    SPREAD = auto()  # arg: Window; result[stride * i + dilation * tap, tap] = source[i, tap], zero elsewhere

    # The rest of the graph level.
    REDUCE = auto()  # arg: Reduction; the reduced axes stay, with extent 1
    ARGMAX = auto()  # as a Reduction's op, over one axis: the int64 place of the first NaN, or else first maximum
    CUMULATIVE = auto()  # arg: Reduction over one axis; inclusive
    CONCAT = auto()  # arg: the axis
    GATHER = auto()  # (source, *indices): int64 indices in range, one an axis, each of the result's shape or none
    SCATTER = auto()  # (base, values, *indices), arg: None sets (the last write wins), Ops.ADD adds; indices as above
    CHECK = auto()  # (value, ok), arg: a message; `value`, once the lone bool `ok` holds; or else IndexError
    STORED = auto()  # (value, *earlier), arg: a tag; `value`, once all are stored row-major. Tags keep work apart.
    COLLECTIVE = auto()  # (*earlier, value), arg: Transfer; what the ranks make of `value`, once all are stored
    COMPOSITE = auto()  # arg: Composite
    WHILE = auto()  # (*state, *captured), arg: WhileLoop; void, read through RESULT
    KERNEL = auto()  # (*inputs), arg: TileProgram; void, read through RESULT. In a plan, (*inputs, *results) as MEMORY
    RESULT = auto()  # (WHILE, KERNEL, LOOP or the COMPOSITE of a Call,), arg: which of its carried values or results
    LEAF = auto()  # (value,), arg: an object with identity; a point that gradients are taken with respect to
    DETACH = auto()  # (value,); gradients stop here
    SINK = auto()  # void; groups a function's results or a kernel's stores

    # Indices and memory, at the schedule and tile levels.
    AFFINE = auto()  # (*atoms), arg: (constant, ((coefficient, places of its atoms), ...)); see affine.py
    IDIV = auto()  # an index over a positive index, rounded down
    IMOD = auto()
    MEMORY = auto()  # arg: Memory; a flat array of this dtype
    LOAD = auto()  # (memory, index, mask); zero where the mask is false
    STORE = auto()  # (memory, index, value, mask, *ranges), arg: Write; for each point of the ranges. Tiles have none.

    # Schedule level. STORE and FOLD bind their ranges, hiding any outer binding of the same node.
    RANGE = auto()  # (extent,), arg: its number; an int64 from 0 to extent - 1
    FOLD = auto()  # (value, *ranges), arg: a Reduction's op
    SCAN = auto()  # (value, range), arg: a Reduction's op; the fold of all steps of the range up to this one

    # Tile level. A value's last axis is the vector, and RESHAPE only adds or drops leading axes of extent 1.
    # SHRINK takes one step of the first axis. Statements are void and run in order; values are pure.
    VARIABLE = auto()  # arg: Variable; a loop's counter or carried value, or the task's number
    LOOP = auto()  # statement; see `tiles.Loop`
    BLOCK = auto()  # (*statements); a value among them is computed at that point
    AFTER = auto()  # (memory, *statements or variables); the version of the memory that they leave
    THREAD = auto()  # arg: the threads in a GPU's block, each with its own tiles; the int64 number of this one
    SHUFFLE = auto()  # (value, lane): the value as the thread numbered `lane % 32` in this one's warp has it
    BARRIER = auto()  # statement, arg: its number; the block's threads wait for one another, and see what each stored
    INSTRUCTION = auto()  # statement, which may have a value; arg: a record of instructions.py
    PREFETCH = auto()  # statement; (memory, index), which may lie outside it
    RARELY = auto()  # WHERE, whose true side is computed only when some element needs it

    # Instructions that only some targets have, on floats.
    SCALE = auto()  # (x, n): x * 2**n rounded once, for a whole n
    EXPONENT = auto()  # floor(log2(abs(x))), denormals included; -inf for a zero
    MANTISSA = auto()  # x scaled by a power of two to lie from 0.75 up to 1.5; 1 for a zero or inf, NaN below zero
    RSQRT_ESTIMATE = auto()  # float32; RSQRT within 2**-14 with its special values. A GPU's: 2 ulp, but no denormals
    EXP2_ESTIMATE = auto()  # float32; 2**x within 2 ulp, with denormals taken and given as zeros
    LOOKUP = auto()  # (int32 index,), arg: a tuple of float32 values; arg[index % len(arg)]


def _between(first: Ops, last: Ops) -> frozenset[Ops]:
    return frozenset(op for op in Ops if first.value <= op.value <= last.value)


ARITHMETIC = _between(Ops.CAST, Ops.FMA)
MATHS = _between(Ops.EXP, Ops.HYPOT)
MACHINE = _between(Ops.RARELY, Ops.LOOKUP)
"""Elementwise operations that only the expansions of maths functions make."""
ELEMENTWISE = ARITHMETIC | MATHS | MACHINE
MOVEMENT = _between(Ops.RESHAPE, Ops.SPREAD)
COMPARISONS = _between(Ops.LT, Ops.NE)
PRODUCTS = frozenset({Ops.MUL, Ops.PAIR_DOT})
"""What a contraction sums."""
COMMUTATIVE = frozenset({Ops.ADD, Ops.MUL, Ops.MAX, Ops.MIN, Ops.AND, Ops.OR, Ops.XOR, Ops.EQ, Ops.NE})

_INDEXED = _between(Ops.AFFINE, Ops.STORE) | {Ops.CONST, Ops.SIZE}
GRAPH_OPS = _between(Ops.CONST, Ops.SINK) - {Ops.ARGMAX}
SCHEDULE_OPS = _INDEXED | ARITHMETIC | MATHS | _between(Ops.RANGE, Ops.SCAN) | {Ops.SINK, Ops.KERNEL}
TILE_OPS = (
    _INDEXED
    | ARITHMETIC
    | MACHINE
    | _between(Ops.VARIABLE, Ops.PREFETCH)
    | {Ops.IOTA, Ops.RESHAPE, Ops.EXPAND, Ops.PERMUTE, Ops.SHRINK, Ops.REDUCE, Ops.CUMULATIVE, Ops.RESULT}
)
