"""Finds a formula in the length and the batch size for a number that was seen at a few sizes."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import combinations

import sympy

from kvport_exporter.ir.sizes import BATCH, LENGTH, Size, canonical, has, resolve

Point = Mapping[Size, int]
"""The sizes of one run."""

_TERMS = (sympy.Integer(1), LENGTH, BATCH, BATCH * LENGTH, LENGTH**2, BATCH * LENGTH**2, sympy.floor(LENGTH / 2))
MANY_POINTS = 6
_LARGEST_BLOCK = 256
_CURVES = (LENGTH, 1 / LENGTH, sympy.sqrt(LENGTH), 1 / sympy.sqrt(LENGTH), sympy.log(LENGTH))


def fit(values: tuple, points: Sequence[Point]) -> Size | None:
    """Return a simple formula that has these values at these sizes, or None."""
    if len(set(values)) == 1:
        return values[0]
    return _fit(values, tuple((point[BATCH], point[LENGTH]) for point in points))


@lru_cache(maxsize=1024)
def _fit(values: tuple, sizes: tuple[tuple[int, int], ...]) -> Size | None:
    points = [{BATCH: batch, LENGTH: length} for batch, length in sizes]
    ways = (_fit_terms, _fit_chunks, _fit_curve, *([_fit_blocks] if _are_spread(points) else []))
    return next(filter(None, (way(values, points) for way in ways)), None)


def _are_spread(points: Sequence[Point]) -> bool:
    """Return whether there are enough points to fit a staircase, which a few would fit by chance."""
    return len(points) >= MANY_POINTS


def _fit_blocks(values: tuple, points: Sequence[Point]) -> Size | None:
    """Fit a multiple of the number of whole blocks, plus a constant."""
    for size in range(2, _LARGEST_BLOCK + 1) if all(isinstance(value, int) for value in values) else ():
        blocks = [point[LENGTH] // size for point in points]
        factor = (values[-1] - values[0]) // (blocks[-1] - blocks[0] or 1)
        rests = {value - factor * count for value, count in zip(values, blocks, strict=True)}
        if factor and len(rests) == 1:
            return canonical(factor * sympy.floor(LENGTH / size) + rests.pop())
    return None


def _fit_terms(values: tuple, points: Sequence[Point]) -> Size | None:
    """Fit a whole multiple of one term, or the sum of two."""
    if not all(math.isfinite(value) and value == int(value) for value in values):
        return None
    batch_varies = len({point[BATCH] for point in points}) > 1
    for terms in combinations([term for term in _TERMS if batch_varies or not has(term, BATCH)], 2):
        rows = [(*(resolve(term, at) for term in terms), int(value)) for at, value in zip(points, values, strict=True)]
        for (a, b, y), (c, d, z) in combinations(rows, 2):
            if determinant := a * d - b * c:
                first, second = Fraction(y * d - b * z, determinant), Fraction(a * z - y * c, determinant)
                if first.denominator == second.denominator == 1 and all(
                    first * a + second * b == y for a, b, y in rows
                ):
                    return canonical(int(first) * terms[0] + int(second) * terms[1])
                break
    return None


def _fit_chunks(values: tuple, points: Sequence[Point]) -> Size | None:
    """Fit a fraction of the length."""
    if not all(isinstance(value, int) for value in values):
        return None
    shares = {sympy.Rational(value, point[LENGTH]) for value, point in zip(values, points, strict=True)}
    return shares.pop() * LENGTH if len(shares) == 1 else None


def _fit_curve(values: tuple, points: Sequence[Point]) -> Size | None:
    """Fit a real multiple of a root, a reciprocal or a logarithm of the length."""
    for curve in _CURVES if isinstance(values[0], float) else ():
        shapes = [resolve(curve, point) for point in points]
        ratio = values[0] / (shapes[0] or 1)
        if all(math.isclose(value, ratio * shape, rel_tol=1e-6) for value, shape in zip(values, shapes, strict=True)):
            return ratio * curve
    return None
