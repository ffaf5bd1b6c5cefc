"""Computing logits for the last positions only."""

from kvport_exporter.ir.graph import users, walk
from kvport_exporter.ir.layers import KeepLast, Linear, Norm
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Constant, Elementwise, Narrow, Reduce, Softmax


def keep_last_positions(logits: Node) -> Node:
    """Cut as early as can be: before all that follows the last place where positions meet."""
    used_by = users(logits)
    tail: dict[Node, None] = {}
    for node in reversed(walk(logits)):
        if _works_on_each_position(node, logits) and all(user in tail for user in used_by[node]):
            tail[node] = None
    kept: dict[Node, Node] = {}

    def cut(x: Node) -> Node:
        if x not in kept and not isinstance(x, Constant):
            kept[x] = KeepLast(x)
        return kept.get(x, x)

    for node in reversed(tail):
        kept[node] = node.with_inputs(cut)
    return cut(logits)


def _works_on_each_position(node: Node, logits: Node) -> bool:
    def is_tokens(x: Node) -> bool:
        return x.rank == 3 and x.shape[:2] == logits.shape[:2]

    if not is_tokens(node) or isinstance(node, Constant):
        return False
    if isinstance(node, Linear | Norm):
        return True
    on_channels = isinstance(node, Narrow | Reduce | Softmax) and node.axis == 2
    return (isinstance(node, Elementwise) or on_channels) and all(
        all(size == 1 for size in x.shape[:-1]) if isinstance(x, Constant) else is_tokens(x) for x in node.inputs
    )
