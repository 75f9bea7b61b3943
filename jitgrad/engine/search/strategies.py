"""Which candidates to time: beam search, Monte Carlo tree search, and a user's grid."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from jitgrad.engine.devices import device_named
from jitgrad.engine.search.grid import GRID_EDITS
from jitgrad.engine.search.judge import FAR, Candidate, Judge
from jitgrad.schedule.loops import Schedule
from jitgrad.schedule.space import Space
from jitgrad.settings import Grid

MAX_BEAM = 100
"""A larger `beam` is the number of candidates of a tree search."""
UNTRIED = 0.97
"""What a move is expected to do to the time before it has been tried: enough that all are tried on the leader."""
CANDIDATES_PER_ROUND = 3
PATIENCE = 20
"""Candidates in a row that gain nothing, after which the search ends. Both are for each place in the beam."""
GAIN = 0.98
EXPLORATION = 0.08
"""The weight of doubt in the tree's bound, on the scale of its rewards: good schedules lie within a tenth or so."""


class Guide:
    """The moves not yet tried from each candidate. What a move did elsewhere says how soon to try it."""

    def __init__(self, space: Space, judge: Judge) -> None:
        self.space, self.judge = space, judge
        self._moves: dict[Schedule, dict[str, Schedule]] = {}
        self._effects: dict[str, float] = {}

    def untried(self, parent: Candidate) -> Iterator[tuple[float, str]]:
        """Each move, with the score that it is expected to lead to."""
        if parent.schedule not in self._moves:
            self._moves[parent.schedule] = device_named(self.space.target.device).moves(self.space, parent.schedule)
        for move, schedule in self._moves[parent.schedule].items():
            if schedule not in self.judge.candidates:
                yield parent.score * self._effects.get(move, UNTRIED), move

    def make(self, parent: Candidate, move: str) -> Candidate:
        child = self.judge.measure(parent, move, self._moves[parent.schedule][move])
        self._effects[move] = child.seconds / parent.seconds
        return child


def beam_search(space: Space, judge: Judge, width: int) -> None:
    """Each round times the most promising moves from the `width` best schedules so far."""
    guide, mark, last_gain = Guide(space, judge), judge.leader.score, len(judge.candidates)
    while True:
        beam = [parent for parent in judge.best(width) if parent.score < FAR**2 * judge.leader.score]
        if not (options := [(score, parent, move) for parent in beam for score, move in guide.untried(parent)]):
            return
        for _, parent, move in sorted(options, key=lambda option: option[0])[: CANDIDATES_PER_ROUND * width]:
            if judge.expired or len(judge.candidates) - last_gain >= PATIENCE * max(width, 2):
                return
            if parent.score >= FAR**2 * judge.leader.score:  # this round has left it behind
                continue
            if (child := guide.make(parent, move)).score < GAIN * mark:
                mark, last_gain = child.score, len(judge.candidates)


@dataclass
class _Node:
    candidate: Candidate
    best: float
    """The best score in its subtree."""
    visits: int = 1
    children: list[_Node] = field(default_factory=list)


def tree_search(space: Space, judge: Judge, candidates: int) -> None:
    """Descend by upper confidence bounds, time one new schedule, and credit its ancestors with it.

    A node may have only about the square root of its visits as children, so that the tree grows deep as well as wide.
    """
    guide, root = Guide(space, judge), _Node(judge.leader, judge.leader.score)

    def bound(parent: _Node, node: _Node) -> float:
        return root.best / node.best + EXPLORATION * math.sqrt(math.log(parent.visits) / node.visits)

    while len(judge.candidates) <= candidates and not judge.expired:
        path = [root]
        while True:
            node = path[-1]
            untried = min(guide.untried(node.candidate), key=lambda option: option[0], default=None)
            chosen = max(node.children, key=lambda child: bound(node, child), default=None)
            narrow = len(node.children) ** 2 < 2 * node.visits
            if chosen is None or (untried and (narrow or node.candidate.score * GAIN < chosen.best)):
                break
            path.append(chosen)
        if untried is None:  # nothing is left under this node
            if node is root:
                return
            path[-2].children.remove(node)
            continue
        child = guide.make(node.candidate, untried[1])
        if math.isfinite(child.seconds):
            node.children.append(_Node(child, child.score))
        for ancestor in path:
            ancestor.visits += 1
            ancestor.best = min(ancestor.best, child.score)


def grid_search(space: Space, judge: Judge, grid: Grid) -> None:
    """Every combination of the choices, as changes to the default. Those that the kernel cannot take are left out."""
    choices = dict(grid)
    names = [name for name in GRID_EDITS if name in choices]
    for values in itertools.product(*(choices[name] for name in names)):
        if judge.expired or judge.default.schedule.pipeline:  # whose parts must fit the tensor cores together
            return
        schedule = judge.default.schedule
        for name, value in zip(names, values, strict=True):
            schedule = GRID_EDITS[name](space, schedule, value)
        if space.is_legal(schedule):
            judge.measure(judge.default, " ".join(map("{}={}".format, names, values)), schedule)
