"""Fuses activations that the model spells out in elementwise ops.

x * 0.5 * (1 + erf(x / sqrt(2)))        becomes        gelu(x)
"""

import torch

from kvport_exporter.ir.evaluate import agree, measure
from kvport_exporter.ir.graph import substitute, walk
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import ACTIVATIONS, Unary, kind_of, scalar_value

_NONLINEAR = ("erf", "tanh", "sigmoid", "exp")
_MAX_OPS = 16


def fuse_activations(logits: Node) -> Node:
    """Replace each formula in one tensor that is GELU, its tanh form or SiLU.

    Like those, it may only have arithmetic around one nonlinear function. So it has no feature that a grid could miss.
    """
    formulas: dict[Node, tuple[Node, frozenset[Node]]] = {}  # For a function of one tensor, that tensor and the ops.
    found: dict[Node, Node] = {}
    for node in walk(logits):
        if not (
            node.data_dependent
            and node.dtype == torch.float32
            and (kind_of(node) in _NONLINEAR or _is_arithmetic(node))
        ):
            continue
        parts = [formulas.get(x, (x, frozenset())) for x in node.inputs if scalar_value(x) is None]
        nodes = frozenset([node]).union(*(nodes for _, nodes in parts))
        curves = sum(kind_of(op) in _NONLINEAR for op in nodes)
        if len({x for x, _ in parts}) > 1 or curves > 1 or len(nodes) > _MAX_OPS:
            continue
        formulas[node] = parts[0][0], nodes
        if curves and (activation := _recognise(node, parts[0][0])):
            found[node] = activation
            del formulas[node]
    return substitute(logits, found)


def _is_arithmetic(node: Node) -> bool:
    """Whether the node is arithmetic. A divisor may only be a sigmoid's, since a polynomial there can make a spike."""
    if kind_of(node) in ("div", "reciprocal") and (divisor := node.inputs[-1]).data_dependent:
        terms = {kind_of(x) if x.data_dependent else scalar_value(x) for x in divisor.inputs}
        return kind_of(divisor) == "add" and terms == {"exp", 1}
    if kind_of(node) == "pow":
        return scalar_value(node.inputs[1]) in (2, 3)
    return kind_of(node) in ("add", "sub", "neg", "mul", "div")


def _recognise(node: Node, x: Node) -> Node | None:
    """Return the activation that the node computes from x on a wide grid of values, if there is one."""
    if x.dtype != torch.float32 or x.shape != node.shape:
        return None
    values = torch.linspace(-24, 24, 961, dtype=torch.float64).sinh() / 8  # Dense near zero, and out to ±10⁹.
    results = measure(node, {}, {x: values}).flatten()
    known = torch.where(results.isfinite(), results, values.relu())  # Where exp overflows, the original is broken.
    return next((Unary(kind, x) for kind, function in ACTIVATIONS.items() if agree(known, function(values))), None)
