"""Finds the operators that act only on some values, such as clamps and rounding.

Verification aims inputs at them, and allows for those that round.
"""

import torch

from kvport_exporter.ir.analysis.ranges import HUGE
from kvport_exporter.ir.graph import walk
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import COMPARISONS, Binary, Constant, kind_of

_KINDS = (COMPARISONS - {"isnan", "isinf"}) | {"maximum", "minimum"}
_PIECEWISE = frozenset("relu sign round floor ceil floor_divide remainder fmod".split())


def is_threshold(node: Node) -> bool:
    """Return whether the node compares, clamps or rounds data-dependent values."""
    return node.data_dependent and is_piecewise(node)


def is_piecewise(node: Node) -> bool:
    """Return whether the node compares, clamps or rounds, at a limit that a value could reach."""
    if kind_of(node) not in _KINDS | _PIECEWISE:
        return False
    limit = limit_of(node)
    return limit is None or not limit.is_floating_point() or not bool((limit.abs() >= HUGE).all())


def limit_of(node: Node) -> torch.Tensor | None:
    """Return the constant that a threshold compares with, if it has one."""
    if not isinstance(node, Binary):
        return None
    return next((x.value for x in (node.a, node.b) if isinstance(x, Constant)), None)


def rounds_activations(logits: Node) -> bool:
    """Return whether the model rounds its own activations, so that a last bit can change one by much more."""

    def node_rounds(node: Node) -> bool:
        stepped = kind_of(node) in ("round", "floor", "ceil") and node.dtype.is_floating_point
        return node.data_dependent and (stepped or node.dtype in (torch.float16, torch.bfloat16))

    return any(map(node_rounds, walk(logits)))
