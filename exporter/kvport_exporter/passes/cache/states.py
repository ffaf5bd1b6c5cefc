"""Giving every remembered tensor the layout of the file's state."""

import torch

from kvport_exporter.ir import build
from kvport_exporter.ir.graph import rewrite
from kvport_exporter.ir.layout import TokenLayout
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.simplify import simplify
from kvport_exporter.ir.sizes import LENGTH, SPAN, Size, product
from kvport_exporter.ir.stateful import Remember

_SWAP = (0, 2, 1, 3)


def as_states(logits: Node, batch: Size) -> Node:
    """Each `Remember` then takes [batch, heads, length, width]."""

    def rule(node: Node) -> Node | None:
        if not isinstance(node, Remember):
            return node.with_sizes({SPAN: LENGTH})
        layout = TokenLayout(node.x.shape, batch)
        *others, width = [size for size in layout.channels if size != 1] or [1]
        dtype = torch.int64 if node.role == "input" and not node.dtype.is_floating_point else torch.float32
        dtype = torch.float64 if node.dtype == torch.float64 else dtype
        heads = build.reshape(
            layout.to_tokens(build.cast(node.x, dtype)), (batch, LENGTH, product(tuple(others)), width)
        )
        every = node.replace(x=build.permute(heads, _SWAP), axis=2)
        return build.cast(layout.from_tokens(build.permute(every, _SWAP)), node.dtype)

    return simplify(rewrite(logits, rule))
