"""The record of a race, what follows from it, and its JSON form."""

import json
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain, permutations
from pathlib import Path
from statistics import geometric_mean
from typing import Self

from benchmarks.answers import TOLERANCE, losses_agree, results_agree
from benchmarks.contestants import PEERS, US


@dataclass(frozen=True)
class Entry:
    """One contestant on one workload."""

    answer: list[float]
    seconds: float | None = None
    fault: str | None = None
    """Why the entry does not count."""


@dataclass(frozen=True)
class Row:
    group: str
    workload: str
    sizes: str
    floor: float
    entries: dict[str, Entry]

    def seconds(self, contestant: str) -> float | None:
        """A time that counts."""
        entry = self.entries.get(contestant)
        return entry.seconds if entry and not entry.fault else None

    @property
    def best_peer(self) -> str | None:
        return min((peer for peer in PEERS if self.seconds(peer)), key=self.seconds, default=None)

    def ratio(self, peer: str | None = None) -> float | None:
        """A peer's time over ours: by default, the best peer's."""
        theirs, ours = self.seconds(peer or self.best_peer or ""), self.seconds(US)
        return theirs / ours if theirs and ours else None


@dataclass(frozen=True)
class Results:
    machine: str
    date: str
    seed: int
    threads: int
    peak: float
    versions: dict[str, str]
    reused: str | None
    """Where the peers' times came from, if not from this race."""
    rows: list[Row]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            saved = json.loads(path.read_text())
            rows = [
                Row(**row | {"entries": {name: Entry(**entry) for name, entry in row["entries"].items()}})
                for row in saved["rows"]
            ]
            return cls(**saved | {"rows": rows})
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{path} is not a race that --json saved") from None


def judge(entries: dict[str, Entry], training: bool, tolerance: float = TOLERANCE) -> dict[str, Entry]:
    """The entries, with a fault on each whose answer is not that of the first peer whom another contestant bears
    out, or failing that of the first peer. A peer's long sums can be the ones that are off."""
    agree = losses_agree if training else partial(results_agree, tolerance=tolerance)
    answers = {name: entries[name].answer for name in (*PEERS, US) if name in entries and not entries[name].fault}
    borne_out = (a for a, b in permutations(answers, 2) if agree(answers[b], answers[a]))
    reference = next(chain(borne_out, answers), None)
    fault = f"its loss does not fall as {reference}'s does" if training else f"its answer is not {reference}'s"
    return {
        name: entry
        if entry.fault or agree(entry.answer, entries[reference].answer)
        else Entry(entry.answer, fault=fault)
        for name, entry in entries.items()
    }


def mean_ratio(rows: list[Row], peer: str | None = None) -> tuple[float | None, int]:
    """The geometric mean over the rows that count, and how many do."""
    ratios = [ratio for row in rows if (ratio := row.ratio(peer))]
    return geometric_mean(ratios) if ratios else None, len(ratios)
