"""A region where positions meet, cut out of its graph as a function from tokens to tokens."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from kvport_exporter.ir.evaluate import TOLERANCE, Evaluation, measure, noise, whole_sequences
from kvport_exporter.ir.graph import region, rewrite, substitute, walk
from kvport_exporter.ir.layers import Norm
from kvport_exporter.ir.layout import TokenLayout
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import (
    Concat,
    Constant,
    Elementwise,
    Layout,
    Narrow,
    Positions,
    Reduce,
    Softmax,
    Take,
    Where,
)
from kvport_exporter.ir.sizes import BATCH, LENGTH, Size, counts_in, product, resolve, resolve_shape
from kvport_exporter.ir.stateful import Argument, Scan
from kvport_exporter.ir.thresholds import is_threshold, limits_in
from kvport_exporter.passes.cache.mixing import has_one_length, works_along_tokens

_HUGE = 1e30
_CUTS = 24
_MAX_ELEMENTS, _MAX_STEPS = 1 << 24, 1 << 17

Sample = list[Tensor]
"""A value [length, channels] for each input of a region."""


class Region:
    """Inputs and output are seen as [batch, length, channels], however the model lays them out."""

    def __init__(self, output: Node, inside: Callable[[Node], bool], batch: Size) -> None:
        self.output = output
        self.batch = batch
        self.nodes, stops = region(output, inside)
        self.sources = [stop for stop in stops if stop.dependent]
        self.layouts = [TokenLayout(source.shape, batch) for source in self.sources]
        self.layout = TokenLayout(output.shape, batch)
        self.inputs = [layout.to_tokens(x) for layout, x in zip(self.layouts, self.sources, strict=True)]
        self.arguments = [Argument(f"input {index}", x.shape, x.dtype) for index, x in enumerate(self.inputs)]

    def widened(self, earlier: set[Node]) -> "Region":
        return Region(self.output, (earlier | {*self.nodes}).__contains__, self.batch) if earlier else self

    @cached_property
    def function(self) -> Node:
        laid_out = [layout.from_tokens(x) for layout, x in zip(self.layouts, self.arguments, strict=True)]
        return self.layout.to_tokens(substitute(self.output, dict(zip(self.sources, laid_out, strict=True))))

    @cached_property
    def has_thresholds(self) -> bool:
        return any(map(is_threshold, walk(self.function)))

    @property
    def picks_tokens(self) -> bool:
        """Whether it may do something for some tokens only."""
        return self.has_thresholds or not all(x.dtype.is_floating_point for x in self.sources)

    def run(self, sample: Sample, function: Node | None = None) -> Tensor:
        """The region, or another function of its arguments."""
        given: dict[Node, Tensor] = {argument: x[None] for argument, x in zip(self.arguments, sample, strict=True)}
        function, length = function or self.function, len(sample[0])
        given |= {node: torch.arange(length)[None] for node in walk(function) if isinstance(node, Positions)}
        return measure(function, whole_sequences(1, length), given)[0]

    def on(self, inputs: Sequence[Node]) -> Node:
        """The region's own steps on other inputs, of any length."""
        by_name = {argument.name: x for argument, x in zip(self.arguments, inputs, strict=True)}
        resized = rewrite(self.function, lambda node: node.with_sizes({LENGTH: inputs[0].shape[1]}))
        arguments = [node for node in walk(resized) if isinstance(node, Argument) and node.name in by_name]
        return substitute(resized, {argument: by_name[argument.name] for argument in arguments})

    def in_graph(self, function: Node) -> Node:
        """A function of the region's arguments, made ready to stand in for its output."""
        placed = substitute(function, dict(zip(self.arguments, self.inputs, strict=True)))
        return self.layout.from_tokens(placed)

    def samples(self, length: int, seed: int = 0) -> Iterator[Sample]:
        """Ordinary inputs first, and then such as reach each threshold of the region."""
        limits = sorted({abs(limit) for _, limit in limits_in(walk(self.function))})
        yield self.sample(length, 1, seed)
        for scale in dict.fromkeys([30, *(3 * limit for limit in limits if limit > 10)]) if self.has_thresholds else ():
            yield self.sample(length, scale, seed)

    def sample(self, length: int, scale: float = 1, seed: int = 0) -> Sample:
        """Noise is fed in before the steps that bound an input, so that a gate is in (0, 1) and a key has norm 1."""
        sizes, sample = whole_sequences(1, length), []
        whole = sorted({0, 1, *_notable_numbers(self.nodes)})
        given: dict[Node, Tensor] = {}
        for x in self.inputs:
            passes = _bounds if x.dtype.is_floating_point else lambda node: isinstance(node, Layout) and _bounds(node)
            for source in region(x, passes)[1]:
                if source.dependent and source not in given:
                    values = noise(*resolve_shape(source.shape, sizes), seed=seed * 1000 + len(given))
                    chosen = torch.tensor(whole)[(values * 1000).long() % len(whole)]
                    given[source] = values * scale if source.dtype.is_floating_point else chosen.to(source.dtype)
            sample.append(Evaluation(x, sizes, given, wide=True).finish()[0])
        return sample

    def is_causal(self, short: int, long: int) -> bool:
        """Whether outputs stay as they are when later inputs change, or are not there."""
        cuts = {1, max(long // 2, 1), max(long - 1, 1)}
        if self.picks_tokens:
            cuts |= set(range(1, min(long, _CUTS)))  # Perhaps only some tokens look ahead, and not far.
        for sample, other in zip(self.samples(long), self.samples(long, seed=1), strict=True):
            for inputs in (sample, *_all_alike(sample)):
                whole = self.run(inputs)
                if not self._ignores_later(inputs, other, whole, cuts):
                    return False
                if not close(self.run([x[:short] for x in inputs]), whole[:short]):
                    return False
        return True

    def is_causal_far(self, length: int) -> bool:
        """The same on one long sample. Of two adjacent cuts, one lies inside any block."""
        inputs = self.sample(length)
        cuts = {max(cut, 1) for cut in (length * 3 // 5, length - 2, length - 1)}
        return self._ignores_later(inputs, self.sample(length, seed=1), self.run(inputs), cuts)

    def longest_sample(self, context: int) -> int:
        """At which a run takes about a second at most."""
        sizes = {size for node in self.nodes if not counts_in(size := product(node.shape))}
        steps = sum(len(node.body) for node in self.nodes if isinstance(node, Scan))
        length = min(context, _MAX_STEPS // (steps + 1))
        while length > 1 and any(resolve(size, {BATCH: 1, LENGTH: length}) > _MAX_ELEMENTS for size in sizes):
            length = length * 7 // 8
        return length

    def _ignores_later(self, inputs: Sample, other: Sample, whole: Tensor, cuts: set[int]) -> bool:
        def changed(cut: int) -> Sample:
            return [torch.cat([x[:cut], y[cut:]]) for x, y in zip(inputs, other, strict=True)]

        return all(close(self.run(changed(cut))[:cut], whole[:cut]) for cut in cuts)


def _notable_numbers(nodes: list[Node]) -> Iterator[int]:
    """Whole numbers that the nodes compare with, or that look up a table's least and greatest whole number."""
    yield from (int(limit) for _, limit in limits_in(nodes) if limit > 0 and limit % 1 == 0)
    for node in nodes:
        if isinstance(node, Take) and isinstance(node.x, Constant) and not node.dtype.is_floating_point:
            rows = node.x.value.long().movedim(node.axis, 0).reshape(node.x.shape[node.axis], -1)
            yield from (int(rows.amin(1).argmin()), int(rows.amax(1).argmax()))


def _all_alike(sample: Sample) -> Iterator[Sample]:
    """With the marks of all tokens set, and with none."""
    if not all(x.is_floating_point() for x in sample):
        for pick in (torch.amax, torch.amin):
            yield [x if x.is_floating_point() else pick(x).expand_as(x) for x in sample]


def _bounds(node: Node) -> bool:
    """Whether a sample passes through this step on its way to an input."""
    sources = [x for x in node.inputs if x.dependent]
    is_local = all(map(has_one_length, [node, *sources])) and not works_along_tokens(node)
    is_float = all(x.dtype.is_floating_point for x in sources) or isinstance(node, Layout | Where)
    is_simple = isinstance(node, Elementwise | Layout | Narrow | Concat | Reduce | Norm | Softmax)
    return node.dependent and is_simple and is_local and is_float


def close(found: Tensor, expected: Tensor) -> bool:
    """To a share of the largest value so far. Where the region itself overflows, there is nothing to agree with."""
    expected, found = (x.clamp(min=-_HUGE).flatten(1) for x in (expected, found))
    known = expected.isfinite()
    error = torch.where(known, (found - expected).abs(), 0).amax(1)
    size = torch.where(known & (expected.abs() < _HUGE), expected.abs(), 0).amax(1).cummax(0).values
    return bool((error <= TOLERANCE * size + 1e-12).all() and (known.any() or not found.isfinite().any()))
