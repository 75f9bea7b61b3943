"""Draws a race that `python -m benchmarks --json FILE` saved: python -m benchmarks.chart FILE docs/race.svg"""

import argparse
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.results import Results, mean_ratio

AHEAD, BEHIND = "#2a6fb0", "#c8553d"


def draw(results: Results) -> Figure:
    rows = sorted((row for row in results.rows if row.ratio()), key=lambda row: -row.ratio())
    ratios = [row.ratio() for row in rows]
    figure = Figure((9, 3.8), layout="constrained")
    axes = figure.add_subplot(yscale="log", ylabel="best peer's time over jitgrad's")
    colours = [AHEAD if ratio >= 1 else BEHIND for ratio in ratios]
    bars = axes.bar(range(len(rows)), [ratio - 1 for ratio in ratios], bottom=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.1f}" for ratio in ratios], padding=2, fontsize=8)
    axes.set_xticks(range(len(rows)), [row.workload.replace("_", " ") for row in rows], rotation=50, ha="right")
    ticks = [2**power for power in range(-3, 8) if min(ratios) / 2 <= 2**power <= max(ratios) * 2]
    axes.set_yticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.axhline(1, color="black", linewidth=0.8)
    axes.axhline(mean := mean_ratio(rows)[0], color="grey", linewidth=0.8, linestyle="--")
    axes.text(len(rows) - 0.6, mean * 1.06, f"geometric mean: {mean:.1f}x", ha="right")
    axes.margins(x=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description="Draw a saved race as a bar chart.")
    parser.add_argument("race", type=Path)
    parser.add_argument("picture", type=Path, help="an .svg or .png file")
    options = parser.parse_args()
    try:
        with matplotlib.rc_context({"svg.fonttype": "none", "font.size": 9, "svg.hashsalt": "race"}):
            draw(Results.read(options.race)).savefig(options.picture)
    except (ValueError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
