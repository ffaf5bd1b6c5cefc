"""Computing logits for the last positions only."""

from kvport_exporter.graph import ops
from kvport_exporter.graph.node import Node, region
from kvport_exporter.graph.sizes import KEPT


def keep_last_positions(logits: Node) -> Node:
    """Cut before the last linear layer where all that follows it works on each position alone, or else at the end."""
    steps, stops = region(logits, _finishes_logits)
    layers = [stop for stop in stops if not stop.is_constant]
    if len(layers) != 1 or layers[0].op is not ops.linear or layers[0].shape[:-1] != logits.shape[:-1]:
        return _cut(logits)
    rebuilt = {layers[0].args[0]: _cut(layers[0].args[0])}
    for node in [*layers, *steps]:
        shape = (node.shape[0], KEPT, node.shape[2])
        rebuilt[node] = node.with_inputs(lambda source: rebuilt.get(source, source)).but(shape=shape)
    return rebuilt[logits]


def _finishes_logits(node: Node) -> bool:
    if (
        node.rank != 3
        or not node.dependent
        or any(source.is_constant and any(size != 1 for size in source.shape[:-1]) for source in node.inputs)
    ):
        return False
    return node.op in ops.ELEMENTWISE or (node.op in (ops.narrow, ops.reduce, ops.softmax) and node.args[1] == 2)


def _cut(x: Node) -> Node:
    return Node(ops.keep_last, (x, KEPT), (x.shape[0], KEPT, *x.shape[2:]), x.dtype)
