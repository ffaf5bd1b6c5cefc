"""Registers the lowerings: for each operator of the graph, the function that writes it in ONNX."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from kvport_exporter.errors import Unsupported
from kvport_exporter.ir.graph import walk
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Constant, DynamicSlice, NonZero
from kvport_exporter.ir.sizes import unbacked_symbols
from kvport_exporter.onnx.builder import Builder

Operator = TypeVar("Operator", bound=Node)
Lowering = Callable[[Builder, Operator], Any]
"""Returns the name of the result, or a list of names if there are several."""
_LOWERINGS: dict[type[Node], Lowering] = {}


def lowers(operator: type[Operator]) -> Callable[[Lowering[Operator]], Lowering[Operator]]:
    """Register the decorated function as the lowering of `operator`."""

    def register(function: Lowering[Operator]) -> Lowering[Operator]:
        _LOWERINGS[operator] = function
        return function

    return register


def can_lower(node: Node) -> bool:
    """Say whether the node can be written in ONNX."""
    return (type(node) in _LOWERINGS or isinstance(node, Constant)) and not node.dtype.is_complex


def lower_node(b: Builder, node: Node) -> None:
    """Lower a node whose operands are lowered. A constant is stored only where it is used, in the type wanted there."""
    if not can_lower(node):
        raise Unsupported(f"{node.location} has no ONNX operator")
    if not isinstance(node, Constant):
        b.names[node] = _LOWERINGS[type(node)](b, node)
    if isinstance(node, NonZero | DynamicSlice) and unbacked_symbols(node.count):
        b.symbols[node.count] = partial(b.dimension, b.names[node], node.axis if isinstance(node, DynamicSlice) else 0)


def lower_as(b: Builder, equivalent: Node) -> Any:
    """Lower an operator by way of an equivalent subgraph, whose inputs are already lowered."""
    for node in walk(equivalent, lambda node: () if node in b.names else node.operands):
        if node not in b.names:
            lower_node(b, node)
    return b.names[equivalent]
