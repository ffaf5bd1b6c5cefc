"""Regions that need all their earlier inputs: a long convolution, and the last resort of running a region again."""

import torch

from kvport_exporter.ir import build
from kvport_exporter.ir.layers import Conv
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Arange, Constant, Gather, Positions, Scalar, Where
from kvport_exporter.ir.sizes import SPAN, TOTAL
from kvport_exporter.ir.stateful import Remember
from kvport_exporter.passes.cache.mixing import is_pair
from kvport_exporter.passes.cache.positions import first_position
from kvport_exporter.passes.cache.region import Region, close

_MAX_KERNEL = 1 << 26


def as_long_convolution(region: Region, length: int, context: int) -> Node | None:
    """Linear, channel by channel, and the same at every position: a product with its response to an impulse."""
    width = region.layout.width
    if [(x.shape[2], x.dtype) for x in region.arguments] != [(width, torch.float32)] or width * context > _MAX_KERNEL:
        return None
    if any(map(is_pair, region.nodes)):
        return None

    def response(count: int) -> torch.Tensor:
        return region.run([torch.zeros(count, width).double().index_fill_(0, torch.tensor(0), 1)])

    runs = [(sample, region.run(sample)) for sample in region.samples(length)]
    for count in (length, context):  # The short one first, as most regions are no convolution.
        found = _convolution(region, kernel := response(count))
        if not all(close(region.run(sample, found), y) for sample, y in runs):
            return None
    whole = region.sample(context)  # A table in the region might set in late.
    a, b = (torch.fft.rfft(x, 2 * context, 0) for x in (whole[0], kernel))
    return found if close(torch.fft.irfft(a * b, 2 * context, 0)[:context], region.run(whole)) else None


def _convolution(region: Region, response: torch.Tensor) -> Node:
    """Each sequence's inputs are moved to end at the same place, so that one kernel serves a ragged batch."""
    (x,), batch, (context, width) = region.arguments, region.batch, response.shape
    first = first_position(batch)
    count = TOTAL + SPAN - 1
    places = build.add(build.sub(first, Scalar(TOTAL - 1, torch.int64)), build.reshape(Arange(count), (1, count, 1)))
    picks = build.expand(build.binary("maximum", places, 0), (batch, count, width))
    every = Gather(Remember(x, 1, "input").at(region.output.origin), 1, picks)
    padded = Where(build.binary("ge", places, 0), every, build.number(0))
    kernel = build.narrow(Constant(response.flip(0).T[:, None].float()), 2, context - TOTAL, context)
    return build.move(Conv(build.move(padded, 1, 2), kernel, (1,), (0,), (1,), width), 1, 2)


def run_again(region: Region) -> Node:
    """The region's own steps on all its inputs so far, of which the new positions are kept."""
    every = region.on([Remember(x, 1, "input").at(region.output.origin) for x in region.arguments])
    places = build.reshape(Positions((region.batch, SPAN)), (region.batch, SPAN, 1))
    return Gather(every, 1, build.expand(places, (region.batch, SPAN, region.layout.width)))
