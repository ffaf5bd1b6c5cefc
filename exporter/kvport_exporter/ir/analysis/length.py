"""Proves that the length is only a shape, never a value. A cache computes each position before the length is known.

A table of positions is *length-invariant* if at every length it is the table of the longest text, cut short:

    arange(T) <= arange(T)[:, None]        invariant
    arange(T) / T                          not invariant
    where(T > 4096, long, short)           invariant up to 4,096 tokens, where the context of a cached file then ends
    slope * arange(1 - T, 1)               not invariant, but the length only shifts it, which a softmax cancels
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from kvport_exporter.errors import Unsupported
from kvport_exporter.ir import ops
from kvport_exporter.ir.analysis.axes import keeps_places, works_along_length
from kvport_exporter.ir.analysis.compact import along
from kvport_exporter.ir.analysis.masks import cancels_in_softmax
from kvport_exporter.ir.analysis.ranges import ALWAYS, Ranges
from kvport_exporter.ir.analysis.read_rules import TooLarge
from kvport_exporter.ir.analysis.reads import QUICK_LENGTH, reads_of
from kvport_exporter.ir.evaluate import evaluate
from kvport_exporter.ir.graph import substitute, users, walk
from kvport_exporter.ir.node import Node, leaves
from kvport_exporter.ir.ops import COMPARISONS, Constant, Elementwise, Layout, Narrow, Reduce, Scalar, kind_of
from kvport_exporter.ir.simplify import simplify
from kvport_exporter.ir.sizes import BATCH, LENGTH, axes_with, has, product, resolve, symbols, values_of
from kvport_exporter.ir.stateful import Scan

MIN_CONTEXT = 16
"""A shorter context than this is not offered in place of the model's own."""
_MAX_NODES_EVALUATED, _MAX_ELEMENTS = 1 << 15, 1 << 28


class ReadsLength(Unsupported):
    """The logits depend on the length as a value, so that a cache would change them."""

    def __init__(self, node: Node) -> None:
        super().__init__(f"its logits depend on the length, through {node.location}")


def follows_length(node: Node) -> bool:
    """Return whether the length occurs in the node or in any node that it is computed from."""
    return any(has(leaf, LENGTH) for one in walk(node) for leaf in leaves(one.field_values))


def can_try_every_length(nodes: list[Node], context: int) -> bool:
    """Return whether computing the nodes once for each length of the context takes only a few seconds."""
    sizes = [
        resolve(product(node.shape), {BATCH: 1, LENGTH: context})
        for node in nodes
        if not isinstance(node, Layout | Constant)
    ]
    if not all(isinstance(size, int) for size in sizes) or any(isinstance(node, Scan) for node in nodes):
        return False
    return len(nodes) * context <= _MAX_NODES_EVALUATED and sum(sizes) * context // 2 <= _MAX_ELEMENTS


class LengthInvariance:
    """Proves tables invariant: by their operators, or else element by element, or else at every length."""

    def __init__(self, context: int) -> None:
        self._context = context
        self._by_operators: dict[Node, bool] = {}
        self._proven: dict[Node, bool] = {}

    def __call__(self, table: Node) -> bool:
        if table not in self._proven:
            self._proven[table] = self.by_operators(table) or self._by_elements(table) or self._by_values(table)
        return self._proven[table]

    def require(self, table: Node, user: Node, used_by: Mapping[Node, list[Node]]) -> None:
        """Raise ReadsLength unless the node `user` may take the table from that of the longest text."""
        if self.by_operators(table) or (self._is_shifted(table) and cancels_in_softmax(table, [user], used_by)):
            return
        if not self(table):
            raise ReadsLength(next(node for node in walk(table) if not self.by_operators(node)))

    def by_operators(self, table: Node) -> bool:
        """Return whether the table is made only of operators that keep their inputs invariant."""
        known = self._by_operators
        for node in walk(table, lambda one: () if one in known else one.inputs):
            if node not in known:
                known[node] = all(known[x] for x in node.inputs) and _counts_from_the_start(node)
        return known[table]

    def _by_elements(self, table: Node) -> bool:
        def holds(length: int) -> bool:
            own = torch.tensor(0)
            for axis in (axis for axis, size in enumerate(table.shape) if size == LENGTH):
                own = torch.maximum(own, along(torch.arange(length), axis, table.rank))
            return bool((reads_of(table, length, {}).last <= own).all())

        with suppress(TooLarge, RuntimeError, IndexError):  # The table may not reach to the end of the context.
            return all(map(holds, sorted({min(QUICK_LENGTH, self._context), self._context})))
        return False

    def _by_values(self, table: Node) -> bool:
        if not can_try_every_length(walk(table), self._context):
            return False
        with suppress(RuntimeError, IndexError):
            whole = evaluate(table, {BATCH: 1, LENGTH: self._context})
            tables = (evaluate(table, {BATCH: 1, LENGTH: length}) for length in range(self._context - 1, 0, -1))
            return all(torch.allclose(x, whole[tuple(map(slice, x.shape))], rtol=1e-6, atol=0) for x in tables)
        return False

    def _is_shifted(self, table: Node) -> bool:
        """Whether the table is an invariant one plus a term that is the same at every position."""
        if self.by_operators(table) or not axes_with(table.shape, LENGTH):
            return True
        match table:
            case ops.Binary(kind="add" | "sub"):
                return all(map(self._is_shifted, table.inputs))
            case ops.Binary(kind="mul" | "div"):
                orders = [(table.a, table.b), (table.b, table.a)][: 2 if table.kind == "mul" else 1]
                return any(self._is_shifted(x) and not follows_length(factor) for x, factor in orders)
            case ops.Where() if self.by_operators(table.condition):
                varying = [x for x in (table.chosen, table.other) if Ranges()(x).masked != ALWAYS]
                return len(varying) == 1 and self._is_shifted(varying[0])
            case Narrow(x=Constant(value=Tensor() as stored)):
                places = along(
                    torch.linspace(0, 1, stored.shape[table.axis], dtype=torch.float64), table.axis, table.rank
                )
                first, last = (stored.narrow(table.axis, end, 1).double() for end in (0, -1))
                line = torch.lerp(first, last, places)
                return torch.allclose(stored.double(), line, rtol=1e-6, atol=1e-6)
        is_exact = isinstance(table, ops.Cast) and table.dtype in (torch.float32, torch.float64)
        only_moves = isinstance(table, Layout) and _counts_from_the_start(table)
        return (is_exact or only_moves or kind_of(table) == "neg") and self._is_shifted(table.inputs[0])


def _counts_from_the_start(node: Node) -> bool:
    """Whether the operator keeps invariant inputs invariant."""
    match node:
        case Scalar():
            return not has(node.number, LENGTH)
        case ops.Reshape():
            return keeps_places(node) or not axes_with(node.shape, LENGTH)  # A fixed shape fits only one length.
        case Narrow():
            return not has(node.start, LENGTH)
        case ops.Concat():
            return not any(has(part.shape[node.axis], LENGTH) for part in node.parts[:-1])
        case ops.Take() | ops.Gather() | ops.GatherND() if works_along_length(node):
            return bool(Ranges()(node.indices).low >= 0)
        case ops.Arange() | ops.Expand() | ops.Cumsum() | Scan():
            return True
    return not works_along_length(node) and not any(has(leaf, LENGTH) for leaf in leaves(node.field_values))


def invariant_until(logits: Node, context: int) -> tuple[int, Node | None]:
    """Return the length past which a scalar that the code computes from the length changes, and its node.

    Scalars that change in the shortest texts do not count, nor do bounds on positions. Neither ends a context: the
    cache pass proves that they have no effect, or there is no cache.
    """
    limits = [(context, None)]
    for node, values, used_by in _length_numbers(logits, context):
        changes = (values != values[0]).nonzero()
        is_bound = any(kind_of(user) in (*COMPARISONS, "remainder", "minimum", "maximum") for user in used_by)
        if len(changes) and changes[0] >= MIN_CONTEXT and not is_bound:
            limits.append((int(changes[0]), node))  # type: ignore[arg-type]
    return min(limits, key=lambda limit: limit[0])


def fold_invariant_scalars(logits: Node, context: int) -> Node:
    """Replace each scalar that is computed from the length, and never changes in the context, by a constant."""
    constants: dict[Node, Node] = {
        node: ops.Expand(Constant(values[0].clone()), node.shape)
        for node, values, _ in _length_numbers(logits, context)
        if bool((values == values[0]).all())
    }
    return simplify(substitute(logits, constants)) if constants else logits


def values_by_length(number: Node, context: int) -> Tensor | None:
    """Return a scalar's value at each length from 1 to the context, if its operators give them all at once."""
    return _single_numbers(number, context).get(number)


def _length_numbers(logits: Node, context: int) -> Iterator[tuple[Node, Tensor, list[Node]]]:
    """Yield the scalars that follow the length, each with its value at every length and the tensors that use it."""
    found = _single_numbers(logits, context)
    used_by = users(logits) if found else {}
    for node, values in found.items():
        if larger := [user for user in used_by[node] if user not in found]:
            yield node, values, larger


def _single_numbers(output: Node, context: int) -> dict[Node, Tensor]:
    invariance, found = LengthInvariance(context), dict[Node, Tensor]()
    for node in walk(output):
        is_number = not node.data_dependent and _is_single(node.shape)
        if is_number and (values := _by_length(node, found, invariance, context)) is not None:
            found[node] = values
    return found


def _is_single(shape: Iterable[object]) -> bool:
    return all(size in (1, BATCH) for size in shape)


def _by_length(node: Node, found: Mapping[Node, Tensor], invariance: LengthInvariance, context: int) -> Tensor | None:
    if isinstance(node, Scalar) and symbols(node.number) == {LENGTH}:
        with np.errstate(all="ignore"):
            return torch.tensor(values_of(node.number, {LENGTH: np.arange(1.0, context + 1)})).to(node.dtype)
    if any(x in found for x in node.inputs):
        if isinstance(node, Layout) or kind_of(node) in ("amax", "amin"):
            return found[node.inputs[0]]
        if isinstance(node, Elementwise) and all(x in found or isinstance(x, Constant) for x in node.inputs):
            return evaluate(node, {}, {x: found[x] for x in node.inputs if x in found}).flatten()
    if not (
        isinstance(node, Reduce | Narrow) and node.x.shape[node.axis] == LENGTH and invariance.by_operators(node.x)
    ):
        return None
    with suppress(RuntimeError, IndexError):
        table = evaluate(node.x, {BATCH: 1, LENGTH: context}).flatten()
        if isinstance(node, Narrow):
            return table if node.start == LENGTH - 1 else None
        running = {"amax": table.cummax(0).values, "amin": table.cummin(0).values, "sum": table.cumsum(0)}
        return running.get(node.kind)
    return None
