"""The nodes that one line of a Python loop made, one for each turn, are a *strand*."""

import math
from collections.abc import Callable
from typing import Any

import torch

from kvport_exporter.ir import build
from kvport_exporter.ir.node import Node, map_leaves
from kvport_exporter.ir.ops import Arange, Binary, Unary, scalar_value
from kvport_exporter.ir.sizes import Size

Strand = tuple[Any, ...]
"""A node for each turn, or None where that turn's is not needed."""


class NoLoop(Exception):
    pass


def settings(node: Node) -> tuple:
    """Its fields, without its inputs."""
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
    """Python numbers that follow the turn, such as t + 1, 1 / (t + 1) or 0.9 ** t, for all positions."""
    return curve_through({turn: scalar_value(node) or 0 for turn, node in enumerate(strand) if node}, count)


def curve_through(numbers: dict[int, float], count: Size) -> Node:
    """The first `count` values of the simplest curve that has these numbers on these turns."""
    for straighten, restore in _CURVES:
        values = {turn: straighten(number) for turn, number in numbers.items()}
        first, last = min(values), max(values)
        slope = (values[last] - values[first]) / (last - first)
        start = values[first] - slope * first
        if all(math.isclose(value, start + slope * turn, abs_tol=1e-9) for turn, value in values.items()):
            turns = build.cast(Arange(count), torch.float64)
            return restore(
                Binary("add", build.mul(turns, round(slope, 12)), build.number(round(start, 12), torch.float64))
            )
    raise NoLoop
