"""Cuts a region where positions meet out of its graph, as a function from tokens to tokens that can be run alone."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from kvport_exporter.ir.analysis.length import follows_length
from kvport_exporter.ir.analysis.ranges import HUGE, Range, Ranges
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

Sample = list[Tensor]
"""A value [length, channels] for each input of a region."""


class Region:
    """The nodes before `output` for which `inside` holds. Inputs and output are seen as [batch, length, channels]."""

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
        """Return the region with these earlier nodes added to it."""
        return Region(self.output, (earlier | {*self.nodes}).__contains__, self.batch) if earlier else self

    @cached_property
    def function(self) -> Node:
        """The region as a graph whose inputs are `arguments`."""
        laid_out = [layout.from_tokens(x) for layout, x in zip(self.layouts, self.arguments, strict=True)]
        return self.layout.to_tokens(substitute(self.output, dict(zip(self.sources, laid_out, strict=True))))

    @cached_property
    def all_nodes(self) -> list[Node]:
        """The region's nodes, and those in the bodies of its loops."""
        own = set(self.nodes)
        inner = walk(self.output, lambda node: node.inputs if node in own or node.unbound else ())
        return [node for node in inner if node in own or node.unbound]

    @property
    def tables(self) -> list[tuple[Node, Node]]:
        """The inputs that depend on the length and not on the ids, each with the node that uses it."""
        return [(x, node) for node in self.all_nodes for x in node.inputs if not x.data_dependent and follows_length(x)]

    @property
    def has_uniform_tables(self) -> bool:
        """Whether each of its tables repeats one value, as the zeros that pad a text do."""
        return all(isinstance(table, Expand) and not follows_length(table.x) for table, _ in self.tables)

    @cached_property
    def ranges(self) -> list[Range]:
        """The proven bounds of each input."""
        return list(map(Ranges(), self.sources))

    @property
    def signature(self) -> Hashable:
        """A key that is equal for regions that compute the same function, of inputs with the same signs."""
        arguments = [node for node in self.all_nodes if isinstance(node, Argument)]
        nodes = signature([node for node in self.all_nodes if node not in arguments], self.sources + arguments)
        signs = tuple((bool(bounds.low >= 0), bool(bounds.high <= 0)) for bounds in self.ranges)
        return nodes, signs, tuple(x.dtype for x in self.sources)

    def reads(self, length: int) -> Reads:
        """Return the first and last position that each element of the output reads."""
        given = {x: of_tokens(length, 3, bounds) for x, bounds in zip(self.arguments, self.ranges, strict=True)}
        return reads_of(self.function, length, given)  # type: ignore[arg-type]

    def is_causal(self, longest: int) -> bool:
        """Return whether it is proven that no output reads a later position or the length, up to this length."""
        sizes = {resolve(size, {BATCH: 1, LENGTH: QUICK_LENGTH}) for node in self.nodes for size in node.shape}
        is_quick = longest > QUICK_LENGTH and all(isinstance(size, int) for size in sizes)  # Not with other chunks.
        return all(
            is_causal(self.reads(length), length) for length in ((QUICK_LENGTH, longest) if is_quick else (longest,))
        )

    def elements(self, length: int) -> int:
        """Return the size of the largest tensor in a run at this length."""
        sizes = {product(node.shape) for node in self.nodes if not isinstance(node, Layout)}
        return max(
            (resolve(size, {BATCH: 1, LENGTH: length}) for size in sizes if not unbacked_symbols(size)), default=0
        )

    def run(self, sample: Sample, function: Node | None = None) -> Tensor:
        """Run the region, or another function of its arguments, on one sequence in float64."""
        given: dict[Node, Tensor] = {argument: x[None] for argument, x in zip(self.arguments, sample, strict=True)}
        function, length = function or self.function, len(sample[0])
        given |= {node: torch.arange(length)[None] for node in walk(function) if isinstance(node, PositionIds)}
        return measure(function, prefill_sizes(1, length), given)[0]

    def on(self, inputs: Sequence[Node]) -> Node:
        """Return a copy of the region's own ops on other inputs, which may have another length."""
        by_name = {argument.name: x for argument, x in zip(self.arguments, inputs, strict=True)}
        resized = rewrite(self.function, lambda node: node.with_sizes({LENGTH: inputs[0].shape[1]}))
        arguments = [node for node in walk(resized) if isinstance(node, Argument) and node.name in by_name]
        return substitute(resized, {argument: by_name[argument.name] for argument in arguments})

    def in_graph(self, function: Node) -> Node:
        """Connect a function of `arguments` to the region's real inputs, so that it can replace the output."""
        placed = substitute(function, dict(zip(self.arguments, self.inputs, strict=True)))
        return self.layout.from_tokens(placed)

    def sample(self, length: int, seed: int = 0) -> Sample:
        """Draw inputs within their known signs, scaled so that no term of a recurrence vanishes or overflows."""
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


def is_close(found: Tensor, expected: Tensor) -> bool:
    """Compare two runs, relative to the largest value so far. Elements where `expected` overflows are skipped."""
    expected, found = (x.clamp(min=-HUGE).flatten(1) for x in (expected, found))
    known = expected.isfinite()
    error = torch.where(known, (found - expected).abs(), 0).amax(1)
    size = torch.where(known & (expected.abs() < HUGE), expected.abs(), 0).amax(1).cummax(0).values
    return bool((error <= TOLERANCE * size + 1e-12).all() and (known.any() or not found.isfinite().any()))


def laid_out_from(node: Node) -> list[Node]:
    """Return the node, and its inputs back through reshapes and permutations to the tensor that they rearrange."""
    chain = [node]
    while isinstance(last := chain[-1], Layout) and not isinstance(last, Expand) and has_one_length(last.x):
        chain.append(last.x)
    return chain


def shared_gates(region: Region) -> set[Node]:
    """Return the products before the region that multiply several of its inputs by one gate.

    A region is sampled on independent inputs, so ops that tie its inputs together must be inside it. Given `rate * key`
    and `rate * value` as unrelated inputs, it would not be the delta rule. The next functions find other such ops.
    """
    gated = [(chain, gate) for chain in map(laid_out_from, region.sources) if (gate := _gate_of(chain[-1]))]
    products = Counter(gate for _, gate in {(chain[-1], gate) for chain, gate in gated})
    return {op for chain, gate in gated if products[gate] > 1 for op in chain}


def _gate_of(node: Node) -> Node | None:
    narrower = [x for x in node.inputs if x.shape != node.shape]
    is_gated = kind_of(node) == "mul" and len(narrower) == 1 and all(x.data_dependent for x in node.inputs)
    return laid_out_from(narrower[0])[-1] if is_gated else None


def first_iteration(region: Region) -> set[Node]:
    """Return the ops that a loop applies to each token before it first shifts them."""

    def is_looped(node: Node) -> bool:
        return node.data_dependent and isinstance(node, Elementwise) and node.loop is not None

    return {op for source in region.sources for op in reached_from(source, is_looped)[0]}


def shared_layouts(region: Region) -> set[Node]:
    """Return the layout ops that make two inputs out of one tensor, such as the keys and their transpose."""
    chains = [laid_out_from(source) for source in region.sources]
    ends = Counter(chain[-1] for chain in chains)
    meeting = Counter(op for chain in chains for op in chain)
    return {op for chain in chains for op in chain if meeting[op] < ends[chain[-1]]}


def index_arithmetic(region: Region) -> set[Node]:
    """Return the ops that compute the region's integer inputs. Only they can prove that an index looks back."""

    def counts(node: Node) -> bool:
        return node.data_dependent and not node.dtype.is_floating_point and not isinstance(node, InputIds)

    return {op for source in region.sources for op in reached_from(source, counts)[0]}
