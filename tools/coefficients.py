"""Derives the constants of Treadle's maths functions and writes `treadle/lang/maths/coefficients.json`.

Run `python tools/coefficients.py` after changing a polynomial here. It prints the error of each fit.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import mpmath
from mpmath import mpf

OUTPUT = Path(__file__).resolve().parents[1] / "src/treadle/lang/maths/coefficients.json"
NODES = 120
REWEIGHTINGS = 12

Function = Callable[[mpf], mpf]


class Fit(NamedTuple):
    """A polynomial P that should keep `weight * (P - target)` small between `low` and `high`."""

    terms: int
    low: float
    high: float
    target: Function
    weight: Function


def rounded(value: mpf, bits: int) -> mpf:
    with mpmath.workprec(bits):
        return +value


def split(value: mpf, *widths: int) -> list[mpf]:
    pieces = []
    for bits in widths:
        pieces.append(rounded(value - sum(pieces), bits))
    return pieces


def solve(fit: Fit, precision: int) -> tuple[list[mpf], mpf]:
    """Near-minimax coefficients and their worst error, by Lawson's reweighted least squares."""
    middle, radius = mpf(fit.high + fit.low) / 2, mpf(fit.high - fit.low) / 2
    nodes = [middle + radius * mpmath.cospi(mpf(2 * i + 1) / (2 * NODES)) for i in range(NODES)]
    rows = [[fit.weight(x) * x**power for power in reversed(range(fit.terms))] for x in nodes]
    wanted = [fit.weight(x) * fit.target(x) for x in nodes]
    columns = list(zip(*rows, strict=True))

    def errors(coefficients: list[mpf]) -> list[mpf]:
        return [abs(mpmath.fdot(row, coefficients) - y) for row, y in zip(rows, wanted, strict=True)]

    emphasis = [mpf(1)] * NODES
    for _ in range(REWEIGHTINGS):
        stressed = [[e * v for e, v in zip(emphasis, column, strict=True)] for column in columns]
        normal = mpmath.matrix([[mpmath.fdot(left, right) for right in columns] for left in stressed])
        coefficients = list(mpmath.lu_solve(normal, [mpmath.fdot(left, wanted) for left in stressed]))
        emphasis = [e * error for e, error in zip(emphasis, errors(coefficients), strict=True)]
        total = sum(emphasis)
        emphasis = [e / total for e in emphasis]
    coefficients = [rounded(c, precision) for c in coefficients]
    return coefficients, max(errors(coefficients))


def odd_tail(function: Function, terms: int, reach: float) -> Fit:
    """function(x) = x + x**3 * P(x**2) for |x| <= reach, to a relative error."""
    return Fit(
        terms,
        0,
        reach**2,
        lambda z: (function(z**0.5) - z**0.5) / z**1.5,
        lambda z: z**1.5 / function(z**0.5),
    )


def even_tail(function: Function, terms: int, reach: float) -> Fit:
    """function(x) = 1 + x**2 * P(x**2) for |x| <= reach, to a relative error."""
    return Fit(terms, 0, reach**2, lambda z: (function(z**0.5) - 1) / z, lambda z: z / function(z**0.5))


def square_tail(function: Function, terms: int, low: float, high: float) -> Fit:
    """function(x) = x + x**2 * P(x), to a relative error."""
    return Fit(terms, low, high, lambda x: (function(x) - x) / x**2, lambda x: abs(x**2 / function(x)))


def stirling_tail(t: mpf) -> mpf:
    """log2(gamma(x)) less Stirling's approximation, over t, for x = 1 / t."""
    x = 1 / t
    return (
        (mpmath.loggamma(x) - (x - 0.5) * mpmath.log(x) + x - mpmath.log(2 * mpmath.pi) / 2)
        * x
        / mpmath.log(2)
    )


def special_polynomials(double: bool) -> dict[str, Fit]:
    centre, end = (4, 27.5) if double else (2, 10.2)

    def erfc_tail(t: mpf) -> mpf:
        x = centre * (1 + t) / (1 - t)
        return (1 + 2 * x) * mpmath.exp(x * x) * mpmath.erfc(x) - 1

    def log_gamma_over(zero: int, terms: int, low: float, high: float) -> Fit:
        return Fit(
            terms,
            low,
            high,
            lambda u: mpmath.loggamma(zero + u) / u,
            lambda u: abs(u / mpmath.loggamma(zero + u)),
        )

    return {
        # (1 + 2 * x) * exp(x**2) * erfc(x) = 1 + P((x - centre) / (x + centre))
        "erfc": Fit(23 if double else 11, -1, (end - centre) / (end + centre), erfc_tail, lambda t: 1),
        "stirling": Fit(27 if double else 7, 0, 1, stirling_tail, lambda t: t),
        # 1 / gamma(1 + x) = 1 + x * P(x)
        "gamma": Fit(15 if double else 8, 0, 1, lambda x: (mpmath.rgamma(1 + x) - 1) / x, lambda x: x),
        "sin_pi": odd_tail(lambda x: mpmath.sinpi(x) / mpmath.pi, 8 if double else 4, 0.5),
        # lgamma(1 + u) and lgamma(2 + u) are u * P(u).
        "lgamma_one": log_gamma_over(1, 31 if double else 14, -0.5, 0.5),
        "lgamma_two": log_gamma_over(2, 21 if double else 11, -0.5, 1),
    }


def polynomials(double: bool) -> dict[str, Fit]:
    # Each reach is a little more than the reduced range, since the reductions round.
    half_ln2 = 0.3467
    quarter_pi = 0.7855 if double else 0.8
    log_ratio = 0.1717
    erf_end = 6 if double else 4
    return {
        "exp": square_tail(mpmath.expm1, 10 if double else 5, -half_ln2, half_ln2),
        "sinh": odd_tail(mpmath.sinh, 5 if double else 2, half_ln2),
        "cosh": even_tail(mpmath.cosh, 5 if double else 3, half_ln2),
        "log": odd_tail(mpmath.atanh, 7, log_ratio)
        if double
        else square_tail(mpmath.log1p, 8, -0.293, 0.4143),
        # 3 * atanh(s) = 3 * s + s**3 + s**5 * P(s**2)
        "pow": Fit(
            7 if double else 3,
            0,
            log_ratio**2,
            lambda z: (3 * mpmath.atanh(z**0.5) - 3 * z**0.5 - z**1.5) / z**2.5,
            lambda z: z**2 / 3,
        ),
        "sin": odd_tail(mpmath.sin, 6 if double else 3, quarter_pi),
        "cos": even_tail(mpmath.cos, 7 if double else 4, quarter_pi),
        "asin": odd_tail(mpmath.asin, 12 if double else 5, 0.5),
        "atan": odd_tail(mpmath.atan, 20 if double else 8, 1),
        # erf(x) = x * P(x**2) up to 1
        "erf_near": Fit(
            12 if double else 7,
            0,
            1,
            lambda z: mpmath.erf(z**0.5) / z**0.5,
            lambda z: z**0.5 / mpmath.erf(z**0.5),
        ),
        # erf(1 + t) = 1 - 2**P(t). The floor under the weight keeps P close where erf is all but 1.
        "erf_far": Fit(
            18 if double else 7,
            0,
            erf_end - 1,
            lambda t: mpmath.log(mpmath.erfc(1 + t), 2),
            lambda t: mpmath.erfc(1 + t) + 20 * mpmath.erfc(erf_end),
        ),
        # 2**r = 1 + r * P(r), which erf needs only to a few ulp
        "exp2": Fit(11 if double else 5, -0.5, 0.5, lambda r: (2**r - 1) / r, lambda r: abs(r) / 2**r),
        **special_polynomials(double),
    }


def splits(double: bool, precision: int) -> dict[str, list[mpf]]:
    """Constants whose leading pieces are short enough for their products to be exact."""
    beside_exponent = precision - (11 if double else 8)
    beside_quadrant = precision - (32 if double else 16)
    half = precision // 2
    return {
        "ln2": split(mpmath.log(2), beside_exponent, precision),
        "log10_2": split(mpmath.log10(2), beside_exponent, precision),
        "ln2_halves": split(mpmath.log(2), half, precision),
        "pow_factor": split(2 / (3 * mpmath.log(2)), half, precision),
        "log2_e_halves": split(1 / mpmath.log(2), half, precision),
        "log2_root_two_pi": split(mpmath.log(2 * mpmath.pi, 2) / 2, half, precision),
        "half_pi_halves": split(mpmath.pi / 2, half, precision),
        "half_pi": split(mpmath.pi / 2, precision, precision),
        "half_pi_pieces": split(mpmath.pi / 2, *[beside_quadrant] * 4, precision),
        "half_pi_finer": split(mpmath.pi / 2, *[beside_quadrant] * (4 if double else 5), precision),
    }


def two_over_pi_words(double: bool) -> list[int]:
    """The bits of 2 / pi as far as the greatest float needs them, after one word for its whole part."""
    width, count = (64, 20) if double else (32, 8)
    with mpmath.workprec(width * count + 64):
        bits = int(mpmath.ldexp(2 / mpmath.pi, width * (count - 1)))
    return [bits >> width * place & (1 << width) - 1 for place in reversed(range(count))]


def main() -> None:
    mpmath.mp.prec = 400
    tables = {}
    for name, precision in (("float32", 24), ("float64", 53)):
        double = name == "float64"
        fitted = {}
        for key, fit in polynomials(double).items():
            fitted[key], error = solve(fit, precision)
            print(
                f"{name} {key}: {fit.terms} terms, error {float(error * 2**precision):.2g} * 2**-{precision}"
            )
        tables[name] = {"polynomials": fitted, "splits": splits(double, precision)}
        tables[name]["two_over_pi_words"] = two_over_pi_words(double)
    OUTPUT.write_text(json.dumps(tables, indent=1, default=float) + "\n")


if __name__ == "__main__":
    main()
