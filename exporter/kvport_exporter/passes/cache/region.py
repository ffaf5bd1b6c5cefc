"""A region where positions meet, cut out of its graph as a function from tokens to tokens."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from kvport_exporter.ir.analysis.length import follows_length
from kvport_exporter.ir.analysis.ranges import Range, Ranges
from kvport_exporter.ir.analysis.read_rules import Reads
from kvport_exporter.ir.analysis.reads import QUICK_LENGTH, is_causal, of_tokens, reads_of
from kvport_exporter.ir.evaluate import TOLERANCE, measure, noise, prefill_sizes
from kvport_exporter.ir.graph import rewrite, signature, subgraph, substitute, walk
from kvport_exporter.ir.graph import subgraph as reached_from
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import (
    Elementwise,
    Expand,
    InputIds,
    Layout,
    PositionIds,
    kind_of,
)
from kvport_exporter.ir.sizes import BATCH, LENGTH, Size, product, resolve, unbacked_symbols
from kvport_exporter.ir.stateful import Argument
from kvport_exporter.ir.token_layout import TokenLayout
from kvport_exporter.passes.cache.mixing import has_one_length

_HUGE = 1e30

Sample = list[Tensor]
"""A value [length, channels] for each input of a region."""


class Region:
    """Inputs and output are seen as [batch, length, channels], however the model lays them out."""

    def __init__(self, output: Node, inside: Callable[[Node], bool], batch: Size) -> None:
        self.output = output
        self.batch = batch
        self.nodes, stops = subgraph(output, inside)
        self.sources = [stop for stop in stops if stop.data_dependent]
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
    def steps(self) -> list[Node]:
        """The region's nodes, and those in the bodies of its loops."""
        own = set(self.nodes)
        inner = walk(self.output, lambda node: node.inputs if node in own or node.unbound else ())
        return [node for node in inner if node in own or node.unbound]

    @property
    def tables(self) -> list[tuple[Node, Node]]:
        """The inputs that follow the length and not the ids, each with the step that uses it."""
        return [(x, node) for node in self.steps for x in node.inputs if not x.data_dependent and follows_length(x)]

    @property
    def has_uniform_tables(self) -> bool:
        """Whether its only tables are fillings, such as the zeros that a text is padded with."""
        return all(isinstance(table, Expand) and not follows_length(table.x) for table, _ in self.tables)

    @cached_property
    def ranges(self) -> list[Range]:
        return list(map(Ranges(), self.sources))

    @property
    def signature(self) -> Hashable:
        """Equal for regions that compute the same function, of inputs that have the same signs."""
        arguments = [node for node in self.steps if isinstance(node, Argument)]
        steps = signature([node for node in self.steps if node not in arguments], self.sources + arguments)
        signs = tuple((bool(bounds.low >= 0), bool(bounds.high <= 0)) for bounds in self.ranges)
        return steps, signs, tuple(x.dtype for x in self.sources)

    def reads(self, length: int) -> Reads:
        """The positions that each element of the output reads."""
        given = {x: of_tokens(length, 3, bounds) for x, bounds in zip(self.arguments, self.ranges, strict=True)}
        return reads_of(self.function, length, given)  # type: ignore[arg-type]

    def is_causal(self, longest: int) -> bool:
        """Whether it is proven that no output reads a later position or the length, in any text up to this long."""
        sizes = {resolve(size, {BATCH: 1, LENGTH: QUICK_LENGTH}) for node in self.nodes for size in node.shape}
        is_quick = longest > QUICK_LENGTH and all(isinstance(size, int) for size in sizes)  # Not with other chunks.
        return all(
            is_causal(self.reads(length), length) for length in ((QUICK_LENGTH, longest) if is_quick else (longest,))
        )

    def elements(self, length: int) -> int:
        """The size of the largest tensor in a run."""
        sizes = {product(node.shape) for node in self.nodes if not isinstance(node, Layout)}
        return max(
            (resolve(size, {BATCH: 1, LENGTH: length}) for size in sizes if not unbacked_symbols(size)), default=0
        )

    def run(self, sample: Sample, function: Node | None = None) -> Tensor:
        """The region, or another function of its arguments."""
        given: dict[Node, Tensor] = {argument: x[None] for argument, x in zip(self.arguments, sample, strict=True)}
        function, length = function or self.function, len(sample[0])
        given |= {node: torch.arange(length)[None] for node in walk(function) if isinstance(node, PositionIds)}
        return measure(function, prefill_sizes(1, length), given)[0]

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

    def sample(self, length: int, seed: int = 0) -> Sample:
        """Generic inputs within their known ranges, of sizes at which no term of a recurrence fades or overflows."""
        sample = []
        for number, (layout, bounds) in enumerate(zip(self.layouts, self.ranges, strict=True)):
            values = noise(length, layout.width, seed=seed * 1000 + number)
            if bounds.low >= 0:  # A gate, or a positive feature.
                values = 1 - values.sigmoid() / 4
            elif bounds.high <= 0:  # The logarithm of a gate.
                values = -values.sigmoid() / 4
            else:
                values = values / max(layout.channels, default=1) ** 0.5 / 2
            sample.append(values)
        return sample


def close(found: Tensor, expected: Tensor) -> bool:
    """To a share of the largest value so far. Where the region itself overflows, there is nothing to agree with."""
    expected, found = (x.clamp(min=-_HUGE).flatten(1) for x in (expected, found))
    known = expected.isfinite()
    error = torch.where(known, (found - expected).abs(), 0).amax(1)
    size = torch.where(known & (expected.abs() < _HUGE), expected.abs(), 0).amax(1).cummax(0).values
    return bool((error <= TOLERANCE * size + 1e-12).all() and (known.any() or not found.isfinite().any()))


def laid_out_from(node: Node) -> list[Node]:
    """The node, and back through its reshapes and permutations to the one that they rearrange."""
    chain = [node]
    while isinstance(last := chain[-1], Layout) and not isinstance(last, Expand) and has_one_length(last.x):
        chain.append(last.x)
    return chain


def shared_gates(region: Region) -> set[Node]:
    """Products that spread one gate over several inputs."""
    gated = [(chain, gate) for chain in map(laid_out_from, region.sources) if (gate := _gate_of(chain[-1]))]
    products = Counter(gate for _, gate in {(chain[-1], gate) for chain, gate in gated})
    return {step for chain, gate in gated if products[gate] > 1 for step in chain}


def _gate_of(node: Node) -> Node | None:
    narrower = [x for x in node.inputs if x.shape != node.shape]
    is_gated = kind_of(node) == "mul" and len(narrower) == 1 and all(x.data_dependent for x in node.inputs)
    return laid_out_from(narrower[0])[-1] if is_gated else None


def first_turn(region: Region) -> set[Node]:
    """What a loop computes for each token before it first shifts them."""

    def is_looped(node: Node) -> bool:
        return node.data_dependent and isinstance(node, Elementwise) and node.loop is not None

    return {step for source in region.sources for step in reached_from(source, is_looped)[0]}


def shared_layouts(region: Region) -> set[Node]:
    """What makes two inputs of one tensor, such as keys and their transpose."""
    chains = [laid_out_from(source) for source in region.sources]
    ends = Counter(chain[-1] for chain in chains)
    meeting = Counter(step for chain in chains for step in chain)
    return {step for chain in chains for step in chain if meeting[step] < ends[chain[-1]]}


def counting_steps(region: Region) -> set[Node]:
    """What computes its whole numbers. An index looks back only because of how it was made."""

    def counts(node: Node) -> bool:
        return node.data_dependent and not node.dtype.is_floating_point and not isinstance(node, InputIds)

    return {step for source in region.sources for step in reached_from(source, counts)[0]}
