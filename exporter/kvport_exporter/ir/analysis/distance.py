"""Proves that a mask or a bias depends only on the distance from query to key, so that one row stands for all."""

from kvport_exporter.ir.graph import walk
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Arange, Binary, Cast, Constant, Elementwise, Layout, Narrow, Take, Unary
from kvport_exporter.ir.sizes import TOTAL

_SUBTRACTING = ("sub", "eq", "lt", "le", "gt", "ge")


def depends_on_distance_alone(table: Node, positions: Node) -> bool:
    """Return whether a table of a cached graph stays the same when query and key both move on by one."""
    gains: dict[Node, float | None] = {}
    for node in walk(table):
        gains[node] = 1 if node is positions else _gain(node, [gains[x] for x in node.inputs])
    return gains[table] == 0


def _gain(node: Node, inputs: list[float | None]) -> float | None:
    """Return how much the node's value rises with each such move, or None if that is not one number."""
    match node:
        case Constant():
            return 0
        case Arange():
            return 1
        case Take(x=Constant() as stored, axis=0) if inputs[1] == 1:
            return _slope(stored)
        case Narrow(x=Constant() as stored, axis=0) if node.stop == TOTAL:
            return _slope(stored)
        case Narrow() if node.stop == TOTAL:
            return None
        case Cast() if inputs[0] and node.x.dtype.is_floating_point and not node.dtype.is_floating_point:
            return None
        case Layout() | Cast() if inputs[0] and node.dtype.itemsize >= 4:
            return inputs[0]
        case Unary(kind="neg") if inputs[0]:
            return -inputs[0]
        case Binary() if inputs[0] is not None and inputs[1] is not None and node.kind in ("add", *_SUBTRACTING):
            gain = inputs[0] + (inputs[1] if node.kind == "add" else -inputs[1])
            return gain if node.kind in ("add", "sub") or not gain else None
    is_local = isinstance(node, Elementwise | Layout | Take | Narrow)
    return 0 if is_local and all(gain == 0 for gain in inputs) else None


def _slope(table: Constant) -> float | None:
    steps = table.value.double().diff(dim=0).unique()
    return float(steps) if len(steps) == 1 else None
