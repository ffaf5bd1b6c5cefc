"""Recognises the numbers that count tokens, and works out how large they can be."""

import sympy
import torch

from kvport_exporter.capture.symbolic.torch_internals import outside_tracing
from kvport_exporter.ir.analysis.length import follows_length
from kvport_exporter.ir.evaluate import evaluate
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import (
    Binary,
    Cast,
    Dimension,
    Expand,
    Layout,
    Narrow,
    NonZero,
    Reduce,
    Reshape,
    Scatter,
    kind_of,
    scalar_value,
)
from kvport_exporter.ir.sizes import Size, canonical, is_symbolic, product


def is_tally(node: Node) -> bool:
    """Return whether the node is made of flags, sizes and constants of at least 0, by sums and selections alone."""
    while isinstance(node, Layout | Narrow | Cast) and node.dtype != torch.bool:
        node = node.x
    if isinstance(node, Scatter):
        return is_tally(node.x) and is_tally(node.values)
    if isinstance(node, Reduce) and node.kind in ("sum", "mean", "amax", "amin"):
        return is_tally(node.x)
    number = scalar_value(node)
    return node.dtype == torch.bool or isinstance(node, Dimension) or (number is not None and number >= 0)


def is_count(node: Node) -> bool:
    """Return whether the node counts things, as a sum of a mask or a `bincount` does."""
    while isinstance(node, Layout | Narrow | Cast):
        node = node.x
    return (isinstance(node, Scatter | Dimension) or kind_of(node) == "sum") and is_tally(node)


def add_up_to_at_most(counts: list[Node], limit: Size) -> bool:
    """Return whether it is proven that no scalar is negative, and that their sum is within the limit.

    Several must be different entries of one tensor, as the numbers of tokens for each expert are.
    """
    whole = counts[0]
    if len(counts) > 1:
        entries = [entry for entry in map(_unshaped, counts) if isinstance(entry, Narrow)]
        if len({(x.x, x.axis) for x in entries}) != 1 or len({x.start for x in entries}) != len(counts):
            return False
        whole = entries[0].x
    total = _largest_total(whole)
    return total is not None and bool(sympy.sympify(canonical(limit - total)).is_nonnegative)


def _largest_total(node: Node) -> Size | None:
    """Return a bound on the sum of all the elements of a tensor of counts, or None if it is not known to be one."""
    match node:
        case Binary(kind="eq") if node.a.shape[-1:] == (1,) and _lists_different_numbers(node.b):  # One-hot.
            return product(node.a.shape)
        case Layout() | Narrow() | Reduce(kind="sum") if not isinstance(node, Expand):
            return _largest_total(node.x)
        case Cast() if node.to.itemsize >= 4:
            return _largest_total(node.x)
        case Dimension(x=NonZero(x=mask), axis=0):
            return product(mask.shape)
        case Scatter() if [scalar_value(_unshaped(x, Layout)) for x in (node.x, node.values)] == [0, 1]:
            return product(node.indices.shape)
    return product(node.shape) if node.dtype == torch.bool else None


def _lists_different_numbers(node: Node) -> bool:
    if node.data_dependent or node.rank != 1 or is_symbolic(node.shape[0]) or follows_length(node):
        return False
    with outside_tracing():
        return len(evaluate(node, {}).unique()) == node.shape[0]


def _unshaped(node: Node, kind: type[Layout] = Reshape) -> Node:
    while isinstance(node, kind):
        node = node.x
    return node
