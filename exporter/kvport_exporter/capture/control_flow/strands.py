"""Defines strands, which both ways of rolling a loop work on.

A *strand* is the nodes that one operator in a Python loop made, one for each iteration.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from kvport_exporter.ir import build
from kvport_exporter.ir.node import Node, map_leaves
from kvport_exporter.ir.ops import Arange, Binary, Unary, scalar_value
from kvport_exporter.ir.sizes import Size

Strand = tuple[Any, ...]
"""A node for each iteration, or None where that iteration's is not needed."""


class NoLoop(Exception):
    """The nodes are not the iterations of a loop of the kind that was tried."""


def attributes(node: Node) -> tuple:
    """Return the node's fields, with None in place of its inputs."""
    return map_leaves(node.field_values, lambda x: None if isinstance(x, Node) else x)


_CURVES: tuple[tuple[Callable[[float], float], Callable[[Node], Node]], ...] = (
    (lambda value: value, lambda line: line),
    (lambda value: 1 / value if value else math.nan, lambda line: Unary("reciprocal", line)),
    (lambda value: math.log(value) if value > 0 else math.nan, lambda line: Unary("exp", line)),
    (lambda value: value * value, lambda line: Unary("sqrt", line)),
    (lambda value: value**-2 if value else math.nan, lambda line: Unary("reciprocal", Unary("sqrt", line))),
    (
        lambda value: math.log(1 - value) if value < 1 else math.nan,
        lambda line: build.add(Unary("neg", Unary("exp", line)), 1),
    ),
)


def progression(strand: Strand, count: Size) -> Node:
    """Return a table of `count` entries that continues a strand of numbers, such as t + 1, 1 / (t + 1) or 0.9 ** t."""
    return curve_through({iteration: scalar_value(node) or 0 for iteration, node in enumerate(strand) if node}, count)


def curve_through(numbers: dict[int, float], count: Size) -> Node:
    """Return the first `count` values of the simplest curve that has these numbers on these iterations."""
    for straighten, restore in _CURVES:
        values = {iteration: straighten(number) for iteration, number in numbers.items()}
        first, last = min(values), max(values)
        slope = (values[last] - values[first]) / (last - first)
        start = values[first] - slope * first
        if all(math.isclose(value, start + slope * iteration, abs_tol=1e-9) for iteration, value in values.items()):
            iterations = build.cast(Arange(count), torch.float64)
            return restore(
                Binary("add", build.mul(iterations, round(slope, 12)), build.number(round(start, 12), torch.float64))
            )
    raise NoLoop
