"""Fit the polynomials and split the constants of the maths functions, and write them to `coefficients.py`.

Run `python tools/fit_polynomials.py`. It prints each fit's worst error, in units of the dtype's rounding error.
"""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import mpmath as mp

from jitgrad.ir import DType
from jitgrad.ir.dtypes import float32, float64

Real: TypeAlias = Any
Function: TypeAlias = Callable[[Real], Real]

mp.mp.prec = 256
OUTPUT = Path(__file__).parent.parent / "jitgrad" / "tile" / "maths" / "coefficients.py"
SAMPLES = 300
EXCHANGES = 30
ROUNDED_IN_TURN = 3
"""How many of the lowest coefficients are rounded one by one, so that the rest can make up for their rounding."""


@dataclass(frozen=True)
class Fit:
    """A polynomial close to `function` from `low` to `high`, where an error counts `weight` times."""

    meaning: str
    function: Function
    weight: Function
    low: Real
    high: Real
    degrees: dict[DType, int]


def minimax(points: Sequence[Real], values: Sequence[Real], weights: Sequence[Real], powers: range) -> list[Real]:
    """Remez's exchange on a grid: the coefficients of `powers` with the least worst weighted error."""
    size = len(powers) + 1
    reference = [round((len(points) - 1) * place / (size - 1)) for place in range(size)]
    for _ in range(EXCHANGES):
        rows = [
            [*(points[i] ** power for power in powers), (-1) ** place / weights[i]] for place, i in enumerate(reference)
        ]
        *coefficients, level = mp.lu_solve(mp.matrix(rows), [values[i] for i in reference])
        errors = [
            weight * (value - point ** powers[0] * mp.polyval(coefficients[::-1], point))
            for weight, value, point in zip(weights, values, points, strict=True)
        ]
        if max(map(abs, errors)) <= 1.001 * abs(level):
            break
        runs = itertools.groupby(enumerate(errors), lambda sample: sample[1] > 0)
        peaks = [max((abs(error), i) for i, error in run) for _, run in runs]
        while len(peaks) > size:
            peaks.pop(0 if peaks[0] < peaks[-1] else -1)
        reference = [i for _, i in peaks]
    return list(coefficients)


def fitted(fit: Fit, dtype: DType) -> list[float]:
    """The coefficients as values of `dtype`, lowest power first."""
    middle, radius = (fit.high + fit.low) / 2, (fit.high - fit.low) / 2
    points = [middle - radius * mp.cospi(mp.mpf(2 * i + 1) / (2 * SAMPLES)) for i in range(SAMPLES)]
    weights = [abs(fit.weight(point)) for point in points]
    residuals = [fit.function(point) for point in points]
    coefficients: list[float] = []
    powers = range(fit.degrees[dtype] + 1)
    for power in powers:
        # The exchange needs powers with no common root inside the interval.
        if power == 0 or (power <= ROUNDED_IN_TURN and fit.low >= 0):
            remaining = minimax(points, residuals, weights, powers[power:])
        coefficients.append(dtype.convert(float(remaining.pop(0))))
        residuals = [rest - coefficients[-1] * point**power for rest, point in zip(residuals, points, strict=True)]
    worst = max(abs(weight * rest) for weight, rest in zip(weights, residuals, strict=True))
    print(f"{dtype} {float(worst * 2 ** (dtype.fraction_bits + 1)):6.3f}  {fit.meaning}")
    return coefficients


def odd_series(name: str, function: Function, limit: Real, degrees: tuple[int, int]) -> Fit:
    return Fit(
        f"{name}(x) = x + x**3 * P(x**2), for |x| up to {float(limit):.3g}.",
        lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / function(mp.sqrt(z)),
        mp.mpf(0),
        mp.mpf(limit) ** 2,
        both(*degrees),
    )


def both(single: int, double: int) -> dict[DType, int]:
    return {float32: single, float64: double}


def erf_exponent(limit: float, degrees: dict[DType, int]) -> Fit:
    return Fit(
        f"erf(x) = -expm1(x * P(x)), for x from 0 to {limit}.",
        lambda x: mp.log(mp.erfc(x)) / x,
        lambda x: x * mp.erfc(x) / mp.erf(x),
        mp.mpf(0),
        mp.mpf(limit),
        degrees,
    )


def erf_pieces(count: int, width: float, degree: int) -> list[list[float]]:
    """For each power of the distance from the nearest multiple of `width`, its coefficient at each multiple."""
    half = mp.mpf(width) / 2
    first = Fit("erf(x) / x near 0", lambda x: mp.erf(x) / x, lambda x: x / mp.erf(x), 0, half, {float32: degree - 1})
    pieces = [[0.0, *fitted(first, float32)]]
    for place in range(1, count):
        centre = place * width
        bend = mp.erfc(centre + half) if place == count - 1 else 0  # so that the last piece ends at exactly 1
        piece = Fit(
            f"erf near {centre}",
            lambda x, centre=centre, bend=bend: mp.erf(centre + x) + bend * (x / half) ** 3,
            lambda x, centre=centre: 1 / mp.erf(centre + x),
            -half,
            half,
            {float32: degree},
        )
        pieces.append(fitted(piece, float32))
    return [list(column) for column in zip(*pieces, strict=True)]


# The reduced arguments overshoot a little, since the multiple that is taken off comes from a rounded product.
HALF_LN2 = mp.ln2 / 2 * 1.001
QUARTER_PI = mp.pi / 4 * 1.01

POLYNOMIALS = {
    "EXP": Fit(
        "exp(x) = 1 + x * P(x), for |x| up to ln(2) / 2.",
        lambda x: mp.expm1(x) / x,
        lambda x: x / mp.exp(x),
        -HALF_LN2,
        HALF_LN2,
        both(4, 10),
    ),
    "EXPM1": Fit(
        "expm1(x) = x + x**2 * P(x), for |x| up to ln(2) / 2.",
        lambda x: (mp.expm1(x) - x) / x**2,
        lambda x: x**2 / mp.expm1(x),
        -HALF_LN2,
        HALF_LN2,
        both(4, 9),
    ),
    "LOG1P": Fit(
        "log1p(x) = x + x**2 * P(x), for x from -1/4 to 1/2.",
        lambda x: (mp.log1p(x) - x) / x**2,
        lambda x: x**2 / mp.log1p(x),
        mp.mpf(-0.25),
        mp.mpf(0.5),
        both(7, 19),
    ),
    "ATANH_TAIL": Fit(
        "2 * atanh(x) = 2 * x + 2/3 * x**3 + x**5 * P(x**2), for |x| up to 1/5.",
        lambda z: (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2 - 2 * z / 3) / z**2,
        lambda z: z**2 / 2,
        mp.mpf(0),
        mp.mpf(1) / 25,
        both(2, 7),
    ),
    "COS": Fit(
        "cos(x) = 1 + x**2 * P(x**2), for |x| up to pi / 4.",
        lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
        lambda z: z / mp.cos(mp.sqrt(z)),
        mp.mpf(0),
        QUARTER_PI**2,
        both(3, 6),
    ),
    "SIN": odd_series("sin", mp.sin, QUARTER_PI, (2, 5)),
    "TAN": odd_series("tan", mp.tan, QUARTER_PI, (5, 13)),
    "SINH": odd_series("sinh", mp.sinh, 1, (2, 6)),
    "ASIN": odd_series("asin", mp.asin, 0.5, (4, 11)),
    "ATAN": odd_series("atan", mp.atan, 1, (8, 19)),
}

ERF_EXPONENTS = {float32: (4.0, 7), float64: (6.0, 23)}
"""From where erf rounds to 1, and the degree."""

ERF_PIECES = {4: (1.125, 8), 16: (0.25, 5)}
"""For each size of look-up table, the pieces' width (the last must end within an ulp of 1) and their degree."""

CONSTANTS = {
    "LN2": (mp.ln2, 2),
    "LOG10_2": (mp.log10(2), 2),
    "LOG10_E": (mp.log10(mp.e), 2),
    "HALF_PI": (mp.pi / 2, 3),
    "TWO_THIRDS": (mp.mpf(2) / 3, 2),
}


def split(value: Real, count: int, dtype: DType) -> list[float]:
    pieces: list[float] = []
    for _ in range(count):
        pieces.append(dtype.convert(float(value - mp.fsum(pieces))))
    return pieces


def two_over_pi(dtype: DType) -> list[int]:
    """The words of 2 / pi: its whole part, then those up to the largest exponent, and three that span a window."""
    count = (dtype.max_exponent - dtype.fraction_bits) // dtype.bits + 4
    with mp.workprec(dtype.bits * (count + 1)):
        digits = int(mp.ldexp(2 / mp.pi, dtype.bits * count))
    return [(digits >> (dtype.bits * place)) % (1 << dtype.bits) for place in range(count, -1, -1)]


def spelled(values: Sequence[float], head: str, indent: int = 4) -> str:
    text = f"{head}({', '.join(map(repr, values))}),"
    return textwrap.fill(text, 120, initial_indent=" " * indent, subsequent_indent=" " * (indent + 4)) + "\n"


def table(name: str, meaning: str, rows: dict[DType, Any]) -> str:
    body = "".join(spelled(values, f"{dtype}: ") for dtype, values in rows.items())
    return f'\n{name} = {{\n{body}}}\n"""{meaning}"""\n'


def main() -> None:
    dtypes = (float32, float64)
    text = (
        '"""The numbers in the maths functions, by dtype. Polynomials list their lowest power first.\n\n'
        'Written by tools/fit_polynomials.py: change that, not this.\n"""\n\n'
        "from jitgrad.ir.dtypes import float32, float64\n\n# fmt: off"
    )
    for name, fit in POLYNOMIALS.items():
        text += table(name, fit.meaning, {dtype: fitted(fit, dtype) for dtype in dtypes})
    exponents = {
        dtype: fitted(erf_exponent(limit, {dtype: degree}), dtype) for dtype, (limit, degree) in ERF_EXPONENTS.items()
    }
    text += table("ERF_EXPONENT", "erf(x) = -expm1(x * P(x)), for x from 0 to ERF_LIMIT.", exponents)
    text += f"\nERF_LIMIT = {{{', '.join(f'{dtype}: {limit}' for dtype, (limit, _) in ERF_EXPONENTS.items())}}}\n"
    text += "\nERF_PIECES = {\n"
    for count, (width, degree) in ERF_PIECES.items():
        columns = "".join(spelled(column, "", 8) for column in erf_pieces(count, width, degree))
        text += f"    {count}: ({width}, (\n{columns}    )),\n"
    text += '}\n"""float32, by count of pieces: `(width, C)`, where erf(i * width + x) sums C[k][i] * x**k."""\n'
    for name, (value, count) in CONSTANTS.items():
        text += table(name, "A sum, largest term first.", {dtype: split(value, count, dtype) for dtype in dtypes})
    words = {dtype: two_over_pi(dtype) for dtype in dtypes}
    text += table("TWO_OVER_PI", "Digits as wide as the dtype, beginning with the whole part.", words)
    OUTPUT.write_text(text)


if __name__ == "__main__":
    main()
