"""A region that looks back a bounded number of positions: a convolution, a token shift, pooling.

y = conv(pad(x, (3, 0)))        becomes        y = CausalConv(x)
y = pad(x, (0, 0, 1, -1))                      y = the same steps on LookBack(x, 1), less the first position
"""

from collections.abc import Callable

import torch

from kvport_exporter.ir import build
from kvport_exporter.ir.layers import Conv, Linear
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Constant, Cumsum, Fourier, Take
from kvport_exporter.ir.sizes import BATCH, LENGTH, SPAN, has, resolve
from kvport_exporter.ir.stateful import CausalConv, LookBack, Several
from kvport_exporter.passes.cache.mixing import is_pair, works_along_tokens
from kvport_exporter.passes.cache.positions import first_position, read_from
from kvport_exporter.passes.cache.region import Region, Sample, close

_MARGIN = 20


def without_idle_taps(node: Node) -> Node | None:
    """A centred convolution is made causal by zeros in its kernel. Those taps go, as they would seem to look ahead."""
    if not (isinstance(node, Conv) and isinstance(node.weight, Constant) and max(node.stride) == 1):
        return None
    for axis in (axis for axis in range(2, node.rank) if has(node.shape[axis], LENGTH)):
        used = node.weight.value.movedim(axis, 0).flatten(1).any(1).nonzero()
        if len(used) and (count := int(used[-1]) + 1) < node.weight.shape[axis]:
            shorter = node.replace(weight=Constant(node.weight.value.narrow(axis, 0, count)))
            return build.narrow(shorter, axis, 0, node.shape[axis]).at(node.origin)
    return None


def with_window(region: Region, length_near: Callable[[int], int]) -> Node | None:
    """As a function of the region's arguments."""
    along = [node for node in region.nodes if works_along_tokens(node)]
    if any(isinstance(node, Cumsum | Fourier | Several) for node in along) or any(map(is_pair, region.nodes)):
        return None
    padding = _padding(region)
    length = length_near(2 * (padding + _MARGIN))
    # Three more positions, to shift by. They repeat others, as a table before the region may end at the length.
    samples = [[torch.cat([x, x[:3]]) for x in sample] for sample in region.samples(length)]
    ordinary = [x[:length] for x in samples[0]]
    # What a roll wraps around may be multiplied by zero. Elsewhere a number would fade, and a decay pass for a window.
    is_roll = [type(node) for node in along] == [Take] and not region.has_thresholds
    if (reach := _reach(region, ordinary, torch.nan)) is None and is_roll:
        reach = _reach(region, ordinary, 3.0)
    if reach is None or (region.picks_tokens and not region.is_causal(length_near(length // 2), length)):
        return None
    reach = max(reach, min(padding, length // 2)) if region.picks_tokens else reach
    runs = [(sample, region.run([x[:length] for x in sample])) for sample in samples]
    shifted = [(region.run([x[3:] for x in sample])[:-3], y[3:]) for sample, y in runs]
    # The first few positions may be treated apart, and the window must hold those too.
    counts = range(reach, min(reach + padding, length // 2) + 1)
    reach = next((count for count in counts if all(close(a[count:], b[count:]) for a, b in shifted)), None)
    if reach is None:
        return None  # It treats all positions differently, as blocks do.
    spans = [build.reshape(x, (region.batch, SPAN, x.shape[2])) for x in region.arguments]
    if not reach:
        return region.on(spans)
    windows = [LookBack(x, reach) for x in spans]
    for candidate in (
        _as_convolution(region, windows[0], length),
        _after_zeros(region, windows),
        _from_the_start(region, windows),
    ):
        if candidate and all(close(region.run([x[:length] for x in sample], candidate), y) for sample, y in runs):
            return candidate
    return None


def _padding(region: Region) -> int:
    """As far as the region's padding and slicing could move a value."""
    sizes = {size for node in region.nodes for size in node.shape if has(size, LENGTH)}
    at_zero = [resolve(size, {LENGTH: 0, BATCH: 1}) for size in sizes]
    offsets = [0, *(size for size in at_zero if isinstance(size, int))]
    return max(offsets) - min(offsets)


def _reach(region: Region, sample: Sample, disturbance: float) -> int | None:
    """How many positions after it one input moves. NaN shows that also through a maximum or a weight of zero."""
    before, last = region.run(sample), len(sample[0]) - 1

    def moved_by(place: int) -> list[int]:
        changed = [x.clone() for x in sample]
        for x in changed:
            x[place] = disturbance if x.is_floating_point() else x[place] == 0
        return ((region.run(changed) != before) & ~before.isnan()).any(1).nonzero().flatten().tolist() or [place]

    moved = moved_by(middle := last // 2)
    return moved[-1] - middle if middle <= moved[0] and moved[-1] < last and moved_by(last) == [last] else None


def _as_convolution(region: Region, window: LookBack, length: int) -> Node | None:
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


def _after_zeros(region: Region, windows: list[LookBack]) -> Node:
    count = windows[0].count
    return build.narrow(region.on(windows), 1, count, count + SPAN)


def _from_the_start(region: Region, windows: list[LookBack]) -> Node:
    """For code that does not start from zeros. A sequence that is shorter than the window moves to its front."""
    count = windows[0].count
    held = build.binary("minimum", first_position(region.batch), count)
    skipped = build.sub(build.number(count, torch.int64), held)
    return read_from(region.on([read_from(window, skipped, SPAN + count) for window in windows]), held, SPAN)
