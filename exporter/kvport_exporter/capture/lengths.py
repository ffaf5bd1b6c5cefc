"""Surveying the lengths of a context for something that only trying shows."""

import math
from collections.abc import Callable, Hashable, Iterable
from itertools import pairwise

import numpy as np

from kvport_exporter.ir.evaluate import evaluate
from kvport_exporter.ir.graph import walk_outside_bodies
from kvport_exporter.ir.node import Node, leaves
from kvport_exporter.ir.ops import Layout, number_in
from kvport_exporter.ir.sizes import BATCH, LENGTH, has, product, resolve

_MAX_TRIES = 512
_MAX_ELEMENTS = 1 << 18


def survey(outcome: Callable[[int], Hashable], longest: int, tries: int, notable: Iterable[float] = ()) -> np.ndarray:
    """For each length up to `longest`, a number that lengths with the same outcome share.

    Where the tries do not reach every length, it takes a spread of them and those around the notable numbers, finds the
    place of each change between two by halving, and assumes that nothing changes between two that agree.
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


def follows_length(node: Node) -> bool:
    return any(has(leaf, LENGTH) for one in walk_outside_bodies(node) for leaf in leaves(one.field_values))


def survey_table(node: Node, context: int, outcome: Callable[..., Hashable]) -> np.ndarray:
    """For a node that does not depend on the ids. `outcome` takes its value and the length.

    Lengths at which it would take large tensors are assumed to go as the longest that does not.
    """
    nodes = walk_outside_bodies(node)
    sizes = {product(one.shape) for one in nodes if not isinstance(one, Layout) and has(product(one.shape), LENGTH)}
    longest = context
    while longest > 64 and any(resolve(size, {BATCH: 1, LENGTH: longest}) > _MAX_ELEMENTS for size in sizes):
        longest //= 2

    def at(length: int) -> Hashable:
        try:
            return outcome(evaluate(node, {BATCH: 1, LENGTH: length}), length)
        except (RuntimeError, IndexError):  # As the model's own code would, at a length that it does not take.
            return None

    notable = [number for one in nodes if (number := number_in(one)) is not None]
    return np.pad(survey(at, longest, _MAX_TRIES, notable), (0, context - longest), "edge")
