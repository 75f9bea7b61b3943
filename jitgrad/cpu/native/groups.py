"""The kernel that runs a group: for each of its tasks, other kernels in turn, with their temporaries in scratch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from jitgrad.cpu.native.loading import load_procedures
from jitgrad.cpu.targets import host_target
from jitgrad.llvm.procedures import WORD_BYTES, Procedure, Word
from jitgrad.runtime.program import Launch, Operand

_NOWHERE = Operand("literal")


class Source(IntEnum):
    """What is added to an operand of a member."""

    NOTHING = 0
    SCRATCH = 1
    TASK = 2


_SOURCES = {source: Operand("literal", source) for source in Source}


@dataclass(frozen=True)
class Member:
    """A kernel of one task."""

    address: int
    operands: Sequence[tuple[Source, Operand]]


@dataclass(frozen=True)
class Rounds:
    """A task runs its members `at_once` times, or what is left of the `total` after the count at `done`, if any."""

    done: Operand = _NOWHERE
    at_once: int = 1
    total: int = 1


def launch_group(members: Sequence[Member], tasks: int, temporary_bytes: int, rounds: Rounds) -> Launch:
    """The members' own scratch lies after the temporaries."""
    words = [Operand("literal", each) for each in (temporary_bytes, len(members), rounds.at_once, rounds.total)]
    words.append(rounds.done)
    for member in members:
        words += Operand("literal", member.address), Operand("literal", len(member.operands))
        for source, operand in member.operands:
            words += _SOURCES[source], operand
    return Launch(load_procedures(PROCEDURES).address(run_group.__name__), tuple(words), tasks)


def run_group(code: Procedure, words: Word, first: Word, end: Word, scratch: Word) -> None:
    operands = code.stack(host_target().max_arguments * WORD_BYTES)
    rounds = code.variable(words[2])
    with code.when(words[4] != 0):
        rounds.set(rounds.at_most(words[3] - words[4][0]))
    with code.count(end - first) as turn, code.count(rounds):
        member = code.variable(words + 5 * WORD_BYTES)
        with code.count(words[1]):
            with code.count(member[1]) as place:
                source, word = member[place * 2 + 2], member[place * 2 + 3]
                added = (source == Source.SCRATCH).choose(scratch, (source == Source.TASK).choose(first + turn, 0))
                operands[place] = word + added
            code.call(member[0], operands, 0, 1, scratch + words[0])
            member.set(member + (member[1] + 1) * (2 * WORD_BYTES))


PROCEDURES = (run_group,)
