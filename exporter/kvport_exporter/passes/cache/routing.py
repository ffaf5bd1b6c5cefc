"""Tracks the token indices with which a mixture of experts routes its tokens.

With a cache, `nonzero` and `argsort` number the tokens of one pass, not of the text. Such an index is only legal on
the axis that it came from, so each is tracked with its *extent*, the size of that axis:

    b, t = mask.nonzero().unbind(1)         extents B and T
    order = chosen.flatten().argsort()      B·T·k, and `order // k` has B·T
    x[b, t - 1], table[t], t > 500          use the index as a position, which a cache would change
"""

import sympy
import torch

from kvport_exporter.ir import ops
from kvport_exporter.ir.analysis.axes import sizes_worked_along
from kvport_exporter.ir.graph import walk
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import kind_of, scalar_value
from kvport_exporter.ir.sizes import BATCH, LENGTH, Size, canonical, has, is_multiple, is_symbolic, unbacked_symbols

Extents = tuple[Size | None, ...]
"""One for each column of a tensor of indices. None stands for a column that does not number tokens."""
INDEXED = (ops.Take, ops.Gather, ops.Scatter, ops.GatherND, ops.ScatterND)
_MOVES = (ops.Layout, ops.Narrow, ops.DynamicSlice, ops.ControlDependency, ops.Take, ops.Gather, ops.GatherND)


class TokenIndices:
    """Finds the nodes that use a token index as a position. It must visit the nodes in topological order."""

    def __init__(self) -> None:
        self._extents: dict[Node, Extents] = {}

    def add(self, finder: Node) -> None:
        """Start to track the result of a `nonzero`, or of a sort, along the tokens."""
        self._extents[finder] = sizes_worked_along(finder)

    def read_by(self, node: Node) -> list[Size]:
        """Visit a node, and return the extents of the token indices that it uses as positions."""
        if isinstance(node, ops.ControlDependency) and node.x not in self._extents:
            counts = [x.count for x in walk(node.x) if isinstance(x, ops.Arange) and unbacked_symbols(x.count)]
            if counts:
                self._extents[node] = (counts[0],)
            return []
        for table in (
            x for x in node.inputs if node.data_dependent and not x.data_dependent and x.dtype == torch.int64
        ):
            self._add_table(table)
        indices = node.indices if isinstance(node, INDEXED) else None
        read = self._misused(node, self._extents[indices]) if indices in self._extents else []
        values = [x for x in node.inputs if x is not indices and x in self._extents]
        if values and (found := self._derived(node, values)) is None:
            return read + [extent for x in values for extent in self._extents[x] if is_symbolic(extent)]
        if values and found:
            self._extents[node] = found
        return read

    def _add_table(self, table: Node) -> None:
        """Track an `arange` over the tokens of a whole batch, which makes token indices too."""
        for node in walk(table) if numbers_own_tokens(table) else ():
            if isinstance(node, ops.Arange) and has(node.count, BATCH) and has(node.count, LENGTH):
                self._extents[node] = (node.count,)
            else:
                self.read_by(node)

    def _misused(self, node: Node, extents: Extents) -> list[Size]:
        """Return the extents of the index columns that are used on another axis than they came from."""
        pairs = [pair for pair in zip(extents, sizes_worked_along(node), strict=False) if pair[0] != pair[1]]
        wrong = [pair for pair in pairs if is_symbolic(pair[0]) or has(pair[1], LENGTH)]
        return [size for pair in wrong if not any(map(unbacked_symbols, pair)) for size in pair if is_symbolic(size)]

    def _derived(self, node: Node, values: list[Node]) -> Extents | None:
        """Return the extents of the node's result, or None if the node uses its input as a position."""
        own = self._extents[values[0]]
        match node:
            case ops.Narrow(start=int(), stop=int()) if node.x.shape[node.axis] == len(own) > 1:
                return own[node.start : node.stop : node.step]
            case ops.Concat() if isinstance(node.shape[node.axis], int):
                return tuple(
                    extent for x in node.parts for extent in self._extents.get(x, (None,) * x.shape[node.axis])
                )
            case ops.Concat() | ops.ScatterND() | ops.Scatter(accumulate=False):
                return own if all(self._extents[x] == own for x in values) else None
            case ops.Cast() if node.dtype in (torch.int32, torch.int64):
                return own
            case ops.Binary() if len(own) == 1 and (found := self._computed(node)) is not None:
                return found
        return own if isinstance(node, _MOVES) else None

    def _computed(self, node: ops.Binary) -> Extents | None:
        """Return the extents after arithmetic that splits an index into a row and a column, or joins the two."""
        if node.kind == "sub" and kind_of(node.b) in ("remainder", "fmod") and node.b.inputs[0] is node.a:
            return self._extents.get(node.a)  # Rounded down, to be divided next.
        if node.kind == "add":
            row, column = (node.a, node.b) if kind_of(node.a) == "mul" else (node.b, node.a)
            width = _size_in(row.inputs[1]) if kind_of(row) == "mul" and row in self._extents else None
            number = scalar_value(column)
            fits = 0 <= number < width if number is not None and isinstance(width, int) else False
            fits = fits or (
                not row.data_dependent and column not in self._extents
            )  # As in `arange(tokens) * k + chosen`.
            return self._extents[row] if width and (fits or self._extents.get(column) == (width,)) else None
        (extent, *_), size = self._extents.get(node.a, (None,)), _size_in(node.b)
        if extent is None or size is None:
            return None
        if node.kind == "mul":
            return (canonical(extent * size),)
        rows = canonical(sympy.sympify(extent) / size) if size else 0
        if not (size == extent or rows == BATCH or is_multiple(rows, LENGTH)):
            return None
        return {"floor_divide": (rows,), "remainder": (size,), "fmod": (size,)}.get(node.kind)


def _size_in(node: Node) -> Size | None:
    return node.number if isinstance(node, ops.Scalar) else scalar_value(node)


def numbers_own_tokens(table: Node) -> bool:
    """Return whether a table only numbers the tokens of a pass, as `arange(tokens).repeat_interleave(k)` does."""
    allowed = (ops.Layout, ops.Cast, ops.Arange, ops.Constant, ops.Scalar, ops.Concat, ops.Take)
    return all(
        isinstance(node, allowed)
        or (kind_of(node) in ("mul", "floor_divide") and scalar_value(node.inputs[1]) is not None)
        for node in walk(table)
    )
