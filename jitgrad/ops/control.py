"""Operations that call closed functions: scans, branches and checkpoints. The first two decompose into WHILE loops."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import FALSE, divide, upper
from jitgrad.ir.opcodes import ARITHMETIC, MATHS, MOVEMENT
from jitgrad.ir.payloads import Call, Function, Index, Param, Shape, TileProgram, WhileLoop
from jitgrad.ir.shapes import element_count
from jitgrad.ir.uop import sink, toposort
from jitgrad.ops import nodes
from jitgrad.rewrite import graph_rewrite
from jitgrad.rewrite.composites import lower_composites

_LIGHT = ARITHMETIC | MATHS | MOVEMENT | {Ops.PARAM, Ops.CONST}
_FEW_ELEMENTS = 16  # one vector
_LONG_SCAN = 128  # steps, below which the loop's own time is less than that of a call
_MOST_STEPS = 16  # a pass of the loop takes about 15 ns, and a light step 1
_MOST_WORK, _MATHS_WORK = (
    256,
    30,
)  # instructions in one pass, which bound the time to compile it, and in a maths function


def params_like(values: Iterable[UOp]) -> tuple[UOp, ...]:
    return tuple(UOp(Ops.PARAM, each.dtype, (), Param(number, each.shape)) for number, each in enumerate(values))


def function_of(build: Callable[[Sequence[UOp]], Iterable[UOp]], like: Iterable[UOp]) -> Function:
    """What `build` makes of parameters with the dtypes and shapes of `like`."""
    params = params_like(like)
    return Function(params, tuple(build(params)))


def inline(function: Function, arguments: Sequence[UOp]) -> list[UOp]:
    return list(sink(function.results).substitute(dict(zip(function.params, arguments, strict=True))).src)


def without_leaves(root: UOp) -> UOp:
    rebuilt: dict[UOp, UOp] = {}
    for node in root.toposort():
        sources = [rebuilt[source] for source in node.src]
        rebuilt[node] = sources[0] if node.op is Ops.LEAF else node.replace(src=sources)
    return rebuilt[root]


def call(operation: Call, sources: Sequence[UOp]) -> list[UOp]:
    node = UOp(Ops.COMPOSITE, dtypes.void, sources, operation)
    return [UOp(Ops.RESULT, each.dtype, (node,), number) for number, each in enumerate(operation.function.results)]


def launch(program: TileProgram, sources: Sequence[UOp]) -> list[UOp]:
    """The results of a user's tile kernel."""
    node = UOp(Ops.KERNEL, dtypes.void, sources, program)
    return [UOp(Ops.RESULT, each.dtype, (node,), number) for number, each in enumerate(program.results)]


def repeat(condition: Function, body: Function, sources: Sequence[UOp]) -> list[UOp]:
    """The final state of a WHILE."""
    return _final_state(WhileLoop(condition, body), sources)


def _final_state(loop: WhileLoop, sources: Sequence[UOp]) -> list[UOp]:
    node = UOp(Ops.WHILE, dtypes.void, sources, loop)
    return [UOp(Ops.RESULT, each.dtype, (node,), number) for number, each in enumerate(loop.body.results)]


def zeros(like: UOp, before: Shape = ()) -> UOp:
    return nodes.full((*before, *like.shape), 0, like.dtype)


def is_stacked(value: UOp, like: UOp) -> bool:
    """Whether `value` holds many of `like`, along an extra axis in front."""
    return len(value.shape) > len(like.shape)


@dataclass(frozen=True, slots=True)
class CountedLoop(WhileLoop):
    """Its body runs `turns` times, which the last of its state counts from 0."""

    turns: Index
    blanks: tuple[int, ...]
    """The places in the state whose first values make no difference."""


@dataclass(frozen=True)
class Scan(Call):
    """Calls the function `shape[0]` times. Its first `carried` results are its first arguments at the next step, and
    the others are stacked. Of a source that is stacked, each step takes one slice."""

    carried: int
    reverse: bool = False

    def result_shape(self, number: int) -> Shape:
        return self.shape * (number >= self.carried) + self.function.results[number].shape

    def decompose(self, *sources: UOp) -> UOp:
        (length,), carried = self.shape, self.carried
        state = [*sources[:carried], *(zeros(each, self.shape) for each in self.function.results[carried:])]
        steps = self._steps_at_once()
        turns, left = divide(length, steps)
        state = self._loop(state, sources[carried:], 0, turns, steps)
        return sink(self._loop(state, sources[carried:], turns * steps, left, 1))

    def _steps_at_once(self) -> int:
        """A light step takes less time than a pass of the loop, so one pass does many."""
        body = toposort(graph_rewrite(sink(self.function.results), lower_composites).src)
        work = sum(_MATHS_WORK if node.op in MATHS else node.op in ARITHMETIC for node in body)
        light = all(node.op in _LIGHT and upper(element_count(node.shape)) <= _FEW_ELEMENTS for node in body)
        if not light or upper(self.shape[0]) < _LONG_SCAN:
            return 1
        return max(1, min(_MOST_STEPS, _MOST_WORK // max(work, 1)))

    def _loop(self, state: Sequence[UOp], others: Sequence[UOp], start: Index, turns: Index, steps: int) -> list[UOp]:
        if turns == 0:
            return list(state)
        carried, count = self.carried, len(state)

        def body(params: Sequence[UOp]) -> list[UOp]:
            carries, stacks, done, rest = params[:carried], params[carried:count], params[count], params[count + 1 :]
            begun = done * steps + nodes.extent_value(start)
            first = nodes.extent_value(self.shape[0] - steps) - begun if self.reverse else begun
            rows: dict[int, list[UOp]] = {}
            for step in sorted(range(steps), reverse=self.reverse):
                pairs = zip(rest, self.function.params[carried:], strict=True)
                slices = [nodes.take(x, first + step, 0) if is_stacked(x, param) else x for x, param in pairs]
                results = inline(self.function, [*carries, *slices])
                if steps > 1 and not rows:  # nothing else reads the old carries, so they are replaced in place
                    results = [*map(nodes.stored, results)]
                carries, rows[step] = results[:carried], results[carried:]
            blocks = zip(stacks, zip(*map(rows.__getitem__, range(steps)), strict=True), strict=True)
            return [*carries, *(_with_rows(stack, first, block) for stack, block in blocks), done + 1]

        sources = [*state, nodes.extent_value(0), *others]
        condition = function_of(lambda params: [params[count] < nodes.extent_value(turns)], sources)
        blanks = tuple(range(carried, count)) if start == 0 else ()
        return _final_state(CountedLoop(condition, function_of(body, sources), turns, blanks), sources)[:count]


def _with_rows(stack: UOp, first: UOp, rows: Sequence[UOp]) -> UOp:
    """The rows are chosen among, since a concatenation would take a kernel for each."""
    shape = (len(rows), *rows[0].shape)
    places, block = [nodes.positions(shape, axis) for axis in range(len(shape))], nodes.expand(rows[0], shape)
    for number, row in enumerate(rows[1:], 1):
        block = places[0].cast(dtypes.int32).eq(number).where(nodes.operand(row, shape), block)
    return nodes.scatter(stack, block, [first + places[0], *places[1:]])


def share_scans(graph: UOp) -> UOp:
    """Make one of the scans that differ only in what they stack, as a gradient's record of the steps does from the
    scan itself. It stacks only what is read."""

    def core(node: UOp) -> tuple[Scan, tuple[UOp, ...]]:
        function = node.arg.function
        return replace(node.arg, function=replace(function, results=function.results[: node.arg.carried])), node.src

    order = graph.toposort()
    reads = {node for node in order if node.op is Ops.RESULT and isinstance(node.src[0].arg, Scan)}
    if not reads:
        return graph
    stacked: dict[object, dict[UOp, int]] = defaultdict(dict)
    for node in filter(reads.__contains__, order):
        if node.arg >= (scan := node.src[0].arg).carried:
            rows = stacked[core(node.src[0])]
            rows.setdefault(scan.function.results[node.arg], scan.carried + len(rows))
    rebuilt: dict[UOp, UOp] = {}
    for node in order:
        sources, arg = [rebuilt[source] for source in node.src], node.arg
        if isinstance(arg, Scan):
            results = (*arg.function.results[: arg.carried], *stacked[core(node)])
            rebuilt[node] = node.replace(src=sources, arg=replace(arg, function=replace(arg.function, results=results)))
        elif node in reads and arg >= (scan := node.src[0].arg).carried:
            rebuilt[node] = node.replace(src=sources, arg=stacked[core(node.src[0])][scan.function.results[arg]])
        else:
            rebuilt[node] = node.replace(src=sources)
    return rebuilt[graph]


@dataclass(frozen=True)
class Branch(Call):
    """Calls the function if the first source holds, and else `otherwise`. Both take all the sources."""

    otherwise: Function

    def decompose(self, *sources: UOp) -> UOp:
        results = [zeros(each) for each in self.function.results]
        for wanted, function in ((sources[0], self.function), (~sources[0], self.otherwise)):
            results = _at_most_once(wanted, function, sources, results)
        return sink(results)


def _at_most_once(wanted: UOp, function: Function, arguments: Sequence[UOp], unchanged: list[UOp]) -> list[UOp]:
    read = set(toposort(function.results))
    taken = {param: argument for param, argument in zip(function.params, arguments, strict=True) if param in read}
    sources = [wanted, *unchanged, *taken.values()]
    params = params_like(sources)
    results = inline(Function(tuple(taken), function.results), params[1 + len(unchanged) :])
    return repeat(Function(params, params[:1]), Function(params, (FALSE, *results)), sources)[1:]


@dataclass(frozen=True)
class Checkpoint(Call):
    """Calls the function. Its gradient keeps nothing but the sources, and calls it again."""

    def decompose(self, *sources: UOp) -> UOp:
        return sink(inline(self.function, sources))
