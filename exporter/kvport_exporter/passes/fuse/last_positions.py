"""Computes logits for the last positions only, since a prefill seldom needs the others."""

from functools import cache, partial

from kvport_exporter.ir import build
from kvport_exporter.ir.graph import substitute, users, walk
from kvport_exporter.ir.layers import Experts, KeepLast, Linear, Norm
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Constant, Elementwise, Narrow, Reduce, Reshape, Softmax
from kvport_exporter.ir.sizes import product
from kvport_exporter.ir.stateful import CausalConv


def keep_last_positions(logits: Node) -> Node:
    """Insert `KeepLast` as early as possible, just after the last place where all positions meet.

    A convolution needs only its reach before the wanted positions, for their outputs and for its next state.
    """
    used_by = users(logits)
    tail: dict[Node, int] = {}  # For each, how many positions before the wanted ones its inputs must hold.
    for node in reversed(walk(logits)):
        if _works_on_each_position(node, logits) and all(user in tail for user in used_by[node]):
            reach = node.reach if isinstance(node, CausalConv) else 0
            tail[node] = max((tail[user] for user in used_by[node]), default=0) + reach
    kept: dict[Node, Node] = {}

    @cache
    def cut(earlier: int, x: Node) -> Node:
        if isinstance(x, Constant):
            return x
        return kept[x] if tail.get(x) == earlier else KeepLast(kept.get(x, x), earlier)

    for node, earlier in reversed(tail.items()):
        kept[node] = node.with_inputs(partial(cut, earlier))
    return cut(0, logits)


def keep_last_in_experts(logits: Node) -> Node:
    """Move `KeepLast` in front of a last `Experts` node. Unfused, the router's flattening had stopped it.

    Not before a convolution: a short pass has fewer earlier positions than its reach, so no size names their number.
    """
    used_by = users(logits)

    def cut(kept: KeepLast, experts: Experts) -> Node:
        def last(x: Node) -> Node:
            tokens = KeepLast(build.reshape(x, (*kept.x.shape[:2], x.shape[1])))
            return build.reshape(tokens, (product(kept.shape[:2]), x.shape[1]))

        fewer = experts.replace(x=last(experts.x), chosen=last(experts.chosen), shares=last(experts.shares))
        return build.reshape(fewer, kept.shape)

    replacements: dict[Node, Node] = {}
    for node in walk(logits):
        if isinstance(node, KeepLast) and not node.earlier:
            x = node.x
            while isinstance(x, Reshape) and len(used_by[x]) == 1:
                x = x.x
            if isinstance(x, Experts) and len(used_by[x]) == 1 and x.shape[0] == product(node.x.shape[:2]):
                replacements[node] = cut(node, x)
    return substitute(logits, replacements)


def _works_on_each_position(node: Node, logits: Node) -> bool:
    def is_tokens(x: Node) -> bool:
        return x.rank == 3 and x.shape[:2] == logits.shape[:2]

    if not is_tokens(node) or isinstance(node, Constant):
        return False
    if isinstance(node, Linear | Norm | CausalConv):
        return True
    on_channels = isinstance(node, Narrow | Reduce | Softmax) and node.axis == 2
    return (isinstance(node, Elementwise) or on_channels) and all(
        all(size == 1 for size in x.shape[:-1]) if isinstance(x, Constant) else is_tokens(x) for x in node.inputs
    )
