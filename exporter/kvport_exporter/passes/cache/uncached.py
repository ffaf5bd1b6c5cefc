"""Position tensors for a graph that has no cache."""

from collections.abc import Callable

from kvport_exporter.errors import Unsupported
from kvport_exporter.ir import build
from kvport_exporter.ir.dependence.length import Steadiness
from kvport_exporter.ir.evaluate import evaluate
from kvport_exporter.ir.graph import substitute, walk_outside_bodies
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Constant
from kvport_exporter.ir.simplify import simplify
from kvport_exporter.ir.sizes import BATCH, LENGTH, axes_with, has, quotient, resized


def with_tables(logits: Node, context: int, can_lower: Callable[[Node], bool]) -> Node:
    """They are computed as the original does. One that ONNX cannot compute becomes the start of a stored table."""
    stuck: set[Node] = set()
    tables = {}
    for node in walk_outside_bodies(logits):
        if node.dependent:
            tables.update({source: _table(source, context) for source in stuck.intersection(node.operands)})
        elif stuck.intersection(node.operands) or not can_lower(node):
            stuck.add(node)
    return simplify(substitute(logits, tables))


def _table(node: Node, context: int) -> Node:
    if not Steadiness(context)(node):
        raise Unsupported(f"{node.place} has no ONNX equivalent, and is not shown to be the same at every length")
    table: Node = Constant(evaluate(node, {BATCH: 1, LENGTH: context}))
    for axis in axes_with(node.shape, LENGTH):
        size = node.shape[axis]
        table = build.narrow(table, axis, 0, quotient(size, BATCH) if has(size, BATCH) else size)
    for axis in axes_with(node.shape, BATCH):
        one = build.reshape(table, resized(table.shape, axis, 1, table.shape[axis]))
        each = build.expand(one, resized(one.shape, axis, BATCH))
        table = build.reshape(each, resized(table.shape, axis, node.shape[axis]))
    return table
