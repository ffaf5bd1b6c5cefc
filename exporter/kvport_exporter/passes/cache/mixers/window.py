"""Keeps the last few inputs of a region that looks back a bounded distance: a convolution, a shift, pooling.

    y = conv(pad(x, (3, 0)))        becomes        y = CausalConv(x)
    y = pad(x, (0, 0, 1, -1))                      y = the same ops on PrependWindow(x, 1), less the first position

A region that reads only the first position, as `x * gate(x[:, :1])` does, keeps that one input.
"""

import torch

from kvport_exporter.ir import build
from kvport_exporter.ir.analysis.read_rules import END, START
from kvport_exporter.ir.analysis.reads import QUICK_LENGTH, is_causal
from kvport_exporter.ir.layers import Conv, Linear
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Arange, Concat, Constant, Gather, Narrow, PositionIds, Scalar, Take, Where
from kvport_exporter.ir.sizes import LENGTH, SPAN, Size, canonical, has, product
from kvport_exporter.ir.stateful import CausalConv, PrependWindow, RunningSum
from kvport_exporter.passes.cache.mixers.algebra import POLYNOMIAL, is_made_of
from kvport_exporter.passes.cache.mixing import works_along_tokens
from kvport_exporter.passes.cache.region import Region, is_close

_MARGIN = 20


def without_idle_taps(node: Node) -> Node | None:
    """Drop the trailing zeros that make a centred convolution causal, since they would seem to look ahead."""
    if not (isinstance(node, Conv) and isinstance(node.weight, Constant) and max(node.stride) == 1):
        return None
    for axis in (axis for axis in range(2, node.rank) if has(node.shape[axis], LENGTH)):
        used = node.weight.value.movedim(axis, 0).flatten(1).any(1).nonzero()
        if len(used) and (count := int(used[-1]) + 1) < node.weight.shape[axis]:
            shorter = node.replace(weight=Constant(node.weight.value.narrow(axis, 0, count)))
            return build.narrow(shorter, axis, 0, node.shape[axis]).at(node.origin)
    return None


def with_window(region: Region, longest: int, limit: int) -> Node | None:
    """Return the region on a window of its inputs, if it does the same at every position up to the length `longest`.

    The window must be shorter than `limit`. A scan by doubling, traced for 32 tokens, would pass for a window of 31.
    """
    if not all(map(_treats_positions_alike, region.all_nodes)) or (count := _window(region, longest)) >= max(limit, 1):
        return None
    spans = [build.reshape(x, (region.batch, SPAN, x.shape[2])) for x in region.arguments]
    if not count:
        return region.on(spans)
    windows = [PrependWindow(x, count) for x in spans]
    if is_made_of(region, POLYNOMIAL, Conv):  # Then a sample shows whether the text starts from zeros.
        sample = region.sample(length := min(2 * count + _MARGIN, longest))
        for candidate in filter(None, (_as_convolution(region, windows[0], length), _after_zeros(region, windows))):
            if is_close(region.run(sample, candidate), region.run(sample)):
                return candidate
    return _from_the_start(region, windows)


def _treats_positions_alike(node: Node) -> bool:
    """Whether moving the op's inputs on by one position moves its output on by one, given regular tables."""
    strides = [size.coeff(LENGTH) for size in node.shape if has(size, LENGTH)]
    if len(strides) > 1 or any(has(size, LENGTH) and not size.is_polynomial(LENGTH) for size in node.shape):
        return False
    if not all(stride.is_integer for stride in strides):
        return False
    if not works_along_tokens(node):
        return True
    if isinstance(node, Narrow | Conv):
        return not strides or strides == [size.coeff(LENGTH) for size in node.x.shape if has(size, LENGTH)]
    return isinstance(node, Concat) or (
        isinstance(node, Take | Gather) and has(product(node.indices.shape), LENGTH) and not node.indices.data_dependent
    )


def _window(region: Region, longest: int) -> int:
    """Return the fewest earlier positions that hold all that an output reads, and all that is special to the start."""
    if (
        longest > QUICK_LENGTH
        and region.has_uniform_tables
        and 2 * (count := _window(region, QUICK_LENGTH)) < QUICK_LENGTH
    ):
        return count  # Nothing in the region could make a later position differ.
    reads, places = region.reads(longest), torch.arange(longest)
    first = reads.first.amin((0, 2)).expand(longest)
    is_regular = first > START
    early = int((~is_regular).nonzero().max()) + 1 if not is_regular.all() else 0
    count = max(early, int(((places - first) * is_regular).max()))
    return count if is_causal(reads, longest) else END


def _as_convolution(region: Region, window: PrependWindow, length: int) -> Node | None:
    """Return the region's one convolution in its fastest causal form. The caller checks it on a sample."""
    layers = [node for node in region.nodes if isinstance(node, Conv)]
    if len(layers) != 1 or len(region.arguments) != 1 or not isinstance(layers[0].weight, Constant):
        return None
    (conv,), (x,), weight = layers, region.arguments, layers[0].weight
    outputs, inputs, *taps = weight.shape
    gap = max(conv.dilation)
    if (outputs, inputs * conv.groups, (max(taps) - 1) * gap) != (region.layout.width, x.shape[2], window.count):
        return None
    kernel = Constant(weight.value.flatten(2))
    at_rest = region.run([torch.zeros(length, x.shape[2]).double()])[-1].float()
    bias = Constant(at_rest) if at_rest.any() else None
    if conv.groups == outputs and inputs == 1:
        return CausalConv(x, kernel, bias, gap)
    if conv.groups == 1:
        shifted = [build.narrow(window, 1, start, start + SPAN) for start in range(0, window.count + 1, gap)]
        return Linear(build.concat(shifted, 2), Constant(kernel.value.mT.flatten(1)), bias)
    y = build.move(Conv(build.move(window, 1, 2), kernel, (1,), (0,), (gap,), conv.groups), 1, 2)
    return y if bias is None else build.add(y, bias)


def _after_zeros(region: Region, windows: list[PrependWindow]) -> Node:
    """Run the region on windows that start as zeros."""
    count = windows[0].count
    return build.narrow(region.on(windows), 1, count, count + SPAN)


def _from_the_start(region: Region, windows: list[PrependWindow]) -> Node:
    """Run a region that does not pad with zeros. A sequence shorter than the window moves to its front."""
    count = windows[0].count
    held = build.binary("minimum", first_position(region.batch), count)
    skipped = build.sub(build.number(count, torch.int64), held)
    return read_from(region.on([read_from(window, skipped, SPAN + count) for window in windows]), held, SPAN)


def with_first_position(region: Region, longest: int) -> Node | None:
    """Return the region on a kept copy of the first position and the new ones, if it reads no others."""
    along = [node for node in region.nodes if works_along_tokens(node)]
    is_first = [isinstance(node, Narrow) and (node.start, node.stop) == (0, 1) for node in along]
    if region.tables or not (along and all(is_first)) or any(x.dtype == torch.bool for x in region.arguments):
        return None
    if not region.is_causal(min(longest, QUICK_LENGTH)):  # A reshape can mix positions without working along them.
        return None
    starts = build.binary("eq", build.reshape(PositionIds((region.batch, SPAN)), (region.batch, SPAN, 1)), 0)

    def after_the_first(x: Node) -> Node:
        new = build.reshape(x, (region.batch, SPAN, x.shape[2]))
        kept = RunningSum(Where(starts, new, build.number(0, x.dtype)))
        return build.concat([build.narrow(kept, 1, 0, 1), new], 1)

    return build.narrow(region.on(list(map(after_the_first, region.arguments))), 1, 1, SPAN + 1)


def first_position(batch: Size) -> Node:
    """Return the position of each sequence's first new token, as [batch, 1, 1]."""
    return build.reshape(build.narrow(PositionIds((batch, SPAN)), 1, 0, 1), (batch, 1, 1))


def read_from(x: Node, start: Node, count: Size) -> Node:
    """Read `count` positions of [batch, length, channels] from `start` [batch, 1, 1], clamped to the last."""
    batch, length, width = x.shape
    places = build.add(start, build.reshape(Arange(canonical(count)), (1, count, 1)))
    inside = build.binary("minimum", places, Scalar(canonical(length - 1), torch.int64))
    return Gather(x, 1, build.expand(inside, (batch, count, width)))
