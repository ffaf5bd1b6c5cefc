"""Works out what the outcome of a data-dependent branch implies about the tensors that it tests.

if mask.any(): ...            False implies that mask is 0 everywhere.
if x.abs().max() > 2: ...     False implies that every element of x is in [-2, 2].
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from kvport_exporter.capture.readback.counts import is_count, is_tally
from kvport_exporter.capture.readback.finiteness import SignAnalysis
from kvport_exporter.ir import build
from kvport_exporter.ir.evaluate import evaluate
from kvport_exporter.ir.graph import subgraph
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import (
    Binary,
    Cast,
    Constant,
    Dimension,
    Elementwise,
    Expand,
    Layout,
    Narrow,
    NonZero,
    Reduce,
    Unary,
    kind_of,
    scalar_value,
)
from kvport_exporter.ir.sizes import product, unbacked_symbols

_NOT_FINITE = ("isnan", "isinf")


class Bound(NamedTuple):
    """Says that every element of the node lies between `low` and `high`, both included."""

    node: Node
    low: float
    high: float


def implied_bounds(node: Node, low: float, high: float) -> Iterator[Bound]:
    """Yield this bound, and all that follow from it about the nodes that `node` is computed from."""
    low = max(low, 0) if is_tally(node) else low
    if node.dtype == torch.bool:  # What is below 0.5 is False, and what is above it True.
        low, high = int(low > 0), int(high >= 1)
    if (low, high) in ((-math.inf, math.inf), (0, math.inf)) or (node.dtype, low, high) == (torch.bool, 0, 1):
        return
    yield Bound(node, low, high)
    for source, *bounds in _implied(node, low, high):
        yield from implied_bounds(source, *bounds)


def _implied(node: Node, low: float, high: float) -> list[tuple[Node, float, float]]:
    """Return the bounds on the node's own inputs that follow from a bound on the node."""
    match node:
        case Layout() if not any(map(unbacked_symbols, node.shape)) or not isinstance(node, Expand):
            return [(node.x, low, high)]
        case Cast() if node.to == torch.bool:
            is_whole = is_tally(node.x) and not node.x.dtype.is_floating_point
            if high == 0:
                return [(node.x, 0, 0)]
            return [(node.x, 1, math.inf)] if is_whole else []
        case Cast() if _is_exact(node.x.dtype, node.to):
            return [(node.x, low, high)]
        case Unary(kind="logical_not"):
            return [(node.x, 1 - high, 1 - low)]
        case Unary(kind="abs"):
            return [(node.x, -high, high)]
        case Reduce(kind="amax"):
            return [(node.x, -math.inf, high)]
        case Reduce(kind="amin"):
            return [(node.x, low, math.inf)]
        case Reduce(kind="sum" | "mean") if high == 0 and is_tally(node.x):
            return [(node.x, 0, 0)]
        case Dimension(x=NonZero() as found) if high == 0:
            return [(found.x, 0, 0)]
        case Binary(kind="logical_or" | "logical_and") if low == (node.kind == "logical_and"):
            return [(node.a, low, high), (node.b, low, high)]
        case Binary(kind="eq" | "lt" | "le" | "gt" | "ge") if (limit := scalar_value(node.b)) is not None:
            return [(node.a, *_bounds(node.kind, limit, bool(low), not node.a.dtype.is_floating_point))]
    return []


def _is_exact(source: torch.dtype, target: torch.dtype) -> bool:
    """Return whether a cast keeps compared values apart: integers stay whole, and floats are not rounded."""
    if source.is_floating_point:
        return target.is_floating_point and target.itemsize >= source.itemsize
    return target.itemsize >= min(source.itemsize, 4)


def _bounds(comparison: str, limit: float, truth: bool, whole: bool) -> tuple[float, float]:
    """Return the interval of x in which `x <comparison> limit` has this truth. `whole` says that x is an integer."""
    if comparison == "eq":
        return (limit, limit) if truth else (-math.inf, math.inf)
    gap = whole and (comparison in ("lt", "gt")) == truth
    return (-math.inf, limit - gap) if (comparison in ("lt", "le")) == truth else (limit + gap, math.inf)


def constant_outcome(condition: Node, signs: SignAnalysis) -> bool | None:
    """Return the outcome that a condition has on every input, or None if that is not known.

    It knows tests for NaN or infinity on finite values, and tests for zeros where there can be none.
    """
    for answer in (False, True):
        for node, low, high in implied_bounds(condition, answer, answer):
            if kind_of(node) in _NOT_FINITE and high == 0:
                return _with_finite_values(condition, signs)
            # All the elements of an empty tensor are zero, whatever its operators.
            are_zeros = node.dtype.is_floating_point and low == high == 0 and not _may_be_empty(node)
            if are_zeros and not (signs(node).zero or signs(node).tiny):
                return not answer
    return None


def _with_finite_values(condition: Node, signs: SignAnalysis) -> bool | None:
    """Return the outcome of a condition that only asks whether any or all of some finite values are NaN or infinite."""
    nodes, sources = subgraph(condition, lambda x: bool(x.inputs) and kind_of(x) not in _NOT_FINITE)
    tests = [source for source in sources if scalar_value(source) is None]
    if not all(kind_of(test) in _NOT_FINITE and signs(test.inputs[0]).is_finite for test in tests):
        return None
    values = {source: build.number(scalar_value(source) or 0, source.dtype) for source in sources}
    for node in nodes:  # Each is the same everywhere, so one element stands for it.
        first = values[node.inputs[0]]
        if isinstance(node, Elementwise):
            values[node] = Constant(evaluate(node.with_inputs(values.__getitem__), {}))
        elif (
            isinstance(node, Layout)
            or (kind_of(node) in ("amax", "amin") and not _is_changed_by_no_elements(node, first))
            or (kind_of(node), scalar_value(first)) == ("sum", 0)
        ):
            values[node] = first
        else:
            return None
    return bool(scalar_value(values[condition]))


def _may_be_empty(node: Node) -> bool:
    return any(map(unbacked_symbols, node.shape))


def _is_changed_by_no_elements(reduction: Node, element: Node) -> bool:
    """Return whether the input may be empty, and `any` or `all` would then not give the value of its elements."""
    return _may_be_empty(reduction.inputs[0]) and bool(scalar_value(element)) != (kind_of(reduction) == "amin")


def degenerate_outcome(condition: Node) -> bool | None:
    """Return the outcome that means "there are none" or "all are within a bound", or None if neither does.

    The other outcome is the general case, such as `mask.any()` being true.
    """
    while isinstance(condition, Layout | Narrow):  # One entry of a mask goes as the mask does.
        condition = condition.x
    for answer in (False, True):
        for node, _, high in implied_bounds(condition, answer, answer):
            if (high == 0 and is_count(node)) or product(node.shape) not in (1, product(condition.shape)):
                return answer
    return None
