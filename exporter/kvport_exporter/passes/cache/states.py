"""Finds each region where positions meet, and gives it the cheapest state that is proven to fit it.

    y = Cumsum(x, axis=1)                   becomes        y = RunningSum(x)
    y = Scan(x)                                            y = Scan(x, carried=True)
    y = (q @ k.mT).tril() @ v                              y = LinearAttention(q, k, v)

A region runs from tensors that have one entry for each token to the first such tensor after them. Softmax attention is
left as it is, for `kv_cache.py`.
"""

from collections.abc import Callable
from contextlib import suppress

from kvport_exporter.capture.trace import Trace
from kvport_exporter.errors import Unsupported
from kvport_exporter.ir import build
from kvport_exporter.ir.analysis.length import fold_invariant_scalars
from kvport_exporter.ir.analysis.read_rules import TooLarge
from kvport_exporter.ir.graph import rewrite, substitute, users, walk_outside_bodies
from kvport_exporter.ir.graph import subgraph as reached_from
from kvport_exporter.ir.layers import Linear
from kvport_exporter.ir.node import Node, made_at
from kvport_exporter.ir.ops import Binary, Cumsum, Expand, Layout, Narrow, Opaque, Softmax
from kvport_exporter.ir.sizes import BATCH, LENGTH
from kvport_exporter.ir.stateful import MultiOutput, RecurrentLayer, Result, RunningSum, Scan
from kvport_exporter.passes.cache.key_axes import is_attention
from kvport_exporter.passes.cache.mixers.loops import in_chunks, with_tables_outside
from kvport_exporter.passes.cache.mixers.search import KernelSearch
from kvport_exporter.passes.cache.mixers.whole_past import can_run_again, masked_before_padding, run_again
from kvport_exporter.passes.cache.mixers.window import with_first_position, with_window, without_idle_taps
from kvport_exporter.passes.cache.mixing import (
    TokenFlow,
    first_mixer,
    has_one_length,
    is_pairwise,
    works_along_tokens,
)
from kvport_exporter.passes.cache.region import (
    Region,
    first_iteration,
    index_arithmetic,
    laid_out_from,
    shared_gates,
    shared_layouts,
)

_MAX_EXITS = 12
"""The budget of a region: how many of its tensors are tried as its end."""


class NoStateFound(Unsupported):
    """No stateful operator fits a region. Recomputing it for each token may still allow a cache."""


def add_states(logits: Node, trace: Trace, rerun: bool) -> tuple[Node, list[str]]:
    """Replace each region but attention with operators that carry state.

    Return the graph, and the source lines of the regions that are recomputed for each token, which `rerun` allows.
    """
    logits = fold_invariant_scalars(logits, trace.context)
    logits = rewrite(logits, lambda x: without_idle_taps(x) or with_tables_outside(x) or masked_before_padding(x))
    finder = _Finder(logits, trace, rerun)
    for node in walk_outside_bodies(logits):
        if node.data_dependent:
            finder.visit(node)
    if logits in finder.flow.inside:
        raise finder.unrecognised(logits)
    if logits in finder.flow.routed:
        raise Unsupported(f"its logits are in an order that depends on the tokens, at {logits.location}")
    return substitute(logits, finder.replacements), finder.run_again


class _Finder:
    """Visits the nodes in topological order, and replaces each region as soon as one of its ends is recognised."""

    def __init__(self, logits: Node, trace: Trace, rerun: bool) -> None:
        self.flow = TokenFlow()
        self.replacements: dict[Node, Node] = {}
        self.run_again: list[str] = []
        self._trace, self._rerun, self._batch = trace, rerun, logits.shape[0]
        self._users = users(logits)
        self._head = [node for node in walk_outside_bodies(logits) if isinstance(node, Linear)][-1:]
        self._sums: set[Node] = set()
        self._failed: set[Node] = set()
        self._kernels = KernelSearch(trace)
        self._longest = trace.length_near(trace.context)  # Some graphs take only whole chunks, or only short texts.

    def visit(self, node: Node) -> None:
        self.flow.visit(node)
        if isinstance(node, Scan | RecurrentLayer) and self._can_carry(node):
            self.replacements[node] = node.replace(carried=True)
            self.flow.inside.discard(node)
            self.flow.across.pop(node, None)
        elif isinstance(node, Result) and isinstance(node.of, Scan) and node.of in self.replacements:
            self._try_kernel(node, node.of)
        elif node in self.flow.inside and self._is_exit(node):
            self._close(node)
        if node in self.flow.across and node not in self.flow.inside:
            raise self._across(node)

    def _across(self, node: Node) -> Unsupported:
        return Unsupported(f"{self.flow.across[node].location} mixes the sequences of a batch")

    def unrecognised(self, node: Node) -> Unsupported:
        mixer = first_mixer(reached_from(node, self.flow.inside.__contains__)[0])
        if self._rerun:
            return Unsupported(f"{mixer.location} mixes positions in a way that could not be proven causal")
        return NoStateFound(f"{mixer.location} mixes positions in a way that no state was found for")

    def _can_carry(self, node: Scan | RecurrentLayer) -> bool:
        """Whether the loop runs along the positions, from an initial state that reads no token but the first."""
        sequences = node.sequences if isinstance(node, Scan) else (node.x,)
        others = [x for x in node.operands if x not in sequences and x not in node.initial]
        nodes = [op for x in node.initial for op in reached_from(x, self.flow.inside.__contains__)[0]]
        mixers = [op for op in nodes if works_along_tokens(op)]
        return (
            sequences[0].shape[0] == LENGTH
            and not any(x in self.flow.inside or x in self.flow.routed for x in sequences)
            and not any(x in self.flow.across for x in node.operands)
            and not any(x.data_dependent for x in others)
            and all(isinstance(op, Narrow) and (op.start, op.stop) == (0, 1) for op in mixers)
        )

    def _try_kernel(self, result: Result, scan: Scan) -> None:
        """Try `LinearAttention` on a loop that carries one matrix for each head."""
        is_matrix = (
            len(scan.states) == 1 and sum(isinstance(size, int) and size > 1 for size in scan.states[0].shape) > 1
        )
        if is_matrix and len(scan.sequences) > 2 and not scan.initial[0].data_dependent:
            with suppress(Unsupported):
                region = Region(result, {result, scan}.__contains__, self._batch)
                self._replace(region, lambda: self._kernels.for_loop(region))

    def _is_exit(self, node: Node) -> bool:
        """Whether a region may end here. Not inside an unrolled loop, whose later iterations were not traced."""
        in_loop = node.loop is not None and any(x.loop is not None for x in self._users[node])
        in_loop = in_loop and not any(map(is_pairwise, node.operands))
        is_new = not (isinstance(node, Layout) and node.x in self._failed)
        if not is_new:
            self._failed.add(node)
        return (
            LENGTH in node.shape and has_one_length(node) and is_new and not (in_loop or isinstance(node, MultiOutput))
        )

    def _close(self, node: Node) -> None:
        """Try to end the open region at this node."""
        inside = self.flow.inside.__contains__
        nodes, sources = reached_from(node, inside)
        if node in self.flow.across and self._batch == BATCH:
            raise self._across(node)
        if (
            any(x in self.flow.routed for x in sources)
            or sum(x in self._failed and not isinstance(x, Layout) for x in nodes) > _MAX_EXITS
        ):
            raise self.unrecognised(node)
        # A region reads an axis of G·T entries as G for each token, so it must start before any other kind of fold.
        folds = self.flow.outer
        if self._is_attention(node, nodes) or self._recognise(
            Region(node, lambda x: inside(x) or x in folds, self._batch)
        ):
            self.flow.inside.remove(node)
            self.flow.across.pop(node, None)
        else:
            self._failed.add(node)

    def _is_attention(self, node: Node, nodes: list[Node]) -> bool:
        if not (all(map(is_pairwise, nodes[:-1])) and any(map(is_pairwise, node.operands)) and is_attention(nodes)):
            return False
        if self.flow.reordering.intersection(nodes):
            return False
        region = Region(node, self.flow.inside.__contains__, self._batch)
        if not any(isinstance(op, Softmax) for op in nodes):
            self._recurrence(region)
        return True

    def _recognise(self, region: Region) -> bool:
        """Try each kind of mixer on the region, cheapest state first."""
        node = region.output
        if region.nodes == [node] and isinstance(node, Cumsum):
            self._sums.add(node)
            return self._replace(region, lambda: RunningSum(region.arguments[0]))
        if (
            self._replace(region, lambda: with_window(region, self._reached, self._longest // 2))
            or self._replace(region, lambda: with_first_position(region, self._longest))
            or self._recurrence(region)
            or self._replace(region, lambda: in_chunks(region))
            or self._replace(region, lambda: self._kernels.for_long_convolution(region))
        ):
            return True
        can_run = not any(op in self._head or isinstance(op, Opaque) for op in region.nodes)
        return (
            self._rerun
            and can_run
            and any(map(self._run_again, dict.fromkeys((region, region.widened(index_arithmetic(region))))))
        )

    @property
    def _reached(self) -> int:
        """The longest text that a proof must cover."""
        return self._longest if self._trace.context < 2 * self._longest else self._trace.context

    def _run_again(self, region: Region) -> bool:
        if not _unless_it_fails(lambda: can_run_again(region, self._reached)):
            return False
        self.run_again.append(first_mixer(region.nodes).location)
        return self._replace(region, lambda: run_again(region))

    def _recurrence(self, region: Region) -> bool:
        """Try the recurrent kernels, with the sums of decays, repeats of heads and gates before the region."""
        region = region.widened({op for source in region.sources for op in self._sum_or_repeat(source)})
        region = region.widened(shared_gates(region) | first_iteration(region))
        region = region.widened(shared_layouts(region))
        return self._replace(region, lambda: self._kernels.for_parallel_form(region))

    def _sum_or_repeat(self, node: Node) -> list[Node]:
        last = (chain := laid_out_from(node))[-1]
        if isinstance(last, Binary) and last.kind == "sub" and last.a in self._sums:  # Up to the position before.
            return [*chain, last.a]
        return chain if last in self._sums or (isinstance(last, Expand) and has_one_length(last.x)) else []

    def _replace(self, region: Region, find: Callable[[], Node | None]) -> bool:
        with made_at(first_mixer(region.nodes).origin):
            function = _unless_it_fails(find)
        if function:
            tokens = build.reshape(function, (self._batch, LENGTH, region.layout.width))
            self.replacements[region.output] = region.in_graph(tokens)
        return bool(function)


def _unless_it_fails(trial: Callable) -> Node | None:
    """Return the trial's result, or None if the region cannot run on its samples, as with an index out of range."""
    try:
        return trial()
    except NotImplementedError:
        raise
    except (TooLarge, RuntimeError, IndexError):
        return None
