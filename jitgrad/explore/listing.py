"""Takes a plan or one of its steps. Gives its text at the schedule level, with the reasons for each cut."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence

from jitgrad.explore.tables import format_lines
from jitgrad.ir import UOp
from jitgrad.ir.printer import format_kernel
from jitgrad.schedule.analysis.census import kernels_of
from jitgrad.schedule.analysis.naming import kernel_name
from jitgrad.schedule.loops import Schedule
from jitgrad.schedule.plan import Check, Group, HostCall, Plan, Repeat, Sealed, Step, by_number

_GROUPED = "so that what one kernel passes to the next stays in a core's cache"


def format_plan(plan: Plan) -> str:
    parts = [f"takes {_names(plan.inputs)}; gives {_names(plan.outputs)}"]
    if plan.preparation:
        parts.append("when a weight has changed:\n" + _indented(map(format_step, plan.preparation)))
    return "\n\n".join([*parts, *map(format_step, plan.steps)])


def format_step(step: Step) -> str:
    if isinstance(step, Check):
        return f"check {_names([step.flag])}: {step.message!r}"
    if isinstance(step, HostCall):
        return f"{step.name} {_names([step.source])} -> {_names([step.result])}"
    if isinstance(step, Repeat):
        condition, body = (_indented(iter([format_plan(plan)])) for plan in (step.condition, step.body))
        return f"loop over {_names(step.operands)}, while:\n{condition}\ndo:\n{body}"
    if isinstance(step, Group):
        turns = f", up to {step.turns.at_once} turns" if step.turns else ""
        head = f"for each of {step.blocks} blocks{turns}, with {_names(by_number(step.local))} in scratch:"
        return f"{head}\n    # grouped {_GROUPED}\n{_indented(map(format_step, step.kernels))}"
    if isinstance(step, Sealed):
        return format_step(step.kernel)
    notes = [f"from {format_lines(step.origins)}"] * bool(step.origins)
    for reason in dict.fromkeys((reasons := step.reasons).values()):
        buffers = [memory for memory in reasons if reasons[memory] == reason]
        notes.append(f"{_names(buffers)}{' each' * (len(buffers) > 1)} stored because {reason}")
    notes += _format_schedule(step.schedule) if step.schedule else ()
    text = "\n".join([*(f"# {note}" for note in notes), format_kernel(step.body)])
    name = f" {kernel_name(step.body, step.schedule)}" if step.schedule else ""
    return f"kernel{name}:\n{textwrap.indent(text, '    ')}"


def reason_for(step: Step) -> str:
    """Why what a step gives to later ones is stored."""
    if isinstance(step, HostCall):
        return "it passes between ranks"
    reasons = (reason for k in kernels_of(step) for memory, reason in k.reasons.items() if memory in step.writes)
    return "; ".join(dict.fromkeys(reasons))


def _format_schedule(schedule: Schedule) -> Iterator[str]:
    loops = (f"{loop.kind.value} r{loop.axis.arg}" + f" x{loop.count}" * bool(loop.count) for loop in schedule.loops)
    yield "loops: " + (", ".join(loops) or "none")
    for stage in schedule.stages:
        along = f" along r{stage.axis.arg}" if stage.axis else ""
        yield f"stages a {stage.value.op.name.lower()}{along} for each {stage.place.value}"


def _names(buffers: Sequence[UOp]) -> str:
    return ", ".join(f"m{buffer.arg.number}" for buffer in buffers) or "nothing"


def _indented(parts: Iterator[str]) -> str:
    return textwrap.indent("\n\n".join(parts), "    ")
