"""Giving every remembered tensor the layout of the file's state."""

import torch

from kvport_exporter.ir import build, ops
from kvport_exporter.ir.build import TokenLayout
from kvport_exporter.ir.node import Node, rewrite
from kvport_exporter.ir.simplify import simplify
from kvport_exporter.ir.sizes import LENGTH, TOTAL, Size, product


def as_states(logits: Node, rows: Size) -> Node:
    """Each `remember` then takes float32 [rows, heads, length, width]."""

    def rule(node: Node) -> Node | None:
        if node.op is not ops.remember:
            return None
        x, _, role = node.args
        layout = TokenLayout(x.shape, rows)
        *others, width = [size for size in layout.channels if size != 1] or [1]
        heads = product(tuple(others))
        new = build.permute(
            build.reshape(layout.to_rows(build.cast(x, torch.float32)), (rows, LENGTH, heads, width)), _SWAP
        )
        every = Node(ops.remember, (new, 2, role), (rows, heads, TOTAL, width), torch.float32, node.origin)
        return build.cast(layout.from_rows(build.permute(every, _SWAP)), x.dtype)

    return simplify(rewrite(logits, rule))


_SWAP = (0, 2, 1, 3)
