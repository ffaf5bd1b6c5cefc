"""Computing logits for the last positions only."""

from kvport_exporter.ir import ops
from kvport_exporter.ir.node import Node, users, walk
from kvport_exporter.ir.sizes import KEPT


def keep_last_positions(logits: Node) -> Node:
    """Cut as early as can be: before all that follows the last place where positions meet."""
    used_by = users(logits)
    tail: dict[Node, None] = {}
    for node in reversed(walk(logits)):
        if _works_on_each_position(node, logits) and all(user in tail for user in used_by[node]):
            tail[node] = None
    kept: dict[Node, Node] = {}

    def cut(x: Node) -> Node:
        if x not in kept and not x.is_constant:
            kept[x] = Node(ops.keep_last, (x, KEPT), (x.shape[0], KEPT, *x.shape[2:]), x.dtype)
        return kept.get(x, x)

    for node in reversed(tail):
        kept[node] = node.with_inputs(cut).but(shape=(node.shape[0], KEPT, node.shape[2]))
    return cut(logits)


def _works_on_each_position(node: Node, logits: Node) -> bool:
    def is_rows(x: Node) -> bool:
        return x.rank == 3 and x.shape[:2] == logits.shape[:2]

    if not is_rows(node) or node.is_constant:
        return False
    if node.op in (ops.linear, ops.norm):
        return True
    on_channels = node.op in (ops.narrow, ops.reduce, ops.softmax) and node.args[1] == 2
    return (node.op in ops.ELEMENTWISE or on_channels) and all(
        all(size == 1 for size in x.shape[:-1]) if x.is_constant else is_rows(x) for x in node.inputs
    )
