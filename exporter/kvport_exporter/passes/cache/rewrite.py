"""The rewrite itself: compute the new positions only, and give keys and values their past."""

import torch

from kvport_exporter.errors import Unsupported
from kvport_exporter.ir import build, ops
from kvport_exporter.ir.node import Node, leaves, map_leaves, walk
from kvport_exporter.ir.simplify import simplify
from kvport_exporter.ir.sizes import BATCH, LENGTH, TOTAL, axes_with, has, resolve
from kvport_exporter.passes.cache.roles import Roles, find_roles
from kvport_exporter.passes.cache.tables import Tables, with_key_axis


def add_cache(logits: Node, context: int) -> tuple[Node, Node]:
    """The cached graph, and its input of positions.

    The probe has shown that logits do not depend on the length. So what holds at the full context holds at any.
    """
    roles = find_roles(logits)
    positions = Node(ops.positions, (), logits.shape[:2], torch.int64)
    rewriter = _Rewriter(roles, Tables(positions, context))
    for node in walk(logits):
        rewriter.visit(node)
    return simplify(rewriter.cached[logits]), positions


class _Rewriter:
    def __init__(self, roles: Roles, tables: Tables) -> None:
        self.cached: dict[Node, Node] = {}
        self._roles = roles
        self._tables = tables
        self._by_length: set[Node] = set()

    def visit(self, node: Node) -> None:
        if node.dependent:
            self.cached[node] = self._rebuilt(node)
        elif self._by_length.intersection(node.inputs) or any(has(leaf, LENGTH) for leaf in leaves(node.args)):
            self._by_length.add(node)

    def _rebuilt(self, node: Node) -> Node:
        keys = self._roles.key_inputs.get(node, {})
        shape = with_key_axis(node.shape, self._roles.key_axis.get(node))
        inputs = iter([self._input(node, place, keys.get(place)) for place in range(len(node.inputs))])
        args = map_leaves(node.args, lambda leaf: next(inputs) if isinstance(leaf, Node) else leaf)
        if node.op in (ops.narrow, ops.top_indices) and node.args[1] == keys.get(0):
            args = map_leaves(args, lambda leaf: resolve(leaf, {LENGTH: TOTAL}))
        if node.op in ops.ELEMENTWISE:  # A table that is the same everywhere no longer has its length axes.
            return build.expand(
                node.but(args=args, shape=build.broadcast(*(arg.shape for arg in args if isinstance(arg, Node)))), shape
            )
        return node.but(args=args, shape=shape)

    def _input(self, user: Node, place: int, key: int | None) -> Node:
        source = user.inputs[place]
        if not source.dependent:
            return self._table(user, source, key) if source in self._by_length else source
        x = self.cached[source]
        if key is None or source in self._roles.key_axis:
            return x
        if x.shape[key] != LENGTH:
            raise Unsupported(f"{user.origin} reads keys that are not one for each position")
        role = "value" if user.op is ops.matmul and user not in self._roles.key_axis else "key"
        return Node(ops.remember, (x, key, role), with_key_axis(x.shape, key), x.dtype, user.origin)

    def _table(self, user: Node, source: Node, key: int | None) -> Node:
        axes = axes_with(source.shape, LENGTH)
        if not axes and not axes_with(source.shape, BATCH):
            return self._tables.whole(source)
        if _addresses_tokens(user, source) or any(has(source.shape[axis], BATCH) for axis in axes):
            return source  # Not positions, but numbers for the tokens of this pass, or a buffer for them.
        placed = self._tables.placed(source, key, user.shape if user.op in _BROADCASTING else _widened(source, user))
        if user.op in ops.ELEMENTWISE:
            return placed
        shape = with_key_axis(source.shape, key)
        return build.expand(placed, build.broadcast(placed.shape, shape))


_BROADCASTING = ops.ELEMENTWISE | {ops.matmul}


def _widened(source: Node, user: Node) -> tuple:
    """Only a table that already has an axis for the rows can take a position for each of them."""
    if axes_with(user.shape, BATCH) and not axes_with(source.shape, BATCH):
        raise Unsupported(f"{user.origin} uses a table of positions that has no place for the rows")
    return source.shape


def _addresses_tokens(user: Node, source: Node) -> bool:
    indexing = {ops.lookup: 1, ops.put: 1, ops.take: 2, ops.gather: 2, ops.scatter: 2}
    return user.op in indexing and user.args[indexing[user.op]] is source
