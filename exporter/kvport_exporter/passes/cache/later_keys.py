"""Whether attention that hides later keys on a short text does so for the whole context.

A cache holds no later keys. With a mask such as `(key <= query) | (query >= 2000)`, a cached graph agrees with the
original on every text that verification can afford, and on no longer one.
"""

from collections.abc import Hashable
from contextlib import suppress

import torch
from torch import Tensor

from kvport_exporter.errors import LooksAhead
from kvport_exporter.ir.distance import depends_on_distance_alone
from kvport_exporter.ir.evaluate import TOLERANCE, measure, noise
from kvport_exporter.ir.graph import region, signature, walk_outside_bodies
from kvport_exporter.ir.layers import Linear
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Matmul, Reduce
from kvport_exporter.ir.sizes import BATCH, LENGTH, TOTAL, axes_with, product, resolve, resolve_shape
from kvport_exporter.ir.stateful import Remember

_EARLY = 24
_ELEMENTS = 1 << 22
_MIN_ROWS = 16


def require_causal_throughout(logits: Node, positions: Node, context: int) -> None:
    """For a cached graph: each sum over keys that leaves out the later ones at first must always do so."""
    over_keys: set[Node] = set()
    seen: set[Hashable] = set()
    for node in walk_outside_bodies(logits):
        if _follows_scores(node, over_keys):
            over_keys.add(node)
        if (terms := _terms(node)) is None:
            continue
        steps, stops = region(terms, over_keys.__contains__)
        sources = [stop for stop in stops if stop.dependent]
        if (key := signature(steps, sources)) in seen or not steps:
            continue
        seen.add(key)
        is_regular = all(depends_on_distance_alone(stop, positions) for stop in stops if not stop.dependent)
        with suppress(RuntimeError, IndexError):  # Its steps may not take noise.
            if _opens_later(_Terms(steps, sources, positions), context, is_regular):
                raise LooksAhead(f"{node.place} attends to later tokens in a long text")


def _is_pair(node: Node) -> bool:
    return LENGTH in node.shape and TOTAL in node.shape


def _follows_scores(node: Node, known: set[Node]) -> bool:
    if not node.dependent or isinstance(node, Remember):
        return False
    if isinstance(node, Matmul | Linear):
        return _is_pair(node) and any(map(_is_pair, node.operands))
    return bool(axes_with(node.shape, TOTAL) or known.intersection(node.operands))


def _terms(node: Node) -> Node | None:
    """What the node sums over the keys: attention's weights, or their products with the values."""
    is_sum = isinstance(node, Matmul) or (isinstance(node, Reduce) and node.kind == "sum")
    pairs = [x for x in node.operands if x.dependent and _is_pair(x)]
    return pairs[0] if is_sum and pairs and TOTAL not in node.shape else None


class _Terms:
    def __init__(self, steps: list[Node], sources: list[Node], positions: Node) -> None:
        self._output, self._sources, self._positions = steps[-1], sources, positions
        self._sizes = {product(step.shape) for step in steps}

    def rows_at_once(self, keys: int) -> int:
        largest = max(resolve(size, {BATCH: 1, LENGTH: 1, TOTAL: keys}) for size in self._sizes)
        return max(_ELEMENTS // int(largest), 1)

    def has_later_keys(self, rows: Tensor, keys: int) -> bool:
        """Marks on tokens, such as a document's number, are all alike, which hides the fewest keys."""
        sizes = {BATCH: 1, LENGTH: len(rows), TOTAL: keys}
        given = {self._positions: rows[None]}
        for seed, source in enumerate(self._sources):
            shape = resolve_shape(source.shape, sizes)
            is_float = source.dtype.is_floating_point
            given[source] = noise(*shape, seed=seed) if is_float else torch.ones(shape, dtype=source.dtype)
        axes = [self._output.shape.index(size) for size in (LENGTH, TOTAL)]
        terms = measure(self._output, sizes, given).abs().nan_to_num(0).movedim(axes, [-2, -1])
        later = torch.arange(keys) > rows[:, None]
        return bool((terms * later > TOLERANCE * terms.amax(-1, keepdim=True)).any())


def _opens_later(terms: _Terms, context: int, is_regular: bool) -> bool:
    """Where tables are the same along each diagonal, the first row has every distance. Otherwise a spread of rows."""
    early = min(_EARLY, context)
    if terms.has_later_keys(torch.arange(early), early):
        return False
    at_once = terms.rows_at_once(context)
    count = 1 if is_regular else min(max(at_once, _MIN_ROWS), context)
    rows = torch.linspace(0, context - 2, count).round().long()
    return any(terms.has_later_keys(some, context) for some in rows.split(at_once))
