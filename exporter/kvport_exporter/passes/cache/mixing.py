"""Finds which nodes work on each token alone, and which mix positions or the sequences of a batch."""

import sympy
import torch

from kvport_exporter.ir.analysis.axes import sizes_worked_along
from kvport_exporter.ir.analysis.thresholds import is_threshold
from kvport_exporter.ir.graph import subgraph, walk_outside_bodies
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import (
    Arange,
    Binary,
    Cast,
    Concat,
    ControlDependency,
    DynamicSlice,
    Elementwise,
    Gather,
    GatherND,
    Layout,
    NonZero,
    Opaque,
    Reduce,
    Reshape,
    Scalar,
    Scatter,
    ScatterND,
    Take,
    TopIndices,
    kind_of,
    scalar_value,
)
from kvport_exporter.ir.sizes import (
    BATCH,
    LENGTH,
    Size,
    axes_with,
    canonical,
    has,
    is_multiple,
    product,
    resolve,
    unbacked_symbols,
)
from kvport_exporter.ir.stateful import Scan
from kvport_exporter.passes.cache.routing import TokenIndices, numbers_own_tokens


def counts_tokens(size: Size) -> bool:
    """Return whether a size follows the length, or the number of tokens that a router picked."""
    return has(size, LENGTH) or bool(unbacked_symbols(size))


def works_along_tokens(node: Node) -> bool:
    """Return whether the node combines, moves or picks elements along an axis of tokens."""
    return any(map(counts_tokens, sizes_worked_along(node)))


def chunk_sizes(nodes: list[Node]) -> set[int]:
    """Return how many positions one iteration takes, for each loop among the nodes."""
    sizes = (canonical(LENGTH / node.shape[0]) for node in nodes if isinstance(node, Scan))
    return {size for size in sizes if isinstance(size, int)}


def is_pairwise(node: Node) -> bool:
    """Return whether the node has an entry for every two positions, as attention's scores do."""
    return len(axes_with(node.shape, LENGTH)) == 2


def has_one_length(node: Node) -> bool:
    """Return whether the node has exactly one axis of tokens, with the same number of entries for each token."""
    sizes = [size for size in node.shape if counts_tokens(size)]
    return len(sizes) == 1 and (bool(unbacked_symbols(sizes[0])) or is_multiple(sizes[0], LENGTH))


def _folded_axes(node: Node) -> list[int]:
    """Return the length axes that have several entries for each token of a sequence."""
    return [axis for axis in axes_with(node.shape, LENGTH) if resolve(node.shape[axis], {BATCH: 1}) != LENGTH]


class TokenFlow:
    """Classifies the data-dependent nodes of a graph, which it must visit in topological order.

    Routing does not count as mixing: a mixture of experts picks or sorts the tokens of a pass, and puts them back.
    """

    def __init__(self) -> None:
        self.inside: set[Node] = set()
        """The nodes that mix positions or have no single entry for each token, and those computed from them."""
        self.reordering: set[Node] = set()
        """The nodes among them that hand values to other positions by their layout alone."""
        self.routed: dict[Node, frozenset[Node]] = {}
        """The nodes whose tokens are in a data-dependent order or selection, with the masks or sort keys behind it."""
        self.across: dict[Node, Node] = {}
        """For each node that depends on other sequences of the batch, the node where they first met."""
        self._addresses: set[Node] = set()
        self._indices = TokenIndices()
        self.outer: dict[Node, Size] = {}
        """For a tensor whose length axis was merged with axes before it, their size."""

    def visit(self, node: Node) -> None:
        """Classify one node, given that its inputs have been visited."""
        sources, along = node.operands, () if self._routes(node) else sizes_worked_along(node)
        if isinstance(node, DynamicSlice) and self._cuts_runs(node):
            sources, along = (node.x,), ()
        if self._finds_tokens(node) or (not node.dtype.is_floating_point and self._addresses.intersection(sources)):
            self._addresses.add(node)
        if self._finds_tokens(node):
            self._indices.add(node)
        else:
            along += tuple(self._indices.read_by(node))
        if not self._keeps_order(node, sources):
            along += tuple(size for x in sources for size in x.shape if counts_tokens(size))
        mixes = self.inside.intersection(sources) or any(map(counts_tokens, along)) or not has_one_length(node)
        if (not mixes or is_pairwise(node)) and self._reorders(node):
            self.reordering.add(node)
        if mixes or node in self.reordering:
            self.inside.add(node)
        if met := next((self.across[x] for x in sources if x in self.across), None):
            self.across[node] = met
        elif isinstance(node, Opaque):
            pass  # It has no ONNX form, so it can only be replaced by an operator that works on each sequence.
        elif any(has(size, BATCH) or unbacked_symbols(size) for size in along) or any(map(_counts_sequences, sources)):
            self.across[node] = node

    def _keeps_order(self, node: Node, sources: tuple[Node, ...]) -> bool:
        """Record the order of the node's tokens. Return False if it joins two orders, or scatters in another."""

        def order_of(*nodes: Node) -> frozenset[Node]:
            return frozenset().union(*(self.routed.get(x, ()) for x in nodes))

        order, is_kept = order_of(*sources), True
        if self._finds_tokens(node):
            order |= set() if order and _inverts_a_sort(node) else {_order_key(node)}
        elif isinstance(node, Scatter | ScatterND) and node.indices in self._addresses and node.values.data_dependent:
            order, is_kept = order_of(node.x), order_of(node.values) == order_of(node.indices, node.x)
        elif isinstance(node, Scatter | ScatterND) and node not in self._addresses:
            order = order_of(node.x)
        elif isinstance(node, Take | Gather | GatherND) and node.x in self.routed and _inverts_a_sort(node.indices):
            order, is_kept = frozenset(), order_of(node.x) == order_of(node.indices)
        elif isinstance(node, Elementwise):
            each = [x for x in sources if any(map(counts_tokens, x.shape)) and not _is_uniform(x)]
            is_kept = len(set(map(order_of, each))) <= 1
        if order:
            self.routed[node] = order
        return is_kept

    def _reorders(self, node: Node) -> bool:
        """Whether the node hands values to other positions, as a reshape of [B, T, C] to [B, C, T] does.

        An axis of G·T entries may hold G whole texts or G entries for each token, so this is tracked for each tensor.
        """
        folded = [x for x in node.operands if x.data_dependent and x not in self.routed and _folded_axes(x)]
        if isinstance(node, Elementwise) and len({self.outer.get(x, 1) for x in folded}) > 1:
            return True
        if is_pairwise(node) and len(_folded_axes(node)) > 1:
            return True
        outer = next((self.outer[x] for x in node.operands if x in self.outer), 1)
        if isinstance(node, Reshape):
            was_folded, earlier, outer = _folded_axes(node.x), outer, 1
            for own, axis in zip(axes_with(node.x.shape, LENGTH), axes_with(node.shape, LENGTH), strict=False):
                before = sympy.sympify(product(node.x.shape[:own])) / product(node.shape[:axis])
                texts = resolve(canonical(before * (earlier if own in was_folded else 1)), {BATCH: 1})
                if not isinstance(texts, int) or resolve(node.shape[axis], {BATCH: 1, LENGTH: 1}) % texts:
                    return True
                outer *= texts
        if outer != 1 and _folded_axes(node):
            self.outer[node] = outer
        return False

    def _finds_tokens(self, node: Node) -> bool:
        """Whether the node makes token indices: a `nonzero` of a mask, or a sort of all tokens."""
        if isinstance(node, TopIndices):
            return node.count == node.x.shape[node.axis] and counts_tokens(node.count) and has_one_length(node.x)
        return isinstance(node, NonZero) and has_one_length(node.x)

    def _routes(self, node: Node) -> bool:
        """Whether the node only gathers, scatters or joins tokens as a router says, which mixes nothing."""
        if isinstance(node, Concat):
            return all(unbacked_symbols(part.shape[node.axis]) for part in node.parts)
        if isinstance(node, Take | Gather | Scatter | GatherND | ScatterND) and any(map(counts_tokens, node.shape)):
            is_flat = any(has(size, BATCH) and has(size, LENGTH) for size in node.indices.shape)
            numbers_tokens = is_flat and not node.indices.data_dependent and numbers_own_tokens(node.indices)
            return node.indices in self._addresses or numbers_tokens or _pairs_with_own_token(node)
        return self._finds_tokens(node)

    def _cuts_runs(self, node: DynamicSlice) -> bool:
        """Whether the slice cuts sorted tokens at the experts' counts. Any other bound is a capacity limit."""
        nodes = [op for bound in (node.start, node.stop) for op in subgraph(bound, self.inside.__contains__)[0]]
        is_plain = not any(map(is_threshold, nodes)) and not any(
            scalar_value(x) for op in nodes for x in op.inputs if not x.rank
        )
        return (
            node.x in self.routed
            and node.stop.data_dependent
            and (node.start.data_dependent or not scalar_value(node.start))
            and is_plain
        )


def _order_key(finder: Node) -> Node:
    """Return what tokens are picked or sorted by. `mask.any(-1)` picks the same tokens as the mask, in its order."""
    key = finder.inputs[0]
    while True:
        match key:
            case Reshape(x=inner):
                key = inner
            case Cast(x=inner) if isinstance(finder, NonZero) and inner.dtype in (torch.bool, torch.int64):
                key = inner
            case Reduce(kind="amax" | "sum", x=inner) if isinstance(finder, NonZero) and key.axis == key.rank - 1:
                key = inner
            case Binary(kind="gt", a=inner, b=zero) if kind_of(_unmoved(inner)) == "sum" and scalar_value(zero) == 0:
                key = inner
            case _:
                return key


def _inverts_a_sort(indices: Node) -> bool:
    """Whether the indices undo a sort, as `order.argsort()` and `inverse[order] = arange(tokens)` do."""
    match _unmoved(indices):
        case TopIndices(largest=False, x=order):
            return isinstance(_unmoved(order), TopIndices)
        case ScatterND(indices=order, values=values) | Scatter(indices=order, values=values):
            return isinstance(_unmoved(order), TopIndices) and isinstance(_unmoved(values), Arange)
    return False


def _is_uniform(node: Node) -> bool:
    return scalar_value(_unmoved(node)) is not None


def _unmoved(node: Node) -> Node:
    while isinstance(node, Layout | ControlDependency):
        node = node.x
    return node


def _pairs_with_own_token(node: Node) -> bool:
    """Whether each token indexes its own row, as in `scores[arange(tokens), chosen]` on a flattened batch."""
    if not (isinstance(node, GatherND | ScatterND) and isinstance(node.indices, Concat)):
        return False
    size = node.x.shape[0]
    return numbers_own_tokens(node.indices.parts[0]) and has(size, BATCH) and has(size, LENGTH)


def _counts_sequences(node: Node) -> bool:
    return isinstance(node, Scalar) and has(node.number, BATCH)


def flow_of(logits: Node) -> TokenFlow:
    """Classify all nodes of a graph."""
    flow = TokenFlow()
    for node in walk_outside_bodies(logits):
        if node.data_dependent:
            flow.visit(node)
    return flow


def first_mixer(nodes: list[Node]) -> Node:
    """Return the first node that works along the tokens, which is the one that a message should name."""
    return next((node for node in nodes if works_along_tokens(node)), nodes[0])
