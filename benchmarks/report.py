"""Takes figures and gives the lines that show them, as plain text or as Markdown."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchmarks.contestants import US
from benchmarks.results import Results, Row, mean_ratio


@dataclass(frozen=True)
class Table:
    """Widths are fixed beforehand, so that each row can be printed as soon as it is known."""

    columns: dict[str, str]
    """A format for each title, such as "<9" or ">12"."""
    markdown: bool

    def head(self) -> str:
        rules = ["-" * int(layout[1:]) for layout in self.columns.values()]
        if self.markdown:
            rules = ["--:" if layout[0] == ">" else ":--" for layout in self.columns.values()]
        return f"\n{self.line(list(self.columns))}\n{self.line(rules)}"

    def line(self, cells: Sequence[str]) -> str:
        padded = [format(cell, layout) for cell, layout in zip(cells, self.columns.values(), strict=True)]
        return f"| {' | '.join(padded)} |" if self.markdown else "  ".join(padded).rstrip()


def columns_for(contestants: list[str]) -> dict[str, str]:
    return {name: f">{max(9, len(name))}" for name in contestants}


def figure(value: float | None, scale: float = 1, unit: str = "") -> str:
    """Three digits or more, and never finer than a hundredth."""
    if value is None:
        return "-"
    value *= scale
    return f"{value:,.{(value < 100) + (value < 10)}f}{unit}"


def microseconds(seconds: float | None) -> str:
    return figure(seconds, 1e6)


def heading(results: Results) -> Iterator[str]:
    yield f"{results.machine}, threads: {results.threads}, {results.peak / 1e9:.0f} GFLOP/s in float32."
    versions = ", ".join(f"{package} {version}" for package, version in results.versions.items())
    yield f"{results.date}, seed {results.seed}; {versions}."
    yield "Times are µs a call. The ratio is the best peer's time over jitgrad's."
    if results.reused:
        yield f"NOT A RACE: only jitgrad was timed. The peers' times are reused from {results.reused}."


def race_table(shown: list[str], markdown: bool) -> Table:
    """`shown` are the peers that have a column of their own."""
    columns = {"Group": "<14", "Workload": "<20", US: ">9", "Best peer": "<13", "Its time": ">9", "Ratio": ">6"}
    return Table(columns | columns_for(shown) | {"Floor": ">7", "Sizes": "<28"}, markdown)


def race_cells(row: Row, shown: list[str]) -> list[str]:
    def cell(contestant: str) -> str:
        entry = row.entries.get(contestant)
        if entry and entry.fault:
            return "WRONG" if entry.answer else "FAILED"
        return microseconds(row.seconds(contestant))

    best = [row.best_peer, cell(row.best_peer)] if row.best_peer else ["-", "-"]
    ratio = figure(row.ratio(), unit="x")
    names = row.group.removeprefix("programs:"), row.workload.partition(":")[0]
    return [*names, cell(US), *best, ratio, *map(cell, shown), microseconds(row.floor), row.sizes]


def summary(rows: list[Row], shown: list[str], markdown: bool) -> Iterator[str]:
    columns = {"Geometric mean": "<23", "Rows that count": ">15", "Best peer": ">9"}
    table = Table(columns | columns_for(shown), markdown)
    groups = {row.group: [other for other in rows if other.group == row.group] for row in rows}
    yield table.head()
    for name, members in (groups | {"all": rows}).items():
        means = [figure(mean_ratio(members, peer)[0], unit="x") for peer in (None, *shown)]
        yield table.line([name, f"{mean_ratio(members)[1]} of {len(members)}", *means])


def notes(rows: list[Row]) -> Iterator[str]:
    for row in rows:
        for contestant, entry in row.entries.items():
            if entry.fault:
                yield f"- {row.workload}: {contestant} does not count: {entry.fault}"
    if unchecked := sum(1 for row in rows if row.seconds(US) and not row.best_peer):
        yield f"- No peer checked jitgrad's answer in {unchecked} of the {len(rows)} rows."
