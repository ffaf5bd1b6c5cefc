"""Finds how an outcome changes with the length where no formula says so, by trying lengths of the context."""

import math
from collections.abc import Callable, Hashable, Iterable
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from kvport_exporter.capture.symbolic.fitting import fit
from kvport_exporter.ir.analysis.length import values_by_length
from kvport_exporter.ir.evaluate import evaluate
from kvport_exporter.ir.graph import walk_outside_bodies
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Layout, scalar_value
from kvport_exporter.ir.simplify import simplify
from kvport_exporter.ir.sizes import BATCH, LENGTH, Size, has, product, resolve, values_of

_MAX_TRIES, _MAX_NODES = 2048, 30_000
_MAX_ELEMENTS = 1 << 18


def survey(outcome: Callable[[int], Hashable], longest: int, tries: int, notable: Iterable[float] = ()) -> np.ndarray:
    """Return a class for each length up to `longest`, which lengths with the same outcome share.

    Where the tries do not reach every length, it takes a spread of them and those around the notable numbers, finds
    each change by bisection, and assumes that nothing changes between two lengths that agree.
    """
    chosen = set(range(1, longest + 1)) if longest <= tries else _spread(longest, tries, notable)
    seen = {length: outcome(length) for length in sorted(chosen)}
    gaps = list(pairwise(sorted(seen)))[::-1]
    while gaps and len(seen) < len(chosen) + tries + 32:
        low, high = gaps.pop()
        if high - low > 1 and seen[low] != seen[high]:
            middle = (low + high) // 2
            seen[middle] = outcome(middle)
            gaps += [(middle, high), (low, middle)]
    numbers: dict[Hashable, int] = {}
    found = np.zeros(longest + 1, np.int32)
    for start, stop in pairwise([*sorted(seen), longest + 1]):
        found[start:stop] = numbers.setdefault(seen[start], len(numbers))
    return found


def _spread(longest: int, tries: int, notable: Iterable[float]) -> set[int]:
    powers = [1 << bits for bits in range(longest.bit_length())] if tries >= 64 else []
    around = [int(number) + step for number in [*notable, *powers] if math.isfinite(number) for step in (-1, 0, 1)]
    spread = np.geomspace(1, longest, max(min(tries // 2, 64), 2)).round().astype(int).tolist()
    return {length for length in [*around, *spread, *range(min(tries // 4, 66))] if 0 < length <= longest}


class ByLength(NamedTuple):
    """How a scalar that is computed from tables changes with the length."""

    formula: Size | None
    classes: np.ndarray
    """For each length, a number that the lengths with the same value share."""
    is_exhaustive: bool
    """False if the budget allowed only a survey."""


def number_by_length(node: Node, context: int) -> ByLength:
    """Evaluate a scalar node at every length of the context, or at a survey of them, and try to fit a formula."""
    formula = None if node.dtype == torch.bool else _guessed_formula(node, context)
    if (values := values_by_length(simplify(node), context)) is not None:
        lengths, found = np.arange(1.0, context + 1), values.double().numpy()
        fits = formula is not None and bool((found == values_of(formula, {BATCH: 1, LENGTH: lengths})).all())
        classes = np.unique(found, return_inverse=True)[1]
        return ByLength(formula if fits else None, np.pad(classes, (1, 0), "edge"), True)
    nodes = walk_outside_bodies(node)
    sizes = {product(one.shape) for one in nodes if not isinstance(one, Layout) and has(product(one.shape), LENGTH)}
    longest = context
    while longest > 64 and any(resolve(size, {BATCH: 1, LENGTH: longest}) > _MAX_ELEMENTS for size in sizes):
        longest //= 2
    tries = max(min(_MAX_TRIES, _MAX_NODES // len(nodes)), 8)
    notable = [number for one in nodes if (number := scalar_value(one)) is not None]

    @cache
    def at(length: int) -> Hashable:
        try:
            return evaluate(node, {BATCH: 1, LENGTH: length}).item()
        except (RuntimeError, IndexError, TypeError):  # As the model's own code would, at a length it does not take.
            return None

    if formula is not None and survey(lambda n: at(n) == resolve(formula, {BATCH: 1, LENGTH: n}), longest, tries).any():
        formula = None
    classes = np.pad(survey(at, longest, tries, notable), (0, context - longest), "edge")
    return ByLength(formula, classes, longest == context <= tries)


def _guessed_formula(node: Node, context: int) -> Size | None:
    points = [{BATCH: batch, LENGTH: min(length, context)} for batch, length in ((1, 11), (2, 13), (5, 17), (3, 23))]
    try:
        return fit(tuple(evaluate(node, point).item() for point in points), points)
    except (RuntimeError, IndexError):
        return None
