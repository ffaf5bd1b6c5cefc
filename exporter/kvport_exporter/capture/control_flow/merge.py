"""Joining runs at several lengths into one graph, with a formula for each number that differs between them.

It is needed only where the length escaped from its symbol, as into `range` or NumPy.
"""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import combinations
from typing import Any

import sympy
import torch
from torch import Tensor

from kvport_exporter.errors import Unsupported
from kvport_exporter.ir import build
from kvport_exporter.ir.graph import postorder
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Constant, Scalar
from kvport_exporter.ir.simplify import same_tensor
from kvport_exporter.ir.sizes import BATCH, LENGTH, Size, canonical, has, is_symbolic, resized, resolve

Point = Mapping[Size, int]
"""The sizes of one run."""
Twins = tuple[Node, ...]

_TERMS = (sympy.Integer(1), LENGTH, BATCH, BATCH * LENGTH, LENGTH**2, BATCH * LENGTH**2, sympy.floor(LENGTH / 2))
MANY_POINTS = 6
_LARGEST_BLOCK = 256
_CURVES = (LENGTH, 1 / LENGTH, sympy.sqrt(LENGTH), 1 / sympy.sqrt(LENGTH), sympy.log(LENGTH))


class Diverges(Unsupported):
    """The model does different things at different sizes."""


def merge(outputs: Sequence[Node], points: Sequence[Point]) -> Node:
    merged: dict[Twins, Node] = {}

    def field(values: Sequence[Any], node: Node) -> Any:
        first = values[0]
        if isinstance(first, Node):
            return merged[tuple(values)]
        if isinstance(first, tuple) and all(len(value) == len(first) for value in values):
            return tuple(field(column, node) for column in zip(*values, strict=True))
        if all(value == first or (value != value and first != first) for value in values):
            return first
        formula = _formula(values, points) if all(map(_is_number, values)) else None
        if formula is None:
            raise _diverges(node)
        return formula

    for twins in postorder([tuple(outputs)], _input_twins):
        if isinstance(twins[0], Constant):
            merged[twins] = _constant([twin.value for twin in twins], points)  # type: ignore[attr-defined]
        else:
            merged[twins] = twins[0].with_fields(field([twin.field_values for twin in twins], twins[0]))
    return merged[tuple(outputs)]


def _input_twins(twins: Twins) -> list[Twins]:
    if len({(type(twin), twin.dtype, twin.rank, len(twin.inputs)) for twin in twins}) > 1:
        raise _diverges(max(twins, key=lambda twin: bool(twin.origin)))
    return list(zip(*(twin.inputs for twin in twins), strict=True))


def _diverges(node: Node) -> Diverges:
    return Diverges(f"the operations change with the length, at {node.origin or 'the start'}")


def _is_number(value: Any) -> bool:
    return is_symbolic(value) or type(value) in (int, float)


def _formula(values: Sequence[Size], points: Sequence[Point]) -> Size | None:
    """Term by term, where the numbers are themselves formulas in the batch size or in counts."""
    known = [resolve(value, {LENGTH: point[LENGTH]}) for value, point in zip(values, points, strict=True)]
    if not any(map(is_symbolic, known)):
        return fit(tuple(known), points)
    terms = [sympy.sympify(value).as_coefficients_dict() for value in known]
    factors = {term: fit(tuple(canonical(one.get(term, 0)) for one in terms), points) for term in set().union(*terms)}
    return None if None in factors.values() else canonical(sum(term * factor for term, factor in factors.items()))


def fit(values: tuple, points: Sequence[Point]) -> Size | None:
    if len(set(values)) == 1:
        return values[0]
    return _fit(values, tuple((point[BATCH], point[LENGTH]) for point in points))


@lru_cache(maxsize=1024)
def _fit(values: tuple, sizes: tuple[tuple[int, int], ...]) -> Size | None:
    points = [{BATCH: batch, LENGTH: length} for batch, length in sizes]
    ways = (_fit_terms, _fit_chunks, _fit_curve, *([_fit_blocks] if _are_spread(points) else []))
    return next(filter(None, (way(values, points) for way in ways)), None)


def _are_spread(points: Sequence[Point]) -> bool:
    """A few points would fit a staircase by chance."""
    return len(points) >= MANY_POINTS


def _fit_blocks(values: tuple, points: Sequence[Point]) -> Size | None:
    """A multiple of the number of whole blocks, plus a constant."""
    for size in range(2, _LARGEST_BLOCK + 1) if all(isinstance(value, int) for value in values) else ():
        blocks = [point[LENGTH] // size for point in points]
        factor = (values[-1] - values[0]) // (blocks[-1] - blocks[0] or 1)
        rests = {value - factor * count for value, count in zip(values, blocks, strict=True)}
        if factor and len(rests) == 1:
            return canonical(factor * sympy.floor(LENGTH / size) + rests.pop())
    return None


def _fit_terms(values: tuple, points: Sequence[Point]) -> Size | None:
    """A whole multiple of one term, or the sum of two."""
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
    if not all(isinstance(value, int) for value in values):
        return None
    shares = {sympy.Rational(value, point[LENGTH]) for value, point in zip(values, points, strict=True)}
    return shares.pop() * LENGTH if len(shares) == 1 else None


def _fit_curve(values: tuple, points: Sequence[Point]) -> Size | None:
    for curve in _CURVES if isinstance(values[0], float) else ():
        shapes = [resolve(curve, point) for point in points]
        ratio = values[0] / (shapes[0] or 1)
        if all(math.isclose(value, ratio * shape, rel_tol=1e-6) for value, shape in zip(values, shapes, strict=True)):
            return ratio * curve
    return None


def _constant(values: list[Tensor], points: Sequence[Point]) -> Node:
    """One that differs between runs was built outside torch, from a list or NumPy: it must be a table."""
    longest = max(values, key=lambda value: value.numel())
    shape = tuple(fit(sizes, points) for sizes in zip(*(value.shape for value in values), strict=True))
    corners = [longest if value is longest else longest[tuple(map(slice, value.shape))] for value in values]
    if None not in shape and all(map(same_tensor, values, corners)):
        node: Node = Constant(longest.detach())
        for axis, size in enumerate(shape):
            if size == BATCH and torch.equal(longest, longest.narrow(axis, 0, 1).expand_as(longest)):
                node = build.expand(build.narrow(node, axis, 0, 1), resized(node.shape, axis, size))
            elif has(size, BATCH):
                raise Diverges("a tensor made outside torch changes with the batch size")
            elif is_symbolic(size):
                node = build.narrow(node, axis, 0, size)
        return node
    if longest.numel() == 1 and (formula := fit(tuple(value.item() for value in values), points)) is not None:
        return build.reshape(Scalar(formula, longest.dtype), shape)
    raise Diverges("a tensor made outside torch changes with the length")
