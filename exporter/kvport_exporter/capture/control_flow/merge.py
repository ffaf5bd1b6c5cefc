"""Merges runs at several lengths into one graph, with a formula for each number that differs between them.

    Narrow(stop=16) at 17,  Narrow(stop=18) at 19,  Narrow(stop=22) at 23        becomes        Narrow(stop=T - 1)

It is needed only where the length escaped from its symbol, as into `range` or NumPy.
"""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from kvport_exporter.capture.symbolic.fitting import Point, fit
from kvport_exporter.errors import Unsupported
from kvport_exporter.ir import build
from kvport_exporter.ir.graph import postorder
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Constant, Scalar
from kvport_exporter.ir.simplify import same_tensor
from kvport_exporter.ir.sizes import BATCH, LENGTH, Size, canonical, has, is_symbolic, resized, resolve

Twins = tuple[Node, ...]


class Diverges(Unsupported):
    """The model does different things at different sizes."""


def merge(outputs: Sequence[Node], points: Sequence[Point]) -> Node:
    """Return one graph that is each of `outputs` at its point. Raises Diverges if there is none."""
    merged: dict[Twins, Node] = {}

    def field(values: Sequence[Any], node: Node) -> Any:
        first = values[0]
        if isinstance(first, Node):
            return merged[tuple(values)]
        if isinstance(first, tuple) and all(len(value) == len(first) for value in values):
            return tuple(field(column, node) for column in zip(*values, strict=True))
        if all(value == first or (value != value and first != first) for value in values):
            return first
        formula = _formula(values, points) if all(map(_is_number, values)) else None
        if formula is None:
            raise _diverges(node)
        return formula

    for twins in postorder([tuple(outputs)], _input_twins):
        if isinstance(twins[0], Constant):
            merged[twins] = _constant([twin.value for twin in twins], points)  # type: ignore[attr-defined]
        else:
            merged[twins] = twins[0].with_fields(field([twin.field_values for twin in twins], twins[0]))
    return merged[tuple(outputs)]


def _input_twins(twins: Twins) -> list[Twins]:
    if len({(type(twin), twin.dtype, twin.rank, len(twin.inputs)) for twin in twins}) > 1:
        raise _diverges(max(twins, key=lambda twin: bool(twin.origin)))
    return list(zip(*(twin.inputs for twin in twins), strict=True))


def _diverges(node: Node) -> Diverges:
    return Diverges(f"the operations change with the length, at {node.origin or 'the start'}")


def _is_number(value: Any) -> bool:
    return is_symbolic(value) or type(value) in (int, float)


def _formula(values: Sequence[Size], points: Sequence[Point]) -> Size | None:
    """Fit a formula to the values. If they have other symbols in them, such as the batch size, it goes term by term."""
    known = [resolve(value, {LENGTH: point[LENGTH]}) for value, point in zip(values, points, strict=True)]
    if not any(map(is_symbolic, known)):
        return fit(tuple(known), points)
    terms = [sympy.sympify(value).as_coefficients_dict() for value in known]
    factors = {term: fit(tuple(canonical(one.get(term, 0)) for one in terms), points) for term in set().union(*terms)}
    return None if None in factors.values() else canonical(sum(term * factor for term, factor in factors.items()))


def _constant(values: list[Tensor], points: Sequence[Point]) -> Node:
    """Merge constants. One that differs between runs came from a list or NumPy, and must be a prefix of the longest."""
    longest = max(values, key=lambda value: value.numel())
    shape = tuple(fit(sizes, points) for sizes in zip(*(value.shape for value in values), strict=True))
    corners = [longest if value is longest else longest[tuple(map(slice, value.shape))] for value in values]
    if None not in shape and all(map(same_tensor, values, corners)):
        node: Node = Constant(longest.detach())
        for axis, size in enumerate(shape):
            if size == BATCH and torch.equal(longest, longest.narrow(axis, 0, 1).expand_as(longest)):
                node = build.expand(build.narrow(node, axis, 0, 1), resized(node.shape, axis, size))
            elif has(size, BATCH):
                raise Diverges("a tensor made outside torch changes with the batch size")
            elif is_symbolic(size):
                node = build.narrow(node, axis, 0, size)
        return node
    if longest.numel() == 1 and (formula := fit(tuple(value.item() for value in values), points)) is not None:
        return build.reshape(Scalar(formula, longest.dtype), shape)
    raise Diverges("a tensor made outside torch changes with the length")
