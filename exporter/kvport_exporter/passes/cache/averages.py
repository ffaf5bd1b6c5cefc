"""A product with a table whose rows sum to 1: the mean of the positions so far, or one that fades."""

import torch

from kvport_exporter.ir import build
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Constant
from kvport_exporter.ir.stateful import LinearAttention, RunningSum
from kvport_exporter.passes.cache.region import Region, close


def as_average(region: Region, length: int) -> Node | None:
    """A running sum of the inputs over the same sum of ones, with a decay for each channel."""
    width = region.layout.width
    if [(x.shape[2], x.dtype) for x in region.arguments] != [(width, torch.float32)] or length < 2:
        return None
    (x,) = region.arguments
    second = region.run([torch.zeros(length, width).double().index_fill_(0, torch.tensor(0), 1)])[1]
    decay, ones = (second / (1 - second)).log(), build.full(x.shape, 1)
    if not decay.isfinite().all():
        return None

    def total(values: Node) -> Node:
        if decay.abs().max() < 1e-12:
            return RunningSum(values)
        return LinearAttention(
            ones, ones, values, build.expand(Constant(decay.float()), x.shape), None, width, width, 1.0
        )

    found = build.div(total(x), total(build.add(build.mul(x, 0), 1)))  # Only what depends on the ids is given a state.
    return found if all(close(region.run(one, found), region.run(one)) for one in region.samples(length)) else None
