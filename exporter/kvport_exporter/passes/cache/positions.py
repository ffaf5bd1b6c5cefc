"""Reading each sequence of a ragged batch from a place of its own."""

import torch

from kvport_exporter.ir import build
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Arange, Gather, Positions, Scalar
from kvport_exporter.ir.sizes import SPAN, Size, plain


def first_position(batch: Size) -> Node:
    """Of each sequence's new tokens, as [batch, 1, 1]."""
    return build.reshape(build.narrow(Positions((batch, SPAN)), 1, 0, 1), (batch, 1, 1))


def read_from(x: Node, start: Node, count: Size) -> Node:
    """`count` positions of [batch, length, channels], from `start` [batch, 1, 1]. Past the end, the last repeats."""
    batch, length, width = x.shape
    places = build.add(start, build.reshape(Arange(plain(count)), (1, count, 1)))
    inside = build.binary("minimum", places, Scalar(plain(length - 1), torch.int64))
    return Gather(x, 1, build.expand(inside, (batch, count, width)))
