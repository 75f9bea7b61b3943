"""The pure function from a kernel and its schedule to tile IR."""

from __future__ import annotations

from jitgrad.ir import Ops, UOp, dtypes
from jitgrad.ir.affine import ceil_div, digits_of, index_of, maximum, minimum, upper
from jitgrad.ir.instructions import CopyBox, StoreBox
from jitgrad.ir.payloads import Index, TensorMap, Variable
from jitgrad.ir.shapes import element_count
from jitgrad.ir.tiles import TileKernel
from jitgrad.schedule.analysis.naming import kernel_name
from jitgrad.schedule.loops import Kind, Pipeline, Schedule
from jitgrad.schedule.plan import arguments_of
from jitgrad.schedule.ranges import extent_of, nodes_of
from jitgrad.tile.builder import Builder, State
from jitgrad.tile.contract import Contract
from jitgrad.tile.pipelined.attention import PipelinedChain
from jitgrad.tile.pipelined.contract import PipelinedContract
from jitgrad.tile.sweeps import Sweeps
from jitgrad.tile.walk import Block


def lower_kernel(body: UOp, schedule: Schedule) -> TileKernel:
    if schedule.pipeline:
        return _lower_pipeline(body, schedule, schedule.pipeline)
    tasks = element_count(tuple(_task_counts(schedule).values()))
    task = task_below(tasks)
    builder = Builder(task, schedule.threads)
    if schedule.serial or tasks == 1:
        lower_tasks(builder, body, schedule)
        tasks = 1
    else:
        lower_tasks(builder, body, schedule, index_of(task))
    arguments = tuple(arguments_of(body))
    return TileKernel(kernel_name(body, schedule), arguments, task, tasks, builder.finish(), schedule.threads)


def _task_counts(schedule: Schedule) -> dict[UOp, Index]:
    return {axis: ceil_div(extent_of(axis), schedule.block(axis)) for axis in schedule.axes(Kind.THREAD)}


def lower_tasks(builder: Builder, body: UOp, schedule: Schedule, task: Index | None = None) -> None:
    """The statements of one task, or else of them all in turn."""
    counts = _task_counts(schedule)

    def run_task(task: Index, _: State) -> State:
        numbers = zip(counts, digits_of(task, [*counts.values()]), strict=True)
        blocks = {axis: _block(schedule, axis, number, counts[axis]) for axis, number in numbers}
        (Contract if schedule.contract else Sweeps)(body, schedule, blocks).lower(builder)
        return ()

    if task is None:
        builder.loop(0, element_count(tuple(counts.values())), run_task)
    else:
        run_task(task, ())


def _block(schedule: Schedule, axis: UOp, number: Index, count: Index) -> Block:
    """A contraction shares a run-time axis out evenly, since a short last block would fetch a whole operand again."""
    size = schedule.block(axis)
    tile = size // schedule.count(axis, Kind.SERIAL)
    if not schedule.contract or isinstance(count, int) or tile == size:
        return Block(number * size, size)
    share = minimum((ceil_div(extent_of(axis), tile) + count - 1) // maximum(count, 1), size // tile) * tile
    return Block(number * share, size, share)


def task_below(tasks: Index) -> UOp:
    return UOp(Ops.VARIABLE, dtypes.int64, (), Variable("task", (), (0, min(max(upper(tasks) - 1, 0), 2**48))))


def _lower_pipeline(body: UOp, schedule: Schedule, pipeline: Pipeline) -> TileKernel:
    family = PipelinedContract(body, schedule) if schedule.contract else PipelinedChain(body, schedule)
    task = task_below(family.tasks)
    builder = Builder(task, schedule.threads)
    family.lower(builder, index_of(task))
    name, arguments, tiles = kernel_name(body, schedule), tuple(arguments_of(body)), builder.finish()
    launch = schedule.threads, maps_of(tiles), 1 + pipeline.paired, pipeline.resident
    return TileKernel(name, arguments, task, family.tasks, tiles, *launch)


def maps_of(tiles: UOp) -> tuple[TensorMap, ...]:
    records = (node.arg for node in nodes_of(tiles, Ops.INSTRUCTION))
    return tuple(dict.fromkeys(record.map for record in records if isinstance(record, CopyBox | StoreBox)))
