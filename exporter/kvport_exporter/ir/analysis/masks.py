"""Proves that attention never reads a later key, which a KV cache does not hold yet.

The ranges of the scores are worked out for "the key comes after the query", at every such pair of the context at once:

    key <= query            0                   a table: computed at every distance
    ... & (ids != pad)      0                   a mask made of ids can only hide more
    where(..., s, -inf)     -inf
    softmax(...)            0
    ... @ values            no later key counts

It works on a cached graph, whose tensors [..., length, total length] have the queries and the keys on separate axes.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import cache, reduce
from math import inf

import torch

from kvport_exporter.errors import LooksAhead
from kvport_exporter.ir import ops
from kvport_exporter.ir.analysis.axes import sizes_worked_along
from kvport_exporter.ir.analysis.distance import depends_on_distance_alone
from kvport_exporter.ir.analysis.ranges import ALWAYS, NEVER, Range, Ranges, between, either, of_values
from kvport_exporter.ir.analysis.score_bounds import largest_score
from kvport_exporter.ir.evaluate import evaluate
from kvport_exporter.ir.graph import users, walk, walk_outside_bodies
from kvport_exporter.ir.layers import Linear
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Binary, Concat, Elementwise, Layout, Matmul, Softmax, Where, kind_of, scalar_value
from kvport_exporter.ir.sizes import BATCH, LENGTH, TOTAL, axes_with, has, product, resolve
from kvport_exporter.ir.stateful import AppendToCache

_UNDERFLOW = 110
"""In float32 a score this far below another gets a weight of exactly 0."""
_BLOCK, _MAX_ELEMENTS = 1 << 22, 1 << 30


def require_later_keys_hidden(logits: Node, positions: Node, context: int) -> None:
    """Raise LooksAhead unless no later key can change the result of any operator that works along the keys."""
    computed = [node for node in walk_outside_bodies(logits) if node.data_dependent and _works_along_keys(node)]
    proofs = [_Proof(logits, positions, context, in_blocks) for in_blocks in (False, True)]
    for node in computed if context > 1 else ():
        if not any(proof.ignores_later_keys(node) for proof in proofs):
            raise LooksAhead(f"it is not causal: {node.location} may read later tokens{proofs[-1].reason(node)}")


def masks_outweigh_scores(logits: Node, positions: Node, context: int) -> bool:
    """Return whether the weights prove that no score can overcome a finite mask, such as -1e4."""
    own = _OnPairs(positions, context, in_blocks=True, own=None, largest=cache(largest_score))
    later = _OnPairs(positions, context, in_blocks=True, own=own)
    for node in (node for node in walk_outside_bodies(logits) if node.data_dependent):
        if isinstance(node, Softmax) and _works_along_keys(node):
            if not later(node.x).high + _UNDERFLOW <= own(node.x).low:
                return False
        elif _works_along_keys(node) or isinstance(node, ops.Unary):
            pairs = [x for x in node.operands if _is_pair(x) and x.dtype.is_floating_point]
            if any(later(x).masked != NEVER for x in pairs):
                return False  # The mask is put to another use, as in a sigmoid.
    return True


def sees_own_key(scores: Node, positions: Node, context: int) -> bool:
    """Return whether it is proven that no query's score for its own key is masked, so that each sees some key."""
    sides = (_OnPairs(positions, context, in_blocks, own=None) for in_blocks in (False, True))
    return any(own(scores).masked == NEVER for own in sides)


def cancels_in_softmax(term: Node, first_users: Iterable[Node], used_by: Mapping[Node, list[Node]]) -> bool:
    """Return whether a term that is the same for all keys is only added to scores, of which a softmax is taken."""
    pending, seen = [(term, user) for user in first_users], set()
    while pending:
        x, node = pending.pop()
        if isinstance(node, Softmax) and x.shape[node.axis] in (LENGTH, TOTAL):
            continue
        others = [source for source in node.inputs if source is not x]
        if isinstance(node, Where):
            keeps = node.condition is not x and bool(Ranges()(others[-1]).masked == ALWAYS)
        elif kind_of(node) in ("mul", "div"):
            keeps = (
                len(others) == 1
                and scalar_value(others[0]) is not None
                and (node.inputs[0] is x or kind_of(node) == "mul")
            )
        else:
            keeps = (
                isinstance(node, Layout)
                or kind_of(node) in ("add", "sub")
                or (isinstance(node, ops.Cast) and node.dtype.is_floating_point)
            )
        if not keeps or not used_by[node]:
            return False
        pending += [] if node in seen else [(node, user) for user in used_by[node]]
        seen.add(node)
    return True


def _is_pair(node: Node) -> bool:
    """Return whether the node has an axis for the queries and one for the keys."""
    return LENGTH in node.shape and bool(axes_with(node.shape, TOTAL))


def _works_along_keys(node: Node) -> bool:
    return any(map(_is_pair, node.operands)) and any(has(size, TOTAL) for size in sizes_worked_along(node))


class _Proof:
    """Checks the operators along the keys. With `in_blocks`, it may compute whole tables, a block of rows at a time."""

    def __init__(self, logits: Node, positions: Node, context: int, in_blocks: bool) -> None:
        self._logits = logits
        self._own = _OnPairs(positions, context, in_blocks, own=None)
        self._later = _OnPairs(positions, context, in_blocks, own=self._own)

    def ignores_later_keys(self, node: Node) -> bool:
        """Return whether it is proven that later keys do not change the node's result."""
        later, x = self._later, next(filter(_is_pair, node.operands))
        match node:
            case Matmul() | ops.Reduce(kind="sum"):
                return bool(later(x).equals(0))
            case ops.Reduce(kind="prod"):
                return bool(later(x).equals(1))
            case Softmax():
                return later.is_hidden(x)
            case ops.Reduce(kind="amax") if later.is_hidden(x) or later(x).high <= self._own(x).low:
                return True
            case ops.Reduce(kind="amin") if later(x).low >= self._own(x).high:
                return True
            case ops.Reduce():  # As the maximum that is subtracted before a softmax.
                used_by = users(self._logits)
                return cancels_in_softmax(node, used_by[node], used_by)
            case ops.TopIndices():
                return node.largest and isinstance(node.count, int) and later.is_hidden(x) and self._only_picks(node)
            case ops.Gather():
                return isinstance(node.indices, ops.TopIndices) and node.indices.x is node.x
            case Concat():  # With sinks, which no key follows.
                return _is_pair(node.parts[0]) and all(isinstance(x.shape[node.axis], int) for x in node.parts[1:])
            case ops.Narrow():
                return (node.start, node.stop, node.step) == (0, TOTAL, 1)
        return isinstance(node, ops.Cumsum)

    def reason(self, node: Node) -> str:
        """Return the end of the refusal's sentence, if there is a likely cause to name."""
        if isinstance(node, Softmax) and self._later(node.x).masked == ALWAYS:
            return " where its mask hides all of a query's keys, as after leading padding. A mask of -inf would not"
        return ""

    def _only_picks(self, indices: ops.TopIndices) -> bool:
        """Whether only the largest scores are used. Where those are hidden ones, their indices are of later keys."""
        return all(isinstance(user, ops.Gather) and user.x is indices.x for user in users(self._logits)[indices])


class _OnPairs(Ranges):
    """Gives ranges over the pairs whose key is after the query. Without `own`, over those on the diagonal."""

    def __init__(
        self,
        positions: Node,
        context: int,
        in_blocks: bool,
        own: "_OnPairs | None",
        largest: Callable[[Matmul], float] = lambda _: inf,
    ) -> None:
        """`largest` bounds a product of queries and keys. If there is an `own`, its bounds are used."""
        super().__init__()
        self._largest: Callable[[Matmul], float] = own._largest if own else largest
        self._positions, self._context, self._own = positions, context, own
        self._budget = _MAX_ELEMENTS if in_blocks else 0
        self._anywhere: Ranges = own._anywhere if own else Ranges()

    def is_hidden(self, scores: Node) -> bool:
        """Return whether a softmax gives later keys no weight.

        A finite mask hides a key only beside one that is visible, so the query must then always see its own.
        """
        later = self(scores)
        return bool(
            self._own and (later.high == -inf or (later.masked == ALWAYS and self._own(scores).masked == NEVER))
        )

    def sources(self, node: Node) -> tuple[Node, ...]:
        if not _is_pair(node) or (not node.data_dependent and depends_on_distance_alone(node, self._positions)):
            return ()
        if isinstance(node, Matmul):
            return node.inputs
        return (node.x,) if isinstance(node, Softmax | Linear) else super().sources(node)

    def derive(self, node: Node, inputs: list[Range]) -> Range:
        if not _is_pair(node):
            return self._anywhere(node)
        if not node.data_dependent and depends_on_distance_alone(node, self._positions):
            return self._computed(node, torch.tensor([0]))
        found = self._by_operator(node, inputs)
        if node.data_dependent or found.is_known or (cost := self._row_size(node) * self._context) > self._budget:
            return found
        self._budget -= cost
        blocks = torch.arange(self._context - bool(self._own)).split(max(_BLOCK // self._row_size(node), 1))
        return reduce(either, (self._computed(node, rows) for rows in blocks))

    def _by_operator(self, node: Node, inputs: list[Range]) -> Range:
        if _works_along_keys(node):
            if isinstance(node, Softmax) and self.is_hidden(node.x):
                return between(0, 0)
            return inputs[0] if isinstance(node, Concat | ops.Narrow) else self._anywhere(node)
        if isinstance(node, Matmul | Linear):  # Across heads or channels.
            has_zeros = any(x.equals(0) for x in inputs) and not (isinstance(node, Linear) and node.bias)
            size = 0 if has_zeros else self._largest(node) if isinstance(node, Matmul) else inf
            return between(-size, size)
        if (
            not self._own
            and isinstance(node, Binary)
            and node.kind == "eq"
            and _compares_a_token_with_itself(node, self._positions)
        ):
            return between(1, 1)
        return super().derive(node, inputs)

    def _row_size(self, table: Node) -> int:
        computed = [node for node in walk(table) if node is table or (_is_pair(node) and isinstance(node, Elementwise))]
        return max(resolve(product(node.shape), {BATCH: 1, LENGTH: 1, TOTAL: self._context}) for node in computed)

    def _computed(self, table: Node, rows: torch.Tensor) -> Range:
        sizes = {BATCH: 1, LENGTH: len(rows), TOTAL: self._context}
        axes = table.shape.index(LENGTH), axes_with(table.shape, TOTAL)[0]
        values = evaluate(table, sizes, {self._positions: rows[None]}).movedim(axes, (-2, -1))
        distance = torch.arange(values.shape[-1]) - rows[:, None]
        return of_values(values[..., distance > 0 if self._own else distance == 0])


def _compares_a_token_with_itself(node: Binary, positions: Node) -> bool:
    """Whether both sides are one number for each token, such as its document's or its block's, as queries and keys."""

    def source(x: Node) -> Node:
        while isinstance(x, Layout | AppendToCache):
            x = x.x
        is_cut = (isinstance(x, ops.Take) and x.indices is positions) or (
            isinstance(x, ops.Narrow) and (x.start, x.stop) == (0, TOTAL)
        )
        return x.inputs[0] if is_cut and isinstance(x.inputs[0], ops.Constant) else x

    numbers = source(node.a)
    is_single = (
        numbers.shape[1:] == (1,)
        if isinstance(numbers, ops.Constant)
        else product(numbers.shape) in (LENGTH, BATCH * LENGTH)
    )
    return numbers is source(node.b) and is_single
