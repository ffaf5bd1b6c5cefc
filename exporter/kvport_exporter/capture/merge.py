"""Joining runs at several sizes into one graph whose sizes are symbols."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import combinations
from typing import Any

import sympy
import torch
from torch import Tensor

from kvport_exporter.capture.recorder import Point
from kvport_exporter.errors import Unsupported
from kvport_exporter.ir import build, ops
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.sizes import BATCH, LENGTH, Size, has, is_symbolic, plain, resolve, symbol, symbols

_ROUTED = symbol("routed")
_TERMS = (sympy.Integer(1), LENGTH, BATCH, BATCH * LENGTH, LENGTH**2, BATCH * LENGTH**2, _ROUTED)
_CURVES = (LENGTH, 1 / LENGTH, sympy.sqrt(LENGTH), 1 / sympy.sqrt(LENGTH), sympy.log(LENGTH))


class Diverges(Unsupported):
    """The model does different things at different sizes."""


def merge(runs: Sequence[list[Node]], points: Sequence[Point]) -> Node:
    """The last run is the longest."""
    merger = _Merger(points)
    for twins in zip(*runs, strict=False):  # Runs of unequal length part ways before the shortest ends.
        merger.add(twins)
    if len({len(nodes) for nodes in runs}) > 1:
        raise _diverges(max(runs, key=len)[-1])
    return merger.merged[runs[0][-1]]


def _diverges(node: Node) -> Diverges:
    return Diverges(f"the operations change with the length, at {node.origin or 'the start'}")


class _Merger:
    def __init__(self, points: Sequence[Point]) -> None:
        self.merged: dict[Node, Node] = {}
        self._sizes = [{BATCH: point.rows, LENGTH: point.length, _ROUTED: point.routed} for point in points]
        self._formulas: dict[tuple, Size | None] = {}
        self._counts: list[Size] = []

    def add(self, twins: Sequence[Node]) -> None:
        first = twins[0]
        if any(twin.op is not first.op or twin.dtype != first.dtype or twin.rank != first.rank for twin in twins):
            raise _diverges(max(twins, key=lambda twin: bool(twin.origin)))
        if first.op is ops.nonzero and first.dependent:
            self._counts.append(symbol(f"routed_{len(self._counts)}"))
        shape = tuple(self._size(sizes, first) for sizes in zip(*(twin.shape for twin in twins), strict=True))
        if first.is_constant:
            node = self._constant([twin.value for twin in twins], shape)
        elif first.op in (ops.reshape, ops.expand):
            node = first.but(args=(self._argument([twin.args[0] for twin in twins], first),), shape=shape)
        else:
            node = first.but(args=self._argument([twin.args for twin in twins], first), shape=shape)
        self.merged.update(dict.fromkeys(twins, node))

    def _argument(self, values: Sequence[Any], node: Node) -> Any:
        first = values[0]
        if isinstance(first, tuple) and all(len(value) == len(first) for value in values):
            return tuple(self._argument(column, node) for column in zip(*values, strict=True))
        if isinstance(first, Node):
            if all(self.merged.get(value) is self.merged[first] for value in values):
                return self.merged[first]
        elif all(value == first or (value != value and first != first) for value in values):
            return first
        elif isinstance(first, int | float) and (formula := self._formula(tuple(values), node)) is not None:
            return formula
        raise _diverges(node)

    def _size(self, sizes: tuple[int, ...], node: Node) -> Size:
        """A size with no formula, such as half the length, gets a name of its own."""
        if len(set(sizes)) == 1:
            return sizes[0]
        formula = self._formula(sizes, node)
        return symbol("size_" + "_".join(map(str, sizes))) if formula is None else formula

    def _formula(self, values: tuple, node: Node) -> Size | None:
        if values not in self._formulas:
            self._formulas[values] = _fit_terms(values, self._sizes) or _fit_curve(values, self._sizes)
        formula = self._formulas[values]
        if not has(formula, _ROUTED):
            return formula
        # Every count is the same in a run, so it is told from the others by where it came from.
        sizes = [size for source in node.inputs for size in self.merged[source].shape]
        inherited = [part for size in sizes for part in symbols(size) if part.name.startswith("routed")]
        counts = self._counts if node.op is ops.nonzero else inherited or self._counts
        return resolve(formula, {_ROUTED: counts[-1]}) if counts else None

    def _constant(self, values: list[Tensor], shape: tuple[Size, ...]) -> Node:
        """One that differs between runs was built outside torch, from a list or NumPy: it must be a table."""
        longest = values[-1]
        corners = [
            longest[tuple(slice(size) for size in value.shape)] if value is not longest else value for value in values
        ]
        if all(value is corner or torch.equal(value, corner) for value, corner in zip(values, corners, strict=True)):
            node = build.constant(longest.detach())
            for axis, size in enumerate(shape):
                if size == BATCH and torch.equal(longest, longest.narrow(axis, 0, 1).expand_as(longest)):
                    node = build.expand(build.narrow(node, axis, 0, 1), build.resized(node.shape, axis, size))
                elif has(size, BATCH):
                    raise Diverges("a tensor made outside torch changes with the batch size")
                elif is_symbolic(size):
                    node = build.narrow(node, axis, 0, size)
            return node
        if longest.numel() == 1 and (
            formula := self._formula(tuple(value.item() for value in values), build.constant(longest))
        ):
            return build.reshape(Node(ops.scalar, (formula, longest.dtype), (), longest.dtype), shape)
        raise Diverges("a tensor made outside torch changes with the length")


def _fit_terms(values: tuple, sizes: list[dict[Size, int]]) -> Size | None:
    """A whole multiple of one term, or the sum of two."""
    if not all(math.isfinite(value) and value == int(value) for value in values):
        return None
    for terms in combinations(_TERMS, 2):
        rows = [
            (*(resolve(term, point) for term in terms), int(value)) for point, value in zip(sizes, values, strict=True)
        ]
        for (a, b, y), (c, d, z) in combinations(rows, 2):
            if determinant := a * d - b * c:
                first, second = Fraction(y * d - b * z, determinant), Fraction(a * z - y * c, determinant)
                if first.denominator == second.denominator == 1 and all(
                    first * a + second * b == y for a, b, y in rows
                ):
                    return plain(int(first) * terms[0] + int(second) * terms[1])
                break
    return None


def _fit_curve(values: tuple, sizes: list[dict[Size, int]]) -> Size | None:
    for curve in _CURVES if isinstance(values[0], float) else ():
        ratios = [value / resolve(curve, point) for point, value in zip(sizes, values, strict=True)]
        if all(math.isclose(ratio, ratios[0], rel_tol=1e-6) for ratio in ratios):
            return ratios[0] * curve
    return None
