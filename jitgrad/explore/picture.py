"""Takes kernels and their rates. Gives an SVG picture of them under the roofline of each machine that they ran on."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

from jitgrad.explore.analysis import KernelCost
from jitgrad.explore.roofline import Roofline
from jitgrad.explore.tables import WIDEST_CELL, format_lines, printable, scaled, shortened

_WIDTH, _HEIGHT = 900, 520
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 600, 50, 465
"""The plot's edges. The key lies to its right."""
_COLOURS = {"compute": "#0072b2", "memory": "#d55e00", "latency": "#777777"}  # distinct to the colour-blind too
_NUMBERED = 10


class Point(NamedTuple):
    kernel: KernelCost
    flops_a_second: float
    seconds: float
    roofline_share: float


class _Axis:
    """Logarithmic, over whole powers of ten."""

    def __init__(self, values: Sequence[float], start: int, end: int) -> None:
        self.low, self.high = math.floor(math.log10(min(values) / 1.5)), math.ceil(math.log10(max(values) * 1.2))
        self.start, self.end = start, end
        self.ticks = [10.0**power for power in range(self.low, self.high + 1)]

    def __call__(self, value: float) -> float:
        return round(self.start + (math.log10(value) - self.low) / (self.high - self.low) * (self.end - self.start), 1)


def draw_rooflines(points: Sequence[Point]) -> str:
    machines: dict[str, list[Point]] = {}
    for point in sorted(points, key=lambda point: -point.seconds):
        machines.setdefault(point.kernel.roofline.name, []).append(point)
    panels = ["\n".join(_panel(each[0].kernel.roofline, each)) for each in machines.values()]
    panels = panels or [_text(_LEFT, _TOP, "No kernel did floating-point arithmetic.")]
    size = f'width="{_WIDTH}" height="{_HEIGHT * len(panels)}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">',
            f'<rect {size} fill="white"/>',
            *(f'<g transform="translate(0 {_HEIGHT * n})">\n{panel}\n</g>' for n, panel in enumerate(panels)),
            "</svg>\n",
        ]
    )


def _panel(roofline: Roofline, points: Sequence[Point]) -> Iterator[str]:
    """`points` start with the slowest."""
    peaks = {point.kernel.precision: roofline.peaks[point.kernel.precision] for point in points}
    top, bandwidths = max(peaks.values()), [level.bandwidth for level in roofline.levels]
    ridges = [top / max(bandwidths) / 8, top / min(bandwidths) * 4]  # with room for the roofs' names
    x = _Axis([*ridges, *(point.kernel.intensity for point in points)], _LEFT, _RIGHT)
    y = _Axis([top / 20, top, *(point.flops_a_second for point in points)], _BOTTOM, _TOP)
    yield _text(_LEFT, _TOP - 20, f"Roofline of {roofline.name}", 'font-size="16"')
    yield from _grid(x, y)
    for precision, peak in peaks.items():
        yield _line(x(peak / max(bandwidths)), y(peak), _RIGHT, y(peak), "black")
        yield _text(_RIGHT - 4, y(peak) - 6, f"{precision}, {scaled(peak, 'FLOP/s')}", 'text-anchor="end"')
    for number, level in enumerate(roofline.levels):
        first = max(x.ticks[0], y.ticks[0] / level.bandwidth)
        x1, y1, x2, y2 = x(first), y(first * level.bandwidth), x(top / level.bandwidth), y(top)
        turn = f"rotate({math.degrees(math.atan2(y2 - y1, x2 - x1)):.1f} {x1} {y1})"
        yield _line(x1, y1, x2, y2, "black")
        name = f"{level.name}, {scaled(level.bandwidth, 'B/s')}"
        yield _text(x1 + 20, y1 + (13 if number == len(bandwidths) - 1 else -4), name, f'transform="{turn}"')
    total = sum(point.seconds for point in points)
    for number, point in enumerate(points, 1):
        kernel, radius = point.kernel, 3 + 14 * math.sqrt(point.seconds / total)
        across, down = x(kernel.intensity), y(point.flops_a_second)
        title = escape(f"{kernel.name}\n{format_lines(kernel.lines)}\n{_summary(point)}")
        yield _circle(across, down, radius, _COLOURS[kernel.bound], f"<title>{title}</title>")
        if number <= _NUMBERED:
            yield from _entry(number, point)
    yield from _numbers([(x(p.kernel.intensity), y(p.flops_a_second)) for p in points[:_NUMBERED]])
    for place, (bound, colour) in enumerate(_COLOURS.items()):
        yield _circle(_RIGHT + 30 + 90 * place, _BOTTOM + 14, 5, colour)
        yield _text(_RIGHT + 40 + 90 * place, _BOTTOM + 18, bound)
    yield _text(_RIGHT + 24, _BOTTOM + 40, "Colour is the bound, and size the time.", 'fill="#555"')


def _grid(x: _Axis, y: _Axis) -> Iterator[str]:
    for tick in x.ticks:
        yield _line(x(tick), _TOP, x(tick), _BOTTOM, "#dddddd")
        yield _text(x(tick), _BOTTOM + 18, f"{tick:g}", 'text-anchor="middle"')
    for tick in y.ticks:
        yield _line(_LEFT, y(tick), _RIGHT, y(tick), "#dddddd")
        yield _text(_LEFT - 6, y(tick) + 4, scaled(tick), 'text-anchor="end"')
    yield _text((_LEFT + _RIGHT) / 2, _BOTTOM + 40, "FLOPs for each byte", 'text-anchor="middle"')
    yield _text(-(_TOP + _BOTTOM) / 2, 18, "FLOPs a second", 'text-anchor="middle" transform="rotate(-90)"')


def _numbers(places: Sequence[tuple[float, float]]) -> Iterator[str]:
    """Each lies below its point, as far down as it must to be clear of the others, with a line back to it."""
    taken: list[tuple[float, float]] = []
    for across, down in places:
        low = down + 28
        while any(abs(across - x) < 15 and abs(low - y) < 14 for x, y in taken):
            low += 14
        taken.append((across, low))
        yield _line(across, down, across, low - 11, "#bbbbbb")
    for number, (across, low) in enumerate(taken, 1):
        yield _text(
            across, low, str(number), 'text-anchor="middle" stroke="white" stroke-width="4" paint-order="stroke"'
        )


def _entry(number: int, point: Point) -> Iterator[str]:
    down = _TOP - 32 + 41 * number
    yield _text(_RIGHT + 34, down, str(number), 'text-anchor="end" font-weight="bold"')
    lines = point.kernel.name, format_lines(point.kernel.lines), _summary(point)
    for place, line in enumerate(lines):
        style = 'font-size="11"' + ' fill="#555"' * bool(place)
        yield _text(_RIGHT + 40, down + 12 * place, shortened(line, WIDEST_CELL), style)


def _summary(point: Point) -> str:
    return f"{scaled(point.seconds, 's')}, {point.roofline_share:.0%} of the roofline"


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(printable(text))}</text>'


def _line(x1: float, y1: float, x2: float, y2: float, colour: str) -> str:
    return f'<line x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}" stroke="{colour}"/>'


def _circle(x: float, y: float, radius: float, colour: str, inside: str = "") -> str:
    return f'<circle cx="{x}" cy="{y}" r="{radius:.1f}" fill="{colour}" fill-opacity="0.6">{inside}</circle>'
