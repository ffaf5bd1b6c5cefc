"""Cuts tables to the positions in use. A table depends on positions and not on the ids: a mask, or RoPE's angles.

cos [T, d] = (arange(T)[:, None] * rates).cos()       becomes    Take(stored [context, d], position_ids)
mask [T, T] = arange(T) <= arange(T)[:, None]                    stored[:total] <= Take(stored, position_ids)
"""

from collections.abc import Callable

import torch
from torch import Tensor

from kvport_exporter.errors import Unsupported
from kvport_exporter.ir import build
from kvport_exporter.ir.analysis.length import LengthInvariance
from kvport_exporter.ir.evaluate import evaluate
from kvport_exporter.ir.graph import substitute, walk_outside_bodies
from kvport_exporter.ir.layers import Linear
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Arange, Constant, Elementwise, Expand, Narrow, Permute, Reshape, Take
from kvport_exporter.ir.simplify import simplify
from kvport_exporter.ir.sizes import (
    BATCH,
    LENGTH,
    TOTAL,
    Shape,
    Size,
    axes_with,
    has,
    quotient,
    resized,
    resolve,
    resolve_shape,
)


def with_key_axis(shape: Shape, key: int | None) -> Shape:
    """Return the shape with the total length on its key axis, if it has one."""
    return shape if key is None else resized(shape, key, resolve(shape[key], {LENGTH: TOTAL}))


class Tables:
    """Cuts the tables of one graph. Each sequence has its own positions, so a cut table gets a batch axis in front."""

    def __init__(self, positions: Node, context: int) -> None:
        self._positions = positions
        self._context = context
        self._full = {BATCH: 1, LENGTH: context}
        self._cuts: dict[tuple[Node, int | None], Node] = {}

    def whole(self, node: Node) -> Node:
        """Return the table's value at the full context, as a constant."""
        return Constant(self._at_full_context(node))

    def _at_full_context(self, node: Node) -> Tensor:
        try:
            return evaluate(node, self._full)
        except (RuntimeError, IndexError) as error:  # The graph is of a path that the code leaves before then.
            raise Unsupported(f"{node.origin} does not reach to {self._context:,} positions: {error}") from error

    def placed(self, node: Node, key: int | None, user: Shape) -> Node:
        """Return the cut table, ready to broadcast to the shape `user`, with the batch where that has it."""
        cut = self.cut(node, key)
        rank = max(len(user), node.rank)
        shape = (1,) * (rank - node.rank) + cut.shape[1:]
        batch = axes_with((1,) * (rank - len(user)) + user, BATCH)
        if not batch:
            return build.reshape(cut, shape)
        axis = batch[0]
        others = quotient(user[axis - rank], BATCH)
        if cut.shape[0] == 1 and shape[axis] == 1:
            return build.reshape(cut, shape)
        beside = build.move(build.reshape(cut, (cut.shape[0], *shape)), 0, axis)
        return build.reshape(
            build.expand(beside, resized(shape, axis, BATCH, others)), resized(shape, axis, BATCH * others)
        )

    def cut(self, node: Node, key: int | None) -> Node:
        """Return the cut table as [batch or 1, ...], with size 1 along any length axis on which nothing changes."""
        if (node, key) not in self._cuts:
            axes = axes_with(node.shape, LENGTH)
            if any(node.shape[axis] != LENGTH for axis in axes) or (len(axes) == 2 and key is None):
                raise Unsupported(
                    f"{node.origin} makes a tensor of shape {list(node.shape)} that is no table of positions"
                )
            if len(axes) == 2:
                assert key is not None
                cut = self._through_operator(node, key) or self._stored_pairs(node, key)
            else:
                cut = self._stored(self._at_full_context(node), axes[0] if axes else None, key is not None)
            self._cuts[node, key] = cut
        return self._cuts[node, key]

    def _stored(self, table: Tensor, axis: int | None, is_key: bool) -> Node:
        if axis is not None and torch.equal(table, table.narrow(axis, 0, 1).expand_as(table)):
            table, axis = table.narrow(axis, 0, 1), None
        if axis is None:
            return Constant(table[None])
        rows = table.movedim(axis, 0)
        flat = Constant(rows.reshape(len(rows), -1))  # One shape, so that equal tables are stored once.
        cut = build.with_rank(build.narrow(flat, 0, 0, TOTAL), 3) if is_key else Take(flat, 0, self._positions)
        return build.move(build.reshape(cut, (*cut.shape[:2], *rows.shape[1:])), 1, axis + 1)

    def _through_operator(self, node: Node, key: int) -> Node | None:
        """Cut the operands and not the result, so that the file never builds a length × length tensor."""
        if isinstance(node, Elementwise):
            return node.with_inputs(lambda source: self._operand(source, node, key))
        if isinstance(node, Expand):
            cut = self._operand(node.x, node, key)
            return build.expand(cut, self._shape_like(node, cut, cut.shape[1:]))
        if isinstance(node, Take) and isinstance(node.x, Constant) and node.axis == 0:
            return Take(node.x, 0, self.cut(node.indices, key))
        if not isinstance(node, Permute | Reshape | Linear | Narrow):
            return None
        x = node.x
        before, after = axes_with(x.shape, LENGTH), axes_with(node.shape, LENGTH)
        if len(before) != 2 or any(x.shape[axis] != LENGTH for axis in before):
            return None
        if isinstance(node, Permute):
            return build.permute(self.cut(x, node.order[key]), [0, *(axis + 1 for axis in node.order)])
        cut = self.cut(x, before[after.index(key)])
        if isinstance(node, Reshape):
            sizes = dict(zip(after, (cut.shape[axis + 1] for axis in before), strict=True))
            return build.reshape(cut, self._shape_like(node, cut, sizes))
        if isinstance(node, Linear):
            return None if node.rank - 1 in after else node.replace(x=cut)
        return None if has(x.shape[node.axis], BATCH) or node.axis in after else node.replace(x=cut, axis=node.axis + 1)

    def _operand(self, source: Node, user: Node, key: int) -> Node:
        own = key - user.rank + source.rank
        cut = self.cut(source, own if own >= 0 and has(source.shape[own], LENGTH) else None)
        return build.reshape(cut, (cut.shape[0], *(1,) * (user.rank - source.rank), *cut.shape[1:]))

    def _shape_like(self, node: Node, cut: Node, lengths: Shape | dict[int, Size]) -> Shape:
        alone = resolve_shape(node.shape, {BATCH: 1})
        return cut.shape[0], *(lengths[axis] if has(size, LENGTH) else size for axis, size in enumerate(alone))

    def _stored_pairs(self, node: Node, key: int) -> Node:
        """Store a table of pairs: by distance if it depends on nothing else, as most masks do, or else whole."""
        query = next(axis for axis in axes_with(node.shape, LENGTH) if axis != key)
        table = self._at_full_context(node).movedim((query, key), (0, 1))
        cut: Node
        if torch.equal(table[1:, 1:], table[:-1, :-1]):
            by_distance = Constant(torch.cat([table[0].flip(0), table[1:, 0]]))
            queries = build.reshape(build.add(self._positions, self._context - 1), (*self._positions.shape, 1))
            cut = Take(by_distance, 0, build.sub(queries, Arange(TOTAL)))
        else:
            cut = build.narrow(Take(Constant(table), 0, self._positions), 2, 0, TOTAL)
        order = [0, *range(3, cut.rank)]
        for axis, source in sorted([(query, 1), (key, 2)]):
            order.insert(axis + 1, source)
        return build.permute(cut, order)


def store_tables(logits: Node, context: int, can_lower: Callable[[Node], bool]) -> Node:
    """In a graph with no cache, replace each table that ONNX cannot compute by a slice of a stored one."""
    stuck: set[Node] = set()
    tables = {}
    for node in walk_outside_bodies(logits):
        if node.data_dependent:
            tables.update({source: _table(source, context) for source in stuck.intersection(node.operands)})
        elif stuck.intersection(node.operands) or not can_lower(node):
            stuck.add(node)
    return simplify(substitute(logits, tables))


def _table(node: Node, context: int) -> Node:
    if not LengthInvariance(context)(node):
        raise Unsupported(f"{node.location} has no ONNX equivalent, and is not shown to be the same at every length")
    table: Node = Constant(evaluate(node, {BATCH: 1, LENGTH: context}))
    for axis in axes_with(node.shape, LENGTH):
        size = node.shape[axis]
        table = build.narrow(table, axis, 0, quotient(size, BATCH) if has(size, BATCH) else size)
    for axis in axes_with(node.shape, BATCH):
        one = build.reshape(table, resized(table.shape, axis, 1, table.shape[axis]))
        each = build.expand(one, resized(one.shape, axis, BATCH))
        table = build.reshape(each, resized(table.shape, axis, node.shape[axis]))
    return table
