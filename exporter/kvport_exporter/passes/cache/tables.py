"""Tensors that depend on positions and not on the ids: what they are at full context, cut to the positions in use."""

import torch
from torch import Tensor

from kvport_exporter.errors import Unsupported
from kvport_exporter.ir import build, ops
from kvport_exporter.ir.evaluate import evaluate
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.sizes import (
    BATCH,
    LENGTH,
    TOTAL,
    Shape,
    Size,
    axes_with,
    has,
    quotient,
    resolve,
    resolve_shape,
)


def with_key_axis(shape: Shape, key: int | None) -> Shape:
    return shape if key is None else build.resized(shape, key, resolve(shape[key], {LENGTH: TOTAL}))


class Tables:
    """Each row has its own positions, so a cut tensor is worked out for one row, behind an added axis for the rows."""

    def __init__(self, positions: Node, context: int) -> None:
        self._positions = positions
        self._context = context
        self._full = {BATCH: 1, LENGTH: context}
        self._cuts: dict[tuple[Node, int | None], Node] = {}

    def whole(self, node: Node) -> Node:
        return build.constant(evaluate(node, self._full))

    def placed(self, node: Node, key: int | None, user: Shape) -> Node:
        """The cut tensor, ready to broadcast to its user's shape, with the rows where the user has them."""
        cut = self._cut(node, key)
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
            build.expand(beside, build.resized(shape, axis, BATCH, others)), build.resized(shape, axis, BATCH * others)
        )

    def _cut(self, node: Node, key: int | None) -> Node:
        """Shaped [rows or 1, ...], with size 1 along any length axis on which nothing changes."""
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
                cut = self._stored(evaluate(node, self._full), axes[0] if axes else None, key is not None)
            self._cuts[node, key] = cut
        return self._cuts[node, key]

    def _stored(self, table: Tensor, axis: int | None, is_key: bool) -> Node:
        if axis is not None and torch.equal(table, table.narrow(axis, 0, 1).expand_as(table)):
            table, axis = table.narrow(axis, 0, 1), None
        if axis is None:
            return build.constant(table[None])
        rows = table.movedim(axis, 0)
        flat = build.constant(rows.reshape(len(rows), -1))  # One shape, so that equal tables are stored once.
        cut = build.with_rank(build.narrow(flat, 0, 0, TOTAL), 3) if is_key else build.take(flat, 0, self._positions)
        return build.move(build.reshape(cut, (*cut.shape[:2], *rows.shape[1:])), 1, axis + 1)

    def _through_operator(self, node: Node, key: int) -> Node | None:
        """Cut the operands and not the result, so that no step builds a length × length tensor."""
        if node.op is ops.opaque:
            return None
        x = node.inputs[0]
        if node.op in ops.ELEMENTWISE or node.op is ops.expand:
            cuts = {source: self._operand(source, node, key) for source in node.inputs}
            shape = build.broadcast(*(cut.shape for cut in cuts.values()))
            if node.op is not ops.expand:
                return node.with_inputs(cuts.__getitem__).but(shape=shape)
            return build.expand(cuts[x], self._shape_like(node, cuts[x], shape[1:]))
        if node.op is ops.take and x.is_constant and node.args[1] == 0:
            index = self._cut(node.args[2], key)
            return build.take(x, 0, index)
        before, after = axes_with(x.shape, LENGTH), axes_with(node.shape, LENGTH)
        if len(before) != 2 or any(x.shape[axis] != LENGTH for axis in before):
            return None
        if node.op is ops.permute:
            return build.permute(self._cut(x, node.args[1][key]), [0, *(axis + 1 for axis in node.args[1])])
        cut = self._cut(x, before[after.index(key)])
        sizes = dict(zip(after, (cut.shape[axis + 1] for axis in before), strict=True))
        shape = self._shape_like(node, cut, sizes)
        if node.op is ops.reshape:
            return build.reshape(cut, shape)
        if node.op is ops.linear and node.rank - 1 not in after:
            return node.but(args=(cut, *node.args[1:]), shape=shape)
        if node.op is ops.narrow and not has(x.shape[node.args[1]], BATCH) and node.args[1] not in after:
            return node.but(args=(cut, node.args[1] + 1, *node.args[2:]), shape=shape)
        return None

    def _operand(self, source: Node, user: Node, key: int) -> Node:
        own = key - user.rank + source.rank
        cut = self._cut(source, own if own >= 0 and has(source.shape[own], LENGTH) else None)
        return build.reshape(cut, (cut.shape[0], *(1,) * (user.rank - source.rank), *cut.shape[1:]))

    def _shape_like(self, node: Node, cut: Node, lengths: Shape | dict[int, Size]) -> Shape:
        one_row = resolve_shape(node.shape, {BATCH: 1})
        return cut.shape[0], *(lengths[axis] if has(size, LENGTH) else size for axis, size in enumerate(one_row))

    def _stored_pairs(self, node: Node, key: int) -> Node:
        """A table that depends only on the distance, as most masks do, is stored by distance."""
        query = next(axis for axis in axes_with(node.shape, LENGTH) if axis != key)
        table = evaluate(node, self._full).movedim((query, key), (0, 1))
        if torch.equal(table[1:, 1:], table[:-1, :-1]):
            by_distance = build.constant(torch.cat([table[0].flip(0), table[1:, 0]]))
            last = build.constant(torch.tensor(self._context - 1))
            queries = build.reshape(build.elementwise(torch.add, self._positions, last), (*self._positions.shape, 1))
            cut = build.take(by_distance, 0, build.elementwise(torch.sub, queries, build.arange(TOTAL)))
        else:
            cut = build.narrow(build.take(build.constant(table), 0, self._positions), 2, 0, TOTAL)
        order = [0, *range(3, cut.rank)]
        for axis, source in sorted([(query, 1), (key, 2)]):
            order.insert(axis + 1, source)
        return build.permute(cut, order)
