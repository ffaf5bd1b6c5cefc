"""Handles regions that need all their earlier inputs: a long convolution, and as a last resort, recomputation."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import sympy
import torch

from kvport_exporter.ir import build
from kvport_exporter.ir.analysis.axes import works_along_length
from kvport_exporter.ir.analysis.length import LengthInvariance, can_try_every_length
from kvport_exporter.ir.analysis.read_rules import TooLarge
from kvport_exporter.ir.graph import walk
from kvport_exporter.ir.layers import Conv
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import (
    Arange,
    Binary,
    Concat,
    Constant,
    Expand,
    Fourier,
    Gather,
    PositionIds,
    Scalar,
    Softmax,
    Take,
    Where,
    scalar_value,
)
from kvport_exporter.ir.sizes import LENGTH, SPAN, TOTAL, is_symbolic, values_of
from kvport_exporter.ir.stateful import AppendToCache
from kvport_exporter.passes.cache.mixers.algebra import POLYNOMIAL, is_linear, is_made_of
from kvport_exporter.passes.cache.mixers.window import first_position
from kvport_exporter.passes.cache.mixing import is_pairwise
from kvport_exporter.passes.cache.region import Region, is_close

_MAX_KERNEL = 1 << 26
_LARGE_INPUT = 64
"""Inputs of this size give scores that get past any mask but a true one."""


def masked_before_padding(node: Node) -> Node | None:
    """Move a product with a table in front of the zeros that pad a text, and so out of the region."""
    match node:
        case Binary(kind="mul", a=Concat(parts=(text, Expand(x=zero) as zeros), axis=axis), b=table):
            is_padded = text.data_dependent and text.shape[axis] == LENGTH and scalar_value(zero) == 0
            if is_padded and not table.data_dependent and node.shape == node.a.shape:
                table = build.with_rank(table, node.rank)
                if table.shape[axis] == node.shape[axis]:
                    masked = Binary("mul", text, build.narrow(table, axis, 0, LENGTH)).at(node.origin)
                    return Concat((masked, zeros), axis).at(node.origin)
    return None


def as_long_convolution(region: Region, lengths: Sequence[int], invariance: LengthInvariance) -> Node | None:
    """Return a convolution with the region's impulse response, if it is linear and the same at every position.

    The last of `lengths` is the context. One generic text of that length shows all that a linear map does.
    """
    width, context = region.layout.width, lengths[-1]
    if [(x.shape[2], x.dtype) for x in region.arguments] != [(width, torch.float32)] or width * context > _MAX_KERNEL:
        return None
    if not any(isinstance(node, Fourier | Conv) for node in region.nodes) or any(map(is_pairwise, region.nodes)):
        return None
    if not (is_linear(region) and all(_has_invariant_kernel(table, invariance) for table, _ in region.tables)):
        return None
    kernel = region.run([torch.zeros(context, width).double().index_fill_(0, torch.tensor(0), 1)])
    for length in lengths:
        (x,) = region.sample(length)
        a, b = (torch.fft.rfft(one, 2 * length, 0) for one in (x, kernel[:length]))
        if not is_close(torch.fft.irfft(a * b, 2 * length, 0)[:length], region.run([x])):
            return None
    return _convolution(region, kernel) if _never_wraps(region, kernel) else None


def _has_invariant_kernel(table: Node, invariance: LengthInvariance) -> bool:
    """Whether the tables behind a spectrum or a reversed kernel are the same at every length."""

    reversed_ones: set[Node] = set()
    for node in walk(table):
        if (isinstance(node, Take) and works_along_length(node)) or reversed_ones.intersection(node.inputs):
            reversed_ones.add(node)

    def is_by_position(node: Node) -> bool:
        return LENGTH in node.shape and node not in reversed_ones

    def inputs(node: Node) -> tuple[Node, ...]:
        return () if is_by_position(node) else node.inputs[:1] if isinstance(node, Take) else node.inputs

    nodes = walk(table, inputs)
    has_kinks = any(
        isinstance(node, Scalar) and is_symbolic(node.number) and node.number.has(sympy.Min, sympy.Max)
        for node in nodes
    )
    return not has_kinks and all(invariance(node) for node in nodes if is_by_position(node))


def _never_wraps(region: Region, kernel: torch.Tensor) -> bool:
    """Whether each FFT is long enough, at every length, that the end of the text does not wrap around to its start."""
    sizes = kernel.abs().amax(1)
    taps = int((sizes > 1e-9 * sizes.max()).nonzero().max()) + 1 if sizes.any() else 1
    lengths = np.arange(1.0, len(kernel) + 1)
    periods = {node.shape[node.axis] for node in region.nodes if isinstance(node, Fourier)}
    return all((values_of(size, {LENGTH: lengths}) >= lengths + lengths.clip(max=taps) - 1).all() for size in periods)


def _convolution(region: Region, response: torch.Tensor) -> Node:
    """Build the convolution. Each sequence's inputs are right-aligned, so that one kernel serves a ragged batch."""
    (x,), batch, (context, width) = region.arguments, region.batch, response.shape
    first = first_position(batch)
    count = TOTAL + SPAN - 1
    places = build.add(build.sub(first, Scalar(TOTAL - 1, torch.int64)), build.reshape(Arange(count), (1, count, 1)))
    picks = build.expand(build.binary("maximum", places, 0), (batch, count, width))
    every = Gather(AppendToCache(x, 1, "input").at(region.output.origin), 1, picks)
    padded = Where(build.binary("ge", places, 0), every, build.number(0))
    kernel = build.narrow(Constant(response.flip(0).T[:, None].float()), 2, context - TOTAL, context)
    return build.move(Conv(build.move(padded, 1, 2), kernel, (1,), (0,), (1,), width), 1, 2)


def can_run_again(region: Region, longest: int) -> bool:
    """Return whether it is proven that no output of the region reads a later position, or the length.

    Where the length only cancels, as in skewed rows of relative positions, the dependence analysis cannot tell. Sums,
    products and a softmax have no special cases, so a region of those is instead computed at every length.
    """
    with suppress(TooLarge):
        if region.is_causal(longest):
            return True
    if not (is_made_of(region, POLYNOMIAL, Softmax) and can_try_every_length(walk(region.function), longest)):
        return False
    for scale in (1, _LARGE_INPUT):
        whole = region.run(sample := [scale * x for x in region.sample(longest)])
        if not all(is_close(region.run([x[:length] for x in sample]), whole[:length]) for length in range(1, longest)):
            return False
    return True


def run_again(region: Region) -> Node:
    """Return the region's own ops on all its inputs so far, of which the new positions are kept."""
    every = region.on([AppendToCache(x, 1, "input").at(region.output.origin) for x in region.arguments])
    places = build.reshape(PositionIds((region.batch, SPAN)), (region.batch, SPAN, 1))
    return Gather(every, 1, build.expand(places, (region.batch, SPAN, region.layout.width)))
