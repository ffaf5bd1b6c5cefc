"""A region that gives every position something of the first, as in `x * gate(x[:, :1])`. It keeps that one input."""

import torch

from kvport_exporter.ir import build
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Narrow, Positions, Where
from kvport_exporter.ir.sizes import SPAN
from kvport_exporter.ir.stateful import RunningSum
from kvport_exporter.passes.cache.mixing import works_along_tokens
from kvport_exporter.passes.cache.region import Region


def with_first_position(region: Region) -> Node | None:
    along = [node for node in region.nodes if works_along_tokens(node)]
    is_first = [isinstance(node, Narrow) and (node.start, node.stop) == (0, 1) for node in along]
    if region.tables or not (along and all(is_first)) or any(x.dtype == torch.bool for x in region.arguments):
        return None
    starts = build.binary("eq", build.reshape(Positions((region.batch, SPAN)), (region.batch, SPAN, 1)), 0)

    def after_the_first(x: Node) -> Node:
        new = build.reshape(x, (region.batch, SPAN, x.shape[2]))
        kept = RunningSum(Where(starts, new, build.number(0, x.dtype)))
        return build.concat([build.narrow(kept, 1, 0, 1), new], 1)

    return build.narrow(region.on(list(map(after_the_first, region.arguments))), 1, 1, SPAN + 1)
